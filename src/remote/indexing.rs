//! Feeds the pod and node indexes from metadata-only watches.

use std::sync::Arc;

use tokio::time::Instant;

use super::connection::{Connection, METADATA_LIST, collection_path};
use super::objects::Object;
use super::watch::{IDLE, Sink, Watcher};
use crate::member::Member;
use crate::member::index::{Index, Indexes, Objects};
use crate::model::failure::Failure;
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
    const OBJECT_BYTES: usize = 40;

    fn add(draft: &mut Objects, Object { metadata, .. }: Object<'_>) {
        draft.insert(
            &metadata.namespace,
            &metadata.name,
            &metadata.uid,
            metadata.labels.unwrap_or_default(),
        );
    }

    fn replace(&self, draft: Objects) {
        self.index.replace(self.scope, draft, Instant::now());
    }

    fn put(&self, Object { metadata, .. }: Object<'_>) {
        self.index.insert(
            &metadata.namespace,
            &metadata.name,
            &metadata.uid,
            metadata.labels.unwrap_or_default(),
        );
    }

    fn remove(&self, Object { metadata, .. }: Object<'_>) {
        self.index.remove(&metadata.namespace, &metadata.name, &metadata.uid, Instant::now());
    }

    fn mark_live(&self) {
        self.index.mark_live(self.scope);
    }

    fn mark_late(&self) {
        self.index.mark_stale(self.scope);
    }

    fn mark_stale(&self, cause: &Failure) {
        self.index.mark_stale(self.scope);
        if cause.has_code(403) && self.kind == Kind::Pod && self.scope.is_none() {
            self.index.watch_by_namespace();
        }
    }
}

fn watcher<'a>(
    connection: &'a Connection,
    indexes: &'a Indexes,
    kind: Kind,
    scope: Option<&'a str>,
) -> Watcher<'a, IndexSink<'a>> {
    let sink = IndexSink { index: indexes.of(kind), kind, scope };
    Watcher::new(connection, sink, collection_path("/api/v1", scope, kind.resource()))
}

pub fn start(connection: &Arc<Connection>, member: &Member) {
    let shared = || (connection.clone(), member.indexes.clone());
    for kind in [Kind::Pod, Kind::Node] {
        let ((connection, indexes), is_lazy) = (shared(), member.scope.is_lazy);
        if is_lazy {
            indexes.of(kind).watch_by_namespace();
        }
        member.context.spawn(async move {
            match (is_lazy, kind) {
                (true, Kind::Pod) => indexes.is_wanted_whole.notified().await,
                (true, Kind::Node) => return,
                (false, _) => {}
            }
            watcher(&connection, &indexes, kind, None).run().await;
        });
    }
    let (connection, indexes) = shared();
    member.context.spawn(async move {
        loop {
            let namespace: String = indexes.pods.next_unwatched().await;
            connection.context.spawn(follow_namespace(
                connection.clone(),
                indexes.clone(),
                namespace,
            ));
        }
    });
}

/// Watches one namespace's pods until nobody asks about it any more.
async fn follow_namespace(connection: Arc<Connection>, indexes: Arc<Indexes>, namespace: String) {
    let watcher = watcher(&connection, &indexes, Kind::Pod, Some(&namespace));
    watcher.run_until(|| indexes.pods.retire_namespace(&namespace, IDLE)).await;
}
