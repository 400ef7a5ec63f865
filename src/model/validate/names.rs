//! The formats of names, keys, paths and addresses.

use std::net::{IpAddr, Ipv6Addr};

pub type Verdict = Result<(), &'static str>;
pub type Format = fn(&str) -> Verdict;

pub(super) fn unless(is_good: bool, why: &'static str) -> Verdict {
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

/// A Service's name, which must also start with a letter.
pub fn dns_1035_label(text: &str) -> Verdict {
    dns_label(text)?;
    unless(text.starts_with(char::is_alphabetic), "must start with a letter")
}

/// The start of a name, to which the API server adds a random ending, as it is judged.
pub fn as_whole_name(prefix: &str) -> String {
    match prefix.strip_suffix('-').filter(|stem| !stem.is_empty()) {
        Some(stem) => format!("{}a", stem.get(..stem.len() - 1).unwrap_or(stem)),
        None => prefix.into(),
    }
}

pub fn name_prefix(text: &str) -> Verdict {
    dns_subdomain(&as_whole_name(text))
}

/// The least that any name must be, to go in a URL.
pub fn path_segment(text: &str) -> Verdict {
    unless(!matches!(text, "." | "..") && !text.contains(['/', '%']), "must not be `.` or `..`, or contain `/` or `%`")
}

pub fn finalizer_domain(text: &str) -> Verdict {
    unless(
        text.contains('/') || matches!(text, "kubernetes" | "orphan" | "foregroundDeletion"),
        "must have a domain, as in example.com/name",
    )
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
pub fn read_ip(text: &str) -> Option<IpAddr> {
    if text.contains(':') {
        return text.parse().ok().map(|address: Ipv6Addr| address.to_canonical());
    }
    let octets = text.split('.').take(5).map(|part| part.parse().ok().filter(|_| !part.starts_with('+')));
    <[u8; 4]>::try_from(octets.collect::<Option<Vec<u8>>>()?).ok().map(IpAddr::from)
}

pub fn ip_address(text: &str) -> Verdict {
    unless(read_ip(text).is_some(), "must be an IP address, such as 10.9.8.7 or 2001:db8::1")
}

/// An address that can stand for a server to other machines.
pub fn routable_ip(text: &str) -> Verdict {
    ip_address(text)?;
    let is_special = read_ip(text).is_some_and(|address| {
        let is_link_local = match address {
            IpAddr::V4(v4) => v4.is_link_local() || v4.octets().starts_with(&[224, 0, 0]),
            IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.segments()[0] & 0xff0f == 0xff02,
        };
        is_link_local || address.is_unspecified() || address.is_loopback()
    });
    unless(!is_special, "must not be an unspecified, loopback or link-local address")
}

pub fn cidr(text: &str) -> Verdict {
    let (address, bits) = text.split_once('/').unwrap_or_default();
    let most = if address.contains(':') { 128 } else { 32 };
    unless(
        read_ip(address).is_some() && !bits.starts_with('+') && bits.parse::<u8>().is_ok_and(|bits| bits <= most),
        "must be a range of addresses, such as 10.9.8.0/24 or 2001:db8::/64",
    )
}

pub fn domain_path(text: &str) -> Verdict {
    let (domain, path) = text.split_once('/').unwrap_or_default();
    unless(
        dns_subdomain(domain).is_ok() && is_made_of(path, "/-._~%!$&'()*+,;=:"),
        "must be a domain and a path, as in example.com/name",
    )
}

/// By a list, so that the verdict does not depend on what the machine has installed.
pub fn time_zone(text: &str) -> Verdict {
    let is_listed = |(prefix, names): (&str, &str)| {
        text.strip_prefix(prefix).is_some_and(|rest| names.split(' ').any(|name| name == rest))
    };
    let mut rows = include_str!("zones.txt").lines().skip(1).filter_map(|line| line.split_once(": "));
    unless(rows.any(is_listed), "must name a time zone, such as Europe/Paris")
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
