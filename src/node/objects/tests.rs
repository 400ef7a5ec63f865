//! Who may read what, and how many requests it takes, against an `Api` with scripted answers.

use std::collections::VecDeque;

use smol::future::yield_now;

use super::*;
use crate::api::{Page, Selector, Watch};
use crate::sys::task::{block_on, join_all};

struct Scripted(RefCell<VecDeque<Reply<Value>>>);

impl Api for Scripted {
    fn get<'a>(&'a self, _: &'a Address) -> Boxed<'a, Reply<Object>> {
        Box::pin(async {
            yield_now().await;
            Ok(Object::from_value(&self.0.borrow_mut().pop_front().expect("one request too many")?)?)
        })
    }

    fn list<'a>(&'a self, _: &'a Address, _: &'a Selector, _: &'a str) -> Boxed<'a, Reply<Page>> {
        unreachable!()
    }

    fn watch(&self, _: &Address, _: &Selector, _: &str) -> Reply<Watch> {
        unreachable!()
    }

    fn create<'a>(&'a self, at: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        self.get(at)
    }

    fn update<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        unreachable!()
    }

    fn patch<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<Object>> {
        unreachable!()
    }

    fn delete<'a>(&'a self, _: &'a Address, _: &'a Value) -> Boxed<'a, Reply<()>> {
        unreachable!()
    }
}

fn objects(answers: &[Reply<Value>]) -> Objects {
    Objects::new(Some(Rc::new(Scripted(RefCell::new(answers.to_vec().into())))))
}

fn pod(source: &str) -> Pod {
    let metadata = json!({"namespace": "default", "annotations": {"kubernetes.io/config.source": source}});
    Pod::from_value(&json!({"metadata": metadata})).unwrap()
}

fn config_map(text: &str) -> Value {
    json!({"kind": "ConfigMap", "metadata": {"namespace": "default", "name": "c"}, "data": {"k": text}})
}

async fn read(objects: &Objects, source: &str) -> Option<String> {
    let data = objects.config_map(&pod(source), "c").await.unwrap()?;
    String::from_utf8(data.entries["k"].clone()).ok()
}

#[test]
fn static_pods_read_the_folder_and_others_the_api() {
    let objects = objects(&[Err(Failure::new(404, "none"))]);
    let (changes, secret) =
        (objects.changes(), json!({"kind": "Secret", "metadata": {"namespace": "default", "name": "s"}}));
    let folder = || [config_map("local"), secret.clone()].map(|value| Object::from_value(&value).unwrap()).into();
    objects.set_folder(folder());
    assert!(changes.try_recv().is_ok());
    objects.set_folder(folder());
    assert!(changes.try_recv().is_err());
    assert_eq!(block_on(read(&objects, "file")).as_deref(), Some("local"));
    assert_eq!(block_on(read(&objects, "api")), None);
    assert!(block_on(objects.config_map(&pod("file"), "s")).unwrap().is_none());
    assert!(block_on(objects.token(&pod("file"), "", 600, true)).is_err());
}

#[test]
fn an_answer_is_shared_only_by_those_who_asked_before_it_was_sent_for() {
    let objects = objects(&["first", "second", "third"].map(|text| Ok(config_map(text))));
    let after = |turns: usize| -> Boxed<'_, String> {
        let objects = &objects;
        Box::pin(async move {
            for _ in 0..turns {
                yield_now().await;
            }
            read(objects, "api").await.unwrap()
        })
    };
    // Fifty ask at once, and fifty more while that request is on its way.
    let answers = block_on(join_all((0..100).map(|n| after(n / 50)).collect()));
    assert_eq!(answers, [["first"; 50], ["second"; 50]].concat());
    assert_eq!(block_on(after(0)), "third");
}

#[test]
fn a_lagging_authorizer_is_waited_for_and_a_firm_one_reported() {
    let refused = Err(Failure::new(403, "no relationship found"));
    let lagging = objects(&[refused.clone(), refused.clone(), Ok(config_map("late"))]);
    assert_eq!(block_on(read(&lagging, "api")).as_deref(), Some("late"));
    let error = block_on(objects(&vec![refused; 8]).secret(&pod("api"), "s")).err().unwrap();
    assert_eq!(error.to_string(), "cannot fetch Secret default/s: no relationship found");
}

