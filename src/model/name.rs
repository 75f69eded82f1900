//! An object's name. Most are short enough to need no allocation of their own.

use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;

const INLINE_BYTES: usize = 38;

#[derive(Clone, PartialEq, Eq)]
pub enum Name {
    /// With its length.
    Short(u8, [u8; INLINE_BYTES]),
    Long(Box<str>),
}

impl Name {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(length, bytes) => &bytes[..usize::from(*length)],
            Self::Long(text) => text.as_bytes(),
        }
    }

    /// The bytes held beyond its own size.
    pub fn weight(&self) -> usize {
        if let Self::Long(text) = self { text.len() } else { 0 }
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        let mut bytes: [u8; INLINE_BYTES] = [0; INLINE_BYTES];
        let Some(room) = bytes.get_mut(..text.len()) else { return Self::Long(text.into()) };
        room.copy_from_slice(text.as_bytes());
        Self::Short(text.len() as u8, bytes)
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        // It was copied whole from a `str`.
        str::from_utf8(self.bytes()).unwrap_or_default()
    }
}

impl Ord for Name {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl PartialOrd for Name {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(out)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn it_reads_and_sorts_as_its_text(a in "[aé\0]{0,45}", b in "[aé\0]{0,45}") {
            let [first, second] = [&a, &b].map(|text| Name::from(text.as_str()));
            prop_assert_eq!((&*first, first.cmp(&second), first == second), (&*a, a.cmp(&b), a == b));
        }
    }
}
