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
    fn byte_order_marks_are_understood() {
        for bytes in [&b"ab"[..], b"\xef\xbb\xbfab", b"\xff\xfea\0b\0", b"\xfe\xff\0a\0b"] {
            assert_eq!(decode_file(bytes).as_deref(), Some("ab"));
        }
        assert_eq!(decode_file(b"\xe9"), None);
    }
}
