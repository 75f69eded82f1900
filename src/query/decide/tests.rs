//! Tables of what is decided. In a history, `;` parts queries that come 100 s apart, and `|` parts the
//! members a, b and c. An answer with a warning ends in `!`, and one with an estimate in `~`.

use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::config::Config;
use crate::member::outcome::Samples;
use crate::model::labels::Labels;
use crate::model::pod::{PodDetails, Readiness, Stage};
use crate::model::query::{Pick, Query, Series};
use crate::model::readings::{MissingSample, Readings};
use crate::model::value::{CustomValue, ExternalValue, Reading};
use crate::query::merge::measure::Measure;
use crate::query::merge::values;
use crate::query::result::View;

const START: i64 = 1_000_000;

/// An item is `NAME:LABELS:VALUE`, and a number is a pod's value. The pods without one are: `?`, which
/// cannot be scraped; `.`, of which the adapter says nothing; `+`, which has just started; `+?`, both; `-`, pending.
fn view(words: &str, is_external: bool) -> View {
    let (mut readings, mut pods) = (Readings::default(), Vec::new());
    let reading = |value: &str| Reading {
        value: value.parse().unwrap(),
        timestamp: None,
        window_seconds: None,
    };
    let custom = |name: &str, value: &str| CustomValue {
        name: name.into(),
        labels: None,
        context: Arc::default(),
        reading: reading(value),
    };
    for word in
        words.split_whitespace().filter(|it| it.contains(':') || !it.contains(char::is_alphabetic))
    {
        if let [name, labels, value] = word.split(':').collect::<Vec<_>>()[..] {
            let labels =
                Labels::new(labels.split(',').filter_map(|it| it.split_once('='))).unwrap();
            match is_external {
                true => readings.external.push(ExternalValue {
                    metric: name.into(),
                    labels,
                    reading: reading(value),
                }),
                false => readings.custom.push(custom(name, value)),
            }
            continue;
        }
        let (name, since) =
            (pods.len().to_string(), if word.starts_with('+') { START + 100 } else { 0 });
        match word {
            "?" | "+?" => readings.missing.push(MissingSample::missing("down").at(
                "n",
                &name,
                &Labels::default(),
            )),
            "." | "+" | "-" => {}
            value => readings.custom.push(custom(&name, value)),
        }
        let stage = if word == "-" { Stage::Pending } else { Stage::Running };
        let readiness = Some(Readiness { is_ready: word != "-", since });
        pods.push(Arc::new(PodDetails { name, stage, readiness, ..Default::default() }));
    }
    let rows = (0..(readings.custom.len() + readings.external.len()) as u32).collect();
    let (missing, readings) = (readings.missing.clone(), Arc::new(readings));
    View { pods, ..Samples { readings, rows, missing, ..Samples::none() }.into() }
}

fn results(members: &str, is_external: bool, step: usize) -> Results {
    use MemberResult::*;
    let (down, lost) = (
        || Failure::Timeout,
        |seconds| Reason::NotReady(String::new(), Duration::from_secs(seconds)),
    );
    let result = |words: &str| match words.split_whitespace().next().unwrap_or_default() {
        "ruled-out" => Absent(Reason::NoObjects("pods")),
        "denies" => Absent(Reason::NoSeries { is_trusted: true }),
        "restarted" => Absent(Reason::NoSeries { is_trusted: false }),
        "unserved" => Absent(Reason::Unserved("")),
        "no-route" => Unknown(Reason::NoRoute(down())),
        "left-out" => Absent(Reason::Failed(down())),
        "missing" => Unknown(Reason::Failed(down())),
        "two-unread" => Unknown(Reason::PodsUnsampled(down(), 2)),
        "stale" => Stale(view(words, is_external), Reason::Failed(down())),
        "lost" => Unknown(lost(0)),
        "long-lost" => Unknown(lost(900)),
        "never-ready" => Absent(lost(0)),
        _ => Fresh(view(words, is_external)),
    };
    let named = ('a'..).zip(members.split_terminator('|'));
    Results {
        members: named.map(|(name, words)| (name.to_string().into(), result(words))).collect(),
        has_ruled_out: false,
        unread: Vec::new(),
        notes: Vec::new(),
        ended: (tokio::time::Instant::now(), (START + 100 * step as i64) * 1_000),
    }
}

