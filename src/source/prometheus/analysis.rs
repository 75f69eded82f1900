//! What a parsed query shows: whether one evaluation can serve several objects or members, and
//! whether its results can be added. Whatever is not proven counts as false.

use std::borrow::Cow;
use std::sync::LazyLock;

use promql_parser::label::{METRIC_NAME, MatchOp, Matcher};
use promql_parser::parser::value::ValueType;
use promql_parser::parser::{
    AggregateExpr, BinaryExpr, Call, Expr, LabelModifier, VectorMatchCardinality, VectorSelector,
    token,
};
use promql_parser::util::escape_string;
use regex::{Captures, Regex};

use super::promql::outside_strings;
use crate::model::value::Merge;

/// The parser and these functions recurse, so this bounds their depth.
const MAX_TOKENS: usize = 1_000;

#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// False for MetricsQL, and for what is not valid.
    pub is_parsed: bool,
    /// Whether a result can arise from no series at all, as with `vector(0)`.
    pub invents_series: bool,
    /// Whether one evaluation in a store gives each member what its own would.
    pub is_by_member: bool,
    /// Set if the results cannot be added.
    pub merge: Option<Merge>,
}

impl Traits {
    pub fn of(text: &str, cluster_label: Option<&str>) -> Self {
        let Some(query) = parse(text) else { return Self::default() };
        let invents_series: bool = !is_vector(&query) || invents_series(&query);
        Self {
            is_parsed: true,
            invents_series,
            is_by_member: !invents_series
                && cluster_label.is_some_and(|it| keeps_label(&query, it)),
            merge: (!is_additive(&query)).then_some(Merge::Max),
        }
    }
}

pub fn parse(text: &str) -> Option<Expr> {
    let plain: String = outside_strings(text);
    let is_in_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    let tokens = plain.split_inclusive(|it| !is_in_word(it)).filter(|it| !it.trim().is_empty());
    let query: Expr = (tokens.count() <= MAX_TOKENS)
        .then(|| promql_parser::parser::parse(&without_raw_strings(text)))?
        .ok()?;
    // `or` between matchers is MetricsQL's.
    selectors(&query).iter().all(|it| it.matchers.or_matchers.is_empty()).then_some(query)
}

/// The parser takes a backslash between backticks for an escape.
fn without_raw_strings(text: &str) -> Cow<'_, str> {
    static PIECE: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|#.*|`([^`]*)`"#).ok());
    let quoted = |found: &Captures<'_>| match found.get(1) {
        Some(raw) => format!("\"{}\"", escape_string(raw.as_str())),
        None => found[0].to_owned(),
    };
    PIECE.as_ref().map_or(text.into(), |piece| piece.replace_all(text, quoted))
}

fn children(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Aggregate(it) => it.param.iter().chain([&it.expr]).map(AsRef::as_ref).collect(),
        Expr::Binary(it) => vec![&it.lhs, &it.rhs],
        Expr::Call(it) => it.args.args.iter().map(AsRef::as_ref).collect(),
        Expr::Paren(it) => vec![&it.expr],
        Expr::Subquery(it) => vec![&it.expr],
        Expr::Unary(it) => vec![&it.expr],
        _ => Vec::new(),
    }
}

pub fn selectors(expr: &Expr) -> Vec<&VectorSelector> {
    match expr {
        Expr::VectorSelector(selector) => vec![selector],
        Expr::MatrixSelector(range) => vec![&range.vs],
        other => children(other).into_iter().flat_map(selectors).collect(),
    }
}

pub fn is_vector(expr: &Expr) -> bool {
    matches!(expr.value_type(), ValueType::Vector | ValueType::Matrix)
}

fn invents_series(expr: &Expr) -> bool {
    let arguments: Vec<&Expr> = children(expr);
    let is_inventing = |Call { func, .. }: &Call| {
        func.name.starts_with("absent")
            || is_vector(expr) && !arguments.iter().any(|it| is_vector(it))
    };
    matches!(expr, Expr::Call(call) if is_inventing(call))
        || arguments.iter().any(|it| invents_series(it))
}

/// Whether each result with `label` comes only from series with the same value of it.
pub fn keeps_label(query: &Expr, label: &str) -> bool {
    Narrowing { label, applies: &|_| true }.is_harmless(query)
}

