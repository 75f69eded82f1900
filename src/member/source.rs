//! The interface between a member's caches and wherever its readings come from.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::identity::hash;
use crate::model::failure::Failure;
use crate::model::query::{Api, Query};
use crate::model::readings::Readings;
use crate::model::rule::ReadingRule;

/// Readings, `None` for "no such series", or a failure.
pub type Fetched = Result<Option<Readings>, Failure>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    /// The member's own API, in this version.
    Api(&'static str),
    Prometheus,
    Scraped,
}

impl SourceKind {
    /// What `clusters` shows after the API's group.
    pub fn name(self) -> &'static str {
        match self {
            Self::Api(version) => version,
            Self::Prometheus => "prometheus",
            Self::Scraped => "scraped",
        }
    }
}

/// Answers the queries of one API for one member. It alone knows a protocol and its habits.
pub trait Source: Send + Sync {
    fn fetch<'a>(&'a self, query: &'a Query, progress: &'a FetchProgress)
    -> BoxFuture<'a, Fetched>;

    fn kind(&self) -> SourceKind;

    /// Whether it may be asked for more objects than `query` wants.
    fn can_batch(&self, query: &Query) -> bool;

    /// Whether it is known to have the metric that `query` is about.
    fn lists(&self, _query: &Query) -> bool {
        false
    }

    /// For one that is made of several: the one that answers `query`, if that is known.
    fn delegate(&self, _query: &Query) -> Option<Arc<dyn Source>> {
        None
    }

    /// Whether many queries share one request of its own. It then waits for the rate limiter itself.
    fn shares_requests(&self) -> bool {
        false
    }

    /// Whether it has nothing to say until it has been asked for a while.
    fn needs_warm_up(&self) -> bool {
        false
    }

    /// What is wrong with it, if that is known without a query.
    fn problem(&self) -> Option<String> {
        None
    }

    /// What may be a mistake in its settings, though nothing fails.
    fn remark(&self) -> Option<String> {
        None
    }

    /// Calls `visit` with each entry for discovery, such as `pods/qps`, and whether it is namespaced.
    fn visit_metrics(&self, _visit: &mut dyn FnMut(&str, bool)) {}

    /// False while those entries have never been read.
    fn has_listed(&self) -> bool {
        true
    }

    /// Changes whenever those entries do.
    fn metrics_digest(&self) -> u64 {
        let mut sum: u64 = 0;
        self.visit_metrics(&mut |name, namespaced| {
            sum = sum.wrapping_add(hash((name, namespaced)))
        });
        sum
    }

    /// Whether it was seen to offer any metric at or after `time`. An adapter that has just
    /// restarted offers none, and its "no such series" then means nothing.
    fn has_offered_metrics_since(&self, _time: Instant) -> bool {
        true
    }
}

/// One fetch: the rule that it is under, and how far it has come.
#[derive(Debug)]
pub struct FetchProgress {
    pub rule: ReadingRule,
    silent_since: Mutex<Option<Instant>>,
    sent_at: Mutex<Instant>,
    /// The longest that a request took which the readings come from.
    took: Mutex<Duration>,
}

impl FetchProgress {
    pub(super) fn new(sent_at: Instant, rule: ReadingRule) -> Self {
        Self {
            rule,
            silent_since: Some(sent_at).into(),
            sent_at: sent_at.into(),
            took: Mutex::default(),
        }
    }

    /// A part of the reply has arrived.
    pub fn heard(&self) {
        *self.silent_since.lock() = Some(Instant::now());
    }

    /// The reply is complete, so further delay is ours and not the member's.
    pub fn finish(&self) {
        *self.silent_since.lock() = None;
    }

    /// The readings come from an earlier request, and their age counts from then. The next one
    /// is likely to take as long as that `took`.
    pub fn backdate(&self, time: Instant, took: Duration) {
        let (mut sent_at, mut longest) = (self.sent_at.lock(), self.took.lock());
        (*sent_at, *longest) = (time.min(*sent_at), took.max(*longest));
    }

    pub(super) fn took(&self) -> Duration {
        *self.took.lock()
    }

    pub(super) fn silent_since(&self) -> Option<Instant> {
        *self.silent_since.lock()
    }

    pub(super) fn sent_at(&self) -> Instant {
        *self.sent_at.lock()
    }
}

/// The source of each API, in the order of [`Api::ALL`]; `None` where the member has none.
pub type Choice = [Option<Arc<dyn Source>>; 3];

/// Whether a member has ever been reached. Once made, contact stays, whatever fails later.
#[derive(Default)]
enum Contact {
    #[default]
    Pending,
    Failed(Failure),
    Made(Choice),
}

/// The sources that a member uses at the moment.
#[derive(Default)]
pub struct Sources {
    contact: watch::Sender<Contact>,
    /// Those that need no route to the member, for as long as it has not been reached.
    routeless: Mutex<Choice>,
    /// Notified when a query wanted something that they do not offer, which calls for a new look.
    pub doubted: Arc<Notify>,
    status_changed: Arc<Notify>,
}

impl Sources {
    pub fn new(status_changed: Arc<Notify>) -> Self {
        Self { status_changed, ..Self::default() }
    }

    /// `None` while the first contact is under way, and an error if none has succeeded.
    pub fn get(&self, api: Api) -> Option<Result<Option<Arc<dyn Source>>, Failure>> {
        match &*self.contact.borrow() {
            Contact::Pending => None,
            Contact::Failed(failure) => Some(
                self.routeless.lock()[api as usize]
                    .clone()
                    .map(Some)
                    .ok_or_else(|| failure.clone()),
            ),
            Contact::Made(choice) => Some(Ok(choice[api as usize].clone())),
        }
    }

    pub fn current(&self, api: Api) -> Option<Arc<dyn Source>> {
        self.get(api)?.ok()?
    }

    /// The source that answers `query`.
    pub fn of(&self, query: &Query) -> Option<Arc<dyn Source>> {
        self.current(query.api()).map(|source| source.delegate(query).unwrap_or(source))
    }

    pub async fn first_contact(&self) {
        let mut changes = self.contact.subscribe();
        let _ = changes.wait_for(|contact| !matches!(contact, Contact::Pending)).await;
    }

    /// Why the member has never been reached, if it was tried.
    pub fn failure(&self) -> Option<Failure> {
        match &*self.contact.borrow() {
            Contact::Failed(failure) => Some(failure.clone()),
            Contact::Pending | Contact::Made(_) => None,
        }
    }

    pub fn is_reached(&self) -> bool {
        matches!(*self.contact.borrow(), Contact::Made(_))
    }

    pub fn choose(&self, choice: Choice) {
        self.contact.send_replace(Contact::Made(choice));
        self.status_changed.notify_waiters();
    }

    pub fn choose_routeless(&self, choice: Choice) {
        *self.routeless.lock() = choice;
    }

    pub fn fail(&self, cause: &Failure) {
        if !self.is_reached() {
            self.contact.send_replace(Contact::Failed(cause.clone()));
            self.status_changed.notify_waiters();
        }
    }
}
