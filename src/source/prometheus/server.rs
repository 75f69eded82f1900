//! Talks to one Prometheus. Equal queries share one evaluation, whichever member or namespace asks.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::endpoint::QueryEndpoint;
use super::liveness::{PART, ScrapeTimes, down_query, frequency_query, scrapes_query};
use super::reply::{self, Shapes, Vector};
use super::rewrite::for_member;
use crate::client::reply::Reply;
use crate::member::context::{Context, Settings, Shared};
use crate::member::rate_limiter::Priority;
use crate::model::failure::Failure;
use crate::model::quota::Reservation;
use crate::model::text::url_escaped;

const MAX_RESULT_BYTES: usize = 64 << 20;
const MAX_LISTING_BYTES: usize = 128 << 20;
const MAX_CLUSTERS: usize = 10_000;
/// What an evaluation takes besides its query and its result.
const EVALUATION_BYTES: usize = 2 << 10;
/// A query that fails is sent no more often than this.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// Evaluations that end within this time of each other share one query for the targets that are down.
const DOWN_PAUSE: Duration = Duration::from_millis(200);
/// A series is listed if it had a sample within this many seconds, as in prometheus-adapter.
const LISTING_SECONDS: i64 = 600;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct InstantQuery {
    pub text: String,
    /// In a store: the one cluster to evaluate it for.
    pub member: Option<String>,
    /// In Unix milliseconds; without it, now.
    pub time: Option<i64>,
    /// The label by which each cluster's results are split.
    pub split_by: String,
    /// Whether a result shows that its cluster has series.
    pub is_witness: bool,
}

/// For how long an evaluation is used again.
#[derive(Clone, Copy, Debug)]
pub enum Reuse {
    /// While the readings would still be fresh when the caller that they are fetched for comes, by a
    /// rule's `maxAge` or else `--max-age`.
    WhileFresh(Option<Duration>),
    /// For as long as the evaluation that was sent then, which it has to be about as new as.
    Beside(Instant),
    /// By those who ask for one that was sent no earlier than they say.
    Since(Instant),
    /// For several times `--max-age`, as it is about the past or changes slowly.
    Long,
}

/// Whose rate limiter a request waits for, and in which namespace's line.
#[derive(Clone, Default)]
pub struct RequestTurn {
    /// Without it, that of the endpoint.
    pub member: Option<Arc<Context>>,
    pub party: String,
}

pub struct Evaluated {
    pub vector: Arc<Vector>,
    pub sent_at: Instant,
    pub took: Duration,
    /// The metrics that the query reads, as matchers, once somebody has needed them.
    pub metrics: OnceLock<Vec<String>>,
    /// As in its [`InstantQuery`].
    member: Option<String>,
    time: Option<i64>,
    down: OnceCell<Arc<Vector>>,
    _reservation: Reservation,
}

#[derive(Clone)]
pub struct Evaluation {
    pub sent_at: Instant,
    outcome: watch::Receiver<Option<Result<Arc<Evaluated>, Failure>>>,
}

impl Evaluation {
    pub async fn result(mut self) -> Result<Arc<Evaluated>, Failure> {
        let outcome = self.outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        outcome.unwrap_or(Err(Failure::Timeout))
    }
}

pub struct PrometheusServer {
    pub endpoint: QueryEndpoint,
    /// Set for a store that several members share.
    pub cluster_label: Option<String>,
    settings: Settings,
    pub shared: Arc<Shared>,
    evaluations: Mutex<HashMap<InstantQuery, Evaluation>>,
    /// By cluster: when the latest request was sent that showed any series of it.
    shown: Mutex<HashMap<String, Instant>>,
}

/// Whether Prometheus has understood the request, and will not evaluate it.
pub fn is_refusal(failure: &Failure) -> bool {
    failure.has_code(400) || failure.has_code(422)
}

impl PrometheusServer {
    pub fn new(
        endpoint: QueryEndpoint,
        cluster_label: Option<String>,
        context: &Context,
    ) -> Arc<Self> {
        let (settings, shared) = (context.settings, context.shared.clone());
        let (evaluations, shown) = Default::default();
        Arc::new(Self { endpoint, cluster_label, settings, shared, evaluations, shown })
    }

