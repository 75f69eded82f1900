//! Admiralty runs a source cluster's proxy pod as a delegate in a target, under another name and
//! other labels. Autoscalers know only the proxy, so the delegate's metrics are given as the proxy's.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::result::{MemberResult, Results};
use crate::cluster::registry::Registry;
use crate::inventory::{ProxyPod, ProxyPods};
use crate::member::outcome::Samples;
use crate::model::labels::Labels;
use crate::model::pod::PodDetails;
use crate::model::query::{Api, Kind, Pick, Query};
use crate::model::readings::{MissingSample, Readings};
use crate::model::selector::Selector;
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::model::value::{CustomValue, ValueContext};

const PARENT_UID: &str = "multicluster.admiralty.io/parent-uid";
const PROXY_MARK: &str = "multicluster.admiralty.io/has-finalizer";
/// Above this many proxies all delegates are fetched, rather than naming each in the URL.
const MAX_NAMED_PARENTS: usize = 50;

const UNKNOWN_DELEGATES: &str =
    "its delegate pods are not known yet, or its credentials lack the role in manifests/member";

struct Proxy {
    namespace: String,
    name: String,
    pod: Arc<ProxyPod>,
}

/// The proxy pods that bear on one query.
#[derive(Default)]
pub struct AdmiraltyPods {
    /// Those that the query picks, by UID.
    picked: HashMap<String, Proxy>,
    uids: HashSet<String>,
    names: HashSet<String>,
}

impl AdmiraltyPods {
    /// `None` unless the query is about pods, in a place that has proxy pods.
    pub fn of(query: &Query, proxies: &ProxyPods) -> Option<Self> {
        query.kind().filter(|kind| *kind == Kind::Pod)?;
        let (proxies, mut admiralty) = (proxies.read(), Self::default());
        let from =
            proxies.objects.range((query.namespace.clone().unwrap_or_default(), String::new())..);
        for ((namespace, name), pod) in from
            .take_while(|((own, _), _)| query.namespace.as_ref().is_none_or(|asked| asked == own))
        {
            admiralty.uids.insert(pod.uid.clone());
            admiralty.names.insert(name.clone());
            if query.pick.admits(name, &pod.labels) {
                admiralty.picked.insert(
                    pod.uid.clone(),
                    Proxy { namespace: namespace.clone(), name: name.clone(), pod: pod.clone() },
                );
            }
        }
        (!admiralty.uids.is_empty()).then_some(admiralty)
    }

    /// Puts the results for the query and for its delegates together, with each delegate under its
    /// proxy's name and labels.
    pub fn combine(
        &self,
        registry: &Registry,
        query: &Query,
        mut own: Results,
        delegates: Option<Results>,
    ) -> Results {
        for (member, result) in &mut own.members {
            let Some(Samples { readings, rows, .. }) = result.view_mut().map(|it| &mut it.samples)
            else {
                continue;
            };
            rows.retain(|row| {
                let labels: Option<Labels> = labels_at(registry, member, query, readings, *row);
                !labels.is_some_and(|labels| self.hides(readings.key_at(query, *row).1, &labels))
            });
        }
        if let Some(Results { mut members, ended, .. }) = delegates {
            self.rename(registry, query, &mut members);
            // A member that has nothing to say to one of the two needs no second entry.
            let is_silent = |it: &MemberResult| it.view().is_none() && it.is_sound();
            members.retain(|(_, result)| !is_silent(result));
            own.members.retain(|(name, it)| {
                !is_silent(it) || members.iter().all(|other| other.0 != *name)
            });
            own.members.extend(members);
            own.members.sort_by(|a, b| a.0.cmp(&b.0));
            own.ended = own.ended.max(ended);
        }
        own
    }

    /// Whether a member's pod does work that `pick` means: as a picked proxy's delegate, or as itself.
    pub fn works_for(&self, pick: &Pick, name: &str, labels: &Labels) -> bool {
        labels.get(PARENT_UID).is_some_and(|uid| self.picked.contains_key(uid))
            || pick.admits(name, labels) && !self.hides(name, labels)
    }

    /// Of a proxy's candidates in several members, keeps the one behind its virtual node.
    pub fn drop_losers(&self, registry: &Registry, results: &mut Results) {
        let views = results
            .members
            .iter_mut()
            .filter_map(|(name, it)| Some((&*name, &mut it.view_mut()?.pods)));
        let pods: Vec<(&Arc<str>, &mut Vec<Arc<PodDetails>>)> = views.collect();
        let parent = |pod: &PodDetails| self.picked.get(pod.labels.get(PARENT_UID)?);
        let is_bound = |member: &str, proxy: &Proxy| {
            registry.virtual_nodes.get(member) == Some(&proxy.pod.node)
        };
        let mut settled: HashSet<&str> = HashSet::new();
        for (member, pods) in pods.iter() {
            let bound = pods.iter().filter_map(|pod| parent(pod)).filter(|it| is_bound(member, it));
            settled.extend(bound.map(|proxy| proxy.pod.uid.as_str()));
        }
        for (member, pods) in pods {
            let has_lost = |proxy: &Proxy| {
                settled.contains(proxy.pod.uid.as_str()) && !is_bound(member, proxy)
            };
            pods.retain(|pod| !parent(pod).is_some_and(has_lost));
        }
    }

