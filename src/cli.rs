//! Flags, subcommands and wiring.

mod compatibility;
mod demo;
mod flags;
mod inventories;
mod logging;
mod serve;
mod standalone;
mod terminal;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use flags::ServeFlags;
use terminal::say;

/// The Kubernetes metrics APIs for a whole fleet of clusters.
///
/// With no subcommand it serves: behind a control plane with --kubeconfig, or on loopback with
/// --member-kubeconfig alone.
#[derive(Parser)]
#[command(
    name = "fleet-metrics",
    version,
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
    /// Serve a few simulated clusters on loopback; needs no cluster
    Demo(demo::DemoFlags),
    /// Print the version
    Version,
}

pub fn run() -> ExitCode {
    let arguments = std::env::args_os().map(compatibility::with_dashes);
    let matches = Cli::command().args(compatibility::arguments()).get_matches_from(arguments);
    let cli: Cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    logging::start(&cli.serve.logging, cli.command.is_some());
    let outcome = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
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
        Some(Command::Version) => say(format!("fleet-metrics {}", env!("CARGO_PKG_VERSION"))),
    }
    Ok(ExitCode::SUCCESS)
}