/// `asked` is `total`, `split`, `external` or a resource. The `rule` may be `--max-hold`, of 250 s.
fn answers(asked: &str, rule: &str, history: &str) -> String {
    let max_hold = rule.contains("--max-hold").then_some(Duration::from_secs(250));
    let file = format!(
        "apiVersion: fleet-metrics/v1\nrules: [{{metric: '*', {}}}]",
        rule.replace("--max-hold", "")
    );
    let (config, is_external) = (Config::parse(file.as_bytes()).unwrap(), asked == "external");
    let series = match is_external {
        true => Series::External { metric: "jobs".into() },
        false => Series::Custom {
            resource: asked.into(),
            metric: "m".into(),
            selector: Default::default(),
        },
    };
    let query = Query { series, namespace: Some("n".into()), pick: Pick::All };
    let (policy, mut last) = (config.policy(&query), None);
    let total = Total { measure: Measure::named("m"), container: None, is_split: asked == "split" };
    let shape = match asked {
        "pods" => Shape::List,
        "total" | "split" => Shape::Total(Terms { policy, object: None, max_hold }, &total),
        _ => Shape::Value(Terms { policy, object: None, max_hold }),
    };
    let custom = |items: Vec<CustomValue>| {
        items.iter().map(|it| format!("{}::{}", &*it.name, it.reading.value)).collect()
    };
    let external = |it: &ExternalValue| {
        let labels: Vec<String> =
            it.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        format!("{}:{}:{}", it.metric, labels.join(","), it.reading.value)
    };
    let answer = |(step, members): (usize, &str)| {
        let decision = decide(shape, results(members, is_external, step), last.as_ref());
        last = decision.last_known.clone().or(last.take());
        if let Some(refusal) = decision.refusal.as_ref().map(ToString::to_string) {
            let causes = [
                ("on record", "unknown"),
                ("longer than", "too-long"),
                ("usable sample", "no-samples"),
            ];
            return causes.iter().find(|it| refusal.contains(it.0)).unwrap().1.to_owned();
        }
        let items: Vec<String> = match shape {
            Shape::List => custom(values::of_pods(&decision, policy).unwrap()),
            Shape::Total(..) => decision.numbers.values().map(|it| it.value.to_string()).collect(),
            _ if is_external => {
                values::external_items(&query, &decision, policy).iter().map(external).collect()
            }
            _ => custom(values::custom_items(&query, &decision)),
        };
        assert!(!decision.is_estimate || !decision.warnings.is_empty(), "{history}");
        let mark = if decision.is_estimate {
            "~"
        } else if decision.warnings.is_empty() {
            ""
        } else {
            "!"
        };
        items.join(" ") + mark
    };
    history.split(';').enumerate().map(answer).collect::<Vec<_>>().join("; ")
}

