//! Reads the replies of Prometheus's HTTP API.

use std::collections::BTreeSet;

use foldhash::HashMap;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::failure::Failure;
use crate::model::labels::Labels;
use crate::model::quantity::Quantity;
use crate::model::value::LATEST_TIMESTAMP;
use crate::model::value::Reading;

const MAX_SERIES: usize = 200_000;
const NO_VECTOR: &str = "the query gives no instant vector";

/// One series of an evaluation.
#[derive(Debug)]
pub struct VectorPoint {
    /// Without the cluster label.
    pub labels: Labels,
    /// `None` for NaN, an infinity or a native histogram.
    pub reading: Option<Reading>,
    /// As with 0 ÷ 0: the ratio or quantile of no requests.
    pub is_nan: bool,
}

/// One cluster's points by their namespace, which is empty for those without one.
pub type Namespaces = HashMap<String, Vec<VectorPoint>>;

/// By cluster. Series without that label are under the empty name.
pub type Vector = HashMap<String, Namespaces>;

/// What discovery needs of a series: its cluster, its name and the keys of its labels.
pub type Shapes = BTreeSet<(String, String, Vec<String>)>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Envelope<T> {
    status: String,
    data: Option<T>,
    warnings: Option<Vec<String>>,
    is_partial: Option<bool>,
}

fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Result<T, Failure> {
    serde_json::from_slice(text).map_err(Failure::invalid_json)
}

fn open<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Failure> {
    let Envelope { status, data, warnings, is_partial } = parse(body)?;
    // Remarks on the query itself begin like this. Any other warning is about a store that is down.
    let is_remark = |warning: &String| warning.starts_with("PromQL ");
    if is_partial == Some(true) || !warnings.iter().flatten().all(is_remark) {
        return Err(Failure::invalid("Prometheus says that it is partial"));
    }
    data.filter(|_| status == "success")
        .ok_or_else(|| Failure::invalid("Prometheus reports no success"))
}

pub fn vector(
    body: &[u8],
    cluster_label: Option<&str>,
    namespace_label: &str,
) -> Result<Vector, Failure> {
    let items: Vec<ResultItem<'_>> = items(body)?;
    if items.len() > MAX_SERIES {
        return Err(Failure::PastLimit("series in one result", MAX_SERIES));
    }
    let mut groups: HashMap<(&str, &str), Vec<VectorPoint>> = HashMap::default();
    for ResultItem { metric, value } in &items {
        let cluster: &str = cluster_label.and_then(|label| metric.get(label)).unwrap_or_default();
        let (time, text): (f64, &str) = value.unwrap_or((0.0, "+Inf"));
        let timestamp: Option<i64> = Some(time.clamp(0.0, LATEST_TIMESTAMP as f64) as i64);
        let reading: Option<Reading> =
            quantity(text)?.map(|value| Reading { value, timestamp, window_seconds: None });
        let labels: Labels = match cluster_label {
            Some(label) => metric.without(|key| key == label),
            None => metric.clone(),
        };
        let namespace: &str = metric.get(namespace_label).unwrap_or_default();
        groups.entry((cluster, namespace)).or_default().push(VectorPoint {
            labels,
            reading,
            is_nan: text == "NaN",
        });
    }
    let mut vector = Vector::default();
    for ((cluster, namespace), points) in groups {
        vector.entry(cluster.to_owned()).or_default().insert(namespace.to_owned(), points);
    }
    Ok(vector)
}

#[derive(Deserialize)]
struct ResultItem<'a> {
    metric: Labels,
    /// A native histogram has none.
    #[serde(borrow)]
    value: Option<(f64, &'a str)>,
}

/// The usual kind of result is tried first, so that a large one is read only once.
fn items(body: &[u8]) -> Result<Vec<ResultItem<'_>>, Failure> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct ResultData<'a, T> {
        result_type: &'a str,
        result: T,
    }
    let cause: Failure = match open::<ResultData<'_, Vec<ResultItem<'_>>>>(body) {
        Ok(ResultData { result_type: "vector", result }) => return Ok(result),
        Ok(_) => Failure::invalid(NO_VECTOR),
        Err(cause) => cause,
    };
    match open::<ResultData<'_, &RawValue>>(body)? {
        ResultData { result_type: "vector", .. } => Err(cause),
        ResultData { result_type: "scalar", result } => Ok(vec![ResultItem {
            metric: Labels::default(),
            value: parse(result.get().as_bytes())?,
        }]),
        _ => Err(Failure::invalid(NO_VECTOR)),
    }
}

