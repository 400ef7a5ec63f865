//! Fuzz targets for what a client sends to the store: objects, protobuf, patches and selectors.

use std::sync::LazyLock;

use serde_json::Value;

use super::plan::{self, Origin, Request};
use super::state::{self, Entry, State, Transition};
use super::{Kind, Options, PatchType, Settings, Write, select, tree};
use crate::api::{Address, NAMESPACES, PODS, Selector};
use crate::manifest::{self, Checked};
use crate::model::fields::{Shape, Struct, Type};
use crate::model::fuzz::samples;
use crate::model::{self, LabelSelector, Object, Pod, StringMap, decode_base64, protobuf};
use crate::sys::fuzz::{Target, lines, seeds};

pub const OBJECT: Target = Target {
    name: "object",
    run: object,
    seeds: || {
        (0..).zip(&*SAMPLES).map(|(number, _)| [&[number][..], b"\x01\x00\x00\x80\x00\x01a\n"].concat()).collect()
    },
};

pub const PROTOBUF: Target = Target {
    name: "protobuf",
    run: protobuf_body,
    seeds: || {
        let bodies = include_str!("../../tests/fixtures/protobuf.txt").lines().skip(2).step_by(3);
        bodies.filter_map(decode_base64).collect()
    },
};

pub const PATCH: Target = Target {
    name: "patch",
    run: patch,
    seeds: || PATCHES.map(|(number, text)| [&[number], text.as_bytes()].concat()).into(),
};

pub const SELECTOR: Target = Target {
    name: "selector",
    run: selector,
    seeds: || {
        seeds(&[
            "app=web,a/b!=c,tier in (db, ),x notin (y),k,!j,n>1,m<2\nspec.nodeName=n,metadata.name!=a\\,b\nMSBhL2I",
            "app==web\nstatus.phase==Pending,spec.hostNetwork=false",
        ])
    },
};

/// Each with the number of the sample that it fits.
const PATCHES: [(u8, &str); 5] = [
    (
        0,
        r#"[{"op":"add","path":"/metadata/labels","value":{"a/b":"c"}},{"op":"test","path":"/kind","value":"Pod"},
        {"op":"copy","from":"/metadata/labels/a~1b","path":"/metadata/labels/d"}]"#,
    ),
    (
        0,
        r#"[{"op":"move","from":"/spec/containers/0","path":"/spec/containers/-"},
        {"op":"replace","path":"/spec/containers/0/image","value":"j"},{"op":"remove","path":"/spec/volumes/0"}]"#,
    ),
    (
        0,
        r#"{"metadata":{"$deleteFromPrimitiveList/finalizers":["a"]},"spec":{"volumes":[{"$patch":"replace"}]},
        "status":{"conditions":[{"type":"Ready","status":"True"}]}}"#,
    ),
    (
        4,
        r#"{"metadata":{"labels":{"a":null,"b":"c"},"finalizers":["a/b"]},
        "spec":{"replicas":3,"strategy":{"$retainKeys":["type"],"type":"Recreate"}}}"#,
    ),
    (
        4,
        r#"{"spec":{"template":{"spec":{"$setElementOrder/containers":[{"name":"x"},{"name":"web"}],"containers":
        [{"name":"x","image":"x"},{"name":"web","ports":[{"containerPort":80,"$patch":"delete"}]}]}}}}"#,
    ),
];

/// Values at the edges of what validation and arithmetic allow.
const NUMBERS: [i64; 12] = [0, 1, -1, 2, 100, 101, 511, 30_000, 65_535, 65_536, i64::MAX, i64::MIN];

static SAMPLES: LazyLock<Vec<Value>> =
    LazyLock::new(|| samples().iter().flat_map(|text| manifest::values(text.as_bytes()).expect("a sample")).collect());

/// A store with no disk, and the one namespace `default`.
struct Bench(State);

