//! The flags of karmada-metrics-adapter that mean nothing here, or that cannot be honoured.

use std::ffi::OsString;

use anyhow::bail;
use clap::{Arg, ArgMatches};

/// Accepted and ignored. These take a value.
const IGNORED: &str = "alsologtostderrthreshold log-backtrace-at log-dir log-file log-file-max-size
    log-flush-frequency log-json-info-buffer-size log-text-info-buffer-size stderrthreshold vmodule
    audit-log-batch-buffer-size audit-log-batch-max-size audit-log-batch-max-wait
    audit-log-batch-throttle-burst audit-log-batch-throttle-qps audit-log-format audit-log-maxage
    audit-log-maxbackup audit-log-maxsize audit-log-mode audit-log-path
    audit-log-truncate-max-batch-size audit-log-truncate-max-event-size audit-log-version
    audit-webhook-batch-buffer-size audit-webhook-batch-max-size audit-webhook-batch-max-wait
    audit-webhook-batch-throttle-burst audit-webhook-batch-throttle-qps
    audit-webhook-initial-backoff audit-webhook-mode audit-webhook-truncate-max-batch-size
    audit-webhook-truncate-max-event-size audit-webhook-version debug-socket-path kube-api-burst
    kube-api-qps profiling-bind-address";

/// Accepted and ignored. These stand alone, or take `=true` or `=false`.
const IGNORED_SWITCHES: &str = "add-dir-header alsologtostderr legacy-stderr-threshold-behavior
    log-json-split-stream log-text-split-stream logtostderr one-output skip-headers
    skip-log-headers audit-log-batch-throttle-enable audit-log-compress audit-log-truncate-enabled
    audit-webhook-batch-throttle-enable audit-webhook-truncate-enabled contention-profiling
    enable-pprof enable-priority-and-fairness profiling permit-address-sharing";

/// Ignoring one of these would leave an operator with less protection than they asked for.
const REFUSED: [(&str, &str); 3] = [
    (
        "audit-policy-file",
        "no audit log is written; the control plane's audit log records the requests that it forwards",
    ),
    (
        "audit-webhook-config-file",
        "no audit events are sent; the control plane's audit log records the requests that it forwards",
    ),
    ("tls-sni-cert-key", "one certificate is served; put every name into --tls-cert-file"),
];

pub fn arguments() -> impl Iterator<Item = Arg> {
    let hidden = |name: &'static str| Arg::new(name).long(name).hide(true);
    let with_value = IGNORED
        .split_whitespace()
        .chain(REFUSED.map(|(name, _)| name))
        .map(move |name| hidden(name).allow_hyphen_values(true));
    let switches = IGNORED_SWITCHES.split_whitespace().map(hidden);
    with_value.chain(
        switches.map(|switch| {
            switch.num_args(0..=1).require_equals(true).default_missing_value("true")
        }),
    )
}

/// Kubernetes programs read `--log_dir` as `--log-dir`.
pub fn with_dashes(argument: OsString) -> OsString {
    match argument.to_str().filter(|text| text.starts_with("--")) {
        Some(text) => {
            let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
            format!("{}{value}", name.replace('_', "-")).into()
        }
        None => argument,
    }
}

pub fn check(matches: &ArgMatches) -> anyhow::Result<()> {
    let is_given =
        |name: &&str| matches.get_one::<String>(name).is_some_and(|value| !value.is_empty());
    if let Some((name, reason)) = REFUSED.iter().find(|(name, _)| is_given(name)) {
        bail!("--{name} is not supported: {reason}");
    }
    let known = IGNORED.split_whitespace().chain(IGNORED_SWITCHES.split_whitespace());
    let ignored: Vec<String> = known.filter(is_given).map(|name| format!("--{name}")).collect();
    if !ignored.is_empty() {
        tracing::info!("these flags have no effect: {}", ignored.join(", "));
    }
    Ok(())
}
