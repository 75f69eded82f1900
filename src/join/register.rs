//! The steps of `karmadactl join`. Each can be repeated.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::joiner::{Joiner, NAMESPACE, ORIGIN_ANNOTATION, OWNER_LABEL, cluster_id};
use crate::client::Client;
use crate::client::access::Access;
use crate::client::objects::{Objects, describe, name_of, reference, text_at};
use crate::inventory::karmada;
use crate::model::labels::is_dns_subdomain;

const RBAC: &str = "rbac.authorization.k8s.io/v1";
const TOKEN_POLLS: u32 = 60;

fn system_object(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    let mut object: Value = reference(api_version, kind, namespace, name);
    object["metadata"]["labels"] = json!({"karmada.io/system": "true"});
    object
}

pub(super) async fn register(joiner: &Joiner, origin: &str, access: &Access) -> anyhow::Result<()> {
    let name: &str = origin.rsplit('/').next().unwrap_or_default();
    ensure!(
        name.len() <= 48 && !name.contains('.') && is_dns_subdomain(name),
        "Karmada allows only names of up to 48 lower-case letters, digits and dashes"
    );
    let (control_plane, member) = (&joiner.control_plane, Objects(Client::new(Ok(access)).typed()));
    let id: String = cluster_id(&member).await?;
    let marked = |mut object: Value| {
        object["metadata"]["labels"][OWNER_LABEL] = joiner.management_uid.as_str().into();
        object["metadata"]["annotations"] = json!({ORIGIN_ANNOTATION: origin});
        object
    };
    let secret_names: [String; 2] = [name.to_owned(), format!("{name}-impersonator")];
    let secrets: [Value; 2] = secret_names
        .each_ref()
        .map(|secret| marked(system_object("v1", "Secret", NAMESPACE, secret)));
    let mut cluster: Value = marked(reference(karmada::API_VERSION, "Cluster", "", name));

    // Nothing is created until every name is known to be free, or ours.
    let registered: Vec<Value> = control_plane.list(&cluster, "").await?;
    if let Some(duplicate) =
        registered.iter().find(|other| other["spec"]["id"] == id && name_of(other) != name)
    {
        bail!("it is already registered as {}", describe(duplicate));
    }
    if let Some(predecessor) =
        own(joiner, origin, &cluster).await?.filter(|current| current["spec"]["id"] != id)
    {
        control_plane.delete(&predecessor).await?;
        bail!("an earlier cluster of this name is being unjoined");
    }
    for secret in &secrets {
        own(joiner, origin, secret).await?;
    }

    let [admin, impersonator] = prepare_member(&member, name).await?;
    control_plane.create(&system_object("v1", "Namespace", "", NAMESPACE)).await?;
    let contents = [
        json!({"token": admin["token"], "caBundle": admin["ca.crt"]}),
        json!({"token": impersonator["token"]}),
    ];
    let mut stored: Vec<Value> = Vec::new();
    for (mut secret, data) in secrets.into_iter().zip(contents) {
        secret["data"] = data;
        stored.push(put(joiner, origin, &secret, "data").await?);
    }
    let [secret_ref, impersonator_ref] =
        secret_names.map(|secret| json!({"namespace": NAMESPACE, "name": secret}));
    cluster["spec"] = json!({
        "syncMode": "Push", "id": id, "apiEndpoint": access.server, "secretRef": secret_ref, "impersonatorSecretRef": impersonator_ref,
        "insecureSkipTLSVerification": access.skip_verification, "proxyURL": access.proxy_url.clone().unwrap_or_default(),
    });
    let cluster: Value = put(joiner, origin, &cluster, "spec").await?;
    let owners: Value = json!([{
        "apiVersion": karmada::API_VERSION, "kind": "Cluster", "name": name, "uid": cluster["metadata"]["uid"],
        "controller": true, "blockOwnerDeletion": true,
    }]);
    for secret in stored.iter().filter(|secret| secret["metadata"]["ownerReferences"] != owners) {
        control_plane.amend(secret, json!({"metadata": {"ownerReferences": owners}})).await?;
    }
    Ok(())
}

/// The object as it is on the control plane. It is an error if somebody else created it.
async fn own(joiner: &Joiner, origin: &str, object: &Value) -> anyhow::Result<Option<Value>> {
    let current: Option<Value> = joiner.control_plane.get(object).await?;
    if let Some(current) = &current {
        ensure!(
            joiner.origin_of(current) == Some(origin),
            "{} exists and was not created for this cluster",
            describe(object)
        );
        ensure!(
            current["metadata"]["deletionTimestamp"].is_null(),
            "{} is still being deleted",
            describe(object)
        );
    }
    Ok(current)
}

/// Creates the object, or brings `field` of our own up to date.
async fn put(joiner: &Joiner, origin: &str, object: &Value, field: &str) -> anyhow::Result<Value> {
    match own(joiner, origin, object).await? {
        Some(current) => {
            Ok(joiner.control_plane.amend(&current, json!({field: object[field]})).await?)
        }
        None => joiner
            .control_plane
            .create(object)
            .await?
            .with_context(|| format!("{} has just appeared", describe(object))),
    }
}

/// Returns the data of the token Secrets of Karmada's two service accounts.
async fn prepare_member(member: &Objects, name: &str) -> anyhow::Result<[Value; 2]> {
    let account: String = format!("karmada-{name}");
    let role_name: String = format!("karmada-controller-manager:{account}");
    let (mut role, mut binding) = (
        system_object(RBAC, "ClusterRole", "", &role_name),
        system_object(RBAC, "ClusterRoleBinding", "", &role_name),
    );
    role["rules"] = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}, {"nonResourceURLs": ["*"], "verbs": ["get"]}]);
    binding["roleRef"] =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role_name});
    binding["subjects"] =
        json!([{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": account}]);
    for object in [system_object("v1", "Namespace", "", NAMESPACE), role, binding] {
        member.create(&object).await?;
    }
    Ok([
        account_token(member, &account).await?,
        account_token(member, "karmada-impersonator").await?,
    ])
}

async fn account_token(member: &Objects, account: &str) -> anyhow::Result<Value> {
    member.create(&system_object("v1", "ServiceAccount", NAMESPACE, account)).await?;
    let mut secret: Value = reference("v1", "Secret", NAMESPACE, account);
    secret["type"] = "kubernetes.io/service-account-token".into();
    secret["metadata"]["annotations"] = json!({"kubernetes.io/service-account.name": account});
    member.create(&secret).await?;
    for _ in 0..TOKEN_POLLS {
        if let Some(filled) =
            member.get(&secret).await?.filter(|filled| !text_at(filled, "/data/token").is_empty())
        {
            return Ok(filled["data"].clone());
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    bail!("{} got no token; is the member's token controller running?", describe(&secret))
}
