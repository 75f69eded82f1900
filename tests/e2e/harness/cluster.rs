//! A real etcd and kube-apiserver, and the objects that tests put into them.

use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;
use fleet_metrics::pki::{Authority, Identity, YEAR};
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::eventually;
use super::http::{Answer, Caller};
use super::process::{Folder, Process, free_port, kubectl, tool};

/// Each user's token is `token-of-NAME`. `admin` and `rotated` are cluster administrators.
const TOKENS: &str = "token-of-admin,admin,1,system:masters
token-of-rotated,rotated,2,system:masters
token-of-alice,alice,3
token-of-bob,bob,4
token-of-carol,carol,5
";

/// Real API servers are heavy, so only this many tests use them at once.
pub async fn real_cluster_turn() -> SemaphorePermit<'static> {
    static TURNS: Semaphore = Semaphore::const_new(2);
    TURNS.acquire().await.unwrap()
}

pub struct Cluster {
    pub api_server: Process,
    _etcd: Process,
    pub folder: Folder,
    pub ca: Authority,
    pub front_proxy_ca: Authority,
    pub front_proxy: Identity,
    pub admin: Caller,
    pub kubeconfig: String,
}

impl Cluster {
    pub async fn start() -> Self {
        Self::start_with("").await
    }

    /// `extra_flags` are for kube-apiserver.
    pub async fn start_with(extra_flags: &str) -> Self {
        let (folder, ca, front_proxy_ca) = (
            Folder::default(),
            Authority::new("ca").unwrap(),
            Authority::new("front-proxy-ca").unwrap(),
        );
        let serving: Identity = ca.serving(&["127.0.0.1", "localhost"], YEAR).unwrap();
        let front_proxy: Identity =
            front_proxy_ca.client("front-proxy-client", None, YEAR).unwrap();
        for (name, content) in [
            ("ca.crt", ca.certificate.as_str()),
            ("front-proxy-ca.crt", &front_proxy_ca.certificate),
            ("serving.crt", &serving.certificate),
            ("serving.key", &serving.key),
            ("front-proxy.crt", &front_proxy.certificate),
            ("front-proxy.key", &front_proxy.key),
            ("tokens.csv", TOKENS),
        ] {
            folder.write(name, content);
        }
        let ([etcd_url, peer_url], port) =
            ([(); 2].map(|()| format!("http://127.0.0.1:{}", free_port())), free_port());
        let launch = |name: &str, flags: String| {
            Process::start(
                Command::new(tool(name))
                    .current_dir(folder.path(""))
                    .args(flags.split_whitespace()),
            )
        };
        let etcd = launch("etcd", format!(
            "--data-dir=etcd --listen-client-urls={etcd_url} --advertise-client-urls={etcd_url} --listen-peer-urls={peer_url}
            --initial-advertise-peer-urls={peer_url} --initial-cluster=default={peer_url}"
        ));
        let api_server = launch("kube-apiserver", format!(
            "--etcd-servers={etcd_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
            --endpoint-reconciler-type=none --service-cluster-ip-range=198.51.100.0/24 --authorization-mode=RBAC
            --disable-admission-plugins=ServiceAccount --token-auth-file=tokens.csv --client-ca-file=ca.crt
            --tls-cert-file=serving.crt --tls-private-key-file=serving.key --service-account-issuer=https://localhost
            --service-account-key-file=serving.crt --service-account-signing-key-file=serving.key
            --requestheader-client-ca-file=front-proxy-ca.crt --requestheader-allowed-names=front-proxy-client
            --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
            --requestheader-extra-headers-prefix=X-Remote-Extra- --proxy-client-cert-file=front-proxy.crt
            --proxy-client-key-file=front-proxy.key {extra_flags}"
        ));
        let admin: Caller = Caller::anonymous(port, &ca.certificate).with_token("token-of-admin");
        let kubeconfig: String =
            folder.write("admin.kubeconfig", kubeconfig::render([("admin", &admin.access)]));
        for path in [
            "/readyz",
            "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication",
        ] {
            eventually("kube-apiserver starts", 200, async || admin.get(path).await.code).await;
        }
        Self { api_server, _etcd: etcd, folder, ca, front_proxy_ca, front_proxy, admin, kubeconfig }
    }

