//! Smaller fleets, and members that do not compress their replies, at the autoscalers' pace.

use crate::layout::{Fleet, Layout, Probe, STANDARD, Work};
use crate::load::{Measured, Pace, Report, measure, median};
use crate::subject::Subject;

/// How the members reply during one window.
struct Replies {
    name: &'static str,
    are_compressed: bool,
    warm_up_seconds: u64,
}

/// They follow each other on one server, so the first has to outlast its cold start.
const REPLIES: [Replies; 2] = [
    Replies { name: "gzip", are_compressed: true, warm_up_seconds: 30 },
    Replies { name: "plain", are_compressed: false, warm_up_seconds: 15 },
];

pub async fn run(peer: Option<&str>, runs: usize) {
    for members in [3, 30, STANDARD.members] {
        let namespaces: usize = STANDARD.namespaces * members / STANDARD.members;
        let fleet: Fleet = Layout { members, namespaces, ..STANDARD }.start().await;
        let (mut report, mut measured): (Report, [[Vec<Measured>; 2]; 2]) = Default::default();
        // The two take turns, so that a noisy stretch does not fall on one alone.
        for run in 1..=runs {
            for (binary, own) in [None].into_iter().chain(peer.map(Some)).zip(&mut measured) {
                let subject: Subject = take_turn(&fleet, binary, own).await;
                if run == runs {
                    show(&mut report, &subject, members, own);
                }
            }
        }
    }
}

/// Starts a server, and adds one window to the list of each kind of reply.
async fn take_turn(fleet: &Fleet, peer: Option<&str>, measured: &mut [Vec<Measured>]) -> Subject {
    set_replies(fleet, &REPLIES[0]);
    let subject = Subject::start(fleet, peer, "").await;
    let probes: Vec<Probe> = fleet.layout.probes_as(Work::Usage, true);
    // Five rounds of refreshes are three of the autoscalers.
    let window: u64 = if subject.is_ours { 45 } else { 15 };
    for (replies, all) in REPLIES.iter().zip(measured) {
        set_replies(fleet, replies);
        let seconds: [u64; 2] = [replies.warm_up_seconds, window];
        all.push(measure(fleet, &subject, &probes, Pace::Autoscaler, seconds).await);
    }
    subject
}

fn set_replies(fleet: &Fleet, replies: &Replies) {
    fleet.members.iter().for_each(|member| member.world().compresses = replies.are_compressed);
}

fn show(report: &mut Report, subject: &Subject, members: usize, measured: &[Vec<Measured>]) {
    for (replies, runs) in REPLIES.iter().zip(measured) {
        let name: String = format!("{members} members, {}", replies.name);
        let cpu: f64 = median(runs, |it| it.cpu_ms_per_query);
        report.add(subject, &format!("{name}: CPU for a query (ms)"), cpu);
        let each: Vec<f64> = runs.iter().map(|it| it.cpu_ms_per_query).collect();
        println!("      in each run: {each:.3?}");
        report.add(subject, &format!("{name}: peak memory (MiB)"), median(runs, |it| it.peak_mib));
    }
}
