//! `Impersonate-*` headers. The aggregator resolves these itself, so only direct callers send them.

use std::sync::Arc;

use http::HeaderMap;

use super::user::{ANONYMOUS, UNAUTHENTICATED, User, collect_extra, header_lines};
use crate::server::request::Target;
use crate::server::status::ApiError;

const GROUP: &str = "authentication.k8s.io";

/// The user to act as, and everything that the caller must be allowed to impersonate.
type Impersonation = (Arc<User>, Vec<Target>);

pub fn requested(headers: &HeaderMap) -> Result<Option<Impersonation>, ApiError> {
    if !headers.keys().any(|name| name.as_str().starts_with("impersonate-")) {
        return Ok(None);
    }
    let name = header_lines(headers, "impersonate-user").next();
    let mut user = User {
        name: name.ok_or_else(|| {
            ApiError::bad_request("impersonation needs an Impersonate-User header")
        })?,
        uid: header_lines(headers, "impersonate-uid").next().unwrap_or_default(),
        groups: header_lines(headers, "impersonate-group").collect(),
        ..User::default()
    };
    collect_extra(headers, "impersonate-extra-", &mut user.extra);

    let target = |group: &str, resource: &str, name: &str| Target {
        group: group.to_owned(),
        resource: resource.to_owned(),
        name: name.to_owned(),
        ..Target::default()
    };
    let mut needs: Vec<Target> =
        user.groups.iter().map(|group| target("", "groups", group)).collect();
    needs.extend((!user.uid.is_empty()).then(|| target(GROUP, "uids", &user.uid)));
    for (key, values) in &user.extra {
        needs.extend(values.iter().map(|value| Target {
            subresource: key.clone(),
            ..target(GROUP, "userextras", value)
        }));
    }
    match user.name.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':')) {
        Some((namespace, account)) => {
            needs.push(Target {
                namespace: namespace.to_owned(),
                ..target("", "serviceaccounts", account)
            });
            if user.groups.is_empty() {
                user.groups = vec![
                    "system:serviceaccounts".to_owned(),
                    format!("system:serviceaccounts:{namespace}"),
                ];
            }
        }
        None => needs.push(target("", "users", &user.name)),
    }
    if user.name == ANONYMOUS && !user.is_in(UNAUTHENTICATED) {
        user.groups.push(UNAUTHENTICATED.to_owned());
    }
    Ok(Some((user.authenticated(), needs)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The user and its groups, and then each thing that must be allowed.
    fn outcome(lines: &str) -> String {
        let pairs = lines.split_whitespace().map(|line| line.split_once('=').unwrap());
        let headers = pairs.map(|(name, value)| {
            (format!("impersonate-{name}").parse().unwrap(), value.parse().unwrap())
        });
        let mut all = HeaderMap::new();
        headers.for_each(|(name, value): (http::HeaderName, _)| _ = all.append(name, value));
        let Ok(request) = requested(&all) else { return "refused".to_owned() };
        let Some((user, needs)) = request else { return "nobody".to_owned() };
        let needs = needs
            .iter()
            .map(|it| [&*it.namespace, &it.resource, &it.subresource, &it.name].join("/"));
        format!(
            "{} in {}: {}",
            user.name,
            user.groups.join(","),
            needs.collect::<Vec<_>>().join(" ")
        )
    }

    #[test]
    fn every_part_of_the_new_identity_needs_its_own_right() {
        for (lines, expected) in [
            ("", "nobody"),
            ("group=g", "refused"),
            ("uid=7", "refused"),
            ("user=", "refused"),
            ("user=u", "u in system:authenticated: /users//u"),
            (
                "user=u group=g group=h",
                "u in g,h,system:authenticated: /groups//g /groups//h /users//u",
            ),
            (
                "user=u uid=7 extra-a%2fb=c",
                "u in system:authenticated: /uids//7 /userextras/a/b/c /users//u",
            ),
            (
                "user=system:anonymous",
                "system:anonymous in system:unauthenticated: /users//system:anonymous",
            ),
            (
                "user=system:serviceaccount:n:s",
                "system:serviceaccount:n:s in system:serviceaccounts,system:serviceaccounts:n,system:authenticated: n/serviceaccounts//s",
            ),
            (
                "user=system:serviceaccount:n:s group=g",
                "system:serviceaccount:n:s in g,system:authenticated: /groups//g n/serviceaccounts//s",
            ),
        ] {
            assert_eq!(outcome(lines), expected, "{lines}");
        }
    }
}
