//! Lends reqsign our HTTP client, files and cryptography.

use std::time::Duration;

use aws_lc_rs::{digest, hmac, rand, signature};
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Limited};
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, Error, FileRead, HttpSend, OsEnv, Result};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use crate::client::Client;
use crate::client::access::Access;

const MAX_REPLY_BYTES: usize = 1 << 20;
const LONGEST_EXCHANGE: Duration = Duration::from_secs(10);

#[derive(Debug)]
struct Host;

pub fn context() -> Context {
    Context::new().with_env(OsEnv).with_file_read(Host).with_http_send(Host).with_crypto(Host)
}

fn failed(cause: impl ToString) -> Error {
    Error::unexpected(cause.to_string())
}

impl FileRead for Host {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        tokio::fs::read(path).await.map_err(|error| failed(format!("cannot read {path}: {error}")))
    }
}

impl HttpSend for Host {
    async fn http_send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let uri: &Uri = request.uri();
        let (scheme, authority) =
            uri.scheme_str().zip(uri.authority()).ok_or_else(|| failed("no URL"))?;
        // Only a node's own metadata service speaks plain HTTP, and no proxy can reach that.
        let access = Access {
            server: format!("{scheme}://{authority}"),
            is_direct: scheme == "http",
            ..Access::default()
        };
        let exchange = async {
            let (head, body) =
                Client::new(Ok(&access)).send(request).await.map_err(failed)?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await.map_err(failed)?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        tokio::time::timeout(LONGEST_EXCHANGE, exchange)
            .await
            .map_err(|_| failed("no answer in time"))?
    }
}

fn fixed<const N: usize>(bytes: impl AsRef<[u8]>) -> Result<[u8; N]> {
    bytes.as_ref().try_into().map_err(failed)
}

impl CryptoProvider for Host {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        fixed(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        fixed(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        fixed(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        fixed(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    /// For the key of a Google service account.
    fn rsa_pkcs1v15_sha256_sign(&self, key_pem: &[u8], message: &[u8]) -> Result<Vec<u8>> {
        let der = PrivateKeyDer::from_pem_slice(key_pem)
            .map_err(|_| failed("the private key is not PEM"))?;
        let key = signature::RsaKeyPair::from_pkcs8(der.secret_der()).map_err(failed)?;
        let mut signed: Vec<u8> = vec![0; key.public_modulus_len()];
        key.sign(&signature::RSA_PKCS1_SHA256, &rand::SystemRandom::new(), message, &mut signed)
            .map_err(failed)?;
        Ok(signed)
    }
}
