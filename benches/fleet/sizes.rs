//! Smaller fleets, and members that do not compress their replies, at the autoscalers' pace.

use crate::layout::{Fleet, Layout, Probe, STANDARD, Work};
use crate::load::{Measured, Pace, Report, measure, median};
use crate::subject::Subject;

const REPLIES: [&str; 2] = ["gzip", "plain"];

pub async fn run(peer: Option<&str>, runs: usize) {
    for members in [3, 30, STANDARD.members] {
        let namespaces: usize = STANDARD.namespaces * members / STANDARD.members;
        let fleet: Fleet = Layout { members, namespaces, ..STANDARD }.start().await;
        let (mut report, mut measured): (Report, [[Vec<Measured>; 2]; 2]) = Default::default();
        // The two take turns, so that a noisy stretch does not fall on one alone.
        for run in 1..=runs {
            for (binary, own) in [None].into_iter().chain(peer.map(Some)).zip(&mut measured) {
                let subject = Subject::start(&fleet, binary, "").await;
                for (replies, all) in REPLIES.into_iter().zip(own) {
                    all.push(measure_with(&fleet, &subject, replies == "gzip").await);
                    if run == runs {
                        show(&mut report, &subject, &format!("{members} members, {replies}"), all);
                    }
                }
                set_compression(&fleet, true);
            }
        }
    }
}

fn set_compression(fleet: &Fleet, compresses: bool) {
    fleet.members.iter().for_each(|member| member.world().compresses = compresses);
}

async fn measure_with(fleet: &Fleet, subject: &Subject, compresses: bool) -> Measured {
    set_compression(fleet, compresses);
    let as_json = |probe: Probe| Probe { is_json: true, ..probe };
    let probes: Vec<Probe> = fleet.layout.probes(Work::Usage).into_iter().map(as_json).collect();
    // The first window of a server follows its cold start.
    let warm_up: u64 = if compresses { 30 } else { 15 };
    // Five rounds of refreshes are three of the autoscalers.
    let window: u64 = if subject.is_ours { 45 } else { 15 };
    measure(fleet, subject, &probes, Pace::Autoscaler, [warm_up, window]).await
}

fn show(report: &mut Report, subject: &Subject, name: &str, runs: &[Measured]) {
    let cpu: f64 = median(runs, |it| it.cpu_ms_per_query);
    report.add(subject, &format!("{name}: CPU for a query (ms)"), cpu);
    let each: Vec<f64> = runs.iter().map(|it| it.cpu_ms_per_query).collect();
    println!("      in each run: {each:.3?}");
    report.add(subject, &format!("{name}: peak memory (MiB)"), median(runs, |it| it.peak_mib));
}
