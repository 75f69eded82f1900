//! The server under test, as a process.

use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::pki::{Identity, YEAR};
use fleet_metrics::sim::{self, SimMember};
use serde_json::Value;

use super::cluster::Cluster;
use super::eventually;
use super::http::{Answer, Caller};
use super::process::{BINARY, Folder, Process, free_port, run};

/// The APIServices that Karmada's installers register.
pub const KARMADA_APIS: [&str; 3] =
    ["metrics.k8s.io/v1beta1", "custom.metrics.k8s.io/v1beta1", "custom.metrics.k8s.io/v1beta2"];

/// So that a busy machine is not taken for a failing member. A test's own flags come later, and win.
const PATIENT: &str = "--member-timeout=10s";

pub struct Server {
    pub process: Process,
    pub folder: Folder,
    /// May read everything.
    pub caller: Caller,
    pub port: u16,
    pub metrics_port: u16,
}

impl Server {
    pub async fn standalone(members: &[SimMember], flags: &str) -> Self {
        let folder = Folder::default();
        folder.write("members", sim::kubeconfig(members));
        Self::standalone_in(folder, flags).await
    }

    /// Runs in `folder`, whose file `members` lists the members.
    pub async fn standalone_in(folder: Folder, flags: &str) -> Self {
        Self::standalone_with(folder, flags, &[]).await
    }

    pub async fn standalone_with(folder: Folder, flags: &str, variables: &[(&str, &str)]) -> Self {
        let (port, metrics_port) = (free_port(), free_port());
        let flags: String = format!(
            "--member-kubeconfig=members --secure-port={port} --metrics-bind-address=127.0.0.1:{metrics_port} {PATIENT} {flags}"
        );
        let process = Process::start(
            Command::new(BINARY)
                .envs(variables.iter().copied())
                .current_dir(folder.path(""))
                .args(flags.split_whitespace()),
        );
        process.logs("Ctrl-C").await;
        let access: Access = read_access(&folder.path("fleet-metrics.kubeconfig"));
        Self { process, folder, caller: Caller::new(access), port, metrics_port }.when_ready().await
    }

    pub async fn behind(control_plane: &Cluster, flags: &str) -> Self {
        Self::launch(BINARY, control_plane, &format!("{PATIENT} {flags}")).when_ready().await
    }

    /// With no right on the control plane but those that `enable` gives a server with these flags.
    pub async fn with_shipped_rights(control_plane: &Cluster, flags: &str) -> Self {
        let (inventory, others): (Vec<&str>, Vec<&str>) =
            flags.split_whitespace().partition(|flag| flag.starts_with("--inventory="));
        let mut preview = Command::new(BINARY);
        preview.args(["enable", "--dry-run"]).args(inventory).arg("--").args(others);
        let objects: Vec<Value> =
            serde_saphyr::from_multiple(&run(&mut preview).await.unwrap()).unwrap();
        let is_wanted =
            |kind: &str| kind.contains("Role") || ["Namespace", "ServiceAccount"].contains(&kind);
        for object in
            objects.into_iter().filter(|it| is_wanted(it["kind"].as_str().unwrap_or_default()))
        {
            control_plane.apply(object).await;
        }
        let account = control_plane.service_account("fleet-metrics", "fleet-metrics").await;
        let path: String =
            control_plane.folder.write("own", kubeconfig::render([("own", &account.access)]));
        let own = ["", "authentication-", "authorization-"]
            .map(|kind| format!("--{kind}kubeconfig={path}"));
        let flags = format!("{} --checkpoint-namespace=fleet-metrics {flags}", own.join(" "));
        Self::behind(control_plane, &flags).await
    }

    pub fn launch(binary: &str, control_plane: &Cluster, flags: &str) -> Self {
        Self::launch_with(binary, control_plane, flags, &[])
    }

    /// Starts `binary` with the flags that Karmada's installers pass, and then `flags`.
    pub fn launch_with(
        binary: &str,
        control_plane: &Cluster,
        flags: &str,
        variables: &[(&str, &str)],
    ) -> Self {
        let (folder, port, metrics_port) = (Folder::default(), free_port(), free_port());
        let serving: Identity =
            control_plane.ca.serving(&["metrics.default.svc", "127.0.0.1"], YEAR).unwrap();
        folder.write("tls.crt", serving.certificate);
        folder.write("tls.key", serving.key);
        folder.write("ca.crt", &control_plane.ca.certificate);
        let kubeconfig: &str = &control_plane.kubeconfig;
        let flags: String = format!(
            "--kubeconfig={kubeconfig} --authentication-kubeconfig={kubeconfig} --authorization-kubeconfig={kubeconfig}
            --client-ca-file=ca.crt --tls-cert-file=tls.crt --tls-private-key-file=tls.key --tls-min-version=VersionTLS13
            --audit-log-path=- --audit-log-maxage=0 --audit-log-maxbackup=0 --bind-address=127.0.0.1 --secure-port={port}
            --metrics-bind-address=127.0.0.1:{metrics_port} --logging-format=json --v=2 {flags}"
        );
        let process = Process::start(
            Command::new(binary)
                .envs(variables.iter().copied())
                .current_dir(folder.path(""))
                .args(flags.split_whitespace()),
        );
        let admin: Identity =
            control_plane.ca.client("admin", Some("system:masters"), YEAR).unwrap();
        let caller: Caller =
            Caller::anonymous(port, &control_plane.ca.certificate).with_certificate(&admin);
        Self { process, folder, caller, port, metrics_port }
    }

    pub async fn when_ready(self) -> Self {
        eventually("the server is ready", 200, async || self.get("/readyz").await.code).await;
        self
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.caller.get(path).await
    }

    pub async fn brief(&self, path: &str) -> String {
        self.get(path).await.brief()
    }

    /// Waits until `path` gives this [`Answer::brief`].
    pub async fn settles(&self, path: &str, expected: &str) {
        eventually(path, expected, async || self.brief(path).await).await;
    }

    /// One of the server's own metrics.
    pub async fn gauge(&self, name: &str) -> usize {
        let (text, name) = (self.get("/metrics").await.text(), format!("fleet_metrics_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<String, String> {
        super::process::kubectl(&self.folder.path("fleet-metrics.kubeconfig"), arguments).await
    }
}

pub fn read_access(path: &str) -> Access {
    kubeconfig::load(path.as_ref(), None, &mut Default::default()).unwrap()
}
