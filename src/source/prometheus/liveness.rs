//! Whether a member's samples still reach Prometheus. A `rate()` fades for its whole window after the
//! last sample, and a series lingers for minutes, so the series `up` has to tell. All times are on the
//! clock of Prometheus, in Unix milliseconds.

use std::sync::Arc;

use promql_parser::util::escape_string;

use super::promql::label_text;
use super::reply::{Vector, VectorPoint};
use crate::member::identity::hash;

/// The label that tells the parts of one result apart.
pub const PART: &str = "fleet_metrics_part";
/// For targets that show too few samples to tell.
const LONGEST_INTERVAL: i64 = 150_000;
/// Remote write sends a batch at least this often.
const BATCHING: i64 = 5_000;
/// A store may be this far behind with all its members.
const LONGEST_STORE_DELAY: i64 = 60_000;
/// More than this would not fit a URL.
const MAX_NAMED_TARGETS: usize = 100;
const GOOD_SCRAPES: &str = "timestamp(up) and up == 1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pulse {
    OnTime,
    /// Rates have begun to fade, so a query has to be evaluated at that earlier time.
    Late {
        at: i64,
        is_whole_store: bool,
    },
    /// Its newest good scrape is too old.
    Stopped {
        at: i64,
        age: i64,
    },
}

