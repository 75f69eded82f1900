//! Makes a query give, in a store, what it would give in one member's own Prometheus.

use promql_parser::label::{Labels, MatchOp, Matcher};
use promql_parser::parser::{BinaryExpr, Expr, LabelModifier};

use super::analysis::{is_vector, parse};

/// `None` if the query cannot be parsed.
pub fn for_member(text: &str, cluster_label: &str, name: &str) -> Option<String> {
    let mut query: Expr = parse(text)?;
    narrow(&mut query, &Matcher::new(MatchOp::Equal, cluster_label, name));
    Some(query.to_string())
}

fn narrow(expr: &mut Expr, member: &Matcher) {
    let children: Vec<&mut Box<Expr>> = match expr {
        Expr::VectorSelector(selector) => return selector.matchers.matchers.push(member.clone()),
        Expr::MatrixSelector(range) => return range.vs.matchers.matchers.push(member.clone()),
        Expr::Aggregate(it) => it.param.iter_mut().chain([&mut it.expr]).collect(),
        Expr::Binary(join) => {
            ignore(join, &member.name);
            vec![&mut join.lhs, &mut join.rhs]
        }
        Expr::Call(it) => it.args.args.iter_mut().collect(),
        Expr::Paren(it) => vec![&mut it.expr],
        Expr::Subquery(it) => vec![&mut it.expr],
        Expr::Unary(it) => vec![&mut it.expr],
        Expr::NumberLiteral(_) | Expr::StringLiteral(_) | Expr::Extension(_) => Vec::new(),
    };
    children.into_iter().for_each(|child| narrow(child, member));
}

/// The member's own Prometheus has no cluster label, so there a sum matches a plain series.
fn ignore(join: &mut BinaryExpr, label: &str) {
    if !is_vector(&join.lhs) || !is_vector(&join.rhs) {
        return;
    }
    let matching: &mut Option<LabelModifier> = &mut join.modifier.get_or_insert_default().matching;
    if let LabelModifier::Exclude(Labels { labels }) =
        matching.get_or_insert(LabelModifier::exclude(Vec::new()))
    {
        labels.push(label.to_owned());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::source::prometheus::analysis::selectors;

    #[test]
    fn a_join_neither_meets_other_clusters_nor_trips_over_their_label() {
        assert_eq!(
            for_member("sum by (pod) (x) / y * on (pod) group_left (node) z # why", "c", "a")
                .unwrap(),
            r#"sum by (pod) (x{c="a"}) / ignoring (c) y{c="a"} * on (pod) group_left (node) z{c="a"}"#
        );
        assert_eq!(for_member(r#"x{a="1" or b="2"}"#, "c", "a"), None);
    }

    /// Each selector's name begins with `metric`.
    fn queries() -> impl Strategy<Value = String> {
        let selector =
            r#"metric(\{(k="v"|k=~'a\.\*'|c!=`b`|k="\\""),?\})?|\{__name__=~"metric\.\+"\}"#;
        selector.prop_recursive(4, 24, 2, |inner| {
            let forms = prop::sample::select(vec![
                "sum by (pod) (A)",
                "topk without (k) (scalar(A), B)",
                "-(A)",
                "(A) ^ -2",
                "(A) / (B)",
                "(A) > bool ignoring () group_left () (B)",
                "(A) or on () (B)",
                "(A) unless ignoring (k) (B)",
                "max_over_time((A)[5m:1s] offset 1h)",
                "rate(metric[90s] @ 5) + (A)",
                "vector(scalar(A))",
                "label_replace(A, 'k', '$1', 'c', `(\\d)`)",
                "quantile(scalar(A), B)",
                "absent(A)",
            ]);
            (forms, inner.clone(), inner)
                .prop_map(|(form, a, b)| form.replace('A', &a).replace('B', &b))
        })
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn the_matcher_reaches_every_selector_and_changes_nothing_else(text in queries(), name in r#"[a"'`\\\n{},=#é]{1,6}"#) {
            let rewritten = for_member(&text, "cluster", &name).unwrap();
            let query = parse(&rewritten).unwrap();
            let member = Matcher::new(MatchOp::Equal, "cluster", &name);
            let narrowed = selectors(&query).iter().filter(|it| it.matchers.matchers.contains(&member)).count();
            prop_assert_eq!(narrowed, text.matches("metric").count());
            let mut expected = parse(&text).unwrap();
            narrow(&mut expected, &member);
            // Printing sorts the matchers, so the trees are compared by what they are made of.
            let sorted = |expr: &Expr| {
                let mut bytes = format!("{expr:?}").into_bytes();
                bytes.sort_unstable();
                bytes
            };
            prop_assert!(sorted(&query) == sorted(&expected) && query.to_string() == rewritten, "{}", rewritten);
        }
    }
}
