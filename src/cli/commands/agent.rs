//! `fleet-metrics agent`: its flags, its credentials and its manifests.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::{FutureExt, TryFutureExt};
use serde_json::Value;
use tokio::sync::watch;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::agent::Agent;
use crate::agent::allowlist::Allowlist;
use crate::client::access::Access;
use crate::client::objects::{Objects, reference};
use crate::client::{Client, kubeconfig, tls};
use crate::informer::Key;
use crate::install::agent::{AgentChoices, Credentials};
use crate::inventory::kubeconfigs::follow_kubeconfig;
use crate::inventory::untrusted::ExecPolicy;
use crate::logging::LoggingFlags;
use crate::reload::Files;
use crate::server::startup::inventories::parse_key;
use crate::server::startup::running::Signals;
use crate::terminal::say;

/// How `karmadactl register` begins the name in karmada-agent's certificate.
const KARMADA_USER_PREFIX: &str = "system:karmada:agent:";
/// karmada-agent renews its certificate days before it expires.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, clap::Args)]
pub struct AgentFlags {
    /// The kubeconfig of the control plane; reread when it changes
    #[arg(long, value_name = "FILE")]
    karmada_kubeconfig: Option<PathBuf>,
    /// The member's Secret that holds that kubeconfig, if --karmada-kubeconfig is not given
    #[arg(long, value_name = "NS/NAME", default_value = "karmada-system/karmada-kubeconfig", value_parser = parse_key, conflicts_with = "karmada_kubeconfig")]
    karmada_secret: Key,
    /// The member's name in the inventory [default: that in karmada-agent's certificate]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// The kubeconfig of the member [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Dial fleet-metrics at this address, and not through the control plane
    #[arg(long, value_name = "URL")]
    server: Option<String>,
    /// The CA of the certificate at --server [default: the control plane's]
    #[arg(long, value_name = "FILE", requires = "server")]
    server_ca_file: Option<PathBuf>,
    /// The name in the certificate at --server, such as fleet-metrics.fleet-metrics.svc [default: the URL's host]
    #[arg(long, value_name = "NAME", requires = "server")]
    server_name: Option<String>,
    /// Print the manifests for an agent with these flags, and exit
    #[arg(long)]
    dry_run: bool,
    /// The image in those manifests [default: fleet-metrics:VERSION]
    #[arg(long, requires = "dry_run")]
    image: Option<String>,
    #[command(flatten)]
    allowlist: Allowlist,
    #[command(flatten)]
    pub logging: LoggingFlags,
}

pub async fn run(flags: AgentFlags) -> anyhow::Result<()> {
    ensure!(
        flags.server.as_ref().is_none_or(|url| url.starts_with("https://")),
        "--server must be an https URL"
    );
    if flags.dry_run {
        say(flags.choices()?.manifests()?.trim_end());
        return Ok(());
    }
    let mut signals = Signals::new()?;
    tokio::select! {
        outcome = flags.agent().and_then(|agent| agent.run().map(Ok)) => outcome,
        () = signals.next() => Ok(()),
    }
}

impl AgentFlags {
    fn choices(self) -> anyhow::Result<AgentChoices> {
        let passed_on = [
            ("cluster-name", &self.cluster_name),
            ("server", &self.server),
            ("server-name", &self.server_name),
        ];
        let argument = |(flag, value): (&str, &Option<String>)| {
            value.as_ref().map(|value| format!("--{flag}={value}"))
        };
        Ok(AgentChoices {
            arguments: passed_on.into_iter().filter_map(argument).collect(),
            credentials: match self.karmada_kubeconfig {
                Some(_) => Credentials::Mounted,
                None => Credentials::Read(self.karmada_secret.clone()),
            },
            server_ca: self.server_ca()?,
            image: self.image,
            allowlist: self.allowlist,
        })
    }

    fn server_ca(&self) -> anyhow::Result<Option<Vec<u8>>> {
        let read = |path: &PathBuf| {
            let pem: Vec<u8> = Files::default().read(path)?;
            tls::certificates(&pem).context("--server-ca-file").map(|_| pem)
        };
        self.server_ca_file.as_ref().map(read).transpose()
    }

    async fn agent(self) -> anyhow::Result<Agent> {
        let member: watch::Receiver<Access> = match &self.kubeconfig {
            None if std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() => {
                bail!("this is not a pod, so give the member's --kubeconfig")
            }
            path => follow_kubeconfig(path.clone())?,
        };
        let member_client = Client::following(member.clone()).context("--kubeconfig")?;
        let mut control_plane: watch::Receiver<Access> = match &self.karmada_kubeconfig {
            Some(path) => follow_kubeconfig(Some(path.clone()))?,
            None => follow_secret(Objects(member_client.typed()), &self.karmada_secret).await?,
        };
        let name: Option<String> =
            self.cluster_name.clone().or_else(|| name_in_certificate(&control_plane.borrow()));
        let name: String =
            name.context("give --cluster-name: the credentials do not name a Karmada cluster")?;
        let (url, ca, server_name) = (self.server.clone(), self.server_ca()?, self.server_name);
        let aim = move |own: Access| match url.clone() {
            Some(server) => Access {
                server,
                skip_verification: false,
                server_name: server_name.clone(),
                ca_bundle: ca.clone().or(own.ca_bundle.clone()),
                ..own
            },
            None => own,
        };
        let (sender, server) = watch::channel(aim(control_plane.borrow_and_update().clone()));
        Client::checked(&server.borrow()).context("the way to the server")?;
        tokio::spawn(async move {
            while control_plane.changed().await.is_ok() {
                sender.send_replace(aim(control_plane.borrow_and_update().clone()));
            }
        });
        Ok(Agent { name, server, member, allowlist: self.allowlist })
    }
}

/// Karmada propagates nothing into its own namespace, so a pod elsewhere cannot mount this Secret.
async fn follow_secret(member: Objects, key: &Key) -> anyhow::Result<watch::Receiver<Access>> {
    let wanted: Value = reference("v1", "Secret", &key.0, &key.1);
    let first = read_secret(&member, &wanted).await.with_context(|| {
        format!("Secret {}/{} (see --karmada-secret and --karmada-kubeconfig)", key.0, key.1)
    })?;
    let (sender, receiver) = watch::channel(first);
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(REREAD_INTERVAL).await;
            match read_secret(&member, &wanted).await {
                Ok(access) => drop(sender.send_replace(access)),
                Err(error) => tracing::warn!("keeping the last good credentials: {error:#}"),
            }
        }
    });
    Ok(receiver)
}

async fn read_secret(member: &Objects, wanted: &Value) -> anyhow::Result<Access> {
    let secret: Value = member.get(wanted).await?.context("it does not exist")?;
    let values: Vec<&Value> =
        secret["data"].as_object().into_iter().flat_map(|it| it.values()).collect();
    let value: &Value = if let [only] = values[..] { only } else { &secret["data"]["kubeconfig"] };
    let text: &str = value.as_str().context("expected one key, or the key kubeconfig")?;
    ExecPolicy::default().read_kubeconfig(&kubeconfig::decode_base64(text, "its value")?, None)
}

fn name_in_certificate(access: &Access) -> Option<String> {
    let chain = tls::certificates(&access.identity.as_ref()?.0).ok()?;
    let (_, certificate) = X509Certificate::from_der(chain.first()?).ok()?;
    let user: &str = certificate.subject().iter_common_name().last()?.as_str().ok()?;
    user.strip_prefix(KARMADA_USER_PREFIX).map(str::to_owned)
}
