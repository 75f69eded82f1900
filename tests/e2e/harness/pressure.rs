//! Loads with which one party tries to take everything.

use std::io::Write;
use std::time::Duration;

use fleet_metrics::sim::Fault;
use futures_util::future::join_all;

/// A valid list of pods' custom metrics, of about this many bytes.
pub fn bloated(bytes: usize, is_gzipped: bool) -> Fault {
    let item = |number: usize| {
        format!(
            r#"{{"describedObject":{{"kind":"Pod","namespace":"shop","name":"bloated-{number:012}","apiVersion":"/v1"}},"metric":{{"name":"big","selector":null}},"timestamp":"2026-01-01T00:00:00Z","value":"1"}}"#
        )
    };
    let items: Vec<String> = (0..bytes / (item(0).len() + 1)).map(item).collect();
    let mut json: Vec<u8> =
        format!(r#"{{"kind":"MetricValueList","items":[{}]}}"#, items.join(",")).into();
    if is_gzipped {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(&json).unwrap();
        json = encoder.finish().unwrap();
    }
    Fault::Body { json: json.into(), is_gzipped }
}

/// About 14 KiB, escaped for a URL, and different for each number.
pub fn long_selector(number: usize) -> String {
    let values: Vec<String> = (0..230).map(|value| format!("v{number:030}x{value:028}")).collect();
    format!("key+notin+({})", values.join(","))
}

/// Starts `ask` this many times a second, whether or not the earlier ones have ended.
pub async fn paced<T>(rate: usize, length: Duration, ask: impl AsyncFn(usize) -> T) -> Vec<T> {
    let began = tokio::time::Instant::now();
    let at_its_time = async |number: usize| {
        tokio::time::sleep_until(began + Duration::from_secs(number as u64) / rate as u32).await;
        ask(number).await
    };
    join_all((0..rate * length.as_secs() as usize).map(at_its_time)).await
}
