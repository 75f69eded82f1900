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
mod prometheus;
mod scale;
mod scraping;
mod standard;
mod subject;

use std::time::Duration;

use clap::{Parser, ValueEnum};

// The floor is this program, so it needs the server's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A scenario that overruns this has gone wrong.
const LONGEST_SCENARIO: Duration = Duration::from_secs(25 * 60);

#[derive(Parser)]
struct Flags {
    #[arg(default_values = ["standard", "large", "shapes", "scraping", "prometheus", "agents"])]
    scenarios: Vec<Scenario>,
    /// Another binary with karmada-metrics-adapter's flags, to measure in the same run
    #[arg(long)]
    peer: Option<String>,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Scenario {
    Standard,
    Large,
    Shapes,
    Scraping,
    Prometheus,
    Agents,
    Soak,
    /// A minute at saturation, to compare two builds of ours
    Quick,
    /// Three minutes at the autoscalers' own pace, to compare two builds of ours
    Paced,
}

#[tokio::main]
async fn main() {
    if let Ok(settings) = std::env::var(floor::VARIABLE) {
        return floor::serve(&settings).await;
    }
    let flags = Flags::parse();
    let peer: Option<&str> = flags.peer.as_deref();
    for scenario in flags.scenarios {
        println!("\n== {scenario:?}");
        let run = async {
            match scenario {
                Scenario::Standard => standard::run(peer).await,
                Scenario::Large => scale::large().await,
                Scenario::Shapes => scale::shapes(peer).await,
                Scenario::Quick => standard::quick(peer).await,
                Scenario::Paced => standard::paced(peer).await,
                Scenario::Scraping => scraping::run().await,
                Scenario::Prometheus => prometheus::run().await,
                Scenario::Agents => agents::run().await,
                Scenario::Soak => scale::soak().await,
            }
        };
        tokio::time::timeout(LONGEST_SCENARIO, run).await.expect("the scenario ran out of time");
    }
}
