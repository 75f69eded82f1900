//! One entry of `prometheus` as it is written, and the credentials that it names.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Deserializer};

use super::endpoint::StoreAccess;
use super::login::Login;
use super::login::oauth::{OAuthClient, Proof};
use super::rules::DeclaredQuery;
use crate::client::Client;
use crate::client::access::Access;
use crate::model::labels::is_dns_subdomain;
use crate::model::text::decode_file;

const AZURE_AUTHORITY: &str = "https://login.microsoftonline.com";
const AZURE_SCOPE: &str = "https://prometheus.monitor.azure.com/.default";

pub type ReadFile<'a> = &'a mut dyn FnMut(&Path) -> anyhow::Result<Vec<u8>>;

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Declaration {
    /// Patterns; without them it is for all.
    pub members: Option<Vec<String>>,
    pub(super) service: Option<String>,
    pub(super) adapter_rules: Option<PathBuf>,
    pub(super) queries: Option<Vec<DeclaredQuery>>,
    pub(super) url: Option<String>,
    pub(super) cluster_label: Option<String>,
    /// By member: what the store calls it.
    pub(super) cluster_names: Option<BTreeMap<String, String>>,
    ca_file: Option<PathBuf>,
    cert_file: Option<PathBuf>,
    key_file: Option<PathBuf>,
    headers: Option<BTreeMap<String, String>>,
    token_file: Option<PathBuf>,
    username: Option<String>,
    password_file: Option<PathBuf>,
    oauth2: Option<DeclaredOAuth>,
    #[serde(deserialize_with = "even_if_empty")]
    azure: Option<DeclaredAzure>,
    #[serde(deserialize_with = "even_if_empty")]
    google: Option<DeclaredGoogle>,
    sigv4: Option<DeclaredSigV4>,
}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct DeclaredOAuth {
    token_url: String,
    client_id: String,
    client_secret_file: PathBuf,
    scopes: Option<Vec<String>>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct DeclaredAzure {
    scope: Option<String>,
}

#[derive(Clone, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct DeclaredGoogle {}

#[derive(Clone, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct DeclaredSigV4 {
    region: String,
}

/// `google:` alone means `google: {}`.
fn even_if_empty<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    input: D,
) -> Result<Option<T>, D::Error> {
    Option::deserialize(input).map(|given: Option<T>| Some(given.unwrap_or_default()))
}

fn secret(path: &Path, what: &str, read: ReadFile<'_>) -> anyhow::Result<String> {
    let text: Option<String> = decode_file(&read(path)?).map(|text| text.trim().to_owned());
    text.filter(|it| !it.is_empty()).with_context(|| format!("{} holds no {what}", path.display()))
}

impl Declaration {
    pub(super) fn has_url_fields(&self) -> bool {
        let Self { members, service, adapter_rules, queries, .. } = self.clone();
        *self != Self { members, service, adapter_rules, queries, ..Self::default() }
    }

    pub(super) fn credentials(&self, url: &str, read: ReadFile<'_>) -> anyhow::Result<StoreAccess> {
        let Self {
            cert_file,
            key_file,
            token_file,
            username,
            password_file,
            oauth2,
            azure,
            google,
            sigv4,
            ..
        } = self;
        ensure!(cert_file.is_some() == key_file.is_some(), "certFile and keyFile go together");
        ensure!(
            username.is_some() == password_file.is_some(),
            "username and passwordFile go together"
        );
        let ways = [
            token_file.is_some(),
            username.is_some(),
            oauth2.is_some(),
            azure.is_some(),
            google.is_some(),
            sigv4.is_some(),
        ];
        ensure!(
            ways.into_iter().filter(|is_given| *is_given).count() <= 1,
            "it can have only one of tokenFile, username, oauth2, azure, google and sigv4"
        );
        let [ca_bundle, chain, key] = [&self.ca_file, cert_file, key_file]
            .map(|it| it.as_deref().map(&mut *read).transpose());
        let access = Access {
            server: if url.contains("://") { url.to_owned() } else { format!("https://{url}") },
            ca_bundle: ca_bundle?,
            identity: chain?.zip(key?),
            token: token_file.as_deref().map(|path| secret(path, "token", read)).transpose()?,
            basic: username.clone().zip(
                password_file.as_deref().map(|path| secret(path, "password", read)).transpose()?,
            ),
            headers: self.headers.clone().into_iter().flatten().collect(),
            ..Access::default()
        };
        Client::checked(&access)?;
        Ok(StoreAccess { access, login: self.login(read)? })
    }

    fn login(&self, read: ReadFile<'_>) -> anyhow::Result<Option<Login>> {
        if let Some(DeclaredSigV4 { region }) = &self.sigv4 {
            let region: String = region.trim().to_ascii_lowercase();
            ensure!(
                is_dns_subdomain(&region),
                "sigv4.region: found {region:?}, expected one such as eu-west-1"
            );
            return Ok(Some(Login::SigV4 { region }));
        }
        let client: OAuthClient = match (&self.oauth2, &self.azure) {
            (Some(DeclaredOAuth { token_url, client_id, client_secret_file, scopes }), _) => {
                OAuthClient {
                    token_url: token_url.clone(),
                    client_id: client_id.clone(),
                    proof: Proof::Secret(secret(client_secret_file, "secret", read)?),
                    scope: scopes.as_deref().unwrap_or_default().join(" "),
                }
            }
            (_, Some(DeclaredAzure { scope })) => {
                azure_client(scope.as_deref().unwrap_or(AZURE_SCOPE))?
            }
            _ => return Ok(self.google.as_ref().map(|_| Login::Google)),
        };
        let is_url: bool =
            client.token_url.parse::<http::Uri>().is_ok_and(|it| it.scheme().is_some());
        ensure!(is_url, "the token's URL must begin with https:// or http://");
        Ok(Some(Login::OAuth(client)))
    }
}

/// From the variables that Azure's webhook gives a pod.
fn azure_client(scope: &str) -> anyhow::Result<OAuthClient> {
    let variable = |name: &str| {
        std::env::var(name).with_context(|| {
            format!(
                "`azure` needs {name}; give the pod the label azure.workload.identity/use: \"true\""
            )
        })
    };
    let authority: String =
        variable("AZURE_AUTHORITY_HOST").unwrap_or_else(|_| AZURE_AUTHORITY.to_owned());
    Ok(OAuthClient {
        token_url: format!(
            "{}/{}/oauth2/v2.0/token",
            authority.trim_end_matches('/'),
            variable("AZURE_TENANT_ID")?
        ),
        client_id: variable("AZURE_CLIENT_ID")?,
        proof: Proof::AssertionFile(variable("AZURE_FEDERATED_TOKEN_FILE")?),
        scope: scope.to_owned(),
    })
}

/// Shows no field, since a header can hold a credential.
impl fmt::Debug for Declaration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Declaration").finish_non_exhaustive()
    }
}
