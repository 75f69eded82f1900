//! Kubernetes quantities with exact integer arithmetic.
//!
//! The published crates parse through floating point, which changes large byte counts.

use std::fmt;
use std::str::FromStr;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
/// Decimal suffixes from 10^-9 upwards, each a thousand times the one before.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
/// Kubernetes caps binary quantities at the largest signed 64-bit integer.
const BINARY_CAP: i128 = i64::MAX as i128 * NANOS_PER_UNIT;
const MAX_TEXT_LENGTH: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Notation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

/// A number with nine decimal places and a magnitude below about 1.7e29.
#[derive(Clone, Copy, Debug, Default)]
// The usual alignment would add eight bytes to every cached value.
#[repr(Rust, packed(8))]
pub struct Quantity {
    nanos: i128,
    format: Notation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("not a quantity")]
    Malformed,
    #[error("quantity out of range")]
    OutOfRange,
}

impl Quantity {
    pub fn from_nanos(nanos: i128) -> Self {
        Self { nanos, format: Notation::Decimal }
    }

    /// [`FromStr`] for text that is held as bytes.
    #[inline]
    pub fn from_utf8(text: &[u8]) -> Result<Self, QuantityError> {
        match parse_plain(text) {
            Some(plain) => Ok(plain),
            None => str::from_utf8(text).map_err(|_| QuantityError::Malformed)?.parse(),
        }
    }

    /// Whether it is a short count with a common suffix, and so is valid and no adapter's NaN.
    #[inline]
    pub fn is_plain(text: &[u8]) -> bool {
        parse_plain(text).is_some()
    }

    pub fn nanos(self) -> i128 {
        self.nanos
    }

    /// Go turns a NaN or an infinity into the least 64-bit integer, or on arm64 into the greatest.
    /// Adapters pass that on, as thousandths or as units.
    pub fn is_adapter_nan(self) -> bool {
        let is_extreme = |step: i128| {
            [i64::MIN, i64::MAX].iter().any(|end| self.nanos == i128::from(*end) * step)
        };
        is_extreme(1_000_000) || is_extreme(1_000_000_000)
    }

    /// The sum keeps the left operand's format unless that operand is zero, as in Kubernetes.
    pub fn checked_add(self, other: Self) -> Result<Self, QuantityError> {
        let nanos: i128 = self.nanos.checked_add(other.nanos).ok_or(QuantityError::OutOfRange)?;
        Ok(Self { nanos, format: if self.nanos == 0 { other.format } else { self.format } })
    }

    /// Cut off towards zero at the third decimal place, which is as far as autoscalers read.
    pub fn in_thousandths(self) -> Self {
        const STEP: i128 = NANOS_PER_UNIT / 1_000;
        Self { nanos: self.nanos / STEP * STEP, ..self }
    }

    /// The same number, to be written with suffixes such as `Mi` where it can be.
    pub fn as_bytes(self) -> Self {
        Self { format: Notation::Binary, ..self }
    }

    /// One of `parts` equal shares, rounded away from zero at the ninth decimal place.
    pub fn divided(self, parts: usize) -> Self {
        let parts: i128 = parts.max(1) as i128;
        Self { nanos: self.nanos / parts + (self.nanos % parts).signum(), format: self.format }
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        if text.is_empty() || text.len() > MAX_TEXT_LENGTH {
            return Err(QuantityError::Malformed);
        }
        if let Some(plain) = parse_plain(text.as_bytes()) {
            return Ok(plain);
        }
        let (whole, rest) = split_digits(text.strip_prefix(['+', '-']).unwrap_or(text));
        let (fraction, suffix) = rest.strip_prefix('.').map_or(("", rest), split_digits);
        let (format, power_of_ten, power_of_1024) = parse_suffix(suffix)?;

        let mut buffer = [0_u8; MAX_TEXT_LENGTH + 32];
        let mut start: usize = buffer.len() - whole.len() - fraction.len();
        for (slot, digit) in buffer[start..].iter_mut().zip(whole.bytes().chain(fraction.bytes())) {
            *slot = digit - b'0';
        }
        for _ in 0..power_of_1024 {
            start = multiply_by_1024(&mut buffer, start);
        }
        let shift: i64 = power_of_ten + 9 - fraction.len() as i64;
        let magnitude: i128 = match (format, scale_digits(&buffer[start..], shift)) {
            (Notation::Binary, scaled) => scaled.map_or(BINARY_CAP, |nanos| nanos.min(BINARY_CAP)),
            (_, scaled) => scaled.ok_or(QuantityError::OutOfRange)?,
        };
        let below_one: bool = (1..NANOS_PER_UNIT).contains(&magnitude);
        Ok(Self {
            nanos: if text.starts_with('-') { -magnitude } else { magnitude },
            format: if format == Notation::Binary && below_one {
                Notation::Decimal
            } else {
                format
            },
        })
    }
}

