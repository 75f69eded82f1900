//! Flags, subcommands and wiring.

mod backend;
pub mod commands;
pub mod output;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::runtime::Builder;

use crate::logging;
use crate::server::startup::flags::ServeFlags;
use crate::server::startup::{compatibility, running, serve};
use crate::terminal::say;
use commands::{agent, autoscalers, clusters, compare, demo, explain, install, metrics, top};

/// Each worker has a heap of its own, and a few serve the largest fleet.
const MAX_WORKERS: usize = 8;

const ABOUT: &str = "The Kubernetes metrics APIs for a whole fleet of clusters.

Start here:
  fleet-metrics demo                            Try it on simulated clusters
  fleet-metrics autoscalers -A                  Check that each autoscaler follows its load
  fleet-metrics explain hpa/web -n shop         See where its numbers come from
  fleet-metrics top pods -A --all-contexts      See your own clusters, with nothing installed
  fleet-metrics enable --image IMAGE --dry-run  See what installing it would create

`fleet-metrics COMMAND --help` tells more. With no command it is the server, whose flags are below.";

#[derive(Parser)]
#[command(
    name = "fleet-metrics",
    version,
    about = ABOUT,
    next_help_heading = "Server",
    args_conflicts_with_subcommands = true,
    args_override_self = true
)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    serve: ServeFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Try it on simulated clusters and autoscalers; needs no cluster
    Demo(demo::DemoFlags),
    /// Show the usage of the fleet's pods or nodes
    Top(top::TopFlags),
    /// Show each member's state, and why it is absent or failing
    Clusters(clusters::ClustersFlags),
    /// Check that each autoscaler does the right thing; the exit code is 3 if one cannot work
    Autoscalers(autoscalers::AutoscalersFlags),
    /// Compare the registered adapter with fleet-metrics; the exit code is 3 if an autoscaler would act differently
    Compare(Box<compare::CompareFlags>),
    /// Show each member's part of an answer, and how they were merged
    Explain(explain::ExplainFlags),
    /// Show which custom and external metrics exist, where, and under which rule
    Metrics(metrics::MetricsFlags),
    /// Install or upgrade the server
    Enable(Box<install::EnableFlags>),
    /// Tell whether it works: enabled (exit code 0), unhealthy (1), disabled (3) or unknown (4)
    Status(install::SiteFlags),
    /// Remove what enable made
    Disable(install::DisableFlags),
    /// Run in a member that the control plane cannot dial, and relay its metrics
    Agent(Box<agent::AgentFlags>),
    /// Print completions for a shell
    Completion { shell: clap_complete::Shell },
    /// Print the version
    Version,
}

fn command() -> clap::Command {
    Cli::command().args(compatibility::arguments())
}

/// Refuses now the flags that the pods would refuse later.
fn check_server_flags(arguments: &[String]) -> anyhow::Result<()> {
    let all = ["fleet-metrics"].into_iter().chain(arguments.iter().map(String::as_str));
    let matches = command()
        .try_get_matches_from(all.map(|argument| compatibility::with_dashes(argument.into())))?;
    compatibility::check(&matches)?;
    Cli::from_arg_matches(&matches)?.serve.inventories.kinds().map(drop)
}

pub fn run() -> ExitCode {
    // Under a plugin's name, as in `kubectl fleet-metrics`, nobody means to start a server.
    let is_plugin: bool = std::env::args_os()
        .next()
        .is_some_and(|name| name.to_string_lossy().contains("kubectl-fleet"));
    let matches = command()
        .subcommand_required(is_plugin)
        .get_matches_from(std::env::args_os().map(compatibility::with_dashes));
    let cli: Cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let mut runtime: Builder = match &cli.command {
        Some(Command::Agent(flags)) => {
            logging::start(&flags.logging, false);
            // It only copies bytes, and a thread for each of a large node's cores costs memory.
            Builder::new_current_thread()
        }
        command => {
            logging::start(&cli.serve.logging, command.is_some());
            let mut builder = Builder::new_multi_thread();
            let cores: usize = std::thread::available_parallelism().map_or(1, usize::from);
            builder.worker_threads(cores.min(MAX_WORKERS));
            builder
        }
    };
    running::allow_many_files();
    let outcome = runtime.enable_all().build().map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(cli, &matches));
        // A hung name lookup must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    outcome.unwrap_or_else(|error| {
        logging::fatal(&error);
        ExitCode::FAILURE
    })
}

async fn dispatch(cli: Cli, matches: &clap::ArgMatches) -> anyhow::Result<ExitCode> {
    match cli.command {
        None => {
            compatibility::check(matches)?;
            serve::run(&cli.serve).await?;
        }
        Some(Command::Demo(flags)) => demo::run(flags, cli.serve).await?,
        Some(Command::Enable(flags)) => install::enable(*flags, check_server_flags).await?,
        Some(Command::Status(flags)) => return Ok(install::status(flags).await),
        Some(Command::Disable(flags)) => install::disable(flags).await?,
        Some(Command::Top(flags)) => top::run(flags, cli.serve).await?,
        Some(Command::Clusters(flags)) => clusters::run(flags, cli.serve).await?,
        Some(Command::Autoscalers(flags)) => return autoscalers::run(flags, cli.serve).await,
        Some(Command::Compare(flags)) => return compare::run(*flags, cli.serve).await,
        Some(Command::Explain(flags)) => explain::run(flags, cli.serve).await?,
        Some(Command::Metrics(flags)) => metrics::run(flags, cli.serve).await?,
        Some(Command::Agent(flags)) => agent::run(*flags).await?,
        Some(Command::Completion { shell }) => {
            let mut script: Vec<u8> = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fleet-metrics", &mut script);
            say(String::from_utf8_lossy(&script));
        }
        Some(Command::Version) => say(format!("fleet-metrics {}", env!("CARGO_PKG_VERSION"))),
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_names_every_flag_of_the_server_and_of_enable() {
        let server: clap::Command = Cli::command();
        let enable: &clap::Command = server.find_subcommand("enable").unwrap();
        for (command, page) in [
            (&server, include_str!("../docs/reference.md")),
            (enable, include_str!("../docs/installing.md")),
        ] {
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                assert!(page.contains(&format!("`--{flag}")), "--{flag} is not documented");
            }
        }
    }
}
