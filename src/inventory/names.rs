//! Member names: stable, and valid as label values.

use aws_lc_rs::digest::{SHA256, digest};

use crate::model::labels::is_label_value;
use crate::model::text::hex;

/// No Kubernetes name holds an underscore, so a tenant's object cannot take another's name.
pub fn qualified(namespace: &str, name: &str) -> String {
    if namespace.is_empty() { name.to_owned() } else { format!("{namespace}_{name}") }
}

/// `text` itself if it can be a label value; otherwise its likeness, kept unique by a hash.
pub fn member_name(text: &str) -> String {
    if !text.is_empty() && is_label_value(text) { text.to_owned() } else { with_hash(text, text) }
}

/// A likeness of `text`, ended by a hash of `identity`.
pub fn with_hash(text: &str, identity: &str) -> String {
    let is_kept = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    let plain: String =
        text.chars().map(|character| if is_kept(character) { character } else { '-' }).collect();
    // The end is kept, because that is where an ARN or a URL has the cluster's own name.
    let tail: &str = plain[plain.len().saturating_sub(54)..].trim_matches(['-', '_', '.']);
    let hash: String = hex(&digest(&SHA256, identity.as_bytes()).as_ref()[..4]);
    if tail.is_empty() { hash } else { format!("{tail}-{hash}") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn names_stay_as_released() {
        assert_eq!(member_name("eu-west.1"), "eu-west.1");
        assert_eq!(member_name("admin@prod"), "admin-prod-4702a066");
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn any_text_gives_a_label_value(text in "\\PC{0,90}") {
            let name = member_name(&text);
            prop_assert!(!name.is_empty() && is_label_value(&name), "{name}");
        }
    }
}
