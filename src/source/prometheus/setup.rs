//! One entry of `prometheus` in the config file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;

use super::catalog::Lister;
use super::promql::is_label_name;
use super::rules::{NamedQuery, Rules};
use super::server::{PrometheusServer, Way};
use crate::client::Client;
use crate::client::access::Access;
use crate::client::reply::Meter;
use crate::member::context::Settings;
use crate::member::rate_limiter::RateLimiter;
use crate::model::labels::is_dns_subdomain;
use crate::model::text::{decode_file, is_path_segment, url_escaped};
use crate::source::connection::Connection;

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Declaration {
    /// Patterns; without them it is for all.
    pub members: Option<Vec<String>>,
    service: Option<String>,
    url: Option<String>,
    cluster_label: Option<String>,
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    headers: Option<BTreeMap<String, String>>,
    adapter_rules: Option<PathBuf>,
    queries: Option<Vec<NamedQuery>>,
}

/// A declaration that has been checked, with its files read.
pub struct Setup {
    place: Location,
    rules: Arc<Rules>,
}

enum Location {
    /// The path of a Service's proxy, in each member.
    Service(String),
    Store {
        client: Client,
        cluster_label: String,
        shared: OnceLock<Arc<Lister>>,
    },
}

type ReadFile<'a> = &'a mut dyn FnMut(&Path) -> anyhow::Result<Vec<u8>>;

impl Setup {
    pub fn load(declared: &Declaration, read: ReadFile<'_>) -> anyhow::Result<Self> {
        let Declaration { service, url, cluster_label, ca_file, token_file, headers, .. } =
            declared;
        ensure!(declared.members.as_ref().is_none_or(|it| !it.is_empty()), "`members` is empty");
        let place: Location = match (service, url) {
            (Some(service), None) => {
                ensure!(
                    cluster_label.is_none()
                        && ca_file.is_none()
                        && token_file.is_none()
                        && headers.is_none(),
                    "clusterLabel, caFile, tokenFile and headers go with `url`, not with `service`"
                );
                Location::Service(proxy_path(service).with_context(|| {
                    format!("service: found {service:?}, expected NAMESPACE/NAME:PORT or NAMESPACE/https:NAME:PORT")
                })?)
            }
            (None, Some(url)) => store(declared, url, read)?,
            _ => bail!("it needs either `service` or `url`"),
        };
        let mut rules: Rules = match &declared.adapter_rules {
            Some(path) => {
                Rules::of_adapter(&read(path)?).with_context(|| path.display().to_string())?
            }
            None => Rules::default(),
        };
        rules.set_queries(declared.queries.clone().unwrap_or_default())?;
        ensure!(
            declared.adapter_rules.is_some() || !rules.queries.is_empty(),
            "it needs `queries` or `adapterRules`"
        );
        Ok(Self { place, rules: Arc::new(rules) })
    }

    pub fn is_store(&self) -> bool {
        matches!(self.place, Location::Store { .. })
    }

    /// All members of a store get the same one.
    pub(super) fn lister(&self, connection: &Arc<Connection>) -> Arc<Lister> {
        let settings: Settings = connection.context.settings;
        let start = |way: Way, cluster_label: Option<String>| {
            Lister::new(
                PrometheusServer::new(way, cluster_label, &connection.context),
                self.rules.clone(),
            )
        };
        match &self.place {
            Location::Service(path) => start(Way::Proxy(connection.clone(), path.clone()), None),
            Location::Store { client, cluster_label, shared } => {
                let way = || {
                    let meter = Meter::new(connection.context.quota.sibling());
                    Way::Direct(
                        client.clone().metered(Some(meter)),
                        Box::new(RateLimiter::new(settings.qps, settings.burst)),
                    )
                };
                shared.get_or_init(|| start(way(), Some(cluster_label.clone()))).clone()
            }
        }
    }
}

