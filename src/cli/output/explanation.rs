//! Asks the server how an answer came about, and puts that into words.

use anyhow::Context;
use serde::Deserialize;

use super::naming::Names;
use super::plot::{clock, plot};
use super::sheet::{Cell, Sheet, word};
use crate::cli::backend::{ApiAnswer, Destination};
use crate::model::sum::readable;
use crate::model::text::printable;
use crate::query::steps::{MemberRow, Step, Verdict};
use crate::server::{AnswerState, Explanation, Point};

/// More members than this that are absent for one reason share a row.
const LISTED_ABSENT: usize = 5;
const LISTED_ITEMS: usize = 10;
const LISTED_ANSWERS: usize = 10;

pub enum Explained {
    Ours(Explanation),
    /// An error from before the members were asked, or another server's answer.
    Other(ApiAnswer),
}

pub async fn ask(server: &Destination, path: &str) -> anyhow::Result<Explained> {
    let separator: char = if path.contains('?') { '&' } else { '?' };
    let fetched: ApiAnswer = server.fetch(&format!("{path}{separator}explain=true")).await?;
    if fetched.body["kind"] != "Explanation" {
        return Ok(Explained::Other(fetched));
    }
    Ok(Explained::Ours(Explanation::deserialize(&fetched.body).context("the answer is malformed")?))
}

pub fn describe(explanation: &Explanation, names: &Names) -> String {
    let Explanation { answer, steps, shows_every_member, .. } = explanation;
    let mut lines: Vec<String> = Vec::new();
    for step in steps {
        let rule: String = match (&step.rule, step.allows_partial) {
            (Some(rule), true) => format!("rule {rule:?}, which allows partial values"),
            (Some(rule), false) => format!("rule {rule:?}"),
            (None, _) => "no rule".to_owned(),
        };
        lines.push(members(step, names).table());
        for row in &step.members {
            let Some(estimate) = &row.estimate else { continue };
            let why: String = match &row.estimated_since {
                Some(since) => format!("unknown since {since}"),
                None => "with its pods that have no usable sample".to_owned(),
            };
            let name: &str = names.shown(&row.name);
            lines.push(printable(
                &format!("Estimate: {name} counts for {}, {why}", readable(estimate)),
                600,
            ));
        }
        lines.push(printable(&format!("Merge:   {} ({}; {rule})", step.merge, step.subject), 600));
    }
    let outcome: String = match (&answer.error, answer.value.as_deref().unwrap_or_default()) {
        (Some(error), _) => format!("{} {error}", answer.code),
        (None, value) if answer.count == 1 => readable(value),
        (None, value) => format!("{} items, together {}", answer.count, readable(value)),
    };
    lines.push(format!("Answer:  {}", printable(&outcome, 2_000)));
    if answer.count > 1 {
        let items = answer.items.iter().take(LISTED_ITEMS);
        lines.extend(items.map(|(name, value)| {
            format!("  {}", printable(&format!("{name}  {}", readable(value)), 400))
        }));
        lines.extend((answer.count > LISTED_ITEMS).then(|| "  ...".to_owned()));
    }
    lines.extend(answer.warnings.iter().map(|it| format!("Warning: {}", printable(it, 2_000))));
    if !shows_every_member {
        lines.push(
            "Members without a share are shown only to those who may list clusters.".to_owned(),
        );
    }
    lines.join("\n")
}

fn members(step: &Step, names: &Names) -> Sheet {
    let is_plain = |it: &&MemberRow| it.verdict == Verdict::Absent && !it.is_troubled;
    let mut rows: Vec<Vec<Cell>> = Vec::new();
    let mut folded: Vec<&Option<String>> = Vec::new();
    for account in &step.members {
        let alike = step.members.iter().filter(is_plain).filter(|it| it.reason == account.reason);
        let name: String = match if is_plain(&account) { alike.count() } else { 0 } {
            ..=LISTED_ABSENT => names.shown(&account.name).to_owned(),
            _ if folded.contains(&&account.reason) => continue,
            count => {
                folded.push(&account.reason);
                format!("({count} members)")
            }
        };
        let text = |part: &Option<String>| Cell::text(part.as_deref().unwrap_or_default());
        rows.push(vec![
            Cell::text(&name),
            Cell::text(&word(account.verdict)),
            text(&account.value.as_deref().map(readable)),
            Cell::count(account.items),
            account.age_seconds.map_or(Cell::Unknown, |age| Cell::Amount(age as i128, "s")),
            text(&account.source),
            Cell::Text(account.reason.clone().unwrap_or_default()),
        ]);
    }
    Sheet { headers: vec!["MEMBER", "SHARE", "VALUE", "ITEMS", "AGE", "SOURCE", "REASON"], rows }
}

pub fn describe_history(points: &[Point]) -> String {
    if points.is_empty() {
        return "The replica that answered remembers no answer to this query from that time."
            .to_owned();
    }
    let row = |point: &Point| {
        let value: String = match point.state {
            AnswerState::Refused => String::new(),
            _ if point.memory == 0.0 => point.value.to_string(),
            _ => format!("{:.0}m {:.0}Mi", point.value * 1e3, point.memory / (1 << 20) as f32),
        };
        let state: String = word(point.state);
        [clock(point.time), state, value, point.items.to_string()].map(|it| Cell::text(&it)).into()
    };
    let rows: Vec<Vec<Cell>> = notable(points).into_iter().map(row).collect();
    let sheet = Sheet { headers: vec!["TIME", "ANSWER", "SUM", "ITEMS"], rows };
    format!("{}\n* whole   ! flagged   x refused\n\n{}", plot(points), sheet.table())
}

/// The last few, and each earlier one whose state or value is news.
fn notable(points: &[Point]) -> Vec<&Point> {
    let mut listed: Vec<&Point> = Vec::new();
    for (position, point) in points.iter().enumerate() {
        let is_news = |last: &&Point| {
            let has_moved = |now: f32, then: f32| (now - then).abs() > then.abs() / 10.0;
            last.state != point.state
                || has_moved(point.value, last.value)
                || has_moved(point.memory, last.memory)
        };
        if position + LISTED_ANSWERS >= points.len() || listed.last().is_none_or(is_news) {
            listed.push(point);
        }
    }
    listed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dip_that_is_plotted_is_listed() {
        let point = |time: u32| {
            let value = if time == 7 { 40.0 } else { 100.0 + (time % 3) as f32 };
            Point { time, state: AnswerState::Whole, items: 1, value, memory: 0.0 }
        };
        let points: Vec<Point> = (0..40).map(point).collect();
        assert_eq!(
            notable(&points).iter().map(|it| it.time).take(4).collect::<Vec<_>>(),
            [0, 7, 8, 30]
        );
    }
}
