//! A simulated member's three metrics APIs.

use std::collections::BTreeMap;

use axum::response::Response;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::adapter::Adapter;
use super::reply::{SimRequest, json, status};
use super::world::{Workload, World};
use crate::model::labels::Labels;
use crate::model::protobuf::{self, Append};
use crate::model::query::Kind;
use crate::model::selector::Selector;

const WINDOW_SECONDS: i64 = 15;

type UsageEntry<'a> = (&'a str, &'a str, &'a Workload);

fn now() -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default()
}

/// The named workload, or else those that the selector matches.
fn chosen<'a>(
    world: &'a World,
    asked: &SimRequest,
    kind: Kind,
    namespace: Option<&'a str>,
    name: Option<&str>,
) -> Vec<UsageEntry<'a>> {
    let mut last: Option<(&Labels, bool)> = None;
    let is_chosen = |(_, own_name, workload): &UsageEntry<'a>| match (name, last) {
        (Some(name), _) => name == *own_name,
        (None, Some((labels, verdict))) if labels.is_shared_with(&workload.labels) => verdict,
        (None, _) => last.insert((&workload.labels, asked.selector.matches(&workload.labels))).1,
    };
    world.list(kind, namespace).filter(|(.., it)| !it.is_unsampled).filter(is_chosen).collect()
}

