//! Lists, printed as kubectl prints them.

use std::process::ExitCode;

use serde_json::Value;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_line_up_and_stay_text() {
        let rows = [["A", "B"], ["\u{e9}\x1b", "x\ny"]].map(|row| row.map(String::from).to_vec());
        assert_eq!(table(&rows), "A         B\n\u{e9}\\u{1b}   x\\ny\n");
    }
}
