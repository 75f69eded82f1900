//! The little of the core API that `kubectl top` reads beside the metrics: node capacity, and
//! which pods exist. Only standalone mode serves it, and it asks the members live.

use std::collections::HashMap;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::config::Namesakes;
use super::warnings::{Effect, Troubles};
use super::{Answer, Fleet, QueryError, Question, namesakes};
use crate::client::JSON;
use crate::client::failure::Failure;
use crate::member::{Identity, METADATA_LIST, Member};
use crate::model::field_selector::FieldSelector;
use crate::model::labels::Labels;
use crate::model::query::{Kind, Pick, Query};
use crate::model::text::url_escaped;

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

impl Fleet {
    pub async fn core_objects(
        &self,
        question: &Question,
        fields: &FieldSelector,
    ) -> Result<Answer<Vec<CoreObject>>, QueryError> {
        let roster = self.roster.load_full();
        let members =
            || roster.members.iter().filter(|member| question.clusters.admits(member.name()));
        let replies = join_all(members().map(|member| list(member, &question.query))).await;
        let mut troubles = Troubles::default();
        troubles.note_unread(&roster.unread);
        let mut objects: Vec<CoreObject> = Vec::new();
        let mut counted: Vec<Identity> = Vec::new();
        for (member, reply) in members().zip(replies) {
            match reply {
                _ if counted.iter().any(|known| known.is_same(member.identity())) => {}
                Ok(listed) => {
                    counted.push(member.identity());
                    troubles.note_answer();
                    objects.extend(
                        listed.into_iter().map(|object| CoreObject {
                            cluster: member.name().to_owned(),
                            ..object
                        }),
                    );
                }
                Err(failure) => troubles.add(
                    member.name(),
                    crate::member::explain(&failure),
                    Effect::LeftOut,
                    false,
                ),
            }
        }
        objects.retain(|object| fields.matches(&object.metadata.namespace, &object.metadata.name));
        let key =
            |object: &CoreObject| (object.metadata.namespace.clone(), object.metadata.name.clone());
        let mut counts: HashMap<(String, String), usize> = HashMap::new();
        objects.iter().for_each(|object| *counts.entry(key(object)).or_default() += 1);
        if self.namesakes(question) == Namesakes::Qualify {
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
            troubles.note(warning.to_owned());
        }
        if let Pick::Named(name) = &question.query.pick {
            objects.retain(|object| object.metadata.name == *name);
            if objects.len() > 1 {
                return Err(QueryError::Ambiguous(
                    objects.into_iter().map(|object| object.cluster).collect(),
                ));
            }
            return troubles.into_found(Some(objects).filter(|objects| !objects.is_empty()));
        }
        let is_empty: bool = objects.is_empty();
        troubles.into_list(objects, is_empty)
    }
}

async fn list(member: &Member, query: &Query) -> Result<Vec<CoreObject>, Failure> {
    #[derive(Deserialize)]
    struct List {
        items: Option<Vec<CoreObject>>,
    }
    let kind: Kind = query.kind().unwrap_or(Kind::Pod);
    let scope: String =
        query.namespace.iter().map(|name| format!("/namespaces/{}", url_escaped(name))).collect();
    let selector: String = if let Pick::Matching(selector) = &query.pick {
        selector.to_string()
    } else {
        String::new()
    };
    let path: String = format!(
        "/api/v1{scope}/{}?resourceVersion=0&labelSelector={}",
        kind.resource(),
        url_escaped(&selector)
    );
    let reply =
        member.get_live(&path, if kind == Kind::Pod { METADATA_LIST } else { JSON }).await?;
    Ok(reply.json::<List>().await?.items.unwrap_or_default())
}
