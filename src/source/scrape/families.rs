//! One scrape of one pod, under the names that are served, and the values that follow from two.

use std::borrow::Cow;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::steadiness::{Change, Fall};
use super::targets::Scraped;
use crate::model::exposition::{Line, parse_line};
use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::selector::Selector;

const MAX_SERIES: usize = 50_000;
const MAX_NAME_BYTES: usize = 253;
/// How long a metric that a pod has stopped serving counts as missing. A sidecar that merges its
/// own series with the application's goes on answering while the application does not.
const VANISHED_MEMORY: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Gauge,
    Counter,
    /// A histogram's or summary's `_sum`, and its `_count` as what to divide by.
    Dividend,
    Divisor,
}

#[derive(Debug, Default)]
pub struct Families {
    /// By served name: runs of sample lines. Nobody asks for most metrics, so only the first line
    /// of a run is parsed on arrival, and the others when they are wanted.
    lines: HashMap<String, Vec<(Role, Box<str>)>>,
    process_start: Option<f64>,
    /// By served name: the metrics that earlier scrapes had and this one lacks, and since when.
    vanished: HashMap<String, Instant>,
    /// By served name: the counters that have fallen lately.
    falls: HashMap<String, Fall>,
}

/// One pod's value. Means are kept as two parts, so that those of several pods can be combined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodValue {
    /// The pod has no such series.
    Absent,
    /// It had the metric in an earlier scrape.
    Vanished,
    /// It has, but there is no reading, for this reason.
    Unknown(&'static str),
    Gauge(f64),
    Rate(f64),
    Mean {
        total: f64,
        count: f64,
    },
}

