//! Keeps an index current with a metadata-only list and watch.
//!
//! kube's watcher buffers without limit and takes five minutes to notice silence, which a bad
//! member must not be able to cause.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use tokio::time::Instant;

use super::budget::Priority;
use super::discovery::pause_after;
use super::index::{Index, Objects};
use super::{Link, METADATA_LIST};
use crate::client::failure::Failure;
use crate::client::reply::{Limits, next_chunk};
use crate::model::labels::Labels;
use crate::model::query::Kind;
use crate::model::text::url_escaped;
use crate::pacing::jittered;

const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const PAGE_SIZE: usize = 500;
const MAX_PAGES: usize = 4_000;
const MAX_OBJECTS: usize = 2_000_000;
/// etcd stores no object above 1.5 MiB.
const MAX_EVENT_BYTES: usize = 4 << 20;
/// The server is asked to end each watch after at most this long. One that outlives it by
/// [`OVERDUE`] has gone silent, which pings on a healthy connection would never show.
const WATCH_LENGTH: Duration = Duration::from_secs(36);
const OVERDUE: Duration = Duration::from_secs(4);
/// How long a refusal stands before the watch is tried again.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);
/// A list that takes longer is reported, and goes on.
const SLOW_LIST: Duration = Duration::from_secs(30);
const NAMESPACE_IDLE: Duration = Duration::from_secs(300);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    labels: Option<Labels>,
    #[serde(rename = "continue")]
    next_page: String,
}

#[derive(Deserialize)]
struct Object<'a> {
    #[serde(borrow, default)]
    metadata: Metadata<'a>,
    /// Set when the object is the `Status` of an error event.
    code: Option<u16>,
}

#[derive(Deserialize)]
struct Page<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    #[serde(borrow, deserialize_with = "Option::deserialize")]
    items: Option<Vec<Object<'a>>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    r#type: &'a str,
    #[serde(borrow)]
    object: Object<'a>,
}

pub async fn follow_cluster(link: Arc<Link>, kind: Kind) {
    Watcher::new(&link, kind, None).run().await;
}

/// Watches one namespace's pods until nobody asks about it any more.
pub fn start_namespace(link: &Arc<Link>, namespace: &str, now: Instant) {
    if !link.pods.claim_namespace(namespace, now) {
        return;
    }
    let (shared, namespace): (Arc<Link>, String) = (link.clone(), namespace.to_owned());
    link.spawn(async move {
        let unused = async {
            while !shared.pods.retire_namespace(&namespace, NAMESPACE_IDLE) {
                tokio::time::sleep(NAMESPACE_IDLE / 30).await;
            }
        };
        let watcher = Watcher::new(&shared, Kind::Pod, Some(&namespace));
        let part: String = watcher.part.clone();
        tokio::select! {
            () = watcher.run() => {}
            () = unused => shared.health.recover(&part),
        }
    });
}

struct Watcher<'a> {
    link: &'a Link,
    kind: Kind,
    scope: Option<&'a str>,
    path: String,
    /// Its name in the member's health.
    part: String,
    /// Where the next watch resumes; `None` calls for a list.
    version: Option<String>,
    failures: u32,
}

impl<'a> Watcher<'a> {
    fn new(link: &'a Link, kind: Kind, scope: Option<&'a str>) -> Self {
        let path: String = match scope {
            Some(namespace) => {
                format!("/api/v1/namespaces/{}/{}", url_escaped(namespace), kind.resource())
            }
            None => format!("/api/v1/{}", kind.resource()),
        };
        Self {
            link,
            kind,
            scope,
            part: format!("watch of {path}"),
            path,
            version: None,
            failures: 0,
        }
    }

