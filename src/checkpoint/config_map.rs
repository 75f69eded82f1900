//! Keeps the checkpoint in a ConfigMap of the control plane.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use kube::api::DynamicObject;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::format::VERSION;
use crate::client::objects::{Objects, reference, text_at};
use crate::informer::{Informer, Selection};
use crate::model::failure::Failure;

pub const NAME: &str = "fleet-metrics-checkpoint";
const KEY: &str = "checkpoint.json.gz";

/// The stored object. One that does not exist has the defaults.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredCopy {
    pub resource_version: Option<String>,
    /// Of the format, as it is written there. It is empty until a replica has written.
    pub version: String,
    pub bytes: Vec<u8>,
}

/// Where the checkpoint is kept, so that the simulation can give its own.
pub trait Storage: Send + Sync {
    /// Notified when [`Self::read`] may give something else.
    fn changed(&self) -> &Notify;

    /// `None` until the first attempt has ended.
    fn read(&self) -> Option<Result<StoredCopy, Failure>>;

    /// Fails with 409 if the copy is no longer at that resource version.
    fn write(&self, over: Option<String>, bytes: Vec<u8>) -> BoxFuture<'_, Result<(), Failure>>;
}

pub struct ConfigMapStorage {
    objects: Objects,
    namespace: String,
    changed: Arc<Notify>,
    informer: Informer<StoredCopy>,
}

impl ConfigMapStorage {
    pub fn new(client: kube::Client, namespace: &str) -> Self {
        let reduce = |object: DynamicObject| StoredCopy {
            version: text_at(&object.data, "/data/version").to_owned(),
            bytes: BASE64_STANDARD
                .decode(text_at(&object.data["binaryData"][KEY], ""))
                .unwrap_or_default(),
            resource_version: object.metadata.resource_version,
        };
        let (selection, changed) =
            (Selection::all(&client, "v1", "ConfigMap"), Arc::<Notify>::default());
        let informer = Informer::start(selection.named(namespace, NAME), changed.clone(), reduce);
        Self { objects: Objects(client), namespace: namespace.to_owned(), changed, informer }
    }
}

impl Storage for ConfigMapStorage {
    fn changed(&self) -> &Notify {
        &self.changed
    }

    fn read(&self) -> Option<Result<StoredCopy, Failure>> {
        let contents = self.informer.read();
        let copy = || contents.objects.values().next().cloned().unwrap_or_default();
        contents
            .progress
            .problem
            .clone()
            .map(Err)
            .or_else(|| contents.progress.is_listed.then(copy).map(Ok))
    }

    fn write(&self, over: Option<String>, bytes: Vec<u8>) -> BoxFuture<'_, Result<(), Failure>> {
        let mut object: Value = reference("v1", "ConfigMap", &self.namespace, NAME);
        object["metadata"]["resourceVersion"] = over.into();
        object["data"] = json!({"version": VERSION.to_string()});
        object["binaryData"] = json!({KEY: BASE64_STANDARD.encode(bytes)});
        // An apply also creates, and unlike a POST it can be allowed for one name. The manager is
        // not that of `enable`, whose next run would otherwise empty it.
        Box::pin(async move { self.objects.apply_as(NAME, &object).await.map_err(|it| it.failure) })
    }
}
