//! A caller's identity, and the headers that can carry one.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use http::HeaderMap;

pub const MASTERS: &str = "system:masters";
pub const ANONYMOUS: &str = "system:anonymous";
pub const AUTHENTICATED: &str = "system:authenticated";
pub const UNAUTHENTICATED: &str = "system:unauthenticated";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) groups: Vec<String>,
    pub(super) extra: BTreeMap<String, Vec<String>>,
    /// Whether the control plane forwarded the request, and so has authorized it itself.
    pub(super) is_proxied: bool,
}

impl User {
    pub fn anonymous() -> Arc<Self> {
        static USER: LazyLock<Arc<User>> = LazyLock::new(|| {
            Arc::new(User {
                name: ANONYMOUS.into(),
                groups: vec![UNAUTHENTICATED.into()],
                ..User::default()
            })
        });
        USER.clone()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is the aggregator itself, which checks that we are there and reads our discovery.
    pub fn is_aggregator(&self) -> bool {
        self.is_proxied && matches!(&*self.name, "system:kube-aggregator" | "system:aggregator")
    }

    pub(super) fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    /// Adds the group that every known user belongs to.
    pub(super) fn authenticated(mut self) -> Arc<Self> {
        if self.name != ANONYMOUS && !self.is_in(AUTHENTICATED) && !self.is_in(UNAUTHENTICATED) {
            self.groups.push(AUTHENTICATED.to_owned());
        }
        Arc::new(self)
    }
}

/// The non-empty values of one header, each line whole.
pub fn header_lines(headers: &HeaderMap, name: &str) -> impl Iterator<Item = String> {
    // A request has few headers, and a lookup would first parse and hash the name.
    let named = headers.iter().filter(|(own, _)| own.as_str().eq_ignore_ascii_case(name));
    named
        .filter(|(_, value)| !value.is_empty())
        .map(|(_, value)| String::from_utf8_lossy(value.as_bytes()).into_owned())
}

/// Adds the headers whose names begin with `prefix`, which must be in lower case.
pub fn collect_extra(headers: &HeaderMap, prefix: &str, extra: &mut BTreeMap<String, Vec<String>>) {
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix(prefix) {
            let key = percent_encoding::percent_decode_str(key).decode_utf8().unwrap_or(key.into());
            extra
                .entry(key.into_owned())
                .or_default()
                .push(String::from_utf8_lossy(value.as_bytes()).into_owned());
        }
    }
}