    fn index(&self) -> &'a Index {
        self.link.index(self.kind)
    }

    async fn run(mut self) {
        loop {
            let replaced = self.link.client.replaced();
            let round = async {
                if let Err(cause) = self.list_and_watch().await {
                    tokio::time::sleep(self.record_failure(&cause)).await;
                }
            };
            tokio::select! {
                () = replaced => self.failures = 0,
                () = round => {}
            }
        }
    }

    /// Returns how long to pause.
    fn record_failure(&mut self, cause: &Failure) -> Duration {
        self.index().mark_stale(self.scope, Instant::now());
        self.failures += 1;
        // After silence, a gap or nonsense, only a new list can be trusted.
        if !matches!(cause, Failure::Unreachable(_) | Failure::Throttled(_)) {
            self.version = None;
        }
        if cause.has_code(403) {
            // Narrow rights are a way to run, not a fault: queries then go without the index.
            tracing::debug!(member = self.link.name, path = self.path, "watch refused");
            self.link.health.recover(&self.part);
            if self.kind == Kind::Pod && self.scope.is_none() {
                self.index().watch_by_namespace();
            }
            return jittered(REFUSAL_PAUSE, 0.8, 1.0);
        }
        if !cause.has_code(410) || self.failures > 1 {
            self.link.health.fail(&self.part, cause);
        }
        pause_after(cause, self.failures)
    }

    async fn list_and_watch(&mut self) -> Result<(), Failure> {
        if self.version.is_none() {
            let report_delay = async {
                tokio::time::sleep(SLOW_LIST).await;
                self.link.health.fail(&self.part, &Failure::Timeout);
                std::future::pending().await
            };
            self.version = Some(tokio::select! {
                version = self.list() => version?,
                never = report_delay => never,
            });
        }
        let began = Instant::now();
        let outcome = self.watch().await;
        let has_lasted: bool = began.elapsed() >= OVERDUE;
        if has_lasted {
            self.failures = 0;
        }
        outcome?;
        if has_lasted {
            Ok(())
        } else {
            Err(Failure::Unreachable("the watch ended at once".to_owned()))
        }
    }

    async fn list(&self) -> Result<String, Failure> {
        let mut objects = Objects::default();
        let mut path: String = format!("{}?limit={PAGE_SIZE}", self.path);
        for _ in 0..MAX_PAGES {
            let reply = self.link.get(&path, METADATA_LIST).await?;
            let (next_page, version): (String, String);
            (objects, next_page, version) = reply
                .decode(move |body| {
                    let page: Page<'_> =
                        serde_json::from_slice(body).map_err(Failure::invalid_json)?;
                    for Object { metadata, .. } in page.items.into_iter().flatten() {
                        objects.insert(
                            &metadata.namespace,
                            &metadata.name,
                            metadata.labels.unwrap_or_default(),
                        );
                    }
                    Ok((
                        objects,
                        page.metadata.next_page,
                        page.metadata.resource_version.into_owned(),
                    ))
                })
                .await?;
            if objects.total() > MAX_OBJECTS {
                break;
            }
            if next_page.is_empty() {
                self.index().replace(self.scope, objects, Instant::now());
                return Ok(version);
            }
            path = format!("{}?limit={PAGE_SIZE}&continue={}", self.path, url_escaped(&next_page));
        }
        Err(Failure::invalid("the list does not end"))
    }

    async fn watch(&mut self) -> Result<(), Failure> {
        let seconds: u64 = jittered(WATCH_LENGTH, 0.8, 1.0).as_secs();
        let path: String = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            self.path,
            url_escaped(self.version.as_deref().unwrap_or_default()),
        );
        self.link.budget.take(Priority::Urgent).await;
        let deadline: Instant = Instant::now() + Duration::from_secs(seconds) + OVERDUE;
        let limits =
            Limits { silence: Duration::from_secs(15), ..self.link.settings.reply_limits() };
        let mut body = self.link.client.open(&path, METADATA, limits).await?;
        self.index().mark_live(self.scope);
        // A server may accept the watch and fail it in the first event, again and again.
        let mut proven_at: Option<Instant> = Some(Instant::now() + Duration::from_secs(1));
        let mut pending: Vec<u8> = Vec::new();
        loop {
            let chunk = match next_chunk(&mut body, proven_at.unwrap_or(deadline)).await {
                Err(Failure::Timeout) if proven_at.is_some() => Default::default(),
                other => match other? {
                    Some(chunk) => chunk,
                    None if pending.is_empty() => return Ok(()),
                    None => return Err(Failure::invalid("truncated JSON")),
                },
            };
            if proven_at.take_if(|at| Instant::now() >= *at).is_some() {
                self.link.health.recover(&self.part);
            }
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                pending.extend_from_slice(piece);
                if pending.len() > MAX_EVENT_BYTES {
                    return Err(Failure::TooLarge(MAX_EVENT_BYTES));
                }
                if piece.ends_with(b"\n") {
                    self.apply(&std::mem::take(&mut pending))?;
                }
            }
            if Instant::now() > deadline {
                return Ok(());
            }
        }
    }

    fn apply(&mut self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let event: Event<'_> = serde_json::from_slice(line).map_err(Failure::invalid_json)?;
        let Metadata { name, namespace, labels, resource_version, .. } = event.object.metadata;
        match event.r#type {
            "ADDED" | "MODIFIED" => {
                self.index().insert(&namespace, &name, labels.unwrap_or_default())
            }
            "DELETED" => self.index().remove(&namespace, &name, Instant::now()),
            "BOOKMARK" => {}
            _ => {
                return Err(Failure::Status {
                    code: event.object.code.unwrap_or(500),
                    message: String::new(),
                });
            }
        }
        self.version = Some(resource_version.into_owned());
        Ok(())
    }
}
