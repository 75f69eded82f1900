//! A cluster's pods in memory, listed and watched as kube-apiserver would have it.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::client::reply::Reply;
use crate::member::api_client::{ApiServer, Requested, WatchBody};
use crate::model::failure::Failure;
use crate::model::labels::Labels;

#[derive(Clone, Debug)]
pub struct FakePod {
    pub labels: Labels,
    pub started: Timestamp,
    pub ready_since: Option<Timestamp>,
}

#[derive(Default)]
pub struct Etcd {
    /// By namespace and name.
    pub pods: BTreeMap<(&'static str, String), FakePod>,
    /// Each one's namespace and line, and when watches get it. Their number is the resource version.
    events: Vec<(&'static str, String, Instant)>,
    failure: Option<Failure>,
    /// Grows whenever the open watches are cut.
    connection: u32,
}

#[derive(Default)]
pub struct FakeApiServer {
    pub etcd: watch::Sender<Etcd>,
    /// How late a watch reports a change.
    pub lag: Duration,
}

fn to_json((namespace, name): &(&str, String), pod: &FakePod, version: usize) -> String {
    let (labels, started) = (serde_json::to_string(&pod.labels).unwrap(), pod.started);
    let (status, since) = pod.ready_since.map_or(("False", started), |since| ("True", since));
    let container = r#"{"name":"app","resources":{"requests":{"cpu":"1"}}}"#;
    format!(
        r#"{{"metadata":{{"namespace":"{namespace}","name":"{name}","uid":"{name}","labels":{labels},"resourceVersion":"{version}"}},"spec":{{"containers":[{container}]}},"status":{{"phase":"Running","startTime":"{started}","conditions":[{{"type":"Ready","status":"{status}","lastTransitionTime":"{since}"}}]}}}}"#
    )
}

/// Which namespaces' pods a path is about. There are no nodes.
fn scope_of(path: &str) -> impl Fn(&str) -> bool + use<> {
    let collection: String = path.split('?').next().unwrap().to_owned();
    move |namespace| collection == "/api/v1/pods" || collection.split('/').nth(4) == Some(namespace)
}

impl FakeApiServer {
    pub fn put(&self, namespace: &'static str, name: &str, pod: Option<FakePod>) {
        self.etcd.send_modify(|Etcd { pods, events, .. }| {
            let key = (namespace, name.to_owned());
            let (change, pod) = match (pods.remove(&key), pod) {
                (Some(old), None) => ("DELETED", old),
                (old, new) => {
                    pods.insert(key.clone(), new.clone().unwrap());
                    (if old.is_some() { "MODIFIED" } else { "ADDED" }, new.unwrap())
                }
            };
            let object: String = to_json(&key, &pod, events.len() + 1);
            let line: String = format!("{{\"type\":\"{change}\",\"object\":{object}}}\n");
            events.push((namespace, line, Instant::now() + self.lag));
        });
    }

    /// Cuts the open watches if it begins to fail.
    pub fn fail(&self, failure: Option<Failure>) {
        self.etcd.send_modify(|etcd| {
            etcd.connection += u32::from(failure.is_some());
            etcd.failure = failure;
        });
    }

    /// An empty cluster takes its place. Unless that `is_noticed`, no connection breaks.
    pub fn rebuild(&self, is_noticed: bool) {
        self.etcd.send_modify(|etcd| {
            *etcd = Etcd { connection: etcd.connection + u32::from(is_noticed), ..Etcd::default() };
        });
    }
}

struct OpenWatch<F> {
    etcd: watch::Receiver<Etcd>,
    is_in_scope: F,
    connection: u32,
    version: usize,
    /// `None` once it has ended.
    end: Option<Instant>,
}

impl<F: Fn(&str) -> bool> OpenWatch<F> {
    async fn next_line(&mut self) -> Option<Result<Bytes, Failure>> {
        loop {
            let end: Instant = self.end?;
            let (next, is_cut, latest) = {
                let etcd = self.etcd.borrow_and_update();
                (
                    etcd.events.get(self.version).cloned(),
                    etcd.connection != self.connection,
                    etcd.events.len(),
                )
            };
            match next {
                _ if is_cut => return Some(Err(Failure::Unreachable("reset".to_owned()))),
                Some((namespace, line, due)) if due <= Instant::now() => {
                    self.version += 1;
                    if (self.is_in_scope)(namespace) {
                        return Some(Ok(line.into()));
                    }
                }
                // A watch from a version that is yet to come gets no bookmark either.
                _ if Instant::now() >= end => {
                    let object =
                        format!(r#"{{"metadata":{{"resourceVersion":"{}"}}}}"#, self.version);
                    self.end = None;
                    let bookmark = format!("{{\"type\":\"BOOKMARK\",\"object\":{object}}}\n");
                    return (self.version <= latest).then(|| Ok(bookmark.into()));
                }
                next => {
                    let until: Instant = next.map_or(end, |(.., due)| due.min(end));
                    tokio::select! { biased; () = sleep_until(until) => {}, _ = self.etcd.changed() => {} }
                }
            }
        }
    }
}

impl ApiServer for FakeApiServer {
    fn get<'a>(&'a self, path: &'a str, _: &'a str) -> Requested<'a, Reply> {
        let (etcd, is_in_scope) = (self.etcd.borrow(), scope_of(path));
        let pods = etcd.pods.iter().filter(|((namespace, _), _)| is_in_scope(namespace));
        let items: Vec<String> = pods.map(|(key, pod)| to_json(key, pod, 0)).collect();
        let (version, items) = (etcd.events.len(), items.join(","));
        let list = format!(r#"{{"metadata":{{"resourceVersion":"{version}"}},"items":[{items}]}}"#);
        Box::pin(std::future::ready(etcd.failure.clone().map_or(Ok(Reply::of(list)), Err)))
    }

    fn watch<'a>(&'a self, path: &'a str, _: &'a str) -> Requested<'a, WatchBody> {
        let number = |name: &str| {
            path.split(name).nth(1).unwrap().split('&').next().unwrap().parse().unwrap()
        };
        let open = OpenWatch {
            etcd: self.etcd.subscribe(),
            is_in_scope: scope_of(path),
            connection: self.etcd.borrow().connection,
            version: number("resourceVersion="),
            end: Some(Instant::now() + Duration::from_secs(number("timeoutSeconds=") as u64)),
        };
        let lines = futures_util::stream::unfold(open, async |mut open| {
            Some((open.next_line().await?, open))
        });
        Box::pin(std::future::ready(
            self.etcd.borrow().failure.clone().map_or(Ok(lines.boxed()), Err),
        ))
    }

    fn replaced(&self) -> BoxFuture<'static, bool> {
        Box::pin(std::future::pending())
    }
}
