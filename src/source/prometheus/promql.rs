//! The one place where a caller's text becomes PromQL. It does so only as label matchers, and only
//! from characters that need no escape in any kind of PromQL string.

use crate::model::failure::Failure;
use crate::model::labels::{is_dns_subdomain, is_label_value};
use crate::model::selector::{Selector, Test};

pub fn is_label_name(text: &str) -> bool {
    is_metric_name(text) && !text.contains(':')
}

pub fn is_metric_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && text.starts_with(|first: char| !first.is_ascii_digit())
}

#[derive(Clone, Debug)]
struct Matcher {
    label: String,
    is_negated: bool,
    /// Label values or namespace names. The empty one stands for a label that is not there.
    values: Vec<String>,
}

/// Conditions that must all hold.
#[derive(Clone, Debug, Default)]
pub struct Matchers(Vec<Matcher>);

impl Matchers {
    /// `None` if no series can match.
    pub fn of(selector: &Selector) -> Result<Option<Self>, Failure> {
        let mut matchers: Vec<Matcher> = Vec::new();
        for (key, test) in selector.tests() {
            let (is_negated, values): (bool, Vec<String>) = match test {
                Test::In(values) => (false, values.clone()),
                Test::NotIn(values) => (true, values.clone()),
                Test::Exists => (true, vec![String::new()]),
                Test::Absent => (false, vec![String::new()]),
                Test::Above(_) | Test::Below(_) => {
                    return Err(Failure::unaskable(
                        "PromQL has no matcher for a selector's < or >",
                    ));
                }
            };
            if is_label_name(key) && values.iter().all(|value| is_label_value(value)) {
                matchers.push(Matcher { label: key.to_owned(), is_negated, values });
            } else if !test.holds(None) {
                return Ok(None);
            }
        }
        Ok(Some(Self(matchers)))
    }

    /// `None` if there can be no such namespace.
    pub fn in_namespace(mut self, label: &str, namespace: &str) -> Option<Self> {
        self.0.push(Matcher {
            label: label.to_owned(),
            is_negated: false,
            values: vec![namespace.to_owned()],
        });
        is_dns_subdomain(namespace).then_some(self)
    }

    /// Objects are never named, so that a query does not grow with their number.
    pub fn having(mut self, label: &str) -> Self {
        self.0.push(Matcher {
            label: label.to_owned(),
            is_negated: true,
            values: vec![String::new()],
        });
        self
    }

    pub fn text(&self) -> String {
        let write =
            |Matcher { label, is_negated, values }: &Matcher| match (&values[..], is_negated) {
                ([value], false) => format!("{label}=\"{value}\""),
                ([value], true) => format!("{label}!=\"{value}\""),
                (_, false) => format!("{label}=~\"{}\"", alternatives(values)),
                (_, true) => format!("{label}!~\"{}\"", alternatives(values)),
            };
        self.0.iter().map(write).collect::<Vec<String>>().join(",")
    }

    /// What `label` is compared with, for the inside of a string. The last matcher counts, which is
    /// ours where there is one. `None` if only a regular expression could say it.
    pub fn value(&self, label: &str, is_regex: bool) -> Option<String> {
        let Some(matcher) = self.0.iter().rfind(|matcher| matcher.label == label) else {
            return Some(String::new());
        };
        match (&matcher.values[..], is_regex) {
            ([only], _) if only.is_empty() && matcher.is_negated => {
                is_regex.then(|| ".+".to_owned())
            }
            (values, true) => Some(format!("(?:{})", alternatives(values))),
            ([only], false) => Some(only.clone()),
            (_, false) => None,
        }
    }
}

/// Of the characters in a label value, only the dot means something in a regular expression.
fn alternatives(values: &[String]) -> String {
    values.join("|").replace('.', "[.]")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use regex::Regex;

    use super::*;
    use crate::model::labels::Labels;

    /// Evaluates matchers as Prometheus does, and panics if the text is anything else.
    fn selects(text: &str, series: &Labels) -> bool {
        let grammar =
            Regex::new(r#"^([a-zA-Z_][a-zA-Z0-9_]*)(=~|!~|!=|=)"([^"'`\\\n]*)"$"#).unwrap();
        let outcomes: Vec<bool> = text
            .split(',')
            .map(|matcher| {
                let (_, [label, operator, value]) =
                    grammar.captures(matcher).expect(text).extract();
                let own = series.get(label).unwrap_or_default();
                let is_match = match operator.ends_with('~') {
                    true => Regex::new(&format!("^(?:{value})$")).unwrap().is_match(own),
                    false => own == value,
                };
                is_match != operator.starts_with('!')
            })
            .collect();
        outcomes.into_iter().all(|holds| holds)
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_caller_reads_what_it_selects_in_its_own_namespace_and_no_more(
            requirements in prop::collection::vec(
                r#"!?(ns|k|x\.io/k)|(ns|k|x\.io/k)(=|!=)(a|b|a\.b|a"\}|\.\*)|(ns|k) (in|notin) \((a|a\.b),(b|ab)\)"#,
                0..3,
            ),
            namespace in prop_oneof![3 => "a|b|a\\.b", 1 => r#"[ab."|*\\`'} ,=~\n]{1,6}"#],
            (own_namespace, value) in ("a|b|aab|a\\.b", "a|b|aab|a\\.b|"),
        ) {
            let Ok(selector) = requirements.join(",").parse::<Selector>() else { return Ok(()) };
            let series = Labels::new([("ns", &*own_namespace), ("k", &value)].into_iter().filter(|it| !it.1.is_empty())).unwrap();
            let matchers = Matchers::of(&selector).unwrap().and_then(|it| it.in_namespace("ns", &namespace));
            let is_read = matchers.as_ref().is_some_and(|it| selects(&it.text(), &series));
            prop_assert_eq!(is_read, namespace == own_namespace && selector.matches(&series));
            for (operator, is_regex) in [("=", false), ("=~", true)] {
                let Some(value) = matchers.as_ref().and_then(|it| it.value("ns", is_regex)) else { continue };
                prop_assert_eq!(selects(&format!("ns{operator}\"{value}\""), &series), namespace == own_namespace);
            }
        }
    }
}
