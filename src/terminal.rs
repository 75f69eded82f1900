//! Output for people.

use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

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

/// On a terminal, shows what is being waited for, and for how long, once that is half a second.
pub async fn with_progress<T>(what: &str, work: impl Future<Output = T>) -> T {
    /// Clears the line, also when the work is given up.
    struct Shown;
    impl Drop for Shown {
        fn drop(&mut self) {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
    let (began, mut work, mut shown) = (Instant::now(), std::pin::pin!(work), None);
    loop {
        if let Ok(output) = tokio::time::timeout(Duration::from_millis(500), &mut work).await {
            return output;
        }
        if std::io::stderr().is_terminal() {
            shown.get_or_insert_with(|| Shown);
            let _ = write!(std::io::stderr(), "\r{what}... {}s", began.elapsed().as_secs());
        }
    }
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
    let shown = |cell: &String| printable(cell, 400);
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(shown(row.get(column)?).len())).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells: String = row
            .iter()
            .map(shown)
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:<width$}   "))
            .collect();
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
