//! Volumes that need a storage driver. coracle runs none, but judges them so that `check` matches a cluster.

use super::names::{Verdict, descending_path, dns_label, dns_subdomain};
use super::{At, metadata, resources};
use crate::model::Quantity;

pub fn of_kind(kind: &str, source: &At, volume: &At) {
    match kind {
        "gitRepo" => {
            source.require("repository");
            source.get("directory").optional_as(descending_path);
        }
        "gcePersistentDisk" => {
            let disk = volume.renamed(kind, "persistentDisk");
            disk.require("pdName");
            disk.get("partition").between(0, 255);
        }
        "awsElasticBlockStore" => {
            source.require("volumeID");
            source.get("partition").between(0, 255);
        }
        "nfs" => {
            source.require("server");
            source
                .get("path")
                .required_as(|path| path.starts_with('/').then_some(()).ok_or("must be an absolute path"));
        }
        "iscsi" => iscsi(source, volume),
        "glusterfs" => source.require("endpoints path"),
        "flocker" => {
            if source.count("datasetName datasetUUID") != 1 {
                source.invalid("give exactly one of datasetName and datasetUUID");
            }
            if source.text("datasetName").contains('/') {
                source.get("datasetName").invalid("must not contain `/`");
            }
        }
        "rbd" => source.require("monitors image"),
        "cinder" => {
            source.require("volumeID");
            secret_name(source, "secretRef");
        }
        "cephfs" => source.require("monitors"),
        "quobyte" => quobyte(source),
        "fc" => {
            if source.count("targetWWNs wwids") != 1 {
                source.get("targetWWNs").invalid("give exactly one of targetWWNs and wwids");
            }
            if source.has("targetWWNs") && source.get("lun").required() {
                source.get("lun").between(0, 255);
            }
        }
        "flexVolume" => {
            source.require("driver");
            source.get("options").entries(&mut |key, option| {
                let domain = format!(".{}", key.split('/').next().unwrap_or("").to_ascii_lowercase());
                if domain.ends_with(".kubernetes.io") || domain.ends_with(".k8s.io") {
                    option.holding(&key.into()).invalid("the domains kubernetes.io and k8s.io are reserved");
                }
            });
        }
        "azureFile" => source.require("secretName shareName"),
        "vsphereVolume" => source.require("volumePath"),
        "photonPersistentDisk" => source.require("pdID"),
        "portworxVolume" => source.require("volumeID"),
        "azureDisk" => {
            source.require("diskName diskURI");
            source.get("cachingMode").one_of("None ReadOnly ReadWrite");
            source.get("kind").one_of("Shared Dedicated Managed");
            let start = if source.text("kind") == "Managed" { "/subscriptions/" } else { "https://" };
            if !source.text("diskURI").starts_with(start) {
                source.get("diskURI").invalid(&format!("must start with {start}"));
            }
        }
        "storageos" => {
            source.get("volumeName").required_as(dns_label);
            source.get("volumeNamespace").optional_as(dns_label);
            secret_name(source, "secretRef");
        }
        "scaleIO" => source.require("gateway system volumeName"),
        "csi" => {
            source.get("driver").required_as(csi_driver);
            source.given("nodePublishSecretRef", &mut |secret| {
                if secret.get("name").required() {
                    source.get("name").text_must_be(secret.text("name"), dns_subdomain);
                }
            });
        }
        "ephemeral" => {
            let template = source.get("volumeClaimTemplate");
            if template.required() {
                template_metadata(&template.get("metadata"));
                claim_spec(&template.get("spec"));
            }
        }
        _ => {}
    }
}

fn secret_name(source: &At, field: &str) {
    source.given(field, &mut |secret| secret.require("name"));
}

pub fn csi_driver(name: &str) -> Verdict {
    if name.len() > 63 { Err("must be at most 63 characters") } else { dns_subdomain(&name.to_ascii_lowercase()) }
}

fn iscsi(source: &At, volume: &At) {
    source.require("targetPortal");
    source.get("iqn").required_as(iscsi_name);
    source.renamed("initiatorName", "initiatorname").optional_as(iscsi_name);
    source.get("lun").between(0, 255);
    if source.count("chapAuthDiscovery chapAuthSession") > 0 {
        source.require("secretRef");
    }
    if source.has("initiatorName") && volume.text("name").len() + source.text("targetPortal").len() >= 64 {
        volume.get("name").invalid("with the target portal it must be under 64 characters when initiatorName is set");
    }
}

