//! Label selectors: the whole Kubernetes grammar, `>` and `<` included.

use std::fmt;
use std::iter::Peekable;
use std::str::FromStr;

use super::labels::{Labels, is_label_key, is_label_value, pair_bits};

/// The selector key that picks members. It is never sent to one.
pub const CLUSTER_KEY: &str = "fleet-metrics/cluster";

/// The selector key that limits a total to one container of each pod.
pub const CONTAINER_KEY: &str = "fleet-metrics/container";

/// The selector key that names the member whose share of a value is wanted.
pub const FOR_KEY: &str = "fleet-metrics/for";

/// Requirements that must all hold. They are kept sorted, so that selectors which differ only
/// in order or spelling are equal and share a cache entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector {
    requirements: Vec<Requirement>,
    /// The [`pair_bits`] of the labels that every match has.
    required_bits: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("found {found:?}, expected {expected}")]
pub struct SelectorError {
    found: String,
    expected: &'static str,
}

fn unexpected(found: Option<&str>, expected: &'static str) -> SelectorError {
    SelectorError { found: found.unwrap_or_default().chars().take(80).collect(), expected }
}

impl Selector {
    fn new(requirements: Vec<Requirement>) -> Self {
        let bits = requirements.iter().map(|Requirement { key, test }| match test {
            Test::In(values) if values.len() == 1 => pair_bits(key, &values[0]),
            _ => 0,
        });
        Self {
            required_bits: bits.fold(0, |all, one| all | one),
            requirements: sorted(requirements),
        }
    }

    /// The selector that holds when `key` has one of `values`, which must be valid label values.
    pub fn one_of(key: &str, values: Vec<String>) -> Self {
        Self::new(vec![Requirement { key: key.to_owned(), test: Test::In(sorted(values)) }])
    }

    pub fn is_empty(&self) -> bool {
        self.requirements.is_empty()
    }

    /// Roughly the bytes held.
    pub fn weight(&self) -> usize {
        let weigh = |Requirement { key, test }: &Requirement| {
            let values: &[String] =
                if let Test::In(all) | Test::NotIn(all) = test { all } else { &[] };
            80 + key.len() + values.iter().map(|value| 32 + value.len()).sum::<usize>()
        };
        self.requirements.iter().map(weigh).sum()
    }

    pub fn and(&self, other: &Self) -> Self {
        Self::new([&self.requirements[..], &other.requirements].concat())
    }

    /// Each key with what it has to satisfy.
    pub fn tests(&self) -> impl Iterator<Item = (&str, &Test)> {
        self.requirements.iter().map(|requirement| (requirement.key.as_str(), &requirement.test))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.may_have(self.required_bits)
            && self
                .requirements
                .iter()
                .all(|requirement| requirement.test.holds(labels.get(&requirement.key)))
    }

    /// For series, whose labels can hold a model's name such as `Org/Model`. A selector cannot, so `--`
    /// in a value also stands for `/`.
    pub fn with_slashes(&self) -> Self {
        let mut requirements: Vec<Requirement> = self.requirements.clone();
        for Requirement { test, .. } in &mut requirements {
            let (Test::In(values) | Test::NotIn(values)) = test else { continue };
            let names: Vec<String> = values
                .iter()
                .filter(|it| it.contains("--"))
                .map(|it| it.replace("--", "/"))
                .collect();
            // A model that is loaded from a folder goes by its path.
            values.extend(names.into_iter().flat_map(|name| [format!("/{name}"), name]));
        }
        Self::new(requirements)
    }

    /// The requirements that [`Self::with_slashes`] changes, changed, and then the others.
    pub fn split_by_slashes(&self) -> (Self, Self) {
        let all = self.with_slashes().requirements.into_iter();
        let (plain, changed) = all.partition(|it| self.requirements.contains(it));
        (Self::new(changed), Self::new(plain))
    }

