//! Feeds the pod and node indexes from metadata-only watches.

use std::sync::Arc;

use tokio::time::Instant;

use super::api_client::{ApiClient, METADATA_LIST, collection_path};
use super::context::Context;
use super::index::{Index, Indexes, ObjectIndex};
use super::reflector::{IDLE, Reflector, Sink};
use crate::model::failure::Failure;
use crate::model::objects::Object;
use crate::model::query::Kind;

const METADATA: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

struct IndexSink<'a> {
    context: &'a Context,
    index: &'a Index,
    kind: Kind,
    /// One namespace, or the whole cluster.
    scope: Option<&'a str>,
}

impl Sink for IndexSink<'_> {
    type Draft = ObjectIndex;
    const ACCEPT: [&'static str; 2] = [METADATA_LIST, METADATA];

    fn add(
        draft: &mut ObjectIndex,
        Object { metadata: it, .. }: Object<'_>,
    ) -> Result<isize, Failure> {
        Ok(draft.insert(&it.namespace, &it.name, &it.uid, it.labels.unwrap_or_default()))
    }

    fn replace(&self, draft: ObjectIndex) {
        self.index.replace(self.scope, draft, Instant::now());
        self.context.announce_status();
    }

    fn put(&self, Object { metadata: it, .. }: Object<'_>) -> Result<isize, Failure> {
        Ok(self.index.insert(&it.namespace, &it.name, &it.uid, it.labels.unwrap_or_default()))
    }

    fn remove(&self, Object { metadata: it, .. }: Object<'_>) -> isize {
        self.index.remove(&it.namespace, &it.name, &it.uid, Instant::now())
    }

    fn mark_live(&self) {
        self.index.mark_live(self.scope);
    }

    fn mark_late(&self) {
        self.index.mark_late(self.scope);
    }

    fn mark_stale(&self, cause: &Failure) {
        self.index.mark_stale(self.scope);
        if cause.has_code(403) && self.kind == Kind::Pod && self.scope.is_none() {
            self.index.watch_by_namespace();
        }
        self.context.announce_status();
    }
}

fn reflector<'a>(
    api: &'a ApiClient,
    indexes: &'a Indexes,
    kind: Kind,
    scope: Option<&'a str>,
) -> Reflector<'a, IndexSink<'a>> {
    let sink = IndexSink { context: &api.context, index: indexes.of(kind), kind, scope };
    Reflector::new(api, sink, collection_path("/api/v1", scope, kind.resource()), scope)
}

/// If it `is_lazy`, a namespace is watched only while it is being asked about.
pub fn start(api: &ApiClient, indexes: &Arc<Indexes>, is_lazy: bool) {
    let (context, shared) = (&api.context, || (api.clone(), indexes.clone()));
    for kind in [Kind::Pod, Kind::Node] {
        let (api, indexes) = shared();
        if is_lazy {
            indexes.of(kind).watch_by_namespace();
        }
        context.spawn(async move {
            match (is_lazy, kind) {
                (true, Kind::Pod) => indexes.is_wanted_whole.notified().await,
                (true, Kind::Node) => return,
                (false, _) => {}
            }
            reflector(&api, &indexes, kind, None).run().await;
        });
    }
    let (api, indexes) = shared();
    context.spawn(async move {
        loop {
            let namespace: String = indexes.pods.next_unwatched().await;
            api.context.spawn(follow_namespace(api.clone(), indexes.clone(), namespace));
        }
    });
}

/// Watches one namespace's pods until nobody asks about it any more.
async fn follow_namespace(api: ApiClient, indexes: Arc<Indexes>, namespace: String) {
    let reflector = reflector(&api, &indexes, Kind::Pod, Some(&namespace));
    reflector.run_while(|| indexes.pods.keep_namespace(&namespace, IDLE)).await;
}
