//! Patterns of names, as the config file has them.

pub fn matches_any<'a>(patterns: &[String], mut names: impl Iterator<Item = &'a str>) -> bool {
    names.any(|name| patterns.iter().any(|pattern| matches_pattern(pattern, name)))
}

/// `*` stands for any run of characters. Case is ignored, since clients lower-case some names.
pub fn matches_pattern(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.to_ascii_lowercase(), name.to_ascii_lowercase());
    let mut pieces = pattern.split('*');
    let Some(mut rest) = name.strip_prefix(pieces.next().unwrap_or_default()) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    rest.ends_with(last)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matches_by_backtracking(pattern: &[u8], name: &[u8]) -> bool {
        match pattern.split_first() {
            None => name.is_empty(),
            Some((b'*', rest)) => {
                (0..=name.len()).any(|skip| matches_by_backtracking(rest, &name[skip..]))
            }
            Some((byte, rest)) => {
                name.first() == Some(byte) && matches_by_backtracking(rest, &name[1..])
            }
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn patterns_agree_with_backtracking(pattern in "[ab*]{0,5}", name in "[ab]{0,5}") {
            prop_assert_eq!(matches_pattern(&pattern, &name), matches_by_backtracking(pattern.as_bytes(), name.as_bytes()));
        }
    }
}
