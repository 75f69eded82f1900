//! The source for a member whose metrics are in a Prometheus: its own, or a store that many share.

mod catalog;
mod liveness;
mod objects;
mod promql;
pub mod reply;
mod resources;
pub mod rules;
mod server;
mod setup;
pub mod template;
mod usage;
mod values;
mod view;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use crate::member::index::Indexes;
use crate::member::source::{FetchProgress, Fetched, Source, SourceKind};
use crate::model::failure::Failure;
use crate::model::query::{Api, Query};
use crate::source::connection::Connection;
use catalog::Lister;
use objects::ObjectPicker;
pub use setup::{Declaration, Setup};
use view::MemberView;

/// One member's use of one entry of the config file.
pub struct Prometheus {
    pub setup: Arc<Setup>,
    view: MemberView,
}

struct ApiSource(Arc<Prometheus>, Api);

impl Prometheus {
    pub fn new(
        setup: &Arc<Setup>,
        connection: &Arc<Connection>,
        indexes: Arc<Indexes>,
        names: Vec<String>,
    ) -> Arc<Self> {
        let lister: Arc<Lister> = setup.lister(connection);
        let names: Vec<String> = if setup.is_store() { names } else { vec![String::new()] };
        let objects = ObjectPicker { api: connection.api(), indexes };
        Arc::new(Self { setup: setup.clone(), view: MemberView { lister, names, objects } })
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
            let fetched: Fetched = match self.1 {
                Api::Resource => usage::fetch(view, query, progress).await,
                Api::Custom => values::custom(view, query, progress).await,
                Api::External => values::external(view, query, progress).await,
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

    fn can_batch(&self) -> bool {
        true
    }

    fn shares_requests(&self) -> bool {
        true
    }

    fn problem(&self) -> Option<Failure> {
        self.0.view.lister.problem()
    }

    fn remark(&self) -> Option<String> {
        let MemberView { lister, names, .. } = &self.0.view;
        let (label, _) = lister.server.cluster_label.as_ref().zip(lister.catalog())?;
        let liveness = lister.server.liveness.lock();
        let is_unknown: bool = names.iter().all(|name| liveness.last_sign(name).is_none());
        is_unknown.then(|| format!("the store shows no series whose label {label} is its name"))
    }

    fn visit_metrics(&self, visit: &mut dyn FnMut(&str, bool)) {
        let MemberView { lister, names, .. } = &self.0.view;
        lister.catalog().into_iter().for_each(|catalog| catalog.visit(names, self.1, visit));
    }

    fn has_listed(&self) -> bool {
        self.0.view.lister.catalog().is_some()
    }

    fn has_offered_metrics_since(&self, time: Instant) -> bool {
        let MemberView { lister, names, .. } = &self.0.view;
        lister.has_sign_since(names, time)
    }
}
