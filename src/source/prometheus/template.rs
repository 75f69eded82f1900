//! prometheus-adapter's queries: Go templates between `<<` and `>>`.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use anyhow::{anyhow, ensure};
use gotmpl::Value;
use parking_lot::Mutex;
use regex::{Captures, Regex};

use super::analysis::{Traits, is_by_object};
use super::promql::{ANY, Matchers, TRACER, is_metric_name, label_text, outside_strings};
use crate::model::failure::Failure;

/// Names that no rule has, for the queries that are only analysed.
const SOME_OBJECTS: [&str; 2] = ["fleet-metrics-one", "fleet-metrics-two"];
const SOME_SERIES: &str = "fleet_metrics_series";

/// An action that only puts a field in its place, so that no caller can change the query's form.
static SUBSTITUTION: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let field = r#"\.(Series|LabelMatchers|GroupBy|LabelValuesByName\.\w+)|index\s+\.LabelValuesByName\s+["`][^"`]*["`]"#;
    Regex::new(&format!(r"<<-?\s*({field})\s*-?>>")).ok()
});
static SERIES_SELECTOR: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(&format!(r#"(["'`]?)([\w:]*{SOME_SERIES}[\w:]*)(\s*\{{)?"#)).ok());

pub struct Template {
    parsed: gotmpl::Template,
    has_fixed_form: bool,
    /// By the labels that were asked about, of which a rule has few.
    plans: Mutex<HashMap<Vec<String>, Sharing>>,
}

pub struct Arguments<'a> {
    pub series: &'a str,
    pub matchers: &'a Matchers,
    pub group_by: &'a [&'a str],
}

/// How far the queries of one template can be shared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sharing {
    pub traits: Traits,
    /// Whether one query can ask for all objects.
    pub is_by_object: bool,
}

pub fn go_template(text: &str) -> anyhow::Result<gotmpl::Template> {
    // Go gives an empty string for a key that a map of strings lacks.
    let index = |arguments: &[Value]| match arguments {
        [whole, key] => whole.index(key).map(|it| if it == Value::Nil { "".into() } else { it }),
        _ => Err(gotmpl::TemplateError::Exec("index needs two arguments".to_owned())),
    };
    let template = gotmpl::Template::new("").delims("<<", ">>").max_range_iters(1_000);
    template.func("index", index).parse(text).map_err(|error| anyhow!("{error}"))
}

impl Template {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        let has_fixed_form: bool =
            SUBSTITUTION.as_ref().is_some_and(|it| !it.replace_all(text, " ").contains("<<"));
        Ok(Self { parsed: go_template(text)?, has_fixed_form, plans: Mutex::default() })
    }

    pub fn render(&self, arguments: &Arguments<'_>) -> Result<String, Failure> {
        let traced: String =
            self.execute(&Arguments { matchers: &arguments.matchers.traced(), ..*arguments })?;
        if outside_strings(&traced).contains(TRACER) {
            return Err(Failure::unaskable("its rule puts a value of the request outside quotes"));
        }
        let mut text: String = self.execute(arguments)?;
        // A rule that compares with `=` was written for one value, and would find nothing for several.
        for value in
            arguments.matchers.values_by_name().values().filter(|it| it.contains('|') || *it == ANY)
        {
            for quoted in ["\"", "'", " \""].map(|quote| format!("{quote}{value}{}", quote.trim()))
            {
                text = text
                    .replace(&format!("!={quoted}"), &format!("!~{quoted}"))
                    .replace(&format!("={quoted}"), &format!("=~{quoted}"));
            }
        }
        Ok(text)
    }

    fn execute(
        &self,
        Arguments { series, matchers, group_by }: &Arguments<'_>,
    ) -> Result<String, Failure> {
        let group_by: Vec<String> = group_by.iter().map(|label| label_text(label)).collect();
        let values = matchers
            .values_by_name()
            .into_iter()
            .map(|(label, value)| (label.to_owned(), value.into()));
        let is_plain: bool = series.is_empty() || is_metric_name(series);
        let fields: [(&str, Value); 5] = [
            ("Series", if is_plain { *series } else { SOME_SERIES }.into()),
            ("LabelMatchers", matchers.text().into()),
            ("LabelValuesByName", values.collect::<BTreeMap<String, Value>>().into()),
            ("GroupBy", group_by.join(",").into()),
            ("GroupBySlice", group_by.into_iter().map(Value::from).collect::<Vec<Value>>().into()),
        ];
        let text: String = (self.parsed)
            .execute_to_string(&Value::from_entries(
                fields.map(|(name, value)| (name.to_owned(), value)),
            ))
            .map_err(|error| Failure::unaskable(format!("its rule's template fails: {error}")))?;
        Ok(if is_plain { text } else { with_quoted_series(&text, series) })
    }

    /// For queries that are grouped by `group_by`, and that could ask for all values of each of
    /// `object_labels` at once.
    pub fn sharing(
        &self,
        object_labels: &[&str],
        group_by: &[&str],
        cluster_label: Option<&str>,
    ) -> Sharing {
        let labels = object_labels.iter().chain(&[""]).chain(group_by);
        let key: Vec<String> = labels.map(|label| (*label).to_owned()).collect();
        *self.plans.lock().entry(key).or_insert_with(|| {
            let render = |narrowed: Option<&str>, cluster_label: Option<&str>| {
                // A rule needs some matcher for its commas to be valid.
                let mut matchers = Matchers::default().having("fleet_metrics_label");
                for label in object_labels {
                    matchers = match narrowed == Some(label) {
                        true => matchers.among(label, SOME_OBJECTS).unwrap_or_default(),
                        false => matchers.having(label),
                    };
                }
                let group_by: Vec<&str> = group_by.iter().copied().chain(cluster_label).collect();
                self.render(&Arguments {
                    series: SOME_SERIES,
                    matchers: &matchers,
                    group_by: &group_by,
                })
                .unwrap_or_default()
            };
            let is_separable = |label: &&str| {
                is_by_object(&render(Some(label), None), label, &SOME_OBJECTS.join("|"))
            };
            let is_by_member: bool =
                Traits::of(&render(None, cluster_label), cluster_label).is_by_member;
            Sharing {
                traits: Traits {
                    is_by_member: is_by_member && self.has_fixed_form,
                    ..Traits::of(&render(None, None), None)
                },
                is_by_object: self.has_fixed_form && object_labels.iter().all(is_separable),
            }
        })
    }
}

