//! The formats of names, keys, paths and addresses.

use std::net::Ipv6Addr;

pub type Verdict = Result<(), &'static str>;
pub type Format = fn(&str) -> Verdict;

fn unless(is_good: bool, why: &'static str) -> Verdict {
    if is_good { Ok(()) } else { Err(why) }
}

/// Letters and digits, with any of `inner` between the first and the last.
fn is_word(text: &str, inner: &str, capitals: bool) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() && (capitals || !c.is_ascii_uppercase());
    text.starts_with(is_plain) && text.ends_with(is_plain) && text.chars().all(|c| is_plain(c) || inner.contains(c))
}

fn is_made_of(text: &str, others: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
}

pub fn dns_label(text: &str) -> Verdict {
    unless(
        text.len() <= 63 && is_word(text, "-", false),
        "must be at most 63 lower-case letters, digits and `-`, with a letter or digit at each end",
    )
}

pub fn dns_subdomain(text: &str) -> Verdict {
    unless(
        text.len() <= 253 && text.split('.').all(|label| is_word(label, "-", false)),
        "must be at most 253 lower-case letters, digits, `-` and `.`, with a letter or digit at each end of each part",
    )
}

/// The start of a name, to which the API server adds a random ending.
pub fn name_prefix(text: &str) -> Verdict {
    match text.strip_suffix('-').filter(|stem| !stem.is_empty()) {
        Some(stem) => dns_subdomain(&format!("{}a", stem.get(..stem.len() - 1).unwrap_or(stem))),
        None => dns_subdomain(text),
    }
}

pub fn dns_search(text: &str) -> Verdict {
    let domain = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| is_word(label.strip_prefix('_').unwrap_or(label), "-_", false);
    unless(
        text == "." || (domain.len() <= 253 && domain.split('.').all(is_label)),
        "must be a domain name in lower case",
    )
}

/// A label's key, and the like.
pub fn qualified_name(text: &str) -> Verdict {
    let (prefix, name) = text.split_once('/').unwrap_or(("a", text));
    unless(
        dns_subdomain(prefix).is_ok() && !name.is_empty() && label_value(name).is_ok(),
        "must be an optional lower-case domain and `/`, then 1 to 63 letters, digits, `-`, `_` and `.`, \
         with a letter or digit at each end",
    )
}

pub fn label_value(text: &str) -> Verdict {
    unless(
        text.is_empty() || (text.len() <= 63 && is_word(text, "-_.", true)),
        "must be at most 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end",
    )
}

pub fn annotation_key(text: &str) -> Verdict {
    qualified_name(&text.to_ascii_lowercase())
}

/// A key of a ConfigMap or Secret.
pub fn data_key(text: &str) -> Verdict {
    unless(text.len() <= 253 && is_made_of(text, "-_."), "must be 1 to 253 letters, digits, `-`, `_` and `.`")?;
    unless(text != "." && !text.starts_with(".."), "must not be `.` or start with `..`")
}

pub fn env_name(text: &str) -> Verdict {
    unless(text.chars().all(|c| (' '..='~').contains(&c) && c != '='), "must be printable ASCII without `=`")
}

pub fn port_name(text: &str) -> Verdict {
    unless(
        text.len() <= 15 && is_word(text, "-", false) && !text.contains("--") && text.contains(char::is_lowercase),
        "must be at most 15 lower-case letters, digits and single inner `-`, with at least one letter",
    )
}

pub fn header_name(text: &str) -> Verdict {
    unless(is_made_of(text, "-"), "must be letters, digits and `-`")
}

pub fn sysctl_name(text: &str) -> Verdict {
    unless(
        text.len() <= 253 && text.split(['.', '/']).all(|part| is_word(part, "-_", false)),
        "must be at most 253 characters: lower-case words joined by `.` or `/`",
    )
}

/// Like Kubernetes' older fields, this lets the numbers of an IPv4 address have leading zeros.
pub fn ip_address(text: &str) -> Verdict {
    let is_octet = |part: &str| !part.starts_with('+') && part.parse::<u8>().is_ok();
    let is_v4 = text.split('.').count() == 4 && text.split('.').all(is_octet);
    unless(is_v4 || text.parse::<Ipv6Addr>().is_ok(), "must be an IP address, such as 10.9.8.7 or 2001:db8::1")
}

pub fn no_backsteps(path: &str) -> Verdict {
    unless(path.split('/').all(|part| part != ".."), "must not contain `..`")
}

pub fn descending_path(path: &str) -> Verdict {
    unless(!path.starts_with('/'), "must be a relative path")?;
    no_backsteps(path)
}

/// A file in a volume, where names that start with two dots are kept for atomic updates.
pub fn volume_file(path: &str) -> Verdict {
    descending_path(path)?;
    unless(!path.starts_with(".."), "must not start with `..`")
}

pub fn trimmed(text: &str) -> Verdict {
    unless(text.trim() == text, "must not start or end with white space")
}
