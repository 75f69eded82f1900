//! Which requests an agent relays. It trusts the server with these and with nothing else.

use std::borrow::Cow;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;

use crate::model::labels::is_dns_subdomain;
use crate::model::query::Api;
use crate::model::text::is_path_segment;

/// What is relayed besides the metrics APIs and the lists of pods and nodes.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "What the server may read")]
pub struct Allowlist {
    /// The kubelets' resource metrics, for the server's --scrape-kubelets
    #[arg(long)]
    pub allow_node_proxy: bool,
    /// Any page of any pod, and the lists of Services and EndpointSlices, for its --scrape-pods
    #[arg(long)]
    pub allow_pod_proxy: bool,
    /// Prometheus queries to this Service, named as in the server's config file; repeatable
    #[arg(long, value_name = "NS/NAME:PORT", value_parser = parse_service)]
    pub allow_service_proxy: Vec<(String, String)>,
}

fn parse_service(text: &str) -> Result<(String, String), &'static str> {
    let is_valid = |(namespace, target): &(&str, &str)| {
        (2..=3).contains(&target.split(':').count())
            && target.split(':').chain([*namespace]).all(is_dns_subdomain)
    };
    let parts = text.split_once('/').filter(is_valid).ok_or("expected NAMESPACE/NAME:PORT")?;
    Ok((parts.0.to_owned(), parts.1.to_owned()))
}

impl Allowlist {
    /// The error says why not.
    pub fn check(&self, method: &Method, uri: &Uri) -> Result<(), &'static str> {
        const UNKNOWN: &str = "it is not among the paths that are relayed";
        if method != Method::GET {
            return Err("only GET is relayed");
        }
        let path: &str = uri.path().strip_prefix('/').ok_or(UNKNOWN)?;
        // A pod's page may end in a slash, which changes no route of the API server's.
        let segments = path.strip_suffix('/').unwrap_or(path).split('/').map(plain_segment);
        let segments: Vec<Cow<'_, str>> = segments.collect::<Option<_>>().ok_or(UNKNOWN)?;
        let segments: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        let require = |is_allowed: bool, cure: &'static str| is_allowed.then_some(()).ok_or(cure);
        let pod_proxy = require(self.allow_pod_proxy, "the agent needs --allow-pod-proxy");
        let has_query: bool = uri.query().is_some();
        match segments[..] {
            ["apis"] | ["api", "v1", "namespaces", "kube-system"] => Ok(()),
            ["apis", group, _, ..] if Api::of_group(group).is_some() => Ok(()),
            ["api", "v1", "pods" | "nodes"] | ["api", "v1", "namespaces", _, "pods"] => Ok(()),
            ["api", "v1", "nodes", node, "proxy", "metrics", "resource"]
                if is_dns_subdomain(node) && !has_query =>
            {
                require(self.allow_node_proxy, "the agent needs --allow-node-proxy")
            }
            ["api", "v1", "namespaces", _, "pods", _, "proxy", ..] if !has_query => pod_proxy,
            ["api", "v1", "namespaces", _, "services"]
            | ["apis", "discovery.k8s.io", "v1", "namespaces", _, "endpointslices"] => pod_proxy,
            [
                "api",
                "v1",
                "namespaces",
                space,
                "services",
                target,
                "proxy",
                ..,
                "api",
                "v1",
                "query" | "series",
            ] => {
                let is_named = |it: &(String, String)| it.0 == space && it.1 == target;
                require(
                    self.allow_service_proxy.iter().any(is_named),
                    "the agent needs --allow-service-proxy with this Service",
                )
            }
            _ => Err(UNKNOWN),
        }
    }
}

