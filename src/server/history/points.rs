//! The recent answers to one query, in little room.

use serde::{Deserialize, Serialize};

const MAX_POINTS: usize = 64;
/// The newest answers are never thinned out.
const KEPT_POINTS: usize = 16;
const LONGEST_SECONDS: u32 = 24 * 3600;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum AnswerState {
    Whole,
    Flagged,
    Refused,
}

/// One answer, with the sum of its items to about seven digits.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Point {
    /// In Unix seconds.
    pub time: u32,
    pub state: AnswerState,
    pub items: u16,
    pub value: f32,
    /// In bytes; zero unless the items are pods or nodes.
    pub memory: f32,
}

/// The oldest first.
#[derive(Clone, Debug, Default)]
pub struct Points(pub Vec<Point>);

impl Points {
    pub const MAX_BYTES: usize = MAX_POINTS * size_of::<Point>();

    pub fn add(&mut self, point: Point) {
        let points: &mut Vec<Point> = &mut self.0;
        points.pop_if(|last| *last == point);
        if points.len() == MAX_POINTS {
            let is_old: bool = points[0].time.saturating_add(LONGEST_SECONDS) < point.time;
            points.remove(if is_old { 0 } else { least_telling(points) });
        }
        points.push(point);
    }
}

/// The point whose loss changes a plot least, so that peaks and changes of state stay longest.
fn least_telling(points: &[Point]) -> usize {
    let worth = |at: &usize| {
        let [before, own, after] = [points[at - 1], points[*at], points[at + 1]];
        let [first, second] = [own, after].map(|it| it.time.saturating_sub(before.time) as f32);
        // The area of the triangle that the three make, for amounts of any size.
        let area = |read: fn(Point) -> f32| {
            let [a, b, c] = [before, own, after].map(read);
            ((b - a) * second - (c - a) * first).abs() / (a.abs() + b.abs() + c.abs()).max(1e-30)
        };
        (own.state != before.state, area(|it| it.value) + area(|it| it.memory), second)
    };
    let candidates = (1..points.len() - KEPT_POINTS).map(|at| (worth(&at), at));
    let least = candidates.reduce(|best, next| if next.0 < best.0 { next } else { best });
    least.map_or(0, |(_, at)| at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_and_an_outage_outlast_a_night_of_noise() {
        for seed in 0..20 {
            let (mut random, mut history) = (fastrand::Rng::with_seed(seed), Points::default());
            let (peak, outage) = (random.u32(1..500), random.u32(600..900));
            for ask in 0..2_000 {
                let state = if ask == outage { AnswerState::Refused } else { AnswerState::Whole };
                let value = if ask == peak { 900.0 } else { 100.0 + random.f32() };
                history.add(Point { time: ask * 15, state, items: 1, value, memory: 0.0 });
            }
            let Points(points) = history;
            assert!(points.len() <= MAX_POINTS && points.is_sorted_by_key(|it| it.time));
            assert!(points.iter().any(|it| it.value == 900.0), "seed {seed}");
            assert!(points.iter().any(|it| it.state == AnswerState::Refused), "seed {seed}");
            assert_eq!(points[MAX_POINTS - KEPT_POINTS].time, (2_000 - KEPT_POINTS as u32) * 15);
        }
    }
}
