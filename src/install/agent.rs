//! The manifests that run an agent in a member.

use anyhow::Context;
use serde_json::{Value, json};

use super::manifests::parse;
use crate::agent::allowlist::Allowlist;

const NAME: &str = "fleet-metrics-agent";

pub struct AgentChoices {
    pub image: Option<String>,
    /// Flags that need no right and no file.
    pub arguments: Vec<String>,
    pub credentials: Credentials,
    pub server_ca: Option<Vec<u8>>,
    pub allowlist: Allowlist,
}

/// Where the agent finds its kubeconfig for the control plane.
pub enum Credentials {
    /// In a Secret of its own, which the user makes.
    Mounted,
    /// In the Secret of this namespace and name.
    Read((String, String)),
}

impl AgentChoices {
    /// YAML that holds no credential.
    pub fn manifests(self) -> anyhow::Result<String> {
        let Self { image, mut arguments, credentials, server_ca, allowlist } = self;
        let rules_of = |path: &str, position: usize| {
            anyhow::Ok(parse(path)?[position]["rules"].as_array().cloned().unwrap_or_default())
        };
        let may_get = |resource: &str, name: &str| json!({"apiGroups": [""], "resources": [resource], "resourceNames": [name], "verbs": ["get"]});
        let mut rules: Vec<Value> = rules_of("member/cluster-role", 0)?;
        for (position, flag, is_allowed) in
            [(0, "node", allowlist.allow_node_proxy), (1, "pod", allowlist.allow_pod_proxy)]
        {
            if is_allowed {
                rules.extend(rules_of("member/scraping", position)?);
                arguments.push(format!("--allow-{flag}-proxy"));
            }
        }
        for (namespace, target) in &allowlist.allow_service_proxy {
            rules.push(may_get("services/proxy", target));
            arguments.push(format!("--allow-service-proxy={namespace}/{target}"));
        }
        let mut yaml = String::new();
        match &credentials {
            Credentials::Read((namespace, name)) => {
                rules.push(may_get("secrets", name));
                arguments.push(format!("--karmada-secret={namespace}/{name}"));
            }
            Credentials::Mounted => {
                arguments.push("--karmada-kubeconfig=files/kubeconfig".to_owned());
                yaml = format!(
                    "# Then, in the member:\n#   kubectl -n {NAME} create secret generic {NAME} --from-file=kubeconfig=FILE\n"
                );
            }
        }
        let mut objects: Vec<Value> = parse("agent/agent")?;
        if let Some(pem) = server_ca {
            arguments.push("--server-ca-file=files/ca.crt".to_owned());
            let metadata: Value = json!({"name": NAME, "namespace": NAME});
            let data: Value =
                json!({"ca.crt": String::from_utf8(pem).context("--server-ca-file")?});
            objects.push(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}));
        }
        for mut object in objects {
            if object["kind"] == "ClusterRole" {
                object["rules"] = rules.clone().into();
            }
            if let Some(container) = object.pointer_mut("/spec/template/spec/containers/0") {
                image.iter().for_each(|image| container["image"] = image.as_str().into());
                let all = container["args"].as_array_mut().context("the agent has no arguments")?;
                all.extend(arguments.iter().map(|argument| argument.as_str().into()));
            }
            yaml.push_str(&format!("---\n{}", serde_saphyr::to_string(&object)?));
        }
        Ok(yaml)
    }
}
