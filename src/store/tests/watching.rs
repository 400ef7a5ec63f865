use std::collections::BTreeMap;

use super::*;

type Picture = BTreeMap<String, Value>;

fn picture(items: &[Json]) -> Picture {
    items.iter().map(|json| tree::parse(json)).map(|object| (state::key_of(&object), object)).collect()
}

fn grow(bench: &Bench, n: usize) {
    let patch = json!({"data": {"a": format!("{n}{}", "x".repeat(200 << 10))}});
    assert_eq!(bench.patch(&at(&CONFIG_MAPS, "big"), &patch), 200);
}

#[test]
fn any_list_and_the_watch_from_it_add_up_to_the_present() {
    let selectors = [("", ""), ("a in (x,y)", ""), ("a!=x", "status.phase!=Running"), ("", "metadata.name=p1")];
    let selectors = selectors.map(|(labels, fields)| Selector { labels: labels.into(), fields: fields.into() });
    for seed in 0..4 {
        let (bench, mut random, mut lists) = (Bench::new(), fastrand::Rng::with_seed(seed), Vec::new());
        for _ in 0..60 {
            let selector = random.choice(&selectors).unwrap();
            let first_page = bench.store.select(&PODS.all(), selector, 1, "").unwrap();
            lists.push((selector, bench.list(&PODS, selector), first_page));
            let name = format!("p{}", random.u8(..4));
            let (address, label) = (at(&PODS, &name), random.choice(["x", "y", "z"]));
            match random.u8(..5) {
                _ if bench.get(&address).is_null() => drop(bench.create(&PODS, &pod(&name, json!([])))),
                0 => drop(bench.delete(&address, &Value::Null)),
                1 | 2 => bench.report(&address, json!({"phase": random.choice(["Running", "Pending"])})),
                _ => drop(bench.patch(&address, &json!({"metadata": {"labels": {"a": label}}}))),
            }
        }
        for (selector, listing, mut page) in lists {
            let mut paged = page.items.clone();
            while !page.next.is_empty() {
                page = bench.store.select(&PODS.all(), selector, 2, &page.next).unwrap();
                paged.append(&mut page.items);
            }
            assert_eq!((&paged, &page.version), (&listing.items, &listing.version), "seed {seed}");

            let watcher = bench.store.follow(&PODS.all(), selector, Start::Version(&listing.version)).unwrap();
            let (mut seen, mut last) = (picture(&listing.items), listing.version.parse().unwrap());
            while let Some(Event { kind, json }) = watcher.ready().unwrap() {
                let object = tree::parse(&json);
                assert!(std::mem::replace(&mut last, version(&object)) < last);
                let key = state::key_of(&object);
                let old = if kind == "DELETED" { seen.remove(&key) } else { seen.insert(key, object) };
                assert_eq!(old.is_none(), kind == "ADDED", "seed {seed}");
            }
            assert_eq!(seen, picture(&bench.list(&PODS, selector).items), "seed {seed}");
        }
    }
}

#[test]
fn a_watcher_that_stops_reading_is_dropped_and_no_other() {
    let bench = Bench::new();
    ["big", "other"].iter().for_each(|name| drop(bench.create(&CONFIG_MAPS, &named(name))));
    let (all, first_page) =
        (Selector::default(), bench.store.select(&CONFIG_MAPS.all(), &Selector::default(), 1, "").unwrap());
    let [stuck, slow, quiet] = [&CONFIG_MAPS, &CONFIG_MAPS, &PODS].map(|resource| bench.follow(resource, &all));
    for round in 0..3 {
        assert_eq!(block_on(poll_once(stuck.dropped())), None);
        (0..8).for_each(|n| grow(&bench, round * 8 + n));
        assert_eq!(drain(&slow).len(), 8);
    }
    assert_eq!((block_on(poll_once(stuck.dropped())), stuck.ready().unwrap_err().code), (Some(()), 410));
    let from_then =
        |resource: &'static Resource| bench.store.follow(&resource.all(), &all, Start::Version(&first_page.version));
    assert_eq!(from_then(&CONFIG_MAPS).err().unwrap().code, 410);
    assert_eq!(bench.store.select(&CONFIG_MAPS.all(), &all, 1, &first_page.next).unwrap_err().code, 410);
    bench.create(&PODS, &pod("a", json!([])));
    assert_eq!([drain(&quiet), drain(&from_then(&PODS).unwrap())], [["ADDED a"], ["ADDED a"]]);
}

#[test]
fn initial_events_end_with_a_bookmark() {
    let bench = Bench::new();
    bench.create(&CONFIG_MAPS, &named("a"));
    let follow = |start| bench.store.follow(&CONFIG_MAPS.all(), &Selector::default(), start);
    let [plain, streamed] = [Start::Version("0"), Start::InitialEvents].map(|start| follow(start).unwrap());
    assert!(plain.bookmark().is_none());
    bench.create(&CONFIG_MAPS, &named("b"));
    assert_eq!(drain(&plain), ["ADDED a", "ADDED b"]);
    assert_eq!(drain(&streamed), ["ADDED a", "BOOKMARK ", "ADDED b"]);
    let latest = version(&bench.create(&PODS, &pod("a", json!([]))));
    assert_eq!(version(&tree::parse(&plain.bookmark().unwrap().json)), latest);
    assert_eq!(["x", "99999999999999"].map(|text| follow(Start::Version(text)).err().unwrap().code), [400, 410]);
}
