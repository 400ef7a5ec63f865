//! Kubernetes' `$(NAME)` references.

use crate::sys::{Error, Result};

/// The most that Linux accepts in one argument or variable. It also stops references from doubling without end.
pub const MAX_BYTES: usize = 128 << 10;

/// Replaces each known reference once. An unknown one stays as written, and `$$` gives `$`.
pub fn expand<'v>(text: &str, lookup: &dyn Fn(&str) -> Option<&'v str>) -> Result<String> {
    let (mut out, mut rest, mut may_close) = (String::new(), text, true);
    while let Some((before, after)) = rest.split_once('$').filter(|_| out.len() < MAX_BYTES) {
        out.push_str(before);
        let reference = after.strip_prefix('(').filter(|_| may_close).map(|inside| inside.split_once(')'));
        may_close &= reference != Some(None);
        if let Some((name, tail)) = reference.flatten() {
            match lookup(name) {
                Some(value) => out.push_str(value),
                None => out.extend(["$(", name, ")"]),
            }
            rest = tail;
        } else {
            out.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
        }
    }
    out.push_str(rest);
    if out.len() >= MAX_BYTES {
        return Err(Error::new("it is longer than the kernel's limit of 128 KiB").remedy("Pass it in a volume."));
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_and_escapes() {
        let lookup = |name: &str| [("A", "a"), ("REF", "$(A)"), ("NIL", "")].iter().find(|v| v.0 == name).map(|v| v.1);
        for (text, want) in [
            ("x$(A)y$(A)", "xaya"),
            ("$(REF)", "$(A)"),
            ("[$(NIL)]", "[]"),
            ("$(B) $()", "$(B) $()"),
            ("$$(A) $$$(A) $$$$(A)", "$(A) $a $$(A)"),
            ("$A ${A} $\u{e9} $", "$A ${A} $\u{e9} $"),
            ("$(A $$ $(A", "$(A $ $(A"),
            ("$(x$(A))", "$(x$(A))"),
            ("$(A))", "a)"),
        ] {
            assert_eq!(expand(text, &lookup).unwrap(), want, "{text}");
        }
    }

    #[test]
    fn growth_is_limited() {
        let big = "x".repeat(MAX_BYTES / 2);
        assert!(expand("$(A)", &|_| Some(&big)).is_ok());
        assert!(expand(&"$(A)".repeat(100_000), &|_| Some(&big)).unwrap_err().to_string().contains("128 KiB"));
    }
}
