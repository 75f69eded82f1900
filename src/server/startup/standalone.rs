//! Serving without a control plane: on loopback, to the holder of a generated token.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::flags::ServeFlags;
use super::running::{Server, listen, self_signed, start_fleet};
use crate::client::access::Access;
use crate::client::kubeconfig;
use crate::inventory::Inventory;
use crate::pki::random_token;
use crate::server::App;
use crate::server::auth::AccessControl;
use crate::server::listener::Handler;
use crate::terminal::{say, shell_word};

const CONTEXT: &str = "fleet-metrics-standalone";
/// The contexts of simulated members begin with this.
const DEMO_PREFIX: &str = "fleet-metrics-demo-";

/// Also returns what a client needs to call the server.
pub fn start<H: Handler>(
    flags: &ServeFlags,
    inventories: Vec<Inventory>,
    front: impl FnOnce(Arc<App>) -> H,
) -> anyhow::Result<(Server, Access)> {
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

    let fleet = start_fleet(flags, inventories, None, None)?;
    Ok((Server::start(flags, socket, fleet, control, certificate, front)?, access))
}

/// Replaces only a file that an earlier run wrote, in one step, readable by its owner alone.
/// `simulated` are members that get a context too.
pub fn write_kubeconfig(
    path: &Path,
    server: &Access,
    simulated: &[(&str, Access)],
) -> anyhow::Result<()> {
    let names: Vec<String> =
        simulated.iter().map(|(name, _)| format!("{DEMO_PREFIX}{name}")).collect();
    let members = names.iter().zip(simulated).map(|(name, (_, access))| (name.as_str(), access));
    let text: String = kubeconfig::render([(CONTEXT, server)].into_iter().chain(members));
    replace(path, &text).with_context(|| format!("cannot write {}", path.display()))
}

fn replace(path: &Path, text: &str) -> anyhow::Result<()> {
    if path.symlink_metadata().is_ok() {
        let contexts =
            kubeconfig::parse(&std::fs::read(path)?).map(|it| it.contexts).unwrap_or_default();
        let mut others = contexts.iter().filter(|it| !it.name.starts_with(DEMO_PREFIX));
        ensure!(
            others.next().is_some_and(|it| it.name == CONTEXT) && others.next().is_none(),
            "it exists and was not written by fleet-metrics; choose another --write-kubeconfig"
        );
    }
    let draft = path.with_added_extension(format!("{}.tmp", std::process::id()));
    let mut file =
        std::fs::File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    file.write_all(text.as_bytes())?;
    Ok(std::fs::rename(&draft, path)?)
}

pub fn suggest_commands(kubeconfig: &Path, commands: &[impl AsRef<str>]) {
    let path = std::path::absolute(kubeconfig).unwrap_or_else(|_| kubeconfig.to_owned());
    say(format!("In another terminal, try:\n\n  export KUBECONFIG={}", shell_word(&path)));
    commands.iter().for_each(|command| say(format!("  {}", command.as_ref())));
    say("\nPress Ctrl-C to stop.");
}
