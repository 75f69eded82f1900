//! Lists and watches one collection of a member's objects.
//!
//! kube's watcher buffers without limit and takes five minutes to notice silence, which a bad
//! member must not be able to cause.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::api_client::{ApiClient, METADATA_LIST, WatchBody, pause_after};
use super::health::Health;
use super::pager::{Fold, Pager};
use crate::model::failure::Failure;
use crate::model::objects::{Object, Page, WatchEvent};
use crate::model::quota::Reservation;
use crate::model::text::url_escaped;
use crate::pacing::{if_slow, jittered};

/// etcd stores no object above 1.5 MiB.
const MAX_EVENT_BYTES: usize = 4 << 20;
/// The server is asked to end each watch after at most this long. One that outlives it by
/// [`OVERDUE`] has gone silent, which pings on a healthy connection would never show.
const WATCH_LENGTH: Duration = Duration::from_secs(36);
const OVERDUE: Duration = Duration::from_secs(4);
/// After this long without a watch, the sink no longer vouches for what it holds.
const LATE: Duration = Duration::from_secs(2);
/// A watch counts as working after this long. A server may accept it and fail it in the first
/// event, again and again.
const PROOF: Duration = Duration::from_secs(1);
/// How long a refusal stands before the watch is tried again.
const REFUSAL_PAUSE: Duration = Duration::from_secs(60);
/// A list that takes longer is reported, and goes on.
const SLOW_LIST: Duration = Duration::from_secs(30);
/// A watch that was started on demand ends after this long without any.
pub const IDLE: Duration = Duration::from_secs(300);

