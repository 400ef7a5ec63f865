//! Builds JSON values, and a record of their lines, from a parser's events. It limits their size and nesting.

use serde_json::Value;

use super::MAX_BYTES;
use super::strict::quote;
use crate::model::{MAP_WEIGHT, MAX_VALUES};

/// Below serde_json's 128, so that whatever is read here can be stored as text and read again.
pub const MAX_DEPTH: usize = 100;
pub const MAX_FAULTS: usize = 50;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub line: u32,
    pub message: String,
}

impl Fault {
    pub fn new(line: impl TryInto<u32>, message: impl Into<String>) -> Self {
        Self { line: line.try_into().unwrap_or(u32::MAX), message: message.into() }
    }
}

/// Where a value and its parts were written. A map's entry is at the line of its key.
#[derive(Clone, Debug, Default)]
pub struct Lines {
    pub line: u32,
    /// Empty for the item of a list.
    pub key: String,
    /// In the order written.
    pub children: Vec<Lines>,
}

impl Lines {
    /// Follows a path such as `spec.containers[0].resources.limits[example.com/gpu]` as far as it goes.
    pub fn find(&self, path: &str) -> u32 {
        let path = path.trim_start_matches(['.', '[', ']']);
        let entry = self.children.iter().rev().filter(|child| !child.key.is_empty()).filter_map(|child| {
            let rest = path.strip_prefix(child.key.as_str())?;
            (rest.is_empty() || rest.starts_with(['.', '[', ']'])).then_some((child, rest))
        });
        let item = || {
            let (index, rest) = path.split_once(']')?;
            Some((self.children.get(index.parse::<usize>().ok()?).filter(|child| child.key.is_empty())?, rest))
        };
        item().or_else(|| entry.min_by_key(|(_, rest)| rest.len())).map_or(self.line, |(child, rest)| child.find(rest))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Node {
    pub value: Value,
    pub lines: Lines,
}

#[derive(Default)]
pub struct Tree {
    pub documents: Vec<Node>,
    /// Keys given twice, of which the last was kept.
    pub repeated_keys: Vec<Fault>,
    /// The same keys, by their paths.
    pub repeated_paths: Vec<String>,
}

/// A list or map whose end has not come.
struct Open {
    node: Node,
    anchor: usize,
    key: Option<Key>,
    /// Keys that `<<` brought, which may be given again.
    merged: serde_json::Map<String, Value>,
}

struct Key {
    line: u32,
    /// `None` for the merge key, `<<`.
    name: Option<String>,
}

#[derive(Default)]
pub struct Builder {
    tree: Tree,
    open: Vec<Open>,
    /// Those of this document, in order of the parser's number for them.
    anchors: Vec<(usize, Node)>,
    /// Counting each copy that an anchor or alias makes.
    values: usize,
    bytes: u64,
    /// What those copies hold of `Lines`, which also has each key that a later one replaced.
    copied_lines: (usize, u64),
}

impl Builder {
    /// `empty` is an empty list or map. An `anchor` of zero is none.
    pub fn begin(&mut self, empty: Value, line: u32, anchor: usize) -> Result<(), Fault> {
        self.charge(&empty, self.open.len(), line)?;
        let node = Node { value: empty, lines: Lines { line, ..Lines::default() } };
        self.open.push(Open { node, anchor, key: None, merged: serde_json::Map::new() });
        Ok(())
    }

    pub fn end(&mut self) -> Result<(), Fault> {
        let Some(Open { mut node, anchor, .. }) = self.open.pop() else { return Ok(()) };
        node.lines.children.shrink_to_fit();
        node.value.as_array_mut().into_iter().for_each(Vec::shrink_to_fit);
        self.add(node, anchor)
    }

    pub fn scalar(&mut self, value: Value, line: u32, anchor: usize) -> Result<(), Fault> {
        self.charge_here(&value, line)?;
        self.add(Node { value, lines: Lines { line, ..Lines::default() } }, anchor)
    }

    /// An unquoted `<<`, which is special only as a key.
    pub fn merge_key(&mut self, line: u32) -> Result<(), Fault> {
        match self.open.last_mut() {
            Some(open) if open.node.value.is_object() && open.key.is_none() => {
                open.key = Some(Key { line, name: None })
            }
            _ => self.scalar("<<".into(), line, 0)?,
        }
        Ok(())
    }

    pub fn alias(&mut self, anchor: usize, line: u32) -> Result<(), Fault> {
        let Ok(at) = self.anchors.binary_search_by_key(&anchor, |(number, _)| *number) else {
            return Err(Fault::new(line, "an alias must follow the whole of its anchor's value, in the same document"));
        };
        // Charged first, so that a copy which is over the limit is never made.
        let anchors = std::mem::take(&mut self.anchors);
        self.count_lines(&anchors[at].1.lines);
        self.charge_here(&anchors[at].1.value, line)?;
        let mut node = anchors[at].1.clone();
        (self.anchors, node.lines.line) = (anchors, line);
        self.add(node, 0)
    }

    pub fn values(&self) -> usize {
        self.values
    }

    pub fn finish(self) -> Tree {
        self.tree
    }

    fn count_lines(&mut self, lines: &Lines) {
        self.copied_lines.0 += 1;
        self.copied_lines.1 += lines.key.len() as u64;
        lines.children.iter().for_each(|child| self.count_lines(child));
    }

    fn charge_here(&mut self, value: &Value, line: u32) -> Result<(), Fault> {
        if self.open.last().is_some_and(|open| open.node.value.is_array()) {
            return self.charge_item(value, self.open.len(), line);
        }
        self.charge(value, self.open.len(), line)
    }

    fn charge_item(&mut self, item: &Value, depth: usize, line: u32) -> Result<(), Fault> {
        self.values += if item.is_null() { MAP_WEIGHT - 1 } else { 0 };
        self.charge(item, depth, line)
    }

    fn charge(&mut self, value: &Value, depth: usize, line: u32) -> Result<(), Fault> {
        self.values += if value.is_object() { MAP_WEIGHT } else { 1 };
        self.bytes += value.as_str().map_or(0, str::len) as u64;
        if depth > MAX_DEPTH {
            return Err(Fault::new(line, format!("values are nested deeper than the limit of {MAX_DEPTH}")));
        }
        if self.values.max(self.copied_lines.0) > MAX_VALUES || self.bytes.max(self.copied_lines.1) > MAX_BYTES {
            let limit = format!("{MAX_VALUES} values or {MAX_BYTES} bytes");
            return Err(Fault::new(
                line,
                format!("with aliases expanded, the file is over the limit of {limit}. Split it."),
            ));
        }
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.charge_item(item, depth + 1, line)),
            Value::Object(map) => map.iter().try_for_each(|(key, item)| {
                self.values += 1;
                self.bytes += key.len() as u64;
                self.charge(item, depth + 1, line)
            }),
            _ => Ok(()),
        }
    }

