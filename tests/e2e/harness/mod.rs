//! What the tests and the benchmark share: real Kubernetes programs, our binary, and HTTP helpers.

pub mod agent;
pub mod balancer;
pub mod cluster;
pub mod database;
pub mod edge;
pub mod gateway;
pub mod http;
pub mod network;
pub mod pressure;
pub mod process;
pub mod server;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use fleet_metrics::sim::SimMember;
use fleet_metrics::sim::world::{Workload, World};

pub const METRICS: &str = "/apis/metrics.k8s.io/v1beta1";
pub const CUSTOM: &str = "/apis/custom.metrics.k8s.io/v1beta2";
pub const EXTERNAL: &str = "/apis/external.metrics.k8s.io/v1beta1";
pub const WEB_PODS: &str =
    "/apis/metrics.k8s.io/v1beta1/namespaces/shop/pods?labelSelector=app%3Dweb";
pub const WEB_HITS: &str = "/apis/custom.metrics.k8s.io/v1beta2/namespaces/shop/services/web/hits";

/// Far above what any wait needs, so that a busy machine does not fail a test.
const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` gives `expected`.
pub async fn eventually<T: Debug + PartialEq<U>, U: Debug>(
    what: &str,
    expected: U,
    probe: impl AsyncFnMut() -> T,
) {
    within(PATIENCE, what, expected, probe).await;
}

pub async fn within<T: Debug + PartialEq<U>, U: Debug>(
    patience: Duration,
    what: &str,
    expected: U,
    mut probe: impl AsyncFnMut() -> T,
) {
    let began = Instant::now();
    loop {
        let seen: T = probe().await;
        if seen == expected {
            return;
        }
        assert!(began.elapsed() < patience, "{what}: expected {expected:?}, last saw {seen:?}");
        pause(100).await;
    }
}

pub async fn pause(milliseconds: u64) {
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
}

/// One node, the pod `web-NAME`, the pod `db-0` that every member has, and the Service metric
/// `hits`. Each of their values is `load`.
pub fn shop(name: &str, load: u64) -> World {
    let mut world = World::default();
    let workload =
        |labels: &[(&str, &str)]| Workload::new(labels, load, load).with_metric("qps", load as i64);
    world.put_node(&format!("node-{name}"), workload(&[("zone", name)]));
    world.put_pod("shop", &format!("web-{name}"), workload(&[("app", "web")]));
    world.put_pod("shop", "db-0", workload(&[("app", "db")]));
    world.set_series("shop/services/web/hits", &[("verb", "get")], load as i64);
    world
}

pub fn simulate(name: &str, world: World) -> SimMember {
    SimMember::start(name, world, Duration::ZERO).unwrap()
}

/// The members `a` at 60 and `b` at 40.
pub fn pair() -> [SimMember; 2] {
    [("a", 60), ("b", 40)].map(|(name, load)| simulate(name, shop(name, load)))
}
