//! Which of an index's platforms this machine runs, best first.

use serde_json::Value;

use super::oci::text;

/// Each is `linux/ARCHITECTURE` or `linux/ARCHITECTURE/VARIANT`, as `name` spells it.
pub fn of_this_machine() -> Vec<String> {
    let architecture = std::env::consts::ARCH;
    let cpuinfo = if architecture == "arm" { std::fs::read_to_string("/proc/cpuinfo").ok() } else { None };
    let runs_32_bit = cfg!(target_pointer_width = "64") && crate::sys::cpu::runs_32_bit();
    runnable(architecture, &cpuinfo.unwrap_or_default(), runs_32_bit)
}

fn runnable(architecture: &str, cpuinfo: &str, runs_32_bit: bool) -> Vec<String> {
    let arm = |newest: u32| (5..=newest).rev().map(|version| format!("linux/arm/v{version}"));
    let only = |name: &str| std::iter::once(format!("linux/{name}"));
    match architecture {
        "x86_64" => only("amd64").chain(only("386").filter(|_| runs_32_bit)).collect(),
        "x86" => only("386").collect(),
        "aarch64" => only("arm64").chain(arm(8).filter(|_| runs_32_bit)).collect(),
        "arm" => arm(arm_version(cpuinfo)).collect(),
        other => only(other).collect(),
    }
}

fn arm_version(cpuinfo: &str) -> u32 {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    // The ARM11 of the first Raspberry Pis and the Zero reports architecture 7.
    if field("model name").starts_with("ARMv6") {
        return 6;
    }
    match field("CPU architecture").as_bytes().first() {
        Some(b'5') => 5,
        Some(b'7') => 7,
        Some(b'8' | b'9' | b'A') => 8,
        _ => 6,
    }
}

/// One spelling for the `os`, `architecture` and `variant` of an index entry or an image's configuration.
pub fn name(platform: &Value) -> String {
    let [os, architecture, variant] = ["os", "architecture", "variant"].map(|key| text(platform, key).to_lowercase());
    let (architecture, variant) = match (architecture.as_str(), variant.trim_start_matches('v')) {
        ("amd64" | "x86_64" | "x86-64", "" | "1") => ("amd64", ""),
        ("arm64" | "aarch64", "" | "8" | "8.0") => ("arm64", ""),
        ("i386", _) => ("386", ""),
        ("arm", "") | ("armhf", _) => ("arm", "7"),
        ("armel", _) => ("arm", "6"),
        other => other,
    };
    let os = if os.is_empty() { "linux" } else { &os };
    format!("{os}/{architecture}{}{variant}", if variant.is_empty() { "" } else { "/v" })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::image::oci::{Descriptor, choose};

    #[test]
    fn the_exact_variant_comes_first_then_older_ones_and_never_newer() {
        const ZERO: &str = "model name\t: ARMv6-compatible processor rev 7 (v6l)\nCPU architecture: 7\n";
        const PI_2: &str = "model name\t: ARMv7 Processor rev 5 (v7l)\nCPU architecture: 7\n";
        const PI_4: &str = "processor\t: 0\nCPU architecture: 8\n";
        for (architecture, cpuinfo, compat, offered, want) in [
            ("arm", ZERO, false, "arm/v7 arm/v5 arm/v6", Ok("arm/v6")),
            ("arm", ZERO, false, "arm/v7 arm/v5", Ok("arm/v5")),
            ("arm", ZERO, false, "arm arm64 unknown", Err("it offers linux/arm/v7, linux/arm64,")),
            ("arm", PI_2, false, "arm64 arm/v8 arm/v6 arm/7", Ok("arm/v7")),
            ("arm", PI_4, false, "arm64 arm/v6 arm/v7", Ok("arm/v7")),
            ("arm", "", false, "arm/v7 arm/v6", Ok("arm/v6")),
            ("aarch64", "", true, "arm/v7 arm64/v9 arm64/v8", Ok("arm64")),
            ("aarch64", "", true, "amd64 arm/v6 arm/v7", Ok("arm/v7")),
            ("aarch64", "", false, "amd64 arm/v7", Err("this machine runs linux/arm64")),
            ("x86_64", "", true, "unknown 386 amd64/v3 amd64", Ok("amd64")),
        ] {
            let entry = |spelt: &str| {
                let (architecture, variant) = spelt.split_once('/').unwrap_or((spelt, ""));
                let os = if spelt == "unknown" { spelt } else { "linux" };
                let platform = json!({"os": os, "architecture": architecture, "variant": variant});
                let digest = format!("sha256:{}", "0".repeat(64));
                Descriptor::read(&json!({"digest": digest, "size": 1, "platform": platform})).unwrap()
            };
            let entries = offered.split(' ').map(entry).collect();
            match (choose(entries, &runnable(architecture, cpuinfo, compat)), want) {
                (Ok(chosen), Ok(want)) => assert_eq!(chosen.platform, format!("linux/{want}")),
                (Err(error), Err(want)) => {
                    assert!(error.to_string().contains(want) && !error.to_string().contains("unknown"), "{error}");
                }
                (found, _) => panic!("{offered}: {found:?}"),
            }
        }
    }
}
