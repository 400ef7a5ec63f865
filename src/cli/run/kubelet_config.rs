//! Reads a KubeletConfiguration as the flags that it stands for.

use std::path::Path;

use serde_json::Value;

use crate::manifest;
use crate::sys::{Context, Error, Result, files, printable};

/// Each field and its flag. A flag that ends in `/` takes a path, which is relative to the file.
const FIELDS: &str = "\
staticPodPath=manifests/ staticPodURL=manifest-url podLogsDir=log-dir/ cgroupRoot=cgroup-parent maxPods=max-pods \
systemReserved=system-reserved kubeReserved=kube-reserved registerWithTaints=register-with-taints address=address \
port=port tlsCertFile=tls-cert-file/ tlsPrivateKeyFile=tls-private-key-file/ podCIDR=pod-cidr \
clusterDNS=cluster-dns clusterDomain=cluster-domain resolvConf=resolv-conf/ seccompDefault=seccomp-default \
allowedUnsafeSysctls=allowed-unsafe-sysctls podPidsLimit=pod-max-pids containerLogMaxSize=container-log-max-size \
containerLogMaxFiles=container-log-max-files rotateCertificates=rotate-certificates \
evictionHard=eviction-hard mergeDefaultEvictionSettings=eviction-merge-defaults evictionSoft=eviction-soft \
evictionSoftGracePeriod=eviction-soft-grace-period evictionMaxPodGracePeriod=eviction-max-pod-grace-period \
evictionMinimumReclaim=eviction-minimum-reclaim evictionPressureTransitionPeriod=eviction-pressure-transition-period \
imageGCHighThresholdPercent=image-gc-high-threshold imageGCLowThresholdPercent=image-gc-low-threshold \
imageMinimumGCAge=minimum-image-ttl-duration \
serverTLSBootstrap=rotate-server-certificates authentication.x509.clientCAFile=client-ca-file/";

/// Settings that only ask for what coracle always does.
const ALWAYS: &str = "\
authentication.anonymous.enabled=false authentication.webhook.enabled=true authorization.mode=Webhook \
readOnlyPort=0 failSwapOn=false cgroupDriver=cgroupfs";

type Setter<'a> = &'a mut dyn FnMut(&str, &str) -> Result<()>;

pub fn read(path: &Path, set: Setter) -> Result<()> {
    let unused = load(path).and_then(|config| apply(&config, path.parent().unwrap_or(path), set));
    let unused = unused.cannot("use", path)?;
    if !unused.is_empty() {
        log::warn!("{}", printable(&format!("{}: coracle does not use {}", path.display(), unused.join(", "))));
    }
    Ok(())
}

fn load(path: &Path) -> Result<Value> {
    let bytes = files::read(path, manifest::MAX_BYTES)?.ok_or_else(|| Error::new("there is no such file"))?;
    let config = manifest::values(&bytes)?.into_iter().find(|config| config["kind"] == "KubeletConfiguration");
    config.ok_or_else(|| Error::new("it holds no object of kind KubeletConfiguration"))
}

/// Returns the fields that were not used.
fn apply(config: &Value, base: &Path, set: Setter) -> Result<Vec<String>> {
    let (mut unused, mut left) = (Vec::new(), vec![(String::new(), config)]);
    while let Some((field, value)) = left.pop() {
        let lookup = |table: &'static str| table.split(' ').find_map(|row| row.strip_prefix(&field)?.strip_prefix('='));
        let text = flag_text(value);
        match (lookup(FIELDS), value) {
            (_, Value::Null) => {}
            // kubeadm writes out many times that it leaves at zero, which here means the default.
            _ if text == "0s" => {}
            (Some(flag), _) => match flag.strip_suffix('/') {
                Some(flag) if !text.is_empty() => set(flag, &base.join(text).to_string_lossy()),
                _ => set(flag.trim_end_matches('/'), &text),
            }
            .context(|| field)?,
            (None, Value::Object(headers)) if field == "staticPodURLHeader" => {
                for (name, values) in headers {
                    set("manifest-url-header", &format!("{name}:{}", flag_text(values))).context(|| &field)?;
                }
            }
            (None, Value::Object(inner))
                if matches!(field.split('.').next(), Some("" | "authentication" | "authorization")) =>
            {
                let dot = if field.is_empty() { "" } else { "." };
                left.extend(inner.iter().rev().map(|(name, value)| (format!("{field}{dot}{name}"), value)));
            }
            _ if matches!(field.as_str(), "kind" | "apiVersion") || lookup(ALWAYS) == Some(&text) => {}
            _ => unused.push(field),
        }
    }
    Ok(unused)
}

fn flag_text(value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(",");
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => joined(items.iter().map(flag_text).collect()),
        Value::Object(taint) if taint.contains_key("effect") => {
            format!("{}={}:{}", flag_text(&value["key"]), flag_text(&value["value"]), flag_text(&value["effect"]))
        }
        Value::Object(map) => joined(map.iter().map(|(key, value)| format!("{key}={}", flag_text(value))).collect()),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn fields_become_flags_and_the_rest_is_named() {
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": true}, "x509": {"clientCAFile": "/pki/ca.crt"}},
            "authorization": {"mode": "Webhook"}, "clusterDNS": ["10.0.0.1", "10.0.0.2"], "cpuManagerPolicy": "static",
            "kubeReserved": {"cpu": "100m", "memory": "1Gi"}, "maxPods": 20, "resolvConf": "",
            "registerWithTaints": [{"key": "edge", "effect": "NoSchedule"}], "staticPodPath": "pods",
            "staticPodURLHeader": {"X-Site": ["north"]}, "syncFrequency": "0s",
        });
        let mut flags = Vec::new();
        let mut note = |name: &str, text: &str| {
            flags.push(format!("{name} {text}"));
            Ok(())
        };
        let unused = super::apply(&config, "/etc/k".as_ref(), &mut note).unwrap();
        assert_eq!(unused, ["authentication.anonymous.enabled", "cpuManagerPolicy"]);
        let want = [
            "client-ca-file /pki/ca.crt",
            "cluster-dns 10.0.0.1,10.0.0.2",
            "kube-reserved cpu=100m,memory=1Gi",
            "max-pods 20",
            "register-with-taints edge=:NoSchedule",
            "resolv-conf ",
            "manifests /etc/k/pods",
            "manifest-url-header X-Site:north",
        ];
        assert_eq!(flags, want);
    }
}
