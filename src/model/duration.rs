//! Durations in Go's syntax, as used by flags and by the `window` of a sample.

use std::fmt;
use std::time::Duration;

const SECOND: u64 = 1_000_000_000;

/// A signed count of nanoseconds that reads and prints as Go's `time.Duration` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GoDuration(pub i64);

impl GoDuration {
    pub fn parse(text: &str) -> Option<Self> {
        let mut rest: &str = text.strip_prefix(['+', '-']).unwrap_or(text);
        if rest == "0" {
            return Some(Self(0));
        }
        let mut total: i128 = 0;
        loop {
            let is_numeric = |character: char| character.is_ascii_digit() || character == '.';
            let (number, after) = rest.split_at(rest.find(|c| !is_numeric(c))?);
            let (unit, after) = after.split_at(after.find(is_numeric).unwrap_or(after.len()));
            total = total.checked_add(scale(number, unit)?)?;
            rest = after;
            if rest.is_empty() {
                let signed: i128 = if text.starts_with('-') { -total } else { total };
                return i64::try_from(signed).ok().map(Self);
            }
        }
    }
}

fn scale(number: &str, unit: &str) -> Option<i128> {
    let mut place: i128 = match unit {
        "ns" => 1,
        "us" | "µs" | "μs" => 1_000,
        "ms" => 1_000_000,
        "s" => SECOND.into(),
        "m" => (60 * SECOND).into(),
        "h" => (3600 * SECOND).into(),
        _ => return None,
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if whole.len() + fraction.len() == 0 || fraction.contains('.') {
        return None;
    }
    let whole: u64 = if whole.is_empty() { 0 } else { whole.parse().ok()? };
    let mut nanos: i128 = i128::from(whole) * place;
    for digit in fraction.bytes() {
        place /= 10;
        nanos += i128::from(digit - b'0') * place;
    }
    Some(nanos)
}

/// Reads a flag's or a parameter's value, which cannot be negative.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    GoDuration::parse(text)
        .and_then(|parsed| u64::try_from(parsed.0).ok())
        .map(Duration::from_nanos)
        .ok_or_else(|| "expected a duration such as 500ms, 10s or 1m30s".to_owned())
}

impl fmt::Display for GoDuration {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 < 0 {
            out.write_str("-")?;
        }
        match self.0.unsigned_abs() {
            0 => out.write_str("0s"),
            nanos @ 1..1_000 => write!(out, "{nanos}ns"),
            nanos @ 1_000..1_000_000 => write_decimal(out, nanos, 3, "µs"),
            nanos @ 1_000_000..SECOND => write_decimal(out, nanos, 6, "ms"),
            nanos => {
                let minutes: u64 = nanos / (60 * SECOND);
                if minutes >= 60 {
                    write!(out, "{}h", minutes / 60)?;
                }
                if minutes > 0 {
                    write!(out, "{}m", minutes % 60)?;
                }
                write_decimal(out, nanos % (60 * SECOND), 9, "s")
            }
        }
    }
}

fn write_decimal(out: &mut fmt::Formatter<'_>, value: u64, places: u32, unit: &str) -> fmt::Result {
    let (whole, mut fraction) = (value / 10_u64.pow(places), value % 10_u64.pow(places));
    if fraction == 0 {
        return write!(out, "{whole}{unit}");
    }
    let mut width: usize = places as usize;
    while fraction % 10 == 0 {
        fraction /= 10;
        width -= 1;
    }
    write!(out, "{whole}.{fraction:0width$}{unit}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn follows_go() {
        let pairs = [("0", "0s"), ("1500ns", "1.5µs"), ("10062ms", "10.062s"), ("60s", "1m0s")];
        for (text, printed) in pairs.into_iter().chain([(".5h30m", "1h0m0s")]) {
            assert_eq!(GoDuration::parse(text).unwrap().to_string(), printed);
        }
        for text in ["", "5", "s", "1d", "1..2s", "1s2", "9999999h", "- 1s"] {
            assert_eq!(GoDuration::parse(text), None, "{text}");
        }
        assert!(parse_duration("-1s").is_err());
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn printing_keeps_the_value(nanos: i64, shift in 0_u32..63) {
            let duration = GoDuration(nanos >> shift);
            prop_assert_eq!(GoDuration::parse(&duration.to_string()), Some(duration));
        }
    }
}
