//! An agent, as a process.

use std::process::Command;

use fleet_metrics::client::access::Access;
use fleet_metrics::client::kubeconfig;

use super::process::{BINARY, Folder, Process};

pub struct AgentProcess {
    pub process: Process,
    _folder: Folder,
}

impl AgentProcess {
    /// Without a `control_plane` it looks for karmada-agent's Secret in the member.
    pub fn start(control_plane: Option<&Access>, member: &Access, flags: &str) -> Self {
        let (folder, mut command) = (Folder::default(), Command::new(BINARY));
        command.arg("agent").args(flags.split_whitespace());
        for (flag, access) in [("karmada-kubeconfig", control_plane), ("kubeconfig", Some(member))]
        {
            let write =
                |access: &Access| folder.write(flag, kubeconfig::render([("only", access)]));
            command.args(access.map(|access| format!("--{flag}={}", write(access))));
        }
        Self { process: Process::start(&mut command), _folder: folder }
    }

    /// How many links it has opened so far.
    pub fn connections(&self) -> usize {
        self.process.log().matches(" connected").count()
    }
}
