//! Lists and watches of a simulated member's pods and nodes.

use std::borrow::Cow;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use serde_json::{Value, json};

use super::fault::Fault;
use super::reply::{SimRequest, json, status, status_json};
use super::shared::MemberState;
use super::world::{SimOwner, Workload, World};
use crate::model::query::Kind;

/// A Deployment's pod as a real API server returns it, so that lists cost what real ones do.
const POD_TEMPLATE: &str = include_str!("pod.json");
const TEMPLATE_TIME: &str = "2026-01-01T00:00:00Z";

/// The members that follow the labels in `metadata`, and those that follow `metadata`.
static POD_BULK: LazyLock<[String; 2]> = LazyLock::new(|| {
    let template: Value = serde_json::from_str(POD_TEMPLATE).unwrap_or_default();
    let members = |object: &Value| format!(",{}", &object.to_string()[1..]);
    [
        members(&template["metadata"]),
        members(&json!({"spec": template["spec"], "status": template["status"]})),
    ]
});
const SCRAPE_ANNOTATIONS: &str =
    r#""annotations":{"prometheus.io/scrape":"true","prometheus.io/port":"9090"},"#;
const NODE_STATUS: &str = r#","status":{"capacity":{"cpu":"4","memory":"16Gi"},"allocatable":{"cpu":"4","memory":"16Gi"}}}"#;

fn object(
    world: &World,
    asked: &SimRequest,
    kind: Kind,
    (namespace, name, workload): (&str, &str, &Workload),
    version: u64,
) -> String {
    let (api_version, kind_name, tail): (&str, &str, &str) = match kind {
        _ if asked.accept.contains("as=PartialObjectMetadata") => {
            ("meta.k8s.io/v1", "PartialObjectMetadata", "}")
        }
        Kind::Pod => ("v1", "Pod", &POD_BULK[1]),
        Kind::Node => ("v1", "Node", NODE_STATUS),
    };
    let uid: u64 =
        foldhash::quality::FixedState::with_seed(world.salt).hash_one((namespace, name)) >> 1;
    let (annotations, tail): (&str, Cow<'_, str>) = match &workload.node {
        Some(node) => (SCRAPE_ANNOTATIONS, tail.replace("node-0", node).into()),
        None => ("", tail.into()),
    };
    let tail: Cow<'_, str> = match workload.started {
        Some(time) => tail.replace(TEMPLATE_TIME, &format!("{time:.0}")).into(),
        None => tail,
    };
    let text: String = format!(
        r#"{{"kind":"{kind_name}","apiVersion":"{api_version}","metadata":{{{annotations}"name":"{name}","namespace":"{namespace}","uid":"{uid:016x}-{uid:019}","resourceVersion":"{version}","creationTimestamp":"2026-01-01T00:00:00Z","labels":{}{}{tail}"#,
        serde_json::to_string(&workload.labels).unwrap_or_default(),
        if kind == Kind::Pod { POD_BULK[0].as_str() } else { "}" },
    );
    let Some(SimOwner { kind, name, cpu_millis, memory_mib }) = workload.owner.as_deref() else {
        return text;
    };
    (text.replace("ReplicaSet", kind).replace("app-5d8f7c9b6d", name))
        .replace("\"100m\"", &format!("\"{cpu_millis}m\""))
        .replace("\"128Mi\"", &format!("\"{memory_mib}Mi\""))
}

