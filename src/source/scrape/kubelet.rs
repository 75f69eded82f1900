//! One scrape of a kubelet's `/metrics/resource`, and the usage that follows from two.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::time::Instant;

use super::targets::Scraped;
use crate::model::duration::GoDuration;
use crate::model::failure::Failure;

const MAX_LINES: usize = 50_000;
const CPU: &str = "cpu_usage_seconds_total";
const MEMORY: &str = "memory_working_set_bytes";
const START: &str = "start_time_seconds";
/// A kubelet samples each container every 10 to 20 seconds, so scrapes often see a sample again.
/// One that it repeats for longer than this is stuck.
const LONGEST_REPEAT: Duration = Duration::from_secs(25);

/// A node's or a container's counters.
#[derive(Clone, Copy, Debug, Default)]
struct KubeletPoint {
    /// CPU seconds so far, and the Unix milliseconds at which they were counted.
    cpu: Option<(f64, i64)>,
    /// When `cpu` was first seen, and the different sample that came before it.
    baseline: Option<(Instant, (f64, i64))>,
    memory_bytes: Option<f64>,
    started: Option<f64>,
}

#[derive(Debug, Default)]
pub struct KubeletSample {
    /// By namespace and pod, and then by container. The node itself has three empty names.
    points: HashMap<(String, String), BTreeMap<String, KubeletPoint>>,
}

/// What metrics-server would report for one pod or node.
#[derive(Debug, PartialEq)]
pub struct Measured<'a> {
    /// In Unix seconds.
    pub timestamp: i64,
    pub window: GoDuration,
    pub parts: Vec<(&'a str, [(&'static str, String); 2])>,
}

impl KubeletSample {
    /// The format is fixed, and its label values are Kubernetes names, so none of the inputs that
    /// prometheus-parse misreads can occur.
    pub fn read(text: &str) -> Result<Self, Failure> {
        let measure_of = |line: &str| {
            let rest: &str =
                line.strip_prefix("container_").or_else(|| line.strip_prefix("node_"))?;
            [CPU, MEMORY, START].into_iter().find(|name| {
                rest.strip_prefix(name)
                    .is_some_and(|end| end.is_empty() || end.starts_with(['{', ' ']))
            })
        };
        let lines: Vec<&str> = text.lines().filter(|line| measure_of(line).is_some()).collect();
        if lines.len() > MAX_LINES {
            return Err(Failure::PastLimit("series", MAX_LINES));
        }
        let scrape =
            prometheus_parse::Scrape::parse(lines.iter().map(|line| Ok((*line).to_owned())))
                .map_err(Failure::invalid)?;
        // The parser skips what it cannot read, which would pass for a pod without that container.
        if lines.is_empty() || scrape.samples.len() != lines.len() {
            return Err(Failure::invalid("not a kubelet's resource metrics"));
        }
        let mut sample = Self::default();
        for series in scrape.samples {
            let [namespace, pod, container] = ["namespace", "pod", "container"]
                .map(|key| series.labels.get(key).unwrap_or_default().to_owned());
            let prometheus_parse::Value::Untyped(value) = series.value else { continue };
            if series.metric.starts_with("container_") == (pod.is_empty() || container.is_empty()) {
                continue;
            }
            let point: &mut KubeletPoint =
                sample.points.entry((namespace, pod)).or_default().entry(container).or_default();
            // The kubelet reports zero for what it has not measured yet.
            let value: Option<f64> = Some(value).filter(|value| value.is_finite() && *value > 0.0);
            match measure_of(&series.metric) {
                Some(CPU) => {
                    point.cpu = value.map(|seconds| (seconds, series.timestamp.timestamp_millis()))
                }
                Some(MEMORY) => point.memory_bytes = value,
                _ => point.started = value,
            }
        }
        Ok(sample)
    }

    /// A pod's usage; with empty names, the node's. The pod has no value unless every container
    /// that `is_running` has: a restart, a falling counter or a stuck sample gives no rate.
    pub fn usage(
        &self,
        namespace: &str,
        pod: &str,
        is_running: impl Fn(&str) -> bool,
    ) -> Option<Measured<'_>> {
        let key: (String, String) = (namespace.to_owned(), pod.to_owned());
        let mut parts = Vec::new();
        let mut oldest: Option<(i64, i64)> = None;
        for (container, point) in self.points.get(&key)?.iter().filter(|(name, _)| is_running(name))
        {
            let ((used, at), (_, (used_before, at_before))) = (point.cpu?, point.baseline?);
            let window: i64 = at.checked_sub(at_before).filter(|milliseconds| {
                (1..3_600_000).contains(milliseconds) && used >= used_before
            })?;
            let nanocores: u64 = ((used - used_before) * 1e12 / window as f64).round() as u64;
            let memory: String = match point.memory_bytes? as u64 {
                bytes if bytes % 1024 == 0 => format!("{}Ki", bytes / 1024),
                bytes => bytes.to_string(),
            };
            parts
                .push((container.as_str(), [("cpu", format!("{nanocores}n")), ("memory", memory)]));
            oldest = oldest.into_iter().chain([(at, window)]).min();
        }
        oldest.map(|(at, window)| Measured {
            timestamp: at / 1000,
            window: GoDuration(window * 1_000_000),
            parts,
        })
    }
}

