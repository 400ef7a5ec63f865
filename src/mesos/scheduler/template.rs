//! The `ExecutorInfo` that every launch carries.

use std::path::Path;

use serde_json::Value;

use super::demand::{Defaults, with_limits};
use crate::manifest::{self, MAX_BYTES};
use crate::mesos::archive::{self, FILE_NAME};
use crate::mesos::resources::{Resources, Size};
use crate::mesos::wire;
use crate::model::{Pod, defaults, validate};
use crate::sys::{Context, Error, Result, files, sha256_hex};

/// What an executor needs beside its static pods.
pub const OWN_SIZE: Size = Size { cpus: 250, mem: 128_000 };

#[derive(Clone)]
pub struct Template {
    /// Mesos refuses a changed `ExecutorInfo` under the id of one that runs, so the id follows from all of it.
    pub id: String,
    pub size: Size,
    info: Value,
}

impl Template {
    /// `program` is a path on the agents, and `arguments` follow `mesos executor`.
    pub fn new(program: &str, arguments: &[String], static_pods: &[Pod]) -> Result<Self> {
        let size = static_pods.iter().map(Size::limits_of).fold(OWN_SIZE, Size::plus);
        let data = archive::pack(static_pods.iter().map(Pod::to_value).collect())?;
        let arguments = ["coracle", "mesos", "executor"].into_iter().chain(arguments.iter().map(String::as_str));
        let command =
            object! {"shell": false, "value": program, "arguments": Value::Array(arguments.map(Value::from).collect())};
        let mut info =
            object! {"name": "coracle", "command": command, "data": (!data.is_empty()).then(|| wire::bytes(&data))};
        let id = format!("{:.16}_k8sm-executor", sha256_hex(format!("{info} {} {}", size.cpus, size.mem).as_bytes()));
        info["executor_id"] = wire::id(&id);
        Ok(Self { id, size, info })
    }

    /// The roles of the resources depend on the offer with which the executor was first launched.
    pub fn info(&self, resources: &Resources) -> Value {
        let mut info = self.info.clone();
        info["resources"] = resources.to_value();
        info
    }
}

/// Any fault is an error: an executor could only leave the pod out, where nobody is looking.
pub fn read_static_pods(folder: &Path, limits: Defaults) -> Result<Vec<Pod>> {
    std::fs::read_dir(folder).cannot("list", folder)?;
    let mut pods = Vec::new();
    for name in files::list(folder)? {
        let path = folder.join(&name);
        if manifest::is_skipped(&name.to_string_lossy()) || !path.is_file() {
            continue;
        }
        let name = name.to_str().filter(|name| archive::is_plain_name(name));
        let name = name.ok_or_else(|| Error::new("its name is too long, or is not UTF-8")).cannot("ship", &path)?;
        let found = manifest::read(&path.to_string_lossy(), &files::read(&path, MAX_BYTES)?.unwrap_or_default());
        if let Some(problem) = found.problems.first() {
            return Err(Error::new(problem.to_string()));
        }
        for document in found.documents {
            let mut value = document.value.clone();
            if value["kind"] != "Pod" || value["apiVersion"] != "v1" {
                let problem = document.problem_at("kind", "only Pods can be shipped to executors".into());
                return Err(
                    Error::new(problem.to_string()).remedy("Whoever can ask Mesos for its state can read them.")
                );
            }
            value["metadata"]["annotations"][FILE_NAME] = name.into();
            let pod = with_limits(&Pod::from_value(&value).cannot("ship", &path)?, limits)?;
            let mut complete = pod.to_value();
            if pod.metadata.namespace.is_empty() {
                complete["metadata"]["namespace"] = "default".into();
            }
            defaults::apply(&mut complete);
            if let Some(error) = validate::object(&complete).first() {
                return Err(Error::new(document.problem(error).to_string()));
            }
            pods.push(pod);
        }
    }
    Ok(pods)
}
