//! The benchmark: `make bench`. `docs/performance.md` describes the method.
#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a wrong answer ends the run"
)]

mod agents;
mod floor;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/e2e/harness/mod.rs"]
mod harness;
mod layout;
mod load;
mod paced;
mod pressure;
mod prometheus;
mod reaction;
mod scale;
mod scraping;
mod sizes;
mod standard;
mod subject;
mod totals;
mod training;

use std::time::Duration;

use clap::{Parser, ValueEnum};

// The floor is this program, so it needs the server's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A scenario that overruns this has gone wrong.
const LONGEST_SCENARIO: Duration = Duration::from_secs(60 * 60);

#[derive(Parser)]
struct Flags {
    #[arg(default_values = ["paced", "sizes", "reaction", "standard", "totals", "large", "shapes", "scraping", "prometheus", "agents", "pressure"])]
    scenarios: Vec<Scenario>,
    /// Our binary, in place of the one that `cargo bench` builds
    #[arg(long)]
    server: Option<String>,
    /// Another binary with karmada-metrics-adapter's flags, to measure in the same run
    #[arg(long)]
    peer: Option<String>,
    /// How many runs the medians of `paced` and `sizes` are of
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..6))]
    runs: u8,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    Paced,
    Sizes,
    Reaction,
    Standard,
    Totals,
    Large,
    Largest,
    Shapes,
    Scraping,
    Prometheus,
    Agents,
    Soak,
    Pressure,
    Training,
}

#[tokio::main]
async fn main() {
    if let Ok(settings) = std::env::var(floor::VARIABLE) {
        return floor::serve(&settings).await;
    }
    let flags = Flags::parse();
    if let Some(path) = flags.server {
        subject::SERVER.get_or_init(|| path);
    }
    let peer: Option<&str> = flags.peer.as_deref();
    for scenario in flags.scenarios {
        println!("\n== {scenario:?}");
        let run = async {
            match scenario {
                Scenario::Standard => standard::run(peer).await,
                Scenario::Sizes => sizes::run(peer, flags.runs.into()).await,
                Scenario::Reaction => reaction::run(peer).await,
                Scenario::Totals => totals::run().await,
                Scenario::Large => scale::large().await,
                Scenario::Shapes => scale::shapes(peer).await,
                Scenario::Pressure => pressure::run().await,
                Scenario::Paced => paced::run(peer, flags.runs.into()).await,
                Scenario::Scraping => scraping::run().await,
                Scenario::Prometheus => prometheus::run().await,
                Scenario::Agents => agents::run().await,
                Scenario::Soak => scale::soak().await,
                Scenario::Largest => scale::largest().await,
                Scenario::Training => training::run().await,
            }
        };
        tokio::time::timeout(LONGEST_SCENARIO, run).await.expect("the scenario ran out of time");
    }
}
