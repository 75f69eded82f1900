//! Just enough of a control plane for `autoscalers` and `explain` to find the demo's autoscalers.

use std::collections::HashMap;
use std::sync::Arc;

use axum::response::Response;
use http::StatusCode;
use http::request::Parts;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::shop::Service;
use crate::autoscaler::spec::AutoscalerKind;
use crate::server::auth::Peer;
use crate::server::listener::Handler;
use crate::server::{App, respond};

/// By path.
pub type SimObjects = Arc<Mutex<HashMap<String, Value>>>;

#[derive(Clone)]
pub struct SimControlPlane {
    pub app: Arc<App>,
    pub documents: SimObjects,
}

impl Handler for SimControlPlane {
    fn handle(
        &self,
        request: Parts,
        peer: Arc<Peer>,
    ) -> impl Future<Output = Response> + Send + use<> {
        let document: Option<String> =
            self.documents.lock().get(request.uri.path()).map(Value::to_string);
        let answer = self.app.handle(request, peer);
        async move {
            // The server goes first, so that it checks the token and the method.
            let answer: Response = answer.await;
            match (document, answer.status()) {
                (Some(text), StatusCode::OK | StatusCode::NOT_FOUND) => {
                    respond("application/json", text)
                }
                _ => answer,
            }
        }
    }
}

pub fn documents(services: &[Service]) -> HashMap<String, Value> {
    let mut documents: HashMap<String, Value> = HashMap::from([
        ("/api/v1".to_owned(), resources("v1", &["Namespace", "Node", "Pod"])),
        ("/apis/apps/v1".to_owned(), resources("apps/v1", &["Deployment"])),
    ]);
    for service @ Service { namespace, name, replicas, .. } in services {
        let Some(autoscaler) = autoscaler(service) else { continue };
        let own: String = AutoscalerKind::Stock.collection(Some(namespace));
        documents.insert(format!("{own}/{name}"), autoscaler.clone());
        for list in [own, AutoscalerKind::Stock.collection(None)] {
            let list: &mut Value = documents.entry(list).or_insert(json!({"items": []}));
            list["items"].as_array_mut().into_iter().for_each(|it| it.push(autoscaler.clone()));
        }
        documents.insert(
            format!("/apis/apps/v1/namespaces/{namespace}/deployments/{name}/scale"),
            json!({"spec": {"replicas": replicas}, "status": {"replicas": replicas, "selector": format!("app={name}")}}),
        );
    }
    documents
}

fn resources(group_version: &str, kinds: &[&str]) -> Value {
    let resource = |kind: &&str| {
        let (singular, is_namespaced) = (kind.to_lowercase(), ["Pod", "Deployment"].contains(kind));
        json!({"name": format!("{singular}s"), "singularName": singular, "namespaced": is_namespaced, "kind": kind, "verbs": ["get", "list"]})
    };
    let resources: Vec<Value> = kinds.iter().map(resource).collect();
    json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": group_version, "resources": resources})
}

fn autoscaler(service @ Service { namespace, name, replicas, .. }: &Service) -> Option<Value> {
    let ((metric, target), (key, value)) = (service.scaling?, service.metric_selector());
    Some(json!({
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
            "minReplicas": 1,
            "maxReplicas": 30,
            "metrics": [{"type": "Object", "object": {
                "describedObject": {"apiVersion": "v1", "kind": "Namespace", "name": namespace},
                "metric": {"name": metric, "selector": {"matchLabels": {key: value}}},
                "target": {"type": "AverageValue", "averageValue": target.to_string()},
            }}],
        },
        "status": {
            "currentReplicas": replicas,
            "desiredReplicas": replicas,
            "conditions": [{"type": "ScalingActive", "status": "True", "reason": "ValidMetricFound"}],
        },
    }))
}
