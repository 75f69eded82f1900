//! The sum of an answer's items, which stands for it in explanations, the log and the history.

use std::fmt;

use super::quantity::Quantity;
use super::query::Kind;
use super::usage::Sample;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub items: usize,
    /// Of pods and nodes, their CPU. It stops at the largest number that a quantity can hold.
    pub value: Quantity,
    /// Only for pods and nodes.
    pub memory: Option<Quantity>,
}

fn add(sum: Quantity, more: Quantity) -> Quantity {
    sum.checked_add(more)
        .unwrap_or_else(|_| Quantity::from_nanos(sum.nanos().saturating_add(more.nanos())))
}

impl Sum {
    pub fn of_values(values: impl Iterator<Item = Quantity>) -> Self {
        values.fold(Self::default(), |sum, value| Self {
            items: sum.items + 1,
            value: if sum.items == 0 { value } else { add(sum.value, value) },
            memory: None,
        })
    }

    pub fn of_samples<'a>(kind: Kind, samples: impl Iterator<Item = Sample<'a>>) -> Self {
        let (mut items, mut nanos): (usize, [i128; 2]) = Default::default();
        for sample in samples {
            items += 1;
            for part in sample.parts(kind) {
                for (resource, amount) in part.usage_utf8() {
                    let sum: &mut i128 = match resource {
                        b"cpu" => &mut nanos[0],
                        b"memory" => &mut nanos[1],
                        _ => continue,
                    };
                    *sum =
                        sum.saturating_add(Quantity::from_utf8(amount).map_or(0, Quantity::nanos));
                }
            }
        }
        let [value, memory] = nanos.map(Quantity::from_nanos);
        Self { items, value, memory: Some(memory) }
    }
}

/// Rounds CPU up to a millicore, as kubectl does.
pub fn millicores(nanos: i128) -> i128 {
    nanos.saturating_add(999_999) / 1_000_000
}

/// Rounds memory down to a mebibyte, as kubectl does.
pub fn mebibytes(nanos: i128) -> i128 {
    nanos / 1_000_000_000 / (1 << 20)
}

/// A quantity for people, to three decimal places. Other text stays as it is.
pub fn readable(text: &str) -> String {
    let nanos: Option<i128> = text.parse::<Quantity>().ok().map(Quantity::nanos);
    match nanos.filter(|_| text.ends_with(['n', 'u', 'm'])).map(|it| (it as f64 / 1e6).round()) {
        Some(thousandths) if thousandths.abs() >= 1e3 => (thousandths / 1e3).to_string(),
        Some(thousandths) if thousandths != 0.0 => format!("{thousandths}m"),
        _ => text.to_owned(),
    }
}

impl fmt::Display for Sum {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.memory {
            Some(memory) => {
                write!(out, "{}m {}Mi", millicores(self.value.nanos()), mebibytes(memory.nanos()))
            }
            None => self.value.fmt(out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn people_get_three_decimal_places() {
        let given = ["1427000002n", "1750m", "200400u", "12u", "3Gi", "100", "60m 60Mi"];
        assert_eq!(given.map(readable), ["1.427", "1.75", "200m", "12u", "3Gi", "100", "60m 60Mi"]);
    }
}
