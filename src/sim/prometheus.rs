//! A simulated member's Prometheus, for measuring at scale. It has one series for each custom metric
//! of each pod, and reads no more of a query than that metric's name and a namespace.

use axum::response::Response;
use serde_json::{Value, json};

use super::reply::{SimRequest, status};
use super::world::World;
use crate::model::query::Kind;

pub fn answer(world: &World, asked: &SimRequest, endpoint: &str) -> Response {
    let query: &str = asked.parameter(if endpoint == "series" { "match[]" } else { "query" });
    let only: Option<&str> =
        query.split_once("namespace=\"").and_then(|(_, rest)| rest.split('"').next());
    let series = world.list(Kind::Pod, only).flat_map(|(namespace, pod, workload)| {
        let wanted = workload.metrics.iter().filter(|(name, _)| query.contains(name));
        wanted.map(move |(name, value)| {
            (json!({"__name__": name, "namespace": namespace, "pod": pod}), *value)
        })
    });
    let now: i64 = jiff::Timestamp::now().as_second();
    let point = |(labels, thousandths): (Value, i64)| json!({"metric": labels, "value": [now, (thousandths as f64 / 1e3).to_string()]});
    let data: Value = match endpoint {
        "series" => series.map(|(labels, _)| labels).collect(),
        "query" => json!({"resultType": "vector", "result": series.map(point).collect::<Value>()}),
        _ => return status(404, "no such path"),
    };
    asked.reply("application/json", json!({"status": "success", "data": data}).to_string())
}
