//! The protobuf wire format and Kubernetes' envelope around it.
//!
//! Generated code would allocate every string of every pod; these helpers borrow and append.

pub const MEDIA_TYPE: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed protobuf")]
pub struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

impl<'a> Field<'a> {
    #[inline]
    pub fn bytes(self) -> Result<&'a [u8], Malformed> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Number(_) => Err(Malformed),
        }
    }

    #[inline]
    pub fn text(self) -> Result<&'a str, Malformed> {
        std::str::from_utf8(self.bytes()?).map_err(|_| Malformed)
    }

    /// Checks as [`Self::text`] does. For short ASCII it costs a fraction of making a `str`.
    #[inline(always)]
    pub fn utf8(self) -> Result<&'a [u8], Malformed> {
        let bytes: &[u8] = self.bytes()?;
        if bytes.is_ascii() { Ok(bytes) } else { self.text().map(str::as_bytes) }
    }

    /// Field 1 of a `Time` or `Duration` message; `None` if the message leaves it unset.
    #[inline]
    pub fn wrapped_number(self) -> Result<Option<i64>, Malformed> {
        for field in Fields(self.bytes()?) {
            if let (1, Field::Number(number)) = field? {
                return Ok(Some(number as i64));
            }
        }
        Ok(None)
    }

    /// Fields 1 and 2, as in a map entry or a type's `apiVersion` and `kind`.
    #[inline(always)]
    pub fn pair(self) -> Result<(Self, Self), Malformed> {
        let mut pair = (Self::Bytes(&[]), Self::Bytes(&[]));
        for field in Fields(self.bytes()?) {
            match field? {
                (1, first) => pair.0 = first,
                (2, second) => pair.1 = second,
                _ => {}
            }
        }
        Ok(pair)
    }
}

/// The fields of one message, each with its number. It ends after the first error.
#[derive(Clone, Debug)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    /// Takes the next field, if it has this number and fewer than 128 bytes.
    #[inline(always)]
    pub fn short(&mut self, number: u8) -> Option<&'a [u8]> {
        let [tag, length @ ..0x80, rest @ ..] = self.0 else { return None };
        let (bytes, rest) = rest.split_at_checked(usize::from(*length))?;
        (*tag == number << 3 | 2).then(|| self.0 = rest).map(|()| bytes)
    }

    #[inline]
    fn varint(&mut self) -> Option<u64> {
        if let [short @ ..0x80, rest @ ..] = self.0 {
            self.0 = rest;
            return Some(u64::from(*short));
        }
        let mut value: u64 = 0;
        for (position, byte) in self.0.iter().take(10).enumerate() {
            value |= u64::from(byte & 0x7f) << (7 * position);
            if byte & 0x80 == 0 {
                self.0 = &self.0[position + 1..];
                return Some(value);
            }
        }
        None
    }

    #[inline(never)]
    fn field(&mut self) -> Option<(u64, Field<'a>)> {
        let tag: u64 = self.varint()?;
        let length: usize = match tag & 7 {
            0 => return Some((tag >> 3, Field::Number(self.varint()?))),
            1 => 8,
            2 => usize::try_from(self.varint()?).ok()?,
            5 => 4,
            _ => return None,
        };
        Some((tag >> 3, Field::Bytes(self.0.split_off(..length)?)))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(u64, Field<'a>), Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        // Nearly every field has a low number, and short bytes or a small value.
        if let [tag @ ..0x80, length @ ..0x80, rest @ ..] = self.0
            && tag & 7 == 2
            && let Some((bytes, rest)) = rest.split_at_checked(usize::from(*length))
        {
            self.0 = rest;
            return Some(Ok((u64::from(tag >> 3), Field::Bytes(bytes))));
        }
        if let [tag @ ..0x80, number @ ..0x80, rest @ ..] = self.0
            && tag & 7 == 0
        {
            self.0 = rest;
            return Some(Ok((u64::from(tag >> 3), Field::Number(u64::from(*number)))));
        }
        if self.0.is_empty() {
            return None;
        }
        let mut rest = Self(self.0);
        let field = rest.field();
        self.0 = if field.is_some() { rest.0 } else { &[] };
        Some(field.ok_or(Malformed))
    }
}

