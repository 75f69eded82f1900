//! `demo --outage`: one of two members fails, is lost, and comes back.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;

use super::picture::{Picture, Reaction};
use super::scaler::{SimAutoscaler, ask};
use super::shop::REQUESTS;
use crate::client::Client;
use crate::informer::Progress;
use crate::inventory::{Inventory, Listing, MemberSpec, Presence, Unready};
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::standalone;
use crate::sim::world::{Workload, World};
use crate::sim::{Fault, Reach, SimMember};
use crate::terminal::say;

/// How long a simulated minute lasts.
const STEP: Duration = Duration::from_millis(2_500);
/// The requests a second that one replica should take.
const TARGET: f64 = 50.0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Well,
    MetricsFail,
    Lost,
}

/// Each act's minutes, its load, what becomes of the second member, and its caption.
const ACTS: [(u32, f64, Fate, &str); 5] = [
    (2, 400.0, Fate::Well, "europe and us share the load"),
    (7, 400.0, Fate::MetricsFail, "the metrics of us stop answering"),
    (3, 600.0, Fate::MetricsFail, "the load rises by half"),
    (4, 600.0, Fate::Lost, "us is lost; its traffic moves to europe, and its replicas stay"),
    (7, 600.0, Fate::Well, "us is back"),
];

pub async fn play(mut serve: ServeFlags) -> anyhow::Result<()> {
    // A simulated minute is too short for old data to run out.
    serve.members.max_stale = Duration::ZERO;
    let start = |name: &str| SimMember::start(name, World::default(), Duration::ZERO);
    let members: [SimMember; 2] = [start("europe")?, start("us")?];
    let (inventory, listings) = watch::channel(listing(&members, Fate::Well));
    let (server, access) =
        standalone::start(&serve, vec![Inventory::new("demo", listings)], |app| app)?;
    server.fleet.clusters.until_ready().await;
    let client = Client::new(Ok(&access));
    // Only the first scales the pods. The second shows what would have happened.
    let mut scalers: [SimAutoscaler; 2] =
        [(); 2].map(|()| SimAutoscaler::new((ACTS[0].1 / TARGET) as usize, TARGET));
    let (mut picture, mut minute): (Picture, u32) = (Picture::new(TARGET), 0);
    say(picture.heading());
    for (minutes, load, fate, caption) in ACTS {
        say(Picture::caption(caption));
        match fate {
            Fate::Well => members[1].recover(),
            Fate::MetricsFail => members[1].fail(Fault::Status(503), Reach::Metrics),
            Fate::Lost => members[1].fail(Fault::Refuse, Reach::Everything),
        }
        inventory.send_replace(listing(&members, fate));
        let is_lost: bool = fate == Fate::Lost;
        for _ in 0..minutes {
            let loads: [f64; 2] = if is_lost { [load, 0.0] } else { [load / 2.0; 2] };
            for ((member, replicas), load) in
                members.iter().zip(split(scalers[0].replicas)).zip(loads)
            {
                place(member, replicas, load);
            }
            tokio::time::sleep(STEP).await;
            let total: String =
                format!("metrics/fleet-total:{REQUESTS}?metricLabelSelector=app%3Dweb");
            let pods: String = format!("pods/*/{REQUESTS}?labelSelector=app%3Dweb");
            let values: [f64; 2] =
                [ask(&client, "shop", &total).await?, ask(&client, "shop", &pods).await?];
            let reactions: [Reaction; 2] = [0, 1].map(|at| {
                scalers[at].follow(Duration::from_secs(60) * minute, values[at]);
                let replicas: usize = scalers[at].replicas;
                Reaction {
                    value: values[at],
                    replicas,
                    stranded: if is_lost { split(replicas)[1] } else { 0 },
                }
            });
            say(picture.row(minute, load, reactions));
            minute += 1;
        }
    }
    say(picture.summary());
    Ok(())
}

fn listing(members: &[SimMember; 2], fate: Fate) -> Listing {
    let mut specs = members
        .each_ref()
        .map(|it| MemberSpec::new(&it.name, Presence::Wanted(Ok(Arc::new(it.access())))));
    if fate == Fate::Lost {
        specs[1].presence = Presence::NotReady(Unready::because("it cannot be reached"));
    }
    Listing { members: specs.into(), progress: Progress::LISTED }
}

/// Evenly, as a PropagationPolicy with equal weights does.
fn split(replicas: usize) -> [usize; 2] {
    [replicas.div_ceil(2), replicas / 2]
}

/// Gives the member that many pods, which share `load`.
fn place(member: &SimMember, replicas: usize, load: f64) {
    let (mut world, name) =
        (member.world(), |replica: usize| format!("web-{}-{replica}", member.name));
    for replica in 0..replicas {
        let metrics = vec![(REQUESTS, (1_000.0 * load / replicas as f64) as i64)];
        world.put_pod(
            "shop",
            &name(replica),
            Workload { metrics, ..Workload::new(&[("app", "web")], 50, 100) },
        );
    }
    for surplus in (replicas..).map(name) {
        if world.pod_mut("shop", &surplus).is_none() {
            break;
        }
        world.delete_pod("shop", &surplus);
    }
}
