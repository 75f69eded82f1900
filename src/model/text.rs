//! Keeps text from outside harmless in URLs, headers, logs and terminals.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Escapes one path segment or one query value.
pub fn url_escaped(text: &str) -> PercentEncode<'_> {
    utf8_percent_encode(text, RESERVED)
}

/// Whether `text` stays one segment after a server has decoded and cleaned the path.
pub fn is_path_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '%'])
}

/// At most `limit` characters of printable ASCII on one line.
pub fn printable(text: &str, limit: usize) -> String {
    let replace = |character: char| match character {
        ' '..='~' => character,
        _ if character.is_whitespace() => ' ',
        _ => '?',
    };
    let mut line: String = text.trim().chars().take(limit).map(replace).collect();
    if text.trim().chars().nth(limit).is_some() {
        line.push_str("...");
    }
    line
}

/// A YAML error with its line, in words for the file's author.
pub fn yaml_problem(error: &serde_saphyr::Error) -> String {
    printable(
        &error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter),
        300,
    )
}

/// The one YAML document of a file. Empty ones around it are left by tools that join files.
pub fn only_document<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let documents: Vec<T> = serde_saphyr::from_multiple(text).map_err(|it| yaml_problem(&it))?;
    let count: usize = documents.len();
    let only: Option<T> = documents.into_iter().next().filter(|_| count == 1);
    only.ok_or_else(|| format!("it holds {count} YAML documents, and needs exactly one"))
}

/// [`yaml_problem`] for a file that holds credentials: nothing of the file's own text is quoted.
pub fn yaml_problem_unquoted(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::{Error, ExternalMessageSource};
    /// The keys that a careless merge of two kubeconfigs repeats.
    const PLAIN_KEYS: &str = "apiVersion kind clusters contexts users current-context preferences name cluster context user namespace server token";
    let cause: String = match error.without_snippet() {
        // The words of these are the parser's own.
        Error::Eof { .. }
        | Error::Unexpected { .. }
        | Error::InvalidScalar { .. }
        | Error::NullIntoString { .. }
        | Error::SerdeMissingField { .. } => return yaml_problem(error),
        Error::ExternalMessage { source, .. }
            if matches!(**source, ExternalMessageSource::Parser(_)) =>
        {
            return yaml_problem(error);
        }
        Error::UnknownAnchor { .. } => "a value starts with *, and names no anchor".to_owned(),
        Error::DuplicateMappingKey { key: Some(key), .. }
            if PLAIN_KEYS.split(' ').any(|plain| plain == key) =>
        {
            format!("the key {key} appears twice")
        }
        Error::DuplicateMappingKey { .. } => "a key appears twice".to_owned(),
        Error::SerdeInvalidType { expected, .. } | Error::SerdeInvalidValue { expected, .. } => {
            format!("expected {expected}")
        }
        Error::SerdeUnknownVariant { expected, .. } => {
            format!("expected {}", expected.join(" or "))
        }
        _ => "a value is of the wrong kind".to_owned(),
    };
    match error.location() {
        Some(at) => format!("{cause} at line {}, column {}", at.line(), at.column()),
        None => cause,
    }
}

/// Up to five of `known` that `wanted` may be a slip or a part of, the likeliest first.
pub fn near_matches<'a>(wanted: &str, known: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let wanted: String = wanted.to_lowercase();
    let mut near: Vec<(usize, &str)> = known
        .filter_map(|name| {
            let plain: String = name.to_lowercase();
            let distance: usize = strsim::osa_distance(&wanted, &plain);
            (distance <= 1 + wanted.len() / 4 || plain.contains(&wanted) || wanted.contains(&plain))
                .then_some((distance, name))
        })
        .collect();
    near.sort_unstable();
    near.dedup();
    near.into_iter().take(5).map(|(_, name)| name).collect()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file's text as editors save it: UTF-8, or UTF-16 with a byte order mark.
pub fn decode_file(bytes: &[u8]) -> Option<String> {
    let from_utf16 = |units: &[u8], read: fn([u8; 2]) -> u16| {
        let (pairs, rest) = units.as_chunks::<2>();
        let text = char::decode_utf16(pairs.iter().copied().map(read)).collect::<Result<_, _>>();
        text.ok().filter(|_| rest.is_empty())
    };
    match bytes {
        [0xff, 0xfe, units @ ..] => from_utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => from_utf16(units, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8(text.to_vec()).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn outside_text_is_tamed() {
        assert_eq!(url_escaped("a/b?c=d e").to_string(), "a%2Fb%3Fc%3Dd%20e");
        assert_eq!(printable("a\r\nb\x1b[2Jcdef", 9), "a  b?[2Jc...");
        assert!(!is_path_segment("..") && !is_path_segment("a/b") && is_path_segment("a:b|c"));
    }

    #[test]
    fn slips_and_parts_are_near() {
        let near = |wanted| {
            near_matches(wanted, ["admin@us", "admin@eu", "arn:aws:eks:cluster/Prod"].into_iter())
        };
        assert_eq!(near("admin@uss"), ["admin@us", "admin@eu"]);
        assert_eq!(near("prod"), ["arn:aws:eks:cluster/Prod"]);
        assert!(near("staging").is_empty());
    }

    #[test]
    fn byte_order_marks_are_understood() {
        for bytes in [&b"ab"[..], b"\xef\xbb\xbfab", b"\xff\xfea\0b\0", b"\xfe\xff\0a\0b"] {
            assert_eq!(decode_file(bytes).as_deref(), Some("ab"));
        }
        assert_eq!(decode_file(b"\xe9"), None);
    }
}
