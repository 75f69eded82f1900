//! Asks a server for one metric of an autoscaler, as the controller would.

use serde_json::Value;

use crate::autoscaler::observation::{Observed, ValueOrigin, amount_in, values_of};
use crate::autoscaler::spec::Autoscaler;
use crate::autoscaler::want::{TOTAL, TargetType, Want, number};
use crate::cli::backend::{ApiAnswer, Destination, in_members};
use crate::cli::output::explanation::{Explained, ask};
use crate::model::selector::CONTAINER_KEY;
use crate::model::sum::Sum;
use crate::model::text::url_escaped;
use crate::query::steps::{MemberRow, Step, Verdict};

pub const UNREGISTERED: &str = "external.metrics.k8s.io is not registered; use `enable --external-metrics`, or the Namespace's external:NAME";

pub struct MetricAnswer {
    /// An error says why the autoscaler gets nothing.
    pub observed: Result<Observed, String>,
    /// The sum of the items, as the API writes it.
    pub sum: Option<String>,
    pub may_be_mistyped: bool,
}

/// The members whose metrics it gets; all, if empty. An autoscaler inside a member gets that member's own.
pub fn members_for(autoscaler: &Autoscaler, want: &Want, picked: &[String]) -> Vec<String> {
    let own =
        autoscaler.member.clone().filter(|_| !autoscaler.is_federated() && !want.is_derived());
    own.map_or_else(|| picked.to_vec(), |member| vec![member])
}

pub async fn observe(
    server: &Destination,
    members: &[String],
    autoscaler: &Autoscaler,
    want: &Want,
) -> MetricAnswer {
    let mut answer =
        MetricAnswer { observed: Ok(Observed::default()), sum: None, may_be_mistyped: false };
    answer.observed = answer.read(server, members, autoscaler, want).await;
    answer
}

fn rows(steps: &[Step]) -> impl Iterator<Item = &MemberRow> {
    steps.first().into_iter().flat_map(|step| &step.members)
}

impl MetricAnswer {
    async fn read(
        &mut self,
        server: &Destination,
        members: &[String],
        autoscaler: &Autoscaler,
        want: &Want,
    ) -> Result<Observed, String> {
        let text = |error: anyhow::Error| format!("{error:#}");
        let (path, mut observed) = (in_members(want.path.as_ref()?, members), Observed::default());
        let fetched: ApiAnswer = match ask(server, &path).await.map_err(text)? {
            Explained::Ours(explanation) => {
                let (answer, steps) = (explanation.answer, explanation.steps);
                // A total of a metric that no pod has is refused for want of samples.
                self.may_be_mistyped =
                    answer.code == 404 || answer.code == 503 && want.name.starts_with(TOTAL);
                answer.error.map_or(Ok(()), Err)?;
                // A value that is divided among pods counts those in its second step.
                let counted =
                    steps.iter().map(|step| step.members.iter().filter_map(|it| it.items).sum());
                observed.origin = Some(ValueOrigin {
                    members: rows(&steps).filter(|it| it.verdict != Verdict::Absent).count(),
                    items: counted.max().unwrap_or_default(),
                    is_sum: steps.iter().any(|step| step.merge.starts_with("sum")),
                    is_nowhere: rows(&steps)
                        .all(|it| it.verdict == Verdict::Absent && !it.is_troubled),
                });
                (self.sum, observed.warnings) = (answer.value, answer.warnings);
                server.fetch(&path).await.map_err(text)?
            }
            Explained::Other(fetched)
                if fetched.is_unserved() && path.starts_with("/apis/external") =>
            {
                return Err(UNREGISTERED.to_owned());
            }
            // The controller takes whichever version is registered.
            Explained::Other(fetched) if fetched.is_unserved() => {
                server.fetch(&path.replacen("/v1beta2/", "/v1beta1/", 1)).await.map_err(text)?
            }
            Explained::Other(fetched) => fetched,
        };
        if !fetched.status.is_success() {
            return Err(fetched.body["message"]
                .as_str()
                .map_or_else(|| format!("HTTP {}", fetched.status), str::to_owned));
        }
        observed.values = values_of(want, &fetched.body);
        if observed.values.is_empty() {
            return Err(if want.is_of_pods() {
                "no pod of its workload has a sample"
            } else {
                "the answer has no items"
            }
            .to_owned());
        }
        if observed.origin.is_none() && !want.is_usage() {
            let items = fetched.body["items"].as_array().into_iter().flatten();
            self.sum = Some(
                Sum::of_values(items.filter_map(|it| it["value"].as_str()?.parse().ok()))
                    .to_string(),
            );
        }
        if let (TargetType::Utilization, Ok(workload)) = (want.target.kind, &autoscaler.workload) {
            let in_template = amount_in(want, &workload.pod_spec, "/resources/requests");
            observed.request = match observed.origin {
                Some(_) => request_in_force(server, members, autoscaler, want, &observed)
                    .await?
                    .or(in_template),
                None => in_template,
            };
        }
        Ok(observed)
    }
}

/// What one pod requests, from the total of its utilization. The members' pods can differ from the
/// template, by a sidecar or an override. An error names a container without a request.
async fn request_in_force(
    server: &Destination,
    members: &[String],
    autoscaler: &Autoscaler,
    want: &Want,
    usage: &Observed,
) -> Result<Option<f64>, String> {
    let pods: String = autoscaler.workload.iter().map(|it| it.selector.as_str()).collect();
    let container: String =
        want.container().iter().map(|it| format!(",{CONTAINER_KEY}={it}")).collect();
    let path: String = format!(
        "/apis/custom.metrics.k8s.io/v1beta2/namespaces/{}/metrics/{TOTAL}{}-utilization?metricLabelSelector={}",
        url_escaped(autoscaler.namespace()),
        url_escaped(&want.name),
        url_escaped(&(pods + &container))
    );
    let Ok(Explained::Ours(explanation)) = ask(server, &in_members(&path, members)).await else {
        return Ok(None);
    };
    if explanation.answer.code == 422 {
        return Err(explanation.answer.error.unwrap_or_default());
    }
    let read =
        || rows(&explanation.steps).filter_map(|it| number(it.value.as_ref()?).zip(it.items));
    let percent: f64 =
        read().map(|it| it.0).sum::<f64>() / read().map(|it| it.1).sum::<usize>() as f64;
    let request: f64 = 100.0 * usage.sum() / usage.values.len() as f64 / percent;
    // Requests are whole thousandths, so rounding drops most of what the load moved between the two answers.
    Ok(Some((request * 1e3).round() / 1e3).filter(|it| it.is_normal()))
}

/// Each metric's resource, or `None` for an external one, and its name.
pub async fn discovered(server: &Destination) -> Vec<(Option<String>, String)> {
    let mut known: Vec<(Option<String>, String)> = Vec::new();
    for path in ["/apis/custom.metrics.k8s.io/v1beta2", "/apis/external.metrics.k8s.io/v1beta1"] {
        let listed: Value = server.fetch(path).await.map(|it| it.body).unwrap_or_default();
        let entries = listed["resources"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["name"].as_str());
        known.extend(entries.map(|entry| match entry.split_once('/') {
            Some((resource, name)) => (Some(resource.to_owned()), name.to_owned()),
            None => (None, entry.to_owned()),
        }));
    }
    known
}
