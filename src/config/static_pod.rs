//! Turns a manifest's text into static pods and the other objects that go with them. No I/O.

use std::sync::Arc;

use serde_json::{Value, json};

use super::apply;
use super::merge::LOCAL_ANNOTATIONS;
use crate::api::{NAMESPACES, VOLUMES};
use crate::manifest::{self, Document, Manifest, Problem};
use crate::model::{CONFIG_HASH, FieldError, Object, Pod, VolumeSource, defaults, validate};
use crate::sys::sha256_hex;

pub const REPEATED_KEY: &str = "RepeatedKey";

/// An event quotes this many of a manifest's problems.
const QUOTED_PROBLEMS: usize = 3;

#[derive(Default)]
pub struct Origin<'a> {
    /// How messages name it.
    pub shown: &'a str,
    /// The file's path or the URL. It is part of each pod's hash.
    pub location: &'a [u8],
    pub node_name: &'a str,
    /// A file on this machine is trusted with more than a URL is.
    pub is_file: bool,
    /// Whether there is a store for kinds other than Pods, ConfigMaps and Secrets.
    pub has_store: bool,
    /// The text was good once, perhaps to a version that passed over those kinds. They cannot fail it then.
    pub is_record: bool,
}

#[derive(Clone, Debug)]
pub enum Item {
    Pod(Arc<Pod>),
    Object(Arc<Object>),
}

impl Item {
    /// Such as `Pod default/web-edge1`. Two items with the same name clash.
    pub fn name(&self) -> String {
        let (kind, metadata) = match self {
            Self::Pod(pod) => ("Pod", &pod.metadata),
            Self::Object(object) => (object.kind.as_str(), &object.metadata),
        };
        format!("{kind} {}/{}", metadata.namespace, metadata.name)
    }
}

#[derive(Debug, Default)]
pub struct Contents {
    pub items: Vec<Item>,
    /// The kinds that were passed over, once each.
    pub other_kinds: Vec<String>,
    /// The text of a `REPEATED_KEY` event.
    pub repeated_keys: Option<String>,
}

/// One bad object fails the whole manifest. The error is the text of an event.
pub fn read(origin: &Origin, bytes: &[u8]) -> Result<Contents, String> {
    let Manifest { documents, mut problems, repeated_keys } = manifest::read(origin.shown, bytes);
    let mut contents = Contents::default();
    for document in documents {
        let kind = document.value["kind"].as_str().unwrap_or_default();
        let item = match (document.value["apiVersion"].as_str(), kind) {
            (Some("v1"), "Pod") => static_pod(&document, origin),
            _ if !origin.is_file => Err(error("kind", &format!("a manifest URL may serve only Pods, not {kind}"))),
            (Some("v1"), "ConfigMap" | "Secret") => other_object(&document, origin),
            (Some(version), _) if origin.has_store && apply::resource(version, kind).is_some() => {
                match other_object(&document, origin) {
                    Err(_) if origin.is_record => continue,
                    item => item,
                }
            }
            _ => {
                if !contents.other_kinds.iter().any(|known| known == kind) {
                    contents.other_kinds.push(kind.into());
                }
                continue;
            }
        };
        match item {
            Ok(item) => contents.items.push(item),
            Err(errors) => problems.extend(errors.iter().map(|error| document.problem(error))),
        }
    }
    if problems.is_empty() {
        contents.repeated_keys = (!repeated_keys.is_empty()).then(|| summary(&repeated_keys));
        return Ok(contents);
    }
    // A repeated key may be the cause.
    problems.extend(repeated_keys);
    Err(summary(&problems))
}

fn summary(problems: &[Problem]) -> String {
    let mut quoted: Vec<String> = problems.iter().take(QUOTED_PROBLEMS).map(ToString::to_string).collect();
    if problems.len() > QUOTED_PROBLEMS {
        quoted.push(format!("and {} more", problems.len() - QUOTED_PROBLEMS));
    }
    quoted.join("; ")
}

fn error(field: &str, message: &str) -> Vec<FieldError> {
    vec![FieldError { field: field.into(), message: message.into() }]
}

/// The document as the API server would store a new object, but for defaults. `manifest::read` has checked its
/// types, so the parts that are indexed here and below are maps or absent.
fn as_created(document: &Document) -> Result<Value, Vec<FieldError>> {
    let mut value = document.value.clone();
    let is_blank = |field: &Value| field.as_str().unwrap_or_default().is_empty();
    if is_blank(&value["metadata"]["name"]) {
        return Err(error("metadata.name", "Required value: nothing generates names for manifests"));
    }
    if is_blank(&value["metadata"]["namespace"]) {
        value["metadata"]["namespace"] = "default".into();
    }
    let has_no_namespace = value["kind"] == NAMESPACES.kind || value["kind"] == VOLUMES.kind;
    if let Some(metadata) = value["metadata"].as_object_mut() {
        if has_no_namespace {
            metadata.remove("namespace");
        }
        metadata.remove("deletionTimestamp");
        metadata.remove("deletionGracePeriodSeconds");
    }
    Ok(value)
}

