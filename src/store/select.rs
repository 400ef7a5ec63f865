//! Selectors, and lists in pages that all show one moment.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use super::refuse::{self, bad_request};
use super::state::State;
use super::{Json, Kind, Listing, tree};
use crate::api::{self, Address, Reply, Selector};
use crate::model::{FromJson, LabelSelector, StringMap};

const MAX_SELECTOR_BYTES: usize = 16 << 10;
const NAME: &str = "metadata.name";
const NAMESPACE: &str = "metadata.namespace";

struct Term {
    path: &'static str,
    value: String,
    equal: bool,
}

pub struct Filter {
    pub kind: &'static Kind,
    labels: LabelSelector,
    terms: Vec<Term>,
}

impl Filter {
    pub fn new(at: &Address, Selector { labels, fields }: &Selector) -> Reply<Self> {
        let kind = Kind::at(at)?;
        if labels.len() + fields.len() > MAX_SELECTOR_BYTES {
            return Err(bad_request(format!("the selectors are longer than the limit of {MAX_SELECTOR_BYTES} bytes")));
        }
        let labels = LabelSelector::parse(labels).map_err(|error| bad_request(error.to_string()))?;
        let mut terms = terms(kind, fields)?;
        for (path, value) in
            [(NAMESPACE, Some(&at.namespace).filter(|name| !name.is_empty())), (NAME, at.name.as_ref())]
        {
            terms.extend(value.map(|value| Term { path, value: value.clone(), equal: true }));
        }
        Ok(Self { kind, labels, terms })
    }

    /// Parses the object only if the key does not tell.
    pub fn matches(&self, key: &str, json: &str) -> bool {
        let ((namespace, name), object) = (key.split_once('/').unwrap_or_default(), std::cell::OnceCell::new());
        let field = |path| tree::get(object.get_or_init(|| tree::parse(json)), path);
        let holds = |term: &Term| {
            let is_equal = match term.path {
                NAME => name == term.value,
                NAMESPACE => namespace == term.value,
                path => match (field(path), path) {
                    (Value::String(text), _) => *text == term.value,
                    (Value::Null, "spec.hostNetwork" | "spec.unschedulable") => term.value == "false",
                    (Value::Null, "status.succeeded") => term.value == "0",
                    (Value::Null, "source.component") => {
                        field("reportingComponent").as_str().unwrap_or("") == term.value
                    }
                    (Value::Null, _) => term.value.is_empty(),
                    (other, _) => *other == tree::parse(&term.value),
                },
            };
            is_equal == term.equal
        };
        self.terms.iter().rev().all(holds)
            && (self.labels.is_empty()
                || self.labels.matches(&StringMap::read(field("metadata.labels")).unwrap_or_default()))
    }

    /// The node, if only the pods that are bound to one can match.
    fn node(&self) -> Option<&str> {
        let term = self.terms.iter().find(|term| term.path == "spec.nodeName" && term.equal && !term.value.is_empty());
        term.map(|term| term.value.as_str())
    }
}

/// Reads `a=b,c!=d`, where a backslash keeps `\`, `,` or `=` in a value.
fn terms(kind: &Kind, selector: &str) -> Reply<Vec<Term>> {
    let malformed = || bad_request(format!("invalid field selector {selector:?}. Write it like a=b,c!=d."));
    let (mut terms, mut rest) = (Vec::new(), selector.trim_start_matches(','));
    while !rest.is_empty() {
        let (name, after) = rest.split_once('=').ok_or_else(malformed)?;
        let (name, equal, after) = match name.strip_suffix('!') {
            Some(name) => (name, false, after),
            None => (name, true, after.strip_prefix('=').unwrap_or(after)),
        };
        let (mut value, mut chars) = (String::new(), after.chars());
        loop {
            match chars.next() {
                None | Some(',') => break,
                Some('=') => return Err(malformed()),
                Some('\\') => value.push(chars.next().filter(|c| "\\,=".contains(*c)).ok_or_else(malformed)?),
                Some(c) => value.push(c),
            }
        }
        terms.push(Term { path: path_of(kind, name)?, value, equal });
        rest = chars.as_str().trim_start_matches(',');
    }
    Ok(terms)
}

fn path_of(kind: &Kind, wanted: &str) -> Reply<&'static str> {
    let has_namespace = !kind.is(&api::NODES) && !kind.is(&api::NAMESPACES);
    let fields =
        [NAME].into_iter().chain(has_namespace.then_some(NAMESPACE)).chain(kind.fields.split_ascii_whitespace());
    let mut known = String::new();
    for field in fields {
        let (name, path) = field.split_once('=').unwrap_or((field, field));
        if name == wanted {
            return Ok(path);
        }
        known.extend([" ", name]);
    }
    Err(bad_request(format!("field label not supported: {wanted}. For {} use one of:{known}", kind.resource.plural)))
}

/// A page after the first shows the objects as they were for the first, by undoing the changes since.
pub fn page(state: &State, filter: &Filter, limit: usize, next: &str) -> Reply<Listing> {
    let (version, after) = if next.is_empty() { (state.version, String::new()) } else { read_token(next)? };
    let changes = state.history.since(filter.kind, version).filter(|_| version <= state.version);
    let changes = changes.ok_or_else(|| refuse::expired(version))?;

    let (entries, mut objects) = (&state.table(filter.kind).entries, BTreeMap::<&str, Option<&Json>>::new());
    if let Some(node) = filter.node() {
        for key in state.holders(&format!("node {node}")) {
            objects.insert(key, entries.get(key).map(|entry| &entry.json));
        }
    } else {
        entries.iter().for_each(|(key, entry)| _ = objects.insert(key, Some(&entry.json)));
    }
    changes.rev().for_each(|record| _ = objects.insert(&record.key, record.old.as_ref()));

    let (mut listing, mut last) = (Listing { version: version.to_string(), ..Listing::default() }, "");
    for (key, json) in objects {
        let Some(json) = json.filter(|json| key > after.as_str() && filter.matches(key, json)) else { continue };
        if limit > 0 && listing.items.len() == limit {
            listing.next = URL_SAFE_NO_PAD.encode(format!("{version} {last}"));
            break;
        }
        listing.items.push(json.clone());
        last = key;
    }
    Ok(listing)
}

fn read_token(token: &str) -> Reply<(u64, String)> {
    let text = URL_SAFE_NO_PAD.decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
    let parts = text.split_once(' ').and_then(|(version, key)| Some((version.parse().ok()?, key.to_owned())));
    parts.ok_or_else(|| bad_request("invalid continue token. Send the one that the previous page gave.".into()))
}
