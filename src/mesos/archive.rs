//! Static pods on their way to an executor: the gzip of one JSON `PodList`, and the files that it turns into.

use std::io::{Read, Write};
use std::path::Path;

use serde_json::Value;

use super::BINDING_HOST;
use super::resources::Size;
use crate::manifest::{self, MAX_BYTES};
use crate::model::{MAX_VALUES, Pod, count_values, items, parse_json};
use crate::sys::{Context, Error, Result, files, mount, printable};

pub const FILE_NAME: &str = "k8s.mesosphere.io/staticPodFilename";
/// Leaves room for the suffix of a draft.
const MAX_NAME_BYTES: usize = 250;

/// Each pod has the annotation `FILE_NAME`. No pods make no data.
pub fn pack(pods: Vec<Value>) -> Result<Vec<u8>> {
    if pods.is_empty() {
        return Ok(Vec::new());
    }
    let list = pod_list(pods).to_string();
    if list.len() as u64 > MAX_BYTES || count_values(list.as_bytes()) > MAX_VALUES {
        let limit = format!("the limit of {MAX_BYTES} bytes or {MAX_VALUES} values");
        return Err(Error::new(format!("the static pods are larger than {limit}")));
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    gzip.write_all(list.as_bytes())?;
    Ok(gzip.finish()?)
}

fn pod_list(pods: Vec<Value>) -> Value {
    object! {"apiVersion": "v1", "kind": "PodList", "items": pods}
}

pub fn is_plain_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(['/', '\0']) && !manifest::is_skipped(name)
}

#[derive(Default)]
pub struct Unpacked {
    /// Each name with its pods.
    files: Vec<(String, Vec<Value>)>,
    pub limits: Size,
}

/// An item that cannot be used is logged and left out.
pub fn unpack(data: &[u8], host: &str) -> Result<Unpacked> {
    let mut unpacked = Unpacked::default();
    if data.is_empty() {
        return Ok(unpacked);
    }
    let gzip: &mut dyn Read = &mut flate2::bufread::GzDecoder::new(data);
    let list = parse_json(&files::read_limited(gzip, MAX_BYTES)?).context(|| "it is not JSON that can be read")?;
    for (index, item) in items(&list["items"]).iter().enumerate() {
        let pod = Pod::from_value(item).ok().filter(|pod| is_plain_name(pod.metadata.annotation(FILE_NAME)));
        let Some(pod) = pod else {
            log::warn!(
                "static pod {index} of the executor's data is left out: it is no pod, or has no plain file name"
            );
            continue;
        };
        let (name, mut item) = (pod.metadata.annotation(FILE_NAME), pod.to_value());
        (item["apiVersion"], item["kind"]) = ("v1".into(), "Pod".into());
        item["metadata"]["annotations"][BINDING_HOST] = host.into();
        match unpacked.files.iter_mut().find(|(known, _)| known == name) {
            Some((_, pods)) => pods.push(item),
            None => unpacked.files.push((name.into(), vec![item])),
        }
        unpacked.limits = unpacked.limits.plus(Size::limits_of(&pod));
    }
    Ok(unpacked)
}

impl Unpacked {
    /// Makes these the folder's only files. A file that cannot be written is logged, and the rest still are.
    pub fn write(self, folder: &Path) -> Result<()> {
        mount::remove_tree(folder).cannot("empty", folder)?;
        files::create_dir(folder)?;
        for (name, mut pods) in self.files {
            let content = if pods.len() == 1 { pods.remove(0) } else { pod_list(pods) };
            if let Err(error) = files::write_atomic(&folder.join(name), content.to_string().as_bytes()) {
                log::warn!("a static pod is left out: {}", printable(&error.to_string()));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn item(name: &str, file: &str) -> Value {
        let container =
            json!({"name": "main", "image": "i", "resources": {"limits": {"cpu": "100m", "memory": "1Mi"}}});
        json!({"metadata": {"name": name, "annotations": {FILE_NAME: file}}, "spec": {"containers": [container]}})
    }

    #[test]
    fn only_plain_names_are_written_and_old_files_go() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("pods");
        unpack(&pack(vec![item("old", "old.yaml")]).unwrap(), "h").unwrap().write(&folder).unwrap();
        let mut pods = vec![item("a", "one.yaml"), item("b", "two.yaml"), item("c", "two.yaml"), json!(7), json!({})];
        pods.extend(
            ["../x", "/x", "a/b", ".hidden", "..", "", "x.tmp", &"x".repeat(300)].map(|file| item("bad", file)),
        );
        let unpacked = unpack(&pack(pods).unwrap(), "h").unwrap();
        assert_eq!(unpacked.limits, Size { cpus: 300, mem: 3000 });
        unpacked.write(&folder).unwrap();

        assert_eq!(files::list(scratch.path()).unwrap(), ["pods"]);
        assert_eq!(files::list(&folder).unwrap(), ["one.yaml", "two.yaml"]);
        let read = |name| manifest::read(name, &std::fs::read(folder.join(name)).unwrap()).documents;
        assert_eq!(read("one.yaml")[0].value["metadata"]["annotations"][BINDING_HOST], "h");
        assert_eq!(read("two.yaml").len(), 2);
    }

    #[test]
    fn data_that_is_empty_is_no_pods_and_data_that_is_damaged_or_huge_is_an_error() {
        assert!(unpack(&pack(Vec::new()).unwrap(), "h").unwrap().files.is_empty());
        let whole = pack(vec![item("a", "a")]).unwrap();
        assert!(unpack(&whole[..whole.len() - 9], "h").is_err() && unpack(b"not gzip", "h").is_err());

        let mut huge = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        huge.write_all(&vec![b' '; 11 << 20]).unwrap();
        let error = unpack(&huge.finish().unwrap(), "h").err().unwrap();
        assert!(error.to_string().contains(&MAX_BYTES.to_string()), "{error}");
    }
}