    /// Flags may follow the list of `controllers`.
    pub fn start_controllers(&self, controllers: &str) -> Process {
        let flags: String = format!(
            "--kubeconfig=admin.kubeconfig --leader-elect=false --secure-port=0
            --horizontal-pod-autoscaler-downscale-stabilization=1s
            --horizontal-pod-autoscaler-sync-period=1s --service-account-private-key-file=serving.key --root-ca-file=ca.crt
            --controllers={controllers}"
        );
        Process::start(
            Command::new(tool("kube-controller-manager"))
                .current_dir(self.folder.path(""))
                .args(flags.split_whitespace()),
        )
    }

    pub fn port(&self) -> u16 {
        self.admin.access.server.rsplit(':').next().unwrap().parse().unwrap()
    }

    pub async fn kubectl(&self, arguments: &str) -> Result<String, String> {
        kubectl(&self.kubeconfig, arguments).await
    }

    /// Creates or updates an object, and then its status if it has one.
    pub async fn apply(&self, object: Value) {
        let text =
            |pointer: &str| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        let root: &str = if text("/apiVersion") == "v1" { "api" } else { "apis" };
        let scope: String = Some(text("/metadata/namespace"))
            .filter(|name| !name.is_empty())
            .map_or_else(String::new, |name| format!("/namespaces/{name}"));
        let path: String = format!(
            "/{root}/{}{scope}/{}s/{}",
            text("/apiVersion"),
            text("/kind").to_lowercase(),
            text("/metadata/name")
        );
        let headers = [("content-type", "application/apply-patch+yaml")];
        let answer: Answer = self
            .admin
            .send(
                "PATCH",
                &format!("{path}?fieldManager=test&force=true"),
                &headers,
                object.to_string(),
            )
            .await;
        assert!(matches!(answer.code, 200 | 201), "{path}: {answer:?}");
        if object["status"].is_object() {
            self.patch(&format!("{path}/status"), json!({"status": object["status"]})).await;
        }
    }

    pub async fn patch(&self, path: &str, patch: Value) {
        let answer: Answer = self
            .admin
            .send(
                "PATCH",
                path,
                &[("content-type", "application/merge-patch+json")],
                patch.to_string(),
            )
            .await;
        assert_eq!(answer.code, 200, "{answer:?}");
    }

    pub async fn delete(&self, path: &str) {
        let answer: Answer = self.admin.send("DELETE", path, &[], String::new()).await;
        assert!(matches!(answer.code, 200 | 202), "{answer:?}");
    }

    pub async fn add_namespace(&self, name: &str) {
        self.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
            .await;
    }

    pub async fn put_secret(&self, namespace: &str, name: &str, data: &[(&str, &[u8])]) {
        let data: Value = data
            .iter()
            .map(|(key, value)| ((*key).to_owned(), BASE64_STANDARD.encode(value)))
            .collect();
        self.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": name}, "data": data})).await;
    }

    /// Stores a kubeconfig for `access` under `key` of a Secret.
    pub async fn put_kubeconfig(&self, [namespace, name, key]: [&str; 3], access: &Access) {
        self.put_secret(
            namespace,
            name,
            &[(key, kubeconfig::render([("only", access)]).as_bytes())],
        )
        .await;
    }

