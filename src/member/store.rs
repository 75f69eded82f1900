//! What has to be known of some objects beyond their names and labels. Each store is a watch of one
//! namespace that starts on first use, so that nobody else pays for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::api_client::{ApiClient, collection_path};
use super::reflector::{IDLE, Reflector, Sink};
use crate::client::JSON;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::objects::Object;
use crate::model::pod::PodDetails;

const MAX_STORES: usize = 1_000;
const LONGEST_FIRST_LIST: Duration = Duration::from_secs(60);
/// What a row takes besides its own weight: its names, and its place in the store.
const ROW_BYTES: usize = 200;

/// What a store keeps of one object.
pub trait Row: Send + Sized + 'static {
    fn read(object: Object<'_>) -> Result<Self, Failure>;

    /// Roughly the bytes held.
    fn weight(&self) -> usize;
}

impl Row for Labels {
    fn read(object: Object<'_>) -> Result<Self, Failure> {
        Ok(object.metadata.labels.unwrap_or_default())
    }

    fn weight(&self) -> usize {
        self.weight()
    }
}

/// A pod that cannot be read fails the store, since leaving it out would lower a total.
impl Row for Arc<PodDetails> {
    fn read(object: Object<'_>) -> Result<Self, Failure> {
        PodDetails::read(object).map(Self::new)
    }

    fn weight(&self) -> usize {
        PodDetails::weight(self)
    }
}

/// By namespace and name.
pub type Rows<T> = BTreeMap<(String, String), T>;

pub struct Store<T> {
    rows: Mutex<Rows<T>>,
    /// `None` until the first list has ended.
    state: watch::Sender<Option<Result<(), Failure>>>,
    last_used: Mutex<Instant>,
}

impl<T> Store<T> {
    pub fn rows(&self) -> MutexGuard<'_, Rows<T>> {
        self.rows.lock()
    }
}

fn key_of(Object { metadata, .. }: &Object<'_>) -> (String, String) {
    (metadata.namespace.to_string(), metadata.name.to_string())
}

fn bytes_of(row: Option<&impl Row>) -> isize {
    row.map_or(0, |row| (ROW_BYTES + row.weight()) as isize)
}

impl<T: Row> Sink for &Store<T> {
    type Draft = Rows<T>;
    const ACCEPT: [&'static str; 2] = [JSON; 2];

    fn add(draft: &mut Rows<T>, object: Object<'_>) -> Result<isize, Failure> {
        let (key, row) = (key_of(&object), T::read(object)?);
        Ok(bytes_of(Some(&row)) - bytes_of(draft.insert(key, row).as_ref()))
    }

    fn replace(&self, draft: Rows<T>) {
        *self.rows() = draft;
        self.mark_live();
    }

    fn put(&self, object: Object<'_>) -> Result<isize, Failure> {
        Self::add(&mut self.rows(), object)
    }

    fn remove(&self, object: Object<'_>) -> isize {
        -bytes_of(self.rows().remove(&key_of(&object)).as_ref())
    }

    fn mark_live(&self) {
        self.state.send_replace(Some(Ok(())));
    }

    fn mark_stale(&self, cause: &Failure) {
        self.state.send_replace(Some(Err(cause.clone())));
    }
}

/// The stores of one resource in one member.
pub struct Stores<T> {
    api: ApiClient,
    /// Such as `["/api/v1", "pods"]`.
    resource: [&'static str; 2],
    /// By namespace, where the empty name stands for all.
    open: Mutex<HashMap<String, Arc<Store<T>>>>,
}

impl<T: Row> Stores<T> {
    pub fn new(api: &ApiClient, resource: [&'static str; 2]) -> Arc<Self> {
        Arc::new(Self { api: api.clone(), resource, open: Mutex::default() })
    }

    /// That namespace's store, once it is current.
    pub async fn open(self: &Arc<Self>, namespace: Option<&str>) -> Result<Arc<Store<T>>, Failure> {
        let store: Arc<Store<T>> = self.find_or_start(namespace.unwrap_or_default())?;
        let mut states = store.state.subscribe();
        let first = timeout(LONGEST_FIRST_LIST, states.wait_for(Option::is_some)).await;
        first.ok().and_then(|state| state.ok()?.clone()).unwrap_or(Err(Failure::Timeout))?;
        Ok(store)
    }

    fn find_or_start(self: &Arc<Self>, namespace: &str) -> Result<Arc<Store<T>>, Failure> {
        let mut stores = self.open.lock();
        if let Some(store) = stores.get(namespace) {
            *store.last_used.lock() = Instant::now();
            return Ok(store.clone());
        }
        if stores.len() >= MAX_STORES {
            return Err(Failure::PastLimit("namespaces watched in detail", MAX_STORES));
        }
        let store = Arc::new(Store {
            rows: Mutex::default(),
            state: watch::Sender::new(None),
            last_used: Instant::now().into(),
        });
        stores.insert(namespace.to_owned(), store.clone());
        self.api.context.spawn(self.clone().fill(namespace.to_owned(), store.clone()));
        Ok(store)
    }

    async fn fill(self: Arc<Self>, name: String, store: Arc<Store<T>>) {
        let wanted_until = || {
            let (mut stores, until) = (self.open.lock(), *store.last_used.lock() + IDLE);
            (Instant::now() < until || stores.remove(&name).is_none()).then_some(until)
        };
        let ([root, resource], namespace) =
            (self.resource, Some(&*name).filter(|it| !it.is_empty()));
        let path: String = collection_path(root, namespace, resource);
        Reflector::new(&self.api, &*store, path, namespace).run_while(wanted_until).await;
    }
}
