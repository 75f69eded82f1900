//! Lists and watches one collection of a member's objects.
//!
//! kube's watcher buffers without limit and takes five minutes to notice silence, which a bad
//! member must not be able to cause.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::connection::{Connection, pause_after};
use super::objects::{Event, Object, Page};
use crate::client::reply::{Limits, next_chunk};
use crate::member::budget::Priority;
use crate::member::health::Health;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::memory::Charge;
use crate::model::text::url_escaped;
use crate::pacing::{if_slow, jittered};

const PAGE_SIZE: usize = 500;
const MAX_PAGES: usize = 4_000;
const MAX_OBJECTS: usize = 2_000_000;
/// etcd stores no object above 1.5 MiB.
const MAX_EVENT_BYTES: usize = 4 << 20;
/// The events that are kept while a list is being read.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
/// A page that is turned away this often in a row ends the list.
const MAX_THROTTLES: u32 = 10;
/// The server is asked to end each watch after at most this long. One that outlives it by
/// [`OVERDUE`] has gone silent, which pings on a healthy connection would never show.
const WATCH_LENGTH: Duration = Duration::from_secs(36);
const OVERDUE: Duration = Duration::from_secs(4);
/// A watch that has not begun after this long no longer vouches for what it watches.
const LATE: Duration = Duration::from_secs(2);
/// A busy API server may keep a watch in its queue for 15 s.
const LONGEST_QUEUE: Duration = Duration::from_secs(20);
/// A watch counts as working after this long. A server may accept it and fail it in the first
/// event, again and again.
const PROOF: Duration = Duration::from_secs(1);
/// How long a refusal stands before the watch is tried again.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);
/// A list that takes longer is reported, and goes on.
const SLOW_LIST: Duration = Duration::from_secs(30);
/// A watch that was started on demand ends after this long without any.
pub const IDLE: Duration = Duration::from_secs(300);

