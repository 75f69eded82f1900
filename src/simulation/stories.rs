//! Single faults, each with the answers that it should bring.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::plant::{Ailment, Gauge, Plant, ask};
use super::replica::{ControlPlane, Replica, simulate};
use crate::member::context::Settings;

const CPU: Gauge = Gauge::Total("cpu");
const GAUGES: [Gauge; 4] = [CPU, Gauge::Total("qps"), Gauge::ServiceSum, Gauge::External];

/// Two members with four pods each, under a load of 400.
fn tell(story: impl AsyncFnOnce(Arc<Mutex<Plant>>, Arc<ControlPlane>)) {
    simulate(0, Duration::ZERO, async {
        let (plant, control_plane) = Plant::start(&[1, 1], 8, 400.0);
        story(plant, control_plane).await;
    });
}

async fn start(control_plane: &Arc<ControlPlane>) -> Replica {
    control_plane.start(Settings::USUAL, "", true).await
}

async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

/// An answer with a warning ends in `!`.
async fn read(replica: &Replica, gauge: Gauge) -> String {
    match ask(&replica.fleet, gauge).await {
        Ok(it) => format!("{:.0}{}", it.value, if it.warnings.is_empty() { "" } else { "!" }),
        Err(_) => "refused".to_owned(),
    }
}

async fn read_all(replica: &Replica) -> Vec<String> {
    futures_util::future::join_all(GAUGES.map(|gauge| read(replica, gauge))).await
}

#[test]
fn a_rebuilt_member_is_listed_anew() {
    for is_noticed in [true, false] {
        tell(async |plant, control_plane| {
            let replica = start(&control_plane).await;
            assert_eq!(read_all(&replica).await, ["400"; 4]);
            plant.lock().rebuild(1, is_noticed);
            plant.lock().step();
            // A watch that says nothing is found out when it ends.
            for _ in 0..if is_noticed { 2 } else { 20 } {
                pass(30).await;
                plant.lock().step();
            }
            assert_eq!(read_all(&replica).await, ["400"; 4], "{is_noticed}");
        });
    }
}

#[test]
fn a_standby_and_a_new_replica_answer_as_the_busy_one() {
    for ailment in [Ailment::MetricsFail, Ailment::MetricsHang, Ailment::CutOff] {
        tell(async |plant, control_plane| {
            let (busy, standby) = (start(&control_plane).await, start(&control_plane).await);
            assert_eq!(read_all(&busy).await, ["400"; 4]);
            plant.lock().afflict(1, ailment);
            plant.lock().load = 600.0;
            pass(15).await;
            assert_eq!(read_all(&busy).await, ["600!"; 4], "{ailment:?}");
            pass(10).await;
            drop(busy);
            plant.lock().load = 800.0;
            assert_eq!(read_all(&standby).await, ["800!"; 4], "{ailment:?}");
            assert_eq!(read_all(&start(&control_plane).await).await, ["800!"; 4], "{ailment:?}");
            let alone = control_plane.start(Settings::USUAL, "", false).await;
            assert_eq!(read_all(&alone).await[..2], ["refused"; 2], "{ailment:?}");
        });
    }
}

#[test]
fn a_member_that_was_never_ready_holds_up_nothing() {
    tell(async |plant, control_plane| {
        plant.lock().afflict(1, Ailment::Lost);
        control_plane.set_ready(1, false);
        for _ in 0..2 {
            let replica = start(&control_plane).await;
            assert_eq!(read_all(&replica).await, ["400"; 4]);
            replica.stop().await;
        }
    });
}

#[test]
fn only_totals_make_up_for_a_member_that_is_not_ready_and_not_for_good() {
    tell(async |plant, control_plane| {
        let first = start(&control_plane).await;
        assert_eq!(read_all(&first).await, ["400"; 4]);
        plant.lock().afflict(1, Ailment::Lost);
        control_plane.set_ready(1, false);
        pass(15).await;
        assert_eq!(read_all(&first).await, ["800!", "800!", "400", "400"]);
        first.stop().await;
        pass(800).await;
        let second = start(&control_plane).await;
        assert_eq!(read_all(&second).await, ["800!", "800!", "400", "400"]);
        pass(100).await;
        assert_eq!(read_all(&second).await, ["400"; 4]);
    });
}

#[test]
fn pods_that_cannot_be_scraped_count_on_old_and_new_replicas() {
    tell(async |plant, control_plane| {
        let old = start(&control_plane).await;
        assert_eq!(read(&old, Gauge::Total("qps")).await, "400");
        (0..2).for_each(|member| plant.lock().afflict(member, Ailment::ScrapesFail(3)));
        for _ in 0..40 {
            pass(15).await;
            assert_eq!(read(&old, Gauge::Total("qps")).await, "400!");
        }
        let new = control_plane.start(Settings::USUAL, "", false).await;
        assert_eq!(read(&new, Gauge::Total("qps")).await, "400!");
    });
}

#[test]
fn rules_end_an_estimate_or_leave_a_member_out() {
    for (rule, expected) in [
        ("", ["400", "400!", "400!"]),
        ("{metric: '*', refuseAfter: 2m}", ["400", "400!", "refused"]),
        ("{metric: '*', members: [a]}", ["200"; 3]),
    ] {
        tell(async |plant, control_plane| {
            let mut replica = control_plane.start(Settings::USUAL, rule, true).await;
            for expected in expected {
                assert_eq!(read_all(&replica).await, [expected; 4], "{rule}");
                plant.lock().afflict(1, Ailment::MetricsFail);
                pass(130).await;
                // A restart does not set the clock back.
                replica.stop().await;
                replica = control_plane.start(Settings::USUAL, rule, true).await;
            }
        });
    }
}

#[test]
fn the_checkpoint_is_written_soon_after_news_and_otherwise_seldom() {
    tell(async |plant, control_plane| {
        let replica = start(&control_plane).await;
        let writes_in = async |seconds: u64, growth: f64| {
            let (before, end) =
                (control_plane.writes.lock().len(), Instant::now() + Duration::from_secs(seconds));
            while Instant::now() < end {
                plant.lock().load *= growth;
                read_all(&replica).await;
                sleep(Duration::from_secs(15).min(end - Instant::now())).await;
            }
            control_plane.writes.lock().len() - before
        };
        assert_eq!(writes_in(10, 1.0).await, 1);
        writes_in(60, 1.0).await;
        assert_eq!(writes_in(600, 1.001).await, 0);
        assert_eq!(writes_in(600, 1.1).await, 10);
        writes_in(90, 1.0).await;
        plant.lock().afflict(1, Ailment::MetricsFail);
        pass(11).await;
        assert!(writes_in(10, 1.0).await >= 1);
    });
}
