//! Reads and writes Kubernetes objects as JSON, for joining clusters and for installing.

use std::time::Duration;

use kube::api::{
    Api, ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch,
    PatchParams, PostParams, Preconditions,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::failure::Failure;

pub const FIELD_MANAGER: &str = "fleet-metrics";
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

/// A failed call, with the object that it was about.
#[derive(Debug, thiserror::Error)]
#[error("cannot {verb} {what}: {failure}")]
pub struct ObjectError {
    verb: &'static str,
    what: String,
    pub failure: Failure,
}

impl From<&kube::Error> for Failure {
    fn from(error: &kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::status(status.code, &status.message),
            kube::Error::SerdeError(_) => Self::invalid("unexpected JSON content"),
            kube::Error::Service(cause) => {
                cause.downcast_ref().cloned().unwrap_or_else(|| Self::unreachable(error))
            }
            _ => Self::unreachable(error),
        }
    }
}

pub fn resource(api_version: &str, kind: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
}

/// Just enough of an object to find it. A cluster-scoped one has an empty namespace.
pub fn reference(api_version: &str, kind: &str, namespace: &str, name: &str) -> Value {
    let mut object: Value =
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
    object
}

/// The text at a JSON pointer, or nothing.
pub fn text_at<'a>(object: &'a Value, pointer: &str) -> &'a str {
    object.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
}

pub fn name_of(object: &Value) -> &str {
    text_at(object, "/metadata/name")
}

/// Such as `Secret karmada-system/certs`, or for a list `Secret in karmada-system`.
pub fn describe(object: &Value) -> String {
    let kind: &str = text_at(object, "/kind");
    match (text_at(object, "/metadata/namespace"), name_of(object)) {
        ("", "") => kind.to_owned(),
        ("", name) => format!("{kind} {name}"),
        (namespace, "") => format!("{kind} in {namespace}"),
        (namespace, name) => format!("{kind} {namespace}/{name}"),
    }
}

#[derive(Clone)]
pub struct Objects(pub kube::Client);

impl Objects {
    fn api(&self, object: &Value) -> Api<DynamicObject> {
        let resource: ApiResource =
            resource(text_at(object, "/apiVersion"), text_at(object, "/kind"));
        match text_at(object, "/metadata/namespace") {
            "" => Api::all_with(self.0.clone(), &resource),
            namespace => Api::namespaced_with(self.0.clone(), namespace, &resource),
        }
    }

    pub async fn get(&self, object: &Value) -> Result<Option<Value>, ObjectError> {
        let found = call("read", object, self.api(object).get(name_of(object))).await;
        Ok(unless(404, found)?.map(|found| json!(found)))
    }

    /// The objects of the same kind and namespace as `like` that `labels` selects.
    pub async fn list(&self, like: &Value, labels: &str) -> Result<Vec<Value>, ObjectError> {
        let listed =
            call("list", like, self.api(like).list(&ListParams::default().labels(labels))).await?;
        let with_type = |item: DynamicObject| {
            let mut item: Value = json!(item);
            (item["apiVersion"], item["kind"]) = (like["apiVersion"].clone(), like["kind"].clone());
            item
        };
        Ok(listed.items.into_iter().map(with_type).collect())
    }

    /// Returns `None`, and changes nothing, if the object exists.
    pub async fn create(&self, object: &Value) -> Result<Option<Value>, ObjectError> {
        let create = async {
            let typed = DynamicObject::deserialize(object).map_err(kube::Error::SerdeError)?;
            self.api(object).create(&PostParams::default(), &typed).await
        };
        Ok(unless(409, call("create", object, create).await)?.map(|created| json!(created)))
    }

    /// Server-side apply, which also drops the fields that an earlier apply set and this does not.
    pub async fn apply(&self, object: &Value) -> Result<(), ObjectError> {
        self.apply_as(FIELD_MANAGER, object).await
    }

    pub async fn apply_as(&self, manager: &str, object: &Value) -> Result<(), ObjectError> {
        let params = PatchParams::apply(manager).force();
        call(
            "apply",
            object,
            self.api(object).patch(name_of(object), &params, &Patch::Apply(object)),
        )
        .await
        .map(drop)
    }

    /// Changes `current` into `next`, removals included. Changes that others made meanwhile, such
    /// as to the status, are kept.
    pub async fn replace(&self, current: &Value, next: Value) -> Result<(), ObjectError> {
        let patch: Patch<Value> = Patch::Merge(merge_patch(current, &next));
        call(
            "update",
            current,
            self.api(current).patch(name_of(current), &PatchParams::default(), &patch),
        )
        .await
        .map(drop)
    }

    /// Merges `patch` into `current`, unless that has changed since it was read.
    pub async fn amend(&self, current: &Value, mut patch: Value) -> Result<Value, ObjectError> {
        patch["metadata"]["resourceVersion"] = current["metadata"]["resourceVersion"].clone();
        let params =
            PatchParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PatchParams::default() };
        Ok(json!(
            call(
                "update",
                current,
                self.api(current).patch(name_of(current), &params, &Patch::Merge(patch))
            )
            .await?
        ))
    }

    /// Deletes this very object, and not a successor of the same name.
    pub async fn delete(&self, current: &Value) -> Result<(), ObjectError> {
        let uid: Option<String> = current["metadata"]["uid"].as_str().map(str::to_owned);
        let params =
            DeleteParams::background().preconditions(Preconditions { uid, resource_version: None });
        unless(
            404,
            call("delete", current, self.api(current).delete(name_of(current), &params)).await,
        )
        .map(drop)
    }
}

/// The JSON merge patch that turns `from` into `to`.
fn merge_patch(from: &Value, to: &Value) -> Value {
    let (Some(old), Some(new)) = (from.as_object(), to.as_object()) else { return to.clone() };
    let removed =
        old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key.clone(), Value::Null));
    let changed = new.iter().filter(|(key, value)| from[key] != **value);
    removed
        .chain(changed.map(|(key, value)| (key.clone(), merge_patch(&from[key], value))))
        .collect()
}

async fn call<T>(
    verb: &'static str,
    object: &Value,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ObjectError> {
    let outcome = tokio::time::timeout(CALL_TIMEOUT, request).await.map_err(|_| Failure::Timeout);
    outcome
        .and_then(|reply| reply.map_err(|error| (&error).into()))
        .map_err(|failure| ObjectError { verb, what: describe(object), failure })
}

fn unless<T>(code: u16, outcome: Result<T, ObjectError>) -> Result<Option<T>, ObjectError> {
    match outcome {
        Err(error) if error.failure.has_code(code) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_names_the_object_or_the_list() {
        for (verb, metadata, expected) in [
            ("list", json!({}), "cannot list Secret: "),
            ("list", json!({"namespace": "shop"}), "cannot list Secret in shop: "),
            ("get", json!({"name": "certs"}), "cannot get Secret certs: "),
            (
                "get",
                json!({"namespace": "shop", "name": "certs"}),
                "cannot get Secret shop/certs: ",
            ),
        ] {
            let object = json!({"kind": "Secret", "metadata": metadata});
            let error = ObjectError { verb, what: describe(&object), failure: Failure::Timeout };
            assert!(error.to_string().starts_with(expected), "{error}");
        }
    }
}
