//! One metric of an autoscaler: its target, and the request that the controller sends for it.

use serde_json::{Value, json};

use crate::client::objects::text_at;
use crate::model::quantity::Quantity;
use crate::model::text::url_escaped;

const CUSTOM: &str = "/apis/custom.metrics.k8s.io/v1beta2";
pub const TOTAL: &str = "fleet-total:";
pub const EXTERNAL: &str = "external:";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetType {
    Utilization,
    AverageValue,
    Value,
}

#[derive(Clone, Debug)]
pub struct MetricTarget {
    /// By the field that is set, which is what the controllers go by for most metrics.
    pub kind: TargetType,
    /// As it is written; empty if none is.
    pub text: String,
    pub amount: f64,
    /// Whether `type` names another field than the one that is set.
    pub is_mistyped: bool,
    /// Whether the metric is a total of utilization, whose average is in percent.
    is_percent: bool,
}

#[derive(Clone, Debug)]
pub struct Want {
    /// `Resource`, `ContainerResource`, `Pods`, `Object` or `External`.
    pub source: String,
    pub name: String,
    /// The entry of `spec.metrics`.
    pub entry: Value,
    pub target: MetricTarget,
    /// An error says why nothing can be asked.
    pub path: Result<String, String>,
    /// Set if KEDA reads it from our URL: the value above which it leaves zero.
    pub activation: Option<f64>,
}

pub fn number(text: &str) -> Option<f64> {
    Some(text.parse::<Quantity>().ok()?.nanos() as f64 / 1e9)
}

/// A quantity, which YAML may hold as a number.
pub fn scalar_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl MetricTarget {
    fn of(target: &Value) -> Self {
        let mut fields: [(TargetType, &str); 3] = [
            (TargetType::AverageValue, "averageValue"),
            (TargetType::Utilization, "averageUtilization"),
            (TargetType::Value, "value"),
        ];
        let is_named = |kind: TargetType| target["type"] == format!("{kind:?}");
        fields.sort_by_key(|(kind, _)| !is_named(*kind));
        let set = fields.into_iter().find(|(_, field)| !target[field].is_null());
        let (kind, text): (TargetType, String) = set
            .map_or((fields[0].0, String::new()), |(kind, field)| {
                (kind, scalar_text(&target[field]))
            });
        Self {
            kind,
            amount: number(&text).unwrap_or_default(),
            text,
            is_mistyped: !is_named(kind),
            is_percent: false,
        }
    }

    fn take_unit_from(&mut self, metric: &str) {
        self.is_percent = metric.starts_with(TOTAL)
            && metric.ends_with("-utilization")
            && self.text.parse::<f64>().is_ok();
    }

    /// The target itself.
    pub fn shown(&self) -> String {
        if self.text.is_empty() { "none".to_owned() } else { self.with_unit(&self.text) }
    }

    /// Another amount, in the same unit.
    pub fn in_unit(&self, amount: f64) -> String {
        let suffix: &str =
            self.text.trim_start_matches(|it: char| it.is_ascii_digit() || it == '.');
        let unit = number(&format!("1{suffix}")).filter(|_| !suffix.starts_with(['e', 'E']));
        let (count, suffix): (f64, &str) =
            unit.map_or((amount, ""), |unit| (amount / unit, suffix));
        let rounded: f64 = match self.kind {
            TargetType::Utilization => (count + 1e-6).floor(),
            _ if self.is_percent => count.round(),
            _ if count.abs() >= 100.0 || suffix == "m" => count.round(),
            _ => (count * 1e3).round() / 1e3,
        };
        self.with_unit(&format!("{rounded}{suffix}"))
    }

    fn with_unit(&self, amount: &str) -> String {
        match self.kind {
            TargetType::Utilization => format!("{amount}%"),
            TargetType::AverageValue if self.is_percent => format!("{amount}%"),
            TargetType::AverageValue => format!("{amount} a pod"),
            TargetType::Value => amount.to_owned(),
        }
    }
}

