//! Members from Argo CD's cluster Secrets.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use kube::api::DynamicObject;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec};
use super::secrets::{SecretData, Unusable, secret_data};
use super::untrusted::ExecPolicy;
use crate::client::access::{Access, ExecPlugin};
use crate::client::kubeconfig::decode_base64;
use crate::informer::{Informer, Selection};
use crate::model::scope::Scope;
use crate::model::text::{decode_file, is_path_segment};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ArgoConfig {
    bearer_token: Option<String>,
    username: Option<String>,
    password: Option<String>,
    tls_client_config: Option<Tls>,
    proxy_url: Option<String>,
    exec_provider_config: Option<Exec>,
    aws_auth_config: Option<Aws>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Tls {
    insecure: bool,
    server_name: Option<String>,
    ca_data: Option<String>,
    cert_data: Option<String>,
    key_data: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Exec {
    command: String,
    args: Option<Vec<String>>,
    env: Option<BTreeMap<String, String>>,
    api_version: String,
    provide_cluster_info: bool,
    config: Option<serde_json::Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Aws {
    cluster_name: Option<String>,
    #[serde(rename = "roleARN")]
    role: Option<String>,
    profile: Option<String>,
}

pub fn start(clients: &Clients, namespace: &str) -> Inventory {
    let (changed, client, policy) =
        (Arc::new(Notify::new()), clients.control_plane.typed(), clients.exec_policy.clone());
    let selection = Selection::all(&client, "v1", "Secret")
        .within(Some(namespace))
        .labelled("argocd.argoproj.io/secret-type=cluster");
    let reduce =
        |secret: DynamicObject| (secret.metadata.creation_timestamp.clone(), secret_data(secret));
    let clusters = Informer::start(selection, changed.clone(), reduce);
    Inventory::run("argocd", client, changed, move |_| {
        let contents = clusters.read();
        let mut secrets: Vec<_> = contents.objects.iter().collect();
        // Of two clusters with one name, the older keeps it.
        secrets.sort_by_key(|(_, (created, _))| created);
        let members = secrets.into_iter().map(|((_, secret), (_, data))| {
            let namespaces: Vec<String> = text(data, "namespaces")
                .split(',')
                .map(str::trim)
                .filter(|name| is_path_segment(name))
                .map(str::to_owned)
                .collect();
            let scope = Scope {
                has_cluster_objects: text(data, "clusterResources") == "true",
                ..Scope::only(namespaces)
            };
            let name: String = Some(text(data, "name"))
                .filter(|name| !name.is_empty())
                .unwrap_or_else(|| secret.clone());
            let presence = access(data, &policy)
                .with_context(|| format!("Secret {secret}"))
                .map_err(Unusable::from)
                .into();
            let scope: Scope =
                if text(data, "namespaces").is_empty() { Scope::default() } else { scope };
            MemberSpec { origin: secret.clone(), scope, ..MemberSpec::new(&name, presence) }
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    })
}

fn text(data: &SecretData, key: &str) -> String {
    data.get(key).and_then(|value| decode_file(value)).unwrap_or_default().trim().to_owned()
}

fn access(data: &SecretData, policy: &ExecPolicy) -> anyhow::Result<Access> {
    let present = |field: Option<String>| field.filter(|value| !value.is_empty());
    let config: ArgoConfig = serde_json::from_str(
        &present(Some(text(data, "config"))).unwrap_or_else(|| "{}".to_owned()),
    )
    .map_err(|error| {
        anyhow!("config is not valid at line {}, column {}", error.line(), error.column())
    })?;
    let tls: Tls = config.tls_client_config.unwrap_or_default();
    let pem = |field: Option<String>, name: &str| {
        present(field).map(|encoded| decode_base64(&encoded, name)).transpose()
    };
    let mut access = Access {
        server: present(Some(text(data, "server")))
            .context("it has no server")?
            .trim_end_matches('/')
            .to_owned(),
        ca_bundle: pem(tls.ca_data.clone(), "caData")?,
        skip_verification: tls.insecure,
        server_name: present(tls.server_name),
        proxy_url: present(config.proxy_url),
        identity: pem(tls.cert_data, "certData")?.zip(pem(tls.key_data, "keyData")?),
        ..Access::default()
    };
    if let Some(aws) = config.aws_auth_config {
        let options = [
            ("--cluster-name", aws.cluster_name),
            ("--role-arn", aws.role),
            ("--profile", aws.profile),
        ];
        let arguments = options
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.to_owned(), present(value)?]))
            .flatten();
        access.exec = Some(ExecPlugin {
            api_version: "client.authentication.k8s.io/v1beta1".to_owned(),
            command: "argocd-k8s-auth".to_owned(),
            args: ["aws".to_owned()].into_iter().chain(arguments).collect(),
            ..ExecPlugin::default()
        });
    } else if let Some(exec) = config.exec_provider_config {
        access.exec = Some(ExecPlugin {
            api_version: exec.api_version,
            command: exec.command,
            args: exec.args.unwrap_or_default(),
            env: exec.env.into_iter().flatten().collect(),
            cluster_info: exec.provide_cluster_info.then(|| json!({"server": access.server, "certificate-authority-data": tls.ca_data, "config": exec.config})),
            ..ExecPlugin::default()
        });
    } else {
        (access.token, access.basic) =
            (present(config.bearer_token), present(config.username).zip(config.password));
    }
    access.exec.iter().try_for_each(|plugin| policy.check(plugin))?;
    let has_credentials: bool = access.exec.is_some()
        || access.token.is_some()
        || access.basic.is_some()
        || access.identity.is_some();
    ensure!(has_credentials, "it holds no credentials, and ours are never lent; add a bearerToken");
    Ok(access)
}
