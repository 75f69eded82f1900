//! Pod and node metrics, from prometheus-adapter's `resourceRules`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::stream::iter;
use futures_util::{StreamExt, TryStreamExt};

use super::objects::ObjectName;
use super::promql::Matchers;
use super::resources::GroupResource;
use super::rules::{UsageRule, UsageRules};
use super::template::{Arguments, Sharing, Template};
use super::view::{MemberView, Observation};
use crate::member::source::{FetchProgress, Fetched};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::query::{Kind, Query};
use crate::model::readings::{MissingSample, Readings};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};
use crate::model::value::Reading;

const CONCURRENT_NAMESPACES: usize = 4;

/// One pod's containers, or one node under the empty name.
#[derive(Default)]
struct PartUsage<'a> {
    /// CPU and memory.
    parts: BTreeMap<&'a str, [Option<Reading>; 2]>,
    has_no_number: bool,
}

/// The query of one rule for pods or for nodes. A node has no namespace and no container label.
struct UsageQuery<'a> {
    template: &'a Template,
    object_label: &'a str,
    namespace_label: &'a str,
    container_label: &'a str,
}

/// A result, with the namespace that was asked for.
type NamespaceResult<'a> = (Option<&'a str>, Observation<'a>);

/// For CPU and for memory.
fn queries(rules: &UsageRules, kind: Kind) -> Result<[UsageQuery<'_>; 2], Failure> {
    let [cpu, memory] = rules.rules.each_ref().map(|rule| UsageQuery::new(rule, kind));
    Ok([cpu?, memory?])
}

pub fn can_batch(view: &MemberView, query: &Query) -> bool {
    let both = view
        .rules()
        .usage
        .as_ref()
        .zip(query.kind())
        .and_then(|(rules, kind)| queries(rules, kind).ok());
    both.is_some_and(|both| both.iter().all(|it| it.sharing(view, true).is_by_object))
}

pub async fn fetch(view: &MemberView, query: &Query, progress: &FetchProgress) -> Fetched {
    let (Some(rules), Some(kind)) = (&view.rules().usage, query.kind()) else { return Ok(None) };
    let (both, resource) = (queries(rules, kind)?, GroupResource::of_path(kind.resource()));
    let is_by_object: bool =
        both.iter().all(|it| it.sharing(view, query.is_whole_cluster()).is_by_object);
    let names: Option<BTreeSet<(String, String)>> = match is_by_object {
        true => None,
        false => Some(view.objects.names(&resource, query).await?),
    };
    let [cpu, memory] =
        both.each_ref().map(|it| it.evaluate(view, query, names.as_ref(), progress));
    let (mut cpu, mut memory) = tokio::try_join!(cpu, memory)?;
    let interruption = cpu.iter_mut().chain(&mut memory).find_map(|(_, it)| it.interruption.take());
    let mut objects: BTreeMap<ObjectName<'_>, PartUsage<'_>> = BTreeMap::new();
    for (position, results) in [&cpu, &memory].into_iter().enumerate() {
        both[position].add_to(&mut objects, position, results);
    }
    let (picked, missing_sample) =
        view.objects.pick(query, &resource, objects.into_iter().collect()).await;
    let (mut builder, mut body, mut missing) =
        (UsageSetBuilder::default(), Vec::new(), Vec::from_iter(missing_sample));
    for ((namespace, name), labels, PartUsage { parts, has_no_number }) in picked {
        let labels: Labels = labels.unwrap_or_default();
        if has_no_number {
            missing.push(
                MissingSample::missing(Failure::NotANumber.to_string())
                    .at(namespace, name, &labels),
            );
            continue;
        }
        // A new pod has no rate yet, and one that has ended lingers in the rate. Beside a container that
        // runs, one with half a sample, such as a finished init container, counts as in the adapter.
        if !parts.values().any(|both| both.iter().all(Option::is_some)) {
            continue;
        }
        let timestamp: Option<i64> =
            parts.values().flatten().filter_map(|it| it.as_ref()?.timestamp).min();
        let mut writer = BodyWriter::new(&mut body, timestamp, rules.window);
        for (container, readings) in parts {
            let [cpu, memory]: [Quantity; 2] =
                readings.map(|it| it.map(|it| it.value.in_thousandths()).unwrap_or_default());
            writer.part(
                kind,
                container,
                &[("cpu", cpu.to_string()), ("memory", memory.as_bytes().to_string())],
            );
        }
        builder.push(Sample { namespace, name, labels: &labels, body: &body });
    }
    let (usage, is_indivisible) = (Arc::new(builder.finish()), !is_by_object);
    Ok(Some(Readings { usage, missing, interruption, is_indivisible, ..Readings::default() }))
}

