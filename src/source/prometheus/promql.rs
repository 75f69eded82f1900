//! The one place where a caller's text becomes PromQL. It does so only as label matchers, and only
//! from characters that need no escape in any kind of PromQL string.

use std::collections::BTreeMap;

use crate::model::failure::Failure;
use crate::model::selector::{Selector, Test};

/// Stands for each character of a caller's, to find out where they end up.
pub const TRACER: char = '\u{1}';
/// As a regular expression: any object.
pub const ANY: &str = ".+";

pub fn is_label_name(text: &str) -> bool {
    is_metric_name(text) && !text.contains(':')
}

pub fn is_metric_name(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:".contains(&byte))
        && text.starts_with(|first: char| !first.is_ascii_digit())
}

/// Whether it can stand between any quotes as it is, as OpenTelemetry's dotted names can.
pub fn is_quotable(text: &str) -> bool {
    !text.is_empty()
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_:.-/".contains(&byte))
}

/// A label's name, which has to be quotable.
pub fn label_text(label: &str) -> String {
    if is_label_name(label) { label.to_owned() } else { format!("\"{label}\"") }
}

/// A query without its comments and the contents of its strings.
pub fn outside_strings(text: &str) -> String {
    let (mut plain, mut open, mut characters) = (String::new(), None::<char>, text.chars());
    while let Some(character) = characters.next() {
        match (open, character) {
            (None, '"' | '\'' | '`') => open = Some(character),
            (None, '#') => plain.extend(characters.find(|next| *next == '\n')),
            (None, _) => plain.push(character),
            (Some('"' | '\''), '\\') => _ = characters.next(),
            (Some(quote), _) => open = open.filter(|_| quote != character),
        }
    }
    plain
}

#[derive(Clone, Debug)]
struct Matcher {
    label: String,
    is_negated: bool,
    /// Label values or objects' names. The empty one stands for a label that is not there.
    values: Vec<String>,
}

/// Conditions that must all hold.
#[derive(Clone, Debug, Default)]
pub struct Matchers(Vec<Matcher>);

impl Matchers {
    /// `None` if no series can match. Most stores refuse a key such as `a.b`, so it is sent only if
    /// `is_stored` says that some series has it.
    pub fn of(
        selector: &Selector,
        is_stored: impl Fn(&str) -> bool,
    ) -> Result<Option<Self>, Failure> {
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
            if (is_label_name(key) || is_quotable(key) && is_stored(key))
                && values.iter().all(|value| value.is_empty() || is_quotable(value))
            {
                matchers.push(Matcher { label: key.to_owned(), is_negated, values });
            } else if !test.holds(None) {
                return Ok(None);
            }
        }
        Ok(Some(Self(matchers)))
    }

    /// `None` if there can be no such objects.
    pub fn among<'a>(
        mut self,
        label: &str,
        names: impl IntoIterator<Item = &'a str>,
    ) -> Option<Self> {
        let values: Vec<String> =
            names.into_iter().filter(|it| is_quotable(it)).map(str::to_owned).collect();
        let is_possible: bool = !values.is_empty();
        self.0.push(Matcher { label: label.to_owned(), is_negated: false, values });
        is_possible.then_some(self)
    }

    /// For all objects at once.
    pub fn having(mut self, label: &str) -> Self {
        self.0.push(Matcher {
            label: label.to_owned(),
            is_negated: true,
            values: vec![String::new()],
        });
        self
    }

    pub fn traced(&self) -> Self {
        let mut traced: Self = self.clone();
        for value in traced.0.iter_mut().flat_map(|matcher| &mut matcher.values) {
            *value = value.chars().map(|_| TRACER).collect();
        }
        traced
    }

    pub fn text(&self) -> String {
        let write = |Matcher { label, is_negated, values }: &Matcher| {
            let label: String = label_text(label);
            match (&values[..], is_negated) {
                ([value], false) => format!("{label}=\"{value}\""),
                ([value], true) => format!("{label}!=\"{value}\""),
                (_, false) => format!("{label}=~\"{}\"", alternatives(values)),
                (_, true) => format!("{label}!~\"{}\"", alternatives(values)),
            }
        };
        self.0.iter().map(write).collect::<Vec<String>>().join(",")
    }

    /// What each label is compared with. The last matcher counts, which is ours where there is one.
    pub fn values_by_name(&self) -> BTreeMap<&str, String> {
        let joined = |Matcher { is_negated, values, .. }: &Matcher| match values.join("|") {
            text if text.is_empty() && *is_negated => ANY.to_owned(),
            text => text,
        };
        self.0.iter().map(|matcher| (matcher.label.as_str(), joined(matcher))).collect()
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
            let matchers = Matchers::of(&selector, |_| false).unwrap().and_then(|it| it.among("ns", [&*namespace]));
            let is_read = matchers.as_ref().is_some_and(|it| selects(&it.text(), &series));
            prop_assert_eq!(is_read, namespace == own_namespace && selector.matches(&series));
            if let Some(matchers) = matchers {
                let text = format!("ns=\"{}\"", matchers.values_by_name()["ns"]);
                prop_assert_eq!(selects(&text, &series), namespace == own_namespace);
            }
        }
    }
}