    fn add(&mut self, node: Node, anchor: usize) -> Result<(), Fault> {
        if anchor != 0 {
            self.count_lines(&node.lines);
            self.charge(&node.value, 0, node.lines.line)?;
            let at = self.anchors.partition_point(|(number, _)| *number < anchor);
            self.anchors.insert(at, (anchor, node.clone()));
        }
        let is_top = self.open.len() == 1;
        let Some(open) = self.open.last_mut() else {
            self.anchors.clear();
            self.tree.documents.extend((!node.value.is_null()).then_some(node));
            return Ok(());
        };
        if let Value::Array(items) = &mut open.node.value {
            items.push(node.value);
            open.node.lines.children.push(node.lines);
            return Ok(());
        }
        match open.key.take() {
            None => open.key = Some(Key { line: node.lines.line, name: Some(key_name(node)?) }),
            Some(Key { line, name: None }) => open.merge(node, line, true)?,
            Some(Key { line, name: Some(key) }) => {
                let repeated = open.merged.remove(&key).is_none() && open.node.value.get(&key).is_some();
                let is_told = repeated && self.tree.repeated_keys.len() < MAX_FAULTS;
                let told_key = is_told.then(|| key.clone());
                if is_told {
                    self.tree.repeated_keys.push(open.repetition(&key, line, is_top));
                }
                open.node.value[&key] = node.value;
                open.node.lines.children.push(Lines { line, key, ..node.lines });
                self.tree.repeated_paths.extend(told_key.map(|key| path_to(&self.open, &key)));
            }
        }
        Ok(())
    }
}

impl Open {
    fn repetition(&self, key: &str, line: u32, is_top: bool) -> Fault {
        let earlier = self.node.lines.children.iter().rfind(|child| child.key == key).map_or(line, |child| child.line);
        let remedy = if is_top { "Is a `---` line missing between two objects?" } else { "Remove one." };
        let key = quote(key);
        Fault::new(line, format!("the key {key} is on lines {earlier} and {line}, and only the last counts. {remedy}"))
    }

    /// Unlike the YAML standard, and like Kubernetes, a merge overrides the keys written before it.
    fn merge(&mut self, source: Node, line: u32, may_be_list: bool) -> Result<(), Fault> {
        match source.value {
            Value::Object(map) => {
                for (key, value) in map {
                    self.node.value[&key] = value;
                    self.merged.insert(key, Value::Null);
                }
                self.node.lines.children.extend(source.lines.children);
                Ok(())
            }
            Value::Array(maps) if may_be_list => {
                let mut last_first = maps.into_iter().zip(source.lines.children).rev();
                last_first.try_for_each(|(value, lines)| self.merge(Node { value, lines }, line, false))
            }
            _ => Err(Fault::new(line, "the value of `<<` must be a map or a list of maps")),
        }
    }
}

/// Such as `spec.containers[0].name`, for a key of the innermost open map.
fn path_to(open: &[Open], key: &str) -> String {
    let steps = open.iter().map(|open| match (&open.node.value, &open.key) {
        (Value::Array(items), _) => format!("[{}]", items.len()),
        (_, Some(outer)) => format!(".{:.400}", outer.name.as_deref().unwrap_or("<<")),
        (_, None) => format!(".{key:.400}"),
    });
    let path: String = steps.collect();
    path.strip_prefix('.').unwrap_or(&path).to_owned()
}

fn key_name(node: Node) -> Result<String, Fault> {
    let message = match node.value {
        Value::String(name) => return Ok(name),
        Value::Bool(_) | Value::Number(_) => return Ok(node.value.to_string()),
        Value::Null => "a key is empty or null. Put it in quotes.",
        _ => "a key is a list or map. If this is a template such as `{{ name }}`, fill it in or put it in quotes.",
    };
    Err(Fault::new(node.lines.line, message))
}