fn part(name: &str, query: &str) -> String {
    format!(r#"label_replace({query}, "{PART}", "{name}", "", "")"#)
}

/// Each member's newest good scrape, the members that have only failed ones, and the time.
pub fn scrapes_query(cluster_label: Option<&str>) -> String {
    let cluster: String = cluster_label.map(label_text).unwrap_or_default();
    let parts = [
        part("newest", &format!("max by ({cluster}) ({GOOD_SCRAPES})")),
        part("down", &format!("max by ({cluster}) (up) == 0")),
        part("now", "vector(time())"),
    ];
    parts.join(" or ")
}

/// The targets that are down, or were a moment ago, when the query that this one follows was evaluated.
pub fn down_query(cluster_label: Option<&str>) -> String {
    let cluster: String = cluster_label.map(|it| label_text(it) + ", ").unwrap_or_default();
    let down = |when: &str| format!("max by ({cluster}job, instance) (up{when}) == 0");
    format!("{} or {}", down(""), down(" offset 5s"))
}

/// Each member's scrapes a second, of its most frequent target. No window counts too many, and the
/// short ones are right for a target that is new.
pub fn frequency_query(cluster_label: Option<&str>) -> String {
    let cluster: String = cluster_label.map(label_text).unwrap_or_default();
    let over = |seconds: u32| {
        part(
            &seconds.to_string(),
            &format!("(max by ({cluster}) (count_over_time(up[{seconds}s])) - 1) / {seconds}"),
        )
    };
    format!("max by ({cluster}) ({})", [15, 60, 300].map(over).join(" or "))
}

/// The last of `times` within an hour.
fn latest(times: &str) -> String {
    format!("(max_over_time(({times})[1m:1s]) or max_over_time(({times})[1h:30s]))")
}

/// For one member that has no good scrape now.
pub fn last_scrape_query() -> String {
    format!("max({})", latest(GOOD_SCRAPES))
}

/// For one member: the series of one metric that its `down` targets had, each with its last sample's time.
/// Other targets that were down lately may be among them.
pub fn lost_series_query(name_matchers: &str, down: &[VectorPoint]) -> String {
    let values = |label: &str| {
        let mut all: Vec<&str> =
            down.iter().map(|it| it.labels.get(label).unwrap_or_default()).collect();
        all.sort_unstable();
        all.dedup();
        all
    };
    let matcher = |label: &str| match values(label) {
        all if all.len() > MAX_NAMED_TARGETS => String::new(),
        all => {
            let each: Vec<String> = all.into_iter().map(promql_literal).collect();
            format!(",{label}=~\"{}\"", escape_string(&each.join("|")))
        }
    };
    let samples: String =
        latest(&format!("timestamp({{{name_matchers}{}{}}})", matcher("job"), matcher("instance")));
    // The comment keeps the result for other targets from being used again.
    format!(
        "{samples} and on (job, instance) min_over_time(up[5m]) == 0 # {}",
        hash(values("instance"))
    )
}

/// A regular expression for just this text, in the syntax that Go and Rust share.
fn promql_literal(text: &str) -> String {
    let escape =
        |it: char| if r"\.+*?()|[]{}^$".contains(it) { format!("\\{it}") } else { it.to_string() };
    text.chars().map(escape).collect()
}

/// A point's value in thousandths.
pub fn milliseconds(point: &VectorPoint) -> Option<i64> {
    let value: i64 = (point.reading?.value.nanos() / 1_000_000).try_into().ok()?;
    (0..1 << 50).contains(&value).then_some(value)
}

/// The results of [`scrapes_query`] and [`frequency_query`].
#[derive(Default)]
pub struct ScrapeTimes {
    pub parts: Arc<Vector>,
    pub frequencies: Arc<Vector>,
}

impl ScrapeTimes {
    fn points(&self, cluster: &str, part: &str) -> &[VectorPoint] {
        self.parts.get(cluster).and_then(|it| it.get(part)).map_or(&[], Vec::as_slice)
    }

    fn time(&self, cluster: &str, part: &str) -> Option<i64> {
        milliseconds(self.points(cluster, part).first()?)
    }

    pub fn has(&self, cluster: &str) -> bool {
        self.time(cluster, "newest").is_some() || !self.points(cluster, "down").is_empty()
    }

    fn interval(&self, cluster: &str) -> i64 {
        let reading = self.frequencies.get(cluster).and_then(|it| it.get("")?.first()?.reading);
        let interval = reading.and_then(|it| 1_000_000_000_000_i128.checked_div(it.value.nanos()));
        interval.map_or(LONGEST_INTERVAL, |it| it.clamp(0, LONGEST_INTERVAL.into()) as i64)
    }

    /// `None` if it has no good scrape now. `is_remote` for a store that members write to.
    pub fn pulse(&self, cluster: &str, is_remote: bool) -> Option<Pulse> {
        let (at, now): (i64, i64) = self.time(cluster, "newest").zip(self.time("", "now"))?;
        let interval: i64 = self.interval(cluster);
        // Prometheus extrapolates a rate this far.
        let reach: i64 = interval * 11 / 10;
        if now - at <= reach {
            return Some(Pulse::OnTime);
        }
        let of_members = self.parts.keys().filter(|name| name.is_empty() == cluster.is_empty());
        let freshest: i64 =
            of_members.filter_map(|name| self.time(name, "newest")).fold(at, i64::max);
        let delay: i64 = if is_remote { (now - freshest).clamp(0, LONGEST_STORE_DELAY) } else { 0 };
        Some(match now - at {
            age if age > 2 * interval + BATCHING + delay => Pulse::Stopped { at, age },
            _ if freshest - at <= reach => {
                Pulse::Late { at: freshest.min(now), is_whole_store: true }
            }
            _ => Pulse::Late { at, is_whole_store: false },
        })
    }

    /// For a member whose last good scrape was `at` that time.
    pub fn stopped(&self, at: i64) -> Pulse {
        Pulse::Stopped { at, age: self.age_of(at) }
    }

    pub fn newest_age(&self, cluster: &str) -> i64 {
        self.time(cluster, "newest").map_or(0, |at| self.age_of(at))
    }

    pub fn age_of(&self, time: i64) -> i64 {
        self.time("", "now").map_or(0, |now| (now - time).max(0))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::source::prometheus::analysis::parse;
    use crate::source::prometheus::reply::vector;

    fn result(points: &[(&str, &str, f64)]) -> Arc<Vector> {
        let point = |(cluster, part, value): &(&str, &str, f64)| json!({"metric": {"c": cluster, PART: part, "job": "a\"(", "instance": "10.0.0.1:80"}, "value": [1, value.to_string()]});
        let data =
            json!({"resultType": "vector", "result": points.iter().map(point).collect::<Vec<_>>()});
        vector(json!({"status": "success", "data": data}).to_string().as_bytes(), Some("c"), PART)
            .unwrap()
            .into()
    }

    #[test]
    fn a_member_is_late_before_its_rates_fade_and_stopped_after_two_intervals() {
        let late = |at: i64, is_whole_store| Pulse::Late { at: at * 1_000, is_whole_store };
        let stopped = |age: i64| Pulse::Stopped { at: (1_000 - age) * 1_000, age: age * 1_000 };
        // The ages of its own newest scrape and of another member's, at an interval of 10 s.
        for (own, other, is_remote, expected) in [
            (11.0, 0.0, true, Pulse::OnTime),
            (-30.0, 0.0, true, Pulse::OnTime),
            (12.0, 0.0, true, late(988, false)),
            (25.0, 0.0, true, late(975, false)),
            (26.0, 0.0, true, stopped(26)),
            (45.0, 40.0, true, late(960, true)),
            (66.0, 40.0, true, stopped(66)),
            (85.0, 85.0, true, late(915, true)),
            (86.0, 86.0, true, stopped(86)),
            (26.0, 26.0, false, stopped(26)),
        ] {
            let parts = result(&[
                ("", "now", 1e3),
                ("a", "newest", 1e3 - own),
                ("b", "newest", 1e3 - other),
            ]);
            let scrapes = ScrapeTimes { parts, frequencies: result(&[("a", "", 0.1)]) };
            assert_eq!(scrapes.pulse("a", is_remote), Some(expected), "{own} {other}");
            assert_eq!(scrapes.pulse("unknown", is_remote), None);
        }
    }

    #[test]
    fn our_own_queries_are_promql_whatever_a_target_is_called() {
        let scrapes = ScrapeTimes { parts: result(&[("a", "down", 0.0)]), ..Default::default() };
        let lost = lost_series_query("__name__=\"x\"", scrapes.points("a", "down"));
        assert!(lost.contains(r#"job=~"a\"\\(",instance=~"10\\.0\\.0\\.1:80""#), "{lost}");
        let shared = [None, Some("c"), Some("k8s.cluster")]
            .map(|it| [scrapes_query(it), frequency_query(it), down_query(it)]);
        for query in shared.concat().into_iter().chain([lost, last_scrape_query()]) {
            assert!(parse(&query).is_some(), "{query}");
        }
    }
}
