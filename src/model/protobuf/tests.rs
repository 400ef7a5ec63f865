//! The decoder, against bodies recorded from the real kubectl and API server, and against damaged ones.

use serde_json::json;

use super::*;
use crate::manifest::check_fields;
use crate::model::decode_base64;

/// The source, the body and its JSON.
fn samples() -> Vec<(&'static str, Vec<u8>, Value)> {
    let lines = Vec::from_iter(include_str!("../../../tests/fixtures/protobuf.txt").lines().skip(1));
    let sample = |rows: &[&'static str]| (rows[0], decode_base64(rows[1]).unwrap(), rows[2].parse().unwrap());
    lines.chunks(3).map(sample).collect()
}

/// A length-delimited field.
fn part(number: u8, bytes: &[u8]) -> Vec<u8> {
    let (mut out, mut length) = (vec![number << 3 | 2], bytes.len());
    while length >= 0x80 {
        out.push(length.to_le_bytes()[0] | 0x80);
        length >>= 7;
    }
    [&out, &length.to_le_bytes()[..1], bytes].concat()
}

fn body(api_version: &str, kind: &str, raw: &[u8]) -> Vec<u8> {
    let names = [part(1, api_version.as_bytes()), part(2, kind.as_bytes())].concat();
    [b"k8s\0".into(), part(1, &names), part(2, raw)].concat()
}

#[test]
fn real_bodies_mean_what_their_json_does() {
    let samples = samples();
    for (source, body, mut want) in samples.clone() {
        assert_eq!(check_fields(&mut want), Default::default(), "{source}");
        let mut got = decode(&body).unwrap();
        if got["kind"] == "TokenRequest" {
            got.as_object_mut().unwrap().remove("status");
        }
        assert_eq!(got, want, "{source}");
    }
    for kind in &crate::store::KINDS {
        assert!(samples.iter().any(|(_, _, object)| object["kind"] == kind.resource.kind), "{}", kind.resource.kind);
    }
}

#[test]
fn the_bodies_of_deletions_evictions_and_bindings_are_read() {
    let options = [vec![1 << 3, 0], part(2, &part(1, b"u")), part(4, b"Orphan"), part(5, b"All")].concat();
    let want = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": "u"}, "propagationPolicy": "Orphan", "dryRun": ["All"]});
    let name = part(1, &part(1, b"p"));
    for (api_version, kind, raw, mut want) in [
        ("apps/v1", "DeleteOptions", options.clone(), want.clone()),
        (
            "policy/v1",
            "Eviction",
            [name.clone(), part(2, &options)].concat(),
            json!({"metadata": {"name": "p"}, "deleteOptions": want}),
        ),
        (
            "v1",
            "Binding",
            [name.clone(), part(2, &part(3, b"n")), part(15, b"from a later version")].concat(),
            json!({"metadata": {"name": "p"}, "target": {"name": "n"}}),
        ),
    ] {
        (want["apiVersion"], want["kind"]) = (api_version.into(), kind.into());
        assert_eq!(decode(&body(api_version, kind, &raw)).unwrap(), want);
    }
}

#[test]
fn bodies_beyond_the_limits_are_refused() {
    let revision = |data: &str| body("apps/v1", "ControllerRevision", &part(2, &part(1, data.as_bytes())));
    let created = |time: &[u8]| body("v1", "Pod", &part(1, &part(8, time)));
    for (body, want) in [
        (b"{}".into(), "does not start with k8s"),
        (body("v1", "Widget", b""), "is not served"),
        (body("v1", "Pod", &vec![0; MAX_BYTES]), "3 MiB"),
        (body("v1", "Pod", &part(2, &part(2, b"").repeat(40_000))), "250,000 values"),
        (body("v1", "Pod", &[1 << 3, 5]), "metadata: expected bytes"),
        (body("v1", "Pod", &[1 << 3 | 2, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]), "cut short"),
        (created(&[1 << 3, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]), "outside the years"),
        (revision(&"[".repeat(65)), "64 levels"),
        (revision(&format!("[{}1]", "1,".repeat(MAX_VALUES))), "250,000 values"),
    ] {
        let error = decode(&body).unwrap_err().to_string();
        assert!(error.contains(want), "{want}: {error}");
    }
}

#[test]
fn damaged_bodies_cause_no_panic() {
    let (samples, mut random, mut refused) = (samples(), fastrand::Rng::with_seed(5), 0);
    for (_, body, _) in samples.iter().cycle().take(1000) {
        let mut body = body.clone();
        for _ in 0..random.u8(1..4) {
            *random.choice(&mut body).unwrap() = random.u8(..);
        }
        refused += usize::from(decode(&body).is_err());
    }
    assert!((50..950).contains(&refused), "{refused}");
}

/// The decoder has no other limit on nesting.
#[test]
fn no_struct_contains_itself() {
    fn fits(fields: Struct, levels: usize) -> bool {
        let fits_below =
            |field: &Field| if let Type::Struct(inner) = field.element { fits(inner, levels - 1) } else { true };
        levels > 0 && fields.fields().iter().all(fits_below)
    }
    assert!(Kind::all().filter_map(|kind| kind.fields).all(|fields| fits(fields, 16)));
}
