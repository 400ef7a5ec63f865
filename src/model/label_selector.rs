//! Label selectors, as objects hold them and as a query writes them.

use std::fmt;

use super::validate::names::{label_value, qualified_name};
use super::{Requirement, StringMap, has_labels};
use crate::sys::{Error, Result};

/// Of a selector's text.
const MAX_BYTES: usize = 64 << 10;
const SYMBOLS: [&str; 9] = ["==", "!=", "=", "!", "<", ">", "(", ")", ","];

views! {
    /// An empty one matches everything.
    pub struct LabelSelector {
        match_labels: StringMap,
        match_expressions: Vec<Requirement>,
    }
}

impl LabelSelector {
    /// Reads `a=b,c!=d,e in (f,g),h notin (i),j,!k,l>1,m<2`.
    pub fn parse(text: &str) -> Result<Self> {
        let fault = |why: &str| Error::new(format!("cannot read the label selector \"{text:.200}\": {why}"));
        if text.len() > MAX_BYTES {
            return Err(fault("the limit is 64 KiB"));
        }
        let (mut selector, mut words) = (Self::default(), Words(text));
        if words.peek().is_empty() {
            return Ok(selector);
        }
        loop {
            let (rule, is_equality) = words.requirement().map_err(|why| fault(&why))?;
            match rule.values.first() {
                Some(value) if is_equality && !selector.match_labels.contains_key(&rule.key) => {
                    selector.match_labels.insert(rule.key, value.clone());
                }
                _ => selector.match_expressions.push(rule),
            }
            match words.next() {
                "" => return Ok(selector),
                "," => {}
                other => return Err(fault(&format!("expected a comma before \"{other:.64}\""))),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.match_labels.is_empty() && self.match_expressions.is_empty()
    }

    pub fn matches(&self, labels: &StringMap) -> bool {
        has_labels(labels, &self.match_labels) && self.match_expressions.iter().all(|rule| rule.matches(labels))
    }
}

/// The text that is still to be read.
struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    /// Empty at the end.
    fn next(&mut self) -> &'a str {
        let text = self.0.trim_ascii_start();
        let length = match SYMBOLS.iter().find(|symbol| text.starts_with(**symbol)) {
            Some(symbol) => symbol.len(),
            None => text.find(|c: char| c.is_ascii_whitespace() || "=!<>(),".contains(c)).unwrap_or(text.len()),
        };
        let word;
        (word, self.0) = text.split_at(length);
        word
    }

    fn peek(&self) -> &'a str {
        Words(self.0).next()
    }

    /// Empty if a symbol or the end comes next.
    fn value(&mut self) -> Result<String, String> {
        let value = if SYMBOLS.contains(&self.peek()) { "" } else { self.next() };
        label_value(value).map(|()| value.into()).map_err(|why| format!("the value \"{value:.64}\" {why}"))
    }

    /// Also returns whether it was written with `=`.
    fn requirement(&mut self) -> Result<(Requirement, bool), String> {
        let first = self.next();
        let key = if first == "!" { self.next() } else { first };
        qualified_name(key).map_err(|why| format!("the key \"{key:.64}\" {why}"))?;
        let written = if first == "!" || self.peek() == "," { "" } else { self.next() };
        let (operator, values) = match written {
            "" => (if first == "!" { "DoesNotExist" } else { "Exists" }, Vec::new()),
            "=" | "==" => ("In", vec![self.value()?]),
            "!=" => ("NotIn", vec![self.value()?]),
            "in" => ("In", self.set()?),
            "notin" => ("NotIn", self.set()?),
            "<" | ">" => {
                let bound = self.value()?;
                bound.parse::<i64>().map_err(|_| format!("{written} needs a whole number"))?;
                (if written == "<" { "Lt" } else { "Gt" }, vec![bound])
            }
            other => return Err(format!("expected =, ==, !=, in, notin, < or > in place of \"{other:.64}\"")),
        };
        Ok((Requirement { key: key.into(), operator: operator.into(), values }, written.starts_with('=')))
    }

    fn set(&mut self) -> Result<Vec<String>, String> {
        let mut values = Vec::new();
        while self.peek() == if values.is_empty() { "(" } else { "," } {
            self.next();
            values.push(self.value()?);
        }
        if values.is_empty() || self.next() != ")" {
            return Err("in and notin need values in brackets, as in (a,b)".into());
        }
        Ok(values)
    }
}

/// The text that `parse` reads, in order of keys.
impl fmt::Display for LabelSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut by_key = StringMap::new();
        let mut add = |key: &str, text: String| by_key.entry(key.into()).or_default().extend([",", &text]);
        self.match_labels.iter().for_each(|(key, value)| add(key, format!("{key}={value}")));
        for Requirement { key, operator, values } in &self.match_expressions {
            let mut values = values.clone();
            values.sort();
            let values = values.join(",");
            let text = match operator.as_str() {
                "Exists" => key.clone(),
                "DoesNotExist" => format!("!{key}"),
                "Gt" => format!("{key}>{values}"),
                "Lt" => format!("{key}<{values}"),
                _ => format!("{key} {} ({values})", operator.to_ascii_lowercase()),
            };
            add(key, text);
        }
        out.write_str(String::from_iter(by_key.into_values()).trim_start_matches(','))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_read_matched_and_written_back() {
        let labels =
            StringMap::from([("a", "b"), ("n", "5"), ("e", "")].map(|(key, value)| (key.into(), value.into())));
        for (text, matches, written) in [
            (" ", true, ""),
            ("a=b", true, "a=b"),
            (" n == 5 , a=b", true, "a=b,n=5"),
            ("a=b,a=c", false, "a=b,a in (c)"),
            ("a!=b", false, "a notin (b)"),
            ("x!=b", true, "x notin (b)"),
            ("e=,a", true, "a,e="),
            ("x=", false, "x="),
            ("a in (c, b)", true, "a in (b,c)"),
            ("e in ()", true, "e in ()"),
            ("a notin (b,)", false, "a notin (,b)"),
            ("in in (in)", false, "in in (in)"),
            ("!a", false, "!a"),
            ("! x.io/y,a", true, "a,!x.io/y"),
            ("n>4,n<6", true, "n>4,n<6"),
            ("a>4", false, "a>4"),
        ] {
            let selector = LabelSelector::parse(text).unwrap();
            assert_eq!((selector.matches(&labels), selector.to_string().as_str()), (matches, written), "{text}");
            assert_eq!(LabelSelector::parse(written).unwrap().matches(&labels), matches, "{written}");
        }
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in
            ["a,", ",a", "=b", "a=b=c", "a b", "!a=b", "!", "a in b", "a in (b", "a in (b c)", "a>b", "a=\u{e9}"]
        {
            assert!(LabelSelector::parse(text).is_err(), "{text}");
        }
    }
}
