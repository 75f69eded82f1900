//! Turns the contexts of a kubeconfig into [`Access`] descriptions.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{AuthInfo, Cluster, ExecConfig, ExecInteractiveMode, Kubeconfig};
use secrecy::ExposeSecret;
use serde_json::json;

use super::access::{Access, ExecPlugin, Prompting};
use crate::model::text::{decode_file, url_escaped, yaml_problem_unquoted};
use crate::reload::Files;

const SERVICE_ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// Reads YAML or JSON. Errors give a cause and a position, but never an excerpt, which could be a credential.
pub fn parse(bytes: &[u8]) -> anyhow::Result<Kubeconfig> {
    let text: String = decode_file(bytes).context("not UTF-8 or UTF-16 text")?;
    // Like kubectl, this reads the first document and does not look at what follows.
    let first = serde_saphyr::read(&mut text.as_bytes()).next().transpose();
    let config: Kubeconfig = first
        .map_err(|error| anyhow!("not a valid kubeconfig: {}", yaml_problem_unquoted(&error)))?
        .unwrap_or_default();
    match config.kind.as_deref() {
        Some(kind) => ensure!(kind == "Config", "not a kubeconfig: its `kind` is not `Config`"),
        None => ensure!(
            !config.contexts.is_empty(),
            "not a kubeconfig: it has neither `kind: Config` nor contexts"
        ),
    }
    Ok(config)
}

/// The paths in the result no longer depend on where the file is.
pub fn read(path: &Path, files: &mut Files) -> anyhow::Result<Kubeconfig> {
    let mut config: Kubeconfig =
        parse(&files.read(path)?).with_context(|| path.display().to_string())?;
    let folder: &Path = path.parent().unwrap_or(Path::new(""));
    let anchor = |field: &mut Option<String>| {
        *field = present(field).map(|relative| folder.join(relative).display().to_string());
    };
    for cluster in config.clusters.iter_mut().filter_map(|entry| entry.cluster.as_mut()) {
        anchor(&mut cluster.certificate_authority);
    }
    for user in config.auth_infos.iter_mut().filter_map(|entry| entry.auth_info.as_mut()) {
        [&mut user.client_certificate, &mut user.client_key, &mut user.token_file]
            .into_iter()
            .for_each(anchor);
        // A bare command is looked up on PATH.
        let command = user.exec.as_mut().map(|exec| &mut exec.command);
        command
            .filter(|it| it.as_ref().is_some_and(|it| it.contains('/')))
            .into_iter()
            .for_each(anchor);
    }
    Ok(config)
}

/// Like kubectl, passes over those of several files that do not exist or are empty.
pub fn read_existing(
    paths: &[PathBuf],
    files: &mut Files,
) -> anyhow::Result<Vec<(PathBuf, Kubeconfig)>> {
    let mut parts: Vec<(PathBuf, Kubeconfig)> = Vec::new();
    for path in paths {
        // Reading it has it followed, should it appear later.
        let is_absent: bool =
            files.read(path).map_or(!path.exists(), |it| it.trim_ascii().is_empty());
        if (paths.len() == 1 || !is_absent) && parts.iter().all(|(known, _)| known != path) {
            parts.push((path.clone(), read(path, files)?));
        }
    }
    ensure!(!parts.is_empty(), "none of the files in KUBECONFIG exists");
    Ok(parts)
}

/// Of two entries with one name, the earlier file's counts.
pub fn merge(parts: &[(PathBuf, Kubeconfig)]) -> anyhow::Result<Kubeconfig> {
    parts.iter().try_fold(Kubeconfig::default(), |merged, (path, part)| {
        merged.merge(part.clone()).map_err(|_| anyhow!("{} cannot be merged", path.display()))
    })
}

/// The access of one context of a file; by default, of its current context.
pub fn load(path: &Path, context: Option<&str>, files: &mut Files) -> anyhow::Result<Access> {
    let config: Kubeconfig = read(path, files)?;
    resolve(&config, context, files).with_context(|| path.display().to_string())
}

/// The service account of the pod that we run in.
pub fn in_cluster(files: &mut Files) -> anyhow::Result<Access> {
    let variable = |name: &str| std::env::var(name).with_context(|| format!("{name} is not set"));
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let host: String = if host.contains(':') { format!("[{host}]") } else { host };
    let folder = Path::new(SERVICE_ACCOUNT_FOLDER);
    Ok(Access {
        server: format!("https://{host}:{port}"),
        ca_bundle: Some(files.read(&folder.join("ca.crt"))?),
        token: Some(String::from_utf8(files.read(&folder.join("token"))?)?),
        ..Access::default()
    })
}

