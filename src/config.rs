//! The `--config` file: which members count, how values merge, and what becomes of name collisions.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::de::Visitor;
use serde::{Deserialize, Deserializer};

use crate::model::duration::parse_duration;
use crate::model::pattern::{matches_any, matches_pattern};
use crate::model::query::{Kind, Query, Series};
use crate::model::rule::ReadingRule;
use crate::model::text::{decode_file, only_document};
use crate::model::value::{Merge, Nature};
use crate::reload::Files;
use crate::source::prometheus::{Declaration, Setup};
use crate::source::scrape::ScrapeConfig;

const API_VERSION: &str = "fleet-metrics/v1";

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    #[serde(deserialize_with = "api_version")]
    api_version: (),
    members: Option<MemberSettings>,
    rules: Option<Vec<Rule>>,
    namesakes: Option<CollisionSettings>,
    scrape: Option<Arc<ScrapeConfig>>,
    prometheus: Option<Vec<Declaration>>,
    /// One for each of `prometheus`, once its files have been read.
    #[serde(skip)]
    setups: Vec<Arc<Setup>>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct MemberSettings {
    /// Patterns of the names to leave out.
    exclude: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Rule {
    metric: String,
    #[serde(default, deserialize_with = "merge")]
    merge: Option<Merge>,
    #[serde(default)]
    allow_partial: bool,
    /// How long a failing member is estimated before the answer is 503.
    #[serde(default, deserialize_with = "duration")]
    refuse_after: Option<Duration>,
    /// Patterns of the members that hold this metric.
    #[serde(default, deserialize_with = "some_members")]
    members: Option<Vec<String>>,
    ignore_labels: Option<Vec<String>>,
    #[serde(default, deserialize_with = "max_age")]
    max_age: Option<Duration>,
    /// Whether it is the maximum.
    #[serde(default, deserialize_with = "merge_pods")]
    merge_pods: bool,
    #[serde(default)]
    absent_is_zero: bool,
    /// By pattern of members, for `fleet-share:`.
    weights: Option<BTreeMap<String, u32>>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
struct CollisionSettings {
    #[serde(deserialize_with = "pod_collisions")]
    pods: NameCollisions,
    #[serde(deserialize_with = "node_collisions")]
    nodes: NameCollisions,
}

/// What becomes of resource metrics that have one name in several members.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum NameCollisions {
    #[default]
    Keep,
    Qualify,
    Mean,
}

impl NameCollisions {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Keep => "listed side by side",
            Self::Qualify => "listed side by side, and equal names get their member's",
            Self::Mean => "listed side by side, with the mean for equal names",
        }
    }
}

/// How one query's values merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy<'a> {
    pub merge: Merge,
    pub allows_partial: bool,
    pub refuse_after: Option<Duration>,
    /// Labels that do not tell one external series from another.
    pub ignored_labels: &'a [String],
    /// The pattern of the rule that applies.
    pub rule: Option<&'a str>,
    pub reading: ReadingRule,
    weights: Option<&'a BTreeMap<String, u32>>,
    members: Option<&'a [String]>,
}

impl Policy<'_> {
    pub fn has_every_member(self) -> bool {
        self.members.is_none()
    }

    /// Whether the member that goes by `names` may hold the metric.
    pub fn includes<'a>(self, names: impl Iterator<Item = &'a str>) -> bool {
        self.members.is_none_or(|patterns| matches_any(patterns, names))
    }

    /// Of the longest pattern that matches the member that goes by `names`, or else 1.
    pub fn weight<'a>(self, names: impl Iterator<Item = &'a str> + Clone) -> u32 {
        let applies = |(pattern, _): &(&String, &u32)| {
            names.clone().any(|name| matches_pattern(pattern, name))
        };
        let found = self
            .weights
            .into_iter()
            .flatten()
            .filter(applies)
            .max_by_key(|(pattern, _)| pattern.replace('*', "").len());
        found.map_or(1, |(_, weight)| *weight)
    }

    /// Whether equal series in several members are taken for one thing that they all read.
    pub fn is_shared_source(self, nature: Nature) -> bool {
        self.merge == Merge::Max && self.by_rule().is_none() && nature.is_plain()
    }

    /// How the members' values merge.
    pub fn merge_for(self, nature: Nature) -> Merge {
        match nature.merge {
            _ if nature.is_fleet_wide => Merge::Max,
            Some(merge) if self.by_rule().is_none() => merge,
            _ => self.merge,
        }
    }

    /// How the members' parts of a total merge. A rule's `merge` alone is for pods of one name.
    pub fn merge_of_total(self) -> Merge {
        if self.reading.is_shared_by_pods { self.merge } else { Merge::Sum }
    }

    pub fn by_rule(self) -> Option<Merge> {
        self.reading.merge
    }
}

