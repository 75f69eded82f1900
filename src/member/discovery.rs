//! Which metrics APIs a member serves, in which version and with which metric names.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use serde::Deserialize;
use tokio::sync::{Notify, watch};

use super::Link;
use super::budget::Priority;
use super::bypass::LOOP_DETECTED;
use crate::client::failure::Failure;
use crate::client::reply::Limits;
use crate::client::{Client, JSON};
use crate::model::query::Api;
use crate::pacing::{backoff, jittered};

const INTERVAL: Duration = Duration::from_secs(60);
/// The soonest that a query for an API that is not served brings on another look.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(8);
const MAX_METRIC_NAMES: usize = 50_000;
const PART: &str = "discovery";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    versions: [Option<&'static str>; 3],
    metrics: [Arc<[Advertised]>; 3],
}

/// A discovery entry, such as `pods/qps`.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Advertised {
    pub name: Box<str>,
    #[serde(default)]
    pub namespaced: bool,
}

impl Catalog {
    pub fn version(&self, api: Api) -> Option<&'static str> {
        self.versions[api as usize]
    }

    pub fn metrics(&self, api: Api) -> &[Advertised] {
        &self.metrics[api as usize]
    }

    /// The member's own spelling of an external metric. Clients lower-case the name, and some
    /// adapters advertise only a placeholder, so an unknown name is passed on as it is.
    pub fn external_name<'a>(&'a self, asked: &'a str) -> &'a str {
        let names = || self.metrics(Api::External).iter().map(|entry| &*entry.name);
        let exact = names().find(|name| *name == asked);
        exact.or_else(|| names().find(|name| name.eq_ignore_ascii_case(asked))).unwrap_or(asked)
    }
}

type Known = Option<Result<Arc<Catalog>, Failure>>;

#[derive(Default)]
pub struct Discovery {
    /// Once a catalog is known it stays, whatever fails later.
    known: watch::Sender<Known>,
    doubted: Notify,
}

impl Discovery {
    /// `None` while the first contact is under way.
    pub fn catalog(&self) -> Known {
        self.known.borrow().clone()
    }

    pub async fn first_contact(&self) -> Result<Arc<Catalog>, Failure> {
        let mut changes = self.known.subscribe();
        let known: Known =
            changes.wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        known.unwrap_or(Err(Failure::Timeout))
    }

    /// Asks for an early look, because a query wanted something that is not in the catalog.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    fn fail(&self, cause: &Failure) {
        if !matches!(self.catalog(), Some(Ok(_))) {
            self.known.send_replace(Some(Err(cause.clone())));
        }
    }
}

pub async fn follow(link: Arc<Link>) {
    let (mut failures, mut is_identified): (u32, bool) = (0, false);
    loop {
        let round = async {
            match refresh(&link, is_identified).await {
                Ok(()) => {
                    (failures, is_identified) = (0, true);
                    link.health.recover(PART);
                    tokio::time::sleep(SHORTEST_INTERVAL).await;
                    let rest: Duration = jittered(INTERVAL - SHORTEST_INTERVAL, 0.8, 1.0);
                    let _ = tokio::time::timeout(rest, link.discovery.doubted.notified()).await;
                }
                Err(cause) => {
                    failures += 1;
                    link.discovery.fail(&cause);
                    link.health.fail(PART, &cause);
                    tokio::time::sleep(pause_after(&cause, failures)).await;
                }
            }
        };
        tokio::select! {
            biased;
            () = link.client.replaced() => (failures, is_identified) = (0, false),
            () = round => {}
        }
    }
}

/// How long the watches and discovery wait before they try again.
pub fn pause_after(cause: &Failure, failures: u32) -> Duration {
    let pause: Duration = backoff(failures, Duration::from_secs(10));
    if let Failure::Throttled(asked) = cause { pause.max(*asked) } else { pause }
}

/// The hashed UID of `kube-system`; `None` if these credentials cannot see it.
pub async fn read_uid(client: &Client, limits: Limits) -> Result<Option<u64>, Failure> {
    match client.get("/api/v1/namespaces/kube-system", JSON, limits).await {
        Err(failure) if failure.has_code(403) || failure.has_code(404) => Ok(None),
        other => Ok(other?.json::<serde_json::Value>().await?["metadata"]["uid"]
            .as_str()
            .map(super::identity::hash)),
    }
}

async fn refresh(link: &Link, is_identified: bool) -> Result<(), Failure> {
    let patience: Duration = link.settings.member_timeout;
    let mut catalog: Catalog =
        link.discovery.catalog().and_then(Result::ok).map(Arc::unwrap_or_clone).unwrap_or_default();
    let mut versions = std::pin::pin!(async {
        let versions = read_versions(link).await?;
        // Known before the first answer is used, so that a cluster listed twice never counts twice.
        if !is_identified {
            link.budget.take(Priority::Urgent).await;
            let uid: Option<u64> = read_uid(&link.client, link.settings.reply_limits()).await?;
            link.identity.lock().uid = uid;
        }
        Ok::<_, Failure>(versions)
    });
    catalog.versions = match tokio::time::timeout(patience, &mut versions).await {
        Ok(versions) => versions?,
        Err(_) => {
            // Queries stop waiting for a new member here, while the request itself goes on.
            link.discovery.fail(&Failure::Timeout);
            versions.await?
        }
    };
    let publish =
        |catalog: &Catalog| link.discovery.known.send_replace(Some(Ok(Arc::new(catalog.clone()))));
    let named = [Api::Custom, Api::External];
    let versions = catalog.versions;
    let mut lists =
        std::pin::pin!(join_all(named.map(|api| read_metrics(link, api, versions[api as usize]))));
    // A hung adapter must not keep the member's other APIs from being used.
    let lists = match tokio::time::timeout(patience / 4, &mut lists).await {
        Ok(lists) => lists,
        Err(_) => {
            publish(&catalog);
            lists.await
        }
    };
    for (api, list) in named.into_iter().zip(lists) {
        match list {
            Ok(metrics) => catalog.metrics[api as usize] = metrics,
            Err(cause) if cause.has_code(LOOP_DETECTED) => {
                catalog.metrics[api as usize] = Arc::default()
            }
            Err(cause) => {
                tracing::debug!(member = link.name, group = api.group(), %cause, "cannot list metric names");
                link.discovery.doubt();
            }
        }
    }
    publish(&catalog);
    Ok(())
}

/// Reads the plain group list. Unlike aggregated discovery it keeps naming an API whose back end
/// is down, so that an outage is not mistaken for "not served".
async fn read_versions(link: &Link) -> Result<[Option<&'static str>; 3], Failure> {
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
    let list: GroupList = link.get("/apis", JSON).await?.json().await?;
    Ok(Api::ALL.map(|api| {
        let offered =
            list.groups.iter().find(|group| group.name == api.group())?.versions.as_ref()?;
        api.versions().iter().copied().find(|wanted| offered.iter().any(|v| v.version == *wanted))
    }))
}

async fn read_metrics(
    link: &Link,
    api: Api,
    version: Option<&str>,
) -> Result<Arc<[Advertised]>, Failure> {
    #[derive(Deserialize)]
    struct ResourceList {
        resources: Option<Vec<Advertised>>,
    }
    let Some(version) = version else { return Ok(Arc::default()) };
    let path: String = format!("/apis/{}/{version}", api.group());
    let list: ResourceList = link.get(&path, JSON).await?.json().await?;
    let entries = list.resources.into_iter().flatten().filter(|entry| entry.name.len() <= 512);
    Ok(entries.take(MAX_METRIC_NAMES).collect())
}
