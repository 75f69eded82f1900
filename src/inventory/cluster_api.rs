//! Members from Cluster API's `Cluster` objects.

use std::sync::Arc;

use kube::api::DynamicObject;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{Inventory, Listing, MemberSpec, Presence, Unready, require_condition};
use super::names;
use crate::informer::{Informer, Selection};

pub const GROUP: &str = "cluster.x-k8s.io";
/// The newest first.
pub const VERSIONS: [&str; 3] = ["v1beta2", "v1beta1", "v1alpha4"];

/// Whether its status says that the control plane is initialized. Cluster API sets `Provisioned`
/// before that, and leaves the field out until it is true.
fn readiness(cluster: DynamicObject) -> Result<bool, Unready> {
    let status = &cluster.data["status"];
    let is_initialized: Option<bool> =
        status["initialization"]["controlPlaneInitialized"].as_bool();
    match status["phase"].as_str().unwrap_or("Pending") {
        _ if cluster.metadata.deletion_timestamp.is_some() => Err(Unready::leaving()),
        "Provisioned" if is_initialized == Some(false) => {
            Err(Unready::because("its control plane is not initialized"))
        }
        "Provisioned" => Ok(is_initialized.is_some()
            || status["controlPlaneReady"] == true
            || require_condition(&cluster, "ControlPlaneInitialized").is_ok()),
        phase => Err(Unready::because(format!("its phase is {phase}"))),
    }
}

pub fn start(clients: &Clients) -> Inventory {
    let (changed, client, policy) =
        (Arc::new(Notify::new()), clients.management.typed(), clients.exec_policy.clone());
    let selection = Selection::all(&client, &format!("{GROUP}/{}", VERSIONS[0]), "Cluster")
        .in_any_of(&VERSIONS)
        .within(clients.namespace.as_deref());
    let clusters = Informer::start(selection, changed.clone(), readiness);
    Inventory::run("cluster-api", client, changed, move |secrets| {
        let contents = clusters.read();
        let members = contents.objects.iter().map(|((namespace, name), readiness)| {
            // The Secret is read by name: those with the same label and type hold CA keys.
            let presence: Presence = match readiness {
                Ok(_) => policy
                    .read_secret(secrets, [namespace, &format!("{name}-kubeconfig"), "value"], None)
                    .into(),
                Err(unready) => Presence::NotReady(unready.clone()),
            };
            MemberSpec {
                origin: format!("{namespace}/{name}"),
                is_unproven: *readiness == Ok(false),
                ..MemberSpec::new(&names::qualified(namespace, name), presence)
            }
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    })
}
