//! ClusterProfile's two credential plugins that only read a Secret, built in.

use anyhow::{Context, anyhow};
use serde_json::Value;

use super::secrets::{Secrets, Unusable};
use super::untrusted::ExecPolicy;
use crate::client::access::Access;
use crate::client::objects::text_at;
use crate::model::text::decode_file;

#[derive(Clone, Copy)]
pub enum SecretReader {
    Token,
    Kubeconfig,
}

impl SecretReader {
    /// By the name of a provider, or the path of its command.
    pub fn named(name: &str) -> Option<Self> {
        match name.rsplit('/').next()?.trim_end_matches("-plugin") {
            "secretreader" => Some(Self::Token),
            "kubeconfig-secretreader" => Some(Self::Kubeconfig),
            _ => None,
        }
    }

    /// Adds the credentials to `server`. `settings` is the profile's extension for the plugin. A profile
    /// names its own server, so it may name only Secrets of its own `namespace`.
    pub fn read(
        self,
        server: Access,
        settings: &Value,
        namespace: &str,
        secrets: &mut Secrets,
    ) -> Result<Access, Unusable> {
        let field = |name: &str| {
            let given: Option<&str> = settings[name].as_str().filter(|it| !it.is_empty());
            given.with_context(|| format!("its access provider's extension has no {name}"))
        };
        if let Self::Token = self {
            let token: Option<String> =
                decode_file(&secrets.value(namespace, field("clusterName")?, "token")?);
            return Ok(Access {
                token: Some(token.context("the token is not text")?.trim().to_owned()),
                ..server
            });
        }
        if !["", namespace].contains(&text_at(settings, "/namespace")) {
            return Err(anyhow!("it names a Secret in another namespace, which is refused").into());
        }
        let place: [&str; 3] = [namespace, field("name")?, field("key")?];
        let Access { token, identity, .. } =
            ExecPolicy::default().read_secret(secrets, place, field("context").ok())?;
        Ok(Access { token, identity, ..server })
    }
}
