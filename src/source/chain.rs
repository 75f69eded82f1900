//! Several sources of one API, in their order of precedence. A metric comes from the first that
//! lists it. If none does, each is asked in turn, since some adapters list only a placeholder.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::query::Query;

/// At least two.
pub struct Chain(Vec<Arc<dyn Source>>);

impl Chain {
    pub fn of(
        sources: impl IntoIterator<Item = Option<Arc<dyn Source>>>,
    ) -> Option<Arc<dyn Source>> {
        let mut sources: Vec<Arc<dyn Source>> = sources.into_iter().flatten().collect();
        if sources.len() < 2 { sources.pop() } else { Some(Arc::new(Self(sources))) }
    }
}

impl Source for Chain {
    fn fetch<'a>(
        &'a self,
        query: &'a Query,
        progress: &'a FetchProgress,
    ) -> BoxFuture<'a, Fetched> {
        Box::pin(async move {
            let mut last: Fetched = Ok(None);
            for source in &self.0 {
                progress.heard();
                match source.fetch(query, progress).await? {
                    Some(readings) if !readings.is_empty() => return Ok(Some(readings)),
                    nothing if source.lists(query) => return Ok(nothing),
                    // Only the first can say that there are just no values, as opposed to no metric.
                    nothing if Arc::ptr_eq(source, &self.0[0]) => last = Ok(nothing),
                    _ => {}
                }
            }
            last
        })
    }

    fn kind(&self) -> SourceKind {
        self.0[0].kind()
    }

    fn can_batch(&self, query: &Query) -> bool {
        match self.delegate(query) {
            Some(source) => source.can_batch(query),
            None => self.0.iter().all(|source| source.can_batch(query)),
        }
    }

    fn delegate(&self, query: &Query) -> Option<Arc<dyn Source>> {
        let position: usize = self.0.iter().position(|source| source.lists(query))?;
        // One that has not listed its metrics yet may turn out to have this one.
        self.0[..position]
            .iter()
            .all(|source| source.has_listed())
            .then(|| self.0[position].clone())
    }

    fn problem(&self) -> Option<String> {
        self.0.iter().find_map(|source| source.problem())
    }

    fn remark(&self) -> Option<String> {
        self.0.iter().find_map(|source| source.remark())
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        self.0.iter().for_each(|source| source.visit_metrics(visit));
    }

    fn has_listed(&self) -> bool {
        self.0.iter().all(|source| source.has_listed())
    }

    fn metrics_digest(&self) -> u64 {
        self.0.iter().fold(0, |sum, source| sum.wrapping_add(source.metrics_digest()))
    }

    fn has_offered_metrics_since(&self, time: Instant) -> bool {
        self.0[0].has_offered_metrics_since(time)
    }
}
