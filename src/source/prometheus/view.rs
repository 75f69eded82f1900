//! One member's part of what a Prometheus holds, as of a time when its samples still arrived.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::analysis::Traits;
use super::lister::Lister;
use super::liveness::{Pulse, ScrapeTimes, last_scrape_query, milliseconds};
use super::objects::ObjectPicker;
use super::reply::{Namespaces, VectorPoint};
use super::rules::Rules;
use super::server::{Evaluated, InstantQuery, PrometheusServer, RequestTurn, Reuse, is_refusal};
use super::template::{Arguments, Template};
use crate::member::source::FetchProgress;
use crate::model::failure::Failure;
use crate::model::readings::Interruption;

/// Without `up`, a member counts as alive this long after any series of it was seen. It outlasts the
/// pause between two listings.
const SHOWN_MEMORY: Duration = Duration::from_secs(15 * 60);

pub struct MemberView {
    pub lister: Arc<Lister>,
    /// The values of the cluster label that may mean this member. At least one.
    pub names: Vec<String>,
    pub objects: ObjectPicker,
    /// Why its samples did not arrive when that was last looked at, and when that was.
    pub stoppage: Mutex<Option<(Failure, Instant)>>,
}

/// What to send for one query.
pub struct Promql {
    /// As the member's own Prometheus would get it.
    pub own: String,
    /// In a store: the text that serves all members at once, if there is one.
    pub shared: Option<String>,
    pub traits: Traits,
    pub is_fleet_wide: bool,
    pub namespace_label: String,
    /// Whose turn a request takes.
    pub party: String,
}

/// The result of one evaluation, as far as it is this member's.
pub struct MemberPoints {
    pub evaluated: Arc<Evaluated>,
    /// `None` if all of it is.
    cluster: Option<String>,
}

pub struct Observation<'a> {
    pub points: MemberPoints,
    /// What the store calls the member.
    pub name: &'a str,
    pub scrapes: ScrapeTimes,
    /// The seconds by which the member's newest scrape precedes the evaluation.
    pub lag: i64,
    pub interruption: Option<Box<Interruption>>,
}

impl MemberPoints {
    fn clusters(&self) -> impl Iterator<Item = &Namespaces> {
        let vector = &self.evaluated.vector;
        let own: Option<&Namespaces> = self.cluster.as_ref().and_then(|name| vector.get(name));
        own.into_iter().chain(vector.values().take_while(|_| self.cluster.is_none()))
    }

    pub fn all(&self) -> impl Iterator<Item = &VectorPoint> {
        self.clusters().flat_map(Namespaces::values).flatten()
    }

    /// Those whose namespace label is `namespace`, or all.
    pub fn within(&self, namespace: Option<&str>) -> Vec<&VectorPoint> {
        match namespace {
            Some(wanted) => self.clusters().filter_map(|it| it.get(wanted)).flatten().collect(),
            None => self.all().collect(),
        }
    }
}

impl MemberView {
    pub fn rules(&self) -> &Rules {
        &self.lister.rules
    }

    pub fn server(&self) -> &Arc<PrometheusServer> {
        &self.lister.server
    }

    pub fn cluster_label(&self) -> Option<&str> {
        self.server().cluster_label.as_deref()
    }

    /// A rule's query, whose `traits` are known.
    pub fn render(
        &self,
        template: &Template,
        arguments: &Arguments<'_>,
        traits: Traits,
        [namespace_label, party]: [&str; 2],
    ) -> Result<Promql, Failure> {
        let shared = self.cluster_label().filter(|_| traits.is_by_member || !traits.is_parsed).map(
            |label| {
                template.render(&Arguments {
                    group_by: &[arguments.group_by, &[label]].concat(),
                    ..*arguments
                })
            },
        );
        let (namespace_label, party) = (namespace_label.to_owned(), party.to_owned());
        Ok(Promql {
            own: template.render(arguments)?,
            shared: shared.transpose()?,
            traits,
            is_fleet_wide: false,
            namespace_label,
            party,
        })
    }