impl Bench {
    fn new() -> Self {
        let mut bench = Self(State::new(0));
        bench.write(&NAMESPACES.all(), Write::Create(&tree::texts(&[("metadata.name", "default")])));
        bench
    }

    fn create(&mut self, object: &Value) -> Option<(Address, Value)> {
        let kind = Kind::named(tree::text(object, "apiVersion"), tree::text(object, "kind"))?;
        let namespace = if kind.namespaced { "default" } else { "" };
        let stored = self.write(&kind.resource.within(namespace), Write::Create(object))?;
        Some((kind.resource.named(namespace, tree::text(&stored, "metadata.name")), stored))
    }

    /// Gives the object as it was stored, having checked that all who read the store can read it.
    fn write(&mut self, at: &Address, write: Write) -> Option<Value> {
        let request = Request { at, write, options: Options::default(), origin: Origin::Client };
        let mut plan = plan::make(&self.0, &Settings::default(), &request).ok()?;
        let (kind, version) = (plan.kind, self.0.version + 1);
        let json = state::stamp(&mut plan.after, version);
        Object::from_json(json.clone()).expect("a stored object can be loaded");
        assert_is_normal(&plan.after);
        if let Some(spec) = model::pod_spec_path(kind.resource.kind) {
            let template = spec.trim_end_matches("spec").split_terminator('.').fold(&plan.after, |at, name| &at[name]);
            let pod = Pod::from_value(template).unwrap_or_else(|error| panic!("{error}: {json}"));
            let spec = &pod.spec;
            let _ = (spec.qos(), spec.container_totals(|resources| &resources.limits), spec.host_ports().count());
        }
        let (released, held) = (state::holdings(kind, &plan.before), state::holdings(kind, &plan.after));
        let entry = Entry { json, stored_status: None, on_disk: false, version };
        self.0.put(Transition { kind, key: plan.key, entry, removes: plan.removes, released, held });
        self.0.version = version;
        Some(plan.after)
    }
}

#[track_caller]
fn assert_is_normal(object: &Value) {
    let mut again = object.clone();
    assert_eq!(manifest::check_fields(&mut again), Checked::default(), "every field is known and typed: {object}");
    assert_eq!(again, *object, "normalising again changes nothing");
}

fn sample(script: &mut &[u8]) -> &'static Value {
    &SAMPLES[next(script) % SAMPLES.len()]
}

fn next(script: &mut &[u8]) -> usize {
    script.split_off_first().map_or(0, |byte| usize::from(*byte))
}

/// Mutated text seldom gets past the check of names and types. So here the bytes steer edits of a valid object through
/// the field table, and every input reaches the defaults and the rules.
fn object(mut script: &[u8]) {
    let original = sample(&mut script);
    let (mut edited, fields) = (original.clone(), Struct::of(original).expect("a sample's kind"));
    while !script.is_empty() {
        edit(&mut edited, Type::Struct(fields), &mut script);
    }
    let mut bench = Bench::new();
    if let Some((at, _)) = bench.create(&edited) {
        bench.write(&at, Write::Delete(&Value::Null));
    }
    let mut bench = Bench::new();
    let Some((at, _)) = bench.create(original) else { return };
    bench.write(&at.clone().sub("status"), Write::Replace(&edited));
    bench.write(&at, Write::Patch(PatchType::Merge, &edited));
}

