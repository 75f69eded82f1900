//! The values of one object's pods, added up.

use super::families::{Families, PodValue};
use super::targets::Scrapes;
use crate::model::quantity::QuantityError;
use crate::model::readings::MissingSample;
use crate::model::rule::ReadingRule;
use crate::model::selector::Selector;
use crate::model::value::Reading;

#[derive(Default)]
pub struct PodSum {
    rule: ReadingRule,
    sum: Option<f64>,
    pub pods: usize,
    /// For a mean: the observations a second that `sum` is to be divided by.
    pub count: Option<f64>,
    /// The oldest pod's timestamp and window.
    oldest: Option<(i64, Option<i64>)>,
}

impl PodSum {
    pub fn new(rule: ReadingRule) -> Self {
        Self { rule, ..Self::default() }
    }

    /// Returns what is wrong with this pod's part, if anything.
    pub fn add(
        &mut self,
        scrapes: Scrapes<Families>,
        metric: &str,
        selector: &Selector,
    ) -> Option<MissingSample> {
        let Some(latest) = &scrapes.latest else { return scrapes.missing_sample };
        let previous = scrapes
            .earlier
            .as_ref()
            .map(|previous| (&previous.content, (latest.at - previous.at).as_secs_f64()));
        let window: Option<i64> = previous.map(|(_, seconds)| seconds.round() as i64);
        // While scrapes fail, that is the cause, whatever the last good one lacked.
        let failure: Option<MissingSample> =
            scrapes.missing_sample.clone().map(|it| MissingSample { stale_for: None, ..it });
        let value: PodValue = latest.content.value(metric, selector, previous);
        let (part, window): (f64, Option<i64>) = match value {
            PodValue::Absent if !self.rule.is_absent_zero => return scrapes.missing_sample,
            PodValue::Absent | PodValue::Vanished | PodValue::Unknown(_) if failure.is_some() => {
                return failure;
            }
            PodValue::Vanished if !self.rule.is_absent_zero => {
                return Some(MissingSample::missing("it has stopped serving this metric"));
            }
            PodValue::Absent | PodValue::Vanished => (0.0, None),
            PodValue::Unknown(cause) => return Some(MissingSample::missing(cause)),
            PodValue::Gauge(value) => (value, None),
            PodValue::Rate(value) => (value, window),
            PodValue::Mean { total, count } => {
                *self.count.get_or_insert(0.0) += count;
                (total, window)
            }
        };
        let is_largest: bool = self.rule.is_shared_by_pods && self.count.is_none();
        self.sum =
            Some(self.sum.map_or(part, |sum| if is_largest { sum.max(part) } else { sum + part }));
        let timestamp: i64 = latest
            .content
            .timestamp(metric)
            .filter(|own| *own < latest.timestamp)
            .unwrap_or(latest.timestamp);
        self.pods += 1;
        self.oldest = self.oldest.into_iter().chain([(timestamp, window)]).min();
        scrapes.missing_sample
    }

    /// `None` if no pod has the metric, or if it is the mean of no observations.
    pub fn reading(&self) -> Option<Result<Reading, QuantityError>> {
        let value: f64 = self.sum.filter(|_| self.count != Some(0.0))? / self.count.unwrap_or(1.0);
        let (timestamp, window_seconds) = self.oldest?;
        Some(format!("{value:.9}").parse().map(|value| Reading {
            value,
            timestamp: Some(timestamp),
            window_seconds,
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::source::scrape::targets::{Scraped, TargetScrape};

    /// What a pod counts for after it served two pages, and what is wrong with it.
    fn describe(pages: [&str; 2], is_absent_zero: bool, is_failing: bool) -> String {
        let [before, mut content] = pages.map(|it| Families::read(it, &|_| true).unwrap());
        content.follow(&before, true);
        let at = tokio::time::Instant::now();
        let latest = TargetScrape { content, at, timestamp: 0, _reservation: Default::default() };
        let failure =
            MissingSample { stale_for: Some(Duration::ZERO), ..MissingSample::missing("refused") };
        let scrapes = Scrapes {
            earlier: None,
            latest: Some(Arc::new(latest)),
            missing_sample: is_failing.then_some(failure),
        };
        let mut sum = PodSum::new(ReadingRule { is_absent_zero, ..ReadingRule::default() });
        let trouble = sum.add(scrapes, "queue", &Selector::default()).map(|it| {
            format!("{}: {}", if it.stale_for.is_some() { "stale" } else { "missing" }, it.cause)
        });
        let value = sum.reading().map(|it| it.unwrap().value.to_string());
        value.into_iter().chain(trouble).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn a_failing_scrape_is_named_as_the_cause_and_is_never_zero() {
        let (three, none, nan) = ("queue 3\n", "other 1\n", "queue NaN\n");
        for (pages, is_absent_zero, working, failing) in [
            ([none, three], true, "3", "3, stale: refused"),
            ([none, none], false, "", "stale: refused"),
            ([none, none], true, "0", "missing: refused"),
            (
                [three, none],
                false,
                "missing: it has stopped serving this metric",
                "missing: refused",
            ),
            ([three, none], true, "0", "missing: refused"),
            ([three, nan], true, "missing: the reading is not a number", "missing: refused"),
        ] {
            let seen = [false, true].map(|is_failing| describe(pages, is_absent_zero, is_failing));
            assert_eq!(seen, [working, failing], "{pages:?}, absentIsZero: {is_absent_zero}");
        }
    }
}
