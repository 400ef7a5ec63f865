//! A place in an object, which may be absent, and the ways to find fault with it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Write;

use serde_json::Value;

use super::FieldError;
use super::names::Format;
use crate::model::Quantity;
use crate::model::defaults::visit;

const MAX_ERRORS: usize = 100;

/// Borrows its parent, so that a path costs nothing until an error needs it.
#[derive(Clone, Copy)]
pub struct At<'a> {
    pub value: &'a Value,
    parent: Option<&'a At<'a>>,
    step: Step<'a>,
    errors: &'a RefCell<Vec<FieldError>>,
}

#[derive(Clone, Copy)]
enum Step<'a> {
    Field(&'a str),
    Key(&'a str),
    Index(usize),
}

pub type Seen = BTreeSet<String>;

impl<'a> At<'a> {
    pub fn root(value: &'a Value, errors: &'a RefCell<Vec<FieldError>>) -> Self {
        Self { value, parent: None, step: Step::Field(""), errors }
    }

    fn child<'b>(&'b self, step: Step<'b>, value: &'b Value) -> At<'b> {
        At { value, parent: Some(self), step, errors: self.errors }
    }

    fn lookup(&self, path: &str) -> &'a Value {
        path.split('.').fold(self.value, |value, name| &value[name])
    }

    /// Here and below, `path` is field names joined by dots.
    #[inline(never)]
    pub fn get<'b>(&'b self, path: &'b str) -> At<'b> {
        self.child(Step::Field(path), self.lookup(path))
    }

    /// The entry of a map.
    pub fn key<'b>(&'b self, key: &'b str) -> At<'b> {
        self.child(Step::Key(key), &self.value[key])
    }

    pub fn item(&self, index: usize) -> At<'_> {
        self.child(Step::Index(index), &self.value[index])
    }

    /// Another value under this path, for where the API server reports a field somewhere other than it is.
    pub fn holding<'b>(&'b self, value: &'b Value) -> At<'b> {
        At { value, ..*self }
    }

    /// The field `path`, reported as `name`.
    pub fn renamed<'b>(&'b self, path: &str, name: &'b str) -> At<'b> {
        self.child(Step::Field(name), self.lookup(path))
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn has(&self, path: &str) -> bool {
        !self.lookup(path).is_null()
    }

    /// How many of these fields, separated by spaces, are set.
    pub fn count(&self, names: &str) -> usize {
        names.split(' ').filter(|name| self.has(name)).count()
    }

    pub fn is_true(&self, path: &str) -> bool {
        *self.lookup(path) == true
    }

    pub fn str(&self) -> &'a str {
        self.value.as_str().unwrap_or("")
    }

    pub fn text(&self, path: &str) -> &'a str {
        self.lookup(path).as_str().unwrap_or("")
    }

    pub fn int(&self) -> i64 {
        self.value.as_i64().unwrap_or(0)
    }

    pub fn list(&self) -> &'a [Value] {
        self.value.as_array().map_or(&[], Vec::as_slice)
    }

    /// Runs `rules` on each item of the list at `path`.
    pub fn each(&self, path: &str, rules: &mut dyn FnMut(&At)) {
        let list = self.get(path);
        (0..list.list().len()).for_each(|index| rules(&list.item(index)));
    }

    /// Runs `rules` on each key and entry of this map.
    pub fn entries(&self, rules: &mut dyn FnMut(&str, &At)) {
        for (key, value) in self.value.as_object().into_iter().flatten() {
            rules(key, &self.child(Step::Key(key), value));
        }
    }

    /// Runs `rules` on the field at `path` if it is set.
    pub fn given(&self, path: &str, rules: &mut dyn FnMut(&At)) {
        let field = self.get(path);
        if field.is_set() {
            rules(&field);
        }
    }

    fn write_path(&self, out: &mut String) {
        self.parent.inspect(|parent| parent.write_path(out));
        let _ = match self.step {
            Step::Field(name) if out.is_empty() || name.is_empty() => write!(out, "{name}"),
            Step::Field(name) => write!(out, ".{name}"),
            Step::Key(key) => write!(out, "[{key:.400}]"),
            Step::Index(index) => write!(out, "[{index}]"),
        };
    }

    #[cold]
    fn fail(&self, kind: &str, shows_value: bool, why: &str) {
        let mut error = FieldError { field: String::new(), message: kind.into() };
        self.write_path(&mut error.field);
        if shows_value && !matches!(self.value, Value::Null | Value::Array(_) | Value::Object(_)) {
            let _ = write!(error.message, ": {:.100}", self.value.to_string());
        }
        if !why.is_empty() {
            error.message.extend([": ", why]);
        }
        let mut errors = self.errors.borrow_mut();
        if errors.len() < MAX_ERRORS && !errors.contains(&error) {
            errors.push(error);
        }
    }

    /// How many errors the whole object has so far.
    pub fn errors(&self) -> usize {
        self.errors.borrow().len()
    }

    pub fn missing(&self, why: &str) {
        self.fail("Required value", false, why);
    }

    pub fn invalid(&self, why: &str) {
        self.fail("Invalid value", true, why);
    }

    pub fn forbidden(&self, why: &str) {
        self.fail("Forbidden", false, why);
    }

    pub fn duplicate(&self) {
        self.fail("Duplicate value", true, "");
    }

    pub fn not_found(&self, why: &str) {
        self.fail("Not found", true, why);
    }

    pub fn too_long(&self, limit: usize) {
        self.fail("Too long", false, &format!("the limit is {limit} bytes"));
    }

    /// The list or map may have at most this many items. Returns whether it does.
    pub fn at_most(&self, limit: usize) -> bool {
        let fits = self.value.as_object().map_or(self.list().len(), |map| map.len()) <= limit;
        if !fits {
            self.fail("Too many", false, &format!("the limit is {limit} items"));
        }
        fits
    }

    pub fn max_length(&self, limit: usize) {
        if self.str().len() > limit {
            self.too_long(limit);
        }
    }

    /// Those of these fields, separated by spaces, that are set must not be negative.
    pub fn not_negative(&self, names: &str) {
        names.split(' ').for_each(|name| self.get(name).between(0, i64::MAX));
    }

    /// Whether the field differs from the same one of `old`.
    pub fn changed(&self, old: &At, path: &str) -> bool {
        !is_same(self.lookup(path), old.lookup(path), false)
    }

    /// Each of these fields, separated by spaces, must be as in `old`.
    pub fn immutable(&self, old: &At, names: &str) {
        for name in names.split(' ').filter(|name| self.changed(old, name)) {
            self.get(name).invalid("field is immutable");
        }
    }

    /// Whether this differs from `old` other than at these paths, which are as `without` takes them.
    pub fn changed_beyond(&self, old: &At, paths: &str) -> bool {
        !is_same(&self.without(paths), &old.without(paths), false)
    }

    /// A copy without the fields at these paths, which are separated by spaces and as `visit` takes them.
    pub fn without(&self, paths: &str) -> Value {
        let mut copy = self.value.clone();
        for path in paths.split(' ') {
            let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
            visit(&mut copy, parent, &mut |map| _ = map.remove(name));
        }
        copy
    }

    /// Returns whether there is a value other than empty text.
    pub fn required(&self) -> bool {
        let is_given = self.is_set() && self.value != "";
        if !is_given {
            self.missing("");
        }
        is_given
    }

    /// `required` for each of these fields, separated by spaces.
    pub fn require(&self, names: &str) {
        for name in names.split(' ') {
            self.get(name).required();
        }
    }

    /// Forbids each of these fields, separated by spaces.
    pub fn forbid(&self, names: &str, why: &str) {
        names.split(' ').for_each(|name| self.given(name, &mut |field| field.forbidden(why)));
    }

    /// Absence counts as empty text.
    pub fn must_be(&self, format: Format) -> bool {
        self.text_must_be(self.str(), format)
    }

    /// For a map's key, or a part of the value.
    pub fn text_must_be(&self, text: &str, format: Format) -> bool {
        format(text).map_err(|why| self.holding(&text.into()).invalid(why)).is_ok()
    }

    pub fn required_as(&self, format: Format) -> bool {
        self.required() && self.must_be(format)
    }

    pub fn optional_as(&self, format: Format) {
        if self.is_set() {
            self.must_be(format);
        }
    }

    /// If set, it must be one of these words, separated by spaces.
    pub fn one_of(&self, choices: &str) -> bool {
        let is_known = !self.is_set() || choices.split(' ').any(|choice| choice == self.str());
        if !is_known {
            self.fail("Unsupported value", true, &format!("use one of {}", choices.trim().replace(' ', ", ")));
        }
        is_known
    }

    pub fn required_one_of(&self, choices: &str) -> bool {
        self.required() && self.one_of(choices)
    }

    /// If set, it must be within these bounds.
    pub fn between(&self, low: i64, high: i64) {
        if self.is_set() && !(low..=high).contains(&self.int()) {
            self.invalid(&if high == i64::MAX {
                format!("must be at least {low}")
            } else {
                format!("must be from {low} to {high}")
            });
        }
    }

    /// Like `between`, with absence counting as zero.
    pub fn number_between(&self, low: i64, high: i64) {
        self.holding(&self.int().into()).between(low, high);
    }

    pub fn unique(&self, seen: &mut Seen) -> bool {
        let is_new = seen.insert(self.str().into());
        if !is_new {
            self.duplicate();
        }
        is_new
    }

    /// Exactly one of these fields must be set. Runs `rules` on the first that is, with its name.
    pub fn exactly_one(&self, names: &str, rules: &mut dyn FnMut(&str, &At)) {
        let mut given = names.split(' ').filter(|name| self.has(name));
        match given.next() {
            None => self.missing(&format!("give one of {}", names.replace(' ', ", "))),
            Some(first) => {
                rules(first, &self.get(first));
                given.for_each(|other| self.get(other).forbidden(&format!("cannot be given along with {first}")));
            }
        }
    }
}

/// Equality, but amounts compare by size, so that `1Ki` is `1024`.
fn is_same(a: &Value, b: &Value, is_amount: bool) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_same(a, b, false)),
        (Value::Object(a), Value::Object(b)) => {
            let holds_amounts = |key: &str| matches!(key, "limits" | "requests" | "overhead" | "sizeLimit" | "divisor");
            a.len() == b.len()
                && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| is_same(a, b, is_amount || holds_amounts(key))))
        }
        _ => a == b || (is_amount && Quantity::from_value(a).is_some_and(|a| Some(a) == Quantity::from_value(b))),
    }
}
