//! The little of the core API that `kubectl top` reads beside the metrics: node capacity, and
//! which pods exist. Only standalone mode serves it, and it asks the members live.

use std::collections::HashMap;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Namesakes;
use super::fan_out::FleetQuery;
use super::namesakes;
use super::roster::Roster;
use super::shares::{Answer, QueryError, Shares};
use super::twins::Kinship;
use super::verdict::Verdict;
use crate::member::Member;
use crate::model::failure::Failure;
use crate::model::field_selector::FieldSelector;
use crate::model::labels::Labels;
use crate::model::query::{Pick, Query};
use crate::remote::Remote;

#[derive(Debug, Deserialize, Serialize)]
pub struct CoreObject {
    pub metadata: Metadata,
    #[serde(default)]
    status: Resources,
    #[serde(skip)]
    pub cluster: String,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    namespace: String,
    creation_timestamp: Option<String>,
    labels: Option<Labels>,
}

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
struct Resources {
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allocatable: Option<Value>,
}

pub async fn list(
    roster: &Roster,
    asked: &FleetQuery,
    fields: &FieldSelector,
    setting: Namesakes,
) -> Result<Answer<Vec<CoreObject>>, QueryError> {
    let listed = roster.listed.iter().filter(|listed| asked.clusters.admits(&listed.name));
    let remotes: Vec<&Remote> = listed.filter_map(|listed| listed.remote.as_deref().ok()).collect();
    let replies = join_all(remotes.iter().map(|remote| list_one(remote, &asked.query))).await;
    let mut shares = Shares { unread: roster.unread_warnings(), ..Shares::default() };
    let (mut objects, mut counted): (Vec<CoreObject>, Vec<&Member>) = Default::default();
    for (Remote { member, .. }, reply) in remotes.into_iter().zip(replies) {
        match reply {
            _ if counted.iter().any(|known| {
                roster.twins.kinship(known, member, asked.query.namespace.as_deref())
                    == Kinship::Same
            }) => {}
            Ok(listed) => {
                counted.push(member);
                shares.has_voucher = true;
                let placed =
                    |object: CoreObject| CoreObject { cluster: member.name().to_owned(), ..object };
                objects.extend(listed.into_iter().map(placed));
            }
            Err(failure) => {
                shares.add(&member.context.name, Verdict::LeftOut(failure.for_callers()))
            }
        }
    }
    objects.retain(|object| fields.matches(&object.metadata.namespace, &object.metadata.name));
    let key =
        |object: &CoreObject| (object.metadata.namespace.clone(), object.metadata.name.clone());
    let mut counts: HashMap<(String, String), usize> = HashMap::new();
    objects.iter().for_each(|object| *counts.entry(key(object)).or_default() += 1);
    if setting == Namesakes::Qualify {
        for object in objects.iter_mut().filter(|object| counts[&key(object)] > 1) {
            object.metadata.name = namesakes::qualified(&object.metadata.name, &object.cluster);
        }
    }
    objects.sort_by_cached_key(key);
    if objects
        .windows(2)
        .any(|pair| key(&pair[0]) == key(&pair[1]) && pair[0].status != pair[1].status)
    {
        let warning = "nodes of one name differ in size, so their percentages are wrong; set namesakes.nodes to qualify";
        shares.notes.push(warning.to_owned());
    }
    if let Pick::Named(name) = &asked.query.pick {
        objects.retain(|object| object.metadata.name == *name);
        if objects.len() > 1 {
            return Err(QueryError::Ambiguous(
                objects.into_iter().map(|object| object.cluster).collect(),
            ));
        }
        return shares.into_found(Some(objects).filter(|objects| !objects.is_empty()));
    }
    let is_empty: bool = objects.is_empty();
    shares.into_list(objects, is_empty)
}

async fn list_one(remote: &Remote, query: &Query) -> Result<Vec<CoreObject>, Failure> {
    #[derive(Deserialize)]
    struct List {
        items: Option<Vec<CoreObject>>,
    }
    Ok(remote.list_live(query).await?.json::<List>().await?.items.unwrap_or_default())
}
