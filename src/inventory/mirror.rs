//! A live copy of some control-plane objects, reduced to what their reader needs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::client::failure::Failure;
use crate::pacing::backoff;

/// Watches are renewed this often, which also bounds how long a silent one goes unnoticed.
const WATCH_SECONDS: u32 = 120;
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// An object's namespace and name.
pub type Key = (String, String);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Whether a whole list has ever been read.
    pub is_listed: bool,
    /// Why the copy may be out of date.
    pub problem: Option<Failure>,
}

#[derive(Debug)]
pub struct Contents<T> {
    pub objects: BTreeMap<Key, T>,
    pub progress: Progress,
}

/// Which objects to copy.
#[derive(Clone)]
pub struct Selection {
    client: kube::Client,
    resource: ApiResource,
    namespace: Option<String>,
    config: watcher::Config,
}

pub fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

impl Selection {
    pub fn all(client: &kube::Client, api_version: &str, kind: &str) -> Self {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        Self {
            client: client.clone(),
            resource: resource(api_version, kind),
            namespace: None,
            config,
        }
    }

    /// One object. The name is part of the request, so RBAC can be limited to it.
    pub fn named(self, namespace: &str, name: &str) -> Self {
        let config = self.config.fields(&format!("metadata.name={name}"));
        Self { namespace: Some(namespace.to_owned()), config, ..self }
    }

    fn api(&self) -> Api<DynamicObject> {
        match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &self.resource),
            None => Api::all_with(self.client.clone(), &self.resource),
        }
    }
}

/// While the API is failing, the last known objects stay. Dropping it ends the watch.
pub struct Mirror<T> {
    contents: Arc<Mutex<Contents<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: PartialEq + Send + 'static> Mirror<T> {
    /// `changed` is notified when what `reduce` keeps has changed.
    pub fn start(
        selection: Selection,
        changed: Arc<Notify>,
        reduce: fn(DynamicObject) -> T,
    ) -> Self {
        let contents = Arc::new(Mutex::new(Contents {
            objects: BTreeMap::new(),
            progress: Progress::default(),
        }));
        let task = tokio::spawn(follow(selection, contents.clone(), changed, reduce));
        Self { contents, _task: AbortOnDropHandle::new(task) }
    }

    pub fn read(&self) -> MutexGuard<'_, Contents<T>> {
        self.contents.lock()
    }
}

async fn follow<T: PartialEq>(
    selection: Selection,
    contents: Arc<Mutex<Contents<T>>>,
    changed: Arc<Notify>,
    reduce: fn(DynamicObject) -> T,
) {
    let key = |object: &DynamicObject| {
        let metadata = &object.metadata;
        (metadata.namespace.clone().unwrap_or_default(), metadata.name.clone().unwrap_or_default())
    };
    let mut failures: u32 = 0;
    loop {
        let mut events =
            std::pin::pin!(watcher::watcher(selection.api(), selection.config.clone()));
        let mut listed: BTreeMap<Key, T> = BTreeMap::new();
        let cause: Failure = loop {
            let next = tokio::time::timeout(
                Duration::from_secs(3 * u64::from(WATCH_SECONDS)),
                events.next(),
            );
            let event = match next.await {
                Ok(Some(Ok(event))) => event,
                Ok(Some(Err(error))) => break describe(&error),
                // A quiet watch is normal, a quiet list is not.
                Err(_)
                    if failures == 0 && listed.is_empty() && contents.lock().progress.is_listed =>
                {
                    continue;
                }
                Ok(None) | Err(_) => break Failure::Timeout,
            };
            let mut contents = contents.lock();
            let has_changed: bool = match event {
                Event::Init => {
                    listed.clear();
                    false
                }
                Event::InitApply(object) => {
                    listed.insert(key(&object), reduce(object));
                    false
                }
                Event::InitDone => {
                    failures = 0;
                    let progress = Progress { is_listed: true, problem: None };
                    *contents = Contents { objects: std::mem::take(&mut listed), progress };
                    true
                }
                Event::Apply(object) => {
                    let (key, kept): (Key, T) = (key(&object), reduce(object));
                    let differs: bool = contents.objects.get(&key) != Some(&kept);
                    contents.objects.insert(key, kept);
                    differs
                }
                Event::Delete(object) => contents.objects.remove(&key(&object)).is_some(),
            };
            if has_changed {
                changed.notify_one();
            }
        };
        failures += 1;
        // An expired resource version is routine, and the next list mends it.
        if !cause.has_code(410) {
            contents.lock().progress.problem = Some(cause);
            changed.notify_one();
        }
        tokio::time::sleep(backoff(failures, LONGEST_PAUSE)).await;
    }
}

fn describe(error: &watcher::Error) -> Failure {
    match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => cause.into(),
        watcher::Error::WatchError(status) => Failure::status(status.code, &status.message),
        watcher::Error::NoResourceVersion => Failure::invalid("no resource version"),
    }
}
