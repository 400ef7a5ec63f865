//! The form in which a client wants its objects: whole, as metadata alone, or as a table. No I/O.

use serde_json::Value;

use super::{table, tree};
use crate::api::{Address, Failure, Reply};
use crate::model::text;
use crate::server::http::{Request, Response};
use crate::store::Listing;
use crate::sys::clock::Timestamp;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Whole,
    Metadata,
    Nothing,
}

#[derive(Clone, Copy)]
pub struct Form {
    /// Of each object, which in a table is attached to its row.
    shape: Shape,
    /// The columns, if a table is wanted.
    table: Option<&'static [table::Column]>,
    /// Of `meta.k8s.io`.
    version: &'static str,
}

impl Form {
    /// Answers are always JSON. Kubernetes' clients read that whichever of its encodings they asked for.
    pub fn of(request: &Request, at: &Address) -> Reply<Self> {
        let offers = request.header_list("accept");
        let mut known = offers.iter().filter_map(|offer| {
            let mut parts = offer.split(';').map(str::trim_ascii);
            let media = parts.next()?.split_once('/').filter(|(top, _)| matches!(*top, "application" | "*"))?.1;
            let parameter = |name| parts.clone().find_map(|part| part.strip_prefix(name)).unwrap_or_default();
            let version = if parameter("v=") == "v1beta1" { "v1beta1" } else { "v1" };
            let is_known = matches!(media, "json" | "*" | "yaml" | "vnd.kubernetes.protobuf")
                && matches!(parameter("as="), "" | "Table" | "PartialObjectMetadata" | "PartialObjectMetadataList");
            is_known.then(|| (parameter("as="), version))
        });
        let (wanted, version) = known.next().or(offers.is_empty().then_some(("", "v1"))).ok_or_else(|| {
            Failure::new(406, "the answer is JSON, and the request's Accept header does not allow application/json")
        })?;
        let shape = match (wanted, request.parameter("includeObject").unwrap_or_default()) {
            ("", _) | ("Table", "Object") => Shape::Whole,
            ("Table", "None") => Shape::Nothing,
            ("Table", other) if !matches!(other, "" | "Metadata") => {
                return Err(Failure::new(Failure::BAD_REQUEST, "includeObject must be None, Metadata or Object"));
            }
            _ => Shape::Metadata,
        };
        let kind = if at.subresource == "scale" { "Scale" } else { at.resource.kind };
        Ok(Self { shape, table: (wanted == "Table").then(|| table::columns(kind)), version })
    }

    /// One object. A watch describes its table's columns only once.
    pub fn object(self, json: &str, with_columns: bool) -> String {
        if self.table.is_none() {
            return self.item(json);
        }
        let version = text(&tree(json)["metadata"]["resourceVersion"]).to_owned();
        format!("{}{}]}}", self.head("", "", &version, "", with_columns), self.item(json))
    }

    /// A bookmark is no row of a table.
    pub fn bookmark(self, json: &str) -> String {
        match self.table {
            None => self.item(json),
            Some(_) => self.head("", "", text(&tree(json)["metadata"]["resourceVersion"]), "", false) + "]}",
        }
    }

    /// Only one item is a tree of values at a time, and a whole one never is.
    pub fn list(self, at: &Address, listing: Listing) -> Response {
        let head = self.head(at.resource.api_version, at.resource.kind, &listing.version, &listing.next, true);
        let items = listing.items.into_iter().enumerate();
        let items = items.map(move |(index, json)| [if index == 0 { "" } else { "," }, &self.item(&json)].concat());
        Response::Pieces(Box::new([head].into_iter().chain(items).chain(["]}\n".to_owned()])))
    }

    /// All that comes before the first item of a list.
    fn head(self, api_version: &str, kind: &str, version: &str, next: &str, with_columns: bool) -> String {
        let meta = format!("meta.k8s.io/{}", self.version);
        let (api_version, kind, suffix, items) = match self.table {
            Some(columns) => {
                let definitions = if with_columns { table::definitions(columns) } else { "null".into() };
                (meta.as_str(), "Table", "", format!(r#""columnDefinitions":{definitions},"rows""#))
            }
            None if self.shape == Shape::Whole => (api_version, kind, "List", r#""items""#.into()),
            None => (meta.as_str(), "PartialObjectMetadata", "List", r#""items""#.into()),
        };
        let next = if next.is_empty() { String::new() } else { format!(r#","continue":{}"#, Value::from(next)) };
        let version = Value::from(version);
        format!(
            r#"{{"kind":"{kind}{suffix}","apiVersion":"{api_version}","metadata":{{"resourceVersion":{version}{next}}},{items}:["#
        )
    }

    fn item(self, json: &str) -> String {
        if self.table.is_none() && self.shape == Shape::Whole {
            return json.to_owned();
        }
        let (object, version) = (tree(json), self.version);
        let shown = match self.shape {
            Shape::Whole => json.to_owned(),
            Shape::Nothing => "null".to_owned(),
            Shape::Metadata => format!(
                r#"{{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/{version}","metadata":{}}}"#,
                object["metadata"]
            ),
        };
        match self.table {
            None => shown,
            Some(columns) => {
                format!(r#"{{"cells":{},"object":{shown}}}"#, table::cells(columns, &object, Timestamp::now()))
            }
        }
    }
}
