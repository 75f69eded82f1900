//! A query's recent answers as a small plot.

use crate::server::{AnswerState, Point};

const WIDTH: usize = 60;
const HEIGHT: usize = 6;

pub fn clock(time: u32) -> String {
    let moment = jiff::Timestamp::from_second(time.into()).unwrap_or_default();
    moment.strftime("%m-%d %H:%M:%SZ").to_string()
}

/// `*` is a whole answer, `!` a flagged one, and `x`, below the axis, a refusal.
pub fn plot(points: &[Point]) -> String {
    let (Some(first), Some(last)) = (points.first(), points.last()) else { return String::new() };
    let values = || points.iter().filter(|it| it.state != AnswerState::Refused).map(|it| it.value);
    let (low, high) = (values().fold(0.0, f32::min), values().fold(0.0, f32::max));
    let span: u64 = last.time.saturating_sub(first.time).max(1).into();
    let column = |time: u32| {
        (u64::from(time.saturating_sub(first.time)).min(span) * (WIDTH as u64 - 1) / span) as usize
    };
    let mut grid: [[u8; WIDTH]; HEIGHT + 1] = [[b' '; WIDTH]; HEIGHT + 1];
    grid[HEIGHT] = [b'-'; WIDTH];
    for (position, point) in points.iter().enumerate() {
        let level = ((high - point.value) / (high - low) * (HEIGHT - 1) as f32).round() as usize;
        let (row, mark): (usize, u8) = match point.state {
            AnswerState::Whole => (level.min(HEIGHT - 1), b'*'),
            AnswerState::Flagged => (level.min(HEIGHT - 1), b'!'),
            AnswerState::Refused => (HEIGHT, b'x'),
        };
        // An answer stands until the next one.
        let start: usize = column(point.time);
        let end: usize = points.get(position + 1).map_or(0, |next| column(next.time));
        grid[row][start..end.max(start + 1)].fill(mark);
    }
    let label = |row: usize| match row {
        0 => high.to_string(),
        _ if row == HEIGHT - 1 => low.to_string(),
        _ => String::new(),
    };
    let indent: usize = label(0).len().max(label(HEIGHT - 1).len());
    let line = |(row, cells): (usize, &[u8; WIDTH])| {
        format!("{:>indent$} |{}", label(row), String::from_utf8_lossy(cells).trim_end())
    };
    let (from, to) = (clock(first.time), clock(last.time));
    let times: String = format!("{:indent$}  {from}{to:>rest$}", "", rest = WIDTH - from.len());
    grid.iter().enumerate().map(line).chain([times]).collect::<Vec<String>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_stands_at_its_level_until_the_next() {
        let point = |time, state, value| Point { time, state, items: 1, value, memory: 0.0 };
        let drawn = plot(&[
            point(0, AnswerState::Whole, 100.0),
            point(20, AnswerState::Flagged, 40.0),
            point(40, AnswerState::Refused, 0.0),
            point(59, AnswerState::Whole, 0.0),
        ]);
        let lines: Vec<&str> = drawn.lines().collect();
        assert_eq!(lines[0], format!("100 |{}", "*".repeat(20)));
        assert_eq!(lines[3], format!("    |{}{}", " ".repeat(20), "!".repeat(20)));
        assert_eq!(lines[5], format!("  0 |{}*", " ".repeat(59)));
        assert_eq!(lines[6], format!("    |{}{}-", "-".repeat(40), "x".repeat(19)));
        assert!(
            plot(&[point(9, AnswerState::Whole, f32::MAX), point(1, AnswerState::Whole, f32::MIN)])
                .contains('*')
        );
    }
}
