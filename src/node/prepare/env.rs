//! A container's variables and command line.

use std::net::IpAddr;

use super::downward;
use super::expand::{MAX_BYTES, expand};
use super::sources::{Fetched, Source};
use crate::image::ImageConfig;
use crate::model::{Container, EnvFromSource, EnvVarSource, KeySelector, Pod, Service, StringMap};
use crate::node::Facts;
use crate::node::objects::Data;
use crate::sys::{Context, Error, Result};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// For the variables, and again for the arguments. With the usual stack limit, Linux takes no more of both together.
const MAX_TOTAL_BYTES: usize = 2 << 20;

pub struct Inputs<'a> {
    pub pod: &'a Pod,
    pub container: &'a Container,
    pub facts: &'a Facts,
    pub pod_ips: &'a [IpAddr],
    pub fetched: &'a Fetched<'a>,
    pub services: &'a [Service],
}

/// What must be fetched before `Variables::resolve`.
pub fn sources(container: &Container) -> Vec<Source<'_>> {
    let whole = container.env_from.iter().filter_map(|from| Some(whole_source(from)?.0));
    whole.chain(container.env.iter().filter_map(|var| Some(key_source(var.value_from.as_ref()?)?.0))).collect()
}

fn whole_source(from: &EnvFromSource) -> Option<(Source<'_>, bool)> {
    let map = from.config_map_ref.as_ref().map(|map| (Source::ConfigMap(&map.name), map.optional));
    map.or(from.secret_ref.as_ref().map(|secret| (Source::Secret(&secret.name), secret.optional)))
}

fn key_source(from: &EnvVarSource) -> Option<(Source<'_>, &KeySelector)> {
    let map = from.config_map_key_ref.as_ref().map(|key| (Source::ConfigMap(&key.name), key));
    map.or(from.secret_key_ref.as_ref().map(|key| (Source::Secret(&key.name), key)))
}

/// What the pod gives a container. References see only these, and never the image's own variables.
#[derive(Default)]
pub struct Variables {
    values: StringMap,
    bytes: usize,
}

impl Variables {
    /// Later sources win: Services, then `envFrom`, then `env`.
    pub fn resolve(inputs: &Inputs) -> Result<Self> {
        let mut variables = Self::default();
        let links = inputs.pod.spec.enable_service_links != Some(false);
        for service in inputs.services {
            if links || (service.metadata.namespace == "default" && service.metadata.name == "kubernetes") {
                variables.add_service(service)?;
            }
        }
        for from in &inputs.container.env_from {
            let Some((source, optional)) = whole_source(from) else { continue };
            let Some(data) = inputs.fetched.get(source, optional)? else { continue };
            for key in data.entries.keys() {
                if let Some(value) = text(data, key)? {
                    variables.set(format!("{}{key}", from.prefix), value)?;
                }
            }
        }
        for var in &inputs.container.env {
            let value = match var.value_from.as_deref().filter(|_| var.value.is_empty()) {
                Some(from) => referenced(inputs, from)?,
                None => Some(variables.expand(&var.value).context(|| format!("variable {}", var.name))?),
            };
            value.map_or(Ok(()), |value| variables.set(var.name.clone(), value))?;
        }
        Ok(variables)
    }

    fn set(&mut self, name: String, value: String) -> Result<()> {
        let bytes = name.len() + value.len() + 2;
        self.bytes += bytes;
        let fault = match () {
            () if value.contains('\0') => "it holds a NUL byte",
            () if bytes > MAX_BYTES => "it is longer than the kernel's limit of 128 KiB",
            () if self.bytes > MAX_TOTAL_BYTES => "it takes the environment over the limit of 2 MiB",
            () => {
                self.values.insert(name, value);
                return Ok(());
            }
        };
        Err(Error::new(format!("variable {name}: {fault}")).remedy("Pass it in a volume."))
    }