    pub async fn evaluate(
        self: &Arc<Self>,
        query: InstantQuery,
        reuse: Reuse,
        turn: RequestTurn,
    ) -> Result<Arc<Evaluated>, Failure> {
        self.find_or_start(query, reuse, turn)?.result().await
    }

    pub fn find_or_start(
        self: &Arc<Self>,
        query: InstantQuery,
        reuse: Reuse,
        turn: RequestTurn,
    ) -> Result<Evaluation, Failure> {
        let (mut evaluations, sent_at) = (self.evaluations.lock(), Instant::now());
        let max_age: Duration =
            if let Reuse::WhileFresh(Some(own)) = reuse { own } else { self.settings.max_age };
        let is_usable = |known: &&Evaluation| match reuse {
            Reuse::WhileFresh(_) => sent_at - known.sent_at < max_age,
            Reuse::Beside(other) => other <= known.sent_at + max_age / 5,
            Reuse::Since(earliest) => earliest <= known.sent_at,
            Reuse::Long => true,
        };
        if let Some(known) = evaluations.get(&query).filter(is_usable) {
            return Ok(known.clone());
        }
        let mut reservation: Reservation = self.shared.memory.queries.of(&turn.party).reserve(0);
        reservation.grow(EVALUATION_BYTES + 2 * query.text.len()).map_err(|_| Failure::Crowded)?;
        let (sender, outcome) = watch::channel(None);
        let evaluation = Evaluation { sent_at, outcome };
        evaluations.insert(query.clone(), evaluation.clone());
        let server: Arc<Self> = self.clone();
        tokio::spawn(async move {
            let outcome: Result<Evaluated, Failure> = server.send(&query, &turn, sent_at).await;
            let end: Instant = match (&outcome, reuse) {
                (Err(_), _) => Instant::now() + FAILURE_PAUSE,
                // A little shorter than the cache keeps readings, so that its refresh gets new ones.
                (Ok(it), Reuse::WhileFresh(_)) => {
                    sent_at + (max_age * 8 / 10).saturating_sub(it.took * 2).max(max_age / 4)
                }
                (Ok(_), Reuse::Beside(_)) => sent_at + max_age,
                (Ok(_), Reuse::Since(_)) => sent_at + DOWN_PAUSE,
                (Ok(_), Reuse::Long) => sent_at + max_age * 6,
            };
            sender.send_replace(Some(outcome.map(Arc::new)));
            sleep_until(end).await;
            drop(reservation);
            let mut evaluations = server.evaluations.lock();
            if evaluations.get(&query).is_some_and(|current| current.sent_at == sent_at) {
                evaluations.remove(&query);
            }
        });
        Ok(evaluation)
    }

    async fn send(
        &self,
        query: &InstantQuery,
        turn: &RequestTurn,
        sent_at: Instant,
    ) -> Result<Evaluated, Failure> {
        let limiter =
            turn.member.as_ref().map_or(self.endpoint.rate_limiter(), |it| &it.rate_limiter);
        // A longer wait for our own rate limiter would pass for a member that hangs.
        let wait = timeout(
            self.settings.member_timeout / 2,
            limiter.take_for(&turn.party, Priority::Urgent),
        );
        wait.await.map_err(|_| Failure::RateLimited)?;
        let text: String = match self.cluster_label.as_ref().zip(query.member.as_ref()) {
            Some((label, member)) => for_member(&query.text, label, member).ok_or_else(|| {
                Failure::unaskable(
                    "its query cannot be parsed, and so not be limited to one member",
                )
            })?,
            None => query.text.clone(),
        };
        let time = query.time.map(|at| format!("&time={}.{:03}", at / 1_000, at % 1_000));
        let request: String =
            format!("query?query={}{}", url_escaped(&text), time.unwrap_or_default());
        let reply: Reply = self.endpoint.get(&request, MAX_RESULT_BYTES).await?;
        // A result takes about as much as its JSON.
        let (size, cluster_label, split_by) =
            (reply.size(), self.cluster_label.clone(), query.split_by.clone());
        let vector: Vector = reply
            .decode(move |body| reply::vector(body, cluster_label.as_deref(), &split_by))
            .await?;
        if query.is_witness && query.time.is_none() {
            self.note_shown(
                vector.keys().map(|it| query.member.as_ref().unwrap_or(it).as_str()),
                sent_at,
            );
        }
        Ok(Evaluated {
            vector: Arc::new(vector),
            sent_at,
            took: sent_at.elapsed(),
            metrics: OnceLock::new(),
            member: query.member.clone(),
            time: query.time,
            down: OnceCell::new(),
            _reservation: self.endpoint.reserve(size),
        })
    }

