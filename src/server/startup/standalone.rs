//! Serving without a control plane: on loopback, to the holder of a generated token.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, ensure};

use super::flags::ServeFlags;
use super::running::{Server, listen, self_signed, start_fleet};
use crate::client::access::Access;
use crate::client::kubeconfig;
use crate::inventory::Inventory;
use crate::pki::random_token;
use crate::server::auth::AccessControl;
use crate::terminal::{say, shell_word};

const CONTEXT: &str = "fleet-metrics-standalone";

/// Also returns what a client needs to call the server.
pub fn start(flags: &ServeFlags, inventories: Vec<Inventory>) -> anyhow::Result<(Server, Access)> {
    let serving = &flags.serving;
    let address: IpAddr = serving.bind_address.unwrap_or(Ipv4Addr::LOCALHOST.into());
    ensure!(
        address.is_loopback(),
        "without --kubeconfig there is no RBAC, so --bind-address must be a loopback address"
    );
    for (flag, is_given) in [
        ("inventory", !flags.inventories.inventory.is_empty()),
        ("tls-cert-file", serving.tls_cert_file.is_some()),
        ("client-ca-file", flags.trust.client_ca_file.is_some()),
        ("requestheader-client-ca-file", flags.trust.requestheader_client_ca_file.is_some()),
        ("authentication-kubeconfig", flags.reviews.authentication_kubeconfig.is_some()),
        ("authorization-kubeconfig", flags.reviews.authorization_kubeconfig.is_some()),
    ] {
        ensure!(
            !is_given,
            "--{flag} needs --kubeconfig: standalone mode has no control plane, and makes its own certificate and token"
        );
    }
    let socket =
        listen(Some(address), serving.secure_port.unwrap_or(0), serving.permit_port_sharing)?;
    let ((certificate, ca), token) =
        (self_signed(&[&address.to_string(), "localhost"])?, random_token()?);
    let control =
        AccessControl::standalone(&token, flags.reviews.authorization_always_allow_paths.clone());
    let access = Access {
        server: format!("https://{}", socket.local_addr()?),
        ca_bundle: Some(ca.into_bytes()),
        token: Some(token),
        ..Access::default()
    };

    let server = Server::start(
        flags,
        socket,
        start_fleet(flags, inventories, None, None)?,
        control,
        certificate,
    )?;
    let path: &Path = &serving.write_kubeconfig;
    write_kubeconfig(path, &access).with_context(|| format!("cannot write {}", path.display()))?;
    Ok((server, access))
}

/// Replaces only a file that an earlier run wrote, in one step, readable by its owner alone.
fn write_kubeconfig(path: &Path, access: &Access) -> anyhow::Result<()> {
    if path.symlink_metadata().is_ok() {
        let existing = kubeconfig::parse(&std::fs::read(path)?).ok();
        let is_ours: bool = existing
            .is_some_and(|config| matches!(&config.contexts[..], [only] if only.name == CONTEXT));
        ensure!(
            is_ours,
            "it exists and was not written by fleet-metrics; choose another --write-kubeconfig"
        );
    }
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file =
        std::fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    file.write_all(kubeconfig::render([(CONTEXT, access)]).as_bytes())?;
    Ok(std::fs::rename(&draft, path)?)
}

pub fn suggest_commands(kubeconfig: &Path, more: &[String]) {
    let path = std::path::absolute(kubeconfig).unwrap_or_else(|_| kubeconfig.to_owned());
    say(format!("In another terminal, try:\n\n  export KUBECONFIG={}", shell_word(&path)));
    for arguments in ["top pods -A", "top nodes"] {
        say(format!("  kubectl {arguments}"));
    }
    more.iter().for_each(|command| say(format!("  {command}")));
    say("\nPress Ctrl-C to stop.");
}
