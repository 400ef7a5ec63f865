//! Lists, printed as kubectl prints them.

use std::process::ExitCode;

use serde_json::Value;

use crate::sys::clock::Timestamp;
use crate::sys::{Result, printable};

/// Aligns rows, the headings first. No cell can act on the terminal.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |cell: &str| printable(cell).chars().count();
    let mut widths = vec![0; rows.iter().map(Vec::len).max().unwrap_or(0)];
    for row in rows {
        row.iter().zip(&mut widths).for_each(|(cell, widest)| *widest = width(cell).max(*widest));
    }
    let mut text = String::new();
    for row in rows {
        let mut padding = 0;
        for (cell, widest) in row.iter().zip(&widths) {
            text.extend(std::iter::repeat_n(' ', padding));
            text.push_str(&printable(cell));
            padding = widest - width(cell) + 3;
        }
        text.push('\n');
    }
    text
}

pub fn print_json(kind: &str, items: Vec<Value>) -> Result<ExitCode> {
    let mut list = Value::Null;
    (list["apiVersion"], list["kind"], list["items"]) = ("v1".into(), kind.into(), Value::Array(items));
    super::print(&format!("{list:#}\n"))
}

/// To two or three figures.
pub fn age(time: Option<Timestamp>, now: Timestamp) -> String {
    const MINUTE: (u64, char) = (60, 'm');
    const HOUR: (u64, char) = (3600, 'h');
    const DAY: (u64, char) = (86_400, 'd');
    const YEAR: (u64, char) = (365 * 86_400, 'y');
    let Some(seconds) = time.map(|time| now.since(time).as_secs()) else { return "<unknown>".into() };
    let ((span, unit), (fine_span, fine_unit)) = match seconds / 60 {
        0..2 => ((1, 's'), (1, 's')),
        2..10 => (MINUTE, (1, 's')),
        10..180 => (MINUTE, MINUTE),
        180..480 => (HOUR, MINUTE),
        _ => match seconds / DAY.0 {
            0..2 => (HOUR, HOUR),
            2..8 => (DAY, HOUR),
            8..730 => (DAY, DAY),
            730..2920 => (YEAR, DAY),
            _ => (YEAR, YEAR),
        },
    };
    match (seconds / span, seconds % span / fine_span) {
        (whole, 0) => format!("{whole}{unit}"),
        (whole, rest) => format!("{whole}{unit}{rest}{fine_unit}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_and_stay_text() {
        let rows = [["A", "B"], ["\u{e9}\x1b", "x\ny"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(table(&rows), "A         B\n\u{e9}\\u{1b}   x\\ny\n");
    }

    #[test]
    fn ages_read_as_kubectls() {
        for (seconds, want) in [
            (-5, "0s"),
            (119, "119s"),
            (120, "2m"),
            (125, "2m5s"),
            (10_799, "179m"),
            (10_860, "3h1m"),
            (180_000, "2d2h"),
        ] {
            assert_eq!(age(Some(Timestamp::default()), Timestamp::from_seconds(seconds)), want);
        }
    }
}
