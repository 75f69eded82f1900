//! Logs through tracing, as text or JSON, on standard error.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

static IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct LoggingFlags {
    /// How to write logs
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    logging_format: String,
    /// Verbosity; from 4 on, every request is logged
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u32,
}

/// A subcommand speaks for itself, so it logs only errors.
pub fn start(flags: &LoggingFlags, is_subcommand: bool) {
    let level: Level = match flags.verbosity {
        _ if is_subcommand => Level::ERROR,
        0..4 => Level::INFO,
        _ => Level::DEBUG,
    };
    // Libraries stay silent at every level: kube logs whole replies, and those can be Secrets.
    let registry =
        tracing_subscriber::registry().with(Targets::new().with_target("fleet_metrics", level));
    let layer = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    IS_JSON.store(flags.logging_format == "json", Ordering::Relaxed);
    let _ = match IS_JSON.load(Ordering::Relaxed) {
        true => registry.with(layer.json().flatten_event(true)).try_init(),
        false => registry.with(layer).try_init(),
    };
}

/// Reports the error that ends the process.
pub fn fatal(error: &anyhow::Error) {
    let message: String = crate::model::text::printable(&format!("{error:#}"), 4096);
    if IS_JSON.load(Ordering::Relaxed) {
        tracing::error!("{message}");
    } else {
        let _ = writeln!(std::io::stderr(), "error: {message}");
    }
}
