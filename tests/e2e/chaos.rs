//! Seeded random faults under continuous queries, checked against a simple model: every answer is
//! right, or carries a warning, or is an error.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fleet_metrics::model::quantity::Quantity;
use fleet_metrics::sim::{Fault, Reach, SimMember};

use crate::harness::http::Answer;
use crate::harness::server::Server;
use crate::harness::{CUSTOM, EXTERNAL, WEB_HITS, WEB_PODS, eventually, pause, shop, simulate};

const SEED: u64 = 20_261_225;
const STEPS: usize = 150;
const BASE: u64 = 200;
const MAX_AGE: Duration = Duration::from_millis(300);
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

/// Member N's value is its step times `BASE` to the power of N, so a merged number shows each member's part.
fn set_step(member: &SimMember, position: usize, step: u64) {
    let (value, mut world) = (step * BASE.pow(position as u32), member.world());
    world.set_series("shop/services/web/hits", &[("verb", "get")], value as i64);
    world.set_series("shop/backlog", &[("queue", &member.name)], value as i64);
    let pod = world.pod_mut("shop", &format!("web-{}", member.name)).unwrap();
    (pod.cpu_nanos, pod.metrics) = (value * 1_000_000_000, vec![("qps", value as i64 * 1000)]);
}

/// The step of each member that an answer shows; zero for one that is missing.
fn steps_in(answer: &Answer) -> [u64; 4] {
    let total: u64 = what_was_read(answer).unwrap_or_else(|| sum_of(answer));
    [0, 1, 2, 3].map(|position| total / BASE.pow(position) % BASE)
}

fn sum_of(answer: &Answer) -> u64 {
    answer.numbers().iter().sum::<f64>() as u64
}

/// `None` unless the answer is an estimate.
fn what_was_read(answer: &Answer) -> Option<u64> {
    let warnings: String = answer.warnings();
    let amount: &str = warnings.split_once("can be read now gives ")?.1.split('"').next()?;
    Some((amount.parse::<Quantity>().unwrap().nanos() / 1_000_000_000) as u64)
}

fn random_fault(random: &mut fastrand::Rng) -> (Fault, Reach) {
    let code: u16 = random.choice([401, 403, 410, 500, 503]).unwrap();
    let faults = [
        Fault::Refuse,
        Fault::ExpiredCertificate,
        Fault::Hang,
        Fault::Stall,
        Fault::Status(code),
        Fault::Throttle(1),
        Fault::Truncated,
        Fault::InvalidJson,
    ];
    (
        random.choice(faults).unwrap(),
        random.choice([Reach::Everything, Reach::Metrics, Reach::Index]).unwrap(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn no_answer_is_silently_wrong() {
    let members = NAMES.map(|name| simulate(name, shop(name, 1)));
    members.iter().enumerate().for_each(|(position, member)| set_step(member, position, 1));
    let server = Server::standalone(
        &members,
        "--max-age=300ms --max-stale=1s --max-hold=1s --member-timeout=300ms --cluster-api-qps=0",
    )
    .await;
    let paths = [
        WEB_HITS,
        WEB_PODS,
        &format!("{CUSTOM}/namespaces/shop/pods/*/qps?labelSelector=app%3Dweb"),
        &format!("{EXTERNAL}/namespaces/shop/backlog"),
    ];
    let is_whole = async |step: u64| {
        for path in paths {
            let probe = async || {
                Some(server.get(path).await)
                    .filter(|a| a.code == 200 && a.warnings().is_empty())
                    .map(|a| steps_in(&a))
            };
            eventually(path, Some([step; 4]), probe).await;
        }
    };
    is_whole(1).await;

    // The model: when each step had been written to every member.
    let written: RefCell<Vec<Instant>> = RefCell::new(vec![Instant::now(); 2]);
    let disturb = async {
        let mut random = fastrand::Rng::with_seed(SEED);
        for step in 2..=STEPS as u64 {
            members
                .iter()
                .enumerate()
                .for_each(|(position, member)| set_step(member, position, step));
            written.borrow_mut().push(Instant::now());
            match random.u8(..20) {
                0 => {
                    let (fault, reach) = random_fault(&mut random);
                    members[random.usize(..4)].fail(fault, reach);
                }
                1..5 => members[random.usize(..4)].recover(),
                _ => {}
            }
            pause(200).await;
        }
    };
    let (mut tally, mut last_whole) = ([0_usize; 4], [0_u64; 4]);
    let query = async {
        for (path, position) in paths.iter().zip(0..).cycle() {
            let asked = Instant::now();
            let oldest_right: u64 =
                written.borrow().iter().rposition(|at| *at + MAX_AGE <= asked).unwrap_or(1) as u64;
            let answer = server.get(path).await;
            if answer.code != 200 {
                assert_eq!(answer.brief(), "503");
                tally[2] += 1;
                continue;
            }
            let (steps, warnings) = (steps_in(&answer), answer.warnings());
            for (name, step) in NAMES.into_iter().zip(steps) {
                let is_named: bool = warnings.split([' ', ',']).any(|word| word == name);
                assert!(
                    is_named || (oldest_right..written.borrow().len() as u64).contains(&step),
                    "{path}: {steps:?} {warnings}"
                );
                assert!(
                    step > 0 || path.contains("pods") || what_was_read(&answer).is_some(),
                    "a partial number was served: {path} {steps:?}"
                );
            }
            if warnings.is_empty() {
                last_whole[position] = sum_of(&answer);
            }
            if let Some(read) = what_was_read(&answer) {
                let truth: u64 =
                    (0..4).map(|it| written.borrow().len() as u64 * BASE.pow(it)).sum();
                let range = last_whole[position].max(read)..=2 * truth;
                assert!(range.contains(&sum_of(&answer)), "{path}: {answer:?} is not in {range:?}");
                tally[3] += 1;
            }
            tally[usize::from(!warnings.is_empty())] += 1;
            pause(5).await;
        }
    };
    tokio::select! {
        () = disturb => {}
        () = query => {}
    }
    assert!(
        tally.iter().all(|count| *count > 0),
        "right, flagged, refused and estimated answers: {tally:?}"
    );
    members.iter().for_each(SimMember::recover);
    is_whole(STEPS as u64).await;
}
