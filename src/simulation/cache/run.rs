//! Plays a script against the real fleet, and records what callers and members saw.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::cluster::{FakeCluster, SeenRequest, Trouble};
use super::script::{Pod, Script, ScriptStep, brief};
use crate::model::failure::Failure;
use crate::model::query::{Api, Pick, Query};
use crate::query::Fleet;
use crate::query::request::{Answer, FleetQuery, QueryError};
use crate::simulation::api_server::{FakeApiServer, FakePod};
use crate::simulation::replica::{ControlPlane, Endpoints, NAMES, Replica, simulate};

/// How long the members are watched after the last ask.
const AFTERMATH: Duration = Duration::from_secs(140);

/// Each item is a pod's, Service's or queue's name, with its value.
pub type Seen = Result<Answer<Vec<(String, i128)>>, QueryError>;

pub struct SeenAnswer {
    pub query: Query,
    pub asked: u64,
    pub ended: u64,
    pub seen: Seen,
}

pub struct Transcript {
    pub answers: Vec<SeenAnswer>,
    pub requests: Vec<SeenRequest>,
}

impl SeenAnswer {
    pub fn kind(&self) -> &'static str {
        match &self.seen {
            Ok(answer) if answer.warnings.is_empty() => "whole",
            Ok(answer) if answer.warnings.concat().contains("is an estimate") => "estimated",
            Ok(_) => "flagged",
            Err(QueryError::NotFound(_)) => "not found",
            Err(_) => "refused",
        }
    }
}

fn put(server: &FakeApiServer, pod: &Pod, exists: bool) {
    let (labels, started) = (pod.labels.clone(), crate::pacing::now());
    server.put(
        pod.namespace,
        &pod.name,
        exists.then_some(FakePod { labels, started, ready_since: Some(started) }),
    );
}

async fn ask(fleet: &Fleet, query: Query) -> Seen {
    let deadline: Instant = Instant::now() + Duration::from_secs(60);
    let asked = FleetQuery::new(query, deadline);
    let (value, warnings) = match asked.query.api() {
        Api::Resource => {
            let Answer { value: list, warnings } = match asked.query.pick {
                Pick::Named(_) => fleet.get_usage(&asked).await?,
                _ => fleet.list_usage(&asked).await?,
            };
            let items =
                list.iter().map(|(_, it)| (it.name.to_owned(), it.timestamp().unwrap().into()));
            (items.collect(), warnings)
        }
        Api::Custom => {
            let Answer { value, warnings } = fleet.custom_values(&asked).await?;
            (
                value.iter().map(|it| (it.name.to_string(), it.reading.value.nanos())).collect(),
                warnings,
            )
        }
        Api::External => {
            let Answer { value, warnings } = fleet.external_values(&asked).await?;
            let items = value
                .iter()
                .map(|it| (it.labels.get("queue").unwrap().to_owned(), it.reading.value.nanos()));
            (items.collect(), warnings)
        }
    };
    Ok(Answer { value, warnings })
}

pub fn play(script: &Script) -> Transcript {
    simulate(script.seed, script.poll_time, async {
        let (began, requests) = (Instant::now(), Arc::default());
        let (mut clusters, mut members): (Vec<Arc<FakeCluster>>, Vec<Endpoints>) =
            Default::default();
        for (number, traits) in script.members.iter().cloned().enumerate() {
            let server = Arc::new(FakeApiServer {
                lag: Duration::from_millis(traits.lag),
                ..Default::default()
            });
            script
                .pods
                .iter()
                .filter(|pod| pod.member == number)
                .for_each(|pod| put(&server, pod, true));
            let (fault, requests) = (Default::default(), Arc::clone(&requests));
            let source = Arc::new(FakeCluster {
                number,
                traits,
                began,
                server: server.clone(),
                fault,
                requests,
            });
            clusters.push(source.clone());
            members.push(Endpoints { server, source, is_reachable: watch::Sender::new(true) });
        }
        let control_plane: Arc<ControlPlane> = ControlPlane::new(members.clone());
        let mut replica: Replica = control_plane.start(script.settings, "", false).await;
        let (mut asking, mut answers) = (Vec::new(), Vec::new());
        for (time, event) in script.events.iter().cloned() {
            sleep_until(began + Duration::from_millis(time)).await;
            match event {
                ScriptStep::Ask(query) => {
                    let fleet: Arc<Fleet> = replica.fleet.clone();
                    asking.push(tokio::spawn(async move {
                        let seen: Seen = ask(&fleet, query.clone())
                            .instrument(tracing::error_span!("caller"))
                            .await;
                        SeenAnswer {
                            query,
                            asked: time,
                            ended: began.elapsed().as_millis() as u64,
                            seen,
                        }
                    }));
                }
                ScriptStep::Create(pod) => put(&members[pod.member].server, &pod, true),
                ScriptStep::Delete(pod) => put(&members[pod.member].server, &pod, false),
                ScriptStep::Fail(member, fault) => {
                    *clusters[member].fault.lock() = fault;
                    let is_reachable: bool = fault != Some(Trouble::Unreachable);
                    members[member].is_reachable.send_replace(is_reachable);
                    let refusal = || Failure::Unreachable("refused".to_owned());
                    members[member].server.fail((!is_reachable).then(refusal));
                }
                ScriptStep::Watch(member, works) => {
                    members[member].server.fail((!works).then(|| Failure::status(500, "")));
                }
                ScriptStep::Crowd => {}
                ScriptStep::Restart => {
                    asking.iter().for_each(|task| task.abort());
                    drop(replica);
                    replica = control_plane.start(script.settings, "", false).await;
                }
            }
        }
        for task in asking {
            match task.await {
                Ok(answered) => answers.push(answered),
                Err(error) => assert!(error.is_cancelled(), "seed {}: {error}", script.seed),
            }
        }
        let last_ask: u64 = answers.last().map_or(0, |answer| answer.asked);
        sleep_until(began + Duration::from_millis(last_ask) + AFTERMATH).await;
        Transcript { answers, requests: std::mem::take(&mut *requests.lock()) }
    })
}

impl fmt::Display for Transcript {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answers = self.answers.iter().map(|SeenAnswer { query, asked, ended, seen }| {
            (*asked, format!("ask {}: at {ended}, {seen:?}", brief(query)))
        });
        let requests =
            self.requests.iter().map(|SeenRequest { member, query, sent, ending, .. }| {
                (*sent, format!("    {} gets {}: {ending:?}", NAMES[*member], brief(query)))
            });
        let mut lines: Vec<(u64, String)> = answers.chain(requests).collect();
        lines.sort_by_key(|(time, _)| *time);
        lines.iter().try_for_each(|(time, line)| writeln!(out, "{time:>7} {line}"))
    }
}
