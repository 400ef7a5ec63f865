//! `coracle check`: judges manifests as the API server would, and starts nothing.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use serde_json::{Value, json};

use super::flags::Flags;
use crate::manifest::{self, Document, MAX_BYTES, Manifest};
use crate::model::fields::Struct;
use crate::model::{Pod, defaults, gaps, gates, pod_spec_path, validate};
use crate::node::support;
use crate::store;
use crate::sys::{Context, Error, Result, files, printable};

const HELP: &str = "\
Validate manifests as Kubernetes 1.34 does. Needs no root and starts nothing.

Usage: coracle check [-o json] PATH...

A PATH is a YAML or JSON file, a manifest folder, or - for standard input.
Errors and warnings go to standard error. The exit code is 1 if there is an error.

Flags:
  -o, --output json                  Print the valid objects as one List, with defaults filled in
      --service-node-port-range A-B  The ports that a Service may ask for [30000-32767]
";

pub fn run(mut flags: Flags) -> Result<ExitCode> {
    let (mut paths, mut as_json, mut findings) = (Vec::new(), false, Findings::default());
    while let Some(arg) = flags.next()? {
        match arg.flag() {
            "-h" | "--help" => return super::print(HELP),
            "-o" | "--output" if flags.text()? == "json" => as_json = true,
            "-o" | "--output" => return Err(flags.misuse("the only output format is json")),
            "--service-node-port-range" => {
                let ports = super::run::port_range(&flags.text()?);
                findings.settings.node_ports = ports.map_err(|why| flags.misuse(why))?;
            }
            "" => paths.push(arg.into_path()),
            _ => return Err(flags.unexpected()),
        }
    }
    if paths.is_empty() {
        return Err(flags.misuse("name a file, a folder, or - for standard input"));
    }

    for path in &paths {
        match files_at(path) {
            Ok(files) if files.is_empty() => findings.warn(&format!("{}: warning: no manifests here", path.display())),
            Ok(files) => files.iter().for_each(|file| findings.file(file)),
            Err(error) => findings.fail(&error.to_string()),
        }
    }
    let Findings { valid, errors, warnings, .. } = findings;
    super::print(&if as_json {
        format!("{:#}\n", json!({"apiVersion": "v1", "kind": "List", "items": Value::Array(valid)}))
    } else {
        format!("{}, {}, {}\n", count(valid.len(), "valid object"), count(errors, "error"), count(warnings, "warning"))
    })?;
    Ok(if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The files that a node would read from this folder, or else the path itself.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    if path == "-" || !path.is_dir() {
        return Ok(vec![path.into()]);
    }
    let names = files::list(path)?.into_iter().filter(|name| !manifest::is_skipped(&name.to_string_lossy()));
    // A dangling link stays, to be reported.
    Ok(names.map(|name| path.join(name)).filter(|file| file.is_file() || !file.exists()).collect())
}

fn read(path: &Path) -> Result<Vec<u8>> {
    if path == "-" {
        return files::read_limited(&mut std::io::stdin(), MAX_BYTES).context(|| "cannot read standard input");
    }
    files::read(path, MAX_BYTES)?.ok_or_else(|| Error::new(format!("cannot read {}: no such file", path.display())))
}

#[derive(Default)]
struct Findings {
    settings: store::Settings,
    valid: Vec<Value>,
    errors: usize,
    warnings: usize,
}

impl Findings {
    fn fail(&mut self, line: &str) {
        self.errors += 1;
        say(line);
    }

    fn warn(&mut self, line: &str) {
        self.warnings += 1;
        say(line);
    }

    fn file(&mut self, path: &Path) {
        let origin = if path == "-" { "<stdin>".into() } else { path.to_string_lossy() };
        let Manifest { documents, problems, repeated_keys } = match read(path) {
            Ok(bytes) => manifest::read(&origin, &bytes),
            Err(error) => return self.fail(&error.to_string()),
        };
        if documents.is_empty() && problems.is_empty() {
            self.warn(&format!("{origin}: warning: no objects here"));
        }
        for mut repeated in repeated_keys {
            repeated.message.insert_str(0, "warning: ");
            self.warn(&repeated.to_string());
        }
        problems.iter().for_each(|problem| self.fail(&problem.to_string()));
        documents.into_iter().for_each(|document| self.object(document));
    }

    fn object(&mut self, mut document: Document) {
        let mut stored = document.value.take();
        defaults::apply(&mut stored);
        let kind = stored["kind"].as_str().unwrap_or("");
        let name = stored["metadata"]["name"].as_str().unwrap_or("(no name)");
        let subject = format!("{kind:.100} {name:.253}");
        let is_applied = store::Kind::named(stored["apiVersion"].as_str().unwrap_or(""), kind).is_some();
        // The API server gives a new object a uid of its own.
        let uid = stored.get_mut("metadata").and_then(Value::as_object_mut).and_then(|meta| meta.remove("uid"));
        let mut errors = validate::object(&stored);
        if errors.is_empty() {
            errors = validate::node_ports(&stored, &self.settings.node_ports);
        }
        for error in &errors {
            self.fail(&document.problem_at(&error.field, format!("{subject}: {error}")).to_string());
        }
        if !errors.is_empty() {
            return;
        }
        defaults::identify(&mut stored);
        uid.into_iter().for_each(|uid| stored["metadata"]["uid"] = uid);
        let mut warn = |field: &str, text: &str| {
            self.warn(&document.problem_at(field, format!("warning: {subject}: {text}")).to_string());
        };
        if is_applied {
            review(&mut stored, &mut warn);
        } else if Struct::of(&stored).is_some() {
            warn("kind", "coracle does not apply this kind. Only its field names and types were checked.");
        } else {
            warn("kind", "coracle does not apply this kind, and has not checked it.");
        }
        self.valid.push(stored);
    }
}

/// Warns of what coracle would not honour, then drops what the API server would.
fn review(object: &mut Value, warn: &mut dyn FnMut(&str, &str)) {
    if let Some(spec) = object["kind"].as_str().and_then(pod_spec_path) {
        review_pod(object, spec.trim_end_matches("spec"), warn);
    }
    for (field, why) in gaps::standalone(object) {
        warn(field, &format!("{field}: {why}"));
    }
    for field in gates::drop_disabled(object) {
        warn(&field, &format!("{field}: A cluster drops this field unless its feature gate is on."));
    }
}

/// `prefix` is the path of the template with a dot after it, or empty for a Pod.
fn review_pod(object: &Value, prefix: &str, warn: &mut dyn FnMut(&str, &str)) {
    let refusal = if prefix.is_empty() { "coracle would refuse this pod" } else { "coracle would refuse its pods" };
    match Pod::from_value(prefix.split_terminator('.').fold(object, |value, name| &value[name])) {
        Ok(pod) => {
            for finding in support::review(&pod) {
                let outcome = if finding.refused { format!(" {refusal}.") } else { String::new() };
                warn(&format!("{prefix}{}", finding.field), &format!("{prefix}{finding}{outcome}"));
            }
        }
        Err(error) => warn(prefix, &format!("{refusal}: {error}")),
    }
}

fn say(line: &str) {
    // With standard error closed, the exit code still tells.
    let _ = writeln!(std::io::stderr(), "{}", printable(line));
}
