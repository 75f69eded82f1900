//! Which metrics APIs a member serves, in which version and with which metric names.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

use super::Member;
use super::api_client::{ApiClient, pause_after};
use super::identity::{KUBE_SYSTEM, hash, uid_in};
use crate::client::JSON;
use crate::model::failure::Failure;
use crate::model::query::{Api, LOOP_DETECTED};
use crate::model::quota::Reservation;
use crate::pacing::{if_slow, jittered};

const INTERVAL: Duration = Duration::from_secs(60);
/// The soonest that a query for an API that is not served brings on another look.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(8);
const MAX_METRIC_NAMES: usize = 50_000;
const PART: &str = "discovery";

/// What a member's discovery says of one API.
#[derive(Clone, Debug)]
pub struct Offer {
    pub version: &'static str,
    pub metrics: Arc<MetricList>,
}

#[derive(Debug, Default)]
pub struct MetricList {
    pub entries: Vec<Advertised>,
    /// The hashes of their names in lower case, sorted.
    names: Vec<u64>,
    /// A hash of the entries.
    pub digest: u64,
    /// When it was asked for; `None` if it has never been read.
    pub listed_at: Option<Instant>,
    _reservation: Reservation,
}

impl MetricList {
    pub fn has(&self, name: &str) -> bool {
        self.names.binary_search(&hash(name.to_ascii_lowercase())).is_ok()
    }
}

/// A discovery entry, such as `pods/qps`.
#[derive(Clone, Debug, Deserialize, Hash)]
pub struct Advertised {
    pub name: Box<str>,
    #[serde(default)]
    pub namespaced: bool,
}

/// In the order of [`Api::ALL`].
pub type Offers = [Option<Offer>; 3];

struct Discovery<F> {
    member: Arc<Member>,
    publish: F,
    offers: Offers,
    is_identified: bool,
    failures: u32,
}

/// Calls `publish` after each look.
pub async fn follow(member: Arc<Member>, publish: impl Fn(&Offers)) {
    let mut discovery =
        Discovery { member, publish, offers: Offers::default(), is_identified: false, failures: 0 };
    loop {
        let replaced = discovery.member.api.server.replaced();
        tokio::select! {
            biased;
            _ = replaced => (discovery.failures, discovery.is_identified) = (0, false),
            () = discovery.look_and_rest() => {}
        }
    }
}

impl<F: Fn(&Offers)> Discovery<F> {
    async fn look_and_rest(&mut self) {
        let outcome: Result<(), Failure> = self.look().await;
        let Member { context, sources, .. } = &*self.member;
        match outcome {
            Ok(()) => {
                self.failures = 0;
                context.health.recover(PART);
                sleep(SHORTEST_INTERVAL).await;
                let rest: Duration = jittered(INTERVAL - SHORTEST_INTERVAL, 0.8, 1.0);
                let _ = timeout(rest, sources.doubted.notified()).await;
            }
            Err(cause) => {
                // What answers next may be a rebuilt cluster.
                (self.failures, self.is_identified) = (self.failures + 1, false);
                sources.fail(&cause);
                context.health.fail(PART, &cause);
                sleep(pause_after(&cause, self.failures)).await;
            }
        }
    }

    async fn look(&mut self) -> Result<(), Failure> {
        let Member { api, context, sources, identity, .. } = &*self.member;
        let (patience, is_identified) = (context.settings.member_timeout, self.is_identified);
        let versions = async {
            let versions = read_versions(api).await?;
            // Known before the first answer is used, so that a cluster listed twice never counts twice.
            if !is_identified {
                let uid: Option<u64> = uid_in(api.get(KUBE_SYSTEM, JSON, None).await).await?;
                identity.lock().uid = uid;
            }
            Ok::<_, Failure>(versions)
        };
        // Queries stop waiting for a new member then, while the request itself goes on.
        let versions = if_slow(versions, patience, || sources.fail(&Failure::Timeout)).await?;
        self.is_identified = true;
        for (offer, version) in self.offers.iter_mut().zip(versions) {
            let metrics: Arc<MetricList> = offer.take().map(|old| old.metrics).unwrap_or_default();
            *offer = version.map(|version| Offer { version, metrics });
        }
        let named: [Api; 2] = [Api::Custom, Api::External];
        let lists = join_all(named.map(|it| read_metrics(api, it, versions[it as usize])));
        // A hung adapter must not keep the member's other APIs from being used.
        let lists = if_slow(lists, patience / 4, || (self.publish)(&self.offers)).await;
        for (api, list) in named.into_iter().zip(lists) {
            match (&mut self.offers[api as usize], list) {
                (Some(offer), Ok(metrics)) => offer.metrics = Arc::new(metrics),
                (Some(_), Err(cause)) => {
                    tracing::debug!(group = api.group(), %cause, "cannot list metric names");
                    sources.doubted.notify_one();
                }
                (None, _) => {}
            }
        }
        (self.publish)(&self.offers);
        Ok(())
    }
}

/// Reads the plain group list. Unlike aggregated discovery it keeps naming an API whose back end
/// is down, so that an outage is not mistaken for "not served".
async fn read_versions(client: &ApiClient) -> Result<[Option<&'static str>; 3], Failure> {
    #[derive(Deserialize)]
    struct GroupList {
        groups: Vec<ApiGroup>,
    }
    #[derive(Deserialize)]
    struct ApiGroup {
        name: String,
        versions: Option<Vec<Version>>,
    }
    #[derive(Deserialize)]
    struct Version {
        version: String,
    }
    let list: GroupList = client.get("/apis", JSON, None).await?.json().await?;
    Ok(Api::ALL.map(|api| {
        let offered =
            list.groups.iter().find(|group| group.name == api.group())?.versions.as_ref()?;
        api.versions().iter().copied().find(|wanted| offered.iter().any(|v| v.version == *wanted))
    }))
}

async fn read_metrics(
    client: &ApiClient,
    api: Api,
    version: Option<&str>,
) -> Result<MetricList, Failure> {
    #[derive(Deserialize)]
    struct ApiResourceList {
        resources: Option<Vec<Advertised>>,
    }
    let Some(version) = version else { return Ok(MetricList::default()) };
    let (path, asked_at) = (format!("/apis/{}/{version}", api.group()), Instant::now());
    let listed: Option<Vec<Advertised>> = match client.get(&path, JSON, None).await {
        Err(cause) if cause.has_code(LOOP_DETECTED) => None,
        other => other?.json::<ApiResourceList>().await?.resources,
    };
    let entries = listed.into_iter().flatten().filter(|entry| entry.name.len() <= 512);
    let entries: Vec<Advertised> = entries.take(MAX_METRIC_NAMES).collect();
    let mut reservation: Reservation = client.context.quota.reserve(0);
    reservation
        .grow(entries.iter().map(|entry| size_of_val(entry) + 8 + entry.name.len()).sum())?;
    let (digest, listed_at) = (hash(&entries), Some(asked_at));
    let mut names: Vec<u64> = entries.iter().map(|it| hash(it.name.to_ascii_lowercase())).collect();
    names.sort_unstable();
    Ok(MetricList { entries, names, digest, listed_at, _reservation: reservation })
}
