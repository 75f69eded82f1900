//! Prometheus knows objects by name. Which of them exist, and which a selector picks, is for the
//! member to say.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::{Instant, timeout};

use super::resources::Resource;
use crate::member::index::{Coverage, Indexes};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::query::{Pick, Query};
use crate::model::readings::Gap;
use crate::model::selector::Selector;
use crate::model::text::url_escaped;
use crate::remote::connection::{Connection, METADATA_LIST, collection_path};
use crate::remote::objects::Page;

pub struct Objects {
    pub connection: Arc<Connection>,
    pub indexes: Arc<Indexes>,
}

/// An object's namespace and name.
pub type Key<'a> = (&'a str, &'a str);

impl Objects {
    /// Keeps the items that `query` picks, each with its object's labels where they are known. The
    /// gap says that some could not be told.
    pub async fn pick<'a, T>(
        &self,
        query: &Query,
        resource: &Resource,
        mut items: Vec<(Key<'a>, T)>,
    ) -> (Vec<(Key<'a>, Option<Labels>, T)>, Option<Gap>) {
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
                        Gap::missing("its watch is broken, so new objects' labels are not known")
                    }),
                )
            }
            (_, _, Pick::Matching(selector)) if !items.is_empty() => {
                match self.list(resource, namespace, selector).await {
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
                        (Vec::new(), Some(Gap::missing(cause)))
                    }
                }
            }
            _ => (items.into_iter().map(unlabelled).collect(), None),
        }
    }

    async fn list(
        &self,
        resource: &Resource,
        namespace: Option<&str>,
        selector: &Selector,
    ) -> Result<HashSet<(String, String)>, Failure> {
        let root: String = match resource.api_version {
            "" => return Err(Failure::unaskable("it is not a built-in resource")),
            "v1" => "/api/v1".to_owned(),
            other => format!("/apis/{other}"),
        };
        let collection: String = collection_path(&root, namespace, &resource.plural);
        let path: String = format!(
            "{collection}?resourceVersion=0&labelSelector={}",
            url_escaped(&selector.to_string())
        );
        // A member that hangs must not pass for a store that does.
        let patience = self.connection.context.settings.member_timeout / 2;
        let reply = timeout(patience, self.connection.get(&path, METADATA_LIST)).await;
        let decode = |body: &[u8]| {
            let page: Page<'_> = serde_json::from_slice(body).map_err(Failure::invalid_json)?;
            let objects = page.items.into_iter().flatten().map(|object| object.metadata);
            Ok(objects.map(|it| (it.namespace.into_owned(), it.name.into_owned())).collect())
        };
        reply.unwrap_or(Err(Failure::Timeout))?.decode(decode).await
    }
}