    fn add_service(&mut self, service: &Service) -> Result<()> {
        let upper = |name: &str| name.to_ascii_uppercase().replace('-', "_");
        let (stem, ip) = (upper(&service.metadata.name), &service.spec.cluster_ip);
        let mut set = |suffix: &str, value: &str| self.set(format!("{stem}_{suffix}"), value.into());
        set("SERVICE_HOST", ip)?;
        for (index, port) in service.spec.ports.iter().enumerate() {
            let (number, protocol) = (port.port.to_string(), port.protocol.as_str().to_ascii_lowercase());
            let url = format!("{protocol}://{}", crate::node::probe::authority(ip, port.port));
            if index == 0 {
                set("SERVICE_PORT", &number)?;
                set("PORT", &url)?;
            }
            if !port.name.is_empty() {
                set(&format!("SERVICE_PORT_{}", upper(&port.name)), &number)?;
            }
            for (part, value) in [("", &url), ("_PROTO", &protocol), ("_PORT", &number), ("_ADDR", ip)] {
                set(&format!("PORT_{number}_{}{part}", port.protocol), value)?;
            }
        }
        Ok(())
    }

    pub fn expand(&self, text: &str) -> Result<String> {
        expand(text, &|name| self.values.get(name).map(String::as_str))
    }

    /// As `expand`, but a reference to a variable that is missing or empty is an error.
    pub fn expand_path(&self, text: &str) -> Result<String> {
        let missing = std::cell::RefCell::new(Vec::new());
        let path = expand(text, &|name| {
            let value = self.values.get(name).map(String::as_str).filter(|value| !value.is_empty());
            if value.is_none() {
                missing.borrow_mut().push(name.to_owned());
            }
            value
        });
        let missing = missing.into_inner();
        if missing.is_empty() { path } else { Err(Error::new(format!("missing value for {}", missing.join(", ")))) }
    }

    /// Empty if neither the container nor its image names a command.
    pub fn command_line(&self, container: &Container, image: &ImageConfig) -> Result<Vec<String>> {
        let mut words = Vec::new();
        if container.command.is_empty() {
            // Docker clears an inherited entry point by setting it to one empty word.
            if image.entrypoint != [""] {
                words.extend_from_slice(&image.entrypoint);
            }
            if container.args.is_empty() {
                words.extend_from_slice(&image.cmd);
            }
        }
        let mut bytes = 0;
        for word in container.command.iter().chain(&container.args) {
            let word = self.expand(word).context(|| format!("argument {}", words.len()))?;
            bytes += word.len();
            if bytes > MAX_TOTAL_BYTES {
                return Err(Error::new("the command line is longer than the limit of 2 MiB"));
            }
            words.push(word);
        }
        Ok(words)
    }

    /// The whole environment: these over the image's, over the runtime's defaults.
    pub fn environment(mut self, image: &ImageConfig, hostname: &str, tty: bool) -> Vec<String> {
        let defaults =
            [("PATH", DEFAULT_PATH), ("HOSTNAME", hostname)].into_iter().chain(tty.then_some(("TERM", "xterm")));
        for (name, value) in image.env.iter().rev().filter_map(|entry| entry.split_once('=')).chain(defaults) {
            self.values.entry(name.into()).or_insert_with(|| value.into());
        }
        self.values.iter().map(|(name, value)| format!("{name}={value}")).collect()
    }
}

/// `None` if an optional object or key is missing.
fn referenced(inputs: &Inputs, from: &EnvVarSource) -> Result<Option<String>> {
    if let Some(field) = &from.field_ref {
        return downward::field(inputs.pod, &field.field_path, inputs.facts, inputs.pod_ips).map(Some);
    }
    if let Some(selector) = &from.resource_field_ref {
        return downward::resource(inputs.pod, Some(inputs.container), selector, inputs.facts).map(Some);
    }
    let Some((source, KeySelector { name, key, optional })) = key_source(from) else { return Ok(Some(String::new())) };
    let Some(data) = inputs.fetched.get(source, *optional)? else { return Ok(None) };
    let value = text(data, key)?;
    if value.is_none() && !optional {
        let kind = if matches!(source, Source::Secret(_)) { "Secret" } else { "ConfigMap" };
        return Err(Error::new(format!("couldn't find key {key} in {kind} {}/{name}", inputs.pod.metadata.namespace)));
    }
    Ok(value)
}