    /// A stand-in CRD that accepts any content.
    pub async fn define(&self, api_version: &str, kind: &str, scope: &str) {
        let ((group, version), plural) =
            (api_version.split_once('/').unwrap(), format!("{}s", kind.to_lowercase()));
        let schema: Value = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        self.apply(json!({
            "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")},
            "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural},
                "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}]},
        })).await;
        eventually("the CRD is served", 200, async || {
            self.admin.get(&format!("/apis/{api_version}/{plural}")).await.code
        })
        .await;
    }

    /// A control plane that can list Karmada clusters.
    pub async fn karmada() -> Self {
        let cluster: Self = Self::start().await;
        cluster.define("cluster.karmada.io/v1alpha1", "Cluster", "Cluster").await;
        cluster.add_namespace("karmada-cluster").await;
        cluster
    }

    /// Lists a Ready member. `extra` adds to its spec.
    pub async fn join_with(&self, name: &str, access: &Access, mut extra: Value) {
        let (token, ca) =
            (access.token.clone().unwrap(), access.ca_bundle.clone().unwrap_or_default());
        self.put_secret("karmada-cluster", name, &[("token", token.as_bytes()), ("caBundle", &ca)])
            .await;
        extra["apiEndpoint"] = access.server.as_str().into();
        extra["secretRef"] = json!({"namespace": "karmada-cluster", "name": name});
        self.apply(json!({"apiVersion": "cluster.karmada.io/v1alpha1", "kind": "Cluster", "metadata": {"name": name}, "spec": extra})).await;
        self.set_ready(name, "True").await;
    }

    pub async fn join(&self, name: &str, access: &Access) {
        self.join_with(name, access, json!({})).await;
    }

    /// Lists a Ready member with no address and no credentials, as karmada-agent does by default.
    pub async fn join_pulling(&self, name: &str) {
        self.apply(json!({"apiVersion": "cluster.karmada.io/v1alpha1", "kind": "Cluster", "metadata": {"name": name}, "spec": {"syncMode": "Pull"}})).await;
        self.set_ready(name, "True").await;
    }

    /// The identity and the right that `karmadactl register` gives a member's karmada-agent.
    pub async fn karmada_agent(&self, name: &str) -> Caller {
        let user: String = format!("system:karmada:agent:{name}");
        self.grant(&user, "", json!({"apiGroups": ["cluster.karmada.io"], "resources": ["clusters/status"], "resourceNames": [name], "verbs": ["update"]})).await;
        self.admin
            .with_certificate(&self.ca.client(&user, Some("system:karmada:agents"), YEAR).unwrap())
    }

    /// Calls with a token of that service account.
    pub async fn service_account(&self, namespace: &str, name: &str) -> Caller {
        let token = self.kubectl(&format!("create token -n {namespace} {name}")).await.unwrap();
        self.admin.with_token(token.trim())
    }

    pub async fn set_ready(&self, name: &str, status: &str) {
        let path: String = format!("/apis/cluster.karmada.io/v1alpha1/clusters/{name}/status");
        self.patch(&path, json!({"status": {"conditions": [{"type": "Ready", "status": status, "reason": "Probed"}]}})).await;
    }

    /// Points APIServices at a loopback port, and waits until they are Available. Without a CA the
    /// certificate is not checked.
    pub async fn aggregate(&self, group_versions: &[&str], port: u16, ca: Option<&str>) {
        let service: Value = json!({"namespace": "default", "name": "metrics"});
        self.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": service, "spec": {"type": "ExternalName", "externalName": "localhost"}})).await;
        for (group, version) in group_versions.iter().filter_map(|both| both.split_once('/')) {
            self.apply(json!({
                "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": format!("{version}.{group}")},
                "spec": {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 200,
                    "service": {"namespace": "default", "name": "metrics", "port": port},
                    "insecureSkipTLSVerify": ca.is_none(), "caBundle": BASE64_STANDARD.encode(ca.unwrap_or_default())},
            })).await;
        }
        for group_version in group_versions {
            eventually(group_version, true, async || self.is_available(group_version).await).await;
        }
    }

    pub async fn is_available(&self, group_version: &str) -> bool {
        let (group, version) = group_version.split_once('/').unwrap();
        let service: Value = self
            .admin
            .get(&format!("/apis/apiregistration.k8s.io/v1/apiservices/{version}.{group}"))
            .await
            .json();
        service["status"]["conditions"][0]["status"] == "True"
            && self.admin.get(&format!("/apis/{group_version}")).await.code == 200
    }

    /// Gives a user one RBAC rule, in a namespace or, with an empty one, everywhere.
    /// Returns the name of the role and of its binding.
    pub async fn grant(&self, user: &str, namespace: &str, rule: Value) -> String {
        let (api_version, name) =
            ("rbac.authorization.k8s.io/v1", format!("{user}-{}", fastrand::u32(..)));
        let kind: &str = if namespace.is_empty() { "ClusterRole" } else { "Role" };
        let metadata: Value = json!({"name": name, "namespace": namespace});
        self.apply(
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": [rule]}),
        )
        .await;
        self.apply(json!({
            "apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name}, "subjects": [{"kind": "User", "name": user}],
        })).await;
        name
    }
}

/// A pod that has been running and ready for long, and that requests 100m of CPU.
pub fn running_pod(namespace: &str, name: &str, labels: Value) -> Value {
    let since: &str = "2020-01-01T00:00:00Z";
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name, "labels": labels},
        "spec": {"containers": [{"name": "app", "image": "app", "resources": {"requests": {"cpu": "100m"}}}]},
        "status": {"phase": "Running", "startTime": since, "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": since}]},
    })
}
