//! Starts the server: behind a control plane, or standalone.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::Context;
use tokio::net::TcpListener;
use tokio::sync::watch;

use super::flags::{ServeFlags, ServingFlags};
use super::running::{Certificate, Server, Signals, listen, self_signed, start_fleet};
use super::standalone;
use crate::checkpoint::config_map::ConfigMapStorage;
use crate::client::Client;
use crate::client::access::Access;
use crate::client::tls::certified_key;
use crate::inventory::Inventory;
use crate::inventory::kubeconfig_file::ContextFiles;
use crate::inventory::kubeconfigs::{follow_kubeconfig, log_in, usual_paths};
use crate::reload;
use crate::server::auth::{AccessControl, Lifetimes, Reviewer, trust};
use crate::source::api::bypass::MetricsServer;

pub async fn run(flags: &ServeFlags) -> anyhow::Result<()> {
    let (mut signals, mut logins) = (Signals::new()?, Vec::new());
    let server: Server = tokio::select! {
        started = start(flags, &mut logins) => started?,
        () = signals.next() => return Ok(()),
    };
    server.run_until_stopped(signals).await;
    Ok(())
}

/// `logins` keeps what a person has logged in for.
async fn start(flags: &ServeFlags, logins: &mut Vec<Client>) -> anyhow::Result<Server> {
    let mut inventories: Vec<Inventory> = Vec::new();
    let merged: Vec<PathBuf> =
        if flags.members.all_contexts { usual_paths(None) } else { Vec::new() };
    let files = ContextFiles { merged, separate: flags.members.member_kubeconfig.clone() };
    if !files.is_empty() {
        // On a terminal a person is at hand. Plugins of contexts that are added later run unattended.
        if std::io::stdin().is_terminal() {
            *logins = log_in(&files.read(&mut Default::default())?).await;
        }
        inventories.push(files.start(Default::default(), |_| true)?);
    }
    if flags.kubeconfig.is_none() && !inventories.is_empty() {
        let (server, access) = standalone::start(flags, inventories, |app| app)?;
        standalone::write_kubeconfig(&flags.serving.write_kubeconfig, &access, &[])?;
        standalone::suggest_commands(
            &flags.serving.write_kubeconfig,
            &["kubectl top pods -A", "kubectl top nodes"],
        );
        return Ok(server);
    }
    flags.inventories.kinds()?;
    let own_access: watch::Receiver<Access> = follow_kubeconfig(flags.kubeconfig.clone())?;
    let control_plane: Client = Client::following(own_access.clone()).context("--kubeconfig")?;
    let client_for = |path: &Option<PathBuf>| match path {
        Some(_) if *path != flags.kubeconfig => {
            Client::following(follow_kubeconfig(path.clone())?).context("a kubeconfig for reviews")
        }
        _ => Ok(control_plane.clone()),
    };
    let reviews = &flags.reviews;
    let (authentication, authorization) = (
        client_for(&reviews.authentication_kubeconfig)?,
        client_for(&reviews.authorization_kubeconfig)?,
    );
    let certificate: Certificate = serving_certificate(&flags.serving)?;
    inventories.splice(..0, flags.inventories.start(&control_plane, &own_access)?);
    let metrics_server: MetricsServer =
        flags.inventories.metrics_server(&control_plane, &own_access.borrow())?;
    let storage = ConfigMapStorage::new(control_plane.typed(), &flags.checkpoint_namespace);
    let fleet = start_fleet(flags, inventories, Some(metrics_server), Some(storage))?;
    let lifetimes = Lifetimes {
        token: reviews.authentication_token_webhook_cache_ttl,
        allowed: reviews.authorization_webhook_cache_authorized_ttl,
        denied: reviews.authorization_webhook_cache_unauthorized_ttl,
    };
    let trust = trust::follow(flags.trust.settings(), &authentication).await?;
    let reviewer = Reviewer::new(authentication, authorization, lifetimes);
    let access =
        AccessControl::delegated(trust, reviewer, reviews.authorization_always_allow_paths.clone());
    let socket: TcpListener = listen(
        flags.serving.bind_address,
        flags.serving.secure_port.unwrap_or(443),
        flags.serving.permit_port_sharing,
    )?;
    let server = Server::start(flags, socket, fleet, access, certificate, |app| app)?;
    server.announce_replica(control_plane.typed(), flags.checkpoint_namespace.clone());
    Ok(server)
}

fn serving_certificate(flags: &ServingFlags) -> anyhow::Result<Certificate> {
    let in_folder = || {
        let pair: [PathBuf; 2] =
            ["apiserver.crt", "apiserver.key"].map(|name| flags.cert_dir.join(name));
        pair.iter().all(|path| Path::exists(path)).then(|| pair.into())
    };
    let Some((chain, key)) =
        flags.tls_cert_file.clone().zip(flags.tls_private_key_file.clone()).or_else(in_folder)
    else {
        tracing::warn!(
            "no --tls-cert-file, so the certificate is self-signed and an APIService's caBundle cannot match it"
        );
        return Ok(self_signed(&["localhost"])?.0);
    };
    reload::follow("serving certificate", move |files| {
        // Both are read before either can fail, so that both are followed.
        let (chain_pem, key_pem) = (files.read(&chain), files.read(&key));
        certified_key(&chain_pem?, &key_pem?)
            .with_context(|| format!("{} and {}", chain.display(), key.display()))
    })
}
