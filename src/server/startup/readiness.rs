//! Decides when the server turns ready.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::selector::ClusterFilter;
use crate::query::Fleet;
use crate::query::request::FleetQuery;

/// After this long the server is ready even if some members have not answered.
const LONGEST_START: Duration = Duration::from_secs(30);
/// A member whose pods are not indexed yet is asked about every query. With more such members than
/// this, those requests would take the time that their lists need, so the server waits on.
const MAX_LISTING: usize = 8;
const LONGEST_LISTING: Duration = Duration::from_secs(300);
/// Two scrapes at the usual interval, of a kubelet that samples every 10 to 15 seconds.
const LONGEST_WARM_UP: Duration = Duration::from_secs(35);
/// Queries may not come to this replica until the whole rolling update has ended.
const KEPT_WARM: Duration = Duration::from_secs(300);

/// `checkpoint_read` ends once what other replicas know is here, or cannot be had.
///
/// If it `warms_up`, the kubelets are scraped first. A rate takes two scrapes, so a new replica
/// would otherwise refuse its first half minute of queries, in every rolling update.
pub async fn run(fleet: Arc<Fleet>, checkpoint_read: impl Future, warms_up: bool) {
    let (clusters, began) = (&fleet.clusters, Instant::now());
    let is_settled = || clusters.registry.load().is_settled();
    let warm_up = async {
        while warms_up && began.elapsed() < LONGEST_WARM_UP {
            if is_settled() & has_rates(&fleet, Kind::Pod).await {
                break;
            }
            sleep(Duration::from_secs(1)).await;
        }
    };
    let are_few_listing = || {
        let registry = clusters.registry.load();
        registry.members.iter().filter(|member| member.is_listing()).count() <= MAX_LISTING
    };
    let settle = async {
        clusters.shared.wait_for_status(began + LONGEST_START, is_settled).await;
        clusters.shared.wait_for_status(began + LONGEST_LISTING, are_few_listing).await;
    };
    tokio::join!(settle, checkpoint_read, warm_up);
    clusters.is_ready.send_replace(true);
    tracing::info!(members = clusters.registry.load().members.len(), "ready");
    let ready_at = Instant::now();
    while warms_up && ready_at.elapsed() < KEPT_WARM {
        sleep(Duration::from_secs(30)).await;
        has_rates(&fleet, Kind::Node).await;
    }
}

async fn has_rates(fleet: &Fleet, kind: Kind) -> bool {
    let registry = fleet.clusters.registry.load_full();
    let scraped = registry.members.iter().filter(|member| {
        member.sources.current(Api::Resource).is_some_and(|source| source.needs_warm_up())
    });
    let query = Query { series: Series::Usage(kind), namespace: None, pick: Pick::All };
    let asked = FleetQuery {
        clusters: ClusterFilter::only(scraped.map(|member| member.name())),
        ..FleetQuery::new(query, Instant::now() + Duration::from_secs(5))
    };
    fleet.list_usage(&asked).await.is_ok_and(|answer| answer.warnings.is_empty())
}