/// Nearly every quantity is a short count with a common suffix, which needs no long arithmetic.
#[inline]
fn parse_plain(text: &[u8]) -> Option<Quantity> {
    let (format, nanos_per_step, digits): (Notation, u64, &[u8]) = match text {
        [digits @ .., b'n'] => (Notation::Decimal, 1, digits),
        [digits @ .., b'm'] => (Notation::Decimal, 1_000_000, digits),
        [digits @ .., b'K', b'i'] => (Notation::Binary, 1_024_000_000_000, digits),
        digits => (Notation::Decimal, 1_000_000_000, digits),
    };
    if !(1..=15).contains(&digits.len()) {
        return None;
    }
    let append = |steps: u64, digit: &u8| {
        digit.is_ascii_digit().then(|| steps * 10 + u64::from(digit - b'0'))
    };
    let steps: u64 = digits.iter().try_fold(0, append)?;
    Some(Quantity { nanos: i128::from(steps) * i128::from(nanos_per_step), format })
}

fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The format of a suffix, with its power of ten and its power of 1024.
fn parse_suffix(suffix: &str) -> Result<(Notation, i64, usize), QuantityError> {
    if let Some(step) = DECIMAL_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((Notation::Decimal, step as i64 * 3 - 9, 0));
    }
    if let Some(step) = BINARY_SUFFIXES.iter().position(|known| *known == suffix) {
        return Ok((Notation::Binary, 0, step));
    }
    let exponent: Option<i32> = suffix.strip_prefix(['e', 'E']).and_then(|rest| rest.parse().ok());
    exponent.map(|power| (Notation::Exponent, i64::from(power), 0)).ok_or(QuantityError::Malformed)
}

/// Long multiplication of the digits from `start` on, so that no precision is lost before
/// rounding. Returns where the product starts.
fn multiply_by_1024(digits: &mut [u8], mut start: usize) -> usize {
    let mut carry: u32 = 0;
    for digit in digits[start..].iter_mut().rev() {
        carry += u32::from(*digit) * 1024;
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        start -= 1;
        digits[start] = (carry % 10) as u8;
        carry /= 10;
    }
    start
}

/// `digits` times ten to the power of `shift`, rounded up; `None` on overflow.
fn scale_digits(digits: &[u8], shift: i64) -> Option<i128> {
    let dropped: usize = usize::try_from(-shift).unwrap_or(0).min(digits.len());
    let (kept, rounded_off) = digits.split_at(digits.len() - dropped);
    let mut value: i128 = 0;
    for digit in kept {
        value = value.checked_mul(10)?.checked_add(i128::from(*digit))?;
    }
    if shift > 0 && value != 0 {
        value = value.checked_mul(10_i128.checked_pow(u32::try_from(shift).ok()?)?)?;
    }
    value.checked_add(i128::from(rounded_off.iter().any(|digit| *digit != 0)))
}

