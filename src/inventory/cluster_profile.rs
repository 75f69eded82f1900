//! Members from `ClusterProfile` objects. A profile holds no credentials: they come from a plugin
//! that the operator's provider file names, or from one that is built in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use kube::api::DynamicObject;
use kube::config::{Cluster, ExecConfig};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Notify;

use super::clients::Clients;
use super::listing::{
    Inventory, Listing, MemberSpec, Presence, Unready, notify_on_change, require_condition,
};
use super::names;
use super::secret_readers::SecretReader;
use super::secrets::{Secrets, Unusable};
use crate::client::access::{Access, ExecPlugin};
use crate::client::kubeconfig;
use crate::informer::{Informer, Selection};
use crate::model::text::decode_file;
use crate::reload::{self, Files};

const EXTENSION_PREFIX: &str = "clusterprofiles.multicluster.x-k8s.io/exec/additional-";

#[derive(Default, Deserialize)]
struct ProviderFile {
    providers: Vec<Provider>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Provider {
    name: String,
    exec_config: ExecConfig,
    #[serde(default, rename = "profileSourcedCLIArgsPolicy")]
    arguments: ArgumentPolicy,
    #[serde(default, rename = "profileSourcedEnvVarsPolicy")]
    variables: VariablePolicy,
}

#[derive(Default, Deserialize, PartialEq)]
enum ArgumentPolicy {
    #[default]
    Ignore,
    Append,
}

#[derive(Default, Deserialize, PartialEq)]
enum VariablePolicy {
    #[default]
    Ignore,
    AppendIfNotExists,
    Replace,
}

#[derive(PartialEq)]
struct Profile {
    readiness: Result<(), Unready>,
    /// Each provider's name and cluster. `accessProviders` come first, and so win.
    offers: Vec<Value>,
}

fn reduce(profile: DynamicObject) -> Profile {
    let status: &Value = &profile.data["status"];
    let offers = ["accessProviders", "credentialProviders"]
        .into_iter()
        .flat_map(|list| status[list].as_array())
        .flatten();
    Profile {
        readiness: require_condition(&profile, "ControlPlaneHealthy"),
        offers: offers.cloned().collect(),
    }
}

pub fn start(clients: &Clients, provider_file: Option<PathBuf>) -> anyhow::Result<Inventory> {
    let providers = reload::follow("provider file", move |files| {
        let Some(provider_file) = &provider_file else { return Ok(ProviderFile::default()) };
        let text: Option<String> = decode_file(&files.read(provider_file)?);
        let parsed = serde_json::from_str::<ProviderFile>(&text.unwrap_or_default());
        // The parser's message could quote a variable's value.
        parsed.map_err(|error| {
            anyhow!(
                "{}: not a provider file at line {}, column {}",
                provider_file.display(),
                error.line(),
                error.column()
            )
        })
    })?;
    let (changed, client) = (Arc::new(Notify::new()), clients.control_plane.typed());
    notify_on_change(providers.clone(), changed.clone());
    let profiles = Informer::start(
        Selection::all(&client, "multicluster.x-k8s.io/v1alpha1", "ClusterProfile")
            .within(clients.namespace.as_deref()),
        changed.clone(),
        reduce,
    );
    Ok(Inventory::run("cluster-profile", client, changed, move |secrets| {
        let contents = profiles.read();
        let members = contents.objects.iter().map(|((namespace, name), profile)| {
            let presence: Presence = match &profile.readiness {
                Ok(()) => access(profile, namespace, &providers.borrow().providers, secrets).into(),
                Err(unready) => Presence::NotReady(unready.clone()),
            };
            MemberSpec::new(&names::qualified(namespace, name), presence)
        });
        Listing { members: members.collect(), progress: contents.progress.clone() }
    }))
}

/// Uses the first provider of the file that the profile offers, or else a built-in one.
fn access(
    profile: &Profile,
    namespace: &str,
    providers: &[Provider],
    secrets: &mut Secrets,
) -> Result<Access, Unusable> {
    let listed = providers.iter().find_map(|provider| {
        Some((Some(provider), profile.offers.iter().find(|offer| offer["name"] == provider.name)?))
    });
    let by_name = |offer: &Value| SecretReader::named(offer["name"].as_str()?);
    let (provider, offer): (Option<&Provider>, &Value) = listed
        .or_else(|| Some((None, profile.offers.iter().find(|offer| by_name(offer).is_some())?)))
        .context("none of its access providers is built in or in --clusterprofile-provider-file")?;
    let cluster =
        Cluster::deserialize(&offer["cluster"]).ok().context("its access provider is malformed")?;
    if cluster.certificate_authority.as_ref().is_some_and(|path| !path.is_empty()) {
        return Err(anyhow!("certificate-authority is refused, because it names a file").into());
    }
    let server: Access = kubeconfig::server_access(&cluster, &mut Files::default())?;
    let reader: Option<SecretReader> = match provider {
        None => by_name(offer),
        // An image that has the plugin itself runs that.
        Some(it) => it
            .exec_config
            .command
            .as_deref()
            .filter(|path| !Path::new(path).exists())
            .and_then(SecretReader::named),
    };
    let Some(reader) = reader else {
        return Ok(with_plugin(server, &cluster, provider.context("it has no provider")?)?);
    };
    let mut extensions = cluster.extensions.iter().flatten();
    let settings = extensions.find(|it| it.name == "client.authentication.k8s.io/exec");
    reader.read(server, settings.map_or(&Value::Null, |it| &it.extension), namespace, secrets)
}

fn with_plugin(access: Access, cluster: &Cluster, provider: &Provider) -> anyhow::Result<Access> {
    let mut plugin: ExecPlugin = kubeconfig::exec_plugin(&provider.exec_config, cluster, &access)?;
    let extension = |name: &str| {
        let mut extensions = cluster.extensions.iter().flatten();
        extensions
            .find(|entry| entry.name.strip_prefix(EXTENSION_PREFIX) == Some(name))
            .map(|entry| &entry.extension)
    };
    if let Some(arguments) =
        extension("args").filter(|_| provider.arguments == ArgumentPolicy::Append)
    {
        plugin.args.extend(
            Vec::<String>::deserialize(arguments)
                .ok()
                .context("additional-args is not a list of text")?,
        );
    }
    if let Some(variables) =
        extension("envs").filter(|_| provider.variables != VariablePolicy::Ignore)
    {
        let variables = BTreeMap::<String, String>::deserialize(variables)
            .ok()
            .context("additional-envs is not a map of text")?;
        // Of two values for one variable, the later is used.
        let position: usize =
            if provider.variables == VariablePolicy::Replace { plugin.env.len() } else { 0 };
        plugin.env.splice(position..position, variables);
    }
    Ok(Access { exec: Some(plugin), ..access })
}