impl Scraped for KubeletSample {
    fn follow(&mut self, previous: &Self, is_recent: bool) {
        let time = |point: &KubeletPoint| point.cpu.map(|(_, at)| at);
        for (key, containers) in self.points.iter_mut().filter(|_| is_recent) {
            for (container, point) in containers {
                let earlier = previous.points.get(key).and_then(|all| all.get(container));
                point.baseline = match earlier.filter(|earlier| earlier.started == point.started) {
                    Some(earlier) if time(earlier) == time(point) => {
                        earlier.baseline.filter(|(seen, _)| seen.elapsed() <= LONGEST_REPEAT)
                    }
                    earlier => earlier.and_then(|earlier| Some((Instant::now(), earlier.cpu?))),
                };
            }
        }
    }

    fn weight(&self) -> usize {
        self.points
            .iter()
            .map(|((namespace, pod), containers)| {
                namespace.len()
                    + pod.len()
                    + 1024
                    + containers.keys().map(String::len).sum::<usize>()
            })
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    /// A steady node and container, and a second container with the given CPU, time and start.
    fn sample(step: i64, (cpu, at, started): (f64, i64, u32)) -> KubeletSample {
        let [steady, other] = ["steady", "other"]
            .map(|name| format!(r#"{{container="{name}",namespace="n",pod="p"}}"#));
        let time: i64 = step * 10_000;
        let text: String = format!(
            "# TYPE node_cpu_usage_seconds_total counter\nnode_{CPU} {step}0 {time}\nnode_{MEMORY} 1.048576e+06 {time}\n\
            container_{CPU}{steady} {step} {time}\ncontainer_{MEMORY}{steady} 1000 {time}\npod_{CPU}{{namespace=\"n\",pod=\"p\"}} 9 {time}\n\
            container_{CPU}{other} {cpu} {at}\ncontainer_{MEMORY}{other} 2048 {at}\ncontainer_{START}{other} {started}\n"
        );
        KubeletSample::read(&text).unwrap()
    }

    fn following(previous: &KubeletSample, mut next: KubeletSample) -> KubeletSample {
        next.follow(previous, true);
        next
    }

    #[tokio::test(start_paused = true)]
    async fn a_rate_stands_through_any_number_of_scrapes_until_its_sample_is_stuck() {
        let (first, second) = (sample(1, (5.0, 6_500, 1)), || sample(2, (7.5, 19_000, 1)));
        let mut latest = following(&first, second());
        for seconds in (2..40).step_by(2) {
            tokio::time::advance(Duration::from_secs(2)).await;
            latest = following(&latest, second());
            let window = latest.usage("n", "p", |_| true).map(|it| it.window.0);
            assert_eq!(window, (seconds <= 25).then_some(12_500_000_000), "{seconds} s");
        }
        assert!(
            following(&latest, sample(3, (9.0, 30_000, 1))).usage("n", "p", |_| true).is_some()
        );
        let mut after_outage = second();
        after_outage.follow(&first, false);
        assert_eq!(following(&after_outage, second()).usage("n", "p", |_| true), None);
    }

    #[test]
    fn a_finished_init_container_does_not_hide_its_pod() {
        let after = following(&sample(1, (0.0, 6_500, 1)), sample(2, (0.0, 6_500, 1)));
        assert_eq!(after.usage("n", "p", |_| true), None);
        assert_eq!(after.usage("n", "p", |name| name == "steady").unwrap().parts.len(), 1);
    }

    #[test]
    fn cpu_is_a_rate_over_its_true_window() {
        let after = following(&sample(1, (5.0, 6_500, 1)), sample(2, (7.5, 19_000, 1)));
        let usage =
            |cpu: &str, memory: &str| [("cpu", cpu.to_owned()), ("memory", memory.to_owned())];
        let parts =
            vec![("other", usage("200000000n", "2Ki")), ("steady", usage("100000000n", "1000"))];
        assert_eq!(
            after.usage("n", "p", |_| true),
            Some(Measured { timestamp: 19, window: GoDuration(12_500_000_000), parts })
        );
        assert_eq!(
            after.usage("", "", |_| true).unwrap().parts[0].1,
            usage("1000000000n", "1024Ki")
        );
        assert!(
            KubeletSample::read("<html>").is_err()
                && KubeletSample::read(&format!("node_{CPU} soon")).is_err()
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_restart_a_fall_or_a_repeated_time_gives_no_value(cpu in 0_u32..9, at in 3_i64..8, started in 1_u32..3) {
            let after = following(&sample(1, (5.0, 5_000, 1)), sample(2, (cpu.into(), at * 1000, started)));
            prop_assert_eq!(after.usage("n", "p", |_| true).is_some(), cpu >= 5 && at > 5 && started == 1);
            prop_assert!(after.usage("", "", |_| true).is_some());
        }
    }
}