fn edit(value: &mut Value, wanted: Type, script: &mut &[u8]) {
    let choice = next(script);
    let number = NUMBERS[choice / 2 % NUMBERS.len()];
    *value = match wanted {
        _ if choice == 255 => Value::Null,
        Type::Struct(fields) => {
            let Some(field) = fields.fields().get(choice % fields.fields().len().max(1)) else { return };
            let mut place = tree::child(value, field.name());
            if field.shape == Shape::Map {
                place = tree::child(place, &text(script));
            } else if field.shape == Shape::List {
                if !place.is_array() {
                    *place = Value::Array(Vec::new());
                }
                let items = place.as_array_mut().expect("a list");
                let index = next(script) % (items.len() + 2);
                if index >= items.len() {
                    let copy = items.first().filter(|_| index > items.len()).cloned();
                    items.push(copy.unwrap_or_default());
                }
                let last = items.len() - 1;
                place = &mut items[index.min(last)];
            }
            return edit(place, field.element, script);
        }
        Type::Bool => (choice % 2 == 1).into(),
        Type::Int64 => number.into(),
        Type::IntOrString if choice % 2 == 1 => text(script).into(),
        Type::Int32 | Type::IntOrString => number.clamp(i32::MIN.into(), i32::MAX.into()).into(),
        Type::Time | Type::MicroTime => ["2025-01-31T12:00:00Z", "9999-12-31T23:59:59Z"][choice % 2].into(),
        Type::Any => tree::parse(&text(script)),
        Type::Bytes | Type::Quantity | Type::String => text(script).into(),
    };
}

fn text(script: &mut &[u8]) -> String {
    let end = script.iter().position(|byte| *byte == b'\n').unwrap_or(script.len());
    let text = String::from_utf8_lossy(&script[..end]).into_owned();
    *script = script.get(end + 1..).unwrap_or_default();
    text
}

fn protobuf_body(input: &[u8]) {
    let Ok(object) = protobuf::decode(input) else { return };
    serde_json::from_str::<Value>(&object.to_string()).expect("what was read can be stored and loaded");
    if object["kind"] != "DeleteOptions" {
        let Checked { unknown, wrong } = manifest::check_fields(&mut object.clone());
        assert!(unknown.is_empty(), "{unknown:?}");
        // The wire holds a quantity as any text.
        assert!(wrong.as_ref().is_none_or(|why| why.contains("expected a quantity")), "{wrong:?}");
    }
    Bench::new().create(&object);
}

fn patch(mut input: &[u8]) {
    let original = sample(&mut input);
    let Ok((patch, _)) = manifest::request_body(input, true) else { return };
    let mut bench = Bench::new();
    let Some((at, stored)) = bench.create(original) else { return };
    for kind in [PatchType::Json, PatchType::Merge, PatchType::Strategic] {
        let mut once = stored.clone();
        if kind.apply(&mut once, &patch).is_err() {
            continue;
        }
        serde_json::from_str::<Value>(&once.to_string()).expect("no patch nests deeper than can be loaded");
        if kind == PatchType::Merge {
            let mut twice = once.clone();
            assert!(kind.apply(&mut twice, &patch).is_ok() && twice == once, "a merge patch is idempotent");
        }
        let part = ["", "", "status", "scale", "ephemeralcontainers"][input.len() % 5];
        bench.write(&at.clone().sub(part), Write::Patch(kind, &patch));
    }
}

fn selector(input: &[u8]) {
    let [labels, fields, token] = lines(input);
    if let Ok(selector) = LabelSelector::parse(&labels) {
        let again = LabelSelector::parse(&selector.to_string()).expect("what is printed can be read");
        let mut mentioned = selector.match_labels.clone();
        for rule in &selector.match_expressions {
            mentioned.insert(rule.key.clone(), rule.values.last().cloned().unwrap_or_default());
        }
        for labels in [&StringMap::new(), &selector.match_labels, &mentioned] {
            assert_eq!(again.matches(labels), selector.matches(labels), "printing keeps the meaning");
        }
    }
    let filter = |selector: &Selector| select::Filter::new(&PODS.all(), selector);
    if let Ok(filter) = filter(&Selector { labels, fields: fields.clone() }) {
        filter.matches("a/b", r#"{"metadata":{"labels":{"app":"web","n":"2"}},"spec":{"hostNetwork":true}}"#);
        let _ = select::page(&State::new(1), &filter, 1, &token);
    }
    if let Ok(filter) = filter(&Selector::field("metadata.name", &fields)) {
        assert!(filter.matches(&state::key("a", &fields), "{}"), "an escaped value matches itself");
    }
}