/// A name with dots cannot stand before the braces.
fn with_quoted_series(text: &str, series: &str) -> String {
    let selector = |found: &Captures<'_>| {
        let name: String = found[2].replace(SOME_SERIES, series);
        match (&found[1], found.get(3)) {
            ("", Some(_)) => format!("{{__name__=\"{name}\","),
            ("", None) => format!("{{__name__=\"{name}\"}}"),
            (quote, brace) => format!("{quote}{name}{}", brace.map_or("", |it| it.as_str())),
        }
    };
    SERIES_SELECTOR
        .as_ref()
        .map(|it| it.replace_all(text, selector).into_owned())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn render(template: &str, series: &str, selector: &str) -> Result<String, String> {
        let matchers =
            Matchers::of(&selector.parse().unwrap(), |key| key == "a.b").unwrap().unwrap();
        let matchers = matchers.among("ns", ["shop"]).unwrap().having("pod");
        let arguments = Arguments { series, matchers: &matchers, group_by: &["pod", "cluster"] };
        let template = Template::parse(template).map_err(|error| error.to_string())?;
        template.render(&arguments).map_err(|cause| cause.to_string())
    }

    #[test]
    fn go_templates_are_evaluated() {
        for (template, expected) in [
            (
                "sum(<<.Series>>{<< .LabelMatchers >>}) by (<<.GroupBy>>)",
                r#"sum(hits{verb=~"a[.]b|c",ns="shop",pod!=""}) by (pod,cluster)"#,
            ),
            ("a <<- /* why */ ->>\n b<<index .GroupBySlice 1>>", "abcluster"),
            ("<<range $at, $it := .GroupBySlice>><<if $at>>;<<end>><<$it>><<end>>", "pod;cluster"),
            ("<<if .LabelValuesByName.x>>a<<else>>b<<end>><<if eq .Series `hits`>>c<<end>>", "bc"),
            (
                r#"<<.Series | printf "%s_sum">>{<<with index .LabelValuesByName "ns">>n="<<.>>"<<end>>}"#,
                r#"hits_sum{n="shop"}"#,
            ),
            (r#"{p = "<<index .LabelValuesByName "pod">>"}"#, r#"{p =~ ".+"}"#),
            ("{v!='<<.LabelValuesByName.verb>>'}", "{v!~'a.b|c'}"),
            (
                r#"{q="<<.LabelValuesByName.ns>>-jobs<<index .LabelValuesByName "x">>"}"#,
                r#"{q="shop-jobs"}"#,
            ),
            (r#"f("<<.LabelValuesByName.ns>>")"#, r#"f("shop")"#),
        ] {
            assert_eq!(render(template, "hits", "verb in (a.b,c)").unwrap(), expected);
        }
        for bad in ["<<.Series", "<<unknown .Series>>", r#"{a="\""} > <<.LabelValuesByName.ns>>"#] {
            assert!(render(bad, "hits", "").is_err(), "{bad}");
        }
    }

    #[test]
    fn names_with_dots_are_quoted() {
        let template =
            r#"<<.Series>>_sum{<<.LabelMatchers>>} / <<.Series>> + {__name__="<<.Series>>"}"#;
        assert_eq!(
            render(template, "http.hits", "a.b=c,d.e!=f").unwrap(),
            r#"{__name__="http.hits_sum","a.b"="c",ns="shop",pod!=""} / {__name__="http.hits"} + {__name__="http.hits"}"#
        );
    }

    #[test]
    fn only_a_template_of_one_form_is_shared() {
        for (template, expected) in [
            ("sum(<<.Series>>{<<.LabelMatchers>>,a='b'}) by (<<.GroupBy>>)", (true, true)),
            (r#"x{pod="<<index .LabelValuesByName "pod">>"}"#, (true, true)),
            ("sum by (pod) (x{<<.LabelMatchers>>})", (true, false)),
            (r#"x{pod=~"<<.LabelValuesByName.pod>>-.*"}"#, (false, true)),
            ("<<if .LabelValuesByName.all>>sum<<end>>(x{<<.LabelMatchers>>})", (false, false)),
        ] {
            let sharing =
                Template::parse(template).unwrap().sharing(&["pod"], &["pod"], Some("cluster"));
            assert_eq!((sharing.is_by_object, sharing.traits.is_by_member), expected, "{template}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_callers_text_stays_a_quoted_value(
            text in r#"(<<(\.Series|\.LabelMatchers|\.LabelValuesByName\.k|slice \.LabelValuesByName\.k 1)>>|["'`=~\\#\n {}]){1,10}"#,
            value in "Q[Q.-]{0,3}Q",
        ) {
            let rendered = render(&text, "hits", &format!("k={value}")).unwrap_or_default();
            prop_assert!(!outside_strings(&rendered).contains('Q'), "{}", rendered);
        }
    }
}