fn check(asked: &str, rows: &[(&str, &str, &str)]) {
    let wrong = rows.iter().filter_map(|(rule, history, expected)| {
        let got = answers(asked, rule, history);
        (got != *expected)
            .then(|| format!("{asked} {rule} [{history}] gives [{got}], not [{expected}]\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
}

#[test]
fn when_an_answer_is_refused() {
    let code = |shape, members: &str, count| match decide(shape, results(members, false, 0), None)
        .answer((), count)
    {
        Ok(answer) if answer.warnings.is_empty() => "200",
        Ok(_) => "200!",
        Err(QueryError::NotFound(_)) => "404",
        Err(_) => "503",
    };
    for (members, empty_list, not_found, is_whole) in [
        ("", "200", "404", true),
        ("unserved | ruled-out | denies", "200", "404", true),
        ("ruled-out | left-out", "200!", "503", true),
        ("empty | no-route", "200!", "404", true),
        ("denies | no-route", "200!", "404", true),
        ("unserved | left-out", "503", "503", true),
        ("no-route", "503", "503", true),
        ("ruled-out | missing", "503", "503", false),
        ("empty | ?", "503", "503", false),
    ] {
        assert_eq!(code(Shape::List, members, 0), empty_list, "{members}");
        assert_eq!(code(Shape::One, members, 0), not_found, "{members}");
        assert_eq!(answers("services", "", members) != "unknown", is_whole, "{members}");
        assert!(code(Shape::List, members, 1).starts_with("200"), "{members}");
    }
}

#[test]
fn custom_values_merge_by_their_object() {
    check(
        "pods",
        &[
            ("", "b::1 db::60 | a::2 db::40", "a::2 b::1 db::50"),
            ("", "a::1 | b::1; a::1 | missing", "a::1 b::1; a::1!"),
        ],
    );
    check(
        "services",
        &[
            ("", "w::60 | w::40", "w::100"),
            ("merge: min", "w::60 | w::40", "w::40"),
            ("", "w::60 | missing", "unknown"),
            ("", "w::60 | stale w::40", "w::100!"),
            ("allowPartial: true", "w::60 | missing", "w::60!"),
            ("allowPartial: true", "w::60 | w::40; w::60 | missing", "w::100; w::60!"),
        ],
    );
}

#[test]
fn a_value_follows_the_members_that_can_be_read() {
    check(
        "services",
        &[
            (
                "",
                "w::60 | w::40; w::90 | missing; w::10 | missing; w::9 | w::1",
                "w::100; w::150~; w::100~; w::10",
            ),
            ("", "w::60 | w::40; w::90 | stale w::40", "w::100; w::150~"),
            ("", "w::60 | w::40; missing | missing", "w::100; w::100~"),
            ("", "w::60 | w::40; w::60 | restarted; w::60 | denies", "w::100; w::100~; w::60"),
            // A small member's rise does not multiply a large one.
            ("", "w::1 | w::99; w::10 | missing; w::500 | missing", "w::100; w::109~; w::1k~"),
            ("", "w::0 | w::40; w::50 | missing", "w::40; w::100~"),
            ("", "w::60 v::6 | w::40 v::4; w::60 v::12 | missing", "v::10 w::100; v::20 w::100~"),
            (
                "",
                "w::60 | denies; w::30 | missing; w::90 | missing; w::30 | left-out",
                "w::60; w::60~; w::90~; w::30!",
            ),
            // FederatedHPA makes up for a member that is not Ready.
            ("", "w::60 | w::40; w::60 | lost", "w::100; w::60"),
            (
                "merge: max",
                "w::60 | w::80; w::10 | missing; w::90 | missing",
                "w::80; w::80~; w::90~",
            ),
            (
                "merge: min",
                "w::60 | w::80; w::10 | missing; w::90 | missing",
                "w::60; w::60~; w::80~",
            ),
            (
                "merge: mean",
                "w::60 | w::80; w::10 | missing; w::90 | missing",
                "w::70; w::70~; w::85~",
            ),
        ],
    );
}

#[test]
fn an_estimate_ends_only_where_that_is_asked_for() {
    let outage = "60 | 40; 60 | stale 40; 60 | stale 40; 60 | missing; 60 | missing; 60 | 5";
    check(
        "total",
        &[
            ("", outage, "100; 100~; 100~; 100~; 100~; 65"),
            ("--max-hold", outage, "100; 100~; 100~; 100~; too-long; 65"),
            ("refuseAfter: 90s", outage, "100; 100~; too-long; too-long; too-long; 65"),
            ("refuseAfter: 0s", "60 | 40; 60 | missing; 60 | lost", "100; too-long; 100~"),
            ("allowPartial: true, --max-hold", outage, "100; 100~; 100~; 100~; 60!; 65"),
        ],
    );
}

#[test]
fn external_values_merge_by_their_labels() {
    check(
        "external",
        &[
            ("", ":q=1:100 | Jobs:q=1:100", "Jobs:q=1:100"),
            ("", ":q=1:100 | :__name__=x,q=1:90", "jobs:q=1:100"),
            ("", "j:q=1:10 j:q=1:20 | j:q=2:5", "j:q=1:30 j:q=2:5"),
            ("merge: sum", "j:q=1:60 | j:q=1:40", "j:q=1:100"),
            ("", "j:pod=a,q=1:100 | j:pod=b,q=1:100", "j:pod=a,q=1:100 j:pod=b,q=1:100"),
            ("ignoreLabels: [pod]", "j:pod=a,q=1:100 j:pod=b,q=1:99 | j:pod=c,q=1:98", "j:q=1:100"),
            ("ignoreLabels: [pod], merge: sum", "j:pod=a:60 j:pod=b:60 | j:pod=c:40", "j::100"),
            // A queue that another member reads too needs no estimate, and may drain.
            ("", "j:q=1:100 | j:q=1:100; j:q=1:20 | missing", "j:q=1:100; j:q=1:20!"),
            (
                "ignoreLabels: [pod]",
                "j:pod=a:100 | j:pod=b:100; j:pod=a:100 | missing",
                "j::100; j::100!",
            ),
            ("", "j:q=1:100 | missing", "unknown"),
            (
                "",
                "j:q=1:10 | j:q=2:7; j:q=1:20 | missing",
                "j:q=1:10 j:q=2:7; j:q=1:20 jobs:q=2:14~",
            ),
            (
                "",
                "j:q=1:10 | j:q=1:10 j:q=2:7; j:q=1:20 | missing",
                "j:q=1:10 j:q=2:7; j:q=1:20 jobs:q=2:7~",
            ),
            ("merge: sum", "j:q=1:100 | j:q=1:100; j:q=1:150 | missing", "j:q=1:200; j:q=1:300~"),
            ("", "j:q=1:100; missing", "j:q=1:100; jobs:q=1:100~"),
        ],
    );
}

#[test]
fn a_pod_without_a_sample_is_never_zero_and_moves_a_total_least() {
    check(
        "total",
        &[
            ("", "200 200; 200 200 + +; 100 100 + +; 100 100 100 100", "400; 400!; 400!; 400"),
            ("", "60 40; ? 40; ? 70", "100; 100~; 140~"),
            ("", "60 40; ? 10; ? 150", "100; 70~; 300~"),
            ("", "60 40; 60 .; 60 .; 60 .; 60 .; 60 .", "100; 120~; 120~; 120~; 120~; 120~"),
            ("", "100 ? ? ?", "400~"),
            ("", "60 40; 60 -; 60 -; 60 -", "100; 60; 60; 60"),
            ("", "60 40 +; 60 40 +; 60 40 20", "150!; 150!; 120"),
            ("", "60 40 .; 30 20 .", "100!; 50!"),
            ("", "50 50; 50 50 +; 50 50 +; 50 50 +", "100; 100!; 100!; 100!"),
            ("", "50 50; 50 50 +?; 50 50 +?", "100; 100!; 150!"),
            ("", "? ?", "no-samples"),
            ("", "60 40; ? ?; ? ?; ? ?; ? ?", "100; 100~; 100~; 100~; 100~"),
            ("", "60 40; - -; - -; - -; - -; 5", "100; 100!; 100!; 100!; no-samples; 5"),
            ("", "60 40; ruled-out; 9", "100; 0!; 9"),
        ],
    );
}

#[test]
fn a_total_makes_up_for_a_lost_member_for_a_while() {
    check(
        "total",
        &[
            ("", "60 | 40; 130 | missing; 60 | missing", "100; 216667m~; 100~"),
            ("", "50 | 50; 100 | lost; 10 | lost; 100 | long-lost", "100; 200~; 100~; 100"),
            ("", "60 | 40; lost | lost", "100; 100~"),
            (
                "",
                "50 50 | ruled-out; 25 25 | two-unread; 25 25 | two-unread; 40 40 | two-unread",
                "100; 100~; 100~; 160~",
            ),
            // Half of the replicas are stranded, though they had less than half of the load.
            (
                "",
                "60 | 40; 60 | lost; 80 | lost; 100 | lost; 100 | missing",
                "100; 100~; 133333m~; 200~; 166667m~",
            ),
            (
                "",
                "60 | missing; 60 | lost; 60 | no-route; 60 | 40",
                "unknown; unknown; unknown; 100",
            ),
            ("", "60 | never-ready; 30 | never-ready", "60; 30"),
            ("", "60 | stale 40; 60 | missing", "100!; 100~"),
        ],
    );
    check("split", &[("", "50 | 50; 75 | missing; 100 | lost", "100; 150~; 100")]);
}

proptest! {
    #![proptest_config(crate::model::seeded())]

    #[test]
    fn a_total_is_never_below_what_is_read_and_does_not_fall_in_an_outage(
        steps in prop::collection::vec(("([0-9]{1,2} |[?.+-] ){0,5}1", "[0-9]{1,2}|missing|stale 7|lost|no-route"), 1..20),
    ) {
        let history: String = steps.iter().map(|(a, b)| format!("; {a} | {b}")).collect();
        let (answers, mut whole) = (answers("total", "", &format!("50 | 50{history}")), 100.0);
        for ((a, b), answer) in steps.iter().zip(answers.split("; ").skip(1)) {
            let value = answer.trim_end_matches(['!', '~']).parse::<crate::model::quantity::Quantity>().unwrap().nanos() as f64 / 1e9;
            let read: f64 = a.split(' ').chain([b.as_str()]).filter_map(|it| it.parse::<f64>().ok()).sum();
            prop_assert!(value >= read && (answer.ends_with(['!', '~']) || value == read), "{answers}");
            match b.parse::<f64>() {
                Ok(_) => whole = value,
                Err(_) => prop_assert!(value >= whole && answer.ends_with('~'), "{answers}"),
            }
        }
    }
}

#[test]
fn a_warning_says_what_was_done_with_a_pod_without_a_sample() {
    let query =
        Query { series: Series::External { metric: "m".into() }, namespace: None, pick: Pick::All };
    let config = Config::default();
    let terms = Terms { policy: config.policy(&query), object: None, max_hold: None };
    let total = Total { measure: Measure::named("m"), container: None, is_split: false };
    for (shape, done) in [
        (Shape::List, "those are left out"),
        (Shape::Total(terms, &total), "its part is estimated"),
    ] {
        let warnings = decide(shape, results("10 ?", false, 0), None).warnings;
        let cure = "if this lasts, check those pods or nodes";
        assert_eq!(warnings[0], format!("member a has samples missing (down), so {done}; {cure}"));
    }
}