fn store(declared: &Declaration, url: &str, read: ReadFile<'_>) -> anyhow::Result<Location> {
    let cluster_label: String =
        declared.cluster_label.clone().filter(|it| is_label_name(it)).context(
            "`url` needs `clusterLabel`, the name of the label that tells the members apart",
        )?;
    let mut read_token = |path: &Path| {
        let text: Option<String> = decode_file(&read(path)?).map(|text| text.trim().to_owned());
        text.filter(|it| !it.is_empty())
            .with_context(|| format!("{} holds no token", path.display()))
    };
    let access = Access {
        server: url.to_owned(),
        token: declared.token_file.as_deref().map(&mut read_token).transpose()?,
        ca_bundle: declared.ca_file.as_deref().map(read).transpose()?,
        headers: declared.headers.clone().into_iter().flatten().collect(),
        ..Access::default()
    };
    Ok(Location::Store {
        client: Client::checked(&access)?,
        cluster_label,
        shared: OnceLock::new(),
    })
}

/// `service` may end in a path prefix.
fn proxy_path(service: &str) -> Option<String> {
    let mut segments = service.trim_end_matches('/').split('/');
    let (namespace, target): (&str, &str) = (segments.next()?, segments.next()?);
    let (["https" | "http", name, port] | [name, port]) =
        target.split(':').collect::<Vec<&str>>()[..]
    else {
        return None;
    };
    let prefix = segments.map(|it| is_path_segment(it).then(|| format!("/{}", url_escaped(it))));
    let prefix: String = prefix.collect::<Option<String>>()?;
    [namespace, name, port]
        .into_iter()
        .all(is_dns_subdomain)
        .then(|| format!("/api/v1/namespaces/{namespace}/services/{target}/proxy{prefix}"))
}

/// Shows no field, since a header can hold a credential.
impl fmt::Debug for Declaration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Declaration").finish_non_exhaustive()
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Setup").finish_non_exhaustive()
    }
}

/// Each load makes a new one.
impl PartialEq for Setup {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_stays_inside_its_proxy() {
        let path = |rest: &str| Some(format!("/api/v1/namespaces/m/services/{rest}"));
        assert_eq!(proxy_path("m/prom:9090"), path("prom:9090/proxy"));
        assert_eq!(
            proxy_path("m/https:prom:web/select/0?x/"),
            path("https:prom:web/proxy/select/0%3Fx")
        );
        for bad in [
            "prom:9090",
            "m/prom",
            "m/ftp:prom:1",
            "m/prom:1/..",
            "../prom:1",
            "m/prom:1?x",
            "m/:1",
        ] {
            assert_eq!(proxy_path(bad), None, "{bad}");
        }
    }

    #[test]
    fn a_mistake_is_named_and_a_credential_is_not() {
        let queries = "queries: [{name: a, query: b}]";
        for (entry, cause) in [
            (queries.to_owned(), "either `service` or `url`"),
            ("service: m/p:1".to_owned(), "`queries` or `adapterRules`"),
            (format!("service: p, {queries}"), "NAMESPACE/NAME:PORT"),
            (format!("service: m/p:1, members: [], {queries}"), "`members` is empty"),
            (format!("service: m/p:1, tokenFile: t, {queries}"), "go with `url`"),
            (format!("url: 'http://p', {queries}"), "needs `clusterLabel`"),
            (format!("url: 'http://u:hunter2@p', clusterLabel: c, {queries}"), "no user"),
            (
                format!(
                    "url: 'http://p', clusterLabel: c, headers: {{X: \"hunter2\\0\"}}, {queries}"
                ),
                "header",
            ),
            (
                format!("url: 'http://p', clusterLabel: c, tokenFile: t, {queries}"),
                "t holds no token",
            ),
            (
                "service: m/p:1, queries: [{name: a, query: b}, {name: A, query: c}]".to_owned(),
                "twice",
            ),
            ("service: m/p:1, queries: [{name: a/b, query: c}]".to_owned(), "no metric's name"),
            ("service: m/p:1, queries: [{name: a, query: ' '}]".to_owned(), "is empty"),
        ] {
            let declared: Declaration = serde_saphyr::from_str(&format!("{{{entry}}}")).unwrap();
            let error =
                format!("{:#}", Setup::load(&declared, &mut |_| Ok(b"\n".to_vec())).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{entry}: {error}");
        }
    }
}