/// The entries of `spec.metrics`, or the one that the controllers assume.
pub fn entries(autoscaler: &Value) -> Vec<Value> {
    let target: Value = json!({"type": "Utilization", "averageUtilization": 80});
    let given = autoscaler["spec"]["metrics"].as_array().filter(|all| !all.is_empty());
    given.cloned().unwrap_or_else(|| {
        vec![json!({"type": "Resource", "resource": {"name": "cpu", "target": target}})]
    })
}

/// The key under which an entry of this type has its details.
pub fn source_key(source: &str) -> String {
    let mut letters = source.chars();
    letters.next().map(|it| it.to_ascii_lowercase()).into_iter().chain(letters).collect()
}

impl Want {
    /// `pods` is the workload's selector, and `resource` that of an Object metric, as a path has it.
    pub fn new(
        namespace: &str,
        entry: Value,
        pods: Result<&str, &str>,
        resource: Result<String, String>,
    ) -> Self {
        let source: String = text_at(&entry, "/type").to_owned();
        let spec: &Value = &entry[source_key(&source)];
        let name: &str = spec["metric"]["name"].as_str().unwrap_or(text_at(spec, "/name"));
        let (object, series) =
            (&spec["describedObject"], selector_text(&spec["metric"]["selector"]));
        let [space, escaped, series] = [namespace, name, &series].map(url_escaped);
        let pods = pods.map(url_escaped).map_err(str::to_owned);
        let path: Result<String, String> = match source.as_str() {
            "Resource" | "ContainerResource" => pods.map(|pods| {
                format!("/apis/metrics.k8s.io/v1beta1/namespaces/{space}/pods?labelSelector={pods}")
            }),
            "Pods" => pods.map(|pods| {
                format!("{CUSTOM}/namespaces/{space}/pods/*/{escaped}?labelSelector={pods}&metricLabelSelector={series}")
            }),
            "External" => Ok(format!(
                "/apis/external.metrics.k8s.io/v1beta1/namespaces/{space}/{}?labelSelector={series}",
                url_escaped(&name.to_ascii_lowercase())
            )),
            "Object" if object["kind"] == "Namespace" => {
                Ok(format!("{CUSTOM}/namespaces/{space}/metrics/{escaped}?metricLabelSelector={series}"))
            }
            "Object" => resource.map(|resource| {
                let own = url_escaped(text_at(object, "/name"));
                format!("{CUSTOM}/namespaces/{space}/{resource}/{own}/{escaped}?metricLabelSelector={series}")
            }),
            _ => Err(format!("{source:?} is no type of metric")),
        };
        let (name, mut target) = (name.to_owned(), MetricTarget::of(&spec["target"]));
        target.take_unit_from(&name);
        Self { source, name, entry, target, path, activation: None }
    }

    /// KEDA names a trigger's metric `sN-…`. If that trigger reads one of our URLs, that is what is asked.
    pub fn follow(&mut self, scaled_object: &Value) -> Option<()> {
        let position: usize = self.name.strip_prefix('s')?.split_once('-')?.0.parse().ok()?;
        let trigger: &Value = &scaled_object["spec"]["triggers"][position];
        let url: http::Uri = text_at(trigger, "/metadata/url").trim().parse().ok()?;
        // A gateway or Rancher's proxy puts a prefix before it.
        let path: &str = url.path_and_query()?.as_str();
        let path: &str = &path[path.find("/apis/")?..];
        if trigger["type"] != "metrics-api" || !path.split('/').nth(2)?.ends_with(".metrics.k8s.io")
        {
            return None;
        }
        let name = percent_encoding::percent_decode_str(url.path().rsplit('/').next()?);
        (self.name, self.path) = (name.decode_utf8_lossy().into_owned(), Ok(path.to_owned()));
        self.target.take_unit_from(&self.name);
        let activation: String = scalar_text(&trigger["metadata"]["activationTargetValue"]);
        self.activation = Some(number(&activation).unwrap_or_default());
        Some(())
    }

    /// What stands under the key of its source.
    pub fn spec(&self) -> &Value {
        &self.entry[source_key(&self.source)]
    }

