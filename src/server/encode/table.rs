//! The `Table` that `kubectl get` prints.

use serde_json::{Value, json};

use super::json::AppendJson;
use super::list::{Items, write_json_type};
use super::usage::UsageItems;
use crate::model::quantity::Quantity;
use crate::server::status::ApiError;

/// What a row carries beside its cells.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RowObject {
    Nothing,
    Metadata,
    Whole,
}

impl RowObject {
    pub fn parse(include_object: Option<&str>) -> Result<Self, ApiError> {
        match include_object.unwrap_or_default() {
            "None" => Ok(Self::Nothing),
            "Metadata" | "" => Ok(Self::Metadata),
            "Object" => Ok(Self::Whole),
            _ => Err(ApiError::bad_request("includeObject must be None, Metadata or Object")),
        }
    }
}

pub struct Table {
    items: UsageItems,
    api_version: &'static str,
    row_object: RowObject,
    /// The usage columns: those of the first sample that has any.
    resources: Vec<String>,
}

impl Table {
    pub fn new(items: UsageItems, api_version: &'static str, row_object: RowObject) -> Self {
        let list = &items.list;
        let names = list.iter().map(|(_, sample)| {
            sample
                .parts(list.kind)
                .flat_map(|part| part.usage())
                .map(|(name, _)| name.to_owned())
                .collect::<Vec<_>>()
        });
        let mut resources: Vec<String> =
            names.into_iter().find(|names| !names.is_empty()).unwrap_or_default();
        resources.sort();
        resources.dedup();
        Self { items, api_version, row_object, resources }
    }
}

impl Items for Table {
    const KEY: &'static str = "rows";

    fn api_version(&self) -> &str {
        self.api_version
    }

    fn kind(&self) -> &str {
        "Table"
    }

    fn count(&self) -> usize {
        self.items.count()
    }

    fn write_json_extras(&self, out: &mut Vec<u8>) {
        let column = |name: &str, format: &str, description: &str| json!({"name": name, "type": "string", "format": format, "description": description, "priority": 0});
        let mut columns: Vec<Value> = vec![column("Name", "name", "The name of the pod or node.")];
        columns.extend(
            self.resources
                .iter()
                .map(|name| column(name, "quantity", "Usage, added over containers.")),
        );
        columns.push(column("Window", "duration", "The interval that the sample covers."));
        // Last, so that scripts which count Kubernetes' columns keep working.
        columns.push(column("Cluster", "", "The member that reported the sample."));
        out.raw(",\"columnDefinitions\":").value(&columns);
    }

    fn write_json(&self, position: usize, out: &mut Vec<u8>) {
        let (cluster, sample) = self.items.list.get(position);
        out.raw("\"cells\":[").string(sample.name);
        for wanted in &self.resources {
            let mut amounts = sample
                .parts(self.items.list.kind)
                .flat_map(|part| part.usage())
                .filter(|(name, _)| name == wanted);
            match amounts
                .try_fold(Quantity::default(), |sum, (_, amount)| sum.checked_add(amount.parse()?))
            {
                Ok(sum) => out.raw(",").printed(sum),
                Err(_) => out.raw(",\"<out of range>\""),
            };
        }
        out.raw(",").printed(sample.window()).raw(",").string(cluster).raw("],\"object\":");
        match self.row_object {
            RowObject::Nothing => drop(out.raw("null")),
            RowObject::Metadata => {
                write_json_type(out.raw("{"), self.api_version, "PartialObjectMetadata");
                self.items.write_json_metadata(position, out.raw(","));
                out.raw("}");
            }
            RowObject::Whole => {
                write_json_type(out.raw("{"), self.items.api_version(), self.items.item_kind());
                self.items.write_json(position, out.raw(","));
                out.raw("}");
            }
        }
    }

    /// Kubernetes defines no protobuf form of a table, so negotiation never chooses one.
    fn write_protobuf(&self, _: usize, _: &mut Vec<u8>) {}
}
