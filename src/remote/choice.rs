//! The one place where a member's source for each API is picked.

use std::sync::Arc;

use tokio::sync::Notify;

use super::adapter::bypass::{Bypass, MetricsServer};
use super::adapter::{Adapter, Offer};
use super::connection::Connection;
use super::scrape::{ScrapeSettings, Scraping};
use crate::member::source::{Choice, Source};
use crate::model::query::Api;

/// What the sources of every member are set up with.
pub struct SourceOptions {
    pub scrape: ScrapeSettings,
    /// `None` without a control plane.
    pub metrics_server: Option<Arc<MetricsServer>>,
}

/// The sources that a member could use, with what they keep from one choice to the next.
pub struct Candidates {
    connection: Arc<Connection>,
    doubted: Arc<Notify>,
    pub bypass: Arc<Bypass>,
    scraping: Scraping,
}

impl Candidates {
    pub fn new(
        connection: &Arc<Connection>,
        doubted: Arc<Notify>,
        options: &SourceOptions,
    ) -> Self {
        Self {
            connection: connection.clone(),
            doubted,
            bypass: Arc::new(Bypass::new(connection.clone(), options.metrics_server.clone())),
            scraping: Scraping::new(connection, &options.scrape),
        }
    }

    /// A member's own API comes first, then scraping. `offers` are in the order of [`Api::ALL`].
    pub fn choose(&self, offers: &[Option<Offer>; 3]) -> Choice {
        Api::ALL.map(|api| {
            let stand_in: Option<Arc<dyn Source>> = self.scraping.source(api);
            let Some(offer) = offers[api as usize].clone() else { return stand_in };
            Some(Arc::new(Adapter {
                connection: self.connection.clone(),
                doubted: self.doubted.clone(),
                bypass: self.bypass.clone(),
                offer,
                stand_in,
            }))
        })
    }
}
