//! Which metrics APIs a member serves, in which version and with which metric names.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserialize;
use tokio::time::{Instant, sleep, timeout};

use super::adapter::bypass::LOOP_DETECTED;
use super::adapter::{Advertised, Offer};
use super::choice::Candidates;
use super::connection::{Connection, pause_after, read_uid};
use crate::client::JSON;
use crate::member::Member;
use crate::member::budget::Priority;
use crate::member::identity::hash;
use crate::model::failure::Failure;
use crate::model::query::Api;
use crate::pacing::{if_slow, jittered};

const INTERVAL: Duration = Duration::from_secs(60);
/// The soonest that a query for an API that is not served brings on another look.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(8);
const MAX_METRIC_NAMES: usize = 50_000;
const PART: &str = "discovery";

struct Discovery {
    connection: Arc<Connection>,
    member: Arc<Member>,
    candidates: Arc<Candidates>,
    /// In the order of [`Api::ALL`].
    offers: [Option<Offer>; 3],
    is_identified: bool,
    failures: u32,
}

pub async fn follow(connection: Arc<Connection>, member: Arc<Member>, candidates: Arc<Candidates>) {
    let offers = Default::default();
    let mut discovery =
        Discovery { connection, member, candidates, offers, is_identified: false, failures: 0 };
    loop {
        let replaced = discovery.connection.client.replaced();
        tokio::select! {
            biased;
            () = replaced => (discovery.failures, discovery.is_identified) = (0, false),
            () = discovery.look_and_rest() => {}
        }
    }
}

impl Discovery {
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
                self.failures += 1;
                sources.fail(&cause);
                context.health.fail(PART, &cause);
                sleep(pause_after(&cause, self.failures)).await;
            }
        }
    }

    async fn look(&mut self) -> Result<(), Failure> {
        let (connection, member): (&Connection, &Member) = (&self.connection, &self.member);
        let patience: Duration = member.context.settings.member_timeout;
        let is_identified: bool = self.is_identified;
        let versions = async {
            let versions = read_versions(connection).await?;
            // Known before the first answer is used, so that a cluster listed twice never counts twice.
            if !is_identified {
                member.context.budget.take(Priority::Urgent).await;
                let uid: Option<u64> = read_uid(&connection.client, connection.limits()).await?;
                member.identity.lock().uid = uid;
            }
            Ok::<_, Failure>(versions)
        };
        // Queries stop waiting for a new member then, while the request itself goes on.
        let versions =
            if_slow(versions, patience, || member.sources.fail(&Failure::Timeout)).await?;
        self.is_identified = true;
        for (offer, version) in self.offers.iter_mut().zip(versions) {
            let (metrics, digest, listed_at) = offer
                .take()
                .map(|old| (old.metrics, old.digest, old.listed_at))
                .unwrap_or_default();
            *offer = version.map(|version| Offer { version, metrics, digest, listed_at });
        }
        let (named, asked_at) = ([Api::Custom, Api::External], Instant::now());
        let lists =
            join_all(named.map(|api| read_metrics(connection, api, versions[api as usize])));
        // A hung adapter must not keep the member's other APIs from being used.
        let lists = if_slow(lists, patience / 4, || self.publish()).await;
        for (api, list) in named.into_iter().zip(lists) {
            let Some(offer) = &mut self.offers[api as usize] else { continue };
            match list {
                Ok(metrics) => (offer.metrics, offer.listed_at) = (metrics, Some(asked_at)),
                Err(cause) if cause.has_code(LOOP_DETECTED) => {
                    (offer.metrics, offer.listed_at) = (Arc::default(), Some(asked_at))
                }
                Err(cause) => {
                    tracing::debug!(group = api.group(), %cause, "cannot list metric names");
                    member.sources.doubted.notify_one();
                }
            }
            offer.digest = hash(&offer.metrics);
        }
        self.publish();
        Ok(())
    }

    fn publish(&self) {
        self.candidates.set_offers(&self.offers);
    }
}

/// Reads the plain group list. Unlike aggregated discovery it keeps naming an API whose back end
/// is down, so that an outage is not mistaken for "not served".
async fn read_versions(connection: &Connection) -> Result<[Option<&'static str>; 3], Failure> {
    #[derive(Deserialize)]
    struct GroupList {
        groups: Vec<Group>,
    }
    #[derive(Deserialize)]
    struct Group {
        name: String,
        versions: Option<Vec<Version>>,
    }
    #[derive(Deserialize)]
    struct Version {
        version: String,
    }
    let list: GroupList = connection.get("/apis", JSON).await?.json().await?;
    Ok(Api::ALL.map(|api| {
        let offered =
            list.groups.iter().find(|group| group.name == api.group())?.versions.as_ref()?;
        api.versions().iter().copied().find(|wanted| offered.iter().any(|v| v.version == *wanted))
    }))
}

async fn read_metrics(
    connection: &Connection,
    api: Api,
    version: Option<&str>,
) -> Result<Arc<[Advertised]>, Failure> {
    #[derive(Deserialize)]
    struct ResourceList {
        resources: Option<Vec<Advertised>>,
    }
    let Some(version) = version else { return Ok(Arc::default()) };
    let path: String = format!("/apis/{}/{version}", api.group());
    let list: ResourceList = connection.get(&path, JSON).await?.json().await?;
    let entries = list.resources.into_iter().flatten().filter(|entry| entry.name.len() <= 512);
    Ok(entries.take(MAX_METRIC_NAMES).collect())
}
