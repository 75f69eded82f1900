//! A simulated HorizontalPodAutoscaler with an `AverageValue` target.

use std::time::Duration;

use anyhow::Context;
use serde_json::Value;

use crate::autoscaler::arithmetic::for_average_value;
use crate::autoscaler::stabilizer::Stabilizer;
use crate::autoscaler::want::number;
use crate::client::objects::text_at;
use crate::client::reply::Limits;
use crate::client::{Client, JSON};

pub struct SimAutoscaler {
    pub replicas: usize,
    target: f64,
    stabilizer: Stabilizer,
}

impl SimAutoscaler {
    pub fn new(replicas: usize, target: f64) -> Self {
        Self { replicas, target, stabilizer: Stabilizer::default() }
    }

    /// `now` is the simulated time since the start.
    pub fn follow(&mut self, now: Duration, value: f64) {
        let recommended: usize = for_average_value(value, self.target, self.replicas, 1.0);
        self.replicas = self.stabilizer.replicas(now, self.replicas, recommended);
    }
}

/// The sum of the custom metric values at `path`, which follows the namespace.
pub async fn ask(server: &Client, namespace: &str, path: &str) -> anyhow::Result<f64> {
    let path: String = format!("/apis/custom.metrics.k8s.io/v1beta2/namespaces/{namespace}/{path}");
    let list: Value = server.get(&path, JSON, Limits::CONTROL_PLANE).await?.json().await?;
    let value = |item: &Value| number(text_at(item, "/value")).context("a value is no quantity");
    list["items"].as_array().context("the answer has no items")?.iter().map(value).sum()
}
