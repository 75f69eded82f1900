//! The tables of `top` that have a row for each pod, container or node.

use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::Value;

use super::groups::{UNUSED_HEADERS, bound_cells, percent, unused_cells};
use crate::cli::output::naming::Names;
use crate::cli::output::sheet::{Cell, Sheet};
use crate::client::objects::{name_of, text_at};
use crate::model::quantity::Quantity;
use crate::model::query::Kind;
use crate::query::merge::groups::Group;
use crate::server::CLUSTER_ANNOTATION;

/// CPU and memory, in billionths.
pub type Amounts = [i128; 2];

const USAGE_HEADERS: [&str; 2] = ["CPU(cores)", "MEMORY(bytes)"];

/// Each item of a list, with its total usage.
pub fn take_items(list: &mut Value) -> anyhow::Result<Vec<(Amounts, Value)>> {
    let with_total = |item: Value| {
        let parts: Vec<(&str, Amounts)> = parts(&item)
            .with_context(|| format!("the usage of {} is malformed", name_of(&item)))?;
        Ok((parts.iter().fold([0; 2], |sum, (_, amounts)| add(sum, *amounts)), item))
    };
    let items: Option<Vec<Value>> = list["items"].as_array_mut().map(std::mem::take);
    items.unwrap_or_default().into_iter().map(with_total).collect()
}

pub struct Layout<'a> {
    pub kind: Kind,
    pub shows_namespace: bool,
    pub containers: bool,
    pub is_wide: bool,
    pub shows_unused: bool,
    pub names: &'a Names,
    /// By member, namespace and name, for each object whose spec could be read.
    pub specs: BTreeMap<[&'a str; 3], &'a Group>,
}

impl Layout<'_> {
    pub fn spec_of<'a>(&'a self, item: &'a Value) -> Option<&'a Group> {
        let (member, namespace, name) =
            (member_of(item), text_at(item, "/metadata/namespace"), name_of(item));
        // The config file can have equal names end in their member's.
        let plain: Option<&str> = name.strip_suffix(member).and_then(|it| it.strip_suffix('.'));
        [name]
            .into_iter()
            .chain(plain)
            .find_map(|it| self.specs.get(&[member, namespace, it]).copied())
    }

    pub fn objects(&self, items: &[(Amounts, Value)]) -> Sheet {
        let name: &str = if self.containers { "POD" } else { "NAME" };
        let mut headers: Vec<&str> = self.leading(["CLUSTER", "NAMESPACE", name, "NAME"]).collect();
        headers.extend(USAGE_HEADERS);
        headers.extend(match (self.kind, self.is_wide) {
            (Kind::Pod, false) => &[][..],
            (Kind::Pod, true) => &["CPU-REQ", "CPU-LIM", "MEMORY-REQ", "MEMORY-LIM", "WORKLOAD"],
            (Kind::Node, false) => &["CPU%", "MEMORY%"],
            (Kind::Node, true) => &["CPU%", "MEMORY%", "CPU-ALLOC", "MEMORY-ALLOC"],
        });
        headers.extend(self.is_wide.then_some("SAMPLED"));
        headers.extend(UNUSED_HEADERS.into_iter().filter(|_| self.shows_unused));
        let mut rows: Vec<Vec<Cell>> = Vec::new();
        for (amounts, item) in items {
            let (member, namespace, name) =
                (member_of(item), text_at(item, "/metadata/namespace"), name_of(item));
            let spec: Option<&Group> = self.spec_of(item);
            let whole = || vec![("", *amounts)];
            for (container, amounts) in
                parts(item).filter(|_| self.containers).unwrap_or_else(whole)
            {
                let leading = self.leading([self.names.shown(member), namespace, name, container]);
                let mut row: Vec<Cell> =
                    leading.map(Cell::text).chain(Cell::usage(amounts)).collect();
                row.extend(self.spec_cells(spec));
                row.extend(self.is_wide.then(|| Cell::text(text_at(item, "/timestamp"))));
                row.extend(unused_cells(spec).into_iter().filter(|_| self.shows_unused));
                rows.push(row);
            }
        }
        Sheet { headers, rows }
    }

    fn leading<'a>(
        &self,
        [cluster, namespace, name, container]: [&'a str; 4],
    ) -> impl Iterator<Item = &'a str> {
        let (namespace, container) =
            (self.shows_namespace.then_some(namespace), self.containers.then_some(container));
        [Some(cluster), namespace, Some(name), container].into_iter().flatten()
    }

    fn spec_cells(&self, spec: Option<&Group>) -> Vec<Cell> {
        let standings = [spec.map(|it| &it.cpu), spec.map(|it| &it.memory)];
        if self.kind == Kind::Node {
            let allocatable = standings.map(|it| it?.allocatable.as_ref());
            let amounts = bound_cells(allocatable).into_iter().filter(|_| self.is_wide);
            return allocatable.map(percent).into_iter().chain(amounts).collect();
        }
        if !self.is_wide {
            return Vec::new();
        }
        let [cpu_requests, memory_requests] =
            bound_cells(standings.map(|it| it?.requests.as_ref()));
        let [cpu_limits, memory_limits] = bound_cells(standings.map(|it| it?.limits.as_ref()));
        let workload = Cell::text(spec.map_or("", |it| &it.key.workload));
        vec![cpu_requests, cpu_limits, memory_requests, memory_limits, workload]
    }

    /// A row for each cluster, and one for all.
    pub fn totals(&self, items: &[(Amounts, Value)]) -> Sheet {
        let mut totals: BTreeMap<(bool, &str), (usize, Amounts)> = BTreeMap::new();
        for (amounts, item) in items {
            for key in [(false, self.names.shown(member_of(item))), (true, "(total)")] {
                let (count, total) = totals.entry(key).or_default();
                (*count, *total) = (*count + 1, add(*total, *amounts));
            }
        }
        let row = |((_, name), (count, amounts)): ((bool, &str), (usize, Amounts))| {
            [[Cell::text(name), Cell::Amount(count as i128, "")], Cell::usage(amounts)].concat()
        };
        let counted: &str = if self.kind == Kind::Pod { "PODS" } else { "NODES" };
        let headers: Vec<&str> = [["CLUSTER", counted], USAGE_HEADERS].concat();
        Sheet { headers, rows: totals.into_iter().map(row).collect() }
    }
}

fn member_of(item: &Value) -> &str {
    item["metadata"]["annotations"][CLUSTER_ANNOTATION].as_str().unwrap_or("<unknown>")
}

/// The usage of each container, or of a node as a whole.
fn parts(item: &Value) -> Option<Vec<(&str, Amounts)>> {
    let amount = |part: &Value, resource: &str| {
        part["usage"][resource].as_str().unwrap_or("0").parse().ok().map(Quantity::nanos)
    };
    let parts: &[Value] =
        item["containers"].as_array().map_or(std::slice::from_ref(item), Vec::as_slice);
    parts
        .iter()
        .map(|part| Some((text_at(part, "/name"), [amount(part, "cpu")?, amount(part, "memory")?])))
        .collect()
}

fn add(a: Amounts, b: Amounts) -> Amounts {
    [a[0].saturating_add(b[0]), a[1].saturating_add(b[1])]
}
