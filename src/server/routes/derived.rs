//! The metrics that we derive from others: `fleet-total:NAME`, `fleet-share:NAME` and `external:NAME`.
//! Whoever asks for one must also be allowed to read what it is made from.

use std::sync::Arc;

use super::asking::refusal;
use crate::model::query::{Api, Kind, Pick, Query, Series};
use crate::model::selector::{CONTAINER_KEY, ClusterFilter, FOR_KEY, Selector};
use crate::model::text::is_path_segment;
use crate::model::value::{CustomValue, ExternalValue, Reading, ValueContext};
use crate::query::catalog;
use crate::query::merge::measure::Measure;
use crate::query::merge::measure::TOTAL_PREFIX;
use crate::query::merge::measure::Total;
use crate::query::merge::split::Split;
use crate::query::request::Answer;
use crate::query::request::FleetQuery;
use crate::query::share::{SHARE_PREFIX, Share};
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::request::Target;
use crate::server::status::ApiError;

/// Marks a custom metric as standing for an external one.
const EXTERNAL_PREFIX: &str = "external:";

type Derived<T> = Result<Option<Answer<Vec<T>>>, ApiError>;

/// `None` if the custom metric is the members' own.
pub async fn custom(app: &App, call: &Call, asked: &FleetQuery) -> Derived<CustomValue> {
    let Query { series: Series::Custom { resource, metric, selector }, pick, .. } = &asked.query
    else {
        return Ok(None);
    };
    let deriving = || Deriving::new(app, call, asked, selector.clone());
    let (total, external) =
        (metric.strip_prefix(TOTAL_PREFIX), metric.strip_prefix(EXTERNAL_PREFIX));
    let is_of_pods: bool = asked.query.kind() == Some(Kind::Pod);
    let shared: Option<&str> = metric.strip_prefix(SHARE_PREFIX);
    if let Some(name) = shared.filter(|_| is_of_pods && !matches!(pick, Pick::Named(_))) {
        return Box::pin(deriving()?.split_share(name)).await.map(Some);
    }
    let (metric, Answer { value: reading, warnings }) = match (total, external) {
        _ if shared.is_some() && resource == "namespaces" => {
            (metric.clone(), Box::pin(deriving()?.share(shared.unwrap_or_default())).await?.1)
        }
        (Some(name), _) if resource == "namespaces" => {
            (metric.clone(), Box::pin(deriving()?.total(name)).await?)
        }
        (_, Some(name)) if resource == "namespaces" => {
            (external_name(name), Box::pin(deriving()?.external_sum(name)).await?)
        }
        (None, None) if shared.is_none() => return Ok(None),
        _ if is_of_pods && matches!(pick, Pick::Named(_)) => {
            return Err(ApiError::bad_request(
                "this metric is divided among pods, so ask for pods/*",
            ));
        }
        (Some(name), _) if is_of_pods => {
            return Box::pin(deriving()?.split_total(name)).await.map(Some);
        }
        (_, Some(name)) if is_of_pods => {
            return Box::pin(deriving()?.split_external(name)).await.map(Some);
        }
        _ => return Ok(None),
    };
    let namespace: String = asked.query.home_namespace().unwrap_or_default().to_owned();
    Ok(Some(Answer {
        value: values_of(["Namespace", "", &metric], vec![namespace], reading),
        warnings,
    }))
}

/// `None` if the external metric is the members' own.
pub async fn external(app: &App, call: &Call, asked: &FleetQuery) -> Derived<ExternalValue> {
    let Series::External { metric } = &asked.query.series else { return Ok(None) };
    let shared: Option<&str> = metric.strip_prefix(SHARE_PREFIX);
    let total: Option<&str> = shared.unwrap_or(metric).strip_prefix(TOTAL_PREFIX);
    let Some(name) = total.or(shared) else { return Ok(None) };
    let selector: Selector = match &asked.query.pick {
        Pick::Matching(selector) => selector.clone(),
        _ => Selector::default(),
    };
    let deriving = Deriving::new(app, call, asked, selector)?;
    let spelt = || catalog::spell_pod_metric(&app.fleet.clusters, name);
    let Answer { value: reading, warnings } = match (shared, total) {
        (None, _) => Box::pin(deriving.total(&spelt())).await?,
        (_, None) => Box::pin(deriving.share(name)).await?.1,
        _ => Box::pin(deriving.share(&format!("{TOTAL_PREFIX}{}", spelt()))).await?.1,
    };
    let value = ExternalValue { metric: metric.clone(), labels: Default::default(), reading };
    Ok(Some(Answer { value: vec![value], warnings }))
}

