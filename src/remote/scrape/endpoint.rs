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
        let path: &str = annotation("path").unwrap_or("/metrics");
        let segments = path.split('/').filter(|segment| !segment.is_empty());
        let is_plain = |segment: &str| {
            is_path_segment(segment)
                && segment.bytes().all(|byte| byte.is_ascii_graphic() && !b"\\?#".contains(&byte))
        };
        if path.len() > MAX_PATH_BYTES || !segments.clone().chain([namespace, name]).all(is_plain) {
            return Err("prometheus.io/path must be a plain path, without .., %, ? or #");
        }
        let inner: String = segments.map(|segment| format!("/{}", url_escaped(segment))).collect();
        let end: &str = if path.ends_with('/') { "/" } else { "" };
        Ok(format!(
            "/api/v1/namespaces/{}/pods/{scheme}{}:{port}/proxy{inner}{end}",
            url_escaped(namespace),
            url_escaped(name)
        ))
    };
    Some(build())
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

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn no_annotation_leaves_the_proxy_path(path in "(\\.|\\.\\.|/|%2[ef]|\\\\|[a?#;@: \n]){0,8}") {
            if let Some(Ok(built)) = path_for(&[("path", &path)]) {
                let uri: http::Uri = built.parse().unwrap();
                let decoded = percent_encoding::percent_decode_str(uri.path()).decode_utf8().unwrap();
                prop_assert!(uri.query().is_none() && decoded.starts_with("/api/v1/namespaces/n/pods/p:80/proxy/"));
                prop_assert!(!decoded.contains('%') && decoded.split('/').all(|segment| segment != ".."));
            }
        }
    }
}
