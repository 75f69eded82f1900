//! Turns a pod's annotations into the path at which to scrape it. They are a tenant's text, and
//! the request carries our credentials, so nothing in them may lead out of that pod's proxy.

use std::collections::BTreeMap;

use crate::model::text::{is_path_segment, url_escaped};

const MAX_PATH_BYTES: usize = 512;

/// `None` if the pod does not ask to be scraped.
pub fn scrape_path(
    [namespace, name]: [&str; 2],
    annotations: &BTreeMap<String, String>,
    first_port: Option<u16>,
) -> Option<Result<String, &'static str>> {
    let annotation = |key: &str| {
        annotations
            .get(&format!("prometheus.io/{key}"))
            .map(|text| text.trim())
            .filter(|text| !text.is_empty())
    };
    annotation("scrape").filter(|text| text.eq_ignore_ascii_case("true"))?;
    let build = || {
        let port: Option<u16> = annotation("port").map_or(first_port, |text| text.parse().ok());
        let port: u16 = port
            .filter(|port| *port > 0)
            .ok_or("prometheus.io/port is missing or not a port number")?;
        let scheme: &str = match annotation("scheme").map(str::to_ascii_lowercase).as_deref() {
            None | Some("http") => "",
            Some("https") => "https:",
            Some(_) => return Err("prometheus.io/scheme must be http or https"),
        };
        let proxy: String = format!(
            "/api/v1/namespaces/{}/pods/{scheme}{}:{port}/proxy",
            url_escaped(namespace),
            url_escaped(name)
        );
        let inner = plain_path(annotation("path").unwrap_or("/metrics"))
            .filter(|_| is_plain(namespace) && is_plain(name));
        Ok(proxy
            + &inner.ok_or("prometheus.io/path must be a plain path, without .., %, ? or #")?)
    };
    Some(build())
}

fn is_plain(segment: &str) -> bool {
    is_path_segment(segment)
        && segment.bytes().all(|byte| byte.is_ascii_graphic() && !b"\\?#".contains(&byte))
}

/// `path` with a leading slash and escaped, unless it could lead anywhere but down.
fn plain_path(path: &str) -> Option<String> {
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let inner: String =
        segments.clone().map(|segment| format!("/{}", url_escaped(segment))).collect();
    let end: &str = if path.ends_with('/') { "/" } else { "" };
    (path.len() <= MAX_PATH_BYTES && segments.clone().all(is_plain)).then(|| inner + end)
}

/// The path that a pod's redirect from `current` leads to; `None` unless that is in the same pod.
pub fn redirected(current: &str, location: &str) -> Option<String> {
    // The proxy's own path has these segments: "", api, v1, namespaces, NS, pods, POD, proxy.
    let length: usize =
        current.split('/').take(8).map(|segment| segment.len() + 1).sum::<usize>() - 1;
    let (proxy, inner) = current
        .split_at_checked(length)
        .filter(|(it, _)| it.contains("/pods/") && it.ends_with("/proxy"))?;
    // The API server puts the proxy's path before the pod's own locations. Only the path is ever
    // used, so a URL that lacks it is another host's.
    let absolute: Option<&str> =
        location.split_once("//").filter(|(scheme, _)| !scheme.contains('/')).map(|it| it.1);
    let path: &str =
        absolute.map_or(Some(location), |rest| rest.find('/').map(|start| &rest[start..]))?;
    let wanted: String = match path.strip_prefix(proxy).filter(|rest| rest.starts_with('/')) {
        Some(rest) => rest.to_owned(),
        None if absolute.is_some() || path.is_empty() => return None,
        None if path.starts_with('/') => path.to_owned(),
        None => format!("{}/{path}", inner.rsplit_once('/').map_or("", |(folder, _)| folder)),
    };
    Some(format!("{proxy}{}", plain_path(&wanted)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn path_for(pairs: &[(&str, &str)]) -> Option<Result<String, &'static str>> {
        let annotations = [("scrape", "true")]
            .iter()
            .chain(pairs)
            .map(|(key, text)| (format!("prometheus.io/{key}"), (*text).to_owned()));
        scrape_path(["n", "p"], &annotations.collect(), Some(80))
    }

    #[test]
    fn follows_the_usual_annotations() {
        assert_eq!(path_for(&[]).unwrap().unwrap(), "/api/v1/namespaces/n/pods/p:80/proxy/metrics");
        let all = [("port", "9"), ("scheme", "HTTPS"), ("path", "a/b/")];
        assert_eq!(
            path_for(&all).unwrap().unwrap(),
            "/api/v1/namespaces/n/pods/https:p:9/proxy/a/b/"
        );
        assert_eq!(path_for(&[("scrape", "false")]), None);
        for bad in [
            ("port", "80/../../x"),
            ("port", "0"),
            ("scheme", "other:"),
            ("path", "/../../secrets"),
            ("path", "/%2e%2e/x"),
        ] {
            assert!(path_for(&[bad]).unwrap().is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_redirect_is_followed_only_inside_the_pod() {
        let proxy = "/api/v1/namespaces/n/pods/p:80/proxy";
        for (location, expected) in [
            (&*format!("{proxy}/metrics/"), Some("/metrics/")),
            (&format!("https://api.example{proxy}/metrics/"), Some("/metrics/")),
            ("/metrics/", Some("/metrics/")),
            ("other", Some("/a/other")),
            ("/api/v1/secrets", Some("/api/v1/secrets")),
            (&format!("{proxy}/../../q:80/proxy/metrics"), None),
            ("https://login.example/metrics", None),
            ("//login.example/metrics", None),
            ("/login?next=1", None),
            ("", None),
        ] {
            let followed = redirected(&format!("{proxy}/a/metrics"), location);
            assert_eq!(followed, expected.map(|inner| format!("{proxy}{inner}")), "{location}");
        }
        assert_eq!(redirected("/api/v1/nodes/pods/proxy/metrics/resource", "/x"), None);
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn no_annotation_or_redirect_leaves_the_proxy_path(path in "(\\.|\\.\\.|/|%2[ef]|\\\\|[a?#;@: \n]){0,8}") {
            let usual: String = path_for(&[]).unwrap().unwrap();
            let followed = [path.clone(), usual.replace("metrics", &path)].map(|location| redirected(&usual, &location));
            for built in followed.into_iter().flatten().chain(path_for(&[("path", &path)]).unwrap()) {
                let uri: http::Uri = built.parse().unwrap();
                let decoded = percent_encoding::percent_decode_str(uri.path()).decode_utf8().unwrap();
                prop_assert!(uri.query().is_none() && decoded.starts_with("/api/v1/namespaces/n/pods/p:80/proxy/"));
                prop_assert!(!decoded.contains('%') && decoded.split('/').all(|segment| segment != ".."));
            }
        }
    }
}
