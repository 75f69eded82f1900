//! A live copy of some control-plane objects, reduced to what their reader needs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{Api, ApiResource, DynamicObject};
use kube::runtime::watcher::{self, Event};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::client::objects::resource;
use crate::model::failure::Failure;
use crate::pacing::backoff;

/// Watches are renewed this often, which also bounds how long a silent one goes unnoticed.
const WATCH_SECONDS: u32 = 120;
const LONGEST_PAGE: Duration = Duration::from_secs(60);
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

impl Progress {
    pub const LISTED: Self = Self { is_listed: true, problem: None };

    /// The progress of two copies together.
    pub fn and(self, other: &Self) -> Self {
        Self {
            is_listed: self.is_listed && other.is_listed,
            problem: self.problem.or_else(|| other.problem.clone()),
        }
    }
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
    /// If there are any, the version is chosen from these by discovery.
    versions: &'static [&'static str],
}

/// The first of `versions` that the server offers in `group`.
pub async fn served_version(
    client: &kube::Client,
    group: &str,
    versions: &[&'static str],
) -> Result<&'static str, Failure> {
    let groups = client.list_api_groups().await.map_err(|error| Failure::from(&error))?.groups;
    let offered =
        || groups.iter().filter(|served| served.name == group).flat_map(|served| &served.versions);
    let found = versions.iter().find(|wanted| offered().any(|served| served.version == **wanted));
    found
        .copied()
        .ok_or_else(|| Failure::status(404, &format!("no known version of {group} is served")))
}

impl Selection {
    pub fn all(client: &kube::Client, api_version: &str, kind: &str) -> Self {
        let config = watcher::Config::default().timeout(WATCH_SECONDS);
        Self {
            client: client.clone(),
            resource: resource(api_version, kind),
            namespace: None,
            config,
            versions: &[],
        }
    }

    /// One object. The name is part of the request, so RBAC can be limited to it.
    pub fn named(self, namespace: &str, name: &str) -> Self {
        Self {
            namespace: Some(namespace.to_owned()),
            ..self.with_fields(&format!("metadata.name={name}"))
        }
    }

    pub fn with_fields(self, selector: &str) -> Self {
        Self { config: self.config.fields(selector), ..self }
    }

    /// `None` stands for all namespaces.
    pub fn within(self, namespace: Option<&str>) -> Self {
        Self { namespace: namespace.map(str::to_owned), ..self }
    }

    pub fn labelled(self, selector: &str) -> Self {
        Self { config: self.config.labels(selector), ..self }
    }

    pub fn in_any_of(self, versions: &'static [&'static str]) -> Self {
        Self { versions, ..self }
    }

    async fn api(&self) -> Result<Api<DynamicObject>, Failure> {
        let mut served: ApiResource = self.resource.clone();
        if !self.versions.is_empty() {
            let version: &str = served_version(&self.client, &served.group, self.versions).await?;
            served = resource(&format!("{}/{version}", served.group), &served.kind);
        }
        Ok(match &self.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &served),
            None => Api::all_with(self.client.clone(), &served),
        })
    }
}

/// While the API is failing, the last known objects stay. Dropping it ends the watch.
pub struct Informer<T> {
    contents: Arc<Mutex<Contents<T>>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: PartialEq + Send + 'static> Informer<T> {
    /// `changed` is notified when the progress, or what `reduce` keeps, has changed.
    pub fn start(
        selection: Selection,
        changed: Arc<Notify>,
        reduce: fn(DynamicObject) -> T,
    ) -> Self {
        Self::spawn(selection, changed, reduce, true)
    }

    /// For objects that change often: `changed` hears only of the progress.
    pub fn start_quiet(
        selection: Selection,
        changed: Arc<Notify>,
        reduce: fn(DynamicObject) -> T,
    ) -> Self {
        Self::spawn(selection, changed, reduce, false)
    }

    fn spawn(
        selection: Selection,
        changed: Arc<Notify>,
        reduce: fn(DynamicObject) -> T,
        reports_objects: bool,
    ) -> Self {
        let follower =
            Follower { selection, contents: Arc::default(), changed, reduce, reports_objects };
        Self {
            contents: follower.contents.clone(),
            _task: AbortOnDropHandle::new(tokio::spawn(follower.run())),
        }
    }

    pub fn read(&self) -> MutexGuard<'_, Contents<T>> {
        self.contents.lock()
    }
}

impl<T> Default for Contents<T> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), progress: Progress::default() }
    }
}

struct Follower<T> {
    selection: Selection,
    contents: Arc<Mutex<Contents<T>>>,
    changed: Arc<Notify>,
    reduce: fn(DynamicObject) -> T,
    reports_objects: bool,
}

impl<T: PartialEq> Follower<T> {
    async fn run(self) {
        let mut failures: u32 = 0;
        loop {
            let began = tokio::time::Instant::now();
            let Err(cause) = self.list_and_watch().await;
            failures = if began.elapsed() > LONGEST_PAUSE { 1 } else { failures + 1 };
            // An expired resource version is routine, and the next list mends it.
            if !cause.has_code(410) {
                self.contents.lock().progress.problem = Some(cause);
                self.changed.notify_one();
            }
            tokio::time::sleep(backoff(failures, LONGEST_PAUSE)).await;
        }
    }

    async fn list_and_watch(&self) -> Result<std::convert::Infallible, Failure> {
        let mut events = std::pin::pin!(watcher::watcher(
            self.selection.api().await?,
            self.selection.config.clone()
        ));
        // Set while a list is being read. It is swapped in whole.
        let mut listed: Option<BTreeMap<Key, T>> = None;
        loop {
            // A quiet watch is normal, and a quiet list is not.
            let patience: Duration = if listed.is_some() { LONGEST_PAGE } else { Duration::MAX };
            let next = tokio::time::timeout(patience, events.next()).await.ok().flatten();
            let event: Event<DynamicObject> =
                next.ok_or(Failure::Timeout)?.map_err(|error| describe(&error))?;
            let mut contents = self.contents.lock();
            let is_news: bool = match event {
                Event::Init => {
                    listed = Some(BTreeMap::new());
                    false
                }
                Event::InitApply(object) => {
                    listed.get_or_insert_default().insert(key(&object), (self.reduce)(object));
                    false
                }
                Event::InitDone => {
                    *contents = Contents {
                        objects: listed.take().unwrap_or_default(),
                        progress: Progress::LISTED,
                    };
                    true
                }
                Event::Apply(object) => {
                    let (key, kept): (Key, T) = (key(&object), (self.reduce)(object));
                    let differs: bool = contents.objects.get(&key) != Some(&kept);
                    contents.objects.insert(key, kept);
                    differs && self.reports_objects
                }
                Event::Delete(object) => {
                    contents.objects.remove(&key(&object)).is_some() && self.reports_objects
                }
            };
            if is_news {
                self.changed.notify_one();
            }
        }
    }
}

fn key(object: &DynamicObject) -> Key {
    (
        object.metadata.namespace.clone().unwrap_or_default(),
        object.metadata.name.clone().unwrap_or_default(),
    )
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
