//! OAuth's client credentials grant, with a secret or with Azure's workload identity.

use std::fmt;
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Request, header};
use reqsign_core::time::Timestamp;
use reqsign_core::{Context, Error, ProvideCredential, Result, SignRequest, SigningCredential};
use serde_json::Value;

use crate::model::text::printable;

const ASSERTION_TYPE: &str = "urn:ietf:params:oauth:client-assertion-type:jwt-bearer";
/// For a token whose reply does not say.
const USUAL_LIFE_SECONDS: u64 = 300;
const LONGEST_LIFE_SECONDS: u64 = 86_400;

#[derive(Clone, PartialEq)]
pub struct OAuthClient {
    pub token_url: String,
    pub client_id: String,
    pub proof: Proof,
    pub scope: String,
}

#[derive(Clone, PartialEq)]
pub enum Proof {
    Secret(String),
    /// The path of a token that the kubelet keeps renewing.
    AssertionFile(String),
}

#[derive(Clone, Debug)]
pub struct Token {
    authorization: HeaderValue,
    renew_at: Timestamp,
    expires_at: Timestamp,
}

#[derive(Debug)]
pub struct Bearer;

/// Shows no field, since one is a secret.
impl fmt::Debug for OAuthClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("OAuthClient").finish_non_exhaustive()
    }
}

impl ProvideCredential for OAuthClient {
    type Credential = Token;

    async fn provide_credential(&self, context: &Context) -> Result<Option<Token>> {
        let mut form: Vec<(&str, String)> = match &self.proof {
            Proof::Secret(secret) => vec![("client_secret", secret.clone())],
            Proof::AssertionFile(path) => vec![
                ("client_assertion_type", ASSERTION_TYPE.to_owned()),
                ("client_assertion", context.file_read_as_string(path).await?.trim().to_owned()),
            ],
        };
        form.extend([
            ("grant_type", "client_credentials".to_owned()),
            ("client_id", self.client_id.clone()),
        ]);
        form.extend((!self.scope.is_empty()).then(|| ("scope", self.scope.clone())));
        let body: String =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(form).finish();
        let request = Request::post(&self.token_url)
            .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        let (asked_at, reply) =
            (Timestamp::now(), context.http_send(request.body(body.into())?).await?);
        let fields: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let Some(token) = fields["access_token"].as_str().filter(|_| reply.status().is_success())
        else {
            // The description may quote what was sent, so only the code is shown.
            let code: String = printable(fields["error"].as_str().unwrap_or("no token"), 40);
            return Err(Error::credential_invalid(format!(
                "the token URL answers {} with {code}",
                reply.status()
            )));
        };
        let mut authorization: HeaderValue = format!("Bearer {token}").parse()?;
        authorization.set_sensitive(true);
        // Some servers write the number as a string.
        let seconds: Option<u64> =
            fields["expires_in"].as_u64().or_else(|| fields["expires_in"].as_str()?.parse().ok());
        let life =
            Duration::from_secs(seconds.unwrap_or(USUAL_LIFE_SECONDS).min(LONGEST_LIFE_SECONDS));
        Ok(Some(Token {
            authorization,
            renew_at: asked_at + life / 2,
            expires_at: asked_at + life,
        }))
    }
}

impl SigningCredential for Token {
    fn is_valid(&self) -> bool {
        Timestamp::now() < self.renew_at
    }

    fn is_valid_at(&self, time: Timestamp) -> bool {
        time < self.expires_at
    }
}

impl SignRequest for Bearer {
    type Credential = Token;

    async fn sign_request(
        &self,
        _: &Context,
        request: &mut Parts,
        token: Option<&Token>,
        _: Option<Duration>,
    ) -> Result<()> {
        request.headers.extend(token.map(|it| (header::AUTHORIZATION, it.authorization.clone())));
        Ok(())
    }
}