    /// Moves the requirements on [`CLUSTER_KEY`] into a filter of their own.
    pub fn take_cluster_filter(&mut self) -> ClusterFilter {
        ClusterFilter(self.take(CLUSTER_KEY))
    }

    /// Takes out the one name that `key` has to equal.
    pub fn take_name(&mut self, key: &str) -> Result<Option<String>, SelectorError> {
        match &mut self.take(key)[..] {
            [] => Ok(None),
            [Test::In(names)] if names.len() == 1 => Ok(names.pop()),
            _ => Err(unexpected(Some(key), "it to equal one name")),
        }
    }

    fn take(&mut self, key: &str) -> Vec<Test> {
        let taken = self.requirements.extract_if(.., |requirement| requirement.key == key);
        let tests: Vec<Test> = taken.map(|requirement| requirement.test).collect();
        if !tests.is_empty() {
            *self = Self::new(std::mem::take(&mut self.requirements));
        }
        tests
    }
}

/// Which members a query is limited to. The default admits all.
#[derive(Clone, Debug, Default, Hash)]
pub struct ClusterFilter(Vec<Test>);

impl fmt::Display for ClusterFilter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let require = |test: &Test| Requirement { key: CLUSTER_KEY.to_owned(), test: test.clone() };
        Selector::new(self.0.iter().map(require).collect()).fmt(out)
    }
}

impl ClusterFilter {
    pub fn admits_all(&self) -> bool {
        self.0.is_empty()
    }

    pub fn admits(&self, member: &str) -> bool {
        self.0.iter().all(|test| test.holds(Some(member)))
    }

    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    pub fn only<'a>(members: impl IntoIterator<Item = &'a str>) -> Self {
        Self(vec![Test::In(members.into_iter().map(str::to_owned).collect())])
    }
}

impl Test {
    pub fn holds(&self, value: Option<&str>) -> bool {
        let is_among = |values: &[String]| value.is_some_and(|v| values.iter().any(|x| x == v));
        let number = || value.and_then(|text| text.parse::<i64>().ok());
        match self {
            Self::In(values) => is_among(values),
            Self::NotIn(values) => !is_among(values),
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::Above(bound) => number().is_some_and(|number| number > *bound),
            Self::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}

const SYMBOLS: [char; 7] = ['=', '!', '(', ')', ',', '<', '>'];
const BLANKS: [char; 4] = [' ', '\t', '\r', '\n'];

struct Tokens<'a>(&'a str);

impl<'a> Iterator for Tokens<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let rest: &str = self.0.trim_start_matches(BLANKS);
        let length: usize = if rest.starts_with("==") || rest.starts_with("!=") {
            2
        } else if rest.starts_with(SYMBOLS) {
            1
        } else {
            rest.find(|c| SYMBOLS.contains(&c) || BLANKS.contains(&c)).unwrap_or(rest.len())
        };
        self.0 = &rest[length..];
        (length > 0).then(|| &rest[..length])
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        let mut tokens = Tokens(text).peekable();
        let mut requirements: Vec<Requirement> = Vec::new();
        if tokens.peek().is_none() {
            return Ok(Self::default());
        }
        loop {
            requirements.push(parse_requirement(&mut tokens)?);
            match tokens.next() {
                None => return Ok(Self::new(requirements)),
                Some(",") => {}
                other => return Err(unexpected(other, "',' or the end")),
            }
        }
    }
}

fn parse_requirement(tokens: &mut Peekable<Tokens<'_>>) -> Result<Requirement, SelectorError> {
    let negated: bool = tokens.next_if_eq(&"!").is_some();
    let key: &str = match tokens.next() {
        Some(key) if is_label_key(key) => key,
        other => return Err(unexpected(other, "a label key")),
    };
    let test: Test = match tokens.next_if(|token| !negated && *token != ",") {
        None if negated => Test::Absent,
        None => Test::Exists,
        Some("=" | "==") => Test::In(vec![parse_value(tokens)?]),
        Some("!=") => Test::NotIn(vec![parse_value(tokens)?]),
        Some("in") => Test::In(parse_set(tokens)?),
        Some("notin") => Test::NotIn(parse_set(tokens)?),
        Some(">") => Test::Above(parse_bound(tokens)?),
        Some("<") => Test::Below(parse_bound(tokens)?),
        other => return Err(unexpected(other, "one of =, ==, !=, in, notin, > or <")),
    };
    Ok(Requirement { key: key.to_owned(), test })
}