    /// A store that refuses a query about `up` is like one that keeps no `up`.
    async fn read_up(
        self: &Arc<Self>,
        query: InstantQuery,
        reuse: Reuse,
        turn: RequestTurn,
    ) -> Result<Arc<Vector>, Failure> {
        match self.evaluate(query, reuse, turn).await {
            Err(failure) if is_refusal(&failure) => Ok(Arc::default()),
            other => other.map(|it| it.vector.clone()),
        }
    }

    /// The targets whose series `evaluated` may lack, for the member with that `context`. A failed scrape
    /// ends its series at once, so only a query that is sent after the result has come can tell.
    pub async fn down_targets<'a>(
        self: &Arc<Self>,
        evaluated: &'a Evaluated,
        context: &Arc<Context>,
    ) -> Result<&'a Arc<Vector>, Failure> {
        let read = async || {
            let query = InstantQuery {
                text: down_query(self.cluster_label.as_deref()),
                member: evaluated.member.clone(),
                time: evaluated.time,
                ..InstantQuery::default()
            };
            let turn = RequestTurn {
                member: query.member.as_ref().map(|_| context.clone()),
                party: String::new(),
            };
            let reuse = Reuse::Since(Instant::now());
            let previous: Option<Instant> =
                self.evaluations.lock().get(&query).map(|it| it.sent_at);
            if let Some(sent_at) = previous {
                sleep_until(sent_at + DOWN_PAUSE).await;
            }
            self.read_up(query, reuse, turn).await
        };
        evaluated.down.get_or_try_init(|| Box::pin(read())).await
    }

    /// The state of the scrapes, about as new as a request that was sent then.
    pub async fn scrapes(self: &Arc<Self>, sent_at: Instant) -> Result<ScrapeTimes, Failure> {
        let read = |text: String, reuse: Reuse| {
            let query = InstantQuery { text, split_by: PART.to_owned(), ..InstantQuery::default() };
            self.read_up(query, reuse, RequestTurn::default())
        };
        let label: Option<&str> = self.cluster_label.as_deref();
        let (parts, frequencies) = tokio::try_join!(
            read(scrapes_query(label), Reuse::Beside(sent_at)),
            read(frequency_query(label), Reuse::Long)
        )?;
        Ok(ScrapeTimes { parts, frequencies })
    }

    pub async fn list(&self, series_query: &str) -> Result<Shapes, Failure> {
        self.endpoint.rate_limiter().take(Priority::Urgent).await;
        let (sent_at, start) =
            (Instant::now(), jiff::Timestamp::now().as_second() - LISTING_SECONDS);
        let request: String =
            format!("series?match%5B%5D={}&start={start}", url_escaped(series_query));
        let (reply, label) =
            (self.endpoint.get(&request, MAX_LISTING_BYTES).await?, self.cluster_label.clone());
        let shapes: Shapes =
            reply.decode(move |body| reply::shapes(body, label.as_deref())).await?;
        self.note_shown(shapes.iter().map(|(cluster, ..)| cluster.as_str()), sent_at);
        Ok(shapes)
    }

    pub fn note_shown<'a>(&self, clusters: impl IntoIterator<Item = &'a str>, time: Instant) {
        let mut shown = self.shown.lock();
        for cluster in clusters {
            let has_room: bool = shown.len() < MAX_CLUSTERS;
            match shown.get_mut(cluster) {
                Some(last) => *last = time.max(*last),
                None if has_room => _ = shown.insert(cluster.to_owned(), time),
                None => {}
            }
        }
    }

    pub fn last_shown(&self, cluster: &str) -> Option<Instant> {
        self.shown.lock().get(cluster).copied()
    }
}