impl Config {
    /// Reads the file, and those that it names.
    pub fn load(path: &Path, files: &mut Files) -> anyhow::Result<Self> {
        let mut config =
            Self::parse(&files.read(path)?).with_context(|| path.display().to_string())?;
        let mut read = |name: &Path| files.read(&path.with_file_name("").join(name));
        for (position, declared) in config.prometheus.iter().flatten().enumerate() {
            let setup = Setup::load(declared, &mut read);
            config.setups.push(Arc::new(
                setup.with_context(|| format!("{}: prometheus[{position}]", path.display()))?,
            ));
        }
        Ok(config)
    }

    /// The first entry for the member that goes by `names`.
    pub fn prometheus<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Option<&Arc<Setup>> {
        let applies = |declared: &Declaration| {
            declared.members.as_ref().is_none_or(|patterns| matches_any(patterns, names.clone()))
        };
        self.setups.get(self.prometheus.iter().flatten().position(applies)?)
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text: String = decode_file(bytes).context("not UTF-8 or UTF-16 text")?;
        let has_content = |line: &str| !line.trim().is_empty() && !line.trim().starts_with('#');
        ensure!(
            text.lines().any(has_content),
            "line 1: the file is empty; it needs `apiVersion: {API_VERSION}`"
        );
        let config: Self = only_document(&text).map_err(|problem| anyhow!(problem))?;
        for Rule { metric, allow_partial, refuse_after, .. } in config.rules.iter().flatten() {
            ensure!(
                !allow_partial || refuse_after.is_none(),
                "the rule for {metric:?} has both allowPartial and refuseAfter; keep one"
            );
        }
        Ok(config)
    }

    pub fn name_collisions(&self, kind: Kind) -> NameCollisions {
        let settings = self.namesakes.clone().unwrap_or_default();
        if kind == Kind::Pod { settings.pods } else { settings.nodes }
    }

    /// Whether the member that goes by `names` is to be left alone.
    pub fn excludes<'a>(&self, names: impl Iterator<Item = &'a str>) -> bool {
        let patterns = self.members.as_ref().and_then(|members| members.exclude.as_deref());
        patterns.is_some_and(|patterns| matches_any(patterns, names))
    }

    pub fn scrape(&self) -> Arc<ScrapeConfig> {
        self.scrape.clone().unwrap_or_default()
    }

    /// The first rule that matches the metric decides.
    pub fn policy(&self, query: &Query) -> Policy<'_> {
        let (metric, usual): (&str, Merge) = match &query.series {
            // A queue that several members watch counts once.
            Series::External { metric } => (metric, Merge::Max),
            // A sum would over-scale a StatefulSet once for each member.
            Series::Custom { metric, .. } if query.kind().is_some() => (metric, Merge::Mean),
            Series::Custom { metric, .. } => (metric, Merge::Sum),
            Series::Usage(_) => ("", Merge::Mean),
        };
        self.first_policy(&[metric], usual)
    }

    /// A total follows a rule for its own name, or for the custom metric that it adds up.
    pub fn total_policy(&self, name: &str, series: &Series) -> Policy<'_> {
        let added: &str = if let Series::Custom { metric, .. } = series { metric } else { name };
        self.first_policy(&[name, added], Merge::Sum)
    }

    /// A share follows the first rule for any of the `names` of what it divides.
    pub fn share_policy(&self, names: &[&str]) -> Policy<'_> {
        self.first_policy(names, Merge::Sum)
    }

    /// The pattern of each rule, in order.
    pub fn rules(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().flatten().map(|rule| rule.metric.as_str())
    }

    fn first_policy(&self, names: &[&str], usual: Merge) -> Policy<'_> {
        let applies = |rule: &&Rule| names.iter().any(|name| matches_pattern(&rule.metric, name));
        let rule: Option<&Rule> = self.rules.iter().flatten().find(applies);
        let reading = rule.map_or_else(ReadingRule::default, |rule| ReadingRule {
            max_age: rule.max_age,
            merge: rule.merge,
            is_shared_by_pods: rule.merge_pods,
            is_absent_zero: rule.absent_is_zero,
        });
        Policy {
            merge: reading.merge.unwrap_or(if reading.is_shared_by_pods {
                Merge::Max
            } else {
                usual
            }),
            allows_partial: rule.is_some_and(|rule| rule.allow_partial),
            refuse_after: rule.and_then(|rule| rule.refuse_after),
            ignored_labels: rule.and_then(|rule| rule.ignore_labels.as_deref()).unwrap_or_default(),
            rule: rule.map(|rule| rule.metric.as_str()),
            members: rule.and_then(|rule| rule.members.as_deref()),
            reading,
            weights: rule.and_then(|rule| rule.weights.as_ref()),
        }
    }
}

