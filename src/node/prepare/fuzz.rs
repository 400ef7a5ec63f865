//! Fuzz targets for the machine's `resolv.conf`, device declarations, and `$(NAME)` references.

use super::dns::resolv_conf;
use super::expand::{MAX_BYTES, expand};
use crate::model::Pod;
use crate::node::PodSettings;
use crate::node::devices::Declaration;
use crate::sys::fuzz::{Target, lines, seeds};

pub const SETTINGS: Target = Target {
    name: "node settings",
    run: settings,
    seeds: || {
        seeds(&[
            "nameserver 127.0.0.53\nnameserver ::2\nsearch a.example. b\noptions ndots:2 edns0\n",
            "name=a,path=/dev/tty*,usb=1a2b:3c4d",
        ])
    },
};

pub const REFERENCES: Target = Target { name: "references", run: references, seeds: || seeds(&["$(A)$$(A) $(B $()$"]) };

fn settings(input: &[u8]) {
    let pod = Pod::from_value(&serde_json::Map::new().into()).expect("an empty pod");
    let settings = PodSettings { resolv_conf: "resolv.conf".into(), ..PodSettings::default() };
    let made = resolv_conf(&pod, &settings, &|_| Ok(Some(input.to_vec()))).expect("any file will do").text;
    assert!(made.lines().filter(|line| line.starts_with("nameserver")).count() <= 3, "{made}");
    assert!(made.lines().all(|line| ["nameserver ", "search ", "options "].iter().any(|word| line.starts_with(word))));
    let _ = Declaration::parse(&String::from_utf8_lossy(input)).map(|declared| declared.describe());
}

fn references(input: &[u8]) {
    let [text] = lines(input);
    let lookup = |name: &str| (name == "A").then_some("$(A)");
    assert!(expand(&text, &lookup).map_or(true, |expanded| expanded.len() < MAX_BYTES));
    if let Ok(escaped) = expand(&text.replace('$', "$$"), &lookup) {
        assert_eq!(escaped, text, "doubling each `$` keeps any text");
    }
}