/// The cluster and the user that a context names; by default, the current or only context.
pub fn entries<'a>(
    config: &'a Kubeconfig,
    context: Option<&str>,
) -> anyhow::Result<(&'a Cluster, Option<&'a AuthInfo>)> {
    let name: &str = match (context.or(present(&config.current_context)), &config.contexts[..]) {
        (Some(name), _) => name,
        (None, [only]) => &only.name,
        (None, _) => bail!("no current-context is set"),
    };
    let named = config.contexts.iter().find(|entry| entry.name == name);
    let context = named
        .and_then(|entry| entry.context.as_ref())
        .with_context(|| format!("there is no context {name:?}"))?;
    let named = config.clusters.iter().find(|entry| entry.name == context.cluster);
    let cluster = named
        .and_then(|entry| entry.cluster.as_ref())
        .with_context(|| format!("there is no cluster {:?}", context.cluster))?;
    let Some(user) = present(&context.user) else { return Ok((cluster, None)) };
    let named = config.auth_infos.iter().find(|entry| entry.name == user);
    Ok((cluster, named.with_context(|| format!("there is no user {user:?}"))?.auth_info.as_ref()))
}

pub fn resolve(
    config: &Kubeconfig,
    context: Option<&str>,
    files: &mut Files,
) -> anyhow::Result<Access> {
    let (cluster, user) = entries(config, context)?;
    let mut access: Access = server_access(cluster, files)?;
    let mut material = |field: &str, inline: Option<&str>, path: &Option<String>| {
        material(field, inline, path, files)
    };
    let Some(user) = user else { return Ok(access) };
    if let Some(provider) = &user.auth_provider {
        bail!("auth-provider {:?} is not supported; use its exec plugin", provider.name);
    }
    let inline_chain: Option<&str> = user.client_certificate_data.as_deref();
    let inline_key: Option<&str> = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    access.identity = match (
        material("client-certificate-data", inline_chain, &user.client_certificate)?,
        material("client-key-data", inline_key, &user.client_key)?,
    ) {
        (Some(chain), Some(key)) => Some((chain, key)),
        (None, None) => None,
        _ => bail!("a client certificate and its key must be given together"),
    };
    access.token = match material("tokenFile", None, &user.token_file)? {
        Some(content) => Some(decode_file(&content).context("tokenFile is not text")?),
        None => user.token.as_ref().map(|token| token.expose_secret().to_owned()),
    }
    .filter(|token| !token.trim().is_empty());
    let password = user.password.as_ref().map(|password| password.expose_secret().to_owned());
    access.basic = user.username.clone().zip(password);
    access.headers = impersonation_headers(user);
    if let Some(exec) = user.exec.as_ref().filter(|_| access.token.is_none()) {
        access.exec = Some(exec_plugin(exec, cluster, &access)?);
    }
    Ok(access)
}

/// How to reach a cluster, as nobody.
pub fn server_access(cluster: &Cluster, files: &mut Files) -> anyhow::Result<Access> {
    let inline_ca: Option<&str> = cluster.certificate_authority_data.as_deref();
    Ok(Access {
        server: present(&cluster.server).context("the cluster has no server")?.trim().to_owned(),
        ca_bundle: material(
            "certificate-authority-data",
            inline_ca,
            &cluster.certificate_authority,
            files,
        )?,
        skip_verification: cluster.insecure_skip_tls_verify.unwrap_or(false),
        server_name: present(&cluster.tls_server_name).map(str::to_owned),
        proxy_url: present(&cluster.proxy_url).map(str::to_owned),
        ..Access::default()
    })
}

/// Something that a kubeconfig gives inline, in base64, or else as a file.
fn material(
    field: &str,
    inline: Option<&str>,
    path: &Option<String>,
    files: &mut Files,
) -> anyhow::Result<Option<Vec<u8>>> {
    match (inline.filter(|data| !data.is_empty()), present(path)) {
        (Some(data), _) => decode_base64(data, field).map(Some),
        (None, Some(path)) => files.read(Path::new(path)).map(Some),
        (None, None) => Ok(None),
    }
}