fn complete(value: &mut Value) -> Result<(), Vec<FieldError>> {
    defaults::apply(value);
    let errors = validate::object(value);
    if errors.is_empty() { Ok(()) } else { Err(errors) }
}

fn other_object(document: &Document, origin: &Origin) -> Result<Item, Vec<FieldError>> {
    let mut value = as_created(document)?;
    // What a manifest that was saved from an API server says of that copy. With its owner gone, it would be collected.
    const OF_A_COPY: [&str; 5] = ["uid", "resourceVersion", "creationTimestamp", "generation", "ownerReferences"];
    if let Some(metadata) = value["metadata"].as_object_mut() {
        metadata.retain(|field, _| !OF_A_COPY.contains(&&**field));
    }
    apply::mark(&mut value);
    // Pods read data objects from here. The others go to the store without defaults, to tell what they leave open.
    if value["kind"] == "ConfigMap" || value["kind"] == "Secret" {
        complete(&mut value)?;
    } else if !origin.is_record {
        complete(&mut value.clone())?;
    }
    let object = Object::from_value(&value).map_err(|cause| error("metadata", &cause.to_string()))?;
    Ok(Item::Object(Arc::new(object)))
}

fn static_pod(document: &Document, origin: &Origin) -> Result<Item, Vec<FieldError>> {
    let mut value = as_created(document)?;
    let hash = hash(&document.value, origin);
    let metadata = &mut value["metadata"];
    let name = metadata["name"].as_str().unwrap_or_default();
    metadata["name"] = format!("{name}-{}", origin.node_name.to_ascii_lowercase()).into();
    if metadata["uid"].as_str().unwrap_or_default().is_empty() {
        metadata["uid"] = hash.as_str().into();
    }
    // A manifest saved from a mirror pod carries these, and would never run.
    if let Some(annotations) = metadata["annotations"].as_object_mut() {
        annotations.retain(|key, _| !LOCAL_ANNOTATIONS.contains(&key.as_str()));
    }
    metadata["annotations"][CONFIG_HASH] = hash.into();
    value["spec"]["nodeName"] = origin.node_name.to_ascii_lowercase().into();
    if origin.is_file {
        let toleration = json!({"operator": "Exists", "effect": "NoExecute"});
        match &mut value["spec"]["tolerations"] {
            Value::Array(tolerations) if tolerations.contains(&toleration) => {}
            Value::Array(tolerations) => tolerations.push(toleration),
            absent => *absent = Value::Array(vec![toleration]),
        }
    }
    value["status"] = json!({"phase": "Pending"});
    complete(&mut value)?;
    let pod = Pod::from_value(&value).map_err(|cause| error("spec", &cause.to_string()))?;
    let errors = forbidden(&pod, origin);
    if errors.is_empty() { Ok(Item::Pod(Arc::new(pod))) } else { Err(errors) }
}

/// Covers the manifest before defaulting, so that an upgrade which adds a default restarts nothing.
fn hash(manifest: &Value, origin: &Origin) -> String {
    let node_name = if origin.is_file { origin.node_name.to_ascii_lowercase() } else { String::new() };
    let mut hash = sha256_hex(&[manifest.to_string().as_bytes(), node_name.as_bytes(), origin.location].join(&0));
    hash.truncate(32);
    hash
}

