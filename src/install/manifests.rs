//! The embedded `manifests/`, with an installation's choices applied.

use anyhow::{Context, anyhow};
use serde_json::{Value, json};

use super::site::{NAME, OWNER_LABEL, Side, Site};

macro_rules! embedded {
    ($($path:literal),* $(,)?) => {
        [$(($path, include_str!(concat!("../../manifests/", $path, ".yaml")))),*]
    };
}

const FILES: [(&str, &str); 24] = embedded![
    "namespaces",
    "access",
    "checkpoint",
    "workload",
    "api-services",
    "agent/agent",
    "member/cluster-role",
    "member/scraping",
    "optional/agents",
    "optional/external-metrics",
    "optional/metrics-v1",
    "optional/separate-control-plane",
    "inventories/karmada",
    "inventories/admiralty",
    "inventories/cluster-api",
    "inventories/cluster-api-join",
    "inventories/config-map",
    "inventories/cluster-profile",
    "inventories/cluster-profile-secrets",
    "inventories/argocd",
    "inventories/rancher",
    "inventories/ocm",
    "inventories/ocm-proxy",
    "inventories/secrets",
];

/// The roles that `--inventory-namespace` needs in that namespace alone.
const NAMESPACED: [&str; 5] =
    ["cluster-api", "cluster-profile", "cluster-profile-secrets", "rancher", "secrets"];

/// What can differ between installations.
#[derive(Clone, Debug, Default)]
pub struct Choices {
    pub image: Option<String>,
    pub replicas: Option<u32>,
    /// The container's limit, in bytes.
    pub memory: Option<usize>,
    pub host_cluster_domain: String,
    pub external_metrics: bool,
    pub metrics_v1: bool,
    /// The server's flags, `--inventory` among them. The RBAC follows from these.
    pub arguments: Vec<String>,
}

pub(super) fn parse(path: &str) -> anyhow::Result<Vec<Value>> {
    let (_, text) = FILES
        .iter()
        .find(|(known, _)| *known == path)
        .with_context(|| format!("there is no manifest {path}"))?;
    serde_saphyr::from_multiple(text).map_err(|error| anyhow!("manifest {path}: {error}"))
}

fn load(path: &str, site: &Site, arguments: &[String]) -> anyhow::Result<Vec<Value>> {
    let mut objects: Vec<Value> = parse(path)?;
    let config_map_namespace: Option<&str> =
        flag(arguments, "inventory-config-map").and_then(|both| both.split('/').next());
    let move_namespace = |holder: &mut Value, key: &str| {
        let chosen: Option<&str> = match holder[key].as_str() {
            Some(NAME) => Some(&site.namespace),
            Some("argocd") => flag(arguments, "argocd-namespace"),
            Some("config-map-namespace") => config_map_namespace,
            _ => None,
        };
        chosen.into_iter().for_each(|namespace| holder[key] = namespace.into());
    };
    for object in &mut objects {
        if object["kind"] == "Namespace" {
            move_namespace(&mut object["metadata"], "name");
            continue;
        }
        object["metadata"]["labels"][OWNER_LABEL] = site.namespace.as_str().into();
        for pointer in ["/metadata", "/subjects/0", "/spec/service"] {
            object
                .pointer_mut(pointer)
                .filter(|holder| holder.get("namespace").is_some())
                .into_iter()
                .for_each(|holder| move_namespace(holder, "namespace"));
        }
    }
    Ok(objects)
}

/// The last value of `--name=value` or `--name value`.
fn flag<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().rev().find_map(|(position, argument)| {
        match argument.strip_prefix("--")?.strip_prefix(name)? {
            "" => arguments.get(position + 1).map(String::as_str),
            rest => rest.strip_prefix('='),
        }
    })
}

/// The service account and the RBAC that a server with these arguments needs.
pub(super) fn access(site: &Site, arguments: &[String]) -> anyhow::Result<Vec<Value>> {
    let mut inventories: Vec<&str> = flag(arguments, "inventory")
        .unwrap_or("karmada")
        .split(',')
        .filter(|name| *name != "none")
        .collect();
    if flag(arguments, "cluster-api-kubeconfig").is_some() {
        inventories.retain(|name| *name != "cluster-api");
    }
    let is_on =
        |switch: &str| arguments.iter().any(|it| it.strip_suffix("=true").unwrap_or(it) == switch);
    if is_on("--cluster-api-join") {
        inventories.push("cluster-api-join");
    }
    if inventories.contains(&"cluster-profile")
        && flag(arguments, "clusterprofile-provider-file").is_none()
    {
        inventories.push("cluster-profile-secrets");
    }
    inventories.extend(flag(arguments, "ocm-cluster-proxy").map(|_| "ocm-proxy"));
    let mut objects: Vec<Value> = load("access", site, arguments)?;
    if let Some(namespace) = flag(arguments, "checkpoint-namespace") {
        for mut object in load("checkpoint", site, arguments)? {
            object["metadata"]["namespace"] = namespace.into();
            objects.push(object);
        }
    }
    if is_on("--accept-agents") {
        objects.extend(load("optional/agents", site, arguments)?);
    }
    for inventory in inventories {
        // Each file ends in its binding.
        let mut own: Vec<Value> = load(&format!("inventories/{inventory}"), site, arguments)?;
        if let (Some(namespace), Some(binding)) = (
            flag(arguments, "inventory-namespace").filter(|_| NAMESPACED.contains(&inventory)),
            own.last_mut(),
        ) {
            (binding["kind"], binding["metadata"]["namespace"]) =
                ("RoleBinding".into(), namespace.into());
        }
        if let Some(account) = flag(arguments, "ocm-service-account").filter(|_| inventory == "ocm")
        {
            own[0]["rules"][1]["resourceNames"] = json!([account]);
        }
        objects.extend(own);
    }
    Ok(objects)
}

