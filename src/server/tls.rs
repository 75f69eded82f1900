//! The TLS settings of the listener.

use std::sync::Arc;

use anyhow::{bail, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{
    DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme, SupportedCipherSuite,
};
use tokio::sync::watch;

use crate::client::tls::PROVIDER;

#[derive(Clone, Debug, Default)]
pub struct TlsOptions {
    pub only_tls13: bool,
    pub only_http1: bool,
    /// TLS 1.2 suites by their IANA names; empty allows all that rustls has.
    pub cipher_suites: Vec<String>,
    /// Key exchange groups by their IANA numbers; empty allows all.
    pub curves: Vec<u16>,
}

pub fn server_config(
    certificate: watch::Receiver<Arc<CertifiedKey>>,
    options: &TlsOptions,
) -> anyhow::Result<ServerConfig> {
    let mut provider: CryptoProvider = (**PROVIDER).clone();
    let mut only_tls13: bool = options.only_tls13;
    if !options.cipher_suites.is_empty() {
        // As in Go, the list does not apply to TLS 1.3, and ChaCha20's names may lack their hash.
        let is_allowed = |suite: &SupportedCipherSuite| {
            let name: &str = suite.suite().as_str().unwrap_or_default();
            suite.tls13().is_some()
                || options
                    .cipher_suites
                    .iter()
                    .any(|w| name == w || name.strip_suffix("_SHA256") == Some(w))
        };
        provider.cipher_suites.retain(is_allowed);
        only_tls13 |= provider.cipher_suites.iter().all(|suite| suite.tls13().is_some());
        if let Some(odd) = options.cipher_suites.iter().find(|name| !name.starts_with("TLS_")) {
            bail!("--tls-cipher-suites: {odd:?} is not the name of a cipher suite");
        }
    }
    if !options.curves.is_empty() {
        provider.kx_groups.retain(|group| options.curves.contains(&u16::from(group.name())));
        ensure!(
            !provider.kx_groups.is_empty(),
            "--tls-curve-preferences: only 23, 24, 29 and 4588 are supported"
        );
    }
    let versions = if only_tls13 { &[&rustls::version::TLS13][..] } else { rustls::ALL_VERSIONS };
    let mut config: ServerConfig = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)?
        .with_client_cert_verifier(Arc::new(ProofOfKey))
        .with_cert_resolver(Arc::new(CurrentCertificate(certificate)));
    config.alpn_protocols =
        [b"h2".to_vec(), b"http/1.1".to_vec()][usize::from(options.only_http1)..].to_vec();
    Ok(config)
}

#[derive(Debug)]
struct CurrentCertificate(watch::Receiver<Arc<CertifiedKey>>);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.borrow().clone())
    }
}

/// Asks for a client certificate, and checks only that the client holds its key. Who signed it is
/// checked for each request, so that a change of authority reaches open connections.
#[derive(Debug)]
struct ProofOfKey;

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(
            message,
            certificate,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signature,
            &PROVIDER.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