/// `None` for NaN, an infinity, or a number beyond any quantity.
fn quantity(text: &str) -> Result<Option<Quantity>, Failure> {
    let number: f64 = text.parse().map_err(|_| Failure::invalid("a value is no number"))?;
    // Rounding drops the noise of floating point. Above a million there is none to drop, and the
    // product would add some.
    let nanos: Option<i128> = match number.abs() < 1e6 {
        true => Some((number * 1e9).round() as i128),
        false => text.parse().ok().map(Quantity::nanos),
    };
    Ok(nanos.map(Quantity::from_nanos))
}

/// A series without the cluster label is under the empty name.
pub fn shapes(body: &[u8], cluster_label: Option<&str>) -> Result<Shapes, Failure> {
    let mut shapes = Shapes::new();
    for series in open::<Vec<&RawValue>>(body)? {
        let labels: Labels = parse(series.get().as_bytes())?;
        let Some(name) = labels.get("__name__") else { continue };
        let cluster: &str = cluster_label.and_then(|label| labels.get(label)).unwrap_or_default();
        shapes.insert((
            cluster.to_owned(),
            name.to_owned(),
            labels.iter().map(|(key, _)| key.to_owned()).collect(),
        ));
        if shapes.len() > MAX_SERIES {
            return Err(Failure::PastLimit("kinds of series", MAX_SERIES));
        }
    }
    Ok(shapes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn value(extra: &str, labels: &str, text: &str) -> String {
        let body = format!(
            r#"{{"status":"success",{extra}"data":{{"resultType":"vector","result":[{{"metric":{{{labels}}},"value":[1.5,"{text}"]}}]}}}}"#
        );
        match vector(body.as_bytes(), Some("c"), "namespace") {
            Ok(vector) => {
                vector["a"][""][0].reading.map_or("none".to_owned(), |it| it.value.to_string())
            }
            Err(cause) => cause.to_string(),
        }
    }

    #[test]
    fn only_a_whole_reply_with_real_numbers_gives_readings() {
        for (extra, labels, text, expected) in [
            ("", r#""c":"a""#, "20.000000000000004", "20"),
            ("", r#""c":"a""#, "-1e-3", "-1m"),
            ("", r#""c":"a""#, "NaN", "none"),
            ("", r#""c":"a""#, "+Inf", "none"),
            ("", r#""c":"a""#, "1e300", "none"),
            ("", r#""c":"a""#, "many", "no number"),
            (
                r#""isPartial":false,"warnings":["PromQL info: not a counter"],"#,
                r#""c":"a""#,
                "7",
                "7",
            ),
            (r#""isPartial":true,"#, r#""c":"a""#, "7", "partial"),
            (r#""warnings":["receive series from a store: EOF"],"#, r#""c":"a""#, "7", "partial"),
        ] {
            let found = value(extra, labels, text);
            assert!(
                found == expected || found.starts_with("invalid") && found.contains(expected),
                "{text}: {found}"
            );
        }
    }

    #[test]
    fn a_native_histogram_costs_only_its_own_reading() {
        let body = br#"{"status":"success","data":{"resultType":"vector","result":[
            {"metric":{},"histogram":[1,{"count":"2","sum":"3"}]},{"metric":{},"value":[1,"NaN"]},{"metric":{},"value":[1,"7"]}]}}"#;
        let points = &vector(body, None, "namespace").unwrap()[""][""];
        let read: Vec<_> = points.iter().map(|it| (it.reading.is_some(), it.is_nan)).collect();
        assert_eq!(read, [(false, false), (false, true), (true, false)]);
    }

    #[test]
    fn one_series_past_the_limit_refuses_the_reply() {
        let many = |item: fn(usize) -> String| (0..200_001).map(item).collect::<Vec<_>>().join(",");
        let result = many(|_| r#"{"metric":{},"value":[1,"1"]}"#.to_owned());
        let body = format!(
            r#"{{"status":"success","data":{{"resultType":"vector","result":[{result}]}}}}"#
        );
        assert_eq!(
            vector(body.as_bytes(), None, "namespace").err(),
            Some(Failure::PastLimit("series in one result", 200_000))
        );
        let series = many(|number| format!(r#"{{"__name__":"m{number}"}}"#));
        let body = format!(r#"{{"status":"success","data":[{series}]}}"#);
        assert_eq!(
            shapes(body.as_bytes(), None).err(),
            Some(Failure::PastLimit("kinds of series", 200_000))
        );
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_number_keeps_its_value(thousandths in prop_oneof![-1_000_000_000..1_000_000_000_i64, 0..1_i64 << 49]) {
            let read: Quantity = value("", r#""c":"a""#, &(thousandths as f64 / 1e3).to_string()).parse().unwrap();
            prop_assert_eq!(read.nanos(), i128::from(thousandths) * 1_000_000);
        }
    }
}
