//! Appends JSON text to a buffer, for the answers that are written thousands of times a second.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;

use serde::Serialize;

/// A piece of an answer that is made again only when its key changes.
pub struct Repeated<K>(RefCell<(Option<K>, Vec<u8>)>);

impl<K> Default for Repeated<K> {
    fn default() -> Self {
        Self(RefCell::new((None, Vec::new())))
    }
}

impl<K: PartialEq> Repeated<K> {
    pub fn write(&self, key: K, out: &mut Vec<u8>, make: impl FnOnce(&mut Vec<u8>)) {
        let ((known, piece), start) = (&mut *self.0.borrow_mut(), out.len());
        if known.as_ref() == Some(&key) {
            return out.extend_from_slice(piece);
        }
        make(out);
        *known = Some(key);
        out[start..].clone_into(piece);
    }
}

pub trait AppendJson {
    /// Text that is already JSON.
    fn raw(&mut self, json: &str) -> &mut Self;
    /// `text` is UTF-8.
    fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self;
    /// A string from a value that never prints a character in need of escaping.
    fn printed(&mut self, value: impl Display) -> &mut Self;
    fn value(&mut self, value: &impl Serialize) -> &mut Self;
    fn object<T: AsRef<[u8]>>(&mut self, pairs: impl Iterator<Item = (T, T)>) -> &mut Self;
    /// Unix seconds in RFC 3339, or `null`.
    fn time(&mut self, seconds: Option<i64>) -> &mut Self;
}

// Writing to a vector cannot fail, so the results of writes are dropped.
impl AppendJson for Vec<u8> {
    #[inline]
    fn raw(&mut self, json: &str) -> &mut Self {
        self.extend_from_slice(json.as_bytes());
        self
    }

    #[inline]
    fn string(&mut self, text: impl AsRef<[u8]>) -> &mut Self {
        let text: &[u8] = text.as_ref();
        // No early exit, so that the compiler can check many bytes at once.
        let needs_escape: bool = (text.iter())
            .fold(false, |any, byte| any | (*byte < b' ') | (*byte == b'"') | (*byte == b'\\'));
        if needs_escape {
            return self.value(&String::from_utf8_lossy(text));
        }
        self.raw("\"").extend_from_slice(text);
        self.raw("\"")
    }

    fn printed(&mut self, value: impl Display) -> &mut Self {
        let _ = write!(self, "\"{value}\"");
        self
    }

    fn value(&mut self, value: &impl Serialize) -> &mut Self {
        let _ = serde_json::to_writer(&mut *self, value);
        self
    }

    fn object<T: AsRef<[u8]>>(&mut self, pairs: impl Iterator<Item = (T, T)>) -> &mut Self {
        self.push(b'{');
        for (position, (key, value)) in pairs.enumerate() {
            if position > 0 {
                self.push(b',');
            }
            self.string(key).raw(":").string(value);
        }
        self.raw("}")
    }

    fn time(&mut self, seconds: Option<i64>) -> &mut Self {
        thread_local! {
            /// The items of a list mostly have one time.
            static LAST: Repeated<Option<i64>> = Repeated::default();
        }
        let make =
            |out: &mut Self| match seconds.and_then(|it| jiff::Timestamp::from_second(it).ok()) {
                Some(time) => _ = out.printed(time),
                None => _ = out.raw("null"),
            };
        LAST.with(|last| last.write(seconds, self, make));
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn any_string_comes_back(text in "[a\"\\\\\\x00-\\x20é]{0,6}") {
            prop_assert_eq!(serde_json::from_slice::<String>(Vec::new().string(&text)).unwrap(), text);
        }
    }
}
