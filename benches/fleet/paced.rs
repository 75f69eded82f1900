//! The standard fleet at its real pace: each of 6,800 autoscalers asks every 15 seconds.

use crate::floor;
use crate::layout::{Fleet, Probe, STANDARD, Work};
use crate::load::{Measured, Pace, Report, measure, median};
use crate::subject::Subject;

/// Each work's encodings follow each other on one server, which starts cold.
const WORKS: [(Work, [&str; 2]); 2] = [
    (Work::Usage, ["CPU as JSON", "CPU as protobuf"]),
    (Work::Custom, ["custom as JSON", "custom as protobuf"]),
];

/// Six rounds of refreshes, and about one of discovery and two of renewed watches.
const WINDOW_SECONDS: u64 = 54;

type Figure = (&'static str, fn(&Measured) -> f64);

const FIGURES: [Figure; 7] = [
    ("CPU for a query (ms)", |it| it.cpu_ms_per_query),
    ("p99 (ms)", |it| it.p99_ms),
    ("queries a second", |it| it.per_second),
    ("requests to members for a query", |it| it.requests_per_query),
    ("bytes from members for a query", |it| it.bytes_per_query),
    ("peak memory (MiB)", |it| it.peak_mib),
    ("flagged answers from cold", |it| it.flagged_in_warm_up as f64),
];

pub async fn run(peer: Option<&str>, runs: usize) {
    let (fleet, mut report): (Fleet, Report) = (STANDARD.start().await, Report::default());
    let mut show = |subject: &Subject, name: &str, measured: &[Measured], figures: &[Figure]| {
        for (figure, read) in figures {
            report.add(subject, &format!("{name}: {figure}"), median(measured, *read));
        }
    };
    for (work, names) in WORKS {
        let (mut measured, mut last): ([Vec<Measured>; 2], Option<Subject>) = Default::default();
        for _ in 0..runs {
            drop(last.take());
            let ours = last.insert(Subject::start(&fleet, None, "").await);
            for (at, warm_up) in [(0, 30), (1, 0)] {
                let mut probes: Vec<Probe> = STANDARD.probes_as(work, at == 0);
                // Goes on where the last window ended, three fifths into a round.
                probes.rotate_left(at * 6_800 * 3 / 5);
                measured[at].push(
                    measure(&fleet, ours, &probes, Pace::Autoscaler, [warm_up, WINDOW_SECONDS])
                        .await,
                );
            }
        }
        let (ours, mut floors) = (last.unwrap(), Vec::new());
        for (at, name) in names.into_iter().enumerate() {
            show(&ours, name, &measured[at], &FIGURES);
            let probe: Probe = STANDARD.probes_as(work, at == 0).swap_remove(0);
            floors.push((floor::start(&fleet, &ours, &probe).await, vec![probe; 6_800], name));
        }
        drop(ours);
        for (floor, probes, name) in floors {
            let mut measured: Vec<Measured> = Vec::new();
            for _ in 0..runs {
                measured.push(measure(&fleet, &floor, &probes, Pace::Autoscaler, [0, 5]).await);
            }
            show(&floor, &format!("floor, {name}"), &measured, &FIGURES[..2]);
        }
    }
    if peer.is_some() {
        let peer = Subject::start(&fleet, peer, "").await;
        for ((work, names), at) in WORKS.into_iter().flat_map(|work| [(work, 0), (work, 1)]) {
            let probes: Vec<Probe> = STANDARD.probes_as(work, at == 0);
            let mut measured: Vec<Measured> = Vec::new();
            for _ in 0..runs {
                measured.push(measure(&fleet, &peer, &probes, Pace::Autoscaler, [3, 10]).await);
            }
            show(&peer, names[at], &measured, &FIGURES[..6]);
        }
    }
}
