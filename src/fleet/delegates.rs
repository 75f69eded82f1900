//! Admiralty runs a source cluster's proxy pod as a delegate in a target, under another name and
//! other labels. Autoscalers know only the proxy, so the delegate's metrics are given as the proxy's.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::{Fleet, Question};
use crate::inventory::admiralty::ProxyPod;
use crate::member::Member;
use crate::model::labels::Labels;
use crate::model::query::{Kind, Pick, Query};
use crate::model::selector::Selector;

const PARENT_UID: &str = "multicluster.admiralty.io/parent-uid";
const PROXY_MARK: &str = "multicluster.admiralty.io/has-finalizer";
/// Above this many proxies all delegates are fetched, rather than naming each in the URL.
const MAX_NAMED_PARENTS: usize = 50;

pub struct Proxy {
    pub namespace: String,
    pub name: String,
    pub pod: Arc<ProxyPod>,
}

/// The proxy pods that bear on one query.
pub struct Delegation {
    /// Those that the query picks, by UID.
    picked: HashMap<String, Proxy>,
    uids: HashSet<String>,
    names: HashSet<String>,
    virtual_nodes: Arc<HashMap<String, String>>,
}

impl Fleet {
    /// `None` unless the query is about pods, in a place that has proxy pods.
    pub(super) fn delegation(&self, query: &Query) -> Option<Delegation> {
        let proxies = self.proxy_pods.as_ref().filter(|_| query.kind() == Some(Kind::Pod))?.read();
        let virtual_nodes = self.roster.load().virtual_nodes.clone();
        let mut delegation = Delegation {
            picked: HashMap::new(),
            uids: HashSet::new(),
            names: HashSet::new(),
            virtual_nodes,
        };
        let from =
            proxies.objects.range((query.namespace.clone().unwrap_or_default(), String::new())..);
        for ((namespace, name), pod) in from
            .take_while(|((own, _), _)| query.namespace.as_ref().is_none_or(|asked| asked == own))
        {
            delegation.uids.insert(pod.uid.clone());
            delegation.names.insert(name.clone());
            if query.pick.admits(name, &pod.labels) {
                delegation.picked.insert(
                    pod.uid.clone(),
                    Proxy { namespace: namespace.clone(), name: name.clone(), pod: pod.clone() },
                );
            }
        }
        (!delegation.uids.is_empty()).then_some(delegation)
    }
}

impl Delegation {
    /// Whether a member's pod is a delegate or a proxy, and so must not also count as itself.
    pub fn hides(&self, name: &str, labels: &Labels) -> bool {
        labels.get(PARENT_UID).is_some_and(|uid| self.uids.contains(uid))
            || labels.get(PROXY_MARK).is_some() && self.names.contains(name)
    }

    /// The question that finds the delegates of the picked proxies, if there are any.
    pub fn delegates_question(&self, asked: &Question) -> Option<Question> {
        let selector: Selector = match self.picked.len() {
            0 => return None,
            1..=MAX_NAMED_PARENTS => {
                Selector::one_of(PARENT_UID, self.picked.keys().cloned().collect())
            }
            _ => PARENT_UID.parse().ok()?,
        };
        Some(Question {
            query: Query { pick: Pick::Matching(selector), ..asked.query.clone() },
            ..asked.clone()
        })
    }

    /// Pairs each picked proxy with one delegate. While a pod is being scheduled it has a candidate
    /// in several targets, and the one behind its virtual node wins.
    pub fn assign<'a, T>(
        &self,
        candidates: impl Iterator<Item = (&'a Member, &'a str, Labels, T)>,
    ) -> Vec<(&Proxy, &'a Member, T)> {
        let mut assigned: HashMap<&str, (&Proxy, &Member, T)> = HashMap::new();
        for (member, namespace, labels, item) in candidates {
            let parent = labels.get(PARENT_UID).and_then(|uid| self.picked.get(uid));
            let Some(proxy) = parent.filter(|proxy| proxy.namespace == namespace) else { continue };
            let is_bound_here: bool =
                self.virtual_nodes.get(member.name()) == Some(&proxy.pod.node);
            if is_bound_here || !assigned.contains_key(proxy.pod.uid.as_str()) {
                assigned.insert(&proxy.pod.uid, (proxy, member, item));
            }
        }
        assigned.into_values().collect()
    }
}
