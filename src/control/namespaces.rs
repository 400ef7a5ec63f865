//! Gives each namespace its `default` ServiceAccount and `kube-root-ca.crt`, and empties one that is terminating.

use std::rc::Rc;

use serde_json::{Value, json};

use super::collector::lasting_kinds;
use super::{Context, Queue};
use crate::api::{self, CONFIG_MAPS, Failure, NAMESPACES, Reply, SERVICE_ACCOUNTS, Selector};
use crate::model::Object;
use crate::store::KINDS;

const ACCOUNT: &str = "default";
const ROOT_CA: &str = "kube-root-ca.crt";

/// `certificate` is the PEM of the API's authority.
pub async fn run(context: Context, certificate: String) {
    let (queue, namespaces) = (Queue::default(), context.caches.of(&NAMESPACES));
    for kind in lasting_kinds() {
        let (queue, namespaces) = (queue.clone(), namespaces.clone());
        context.caches.of(kind.resource).on_change(Box::new(move |old, new| {
            let Some(Object { metadata, .. }) = new.or(old) else { return };
            let Some(namespace) =
                namespaces.get("", if kind.namespaced { &metadata.namespace } else { &metadata.name })
            else {
                return;
            };
            let is_furniture = matches!(metadata.name.as_str(), ACCOUNT | ROOT_CA);
            if !kind.namespaced || is_furniture || namespace.metadata.deletion_timestamp.is_some() {
                queue.add(namespace.metadata.name.clone());
            }
        }));
    }
    queue.run("namespace", &|name| Box::pin(sync(&context, name, &certificate))).await;
}

async fn sync(context: &Context, name: String, certificate: &str) -> Reply<()> {
    match context.api.get(&NAMESPACES.named("", &name)).await {
        Ok(namespace) if namespace.metadata.deletion_timestamp.is_some() => empty(context, &namespace).await,
        Ok(_) => match furnish(context, &name, certificate).await {
            // It has been deleted meanwhile, which brings it back here.
            Err(Failure { code: Failure::FORBIDDEN, message, .. }) if message.contains("being terminated") => Ok(()),
            outcome => outcome,
        },
        Err(failure) => failure.unless_missing(),
    }
}

async fn furnish(Context { api, .. }: &Context, namespace: &str, certificate: &str) -> Reply<()> {
    for (resource, name) in [(&SERVICE_ACCOUNTS, ACCOUNT), (&CONFIG_MAPS, ROOT_CA)] {
        let (at, mut wanted) = (resource.named(namespace, name), json!({"metadata": {"name": name}}));
        if name == ROOT_CA {
            wanted["data"]["ca.crt"] = certificate.into();
        }
        match api.get(&at).await {
            Ok(found)
                if found.to_value()["data"]["ca.crt"] == wanted["data"].get("ca.crt").cloned().unwrap_or_default() => {}
            Ok(_) => drop(api.patch(&at, &wanted).await?),
            Err(Failure { code: Failure::NOT_FOUND, .. }) => {
                drop(api.create(&resource.within(namespace), &wanted).await?)
            }
            Err(failure) => return Err(failure),
        }
    }
    Ok(())
}

/// Whatever is left brings the namespace back here when it goes.
async fn empty(Context { api, caches, .. }: &Context, namespace: &Object) -> Reply<()> {
    let (name, mut is_empty) = (&namespace.metadata.name, true);
    let in_background = json!({"propagationPolicy": "Background"});
    for resource in KINDS.iter().filter(|kind| kind.namespaced).map(|kind| kind.resource) {
        let is_cached = lasting_kinds().any(|kind| kind.resource == resource);
        let mut objects = if is_cached { caches.of(resource).within(name) } else { Vec::new() };
        if objects.is_empty() {
            let listed = api::list_all(&**api, &resource.within(name), &Selector::default()).await?;
            objects.extend(listed.into_iter().map(Rc::new));
        }
        is_empty &= objects.is_empty() || !is_cached;
        for object in objects.iter().filter(|object| object.metadata.deletion_timestamp.is_none()) {
            let at = resource.named(name, &object.metadata.name);
            api.delete(&at, &in_background).await.or_else(Failure::unless_missing)?;
        }
    }
    let mut finalized = namespace.to_value();
    if let (true, Some(Value::Array(finalizers))) = (is_empty, finalized.pointer_mut("/spec/finalizers")) {
        finalizers.retain(|finalizer| finalizer != "kubernetes");
        api.update(&NAMESPACES.named("", name).sub("finalize"), &finalized).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Write;
    use crate::store::tests::{Bench, named, until};

    #[test]
    fn a_namespace_is_furnished_and_goes_once_it_is_empty() {
        let bench = Bench::new();
        let _controller = crate::sys::task::spawn(run(
            Context::new(Rc::new(bench.store.clone()), bench.events.clone()),
            "PEM".into(),
        ));
        let [space, account] = [NAMESPACES.named("", "x"), SERVICE_ACCOUNTS.named("x", ACCOUNT)];
        let [root, held] = [ROOT_CA, "held"].map(|name| CONFIG_MAPS.named("x", name));
        let is_furnished = || bench.get(&root)["data"]["ca.crt"] == "PEM" && !bench.get(&account).is_null();
        bench.create(&NAMESPACES, &named("x"));
        until(&is_furnished);
        bench.delete(&account, &Value::Null);
        bench.patch(&root, &json!({"data": {"ca.crt": "other"}}));
        until(&is_furnished);

        let finalized = json!({"metadata": {"name": "held", "finalizers": ["a.test/hold"]}});
        bench.write(&CONFIG_MAPS.within("x"), Write::Create(&finalized)).unwrap();
        bench.delete(&space, &Value::Null);
        until(&|| bench.get(&root).is_null() && bench.get(&account).is_null());
        assert_eq!(bench.get(&space)["status"]["phase"], "Terminating");
        assert_eq!(bench.write(&CONFIG_MAPS.within("x"), Write::Create(&named("late"))).unwrap_err().code, 403);
        bench.patch(&held, &json!({"metadata": {"finalizers": null}}));
        until(&|| bench.get(&space).is_null());
        assert!(!bench.get(&CONFIG_MAPS.named("kube-system", ROOT_CA)).is_null());
    }
}
