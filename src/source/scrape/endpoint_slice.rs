//! Which pods are behind a Service.

use serde_json::Value;

use crate::member::store::Row;
use crate::model::failure::Failure;
use crate::model::objects::{Object, part};

pub struct EndpointSlice {
    pub service: String,
    /// An endpoint that is no pod has an empty name.
    pub ready_pods: Vec<String>,
}

impl Row for EndpointSlice {
    fn read(slice: Object<'_>) -> Result<Self, Failure> {
        let (endpoints, labels): (Vec<Value>, _) =
            (part(slice.endpoints)?, slice.metadata.labels.unwrap_or_default());
        // An unknown readiness counts as ready, as it does for kube-proxy.
        let ready = endpoints.iter().filter(|endpoint| endpoint["conditions"]["ready"] != false);
        let pod_name = |endpoint: &Value| {
            let target: &Value = &endpoint["targetRef"];
            target["name"]
                .as_str()
                .filter(|_| target["kind"] == "Pod")
                .unwrap_or_default()
                .to_owned()
        };
        Ok(Self {
            service: labels.get("kubernetes.io/service-name").unwrap_or_default().to_owned(),
            ready_pods: ready.map(pod_name).collect(),
        })
    }

    fn weight(&self) -> usize {
        self.ready_pods.iter().chain([&self.service]).map(|it| size_of_val(it) + it.len()).sum()
    }
}
