//! `fleet-metrics enable`. Every step can be repeated, so after a failure it is simply run again.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;
use tokio::time::Instant;

use super::certificate::SECRET;
pub use super::certificate::Serving;
use super::manifests::{self, Choices, decoded};
use super::site::{NAME, Side, Site, serves_separate_control_plane};
use super::{api_services, disable, namespaces, status};
use crate::client::access::Access;
use crate::client::kubeconfig;
use crate::client::objects::{describe, name_of};

const FILES_SECRET: &str = "fleet-metrics-files";
const TOKEN_TIMEOUT: Duration = Duration::from_secs(60);
/// As after a `disable` just before.
const NAMESPACE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Installation {
    pub choices: Choices,
    pub certificate: Option<Serving>,
    /// Mounted as `files/NAME`.
    pub files: Vec<(String, Vec<u8>)>,
    /// The control plane's address as the pods reach it.
    pub control_plane_server: Option<String>,
    pub may_replace: bool,
    /// For the rollout and for availability; `None` waits for neither.
    pub timeouts: Option<(Duration, Duration)>,
}

impl Installation {
    /// Everything but the Secrets, in the order of applying.
    fn objects(&self, site: &Site) -> anyhow::Result<Vec<(Side, Value)>> {
        let mut objects: Vec<(Side, Value)> = manifests::foundation(site, &self.choices)?;
        objects.extend(
            manifests::workload(site, &self.choices)?
                .into_iter()
                .map(|object| (Side::Host, object)),
        );
        objects.extend(
            manifests::api_services(site, &self.choices)?
                .into_iter()
                .map(|object| (Side::ControlPlane, object)),
        );
        Ok(objects)
    }

    /// What would be applied, as YAML. It contacts no cluster, and leaves out all that is secret.
    pub fn preview(&self, site: &Site) -> anyhow::Result<String> {
        let mut yaml: String = format!(
            "# Not shown: the Secrets {SECRET} and {FILES_SECRET} on the host, and each caBundle.\n"
        );
        for (side, mut object) in self.objects(site)? {
            if object["kind"] == "APIService" {
                trust(&mut object, &[]);
            }
            let place: &str = if side == Side::Host { "host" } else { "control plane" };
            yaml.push_str(&format!("---\n# On the {place}\n{}", serde_saphyr::to_string(&object)?));
        }
        Ok(yaml)
    }

