//! One entry of `prometheus` in the config file.

use std::fmt;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, bail, ensure};

use super::declaration::{Declaration, ReadFile};
use super::endpoint::{QueryEndpoint, StoreAccess};
use super::lister::Lister;
use super::promql::is_quotable;
use super::rules::Rules;
use super::server::PrometheusServer;
use crate::model::labels::is_dns_subdomain;
use crate::model::text::{is_path_segment, url_escaped};
use crate::source::connection::Connection;

/// A declaration that has been checked, with its files read.
pub struct Setup {
    place: Location,
    rules: Arc<Rules>,
    /// What `rules` was made from.
    origin: (Declaration, Option<Vec<u8>>),
}

enum Location {
    /// The path of a Service's proxy, in each member.
    Service(String),
    Url(Box<StoreAccess>, OnceLock<Arc<Lister>>),
}

impl Setup {
    pub fn load(declared: &Declaration, read: ReadFile<'_>) -> anyhow::Result<Self> {
        ensure!(declared.members.as_ref().is_none_or(|it| !it.is_empty()), "`members` is empty");
        let place: Location = match (&declared.service, &declared.url) {
            (Some(service), None) => {
                ensure!(
                    !declared.has_url_fields(),
                    "clusterLabel, clusterNames and credentials go with `url`, not with `service`"
                );
                Location::Service(proxy_path(service).with_context(|| {
                    format!("service: found {service:?}, expected NAMESPACE/NAME:PORT or NAMESPACE/https:NAME:PORT")
                })?)
            }
            (None, Some(url)) => {
                Location::Url(Box::new(declared.credentials(url, read)?), OnceLock::new())
            }
            _ => bail!("it needs either `service` or `url`"),
        };
        let file: Option<Vec<u8>> = declared.adapter_rules.as_deref().map(read).transpose()?;
        let mut rules: Rules = match declared.adapter_rules.as_ref().zip(file.as_ref()) {
            Some((path, bytes)) => {
                Rules::of_adapter(bytes).with_context(|| path.display().to_string())?
            }
            None => Rules::default(),
        };
        rules.set_queries(
            declared.queries.clone().unwrap_or_default(),
            declared.cluster_label.as_deref(),
        )?;
        ensure!(
            file.is_some() || !rules.queries.is_empty(),
            "it needs `queries` or `adapterRules`"
        );
        let setup = Self { place, rules: Arc::new(rules), origin: (declared.clone(), file) };
        setup.check_members()?;
        Ok(setup)
    }

    /// No series may count for two members.
    fn check_members(&self) -> anyhow::Result<()> {
        let ((declared, file), queries) = (&self.origin, &self.rules.queries);
        if !self.is_direct() {
            ensure!(
                queries.iter().all(|it| !it.is_fleet_wide),
                "`scope: fleet` needs the `url` of a store that has the whole fleet"
            );
            return Ok(());
        }
        let Some(label) = &declared.cluster_label else {
            let is_for_one: bool =
                matches!(declared.members.as_deref(), Some([only]) if !only.contains('*'));
            ensure!(
                declared.cluster_names.is_none()
                    && (is_for_one || file.is_none() && queries.iter().all(|it| it.is_fleet_wide)),
                "`url` needs `clusterLabel`, the name of the label that tells the members apart, or `members` with one name"
            );
            return Ok(());
        };
        ensure!(is_quotable(label), "clusterLabel: {label:?} is no label's name");
        let pairs = || declared.cluster_names.iter().flatten();
        for (member, value) in pairs() {
            ensure!(!value.is_empty(), "clusterNames: the name of {member} is empty");
            ensure!(
                pairs().filter(|(_, other)| *other == value).count() == 1,
                "clusterNames: {value:?} is given to two members"
            );
        }
        Ok(())
    }

    /// Whether it needs no route to the member.
    pub fn is_direct(&self) -> bool {
        matches!(self.place, Location::Url(..))
    }

    /// The values of the cluster label that may mean the member that goes by `names`. At least one.
    pub(super) fn cluster_names(&self, names: &[String]) -> Vec<String> {
        let declared: &Declaration = &self.origin.0;
        let pairs = || declared.cluster_names.iter().flatten();
        let given =
            pairs().find(|(member, _)| names.iter().any(|it| it.eq_ignore_ascii_case(member)));
        let free = names.iter().filter(|name| pairs().all(|(_, taken)| taken != *name));
        match (given, free.cloned().collect::<Vec<String>>()) {
            _ if declared.cluster_label.is_none() => vec![String::new()],
            (Some((_, value)), _) => vec![value.clone()],
            (None, own) if own.is_empty() => vec!["(given to another member)".to_owned()],
            (None, own) => own,
        }
    }

    /// All members of a store get the same one. What the `previous` one has found out is kept where only
    /// credentials or other parts of the config file have changed.
    pub fn lister(
        &self,
        connection: &Arc<Connection>,
        previous: Option<(&Self, &Arc<Lister>)>,
    ) -> Arc<Lister> {
        let kept = previous.filter(|it| it.0.origin == self.origin).map(|it| it.1.clone());
        let start = |endpoint: QueryEndpoint| {
            let server = PrometheusServer::new(
                endpoint,
                self.origin.0.cluster_label.clone(),
                &connection.context,
            );
            Lister::new(server, self.rules.clone())
        };
        match &self.place {
            Location::Service(path) => kept
                .unwrap_or_else(|| start(QueryEndpoint::Proxy(connection.clone(), path.clone()))),
            Location::Url(credentials, shared) => {
                let renewed = || kept.inspect(|it| it.server.endpoint.renew(credentials));
                shared
                    .get_or_init(|| {
                        renewed().unwrap_or_else(|| {
                            start(QueryEndpoint::direct(credentials, &connection.context))
                        })
                    })
                    .clone()
            }
        }
    }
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
    fn a_name_that_is_given_to_one_member_is_no_other_ones() {
        let entry = "{url: 'http://p', clusterLabel: c, clusterNames: {Member1: west}, queries: [{name: a, query: b}]}";
        let setup =
            Setup::load(&serde_saphyr::from_str(entry).unwrap(), &mut |_| unreachable!()).unwrap();
        let names = |own: [&str; 2]| setup.cluster_names(&own.map(str::to_owned));
        assert_eq!([names(["member1", "admin"]), names(["west", "other"])], [["west"], ["other"]]);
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
            (format!("url: 'http://p', members: ['a*'], {queries}"), "with one name"),
            (
                format!(
                    "url: 'http://p', clusterLabel: c, clusterNames: {{a: x, b: x}}, {queries}"
                ),
                "two members",
            ),
            (format!("url: 'http://p', members: [a], username: u, {queries}"), "passwordFile"),
            (format!("url: 'http://p', members: [a], certFile: c, {queries}"), "keyFile"),
            (
                format!(
                    "url: 'http://p', members: [a], google: {{}}, sigv4: {{region: r}}, {queries}"
                ),
                "only one of",
            ),
            (
                format!("url: 'http://p', members: [a], sigv4: {{region: 'a/b'}}, {queries}"),
                "region",
            ),
            (
                "service: m/p:1, queries: [{name: a, query: b, scope: Fleet}]".to_owned(),
                "needs the `url`",
            ),
            (
                "service: m/p:1, queries: [{name: a, query: b, scope: all}]".to_owned(),
                "member or fleet",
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
