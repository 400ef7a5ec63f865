use std::collections::BTreeMap;
use std::fs;

use super::*;
use crate::api::{DEPLOYMENTS, JOBS};
use crate::sys::task::spawn;

fn workload(name: &str, restart: &str) -> Value {
    let mut template = pod(name, json!([]));
    (template["metadata"], template["spec"]["restartPolicy"]) = (json!({"labels": {"a": "b"}}), restart.into());
    json!({"metadata": {"name": name}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}})
}

#[test]
fn only_the_lasting_part_of_a_status_reaches_the_disk() {
    let bench = Bench::new();
    let [running, done, job, deployment] =
        [at(&PODS, "running"), at(&PODS, "done"), at(&JOBS, "j"), at(&DEPLOYMENTS, "d")];
    ["running", "done"].iter().for_each(|name| drop(bench.create(&PODS, &pod(name, json!([])))));
    let mut manual = workload("j", "Never");
    manual["spec"]["manualSelector"] = true.into();
    bench.create(&JOBS, &manual);
    bench.create(&DEPLOYMENTS, &workload("d", "Always"));

    let disk = bench.stall_disk();
    bench.report(&running, json!({"phase": "Running", "podIP": "10.0.0.5"}));
    bench.report(&job, json!({"active": 1}));
    bench.report(&deployment, json!({"replicas": 1}));
    drop(disk);
    bench.patch(&running, &json!({"metadata": {"labels": {"a": "b"}}}));
    assert_eq!(bench.get(&running)["status"]["podIP"], "10.0.0.5");
    bench.report(&done, json!({"phase": "Failed", "reason": "Evicted"}));
    bench.report(&job, json!({"failed": 2}));
    bench.report(&deployment, json!({"collisionCount": 1}));

    let bench = bench.reopen();
    assert_eq!(bench.get(&running)["status"], json!({"phase": "Pending", "qosClass": "BestEffort"}));
    assert_eq!(bench.get(&done)["status"]["reason"], "Evicted");
    assert_eq!(bench.get(&job)["status"], json!({"failed": 2}));
    assert_eq!(bench.get(&deployment)["status"], json!({"collisionCount": 1}));
    bench.patch(&running.clone().sub("status"), &json!({"status": {"message": "from a client"}}));
    assert_eq!(bench.reopen().get(&running)["status"]["message"], "from a client");
}

#[test]
fn a_slow_disk_holds_up_only_writes_to_it_and_to_the_same_object() {
    let bench = Bench::new();
    ["a", "b"].iter().for_each(|name| drop(bench.create(&PODS, &pod(name, json!([])))));
    let (watcher, disk, a) = (bench.follow(&PODS, &Selector::default()), bench.stall_disk(), at(&PODS, "a"));
    let (label, status) = (json!({"metadata": {"labels": {"a": "b"}}}), json!({"status": {"phase": "Running"}}));
    assert!(block_on(poll_once(bench.store.patch(&a, &label))).is_none());
    let (store, status_of_a) = (bench.store.clone(), a.clone().sub("status"));
    let behind = spawn(async move { drop(store.patch(&status_of_a, &status).await.unwrap()) });
    bench.report(&at(&PODS, "b"), json!({"phase": "Running"}));
    assert_eq!((drain(&watcher), behind.is_finished()), (vec!["MODIFIED b".into()], false));
    drop(disk);
    block_on(behind);
    let a = bench.get(&a);
    assert_eq!((tree::text(&a, "metadata.labels.a"), tree::text(&a, "status.phase")), ("b", "Running"));
    assert!(version(&a) > version(&bench.get(&at(&PODS, "b"))));
}

#[test]
fn a_write_that_the_disk_refuses_changes_nothing() {
    let (bench, web) = (Bench::new(), at(&PODS, "web"));
    let (before, watcher) = (bench.create(&PODS, &pod("web", json!([]))), bench.follow(&PODS, &Selector::default()));
    fs::create_dir(bench.file("pods/default_web.json.tmp")).unwrap();
    let label = json!({"metadata": {"labels": {"a": "b"}}});
    let failure = bench.write(&web, Write::Patch(PatchType::Merge, &label)).unwrap_err();
    assert!(failure.code == 500 && failure.message.contains("Nothing was changed"), "{failure}");
    assert_eq!((bench.get(&web), drain(&watcher)), (before.clone(), vec![]));
    assert_eq!(tree::parse(&fs::read_to_string(bench.file("pods/default_web.json")).unwrap()), before);
    fs::remove_dir(bench.file("pods/default_web.json.tmp")).unwrap();
    assert_eq!(bench.patch(&web, &label), 200);
}

