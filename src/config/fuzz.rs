//! The fuzz target for manifests: text to objects, through defaults, validation and the typed views.

use super::static_pod::{self, Item, Origin};
use crate::manifest;
use crate::model::fuzz::samples;
use crate::sys::fuzz::{Target, seeds};

pub const MANIFEST: Target = Target { name: "manifest", run, seeds: || [seeds(&samples()), seeds(&SYNTAX)].concat() };

const SYNTAX: [&[u8]; 5] = [
    b"%YAML 1.1\n---\napiVersion: v1\nkind: List\nitems:\n- &a\n  apiVersion: v1\n  kind: ConfigMap\n  \
      metadata: {name: a}\n  data:\n    k: |-\n      text\n    l: >\n      a\n      b\n- <<: [*a]\n  metadata: {name: b}\n...\n",
    b"a: [0x1f, 0o7, 1_0, -1.5e3, ~, yes, !!binary aGk=, !!float 1, 'it''s', \"\\u00e9\\'\n x\",\n\t-]#c\n? b\n: c\na: 1\n",
    br#"{"apiVersion":"v1","kind":"Secret","metadata":{"name":"s"},"stringData":{"a":"\n"},"data":{"b":"aGk="}} {"a":1.0}"#,
    b"apiVersion: v1\r\nkind: Pod\r\nmetadata:\r\n  name: p\r\nspec:\r\n  containers:\r\n  - name: c\r\n    imag: host\r\n",
    b"\xff\xfea\0:\0 \x001\0",
];

fn run(input: &[u8]) {
    let origin = Origin {
        shown: "f",
        node_name: "n",
        is_file: !input.len().is_multiple_of(4),
        has_store: true,
        ..Origin::default()
    };
    for item in static_pod::read(&origin, input).map(|contents| contents.items).unwrap_or_default() {
        let json = match &item {
            Item::Pod(pod) => pod.json(),
            Item::Object(object) => object.json(),
        };
        let again = manifest::read("f", json.as_bytes());
        assert_eq!(again.problems, [], "an accepted object is a sound manifest: {json}");
    }
    for value in manifest::values(input).unwrap_or_default().into_iter().filter(|value| value.is_object()) {
        let json = value.to_string();
        serde_json::from_str::<serde_json::Value>(&json).expect("what was read can be stored and loaded");
        manifest::request_body(json.as_bytes(), true).expect("what was read can be sent to the API");
    }
}
