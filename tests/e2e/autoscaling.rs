//! The examples, and the stock autoscaler in a closed loop on a control plane that has no pods.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fleet_metrics::sim::world::{Workload, World};
use fleet_metrics::sim::{Fault, Reach, SimMember};
use serde_json::{Value, json};

use crate::harness::balancer::Balancer;
use crate::harness::cluster::{Cluster, real_cluster_turn};
use crate::harness::server::{KARMADA_APIS, Server};
use crate::harness::{eventually, pause, simulate};

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/shop/deployments/web";
const TOTAL: &str = "/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/metrics/fleet-total:cpu-utilization?metricLabelSelector=app=web";
const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
/// A new pod takes its part of the load at once, and has a sample only after this long.
const FIRST_SAMPLE: Duration = Duration::from_secs(3);

/// Plays Karmada, the members' kubelets and the load.
struct Plant {
    members: [SimMember; 2],
    /// In millicores, shared evenly by all pods.
    load: u64,
    /// When each pod started. They alternate between the members.
    pods: Vec<Instant>,
    /// Every replica count that the autoscaler has set.
    history: Vec<usize>,
    /// Whether member b is gone, and its traffic has moved to a.
    is_b_lost: bool,
}

impl Plant {
    fn step(&mut self, replicas: usize) {
        if self.history.last() != Some(&replicas) {
            self.history.push(replicas);
        }
        let mut worlds = self.members.each_ref().map(SimMember::world);
        for number in replicas..self.pods.len() {
            worlds[number % 2].delete_pod("shop", &format!("web-{number}"));
        }
        let is_first: bool = self.pods.is_empty();
        for number in self.pods.len()..replicas {
            let started = (!is_first).then(jiff::Timestamp::now);
            let pod = Workload { started, ..Workload::new(&[("app", "web")], 0, 1) };
            worlds[number % 2].put_pod("shop", &format!("web-{number}"), pod);
        }
        self.pods.resize(replicas, Instant::now());
        let working: usize = if self.is_b_lost { replicas.div_ceil(2) } else { replicas };
        for (number, started) in self.pods.iter().enumerate() {
            let pod: &mut Workload =
                worlds[number % 2].pod_mut("shop", &format!("web-{number}")).unwrap();
            pod.cpu_nanos = self.load * 1_000_000 / working as u64;
            pod.is_unsampled = started.elapsed() < FIRST_SAMPLE;
        }
    }
}