    /// Whether a member's pod is a delegate or a proxy, and so must not also count as itself.
    fn hides(&self, name: &str, labels: &Labels) -> bool {
        labels.get(PARENT_UID).is_some_and(|uid| self.uids.contains(uid))
            || labels.get(PROXY_MARK).is_some() && self.names.contains(name)
    }

    /// Finds the delegates of the picked proxies, if there are any.
    pub fn selector(&self) -> Option<Selector> {
        match self.picked.len() {
            0 => None,
            1..=MAX_NAMED_PARENTS => {
                Some(Selector::one_of(PARENT_UID, self.picked.keys().cloned().collect()))
            }
            _ => PARENT_UID.parse().ok(),
        }
    }

    /// Pairs each picked proxy with one delegate. While a pod is being scheduled it has a candidate
    /// in several targets, and the one behind its virtual node wins.
    fn rename(&self, registry: &Registry, query: &Query, results: &mut [(Arc<str>, MemberResult)]) {
        let mut winners: HashMap<&str, (usize, u32, &Proxy)> = HashMap::new();
        for (position, (member, result)) in results.iter_mut().enumerate() {
            let Some(Samples { readings, rows, missing, .. }) =
                result.view_mut().map(|it| &mut it.samples)
            else {
                continue;
            };
            for row in rows.iter().copied() {
                let Some(labels) = labels_at(registry, member, query, readings, row) else {
                    missing.push(MissingSample::missing(UNKNOWN_DELEGATES));
                    continue;
                };
                let parent = labels.get(PARENT_UID).and_then(|uid| self.picked.get(uid));
                let namespace: &str = readings.key_at(query, row).0;
                let Some(proxy) = parent.filter(|it| it.namespace == namespace) else { continue };
                let is_bound_here: bool =
                    registry.virtual_nodes.get(&**member) == Some(&proxy.pod.node);
                if is_bound_here || !winners.contains_key(proxy.pod.uid.as_str()) {
                    winners.insert(&proxy.pod.uid, (position, row, proxy));
                }
            }
        }
        let mut by_result: Vec<Vec<(u32, &Proxy)>> = vec![Vec::new(); results.len()];
        winners
            .into_values()
            .for_each(|(position, row, proxy)| by_result[position].push((row, proxy)));
        for ((_, result), pairs) in results.iter_mut().zip(by_result) {
            let Some(view) = result.view_mut().map(|it| &mut it.samples) else { continue };
            view.readings = Arc::new(as_proxies(query.api(), &view.readings, pairs));
            view.rows = view.readings.select(query, &Pick::All);
        }
    }
}

/// A pod's labels. The index may have learnt them since a custom value was fetched.
fn labels_at(
    registry: &Registry,
    member: &str,
    query: &Query,
    readings: &Readings,
    row: u32,
) -> Option<Labels> {
    let Some(value) = readings.custom.get(row as usize) else {
        return Some(readings.usage.sample(row).labels.clone());
    };
    let (namespace, name) = readings.key_at(query, row);
    let indexed =
        || registry.member(member)?.indexes.pods.read(|all| all.labels(namespace, name).cloned());
    value.labels.clone().or_else(indexed)
}

/// A sidecar that the proxy lacks is left out, because its usage would be set against requests
/// that do not include it.
fn as_proxies(api: Api, delegates: &Readings, mut pairs: Vec<(u32, &Proxy)>) -> Readings {
    pairs.sort_by_key(|(_, proxy)| (&proxy.namespace, &proxy.name));
    let (mut usage, mut body, mut custom) = (UsageSetBuilder::default(), Vec::new(), Vec::new());
    for (row, Proxy { name, pod, .. }) in pairs {
        if api == Api::Custom {
            let CustomValue { context, reading, .. } = &delegates.custom[row as usize];
            let (uid, resource_version): (String, String) = Default::default();
            let context = Arc::new(ValueContext { uid, resource_version, ..(**context).clone() });
            let labels: Option<Labels> = Some(pod.labels.clone());
            custom.push(CustomValue {
                name: name.as_str().into(),
                labels,
                context,
                reading: *reading,
            });
            continue;
        }
        let sample: Sample<'_> = delegates.usage.sample(row);
        let mut writer = BodyWriter::new(&mut body, sample.timestamp(), sample.window());
        for container in
            sample.parts(Kind::Pod).filter(|it| pod.containers.iter().any(|own| own == it.name()))
        {
            writer.part(Kind::Pod, container.name(), &container.usage().collect::<Vec<_>>());
        }
        usage.push(Sample { name, labels: &pod.labels, body: &body, ..sample });
    }
    Readings { usage: Arc::new(usage.finish()), custom, ..Readings::default() }
}
