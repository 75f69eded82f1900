//! Checks a server's certificate against a CA bundle as Go does, no more and no less strictly.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{FromDer, X509Certificate, X509Version};

/// One certificate of the bundle.
#[derive(Debug)]
struct Trusted {
    der: CertificateDer<'static>,
    /// In Unix seconds.
    validity: [i64; 2],
    may_sign: bool,
    may_serve: bool,
}

#[derive(Debug)]
pub struct BundleVerifier {
    bundle: Vec<Trusted>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trusted {
    fn read(der: CertificateDer<'static>) -> Option<Self> {
        let (_, parsed) = X509Certificate::from_der(&der).ok()?;
        let is_authority: bool = parsed.version() == X509Version::V1 || parsed.is_ca();
        let may_sign: bool =
            is_authority && parsed.key_usage().ok()?.is_none_or(|it| it.value.key_cert_sign());
        let purposes = parsed.extended_key_usage().ok()?;
        let may_serve: bool = purposes.is_none_or(|it| it.value.server_auth || it.value.any);
        let validity =
            [parsed.validity().not_before, parsed.validity().not_after].map(|it| it.timestamp());
        Some(Self { der, validity, may_sign, may_serve })
    }

    fn check(&self, now: UnixTime) -> Result<(), CertificateError> {
        match now.as_secs() as i64 {
            now if now < self.validity[0] => Err(CertificateError::NotValidYet),
            now if now > self.validity[1] => Err(CertificateError::Expired),
            _ if !self.may_serve => Err(CertificateError::InvalidPurpose),
            _ => Ok(()),
        }
    }
}

impl BundleVerifier {
    /// `None` if no certificate can be read.
    pub fn new(
        bundle: Vec<CertificateDer<'static>>,
        algorithms: WebPkiSupportedAlgorithms,
    ) -> Option<Arc<Self>> {
        let bundle: Vec<Trusted> = bundle.into_iter().filter_map(Trusted::read).collect();
        (!bundle.is_empty()).then(|| Arc::new(Self { bundle, algorithms }))
    }
}

impl ServerCertVerifier for BundleVerifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(presented)?;
        // A certificate that is itself in the bundle needs no issuer, even if it is marked as a CA.
        if let Some(trusted) = self.bundle.iter().find(|trusted| trusted.der == *presented) {
            trusted.check(now)?;
        } else {
            let authorities = || self.bundle.iter().filter(|trusted| trusted.may_sign);
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(
                authorities().filter(|it| it.check(now).is_ok()).map(|it| it.der.clone()),
            );
            if roots.is_empty() {
                // This names the cause, such as an expired CA.
                authorities().try_for_each(|authority| authority.check(now))?;
            }
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        verify_server_name(&parsed, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rcgen::{
        BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    };

    type Made = (CertificateDer<'static>, Issuer<'static, KeyPair>);

    fn make(traits: &str, issuer: Option<&Made>) -> Made {
        let mut params =
            CertificateParams::new([
                if traits.contains("misnamed") { "other" } else { "member" }.to_owned()
            ])
            .unwrap();
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, format!("{traits} {}", issuer.is_some()));
        if traits.contains("ca") {
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        }
        if traits.contains("expired") {
            params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        }
        if traits.contains("client") {
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        }
        let algorithm = if traits.contains("p521") {
            &rcgen::PKCS_ECDSA_P521_SHA512
        } else {
            &rcgen::PKCS_ECDSA_P256_SHA256
        };
        let key = KeyPair::generate_for(algorithm).unwrap();
        let certificate =
            issuer.map_or_else(|| params.self_signed(&key), |it| params.signed_by(&key, &it.1));
        (certificate.unwrap().der().clone(), Issuer::new(params, key))
    }

    #[test]
    fn trusts_what_go_trusts() {
        for (issuer, server, bundled, expected) in [
            (Some("ca"), "", "issuer", true),
            (Some("ca p521"), "p521", "issuer", true),
            (Some("ca"), "", "server", true),
            (Some("ca"), "ca", "server", true),
            (None, "ca", "server", true),
            (None, "", "server", true),
            (None, "ca expired", "server", false),
            (None, "ca misnamed", "server", false),
            (None, "client", "server", false),
            (Some("ca"), "", "stranger", false),
            (Some("ca"), "expired", "issuer", false),
            (Some("ca"), "misnamed", "issuer", false),
            (Some("ca expired"), "", "issuer", false),
            (Some("leaf"), "", "issuer", false),
        ] {
            let made = issuer.map(|traits| make(traits, None));
            let presented = make(server, made.as_ref()).0;
            let trusted = match bundled {
                "server" => presented.clone(),
                "issuer" => made.unwrap().0,
                _ => make("ca", None).0,
            };
            let algorithms =
                rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
            let verifier = BundleVerifier::new(vec![trusted], algorithms).unwrap();
            let name = ServerName::try_from("member").unwrap();
            let outcome = verifier.verify_server_cert(&presented, &[], &name, &[], UnixTime::now());
            assert_eq!(outcome.is_ok(), expected, "{issuer:?}, {server:?}, {bundled}: {outcome:?}");
        }
    }
}
