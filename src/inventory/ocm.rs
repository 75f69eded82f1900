//! Members from Open Cluster Management's `ManagedCluster` objects, with the token of a
//! ManagedServiceAccount.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use http::Uri;
use kube::api::DynamicObject;
use serde_json::Value;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec, Presence, Unready, require_condition};
use super::secrets::{Secrets, Unusable};
use crate::client::access::Access;
use crate::client::kubeconfig::decode_base64;
use crate::client::objects::text_at;
use crate::informer::{Informer, Selection};

const PROXY_SECRET: &str = "cluster-proxy-user-serving-cert";
const PROXY_NAMESPACE: &str = "open-cluster-management-addon";

/// Its first client config, which may be null.
fn client_config(cluster: DynamicObject) -> Result<Value, Unready> {
    require_condition(&cluster, "ManagedClusterConditionAvailable")?;
    Ok(cluster.data["spec"]["managedClusterClientConfigs"][0].clone())
}

/// `proxy` is the URL of cluster-proxy's user server.
pub fn start(clients: &Clients, account: String, proxy: Option<Uri>) -> Inventory {
    let (changed, client) = (Arc::new(Notify::new()), clients.control_plane.typed());
    let selection =
        Selection::all(&client, "cluster.open-cluster-management.io/v1", "ManagedCluster");
    let clusters = Informer::start(selection, changed.clone(), client_config);
    Inventory::run("ocm", client, changed, move |secrets| {
        let contents = clusters.read();
        let members = contents.objects.iter().map(|((_, name), config)| {
            let presence: Presence = match config {
                Ok(config) => access([name, &account], config, proxy.as_ref(), secrets).into(),
                Err(unready) => Presence::NotReady(unready.clone()),
            };
            MemberSpec::new(name, presence)
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    })
}

fn access(
    [name, account]: [&str; 2],
    config: &Value,
    proxy: Option<&Uri>,
    secrets: &mut Secrets,
) -> Result<Access, Unusable> {
    let token: Vec<u8> = secrets.value(name, account, "token")?;
    let (server, ca_bundle): (String, Vec<u8>) = match (proxy, text_at(config, "/url")) {
        (Some(proxy), _) => {
            let service =
                proxy.host().and_then(|host| host.strip_prefix("cluster-proxy-addon-user."));
            let namespace: &str =
                service.and_then(|it| it.split('.').next()).unwrap_or(PROXY_NAMESPACE);
            let server: String = format!("{}/{name}", proxy.to_string().trim_end_matches('/'));
            (server, secrets.value(namespace, PROXY_SECRET, "tls.crt")?)
        }
        (None, "") => {
            return Err(anyhow!("it has no client URL; give its Klusterlet an externalServerURL, or use --ocm-cluster-proxy").into());
        }
        (None, url) => match text_at(config, "/caBundle") {
            "" => (url.to_owned(), secrets.value_or_empty(name, account, "ca.crt")?),
            encoded => (url.to_owned(), decode_base64(encoded, "caBundle")?),
        },
    };
    let token: String = String::from_utf8(token).ok().context("the token is not text")?;
    Ok(Access { server, token: Some(token), ca_bundle: Some(ca_bundle), ..Access::default() })
}