#[test]
fn a_read_only_disk_still_opens_and_takes_live_status() {
    use rustix::mount::{MountFlags, MountPropagationFlags, mount_bind, mount_change, mount_remount};
    let (bench, web) = (Bench::new(), at(&PODS, "web"));
    let first = version(&bench.create(&PODS, &pod("web", json!([]))));
    // The mounts belong to this thread and those that it starts, and go with them.
    let (dirs, folder) = (Dirs::locate(Some(bench.dir.path().into())).unwrap(), bench.file(""));
    let loaded = std::thread::spawn(move || {
        crate::sys::process::unshare(rustix::thread::UnshareFlags::NEWNS).unwrap();
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        mount_bind(&folder, &folder).unwrap();
        mount_remount(&folder, MountFlags::BIND | MountFlags::RDONLY, "").unwrap();
        assert!(disk::change(&folder.join("pods/default_web.json"), None).is_err());
        disk::load(&dirs.state.join("store")).unwrap()
    });
    let loaded = loaded.join().unwrap();
    assert!(loaded.reservation.is_err());
    let store = block_on(Store::start(bench.file(""), loaded, Settings::default(), &bench.events));
    let bench = Bench { store, ..bench };
    bench.report(&web, json!({"phase": "Running"}));
    let second = version(&bench.get(&web));
    assert!(first < second && second < version(&bench.reopen().get(&web)));
}

#[test]
fn long_and_odd_names_get_files_of_their_own() {
    let (bench, long) = (Bench::new(), "n".repeat(63));
    bench.create(&NAMESPACES, &named(&long));
    let names = ["a".repeat(253), "a".repeat(252) + "b", "x".into(), "x.json.tmp".into(), "x.json".into()];
    for name in &names {
        bench.write(&CONFIG_MAPS.within(&long), Write::Create(&named(name))).unwrap();
    }
    assert_eq!(code(bench.write(&CONFIG_MAPS.within(&long), Write::Create(&named("../x")))), 422);
    let bench = bench.reopen();
    assert!(names.iter().all(|name| !bench.get(&CONFIG_MAPS.named(&long, name)).is_null()));
    let mode =
        std::os::unix::fs::MetadataExt::mode(&bench.file(&format!("configmaps/{long}_x.json")).metadata().unwrap());
    assert_eq!((mode & 0o777, bench.events.list().len()), (0o600, 0));
}

#[test]
fn a_damaged_file_loses_one_object() {
    let bench = Bench::new();
    bench.create(&NAMESPACES, &named("space"));
    let owner = bench.create(&CONFIG_MAPS, &named("owner"));
    let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]});
    bench.create(&CONFIG_MAPS, &json!({"metadata": {"name": "owned", "ownerReferences": [reference]}}));
    bench.write(&CONFIG_MAPS.within("space"), Write::Create(&named("inside"))).unwrap();
    fs::write(bench.file("configmaps/default_owner.json"), &owner.to_string()[..40]).unwrap();
    fs::write(bench.file("namespaces/space.json"), "").unwrap();
    fs::write(bench.file("configmaps/default_copy.json"), owner.to_string()).unwrap();
    fs::write(bench.file("configmaps/default_draft.json.tmp"), "{").unwrap();

    let bench = bench.reopen();
    assert_eq!(bench.list(&CONFIG_MAPS, &Selector::default()).items.len(), 2);
    assert!(!tree::has(&bench.get(&at(&CONFIG_MAPS, "owned")), "metadata.ownerReferences"));
    assert_eq!(bench.get(&at(&NAMESPACES, "space"))["status"]["phase"], "Active");
    assert_eq!(fs::read(bench.file("damaged/configmaps-default_owner.json")).unwrap().len(), 40);
    assert_eq!(bench.events.list().iter().filter(|event| event["reason"] == "DamagedObject").count(), 3);
    assert!(bench.reopen().events.list().is_empty());
}

