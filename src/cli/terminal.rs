//! Output for people.

use std::io::Write;

use crate::model::text::printable;

/// Prints a line. Unlike `println!`, it does not panic when the reader has gone away.
pub fn say(line: impl AsRef<str>) {
    let _ = writeln!(std::io::stdout(), "{}", line.as_ref());
}

/// Prints a line that may hold text from a cluster.
pub fn say_safely(line: &str) {
    say(printable(line, 2000));
}

/// The same on standard error.
pub fn remark(line: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(line, 2000));
}

/// JSON escapes control characters below 0x20, and this the others that a terminal acts on.
pub fn say_json(value: &serde_json::Value) {
    let escape = |character: char| match character {
        '\u{7f}'..='\u{9f}' => format!("\\u{:04x}", u32::from(character)),
        other => other.to_string(),
    };
    let text: String = format!("{value:#}");
    say(if text.is_ascii() { text } else { text.chars().map(escape).collect() });
}

/// Lines up rows as kubectl does. Cells may hold a member's text, so they are made printable.
pub fn table(rows: &[Vec<String>]) -> String {
    let rows: Vec<Vec<String>> =
        rows.iter().map(|row| row.iter().map(|cell| printable(cell, 400)).collect()).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(String::len).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:<width$}   ")).collect();
        cells.trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<String>>().join("\n")
}

/// Quotes a path, if need be, for a command that the user will paste into a shell.
pub fn shell_word(path: &std::path::Path) -> String {
    let text: String = path.display().to_string();
    let is_plain: bool = text
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "/._-".contains(character));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
