//! `fleet-metrics explain`: each member's part of one answer, or of an autoscaler's metrics.

use std::time::Duration;

use anyhow::{bail, ensure};
use serde_json::{Value, json};

use super::autoscalers::asking::members_for;
use super::autoscalers::reading;
use crate::autoscaler::spec::AutoscalerKind;
use crate::cli::backend::{Backend, BackendFlags, in_members};
use crate::cli::output::explanation::{Explained, ask, describe, describe_history};
use crate::model::duration::parse_duration;
use crate::model::query::Api;
use crate::model::scope::Scope;
use crate::model::text::url_escaped;
use crate::query::share::SHARE_PREFIX;
use crate::server::Explanation;
use crate::server::startup::flags::ServeFlags;
use crate::terminal::{remark, say, say_json, say_safely, with_progress};

#[derive(Clone, Debug, clap::Args)]
pub struct ExplainFlags {
    /// A path as for `kubectl get --raw`, or hpa/NAME, fhpa/NAME or scaledobject/NAME
    target: String,
    /// The autoscaler's namespace [default: that of the current context]
    #[arg(short, long, value_name = "NS")]
    namespace: Option<String>,
    /// Also show the answers that this query got in this time, such as 12h
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Print JSON instead of tables
    #[arg(short, long, value_name = "FORMAT", value_parser = ["json"])]
    output: Option<String>,
    #[command(flatten)]
    backend: BackendFlags,
}

pub async fn run(flags: ExplainFlags, defaults: ServeFlags) -> anyhow::Result<()> {
    let autoscaler: Option<(AutoscalerKind, &str)> = flags
        .target
        .split_once('/')
        .and_then(|(kind, name)| Some((AutoscalerKind::named(kind)?, name)));
    ensure!(
        autoscaler.is_some() || flags.target.split('/').nth(2).and_then(Api::of_group).is_some(),
        "expected hpa/NAME, fhpa/NAME, scaledobject/NAME, or a path such as /apis/metrics.k8s.io/v1beta1/nodes"
    );
    let backend = flags.backend.open(defaults, Scope { is_lazy: true, ..Scope::default() }).await?;
    ensure!(
        flags.since.is_none() || !backend.is_direct(),
        "--since needs a running server, since only that remembers its answers"
    );
    let Some((kind, name)) = autoscaler else {
        let explanation: Explanation = flags.explain(&backend, &escape(&flags.target)).await?;
        match flags.output {
            Some(_) => say_json(&json!(explanation)),
            None => flags.print(&backend, &explanation),
        }
        return Ok(());
    };
    let namespace: &str = flags.namespace.as_deref().unwrap_or(&backend.default_namespace);
    let found = reading::find(&backend, Some(namespace), Some((kind, name))).await?;
    ensure!(
        !found.is_empty(),
        "there is no {} {name:?} in the namespace {namespace:?}",
        kind.name()
    );
    let mut items: Vec<Value> = Vec::new();
    for (autoscaler, want) in
        found.iter().flat_map(|it| it.wants.iter().map(move |want| (it, want)))
    {
        let path = want.path.as_ref().map(|it| in_members(it, &members_for(autoscaler, want, &[])));
        let explained: Result<Explanation, String> = match &path {
            Ok(path) => flags.explain(&backend, path).await.map_err(|error| format!("{error:#}")),
            Err(problem) => Err((*problem).clone()),
        };
        if flags.output.is_none() {
            say_safely(&format!("Metric:  {}, target {}", want.title(), want.target.shown()));
            path.iter().for_each(|path| say_safely(&format!("Path:    {path}")));
            match &explained {
                Ok(explanation) => flags.print(&backend, explanation),
                Err(problem) => say_safely(&format!("Answer:  none: {problem}")),
            }
            say("");
        }
        let (explanation, problem) = (explained.as_ref().ok(), explained.as_ref().err());
        items.push(json!({
            "metric": want.title(), "target": want.target.shown(), "path": path.ok(),
            "explanation": explanation, "problem": problem,
        }));
    }
    flags.output.iter().for_each(|_| say_json(&json!({"items": items})));
    Ok(())
}

/// People write selectors with blanks, as kubectl lets them.
fn escape(path: &str) -> String {
    const UNSAFE: &percent_encoding::AsciiSet =
        &percent_encoding::CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'#');
    percent_encoding::utf8_percent_encode(path, UNSAFE).to_string()
}

/// The Namespace's custom metric that has the same shares as this external one.
fn as_custom(path: &str) -> Option<String> {
    let (path, query) = path.split_once('?').unwrap_or((path, ""));
    let rest: &str = path.strip_prefix("/apis/external.metrics.k8s.io/v1beta1/namespaces/")?;
    let (namespace, metric) = rest.split_once('/')?;
    let prefix: &str = if metric.starts_with("fleet-total:") || metric.starts_with(SHARE_PREFIX) {
        ""
    } else {
        "external:"
    };
    let selector = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == "labelSelector");
    Some(format!(
        "/apis/custom.metrics.k8s.io/v1beta2/namespaces/{namespace}/metrics/{prefix}{metric}?metricLabelSelector={}",
        url_escaped(&selector.unwrap_or_default().1)
    ))
}

impl ExplainFlags {
    async fn explain(&self, backend: &Backend, path: &str) -> anyhow::Result<Explanation> {
        let ask = async |path: &str| {
            with_progress(
                "Asking the members",
                ask(&backend.server, &in_members(path, &backend.picked)),
            )
            .await
        };
        let mut explained: Explained = ask(path).await?;
        if let (Explained::Other(fetched), Some(custom)) = (&explained, as_custom(path))
            && fetched.is_unserved()
        {
            remark(&format!(
                "Warning: external.metrics.k8s.io is not registered here, so this is {custom}"
            ));
            explained = ask(&custom).await?;
        }
        let mut explanation: Explanation = match explained {
            Explained::Ours(explanation) => explanation,
            Explained::Other(fetched) => {
                fetched.into_object()?;
                bail!("what answers there is no metric, or not a fleet-metrics that can explain")
            }
        };
        let now: i64 = jiff::Timestamp::now().as_second();
        explanation.history.retain(|point| {
            self.since.is_some_and(|since| i64::from(point.time) + since.as_secs() as i64 >= now)
        });
        Ok(explanation)
    }

    fn print(&self, backend: &Backend, explanation: &Explanation) {
        say(describe(explanation, &backend.names));
        if self.since.is_some() {
            say(format!("\n{}", describe_history(&explanation.history)));
        }
    }
}
