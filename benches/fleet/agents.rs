//! What an agent costs, and what a thousand of them cost the server.

use std::time::Instant;

use fleet_metrics::agent::Agent;
use futures_util::StreamExt;
use tokio::sync::watch;

use crate::harness::agent::AgentProcess;
use crate::harness::server::KARMADA_APIS;
use crate::harness::{METRICS, pause};
use crate::layout::{Fleet, Layout, Work};
use crate::load::{Measured, Pace, Report, measure};
use crate::subject::{Subject, Usage};

/// Members of 2,000 pods, with as many queries each as one of the standard fleet.
const BUSY: Layout = Layout { members: 3, namespaces: 20, apps: 10, spread: 3 };
const MANY: Layout = Layout { members: 1_000, namespaces: 1_000, apps: 1, spread: 3 };

/// A server behind the aggregator, whose members are all in Pull mode.
pub async fn pulling(layout: Layout, flags: &str) -> (Fleet, Subject) {
    let fleet: Fleet = Fleet { members: layout.members(), ..Fleet::join(layout, Vec::new()).await };
    let control_plane = &fleet.control_plane;
    control_plane.kubectl("apply -f manifests/optional/agents.yaml").await.unwrap();
    let join = async |member: &fleet_metrics::sim::SimMember| {
        control_plane.join_pulling(&member.name).await
    };
    futures_util::stream::iter(&fleet.members).for_each_concurrent(16, join).await;
    let subject = Subject::launch(&fleet, None, &format!("--accept-agents {flags}")).await;
    control_plane.aggregate(&KARMADA_APIS, subject.server.port, None).await;
    (fleet, subject)
}

pub async fn run() {
    let (mut report, (fleet, subject)) = (Report::default(), pulling(BUSY, "").await);
    let mut agents: Vec<AgentProcess> = Vec::new();
    for member in &fleet.members {
        let identity = fleet.control_plane.karmada_agent(&member.name).await.access;
        agents.push(AgentProcess::start(Some(&identity), &member.access(), ""));
    }
    subject.until_whole(&fleet).await;
    for (work, name) in [(Work::Usage, "CPU"), (Work::Custom, "a custom metric")] {
        let (agent, began) = (Usage(agents[0].process.id()), Instant::now());
        let before = agent.cpu();
        measure(&fleet, &subject, &BUSY.probes(work), Pace::Autoscaler, [15, 30]).await;
        let share: f64 = (agent.cpu() - before).div_duration_f64(began.elapsed());
        report.add(
            &subject,
            &format!("agent, scaling on {name}: CPU (% of one core)"),
            share * 100.0,
        );
        report.add(
            &subject,
            &format!("agent, scaling on {name}: peak memory (MiB)"),
            agent.take_peak(),
        );
    }
    drop((agents, subject, fleet));

    let (fleet, subject) = pulling(MANY, "").await;
    let began = Instant::now();
    let (mut agents, mut identities) = (tokio::task::JoinSet::new(), Vec::new());
    for member in &fleet.members {
        identities.push(fleet.control_plane.karmada_agent(&member.name).await.access);
    }
    let preparing = began.elapsed();
    for (member, identity) in fleet.members.iter().zip(identities) {
        let (server, own) = (watch::channel(identity).1, watch::channel(member.access()).1);
        let (name, allowlist) = (member.name.clone(), Default::default());
        agents.spawn(Agent { name, server, member: own, allowlist }.run());
    }
    let clusters: String = format!("{METRICS}/clusters");
    while subject.server.get(&clusters).await.text().matches("\"Ready\"").count() < MANY.members {
        pause(500).await;
    }
    report.add(
        &subject,
        "1,000 agents: time until all are Ready (s)",
        (began.elapsed() - preparing).as_secs_f64(),
    );
    let measured: Measured =
        measure(&fleet, &subject, &MANY.probes(Work::Usage)[..300], Pace::Autoscaler, [31, 45])
            .await;
    let newcomer = subject.server.caller.with_certificate(&fleet.control_plane.front_proxy);
    assert_eq!(newcomer.get("/readyz").await.code, 200, "a new connection is still taken");
    for (figure, value) in [
        ("server's CPU (% of one core)", measured.cpu_ms_per_query * measured.per_second / 10.0),
        ("p99 of a query (ms)", measured.p99_ms),
        ("server's peak memory (MiB)", measured.peak_mib),
    ] {
        report.add(&subject, &format!("1,000 agents: {figure}"), value);
    }
}
