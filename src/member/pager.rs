//! Reads a list of a member's objects, one page at a time.

use tokio::time::sleep;

use super::api_client::{ApiClient, pause_after};
use crate::model::failure::Failure;
use crate::model::objects::{Object, Page};
use crate::model::query::Pick;
use crate::model::text::url_escaped;

const PAGE_SIZE: usize = 500;
const MAX_PAGES: usize = 4_000;
/// A page that is turned away this often in a row ends the list.
const MAX_THROTTLES: u32 = 10;

/// What is made of a list's objects.
pub trait Fold: Send + 'static {
    fn add(&mut self, object: Object<'_>) -> Result<(), Failure>;
}

pub struct Pager<'a> {
    api: &'a ApiClient,
    /// Up to where the paging parameters go.
    path: String,
    accept: &'static str,
    /// Whose line it waits in.
    namespace: Option<&'a str>,
    /// The parameters of the next request; `None` after the last page.
    next: Option<String>,
    pages: usize,
    /// The list's resource version, from the first page on.
    pub version: String,
}

impl<'a> Pager<'a> {
    pub fn new(
        api: &'a ApiClient,
        collection: &str,
        accept: &'static str,
        namespace: Option<&'a str>,
    ) -> Self {
        let (path, next) = (format!("{collection}?"), Some(format!("limit={PAGE_SIZE}")));
        Self { api, path, accept, namespace, next, pages: 0, version: String::new() }
    }

    pub fn picking(mut self, pick: &Pick) -> Self {
        self.path += &match pick {
            Pick::All => String::new(),
            Pick::Matching(selector) => {
                format!("labelSelector={}&", url_escaped(&selector.to_string()))
            }
            Pick::Named(name) => format!("fieldSelector=metadata.name%3D{}&", url_escaped(name)),
        };
        self
    }

    /// The server's own cache gives the whole list in one reply, which cannot expire.
    pub fn at_once(self) -> Self {
        Self { next: Some("resourceVersion=0".to_owned()), ..self }
    }

    pub fn is_done(&self) -> bool {
        self.next.is_none()
    }

    pub async fn read_rest<F: Fold>(&mut self, mut fold: F) -> Result<F, Failure> {
        while !self.is_done() {
            fold = self.read_page(fold).await?;
        }
        Ok(fold)
    }

    pub async fn read_page<F: Fold>(&mut self, mut fold: F) -> Result<F, Failure> {
        if self.pages == MAX_PAGES {
            return Err(Failure::invalid("the list does not end"));
        }
        let path: String = format!("{}{}", self.path, self.next.as_deref().unwrap_or_default());
        let mut throttles: u32 = 0;
        let reply = loop {
            match self.api.get(&path, self.accept, self.namespace).await {
                // The pages so far are worth keeping.
                Err(cause @ Failure::Throttled(_))
                    if self.pages > 0 && throttles < MAX_THROTTLES =>
                {
                    throttles += 1;
                    sleep(pause_after(&cause, throttles)).await;
                }
                other => break other?,
            }
        };
        let decode = move |body: &[u8]| {
            let Page { metadata, items } =
                serde_json::from_slice(body).map_err(Failure::invalid_json)?;
            items.into_iter().flatten().try_for_each(|object| fold.add(object))?;
            Ok((fold, metadata.resource_version.into_owned(), metadata.next_page))
        };
        let (fold, version, token) = reply.decode(decode).await?;
        (self.pages, self.version) = (self.pages + 1, version);
        self.next = (!token.is_empty())
            .then(|| format!("limit={PAGE_SIZE}&continue={}", url_escaped(&token)));
        Ok(fold)
    }
}
