//! Tells a series that is gone from a cluster whose samples have stopped arriving. Old samples go on
//! showing in results for minutes, so the time of the latest scrape is the better witness.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::reply::Vector;

const MAX_CLUSTERS: usize = 10_000;

/// By cluster.
#[derive(Default)]
pub struct Liveness {
    /// When it was last scraped, where the series `up` is kept.
    scraped: HashMap<String, Instant>,
    /// When the latest request was sent that showed any series of it.
    shown: HashMap<String, Instant>,
}

/// The query whose result [`Liveness::note_scrapes`] reads.
pub fn scrapes_query(cluster_label: Option<&str>) -> String {
    match cluster_label {
        Some(label) => format!("max by ({label}) (timestamp(up{{{label}!=\"\"}}))"),
        None => "max(timestamp(up))".to_owned(),
    }
}

fn advance(times: &mut HashMap<String, Instant>, cluster: &str, time: Instant) {
    let has_room: bool = times.len() < MAX_CLUSTERS;
    match times.get_mut(cluster) {
        Some(last) => *last = time.max(*last),
        None if has_room => _ = times.insert(cluster.to_owned(), time),
        None => {}
    }
}

impl Liveness {
    pub fn last_sign(&self, cluster: &str) -> Option<Instant> {
        self.scraped.get(cluster).or_else(|| self.shown.get(cluster)).copied()
    }

    pub fn note_shown<'a>(&mut self, clusters: impl Iterator<Item = &'a String>, sent_at: Instant) {
        clusters.for_each(|cluster| advance(&mut self.shown, cluster, sent_at));
    }

    /// Ages are taken on the clock of Prometheus, which need not agree with ours.
    pub fn note_scrapes(&mut self, vector: &Vector, sent_at: Instant) {
        for (cluster, namespaces) in vector {
            let time = namespaces.values().flatten().find_map(|point| {
                let reading = point.reading?;
                let age: i128 =
                    i128::from(reading.timestamp?) - reading.value.nanos() / 1_000_000_000;
                sent_at.checked_sub(Duration::from_secs(age.max(0).try_into().ok()?))
            });
            time.into_iter().for_each(|time| advance(&mut self.scraped, cluster, time));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::prometheus::reply::vector;

    #[test]
    fn old_samples_are_no_sign_of_life() {
        let body = br#"{"status":"success","data":{"resultType":"vector","result":[{"metric":{"c":"a"},"value":[1000,"880.5"]}]}}"#;
        let (mut liveness, now) = (Liveness::default(), Instant::now() + Duration::from_secs(999));
        liveness.note_scrapes(&vector(body, Some("c"), "").unwrap(), now);
        liveness.note_shown(["a".to_owned(), "b".to_owned()].iter(), now);
        let ages =
            ["a", "b", "c"].map(|name| liveness.last_sign(name).map(|at| (now - at).as_secs()));
        assert_eq!(ages, [Some(120), Some(0), None]);
    }
}
