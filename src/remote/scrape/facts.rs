//! What scraping has to know: where pods run, how to scrape them, and which are behind a Service.

use serde::Deserialize;

use super::endpoint::scrape_path;
use crate::model::labels::Labels;
use crate::remote::objects::{Object, part};
use crate::remote::tables::Row;

pub struct PodFacts {
    pub uid: String,
    pub labels: Labels,
    pub node: String,
    pub is_running: bool,
    pub scrape_path: Option<Result<String, &'static str>>,
}

pub struct EndpointSlice {
    pub service: String,
    /// An endpoint that is no pod has an empty name.
    pub ready_pods: Vec<String>,
}

impl Row for Labels {
    fn read(object: Object<'_>) -> Self {
        object.metadata.labels.unwrap_or_default()
    }
}

impl Row for PodFacts {
    fn read(pod: Object<'_>) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Fields {
            node_name: String,
            phase: String,
            containers: Vec<Fields>,
            ports: Vec<Fields>,
            container_port: u16,
        }
        let (spec, status, metadata): (Fields, Fields, _) = (
            part(pod.spec).unwrap_or_default(),
            part(pod.status).unwrap_or_default(),
            pod.metadata,
        );
        let first_port: Option<u16> = spec
            .containers
            .iter()
            .flat_map(|container| &container.ports)
            .map(|port| port.container_port)
            .next();
        Self {
            scrape_path: scrape_path(
                [&metadata.namespace, &metadata.name],
                &part(metadata.annotations).unwrap_or_default(),
                first_port,
            ),
            uid: metadata.uid.into_owned(),
            labels: metadata.labels.unwrap_or_default(),
            node: spec.node_name,
            is_running: status.phase == "Running",
        }
    }
}

impl Row for EndpointSlice {
    fn read(slice: Object<'_>) -> Self {
        let endpoints: Vec<serde_json::Value> = part(slice.endpoints).unwrap_or_default();
        // An unknown readiness counts as ready, as it does for kube-proxy.
        let ready = endpoints
            .iter()
            .filter(|endpoint| endpoint["conditions"]["ready"] != false)
            .map(|endpoint| &endpoint["targetRef"]);
        Self {
            service: slice
                .metadata
                .labels
                .unwrap_or_default()
                .get("kubernetes.io/service-name")
                .unwrap_or_default()
                .to_owned(),
            ready_pods: ready
                .map(|target| {
                    target["name"]
                        .as_str()
                        .filter(|_| target["kind"] == "Pod")
                        .unwrap_or_default()
                        .to_owned()
                })
                .collect(),
        }
    }
}