/// A ConfigMap's `binaryData` is for volumes only.
fn text(data: &Data, key: &str) -> Result<Option<String>> {
    let bytes = data.entries.get(key).filter(|_| !data.binary_keys.iter().any(|binary| binary == key));
    let text = bytes.map(|bytes| String::from_utf8(bytes.clone())).transpose();
    text.map_err(|_| Error::new(format!("the value of key {key} is not UTF-8 text")).remedy("Pass it in a volume."))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::FromJson;
    use crate::node::prepare::fixtures::{facts, pod};
    use serde_json::{Value, json};

    /// With a ConfigMap `map`, a Secret `raw` and one Service.
    fn resolve(container: Value) -> Result<Variables> {
        let data = |entries: &[(&str, &[u8])]| {
            let entries = entries.iter().map(|(key, value)| (key.to_string(), value.to_vec())).collect();
            Ok(Some(Data { entries, binary_keys: vec!["blob".into()], ..Data::default() }.into()))
        };
        let fetched = Fetched(vec![
            (Source::ConfigMap("map"), data(&[("A", b"$(B)"), ("blob", b"x")])),
            (Source::Secret("raw"), data(&[("nul", b"a\0"), ("latin", b"\xe9")])),
        ]);
        let spec = json!({"clusterIP": "fd00::1", "ports": [{"name": "dns-udp", "port": 53, "protocol": "UDP"}]});
        let services = &[Service::read(&json!({"metadata": {"name": "a-b"}, "spec": spec})).unwrap()];
        let pod = &pod(json!({"containers": [container]}));
        let container = &pod.spec.containers[0];
        Variables::resolve(&Inputs { pod, container, facts: &facts(), pod_ips: &[], fetched: &fetched, services })
    }

    #[test]
    fn each_layer_covers_the_one_below() {
        let variables = resolve(json!({
            "envFrom": [{"configMapRef": {"name": "map"}}, {"secretRef": {"name": "no", "optional": true}}],
            "env": [{"name": "B", "value": "$(A) $(C) $(IMAGE) $(A_B_SERVICE_PORT)"}, {"name": "C", "value": "pod"}],
        }));
        let image = ImageConfig {
            env: ["C=image", "IMAGE=1", "IMAGE=2", "PATH=/x"].map(From::from).into(),
            ..Default::default()
        };
        let want = "A=$(B)|A_B_PORT=udp://[fd00::1]:53|A_B_PORT_53_UDP=udp://[fd00::1]:53|A_B_PORT_53_UDP_ADDR=fd00::1|\
            A_B_PORT_53_UDP_PORT=53|A_B_PORT_53_UDP_PROTO=udp|A_B_SERVICE_HOST=fd00::1|A_B_SERVICE_PORT=53|\
            A_B_SERVICE_PORT_DNS_UDP=53|B=$(B) $(C) $(IMAGE) 53|C=pod|HOSTNAME=app|IMAGE=2|PATH=/x|TERM=xterm";
        assert_eq!(variables.unwrap().environment(&image, "app", true).join("|"), want);
    }

    #[test]
    fn a_bad_reference_is_named() {
        let key =
            |kind: &str, name: &str, key: &str| json!([{"name": "V", "valueFrom": {kind: {"name": name, "key": key}}}]);
        let doubling = vec![json!({"name": "V", "value": "$(V)$(V)"}); 64];
        for (env, want) in [
            (key("configMapKeyRef", "no", "A"), "configmap \"no\" not found"),
            (key("configMapKeyRef", "map", "blob"), "couldn't find key blob in ConfigMap shop/map"),
            (key("secretKeyRef", "raw", "no"), "couldn't find key no in Secret shop/raw"),
            (key("secretKeyRef", "raw", "nul"), "variable V: it holds a NUL byte"),
            (key("secretKeyRef", "raw", "latin"), "key latin is not UTF-8"),
            (doubling.into(), "128 KiB"),
        ] {
            let error = resolve(json!({"env": env})).err().unwrap().to_string();
            assert!(error.contains(want), "{error}");
        }
        let variables = resolve(json!({"env": [{"name": "EMPTY"}]})).unwrap();
        assert_eq!(variables.expand_path("$(EMPTY)/$(NO)").unwrap_err().to_string(), "missing value for EMPTY, NO");
    }

    #[test]
    fn command_and_args_replace_the_images() {
        for (entrypoint, container, want) in [
            ("entry", json!({}), "entry cmd"),
            ("entry", json!({"args": ["a"]}), "entry a"),
            ("entry", json!({"command": ["c"]}), "c"),
            ("entry", json!({"command": ["c"], "args": ["$$a"]}), "c $a"),
            ("", json!({}), "cmd"),
        ] {
            let image =
                ImageConfig { entrypoint: vec![entrypoint.into()], cmd: vec!["cmd".into()], ..Default::default() };
            let words = Variables::default().command_line(&FromJson::read(&container).unwrap(), &image);
            assert_eq!(words.unwrap().join(" "), want);
        }
    }
}
