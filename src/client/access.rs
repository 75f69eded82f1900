//! How to reach one API server and who to be there.

use std::fmt;

use serde_json::Value;

use super::tunnel::Tunnel;

/// Everything is inline: files were read when this was built.
#[derive(Clone, Default, PartialEq)]
pub struct Access {
    /// The server's URL, which may have a path prefix.
    pub server: String,
    /// PEM. Without it the system's roots are trusted.
    pub ca_bundle: Option<Vec<u8>>,
    pub skip_verification: bool,
    pub server_name: Option<String>,
    /// Without it the proxy variables of the environment apply, unless `is_direct`.
    pub proxy_url: Option<String>,
    pub is_direct: bool,
    /// Sent to the proxy with `CONNECT`, never to the server.
    pub proxy_headers: Vec<(String, String)>,
    pub token: Option<String>,
    /// A user name and a password.
    pub basic: Option<(String, String)>,
    /// A certificate chain and its key, both PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
    pub exec: Option<ExecPlugin>,
    /// Impersonation headers.
    pub headers: Vec<(String, String)>,
    /// With it nothing is dialled: requests go to a member's agent.
    pub tunnel: Option<Tunnel>,
    /// Only HTTP/1.1 can upgrade a connection to another protocol.
    pub is_for_upgrade: bool,
}

impl Access {
    pub fn through(tunnel: Tunnel) -> Self {
        let server: String = "http://agent".to_owned();
        Self { server, tunnel: Some(tunnel), is_direct: true, ..Self::default() }
    }
}

/// A program that prints credentials.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct ExecPlugin {
    pub api_version: String,
    pub command: String,
    pub args: Vec<String>,
    pub env: Vec<(String, String)>,
    /// `spec.cluster` of the plugin's input, if it wants one.
    pub cluster_info: Option<Value>,
    pub prompting: Prompting,
}

/// A plugin's `interactiveMode`: whether it wants standard input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Prompting {
    #[default]
    Never,
    IfAvailable,
    Always,
}

/// Shows no field, since nearly all of them can hold a credential.
impl fmt::Debug for Access {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Access").finish_non_exhaustive()
    }
}
