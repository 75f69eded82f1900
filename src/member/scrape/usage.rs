//! Pod and node metrics from scraped kubelets.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::kubelet::KubeletSample;
use super::targets::Offer;
use crate::client::failure::Failure;
use crate::member::Link;
use crate::member::fetch::{Flaw, Gap, Usage};
use crate::model::labels::Labels;
use crate::model::query::{Kind, Query};
use crate::model::text::{is_path_segment, url_escaped};
use crate::model::usage::{BodyWriter, Sample, UsageSetBuilder};

/// A pod's or node's namespace, name and labels.
type Subject = (String, String, Labels);

pub async fn usage(link: &Arc<Link>, query: &Query) -> Result<Usage, Failure> {
    let (asked_at, kind) = (Instant::now(), query.kind().unwrap_or(Kind::Pod));
    let by_node: BTreeMap<String, Vec<Subject>> = subjects_by_node(link, query, kind).await?;
    // Every scrape is set going before any is waited for.
    let want = |node: &String| {
        link.scraper.kubelet_targets.want(
            link,
            "",
            &format!("/api/v1/nodes/{}/proxy/metrics/resource", url_escaped(node)),
        )
    };
    let targets: Vec<_> = by_node.keys().map(want).collect();
    let (mut builder, mut body, mut gaps) = (UsageSetBuilder::default(), Vec::new(), Vec::new());
    for ((node, subjects), target) in by_node.iter().zip(targets) {
        let Offer { earlier, latest, flaw }: Offer<KubeletSample> = match target {
            Ok(target) => target.offer(&link.settings, asked_at).await,
            Err(flaw) => Offer { earlier: Vec::new(), latest: None, flaw: Some(flaw) },
        };
        let flaw: Option<Flaw> = flaw
            .or_else(|| earlier.is_empty().then(|| Flaw::missing("waiting for a second sample")));
        let baselines: Vec<&KubeletSample> =
            earlier.iter().map(|snapshot| &snapshot.content).collect();
        for (namespace, name, labels) in subjects {
            let pod: &str = if kind == Kind::Pod { name } else { "" };
            let measured =
                latest.as_ref().and_then(|latest| latest.content.usage(&baselines, namespace, pod));
            let flaw = flaw.clone().or_else(|| {
                measured.is_none().then(|| Flaw::missing("no rate from its last two samples"))
            });
            gaps.extend(
                flaw.map(|flaw| {
                    Gap::new(namespace, name, labels, flaw.of(&format!("node {node}")))
                }),
            );
            let Some(measured) = measured else { continue };
            let mut writer = BodyWriter::new(&mut body, Some(measured.timestamp), measured.window);
            measured
                .parts
                .iter()
                .for_each(|(container, usage)| writer.part(kind, container, usage));
            builder.push(Sample { namespace, name, labels, body: &body });
        }
    }
    Ok(Usage { set: Arc::new(builder.finish()), gaps, lacks_labels: false })
}

async fn subjects_by_node(
    link: &Arc<Link>,
    query: &Query,
    kind: Kind,
) -> Result<BTreeMap<String, Vec<Subject>>, Failure> {
    let mut by_node: BTreeMap<String, Vec<Subject>> = BTreeMap::new();
    let mut consider = |node: &str, (namespace, name): &(String, String), labels: &Labels| {
        if is_path_segment(node) && query.pick.admits(name, labels) {
            by_node.entry(node.to_owned()).or_default().push((
                namespace.clone(),
                name.clone(),
                labels.clone(),
            ));
        }
    };
    if kind == Kind::Node {
        let nodes = link.scraper.nodes.open(link, "/api/v1", None, "nodes").await?;
        nodes.rows().iter().for_each(|(key, labels)| consider(&key.1, key, labels));
    } else {
        let pods =
            link.scraper.pods.open(link, "/api/v1", query.namespace.as_deref(), "pods").await?;
        pods.rows()
            .iter()
            .filter(|(_, pod)| pod.is_running)
            .for_each(|(key, pod)| consider(&pod.node, key, &pod.labels));
    }
    Ok(by_node)
}
