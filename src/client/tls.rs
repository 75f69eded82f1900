//! PEM parsing, and the TLS settings of outgoing connections.

use std::sync::{Arc, LazyLock};

use anyhow::{Context, anyhow, ensure};
use arc_swap::ArcSwapOption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, WantsClientCert};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme,
    WantsVerifier,
};
use tokio_rustls::TlsConnector;

use super::access::Access;
use super::verifier::BundleVerifier;
use crate::model::failure::Failure;

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Arc::new(roots)
});

/// The parser's own errors are dropped here and below, because they quote the input.
pub fn certificates(pem: &[u8]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    found.ok().filter(|all| !all.is_empty()).ok_or_else(|| anyhow!("no PEM certificate found"))
}

pub fn roots(pem: &[u8]) -> anyhow::Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(pem).map_err(|e| anyhow!("CA bundle: {e}"))?);
    ensure!(!roots.is_empty(), "CA bundle: no usable certificate found");
    Ok(roots)
}

pub fn certified_key(chain: &[u8], key: &[u8]) -> anyhow::Result<Arc<CertifiedKey>> {
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| anyhow!("no PEM private key found"))?;
    let certified =
        CertifiedKey::new(certificates(chain)?, PROVIDER.key_provider.load_private_key(key)?);
    // Other errors only mean that the certificate is of a kind that cannot be compared.
    let mismatch = rustls::Error::InconsistentKeys(rustls::InconsistentKeys::KeyMismatch);
    ensure!(
        certified.keys_match() != Err(mismatch),
        "the private key does not match the certificate"
    );
    Ok(Arc::new(certified))
}

pub(super) fn for_server(
    access: &Access,
    identity: Arc<ClientIdentity>,
) -> anyhow::Result<ClientConfig> {
    let builder = match bundle_of(access).filter(|_| !access.skip_verification) {
        Some(pem) => {
            let bundle = certificates(pem).map_err(|error| anyhow!("CA bundle: {error}"))?;
            let verifier = BundleVerifier::new(bundle, PROVIDER.signature_verification_algorithms);
            let verifier = verifier.context("CA bundle: no usable certificate found")?;
            builder()?.dangerous().with_custom_certificate_verifier(verifier)
        }
        None => trusting(access, || Ok(SYSTEM_ROOTS.clone()))?,
    };
    let mut config: ClientConfig = builder.with_client_cert_resolver(identity);
    // The usual room is for hundreds of servers, and this configuration has one.
    config.resumption = rustls::client::Resumption::in_memory_sessions(16);
    config.alpn_protocols =
        [b"h2".to_vec(), b"http/1.1".to_vec()][usize::from(access.is_for_upgrade)..].to_vec();
    Ok(config)
}

/// An HTTPS proxy may be signed by a public CA, or by the cluster's as client-go expects.
pub(super) fn for_proxy(access: &Access) -> anyhow::Result<ClientConfig> {
    let builder = trusting(access, || {
        let mut all: RootCertStore = (**SYSTEM_ROOTS).clone();
        if let Some(pem) = bundle_of(access) {
            all.extend(roots(pem)?.roots);
        }
        Ok(Arc::new(all))
    })?;
    Ok(builder.with_no_client_auth())
}

/// An empty bundle stands for the system's roots.
fn bundle_of(access: &Access) -> Option<&[u8]> {
    access.ca_bundle.as_deref().filter(|pem| !pem.is_empty())
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, rustls::Error> {
    ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()
}

fn trusting(
    access: &Access,
    roots: impl FnOnce() -> anyhow::Result<Arc<RootCertStore>>,
) -> anyhow::Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let builder = builder()?;
    Ok(if access.skip_verification {
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate))
    } else {
        builder.with_root_certificates(roots()?)
    })
}

/// What it takes to begin TLS with one host.
#[derive(Clone)]
pub struct Secured {
    pub connector: TlsConnector,
    pub name: ServerName<'static>,
}

impl Secured {
    pub fn new(config: ClientConfig, host: &str) -> Result<Self, Failure> {
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())
            .map_err(|_| Failure::settings(format!("{host:?} is not a host name")))?;
        Ok(Self { connector: Arc::new(config).into(), name })
    }
}

/// The certificate that new connections present. An exec plugin can replace it.
#[derive(Debug, Default)]
pub(super) struct ClientIdentity(ArcSwapOption<CertifiedKey>);

impl ClientIdentity {
    /// Returns whether the certificate changed.
    pub fn set(&self, key: Arc<CertifiedKey>) -> bool {
        self.0.swap(Some(key.clone())).is_none_or(|old| old.cert != key.cert)
    }
}

impl ResolvesClientCert for ClientIdentity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.load_full()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

/// What skipping verification means: with no trusted key, a signature proves nothing either.
#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