    /// Evaluates a query, and beside it whether the member's samples arrive.
    pub async fn observe(
        &self,
        promql: &Promql,
        progress: &FetchProgress,
    ) -> Result<Observation<'_>, Failure> {
        let name: &str = self.name().await?;
        let ((query, turn), reuse) =
            (self.request(promql, name, true), Reuse::WhileFresh(progress.rule.max_age));
        let evaluation = self.server().find_or_start(query, reuse, turn)?;
        let (scrapes, sent_at) = (self.server().scrapes(evaluation.sent_at), evaluation.sent_at);
        let (evaluated, scrapes) = tokio::join!(evaluation.result(), scrapes);
        // A join can fail, or a result be too large, because of another member alone.
        let can_share: bool =
            promql.shared.is_none() || !evaluated.as_ref().is_err_and(is_too_much);
        let now: MemberPoints = match can_share {
            true => self.own_part(promql, name, evaluated?, true)?,
            false => {
                let (query, turn) = self.request(promql, name, false);
                self.own_part(
                    promql,
                    name,
                    self.server().evaluate(query, reuse, turn).await?,
                    false,
                )?
            }
        };
        let scrapes: ScrapeTimes = scrapes?;
        let pulse: Pulse = match self.pulse(name, &scrapes, sent_at).await {
            Err(Failure::NoSamples(_)) if promql.is_fleet_wide => Pulse::OnTime,
            other => other?,
        };
        progress.backdate(now.evaluated.sent_at, now.evaluated.took);
        let lag: i64 = if pulse == Pulse::OnTime { scrapes.newest_age(name) / 1_000 } else { 0 };
        let (points, interruption) = match pulse {
            Pulse::OnTime => (now, None),
            Pulse::Late { at, is_whole_store } => {
                (self.evaluate(promql, name, at, is_whole_store && can_share).await?, None)
            }
            Pulse::Stopped { at, age } => {
                let since = Instant::now()
                    .checked_sub(Duration::from_millis(age.unsigned_abs()))
                    .unwrap_or(sent_at);
                let interruption = Interruption { since, cause: stopped() };
                (self.evaluate(promql, name, at, false).await?, Some(Box::new(interruption)))
            }
        };
        Ok(Observation { points, name, scrapes, lag, interruption })
    }

    /// The first of its names that the store has.
    async fn name(&self) -> Result<&str, Failure> {
        let shown = || self.names.iter().find(|name| self.server().last_shown(name).is_some());
        if self.names.len() == 1 || shown().is_some() {
            return Ok(shown().unwrap_or(&self.names[0]));
        }
        let scrapes: ScrapeTimes = self.server().scrapes(Instant::now()).await?;
        Ok(self.names.iter().find(|name| scrapes.has(name)).unwrap_or(&self.names[0]))
    }

    /// For a metric that is not listed for the member, which says nothing if its samples do not arrive.
    pub async fn current_pulse(&self) -> Result<Pulse, Failure> {
        let (name, now): (&str, Instant) = (self.name().await?, Instant::now());
        self.pulse(name, &self.server().scrapes(now).await?, now).await
    }

    async fn pulse(
        &self,
        name: &str,
        scrapes: &ScrapeTimes,
        sent_at: Instant,
    ) -> Result<Pulse, Failure> {
        let pulse: Result<Pulse, Failure> =
            match scrapes.pulse(name, self.server().endpoint.is_direct()) {
                Some(stopped @ Pulse::Stopped { .. }) => Ok(stopped),
                Some(pulse) => {
                    self.server().note_shown([name], sent_at);
                    Ok(pulse)
                }
                None => match self
                    .look_back(last_scrape_query(), name)
                    .await?
                    .and_then(|it| milliseconds(it.all().next()?))
                {
                    Some(at) => Ok(scrapes.stopped(at)),
                    None if scrapes.has(name) => Err(stopped()),
                    None if self.is_shown(name) => Ok(Pulse::OnTime),
                    None => Err(self.unknown_name()),
                },
            };
        let stoppage: Option<Failure> = match &pulse {
            Ok(pulse) => matches!(pulse, Pulse::Stopped { .. }).then(stopped),
            Err(cause) => Some(cause.clone()),
        };
        *self.stoppage.lock() = stoppage.map(|cause| (cause, sent_at));
        pulse
    }

    pub fn is_shown(&self, name: &str) -> bool {
        self.server().last_shown(name).is_some_and(|at| at.elapsed() < SHOWN_MEMORY)
    }

    pub fn unknown_name(&self) -> Failure {
        Failure::NoSamples(match self.cluster_label() {
            Some(label) => format!("the store shows no series whose label {label} is its name"),
            None => "its Prometheus shows no series".to_owned(),
        })
    }

    /// Evaluates one of our own queries about the member's past; `None` if Prometheus refuses it.
    pub async fn look_back(
        &self,
        text: String,
        name: &str,
    ) -> Result<Option<MemberPoints>, Failure> {
        let query = InstantQuery {
            text,
            member: self.cluster_label().map(|_| name.to_owned()),
            ..InstantQuery::default()
        };
        let turn =
            RequestTurn { member: Some(self.objects.api.context.clone()), party: String::new() };
        match self.server().evaluate(query, Reuse::Long, turn).await {
            Err(failure) if is_refusal(&failure) => Ok(None),
            other => other.map(|evaluated| Some(MemberPoints { evaluated, cluster: None })),
        }
    }

    /// `time` is in Unix milliseconds.
    pub async fn evaluate(
        &self,
        promql: &Promql,
        name: &str,
        time: i64,
        may_share: bool,
    ) -> Result<MemberPoints, Failure> {
        let (query, turn) = self.request(promql, name, may_share);
        let evaluated = self
            .server()
            .evaluate(InstantQuery { time: Some(time), ..query }, Reuse::WhileFresh(None), turn)
            .await?;
        self.own_part(promql, name, evaluated, may_share)
    }

    /// A member's own evaluation waits for its own rate limiter, so that many members do not queue for one.
    fn request(&self, promql: &Promql, name: &str, may_share: bool) -> (InstantQuery, RequestTurn) {
        let shared: Option<&String> = promql.shared_text(may_share);
        let is_own: bool =
            self.cluster_label().is_some() && shared.is_none() && !promql.is_fleet_wide;
        let query = InstantQuery {
            text: shared.unwrap_or(&promql.own).clone(),
            member: is_own.then(|| name.to_owned()),
            time: None,
            split_by: promql.namespace_label.clone(),
            is_witness: !promql.traits.invents_series,
        };
        (
            query,
            RequestTurn {
                member: is_own.then(|| self.objects.api.context.clone()),
                party: promql.party.clone(),
            },
        )
    }

    fn own_part(
        &self,
        promql: &Promql,
        name: &str,
        evaluated: Arc<Evaluated>,
        may_share: bool,
    ) -> Result<MemberPoints, Failure> {
        let Some(label) = promql.shared_text(may_share).and(self.cluster_label()) else {
            return Ok(MemberPoints { evaluated, cluster: None });
        };
        if evaluated.vector.contains_key("")
            && (evaluated.vector.len() == 1 || !promql.traits.is_parsed)
        {
            let cure: &str = if promql.traits.is_parsed {
                "a query for series of no member needs `scope: fleet`"
            } else {
                "keep it in the query's `by`"
            };
            return Err(Failure::invalid(format!("a result lacks the label {label}; {cure}")));
        }
        Ok(MemberPoints { evaluated, cluster: Some(name.to_owned()) })
    }
}

impl Promql {
    /// What cannot be parsed cannot be limited to one member.
    fn shared_text(&self, may_share: bool) -> Option<&String> {
        self.shared.as_ref().filter(|_| may_share || !self.traits.is_parsed)
    }
}

/// Whether a query for less might succeed.
pub fn is_too_much(failure: &Failure) -> bool {
    failure.has_code(422) || matches!(failure, Failure::TooLarge(_) | Failure::PastLimit(..))
}

pub fn stopped() -> Failure {
    Failure::NoSamples("its samples no longer reach Prometheus".to_owned())
}
