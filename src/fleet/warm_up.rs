//! Scrapes the kubelets before the server turns ready. A rate takes two scrapes, so a new replica
//! would otherwise refuse its first half minute of queries, in every rolling update.

use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::fan_out::{FleetQuery, fan_out};
use super::roster::Roster;
use super::shares::Share;
use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::selector::ClusterFilter;

/// Two scrapes at the usual interval, of a kubelet that samples every 10 to 15 seconds.
const LONGEST_WAIT: Duration = Duration::from_secs(35);
/// Queries may not come to this replica until the whole rolling update has ended.
const KEPT_WARM: Duration = Duration::from_secs(300);

pub async fn run(roster: &ArcSwap<Roster>, is_warming: &watch::Sender<bool>) {
    let began = Instant::now();
    while !has_rates(&roster.load_full(), Kind::Pod).await && began.elapsed() < LONGEST_WAIT {
        sleep(Duration::from_secs(1)).await;
    }
    is_warming.send_replace(false);
    while began.elapsed() < KEPT_WARM {
        sleep(Duration::from_secs(30)).await;
        has_rates(&roster.load_full(), Kind::Node).await;
    }
}

async fn has_rates(roster: &Roster, kind: Kind) -> bool {
    let is_settled: bool = roster.is_settled();
    let scraped = roster.members.iter().filter(|member| {
        member.sources.current(Api::Resource).is_some_and(|source| source.needs_warm_up())
    });
    let asked = FleetQuery {
        query: Query { series: Series::Usage(kind), namespace: None, pick: Pick::All },
        clusters: ClusterFilter::only(scraped.map(|member| member.name())),
        deadline: Instant::now() + Duration::from_secs(5),
        trace: Default::default(),
    };
    !fan_out(roster, &asked).await.list.iter().any(Share::is_troubled) && is_settled
}
