//! Prometheus knows objects by name. Which of them exist, and which a selector picks, is for the
//! member to say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::resources::GroupResource;
use crate::member::api_client::{ApiClient, METADATA_LIST, collection_path};
use crate::member::index::{Coverage, Indexes};
use crate::member::pager::{Fold, Pager};
use crate::member::store::Stores;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::objects::Object;
use crate::model::pod::PodDetails;
use crate::model::query::{Pick, Query};
use crate::model::readings::MissingSample;

pub struct ObjectPicker {
    pub api: ApiClient,
    pub indexes: Arc<Indexes>,
    pub pods: Arc<Stores<Arc<PodDetails>>>,
}

/// An object's namespace and name.
pub type ObjectName<'a> = (&'a str, &'a str);

impl Fold for BTreeSet<(String, String)> {
    fn add(&mut self, Object { metadata, .. }: Object<'_>) -> Result<(), Failure> {
        self.insert((metadata.namespace.into_owned(), metadata.name.into_owned()));
        Ok(())
    }
}

impl ObjectPicker {
    /// Keeps the items that `query` picks, each with its object's labels where they are known. The
    /// missing sample says that some could not be told.
    pub async fn pick<'a, T>(
        &self,
        query: &Query,
        resource: &GroupResource,
        mut items: Vec<(ObjectName<'a>, T)>,
    ) -> (Vec<(ObjectName<'a>, Option<Labels>, T)>, Option<MissingSample>) {
        if let Pick::Named(wanted) = &query.pick {
            items.retain(|((_, name), _)| name == wanted);
        }
        let (namespace, unlabelled) = (query.namespace.as_deref(), |(key, item)| (key, None, item));
        let index = query.kind().map(|kind| self.indexes.of(kind));
        let coverage =
            index.map(|index| index.census(namespace, &Pick::All, Instant::now()).coverage);
        match (index, coverage, &query.pick) {
            (Some(index), Some(Coverage::Live), _)
            | (Some(index), Some(Coverage::Stale), Pick::Matching(_)) => {
                let (mut picked, mut has_unknown) = (Vec::new(), false);
                index.read(|objects| {
                    for (key, item) in items {
                        match objects.labels(key.0, key.1) {
                            Some(labels) if query.pick.admits(key.1, labels) => {
                                picked.push((key, Some(labels.clone()), item))
                            }
                            Some(_) => {}
                            None => has_unknown = true,
                        }
                    }
                });
                // To a live index, an unknown object is one that has gone.
                let is_in_doubt: bool = has_unknown && coverage != Some(Coverage::Live);
                (
                    picked,
                    is_in_doubt.then(|| {
                        MissingSample::missing(
                            "its watch is broken, so new objects' labels are not known",
                        )
                    }),
                )
            }
            (_, _, Pick::Matching(_)) if !items.is_empty() => {
                match self.list(resource, query).await {
                    Ok(listed) => {
                        items.retain(|((namespace, name), _)| {
                            listed.contains(&((*namespace).to_owned(), (*name).to_owned()))
                        });
                        (items.into_iter().map(unlabelled).collect(), None)
                    }
                    Err(cause) => {
                        let cause: String = format!(
                            "the selector needs its {} listed: {}",
                            resource.plural,
                            cause.summary()
                        );
                        (Vec::new(), Some(MissingSample::missing(cause)))
                    }
                }
            }
            _ => (items.into_iter().map(unlabelled).collect(), None),
        }
    }

    /// A member that hangs must not pass for a store that does.
    pub fn patience(&self) -> Duration {
        self.api.context.settings.member_timeout / 2
    }

    /// The namespaces and names of the objects that `query` picks, for a rule that needs them.
    pub async fn names(
        &self,
        resource: &GroupResource,
        query: &Query,
    ) -> Result<BTreeSet<(String, String)>, Failure> {
        match &query.pick {
            Pick::Named(name) => {
                Ok([(query.namespace.clone().unwrap_or_default(), name.clone())].into())
            }
            _ => self.list(resource, query).await.map_err(|cause| {
                Failure::unaskable(format!(
                    "its rule needs the {} listed: {}",
                    resource.plural,
                    cause.summary()
                ))
            }),
        }
    }

    async fn list(
        &self,
        resource: &GroupResource,
        query: &Query,
    ) -> Result<BTreeSet<(String, String)>, Failure> {
        let root: String = match resource.api_version {
            "" => return Err(Failure::unaskable("it is not a built-in resource")),
            "v1" => "/api/v1".to_owned(),
            other => format!("/apis/{other}"),
        };
        let collection: String =
            collection_path(&root, query.namespace.as_deref(), &resource.plural);
        let pager = Pager::new(&self.api, &collection, METADATA_LIST, Some(query.party()));
        let mut pager = pager.picking(&query.pick).at_once();
        timeout(self.patience(), pager.read_rest(BTreeSet::new()))
            .await
            .unwrap_or(Err(Failure::Timeout))
    }
}