#[test]
fn a_token_waits_for_admission_to_know_the_pod_but_not_for_a_missing_account() {
    let missing = |kind: &str| {
        let details = Some(Box::new(json!({"kind": kind})));
        Err(Failure { details, ..Failure::new(404, format!("{kind} not found")) })
    };
    let granted = Ok(json!({"kind": "TokenRequest", "metadata": {}, "status": {"token": "late"}}));
    let token = |first| block_on(objects(&[missing(first), granted.clone()]).token(&pod("api"), "", 600, true));
    assert_eq!(token("pod").unwrap().text, "late");
    assert!(token("serviceaccounts").err().unwrap().to_string().ends_with("serviceaccounts not found"));
}

#[test]
fn only_the_same_version_counts_as_unchanged() {
    let at = |version: &str| Ok(json!({"kind": "ConfigMap", "metadata": {"name": "c", "resourceVersion": version}}));
    let objects = objects(&[at("7"), at("7"), at("8"), Err(Failure::new(404, "")), Err(Failure::new(0, ""))]);
    let version = block_on(objects.config_map(&pod("api"), "c")).unwrap().unwrap().version.clone().unwrap();
    let check = |_| block_on(objects.is_unchanged(&pod("api"), &api::CONFIG_MAPS, "c", &version));
    assert_eq!([(); 4].map(check), [true, false, false, false]);

    let objects = self::objects(&[Err(Failure::new(404, "")), at("9")]);
    let is_absent = |_| block_on(objects.is_unchanged(&pod("api"), &api::CONFIG_MAPS, "c", &Version::default()));
    assert_eq!([(); 2].map(is_absent), [true, false]);
}

#[test]
fn string_data_overrides_data() {
    let secret = json!({"kind": "Secret", "data": {"a": "AP\n8=", "b": "eA=="}, "stringData": {"b": "y"}});
    let data = Data::read(&secret, None).unwrap().unwrap();
    assert_eq!(data.entries, [("a".into(), vec![0, 255]), ("b".into(), b"y".to_vec())].into());
    assert_eq!(data.secret_type, "Opaque");
}

#[test]
fn a_kept_copy_stands_in_for_silence_and_never_for_a_verdict() {
    let (state, pod) = (tempfile::tempdir().unwrap(), {
        let spec = json!({"containers": [{"envFrom": [{"configMapRef": {"name": "c"}}]}]});
        Pod::from_value(&json!({"metadata": {"namespace": "default", "uid": "u"}, "spec": spec})).unwrap()
    });
    let kept = Rc::new(Kept::open(state.path(), ""));
    kept.follow(crate::config::Op::Set, &[pod.clone().into()]);
    let answering =
        |answers: Vec<_>| Objects::of_cluster(Rc::new(Scripted(RefCell::new(answers.into()))), Some(kept.clone()));
    let outcome = |objects: Objects| match block_on(objects.config_map(&pod, "c")) {
        Ok(found) => found.map_or("none".into(), |data| String::from_utf8_lossy(&data.entries["k"]).into_owned()),
        Err(failure) => failure.code.to_string(),
    };
    let after = |code| outcome(answering(vec![Err(Failure::new(code, "")); 8]));
    for (code, want, later) in
        [(0, "kept", "kept"), (401, "kept", "kept"), (503, "kept", "kept"), (404, "none", "none"), (403, "403", "0")]
    {
        outcome(answering(vec![Ok(config_map("kept"))]));
        assert_eq!([after(code), after(0)], [want, later], "{code}");
    }

    outcome(answering(vec![Ok(config_map("kept"))]));
    kept.set_silent(true);
    assert_eq!([outcome(answering(Vec::new())), outcome(answering(Vec::new()).only_fresh())], ["kept", "0"]);
    kept.set_silent(false);
    assert_eq!(outcome(answering(vec![Ok(config_map("edited"))])), "edited");
}