    pub fn container(&self) -> Option<&str> {
        self.spec()["container"].as_str()
    }

    /// For people, such as `Object Service/web hits`.
    pub fn title(&self) -> String {
        let object: &Value = &self.spec()["describedObject"];
        let subject: String = match self.container() {
            Some(container) => format!(" {container}"),
            None if object.is_object() => {
                format!(" {}/{}", text_at(object, "/kind"), text_at(object, "/name"))
            }
            None => String::new(),
        };
        format!("{}{subject} {}", self.source, self.name)
    }

    /// Whether it is one of the metrics that only fleet-metrics has.
    pub fn is_derived(&self) -> bool {
        [TOTAL, EXTERNAL, "fleet-share:"].iter().any(|prefix| self.name.starts_with(prefix))
    }

    pub fn is_usage(&self) -> bool {
        self.source.ends_with("Resource")
    }

    /// Whether the answer has an item for each pod.
    pub fn is_of_pods(&self) -> bool {
        self.is_usage() || self.source == "Pods"
    }
}

/// A `LabelSelector` object as it is written in a URL.
pub fn selector_text(selector: &Value) -> String {
    let labels = selector["matchLabels"].as_object().into_iter().flatten();
    let labels = labels.map(|(key, value)| format!("{key}={}", scalar_text(value)));
    let expressions = selector["matchExpressions"].as_array().into_iter().flatten().map(|it| {
        let values = it["values"].as_array().into_iter().flatten().map(scalar_text);
        let (key, values) = (text_at(it, "/key"), values.collect::<Vec<String>>().join(","));
        match text_at(it, "/operator") {
            "Exists" => key.to_owned(),
            "DoesNotExist" => format!("!{key}"),
            operator => format!("{key} {} ({values})", operator.to_ascii_lowercase()),
        }
    });
    labels.chain(expressions).collect::<Vec<String>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shown_in_its_targets_unit() {
        for (target, amount, expected) in [
            (json!({"type": "Utilization", "averageUtilization": 50}), 83.9, ["50%", "83%"]),
            (
                json!({"type": "AverageValue", "averageValue": "500m"}),
                1.4271,
                ["500m a pod", "1427m a pod"],
            ),
            (
                json!({"type": "AverageValue", "averageValue": "1.5Gi"}),
                536_870_912.0,
                ["1.5Gi a pod", "0.5Gi a pod"],
            ),
            (json!({"type": "Value", "value": 20}), 1.427_000_002, ["20", "1.427"]),
            (json!({"type": "Value", "value": "1e3"}), 1500.4, ["1e3", "1500"]),
            (json!({"type": "Value", "averageValue": "5"}), 2.0, ["5 a pod", "2 a pod"]),
            (json!({"type": "Value"}), 2.0, ["none", "2"]),
        ] {
            let target = MetricTarget::of(&target);
            assert_eq!([target.shown(), target.in_unit(amount)], expected);
        }
    }

    #[test]
    fn only_a_trigger_that_reads_a_metrics_api_is_followed() {
        let path = "/apis/custom.metrics.k8s.io/v1beta2/namespaces/a/metrics/fleet-total%3Acpu?x=y";
        let trigger = |url: &str| json!({"type": "metrics-api", "metadata": {"url": url, "activationTargetValue": "2"}});
        let owner = json!({"spec": {"triggers": [trigger("https://shop/apis/stats"), trigger(&format!("https://hub/k8s/clusters/local{path}"))]}});
        let followed = ["s0-metric-api-a", "s1-metric-api-a", "s2-x", "other"].map(|name| {
            let entry = json!({"type": "External", "external": {"metric": {"name": name}}});
            let mut want = Want::new("a", entry, Ok(""), Ok(String::new()));
            want.follow(&owner).map(|()| (want.name, want.path.unwrap(), want.activation.unwrap()))
        });
        assert_eq!(
            followed,
            [None, Some(("fleet-total:cpu".to_owned(), path.to_owned(), 2.0)), None, None]
        );
    }
}
