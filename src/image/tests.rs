//! Import, and the store's records, holds and sweeps.

use serde_json::json;

use super::reference::Digest;
use super::testing::*;
use super::*;

fn archive(layers: &[&str], name: &str) -> Vec<u8> {
    let layers: Vec<Tar> = layers.iter().copied().map(Tar::of).collect();
    Blobs::image(&layers).layout(&[json!({"io.containerd.image.name": name})]).bytes()
}

fn names(images: &[Image]) -> Vec<&str> {
    images.iter().map(|image| image.name.as_str()).collect()
}

#[test]
fn an_oci_archive_is_read_plain_or_compressed() {
    let blobs = Blobs::image(&[Tar::of("a=1"), Tar::of("b=2")]).indexed();
    let names_given =
        [json!({"org.opencontainers.image.ref.name": "r.example/app:1"}), json!({"io.containerd.image.name": "app:2"})];
    let plain = blobs.layout(&names_given).bytes();
    for archive in [gzip(&plain), zstd(&plain), plain] {
        let bench = Bench::new();
        assert_eq!(names(&bench.import(&archive, None).unwrap()), ["r.example/app:1", "docker.io/library/app:2"]);
        let image = bench.find("r.example/app:1").unwrap();
        assert_eq!(merged(&image.layers, listing), "a=1 b=2");
        assert_eq!(image.digest_ref, format!("r.example/app@{}", blobs.digest()));
        assert_eq!(image.id, blobs.manifest["config"]["digest"]);
        let (cmd, volumes) = (vec!["run".into()], vec!["/data".into()]);
        assert_eq!(image.config, ImageConfig { cmd, volumes, user: "1:2".into(), ..ImageConfig::default() });
        assert_eq!(bench.find(&image.digest_ref).unwrap(), image);
        assert_eq!(bench.find(&format!("other.example/app@{}", blobs.digest())), None);
        assert!(bench.images.usable_offline(&image, &Credentials::default()));
        assert!(bench.stored("work").is_empty());
    }
}

#[test]
fn an_old_docker_archive_may_link_a_repeated_layer() {
    let layers = ["a=1", ".wh.a b=2", "a=1"].map(Tar::of);
    let config = Blobs::image(&layers).config.to_string();
    let manifest =
        json!([{"Config": "c.json", "RepoTags": ["app:1"], "Layers": ["1/layer.tar", "2/layer.tar", "3/layer.tar"]}]);
    let archive = Tar::of("3/layer.tar->../1/layer.tar")
        .file("1/layer.tar", &layers[0].bytes())
        .file("2/layer.tar", &gzip(&layers[1].bytes()))
        .file("c.json", config.as_bytes())
        .file("manifest.json", manifest.to_string().as_bytes());
    let bench = Bench::new();
    let image = bench.import(&archive.bytes(), None).unwrap().remove(0);
    assert_eq!((image.name.as_str(), &image.digest_ref), ("docker.io/library/app:1", &image.id));
    assert_eq!(merged(&image.layers, listing), "a=1 b=2");
}

#[test]
fn a_bad_archive_is_explained_and_stores_nothing() {
    let blobs = Blobs::image(&[Tar::of("a=1")]);
    let (named, good) = ([json!({"io.containerd.image.name": "app:1"})], archive(&["a=1"], "app:1"));
    let with_layer = |bytes: Option<Vec<u8>>| {
        let mut blobs = blobs.clone();
        let digest = blobs.layer_digest(0);
        blobs.by_digest.remove(&digest);
        blobs.by_digest.extend(bytes.map(|bytes| (digest, bytes)));
        blobs.layout(&named).bytes()
    };
    let same_length = vec![0; blobs.by_digest[&blobs.layer_digest(0)].len()];
    let bench = Bench::new();
    for (archive, name, want) in [
        (Vec::new(), None, "no index.json or manifest.json"),
        (Tar::of("bin/sh").bytes(), None, "not with `export`"),
        (b"apiVersion: v1".to_vec(), None, "not a tar archive"),
        (good[..600].to_vec(), None, "cut short"),
        (Tar::of("index.json={").bytes(), None, "index.json: EOF"),
        (blobs.layout(&[json!({"org.opencontainers.image.ref.name": "latest"})]).bytes(), None, "--name"),
        (with_layer(None), None, "is missing from the archive"),
        (with_layer(Some(vec![0])), None, "it has 1 of its"),
        (with_layer(Some(same_length)), None, "its digest is"),
        (good.clone(), Some(format!("app@{}", Digest::of(b""))), "its digest is"),
    ] {
        assert_says(bench.import(&archive, name.as_deref()), want);
        assert!(bench.stored("records").is_empty() && bench.stored("layers").is_empty());
    }
    assert_eq!(names(&bench.import(&good, Some("r.example/mine")).unwrap()), ["r.example/mine:latest"]);
}

