//! The little of the core API that `kubectl top` reads beside the metrics: node capacity, and
//! which pods exist. Only standalone mode serves it.

use std::sync::Arc;

use super::collisions;
use crate::config::NameCollisions;
use crate::member::details::CoreObject;
use crate::query::decision::Decision;

/// With its member's name.
pub type PlacedObject = (Arc<str>, CoreObject);

pub fn merge(decision: &mut Decision, setting: NameCollisions) -> Vec<PlacedObject> {
    let views = decision.take_views().into_iter();
    let mut objects: Vec<PlacedObject> = views
        .flat_map(|(member, view)| view.objects.into_iter().map(move |it| (member.clone(), it)))
        .collect();
    let order = |(_, a): &PlacedObject, (_, b): &PlacedObject| {
        (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name))
    };
    objects.sort_by(order);
    let mut differs: bool = false;
    for same in objects.chunk_by_mut(|a, b| order(a, b).is_eq()).filter(|same| same.len() > 1) {
        if setting == NameCollisions::Qualify {
            same.iter_mut()
                .for_each(|(member, it)| it.name = collisions::qualified(&it.name, member));
        } else {
            differs |= same.iter().any(|(_, it)| it.status != same[0].1.status);
        }
    }
    objects.sort_by(order);
    decision.warnings.extend(differs.then(|| {
        "nodes of one name differ in size, so their percentages are wrong; set namesakes.nodes to qualify".to_owned()
    }));
    objects
}