pub fn list(world: &World, asked: &SimRequest, kind: Kind, namespace: Option<&str>) -> Response {
    // A continue token is the list's version and the last namespace and name that were sent.
    let token: Vec<&str> = asked.parameter("continue").split('/').collect();
    let (version, after): (u64, (&str, &str)) = match token[..] {
        [version, namespace, name] => (version.parse().unwrap_or_default(), (namespace, name)),
        _ => (*world.version.borrow(), ("", "")),
    };
    if asked.parameter("continue").contains('/') && version < world.compacted_at {
        return status(410, "the continue token has expired");
    }
    // The watch cache serves version 0, and ignores the limit.
    let is_paged: bool = asked.parameter("resourceVersion") != "0";
    let limit: usize = asked
        .parameter("limit")
        .parse()
        .ok()
        .filter(|limit| *limit > 0 && is_paged)
        .unwrap_or(usize::MAX);
    let rest = world.list(kind, namespace).skip_while(|(space, name, _)| (*space, *name) <= after);
    let mut matching = rest.filter(|(.., workload)| asked.selector.matches(&workload.labels));
    let page: Vec<(&str, &str, &Workload)> = matching.by_ref().take(limit).collect();
    let next: String = match (page.last(), matching.next()) {
        (Some((namespace, name, _)), Some(_)) => format!("{version}/{namespace}/{name}"),
        _ => String::new(),
    };
    let items: Vec<String> =
        page.into_iter().map(|entry| object(world, asked, kind, entry, version)).collect();
    let kind_name: &str = if kind == Kind::Pod { "PodList" } else { "NodeList" };
    let head: String = format!(
        r#""kind":"{kind_name}","apiVersion":"v1","metadata":{{"resourceVersion":"{version}","continue":"{next}"}}"#
    );
    asked.reply("application/json", format!(r#"{{{head},"items":[{}]}}"#, items.join(",")))
}

pub(super) fn watch(
    shared: Arc<MemberState>,
    world: &World,
    asked: SimRequest,
    kind: Kind,
    namespace: Option<&str>,
) -> Response {
    if !asked.parameter("sendInitialEvents").is_empty() {
        return status(422, "streaming lists are off");
    }
    let mut versions = world.version.subscribe();
    let mut sent: u64 = asked.parameter("resourceVersion").parse().unwrap_or(*versions.borrow());
    let end = tokio::time::Instant::now()
        + Duration::from_secs(asked.parameter("timeoutSeconds").parse().unwrap_or(600));
    let (namespace, mut faults) = (namespace.map(str::to_owned), shared.fault.subscribe());
    let (sender, mut receiver) = tokio::sync::mpsc::channel::<String>(4);
    tokio::spawn(async move {
        loop {
            let fault =
                faults.borrow_and_update().clone().filter(|(_, reach)| reach.covers(&asked.target));
            match fault {
                // The stream stays open and never speaks again, even after the fault is lifted.
                Some((Fault::Hang | Fault::Stall, _)) => return sender.closed().await,
                Some((Fault::Queued(_), _)) | None => {}
                Some(_) => return,
            }
            let lines: Option<String> =
                events_after(&shared.world.read(), &asked, kind, namespace.as_deref(), &mut sent);
            let Some(lines) = lines else {
                let _ = sender
                    .send(format!(
                        "{}\n",
                        json!({"type": "ERROR", "object": status_json(410, "too old")})
                    ))
                    .await;
                return;
            };
            if !lines.is_empty() && sender.send(lines).await.is_err() {
                return;
            }
            tokio::select! {
                _ = versions.changed() => {}
                _ = faults.changed() => {}
                () = sender.closed() => return,
                () = tokio::time::sleep_until(end) => break,
            }
        }
        let bookmark: Value = json!({"kind": if kind == Kind::Pod { "Pod" } else { "Node" }, "apiVersion": "v1", "metadata": {"resourceVersion": sent.to_string()}});
        let _ = sender.send(format!("{}\n", json!({"type": "BOOKMARK", "object": bookmark}))).await;
    });
    let lines = futures_util::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|next| next.map(Ok::<_, std::io::Error>))
    });
    json(Body::from_stream(lines))
}

/// `None` if some of them have been forgotten.
fn events_after(
    world: &World,
    asked: &SimRequest,
    kind: Kind,
    namespace: Option<&str>,
    sent: &mut u64,
) -> Option<String> {
    let latest: u64 = *world.version.borrow();
    let first: usize =
        world.events.len().checked_sub(usize::try_from(latest.checked_sub(*sent)?).ok()?)?;
    *sent = latest;
    let wanted = world
        .events
        .range(first..)
        .filter(|event| event.kind == kind && namespace.is_none_or(|name| name == event.namespace));
    let lines = wanted.map(|event| {
        let object: String = object(
            world,
            asked,
            kind,
            (&event.namespace, &event.name, &event.workload),
            event.version,
        );
        format!("{{\"type\":\"{}\",\"object\":{object}}}\n", event.change)
    });
    Some(lines.collect())
}
