//! Holds the imports between the folders of `src` to the table in `docs/architecture.md`.

use std::fs;
use std::path::{Path, PathBuf};

fn quoted(text: &str) -> Vec<&str> {
    text.split('`').skip(1).step_by(2).collect()
}

/// Tests may import what they like.
fn sources(path: PathBuf) -> Vec<PathBuf> {
    let stem = path.file_stem().unwrap().to_str().unwrap();
    if ["test", "simulation", "fuzz"].iter().any(|word| stem.starts_with(word)) {
        Vec::new()
    } else if path.is_dir() {
        fs::read_dir(path).unwrap().flat_map(|entry| sources(entry.unwrap().path())).collect()
    } else {
        Vec::from_iter(path.extension().is_some_and(|ending| ending == "rs").then_some(path))
    }
}

/// The first name after each `crate::`, or each first name in its braces.
fn imports(text: &str) -> Vec<String> {
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let name = |path: &str| String::from_iter(path.trim().chars().take_while(|c| c.is_alphanumeric() || *c == '_'));
    let names = |rest: &str| match rest.strip_prefix('{') {
        Some(list) => list.split(';').next().unwrap().split(',').map(name).collect(),
        None => vec![name(rest)],
    };
    code.split("crate::").skip(1).flat_map(names).collect()
}

#[test]
fn imports_point_down_the_table_of_modules() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let table = page.lines().skip_while(|line| !line.starts_with("| Modules |")).skip(2);
    let rows: Vec<Vec<&str>> = table.map_while(|line| Some(line.strip_prefix('|')?.split('|').collect())).collect();
    let row_of = |module: &str| rows.iter().position(|row| quoted(row[0]).contains(&module));
    let (mut faults, mut seen) = (Vec::new(), 0);
    for folder in fs::read_dir(root.join("src")).unwrap().map(|entry| entry.unwrap().path()).filter(|it| it.is_dir()) {
        let module = folder.file_name().unwrap().to_str().unwrap();
        for file in sources(folder.clone()) {
            let row = row_of(module).unwrap_or_else(|| panic!("the table lacks `{module}`"));
            let noted = rows[row][3].split(';').map(quoted).find(|names| names.first() == Some(&module));
            for name in imports(&fs::read_to_string(&file).unwrap()) {
                let is_noted = name == module || noted.as_ref().is_some_and(|names| names.contains(&name.as_str()));
                if row_of(&name).is_some_and(|other| other < row || (other == row && !is_noted)) {
                    faults.push(format!("{} imports {name}", file.display()));
                }
                seen += 1;
            }
        }
    }
    assert!(faults.is_empty() && seen > 100, "{faults:#?}");
}
