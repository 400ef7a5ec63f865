//! YAML documents. saphyr follows YAML 1.2 to the letter, so what Kubernetes forgives is mended and read again.

use std::cell::Cell;

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError};
use serde_json::{Map, Value};

use super::metered::{self, MAX_AHEAD};
use super::tree::{Builder, Fault, Tree};
use super::{MAX_BYTES, scalar};

/// How much text may be read again for the sake of mending.
const MAX_REREAD_BYTES: usize = 16 << 20;
const MAX_REREAD_VALUES: usize = 300_000;
/// The scanner keeps each word of a directive, and copies a `%TAG` for each use.
const MAX_DIRECTIVE_BYTES: usize = 1024;
const PADDING: &str = "                                ";

pub fn parse(mut text: String) -> Result<Tree, Fault> {
    if let Some(at) = text.lines().position(|line| line.starts_with('%') && line.len() > MAX_DIRECTIVE_BYTES) {
        return Err(Fault::new(
            at + 1,
            format!("the directive is longer than the limit of {MAX_DIRECTIVE_BYTES} bytes"),
        ));
    }
    let (mut reread, mut rebuilt) = (0, 0);
    loop {
        let mut builder = Builder::default();
        let Some(error) = build(&text, &mut builder)? else { return Ok(builder.finish()) };
        rebuilt += builder.values();
        drop(builder);
        reread += text.len();
        let mended =
            if reread <= MAX_REREAD_BYTES && rebuilt <= MAX_REREAD_VALUES { mend(&text, &error) } else { None };
        text = mended.ok_or_else(|| explain(&text, &error))?;
    }
}

/// Returns the syntax error that stopped it, if any.
fn build(text: &str, builder: &mut Builder) -> Result<Option<ScanError>, Fault> {
    let (ahead, mut line) = (Cell::new(0), 1);
    for event in Parser::new(metered::input(text, &ahead)) {
        if ahead.replace(0) > MAX_AHEAD {
            let limit = format!("the limit of {MAX_AHEAD} words and signs");
            return Err(Fault::new(line, format!("the brackets or braces after this hold more than {limit}")));
        }
        let (event, span) = match event {
            Ok(event) => event,
            Err(error) => return Ok(Some(error)),
        };
        line = u32::try_from(span.start.line()).unwrap_or(u32::MAX);
        match event {
            Event::MappingStart(anchor, _) => builder.begin(Value::Object(Map::new()), line, anchor)?,
            Event::SequenceStart(anchor, _) => builder.begin(Value::Array(Vec::new()), line, anchor)?,
            Event::MappingEnd | Event::SequenceEnd => builder.end()?,
            Event::Alias(anchor) => builder.alias(anchor, line)?,
            Event::Scalar(text, ScalarStyle::Plain, _, None) if text == "<<" => builder.merge_key(line)?,
            Event::Scalar(text, style, anchor, tag) => {
                let value = match tag {
                    Some(tag) if tag.is_yaml_core_schema() => scalar::tagged(&tag.suffix, &text),
                    None if style == ScalarStyle::Plain => scalar::plain(&text),
                    _ => Some(text.as_ref().into()),
                };
                let unfit = || format!("{text:.40} does not fit its tag or has no JSON form. Write it as quoted text.");
                builder.scalar(value.ok_or_else(|| Fault::new(line, unfit()))?, line, anchor)?;
            }
            _ => {}
        }
    }
    Ok(None)
}

/// The text before the error's line, and the rest.
fn split_at_line<'a>(text: &'a str, error: &ScanError) -> Option<(&'a str, &'a str)> {
    text.split_at_checked(text.split_inclusive('\n').take(error.marker().line().saturating_sub(1)).map(str::len).sum())
}

/// Respells the text at an error, where that cannot change its meaning. Lines keep their numbers.
fn mend(text: &str, error: &ScanError) -> Option<String> {
    let (before, line) = split_at_line(text, error)?;
    let (lead, rest) = line.split_at_checked(line.char_indices().nth(error.marker().col())?.0)?;
    match error.info() {
        // Both arise only inside brackets or braces.
        "invalid indentation" | "invalid indentation in flow construct" => Some([before, PADDING, line].concat()),
        "tab cannot be used as indentation" => Some([before, PADDING, line].concat()),
        "tabs disallowed within this context (block indentation)" if ends_inside_brackets(before) => {
            Some([before, PADDING, line].concat())
        }
        "plain scalar cannot start with '-' followed by ,[]{}" => {
            Some([before, lead, "'-'", rest.strip_prefix('-')?].concat())
        }
        "while parsing a quoted scalar, found unknown escape character" => {
            let (quoted, after) = rest.split_at_checked(closing_quote(rest)?)?;
            let mut mended = [before, lead].concat();
            for piece in quoted.split_inclusive(r"\\") {
                mended.push_str(&piece.replace(r"\'", "'"));
            }
            Some(mended + after).filter(|mended| mended != text)
        }
        "invalid indentation in quoted scalar" => {
            let (quoted, after) = rest.split_at_checked(closing_quote(rest)?)?;
            let fits = (text.len() + quoted.lines().count() * PADDING.len()) as u64 <= MAX_BYTES;
            fits.then(|| [before, lead, &quoted.replace('\n', &["\n", PADDING].concat()), after].concat())
        }
        "comments must be separated from other tokens by whitespace" if rest.starts_with('#') => {
            Some([before, lead, " ", rest].concat())
        }
        _ => None,
    }
}

/// Only there is a word at the margin badly indented.
fn ends_inside_brackets(lines: &str) -> bool {
    let error = build(&[lines, "x"].concat(), &mut Builder::default()).ok().flatten();
    error.is_some_and(|error| matches!(error.info(), "invalid indentation" | "invalid indentation in flow construct"))
}

fn closing_quote(quoted: &str) -> Option<usize> {
    let mut bytes = quoted.bytes().enumerate().peekable();
    let (_, quote) = bytes.next()?;
    loop {
        let (at, byte) = bytes.next()?;
        match (quote, byte, bytes.peek()) {
            (b'"', b'\\', _) | (b'\'', b'\'', Some((_, b'\''))) => drop(bytes.next()),
            _ if byte == quote => return Some(at),
            _ => {}
        }
    }
}

fn explain(text: &str, error: &ScanError) -> Fault {
    // The scanner often notices a fault one line late.
    let near = Vec::from_iter(text.lines().take(error.marker().line()).skip(error.marker().line().saturating_sub(2)));
    let near = near.join("\n");
    let hint = match error.info() {
        info if info.contains(" tab") || info.starts_with("tab") => "Indent with spaces, not tabs.",
        _ if near.contains("{{") => "If this is a template, fill it in first.",
        _ if near.contains('\u{a0}') => "There is a no-break space here or above; use ordinary spaces.",
        _ if near.contains("```") => "Remove the Markdown fence.",
        _ if text.starts_with("//") || near.lines().any(|line| line.trim_start().starts_with("//")) => {
            "Start a comment with `#`, not `//`."
        }
        info if info.contains("anchor") => "Define the anchor first, or quote text that starts with `*` or `&`.",
        info if info.contains("quoted scalar") => "Check the quotes and backslashes here and above.",
        _ => "Check the indentation, brackets and quotes here and above, and quote text that holds `: `.",
    };
    Fault::new(error.marker().line(), format!("invalid YAML: {}. {hint}", error.info()))
}
