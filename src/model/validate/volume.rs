//! A pod's volumes, and the kinds that a node provides by itself.

use super::cursor::Seen;
use super::names::{dns_label, dns_subdomain, no_backsteps, volume_file};
use super::{At, container, resources, storage};
use crate::model::Quantity;

/// In the API server's order, which decides which of two kinds it blames.
const KINDS: &str = "emptyDir hostPath gitRepo gcePersistentDisk awsElasticBlockStore secret nfs iscsi glusterfs \
                     flocker persistentVolumeClaim rbd cinder cephfs quobyte downwardAPI fc flexVolume configMap \
                     azureFile vsphereVolume photonPersistentDisk portworxVolume azureDisk storageos projected \
                     scaleIO csi ephemeral";

/// The names of a pod's valid volumes.
#[derive(Default)]
pub struct Volumes {
    pub names: Seen,
    /// Those that may be block devices.
    pub claims: Seen,
}

pub fn volumes(spec: &At, pod_name: &str) -> Volumes {
    let mut generated = Seen::new();
    spec.each("volumes", &mut |volume| {
        if volume.has("ephemeral") && !pod_name.is_empty() {
            generated.insert(format!("{pod_name}-{}", volume.text("name")));
        }
    });
    let mut valid = Volumes::default();
    spec.each("volumes", &mut |volume| {
        let (name, errors) = (volume.get("name"), volume.errors());
        volume.exactly_one(KINDS, &mut |kind, source| of_kind(kind, source, volume));
        if name.required_as(dns_label) && valid.names.contains(name.str()) {
            name.duplicate();
        }
        if volume.has("ephemeral") && !pod_name.is_empty() && volume.errors() == errors {
            name.text_must_be(&format!("{pod_name}-{}", name.str()), dns_subdomain);
        }
        if volume.errors() == errors {
            valid.names.insert(name.str().into());
            if volume.count("persistentVolumeClaim ephemeral") > 0 {
                valid.claims.insert(name.str().into());
            }
        }
        let claim = volume.get("persistentVolumeClaim.claimName");
        if generated.contains(claim.str()) {
            claim.invalid("is the claim that one of this pod's ephemeral volumes makes");
        }
    });
    valid
}

pub fn of_kind(kind: &str, source: &At, volume: &At) {
    source.get("defaultMode").between(0, 0o777);
    match kind {
        "emptyDir" if resources::amount(&source.get("sizeLimit")) < Quantity::default() => {
            source.get("sizeLimit").forbidden("must not be negative");
        }
        "emptyDir" => {}
        "hostPath" if source.text("path").is_empty() => source.require("path"),
        "hostPath" => {
            source.get("path").must_be(no_backsteps);
            source.get("type").one_of(" DirectoryOrCreate Directory FileOrCreate File Socket CharDevice BlockDevice");
        }
        "secret" | "configMap" => {
            source.require(if kind == "secret" { "secretName" } else { "name" });
            source.each("items", &mut key_to_path);
        }
        "downwardAPI" => source.each("items", &mut |item| downward_file(&source.holding(item.value))),
        "projected" => projected(source),
        "persistentVolumeClaim" => source.require("claimName"),
        _ => storage::of_kind(kind, source, volume),
    }
}

fn key_to_path(item: &At) {
    item.require("key");
    file(item);
}

fn file(item: &At) {
    item.get("path").required_as(volume_file);
    item.get("mode").between(0, 0o777);
}

fn downward_file(item: &At) {
    file(item);
    if item.count("fieldRef resourceFieldRef") != 1 {
        item.invalid("each item needs exactly one of fieldRef and resourceFieldRef");
    }
    if item.has("fieldRef") {
        let fields = "metadata.name metadata.namespace metadata.uid metadata.labels metadata.annotations";
        container::field_selector(&item.get("fieldRef"), fields);
    } else {
        item.given("resourceFieldRef", &mut |selector| resources::field_selector(selector, true));
    }
}

fn projected(volume: &At) {
    let mut paths = Seen::new();
    let mut claim_path = |item: &At| {
        let path = item.get("path");
        if !path.str().is_empty() && !paths.insert(path.str().into()) {
            volume.holding(path.value).invalid("two files have this path");
        }
    };
    volume.each("sources", &mut |source| {
        for kind in ["secret", "configMap"] {
            source.given(kind, &mut |object| {
                object.require("name");
                object.each("items", &mut key_to_path);
                object.each("items", &mut claim_path);
            });
        }
        let downward = source.get("downwardAPI");
        downward.each("items", &mut |item| downward_file(&downward.holding(item.value)));
        downward.each("items", &mut claim_path);
        source.given("serviceAccountToken", &mut |token| {
            token.get("expirationSeconds").between(600, 1 << 32);
            volume.holding(token.value).get("path").required_as(volume_file);
        });
        if source.count("secret configMap downwardAPI serviceAccountToken") > 1 {
            source.forbidden("each source can be of only one kind");
        }
    });
}
