//! Reads a request the way kube-apiserver does. Authorization and routing both use this one
//! reading, so they cannot disagree about what was asked.

use std::borrow::Cow;
use std::str::FromStr;
use std::time::Duration;

use http::{Method, StatusCode, Uri};
use percent_encoding::percent_decode_str;
use tokio::time::Instant;

use super::status::ApiError;
use crate::model::duration::parse_duration;
use crate::model::field_selector::{FieldSelector, MetadataField};
use crate::model::text::is_path_segment;

pub const LONGEST_REQUEST: Duration = Duration::from_secs(60);
const MAX_SELECTOR_BYTES: usize = 16 << 10;
const MAX_PATH_BYTES: usize = 2 << 10;

#[derive(Debug)]
pub struct RequestInfo {
    /// Percent-decoded.
    pub path: String,
    pub verb: Cow<'static, str>,
    /// `None` for paths such as `/apis` and `/healthz`.
    pub target: Option<Target>,
    pub deadline: Instant,
    parameters: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub group: String,
    pub version: String,
    pub namespace: String,
    pub resource: String,
    /// From the path or, for a list, from a field selector that pins the name.
    pub name: String,
    pub subresource: String,
    /// Whether the path has segments that are surplus, empty, or unsafe to pass on.
    pub is_odd: bool,
}

impl RequestInfo {
    pub fn parse(method: &Method, uri: &Uri) -> Result<Self, ApiError> {
        if uri.path().len() > MAX_PATH_BYTES {
            return Err(ApiError::bad_request(format!(
                "the path is longer than {MAX_PATH_BYTES} bytes"
            )));
        }
        let path = percent_decode_str(uri.path())
            .decode_utf8()
            .map_err(|_| ApiError::bad_request("the path is not UTF-8"))?;
        let mut info = Self {
            path: path.into_owned(),
            verb: Cow::default(),
            target: None,
            deadline: Instant::now(),
            parameters: form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
                .into_owned()
                .collect(),
        };
        let timeout = info.parameter("timeout").map(parse_duration).transpose();
        let timeout =
            timeout.map_err(|cause| ApiError::bad_request(format!("invalid timeout: {cause}")))?;
        info.deadline += timeout
            .filter(|asked| !asked.is_zero())
            .map_or(LONGEST_REQUEST, |asked| asked.min(LONGEST_REQUEST));
        (info.verb, info.target) = match info.read_target(method) {
            Some((verb, target)) => (verb.into(), Some(target)),
            None => (method.as_str().to_ascii_lowercase().into(), None),
        };
        Ok(info)
    }

    fn read_target(&self, method: &Method) -> Option<(&'static str, Target)> {
        let segments: Vec<&str> = self.path.trim_matches('/').split('/').collect();
        let (group, version, rest): (&str, &str, &[&str]) = match segments.as_slice() {
            ["api", version, rest @ ..] => ("", version, rest),
            ["apis", group, version, rest @ ..] => (group, version, rest),
            _ => return None,
        };
        let (path_verb, rest): (Option<&'static str>, &[&str]) = match rest {
            [] => return None,
            ["watch", rest @ ..] if !rest.is_empty() => (Some("watch"), rest),
            ["proxy", rest @ ..] if !rest.is_empty() => (Some("proxy"), rest),
            _ => (None, rest),
        };
        let (namespace, parts): (&str, &[&str]) = match rest {
            ["namespaces", namespace] | ["namespaces", namespace, "status" | "finalize", ..] => {
                (namespace, rest)
            }
            ["namespaces", namespace, parts @ ..] => (namespace, parts),
            _ => ("", rest),
        };
        let part = |position: usize| parts.get(position).copied().unwrap_or_default().to_owned();
        let mut target = Target {
            group: group.to_owned(),
            version: version.to_owned(),
            namespace: namespace.to_owned(),
            resource: part(0),
            name: part(1),
            subresource: part(2),
            is_odd: parts.len() > 3 || !rest.iter().all(|segment| is_path_segment(segment)),
        };
        let is_watch = || {
            self.parameter("watch")
                .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
        };
        let verb: &'static str =
            path_verb.unwrap_or(match (method.as_str(), target.name.is_empty()) {
                ("GET" | "HEAD", false) => "get",
                ("GET" | "HEAD", true) if is_watch() => "watch",
                ("GET" | "HEAD", true) => "list",
                ("POST", _) => "create",
                ("PUT", _) => "update",
                ("PATCH", _) => "patch",
                ("DELETE", false) => "delete",
                ("DELETE", true) => "deletecollection",
                _ => "",
            });
        if matches!(verb, "list" | "watch") && target.name.is_empty() {
            let fields: FieldSelector = self.selector("fieldSelector").unwrap_or_default();
            target.name = fields
                .pinned(MetadataField::Name)
                .filter(|name| is_path_segment(name))
                .unwrap_or_default()
                .to_owned();
        }
        Some((verb, target))
    }

    /// The first value counts.
    pub fn parameter(&self, key: &str) -> Option<&str> {
        self.parameters.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_str())
    }

    pub fn selector<T: FromStr<Err: std::fmt::Display>>(&self, key: &str) -> Result<T, ApiError> {
        let text: &str = self.parameter(key).unwrap_or_default();
        if text.len() > MAX_SELECTOR_BYTES {
            return Err(ApiError::bad_request(format!(
                "{key} is longer than {MAX_SELECTOR_BYTES} bytes"
            )));
        }
        text.parse().map_err(|cause| ApiError::bad_request(format!("invalid {key}: {cause}")))
    }

    /// Paging options are accepted and ignored, but must make sense.
    pub fn check_list_options(&self) -> Result<(), ApiError> {
        let given = |key: &str| self.parameter(key).filter(|value| !value.is_empty());
        let invalid = |message: &str| Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, message));
        if given("limit").is_some_and(|limit| limit.parse::<i64>().is_err()) {
            return Err(ApiError::bad_request("limit must be an integer"));
        }
        if given("resourceVersionMatch").is_some() && given("resourceVersion").is_none() {
            return invalid("resourceVersionMatch needs a resourceVersion");
        }
        if given("sendInitialEvents").is_some() {
            return invalid("sendInitialEvents is not allowed on a list");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attributes_follow_kubernetes() {
        for (method, rest, expected) in [
            ("GET", "nodes", "list//nodes//"),
            ("GET", "namespaces/n/pods?watch=", "watch/n/pods//"),
            (
                "GET",
                "namespaces/n/pods?watch=False&fieldSelector=metadata.name%3Dx",
                "list/n/pods/x/",
            ),
            ("HEAD", "namespaces/n/pods/%2A/qps", "get/n/pods/*/qps"),
            ("GET", "namespaces/n/metrics/qps", "get/n/metrics/qps/"),
            ("GET", "namespaces/n%2Fpods", "list/n/pods//"),
            ("GET", "namespaces/n/status", "get/n/namespaces/n/status"),
            ("GET", "watch/nodes/x", "watch//nodes/x/"),
            ("DELETE", "nodes", "deletecollection//nodes//"),
        ] {
            let uri: Uri = format!("/apis/g/v/{rest}").parse().unwrap();
            let info = RequestInfo::parse(&method.parse().unwrap(), &uri).unwrap();
            let Target { namespace, resource, name, subresource, .. } = info.target.unwrap();
            assert_eq!(
                [info.verb.into_owned(), namespace, resource, name, subresource].join("/"),
                expected
            );
        }
    }
}
