//! Guesses what the writer of an unknown field or kind meant.

use super::strict::quote;
use crate::model::fields::{Kind, Shape, Struct, Type};

/// How many levels below an enclosing struct a misplaced field is looked for.
const SEARCH_DEPTH: usize = 4;

/// Says how to mend the field `name` at `path`, which is inside each of `enclosing`.
pub fn unknown_field(name: &str, path: &str, enclosing: &[(Struct, usize)]) -> String {
    let Some((here, _)) = enclosing.last() else { return String::new() };
    let names = || here.fields().iter().map(|field| field.name());
    match (nearest(name, &mut names()), home(name, path, enclosing)) {
        (Some(near), Some(home)) => format!("Did you mean {near:?}, or does it belong {home}?"),
        (Some(near), None) => format!("Did you mean {near:?}?"),
        (None, Some(home)) => format!("It belongs {home}."),
        (None, None) if here.fields().len() <= 8 => {
            format!("The fields here are {}.", Vec::from_iter(names()).join(", "))
        }
        (None, None) => {
            format!("The nearest valid name is {:?}.", names().min_by_key(|known| distance(name, known)).unwrap_or(""))
        }
    }
}

/// The place with a field of this name that is the fewest steps up and down from `path`.
fn home(name: &str, path: &str, enclosing: &[(Struct, usize)]) -> Option<String> {
    (1..=enclosing.len() + SEARCH_DEPTH).find_map(|steps| {
        enclosing.iter().rev().zip((0..=steps).rev()).find_map(|(&(fields, length), down)| {
            let below = search(fields, name, Some(down).filter(|down| *down <= SEARCH_DEPTH)?)?;
            Some(match format!("{}{below}", path.get(..length)?).trim_start_matches('.') {
                "" => "at the top level".into(),
                place => format!("under {place}"),
            })
        })
    })
}

/// The path to a struct exactly `depth` levels down that has the field.
fn search(fields: Struct, name: &str, depth: usize) -> Option<String> {
    let Some(deeper) = depth.checked_sub(1) else { return fields.field(name).map(|_| String::new()) };
    let written_by_people = fields.fields().iter().filter(|field| !matches!(field.name(), "status" | "managedFields"));
    written_by_people.into_iter().find_map(|field| {
        let Type::Struct(inner) = field.element else { return None };
        let rest = search(inner, name, deeper)?;
        Some(format!(".{}{}{rest}", field.name(), if field.shape == Shape::List { "[]" } else { "" }))
    })
}

/// Why Kubernetes would not know this kind, and the field at fault. `None` if it may be a custom resource.
pub fn unserved_kind(api_version: &str, name: &str) -> Option<(&'static str, String)> {
    let group = |api_version: &'_ str| api_version.rsplit_once('/').map_or("", |(group, _)| group).to_owned();
    let own = group(api_version);
    // A custom resource's group always has a dot.
    let may_be_custom = own.contains('.') && !Kind::all().any(|kind| group(kind.api_version) == own);
    if may_be_custom || Kind::find(api_version, name).is_some() {
        return None;
    }
    let unserved = format!("Kubernetes 1.34 has no kind {} in {}", quote(name), quote(api_version));
    if let Some(kind) = Kind::all().filter(|kind| kind.name == name).last() {
        return Some(("apiVersion", format!("{unserved}. Use apiVersion {}.", kind.api_version)));
    }
    Some(match nearest(name, &mut Kind::all().map(|kind| kind.name)) {
        Some(near) => ("kind", format!("{unserved}. Did you mean {near:?}?")),
        None => ("kind", unserved),
    })
}

/// The candidate that `name` could be a slip for.
pub fn nearest<'a>(name: &str, candidates: &mut dyn Iterator<Item = &'a str>) -> Option<&'a str> {
    let (edits, best) = candidates.map(|known| (distance(name, known), known)).min_by_key(|(edits, _)| *edits)?;
    (edits <= name.len().min(best.len()).div_ceil(3)).then_some(best)
}

/// Insertions, deletions, changes and swaps of neighbours, ignoring case, over the first 64 bytes.
fn distance(a: &str, b: &str) -> usize {
    let [a, b] = [a, b].map(|text| Vec::from_iter(text.bytes().take(64).map(|byte| byte.to_ascii_lowercase())));
    let mut edits = [[0u8; 65]; 65];
    for (i, row) in (0..=a.len()).zip(0..) {
        for (j, column) in (0..=b.len()).zip(0..) {
            edits[i][j] = if i == 0 || j == 0 {
                row + column
            } else if i > 1 && j > 1 && a[i - 1] != b[j - 1] && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1] {
                edits[i - 2][j - 2] + 1
            } else {
                (edits[i - 1][j - 1] + u8::from(a[i - 1] != b[j - 1])).min(edits[i - 1][j] + 1).min(edits[i][j - 1] + 1)
            };
        }
    }
    edits[a.len()][b.len()].into()
}
