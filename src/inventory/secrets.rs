//! Follows exactly the Secrets that an inventory names, with one watch each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::api::DynamicObject;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::informer::{Informer, Key, Selection};
use crate::model::labels::is_dns_subdomain;

/// How long a new Secret may take to arrive before its member is reported as failing.
const FIRST_READ: Duration = Duration::from_secs(3);

pub type SecretData = BTreeMap<String, Vec<u8>>;

/// Why a member has no usable access.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unusable {
    Pending,
    Because(String),
}

impl From<anyhow::Error> for Unusable {
    fn from(error: anyhow::Error) -> Self {
        Self::Because(format!("{error:#}"))
    }
}

struct Followed {
    mirror: Informer<SecretData>,
    since: Instant,
    is_used: bool,
}

pub struct Secrets {
    client: kube::Client,
    changed: Arc<Notify>,
    followed: HashMap<Key, Followed>,
}

pub fn secret_data(secret: DynamicObject) -> SecretData {
    let entries = secret.data["data"].as_object().into_iter().flatten();
    entries
        .filter_map(|(key, value)| {
            Some((key.clone(), BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).ok()?))
        })
        .collect()
}

impl Secrets {
    pub fn new(client: kube::Client, changed: Arc<Notify>) -> Self {
        Self { client, changed, followed: HashMap::new() }
    }

    /// The value under `key`, which must not be empty.
    pub fn value(&mut self, namespace: &str, name: &str, key: &str) -> Result<Vec<u8>, Unusable> {
        let value: Vec<u8> = self.value_or_empty(namespace, name, key)?;
        if value.is_empty() {
            return Err(Unusable::Because(format!("Secret {namespace}/{name} has no {key:?}")));
        }
        Ok(value)
    }

    pub fn value_or_empty(
        &mut self,
        namespace: &str,
        name: &str,
        key: &str,
    ) -> Result<Vec<u8>, Unusable> {
        let because =
            |problem: &str| Unusable::Because(format!("Secret {namespace}/{name} {problem}"));
        if !is_dns_subdomain(namespace) || !is_dns_subdomain(name) {
            return Err(because("is not a valid name"));
        }
        let followed =
            self.followed.entry((namespace.to_owned(), name.to_owned())).or_insert_with(|| {
                let changed: Arc<Notify> = self.changed.clone();
                tokio::spawn(async move {
                    tokio::time::sleep(FIRST_READ).await;
                    changed.notify_one();
                });
                let selection = Selection::all(&self.client, "v1", "Secret").named(namespace, name);
                let mirror = Informer::start(selection, self.changed.clone(), secret_data);
                Followed { mirror, since: Instant::now(), is_used: true }
            });
        followed.is_used = true;
        let contents = followed.mirror.read();
        match (contents.objects.values().next(), &contents.progress.problem) {
            (Some(data), _) => {
                data.get(key).cloned().ok_or_else(|| because(&format!("has no {key:?}")))
            }
            (None, _) if contents.progress.is_listed => Err(because("does not exist")),
            (None, Some(problem)) => {
                Err(because(&format!("cannot be read: {}", problem.summary())))
            }
            (None, None) if followed.since.elapsed() < FIRST_READ.mul_f64(0.9) => {
                Err(Unusable::Pending)
            }
            (None, None) => Err(because("has not arrived yet")),
        }
    }

    /// Stops following the Secrets that were not looked at since the last call.
    pub fn drop_unused(&mut self) {
        self.followed.retain(|_, followed| std::mem::take(&mut followed.is_used));
    }
}
