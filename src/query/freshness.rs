//! Tells when a rule's `maxAge` is not met, although nothing fails.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::result::MemberResult;
use super::warnings::name_members;
use crate::member::outcome::Samples;

/// `now` is also given in Unix milliseconds.
pub fn warning(
    members: &[(Arc<str>, MemberResult)],
    max_age: Duration,
    now: (Instant, i64),
) -> Option<String> {
    // A member that fails has a warning of its own.
    let sound = members.iter().filter(|(_, result)| result.is_sound());
    let ages =
        sound.filter_map(|(name, result)| Some((&**name, age(&result.view()?.samples, now))));
    // The source and the cache may each add that much.
    let (names, ages): (Vec<&str>, Vec<Duration>) =
        ages.filter(|(_, age)| *age > 2 * max_age).unzip();
    let oldest: Duration = ages.into_iter().max()?;
    Some(format!(
        "the data of {} is {}s old, which misses the rule's maxAge of {max_age:?}, and is used anyway; check its scrapes and their interval, or raise --cluster-api-qps",
        name_members(&names),
        oldest.as_secs()
    ))
}

/// Of the oldest custom or external value. Kubelets sample at their own pace, so usage goes by its request.
fn age(Samples { readings, rows, sent_at, .. }: &Samples, now: (Instant, i64)) -> Duration {
    let custom =
        rows.iter().filter_map(|row| readings.custom.get(*row as usize)?.reading.timestamp);
    let oldest: Option<i64> =
        custom.chain(readings.external.iter().filter_map(|it| it.reading.timestamp)).min();
    // A timestamp is cut off at whole seconds.
    let by_sample: i64 = oldest
        .map_or(0, |second| now.1.saturating_sub(second.saturating_add(1).saturating_mul(1_000)));
    (now.0 - *sent_at).max(Duration::from_millis(by_sample.max(0).unsigned_abs()))
}