pub(super) fn api_services(site: &Site, choices: &Choices) -> anyhow::Result<Vec<Value>> {
    let paths = [
        ("api-services", true),
        ("optional/external-metrics", choices.external_metrics),
        ("optional/metrics-v1", choices.metrics_v1),
    ];
    let chosen = paths
        .into_iter()
        .filter(|(_, is_chosen)| *is_chosen)
        .map(|(path, _)| load(path, site, &[]));
    Ok(chosen.collect::<anyhow::Result<Vec<_>>>()?.concat())
}

fn checkpoint_flag(site: &Site) -> String {
    format!("--checkpoint-namespace={}", site.namespace)
}

/// What has to exist before the Secrets can be filled.
pub(super) fn foundation(site: &Site, choices: &Choices) -> anyhow::Result<Vec<(Side, Value)>> {
    let mut objects: Vec<(Side, Value)> =
        load("namespaces", site, &[])?.into_iter().map(|object| (Side::Host, object)).collect();
    let mut on_control_plane: Vec<Value> =
        access(site, &[&[checkpoint_flag(site)], &choices.arguments[..]].concat())?;
    if site.separate.is_some() {
        on_control_plane.splice(..0, load("namespaces", site, &[])?);
        on_control_plane.extend(load("optional/separate-control-plane", site, &[])?);
    }
    for mut object in on_control_plane {
        if let Some(name) = object.pointer_mut("/spec/externalName") {
            *name = format!("{}.{}", site.service_name(), choices.host_cluster_domain).into();
        }
        objects.push((Side::ControlPlane, object));
    }
    Ok(objects)
}

pub(super) fn workload(site: &Site, choices: &Choices) -> anyhow::Result<Vec<Value>> {
    let mut objects: Vec<Value> = load("workload", site, &[])?;
    let deployment: &mut Value = objects
        .iter_mut()
        .find(|object| object["kind"] == "Deployment")
        .context("there is no Deployment")?;
    let mut arguments: Vec<String> =
        super::site::arguments(deployment)
            .filter(|argument| !argument.starts_with("--inventory="))
            .map(|it| {
                if it.starts_with("--checkpoint-") { checkpoint_flag(site) } else { it.to_owned() }
            })
            .collect();
    choices
        .replicas
        .into_iter()
        .for_each(|replicas| deployment["spec"]["replicas"] = replicas.into());
    let pod: &mut Value = &mut deployment["spec"]["template"]["spec"];
    if site.separate.is_some() {
        arguments.push("--kubeconfig=files/kubeconfig".to_owned());
        // The pods need nothing from the cluster that they run in.
        (pod["serviceAccountName"], pod["automountServiceAccountToken"]) =
            ("default".into(), false.into());
    }
    arguments.extend(choices.arguments.iter().cloned());
    pod["containers"][0]["args"] = arguments.into();
    choices.image.iter().for_each(|image| pod["containers"][0]["image"] = image.as_str().into());
    if let Some(bytes) = choices.memory {
        let resources: &mut Value = &mut pod["containers"][0]["resources"];
        resources["limits"]["memory"] = format!("{}Mi", bytes >> 20).into();
    }
    pod["volumes"][0]["secret"]["optional"] = false.into();
    Ok(objects)
}

pub(super) fn secret<'a>(
    site: &Site,
    name: &str,
    data: impl IntoIterator<Item = (&'a str, &'a [u8])>,
) -> Value {
    use base64::prelude::{BASE64_STANDARD, Engine};
    let mut secret: Value = site.reference("v1", "Secret", name);
    secret["metadata"]["labels"] = json!({OWNER_LABEL: site.namespace});
    secret["data"] = data
        .into_iter()
        .map(|(key, value)| (key.to_owned(), BASE64_STANDARD.encode(value)))
        .collect();
    secret
}

/// The bytes at a JSON pointer that holds base64, or none.
pub(super) fn decoded(object: &Value, pointer: &str) -> Vec<u8> {
    crate::client::kubeconfig::decode_base64(crate::client::objects::text_at(object, pointer), "")
        .unwrap_or_default()
}
