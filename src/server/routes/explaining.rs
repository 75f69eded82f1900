//! What becomes of an answer besides being sent: it goes into the history, or, with
//! `?explain=true`, is replaced by an account of how it came about.

use axum::response::Response;
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::model::quantity::Quantity;
use crate::model::sum::Sum;
use crate::model::text::printable;
use crate::model::value::{CustomValue, ExternalValue};
use crate::query::explain::MAX_RECORDED_ITEMS;
use crate::query::merge::usage::UsageList;
use crate::query::request::Answer;
use crate::query::request::FleetQuery;
use crate::query::steps::{Detail, Explainer, Step};
use crate::server::app::App;
use crate::server::call::Call;
use crate::server::encode::Document;
use crate::server::history::Turn;
use crate::server::history::points::{AnswerState, Point};
use crate::server::negotiate::negotiate;
use crate::server::request::Target;
use crate::server::status::ApiError;

const SHOWN_ITEMS: usize = 50;
const LOGGED_MEMBERS: usize = 10;

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub answer: Summary,
    pub steps: Vec<Step>,
    /// False if the caller may not list the clusters, and so sees only those with a share.
    pub shows_every_member: bool,
    pub history: Vec<Point>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Summary {
    pub code: u16,
    pub error: Option<String>,
    pub warnings: Vec<String>,
    pub count: usize,
    /// The sum of all items.
    pub value: Option<String>,
    /// The first few, each with its value.
    pub items: Vec<(String, String)>,
}

/// The body of an answer.
pub trait Summed {
    fn count(&self) -> usize;
    fn sum(&self) -> Sum;
    fn item(&self, position: usize) -> (String, String);
}

impl Summed for UsageList {
    fn count(&self) -> usize {
        self.count()
    }

    fn sum(&self) -> Sum {
        Sum::of_samples(self.kind, self.iter().map(|(_, sample)| sample))
    }

    fn item(&self, position: usize) -> (String, String) {
        let (_, sample) = self.get(position);
        (sample.name.to_owned(), Sum::of_samples(self.kind, [sample].into_iter()).to_string())
    }
}

impl Summed for Vec<CustomValue> {
    fn count(&self) -> usize {
        self.len()
    }

    fn sum(&self) -> Sum {
        Sum::of_values(self.iter().map(|item| item.reading.value))
    }

    fn item(&self, position: usize) -> (String, String) {
        (self[position].name.to_string(), self[position].reading.value.to_string())
    }
}

impl Summed for Vec<ExternalValue> {
    fn count(&self) -> usize {
        self.len()
    }

    fn sum(&self) -> Sum {
        Sum::of_values(self.iter().map(|item| item.reading.value))
    }

    fn item(&self, position: usize) -> (String, String) {
        let ExternalValue { labels, reading, .. } = &self[position];
        let pairs: Vec<String> =
            labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        (format!("{{{}}}", pairs.join(",")), reading.value.to_string())
    }
}

fn is_explaining(call: &Call) -> bool {
    call.info.parameter("explain") == Some("true")
}

/// The explainer for a query of this call.
pub async fn explainer(app: &App, call: &Call) -> Explainer {
    if !is_explaining(call) {
        return Explainer::default();
    }
    let clusters = Target {
        group: "metrics.k8s.io".to_owned(),
        version: "v1beta1".to_owned(),
        resource: "clusters".to_owned(),
        ..Target::default()
    };
    let may_list = Box::pin(app.access.authorize(&call.user, "list", &clusters)).await;
    Explainer::new(if may_list.is_ok() { Detail::Everything } else { Detail::Parts })
}