#[test]
fn what_a_damaged_owner_had_is_orphaned_even_if_that_cannot_be_written() {
    let mut bench = Bench::new();
    let owner = bench.create(&CONFIG_MAPS, &named("owner"));
    bench.create(&CONFIG_MAPS, &owned("owned", &[&owner]));
    let [damaged, obstacle] =
        ["owner.json", "owned.json.tmp"].map(|name| bench.file(&format!("configmaps/default_{name}")));
    fs::write(&damaged, "").unwrap();
    fs::create_dir(&obstacle).unwrap();
    for is_blocked in [true, false, false] {
        bench = bench.reopen();
        let metadata = &bench.get(&at(&CONFIG_MAPS, "owned"))["metadata"];
        assert!(metadata.is_object() && metadata["ownerReferences"].is_null());
        assert_eq!(damaged.exists(), is_blocked);
        let _ = fs::remove_dir(&obstacle);
    }
}

#[test]
fn a_mirror_that_owns_something_durable_outlasts_a_restart() {
    let bench = Bench::new();
    let [owner, _] = ["owner", "other"].map(|name| {
        let mut mirror = pod(name, json!([]));
        mirror["metadata"]["annotations"] = json!({crate::model::CONFIG_MIRROR: "hash"});
        mirror["spec"]["nodeName"] = "n".into();
        block_on(bench.store.create(&PODS.within("default"), &mirror)).unwrap().to_value()
    });
    bench.create(&CONFIG_MAPS, &owned("owned", &[&owner]));
    let bench = bench.reopen();
    assert_eq!(bench.get(&at(&PODS, "owner"))["metadata"]["uid"], owner["metadata"]["uid"]);
    assert!(bench.get(&at(&PODS, "other")).is_null() && !bench.get(&at(&CONFIG_MAPS, "owned")).is_null());
}

#[test]
fn reopening_keeps_what_was_acknowledged_and_no_version_goes_back() {
    for seed in 0..4 {
        let (mut bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(seed));
        let (mut labels, mut versions, mut newest) = (BTreeMap::new(), BTreeMap::new(), 0);
        for step in 0..120 {
            let (resource, name) = (random.choice([&PODS, &CONFIG_MAPS]).unwrap(), format!("o{}", random.u8(..3)));
            let (address, key) = (at(resource, &name), (resource.plural, name.clone()));
            match (random.u8(..10), labels.contains_key(&key)) {
                (0, _) => {
                    if random.u8(..4) == 0 {
                        let names = crate::sys::files::list(&bench.file("")).unwrap();
                        fs::remove_file(bench.file(names.last().unwrap().to_str().unwrap())).unwrap();
                        bench.create(&CONFIG_MAPS, &json!({"metadata": {"generateName": "latest-"}}));
                    }
                    bench = bench.reopen();
                    let stale = bench.store.follow(
                        &PODS.all(),
                        &Selector::default(),
                        Start::Version(&newest.max(1).to_string()),
                    );
                    assert_eq!(stale.err().unwrap().code, 410);
                }
                // As if a great many volatile writes had used up the block.
                (1, _) => bench.store.0.state.borrow_mut().version = bench.store.0.ceiling.get() - 1,
                (_, false) => {
                    bench.create(resource, &pod(&name, json!([])));
                    labels.insert(key, Value::Null);
                }
                (2, true) => {
                    bench.delete(&address, &Value::Null);
                    labels.remove(&key);
                }
                (3..6, true) if *resource == PODS => bench.report(&address, json!({"message": step.to_string()})),
                (_, true) => {
                    bench.patch(&address, &json!({"metadata": {"labels": {"step": step.to_string()}}}));
                    labels.insert(key, json!({"step": step.to_string()}));
                }
            }
            let mut found = BTreeMap::new();
            for resource in [&PODS, &CONFIG_MAPS] {
                let listing = bench.list(resource, &Selector::default());
                assert!(std::mem::replace(&mut newest, listing.version.parse().unwrap()) <= newest);
                for object in listing
                    .items
                    .iter()
                    .map(|json| tree::parse(json))
                    .filter(|object| !tree::has(object, "metadata.generateName"))
                {
                    let key = (resource.plural, tree::text(&object, "metadata.name").to_owned());
                    if let Some(old) = versions.insert(key.clone(), object.clone()) {
                        assert!(version(&old) < version(&object) || old == object, "seed {seed}, step {step}");
                    }
                    assert!(version(&object) <= newest);
                    found.insert(key, object["metadata"]["labels"].clone());
                }
            }
            assert_eq!(found, labels, "seed {seed}, step {step}");
        }
    }
}
