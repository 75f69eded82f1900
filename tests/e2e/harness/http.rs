//! A client that shows everything about an answer.

use bytes::Bytes;
use fleet_metrics::client::Client;
use fleet_metrics::client::access::Access;
use fleet_metrics::model::quantity::Quantity;
use fleet_metrics::pki::Identity;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use serde_json::Value;

#[derive(Clone)]
pub struct Caller {
    pub access: Access,
    pub client: Client,
}

#[derive(Debug)]
pub struct Answer {
    /// Zero if the connection failed; the body then holds the cause.
    pub code: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Caller {
    pub fn new(access: Access) -> Self {
        Self { client: Client::new(Ok(&access)), access }
    }

    pub fn anonymous(port: u16, ca: &str) -> Self {
        Self::new(Access {
            server: format!("https://127.0.0.1:{port}"),
            ca_bundle: Some(ca.into()),
            ..Access::default()
        })
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self::new(Access { token: Some(token.to_owned()), identity: None, ..self.access.clone() })
    }

    pub fn with_certificate(&self, identity: &Identity) -> Self {
        let identity = Some((identity.certificate.clone().into(), identity.key.clone().into()));
        Self::new(Access { identity, token: None, ..self.access.clone() })
    }

    pub async fn get(&self, path: &str) -> Answer {
        self.get_with(path, &[]).await
    }

    pub async fn get_with(&self, path: &str, headers: &[(&str, &str)]) -> Answer {
        self.send("GET", path, headers, String::new()).await
    }

    pub async fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: String,
    ) -> Answer {
        let request = headers
            .iter()
            .fold(Request::builder().method(method).uri(path), |request, (name, value)| {
                request.header(*name, *value)
            });
        let failed =
            |cause: String| Answer { code: 0, headers: HeaderMap::new(), body: cause.into() };
        let (head, body) = match self.client.send(request.body(body.into()).unwrap()).await {
            Ok(response) => response.into_parts(),
            Err(failure) => return failed(failure.to_string()),
        };
        match body.collect().await {
            Ok(body) => {
                Answer { code: head.status.as_u16(), headers: head.headers, body: body.to_bytes() }
            }
            Err(error) => failed(error.to_string()),
        }
    }
}

impl Answer {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    pub fn warnings(&self) -> String {
        self.headers
            .get_all("warning")
            .iter()
            .map(|value| value.to_str().unwrap())
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Each item's value, or its first container's CPU. An error gives one NaN.
    pub fn numbers(&self) -> Vec<f64> {
        let number = |item: &Value| {
            let text: &str =
                item["value"].as_str().or(item["containers"][0]["usage"]["cpu"].as_str()).unwrap();
            let nanos: i128 = text.parse::<Quantity>().unwrap().nanos();
            (nanos / 1_000_000_000) as f64 + (nanos % 1_000_000_000) as f64 / 1e9
        };
        self.json()["items"]
            .as_array()
            .map_or(vec![f64::NAN], |items| items.iter().map(number).collect())
    }

    /// The answer in a line: `name=value` for each item, with CPU in millicores, and `!` after
    /// them if there is a warning. An error gives its code, once it is seen to be a `Status`.
    pub fn brief(&self) -> String {
        if self.code != 200 {
            assert!(
                self.code == 0
                    || self.json()["kind"] == "Status" && self.json()["code"] == self.code,
                "{self:?}"
            );
            return self.code.to_string();
        }
        let json: Value = self.json();
        let text = |item: &Value, pointers: &[&str]| {
            pointers.iter().find_map(|at| item.pointer(at)?.as_str()).unwrap_or("?").to_owned()
        };
        let describe = |item: &Value| {
            let name: String =
                text(item, &["/metadata/name", "/describedObject/name", "/metricLabels/queue"]);
            format!(
                "{name}={}",
                text(item, &["/value", "/usage/cpu", "/containers/0/usage/cpu"])
                    .replace("000000n", "m")
            )
        };
        let mut words: Vec<String> = json["items"]
            .as_array()
            .map_or_else(|| vec![describe(&json)], |items| items.iter().map(describe).collect());
        words.extend(self.headers.contains_key("warning").then(|| "!".to_owned()));
        words.join(" ")
    }
}