/// The kind and the message inside a Kubernetes protobuf body.
pub fn open_envelope(body: &[u8]) -> Result<(&str, &[u8]), Malformed> {
    open_typed_envelope(body).map(|(_, kind, message)| (kind, message))
}

/// The same, after the API version.
pub fn open_typed_envelope(body: &[u8]) -> Result<(&str, &str, &[u8]), Malformed> {
    let mut fields = Fields(body.strip_prefix(MAGIC).ok_or(Malformed)?);
    // Both are required, so that a body cut between them is not read as an empty list.
    match (fields.next(), fields.next()) {
        (Some(Ok((1, type_meta))), Some(Ok((2, message)))) => {
            let (api_version, kind) = type_meta.pair()?;
            Ok((api_version.text()?, kind.text()?, message.bytes()?))
        }
        _ => Err(Malformed),
    }
}

/// Appends protobuf fields to a buffer. Field numbers are below 16, so a tag is one byte.
pub trait Append {
    fn varint(&mut self, value: u64);
    fn number_field(&mut self, number: u8, value: i64);
    fn bytes_field(&mut self, number: u8, bytes: impl AsRef<[u8]>);
    fn message_field(&mut self, number: u8, fill: impl FnOnce(&mut Self));
    /// One entry of a map from text to text.
    fn entry_field(&mut self, number: u8, key: &str, value: &str);
    /// Everything of a Kubernetes body that precedes its message of `length` bytes.
    fn envelope_head(&mut self, api_version: &str, kind: &str, length: usize);
}

impl Append for Vec<u8> {
    #[inline]
    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn number_field(&mut self, number: u8, value: i64) {
        self.push(number << 3);
        self.varint(value as u64);
    }

    #[inline]
    fn bytes_field(&mut self, number: u8, bytes: impl AsRef<[u8]>) {
        self.push(number << 3 | 2);
        self.varint(bytes.as_ref().len() as u64);
        self.extend_from_slice(bytes.as_ref());
    }

    #[inline]
    fn message_field(&mut self, number: u8, fill: impl FnOnce(&mut Self)) {
        self.extend_from_slice(&[number << 3 | 2, 0]);
        let start: usize = self.len();
        fill(self);
        let length: usize = self.len() - start;
        if length < 0x80 {
            self[start - 1] = length as u8;
            return;
        }
        // One byte was reserved for the length; the rest is written last and moved in front.
        self[start - 1] = length as u8 | 0x80;
        self.varint(length as u64 >> 7);
        let extra: usize = self.len() - start - length;
        self[start..].rotate_right(extra);
    }

    fn entry_field(&mut self, number: u8, key: &str, value: &str) {
        self.message_field(number, |entry| {
            entry.bytes_field(1, key);
            entry.bytes_field(2, value);
        });
    }

    fn envelope_head(&mut self, api_version: &str, kind: &str, length: usize) {
        self.extend_from_slice(MAGIC);
        self.entry_field(1, api_version, kind);
        self.push(2 << 3 | 2);
        self.varint(length as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn nested_messages_come_back(number: i64, length in 0_usize..40_000, shift in 0_u32..12) {
            let payload: Vec<u8> = (0..length >> shift).map(|byte| byte as u8).collect();
            let mut out: Vec<u8> = Vec::new();
            out.message_field(3, |inner| {
                inner.number_field(1, number);
                inner.bytes_field(2, &payload);
            });
            let (3, message) = Fields(&out).next().unwrap().unwrap() else { panic!() };
            prop_assert_eq!(message.pair(), Ok((Field::Number(number as u64), Field::Bytes(&payload))));
        }

        #[test]
        fn a_cut_body_never_opens(cut in 0_usize..25) {
            let mut body: Vec<u8> = Vec::new();
            body.envelope_head("v1", "Status", 5);
            body.extend_from_slice(b"12345");
            prop_assert_eq!(open_envelope(&body), Ok(("Status", &b"12345"[..])));
            prop_assert_eq!(open_envelope(&body[..cut]), Err(Malformed));
        }
    }
}
