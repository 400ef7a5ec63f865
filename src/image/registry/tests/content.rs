//! What is fetched, and what is checked.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::*;
use crate::image::reference::Digest;

#[test]
fn a_second_pull_asks_once_and_writes_nothing() {
    let blobs = small_image().indexed();
    let (server, bench) = (registry(&blobs, |_, reply| reply), Bench::new());
    let image = bench.pull(&app(&server)).unwrap();
    assert_eq!(image.digest_ref, format!("{}/team/app@{}", server.address(), blobs.digest()));
    assert_eq!(listing(&image.layers[0]), "a=1");
    assert!(
        server.requests().iter().all(|request| request.connection == 0 && request.header("accept-encoding").is_none())
    );

    let changed = || {
        ["records", "layers", "work"]
            .map(|part| bench.dirs.state.join("images").join(part).metadata().unwrap().ctime_nsec())
    };
    let (asked, before) = (server.requests().len(), changed());
    for name in [&app(&server), &image.digest_ref] {
        assert_eq!(bench.pull(name).unwrap(), image);
    }
    assert_eq!(server.requests()[asked..].iter().map(|request| &request.method).collect::<Vec<_>>(), ["HEAD", "HEAD"]);
    assert_eq!(changed(), before);
}

#[test]
fn a_short_long_or_altered_blob_publishes_nothing() {
    let blobs = small_image().indexed();
    let digests = blobs.by_digest.keys().filter(|digest| *digest != blobs.digest());
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, _); 3] = [
        (|blob| _ = blob.pop(), " of its "),
        (|blob| blob.push(b' '), "longer than"),
        (|blob| blob[9] ^= 1, "its digest is"),
    ];
    for (digest, (damage, want)) in digests.flat_map(|digest| damages.map(|damage| (digest, damage))) {
        let mut damaged = blobs.clone();
        damage(damaged.by_digest.get_mut(digest).unwrap());
        let (server, bench) = (registry(&damaged, |_, reply| reply), Bench::new());
        let failure = bench.pull(&app(&server));
        assert!(failure.as_ref().is_err_and(|error| !error.is_unreachable()));
        assert_says(failure, want);
        assert!(bench.stored("records").is_empty() && bench.stored("layers").is_empty());
    }
    let server = Server::start(None, move |_| Reply::with(200, &[], &blobs.by_digest[blobs.digest()]));
    let pinned = format!("{}/app@{}", server.address(), Digest::of(b"another"));
    assert_says(Bench::new().pull(&pinned), "the manifest: its digest is");
}

#[test]
fn a_blob_that_the_server_calls_gzip_encoded_is_hashed_as_stored() {
    let blobs = small_image();
    let layer = blobs.by_digest[&blobs.layer_digest(0)].clone();
    let server = layer_faults(&blobs, move |_, _| Reply::with(200, &[("Content-Encoding", "gzip")], &layer));
    let bench = Bench::new();
    assert_eq!(listing(&bench.pull(&app(&server)).unwrap().layers[0]), "a=1");
}

#[test]
fn a_bad_or_oversized_document_is_explained() {
    type Edit = fn(&mut Value, &mut Value);
    let edits: [(Edit, &str); 13] = [
        (|manifest, _| manifest["layers"][0]["digest"] = "sha256:../../../escape".into(), "is not a sha256"),
        (|manifest, _| manifest["layers"][0]["size"] = (-1).into(), "no valid size"),
        (|manifest, _| manifest["layers"][0]["size"] = u64::MAX.into(), "no space"),
        (|manifest, _| manifest["schemaVersion"] = 1.into(), "schema 1"),
        (
            |manifest, _| manifest["config"]["mediaType"] = "application/vnd.cncf.helm.config.v1+json".into(),
            "not a runnable",
        ),
        (|manifest, _| manifest["padding"] = " ".repeat(4 << 20).into(), "limit of 4096 KiB"),
        (|_, config| config["padding"] = " ".repeat(4 << 20).into(), "limit of 4 MiB"),
        (|_, config| config["rootfs"]["diff_ids"][0] = Digest::of(b"").as_str().into(), "after decompression"),
        (|_, config| config["rootfs"]["diff_ids"] = json!(vec![Digest::of(b"").as_str(); 129]), "limit of 128"),
        (|manifest, _| manifest["padding"] = vec![json!({"a": 0}); 20_000].into(), "limit of 30000 JSON values"),
        (|_, config| config["padding"] = vec![0; 40_000].into(), "limit of 30000 JSON values"),
        (|_, config| config["os"] = "windows".into(), "not for Linux"),
        (|_, config| config["config"]["User"] = 1000.into(), "User in its configuration"),
    ];
    let edited = edits.map(|(edit, want)| (Blobs::edited(&[Tar::of("a")], edit), want));
    let nested = (0..5).fold(small_image(), |blobs, _| blobs.indexed());
    for (blobs, want) in edited.into_iter().chain([(nested, "nest deeper than the limit of 4")]) {
        let (server, bench) = (registry(&blobs, |_, reply| reply), Bench::new());
        assert_says(bench.pull(&app(&server)), want);
        assert!(bench.stored("records").is_empty() && bench.stored("layers").is_empty());
    }
    let large = Blobs::edited(&[Tar::of("a")], |manifest, _| manifest["padding"] = "\"{,".repeat(1_000_000).into());
    Bench::new().pull(&app(&registry(&large, |_, reply| reply))).unwrap();
}

#[test]
fn a_registrys_words_cannot_act_on_a_terminal() {
    let body = json!({"errors": [{"message": "gone\n\u{1b}[2J"}]}).to_string();
    let server = Server::start(None, move |_| Reply::with(404, &[], body.as_bytes()));
    assert_says(Bench::new().pull(&app(&server)), "404 Not Found: gone\\n\\u{1b}[2J");
}
