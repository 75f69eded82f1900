//! What scraping has to know beyond names and labels: where pods run, how to scrape them, and
//! which are behind a Service. Each table is a watch of one namespace that starts on first use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio::time::Instant;

use super::endpoint::scrape_path;
use crate::client::JSON;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::remote::connection::{Connection, collection_path};
use crate::remote::objects::Object;
use crate::remote::watch::{IDLE, Sink, Watcher};

const MAX_TABLES: usize = 1_000;

/// What a table keeps of one object.
pub trait Row: Send + Sized + 'static {
    fn read(object: Object<'_>) -> Self;
}

pub struct PodFacts {
    pub uid: String,
    pub labels: Labels,
    pub node: String,
    pub is_running: bool,
    pub scrape_path: Option<Result<String, &'static str>>,
}

pub struct EndpointSlice {
    pub service: String,
    /// An endpoint that is no pod has an empty name.
    pub ready_pods: Vec<String>,
}

fn part<T: DeserializeOwned + Default>(raw: Option<&RawValue>) -> T {
    raw.and_then(|raw| serde_json::from_str(raw.get()).ok()).unwrap_or_default()
}

impl Row for Labels {
    fn read(object: Object<'_>) -> Self {
        object.metadata.labels.unwrap_or_default()
    }
}

impl Row for PodFacts {
    fn read(pod: Object<'_>) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Fields {
            node_name: String,
            phase: String,
            containers: Vec<Fields>,
            ports: Vec<Fields>,
            container_port: u16,
        }
        let (spec, status, metadata): (Fields, Fields, _) =
            (part(pod.spec), part(pod.status), pod.metadata);
        let first_port: Option<u16> = spec
            .containers
            .iter()
            .flat_map(|container| &container.ports)
            .map(|port| port.container_port)
            .next();
        Self {
            scrape_path: scrape_path(
                [&metadata.namespace, &metadata.name],
                &part(metadata.annotations),
                first_port,
            ),
            uid: metadata.uid.into_owned(),
            labels: metadata.labels.unwrap_or_default(),
            node: spec.node_name,
            is_running: status.phase == "Running",
        }
    }
}

impl Row for EndpointSlice {
    fn read(slice: Object<'_>) -> Self {
        let endpoints: Vec<serde_json::Value> = part(slice.endpoints);
        // An unknown readiness counts as ready, as it does for kube-proxy.
        let ready = endpoints
            .iter()
            .filter(|endpoint| endpoint["conditions"]["ready"] != false)
            .map(|endpoint| &endpoint["targetRef"]);
        Self {
            service: slice
                .metadata
                .labels
                .unwrap_or_default()
                .get("kubernetes.io/service-name")
                .unwrap_or_default()
                .to_owned(),
            ready_pods: ready
                .map(|target| {
                    target["name"]
                        .as_str()
                        .filter(|_| target["kind"] == "Pod")
                        .unwrap_or_default()
                        .to_owned()
                })
                .collect(),
        }
    }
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
            return Err(Failure::PastLimit("namespaces being scraped", MAX_TABLES));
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
