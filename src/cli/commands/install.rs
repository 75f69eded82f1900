//! The flags and the output of `enable`, `status` and `disable`.

use std::io::{BufRead, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::{Args, ValueEnum};

use crate::client::Client;
use crate::client::access::Access;
use crate::client::objects::Objects;
use crate::install::enable::{Installation, Serving};
use crate::install::manifests::Choices;
use crate::install::{Site, disable, status};
use crate::inventory::kubeconfigs;
use crate::model::duration::parse_duration;
use crate::model::labels::is_dns_subdomain;
use crate::reload::Files;

use crate::server::startup::inventories::{InventoryKind, parse_namespace};
use crate::switch::Switch;
use crate::terminal::{say, say_safely};

#[derive(Clone, Debug, Args)]
pub struct SiteFlags {
    /// The kubeconfig of the host cluster, where the pods run [default: kubectl's]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context of the host cluster
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
    /// The kubeconfig of the control plane [default: the host cluster's]
    #[arg(long, value_name = "FILE")]
    karmada_kubeconfig: Option<PathBuf>,
    /// The context of the control plane
    #[arg(long, value_name = "NAME")]
    karmada_context: Option<String>,
    /// The namespace, on the host cluster and on the control plane
    #[arg(short, long, value_name = "NS", default_value = "fleet-metrics", value_parser = parse_namespace)]
    namespace: String,
}

#[derive(Clone, Debug, Args)]
pub struct EnableFlags {
    #[command(flatten)]
    site: SiteFlags,
    /// The image that you built and pushed [default: fleet-metrics:VERSION]
    #[arg(long)]
    image: Option<String>,
    /// The number of pods [default: 2]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=1000))]
    replicas: Option<u32>,
    /// Each pod's memory limit [default: 2Gi]
    #[arg(long, value_name = "BYTES", value_parser = parse_memory)]
    memory: Option<usize>,
    /// Where the control plane lists the fleet
    #[arg(long, value_name = "KINDS", value_delimiter = ',', default_value = "karmada")]
    inventory: Vec<InventoryKind>,
    /// The host cluster's DNS domain
    #[arg(long, value_name = "DOMAIN", default_value = "cluster.local", value_parser = parse_domain)]
    host_cluster_domain: String,
    /// The control plane's address as pods reach it [default: that in --karmada-kubeconfig]
    #[arg(long, value_name = "URL")]
    control_plane_server: Option<String>,
    /// Also register external.metrics.k8s.io
    #[arg(long)]
    external_metrics: bool,
    /// Also register metrics.k8s.io/v1
    #[arg(long)]
    metrics_v1: bool,
    /// Accept the agents of members that the control plane cannot dial
    #[arg(long)]
    agents: bool,
    /// Take over APIServices that point at another server; `disable` gives them back
    #[arg(long)]
    replace: bool,
    /// A certificate for fleet-metrics.NS.svc [default: one is made]
    #[arg(long, value_name = "FILE", requires_all = ["tls_private_key_file", "ca_file"])]
    tls_cert_file: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// The CA of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    ca_file: Option<PathBuf>,
    /// A file to mount, which the server's flags can name as files/NAME; repeatable
    #[arg(long = "file", value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Wait for the pods before registering the APIs, and then for the APIs
    #[arg(long, switch(true))]
    wait: bool,
    /// How long to wait for the pods
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = parse_timeout)]
    pod_timeout: Duration,
    /// How long to wait for the APIs
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = parse_timeout)]
    apiservice_timeout: Duration,
    /// Print the YAML and contact no cluster
    #[arg(long)]
    dry_run: bool,
    /// More flags for the server, such as --config=files/config.yaml
    #[arg(last = true, value_name = "SERVER FLAGS")]
    server_flags: Vec<String>,
}

#[derive(Clone, Debug, Args)]
pub struct DisableFlags {
    #[command(flatten)]
    site: SiteFlags,
    /// Do not ask for confirmation
    #[arg(short, long)]
    force: bool,
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    is_dns_subdomain(text).then(|| text.to_owned()).ok_or("expected a DNS name in lower case")
}

/// A limit cannot be below the manifests' request.
fn parse_memory(text: &str) -> Result<usize, &'static str> {
    crate::server::startup::memory::parse(text)
        .ok()
        .filter(|bytes| *bytes >= 192 << 20)
        .ok_or("expected 192Mi or more")
}

/// karmadactl gives its timeouts in bare seconds.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    parse_duration(text).or_else(|error| parse_duration(&format!("{text}s")).map_err(|_| error))
}

impl SiteFlags {
    async fn site(&self, is_offline: bool) -> anyhow::Result<Site> {
        let open = async |path: &Option<PathBuf>, context: &Option<String>| {
            let access: Access = if is_offline {
                Access::default()
            } else {
                kubeconfigs::load(path.as_deref(), context.as_deref())?.0
            };
            let client = Client::new(Ok(&access));
            client.log_in().await;
            anyhow::Ok((Objects(client.typed()), access))
        };
        let (host, host_access) = open(&self.kubeconfig, &self.context).await?;
        let is_named: bool = self.karmada_kubeconfig.is_some() || self.karmada_context.is_some();
        let path: Option<PathBuf> = self.karmada_kubeconfig.clone().or(self.kubeconfig.clone());
        let control_plane =
            if is_named { Some(open(&path, &self.karmada_context).await?) } else { None };
        let separate =
            control_plane.filter(|(_, access)| is_offline || access.server != host_access.server);
        Ok(Site { namespace: self.namespace.clone(), host, separate, report: say_safely })
    }
}