    pub async fn apply(&self, site: &Site) -> anyhow::Result<()> {
        let mut objects: Vec<(Side, Value)> = self.objects(site)?;
        let secrets =
            [SECRET, FILES_SECRET].map(|name| (Side::Host, site.reference("v1", "Secret", name)));
        self.check_ownership(site, objects.iter().chain(&secrets)).await?;
        let current: Option<Serving> =
            site.host.get(&secrets[0].1).await?.as_ref().map(Serving::from_secret);
        let serving = Serving::choose(site, self.certificate.clone(), current.clone())?;
        let mut registrations: Vec<Value> = objects
            .extract_if(.., |(_, object)| object["kind"] == "APIService")
            .map(|(_, object)| object)
            .collect();
        registrations.iter_mut().for_each(|registration| trust(registration, &serving.ca_bundle));

        let (workload, foundation): (Vec<_>, Vec<_>) = objects
            .iter()
            .partition(|(side, object)| *side == Side::Host && object["kind"] != "Namespace");
        for (side, object) in foundation {
            put(site, *side, object).await?;
        }
        if current.as_ref().is_some_and(|current| *current != serving) {
            (site.report)("replacing the serving certificate");
            // The aggregator has to trust the new CA before any pod serves its certificate.
            for registration in &registrations {
                if site
                    .on(Side::ControlPlane)
                    .get(registration)
                    .await?
                    .is_some_and(|current| site.owns(&current))
                {
                    api_services::register(site, registration).await?;
                }
            }
        }
        put(site, Side::Host, &serving.to_secret(site)).await?;
        let mut files: Vec<(String, Vec<u8>)> = self.files.clone();
        files.extend(
            self.pod_kubeconfig(site)
                .await?
                .map(|text| ("kubeconfig".to_owned(), text.into_bytes())),
        );
        put(
            site,
            Side::Host,
            &manifests::secret(
                site,
                FILES_SECRET,
                files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])),
            ),
        )
        .await?;
        for (side, object) in workload {
            put(site, *side, object).await?;
        }
        // A dead APIService keeps every namespace from being deleted, so the pods come first.
        if let Some((timeout, _)) = self.timeouts {
            wait(site, timeout, async || status::rollout_problem(site).await)
                .await
                .context("no API was registered or changed")?;
        }
        for registration in &registrations {
            api_services::register(site, registration).await?;
            (site.report)(&format!("applied {}", site.describe(Side::ControlPlane, registration)));
        }
        if let Some((_, timeout)) = self.timeouts {
            let problem = async || status::first_unavailable(site, &registrations).await;
            wait(site, timeout, problem).await.context("`fleet-metrics status` may know the cause, and `fleet-metrics disable` withdraws the APIs")?;
        }
        let wanted: Vec<String> = objects
            .iter()
            .chain(&secrets)
            .map(|(_, object)| object)
            .chain(&registrations)
            .map(describe)
            .collect();
        let mut surplus: Vec<(Side, Value)> = site.owned().await?;
        surplus.retain(|(_, object)| !wanted.contains(&describe(object)));
        disable::remove(site, &surplus).await
    }

    /// Fails before anything is changed if an object belongs to somebody else.
    async fn check_ownership(
        &self,
        site: &Site,
        objects: impl Iterator<Item = &(Side, Value)>,
    ) -> anyhow::Result<()> {
        for (side, wanted) in objects.filter(|(_, object)| object["kind"] != "Namespace") {
            let Some(current) = site.on(*side).get(wanted).await? else { continue };
            if wanted["kind"] == "APIService" {
                let owner: String = api_services::target(&current);
                ensure!(
                    site.owns(&current) || self.may_replace,
                    "{} points at {owner}; --replace takes it over, and `disable` gives it back",
                    describe(wanted)
                );
                continue;
            }
            ensure!(
                site.owns(&current),
                "{} exists, and `fleet-metrics enable` did not make it for the namespace {}",
                describe(wanted),
                site.namespace
            );
            if wanted["kind"] == "Deployment" {
                let is_same: bool =
                    serves_separate_control_plane(&current) == site.separate.is_some();
                ensure!(
                    is_same,
                    "it was enabled for another control plane; pass the same --karmada-kubeconfig, or disable it first"
                );
            }
        }
        Ok(())
    }

    /// A kubeconfig with the service account's token, where the pods cannot simply mount one.
    async fn pod_kubeconfig(&self, site: &Site) -> anyhow::Result<Option<String>> {
        let Some((control_plane, own)) = &site.separate else { return Ok(None) };
        let reference: Value = site.reference("v1", "Secret", &format!("{NAME}-token"));
        let read = async || anyhow::Ok(control_plane.get(&reference).await?.unwrap_or_default());
        let problem = async || {
            let is_empty: bool = decoded(&read().await?, "/data/token").is_empty();
            Ok(is_empty.then(|| {
                format!(
                    "the control plane's token controller has not filled Secret {}",
                    name_of(&reference)
                )
            }))
        };
        wait(site, TOKEN_TIMEOUT, problem).await?;
        let secret: Value = read().await?;
        let access = Access {
            server: self.control_plane_server.clone().unwrap_or_else(|| own.server.clone()),
            ca_bundle: own.ca_bundle.clone().or_else(|| Some(decoded(&secret, "/data/ca.crt"))),
            server_name: own.server_name.clone().filter(|_| self.control_plane_server.is_none()),
            token: Some(String::from_utf8(decoded(&secret, "/data/token"))?),
            ..Access::default()
        };
        if ["//127.", "//localhost", "//[::1]"]
            .iter()
            .any(|loopback| access.server.contains(loopback))
        {
            (site.report)(&format!(
                "warning: pods are unlikely to reach {}; see --control-plane-server",
                access.server
            ));
        }
        Ok(Some(kubeconfig::render([(NAME, &access)])))
    }
}

fn trust(api_service: &mut Value, ca_bundle: &[u8]) {
    api_service["spec"].as_object_mut().map(|spec| spec.remove("insecureSkipTLSVerify"));
    api_service["spec"]["caBundle"] = BASE64_STANDARD.encode(ca_bundle).into();
}

async fn put(site: &Site, side: Side, object: &Value) -> anyhow::Result<()> {
    if object["kind"] != "Namespace" {
        site.on(side).apply(object).await?;
    } else if !put_namespace(site, side, object).await? {
        return Ok(());
    }
    (site.report)(&format!("applied {}", site.describe(side, object)));
    Ok(())
}

/// Leaves somebody else's namespace as it is. Returns whether anything was written.
async fn put_namespace(site: &Site, side: Side, wanted: &Value) -> anyhow::Result<bool> {
    let cluster = site.on(side);
    let problem = async || {
        let leaving = cluster.get(wanted).await?.filter(namespaces::is_terminating);
        Ok(leaving.map(|_| format!("{} is still being deleted", site.describe(side, wanted))))
    };
    wait(site, NAMESPACE_TIMEOUT, problem).await?;
    Ok(match cluster.get(wanted).await? {
        None => cluster.create(wanted).await?.is_some(),
        Some(current) if namespaces::is_ours(site, &current) => {
            cluster.apply(wanted).await.map(|()| true)?
        }
        Some(_) => false,
    })
}

/// Polls until there is no problem, and shows each new one as progress.
async fn wait(
    site: &Site,
    timeout: Duration,
    problem: impl AsyncFn() -> anyhow::Result<Option<String>>,
) -> anyhow::Result<()> {
    let (deadline, mut shown): (Instant, String) = (Instant::now() + timeout, String::new());
    while let Some(current) = problem().await? {
        if Instant::now() >= deadline {
            bail!("gave up after {timeout:?}: {current}");
        }
        if current != shown {
            (site.report)(&format!("waiting: {current}"));
            shown = current;
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}
