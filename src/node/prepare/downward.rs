//! What a pod may be told about itself, in variables and in files.

use std::fmt::Write;
use std::net::IpAddr;

use super::resources::container_limit;
use crate::control::placement::{CPU, MEMORY, STORAGE, amount};
use crate::model::{Container, Pod, ResourceFieldSelector, StringMap};
use crate::node::Facts;
use crate::sys::{Error, Result};

pub fn field(pod: &Pod, path: &str, facts: &Facts, pod_ips: &[IpAddr]) -> Result<String> {
    let (meta, address) = (&pod.metadata, |ip: Option<IpAddr>| ip.map(|ip| ip.to_string()).unwrap_or_default());
    let entry = |map: &StringMap, key| map.get(key).cloned().unwrap_or_default();
    Ok(match path.strip_suffix("']").and_then(|path| path.split_once("['")).ok_or(path) {
        Ok(("metadata.labels", key)) => entry(&meta.labels, key),
        Ok(("metadata.annotations", key)) => entry(&meta.annotations, key),
        Err("metadata.labels") => lines(&meta.labels),
        Err("metadata.annotations") => lines(&meta.annotations),
        Err("metadata.name") => meta.name.clone(),
        Err("metadata.namespace") => meta.namespace.clone(),
        Err("metadata.uid") => meta.uid.clone(),
        Err("spec.nodeName" | "spec.host") => facts.name.clone(),
        Err("spec.serviceAccountName") => pod.spec.service_account_name.clone(),
        Err("status.hostIP" | "status.hostIPs") => address(facts.ip),
        Err("status.podIP") => address(pod_ips.first().copied()),
        Err("status.podIPs") => pod_ips.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(","),
        _ => return Err(Error::new(format!("unsupported fieldPath: {path}"))),
    })
}

/// `key="value"`, quoted as Go does it, since that is how programs read these files back.
fn lines(map: &StringMap) -> String {
    let mut out = String::new();
    for (key, value) in map {
        out.extend([key, "=\""]);
        for c in value.chars() {
            let code = u32::from(c);
            let unseen = c.is_control()
                || (c.is_whitespace() && c != ' ')
                || matches!(code, 0xad | 0x200b..=0x200f | 0x202a..=0x202e | 0x2060..=0x206f | 0xe000..=0xf8ff | 0xfeff);
            let _ = match code {
                0x22 | 0x5c => write!(out, "\\{c}"),
                7..=13 => write!(out, "\\{}", char::from(b"abtnvfr"[code as usize - 7])),
                ..0x80 if unseen => write!(out, "\\x{code:02x}"),
                _ if unseen => write!(out, "\\u{code:04x}"),
                _ => out.write_char(c),
            };
        }
        out.push_str("\"\n");
    }
    out.pop();
    out
}

/// A limit that is not set reads as all that the node can give. `own` serves when the selector names no container.
pub fn resource(pod: &Pod, own: Option<&Container>, selector: &ResourceFieldSelector, facts: &Facts) -> Result<String> {
    let named = &selector.container_name;
    let container = if named.is_empty() { own } else { pod.container(named) };
    let container = container.ok_or_else(|| Error::new(format!("container {named} not found")))?;
    let (side, name) = selector.resource.split_once('.').unwrap_or_default();
    let value = match side {
        "requests" => amount(&container.resources.requests, name).unwrap_or(0),
        "limits" => container_limit(pod, container, name).unwrap_or(match name {
            CPU => facts.allocatable.milli_cpu,
            MEMORY => facts.allocatable.memory_bytes,
            STORAGE => facts.allocatable.storage_bytes,
            _ => 0,
        }),
        _ => return Err(Error::new(format!("unsupported container resource: {}", selector.resource))),
    };
    let (divisor, one) = if name == CPU { (selector.divisor.milli(), 1000) } else { (selector.divisor.value(), 1) };
    Ok(value.unsigned_abs().div_ceil(if divisor > 0 { divisor.unsigned_abs() } else { one }).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FromJson;
    use crate::node::prepare::fixtures::{facts, pod};
    use serde_json::json;

    #[test]
    fn fields_are_bare_and_maps_are_quoted() {
        let mut pod = pod(json!({}));
        pod.metadata.annotations =
            [("b".into(), "\"x\"\\\n\t\x1b\u{a0}\u{e9}".into()), ("a".into(), "1".into())].into();
        for (path, want) in [
            ("metadata.annotations", "a=\"1\"\nb=\"\\\"x\\\"\\\\\\n\\t\\x1b\\u00a0\u{e9}\""),
            ("metadata.annotations['a']", "1"),
            ("metadata.labels['absent']", ""),
            ("metadata.labels", ""),
            ("status.hostIPs", "192.0.2.1"),
            ("status.podIP", "10.0.0.9"),
        ] {
            assert_eq!(field(&pod, path, &facts(), &[[10, 0, 0, 9].into()]).unwrap(), want, "{path}");
        }
        assert!(field(&pod, "spec.hostname", &facts(), &[]).is_err());
    }

    #[test]
    fn resources_round_up_and_limits_fall_back() {
        let pod = pod(json!({
            "containers": [{"name": "a", "resources": {"limits": {"cpu": "1250m"}}}, {"name": "b"}],
            "resources": {"limits": {"memory": "3Mi"}},
        }));
        for (selector, want) in [
            (json!({"resource": "limits.cpu"}), "2"),
            (json!({"resource": "limits.cpu", "divisor": "1m"}), "1250"),
            (json!({"resource": "limits.cpu", "divisor": "1m", "containerName": "b"}), "2000"),
            (json!({"resource": "limits.memory", "divisor": "1M"}), "4"),
            (json!({"resource": "requests.memory"}), "0"),
        ] {
            let got = resource(&pod, pod.container("a"), &FromJson::read(&selector).unwrap(), &facts());
            assert_eq!(got.unwrap(), want, "{selector}");
        }
    }
}
