//! Plays a script against the real fleet, and records what callers and members saw.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::cluster::{Cluster, Fault, Request};
use super::script::{Event, NAMES, Pod, Script, brief};
use super::watchdog;
use crate::fleet::controller::Published;
use crate::fleet::roster::Roster;
use crate::fleet::totals::Holds;
use crate::fleet::{Answer, Fleet, FleetQuery, QueryError, Refinement};
use crate::member::Member;
use crate::member::index::Objects;
use crate::member::source::Source;
use crate::model::failure::Failure;
use crate::model::query::{Api, Pick, Query};

/// How long the members are watched after the last ask.
const AFTERMATH: Duration = Duration::from_secs(140);

/// Each item is a pod's, Service's or queue's name, with its value.
pub type Seen = Result<Answer<Vec<(String, i128)>>, QueryError>;

pub struct Answered {
    pub query: Query,
    pub asked: u64,
    pub ended: u64,
    pub seen: Seen,
}

pub struct History {
    pub answers: Vec<Answered>,
    pub requests: Vec<Request>,
}

impl Answered {
    pub fn kind(&self) -> &'static str {
        match &self.seen {
            Ok(answer) if answer.warnings.is_empty() => "whole",
            Ok(_) => "flagged",
            Err(QueryError::NotFound(_)) => "not found",
            Err(_) => "refused",
        }
    }
}

/// One life of the server.
struct Server {
    fleet: Arc<Fleet>,
    members: Vec<Arc<Member>>,
}

struct World {
    clusters: Vec<Arc<Cluster>>,
    has_watch: Vec<bool>,
    server: Server,
}

impl Server {
    fn start(script: &Script) -> Self {
        let published = Published::default();
        let start = |name: &&str| {
            Member::start(name, Default::default(), script.settings, &published.counters)
        };
        let members: Vec<Arc<Member>> = NAMES[..script.members.len()].iter().map(start).collect();
        published.roster.store(Arc::new(Roster { members: members.clone(), ..Roster::default() }));
        let config = tokio::sync::watch::channel(Arc::default()).1;
        let fleet = Fleet {
            published: Arc::new(published),
            config,
            proxy_pods: None,
            holds: Holds::new(script.settings.max_hold),
            inventories: Vec::new(),
        };
        Self { fleet: Arc::new(fleet), members }
    }
}

impl World {
    fn is_watched(&self, member: usize) -> bool {
        self.has_watch[member] && *self.clusters[member].fault.lock() != Some(Fault::Unreachable)
    }

    /// Does what discovery and the watch do after a change.
    fn connect(&self, number: usize) {
        let (cluster, member) = (&self.clusters[number], &self.server.members[number]);
        if *cluster.fault.lock() == Some(Fault::Unreachable) {
            member.sources.fail(&Failure::Unreachable("refused".to_owned()));
        } else {
            member.sources.choose(Api::ALL.map(|_| Some(cluster.clone() as Arc<dyn Source>)));
        }
        if !self.is_watched(number) {
            return member.indexes.pods.mark_stale(None);
        }
        let mut listed = Objects::default();
        for ((namespace, name), labels) in cluster.pods.lock().iter() {
            listed.insert(namespace, name, "", labels.clone());
        }
        member.indexes.pods.replace(None, listed, Instant::now());
    }

    fn change_pod(&self, pod: &Pod, exists: bool) {
        let (cluster, key) = (&self.clusters[pod.member], (pod.namespace, pod.name.clone()));
        match exists {
            true => cluster.pods.lock().insert(key, pod.labels.clone()),
            false => cluster.pods.lock().remove(&key),
        };
        if !self.is_watched(pod.member) {
            return;
        }
        let (indexes, pod) = (self.server.members[pod.member].indexes.clone(), pod.clone());
        let lag = Duration::from_millis(cluster.traits.lag);
        tokio::spawn(async move {
            sleep(lag).await;
            match exists {
                true => indexes.pods.insert(pod.namespace, &pod.name, "", pod.labels),
                false => indexes.pods.remove(pod.namespace, &pod.name, "", Instant::now()),
            }
        });
    }
}

async fn ask(fleet: &Fleet, query: Query) -> Seen {
    let deadline: Instant = Instant::now() + Duration::from_secs(60);
    let asked =
        FleetQuery { trace: Default::default(), query, clusters: Default::default(), deadline };
    let (value, warnings) = match asked.query.api() {
        Api::Resource => {
            let Answer { value: list, warnings } = match asked.query.pick {
                Pick::Named(_) => fleet.get_usage(&asked).await?,
                _ => fleet.list_usage(&asked, Refinement::default()).await?,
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

pub fn play(script: &Script) -> History {
    // The cache's own jitter comes from here.
    fastrand::seed(script.seed);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.unwrap().block_on(async {
        watchdog::start(script.poll_time);
        let (began, requests) = (Instant::now(), Arc::default());
        let clusters = script.members.iter().enumerate().map(|(number, traits)| {
            let own = script.pods.iter().filter(|pod| pod.member == number);
            let pods =
                own.map(|pod| ((pod.namespace, pod.name.clone()), pod.labels.clone())).collect();
            let (traits, requests) = (traits.clone(), Arc::clone(&requests));
            let (pods, fault) = (parking_lot::Mutex::new(pods), Default::default());
            Arc::new(Cluster { number, traits, began, pods, fault, requests })
        });
        let has_watch: Vec<bool> = vec![true; script.members.len()];
        let mut world =
            World { clusters: clusters.collect(), has_watch, server: Server::start(script) };
        (0..script.members.len()).for_each(|member| world.connect(member));
        let (mut asking, mut answers) = (Vec::new(), Vec::new());
        for (time, event) in script.events.iter().cloned() {
            sleep_until(began + Duration::from_millis(time)).await;
            match event {
                Event::Ask(query) => {
                    let fleet: Arc<Fleet> = world.server.fleet.clone();
                    asking.push(tokio::spawn(async move {
                        let seen: Seen = ask(&fleet, query.clone())
                            .instrument(tracing::error_span!("caller"))
                            .await;
                        Answered {
                            query,
                            asked: time,
                            ended: began.elapsed().as_millis() as u64,
                            seen,
                        }
                    }));
                }
                Event::Create(pod) => world.change_pod(&pod, true),
                Event::Delete(pod) => world.change_pod(&pod, false),
                Event::Fail(member, fault) => {
                    *world.clusters[member].fault.lock() = fault;
                    world.connect(member);
                }
                Event::Watch(member, works) => {
                    world.has_watch[member] = works;
                    world.connect(member);
                }
                Event::Crowd => {}
                Event::Restart => {
                    asking.iter().for_each(|task| task.abort());
                    world.server.members.iter().for_each(|member| member.context.stop());
                    world.server = Server::start(script);
                    (0..script.members.len()).for_each(|member| world.connect(member));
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
        watchdog::finish(script.seed);
        History { answers, requests: std::mem::take(&mut *requests.lock()) }
    })
}

impl fmt::Display for History {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let answers = self.answers.iter().map(|Answered { query, asked, ended, seen }| {
            (*asked, format!("ask {}: at {ended}, {seen:?}", brief(query)))
        });
        let requests =
            self.requests.iter().map(|Request { member, query, sent, ending, .. }| {
                (*sent, format!("    {} gets {}: {ending:?}", NAMES[*member], brief(query)))
            });
        let mut lines: Vec<(u64, String)> = answers.chain(requests).collect();
        lines.sort_by_key(|(time, _)| *time);
        lines.iter().try_for_each(|(time, line)| writeln!(out, "{time:>7} {line}"))
    }
}
