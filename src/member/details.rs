//! What queries can learn of a member's pods and nodes themselves, beside their metrics.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Member;
use super::api_client::{METADATA_LIST, collection_path};
use super::pager::{Fold, Pager};
use crate::client::JSON;
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::objects::{Object, part};
use crate::model::pod::{PodDetails, Size, Stage};
use crate::model::query::{Kind, Query};
use crate::model::quota::Reservation;
use crate::model::usage::UsageSet;

/// The size of each sample's pod or node.
#[derive(Debug)]
pub struct Sizes {
    kind: Kind,
    samples: Arc<UsageSet>,
    /// In the order of the samples. Replicas are neighbours, and share one.
    sizes: Vec<Option<Arc<Size>>>,
    last: Arc<Size>,
    reservation: Reservation,
}

/// The little of a pod or node that `kubectl top` reads.
#[derive(Debug)]
pub struct CoreObject {
    pub namespace: String,
    pub name: String,
    pub created: Option<String>,
    pub labels: Option<Labels>,
    pub status: Capacity,
}

#[derive(Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Capacity {
    #[serde(skip_serializing_if = "Option::is_none")]
    capacity: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allocatable: Option<Value>,
}

impl Sizes {
    pub fn of(&self, row: u32) -> Option<&Size> {
        self.sizes.get(row as usize)?.as_deref()
    }
}

impl Fold for Sizes {
    fn add(&mut self, object: Object<'_>) -> Result<(), Failure> {
        let key: (&str, &str) = (&object.metadata.namespace, &object.metadata.name);
        let Some(position) = self.samples.position_of(key) else { return Ok(()) };
        let size: Size = match self.kind {
            Kind::Pod => PodDetails::read(object)?.size,
            Kind::Node => Size::of_node(&object)?,
        };
        if size != *self.last {
            self.reservation.grow(size.weight())?;
            self.last = Arc::new(size);
        }
        self.sizes[position] = Some(self.last.clone());
        Ok(())
    }
}

impl Fold for Vec<CoreObject> {
    fn add(&mut self, Object { metadata, status, .. }: Object<'_>) -> Result<(), Failure> {
        self.push(CoreObject {
            namespace: metadata.namespace.into_owned(),
            name: metadata.name.into_owned(),
            created: part(metadata.creation_timestamp)?,
            labels: metadata.labels,
            status: part(status)?,
        });
        Ok(())
    }
}

impl Member {
    /// The wanted pods of a namespace that are running or pending, from a watch that lasts while
    /// they are asked for.
    pub async fn pods(
        &self,
        namespace: Option<&str>,
        is_wanted: impl Fn(&PodDetails) -> bool,
    ) -> Result<Vec<Arc<PodDetails>>, Failure> {
        self.sources.failure().map_or(Ok(()), Err)?;
        let store = self.pod_stores.open(namespace).await?;
        let is_live = |pod: &PodDetails| matches!(pod.stage, Stage::Pending | Stage::Running);
        Ok(store.rows().values().filter(|pod| is_live(pod) && is_wanted(pod)).cloned().collect())
    }

    /// They are listed for this once, since only a person's review needs them.
    pub async fn sizes(&self, query: &Query, samples: Arc<UsageSet>) -> Result<Sizes, Failure> {
        let (kind, mut reservation) =
            (query.kind().unwrap_or(Kind::Pod), self.context.quota.reserve(0));
        reservation.grow(samples.count() * size_of::<Arc<Size>>())?;
        let sizes: Vec<Option<Arc<Size>>> = vec![None; samples.count()];
        let empty = Sizes { kind, samples, sizes, last: Arc::default(), reservation };
        self.pager(query, JSON)?.read_rest(empty).await
    }

    /// Of pods it reads only the metadata.
    pub async fn core_objects(&self, query: &Query) -> Result<Vec<CoreObject>, Failure> {
        let accept: &str = if query.kind() == Some(Kind::Node) { JSON } else { METADATA_LIST };
        self.pager(query, accept)?.at_once().read_rest(Vec::new()).await
    }

    fn pager<'a>(&'a self, query: &'a Query, accept: &'static str) -> Result<Pager<'a>, Failure> {
        self.sources.failure().map_or(Ok(()), Err)?;
        if self.context.is_crowded(query.party()) {
            return Err(Failure::Crowded);
        }
        let resource: &str = query.kind().unwrap_or(Kind::Pod).resource();
        let collection: String = collection_path("/api/v1", query.namespace.as_deref(), resource);
        Ok(Pager::new(&self.api, &collection, accept, Some(query.party())).picking(&query.pick))
    }
}