/// Whether asking for more objects leaves each object's result as it is. `text` asks for `names`,
/// a regular expression that occurs in it for no other reason.
pub fn is_by_object(text: &str, label: &str, names: &str) -> bool {
    let Some(query) = parse(text) else { return false };
    let picks =
        |it: &&Matcher| it.name == label && it.value == names && matches!(it.op, MatchOp::Re(_));
    let count = |selector: &VectorSelector| selector.matchers.matchers.iter().filter(picks).count();
    selectors(&query).into_iter().map(count).sum::<usize>() == text.matches(names).count()
        && Narrowing { label, applies: &|selector| count(selector) > 0 }.is_harmless(&query)
}

/// Limits some selectors to some values of one label.
struct Narrowing<'a> {
    label: &'a str,
    applies: &'a dyn Fn(&VectorSelector) -> bool,
}

impl Narrowing<'_> {
    fn touches(&self, expr: &Expr) -> bool {
        selectors(expr).into_iter().any(self.applies)
    }

    /// Whether the results that have one of those values are the same with it and without.
    fn is_harmless(&self, expr: &Expr) -> bool {
        let are_arguments_harmless = || {
            children(expr)
                .into_iter()
                .all(|it| if is_vector(it) { self.is_harmless(it) } else { !self.touches(it) })
        };
        match expr {
            _ if !self.touches(expr) => true,
            Expr::Aggregate(AggregateExpr { op, modifier, .. }) => {
                op.id() != token::T_COUNT_VALUES
                    && modifier.as_ref().is_some_and(|it| self.is_among(it))
                    && are_arguments_harmless()
            }
            Expr::Binary(join) if is_vector(&join.lhs) && is_vector(&join.rhs) => {
                self.spares_join(join)
            }
            Expr::Call(call) => self.spares_call(call) && are_arguments_harmless(),
            _ => is_vector(expr) && are_arguments_harmless(),
        }
    }

    fn is_among(&self, modifier: &LabelModifier) -> bool {
        modifier.labels().labels.iter().any(|it| it == self.label) == modifier.is_include()
    }

    /// Most functions work on each series alone.
    fn spares_call(&self, Call { func, args }: &Call) -> bool {
        let second: Option<&Expr> = args.args.get(1).map(AsRef::as_ref);
        match func.name {
            "absent" | "absent_over_time" | "scalar" | "info" => false,
            "label_replace" | "label_join" | "histogram_quantiles" => {
                matches!(second, Some(Expr::StringLiteral(target)) if target.val != self.label)
            }
            _ => self.label != "le",
        }
    }

    fn spares_join(&self, BinaryExpr { op, lhs, rhs, modifier }: &BinaryExpr) -> bool {
        let modifier = modifier.clone().unwrap_or_default();
        if modifier.matching.as_ref().is_none_or(|it| self.is_among(it)) {
            return self.is_harmless(lhs) && self.is_harmless(rhs);
        }
        // The label comes from one side, so the other must not change.
        let is_copied: bool =
            modifier.card.labels().is_some_and(|it| it.labels.iter().any(|it| it == self.label));
        let (labelled, other): (&Expr, &Expr) = match (&modifier.card, is_copied) {
            (VectorMatchCardinality::ManyToOne(_), false)
            | (VectorMatchCardinality::OneToMany(_), true) => (lhs, rhs),
            (VectorMatchCardinality::ManyToOne(_), true)
            | (VectorMatchCardinality::OneToMany(_), false) => (rhs, lhs),
            _ if matches!(op.id(), token::T_LAND | token::T_LUNLESS) => (lhs, rhs),
            _ => return false,
        };
        modifier.fill_values == Default::default()
            && self.is_harmless(labelled)
            && !self.touches(other)
    }
}

/// False for a quantile, an average or a ratio.
fn is_additive(expr: &Expr) -> bool {
    let are_arguments = || children(expr).into_iter().all(is_additive);
    match expr {
        Expr::Aggregate(AggregateExpr { op, .. }) => match op.id() {
            // Whoever adds ratios up means their sum.
            token::T_SUM | token::T_COUNT | token::T_COUNT_VALUES | token::T_GROUP => true,
            token::T_AVG | token::T_QUANTILE | token::T_STDDEV | token::T_STDVAR => false,
            _ => are_arguments(),
        },
        Expr::Binary(BinaryExpr { op, lhs, rhs, .. }) => match op.id() {
            token::T_DIV if !selectors(rhs).is_empty() => false,
            // An age, or what is left of a whole.
            token::T_SUB if !is_vector(lhs) && is_vector(rhs) => false,
            token::T_LAND | token::T_LUNLESS => is_additive(lhs),
            _ if op.is_comparison_operator() => is_additive(if is_vector(lhs) { lhs } else { rhs }),
            _ => are_arguments(),
        },
        Expr::Call(Call { func, .. }) => match func.name {
            "histogram_count" | "histogram_sum" => true,
            name => {
                !name.starts_with("histogram_") && name != "quantile_over_time" && are_arguments()
            }
        },
        Expr::VectorSelector(_) | Expr::MatrixSelector(_) => selectors(expr)
            .iter()
            .flat_map(|it| &it.matchers.matchers)
            .all(|it| it.name != "quantile"),
        _ => are_arguments(),
    }
}

