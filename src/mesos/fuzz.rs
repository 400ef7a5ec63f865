//! The fuzz target for an event stream from Mesos.

use super::resources::{ANY_ROLE, Resources, Size};
use super::wire;
use super::wire::recordio::Decoder;
use crate::model::items;
use crate::sys::fuzz::{Target, pieces};

pub const RECORDIO: Target =
    Target { name: "recordio", run, seeds: || EVENTS.map(|event| framed(event.as_bytes())).into() };

const EVENTS: [&str; 2] = [
    r#"{"type":"HEARTBEAT"}"#,
    r#"{"type":"OFFERS","offers":{"offers":[{"resources":[{"name":"cpus","scalar":{"value":1.5}},
        {"name":"ports","ranges":{"range":[{"begin":1,"end":"9"}]}}]}]}}"#,
];

fn framed(record: &[u8]) -> Vec<u8> {
    [format!("{}\n", record.len()).as_bytes(), record].concat()
}

/// The records, and whether the stream broke after them.
fn records(pieces: &[&[u8]]) -> (Vec<Vec<u8>>, bool) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    for mut piece in pieces.iter().copied() {
        while let Some(record) = decoder.decode(&mut piece).transpose() {
            let Ok(record) = record else { return (records, true) };
            records.push(record);
        }
    }
    (records, false)
}

fn run(input: &[u8]) {
    let whole = records(&[input]);
    assert_eq!(records(&pieces(input)), whole, "the records do not depend on how the bytes arrive");
    if !input.is_empty() {
        assert_eq!(records(&[&framed(input)]), (vec![input.to_vec()], false), "any bytes can be a record");
    }
    let _ = wire::parse_duration(&String::from_utf8_lossy(input));
    for event in whole.0.iter().filter_map(|record| serde_json::from_slice(record).ok()) {
        for offer in items(&wire::open(&event).1["offers"]) {
            let (mut offered, roles) = (Resources::read(&offer["resources"]), [ANY_ROLE.to_owned()]);
            if let Ok(mut taken) = offered.take(Size { cpus: 100, mem: 0 }, &roles) {
                offered.take_port(0, &roles, &mut taken);
                assert_eq!(Resources::read(&taken.to_value()).size().cpus, 100);
            }
        }
    }
}
