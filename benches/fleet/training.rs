//! A little of everything that the server often does, from which a release build learns what to optimize.

use crate::layout::{Layout, Probe, STANDARD, Work};
use crate::load::{Pace, drive};
use crate::subject::Subject;
use crate::totals::as_total;

const LAYOUT: Layout = Layout { members: 15, namespaces: 100, ..STANDARD };
const WINDOW: std::time::Duration = std::time::Duration::from_secs(8);

pub async fn run() {
    let fleet = LAYOUT.start().await;
    fleet.members.iter().step_by(3).for_each(|member| member.world().compresses = false);
    // Refreshes keep their weight beside queries that come this fast.
    let subject =
        Subject::start(&fleet, None, "--max-age=1s --member-timeout=10s --cluster-api-qps=1000")
            .await;
    let [usage, custom]: [Vec<Probe>; 2] = [Work::Usage, Work::Custom].map(|it| LAYOUT.probes(it));
    let totals: Vec<Probe> = usage.iter().cloned().map(as_total).collect();
    for probes in [usage, custom, totals, vec![LAYOUT.whole_list()]] {
        let in_both =
            |probe: Probe| [true, false].map(|is_json| Probe { is_json, ..probe.clone() });
        let probes: Vec<Probe> = probes.into_iter().flat_map(in_both).collect();
        for pace in [Pace::Autoscaler, Pace::FlatOut] {
            let load = drive(&probes, pace, async |probe| {
                let answer = subject.ask(probe).await;
                assert_eq!(answer.code, 200, "{}: {}", probe.path, answer.text());
            });
            let _ = tokio::time::timeout(WINDOW, load).await;
        }
    }
}
