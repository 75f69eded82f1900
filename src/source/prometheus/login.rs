//! The credentials of managed stores, which expire and have to be fetched. reqsign finds, keeps and
//! applies them.

mod host;
pub mod oauth;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{HeaderMap, Request, header};
use parking_lot::Mutex;
use reqsign_aws_v4::{self as aws, PercentEncodingMode};
use reqsign_core::time::Timestamp;
use reqsign_core::{ProvideCredential, SignRequest, SigningCredential};
use reqsign_google as google;

use crate::model::failure::Failure;
use oauth::{Bearer, OAuthClient};

const GOOGLE_SCOPE: &str = "https://www.googleapis.com/auth/monitoring.read";
/// The signers want a credential to outlast the request by a little.
const LEAST_LIFE: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq)]
pub enum Login {
    OAuth(OAuthClient),
    Google,
    SigV4 { region: String },
}

#[derive(Clone)]
pub struct Signer {
    renewing: Arc<dyn Sign>,
    /// SigV4 signs the hash of the body, which is always empty.
    signs_body: bool,
}

trait Sign: Send + Sync {
    fn sign(self: Arc<Self>, request: &mut Parts) -> BoxFuture<'_, reqsign_core::Result<()>>;
}

/// Uses a credential for as long as it lasts, and meanwhile fetches the next. So no query waits for a
/// renewal, or fails with it.
struct Renewing<K: SigningCredential> {
    signer: reqsign_core::Signer<K>,
    current: Mutex<Option<K>>,
    renewal: Arc<tokio::sync::Mutex<()>>,
}

impl Signer {
    pub fn new(login: &Login) -> Self {
        let renewing: Arc<dyn Sign> = match login {
            Login::OAuth(client) => Renewing::start(client.clone(), Bearer),
            Login::Google => {
                let provider = google::DefaultCredentialProvider::builder()
                    .env(google::EnvCredentialProvider::new().with_scope(GOOGLE_SCOPE))
                    .well_known(google::WellKnownCredentialProvider::new().with_scope(GOOGLE_SCOPE))
                    .vm_metadata(
                        google::VmMetadataCredentialProvider::new().with_scope(GOOGLE_SCOPE),
                    );
                Renewing::start(
                    provider.build(),
                    google::RequestSigner::new("monitoring").with_scope(GOOGLE_SCOPE),
                )
            }
            Login::SigV4 { region } => Renewing::start(
                aws::DefaultCredentialProvider::new(),
                aws::RequestSigner::new("aps", region)
                    .with_percent_encoding_mode(PercentEncodingMode::Double),
            ),
        };
        Self { renewing, signs_body: matches!(login, Login::SigV4 { .. }) }
    }

    /// The headers that a GET of `url` needs.
    pub async fn headers_for(&self, url: &str) -> Result<HeaderMap, Failure> {
        let mut request = Request::get(url);
        if self.signs_body {
            request = request.header("x-amz-content-sha256", aws::EMPTY_STRING_SHA256);
        }
        let (mut parts, ()) = request.body(()).map_err(Failure::settings)?.into_parts();
        let signed = self.renewing.clone().sign(&mut parts).await;
        signed
            .map_err(|error| Failure::settings(format!("cannot log in to Prometheus: {error}")))?;
        parts.headers.remove(header::HOST);
        Ok(parts.headers)
    }
}

impl<K: SigningCredential> Renewing<K> {
    fn start(
        provider: impl ProvideCredential<Credential = K>,
        signing: impl SignRequest<Credential = K>,
    ) -> Arc<dyn Sign> {
        let signer = reqsign_core::Signer::new(host::context(), provider, signing);
        Arc::new(Self { signer, current: Mutex::default(), renewal: Arc::default() })
    }

    async fn renew(&self) -> reqsign_core::Result<K> {
        let credential: K = self.signer.credential_for(None).await?;
        *self.current.lock() = Some(credential.clone());
        Ok(credential)
    }
}

impl<K: SigningCredential> Sign for Renewing<K> {
    fn sign(self: Arc<Self>, request: &mut Parts) -> BoxFuture<'_, reqsign_core::Result<()>> {
        Box::pin(async move {
            let current: Option<K> = self.current.lock().clone();
            let credential: K =
                match current.filter(|it| it.is_valid_at(Timestamp::now() + LEAST_LIFE)) {
                    Some(usable) => usable,
                    None => self.renew().await?,
                };
            if !credential.is_valid()
                && let Ok(turn) = self.renewal.clone().try_lock_owned()
            {
                let renewing: Arc<Self> = self.clone();
                tokio::spawn(async move {
                    if let Err(error) = renewing.renew().await {
                        tracing::warn!(cause = %Failure::settings(error), "cannot renew the login to Prometheus; the old one still lasts");
                    }
                    tokio::time::sleep(Duration::from_secs(5)).await;
                    drop(turn);
                });
            }
            self.signer.sign_with_credential(request, &credential, None).await
        })
    }
}
