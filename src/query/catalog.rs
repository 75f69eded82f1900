//! Which custom and external metrics the members list, and what the rules make of them.

use std::collections::{BTreeMap, BTreeSet};

use super::share::SHARE_PREFIX;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::merge::measure::Measure;
use crate::cluster::controller::Clusters;
use crate::config::{Config, Policy};
use crate::member::Member;
use crate::member::identity::hash;
use crate::model::pattern::matches_pattern;
use crate::model::pod::Resource;
use crate::model::query::Kind;
use crate::model::query::{Api, Pick, Query, Series};

const NAMED: [Api; 2] = [Api::Custom, Api::External];

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Catalog {
    pub items: Vec<Metric>,
    pub unused_rules: Vec<UnusedRule>,
    /// The members whose metrics are not known, since they or their sources have not been reached.
    pub unreached: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Metric {
    pub name: String,
    /// What it describes, such as `pods`; `None` for an external metric.
    pub resource: Option<String>,
    pub members: Vec<String>,
    pub rule: Option<String>,
    pub merge: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct UnusedRule {
    pub metric: String,
    pub reason: String,
}

fn has_listed(member: &Member) -> bool {
    NAMED.into_iter().filter_map(|api| member.sources.current(api)).all(|it| it.has_listed())
}

/// Gives the sources that are still listing their names the time that a query would.
pub async fn catalog(clusters: &Clusters) -> Catalog {
    let (registry, config) = (clusters.registry.load_full(), &clusters.config());
    let until: Instant = Instant::now() + clusters.settings.member_timeout;
    clusters
        .shared
        .wait_for_status(until, || registry.members.iter().all(|it| has_listed(it)))
        .await;
    let mut holders: BTreeMap<(String, Option<String>), BTreeSet<&str>> = BTreeMap::new();
    for (member, api) in registry.members.iter().flat_map(|it| NAMED.map(|api| (it, api))) {
        let Some(source) = member.sources.current(api) else { continue };
        source.visit_metrics(&mut |entry, _| {
            let key = match entry.split_once('/').filter(|_| api == Api::Custom) {
                Some((resource, name)) => (name.to_owned(), Some(resource.to_owned())),
                None => (entry.to_owned(), None),
            };
            holders.entry(key).or_default().insert(member.name());
        });
    }
    let describe = |((name, resource), members): ((String, Option<String>), BTreeSet<&str>)| {
        let metric: String = name.clone();
        let series: Series = match resource.clone() {
            Some(resource) => Series::Custom { resource, metric, selector: Default::default() },
            None => Series::External { metric },
        };
        let namespace: Option<String> = (resource.as_deref() != Some("nodes")).then(String::new);
        let policy: Policy<'_> = config.policy(&Query { series, namespace, pick: Pick::All });
        Metric {
            name,
            resource,
            members: members.into_iter().map(str::to_owned).collect(),
            rule: policy.rule.map(str::to_owned),
            merge: policy.merge.name().to_owned(),
        }
    };
    let items: Vec<Metric> = holders.into_iter().map(describe).collect();
    let unreached = registry
        .members
        .iter()
        .filter(|member| !member.sources.is_reached() || !has_listed(member));
    Catalog {
        unused_rules: unused_rules(config, &items),
        items,
        unreached: unreached.map(|member| member.name().to_owned()).collect(),
    }
}

fn unused_rules(config: &Config, metrics: &[Metric]) -> Vec<UnusedRule> {
    let of_pods = metrics.iter().filter(|metric| metric.resource.as_deref() == Some("pods"));
    let totals: Vec<Measure> = (Resource::ALL.into_iter())
        .flat_map(|resource| [Measure::Usage(resource), Measure::Utilization(resource)])
        .chain([Measure::Pods])
        .chain(of_pods.map(|metric| Measure::Custom(metric.name.clone())))
        .collect();
    let mut used: BTreeSet<&str> = metrics.iter().filter_map(|it| it.rule.as_deref()).collect();
    used.extend(
        totals.iter().filter_map(|it| config.total_policy(&it.metric(), &it.series()).rule),
    );
    let external =
        metrics.iter().filter(|metric| metric.resource.is_none()).map(|it| it.name.clone());
    let shared = totals.iter().map(Measure::metric).chain(external);
    used.extend(
        shared.filter_map(|name| config.share_policy(&[&format!("{SHARE_PREFIX}{name}")]).rule),
    );
    // Of two rules with one pattern, only the first is used.
    let unused = config.rules().filter(|pattern| !used.remove(pattern));
    let describe = |pattern: &str| UnusedRule {
        metric: pattern.to_owned(),
        reason: match metrics.iter().any(|metric| matches_pattern(pattern, &metric.name)) {
            true => "an earlier rule takes every metric that it matches",
            false => "no member lists a metric that it matches",
        }
        .to_owned(),
    };
    unused.map(describe).collect()
}

/// Calls `visit` with each entry that any member advertises.
fn visit_all(clusters: &Clusters, api: Api, mut visit: impl FnMut(&str, bool)) {
    for source in clusters.registry.load().members.iter().filter_map(|it| it.sources.current(api)) {
        source.visit_metrics(&mut visit);
    }
}

/// Each name once, with whether it is namespaced.
pub fn advertised(clusters: &Clusters, api: Api) -> BTreeMap<String, bool> {
    let mut names: BTreeMap<String, bool> = BTreeMap::new();
    visit_all(clusters, api, |name, namespaced| {
        if !names.contains_key(name) {
            names.insert(name.to_owned(), namespaced);
        }
    });
    names
}

/// Changes whenever [`advertised`] does, and is far cheaper.
pub fn advertised_digest(clusters: &Clusters, api: Api) -> u64 {
    let registry = clusters.registry.load();
    let sources = registry.members.iter().filter_map(|member| member.sources.current(api));
    hash(sources.map(|source| source.metrics_digest()).collect::<Vec<u64>>())
}

/// A custom pod metric's name as members spell it. Clients lower-case what they ask for as an
/// external metric.
pub fn spell_pod_metric(clusters: &Clusters, name: &str) -> String {
    let mut spellings = BTreeSet::<String>::new();
    if Measure::named(name).series() != Series::Usage(Kind::Pod) {
        visit_all(clusters, Api::Custom, |entry, _| {
            let own = entry.strip_prefix("pods/").filter(|it| it.eq_ignore_ascii_case(name));
            spellings.extend(own.map(str::to_owned));
        });
    }
    spellings.take(name).or_else(|| spellings.pop_first()).unwrap_or_else(|| name.to_owned())
}