/// An autoscaler lower-cases the name of an External metric, and this stands in for one.
fn external_name(name: &str) -> String {
    format!("{EXTERNAL_PREFIX}{}", name.to_ascii_lowercase())
}

fn values_of(
    [kind, namespace, metric]: [&str; 3],
    names: Vec<String>,
    reading: Reading,
) -> Vec<CustomValue> {
    let context = Arc::new(ValueContext {
        kind: kind.to_owned(),
        namespace: namespace.to_owned(),
        api_version: "v1".to_owned(),
        metric: metric.to_owned(),
        ..ValueContext::default()
    });
    let value = |name: String| CustomValue {
        name: name.as_str().into(),
        labels: None,
        context: context.clone(),
        reading,
    };
    names.into_iter().map(value).collect()
}

struct Deriving<'a> {
    app: &'a App,
    call: &'a Call,
    asked: &'a FleetQuery,
    namespace: &'a str,
    /// Picks the pods of a total, or the series of an external metric.
    selector: Selector,
}

impl<'a> Deriving<'a> {
    fn new(
        app: &'a App,
        call: &'a Call,
        asked: &'a FleetQuery,
        selector: Selector,
    ) -> Result<Self, ApiError> {
        let namespace: Option<&str> = asked.query.home_namespace();
        let namespace: &str =
            namespace.ok_or_else(|| ApiError::bad_request("this metric needs one namespace"))?;
        Ok(Self { app, call, asked, namespace, selector })
    }

    async fn total(mut self, name: &str) -> Result<Answer<Reading>, ApiError> {
        let (pods, total) = self.total_query(name, false).await?;
        self.app.fleet.total(&pods, &total).await.map_err(|error| refusal(error, "the total"))
    }

    /// `name` is that of a total or of an external metric. Returns the member's name too.
    async fn share(mut self, name: &str) -> Result<(String, Answer<Reading>), ApiError> {
        let member = self
            .selector
            .take_name(FOR_KEY)
            .map_err(|cause| ApiError::bad_request(format!("invalid selector: {cause}")))?;
        let member: String = member.ok_or_else(|| {
            ApiError::bad_request(format!("a share needs {FOR_KEY}=MEMBER in its selector"))
        })?;
        let (asked, clusters) = (self.asked, &self.app.fleet.clusters);
        let (total, external) =
            (name.strip_prefix(TOTAL_PREFIX), name.strip_prefix(EXTERNAL_PREFIX).unwrap_or(name));
        let mut whole: Answer<Reading> = match total {
            Some(total) => self.total(total).await?,
            None => self.external_sum(external).await?,
        };
        let (config, full_name) = (clusters.config(), format!("{SHARE_PREFIX}{name}"));
        let policy = config.share_policy(&[&full_name, name, total.unwrap_or(external)]);
        let share: Share = Share::of(&clusters.registry.load(), policy, asked, &member)
            .ok_or_else(|| {
                ApiError::bad_request(format!(
                    "{FOR_KEY}: there is no member {member:?}; `fleet-metrics clusters` lists them"
                ))
            })?;
        whole.value = share.apply(whole.value, &mut whole.warnings, asked);
        Ok((share.member, whole))
    }

