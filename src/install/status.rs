//! `fleet-metrics status`: whether the installation works, and if not, the cause and the cure.

use std::time::Duration;

use anyhow::{Context, ensure};
use serde_json::{Value, json};

use super::api_services;
use super::certificate::{SECRET, Serving};
use super::manifests::{self, Choices, decoded};
use super::site::{NAME, Side, Site, arguments, serves_separate_control_plane};
use crate::client::objects::{describe, name_of, text_at};

const ENABLE_AGAIN: &str = "run `fleet-metrics enable` again";

pub struct Diagnosis {
    pub cause: String,
    pub cure: String,
}

/// `None` if `enable` has not installed it here. An error means that its state is unknown.
pub async fn examine(site: &Site) -> anyhow::Result<Option<Vec<Diagnosis>>> {
    let mut registered: Vec<Value> = Vec::new();
    let mut findings: Vec<Diagnosis> = Vec::new();
    let mut add =
        |cause: String, cure: &str| findings.push(Diagnosis { cause, cure: cure.to_owned() });
    let deployment: Option<Value> =
        site.host.get(&site.reference("apps/v1", "Deployment", NAME)).await?;
    let required: Vec<Value> = manifests::api_services(site, &Choices::default())?;
    for wanted in manifests::api_services(
        site,
        &Choices { external_metrics: true, metrics_v1: true, ..Choices::default() },
    )? {
        match site.on(Side::ControlPlane).get(&wanted).await? {
            Some(current) if api_services::target(&current) == api_services::target(&wanted) => {
                registered.push(current)
            }
            _ if deployment.is_none() || !required.contains(&wanted) => {}
            Some(current) => add(
                format!("{} points at {}", describe(&wanted), api_services::target(&current)),
                "run `fleet-metrics enable --replace`",
            ),
            None => add(format!("{} is missing", describe(&wanted)), ENABLE_AGAIN),
        }
    }
    let Some(deployment) = deployment else {
        let service: Option<Value> = site.host.get(&site.reference("v1", "Service", NAME)).await?;
        ensure!(
            service.is_none_or(|it| it["spec"]["type"] != "ExternalName"),
            "this is the control plane, and the pods run in its host; pass the host's as --kubeconfig, and this one as --karmada-kubeconfig"
        );
        add(
            "APIServices are registered, but the Deployment is missing".to_owned(),
            "run `fleet-metrics enable` or `fleet-metrics disable`",
        );
        return Ok((!registered.is_empty()).then_some(findings));
    };
    ensure!(
        site.separate.is_some() || !serves_separate_control_plane(&deployment),
        "it serves a separate control plane; pass --karmada-kubeconfig"
    );

    if let Some(cause) = rollout_problem(site).await? {
        add(
            cause,
            &format!(
                "check --image and --replicas, and read `kubectl -n {} logs deployment/{NAME}`",
                site.namespace
            ),
        );
    }
    let secret: Option<Value> = site.host.get(&site.reference("v1", "Secret", SECRET)).await?;
    let mut verifying =
        registered.iter().filter(|current| current["spec"]["insecureSkipTLSVerify"] != true);
    let certificate_problem = verifying.find_map(|current| {
        let Some(secret) = &secret else { return Some(format!("Secret {SECRET} is missing")) };
        let serving = Serving {
            ca_bundle: decoded(current, "/spec/caBundle"),
            ..Serving::from_secret(secret)
        };
        serving
            .check(&site.service_name(), Duration::ZERO)
            .err()
            .map(|error| format!("{}: {error:#}", describe(current)))
    });
    if let Some(cause) = certificate_problem {
        add(
            cause,
            &format!(
                "{ENABLE_AGAIN}; it makes a certificate for {} and sets caBundle",
                site.service_name()
            ),
        );
    }
    let missing: Vec<String> = missing_rights(site, &deployment).await?;
    if !missing.is_empty() {
        add(
            format!("its service account may not {}", missing.join(", ")),
            &format!("{ENABLE_AGAIN}, which restores the RBAC"),
        );
    }
    if let Some(cause) = registered.iter().find_map(api_services::unavailability) {
        add(
            cause,
            "mend any cause above; otherwise check that the control plane can reach the Service, and --host-cluster-domain",
        );
    }
    Ok(Some(findings))
}

/// What the server that answers `metrics.k8s.io` says of itself; `None` unless it is fleet-metrics.
pub async fn own_report(site: &Site) -> Option<Value> {
    let request =
        http::Request::get("/apis/metrics.k8s.io/v1beta1/clusters").body(Vec::new()).ok()?;
    let report: Value = site.on(Side::ControlPlane).0.request(request).await.ok()?;
    report["inventories"].is_array().then_some(report)
}

/// For a server that `enable` did not install, as when only the image was changed: where it
/// runs, and what is wrong with the APIServices.
pub async fn examine_other(site: &Site) -> anyhow::Result<(String, Vec<Diagnosis>)> {
    let mut found: Vec<(Value, Option<Value>)> = Vec::new();
    for wanted in manifests::api_services(site, &Choices::default())? {
        let current: Option<Value> = site.on(Side::ControlPlane).get(&wanted).await?;
        found.push((wanted, current));
    }
    let own = found.iter().find(|(wanted, _)| wanted["spec"]["group"] == "metrics.k8s.io");
    let Some(service) = own.and_then(|it| it.1.as_ref()).map(api_services::target) else {
        return Ok(("standalone, with no control plane".to_owned(), Vec::new()));
    };
    let diagnose = |(wanted, current): &(Value, Option<Value>)| {
        let cause: String = match current {
            Some(it) if api_services::target(it) == service => api_services::unavailability(it)?,
            Some(it) => format!("{} points at {}", describe(it), api_services::target(it)),
            None => format!("{} is missing", describe(wanted)),
        };
        Some(Diagnosis {
            cause,
            cure: format!("point it at {service}, and check that the control plane can reach that"),
        })
    };
    let findings: Vec<Diagnosis> = found.iter().filter_map(diagnose).collect();
    Ok((format!("behind {service}"), findings))
}

