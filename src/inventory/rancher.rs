//! Members from Rancher's provisioning `Cluster` objects. Their kubeconfigs lead through Rancher's proxy.

use std::sync::Arc;

use kube::api::DynamicObject;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec, Presence, Unready, require_condition};
use super::names;
use crate::client::objects::text_at;
use crate::informer::{Informer, Selection};

/// The name of its kubeconfig's Secret. `status.ready` never returns to false, and the condition `Ready`
/// is false during every upgrade, so only `Connected` tells of a loss.
fn secret_name(cluster: DynamicObject) -> Result<String, Unready> {
    let mut conditions = cluster.data["status"]["conditions"].as_array().into_iter().flatten();
    if cluster.metadata.deletion_timestamp.is_some()
        || conditions.any(|it| it["type"] == "Connected")
    {
        require_condition(&cluster, "Connected")?;
    }
    match text_at(&cluster.data, "/status/clientSecretName") {
        "" => Err(Unready::because("Rancher has not made its kubeconfig yet")),
        name => Ok(name.to_owned()),
    }
}

pub fn start(clients: &Clients) -> Inventory {
    let (changed, client, policy) =
        (Arc::new(Notify::new()), clients.control_plane.typed(), clients.exec_policy.clone());
    let selection = Selection::all(&client, "provisioning.cattle.io/v1", "Cluster")
        .within(clients.namespace.as_deref());
    let clusters = Informer::start(selection, changed.clone(), secret_name);
    Inventory::run("rancher", client, changed, move |secrets| {
        let contents = clusters.read();
        let members = contents.objects.iter().map(|((namespace, name), secret)| {
            let presence: Presence = match secret {
                Ok(secret) => {
                    policy.read_secret(secrets, [namespace, secret, "value"], None).into()
                }
                Err(unready) => Presence::NotReady(unready.clone()),
            };
            MemberSpec::new(&names::qualified(namespace, name), presence)
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    })
}