/// Where a reflector puts what it learns. Each change returns by how many bytes it grew.
pub trait Sink: Send + Sync {
    /// A list in the making.
    type Draft: Default + Send + 'static;
    /// The `Accept` headers of the list and of the watch.
    const ACCEPT: [&'static str; 2];

    fn add(draft: &mut Self::Draft, object: Object<'_>) -> Result<isize, Failure>;
    fn replace(&self, draft: Self::Draft);
    fn put(&self, object: Object<'_>) -> Result<isize, Failure>;
    fn remove(&self, object: Object<'_>) -> isize;
    fn mark_live(&self);
    /// No watch is running, so events are late, but none is lost.
    fn mark_late(&self) {}
    fn mark_stale(&self, cause: &Failure);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ReflectorState {
    Listing,
    /// The last list's pages expired before they were all read.
    ListingAtOnce,
    Watching,
    /// The last watch broke off or said nothing. A cluster that was restored or rebuilt accepts a
    /// watch from a version that it has not reached, and stays silent.
    CheckingVersion,
}

pub struct Reflector<'a, S> {
    api: &'a ApiClient,
    sink: S,
    path: String,
    /// The one that it is limited to, and in whose line it waits.
    namespace: Option<&'a str>,
    /// Its name in the member's health.
    part: String,
    /// Shared by a list and the watch that runs beside it.
    position: Mutex<Position>,
}

#[derive(Default)]
struct Position {
    /// Where the next watch resumes.
    version: String,
    /// Set while a list is being read: the lines of the events since it began.
    backlog: Option<(Vec<u8>, Reservation)>,
    failures: u32,
    /// For what the sink holds.
    reservation: Reservation,
}

struct Drafted<D> {
    draft: D,
    add: fn(&mut D, Object<'_>) -> Result<isize, Failure>,
    reservation: Reservation,
}

impl<D: Send + 'static> Fold for Drafted<D> {
    fn add(&mut self, object: Object<'_>) -> Result<(), Failure> {
        self.reservation.change((self.add)(&mut self.draft, object)?)
    }
}

impl<'a, S: Sink> Reflector<'a, S> {
    pub fn new(api: &'a ApiClient, sink: S, path: String, namespace: Option<&'a str>) -> Self {
        let part: String = format!("watch of {path}");
        Self { api, sink, part, path, namespace, position: Mutex::default() }
    }

    fn health(&self) -> &Health {
        &self.api.context.health
    }

    /// `wanted_until` gives the time at which to ask it again, or `None` to end the watch.
    pub async fn run_while(&self, wanted_until: impl Fn() -> Option<Instant>) {
        let unused = async {
            while let Some(time) = wanted_until() {
                sleep_until(time).await;
            }
        };
        tokio::select! {
            biased;
            () = unused => self.health().recover(&self.part),
            () = self.run() => {}
        }
    }

    pub async fn run(&self) {
        let mut state = ReflectorState::Listing;
        loop {
            let replaced = self.api.server.replaced();
            state = tokio::select! {
                biased;
                is_tunnel = replaced => {
                    self.position.lock().failures = 0;
                    // Another agent may run in another cluster, whose version can be any.
                    if is_tunnel { ReflectorState::Listing } else { state }
                }
                next = Box::pin(self.advance(state)) => next,
            };
        }
    }

    async fn advance(&self, state: ReflectorState) -> ReflectorState {
        use ReflectorState::*;
        self.position.lock().backlog = None;
        let outcome: Result<ReflectorState, Failure> = match state {
            Listing | ListingAtOnce => self.unless_late(self.list(state == ListingAtOnce)).await,
            Watching => self.watch().await,
            CheckingVersion => self.unless_late(self.check_version()).await,
        };
        let cause: Failure = match outcome {
            Ok(next) => return next,
            Err(cause) => cause,
        };
        sleep(self.record_failure(&cause)).await;
        match (state, cause) {
            (Listing, cause) if cause.has_code(410) => ListingAtOnce,
            (Watching, Failure::Unreachable(_)) => CheckingVersion,
            (Watching | CheckingVersion, Failure::Throttled(_)) => CheckingVersion,
            // After silence, nonsense or an outage, only a new list can be trusted.
            _ => Listing,
        }
    }

    fn unless_late<T>(&self, work: impl Future<Output = T>) -> impl Future<Output = T> {
        if_slow(work, LATE, || self.sink.mark_late())
    }

    /// Returns how long to pause.
    fn record_failure(&self, cause: &Failure) -> Duration {
        self.sink.mark_stale(cause);
        let mut position = self.position.lock();
        (position.failures, position.backlog) = (position.failures + 1, None);
        if cause.has_code(403) {
            // Narrow rights are a way to run, not a fault: queries then go without the index.
            tracing::debug!(path = self.path, "watch refused");
            self.health().recover(&self.part);
            return jittered(REFUSAL_PAUSE, 0.8, 1.0);
        }
        if !cause.has_code(410) || position.failures > 1 {
            self.health().fail(&self.part, cause);
        }
        pause_after(cause, position.failures)
    }

    async fn list(&self, is_at_once: bool) -> Result<ReflectorState, Failure> {
        let mut pager = Pager::new(self.api, &self.path, S::ACCEPT[0], self.namespace);
        if is_at_once {
            pager = pager.at_once();
        }
        let reserve = || self.api.context.quota.reserve(0);
        let empty = Drafted { draft: S::Draft::default(), add: S::add, reservation: reserve() };
        let first: Drafted<S::Draft> = pager.read_page(empty).await?;
        {
            let mut position = self.position.lock();
            position.version.clone_from(&pager.version);
            position.backlog = Some((Vec::new(), reserve()));
        }
        // The server keeps events for little over a minute, and a long list outlasts that. So a
        // watch begins with the first page, and its events wait for the last.
        let report = || self.health().fail(&self.part, &Failure::Timeout);
        let Drafted { draft, reservation, .. } = tokio::select! {
            biased;
            whole = if_slow(pager.read_rest(first), SLOW_LIST, report) => whole?,
            Err(cause) = self.fill_backlog() => return Err(cause),
        };
        self.sink.replace(draft);
        self.position.lock().reservation = reservation;
        let (backlog, _reservation) = self.position.lock().backlog.take().unwrap_or_default();
        backlog.split(|byte| *byte == b'\n').try_for_each(|line| self.apply(line))?;
        Ok(ReflectorState::Watching)
    }

    async fn fill_backlog(&self) -> Result<Infallible, Failure> {
        loop {
            match self.watch().await {
                // A busy server must not cost the pages that have been read.
                Err(cause @ Failure::Throttled(_)) => sleep(pause_after(&cause, 1)).await,
                other => _ = other?,
            }
        }
    }

    async fn check_version(&self) -> Result<ReflectorState, Failure> {
        let path: String = format!("{}?limit=1", self.path);
        let read = |body: &[u8]| {
            let page: Page<'_> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
            Ok(page.metadata.resource_version.parse::<u128>().ok())
        };
        let reply = self.api.get(&path, METADATA_LIST, self.namespace).await?;
        let versions = reply.decode(read).await?.zip(self.position.lock().version.parse().ok());
        if versions.is_some_and(|(current, own)| current >= own) {
            return Ok(ReflectorState::Watching);
        }
        tracing::info!(path = self.path, "the cluster's resource version went back");
        self.sink.mark_stale(&Failure::invalid("its resource version went back"));
        Ok(ReflectorState::Listing)
    }

    async fn watch(&self) -> Result<ReflectorState, Failure> {
        let length = Duration::from_secs(jittered(WATCH_LENGTH, 0.8, 1.0).as_secs());
        let from: String = self.position.lock().version.clone();
        let path: String = format!(
            "{}?watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
            self.path,
            length.as_secs(),
            url_escaped(&from),
        );
        let opening = async {
            self.api.wait_for_turn(self.namespace).await;
            self.api.server.watch(&path, S::ACCEPT[1]).await
        };
        let body: WatchBody = self.unless_late(opening).await?;
        // The server's own count begins when the request leaves its queue.
        let (began, is_listing) = (Instant::now(), self.position.lock().backlog.is_some());
        if !is_listing {
            self.sink.mark_live();
        }
        let events = if_slow(self.read_events(body), PROOF, || {
            if !is_listing {
                self.health().recover(&self.part);
            }
        });
        let outcome = timeout_at(began + length + OVERDUE, events).await;
        let has_lasted: bool = began.elapsed() >= OVERDUE;
        if has_lasted {
            self.position.lock().failures = 0;
        }
        let has_spoken: bool = outcome.unwrap_or(Err(Failure::Timeout))?;
        match has_spoken && began.elapsed() + OVERDUE >= length {
            true => Ok(ReflectorState::Watching),
            false if has_lasted => Ok(ReflectorState::CheckingVersion),
            false => Err(Failure::Unreachable("the watch ended at once".to_owned())),
        }
    }

    /// Returns whether there was any.
    async fn read_events(&self, mut body: WatchBody) -> Result<bool, Failure> {
        let (mut line, mut has_spoken): (Vec<u8>, bool) = Default::default();
        while let Some(chunk) = body.next().await.transpose()? {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.len() > MAX_EVENT_BYTES {
                    return Err(Failure::TooLarge(MAX_EVENT_BYTES));
                }
                if piece.ends_with(b"\n") {
                    self.apply(&std::mem::take(&mut line))?;
                    has_spoken = true;
                }
            }
        }
        if line.is_empty() { Ok(has_spoken) } else { Err(Failure::invalid("truncated JSON")) }
    }

    fn apply(&self, line: &[u8]) -> Result<(), Failure> {
        if line.trim_ascii().is_empty() {
            return Ok(());
        }
        let WatchEvent { r#type, object } =
            serde_json::from_slice(line).map_err(Failure::invalid_json)?;
        if !matches!(r#type, "ADDED" | "MODIFIED" | "DELETED" | "BOOKMARK") {
            return Err(Failure::status(object.code.unwrap_or(500), ""));
        }
        let Position { version, backlog, reservation, .. } = &mut *self.position.lock();
        *version = object.metadata.resource_version.to_string();
        match (backlog, r#type) {
            (Some((lines, own)), _) => own.grow(line.len()).map(|()| lines.extend_from_slice(line)),
            (None, "BOOKMARK") => Ok(()),
            (None, "DELETED") => reservation.change(self.sink.remove(object)),
            (None, _) => reservation.change(self.sink.put(object)?),
        }
    }
}
