//! The source for a member whose metrics are in a Prometheus: its own, or a store that many share.

pub mod analysis;
mod catalog;
mod declaration;
mod endpoint;
mod items;
mod lister;
mod liveness;
mod login;
mod losses;
mod metric_query;
mod objects;
pub mod promql;
pub mod reply;
mod resources;
pub mod rewrite;
pub mod rules;
mod server;
mod setup;
pub mod template;
mod usage;
mod values;
mod view;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::member::Member;
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::query::{Api, Query};
pub use declaration::Declaration;
use lister::{LastListing, Lister};
use metric_query::MetricQuery;
use objects::ObjectPicker;
pub use setup::Setup;
use view::MemberView;

/// Only a query shows that a member's samples arrive again, so an older finding is not reported.
const STOPPAGE_MEMORY: Duration = Duration::from_secs(60);

/// One member's use of one entry of the config file.
pub struct Prometheus {
    pub setup: Arc<Setup>,
    view: MemberView,
}

struct ApiSource(Arc<Prometheus>, Api);

impl Prometheus {
    /// The member goes by `names`.
    pub fn new(
        setup: &Arc<Setup>,
        lister: Arc<Lister>,
        member: &Member,
        names: &[String],
    ) -> Arc<Self> {
        let objects = ObjectPicker {
            api: member.api.clone(),
            indexes: member.indexes.clone(),
            pods: member.pod_stores.clone(),
        };
        let view = MemberView {
            lister,
            names: setup.cluster_names(names),
            objects,
            stoppage: Mutex::default(),
        };
        Arc::new(Self { setup: setup.clone(), view })
    }

    pub fn lister(&self) -> (&Setup, &Arc<Lister>) {
        (&self.setup, &self.view.lister)
    }

    /// `None` if no rule or query is for that API. Its names are listed once it `is_in_use`.
    pub fn source(self: &Arc<Self>, api: Api, is_in_use: bool) -> Option<Arc<dyn Source>> {
        if !self.view.rules().serve(api) {
            return None;
        }
        if is_in_use {
            self.view.lister.start();
        }
        Some(Arc::new(ApiSource(self.clone(), api)))
    }
}

impl Source for ApiSource {
    fn fetch<'a>(
        &'a self,
        query: &'a Query,
        progress: &'a FetchProgress,
    ) -> BoxFuture<'a, Fetched> {
        let view: &MemberView = &self.0.view;
        Box::pin(async move {
            view.lister.start();
            let fetched: Fetched = match MetricQuery::new(view, query) {
                Some(asked) => Box::pin(asked.fetch(progress)).await,
                None if self.1 == Api::Resource => {
                    Box::pin(usage::fetch(view, query, progress)).await
                }
                None => Ok(None),
            };
            if fetched.as_ref().is_ok_and(|found| found.as_ref().is_none_or(|it| it.is_empty())) {
                view.lister.doubt();
            }
            fetched
        })
    }

    fn kind(&self) -> SourceKind {
        SourceKind::Prometheus
    }

    fn can_batch(&self, query: &Query) -> bool {
        match self.1 {
            _ if query.kind().is_none() => false,
            Api::Resource => usage::can_batch(&self.0.view, query),
            _ => MetricQuery::new(&self.0.view, query).is_some_and(|it| it.can_batch()),
        }
    }

    fn lists(&self, query: &Query) -> bool {
        MetricQuery::new(&self.0.view, query).is_some_and(|it| it.is_listed())
    }

    fn shares_requests(&self) -> bool {
        true
    }

    fn problem(&self) -> Option<String> {
        let MemberView { lister, stoppage, .. } = &self.0.view;
        let stoppage = stoppage.lock().clone().filter(|(_, at)| at.elapsed() < STOPPAGE_MEMORY);
        let (place, cause) = lister
            .listed
            .borrow()
            .problem
            .clone()
            .or(stoppage.map(|(cause, _)| (String::new(), cause)))?;
        // The cure for a refusal is about a member's API server.
        let is_stores: bool =
            self.0.setup.is_direct() && (cause.has_code(401) || cause.has_code(403));
        let cause: String = if is_stores { cause.to_string() } else { cause.with_cure() };
        Some(format!("prometheus: {place}{cause}"))
    }

    fn remark(&self) -> Option<String> {
        let view: &MemberView = &self.0.view;
        let LastListing { catalog, scrapes, .. } = &*view.lister.listed.borrow();
        let (catalog, scrapes) = catalog.as_ref().zip(scrapes.as_ref())?;
        match view.names.iter().any(|name| scrapes.has(name)) {
            true => catalog.dropped.as_ref().map(|it| format!("the series {it} has a name that cannot be served")),
            false if view.names.iter().any(|name| view.is_shown(name)) => {
                Some("Prometheus has no series `up` for it, so a rate fades unnoticed if its samples stop".to_owned())
            }
            false => Some(view.unknown_name().to_string()),
        }
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        let MemberView { lister, names, .. } = &self.0.view;
        lister.catalog().into_iter().for_each(|catalog| catalog.visit(names, self.1, visit));
    }

    fn has_listed(&self) -> bool {
        self.0.view.lister.catalog().is_some()
    }

    fn has_offered_metrics_since(&self, time: Instant) -> bool {
        let view: &MemberView = &self.0.view;
        view.names.iter().any(|name| view.server().last_shown(name) >= Some(time))
    }
}