/// What needs an API server and, for a pod from a URL, what would reach this machine's files or Secrets unasked.
fn forbidden(pod: &Pod, &Origin { is_file, has_store, .. }: &Origin) -> Vec<FieldError> {
    const API: &str = "a static pod may not refer to API objects";
    const DATA: &str = "a pod from a URL may not refer to ConfigMaps or Secrets";
    const HOST: &str = "`image: host` is only for pods in the manifest folder";
    let mut errors = Vec::new();
    let mut forbid = |found: bool, field: std::fmt::Arguments, why: &str| {
        if found && (why == API || !is_file) {
            errors.push(FieldError { field: format!("spec.{field}"), message: format!("Forbidden: {why}") });
        }
    };
    let spec = &pod.spec;
    forbid(!spec.service_account_name.is_empty(), format_args!("serviceAccountName"), API);
    forbid(!spec.resource_claims.is_empty(), format_args!("resourceClaims"), API);
    forbid(!spec.image_pull_secrets.is_empty(), format_args!("imagePullSecrets"), DATA);
    for (at, volume) in spec.volumes.iter().enumerate() {
        let (api, data) = match &volume.source {
            VolumeSource::ConfigMap(_) | VolumeSource::Secret(_) => (false, true),
            VolumeSource::PersistentVolumeClaim(_) => (!has_store, false),
            VolumeSource::Other(kind) => (["csi", "ephemeral", "glusterfs", "azureFile"].contains(&&**kind), false),
            VolumeSource::Projected(volume) => (
                volume.sources.iter().any(|source| {
                    source.service_account_token.is_some()
                        || source.cluster_trust_bundle.is_some()
                        || source.pod_certificate.is_some()
                }),
                volume.sources.iter().any(|source| source.config_map.is_some() || source.secret.is_some()),
            ),
            _ => (false, false),
        };
        forbid(api || data, format_args!("volumes[{at}]"), if api { API } else { DATA });
    }
    for (list, containers) in [("initContainers", &spec.init_containers), ("containers", &spec.containers)] {
        for (at, container) in containers.iter().enumerate() {
            let is_host = crate::image::Reference::parse(&container.image).is_ok_and(|image| image.is_host());
            forbid(is_host, format_args!("{list}[{at}].image"), HOST);
            forbid(!container.env_from.is_empty(), format_args!("{list}[{at}].envFrom"), DATA);
            for (variable, env) in container.env.iter().enumerate() {
                let from = env.value_from.as_ref();
                let data = from.is_some_and(|from| from.config_map_key_ref.is_some() || from.secret_key_ref.is_some());
                forbid(data, format_args!("{list}[{at}].env[{variable}].valueFrom"), DATA);
            }
        }
    }
    errors
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::testing::manifest;

    const FILE: Origin = Origin {
        shown: "web.yaml",
        location: b"/m/web.yaml",
        node_name: "Edge1",
        is_file: true,
        has_store: false,
        is_record: false,
    };
    const URL: Origin = Origin { shown: "url", location: b"http://h/pods", is_file: false, ..FILE };

    fn pod(origin: &Origin, text: &str) -> Arc<Pod> {
        match &read(origin, text.as_bytes()).unwrap().items[..] {
            [Item::Pod(pod)] => pod.clone(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_node_fills_in_its_part() {
        for (origin, tolerations) in
            [(FILE, json!([{"operator": "Exists", "effect": "NoExecute"}])), (URL, json!(null))]
        {
            let pod = pod(&origin, &manifest("web", "one"));
            assert_eq!((pod.full_name().as_str(), pod.spec.node_name.as_str()), ("web-edge1_default", "edge1"));
            assert_eq!(pod.metadata.uid, pod.metadata.annotation(CONFIG_HASH));
            let value = pod.to_value();
            assert_eq!(value["status"]["phase"], "Pending");
            assert_eq!(value["spec"]["restartPolicy"], "Always");
            assert_eq!(value["spec"]["tolerations"], tolerations);
        }
    }

    #[test]
    fn the_hash_follows_content_and_origin_but_not_form() {
        let (text, uid) = (manifest("web", "one"), |origin: &Origin, text: &str| pod(origin, text).key());
        let json = r#"{"spec": {"containers": [{"image": "one", "name": "main"}]},
            "kind": "Pod", "apiVersion": "v1", "metadata": {"name": "web"}}"#;
        // Fixed, because a release that changed it would restart every static pod.
        let first = "98da2713766c12bb6c7c1ae563f6a879";
        for same in [&text, &format!("# note\n{text}\n"), json] {
            assert_eq!(uid(&FILE, same), first);
        }
        assert_ne!(uid(&FILE, &manifest("web", "two")), first);
        assert_ne!(uid(&Origin { location: b"/m/renamed.yaml", ..FILE }, &text), first);
        assert_ne!(uid(&Origin { node_name: "edge2", ..FILE }, &text), first);
        assert_ne!(uid(&URL, &text), uid(&Origin { location: b"http://h/other", ..URL }, &text));
    }

    #[test]
    fn the_hash_follows_content_under_a_fixed_uid() {
        let [one, two] = ["one", "two"].map(|image| pod(&FILE, &manifest("web\n  uid: fixed", image)));
        assert_eq!([&one.metadata.uid, &two.metadata.uid], ["fixed"; 2]);
        assert_ne!(one.metadata.annotation(CONFIG_HASH), two.metadata.annotation(CONFIG_HASH));
    }

    #[test]
    fn a_manifest_saved_from_a_terminating_mirror_runs() {
        let saved = "web\n  deletionTimestamp: '2030-01-01T00:00:00Z'\n  annotations: {kubernetes.io/config.mirror: x}";
        let pod = pod(&FILE, &(manifest(saved, "one") + "status: {phase: Failed}\n"));
        assert!(!pod.is_mirror() && pod.metadata.deletion_timestamp.is_none());
        assert_eq!(pod.to_value()["status"]["phase"], "Pending");
    }

    #[test]
    fn references_are_refused_by_origin_at_their_line() {
        for (extra, field, file_may) in [
            ("  serviceAccountName: x", "serviceAccountName", false),
            ("  resourceClaims: [{name: x, resourceClaimName: x}]", "resourceClaims", false),
            ("  volumes: [{name: v, persistentVolumeClaim: {claimName: x}}]", "volumes[0]", false),
            ("  volumes: [{name: v, csi: {driver: x}}]", "volumes[0]", false),
            ("  volumes: [{name: v, configMap: {name: x}}]", "volumes[0]", true),
            ("  volumes: [{name: v, projected: {sources: [{secret: {name: x}}]}}]", "volumes[0]", true),
            ("  imagePullSecrets: [{name: x}]", "imagePullSecrets", true),
            ("    envFrom: [{secretRef: {name: x}}]", "containers[0].envFrom", true),
            ("    env: [{name: A, valueFrom: {secretKeyRef: {name: x, key: k}}}]", "containers[0].env[0]", true),
            ("  initContainers: [{name: init, image: host}]", "initContainers[0].image", true),
        ] {
            let text = manifest("web", "one") + extra;
            assert_eq!(read(&FILE, text.as_bytes()).is_ok(), file_may, "{extra}");
            let problem = read(&URL, text.as_bytes()).unwrap_err();
            assert!(problem.starts_with("url:9: ") && problem.contains(&format!("spec.{field}")), "{problem}");
        }
    }

    #[test]
    fn a_file_may_mix_kinds_and_a_url_may_not() {
        let others = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\nstringData: {k: v}\n---\n\
            apiVersion: example.com/v1\nkind: Pod\nmetadata: {name: p}\n---\n\
            apiVersion: rbac.authorization.k8s.io/v1\nkind: Role\nmetadata: {name: r}\n---\n";
        let text = others.repeat(2) + &manifest("web", "one");
        let contents = read(&FILE, text.as_bytes()).unwrap();
        let names: Vec<_> = contents.items.iter().map(Item::name).collect();
        assert_eq!(names, ["Secret default/s", "Secret default/s", "Pod default/web-edge1"]);
        assert_eq!(contents.other_kinds, ["Pod", "Role"]);
        let problem = read(&URL, text.as_bytes()).unwrap_err();
        assert!(problem.contains("only Pods, not Secret") && problem.ends_with("and 3 more"), "{problem}");
    }

    #[test]
    fn a_kind_that_an_earlier_version_passed_over_cannot_cost_a_recorded_pod() {
        for metadata in ["{generateName: job-}", "{name: no-template}"] {
            let text = manifest("web", "one") + "---\napiVersion: batch/v1\nkind: Job\nmetadata: " + metadata;
            assert!(read(&Origin { has_store: true, ..FILE }, text.as_bytes()).is_err());
            let contents = read(&Origin { has_store: true, is_record: true, ..FILE }, text.as_bytes()).unwrap();
            assert_eq!(contents.items[0].name(), "Pod default/web-edge1");
        }
    }

    #[test]
    fn a_saved_object_belongs_to_its_file_alone() {
        let text = "{apiVersion: v1, kind: Secret, metadata: {name: s, ownerReferences: \
            [{apiVersion: v1, kind: Pod, name: gone, uid: u}]}}";
        let items = read(&FILE, text.as_bytes()).unwrap().items;
        assert!(matches!(&items[..], [Item::Object(secret)] if secret.metadata.owner_references.is_empty()));
    }

    #[test]
    fn one_bad_object_fails_the_manifest() {
        for bad in [
            "{apiVersion: v1, kind: Pod, metadata: {generateName: x}, spec: {containers: [{name: a, image: b}]}}",
            "{apiVersion: v1, kind: Pod, metadata: {name: x}}",
            "{apiVersion: v1, kind: Pod, metadata: null, spec: null}",
            "{apiVersion: v1, kind: Pod, metadata: {name: x, annotations: []}, spec: 3}",
            "{apiVersion: v1, kind: ConfigMap, metadata: {name: x}, data: {'a/b': c}}",
        ] {
            let problem = read(&FILE, format!("{}---\n{bad}", manifest("web", "one")).as_bytes()).unwrap_err();
            assert!(problem.starts_with("web.yaml:10: "), "{problem}");
        }
    }
}
