//! Keeps one result of a cluster that is listed twice.

use std::sync::Arc;

use tokio::time::Instant;

use super::result::{MemberResult, Reason};
use crate::cluster::controller::Clusters;
use crate::cluster::duplicates::{Kinship, suspects};
use crate::cluster::registry::Registry;
use crate::member::Member;
use crate::model::query::Query;

/// One member's result for one namespace, or for all.
pub struct Gathered<'a> {
    pub member: &'a Arc<Member>,
    pub namespace: Option<&'a str>,
    pub result: MemberResult,
}

/// Keeps the best result of each cluster, and returns warnings about those in doubt. All its entries
/// were asked, so that any can stand in for another. Indexes that are still being read are waited
/// for `until` then.
pub async fn count_once(
    clusters: &Clusters,
    Registry { duplicates, .. }: &Registry,
    gathered: &mut [Gathered<'_>],
    query: &Query,
    until: Instant,
) -> Vec<String> {
    let (home, mut warnings): (Option<&str>, Vec<String>) = (query.home_namespace(), Vec::new());
    let pairs: Vec<[&Arc<Member>; 2]> = match gathered {
        [] | [_] => Vec::new(),
        _ => suspects(gathered.iter().map(|it| it.member)),
    };
    if pairs.is_empty() {
        return warnings;
    }
    let is_settled = |[a, b]: &[&Arc<Member>; 2]| {
        duplicates.kinship(a, b, home) != Kinship::Unproven
            || !(a.expect_index(home) | b.expect_index(home))
    };
    clusters
        .shared
        .wait_for_status(until, || pairs.iter().filter(|it| !is_settled(it)).count() == 0)
        .await;
    gathered.sort_by_key(|it| {
        (
            it.result.view().is_none(),
            it.namespace.is_some(),
            !it.result.is_sound(),
            it.member.name(),
        )
    });
    let mut kept: Vec<&Gathered<'_>> = Vec::new();
    for own in gathered {
        let kinship = |other: &Gathered<'_>| {
            let covers: bool = other.namespace.is_none() || other.namespace == own.namespace;
            match covers && !Arc::ptr_eq(other.member, own.member) {
                true => duplicates.kinship(other.member, own.member, own.namespace.or(home)),
                false => Kinship::Different,
            }
        };
        if let Some(original) = kept.iter().find(|other| kinship(other) == Kinship::Same) {
            own.result =
                MemberResult::Absent(Reason::DuplicateOf(original.member.context.name.clone()));
            continue;
        }
        let has_rows =
            |it: &Gathered<'_>| it.result.view().is_some_and(|it| !it.samples.rows.is_empty());
        let doubtful = kept
            .iter()
            .find(|it| has_rows(it) && has_rows(own) && kinship(it) == Kinship::Unproven);
        warnings.extend(doubtful.map(|other| {
            let (a, b) = (other.member.name(), own.member.name());
            format!("members {a} and {b} may be one cluster, and both are counted; let both list pods, or exclude one")
        }));
        kept.push(own);
    }
    warnings
}
