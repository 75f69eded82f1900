//! Smaller fleets, and members that do not compress their replies, at the autoscalers' pace.

use crate::layout::{Layout, Probe, STANDARD, Work};
use crate::load::{Pace, Report, measure};
use crate::subject::Subject;

pub async fn run(peer: Option<&str>) {
    let mut report = Report::default();
    for members in [3, 30, STANDARD.members] {
        let layout = Layout {
            members,
            namespaces: STANDARD.namespaces * members / STANDARD.members,
            ..STANDARD
        };
        let fleet = layout.start().await;
        let as_json = |probe: Probe| Probe { is_json: true, ..probe };
        let probes: Vec<Probe> = layout.probes(Work::Usage).into_iter().map(as_json).collect();
        for binary in [None].into_iter().chain(peer.map(Some)) {
            let subject = Subject::start(&fleet, binary, "").await;
            for (compresses, name, warm_up) in [(true, "gzip", 30), (false, "plain", 15)] {
                fleet.members.iter().for_each(|member| member.world().compresses = compresses);
                // Five rounds of refreshes are three of the autoscalers.
                let window: u64 = if subject.is_ours { 45 } else { 15 };
                let measured =
                    measure(&fleet, &subject, &probes, Pace::Autoscaler, [warm_up, window]).await;
                for (figure, value) in [
                    ("CPU for a query (ms)", measured.cpu_ms_per_query),
                    ("peak memory (MiB)", measured.peak_mib),
                ] {
                    report.add(&subject, &format!("{members} members, {name}: {figure}"), value);
                }
            }
            fleet.members.iter().for_each(|member| member.world().compresses = true);
        }
    }
}
