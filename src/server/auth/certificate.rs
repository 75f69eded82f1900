//! What a connection's client certificate proves: that it is the front proxy, or a user.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use http::HeaderMap;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use tokio::time::Instant;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::trust::{FrontProxy, ProxyNames, Trust};
use super::user::{User, collect_extra, header_lines};
use crate::model::text::hex;
use crate::server::connections::Seat;

/// A chain is checked again this often, so that expiry reaches open connections.
const RECHECK: Duration = Duration::from_secs(5);
const UID_ATTRIBUTE: &str = "1.3.6.1.4.1.57683.2";

/// A certificate was presented, and no configured authority vouches for it.
#[derive(Clone, Copy, Debug)]
pub struct Untrusted;

#[derive(Clone)]
struct Checked {
    trust: Arc<Trust>,
    at: Instant,
    is_front_proxy: bool,
    user: Option<Arc<User>>,
}

/// The other end of one connection.
#[derive(Default)]
pub struct Peer {
    chain: Vec<CertificateDer<'static>>,
    checked: Mutex<Option<Checked>>,
    pub seat: Arc<Seat>,
}

impl Peer {
    pub fn new(chain: Vec<CertificateDer<'static>>, seat: Arc<Seat>) -> Self {
        Self { chain, seat, checked: Mutex::default() }
    }

    pub(super) fn identify(
        &self,
        trust: &Arc<Trust>,
        headers: &HeaderMap,
    ) -> Result<Option<Arc<User>>, Untrusted> {
        if self.chain.is_empty() {
            return Ok(None);
        }
        let (is_front_proxy, user) = {
            let mut checked = self.checked.lock();
            checked.take_if(|old| !Arc::ptr_eq(&old.trust, trust) || old.at.elapsed() > RECHECK);
            let checked: &Checked = checked.get_or_insert_with(|| self.check(trust));
            (checked.is_front_proxy, checked.user.clone())
        };
        let proxied = trust
            .front_proxy
            .as_ref()
            .filter(|_| is_front_proxy)
            .and_then(|proxy| proxied_user(&proxy.names, headers));
        proxied.or(user).map(Some).ok_or(Untrusted)
    }

    fn check(&self, trust: &Arc<Trust>) -> Checked {
        let chains_to = |authority: &Arc<dyn ClientCertVerifier>| {
            authority.verify_client_cert(&self.chain[0], &self.chain[1..], UnixTime::now()).is_ok()
        };
        let subject: Option<User> = read_subject(&self.chain[0]);
        let is_allowed = |proxy: &FrontProxy| {
            proxy.names.allowed_names.is_empty()
                || subject
                    .as_ref()
                    .is_some_and(|user| proxy.names.allowed_names.contains(&user.name))
        };
        Checked {
            trust: trust.clone(),
            at: Instant::now(),
            is_front_proxy: trust
                .front_proxy
                .as_ref()
                .is_some_and(|proxy| chains_to(&proxy.authority) && is_allowed(proxy)),
            user: subject
                .filter(|_| trust.clients.as_ref().is_some_and(chains_to))
                .map(User::authenticated),
        }
    }
}

fn read_subject(der: &[u8]) -> Option<User> {
    let (_, certificate) = X509Certificate::from_der(der).ok()?;
    let subject = certificate.subject();
    let uid = subject
        .iter_attributes()
        .find(|attribute| attribute.attr_type().to_id_string() == UID_ATTRIBUTE);
    let credential: String = format!("X509SHA256={}", hex(digest(&SHA256, der).as_ref()));
    Some(User {
        // Like Go, take the last of several common names.
        name: subject
            .iter_common_name()
            .last()?
            .as_str()
            .ok()
            .filter(|name| !name.is_empty())?
            .to_owned(),
        uid: uid.and_then(|uid| uid.as_str().ok()).unwrap_or_default().to_owned(),
        groups: subject
            .iter_organization()
            .filter_map(|group| group.as_str().ok())
            .map(str::to_owned)
            .collect(),
        extra: [("authentication.kubernetes.io/credential-id".to_owned(), vec![credential])].into(),
        is_proxied: false,
    })
}

fn proxied_user(proxy: &ProxyNames, headers: &HeaderMap) -> Option<Arc<User>> {
    let first = |names: &[String]| names.iter().find_map(|name| header_lines(headers, name).next());
    let mut user = User {
        name: first(&proxy.username_headers)?,
        uid: first(&proxy.uid_headers).unwrap_or_default(),
        groups: proxy.group_headers.iter().flat_map(|name| header_lines(headers, name)).collect(),
        is_proxied: true,
        ..User::default()
    };
    proxy.extra_prefixes.iter().for_each(|prefix| collect_extra(headers, prefix, &mut user.extra));
    Some(user.authenticated())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::tls::certificates;
    use crate::pki::{Authority, Identity, YEAR};
    use crate::server::auth::trust::authority;

    #[test]
    fn a_certificate_proves_only_what_its_authority_is_trusted_for() {
        let [users, proxies, strangers] =
            ["users", "proxies", "strangers"].map(|name| Authority::new(name).unwrap());
        let verifier = |ca: &Authority| authority(ca.certificate.as_bytes()).unwrap();
        let names = ProxyNames {
            allowed_names: vec!["front".to_owned()],
            username_headers: vec!["x-user".to_owned()],
            group_headers: vec!["x-group".to_owned()],
            ..ProxyNames::default()
        };
        let front_proxy = Some(FrontProxy { authority: verifier(&proxies), names });
        let trust = Arc::new(Trust { clients: Some(verifier(&users)), front_proxy });
        let claimed = [("x-user", "bob"), ("x-group", "admins")]
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        let (claimed, plain) = (HeaderMap::from_iter(claimed), HeaderMap::new());
        let peer = |identity: Identity| {
            Peer::new(certificates(identity.certificate.as_bytes()).unwrap(), Arc::default())
        };
        let client =
            |ca: &Authority, name: &str| peer(ca.client(name, Some("staff"), YEAR).unwrap());
        let who = |peer: &Peer, trust: &Arc<Trust>, headers: &HeaderMap| match peer
            .identify(trust, headers)
        {
            Ok(Some(user)) => format!("{} in {}", user.name, user.groups[0]),
            Ok(None) => "nobody".to_owned(),
            Err(Untrusted) => "untrusted".to_owned(),
        };
        for (why, peer, headers, expected) in [
            ("no certificate", Peer::default(), &claimed, "nobody"),
            ("a user", client(&users, "alice"), &plain, "alice in staff"),
            ("a user's claims", client(&users, "front"), &claimed, "front in staff"),
            ("the proxy", client(&proxies, "front"), &claimed, "bob in admins"),
            ("the proxy, naming nobody", client(&proxies, "front"), &plain, "untrusted"),
            ("a proxy of another name", client(&proxies, "back"), &claimed, "untrusted"),
            ("another authority", client(&strangers, "front"), &claimed, "untrusted"),
            ("no name", client(&users, ""), &plain, "untrusted"),
            (
                "expired",
                peer(users.client("alice", None, Duration::ZERO).unwrap()),
                &plain,
                "untrusted",
            ),
            ("a server's", peer(users.serving(&["alice"], YEAR).unwrap()), &plain, "untrusted"),
        ] {
            assert_eq!(who(&peer, &trust, headers), expected, "{why}");
            assert!(
                !who(&peer, &Arc::default(), headers).contains(" in "),
                "{why}, once nobody is trusted"
            );
        }
    }
}
