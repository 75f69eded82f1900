//! Reads the stored checkpoint whenever it changes, and decides when to write it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::controller::Clusters;
use super::registry::{Listed, Registry};
use crate::checkpoint::config_map::{Storage, StoredCopy};
use crate::checkpoint::format::{SeenMembers, Snapshot, VERSION};
use crate::member::index::{Coverage, Index};
use crate::model::failure::Failure;
use crate::pacing::{aside, now};

const INTERVAL: Duration = Duration::from_secs(60);
/// Urgent news waits this long for more of its kind, and comes at most once in the second time.
const URGENT_DELAY: Duration = Duration::from_secs(1);
const URGENT_INTERVAL: Duration = Duration::from_secs(8);
/// The longest that the start and the end of the server wait for it.
const PATIENCE: Duration = Duration::from_secs(5);
/// More than this is coded away from the request workers.
const INLINE_VALUES: usize = 100;
const INLINE_BYTES: usize = 4 << 10;

/// Its task ends when this is dropped.
pub struct Checkpointer {
    has_read: watch::Receiver<bool>,
    stop: CancellationToken,
    task: AbortOnDropHandle<()>,
}

impl Checkpointer {
    pub fn start(clusters: &Arc<Clusters>, storage: Box<dyn Storage>) -> Self {
        *clusters.checkpoint.status.lock() = Some(Default::default());
        let ((sender, has_read), stop) = (watch::channel(false), CancellationToken::new());
        let writer = CheckpointWriter { clusters: clusters.clone(), storage, stored: None };
        let task = AbortOnDropHandle::new(tokio::spawn(writer.run(sender, stop.clone())));
        Self { has_read, stop, task }
    }

    /// Ends once what the other replicas know is here, or cannot be had.
    pub fn first_read(&self) -> impl Future<Output = ()> + use<> {
        let mut has_read: watch::Receiver<bool> = self.has_read.clone();
        async move { _ = timeout(PATIENCE, has_read.wait_for(|it| *it)).await }
    }

    /// Writes it one last time.
    pub async fn finish(self) {
        self.stop.cancel();
        let _ = timeout(PATIENCE, self.task).await;
    }
}

struct CheckpointWriter {
    clusters: Arc<Clusters>,
    storage: Box<dyn Storage>,
    /// `None` while it may not be written over.
    stored: Option<StoredCopy>,
}

async fn decode(copy: &StoredCopy) -> Result<Snapshot, String> {
    if copy.version.is_empty() && copy.bytes.is_empty() {
        return Ok(Snapshot::default());
    }
    let (bytes, time) = (copy.bytes.clone(), now().as_millisecond());
    let decoded = aside(bytes.len() > INLINE_BYTES, move || Snapshot::decode(&bytes, time)).await;
    decoded.map_err(|it| it.to_string())?.map_err(|it| it.to_string())
}

impl CheckpointWriter {
    async fn run(mut self, has_read: watch::Sender<bool>, stop: CancellationToken) {
        let clusters: Arc<Clusters> = self.clusters.clone();
        let (mut due, mut earliest, mut is_urgent) =
            (Instant::now() + INTERVAL, Instant::now(), false);
        let mut states: BTreeSet<(String, bool)> = BTreeSet::new();
        let mut status_changed = Box::pin(clusters.shared.status_changed.notified());
        let mut has_news: bool = true;
        loop {
            if std::mem::take(&mut has_news) {
                (due, is_urgent) = (due.min(earliest.max(Instant::now() + URGENT_DELAY)), true);
            }
            tokio::select! {
                biased;
                () = stop.cancelled() => break,
                () = self.storage.changed().notified() => {
                    let may_write: bool = self.stored.is_some();
                    self.read().await;
                    has_read.send_replace(true);
                    has_news = !may_write && self.stored.is_some();
                }
                () = sleep_until(due) => {
                    let is_done: bool = self.write(is_urgent).await;
                    earliest = Instant::now() + if is_done { URGENT_INTERVAL } else { URGENT_DELAY };
                    (due, is_urgent) = if is_done { (Instant::now() + INTERVAL, false) } else { (earliest, is_urgent) };
                }
                () = clusters.checkpoint.is_urgent.notified() => has_news = true,
                () = &mut status_changed, if !is_urgent => {
                    status_changed.set(clusters.shared.status_changed.notified());
                    let before = std::mem::replace(&mut states, member_states(&clusters.registry.load()));
                    has_news = !states.is_subset(&before);
                }
            }
        }
        while !self.write(true).await {
            self.storage.changed().notified().await;
            self.read().await;
        }
    }