fn present(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

pub fn decode_base64(data: &str, field: &str) -> anyhow::Result<Vec<u8>> {
    let unwrapped: String = data.split_whitespace().collect();
    BASE64_STANDARD.decode(unwrapped).map_err(|_| anyhow!("{field} is not base64"))
}

fn impersonation_headers(user: &AuthInfo) -> Vec<(String, String)> {
    let mut headers: Vec<(String, String)> = Vec::new();
    let mut add =
        |name: &str, value: &str| headers.push((format!("impersonate-{name}"), value.to_owned()));
    present(&user.impersonate).into_iter().for_each(|name| add("user", name));
    present(&user.impersonate_uid).into_iter().for_each(|uid| add("uid", uid));
    user.impersonate_groups.iter().flatten().for_each(|group| add("group", group));
    for (key, values) in user.impersonate_user_extra.iter().flatten() {
        values.iter().for_each(|value| add(&format!("extra-{}", url_escaped(key)), value));
    }
    // A map's order differs from load to load, which would look like a change.
    headers.sort();
    headers
}

pub fn exec_plugin(
    exec: &ExecConfig,
    cluster: &Cluster,
    access: &Access,
) -> anyhow::Result<ExecPlugin> {
    let command: &str = present(&exec.command).context("exec has no command")?;
    let variables = exec.env.iter().flatten();
    let mut extensions = cluster.extensions.iter().flatten();
    let config = extensions.find(|entry| entry.name == "client.authentication.k8s.io/exec");
    Ok(ExecPlugin {
        api_version: present(&exec.api_version).context("exec has no apiVersion")?.to_owned(),
        command: command.to_owned(),
        args: exec.args.clone().unwrap_or_default(),
        env: variables.filter_map(|v| Some((v.get("name")?.clone(), v.get("value")?.clone()))).collect(),
        prompting: match exec.interactive_mode {
            Some(ExecInteractiveMode::Never) => Prompting::Never,
            Some(ExecInteractiveMode::Always) => Prompting::Always,
            _ => Prompting::IfAvailable,
        },
        cluster_info: exec.provide_cluster_info.then(|| {
            json!({
                "server": access.server,
                "tls-server-name": access.server_name,
                "insecure-skip-tls-verify": access.skip_verification,
                "certificate-authority-data": access.ca_bundle.as_ref().map(|pem| BASE64_STANDARD.encode(pem)),
                "proxy-url": access.proxy_url,
                "config": config.map(|entry| &entry.extension),
            })
        }),
    })
}

/// A kubeconfig with one context for each named access. Only inline credentials are written.
pub fn render<'a>(contexts: impl IntoIterator<Item = (&'a str, &'a Access)>) -> String {
    let (mut clusters, mut users, mut named) = (Vec::new(), Vec::new(), Vec::new());
    for (name, access) in contexts {
        let (mut cluster, mut user) = (json!({"server": access.server}), json!({}));
        if let Some(pem) = &access.ca_bundle {
            cluster["certificate-authority-data"] = BASE64_STANDARD.encode(pem).into();
        }
        if let Some(token) = &access.token {
            user["token"] = token.as_str().into();
        }
        if let Some((chain, key)) = &access.identity {
            user["client-certificate-data"] = BASE64_STANDARD.encode(chain).into();
            user["client-key-data"] = BASE64_STANDARD.encode(key).into();
        }
        clusters.push(json!({"name": name, "cluster": cluster}));
        users.push(json!({"name": name, "user": user}));
        named.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
    }
    let document = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": named.first().map(|first| &first["name"]),
        "clusters": clusters, "users": users, "contexts": named,
    });
    format!("{document:#}\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "kind: Config
clusters:
- name: c
  cluster: {server: 'https://127.0.0.1:1', surprise: 1}
users:
- name: u
  user:
    token: hunter2
contexts:
- name: one
  context: {cluster: c, user: u}
";

    fn access_of(bytes: &[u8]) -> anyhow::Result<Access> {
        resolve(&parse(bytes)?, None, &mut Files::default())
    }

    #[test]
    fn reads_files_as_people_save_them() {
        let expected = access_of(CONFIG.as_bytes()).unwrap();
        assert_eq!(expected.token.as_deref(), Some("hunter2"));
        let windows = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        // kubectl reads the first document and ignores the rest.
        let [ended, followed] =
            ["---\n", "---\nusers: 7\n"].map(|end| format!("---\n{CONFIG}{end}").into_bytes());
        for bytes in
            [windows.into_bytes(), utf16, render([("x", &expected)]).into_bytes(), ended, followed]
        {
            assert_eq!(access_of(&bytes).unwrap(), expected);
        }
    }

    #[test]
    fn errors_name_the_cause_and_no_credential() {
        for (from, to, cause) in [
            ("token: hunter2", "token: [hunter2", "line"),
            ("token: hunter2", "token: 'hunter2", "quote"),
            ("token: hunter2", "token: *hunter2", "anchor"),
            ("token: hunter2", "token: hunter2\n    token: hunter2", "the key token appears twice"),
            ("token: hunter2", "hunter2: 1\n    hunter2: 2", "a key appears twice"),
            ("    token: hunter2", "\ttoken: hunter2", "tab"),
            ("token: hunter2", "as-groups: hunter2", "expected"),
            ("token: hunter2", "exec: {interactiveMode: hunter2}", "Never"),
            ("surprise: 1", "insecure-skip-tls-verify: hunter2", "bool"),
            ("- name: u", "- nom: hunter2", "name"),
            ("user: u}", "user: v}", "no user \"v\""),
            ("token: hunter2", "client-key-data: hunter2!", "client-key-data is not base64"),
            ("token: hunter2", "tokenFile: absent", "cannot read absent"),
        ] {
            let error =
                format!("{:#}", access_of(CONFIG.replace(from, to).as_bytes()).unwrap_err());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
