//! What a simulated member's kubelets and pods expose. Counters grow steadily with the clock.

use std::fmt::Write;

use super::world::{Workload, World};
use crate::model::query::Kind;

/// With these a pod exposes 300 series, about what a small Go service does.
const FILLER_FAMILIES: usize = 30;
const FILLER_SERIES: usize = 10;

/// Unix milliseconds, and the seconds for which the counters have been running.
fn clock() -> (i64, f64) {
    let now: i64 = jiff::Timestamp::now().as_millisecond();
    (now, (now - 1_700_000_000_000) as f64 / 1000.0)
}

pub fn kubelet(world: &World, node: &str) -> Option<String> {
    let ((now, uptime), mut text) = (clock(), String::new());
    let mut write = |prefix: &str, labels: &str, workload: &Workload| {
        let _ = writeln!(
            text,
            "{prefix}_cpu_usage_seconds_total{labels} {} {now}",
            workload.cpu_nanos as f64 / 1e9 * uptime
        );
        let _ = writeln!(
            text,
            "{prefix}_memory_working_set_bytes{labels} {:e} {now}",
            (workload.memory_kib * 1024) as f64
        );
        let _ = writeln!(
            text,
            "{prefix}_swap_usage_bytes{labels} 0 {now}\n{prefix}_start_time_seconds{labels} 1.7e+09"
        );
    };
    write("node", "", world.list(Kind::Node, None).find(|(_, name, _)| *name == node)?.2);
    for (namespace, name, pod) in
        world.list(Kind::Pod, None).filter(|(.., pod)| pod.node.as_deref() == Some(node))
    {
        write("pod", &format!(r#"{{namespace="{namespace}",pod="{name}"}}"#), pod);
        for container in pod.containers() {
            write(
                "container",
                &format!(r#"{{container="{container}",namespace="{namespace}",pod="{name}"}}"#),
                pod,
            );
        }
    }
    Some(text)
}

/// A metric named `X_per_second` is exposed as the counter `X_total`, and any other as a gauge.
pub fn pod(world: &World, namespace: &str, name: &str) -> Option<String> {
    let (_, _, pod) = world.list(Kind::Pod, Some(namespace)).find(|(_, own, _)| *own == name)?;
    let ((_, uptime), mut text) = (clock(), String::new());
    for (metric, thousandths) in &pod.metrics {
        let _ = match (metric.strip_suffix("_per_second"), *thousandths as f64 / 1000.0) {
            (Some(stem), rate) => {
                writeln!(text, "# TYPE {stem}_total counter\n{stem}_total {}", rate * uptime)
            }
            (None, value) => writeln!(text, "# TYPE {metric} gauge\n{metric} {value}"),
        };
    }
    for family in (0..FILLER_FAMILIES).filter(|_| world.exposes_filler) {
        let _ = writeln!(
            text,
            "# HELP step_{family}_total Steps taken.\n# TYPE step_{family}_total counter"
        );
        for series in 0..FILLER_SERIES {
            let _ = writeln!(
                text,
                r#"step_{family}_total{{code="200",handler="/v1/items/{{id}}/{series}",method="get"}} {uptime:.0}"#
            );
        }
    }
    Some(text)
}
