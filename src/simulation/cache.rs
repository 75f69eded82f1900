//! Checks each answer, and the requests that members get, through churn and faults.
//!
//! `SEED=7 cargo test --lib every_answer -- --nocapture` repeats one run.

mod cluster;
mod model;
mod run;
mod script;

use cluster::{Habit, Trouble};
use run::{Transcript, play};
use script::{Script, ScriptStep, all_pods, pods, service};

fn check(seed: u64) -> Transcript {
    let script = Script::random(seed);
    let history = play(&script);
    if let Err(complaint) = model::check(&script, &history) {
        panic!("seed {seed}: {complaint}\n\n{script}\n{history}\nseed {seed}: {complaint}");
    }
    history
}

#[test]
fn every_answer_is_right_or_rightly_flagged() {
    let kinds = super::for_each_seed(1_000, |seed| {
        check(seed).answers.iter().map(|it| it.kind()).collect::<Vec<_>>()
    });
    for kind in ["whole", "flagged", "estimated", "refused", "not found"] {
        let count: usize = kinds.iter().flatten().filter(|own| **own == kind).count();
        assert!(count > 500 || kinds.len() == 1, "only {count} answers were {kind}");
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    assert!((0..5).all(|seed| check(seed).to_string() == check(seed).to_string()));
}

/// The requests that member `a` got from the second `from` until the last ask, as the number of narrow and wide ones.
fn requests(script: &Script, from: u64) -> (usize, usize) {
    let history = play(script);
    model::check(script, &history).unwrap_or_else(|complaint| panic!("{complaint}\n{history}"));
    let span = from * 1000..=history.answers.last().unwrap().ended;
    let own = history.requests.iter().filter(|it| it.member == 0 && span.contains(&it.sent));
    let (wide, narrow): (Vec<_>, Vec<_>) = own.partition(|request| request.is_wide);
    (narrow.len(), wide.len())
}

#[test]
fn a_query_that_is_asked_once_costs_one_request() {
    for query in [pods(false, 0), pods(true, 0), service(0)] {
        assert_eq!(requests(&Script::calm().with(1_000, ScriptStep::Ask(query)), 0), (1, 0));
    }
}

#[test]
fn a_lone_autoscaler_costs_one_request_an_ask_and_does_not_wait() {
    let script = Script::calm().repeating(pods(true, 0), 0, 15_000, 150_000);
    let history = play(&script);
    assert!(history.answers[2..].iter().all(|answer| answer.ended == answer.asked), "{history}");
    assert_eq!(
        history.requests.iter().filter(|it| it.member == 0 && it.sent < 136_000).count(),
        10
    );
}

#[test]
fn no_narrow_fetch_goes_on_beside_the_wide_one() {
    for (is_custom, spacing) in [(false, 0), (false, 3_000), (true, 0), (true, 700), (true, 3_000)]
    {
        let script = (0..5).fold(Script::calm(), |script, app| {
            script.repeating(pods(is_custom, app), app as u64 * spacing, 15_000, 150_000)
        });
        let (narrow, wide) = requests(&script, 16);
        assert!(narrow == 0 && (8..=16).contains(&wide), "{spacing}: {narrow} and {wide}");
    }
}

#[test]
fn a_useless_wide_fetch_is_tried_ever_less_often() {
    for habit in [Habit::Empty, Habit::NoSeries, Habit::Hangs, Habit::Refuses(500)] {
        let mut script = (0..5).fold(Script::calm(), |script, app| {
            script.repeating(pods(true, app), app as u64 * 3_000, 15_000, 300_000)
        });
        script.members[0].habit = habit;
        let (narrow, wide) = requests(&script, 120);
        assert!(narrow <= 5 * 12 && wide <= 4, "{habit:?}: {narrow} and {wide}");
    }
}

#[test]
fn an_api_that_is_down_gets_one_probe_a_second() {
    let script = (0..300).fold(Script::calm(), |script, number| {
        script.repeating(service(number), number as u64 * 50, 15_000, 90_000)
    });
    let (probes, _) =
        requests(&script.with(30_000, ScriptStep::Fail(0, Some(Trouble::Status(503)))), 31);
    assert!((55..=62).contains(&probes), "{probes}");
}

#[test]
fn queued_requests_stay_back_after_a_429() {
    let crowd = (0..200)
        .fold(Script::calm(), |script, it| script.with(1_000, ScriptStep::Ask(service(it))));
    let script = crowd
        .with(0, ScriptStep::Fail(0, Some(Trouble::Throttles(10))))
        .with(1_000, ScriptStep::Crowd);
    assert_eq!(requests(&script, 0), (script.settings.burst as usize, 0));
}

#[test]
fn callers_of_one_query_do_not_keep_each_other_busy() {
    for query in [all_pods(), pods(false, 0), pods(true, 0), service(0)] {
        for fault in [None, Some(Trouble::Slow), Some(Trouble::Hangs), Some(Trouble::Status(503))] {
            let mut script = Script::calm().with(0, ScriptStep::Fail(0, fault));
            script.poll_time = std::time::Duration::from_nanos(1);
            for first in [1_000, 1_000, 1_000, 1_005, 1_010] {
                script = script.repeating(query.clone(), first, 15_000, 40_000);
            }
            let answers = play(&script).answers;
            let expected = if fault.is_none() { "whole" } else { answers[0].kind() };
            assert!(answers[..5].iter().all(|it| it.kind() == expected), "{query:?} {fault:?}");
        }
    }
}