impl fmt::Display for Quantity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return out.write_str("0");
        }
        if self.format == Notation::Binary && self.nanos % NANOS_PER_UNIT == 0 {
            let mut units: i128 = self.nanos / NANOS_PER_UNIT;
            if units.abs() >= 1024 {
                let mut step: usize = 0;
                while units % 1024 == 0 && step + 1 < BINARY_SUFFIXES.len() {
                    units /= 1024;
                    step += 1;
                }
                return write!(out, "{units}{}", BINARY_SUFFIXES[step]);
            }
        }
        let (mut mantissa, mut step): (i128, usize) = (self.nanos, 0);
        loop {
            // Dividing 128 bits is a slow call, and most numbers fit in 64.
            let thousandth = |whole: i128| {
                i64::try_from(whole).map_or_else(|_| whole / 1000, |it| (it / 1000).into())
            };
            match thousandth(mantissa) {
                shorter if shorter * 1000 == mantissa => (mantissa, step) = (shorter, step + 1),
                _ => break,
            }
        }
        let exponent: i64 = step as i64 * 3 - 9;
        match DECIMAL_SUFFIXES.get(step) {
            Some(suffix) if self.format != Notation::Exponent || exponent == 0 => {
                write!(out, "{mantissa}{suffix}")
            }
            _ => write!(out, "{mantissa}e{exponent}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::Value;

    fn quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    fn cases(lines: &str) -> Vec<Value> {
        let cases: Vec<Value> = lines.lines().map(|l| serde_json::from_str(l).unwrap()).collect();
        assert_eq!(cases.len(), 400);
        cases
    }

    #[test]
    fn prints_what_kubernetes_prints() {
        for case in cases(include_str!("../../tests/vectors/quantities.jsonl")) {
            let printed = case["text"].as_str().unwrap().parse().map(|q: Quantity| q.to_string());
            assert_eq!(printed.ok().as_deref(), case["canonical"].as_str(), "{case}");
        }
    }

    #[test]
    fn adds_as_kubernetes_adds() {
        for case in cases(include_str!("../../tests/vectors/quantity-sums.jsonl")) {
            let [a, b] = ["a", "b"].map(|side| quantity(case[side].as_str().unwrap()));
            assert_eq!(a.checked_add(b).unwrap().to_string(), case["sum"], "{case}");
        }
    }

    #[test]
    fn extremes_are_capped_rounded_or_refused() {
        assert_eq!(quantity("999999999999999Ei").to_string(), i64::MAX.to_string());
        assert_eq!(quantity("1e-2000000000").to_string(), "1e-9");
        assert_eq!(quantity("0e2000000000").to_string(), "0");
        assert_eq!(quantity("1000E").to_string(), "1e21");
        assert_eq!("1e30".parse::<Quantity>().unwrap_err(), QuantityError::OutOfRange);
        assert!(quantity("1e29").checked_add(quantity("1e29")).is_err());
        for text in ["-9223372036854775808m", "9223372036854775807m", "9223372036854775807"] {
            assert!(quantity(text).is_adapter_nan(), "{text}");
        }
        assert!(!quantity("9223372036854775806m").is_adapter_nan());
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn printing_keeps_the_value(text in "[+-]?[0-9]{0,9}(\\.[0-9]{0,14})?([numkMGTPE]|[KMGTPE]i|e-?[0-9])") {
            let parsed = quantity(&text);
            prop_assert_eq!(quantity(&parsed.to_string()).nanos, parsed.nanos);
        }

        #[test]
        fn any_text_is_read_or_refused(text in "[0-9]{0,130}\\.?[0-9]{0,20}(Ei|e[0-9]{1,11}|\\PC{0,3})") {
            if let Ok(parsed) = text.parse::<Quantity>() {
                prop_assert!(parsed.nanos >= 0);
            }
        }

        #[test]
        fn a_share_is_within_one_nano_away_from_zero(nanos: i64, parts in 1_usize..500) {
            let total = Quantity::from_nanos(nanos.into()).divided(parts).nanos * parts as i128;
            prop_assert!((0..parts as i128).contains(&(total.abs() - i128::from(nanos).abs())));
        }
    }
}