/// What picks the metric in a selector, as matchers; empty if nothing does.
pub fn name_matchers(selector: &VectorSelector) -> String {
    let plain = selector.name.iter().map(|name| Matcher::new(MatchOp::Equal, METRIC_NAME, name));
    let all = plain.chain(selector.matchers.find_matchers(METRIC_NAME));
    all.map(|matcher| matcher.to_string()).collect::<Vec<String>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn objects_share_a_query_only_where_none_bears_on_another() {
        for (query, expected) in [
            ("sum by (pod) (rate(x{PODS}[1m]))", true),
            ("sum by (pod) (x{PODS}) or vector(0)", true),
            ("x{PODS} / on (pod) group_left y{PODS} * 100", true),
            ("x{PODS} / on () group_left sum(y)", true),
            ("sum by (pod) (x * on (instance) group_left (pod) y{PODS})", true),
            ("x{PODS} unless on (node) y", true),
            ("histogram_quantile(0.9, sum by (le, pod) (rate(x{PODS}[1m])))", true),
            ("max_over_time(sum without (verb) (x{PODS})[5m:])", true),
            ("x", true),
            ("queue / scalar(count(x{PODS}))", false),
            ("x{PODS} * 0 + on () group_left () (sum(queue) / count(x{PODS}))", false),
            ("x{PODS} / on (node) group_left count by (node) (x{PODS})", false),
            ("y unless on (node) x{PODS}", false),
            ("x{PODS} or on () y", false),
            ("topk(3, x{PODS})", false),
            ("clamp_max(x{PODS}, scalar(count(x{PODS})))", false),
            ("sum without (pod) (x{PODS})", false),
            ("absent(x{PODS})", false),
            (r#"label_replace(x{PODS}, "pod", "$1", "other", "(.*)")"#, false),
            (r#"x{owner=~"a|b"}"#, false),
            (r#"x{pod!~"a|b"}"#, false),
            ("x{PODS} default 0", false),
        ] {
            let text = query.replace("PODS", r#"pod=~"a|b""#);
            assert_eq!(is_by_object(&text, "pod", "a|b"), expected, "{query}");
        }
    }

    #[test]
    fn members_share_a_query_only_where_it_keeps_them_apart() {
        for (query, expected) in [
            ("x", true),
            ("sum by (cluster, pod) (rate(x[1m])) * 2 > 0", true),
            ("x / y", true),
            ("x * on (cluster, pod) group_left (node) y", true),
            ("time() - x", true),
            ("sum(x)", false),
            ("sum by (cluster, node) (x * on (namespace, pod) group_left (node) y)", false),
            ("sum by (cluster) (x) or vector(0)", false),
            ("x / ignoring (cluster) y", false),
            ("x / scalar(y)", false),
            ("x and on () hour() > 8", false),
            ("1", false),
        ] {
            assert_eq!(Traits::of(query, Some("cluster")).is_by_member, expected, "{query}");
        }
    }

    #[test]
    fn quantiles_averages_and_ratios_are_not_added() {
        for (query, can_be_added) in [
            ("sum(rate(x[1m])) / 1024", true),
            ("max by (queue) (avg_over_time(x[1m]))", true),
            ("sum(x / y)", true),
            ("x * on (pod) group_left y", true),
            ("x and (y / z > 1)", true),
            ("x > y / z", true),
            ("100 * sum(x) / sum(y)", false),
            ("round(avg(x), 0.1) or vector(0)", false),
            ("max(histogram_quantile(0.9, rate(x[1m]))) >= 0", false),
            (r#"x{quantile="0.99"}"#, false),
            ("time() - min(x)", false),
        ] {
            let traits = Traits::of(query, None);
            assert!(traits.is_parsed && traits.merge.is_none() == can_be_added, "{query}");
        }
    }

    #[test]
    fn no_depth_overflows_the_stack() {
        for depth in [490, 990, 100_000] {
            let nested = format!("{}x{}", "(".repeat(depth / 2), ")".repeat(depth / 2));
            for query in
                [nested, format!("{}x", "-".repeat(depth)), format!("{}x", "x+".repeat(depth))]
            {
                assert_eq!(Traits::of(&query, Some("c")).is_parsed, depth < 1_000);
            }
        }
    }
}
