//! Field selectors on `metadata.name` and `metadata.namespace`, the two that metrics support.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MetadataField {
    Name,
    Namespace,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    field: MetadataField,
    wants_equal: bool,
    value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FieldSelector(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FieldSelectorError {
    #[error("{0:?} has no operator")]
    NoOperator(String),
    #[error("{0:?} is not a known field selector: only \"metadata.name\", \"metadata.namespace\"")]
    UnknownField(String),
    #[error("{0:?} holds a bad escape or an unescaped '='")]
    BadValue(String),
}

impl FieldSelector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The one value that `field` must have, if the selector demands one.
    pub fn pinned(&self, field: MetadataField) -> Option<&str> {
        let term = self.0.iter().find(|term| term.field == field && term.wants_equal);
        term.map(|term| term.value.as_str())
    }

    pub fn matches(&self, namespace: &str, name: &str) -> bool {
        self.0.iter().all(|term| {
            let actual: &str = if term.field == MetadataField::Name { name } else { namespace };
            (actual == term.value) == term.wants_equal
        })
    }
}

impl FromStr for FieldSelector {
    type Err = FieldSelectorError;

    fn from_str(text: &str) -> Result<Self, FieldSelectorError> {
        let mut escaped = false;
        let is_separator = |character: char| {
            let separates: bool = character == ',' && !escaped;
            escaped = character == '\\' && !escaped;
            separates
        };
        let terms = text.split(is_separator).filter(|term| !term.is_empty());
        terms.map(parse_term).collect::<Result<_, _>>().map(Self)
    }
}

fn parse_term(term: &str) -> Result<Term, FieldSelectorError> {
    let (left, right) =
        term.split_once('=').ok_or_else(|| FieldSelectorError::NoOperator(term.to_owned()))?;
    let (field, wants_equal, value) = match left.strip_suffix('!') {
        Some(field) => (field, false, right),
        None => (left, true, right.strip_prefix('=').unwrap_or(right)),
    };
    let field: MetadataField = match field {
        "metadata.name" => MetadataField::Name,
        "metadata.namespace" => MetadataField::Namespace,
        other => return Err(FieldSelectorError::UnknownField(other.to_owned())),
    };
    let value = unescape(value).ok_or_else(|| FieldSelectorError::BadValue(value.to_owned()))?;
    Ok(Term { field, wants_equal, value })
}

fn unescape(value: &str) -> Option<String> {
    let mut plain = String::with_capacity(value.len());
    let mut characters = value.chars();
    while let Some(character) = characters.next() {
        plain.push(match character {
            '\\' => characters.next().filter(|escaped| ['\\', ',', '='].contains(escaped))?,
            '=' => return None,
            other => other,
        });
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn filters_and_refuses() {
        let selector: FieldSelector = "metadata.name!=a,,metadata.namespace==n".parse().unwrap();
        assert!(selector.matches("n", "b"));
        assert!(!selector.matches("n", "a") && !selector.matches("m", "b"));
        assert_eq!(selector.pinned(MetadataField::Name), None);
        for bad in ["metadata.name", "spec.x=1", "metadata.name=a=b", "metadata.name=a\\"] {
            assert!(bad.parse::<FieldSelector>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn escaped_values_come_back(value in "[a!=,\\\\ é]{0,8}") {
            let escaped = value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
            let selector: FieldSelector = format!("metadata.name={escaped}").parse().unwrap();
            prop_assert_eq!(selector.pinned(MetadataField::Name), Some(value.as_str()));
        }
    }
}