pub fn refused_config(report: &Value) -> Option<Diagnosis> {
    Some(Diagnosis {
        cause: format!(
            "the config file was refused, and the last good one is used: {}",
            report["configProblem"].as_str()?
        ),
        cure: "mend the file before a pod restarts, since a new pod would not start with it"
            .to_owned(),
    })
}

/// Why the Deployment's newest pods are not all ready, if they are not.
pub(super) async fn rollout_problem(site: &Site) -> anyhow::Result<Option<String>> {
    let deployment: Value = site
        .host
        .get(&site.reference("apps/v1", "Deployment", NAME))
        .await?
        .context("the Deployment is gone")?;
    let count = |pointer: &str| deployment.pointer(pointer).and_then(Value::as_u64).unwrap_or(0);
    let (wanted, ready) = (count("/spec/replicas"), count("/status/readyReplicas"));
    let is_current: bool = count("/status/observedGeneration") >= count("/metadata/generation");
    if wanted > 0
        && is_current
        && [ready, count("/status/updatedReplicas"), count("/status/replicas")] == [wanted; 3]
    {
        return Ok(None);
    }
    let pods: Vec<Value> = site
        .host
        .list(&site.reference("v1", "Pod", ""), &format!("app.kubernetes.io/name={NAME}"))
        .await?;
    let detail = pods.iter().find_map(|pod| {
        let reasons =
            ["/status/containerStatuses/0/state/waiting/reason", "/status/conditions/0/reason"]
                .map(|pointer| text_at(pod, pointer));
        reasons
            .iter()
            .find(|reason| !reason.is_empty())
            .map(|reason| format!(" (pod {}: {reason})", name_of(pod)))
    });
    let stage: &str =
        if ready >= wanted && wanted > 0 { ", but the rollout is not finished" } else { "" };
    Ok(Some(format!("{ready} of {wanted} pods are ready{stage}{}", detail.unwrap_or_default())))
}

pub(super) async fn first_unavailable(
    site: &Site,
    registrations: &[Value],
) -> anyhow::Result<Option<String>> {
    let control_plane = site.on(Side::ControlPlane);
    for wanted in registrations {
        let current: Value = control_plane
            .get(wanted)
            .await?
            .with_context(|| format!("{} is gone", describe(wanted)))?;
        if let Some(problem) = api_services::unavailability(&current) {
            return Ok(Some(problem));
        }
        // Just after a change the status still describes the old spec, so the route is tried too.
        let group_version: String =
            format!("{}/{}", text_at(wanted, "/spec/group"), text_at(wanted, "/spec/version"));
        if control_plane.0.list_api_group_resources(&group_version).await.is_err() {
            return Ok(Some(format!("{group_version} does not answer yet")));
        }
    }
    Ok(None)
}

/// Asks the control plane about each right that the manifests would give this Deployment.
async fn missing_rights(site: &Site, deployment: &Value) -> anyhow::Result<Vec<String>> {
    let user: String = format!("system:serviceaccount:{}:{NAME}", site.namespace);
    let groups: Value = json!([
        "system:authenticated",
        "system:serviceaccounts",
        format!("system:serviceaccounts:{}", site.namespace)
    ]);
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut missing: Vec<String> = Vec::new();
    let objects: Vec<Value> = manifests::access(
        site,
        &arguments(deployment).map(str::to_owned).collect::<Vec<String>>(),
    )?;
    for binding in objects.iter().filter(|it| it["subjects"][0]["name"] == NAME) {
        let is_bound = |it: &&Value| {
            binding["roleRef"]["kind"] == it["kind"] && binding["roleRef"]["name"] == name_of(it)
        };
        let Some(role) = objects.iter().find(is_bound) else { continue };
        let namespace: &str = text_at(binding, "/metadata/namespace");
        for rule in list(&role["rules"]) {
            for (resource, verb) in list(&rule["resources"]).iter().flat_map(|resource| {
                list(&rule["verbs"]).into_iter().map(move |verb| (resource, verb))
            }) {
                let (resource, verb) =
                    (resource.as_str().unwrap_or_default(), verb.as_str().unwrap_or_default());
                let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
                let attributes: Value = json!({
                    "namespace": namespace, "verb": verb, "group": rule["apiGroups"][0], "resource": plural,
                    "subresource": subresource, "name": rule["resourceNames"][0],
                });
                let spec: Value =
                    json!({"user": user, "groups": groups, "resourceAttributes": attributes});
                let review: Value = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "metadata": {}, "spec": spec});
                if site
                    .on(Side::ControlPlane)
                    .create(&review)
                    .await?
                    .is_none_or(|answer| answer["status"]["allowed"] != true)
                {
                    missing.push(format!(
                        "{verb} {resource}{}{namespace}",
                        if namespace.is_empty() { "" } else { " in " }
                    ));
                }
            }
        }
    }
    Ok(missing)
}
