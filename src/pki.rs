//! Makes certificate authorities and the certificates that they sign.

use std::time::Duration;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// Certificates start this far in the past, for clocks that are behind.
const BACKDATING: Duration = Duration::from_secs(3600);

/// A certificate and its private key, both PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

pub struct Authority {
    pub certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    pub fn new(name: &str) -> anyhow::Result<Self> {
        let mut params: CertificateParams = params(name, &[], 10 * YEAR)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), issuer: Issuer::new(params, key) })
    }

    /// `hosts` are DNS names or IP addresses. A lifetime of zero gives an expired certificate.
    pub fn serving(&self, hosts: &[&str], lifetime: Duration) -> anyhow::Result<Identity> {
        self.sign(params("fleet-metrics", hosts, lifetime)?, ExtendedKeyUsagePurpose::ServerAuth)
    }

    pub fn client(
        &self,
        user: &str,
        group: Option<&str>,
        lifetime: Duration,
    ) -> anyhow::Result<Identity> {
        let mut params: CertificateParams = params(user, &[], lifetime)?;
        if let Some(group) = group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        self.sign(params, ExtendedKeyUsagePurpose::ClientAuth)
    }

    fn sign(
        &self,
        mut params: CertificateParams,
        purpose: ExtendedKeyUsagePurpose,
    ) -> anyhow::Result<Identity> {
        params.extended_key_usages = vec![purpose];
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok(Identity {
            certificate: params.signed_by(&key, &self.issuer)?.pem(),
            key: key.serialize_pem(),
        })
    }
}

fn params(name: &str, hosts: &[&str], lifetime: Duration) -> anyhow::Result<CertificateParams> {
    let mut params =
        CertificateParams::new(hosts.iter().map(|host| (*host).to_owned()).collect::<Vec<_>>())?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    let now = rcgen::date_time_ymd(1970, 1, 1) + std::time::UNIX_EPOCH.elapsed()?;
    params.not_before = now - BACKDATING;
    params.not_after = now + lifetime - Duration::from_secs(60);
    Ok(params)
}

/// 256 random bits as text.
pub fn random_token() -> anyhow::Result<String> {
    let mut bytes = [0_u8; 32];
    let random = crate::client::tls::PROVIDER.secure_random;
    random.fill(&mut bytes).map_err(|_| anyhow::anyhow!("the system gave no random numbers"))?;
    Ok(crate::model::text::hex(&bytes))
}
