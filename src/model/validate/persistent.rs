//! PersistentVolumes and their claims.

use super::names::{dns_label, dns_subdomain, no_backsteps};
use super::{At, placement, resources, storage, volume};
use crate::model::Quantity;

/// In the API server's order, which decides which of two kinds it blames.
const KINDS: &str = "hostPath gcePersistentDisk awsElasticBlockStore glusterfs flocker nfs rbd quobyte cephfs iscsi \
                     cinder fc flexVolume azureFile vsphereVolume photonPersistentDisk portworxVolume azureDisk \
                     scaleIO local storageos csi";

pub fn volume(object: &At, old: Option<&At>) {
    let spec = object.get("spec");
    storage::access_modes(&spec);
    storage::class_and_mode(&spec);
    let capacity = spec.get("capacity");
    if !capacity.has("storage") {
        capacity.missing("give the amount of storage");
    }
    capacity.entries(&mut |name, amount| {
        capacity.holding(&name.into()).one_of("storage");
        if resources::amount(amount) <= Quantity::default() {
            amount.invalid("must be more than zero");
        }
    });
    let policy = spec.get("persistentVolumeReclaimPolicy");
    policy.one_of("Delete Recycle Retain");
    let path = spec.text("hostPath.path");
    if policy.str() == "Recycle" && path.starts_with('/') && path.split('/').all(|part| matches!(part, "" | ".")) {
        policy.forbidden("the root folder cannot be recycled");
    }
    spec.given("nodeAffinity", &mut |affinity| {
        if affinity.get("required").required() {
            placement::node_selector(&affinity.get("required"));
        }
    });
    spec.exactly_one(KINDS, &mut |kind, at| source(kind, at, object));
    spec.given("volumeAttributesClassName", &mut |class| {
        class.required();
        spec.require("csi");
    });
    let Some(old) = old else { return };
    let old = old.get("spec");
    if KINDS.split(' ').any(|kind| spec.changed(&old, kind)) {
        spec.get("persistentvolumesource").forbidden("where a volume's data is cannot change");
    }
    object.renamed("spec", "").immutable(&old, "volumeMode");
    if old.has("nodeAffinity") {
        object.renamed("spec", "").immutable(&old, "nodeAffinity");
    }
    if old.has("volumeAttributesClassName") {
        spec.require("volumeAttributesClassName");
    }
}

fn source(kind: &str, source: &At, object: &At) {
    let spec = object.get("spec");
    match kind {
        "local" => {
            source.get("path").required_as(no_backsteps);
            spec.require("nodeAffinity");
        }
        "csi" => {
            source.get("driver").required_as(storage::csi_driver);
            source.require("volumeHandle");
            for name in [
                "controllerPublishSecretRef",
                "controllerExpandSecretRef",
                "nodePublishSecretRef",
                "nodeExpandSecretRef",
            ] {
                source.given(name, &mut |secret| {
                    secret.get("name").required_as(dns_subdomain);
                    secret.get("namespace").required_as(dns_label);
                });
            }
        }
        _ => {
            volume::of_kind(kind, source, &spec);
            match kind {
                "cinder" | "storageos" => source.given("secretRef", &mut |secret| secret.require("namespace")),
                "iscsi" => source.given("secretRef", &mut |secret| secret.require("name")),
                "glusterfs" => source.get("endpointsNamespace").optional_as(dns_label),
                "azureFile" => source.given("secretNamespace", &mut |namespace| _ = namespace.required()),
                _ => {}
            }
        }
    }
}

pub fn claim(object: &At, old: Option<&At>) {
    let spec = object.get("spec");
    storage::claim_spec(&spec);
    let Some(old_claim) = old else { return };
    let old = old_claim.get("spec");
    let is_bound = old_claim.text("status.phase") == "Bound";
    // What was left open may be settled once.
    let mut free = String::new();
    for name in ["volumeName", "storageClassName"].into_iter().filter(|name| !old.has(name)) {
        free.extend([name, " "]);
    }
    if is_bound {
        free.push_str("resources.requests.storage volumeAttributesClassName");
    }
    if spec.changed_beyond(&old, &free) {
        spec.forbidden(
            "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
        );
    }
    let (size, capacity) = (spec.get("resources.requests.storage"), old_claim.get("status.capacity.storage"));
    if resources::amount(&size) < resources::amount(&old.get("resources.requests.storage"))
        && resources::amount(&size) <= resources::amount(&capacity)
    {
        size.forbidden("cannot be less than status.capacity");
    }
    object.renamed("spec", "").immutable(&old, "volumeMode");
    const CLASS: &str = "volume.beta.kubernetes.io/storage-class";
    if object.value["metadata"]["annotations"][CLASS] != old_claim.value["metadata"]["annotations"][CLASS] {
        object.get("metadata.annotations").get(CLASS).invalid("field is immutable");
    }
}