/// Where a watch puts what it learns.
pub trait Sink: Send + Sync {
    /// A list in the making.
    type Draft: Default + Send + 'static;
    /// The `Accept` headers of the list and of the watch.
    const ACCEPT: [&'static str; 2];

    /// About what it keeps of an object, besides the name and the labels.
    const OBJECT_BYTES: usize;

    fn add(draft: &mut Self::Draft, object: Object<'_>);
    fn replace(&self, draft: Self::Draft);
    fn put(&self, object: Object<'_>);
    fn remove(&self, object: Object<'_>);
    fn mark_live(&self);
    /// The next watch is waiting in the server's queue, so events are late but none is lost.
    fn mark_late(&self) {}
    fn mark_stale(&self, cause: &Failure);
}

fn weight<S: Sink>(object: &Object<'_>) -> usize {
    S::OBJECT_BYTES + object.metadata.name.len()
}

pub struct Watcher<'a, S> {
    connection: &'a Connection,
    sink: S,
    path: String,
    /// Its name in the member's health.
    part: String,
    /// Shared by a list and the watch that runs beside it.
    place: Mutex<Place>,
}

/// How far a watcher has come.
#[derive(Default)]
struct Place {
    /// Where the next watch resumes; `None` calls for a list.
    version: Option<String>,
    /// Set while a list is being read: the lines of the events since it began.
    backlog: Option<Vec<u8>>,
    /// The last list's pages expired before they were all read.
    has_expired: bool,
    failures: u32,
    /// For what the sink holds.
    charge: Charge,
}

/// The pages of a list so far.
#[derive(Default)]
struct Listed<D> {
    draft: D,
    count: usize,
    version: String,
    next_page: String,
    charge: Charge,
}

impl<'a, S: Sink> Watcher<'a, S> {
    pub fn new(connection: &'a Connection, sink: S, path: String) -> Self {
        Self { connection, sink, part: format!("watch of {path}"), path, place: Mutex::default() }
    }

    fn health(&self) -> &Health {
        &self.connection.context.health
    }

    /// Asks `retire` now and then whether the watch is still wanted.
    pub async fn run_until(&self, retire: impl Fn() -> bool) {
        let unused = async {
            while !retire() {
                sleep(IDLE / 30).await;
            }
        };
        tokio::select! {
            () = self.run() => {}
            () = unused => self.health().recover(&self.part),
        }
    }

    pub async fn run(&self) {
        loop {
            let replaced = self.connection.client.replaced();
            let round = async {
                let Err(cause) = self.list_and_watch().await;
                sleep(self.record_failure(&cause)).await;
            };
            tokio::select! {
                () = replaced => self.place.lock().failures = 0,
                () = round => {}
            }
        }
    }

    /// Returns how long to pause.
    fn record_failure(&self, cause: &Failure) -> Duration {
        self.sink.mark_stale(cause);
        let mut place = self.place.lock();
        place.failures += 1;
        // After silence, a gap or nonsense, only a new list can be trusted.
        if !matches!(cause, Failure::Unreachable(_) | Failure::Throttled(_)) {
            place.version = None;
        }
        if cause.has_code(403) {
            // Narrow rights are a way to run, not a fault: queries then go without the index.
            tracing::debug!(path = self.path, "watch refused");
            self.health().recover(&self.part);
            return jittered(REFUSAL_PAUSE, 0.8, 1.0);
        }
        if !cause.has_code(410) || place.failures > 1 {
            self.health().fail(&self.part, cause);
        }
        pause_after(cause, place.failures)
    }

    async fn list_and_watch(&self) -> Result<Infallible, Failure> {
        let (can_resume, is_whole): (bool, bool) = {
            let mut place = self.place.lock();
            let was_listing: bool = place.backlog.take().is_some();
            place.version.take_if(|_| was_listing);
            (place.version.is_some(), std::mem::take(&mut place.has_expired))
        };
        if can_resume {
            return self.keep_watching().await;
        }
        // The server's own cache gives the whole list in one reply, which cannot expire.
        let query: String =
            if is_whole { "resourceVersion=0".to_owned() } else { format!("limit={PAGE_SIZE}") };
        let first: Listed<S::Draft> = self
            .read_page(
                &query,
                Listed { charge: self.connection.context.account.hold(0), ..Listed::default() },
            )
            .await?;
        {
            let mut place = self.place.lock();
            (place.version, place.backlog) = (Some(first.version.clone()), Some(Vec::new()));
        }
        // The server keeps events for little over a minute, and a long list outlasts that. So the
        // watch begins with the first page, and its events wait for the last.
        let report = || self.health().fail(&self.part, &Failure::Timeout);
        let list = if_slow(self.finish_list(first), SLOW_LIST, report);
        let ((), never) = tokio::try_join!(biased; list, self.keep_watching())?;
        Ok(never)
    }

    async fn finish_list(&self, mut listed: Listed<S::Draft>) -> Result<(), Failure> {
        for _ in 0..MAX_PAGES {
            if listed.count > MAX_OBJECTS {
                break;
            }
            if listed.next_page.is_empty() {
                self.sink.replace(listed.draft);
                self.place.lock().charge = listed.charge;
                let backlog: Vec<u8> = self.place.lock().backlog.take().unwrap_or_default();
                return backlog.split(|byte| *byte == b'\n').try_for_each(|line| self.apply(line));
            }
            let query: String =
                format!("limit={PAGE_SIZE}&continue={}", url_escaped(&listed.next_page));
            listed = self.read_page(&query, listed).await.inspect_err(|cause| {
                self.place.lock().has_expired = cause.has_code(410);
            })?;
        }
        Err(Failure::invalid("the list does not end"))
    }

    async fn read_page(
        &self,
        query: &str,
        Listed { mut draft, count, mut charge, .. }: Listed<S::Draft>,
    ) -> Result<Listed<S::Draft>, Failure> {
        let (path, mut throttles): (String, u32) = (format!("{}?{query}", self.path), 0);
        let reply = loop {
            match self.connection.get(&path, S::ACCEPT[0]).await {
                // The pages so far are worth keeping.
                Err(cause @ Failure::Throttled(_)) if count > 0 && throttles < MAX_THROTTLES => {
                    throttles += 1;
                    sleep(pause_after(&cause, throttles)).await;
                }
                other => break other?,
            }
        };
        let add: fn(&mut S::Draft, Object<'_>) = S::add;
        let decode = move |body: &[u8]| {
            let Page { metadata, items } =
                serde_json::from_slice(body).map_err(Failure::invalid_json)?;
            let count: usize = count + items.as_ref().map_or(0, Vec::len);
            // Replicas are neighbours, and share their labels.
            let runs = items
                .iter()
                .flat_map(|all| all.chunk_by(|a, b| a.metadata.labels == b.metadata.labels));
            let weigh = |run: &[Object<'_>]| {
                run.iter().map(weight::<S>).sum::<usize>()
                    + run[0].metadata.labels.as_ref().map_or(0, Labels::weight)
            };
            charge.grow(runs.map(weigh).sum())?;
            items.into_iter().flatten().for_each(|object| add(&mut draft, object));
            let version: String = metadata.resource_version.into_owned();
            Ok(Listed { draft, count, version, next_page: metadata.next_page, charge })
        };
        reply.decode(decode).await
    }

    fn is_listing(&self) -> bool {
        self.place.lock().backlog.is_some()
    }

    async fn keep_watching(&self) -> Result<Infallible, Failure> {
        loop {
            let began = Instant::now();
            let outcome: Result<(), Failure> = self.watch().await;
            let has_lasted: bool = began.elapsed() >= OVERDUE;
            if has_lasted {
                self.place.lock().failures = 0;
            }
            let cause: Failure = match outcome {
                Ok(()) if has_lasted => continue,
                Ok(()) => Failure::Unreachable("the watch ended at once".to_owned()),
                Err(cause) => cause,
            };
            // A busy server must not cost the pages that have been read.
            if !(matches!(cause, Failure::Throttled(_)) && self.is_listing()) {
                return Err(cause);
            }
            sleep(pause_after(&cause, 1)).await;
        }
    }

    async fn watch(&self) -> Result<(), Failure> {
        let Connection { context, client, .. } = self.connection;
        let seconds: u64 = jittered(WATCH_LENGTH, 0.8, 1.0).as_secs();
        let path: String = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={seconds}&resourceVersion={}",
            self.path,
            url_escaped(self.place.lock().version.as_deref().unwrap_or_default()),
        );
        let opening = async {
            context.budget.take(Priority::Urgent).await;
            let limits = Limits { silence: LONGEST_QUEUE, ..self.connection.limits() };
            client.open(&path, S::ACCEPT[1], limits).await
        };
        let mut body = if_slow(opening, LATE, || {
            if !self.is_listing() {
                self.sink.mark_late()
            }
        })
        .await?;
        // The server's own count begins when the request leaves its queue.
        let deadline: Instant = Instant::now() + Duration::from_secs(seconds) + OVERDUE;
        if !self.is_listing() {
            self.sink.mark_live();
        }
        let mut proven_at: Option<Instant> = Some(Instant::now() + PROOF);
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
                match self.is_listing() {
                    true => proven_at = Some(Instant::now() + PROOF),
                    false => self.health().recover(&self.part),
                }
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

    fn apply(&self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let Event { r#type, object } =
            serde_json::from_slice(line).map_err(Failure::invalid_json)?;
        if !matches!(r#type, "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK") {
            return Err(Failure::status(object.code.unwrap_or(500), ""));
        }
        let mut place = self.place.lock();
        place.version = Some(object.metadata.resource_version.to_string());
        match (&mut place.backlog, r#type) {
            (Some(backlog), _) if backlog.len() > MAX_BACKLOG_BYTES => {
                return Err(Failure::TooLarge(MAX_BACKLOG_BYTES));
            }
            (Some(backlog), _) => backlog.extend_from_slice(line),
            (None, "DELETED") => {
                place.charge.shrink(weight::<S>(&object));
                self.sink.remove(object);
            }
            (None, "ADDED") => {
                place.charge.grow(weight::<S>(&object))?;
                self.sink.put(object);
            }
            (None, "BOOKMARK") => {}
            (None, _) => self.sink.put(object),
        }
        Ok(())
    }
}
