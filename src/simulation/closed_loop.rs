//! An autoscaler on our answers, through steps in load, outages, restarts and failovers. It is judged
//! by the replicas that come of it.
//!
//! `SEED=7 cargo test --lib closed_loop -- --nocapture` repeats one run.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::plant::{Ailment, Gauge, Plant, ask, ask_split};
use super::replica::{Replica, simulate};
use crate::autoscaler::arithmetic::{PodsMetric, for_average_value};
use crate::autoscaler::stabilizer::{STABILIZATION, SYNC_PERIOD, Stabilizer};
use crate::member::context::Settings;
use crate::query::Fleet;

/// For each pod, in thousandths.
const TARGET: f64 = 500.0;
const TICK: u64 = 5;
/// Karmada notices a lost member after this many seconds, and may move its replicas after the second.
const NOT_READY_AFTER: u64 = 40;
const EVICTION_AFTER: u64 = 340;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaler {
    Stock(Gauge),
    /// On a total that is divided among the pods.
    Federated(&'static str),
    FederatedOnService,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Incident {
    Load(f64),
    /// That member's pods get this much traffic against the others.
    Pull(usize, f64),
    Afflict(usize, Ailment),
    NotReady(usize),
    Evict(usize),
    Mend(usize),
    /// The autoscaler's queries go to the other replica.
    Failover,
    /// Of the replica in use, with or without SIGTERM.
    Restart(bool),
}

#[derive(Debug)]
struct Scenario {
    seed: u64,
    autoscaler: Scaler,
    weights: Vec<usize>,
    replicas: usize,
    /// In seconds.
    length: u64,
    incidents: Vec<(u64, Incident)>,
}

impl Scenario {
    fn random(seed: u64, autoscaler: impl FnOnce(&mut Rng) -> Scaler) -> Self {
        let random = &mut Rng::with_seed(seed);
        let weights: &[usize] =
            random.choice([&[1, 1][..], &[1, 1], &[1, 1, 1], &[2, 1, 1], &[1, 1, 1, 1]]).unwrap();
        let length: u64 = if seed % 125 == 7 { 3 * 3_600 } else { 900 };
        let (autoscaler, replicas) = (autoscaler(random), random.usize(MIN..=24));
        let mut scenario = Self {
            seed,
            autoscaler,
            weights: weights.to_vec(),
            replicas,
            length,
            incidents: Vec::new(),
        };
        let (mut time, mut load, mut outage): (u64, f64, Option<(usize, u64)>) = (80, 1.0, None);
        while time < length - 100 {
            let member: usize = random.usize(..weights.len());
            let mut add =
                |after: u64, incident: Incident| scenario.incidents.push((time + after, incident));
            match (outage, random.u8(..8)) {
                (Some((member, until)), _) if time >= until => {
                    add(0, Incident::Mend(member));
                    outage = None;
                }
                (None, 0..3) => {
                    use Ailment::*;
                    let pods: usize = random.usize(1..8);
                    let ailment = random
                        .choice([
                            MetricsFail,
                            MetricsHang,
                            ScrapesFail(pods),
                            SeriesVanish(pods),
                            CutOff,
                            Lost,
                            Lost,
                        ])
                        .unwrap();
                    add(0, Incident::Afflict(member, ailment));
                    // A loss ends within --max-hold, after which the total no longer makes up for it.
                    let lasts: u64 = if ailment == Lost {
                        random.u64(100..700)
                    } else {
                        random.u64(100..length)
                    };
                    if ailment == Lost {
                        add(NOT_READY_AFTER, Incident::NotReady(member));
                        if lasts > EVICTION_AFTER && random.bool() {
                            add(EVICTION_AFTER, Incident::Evict(member));
                        }
                    }
                    outage = Some((member, time + lasts));
                }
                (None, 3) => add(0, Incident::Pull(member, 0.7 + 0.6 * random.f64())),
                _ => {
                    let factor: f64 = if random.u8(..3) == 0 {
                        0.6 + 0.3 * random.f64()
                    } else {
                        1.0 + random.f64()
                    };
                    load = (load * factor).clamp(1.0, 3.0);
                    add(0, Incident::Load(load * replicas as f64 * TARGET));
                }
            }
            if random.u8(..3) == 0 {
                let incident = random
                    .choice([Incident::Failover, Incident::Restart(true), Incident::Restart(false)])
                    .unwrap();
                add(random.u64(..18) * TICK, incident);
            }
            time += random.u64(20..40) * TICK;
        }
        scenario.incidents.sort_by_key(|(time, _)| *time);
        scenario
    }
}

const MIN: usize = 8;

/// The state at one tick.
#[derive(Debug)]
struct Moment {
    time: u64,
    /// The replicas that a healthy fleet would need.
    need: f64,
    replicas: usize,
    working: usize,
    /// What the replica in use said at a sync, and what the other did if it was asked too.
    answers: Vec<Option<f64>>,
    is_ailing: bool,
    /// 1, unless the ailing member has more than half of the replicas or of the load: then twice its share.
    /// That much is not made up for.
    excuse: f64,
}

async fn recommend(
    autoscaler: Scaler,
    fleet: &Fleet,
    plant: &parking_lot::Mutex<Plant>,
) -> Option<(usize, f64)> {
    let (current, seen, placed) = {
        let plant = plant.lock();
        let is_seen =
            |at: &usize| !matches!(plant.members[*at].ailment, Ailment::CutOff | Ailment::Lost);
        let (members, placement) = ((0..plant.members.len()).filter(is_seen), plant.placement());
        let pods =
            members.clone().flat_map(|at| plant.members[at].pods.iter().map(|it| it.0.clone()));
        (
            plant.replicas,
            pods.collect::<Vec<String>>(),
            members.map(|at| placement[at]).sum::<usize>(),
        )
    };
    let calibration: f64 = placed as f64 / current as f64;
    Some(match autoscaler {
        Scaler::Stock(gauge) => {
            let value: f64 = ask(fleet, gauge).await.ok()?.value;
            (for_average_value(value, TARGET, current, 1.0), value)
        }
        Scaler::FederatedOnService => {
            let value: f64 = ask(fleet, Gauge::ServiceSum).await.ok()?.value;
            (for_average_value(value, TARGET, placed, calibration), value)
        }
        Scaler::Federated(name) => {
            let (pods, each) = ask_split(fleet, name).await.ok()?.value;
            let sampled: usize = seen.iter().filter(|name| pods.contains(name)).count();
            let metric = PodsMetric {
                each,
                items: pods.len(),
                sampled,
                missing: seen.len() - sampled,
                stand_in: TARGET,
            };
            (metric.replicas(TARGET, current, calibration), each * pods.len() as f64)
        }
    })
}

/// FederatedHPA's pause after that many errors in a row. The stock autoscaler keeps its period.
fn back_off(errors: u32) -> Duration {
    (Duration::from_millis(5) * (1 << (errors - 1).min(20))).min(Duration::from_secs(1_000))
}

fn play(scenario: &Scenario, settings: Settings) -> Vec<Moment> {
    let Scenario { seed, autoscaler, weights, replicas, length, incidents } = scenario;
    let story = async {
        let (plant, control_plane) = Plant::start(weights, *replicas, *replicas as f64 * TARGET);
        let start = || control_plane.start(settings, "", true);
        let mut servers: Vec<Replica> = vec![start().await, start().await];
        let (began, mut stabilizer, mut next_sync) =
            (Instant::now(), Stabilizer::default(), Duration::ZERO);
        let (mut moments, mut errors): (Vec<Moment>, u32) = (Vec::new(), 0);
        for time in (0..*length).step_by(TICK as usize) {
            let (elapsed, mut answers) = (Duration::from_secs(time), Vec::new());
            sleep_until(began + elapsed).await;
            plant.lock().step();
            while elapsed >= next_sync && next_sync < elapsed + Duration::from_secs(TICK) {
                let recommended = recommend(*autoscaler, &servers[0].fleet, &plant).await;
                answers = vec![recommended.map(|it| it.1)];
                if time % 300 == 150 {
                    answers.push(
                        recommend(*autoscaler, &servers[1].fleet, &plant).await.map(|it| it.1),
                    );
                }
                let mut plant = plant.lock();
                plant.replicas = recommended.map_or(plant.replicas, |it| {
                    stabilizer.replicas(elapsed, plant.replicas, it.0)
                });
                plant.step();
                errors = if recommended.is_some() { 0 } else { errors + 1 };
                next_sync += match (recommended, autoscaler) {
                    (None, Scaler::Federated(_) | Scaler::FederatedOnService) => back_off(errors),
                    _ => SYNC_PERIOD,
                };
            }
            // Things happen between the autoscaler's steps and the fetches that precede them.
            sleep_until(began + elapsed + Duration::from_millis(2_500)).await;
            for (_, incident) in incidents.iter().filter(|(at, _)| *at == time) {
                match *incident {
                    Incident::Load(load) => plant.lock().load = load,
                    Incident::Pull(member, pull) => plant.lock().members[member].pull = pull,
                    Incident::Afflict(member, ailment) => plant.lock().afflict(member, ailment),
                    Incident::NotReady(member) => control_plane.set_ready(member, false),
                    Incident::Evict(member) => plant.lock().members[member].weight = 0,
                    Incident::Mend(member) => {
                        plant.lock().afflict(member, Ailment::None);
                        plant.lock().members[member].weight = weights[member];
                        control_plane.set_ready(member, true);
                    }
                    Incident::Failover => servers.reverse(),
                    Incident::Restart(is_orderly) => {
                        match servers.remove(0) {
                            old if is_orderly => old.stop().await,
                            old => drop(old),
                        }
                        servers.insert(0, start().await);
                    }
                }
            }
            let plant = plant.lock();
            let is_ailing: bool = plant.members.iter().any(|site| site.ailment != Ailment::None);
            let (need, replicas, working) = (plant.load / TARGET, plant.replicas, plant.working());
            let ailing =
                (0..weights.len()).filter(|at| plant.members[*at].ailment != Ailment::None);
            let excuse: f64 = ailing.map(|at| 2.0 * plant.share_of(at)).fold(1.0, f64::max);
            moments.push(Moment { time, need, replicas, working, answers, is_ailing, excuse });
        }
        moments
    };
    simulate(*seed, Duration::ZERO, story.instrument(tracing::error_span!("autoscaler")))
}

fn judge(scenario: &Scenario, moments: &[Moment]) -> Result<(), String> {
    let settling: u64 = 4 * SYNC_PERIOD.as_secs();
    let has_incident = |now: u64, within: u64, is_meant: &dyn Fn(Incident) -> bool| {
        scenario
            .incidents
            .iter()
            .any(|(at, incident)| (*at..=at + within).contains(&now) && is_meant(*incident))
    };
    let mut peak: f64 = 0.0;
    for (position, Moment { time, need, replicas, working, answers, excuse, .. }) in
        moments.iter().enumerate().skip(1)
    {
        let recent = &moments[position
            .saturating_sub(((STABILIZATION.as_secs() + settling) / TICK) as usize)
            ..=position];
        let complain = |words: &str| Err(format!("{words} at {time}"));
        // The need that counts is the highest that the autoscaler still remembers, or that an outage has frozen.
        let is_calm: bool = recent.iter().all(|moment| !moment.is_ailing);
        peak = recent
            .iter()
            .map(|moment| moment.need)
            .fold(if is_calm { 0.0 } else { peak }, f64::max);
        let has_eased: bool = recent.windows(2).any(|pair| pair[1].need < pair[0].need)
            || has_incident(*time, STABILIZATION.as_secs() + 2 * settling, &|incident| {
                matches!(incident, Incident::Mend(_) | Incident::Evict(_))
            });
        if *replicas < moments[position - 1].replicas && !has_eased {
            return complain("fall");
        }
        let is_reacting: bool = has_incident(*time, settling, &|incident| {
            !matches!(incident, Incident::Failover | Incident::Restart(_) | Incident::NotReady(_))
        });
        if !is_reacting && *need > 1.15 * excuse * *working as f64 {
            return complain("overload");
        }
        // FederatedHPA makes up for exactly what it cannot see.
        let is_exact: bool = matches!(scenario.autoscaler, Scaler::Federated(_));
        let most: f64 = recent.iter().filter(|_| is_exact).map(|it| it.excuse).fold(1.0, f64::max);
        if *replicas as f64 > 2.2 * most * peak {
            return complain("excess");
        }
        match answers[..] {
            [None, ..] | [_, None] => return complain("refusal"),
            [Some(own), Some(other)] if !is_reacting && (own - other).abs() > 0.11 * own => {
                return complain("disagreement");
            }
            _ => {}
        }
    }
    Ok(())
}

fn check(scenario: &Scenario) -> Result<(), String> {
    let moments: Vec<Moment> = play(scenario, Settings::USUAL);
    judge(scenario, &moments).map_err(|complaint| {
        let mut story: String = format!("seed {}: {complaint}\n{scenario:?}\n", scenario.seed);
        moments
            .iter()
            .filter(|it| !it.answers.is_empty())
            .for_each(|it| writeln!(story, "{it:.1?}").unwrap());
        story
    })
}

#[test]
fn the_stock_autoscaler_follows_the_load_whatever_fails() {
    check_all(1_000, |random| Scaler::Stock(Gauge::Total(random.choice(["cpu", "qps"]).unwrap())));
}

fn check_all(seeds: u64, autoscaler: fn(&mut Rng) -> Scaler) {
    let all = super::for_each_seed(seeds, |seed| check(&Scenario::random(seed, autoscaler)));
    let failures: Vec<&String> = all.iter().filter_map(|it| it.as_ref().err()).collect();
    let heads: Vec<&str> = failures.iter().filter_map(|it| it.lines().next()).collect();
    assert!(failures.is_empty(), "{}\n{heads:?}", failures[0]);
}

/// The replicas at the end of each 150 s, which begins with those incidents.
fn replicas_after(
    autoscaler: Scaler,
    replicas: usize,
    stages: &[&[Incident]],
) -> Vec<(usize, usize)> {
    let timed =
        (1..).zip(stages).flat_map(|(number, all)| all.iter().map(move |it| (150 * number, *it)));
    let length: u64 = 150 * (stages.len() as u64 + 1);
    let scenario = Scenario {
        seed: 0,
        autoscaler,
        weights: vec![1, 1],
        replicas,
        length,
        incidents: timed.collect(),
    };
    let moments: Vec<Moment> = play(&scenario, Settings::USUAL);
    moments
        .iter()
        .filter(|it| it.time % 150 == 145)
        .skip(1)
        .map(|it| (it.replicas, it.working))
        .collect()
}

#[test]
fn each_autoscaler_follows_the_load_through_an_outage_and_a_restart() {
    use Incident::*;
    for autoscaler in [
        Scaler::Stock(Gauge::Total("cpu")),
        Scaler::Stock(Gauge::External),
        Scaler::Federated("cpu"),
        Scaler::FederatedOnService,
    ] {
        let load = |replicas: f64| Load(replicas * TARGET);
        let stages: [&[Incident]; 4] = [
            &[Afflict(1, Ailment::MetricsFail)],
            &[load(12.0)],
            &[Restart(false), load(16.0)],
            &[Mend(1), load(24.0)],
        ];
        let expected = [8, 12, 16, 24].map(|count| (count, count));
        assert_eq!(replicas_after(autoscaler, 8, &stages), expected, "{autoscaler:?}");
    }
}

#[test]
fn the_survivor_gets_the_pods_for_a_lost_members_traffic() {
    let loss: [&[Incident]; 2] = [&[Incident::Afflict(1, Ailment::Lost)], &[Incident::NotReady(1)]];
    for autoscaler in [Scaler::Stock(Gauge::Total("cpu")), Scaler::Federated("cpu")] {
        assert_eq!(replicas_after(autoscaler, 8, &loss), [(16, 8); 2], "{autoscaler:?}");
    }
    // It divides an Object metric twice by the share of replicas that it sees, as the manual warns.
    assert_eq!(replicas_after(Scaler::FederatedOnService, 8, &loss), [(64, 32); 2]);
}

#[test]
fn federated_hpa_follows_a_total_of_pods_whatever_fails() {
    check_all(100, |random| Scaler::Federated(random.choice(["cpu", "qps"]).unwrap()));
}