#[test]
fn an_image_with_no_layers_gets_an_empty_one() {
    let bench = Bench::new();
    let image = bench.import(&archive(&[], "empty:1"), None).unwrap().remove(0);
    assert_eq!(image.layers.iter().map(|layer| listing(layer)).collect::<Vec<_>>(), [""]);
}

#[test]
fn one_archive_on_two_bases_makes_two_layers() {
    let bench = Bench::new();
    for (mode, want) in [(0o1777, "tmp/(0:0:1777) tmp/a"), (0o700, "tmp/(0:0:700) tmp/a")] {
        let blobs = Blobs::image(&[Tar::default().with(0, mode).and("tmp/"), Tar::of("tmp/a")]);
        let image = bench.import(&blobs.layout(&[json!({})]).bytes(), Some("app")).unwrap().remove(0);
        assert_eq!(merged(&image.layers, listing), want);
    }
}

#[test]
fn removal_spares_layers_that_an_image_or_a_container_uses() {
    let bench = Bench::new();
    let a = bench.import(&archive(&["base", "a"], "a:1"), None).unwrap().remove(0);
    let b = bench.import(&archive(&["base", "b"], "b:1"), None).unwrap().remove(0);
    assert_eq!((bench.stored("layers").len(), &a.layers[0]), (3, &b.layers[0]));
    bench.images.hold(&a, "container").unwrap();
    assert!(bench.remove("a:1") && !bench.remove("a:1"));
    assert_eq!((bench.find("a:1"), bench.stored("layers").len()), (None, 3));
    bench.images.release("container").unwrap();
    bench.images.release("container").unwrap();
    bench.import(&archive(&["base"], "c:1"), None).unwrap();
    assert_eq!(merged(&b.layers, listing), "b base");
    assert_says(bench.images.hold(&a, "late"), "has just been removed");
    assert!(bench.remove("b:1") && bench.remove("c:1"));
    assert_eq!(["records", "layers", "work"].map(|part| bench.stored(part).len()), [0; 3]);
}

#[test]
fn holds_that_are_out_of_sight_spare_every_layer_until_a_reboot() {
    let bench = Bench::new();
    let [held, _] = ["a", "b"].map(|name| bench.import(&archive(&[name], name), Some(name)).unwrap().remove(0));
    bench.images.hold(&held, "container").unwrap();
    std::fs::remove_dir_all(&bench.dirs.run).unwrap();
    assert!(bench.remove("a"));
    assert_eq!(listing(&held.layers[0]), "a");
    std::fs::write(bench.dirs.state.join("images/held"), "an earlier boot\n7").unwrap();
    assert!(bench.remove("b") && bench.stored("layers").is_empty());
}

#[test]
fn a_moved_tag_leaves_the_old_image_under_its_digest() {
    let bench = Bench::new();
    let old = bench.import(&archive(&["old"], "app:1"), None).unwrap().remove(0);
    bench.import(&archive(&["new"], "app:1"), None).unwrap();
    assert_eq!(names(&bench.images.list().unwrap()), ["docker.io/library/app:1", &old.digest_ref]);
    assert_eq!(listing(&bench.find("app:1").unwrap().layers[0]), "new");
    assert_eq!(listing(&bench.find(&old.digest_ref).unwrap().layers[0]), "old");
}

#[test]
fn a_damaged_record_or_a_lost_layer_costs_one_image_until_it_is_added_again() {
    let bench = Bench::new();
    let a = bench.import(&archive(&["a"], "a:1"), None).unwrap().remove(0);
    let record = bench.stored("records").remove(0);
    bench.import(&archive(&["b"], "b:1"), None).unwrap();
    let damage: [&dyn Fn(); 3] = [
        &|| std::fs::write(&record, "").unwrap(),
        &|| std::fs::write(&record, std::fs::read_to_string(&record).unwrap().replace("sha256:", "../")).unwrap(),
        &|| std::fs::remove_dir_all(&a.layers[0]).unwrap(),
    ];
    for damage in damage {
        damage();
        assert!(bench.find("a:1").is_none() && bench.find("b:1").is_some());
        assert!(names(&bench.images.list().unwrap()).contains(&"docker.io/library/b:1"));
        bench.import(&archive(&["a"], "a:1"), None).unwrap();
        assert_eq!(listing(&bench.find("a:1").unwrap().layers[0]), "a");
    }
}

#[test]
fn imports_and_removals_at_once_never_break_an_image() {
    let bench = Bench::new();
    std::thread::scope(|scope| {
        for worker in 0..3 {
            let (bench, name) = (&bench, format!("app:{worker}"));
            scope.spawn(move || {
                for _ in 0..4 {
                    bench.import(&archive(&["base", &format!("top={worker}")], &name), None).unwrap();
                    let found: Vec<_> = bench.find(&name).unwrap().layers.iter().map(|layer| listing(layer)).collect();
                    assert_eq!(found, ["base", &format!("top={worker}")]);
                    assert!(bench.remove(&name));
                }
            });
        }
    });
    assert_eq!(["records", "layers", "work"].map(|part| bench.stored(part).len()), [0; 3]);
}
