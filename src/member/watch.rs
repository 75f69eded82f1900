//! Lists and watches one collection of a member's objects.
//!
//! kube's watcher buffers without limit and takes five minutes to notice silence, which a bad
//! member must not be able to cause.

use std::borrow::Cow;
use std::time::Duration;

use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::Link;
use super::budget::Priority;
use super::discovery::pause_after;
use crate::client::failure::Failure;
use crate::client::reply::{Limits, next_chunk};
use crate::model::labels::Labels;
use crate::model::text::url_escaped;
use crate::pacing::jittered;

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
/// A watch that was started on demand ends after this long without any.
pub const IDLE: Duration = Duration::from_secs(300);

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata<'a> {
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub uid: Cow<'a, str>,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    pub labels: Option<Labels>,
    #[serde(borrow)]
    pub annotations: Option<&'a RawValue>,
    #[serde(rename = "continue")]
    next_page: String,
}

/// The parts that any sink reads. Most are left unparsed until one does.
#[derive(Deserialize)]
pub struct Object<'a> {
    #[serde(borrow, default)]
    pub metadata: Metadata<'a>,
    #[serde(borrow)]
    pub spec: Option<&'a RawValue>,
    #[serde(borrow)]
    pub status: Option<&'a RawValue>,
    #[serde(borrow)]
    pub endpoints: Option<&'a RawValue>,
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

/// Where a watch puts what it learns.
pub trait Sink: Send + Sync {
    /// A list in the making.
    type Draft: Default + Send + 'static;
    /// The `Accept` headers of the list and of the watch.
    const ACCEPT: [&'static str; 2];

    fn add(draft: &mut Self::Draft, object: Object<'_>);
    fn replace(&self, draft: Self::Draft);
    fn put(&self, object: Object<'_>);
    fn remove(&self, namespace: &str, name: &str);
    fn mark_live(&self);
    fn mark_stale(&self, cause: &Failure);
}

pub fn collection_path(root: &str, namespace: Option<&str>, resource: &str) -> String {
    match namespace {
        Some(namespace) => format!("{root}/namespaces/{}/{resource}", url_escaped(namespace)),
        None => format!("{root}/{resource}"),
    }
}

pub struct Watcher<'a, S> {
    link: &'a Link,
    sink: S,
    path: String,
    /// Its name in the member's health.
    part: String,
    /// Where the next watch resumes; `None` calls for a list.
    version: Option<String>,
    failures: u32,
}

impl<'a, S: Sink> Watcher<'a, S> {
    pub fn new(link: &'a Link, sink: S, path: String) -> Self {
        Self { link, sink, part: format!("watch of {path}"), path, version: None, failures: 0 }
    }

    /// Asks `retire` now and then whether the watch is still wanted.
    pub async fn run_until(self, retire: impl Fn() -> bool) {
        let (link, part): (&Link, String) = (self.link, self.part.clone());
        let unused = async {
            while !retire() {
                tokio::time::sleep(IDLE / 30).await;
            }
        };
        tokio::select! {
            () = self.run() => {}
            () = unused => link.health.recover(&part),
        }
    }

    pub async fn run(mut self) {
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
        self.sink.mark_stale(cause);
        self.failures += 1;
        // After silence, a gap or nonsense, only a new list can be trusted.
        if !matches!(cause, Failure::Unreachable(_) | Failure::Throttled(_)) {
            self.version = None;
        }
        if cause.has_code(403) {
            // Narrow rights are a way to run, not a fault: queries then go without the index.
            tracing::debug!(member = self.link.name, path = self.path, "watch refused");
            self.link.health.recover(&self.part);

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
        let (mut draft, mut total): (S::Draft, usize) = Default::default();
        let mut path: String = format!("{}?limit={PAGE_SIZE}", self.path);
        let add: fn(&mut S::Draft, Object<'_>) = S::add;
        for _ in 0..MAX_PAGES {
            let read_page = move |body: &[u8]| {
                let page: Page<'_> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
                let count: usize = page.items.as_ref().map_or(0, Vec::len);
                page.items.into_iter().flatten().for_each(|object| add(&mut draft, object));
                Ok((
                    draft,
                    total + count,
                    page.metadata.next_page,
                    page.metadata.resource_version.into_owned(),
                ))
            };
            let (next_page, version): (String, String);
            (draft, total, next_page, version) =
                self.link.get(&path, S::ACCEPT[0]).await?.decode(read_page).await?;
            if total > MAX_OBJECTS {
                break;
            }
            if next_page.is_empty() {
                self.sink.replace(draft);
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
        let mut body = self.link.client.open(&path, S::ACCEPT[1], limits).await?;
        self.sink.mark_live();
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
        let version: String = event.object.metadata.resource_version.to_string();
        match event.r#type {
            "ADDED" | "MODIFIED" => self.sink.put(event.object),
            "DELETED" => {
                self.sink.remove(&event.object.metadata.namespace, &event.object.metadata.name)
            }
            "BOOKMARK" => {}
            _ => {
                return Err(Failure::Status {
                    code: event.object.code.unwrap_or(500),
                    message: String::new(),
                });
            }
        }
        self.version = Some(version);
        Ok(())
    }
}
