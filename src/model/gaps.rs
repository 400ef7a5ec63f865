//! What a valid object may ask for and a standalone node does not give. A pod's fields are in `node::support`.

use serde_json::Value;

struct Gap {
    kind: &'static str,
    field: &'static str,
    /// Takes the field's value, which is set, and the object's spec.
    applies: fn(&Value, &Value) -> bool,
    message: &'static str,
}

const fn gap(kind: &'static str, field: &'static str, applies: fn(&Value, &Value) -> bool, why: &'static str) -> Gap {
    Gap { kind, field, applies, message: why }
}

const CLAIM: &str = "PersistentVolumeClaim";
const VOLUME: &str = "PersistentVolume";
const NO_ROLLBACK: &str = "It has no effect here. Put it in the metadata of a static pod or of the Deployment itself.";
const NO_BLOCK: &str = "Block volumes are not implemented. Mount the device as a hostPath.";

const GAPS: &[Gap] = &[
    gap("DaemonSet", "metadata.annotations.coracle/rollback-after", |_, _| true, NO_ROLLBACK),
    gap("DaemonSet", "spec.template.metadata.annotations.coracle/rollback-after", |_, _| true, NO_ROLLBACK),
    gap("Deployment", "spec.template.metadata.annotations.coracle/rollback-after", |_, _| true, NO_ROLLBACK),
    gap(
        "Service",
        "spec.ipFamilies",
        |families, spec| spec["clusterIP"] != "None" && (families[0] == "IPv6" || families[1] == "IPv6"),
        "A standalone node's Services are IPv4 only.",
    ),
    gap(
        "Service",
        "spec.ipFamilyPolicy",
        |policy, spec| spec["clusterIP"] != "None" && policy == "RequireDualStack",
        "A standalone node's Services are IPv4 only. Use PreferDualStack.",
    ),
    gap(
        "Service",
        "spec.externalIPs",
        |list, _| list.as_array().into_iter().flatten().any(|ip| ip.as_str().is_some_and(|ip| ip.contains(':'))),
        "A standalone node's Services are IPv4 only.",
    ),
    gap(
        "Service",
        "spec.loadBalancerClass",
        |_, _| true,
        "Only the built-in load balancer exists. Remove the field to use that.",
    ),
    gap(
        "Service",
        "spec.loadBalancerIP",
        |_, _| true,
        "A standalone node's load balancer listens on the node's own address.",
    ),
    gap("Service", "spec.healthCheckNodePort", |_, _| true, "Nothing answers on this port."),
    gap(
        "EndpointSlice",
        "addressType",
        |family, _| family != "IPv4",
        "A standalone node's Services reach IPv4 addresses only.",
    ),
    gap(
        CLAIM,
        "spec.storageClassName",
        |class, spec| spec["volumeName"].is_null() && !matches!(class.as_str(), Some("" | "local-path" | "standard")),
        "There are no storage classes. Unless a PersistentVolume has this class, the claim gets a local folder.",
    ),
    gap(CLAIM, "spec.dataSourceRef", |_, _| true, "A claim cannot be filled from a source."),
    gap(CLAIM, "spec.volumeAttributesClassName", |class, _| class != "", "There are no volume attribute classes."),
    gap(CLAIM, "spec.volumeMode", |mode, _| mode == "Block", NO_BLOCK),
    gap(VOLUME, "spec.volumeMode", |mode, _| mode == "Block", NO_BLOCK),
    gap(
        VOLUME,
        "spec",
        |spec, _| spec["hostPath"].is_null() && spec["local"].is_null(),
        "Only hostPath and local volumes are implemented. Mount the storage on the machine, and use one of those.",
    ),
    gap(VOLUME, "spec.mountOptions", |_, _| true, "Mount options are not applied."),
    gap(
        VOLUME,
        "spec.persistentVolumeReclaimPolicy",
        |policy, _| policy != "Retain",
        "The data of a volume that coracle did not make is always retained.",
    ),
];

/// Each field at fault, with whole sentences. The object must have its defaults.
pub fn standalone(object: &Value) -> impl Iterator<Item = (&'static str, &'static str)> {
    let applies = move |gap: &&Gap| {
        let value = gap.field.split('.').fold(object, |value, name| &value[name]);
        object["kind"] == gap.kind && !value.is_null() && (gap.applies)(value, &object["spec"])
    };
    GAPS.iter().filter(applies).map(|gap| (gap.field, gap.message))
}
