//! Scrapes each pod or node on a timer of its own, for as long as somebody asks about it.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::endpoint::redirected;
use crate::client::reply::{Limits, Reply};
use crate::member::context::Settings;
use crate::member::rate_limiter::Priority;
use crate::model::failure::Failure;
use crate::model::quota::Reservation;
use crate::model::readings::MissingSample;
use crate::pacing::jittered;
use crate::source::connection::Connection;

const LIMITS: Limits =
    Limits { silence: Duration::from_secs(10), total: Duration::from_secs(10), bytes: 8 << 20 };
const ACCEPT: &str = "text/plain;version=0.0.4,application/openmetrics-text;q=0.5,*/*;q=0.1";
const MAX_REDIRECTS: usize = 3;
const MAX_TARGETS: usize = 10_000;
/// Scrapes at once in one member: of healthy targets, and of those that failed last time. Apart,
/// so that hung targets cannot hold up the rest.
const CONCURRENCY: [usize; 2] = [32, 8];
const SHORTEST_IDLE: Duration = Duration::from_secs(75);

/// What one scrape yields.
pub trait Scraped: Send + Sync + Sized + 'static {
    /// Carries over what has to be remembered from the scrape before. Only one that `is_recent`
    /// can be the start of a rate.
    fn follow(&mut self, previous: &Self, is_recent: bool);

    /// Roughly the bytes held.
    fn weight(&self) -> usize;
}

pub struct TargetScrape<T> {
    pub content: T,
    pub at: Instant,
    /// In Unix seconds.
    pub timestamp: i64,
    pub _reservation: Reservation,
}

impl<T> TargetScrape<T> {
    /// A rate over a long outage would hide what is happening now.
    fn is_recent(&self, now: Instant, interval: Duration) -> bool {
        now - self.at <= SHORTEST_IDLE.max(4 * interval)
    }
}

/// The last two good scrapes, and how the last attempt failed if it did.
struct LastScrapes<T> {
    earlier: Option<Arc<TargetScrape<T>>>,
    latest: Option<Arc<TargetScrape<T>>>,
    failure: Option<Failure>,
}

pub struct ScrapeTarget<T> {
    history: watch::Sender<LastScrapes<T>>,
    started: Instant,
    interval: Duration,
    last_used: Mutex<Instant>,
}

/// What a target has to show. It has no scrapes if its sample is missing, and not just stale.
pub struct Scrapes<T> {
    pub earlier: Option<Arc<TargetScrape<T>>>,
    pub latest: Option<Arc<TargetScrape<T>>>,
    pub missing_sample: Option<MissingSample>,
}

impl<T> ScrapeTarget<T> {
    /// Waits for a first scrape, but ends before the query itself would give up on the member.
    pub async fn scrapes(&self, settings: &Settings, asked_at: Instant) -> Scrapes<T> {
        let mut changes = self.history.subscribe();
        let deadline: Instant = self.started.min(asked_at) + settings.member_timeout / 2;
        let _ = timeout_at(
            deadline,
            changes.wait_for(|history| history.latest.is_some() || history.failure.is_some()),
        )
        .await;
        let history = self.history.borrow();
        let (interval, age) =
            (self.interval, history.latest.as_ref().map(|latest| latest.at.elapsed()));
        let is_overdue: bool = age.is_none_or(|age| age > 2 * interval + settings.member_timeout);
        let missing: Option<MissingSample> =
            history.failure.as_ref().or(is_overdue.then_some(&Failure::Timeout)).map(missing_for);
        match (missing, age.filter(|age| *age <= settings.max_stale)) {
            (missing_sample @ Some(_), None) => {
                Scrapes { earlier: None, latest: None, missing_sample }
            }
            (missing, stale_for) => Scrapes {
                earlier: history.earlier.clone(),
                latest: history.latest.clone(),
                missing_sample: missing.map(|it| MissingSample { stale_for, ..it }),
            },
        }
    }
}

/// The lossy conversion is several times slower, even on valid text.
fn as_text(body: &[u8]) -> Cow<'_, str> {
    str::from_utf8(body).map_or_else(|_| String::from_utf8_lossy(body), Cow::Borrowed)
}

