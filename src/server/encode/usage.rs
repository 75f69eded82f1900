//! `PodMetrics` and `NodeMetrics`, whole or as their metadata alone.

use super::json::{AppendJson, Repeated};
use super::list::Items;
use crate::model::duration::GoDuration;
use crate::model::protobuf::Append;
use crate::model::query::Kind;
use crate::query::merge::usage::UsageList;

pub const CLUSTER_ANNOTATION: &str = "resource.karmada.io/query-from-cluster";

pub struct UsageItems {
    pub(super) list: UsageList,
    api_version: &'static str,
    is_metadata_only: bool,
    /// `creationTimestamp` is the time of the answer, in Unix seconds and as JSON.
    created: (i64, Vec<u8>),
    /// Replicas are neighbours, and have all their metadata in common but the name. One answer has
    /// one encoding.
    shared_metadata: Repeated<(u32, u32)>,
    window: Repeated<GoDuration>,
}

impl UsageItems {
    /// In a `meta.k8s.io` version, the items shrink to their metadata.
    pub fn new(list: UsageList, api_version: &'static str) -> Self {
        let now: i64 = jiff::Timestamp::now().as_second();
        let mut json: Vec<u8> = Vec::with_capacity(24);
        json.time(Some(now));
        Self {
            list,
            api_version,
            is_metadata_only: api_version.starts_with("meta."),
            created: (now, json),
            shared_metadata: Repeated::default(),
            window: Repeated::default(),
        }
    }

    pub fn item_kind(&self) -> &'static str {
        if self.is_metadata_only { "PartialObjectMetadata" } else { self.list.kind.metrics_kind() }
    }

    pub(super) fn write_json_metadata(&self, position: usize, out: &mut Vec<u8>) {
        let (cluster, sample) = self.list.get(position);
        out.raw("\"metadata\":{\"name\":").string(sample.name);
        self.shared_metadata.write(self.list.likeness_at(position), out, |out| {
            if !sample.namespace.is_empty() {
                out.raw(",\"namespace\":").string(sample.namespace);
            }
            out.raw(",\"creationTimestamp\":").extend_from_slice(&self.created.1);
            if !sample.labels.is_empty() {
                out.raw(",\"labels\":").object(sample.labels.iter());
            }
            out.raw(",\"annotations\":{\"")
                .raw(CLUSTER_ANNOTATION)
                .raw("\":")
                .string(cluster)
                .raw("}}");
        });
    }
}

impl Items for UsageItems {
    fn api_version(&self) -> &str {
        self.api_version
    }

    fn kind(&self) -> &str {
        match self.list.kind {
            _ if self.is_metadata_only => "PartialObjectMetadataList",
            Kind::Pod => "PodMetricsList",
            Kind::Node => "NodeMetricsList",
        }
    }

    fn count(&self) -> usize {
        self.list.count()
    }

    fn write_json(&self, position: usize, out: &mut Vec<u8>) {
        self.write_json_metadata(position, out);
        if self.is_metadata_only {
            return;
        }
        let (_, sample) = self.list.get(position);
        out.raw(",\"timestamp\":").time(sample.timestamp()).raw(",\"window\":");
        let window: GoDuration = sample.window();
        self.window.write(window, out, |out| _ = out.printed(window));
        if self.list.kind == Kind::Node {
            out.raw(",\"usage\":").object(sample.parts(Kind::Node).flat_map(|node| node.usage()));
            return;
        }
        out.raw(",\"containers\":[");
        for (position, container) in sample.parts(Kind::Pod).enumerate() {
            out.raw(if position == 0 { "{\"name\":" } else { ",{\"name\":" })
                .string(container.name_utf8);
            out.raw(",\"usage\":").object(container.usage_utf8()).raw("}");
        }
        out.raw("]");
    }

    fn write_protobuf(&self, position: usize, out: &mut Vec<u8>) {
        let (cluster, sample) = self.list.get(position);
        out.message_field(1, |metadata| {
            metadata.bytes_field(1, sample.name);
            self.shared_metadata.write(self.list.likeness_at(position), metadata, |metadata| {
                metadata.bytes_field(3, sample.namespace);
                metadata.message_field(8, |time| time.number_field(1, self.created.0));
                sample.labels.iter().for_each(|(key, value)| metadata.entry_field(11, key, value));
                metadata.entry_field(12, CLUSTER_ANNOTATION, cluster);
            });
        });
        if !self.is_metadata_only {
            out.extend_from_slice(sample.body);
        }
    }
}