/// The suffixes and roles under which a sample is served, after the stem that is also returned.
fn served_as<'a>(
    name: &'a str,
    type_of: impl Fn(&str) -> Option<&'a str>,
) -> (&'a str, &'static [(&'static str, Role)]) {
    const RATE: (&str, Role) = ("_per_second", Role::Counter);
    let (stem, suffix) = name.rsplit_once('_').unwrap_or((name, ""));
    match (type_of(name), type_of(stem), suffix) {
        (Some("gauge"), ..) => (name, &[("", Role::Gauge)]),
        (_, _, "total") => (stem, &[RATE]),
        (Some("counter"), ..) => (name, &[RATE]),
        (None, Some("histogram" | "summary"), "count") => (stem, &[RATE, ("_mean", Role::Divisor)]),
        (None, Some("histogram" | "summary"), "sum") => (stem, &[("_mean", Role::Dividend)]),
        // Quantiles and buckets cannot be added up, and a creation time measures nothing.
        (Some("summary"), ..) | (None, Some("histogram" | "gaugehistogram"), "bucket") => {
            (name, &[])
        }
        (None, Some("counter" | "histogram" | "summary"), "created") => (name, &[]),
        _ => (name, &[("", Role::Gauge)]),
    }
}

impl Families {
    pub fn read(text: &str, keeps: &dyn Fn(&str) -> bool) -> Result<Self, Failure> {
        let (mut families, mut types, mut count) =
            (Self::default(), HashMap::<Cow<'_, str>, &str>::default(), 0_usize);
        let text: &str = text.trim_start_matches('\u{feff}');
        let (mut lines, mut end) = (text.split_inclusive('\n').enumerate().peekable(), 0_usize);
        while let Some((number, line)) = lines.next() {
            let start: usize = end;
            end += line.len();
            let parsed: Option<Line<'_>> = parse_line(line.trim_end_matches('\n'));
            let (name, value) = match parsed.ok_or_else(|| {
                Failure::invalid(format!("line {} is not Prometheus text", number + 1))
            })? {
                Line::Sample { name, value, .. } => (name, value),
                Line::Type(family, kind) => {
                    types.insert(family, kind);
                    continue;
                }
                Line::Other => continue,
            };
            if name == "process_start_time_seconds" {
                families.process_start = Some(value.round());
            }
            let continues = |(_, next): &(usize, &str)| {
                line.starts_with(&*name)
                    && next.strip_prefix(&*name).is_some_and(|rest| rest.starts_with(['{', ' ']))
            };
            let mut run_length: usize = 1;
            while let Some((_, next)) = lines.next_if(continues) {
                (end, run_length) = (end + next.len(), run_length + 1);
            }
            let (stem, servings) = served_as(&name, |family| types.get(family).copied());
            for (suffix, role) in servings {
                let served: String = [stem, suffix].concat();
                if served.len() <= MAX_NAME_BYTES && keeps(&served) {
                    families
                        .lines
                        .entry(served)
                        .or_default()
                        .push((*role, text[start..end].into()));
                    count += run_length;
                }
            }
            if count > MAX_SERIES {
                return Err(Failure::PastLimit("series", MAX_SERIES));
            }
        }
        Ok(families)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.lines.keys().map(String::as_str)
    }

    /// In Unix seconds, if the pod says when it took that metric's first sample.
    pub fn timestamp(&self, name: &str) -> Option<i64> {
        let line: &str = self.lines.get(name)?.first()?.1.lines().next()?;
        let Line::Sample { time: Some(time @ 0.0..), .. } = parse_line(line)? else { return None };
        // Prometheus' format counts milliseconds, and OpenMetrics seconds. No real time is near the border.
        Some(if time > 1e11 { time / 1e3 } else { time } as i64)
    }

    /// The text and the value of each counting series of one served name. This runs on every scrape,
    /// so it leaves the labels unparsed.
    fn counts(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        let runs = self.lines.get(name).into_iter().flatten();
        let lines = runs
            .filter(|(role, _)| matches!(role, Role::Counter | Role::Divisor))
            .flat_map(|(_, run)| run.lines());
        lines.filter_map(|line| {
            // An exemplar has braces too.
            let sample: &str = line.split_once(" # {").map_or(line, |(sample, _)| sample);
            let (series, rest) =
                sample.split_at(sample.rfind('}').map(|end| end + 1).or_else(|| sample.find(' '))?);
            Some((series, rest.split_ascii_whitespace().next()?.parse().ok()?))
        })
    }

    /// The series of one served name, sorted by role and labels.
    fn series(&self, name: &str) -> Result<Vec<(Role, Labels, f64)>, &'static str> {
        let mut series: Vec<(Role, Labels, f64)> = Vec::new();
        for (role, run) in self.lines.get(name).into_iter().flatten() {
            for line in run.lines() {
                let Some(Line::Sample { labels, value, .. }) = parse_line(line) else {
                    return Err("one of its lines is not Prometheus text");
                };
                let packed = Labels::new(labels.iter().map(|(key, value)| (&**key, &**value)));
                series.push((*role, packed.unwrap_or_else(|| without_nuls(&labels)), value));
            }
        }
        series.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        series.dedup_by(|a, b| (a.0, &a.1) == (b.0, &b.1));
        Ok(series)
    }

    /// Adds the series that `selector` matches. `previous` is the scrape before, with the seconds since.
    pub fn value(
        &self,
        name: &str,
        selector: &Selector,
        previous: Option<(&Self, f64)>,
    ) -> PodValue {
        if self.vanished.contains_key(name) {
            return PodValue::Vanished;
        }
        let all: Vec<(Role, Labels, f64)> = match self.series(name) {
            Ok(all) => all,
            Err(cause) => return PodValue::Unknown(cause),
        };
        let matching = |role: Role| {
            all.iter().filter(move |(own, labels, _)| *own == role && selector.matches(labels))
        };
        // Where a gauge has the name of a derived value, the gauge is meant.
        let Some(role) =
            all.first().map(|(role, ..)| *role).filter(|role| matching(*role).next().is_some())
        else {
            return PodValue::Absent;
        };
        let rate = |role: Role| {
            let (before, seconds) = previous.ok_or("waiting for a second sample")?;
            if self.falls.get(name).is_some_and(Fall::is_flipping) {
                return Err(
                    "its counter flips between values, as when several workers count apart",
                );
            }
            if before.process_start != self.process_start {
                return Err("the process restarted");
            }
            let earlier: Vec<(Role, Labels, f64)> = before.series(name)?;
            // As in Prometheus, a series counts from its second sample on.
            let increases = matching(role).filter_map(|(_, labels, value)| {
                let position: usize = earlier
                    .binary_search_by(|(own, known, _)| (*own, known).cmp(&(role, labels)))
                    .ok()?;
                Some(value - earlier[position].2)
            });
            // A sum of observations may fall, since they can be negative.
            let increases = increases.map(|increase| {
                if increase < 0.0 && role != Role::Dividend {
                    Err("a counter was reset")
                } else {
                    Ok(increase)
                }
            });
            Ok(increases
                .reduce(|sum, next| Ok(sum? + next?))
                .ok_or("waiting for a second sample")??
                / seconds)
        };
        let value: Result<PodValue, &'static str> = match role {
            Role::Gauge => Ok(PodValue::Gauge(matching(role).map(|(.., value)| value).sum())),
            Role::Counter => rate(role).map(PodValue::Rate),
            Role::Dividend | Role::Divisor => rate(Role::Divisor)
                .and_then(|count| Ok(PodValue::Mean { total: rate(Role::Dividend)?, count })),
        };
        match value.unwrap_or_else(PodValue::Unknown) {
            PodValue::Gauge(number) | PodValue::Rate(number) if !number.is_finite() => {
                PodValue::Unknown("the reading is not a number")
            }
            PodValue::Mean { total, count } if !(total + count).is_finite() => {
                PodValue::Unknown("the reading is not a number")
            }
            value => value,
        }
    }
}

fn without_nuls(labels: &[(Cow<'_, str>, Cow<'_, str>)]) -> Labels {
    let cleaned: Vec<[String; 2]> = labels
        .iter()
        .map(|(key, value)| [key, value].map(|text| text.replace('\0', "\u{fffd}")))
        .collect();
    Labels::new(cleaned.iter().map(|[key, value]| (key.as_str(), value.as_str())))
        .unwrap_or_default()
}

impl Scraped for Families {
    fn follow(&mut self, previous: &Self, _is_recent: bool) {
        let earlier = previous.vanished.iter().map(|(name, since)| (name, *since));
        let earlier = earlier.filter(|(_, since)| since.elapsed() < VANISHED_MEMORY);
        let gone = earlier.chain(previous.lines.keys().map(|name| (name, Instant::now())));
        let gone = gone.filter(|(name, _)| !self.lines.contains_key(*name)).take(MAX_SERIES);
        self.vanished = gone.map(|(name, since)| (name.clone(), since)).collect();
        let falls = self.lines.keys().filter_map(|name| {
            let before: HashMap<&str, f64> = previous.counts(name).collect();
            let steps = self.counts(name).filter_map(|(series, after)| {
                Some(Change { series, before: *before.get(series)?, after })
            });
            Some((
                name.clone(),
                Fall::follow(previous.falls.get(name), &steps.collect::<Vec<Change<'_>>>())?,
            ))
        });
        self.falls = falls.collect();
    }

    fn weight(&self) -> usize {
        let runs = self
            .lines
            .iter()
            .flat_map(|(name, runs)| runs.iter().map(move |(_, run)| name.len() + run.len() + 64));
        runs.chain(self.vanished.keys().map(|name| name.len() + 64)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn value(name: &str, selector: &str, before: &str, after: &str) -> PodValue {
        let [before, after] = [before, after].map(|text| Families::read(text, &|_| true).unwrap());
        after.value(name, &selector.parse().unwrap(), Some((&before, 10.0)))
    }

    #[test]
    fn gauges_counters_and_histograms_are_served_by_their_rules() {
        let scrape = |step: u32| {
            format!(
                "# TYPE g gauge\ng{{a=\"x\"}} 2\ng{{a=\"y\"}} 3\n# TYPE old counter\nold {step}0\n# TYPE om counter\nom_total {step}00\nom_created 5\n\
                # TYPE h histogram\nh_bucket{{le=\"1\"}} {step}\nh_sum {step}00\nh_count {step}0\n# TYPE s summary\ns{{quantile=\"0.5\"}} NaN\n\
                # TYPE items_total gauge\nitems_total 7\nnan NaN\ninf +Inf\n# EOF\n"
            )
        };
        for (name, selector, expected) in [
            ("g", "", PodValue::Gauge(5.0)),
            ("g", "a=y", PodValue::Gauge(3.0)),
            ("g", "a=z", PodValue::Absent),
            ("old_per_second", "", PodValue::Rate(2.0)),
            ("om_per_second", "", PodValue::Rate(20.0)),
            ("h_per_second", "", PodValue::Rate(2.0)),
            ("h_mean", "", PodValue::Mean { total: 20.0, count: 2.0 }),
            ("items_total", "", PodValue::Gauge(7.0)),
            ("nan", "", PodValue::Unknown("the reading is not a number")),
            ("inf", "", PodValue::Unknown("the reading is not a number")),
        ] {
            assert_eq!(value(name, selector, &scrape(1), &scrape(3)), expected, "{name}");
        }
        for name in ["om_total", "om_created", "h_bucket", "s"] {
            assert_eq!(value(name, "", &scrape(1), &scrape(3)), PodValue::Absent, "{name}");
        }
    }

    #[test]
    fn a_doubtful_rate_is_no_value() {
        let rate = |before: &str, after: &str| value("c_per_second", "", before, after);
        assert_eq!(rate("", "c_total 9"), PodValue::Unknown("waiting for a second sample"));
        assert_eq!(
            rate("c_total 9\nc_total{a=\"b\"} 1", "c_total 2\nc_total{a=\"b\"} 99"),
            PodValue::Unknown("a counter was reset")
        );
        assert_eq!(
            rate("c_total 1", "c_total 2\nc_total{a} 1"),
            PodValue::Unknown("one of its lines is not Prometheus text")
        );
        let restarted = rate(
            "c_total 9\nprocess_start_time_seconds 1",
            "c_total 99\nprocess_start_time_seconds 7",
        );
        assert_eq!(restarted, PodValue::Unknown("the process restarted"));
        assert_eq!(
            rate(
                "c_total{a=\"1\",b=\"2\"} 10",
                "c_total{b=\"2\",a=\"1\"} 20\nc_total{new=\"x\"} 1e9"
            ),
            PodValue::Rate(1.0)
        );
    }

    #[test]
    fn a_samples_own_time_is_read_in_either_format() {
        let families = Families::read("a 1 1700000000500\nb 1 1.7e9\nc 1\n", &|_| true).unwrap();
        assert_eq!(
            ["a", "b", "c"].map(|it| families.timestamp(it)),
            [Some(1_700_000_000), Some(1_700_000_000), None]
        );
    }

    #[test]
    fn a_metric_that_vanishes_or_flips_has_no_value() {
        let last_value = |name: &str, scrapes: &[&str]| {
            let mut all: Vec<Families> = Vec::new();
            for text in scrapes {
                let mut next = Families::read(text, &|_| true).unwrap();
                all.last().into_iter().for_each(|previous| next.follow(previous, true));
                all.push(next);
            }
            all[all.len() - 1].value(name, &Selector::default(), Some((&all[all.len() - 2], 1.0)))
        };
        let stopped = PodValue::Vanished;
        assert_eq!(last_value("g", &["g 5\nenvoy 1", "envoy 1", "envoy 1"]), stopped);
        assert_eq!(last_value("g", &["g 5", "envoy 1", "g 6"]), PodValue::Gauge(6.0));
        assert_eq!(last_value("g", &["envoy 1", "envoy 1"]), PodValue::Absent);
        for line in ["c_total N", "c_total{a=\"} 1\"} N 17", "c_total{a=\"b\"} N # {id=\"x\"} 1"] {
            let scrapes = ["900", "5", "910"].map(|count| line.replace('N', count));
            let flipped = last_value("c_per_second", &scrapes.each_ref().map(String::as_str));
            assert!(
                matches!(flipped, PodValue::Unknown(cause) if cause.contains("flips")),
                "{line}"
            );
        }
    }

    #[test]
    fn limits_count_only_what_is_kept() {
        let text: String = (0..=MAX_SERIES)
            .map(|number| format!("big{{n=\"{number}\"}} 1\n"))
            .chain(["small 1".to_owned()])
            .collect();
        assert_eq!(
            Families::read(&text, &|_| true).unwrap_err(),
            Failure::PastLimit("series", MAX_SERIES)
        );
        assert_eq!(
            Families::read(&text, &|name| name == "small").unwrap().names().collect::<Vec<_>>(),
            ["small"]
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_rate_is_exact_or_withheld(pairs in prop::collection::vec((0_u32..50, 0_u32..200), 1..4)) {
            let text = |pick: fn(&(u32, u32)) -> u32| pairs.iter().enumerate().map(|(n, pair)| format!("c_total{{n=\"{n}\"}} {}\n", pick(pair))).collect::<String>();
            let increase: Option<u32> = pairs.iter().map(|(before, after)| after.checked_sub(*before)).sum();
            let expected = increase.map_or(PodValue::Unknown("a counter was reset"), |sum| PodValue::Rate(f64::from(sum) / 10.0));
            prop_assert_eq!(value("c_per_second", "", &text(|pair| pair.0), &text(|pair| pair.1)), expected);
        }
    }
}