pub fn missing_for(failure: &Failure) -> MissingSample {
    // Most cures are about an API server, and here it may be the pod that fails.
    let cure: Option<&'static str> = match failure {
        Failure::OverMemory | Failure::RateLimited => failure.cure(),
        _ => failure.has_code(403).then_some("see manifests/member/scraping.yaml"),
    };
    MissingSample { cure, ..MissingSample::missing(failure.summary()) }
}

/// A UID, so that a pod's successor of the same name starts afresh, and a path. Each interval has its
/// own scrapes, so that one metric's `maxAge` does not shorten the window of the others' rates.
type TargetKey = (String, String, Duration);

type Parser<T> = Box<dyn Fn(&str) -> Result<T, Failure> + Send + Sync>;

pub struct Targets<T> {
    connection: Arc<Connection>,
    parse: Parser<T>,
    targets: Mutex<HashMap<TargetKey, Arc<ScrapeTarget<T>>>>,
    turns: [Semaphore; 2],
}

impl<T: Scraped> Targets<T> {
    pub fn new(connection: &Arc<Connection>, parse: Parser<T>) -> Arc<Self> {
        Arc::new(Self {
            connection: connection.clone(),
            parse,
            targets: Mutex::default(),
            turns: CONCURRENCY.map(Semaphore::new),
        })
    }

    pub fn settings(&self) -> &Settings {
        &self.connection.context.settings
    }

    /// Starts scraping `path`, or keeps that going.
    pub fn want(
        self: &Arc<Self>,
        uid: &str,
        path: &str,
        interval: Duration,
    ) -> Result<Arc<ScrapeTarget<T>>, Failure> {
        let (key, now, mut targets) =
            ((uid.to_owned(), path.to_owned(), interval), Instant::now(), self.targets.lock());
        if let Some(target) = targets.get(&key) {
            *target.last_used.lock() = now;
            return Ok(target.clone());
        }
        if targets.len() >= MAX_TARGETS {
            return Err(Failure::PastLimit("targets being scraped", MAX_TARGETS));
        }
        let history =
            watch::Sender::new(LastScrapes { earlier: None, latest: None, failure: None });
        let target =
            Arc::new(ScrapeTarget { history, started: now, interval, last_used: now.into() });
        targets.insert(key.clone(), target.clone());
        self.connection.context.spawn(self.clone().keep_scraping(key, target.clone()));
        Ok(target)
    }

    async fn keep_scraping(self: Arc<Self>, key: TargetKey, target: Arc<ScrapeTarget<T>>) {
        let interval: Duration = target.interval;
        let mut path: String = key.1.clone();
        loop {
            let (began, has_failed) = (Instant::now(), target.history.borrow().failure.is_some());
            let previous: Option<Arc<TargetScrape<T>>> = target.history.borrow().latest.clone();
            let outcome: Result<TargetScrape<T>, Failure> =
                Box::pin(self.scrape(&mut path, interval, has_failed, previous)).await;
            if outcome.is_err() {
                path.clone_from(&key.1);
            }
            if let (Err(cause), false) = (&outcome, has_failed) {
                // A deleted pod's 404 is routine. A pod's own words stay out of the log.
                if !cause.has_code(404) {
                    let MissingSample { cause, cure, .. } = missing_for(cause);
                    tracing::warn!(
                        member = &*self.connection.context.name,
                        path = key.1,
                        cause,
                        cure,
                        "cannot scrape"
                    );
                }
            }
            target.history.send_modify(|history| match outcome {
                Ok(snapshot) => {
                    let earlier =
                        history.latest.take().filter(|old| old.is_recent(snapshot.at, interval));
                    *history =
                        LastScrapes { earlier, latest: Some(Arc::new(snapshot)), failure: None };
                }
                Err(cause) => history.failure = Some(cause),
            });
            sleep_until(Instant::now().max(began + jittered(interval, 0.95, 1.05))).await;
            let mut targets = self.targets.lock();
            if target.last_used.lock().elapsed() > SHORTEST_IDLE.max(3 * interval) {
                targets.remove(&key);
                return;
            }
        }
    }