/// A missing value is the empty one.
fn parse_value(tokens: &mut Peekable<Tokens<'_>>) -> Result<String, SelectorError> {
    let value: &str = tokens.next_if(|token| !token.starts_with(SYMBOLS)).unwrap_or_default();
    if is_label_value(value) {
        Ok(value.to_owned())
    } else {
        Err(unexpected(Some(value), "a label value"))
    }
}

fn parse_bound(tokens: &mut Peekable<Tokens<'_>>) -> Result<i64, SelectorError> {
    let value: String = parse_value(tokens)?;
    value.parse().map_err(|_| unexpected(Some(&value), "an integer"))
}

fn parse_set(tokens: &mut Peekable<Tokens<'_>>) -> Result<Vec<String>, SelectorError> {
    if tokens.next_if_eq(&"(").is_none() {
        return Err(unexpected(tokens.next(), "'('"));
    }
    let mut values: Vec<String> = Vec::new();
    loop {
        values.push(parse_value(tokens)?);
        match tokens.next() {
            Some(")") => return Ok(sorted(values)),
            Some(",") => {}
            other => return Err(unexpected(other, "',' or ')'")),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Requirement { key, test }) in self.requirements.iter().enumerate() {
            if position > 0 {
                out.write_str(",")?;
            }
            match test {
                Test::In(values) if values.len() == 1 => write!(out, "{key}={}", values[0]),
                Test::NotIn(values) if values.len() == 1 => write!(out, "{key}!={}", values[0]),
                Test::In(values) => write!(out, "{key} in ({})", values.join(",")),
                Test::NotIn(values) => write!(out, "{key} notin ({})", values.join(",")),
                Test::Exists => write!(out, "{key}"),
                Test::Absent => write!(out, "!{key}"),
                Test::Above(bound) => write!(out, "{key}>{bound}"),
                Test::Below(bound) => write!(out, "{key}<{bound}"),
            }?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde::Deserialize;
    use serde_json::{Value, json};

    #[test]
    fn agrees_with_kubernetes() {
        let lines = include_str!("../../tests/vectors/selectors.jsonl").lines();
        let cases: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
        let sets = Vec::<Labels>::deserialize(&cases[0]["label_sets"]).unwrap();
        assert_eq!(cases.len(), 501);
        for case in &cases[1..] {
            let selector: Option<Selector> = case["selector"].as_str().unwrap().parse().ok();
            let matches: Option<Vec<usize>> =
                selector.map(|s| (0..sets.len()).filter(|i| s.matches(&sets[*i])).collect());
            assert_eq!(json!(matches), case["matches"], "{case}");
        }
    }

    #[test]
    fn the_cluster_key_is_split_off() {
        let mut selector: Selector = "fleet-metrics/cluster notin (a,b),app=web".parse().unwrap();
        let filter = selector.take_cluster_filter();
        assert_eq!(selector, "app=web".parse().unwrap());
        assert_eq!(["a", "b", "c"].map(|name| filter.admits(name)), [false, false, true]);
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn printing_keeps_the_meaning(
            terms in prop::collection::vec("!?[ab]|(in|a)(=|==|!=)(in|x|)|a[<>][0-9]|b (not)?in \\([xy]?(,[xy]?){0,3}\\)", 0..4)
        ) {
            let selector: Selector = terms.join(" , ").parse().unwrap();
            prop_assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }
}
