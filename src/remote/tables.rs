//! What has to be known of some objects beyond their names and labels. Each table is a watch of one
//! namespace that starts on first use, so that nobody else pays for it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::watch;
use tokio::time::Instant;

use super::connection::{Connection, collection_path};
use super::objects::Object;
use super::watch::{IDLE, Sink, Watcher};
use crate::client::JSON;
use crate::model::failure::Failure;

const MAX_TABLES: usize = 1_000;

/// What a table keeps of one object.
pub trait Row: Send + Sized + 'static {
    fn read(object: Object<'_>) -> Self;
}

/// By namespace and name.
pub type Rows<T> = BTreeMap<(String, String), T>;

pub struct Table<T> {
    rows: Mutex<Rows<T>>,
    /// `None` until the first list has ended.
    state: watch::Sender<Option<Result<(), Failure>>>,
    last_used: Mutex<Instant>,
}

impl<T> Table<T> {
    pub fn rows(&self) -> MutexGuard<'_, Rows<T>> {
        self.rows.lock()
    }
}

impl<T: Row> Sink for &Table<T> {
    type Draft = Rows<T>;
    const ACCEPT: [&'static str; 2] = [JSON; 2];
    const OBJECT_BYTES: usize = 700;

    fn add(draft: &mut Rows<T>, object: Object<'_>) {
        draft.insert(
            (object.metadata.namespace.to_string(), object.metadata.name.to_string()),
            T::read(object),
        );
    }

    fn replace(&self, draft: Rows<T>) {
        *self.rows() = draft;
        self.mark_live();
    }

    fn put(&self, object: Object<'_>) {
        Self::add(&mut self.rows(), object);
    }

    fn remove(&self, Object { metadata, .. }: Object<'_>) {
        self.rows().remove(&(metadata.namespace.into_owned(), metadata.name.into_owned()));
    }

    fn mark_live(&self) {
        self.state.send_replace(Some(Ok(())));
    }

    fn mark_stale(&self, cause: &Failure) {
        self.state.send_replace(Some(Err(cause.clone())));
    }
}

pub struct Tables<T> {
    connection: Arc<Connection>,
    /// By collection path.
    open: Mutex<HashMap<String, Arc<Table<T>>>>,
}

impl<T: Row> Tables<T> {
    pub fn new(connection: &Arc<Connection>) -> Arc<Self> {
        Arc::new(Self { connection: connection.clone(), open: Mutex::default() })
    }

    /// The table of `resource` under the API `root`, once it is current.
    pub async fn open(
        self: &Arc<Self>,
        root: &str,
        namespace: Option<&str>,
        resource: &str,
    ) -> Result<Arc<Table<T>>, Failure> {
        let table: Arc<Table<T>> =
            self.find_or_start(collection_path(root, namespace, resource))?;
        let mut states = table.state.subscribe();
        let first =
            tokio::time::timeout(self.connection.limits().total, states.wait_for(Option::is_some))
                .await;
        first.ok().and_then(|state| state.ok()?.clone()).unwrap_or(Err(Failure::Timeout))?;
        Ok(table)
    }

    fn find_or_start(self: &Arc<Self>, path: String) -> Result<Arc<Table<T>>, Failure> {
        let mut tables = self.open.lock();
        if let Some(table) = tables.get(&path) {
            *table.last_used.lock() = Instant::now();
            return Ok(table.clone());
        }
        if tables.len() >= MAX_TABLES {
            return Err(Failure::PastLimit("namespaces watched in detail", MAX_TABLES));
        }
        let table = Arc::new(Table {
            rows: Mutex::default(),
            state: watch::Sender::new(None),
            last_used: Instant::now().into(),
        });
        tables.insert(path.clone(), table.clone());
        let (all, own) = (self.clone(), table.clone());
        self.connection.context.spawn(async move {
            let retire = || {
                let mut tables = all.open.lock();
                own.last_used.lock().elapsed() >= IDLE && tables.remove(&path).is_some()
            };
            Watcher::new(&all.connection, &*own, path.clone()).run_until(retire).await;
        });
        Ok(table)
    }
}
