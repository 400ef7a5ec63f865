//! Turns `src/model/fields.txt` into static tables of integers, which need no relocation when loaded.

use std::fmt::Write;
use std::path::Path;

const SOURCE: &str = "src/model/fields.txt";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    // Not every linker can read the script, so only `cross/build` asks for it.
    println!("cargo::rerun-if-env-changed=CORACLE_LAYOUT");
    if let Ok(script) = std::env::var("CORACLE_LAYOUT") {
        println!("cargo::rerun-if-changed={script}\ncargo::rustc-link-arg-bins=-Wl,-T,{script}");
    }
    let text = std::fs::read_to_string(SOURCE)?;
    let lines: Vec<Vec<&str>> = text.lines().map(|line| line.split(' ').collect()).collect();
    let structs: Vec<&str> = lines.iter().filter(|words| words[0] == "struct").map(|words| words[1]).collect();
    let index = |name: &str| structs.iter().position(|known| *known == name).ok_or(format!("no struct {name}"));

    let (mut names, mut kinds, mut fields, mut starts) = (String::new(), String::new(), Vec::new(), Vec::new());
    for words in &lines {
        match words[..] {
            ["kind", version, kind, "-"] => writeln!(kinds, "{version} {kind} -")?,
            ["kind", version, kind, name] => writeln!(kinds, "{version} {kind} {}", index(name)?)?,
            ["struct", _] => starts.push(fields.len()),
            ["", name, number, declared, ref notes @ ..] => {
                let element = declared.trim_start_matches(['[', ']', '{', '}', '*']);
                let shape = match &declared[..declared.len() - element.len()] {
                    "[]" => "List",
                    "{}" => "Map",
                    "*" => "Pointer",
                    "" if notes.contains(&"required") => "Required",
                    "" => "Plain",
                    other => return Err(format!("{name}: unknown prefix {other}").into()),
                };
                let element =
                    scalar(element).map_or_else(|| index(element).map(|at| format!("Struct(Struct({at}))")), Ok)?;
                let note = |prefix: &str| notes.iter().find_map(|note| note.strip_prefix(prefix)).unwrap_or("");
                let patch = match note("patch=") {
                    "" => "Default",
                    "merge" => "Merge",
                    "merge,retainKeys" => "MergeRetainKeys",
                    "retainKeys" => "RetainKeys",
                    "replace" => "Replace",
                    other => return Err(format!("{name}: unknown patch strategy {other}").into()),
                };
                let (embedded, number) = number.split_once('.').unwrap_or(("0", number));
                let number = number.replace('-', "0");
                let (name, key) = (intern(&mut names, name), intern(&mut names, note("key=")));
                fields.push(format!(
                    "Field {{ name: {name}, key: {key}, embedded: {embedded}, number: {number}, \
                     patch: Strategy::{patch}, shape: Shape::{shape}, element: Type::{element} }}"
                ));
            }
            ["#", ..] => {}
            _ => return Err(format!("{SOURCE}: cannot read {words:?}").into()),
        }
    }
    starts.push(fields.len());

    let mut code = format!("static NAMES: &str = {names:?};\nstatic KINDS: &str = {kinds:?};\n");
    writeln!(code, "static STARTS: [u16; {}] = {starts:?};", starts.len())?;
    writeln!(code, "static FIELDS: [Field; {}] = [{}];", fields.len(), fields.join(",\n"))?;
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("fields.rs"), code)?)
}

/// The code for where `text` is in `names`, to which it is added if need be.
fn intern(names: &mut String, text: &str) -> String {
    let at = names.find(text).unwrap_or(names.len());
    if at == names.len() {
        names.push_str(text);
    }
    format!("Name({:?}, {})", [at % 256, at / 256], text.len())
}

fn scalar(name: &str) -> Option<String> {
    let variant = match name {
        "any" => "Any",
        "bool" => "Bool",
        "bytes" => "Bytes",
        "int32" => "Int32",
        "int64" => "Int64",
        "intorstring" => "IntOrString",
        "microtime" => "MicroTime",
        "time" => "Time",
        "quantity" => "Quantity",
        "string" => "String",
        _ => return None,
    };
    Some(variant.into())
}