/// Reads one of a few words, in any letter case. It fails inside the visitor, where the parser
/// still knows the line.
struct OneOf<T: 'static>(&'static [(&'static str, T)]);

impl<T: Copy> Visitor<'_> for OneOf<T> {
    type Value = T;

    fn expecting(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words: Vec<&str> = self.0.iter().map(|(word, _)| *word).collect();
        out.write_str(&words.join(" or "))
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        let found = self.0.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        let expected: &dyn serde::de::Expected = &self;
        found
            .map(|(_, value)| *value)
            .ok_or_else(|| E::custom(format!("found {text:?}, expected {expected}")))
    }
}

fn api_version<'de, D: Deserializer<'de>>(input: D) -> Result<(), D::Error> {
    input.deserialize_string(OneOf(&[(API_VERSION, ())]))
}

fn merge<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Merge>, D::Error> {
    let words =
        &[("sum", Merge::Sum), ("mean", Merge::Mean), ("max", Merge::Max), ("min", Merge::Min)];
    input.deserialize_string(OneOf(words)).map(Some)
}

fn duration<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let text: String = Deserialize::deserialize(input)?;
    parse_duration(text.trim()).map(Some).map_err(serde::de::Error::custom)
}

fn max_age<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(60);
    let age: Option<Duration> = duration(input)?.filter(|it| allowed.contains(it));
    age.map(Some).ok_or_else(|| serde::de::Error::custom("maxAge must be between 1s and 60s"))
}

fn merge_pods<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    input.deserialize_string(OneOf(&[("sum", false), ("max", true)]))
}

/// An empty list would make the metric vanish, which nobody means.
fn some_members<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    let patterns: Vec<String> = Deserialize::deserialize(input)?;
    if patterns.is_empty() {
        return Err(serde::de::Error::custom(
            "a rule's members cannot be empty; leave it out to mean all",
        ));
    }
    Ok(Some(patterns))
}

fn pod_collisions<'de, D: Deserializer<'de>>(input: D) -> Result<NameCollisions, D::Error> {
    input.deserialize_string(OneOf(&[
        ("keep", NameCollisions::Keep),
        ("qualify", NameCollisions::Qualify),
        ("mean", NameCollisions::Mean),
    ]))
}

fn node_collisions<'de, D: Deserializer<'de>>(input: D) -> Result<NameCollisions, D::Error> {
    input.deserialize_string(OneOf(&[
        ("keep", NameCollisions::Keep),
        ("qualify", NameCollisions::Qualify),
    ]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::query::Pick;

    const CONFIG: &str = "apiVersion: fleet-metrics/v1
rules:
  - metric: queue_*_depth
    merge: sum
    allowPartial: true
  - metric: '*_ratio'
    merge: min
namesakes:
  pods: mean
";

    #[test]
    fn the_first_matching_rule_decides() {
        let config = Config::parse(CONFIG.as_bytes()).unwrap();
        let policy = |metric: &str| {
            let series = Series::External { metric: metric.to_owned() };
            let policy = config.policy(&Query { series, namespace: None, pick: Pick::All });
            (policy.merge, policy.allows_partial)
        };
        assert_eq!(policy("Queue_a_depth"), (Merge::Sum, true));
        assert_eq!(policy("hit_ratio"), (Merge::Min, false));
        assert_eq!(policy("queue_depth"), (Merge::Max, false));
        assert_eq!(
            [Kind::Pod, Kind::Node].map(|kind| config.name_collisions(kind)),
            [NameCollisions::Mean, NameCollisions::Keep]
        );
    }

    #[test]
    fn how_the_file_was_saved_changes_nothing() {
        let windows = format!(
            "\u{feff}---\r\n{}---\r\n# the end\r\n",
            CONFIG.replace('\n', "\r\n").replace("sum", "SUM").replace("mean", "Mean")
        );
        assert_eq!(
            Config::parse(windows.as_bytes()).unwrap(),
            Config::parse(CONFIG.as_bytes()).unwrap()
        );
    }

    #[test]
    fn a_bad_file_is_refused_with_its_line_and_cause() {
        for (from, to, line, cause) in [
            ("merge: min", "merge: median", "line 7", "sum or mean or max or min"),
            ("allowPartial: true", "members: []", "line", "cannot be empty"),
            ("merge: min", "refuseAfter: soon", "line", "duration"),
            ("merge: sum", "refuseAfter: 5m", "queue_*_depth", "keep one"),
            (
                "namesakes:",
                "---\napiVersion: fleet-metrics/v1\nnamesakes:",
                "2 YAML documents",
                "one",
            ),
            ("allowPartial", "partial", "line 5", "partial"),
            ("/v1", "/v9", "line 1", "fleet-metrics/v1"),
            ("pods: mean", "nodes: mean", "line 9", "keep or qualify"),
            ("apiVersion: fleet-metrics/v1\n", "", "line", "apiVersion"),
            (CONFIG, "# nothing\n", "line 1", "empty"),
        ] {
            let error = Config::parse(CONFIG.replace(from, to).as_bytes()).unwrap_err().to_string();
            assert!(error.contains(line) && error.contains(cause), "{error}");
        }
    }
}
