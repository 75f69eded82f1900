//! What the inventories of a control plane are read with.

use tokio::sync::watch;

use super::untrusted::ExecPolicy;
use crate::client::Client;
use crate::client::access::Access;

#[derive(Clone)]
pub struct Clients {
    pub control_plane: Client,
    /// Cluster API's management cluster.
    pub management: Client,
    /// Our own access to the control plane, lent only to a Target that says `self`.
    pub own_access: watch::Receiver<Access>,
    pub exec_policy: ExecPolicy,
    /// The one namespace whose objects count, for the inventories that span namespaces.
    pub namespace: Option<String>,
}