pub fn usage(
    world: &World,
    asked: &SimRequest,
    version: &str,
    kind: Kind,
    namespace: Option<&str>,
    name: Option<&str>,
) -> Response {
    let (entries, time): (Vec<UsageEntry<'_>>, Timestamp) =
        (chosen(world, asked, kind, namespace, name), now());
    if name.is_some() && entries.is_empty() {
        return status(404, "no such sample");
    }
    let api_version: String = format!("metrics.k8s.io/{version}");
    let kind_name: String =
        format!("{}{}", kind.metrics_kind(), if name.is_some() { "" } else { "List" });
    if asked.accept.starts_with(protobuf::MEDIA_TYPE) {
        let (mut body, mut message): (Vec<u8>, Vec<u8>) = Default::default();
        for entry in entries {
            match name {
                Some(_) => usage_message(kind, entry, time, &mut message),
                None => message.message_field(2, |item| usage_message(kind, entry, time, item)),
            }
        }
        body.envelope_head(&api_version, &kind_name, message.len());
        body.extend(message);
        return asked.reply(protobuf::MEDIA_TYPE, body);
    }
    let mut items: Vec<Value> =
        entries.into_iter().map(|entry| usage_json(kind, entry, time)).collect();
    let mut document: Value =
        name.and_then(|_| items.pop()).unwrap_or_else(|| json!({"metadata": {}, "items": items}));
    (document["kind"], document["apiVersion"]) = (kind_name.into(), api_version.into());
    asked.reply("application/json", document.to_string())
}

fn amounts(workload: &Workload) -> [(&'static str, String); 2] {
    [("cpu", format!("{}n", workload.cpu_nanos)), ("memory", format!("{}Ki", workload.memory_kib))]
}

fn usage_json(kind: Kind, (namespace, name, workload): UsageEntry<'_>, time: Timestamp) -> Value {
    let usage: Value = json!(BTreeMap::from(amounts(workload)));
    let metadata: Value = json!({"name": name, "namespace": namespace, "labels": workload.labels});
    let mut item: Value = json!({"metadata": metadata, "timestamp": time.to_string(), "window": format!("{WINDOW_SECONDS}s")});
    match kind {
        Kind::Pod => {
            item["containers"] = workload
                .containers()
                .iter()
                .map(|name| json!({"name": name, "usage": usage}))
                .collect()
        }
        Kind::Node => item["usage"] = usage,
    }
    item
}

/// Go writes its empty strings and zeros too, and so does this.
fn usage_message(
    kind: Kind,
    (namespace, name, workload): UsageEntry<'_>,
    time: Timestamp,
    out: &mut Vec<u8>,
) {
    let write_time = |message: &mut Vec<u8>| {
        message.number_field(1, time.as_second());
        message.number_field(2, 0);
    };
    let write_usage = |message: &mut Vec<u8>, number: u8| {
        for (resource, amount) in amounts(workload) {
            message.message_field(number, |entry| {
                entry.bytes_field(1, resource);
                entry.message_field(2, |quantity| quantity.bytes_field(1, amount));
            });
        }
    };
    out.message_field(1, |metadata| {
        (1..)
            .zip([name, "", namespace, "", "", ""])
            .for_each(|(number, text)| metadata.bytes_field(number, text));
        metadata.number_field(7, 0);
        metadata.message_field(8, write_time);
        workload.labels.iter().for_each(|(key, value)| metadata.entry_field(11, key, value));
    });
    out.message_field(2, write_time);
    out.message_field(3, |window| window.number_field(1, WINDOW_SECONDS * 1_000_000_000));
    match kind {
        Kind::Node => write_usage(out, 4),
        Kind::Pod => workload.containers().iter().for_each(|name| {
            out.message_field(4, |container| {
                container.bytes_field(1, name);
                write_usage(container, 2);
            })
        }),
    }
}

pub fn custom(
    world: &World,
    asked: &SimRequest,
    version: &str,
    [namespace, resource, name, metric]: [&str; 4],
) -> Response {
    if let Some(refusal) = world.adapter.refuse_custom(resource) {
        return refusal;
    }
    let Ok(series_selector) = asked.parameter("metricLabelSelector").parse::<Selector>() else {
        return status(500, "bad selector");
    };
    let name: Option<&str> = Some(name).filter(|name| *name != "*");
    let mut values: BTreeMap<&str, i64> = BTreeMap::new();
    if let Some(kind) =
        Kind::of_resource(resource).filter(|_| series_selector.matches(&Labels::default()))
    {
        for (_, name, workload) in chosen(world, asked, kind, Some(namespace), name) {
            values.extend(
                workload
                    .metrics
                    .iter()
                    .filter(|(own, _)| *own == metric)
                    .map(|(_, value)| (name, *value)),
            );
        }
    }
    for series in world.series.iter().filter(|series| series_selector.matches(&series.labels)) {
        if let [own_namespace, own_resource, own_name, own_metric] =
            series.key.split('/').collect::<Vec<&str>>()[..]
            && [own_namespace, own_resource, own_metric] == [namespace, resource, metric]
            && name.is_none_or(|name| name == own_name)
        {
            *values.entry(own_name).or_default() += series.thousandths;
        }
    }
    if name.is_some() && values.is_empty() {
        return status(404, "no such metric");
    }
    let kind: &str = match resource {
        "pods" => "Pod",
        "nodes" => "Node",
        "services" => "Service",
        "namespaces" => "Namespace",
        _ => "Object",
    };
    if asked.accept.starts_with(protobuf::MEDIA_TYPE) {
        let (mut body, mut message, time): (Vec<u8>, Vec<u8>, i64) =
            (Vec::new(), Vec::new(), now().as_second());
        for (name, value) in values {
            message.message_field(2, |item| {
                item.message_field(1, |object| {
                    let texts = [kind, namespace, name, "", "/v1", "", ""];
                    (1..).zip(texts).for_each(|(number, text)| object.bytes_field(number, text));
                });
                match version {
                    "v1beta1" => item.bytes_field(2, metric),
                    _ => item.message_field(2, |identifier| identifier.bytes_field(1, metric)),
                }
                item.message_field(3, |stamp| {
                    [time, 0]
                        .into_iter()
                        .zip(1..)
                        .for_each(|(part, number)| stamp.number_field(number, part))
                });
                item.number_field(4, 60);
                item.message_field(5, |quantity| quantity.bytes_field(1, format!("{value}m")));
            });
        }
        body.envelope_head(
            &format!("custom.metrics.k8s.io/{version}"),
            "MetricValueList",
            message.len(),
        );
        body.extend(message);
        return asked.reply(protobuf::MEDIA_TYPE, body);
    }
    let identity: String = match version {
        "v1beta1" => format!(r#""metricName":"{metric}","selector":null,"window":60"#),
        _ => format!(r#""metric":{{"name":"{metric}","selector":null}},"windowSeconds":60"#),
    };
    let time: Timestamp = now();
    let items = values.iter().map(|(name, value)| {
        let object: String = format!(
            r#"{{"kind":"{kind}","namespace":"{namespace}","name":"{name}","apiVersion":"/v1"}}"#
        );
        format!(
            r#"{{"describedObject":{object},{identity},"timestamp":"{time}","value":"{value}m"}}"#
        )
    });
    let head: String = format!(
        r#""kind":"MetricValueList","apiVersion":"custom.metrics.k8s.io/{version}","metadata":{{}}"#
    );
    asked.reply(
        "application/json",
        format!(r#"{{{head},"items":[{}]}}"#, items.collect::<Vec<String>>().join(",")),
    )
}

pub fn external(world: &World, asked: &SimRequest, namespace: &str, metric: &str) -> Response {
    let known: Vec<_> = world
        .series
        .iter()
        .filter(|series| series.key == format!("{namespace}/{metric}"))
        .collect();
    let matching = || known.iter().filter(|series| asked.selector.matches(&series.labels));
    if let Some(refusal) =
        world.adapter.refuse_external(asked, metric, !known.is_empty(), matching().count() > 0)
    {
        return refusal;
    }
    let metric: &str = if world.adapter == Adapter::NamelessPrometheus { "" } else { metric };
    let items = matching().map(|series| {
        json!({"metricName": metric, "metricLabels": series.labels, "timestamp": now().to_string(), "value": format!("{}m", series.thousandths)})
    });
    let items: Vec<Value> = items.collect();
    json(json!({"kind": "ExternalMetricValueList", "apiVersion": "external.metrics.k8s.io/v1beta1", "metadata": {}, "items": items}).to_string())
}