/// `None` if some server on the way could read it as more or less than one segment.
fn plain_segment(raw: &str) -> Option<Cow<'_, str>> {
    let is_odd = |character: char| character.is_control() || "\\?#".contains(character);
    let segment: Cow<'_, str> = percent_decode_str(raw).decode_utf8().ok()?;
    (is_path_segment(&segment) && !segment.contains(is_odd)).then_some(segment)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn everything() -> Allowlist {
        let allow_service_proxy = vec![parse_service("m/prom:9090").unwrap()];
        Allowlist { allow_node_proxy: true, allow_pod_proxy: true, allow_service_proxy }
    }

    fn relays(allowlist: &Allowlist, path: &str) -> bool {
        allowlist.check(&Method::GET, &path.parse().unwrap()).is_ok()
    }

    #[test]
    fn each_proxy_needs_its_own_flag() {
        let plain = Allowlist::default();
        for path in [
            "/apis",
            "/api/v1/pods?watch=true",
            "/api/v1/namespaces/kube-system",
            "/apis/custom.metrics.k8s.io/v1beta2/namespaces/n/pods/%2A/qps",
        ] {
            assert!(relays(&plain, path), "{path}");
            for method in [Method::POST, Method::DELETE, Method::HEAD, Method::CONNECT] {
                assert!(plain.check(&method, &path.parse().unwrap()).is_err());
            }
        }
        let others = |edit: fn(&mut Allowlist)| {
            let mut allowlist = everything();
            edit(&mut allowlist);
            allowlist
        };
        for (path, without) in [
            ("nodes/a/proxy/metrics/resource", others(|it| it.allow_node_proxy = false)),
            ("namespaces/n/pods/p:80/proxy/stats/", others(|it| it.allow_pod_proxy = false)),
            ("namespaces/n/services", others(|it| it.allow_pod_proxy = false)),
            (
                "namespaces/m/services/prom:9090/proxy/select/api/v1/query?query=up",
                others(|it| it.allow_service_proxy.clear()),
            ),
        ] {
            let path = format!("/api/v1/{path}");
            assert!(relays(&everything(), &path) && !relays(&without, &path), "{path}");
        }
    }

    #[test]
    fn no_flag_and_no_awkward_path_reaches_anything_else() {
        for path in [
            "/",
            "/api/v1/secrets",
            "/api/v1/namespaces/kube-system/secrets",
            "/api/v1/namespaces/n/configmaps",
            "/api/v1/namespaces/n/pods/p",
            "/api/v1/namespaces/n/pods/p/exec?command=sh",
            "/api/v1/namespaces/n/pods/p/log",
            "/api/v1/namespaces/n/pods/p/proxy/../exec",
            "/api/v1/namespaces/n/pods/p/proxy/%2e%2e/exec",
            "/api/v1/namespaces/n/pods/p/proxy/%252e%252e/exec",
            "/api/v1/namespaces/n/pods/p/proxy/..%5cexec",
            "/api/v1/namespaces/n/pods/p/proxy/admin?shutdown",
            "/api/v1/namespaces/n%2Fsecrets%2Fs/pods",
            "/api/v1/namespaces/n%3F/pods",
            "/api/v1/namespaces/n%00/pods",
            "/api/v1/namespaces//pods",
            "/api/v1/pods/../secrets",
            "/api/v1/pods;/../secrets",
            "/api/v1/watch/secrets",
            "//api/v1/secrets",
            "/API/v1/pods",
            "/apis/metrics.k8s.io/v1beta1/../../../api/v1/secrets",
            "/apis/metrics.k8s.io/..%2F..%2Fapi/v1/secrets",
            "/apis/metrics.k8s.io.example/v1/things",
            "/apis/apps/v1/deployments",
            "/api/v1/nodes/a/proxy/exec/n/p/c",
            "/api/v1/nodes/a/proxy/pods",
            "/api/v1/nodes/a:2379/proxy/metrics/resource",
            "/api/v1/nodes/a/proxy/metrics/resource/../../logs",
            "/api/v1/namespaces/m/services/prom:9090/proxy/api/v1/status/config",
            "/api/v1/namespaces/m/services/prom:9091/proxy/api/v1/query",
            "/api/v1/namespaces/other/services/prom:9090/proxy/api/v1/query",
        ] {
            assert!(!relays(&everything(), path), "{path}");
        }
    }
}
