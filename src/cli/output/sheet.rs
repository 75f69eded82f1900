//! Rows of text and amounts, as a table or as CSV.

use crate::model::sum::{mebibytes, millicores};
use crate::model::text::printable;
use crate::terminal::table;

#[derive(Clone, Debug)]
pub enum Cell {
    Text(String),
    /// With its unit, which only a table shows.
    Amount(i128, &'static str),
    Unknown,
}

/// A variant's name as tables and JSON have it.
pub fn word(variant: impl std::fmt::Debug) -> String {
    format!("{variant:?}").to_lowercase()
}

impl Cell {
    pub fn text(text: &str) -> Self {
        if text.is_empty() { Self::Unknown } else { Self::Text(text.to_owned()) }
    }

    pub fn count(count: Option<usize>) -> Self {
        count.map_or(Self::Unknown, |count| Self::Amount(count as i128, ""))
    }

    /// CPU and memory, from billionths.
    pub fn usage([cpu, memory]: [i128; 2]) -> [Self; 2] {
        [Self::Amount(millicores(cpu), "m"), Self::Amount(mebibytes(memory), "Mi")]
    }

    fn in_table(&self) -> String {
        match self {
            Self::Text(text) => text.clone(),
            Self::Amount(amount, unit) => format!("{amount}{unit}"),
            Self::Unknown => "-".to_owned(),
        }
    }

    fn in_csv(&self) -> String {
        let text: String = match self {
            Self::Text(text) => printable(text, 400),
            Self::Amount(amount, _) => return amount.to_string(),
            Self::Unknown => return String::new(),
        };
        // A spreadsheet reads all else as a formula, a number or a date.
        let mark: &str =
            if text.starts_with(|it: char| it.is_ascii_alphabetic()) { "" } else { "'" };
        match text.contains([',', ';', '"']) {
            true => format!("\"{mark}{}\"", text.replace('"', "\"\"")),
            false => format!("{mark}{text}"),
        }
    }
}

#[derive(Default)]
pub struct Sheet {
    /// Empty for none.
    pub headers: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
}

impl Sheet {
    pub fn table(&self) -> String {
        table(&self.lines(|header| header.to_owned(), Cell::in_table))
    }

    /// Amounts are bare numbers, so the headers name their units.
    pub fn csv(&self) -> String {
        let with_unit = |header: &str| match header.split('(').next().unwrap_or_default() {
            name if name.ends_with('%') => name.to_owned(),
            name if name.starts_with("CPU") => format!("{name}(millicores)"),
            name if name.starts_with("MEMORY") => format!("{name}(MiB)"),
            name => name.to_owned(),
        };
        let lines = self.lines(with_unit, Cell::in_csv).into_iter().map(|line| line.join(","));
        lines.collect::<Vec<String>>().join("\n")
    }

    fn lines(&self, header: fn(&str) -> String, cell: fn(&Cell) -> String) -> Vec<Vec<String>> {
        let headers: Vec<String> = self.headers.iter().copied().map(header).collect();
        let rows = self.rows.iter().map(|row| row.iter().map(cell).collect());
        Some(headers).filter(|all| !all.is_empty()).into_iter().chain(rows).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_text_in_a_spreadsheet() {
        for (text, expected) in [
            ("web-1", "web-1"),
            ("=SUM(A1)", "'=SUM(A1)"),
            (" \t@cmd", "'@cmd"),
            ("-1+2", "'-1+2"),
            ("1e5", "'1e5"),
            ("a,=1", "\"a,=1\""),
            ("a;=1", "\"a;=1\""),
            ("+\"a\"\n=1", "\"'+\"\"a\"\" =1\""),
        ] {
            assert_eq!(Cell::text(text).in_csv(), expected);
        }
    }
}