    /// Returns when the request was sent. `path` is left at where any redirects led.
    async fn get(&self, path: &mut String) -> Result<(Instant, Reply), Failure> {
        let mut redirects = 0..MAX_REDIRECTS;
        loop {
            self.connection.context.rate_limiter.take(Priority::Background).await;
            let sent_at = Instant::now();
            let outcome: Result<Reply, Failure> =
                self.connection.client.get(path, ACCEPT, LIMITS).await;
            let next: Option<String> = match &outcome {
                Err(Failure::Redirect { location, .. }) => {
                    redirects.next().and_then(|_| redirected(path, location))
                }
                _ => None,
            };
            let Some(next) = next else { return Ok((sent_at, outcome?)) };
            *path = next;
        }
    }

    async fn scrape(
        self: &Arc<Self>,
        path: &mut String,
        interval: Duration,
        has_failed: bool,
        previous: Option<Arc<TargetScrape<T>>>,
    ) -> Result<TargetScrape<T>, Failure> {
        let _turn = self.turns[usize::from(has_failed)].acquire().await;
        let (sent_at, reply) = self.get(path).await?;
        // The counters were read at some time in between.
        let at: Instant = sent_at + sent_at.elapsed() / 2;
        let shared: Arc<Self> = self.clone();
        let parse = move |body: &[u8]| {
            let mut content: T = (shared.parse)(&as_text(body))?;
            previous
                .iter()
                .for_each(|old| content.follow(&old.content, old.is_recent(at, interval)));
            Ok(content)
        };
        let content: T = reply.decode(parse).await?;
        let mut reservation: Reservation = self.connection.context.quota.reserve(0);
        reservation.grow(content.weight())?;
        Ok(TargetScrape {
            content,
            at,
            timestamp: jiff::Timestamp::now().as_second(),
            _reservation: reservation,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::member::context::{Context, Pools, Shared};
    use crate::sim::{Fault, Reach, SimMember};

    /// Weighs as much as it says.
    struct Weighted(usize);

    impl Scraped for Weighted {
        fn follow(&mut self, _: &Self, _: bool) {}

        fn weight(&self) -> usize {
            self.0
        }
    }

    fn targets_in(member: &SimMember, weight: usize) -> Arc<Targets<Weighted>> {
        let settings =
            Settings { qps: 0.0, member_timeout: Duration::from_secs(60), ..Settings::USUAL };
        let context = Arc::new(Context::new(
            "m",
            settings,
            &Arc::new(Shared { memory: Pools::new(64 << 20), ..Default::default() }),
        ));
        let connection = Arc::new(Connection::new(context));
        connection.set_access(Ok(&member.access()));
        Targets::new(&connection, Box::new(move |_| Ok(Weighted(weight))))
    }

    #[tokio::test]
    async fn scrapes_are_bounded_in_number_at_once_and_in_memory() {
        let member = SimMember::start("m", Default::default(), Duration::ZERO).unwrap();
        let heavy = targets_in(&member, 3 << 20);
        let mut kept: usize = 0;
        for uid in 0..8 {
            let target =
                heavy.want(&uid.to_string(), "/apis", Duration::from_secs(60)).ok().unwrap();
            match target.scrapes(heavy.settings(), Instant::now()).await.missing_sample {
                Some(missing_sample) => {
                    assert_eq!(missing_sample.cure, Some("raise --memory-limit"))
                }
                None => kept += 1,
            }
        }
        assert_eq!(kept, 5, "a third of the members' 46 MiB");

        member.fail(Fault::Hang, Reach::Everything);
        let (many, before) = (targets_in(&member, 0), member.traffic().requests);
        let wanted = (0..=MAX_TARGETS)
            .filter(|uid| many.want(&uid.to_string(), "/apis", Duration::from_secs(60)).is_ok());
        assert_eq!(wanted.count(), MAX_TARGETS);
        while member.traffic().requests - before < 32 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
        assert_eq!(member.traffic().requests - before, 32);
    }
}
