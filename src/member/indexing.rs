//! Feeds the pod and node indexes from metadata-only watches.

use std::sync::Arc;

use tokio::time::Instant;

use super::index::{Index, Objects};
use super::watch::{IDLE, Object, Sink, Watcher, collection_path};
use super::{Link, METADATA_LIST};
use crate::client::failure::Failure;
use crate::model::query::Kind;

const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

struct IndexSink<'a> {
    index: &'a Index,
    kind: Kind,
    /// One namespace, or the whole cluster.
    scope: Option<&'a str>,
}

impl Sink for IndexSink<'_> {
    type Draft = Objects;
    const ACCEPT: [&'static str; 2] = [METADATA_LIST, METADATA];

    fn add(draft: &mut Objects, Object { metadata, .. }: Object<'_>) {
        draft.insert(&metadata.namespace, &metadata.name, metadata.labels.unwrap_or_default());
    }

    fn replace(&self, draft: Objects) {
        self.index.replace(self.scope, draft, Instant::now());
    }

    fn put(&self, Object { metadata, .. }: Object<'_>) {
        self.index.insert(&metadata.namespace, &metadata.name, metadata.labels.unwrap_or_default());
    }

    fn remove(&self, namespace: &str, name: &str) {
        self.index.remove(namespace, name, Instant::now());
    }

    fn mark_live(&self) {
        self.index.mark_live(self.scope);
    }

    fn mark_stale(&self, cause: &Failure) {
        self.index.mark_stale(self.scope, Instant::now());
        if cause.has_code(403) && self.kind == Kind::Pod && self.scope.is_none() {
            self.index.watch_by_namespace();
        }
    }
}

fn watcher<'a>(link: &'a Link, kind: Kind, scope: Option<&'a str>) -> Watcher<'a, IndexSink<'a>> {
    Watcher::new(
        link,
        IndexSink { index: link.index(kind), kind, scope },
        collection_path("/api/v1", scope, kind.resource()),
    )
}

pub async fn follow_cluster(link: Arc<Link>, kind: Kind) {
    watcher(&link, kind, None).run().await;
}

/// Watches one namespace's pods until nobody asks about it any more.
pub fn start_namespace(link: &Arc<Link>, namespace: &str, now: Instant) {
    if link.pods.claim_namespace(namespace, now) {
        let (shared, namespace): (Arc<Link>, String) = (link.clone(), namespace.to_owned());
        link.spawn(async move {
            watcher(&shared, Kind::Pod, Some(&namespace))
                .run_until(|| shared.pods.retire_namespace(&namespace, IDLE))
                .await;
        });
    }
}
