//! Credentials from a Secret. Whoever can write that Secret must not be able to run a program
//! here, or to have one of our files sent to a server.

use anyhow::{Context, bail, ensure};

use super::secrets::{Secrets, Unusable};
use crate::client::access::{Access, ExecPlugin};
use crate::client::kubeconfig;
use crate::reload::Files;

/// What the operator lets Secrets run.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ExecPolicy {
    /// A command that a Secret's credentials may run, with any arguments after those given here; repeatable
    #[arg(long = "allow-exec-command", value_name = "COMMAND")]
    commands: Vec<String>,
    /// Environment variables that a Secret may set for such a command
    #[arg(long = "allow-exec-env", value_name = "NAMES", value_delimiter = ',')]
    variables: Vec<String>,
}

impl ExecPolicy {
    pub fn check(&self, plugin: &ExecPlugin) -> anyhow::Result<()> {
        let is_allowed = |allowed: &String| {
            let mut actual = [&plugin.command].into_iter().chain(&plugin.args);
            !allowed.trim().is_empty()
                && allowed
                    .split_whitespace()
                    .all(|word| actual.next().is_some_and(|own| own == word))
        };
        ensure!(
            self.commands.iter().any(is_allowed),
            "exec of {:?} is refused; see --allow-exec-command",
            plugin.command
        );
        // A variable such as LD_PRELOAD or PATH would turn an allowed command into another.
        if let Some((name, _)) = plugin.env.iter().find(|(name, _)| !self.variables.contains(name))
        {
            bail!("exec with the variable {name:?} is refused; see --allow-exec-env");
        }
        Ok(())
    }

    /// Checks the parsed document before anything in it is resolved.
    pub fn read_kubeconfig(&self, bytes: &[u8], context: Option<&str>) -> anyhow::Result<Access> {
        let config = kubeconfig::parse(bytes)?;
        let (cluster, user) = kubeconfig::entries(&config, context)?;
        let mut paths: Vec<(&str, &Option<String>)> =
            vec![("certificate-authority", &cluster.certificate_authority)];
        if let Some(user) = user {
            ensure!(
                user.auth_provider.is_none(),
                "auth-provider is refused; use inline credentials"
            );
            paths.extend([
                ("tokenFile", &user.token_file),
                ("client-certificate", &user.client_certificate),
                ("client-key", &user.client_key),
            ]);
        }
        if let Some((field, _)) =
            paths.iter().find(|(_, path)| path.as_ref().is_some_and(|path| !path.is_empty()))
        {
            bail!("{field} is refused, because it names a file; use inline credentials");
        }
        let access: Access = kubeconfig::resolve(&config, context, &mut Files::default())?;
        access.exec.iter().try_for_each(|plugin| self.check(plugin))?;
        Ok(access)
    }

    /// The access described by the kubeconfig under `key` of a Secret.
    pub fn read_secret(
        &self,
        secrets: &mut Secrets,
        [namespace, name, key]: [&str; 3],
        context: Option<&str>,
    ) -> Result<Access, Unusable> {
        let bytes: Vec<u8> = secrets.value(namespace, name, key)?;
        Ok(self
            .read_kubeconfig(&bytes, context)
            .with_context(|| format!("Secret {namespace}/{name}"))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn read(user: Value) -> Result<Access, String> {
        let policy = ExecPolicy {
            commands: vec!["aws eks get-token".into()],
            variables: vec!["AWS_PROFILE".into()],
        };
        let config = json!({
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
            "users": [{"name": "u", "user": user}, {"name": "unused", "user": {"tokenFile": "/x"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        });
        policy
            .read_kubeconfig(config.to_string().as_bytes(), None)
            .map_err(|error| error.to_string())
    }

    fn exec(command: &str, args: &[&str], variable: &str) -> Value {
        json!({"exec": {"apiVersion": "v1", "command": command, "args": args, "env": [{"name": variable, "value": "x"}]}})
    }

    #[test]
    fn only_inline_credentials_and_allowed_commands_pass() {
        assert!(read(json!({"token": "t"})).is_ok());
        assert!(
            read(exec("aws", &["eks", "get-token", "--cluster-name=x"], "AWS_PROFILE"))
                .unwrap()
                .exec
                .is_some()
        );
        for (user, cause) in [
            (json!({"token": "t", "tokenFile": "/etc/hostname"}), "tokenFile is refused"),
            (
                json!({"client-key": "key", "client-certificate-data": "YQ=="}),
                "client-key is refused",
            ),
            (json!({"auth-provider": {"name": "gcp"}}), "auth-provider is refused"),
            (exec("aws", &["s3", "rm"], "AWS_PROFILE"), "--allow-exec-command"),
            (exec("aws", &["eks"], "AWS_PROFILE"), "--allow-exec-command"),
            (exec("./aws", &["eks", "get-token"], "AWS_PROFILE"), "--allow-exec-command"),
            (exec("aws", &["eks", "get-token"], "LD_PRELOAD"), "--allow-exec-env"),
        ] {
            assert!(read(user).unwrap_err().contains(cause), "{cause}");
        }
    }
}