    async fn read(&mut self) {
        let Some(outcome) = self.storage.read() else { return };
        let is_newer = |copy: &StoredCopy| copy.version.parse::<u32>().is_ok_and(|it| it > VERSION);
        self.stored = outcome.clone().ok().filter(|copy| !is_newer(copy));
        let problem: Option<String> = match outcome {
            Err(failure) => Some(format!("it cannot be read: {}", failure.summary())),
            Ok(copy) if is_newer(&copy) => {
                Some(format!("it is of the newer version {}", copy.version))
            }
            Ok(copy) => match decode(&copy).await {
                Ok(stored) => {
                    self.clusters.checkpoint.adopt(&stored);
                    None
                }
                Err(cause) => Some(format!("it is damaged, and will be replaced: {cause}")),
            },
        };
        self.report(problem);
    }

    /// Unless it `is_urgent`, small changes wait. Returns false if another replica wrote first.
    async fn write(&self, is_urgent: bool) -> bool {
        let Some(copy) = &self.stored else { return true };
        let (stored, mut own) = (decode(copy).await.ok(), self.clusters.checkpoint.snapshot());
        self.update_members(&mut own.members);
        let is_long: bool = own.values.len() + own.members.len() > INLINE_VALUES;
        let encode = move || {
            stored.iter().for_each(|stored| own.add_values(stored));
            let is_due = |own: &Snapshot| match &stored {
                Some(stored) if is_urgent => own.is_newer_than(stored),
                Some(stored) => own.differs_much_from(stored),
                None => true,
            };
            // What differs may be just what does not fit.
            is_due(&own).then(|| own.encode()).filter(|_| is_due(&own)).transpose()
        };
        let written = async {
            let encoded = aside(is_long, encode).await.map_err(std::io::Error::other).flatten();
            let Some(bytes) = encoded.map_err(Failure::invalid)? else { return Ok(0) };
            let length: usize = bytes.len();
            self.storage.write(copy.resource_version.clone(), bytes).await.map(|()| length)
        };
        match written.await {
            Ok(length) => {
                self.clusters.checkpoint.status.lock().get_or_insert_default().written_bytes +=
                    length as u64
            }
            Err(failure) if failure.has_code(409) => return false,
            Err(failure) => {
                self.report(Some(format!("it cannot be written: {}", failure.summary())))
            }
        }
        true
    }

    fn update_members(&self, seen: &mut SeenMembers) {
        let registry = self.clusters.registry.load();
        if registry.unread.is_empty() {
            seen.retain(|name, _| registry.find(name).is_some());
        }
        for listed in &registry.listed {
            // What could not be read must not pass for "never Ready" with the next replica.
            let was_ready =
                |is_new: bool| self.clusters.checkpoint.was_ready(&listed.name).unwrap_or(!is_new);
            if listed.lapse().is_some_and(|lapse| was_ready(lapse.is_new)) {
                seen.entry(listed.name.clone()).or_default();
            }
            let (Some(namespaces), Some(pods)) = (seen.get_mut(&listed.name), pod_index(listed))
            else {
                continue;
            };
            match pods.coverage() {
                Coverage::Live => *namespaces = None,
                // Another replica may have seen more since.
                Coverage::Stale => {}
                Coverage::Unknown | Coverage::Unreadable => continue,
            }
            pods.read(|all| {
                namespaces.get_or_insert_default().extend(all.namespaces().map(str::to_owned))
            });
        }
    }

    fn report(&self, problem: Option<String>) {
        let mut status = self.clusters.checkpoint.status.lock();
        let known: &mut Option<String> = &mut status.get_or_insert_default().problem;
        match (&known, &problem) {
            (None, Some(cause)) => tracing::warn!(cause, "working without the checkpoint"),
            (Some(_), None) => tracing::info!("the checkpoint works again"),
            _ => {}
        }
        *known = problem;
    }
}

fn pod_index(listed: &Listed) -> Option<&Index> {
    let indexes =
        listed.member().map(|it| &it.indexes).or_else(|| listed.lapse()?.indexes.as_ref());
    indexes.map(|indexes| &indexes.pods)
}

/// Each member that has been read, with `true`, and each that cannot be read now, with `false`.
fn member_states(registry: &Registry) -> BTreeSet<(String, bool)> {
    let states = |listed: &Listed| {
        let is_unknown: bool = listed.member().is_none_or(|it| it.context.health.is_failing());
        let is_read: bool = listed.member().is_some_and(|it| it.is_settled());
        [
            is_read.then(|| (listed.name.clone(), true)),
            is_unknown.then(|| (listed.name.clone(), false)),
        ]
    };
    registry.listed.iter().flat_map(states).flatten().collect()
}
