//! The one place where a member's sources for each API are put in order.

use std::sync::Arc;

use parking_lot::Mutex;

use super::api::MetricsApi;
use super::api::bypass::{Bypass, MetricsServer};
use super::chain::Chain;
use super::prometheus::{Prometheus, Setup};
use super::scrape::{ScrapeSettings, Scraping};
use crate::member::Member;
use crate::member::discovery::{Offer, Offers};
use crate::member::source::{Choice, Source};
use crate::model::query::Api;
use crate::source::connection::Connection;

/// What the sources of every member are set up with.
pub struct SourceOptions {
    pub scrape: ScrapeSettings,
    /// `None` without a control plane.
    pub metrics_server: Option<Arc<MetricsServer>>,
    /// For `compare`: an API that Prometheus can serve is not asked of the member.
    pub prefers_prometheus: bool,
}

/// The sources that a member could use, with what they keep from one choice to the next.
pub struct Candidates {
    connection: Arc<Connection>,
    member: Arc<Member>,
    pub bypass: Arc<Bypass>,
    scraping: Scraping,
    prefers_prometheus: bool,
    known: Mutex<Offered>,
}

#[derive(Default)]
struct Offered {
    /// `None` until the member has been reached.
    offers: Option<Offers>,
    prometheus: Option<Arc<Prometheus>>,
    scrapes_pods: bool,
}

impl Candidates {
    pub fn new(
        connection: &Arc<Connection>,
        member: &Arc<Member>,
        options: &SourceOptions,
    ) -> Self {
        Self {
            connection: connection.clone(),
            member: member.clone(),
            bypass: Arc::new(Bypass::new(connection.clone(), options.metrics_server.clone())),
            scraping: Scraping::new(connection, member, &options.scrape),
            prefers_prometheus: options.prefers_prometheus,
            known: Mutex::default(),
        }
    }

    pub fn set_offers(&self, offers: &Offers) {
        let mut known = self.known.lock();
        known.offers = Some(offers.clone());
        self.choose(&known);
    }

    /// `names` are those by which a shared store may know the member.
    pub fn apply_config(&self, setup: Option<&Arc<Setup>>, names: Vec<String>) {
        let mut known = self.known.lock();
        if known.prometheus.as_ref().map(|it| Arc::as_ptr(&it.setup)) != setup.map(Arc::as_ptr) {
            let previous: Option<Arc<Prometheus>> = known.prometheus.take();
            known.prometheus = setup.map(|setup| {
                let lister =
                    setup.lister(&self.connection, previous.as_deref().map(Prometheus::lister));
                Prometheus::new(setup, lister, &self.member, &names)
            });
            self.choose(&known);
            self.member.retry_now();
        }
        let scrapes_pods: bool = self.scraping.source(Api::Custom).is_some();
        if std::mem::replace(&mut known.scrapes_pods, scrapes_pods) != scrapes_pods {
            self.choose(&known);
        }
    }

    /// A member's own API comes first, then Prometheus, then scraping.
    fn choose(&self, Offered { offers, prometheus, .. }: &Offered) {
        let Some(offers) = offers else {
            let store = prometheus.as_ref().filter(|it| it.setup.is_direct());
            return self
                .member
                .sources
                .choose_routeless(Api::ALL.map(|api| store?.source(api, true)));
        };
        self.member.sources.choose_routeless(Choice::default());
        self.member.sources.choose(Api::ALL.map(|api| {
            let offer: Option<Offer> = offers[api as usize].clone();
            let is_in_use: bool = offer.is_none() || api != Api::Resource;
            let prometheus = prometheus.as_ref().and_then(|it| it.source(api, is_in_use));
            let scraping: Option<Arc<dyn Source>> = self.scraping.source(api);
            let own = |offer: Offer, stand_in: Option<Arc<dyn Source>>| -> Arc<dyn Source> {
                Arc::new(MetricsApi {
                    connection: self.connection.clone(),
                    doubted: self.member.sources.doubted.clone(),
                    bypass: self.bypass.clone(),
                    offer,
                    stand_in,
                })
            };
            match (api, offer) {
                _ if self.prefers_prometheus && prometheus.is_some() => prometheus,
                (Api::Resource, None) => prometheus.or(scraping),
                (Api::Resource, Some(offer)) => Some(own(offer, prometheus.or(scraping))),
                (_, offer) => Chain::of([offer.map(|it| own(it, None)), prometheus, scraping]),
            }
        }));
    }
}
