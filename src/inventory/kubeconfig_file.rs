//! Members from the contexts of kubeconfig files. The files are the operator's own, so they may run
//! plugins and name other files.

use std::path::PathBuf;

use anyhow::ensure;
use kube::config::Kubeconfig;

use super::listing::{Inventory, Listing, MemberSpec};
use super::names::{member_name, with_hash};
use super::secrets::Unusable;
use crate::client::access::Access;
use crate::client::kubeconfig;
use crate::informer::Progress;
use crate::model::scope::Scope;
use crate::reload::{self, Files};

/// Where the contexts are.
#[derive(Clone, Debug, Default)]
pub struct ContextFiles {
    /// Merged as kubectl merges the files of `KUBECONFIG`.
    pub merged: Vec<PathBuf>,
    /// Each read on its own.
    pub separate: Vec<PathBuf>,
}

pub struct KubeContext {
    /// Its name in the file.
    pub name: String,
    /// Its name as a member.
    pub member: String,
    pub namespace: Option<String>,
    pub access: anyhow::Result<Access>,
}

impl ContextFiles {
    pub fn is_empty(&self) -> bool {
        self.merged.is_empty() && self.separate.is_empty()
    }

    pub fn read(&self, files: &mut Files) -> anyhow::Result<Vec<KubeContext>> {
        let (mut contexts, mut parts): (Vec<KubeContext>, Vec<(PathBuf, Kubeconfig)>) =
            Default::default();
        if !self.merged.is_empty() {
            parts = kubeconfig::read_existing(&self.merged, files)?;
            add(&mut contexts, &parts[0].0, &kubeconfig::merge(&parts)?, files, |_| true);
        }
        for (path, config) in &parts {
            // kubectl hides a context behind an earlier one of that name, though it is another cluster.
            let seen: Vec<(String, String)> =
                contexts.iter().filter_map(KubeContext::name_and_server).collect();
            let is_hidden = |context: &KubeContext| {
                let is_earlier = |part: &&(PathBuf, Kubeconfig)| part.0 != *path;
                parts
                    .iter()
                    .take_while(is_earlier)
                    .flat_map(|(_, it)| &it.contexts)
                    .any(|it| it.name == context.name)
                    && context.name_and_server().is_some_and(|own| !seen.contains(&own))
            };
            add(&mut contexts, path, config, files, is_hidden);
        }
        for path in &self.separate {
            let config: Kubeconfig = kubeconfig::read(path, files)?;
            // An editor's half-written file must not empty the fleet.
            ensure!(!config.contexts.is_empty(), "{} has no contexts", path.display());
            for (position, context) in config.contexts.iter().enumerate() {
                let is_repeat: bool =
                    config.contexts[..position].iter().any(|it| it.name == context.name);
                ensure!(!is_repeat, "{} has two contexts named {:?}", path.display(), context.name);
            }
            add(&mut contexts, path, &config, files, |_| true);
        }
        ensure!(!contexts.is_empty(), "the kubeconfig has no contexts");
        Ok(contexts)
    }

    /// Only the members that `is_wanted` by name are listed.
    pub fn start(
        self,
        scope: Scope,
        is_wanted: impl Fn(&str) -> bool + Send + 'static,
    ) -> anyhow::Result<Inventory> {
        let listings = reload::follow("member kubeconfig", move |files| {
            let contexts =
                self.read(files)?.into_iter().filter(|context| is_wanted(&context.member));
            let members = contexts.map(|KubeContext { name, member, access, .. }| MemberSpec {
                scope: scope.clone(),
                context: Some(name),
                ..MemberSpec::new(&member, access.map_err(Unusable::from).into())
            });
            Ok(Listing { members: members.collect(), progress: Progress::LISTED })
        })?;
        Ok(Inventory::new("kubeconfig", listings))
    }
}

impl KubeContext {
    fn name_and_server(&self) -> Option<(String, String)> {
        Some((self.name.clone(), self.access.as_ref().ok()?.server.clone()))
    }
}

fn add(
    contexts: &mut Vec<KubeContext>,
    path: &std::path::Path,
    config: &Kubeconfig,
    files: &mut Files,
    is_wanted: impl Fn(&KubeContext) -> bool,
) {
    for entry in &config.contexts {
        let mut member: String = member_name(&entry.name);
        if contexts.iter().any(|known| known.member == member) {
            member = with_hash(&entry.name, &format!("{}/{}", path.display(), entry.name));
        }
        let context = KubeContext {
            name: entry.name.clone(),
            member,
            namespace: entry
                .context
                .as_ref()
                .and_then(|it| it.namespace.clone())
                .filter(|it| !it.is_empty()),
            access: kubeconfig::resolve(config, Some(&entry.name), files),
        };
        contexts.extend(Some(context).filter(&is_wanted));
    }
}