async fn follow_the_deployment(control_plane: &Cluster, plant: &RefCell<Plant>) {
    loop {
        let deployment: Value = control_plane.admin.get(DEPLOYMENT).await.json();
        let replicas: &Value = &deployment["spec"]["replicas"];
        plant.borrow_mut().step(replicas.as_u64().unwrap() as usize);
        if deployment["status"]["replicas"] != *replicas {
            control_plane
                .patch(&format!("{DEPLOYMENT}/status"), json!({"status": {"replicas": replicas}}))
                .await;
        }
        pause(100).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_stock_autoscaler_follows_the_load_of_the_whole_fleet() {
    let _turn = real_cluster_turn().await;
    let control_plane = Cluster::karmada().await;
    let members = ["a", "b"].map(|name| simulate(name, World::default()));
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    let start = async || Server::behind(&control_plane, "--max-age=1s --max-stale=2s").await;
    let server = start().await;
    let service = Balancer::start(&[server.port]).await;
    control_plane.aggregate(&KARMADA_APIS, service.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("shop").await;
    control_plane
        .kubectl(&format!("apply -f {EXAMPLES}/web.yaml -f {EXAMPLES}/stock-autoscaler.yaml"))
        .await
        .unwrap();
    // It runs under its own service account, as in Karmada, so that its stock role is what allows it.
    let _controllers = control_plane.start_controllers(
        "horizontalpodautoscaling --use-service-account-credentials --horizontal-pod-autoscaler-downscale-stabilization=4s",
    );
    let plant = RefCell::new(Plant {
        members,
        load: 400,
        pods: Vec::new(),
        history: Vec::new(),
        is_b_lost: false,
    });
    // Sets the load, and returns the replica counts on the way to `replicas`, and for `seconds` after.
    let leads_to = async |load: u64, replicas: usize, seconds: u64| {
        plant.borrow_mut().load = load;
        eventually("replicas", replicas, async || plant.borrow().pods.len()).await;
        pause(seconds * 1_000).await;
        let history: Vec<usize> = std::mem::take(&mut plant.borrow_mut().history);
        assert_eq!(history.last(), Some(&replicas), "{history:?}");
        history
    };
    let story = async {
        // New pods warm up for the 15 s of a sample's window.
        assert_eq!(leads_to(400, 8, 20).await, [2, 4, 8]);

        plant.borrow().members[1].fail(Fault::Status(503), Reach::Metrics);
        assert_eq!(leads_to(100, 8, 8).await, [8]);
        assert_eq!(leads_to(600, 12, 20).await, [8, 12]);
        drop(server);
        let server = start().await;
        service.send_to(&[server.port]);
        assert_eq!(leads_to(800, 16, 20).await, [12, 16]);
        plant.borrow().members[1].recover();
        server.settles(TOTAL, "shop=800").await;
        // One member's cache may show the step a moment before the other's.
        assert!(leads_to(1_200, 24, 20).await.is_sorted_by(|a, b| a < b));
        assert!(leads_to(400, 8, 6).await.is_sorted_by(|a, b| a > b));

        plant.borrow().members[1].fail(Fault::Refuse, Reach::Everything);
        server.settles(TOTAL, "shop=400 !").await;
        plant.borrow_mut().is_b_lost = true;
        assert_eq!(leads_to(400, 16, 20).await, [8, 16], "8 of them work");
        control_plane.set_ready("b", "False").await;
        assert_eq!(leads_to(400, 16, 8).await, [16]);
        assert_eq!(leads_to(100, 8, 6).await.iter().min(), Some(&8), "as many as before the loss");
    };
    tokio::select! {
        () = follow_the_deployment(&control_plane, &plant) => {}
        () = story => {}
    }
    assert_eq!(control_plane.admin.get("/api/v1/pods").await.json()["items"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_keda_example_can_read_its_total() {
    let _turn = real_cluster_turn().await;
    let (control_plane, members) = (Cluster::karmada().await, crate::harness::pair());
    for member in &members {
        control_plane.join(&member.name, &member.access()).await;
    }
    for kind in ["ScaledObject", "TriggerAuthentication"] {
        control_plane.define("keda.sh/v1alpha1", kind, "Namespaced").await;
    }
    let server = Server::behind(&control_plane, "").await;
    control_plane.aggregate(&KARMADA_APIS, server.port, Some(&control_plane.ca.certificate)).await;
    control_plane.add_namespace("shop").await;
    control_plane.kubectl(&format!("apply -f {EXAMPLES}/keda.yaml")).await.unwrap();
    let scaled: Value = control_plane
        .admin
        .get("/apis/keda.sh/v1alpha1/namespaces/shop/scaledobjects/web")
        .await
        .json();
    let trigger: &Value = &scaled["spec"]["triggers"][0]["metadata"];
    let url: http::Uri = trigger["url"].as_str().unwrap().parse().unwrap();
    let location: String =
        format!("/{}", trigger["valueLocation"].as_str().unwrap().replace('.', "/"));
    let token: String = control_plane.kubectl("create token total-reader -n shop").await.unwrap();
    let reader = control_plane.admin.with_token(&token);
    let read = async || {
        reader.get(url.path_and_query().unwrap().as_str()).await.json().pointer(&location).cloned()
    };
    eventually("KEDA's value", Some(json!("100")), read).await;
}
