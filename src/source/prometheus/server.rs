//! Talks to one Prometheus. Equal queries share one evaluation for `--max-age`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

use super::liveness::{Liveness, scrapes_query};
use super::reply::{self, Shapes, Vector};
use crate::client::reply::{Limits, Reply};
use crate::client::{Client, JSON};
use crate::member::context::{Context, Settings, Shared};
use crate::member::rate_limiter::{Priority, RateLimiter};
use crate::model::failure::Failure;
use crate::model::quota::Reservation;
use crate::model::text::url_escaped;
use crate::source::connection::Connection;

const MAX_RESULT_BYTES: usize = 64 << 20;
const MAX_LISTING_BYTES: usize = 128 << 20;
const LONGEST_REQUEST: Duration = Duration::from_secs(60);
/// What an evaluation takes besides its query and its result.
const EVALUATION_BYTES: usize = 2 << 10;
/// A query that fails is sent no more often than this.
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// A series is listed if it had a sample within this many seconds, as in prometheus-adapter.
const LISTING_SECONDS: i64 = 600;
/// Thanos and VictoriaMetrics then fail instead of leaving out a store that is down.
const WHOLE_OR_NOTHING: &str = "partial_response=false&deny_partial_response=1";

pub enum Way {
    /// Through a member's API server, under this path.
    Proxy(Arc<Connection>, String),
    Direct(Client, Box<RateLimiter>),
}

/// A query, and the label by which its result is split into namespaces.
type EvaluationKey = (String, String);

#[derive(Clone)]
struct Evaluation {
    sent_at: Instant,
    outcome: watch::Receiver<Option<Result<Arc<Vector>, Failure>>>,
}

pub struct PrometheusServer {
    way: Way,
    /// Set for a store that several members share.
    pub cluster_label: Option<String>,
    settings: Settings,
    pub shared: Arc<Shared>,
    evaluations: Mutex<HashMap<EvaluationKey, Evaluation>>,
    pub liveness: Mutex<Liveness>,
}

impl PrometheusServer {
    pub fn new(way: Way, cluster_label: Option<String>, context: &Context) -> Arc<Self> {
        Arc::new(Self {
            way,
            cluster_label,
            settings: context.settings,
            shared: context.shared.clone(),
            evaluations: Mutex::default(),
            liveness: Mutex::default(),
        })
    }

    /// The result, and when it was asked for. A request takes one of the turns of `party`.
    pub async fn evaluate(
        self: &Arc<Self>,
        query: &str,
        namespace_label: &str,
        party: &str,
    ) -> Result<(Arc<Vector>, Instant), Failure> {
        let Evaluation { sent_at, mut outcome } =
            self.find_or_start((query.to_owned(), namespace_label.to_owned()), party)?;
        let outcome = outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        Ok((outcome.unwrap_or(Err(Failure::Timeout))?, sent_at))
    }

    fn find_or_start(
        self: &Arc<Self>,
        key: EvaluationKey,
        party: &str,
    ) -> Result<Evaluation, Failure> {
        let (mut evaluations, sent_at) = (self.evaluations.lock(), Instant::now());
        match evaluations.get(&key) {
            Some(known) if sent_at - known.sent_at < self.settings.max_age => {
                return Ok(known.clone());
            }
            _ => {}
        }
        let mut reservation: Reservation = self.shared.memory.queries.of(party).reserve(0);
        reservation.grow(EVALUATION_BYTES + 2 * key.0.len()).map_err(|_| Failure::Crowded)?;
        let (sender, outcome) = watch::channel(None);
        let evaluation = Evaluation { sent_at, outcome };
        evaluations.insert(key.clone(), evaluation.clone());
        let (server, party): (Arc<Self>, String) = (self.clone(), party.to_owned());
        tokio::spawn(async move {
            let (outcome, _reservation) = match server.send(&key, &party, sent_at).await {
                Ok((vector, own)) => (Ok(vector), own),
                Err(failure) => (Err(failure), Reservation::default()),
            };
            let end: Instant = if outcome.is_ok() {
                sent_at + server.settings.max_age
            } else {
                Instant::now() + FAILURE_PAUSE
            };
            sender.send_replace(Some(outcome.map(Arc::new)));
            sleep_until(end).await;
            drop(reservation);
            let mut evaluations = server.evaluations.lock();
            if evaluations.get(&key).is_some_and(|current| current.sent_at == sent_at) {
                evaluations.remove(&key);
            }
        });
        Ok(evaluation)
    }

    async fn send(
        &self,
        (query, namespace_label): &EvaluationKey,
        party: &str,
        sent_at: Instant,
    ) -> Result<(Vector, Reservation), Failure> {
        // A longer wait for our own rate limiter would pass for a member that hangs.
        let turn = timeout(
            self.settings.member_timeout / 2,
            self.rate_limiter().take_for(party, Priority::Urgent),
        );
        turn.await.map_err(|_| Failure::RateLimited)?;
        let reply: Reply =
            self.get(&format!("query?query={}", url_escaped(query)), MAX_RESULT_BYTES).await?;
        let labels: (Option<String>, String) =
            (self.cluster_label.clone(), namespace_label.clone());
        let size: usize = reply.size();
        let vector: Vector =
            reply.decode(move |body| reply::vector(body, labels.0.as_deref(), &labels.1)).await?;
        self.liveness.lock().note_shown(vector.keys(), sent_at);
        // A result takes about as much as its JSON.
        Ok((vector, self.reserve(size)))
    }

    pub async fn list(&self, series_query: &str) -> Result<Shapes, Failure> {
        self.rate_limiter().take(Priority::Urgent).await;
        let (sent_at, start) =
            (Instant::now(), jiff::Timestamp::now().as_second() - LISTING_SECONDS);
        let request: String =
            format!("series?match%5B%5D={}&start={start}", url_escaped(series_query));
        let (reply, label) =
            (self.get(&request, MAX_LISTING_BYTES).await?, self.cluster_label.clone());
        let shapes: Shapes =
            reply.decode(move |body| reply::shapes(body, label.as_deref())).await?;
        self.liveness.lock().note_shown(shapes.iter().map(|(cluster, ..)| cluster), sent_at);
        Ok(shapes)
    }

    /// A failure leaves what is known as it is, which errs towards a missing share.
    pub async fn check_liveness(self: &Arc<Self>) {
        if let Ok((vector, sent_at)) =
            self.evaluate(&scrapes_query(self.cluster_label.as_deref()), "", "").await
        {
            self.liveness.lock().note_scrapes(&vector, sent_at);
        }
    }

    /// Against the member that it belongs to. A store counts as a member of its own.
    pub fn reserve(&self, bytes: usize) -> Reservation {
        self.client().0.meter.as_ref().map(|meter| meter.quota.reserve(bytes)).unwrap_or_default()
    }

    fn rate_limiter(&self) -> &RateLimiter {
        match &self.way {
            Way::Proxy(connection, _) => &connection.context.rate_limiter,
            Way::Direct(_, rate_limiter) => rate_limiter,
        }
    }

    /// With the path under which Prometheus answers.
    fn client(&self) -> (&Client, &str) {
        match &self.way {
            Way::Proxy(connection, path) => (&connection.client, path),
            Way::Direct(client, _) => (client, ""),
        }
    }

    async fn get(&self, request: &str, bytes: usize) -> Result<Reply, Failure> {
        let (client, root) = self.client();
        let limits = Limits { silence: LONGEST_REQUEST, total: LONGEST_REQUEST, bytes };
        client.get(&format!("{root}/api/v1/{request}&{WHOLE_OR_NOTHING}"), JSON, limits).await
    }
}