/// The explanation, if that is what was asked for.
pub fn conclude(
    app: &App,
    call: &Call,
    asked: &FleetQuery,
    outcome: &Result<Answer<impl Summed>, ApiError>,
) -> Result<Option<Response>, ApiError> {
    let code: StatusCode = outcome.as_ref().map_or_else(|error| error.code, |_| StatusCode::OK);
    // These are about the caller or the request, and say nothing of the query.
    if matches!(code.as_u16(), 400 | 401 | 403) {
        return Ok(None);
    }
    let fields: &str = call.info.parameter("fieldSelector").unwrap_or_default();
    let key: u64 = asked.key(fields);
    if !is_explaining(call) {
        record(app, call, asked, key, outcome);
        return Ok(None);
    }
    let answer: Summary = match outcome {
        Ok(Answer { value, warnings }) => Summary {
            warnings: warnings.clone(),
            count: value.count(),
            value: Some(value.sum().to_string()),
            items: (0..value.count().min(SHOWN_ITEMS)).map(|at| value.item(at)).collect(),
            ..Summary::default()
        },
        Err(error) => Summary { error: Some(error.message.clone()), ..Summary::default() },
    };
    let explanation = Explanation {
        answer: Summary { code: code.as_u16(), ..answer },
        steps: asked.explainer.take_steps(),
        shows_every_member: asked.explainer.detail == Detail::Everything,
        history: app.history.history(key),
    };
    let document = Document::new("fleet-metrics/v1", "Explanation", serde_json::json!(explanation));
    Ok(Some(document.render(negotiate(&call.headers, &[])?.encoding)))
}

fn record(
    app: &App,
    call: &Call,
    asked: &FleetQuery,
    key: u64,
    outcome: &Result<Answer<impl Summed>, ApiError>,
) {
    let (state, sum): (AnswerState, Sum) = match outcome {
        Ok(answer) if answer.value.count() > MAX_RECORDED_ITEMS => return,
        Ok(answer) if answer.warnings.is_empty() => (AnswerState::Whole, answer.value.sum()),
        Ok(answer) => (AnswerState::Flagged, answer.value.sum()),
        Err(_) => (AnswerState::Refused, Sum::default()),
    };
    let rounded = |amount: Quantity| (amount.nanos() as f64 / 1e9) as f32;
    let point = Point {
        time: jiff::Timestamp::now().as_second() as u32,
        state,
        items: sum.items as u16,
        value: rounded(sum.value),
        memory: sum.memory.map_or(0.0, rounded),
    };
    // A name that never existed is a slip, and neither that nor a flood of new names is news.
    let is_slip: bool = outcome.as_ref().is_err_and(|it| matches!(it.code.as_u16(), 404 | 429));
    let namespace: Option<&str> = (!is_slip).then(|| asked.query.party());
    let Some(Turn { last }) = app.history.record(key, point, namespace) else { return };
    let steps: Vec<Step> = asked.explainer.take_steps();
    let accounts = || steps.iter().flat_map(|step| &step.members);
    let members: Vec<&str> =
        accounts().filter(|it| it.is_troubled).map(|it| &*it.name).take(LOGGED_MEMBERS).collect();
    let parts = accounts().filter_map(|it| Some(format!("{}={}", it.name, it.value.as_ref()?)));
    let (members, parts) =
        (members.join(","), parts.take(LOGGED_MEMBERS).collect::<Vec<String>>().join(","));
    let causes: String = match outcome {
        Ok(answer) => answer.warnings.join("; "),
        Err(error) => error.message.clone(),
    };
    // The query string itself stays out of the log: careless clients put tokens there.
    let selectors = ["labelSelector", "metricLabelSelector"].into_iter().filter_map(|name| {
        Some(format!("{name}={}", call.info.parameter(name).filter(|text| !text.is_empty())?))
    });
    let query: String =
        format!("{}?{}", call.info.path, selectors.collect::<Vec<String>>().join("&"));
    let (query, caller) =
        (printable(query.trim_end_matches('?'), 500), printable(call.user.name(), 200));
    let value: Option<String> = outcome.is_ok().then(|| sum.to_string());
    let before: Option<String> =
        last.filter(|last| last.state != AnswerState::Refused).map(|last| last.value.to_string());
    match state {
        AnswerState::Whole => tracing::info!(caller, query, value, before, "query recovered"),
        AnswerState::Flagged => {
            tracing::warn!(
                caller,
                query,
                members,
                causes,
                value,
                parts,
                before,
                "query turned flagged"
            );
        }
        AnswerState::Refused => {
            tracing::warn!(caller, query, members, causes, parts, before, "query turned refused");
        }
    }
}