impl<'a> UsageQuery<'a> {
    fn new(rule: &'a UsageRule, kind: Kind) -> Result<Self, Failure> {
        let label = |plural: &str| {
            let cause =
                || Failure::unaskable(format!("its resourceRules name no label for {plural}"));
            rule.mapping.label(plural, "").ok_or_else(cause)
        };
        let (template, namespace_label, container_label) = match kind {
            Kind::Node => (&rule.node_query, "", ""),
            Kind::Pod => {
                (&rule.container_query, label("namespaces")?, rule.container_label.as_str())
            }
        };
        Ok(Self {
            template,
            object_label: label(kind.resource())?,
            namespace_label,
            container_label,
        })
    }

    /// The adapter asks for one namespace at a time, and so does not group by it.
    fn group_by(&self, is_for_all: bool) -> Vec<&'a str> {
        let labels = [
            self.object_label,
            self.container_label,
            if is_for_all { self.namespace_label } else { "" },
        ];
        labels.into_iter().filter(|label| !label.is_empty()).collect()
    }

    /// Of a query for one namespace, or `is_for_all`.
    fn sharing(&self, view: &MemberView, is_for_all: bool) -> Sharing {
        let group_by: Vec<&str> = self.group_by(is_for_all);
        let objects: Vec<&str> =
            group_by.iter().copied().filter(|it| *it != self.container_label).collect();
        self.template.sharing(&objects, &group_by, view.cluster_label())
    }

    /// With `names` it asks as the adapter does, and otherwise for all objects at once.
    async fn evaluate(
        &self,
        view: &'a MemberView,
        query: &'a Query,
        names: Option<&'a BTreeSet<(String, String)>>,
        progress: &FetchProgress,
    ) -> Result<Vec<NamespaceResult<'a>>, Failure> {
        let in_namespace = |namespace: Option<&str>| match namespace {
            Some(name) => Matchers::default().among(self.namespace_label, [name]),
            None if self.namespace_label.is_empty() => Some(Matchers::default()),
            None => Some(Matchers::default().having(self.namespace_label)),
        };
        let mut by_namespace: BTreeMap<Option<&str>, Vec<&str>> = BTreeMap::new();
        for (namespace, name) in names.into_iter().flatten() {
            by_namespace
                .entry(Some(&**namespace).filter(|it| !it.is_empty()))
                .or_default()
                .push(name);
        }
        by_namespace.extend(names.is_none().then(|| (query.namespace.as_deref(), Vec::new())));
        let mut requests = Vec::new();
        for (namespace, own) in by_namespace {
            let matchers: Option<Matchers> = in_namespace(namespace).and_then(|it| match names {
                Some(_) => it.among(self.object_label, own),
                None => Some(it.having(self.object_label)),
            });
            let Some(matchers) = matchers else { continue };
            let arguments = Arguments {
                series: "",
                matchers: &matchers,
                group_by: &self.group_by(namespace.is_none()),
            };
            let traits = self.sharing(view, namespace.is_none()).traits;
            let promql = view.render(
                self.template,
                &arguments,
                traits,
                [self.namespace_label, query.party()],
            )?;
            requests.push(async move {
                view.observe(&promql, progress).await.map(|seen| (namespace, seen))
            });
        }
        iter(requests).buffered(CONCURRENT_NAMESPACES).try_collect().await
    }

    /// `position` is that of CPU or memory.
    fn add_to<'r>(
        &self,
        objects: &mut BTreeMap<ObjectName<'r>, PartUsage<'r>>,
        position: usize,
        results: &'r [NamespaceResult<'r>],
    ) {
        for (asked, seen) in results {
            let unlabelled = asked.iter().flat_map(|_| seen.points.within(Some("")));
            for point in seen.points.within(*asked).into_iter().chain(unlabelled) {
                let label = |name: &str| point.labels.get(name).unwrap_or_default();
                let Some(name) = point.labels.get(self.object_label) else { continue };
                let object: &mut PartUsage<'r> = objects
                    .entry((asked.unwrap_or_else(|| label(self.namespace_label)), name))
                    .or_default();
                // A rate can dip below zero when it is worked out from idle time.
                let at_least_zero = |it: Reading| Reading {
                    value: Quantity::from_nanos(it.value.nanos().max(0)),
                    ..it
                };
                object.has_no_number |= point.reading.is_none();
                object.parts.entry(label(self.container_label)).or_default()[position] =
                    point.reading.map(at_least_zero);
            }
        }
    }
}