    /// Divides a member's share among its own pods.
    async fn split_share(mut self, name: &str) -> Result<Answer<Vec<CustomValue>>, ApiError> {
        let (fleet, asked, namespace) = (&self.app.fleet, self.asked, self.namespace);
        if let (true, Pick::Matching(pods)) = (name.starts_with(TOTAL_PREFIX), &asked.query.pick)
            && self.selector.tests().all(|(key, _)| key.starts_with("fleet-metrics/"))
        {
            self.selector = self.selector.and(pods);
        }
        let (member, share) = self.share(name).await?;
        let own = FleetQuery { clusters: ClusterFilter::only([&*member]), ..asked.clone() };
        let answer = fleet
            .split(std::future::ready(Ok(share)), &own)
            .await
            .map_err(|error| refusal(error, "the share"))?;
        Ok(answer.map(|Split { pods, each }| {
            values_of(["Pod", namespace, &format!("{SHARE_PREFIX}{name}")], pods, each)
        }))
    }

    async fn split_total(mut self, name: &str) -> Result<Answer<Vec<CustomValue>>, ApiError> {
        let (mut pods, total) = self.total_query(name, true).await?;
        // Without a selector of its own, it is the total of the pods among which it is divided.
        if pods.query.pick == Pick::All {
            pods.query.pick = self.asked.query.pick.clone();
        }
        let answer = self.app.fleet.split(self.app.fleet.total(&pods, &total), self.asked).await;
        Ok(self.as_items(
            answer.map_err(|error| refusal(error, "the total"))?,
            &total.measure.metric(),
        ))
    }

    async fn total_query(
        &mut self,
        name: &str,
        is_split: bool,
    ) -> Result<(FleetQuery, Total), ApiError> {
        let container = self.selector.take_name(CONTAINER_KEY);
        let container = container
            .map_err(|cause| ApiError::bad_request(format!("invalid selector: {cause}")))?;
        let total = Total { measure: Measure::named(name), container, is_split };
        if total.container.is_some() && total.measure.resource().is_none() {
            return Err(ApiError::bad_request(format!(
                "{CONTAINER_KEY} applies only to CPU and memory"
            )));
        }
        Ok((self.allowed_query(total.measure.series()).await?, total))
    }

    async fn external_sum(self, name: &str) -> Result<Answer<Reading>, ApiError> {
        let external: FleetQuery = self.external_query(name).await?;
        let answer = self.app.fleet.external_sum(&external).await;
        answer.map_err(|error| refusal(error, &format!("external metric {name:?}")))
    }

    async fn split_external(self, name: &str) -> Result<Answer<Vec<CustomValue>>, ApiError> {
        let (fleet, external) = (&self.app.fleet, self.external_query(name).await?);
        let answer = fleet.split(fleet.external_sum(&external), self.asked).await;
        let answer =
            answer.map_err(|error| refusal(error, &format!("external metric {name:?}")))?;
        Ok(self.as_items(answer, &external_name(name)))
    }

    fn as_items(&self, answer: Answer<Split>, metric: &str) -> Answer<Vec<CustomValue>> {
        answer.map(|Split { pods, each }| values_of(["Pod", self.namespace, metric], pods, each))
    }

    async fn external_query(&self, name: &str) -> Result<FleetQuery, ApiError> {
        self.allowed_query(Series::External { metric: name.to_ascii_lowercase() }).await
    }

    /// The query for `series`, if the caller could ask for it directly.
    async fn allowed_query(&self, series: Series) -> Result<FleetQuery, ApiError> {
        let namespace: Option<String> = Some(self.namespace.to_owned());
        let query = Query { series, namespace, pick: Pick::matching(self.selector.clone()) };
        let (verb, [resource, name, subresource]): (&str, [&str; 3]) = match &query.series {
            Series::Usage(kind) => ("list", [kind.resource(), "", ""]),
            Series::Custom { resource, metric, .. } if is_path_segment(metric) => {
                ("get", [resource, "*", metric])
            }
            Series::External { metric } if is_path_segment(metric) => ("list", [metric, "", ""]),
            _ => return Err(ApiError::bad_request("a metric's name has to follow the colon")),
        };
        let api: Api = query.api();
        let original = Target {
            group: api.group().to_owned(),
            version: api.versions()[0].to_owned(),
            namespace: self.namespace.to_owned(),
            resource: resource.to_owned(),
            name: name.to_owned(),
            subresource: subresource.to_owned(),
            is_odd: false,
        };
        self.app.access.authorize(&self.call.user, verb, &original).await?;
        Ok(FleetQuery { query, ..self.asked.clone() })
    }
}
