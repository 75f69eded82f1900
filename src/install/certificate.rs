//! The serving certificate: making it, keeping it, and checking it as the aggregator will.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use rustls::CertificateError;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use serde_json::Value;

use super::manifests::{decoded, secret};
use super::site::Site;
use crate::client::tls::{PROVIDER, certificates, certified_key, roots};
use crate::pki::{Authority, YEAR};

pub const SECRET: &str = "fleet-metrics-tls";
const LIFETIME: Duration = YEAR.saturating_mul(5);
/// A certificate with less time left than this is replaced.
const RENEWAL: Duration = Duration::from_secs(90 * 24 * 3600);
const PEM_END: &str = "-----END CERTIFICATE-----\n";

/// All PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Serving {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
    pub ca_bundle: Vec<u8>,
}

impl Serving {
    pub fn from_secret(secret: &Value) -> Self {
        Self {
            chain: decoded(secret, "/data/tls.crt"),
            key: decoded(secret, "/data/tls.key"),
            ca_bundle: decoded(secret, "/data/ca.crt"),
        }
    }

    pub fn to_secret(&self, site: &Site) -> Value {
        let mut object: Value = secret(
            site,
            SECRET,
            [("tls.crt", &self.chain[..]), ("tls.key", &self.key), ("ca.crt", &self.ca_bundle)],
        );
        object["type"] = "kubernetes.io/tls".into();
        object
    }

    /// The given certificate, or else the current one while it is good, or else a new one.
    pub fn choose(site: &Site, given: Option<Self>, current: Option<Self>) -> anyhow::Result<Self> {
        let name: String = site.service_name();
        let mut next: Self = match (given, &current) {
            (Some(given), Some(current))
                if given.chain == current.chain && current.check(&name, Duration::ZERO).is_ok() =>
            {
                return Ok(current.clone());
            }
            (Some(given), _) => given.check(&name, Duration::ZERO).map(|()| given)?,
            (None, Some(current)) if current.check(&name, RENEWAL).is_ok() => {
                return Ok(current.clone());
            }
            (None, _) => {
                // The CA's key is not kept, so nobody can sign another certificate with it.
                let authority =
                    Authority::new(&format!("fleet-metrics-ca-{:08x}", fastrand::u32(..)))?;
                let identity = authority.serving(&[&name], LIFETIME)?;
                Self {
                    chain: identity.certificate.into(),
                    key: identity.key.into(),
                    ca_bundle: authority.certificate.into(),
                }
            }
        };
        // Pods serve the old certificate until their mounted Secret changes, so its CA stays trusted.
        let old_bundle: String = current
            .map(|current| String::from_utf8_lossy(&current.ca_bundle).into_owned())
            .unwrap_or_default();
        for old_ca in
            old_bundle.split_inclusive(PEM_END).take(4).filter(|pem| roots(pem.as_bytes()).is_ok())
        {
            if !String::from_utf8_lossy(&next.ca_bundle).contains(old_ca.trim()) {
                next.ca_bundle.extend(format!("\n{}\n", old_ca.trim()).bytes());
            }
        }
        Ok(next)
    }

    /// Whether the aggregator will accept it for `name`, `ahead` from now.
    pub fn check(&self, name: &str, ahead: Duration) -> anyhow::Result<()> {
        certified_key(&self.chain, &self.key).context("the certificate is unusable")?;
        let chain = certificates(&self.chain)?;
        let verifier = WebPkiServerVerifier::builder_with_provider(
            Arc::new(roots(&self.ca_bundle)?),
            PROVIDER.clone(),
        )
        .build()?;
        let time =
            UnixTime::since_unix_epoch(Duration::from_secs(UnixTime::now().as_secs()) + ahead);
        let cause: String = match verifier.verify_server_cert(
            &chain[0],
            &chain[1..],
            &ServerName::try_from(name)?,
            &[],
            time,
        ) {
            Ok(_) => return Ok(()),
            Err(rustls::Error::InvalidCertificate(error)) => match error {
                CertificateError::NotValidForName
                | CertificateError::NotValidForNameContext { .. } => {
                    format!("lacks the name {name}")
                }
                CertificateError::UnknownIssuer | CertificateError::BadSignature => {
                    "does not match the caBundle".to_owned()
                }
                CertificateError::Expired | CertificateError::ExpiredContext { .. } => {
                    "has expired".to_owned()
                }
                other => format!("is not valid: {other}"),
            },
            Err(other) => format!("is not valid: {other}"),
        };
        Err(anyhow!("the certificate {cause}"))
    }
}
