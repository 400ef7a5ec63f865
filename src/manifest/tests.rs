//! The expected readings are those of kubectl 1.34.

use serde_json::json;

use super::*;

const POD: &str =
    "apiVersion: v1\nkind: Pod\nmetadata:\n  name: web\nspec:\n  containers:\n  - name: c\n    image: i\n";

fn problems(text: &str) -> String {
    Vec::from_iter(read("f", text.as_bytes()).problems.iter().map(Problem::to_string)).join("\n")
}

#[test]
fn reads_yaml_as_kubernetes_does() {
    for (text, want) in [
        (
            "[0644, 0o17, 08, 1_000, 1e3, 1.0, 0x_1f, +1, 1., -0b11, 0XF]",
            json!([420, 15, 8, 1000, 1000, 1, 31, 1, 1, -3, 15]),
        ),
        ("[.5, -.5, 1__0.5, 0.1, 18446744073709551615]", json!([0.5, -0.5, 10.5, 0.1, u64::MAX])),
        (
            "[1:30, 2001-01-01, 1e400, _1, 1.2.3, 1e, ., +, 0x, 1e+-1]",
            json!(["1:30", "2001-01-01", "1e400", "_1", "1.2.3", "1e", ".", "+", "0x", "1e+-1"]),
        ),
        (
            "[yes, No, on, OFF, y, yEs, 'yes', ~, Null, <<]",
            json!([true, false, true, false, true, "yEs", "yes", null, null, "<<"]),
        ),
        ("[! 1, !foo 1, !!binary aGk=, !!str 1, !!float 1, !!int '2']", json!(["1", "1", "hi", "1", 1, 2])),
        ("{on: 1, 1.50: 2, 010: 3, '<<': 4}", json!({"true": 1, "1.5": 2, "8": 3, "<<": 4})),
        (
            "- &a {p: 1, q: 2}\n- {<<: *a, q: 3}\n- {q: 3, <<: *a}",
            json!([{"p": 1, "q": 2}, {"p": 1, "q": 3}, {"p": 1, "q": 2}]),
        ),
        ("<<: [{p: 1}, {p: 2, q: 2}]", json!({"p": 1, "q": 2})),
        ("a: [tar, -, {b: -}, -]", json!({"a": ["tar", "-", {"b": "-"}, "-"]})),
        ("a:\n  b: [\n\tp,\n\t\"q\n\tr\"\n\t]", json!({"a": {"b": ["p", "q r"]}})),
        (r#"a: "\' \\' \\\'""#, json!({"a": r"' \' \'"})),
        ("a: 1\na: 2", json!({"a": 2})),
        ("a:\n  b: [\n  p,\n\"q\"\n]\n  c: {\n  d: 1\n  }", json!({"a": {"b": ["p", "q"], "c": {"d": 1}}})),
        ("a:\n  b: \"p \\\"\nq\"\n  c: 'it''s\n\nr'", json!({"a": {"b": "p \" q", "c": "it's\nr"}})),
        ("a: \"b\"#c\nd:\te", json!({"a": "b", "d": "e"})),
        ("a: |\r\n  b\r\n  c\r\nd:", json!({"a": "b\nc\n", "d": null})),
        ("{\n\t\"a\": [\"\\ud83d\\ude00\\/\", 2.0, true]}", json!({"a": ["\u{1f600}/", 2, true]})),
        ("{\"a\": 1, # why\n}", json!({"a": 1})),
    ] {
        assert_eq!(values(text.as_bytes()), Ok(vec![want]), "{text}");
    }
}

#[test]
fn finds_the_same_objects_however_they_are_saved() {
    let pod = values(POD.as_bytes()).unwrap().remove(0);
    let two = format!("---\n# nothing\n---\n{POD}...\n--- # again\n{POD}---\n");
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{two}").encode_utf16().flat_map(unit).collect();
    let bare = json!({"metadata": pod["metadata"], "spec": pod["spec"]});
    for bytes in [
        two.clone().into_bytes(),
        two.replace('\n', "\r\n").into(),
        two.replace('\n', "\r").into(),
        format!("\u{feff}{POD}---\n\u{feff}{POD}").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        format!("{pod}{pod:#}\n").into(),
        format!("{pod}\n---\n{POD}").into(),
        json!({"apiVersion": "v1", "kind": "List", "items": [pod, {"apiVersion": "v1", "kind": "PodList", "items": [bare]}]}).to_string().into(),
    ] {
        let found = read("f", &bytes).documents.into_iter().map(|document| document.value);
        assert_eq!(Vec::from_iter(found), [pod.clone(), pod.clone()], "{}", String::from_utf8_lossy(&bytes));
    }
    assert!(read("f", b"").documents.is_empty() && problems("").is_empty());
}

#[test]
fn problems_give_the_line_and_the_remedy() {
    for (added, want) in [
        ("    comand: [a]", "f:9: spec.containers[0]: unknown field \"comand\". Did you mean \"command\"?"),
        ("  hostnetwork: true", "f:9: spec: unknown field \"hostnetwork\". Did you mean \"hostNetwork\"?"),
        ("    nodeSelector: {}", "It belongs under spec."),
        ("    privileged: true", "It belongs under spec.containers[0].securityContext."),
        ("  args: []", "It belongs under spec.containers[]."),
        ("labels: {}", "f:9: unknown field \"labels\". It belongs under metadata."),
        ("    resources: {zzz: 1}", "The fields here are claims, limits, requests."),
        (
            "    args:\n    - a\n    - 80",
            "f:11: spec.containers[0].args[1]: expected text, found the number 80. Put it in quotes.",
        ),
        ("    tty: 'true'", "Remove the quotes."),
        ("    env:\n      name: a", "f:9: spec.containers[0].env: expected a list, found a map."),
        (
            "    resources:\n      limits:\n        memory: 1GB",
            "f:11: spec.containers[0].resources.limits[memory]: expected a quantity",
        ),
        ("  priority: 2147483648", "expected a 32-bit whole number"),
        ("  hostname:\u{a0}a\n  subdomain: b", "no-break space"),
        ("  os:\n\tname: linux", "f:10: invalid YAML"),
        ("  hostname: \"\\q\"", "unknown escape"),
        ("```", "Markdown fence"),
        ("\tos: {}", "Indent with spaces"),
        ("  hostname: {{ name }}", "f:9: a key is a list or map."),
        ("  os: &a [*a]", "f:9: an alias must follow"),
        ("  priority: .inf", "f:9: .inf does not fit"),
        ("\0", "f:9: the control character"),
        ("---\n- a", "f:10: expected an object"),
        ("---\napiversion: v1\nkind: Pod", "f:10: unknown field \"apiversion\". Did you mean \"apiVersion\"?"),
        (
            "---\napiVersion: v1\nkind: pod",
            "f:11: Kubernetes 1.34 has no kind \"pod\" in \"v1\". Did you mean \"Pod\"?",
        ),
        ("---\napiVersion: extensions/v1beta1\nkind: DaemonSet", "Use apiVersion apps/v1."),
        ("---\napiVersion: v1\nkind: List\nitem: []", "f:12: unknown field \"item\""),
        ("---\n{apiVersion: v1, kind: Secret, data: {k: hunter2!}}", "f:10: data[k]: expected base64 text. Encode it"),
    ] {
        let found = problems(&format!("{POD}{added}\n"));
        assert!(found.contains(want), "{added}: {found}");
    }
    assert!(problems("{\"apiVersion\": \"v1\",\n\"kind\": \"Pod\",\n\"spek\": {}}").starts_with("f:3: unknown field"));
    assert!(problems("// note\n{\n\"a\": 1}").ends_with("not `//`."));
    assert!(problems("{\"a\": 1,\n\"b\" 2}").starts_with("f:2: invalid JSON"));
    assert!(values(b"a: b\nc: caf\xe9").unwrap_err().to_string().starts_with("line 2: the text is not UTF-8"));
}

#[test]
fn a_field_path_finds_its_line() {
    let text = format!("{POD}    resources:\n      limits:\n        a: 1\n        a.b/c: 1\n");
    let document = read("f", text.as_bytes()).documents.remove(0);
    for (field, line) in [
        ("metadata.name", 4),
        ("spec.containers[0].image", 8),
        ("spec.containers[0].ports[3].name", 7),
        ("spec.containers[0].resources.limits[a.b/c]", 12),
        ("status", 1),
    ] {
        assert_eq!(document.problem_at(field, String::new()).line, line, "{field}");
    }
}

#[test]
fn size_depth_and_expansion_are_limited() {
    let doubling: String = (1..40).map(|n| format!("- &a{n} [*a{0}, *a{0}]\n", n - 1)).collect();
    let nesting: String = (1..200).map(|n| format!("- &a{n} [*a{}]\n", n - 1)).collect();
    for (text, want) in [
        (" ".repeat((10 << 20) + 1), "larger than the limit"),
        ("- ".repeat(200), "nested deeper"),
        (format!("a:\n- [{}", "a,".repeat(60_000)), "f:2: the brackets or braces after this hold more than"),
        (format!("%A{}\n---", " a".repeat(600)), "the directive is longer"),
        ("- {}\n".repeat(40_000), "over the limit of 250000 values"),
        ("-\n".repeat(40_000), "over the limit of 250000 values"),
        (format!("{}1{}", "{\"a\":".repeat(50_000), "}".repeat(50_000)), "nested deeper"),
        (format!("- &a0 x\n{nesting}"), "nested deeper"),
        (format!("- &a0 x\n{doubling}"), "with aliases expanded"),
        (format!("- &a0 {{a: b}}\n{}", doubling.replace('[', "{<<: [").replace(']', "]}")), "with aliases expanded"),
        (format!("- &a {{{}}}\n{}", "k: v, ".repeat(1000), "- *a\n".repeat(1000)), "with aliases expanded"),
        (format!("- &a {}\n{}", "x".repeat(20_000), "- *a\n".repeat(600)), "with aliases expanded"),
    ] {
        let found = problems(&text);
        assert!(found.contains(want), "{text:.40}: {found}");
    }
    assert_eq!(read("f", "1\n---\n".repeat(500).as_bytes()).problems.len(), tree::MAX_FAULTS);
}

#[test]
fn long_text_does_not_count_as_reading_ahead() {
    let table = " a, [b],\n".repeat(metered::MAX_AHEAD + 1);
    for text in [format!("a: |\n{table}"), format!("{{a: '{table}'}}"), format!("a: b\n{table}")] {
        assert!(values(text.as_bytes()).unwrap()[0]["a"].is_string(), "{text:.9}");
    }
}

#[test]
fn of_a_repeated_key_the_last_counts_and_both_lines_are_named() {
    let warnings = |text: &str| {
        let Manifest { documents, problems, repeated_keys } = read("f", text.as_bytes());
        assert!(problems.is_empty() && documents.len() == 1, "{problems:?}");
        assert_eq!(documents[0].value["spec"]["containers"][0]["image"], "j");
        Vec::from_iter(repeated_keys.iter().map(Problem::to_string))
    };
    let want = "f:9: the key \"image\" is on lines 8 and 9, and only the last counts. Remove one.";
    assert_eq!(warnings(&format!("{POD}    image: j\n")), [want]);
    let joined = warnings(&format!("{POD}{}", POD.replace("image: i", "image: j")));
    assert!(joined[3].contains("\"spec\" is on lines 5 and 13") && joined[3].contains("`---`"), "{joined:?}");
    let json = r#"{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"image": 1, "image": "j"}]}}"#;
    assert_eq!(warnings(json).len(), 1);
    assert!(warnings(&POD.replace("image: i", "<<: {image: i}\n    image: j")).is_empty());
}

#[test]
fn damaged_text_never_panics() {
    let mut random = fastrand::Rng::with_seed(7);
    let pieces = [
        "\n", " ", "- ", ": ", "[", "]", "{", "}", "\"", "'", "&a ", "*a", "<<: ", "!!", "|", "#", "\u{e9}", "---\n",
        "? ", ",",
    ];
    let json = values(POD.as_bytes()).unwrap()[0].to_string();
    for round in 0..3000 {
        let mut text: Vec<String> = if round % 4 == 0 { &json } else { POD }.chars().map(String::from).collect();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..text.len());
            text[at] = pieces[random.usize(..pieces.len())].into();
        }
        let text = text.concat();
        let last = text.lines().count() + 1;
        for problem in read("f", text.as_bytes()).problems {
            assert!((1..=last).contains(&(problem.line as usize)), "{problem} in {text:?}");
        }
    }
}

#[test]
fn skips_hidden_editor_and_backup_files() {
    for name in [".a.yaml", "a.yaml~", "a.bak", "a.yaml.swp", "a.orig", "a.tmp", "#a.yaml#", "a.yaml.dpkg-old"] {
        assert!(is_skipped(name), "{name}");
    }
    assert!(!["a.yaml", "a", "#a.yaml", "tmp.json"].into_iter().any(is_skipped));
}
