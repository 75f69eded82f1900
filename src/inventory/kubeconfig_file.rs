//! Members from the contexts of a kubeconfig file. The file is the operator's own, so it may run
//! plugins and name other files.

use std::path::PathBuf;

use anyhow::ensure;

use super::listing::{Inventory, Listing, MemberSpec};
use super::secrets::Unusable;
use crate::client::kubeconfig;
use crate::mirror::Progress;
use crate::model::scope::Scope;
use crate::reload;

pub fn start(path: PathBuf, scope: Scope) -> anyhow::Result<Inventory> {
    let listings = reload::follow("member kubeconfig", move |files| {
        let config = kubeconfig::read(&path, files)?;
        // An editor's half-written file must not empty the fleet.
        ensure!(!config.contexts.is_empty(), "{} has no contexts", path.display());
        let mut members: Vec<MemberSpec> = Vec::new();
        for context in &config.contexts {
            let name: &str = &context.name;
            ensure!(
                members.iter().all(|m| m.origin != name),
                "{} has two contexts named {name:?}",
                path.display()
            );
            let access =
                kubeconfig::resolve(&config, Some(name), &path, files).map_err(Unusable::from);
            members
                .push(MemberSpec { scope: scope.clone(), ..MemberSpec::new(name, access.into()) });
        }
        Ok(Listing { members, progress: Progress::LISTED })
    })?;
    Ok(Inventory::new("kubeconfig", listings))
}