pub async fn enable(
    flags: EnableFlags,
    check_server_flags: fn(&[String]) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let names: Vec<String> = flags
        .inventory
        .iter()
        .filter_map(|kind| Some(kind.to_possible_value()?.get_name().to_owned()))
        .collect();
    ensure!(
        !flags.server_flags.iter().any(|flag| flag.split('=').next() == Some("--inventory")),
        "give --inventory before the --"
    );
    let arguments: Vec<String> = [format!("--inventory={}", names.join(","))]
        .into_iter()
        .chain(flags.agents.then(|| "--accept-agents".to_owned()))
        .chain(flags.server_flags)
        .collect();
    check_server_flags(&arguments).context("the server's flags")?;
    let read = |path: &PathBuf| Files::default().read(path);
    let certificate: Option<Serving> =
        match (&flags.tls_cert_file, &flags.tls_private_key_file, &flags.ca_file) {
            (Some(chain), Some(key), Some(ca)) => {
                Some(Serving { chain: read(chain)?, key: read(key)?, ca_bundle: read(ca)? })
            }
            _ => None,
        };
    let mut files: Vec<(String, Vec<u8>)> = Vec::new();
    for path in &flags.files {
        let name: String = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        ensure!(
            name != "kubeconfig" && files.iter().all(|(known, _)| *known != name),
            "--file: the name {name:?} is taken"
        );
        files.push((name, read(path)?));
    }
    for name in
        arguments.iter().filter_map(|argument| argument.rsplit('=').next()?.strip_prefix("files/"))
    {
        let (_, content) = files
            .iter()
            .find(|(known, _)| known == name)
            .with_context(|| format!("no --file is named {name:?}"))?;
        if arguments.contains(&format!("--config=files/{name}")) {
            crate::config::Config::parse(content).with_context(|| name.to_owned())?;
        }
    }
    let installation = Installation {
        choices: Choices {
            image: flags.image,
            replicas: flags.replicas,
            memory: flags.memory,
            host_cluster_domain: flags.host_cluster_domain,
            external_metrics: flags.external_metrics,
            metrics_v1: flags.metrics_v1,
            arguments,
        },
        certificate,
        files,
        control_plane_server: flags.control_plane_server,
        may_replace: flags.replace,
        timeouts: flags.wait.then_some((flags.pod_timeout, flags.apiservice_timeout)),
    };
    let site: Site = flags.site.site(flags.dry_run).await?;
    if flags.dry_run {
        say(installation.preview(&site)?.trim_end());
        return Ok(());
    }
    installation.apply(&site).await?;
    say(if flags.wait { "enabled" } else { "applied; `fleet-metrics status` tells when it is up" });
    Ok(())
}

pub async fn status(flags: SiteFlags) -> ExitCode {
    let mut remarks: Vec<String> = Vec::new();
    let examined = async {
        let site: Site = flags.site(false).await?;
        let mut findings: Option<Vec<status::Diagnosis>> = status::examine(&site).await?;
        let Some(report) = status::own_report(&site).await else { return Ok(findings) };
        if findings.is_none() {
            let (place, found) = status::examine_other(&site).await?;
            remarks.push(format!("server: {place}"));
            findings = Some(found);
        }
        findings.get_or_insert_default().extend(status::refused_config(&report));
        let checkpoint: Option<&str> = report["checkpoint"]["problem"].as_str();
        remarks.extend(
            checkpoint
                .map(|it| format!("warning: the replicas work without their checkpoint: {it}")),
        );
        anyhow::Ok(findings)
    };
    let (state, code, lines): (&str, u8, Vec<String>) = match examined.await {
        Ok(Some(findings)) if findings.is_empty() => ("enabled", 0, Vec::new()),
        Ok(Some(findings)) => (
            "unhealthy",
            1,
            findings
                .iter()
                .flat_map(|found| {
                    [format!("cause: {}", found.cause), format!("cure: {}", found.cure)]
                })
                .collect(),
        ),
        // 2 is for mistakes in the flags.
        Ok(None) => ("disabled", 3, Vec::new()),
        Err(error) => ("unknown", 4, vec![format!("cause: {error:#}")]),
    };
    say(state);
    lines.iter().chain(&remarks).for_each(|line| say_safely(line));
    code.into()
}

pub async fn disable(flags: DisableFlags) -> anyhow::Result<()> {
    let site: Site = flags.site.site(false).await?;
    let objects = disable::survey(&site).await?;
    if !flags.force && !objects.is_empty() {
        objects.iter().for_each(|(side, object)| say_safely(&site.describe(*side, object)));
        write!(
            std::io::stdout(),
            "Remove these? Autoscalers will get no metrics from fleet-metrics. [y/N] "
        )?;
        std::io::stdout().flush()?;
        let mut reply = String::new();
        std::io::stdin().lock().read_line(&mut reply)?;
        if !matches!(reply.trim().to_ascii_lowercase().as_str(), "y" | "yes") {
            bail!("nothing was removed; --force skips the question");
        }
    }
    disable::remove(&site, &objects).await?;
    say("disabled");
    Ok(())
}