fn iscsi_name(name: &str) -> Verdict {
    let is_id =
        |id: &str, length: usize| id.len() == length + 1 && id.bytes().skip(1).all(|byte| byte.is_ascii_alphanumeric());
    let is_qualified = |rest: &str| {
        let (date, rest) = rest.split_at_checked(9)?;
        let (authority, target) = rest.split_once(':')?;
        let is_date = date
            .bytes()
            .zip(*b".0000-00.")
            .all(|(byte, like)| if like == b'0' { byte.is_ascii_digit() } else { byte == like });
        let is_authority = authority.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
        let is_target = !target.contains(|c: char| c.is_ascii_whitespace() || ",;*&$|".contains(c));
        Some(is_date && is_authority && is_target && !authority.is_empty() && !target.is_empty())
    };
    let is_good = match name.split_at_checked(3) {
        Some(("iqn", rest)) => is_qualified(rest) == Some(true),
        Some(("eui", id)) => is_id(id, 16),
        Some(("naa", id)) => is_id(id, 32),
        _ => false,
    };
    is_good.then_some(()).ok_or("must be an iSCSI name that starts with iqn, eui or naa")
}

fn quobyte(source: &At) {
    let registry = source.get("registry");
    let has_port =
        |pair: &str| pair.rsplit_once(':').is_some_and(|(host, _)| !host.contains(':') || host.ends_with(']'));
    if registry.required() {
        if source.text("tenant").len() > 64 {
            source.get("tenant").too_long(64);
        } else if !registry.str().split(',').all(has_port) {
            registry.invalid("must be HOST:PORT pairs separated by commas");
        }
    }
    source.require("volume");
}

fn template_metadata(meta: &At) {
    metadata::labels(&meta.get("labels"));
    metadata::annotations(&meta.get("annotations"));
    meta.entries(&mut |name, _| {
        if name != "labels" && name != "annotations" {
            meta.forbid(name, "a claim template can have only labels and annotations");
        }
    });
}

pub fn access_modes(spec: &At) {
    let modes = spec.get("accessModes");
    modes.required();
    spec.each("accessModes", &mut |mode| {
        modes.holding(mode.value).one_of("ReadWriteOnce ReadOnlyMany ReadWriteMany ReadWriteOncePod");
    });
    let exclusive = modes.list().iter().filter(|mode| *mode == "ReadWriteOncePod").count();
    if exclusive > 0 && exclusive < modes.list().len() {
        modes.forbidden("ReadWriteOncePod cannot be given along with other modes");
    }
}

pub fn claim_spec(spec: &At) {
    access_modes(spec);
    metadata::label_selector(&spec.get("selector"));
    let requests = spec.renamed("resources.requests", "resources");
    let storage = requests.key("storage");
    if storage.required() && resources::amount(&storage) <= Quantity::default() {
        storage.invalid("must be more than zero");
    }
    class_and_mode(spec);
    data_sources(spec);
}

pub fn class_and_mode(spec: &At) {
    for class in ["storageClassName", "volumeAttributesClassName"] {
        if !spec.text(class).is_empty() {
            spec.get(class).must_be(dns_subdomain);
        }
    }
    spec.get("volumeMode").one_of("Block Filesystem");
}

fn data_sources(spec: &At) {
    for field in ["dataSource", "dataSourceRef"] {
        spec.given(field, &mut |source| {
            source.require("name kind");
            if !source.text("apiGroup").is_empty() {
                source.get("apiGroup").must_be(dns_subdomain);
            } else if source.text("kind") != "PersistentVolumeClaim" {
                source.renamed("kind", "").invalid("must be PersistentVolumeClaim when there is no apiGroup");
            }
        });
    }
    let (old, new) = (spec.get("dataSource"), spec.get("dataSourceRef"));
    if !new.text("namespace").is_empty() {
        new.get("namespace").must_be(dns_label);
        if old.is_set() {
            spec.invalid("dataSource cannot be given when dataSourceRef has a namespace");
        }
    } else if old.is_set()
        && new.is_set()
        && ["apiGroup", "kind", "name"].iter().any(|name| old.value[name] != new.value[name])
    {
        spec.invalid("dataSource and dataSourceRef must agree");
    }
}
