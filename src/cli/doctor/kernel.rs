//! The checks of the kernel: its version, cgroups, overlayfs and network modules.

use std::path::Path;

use super::Finding;
use crate::sys::dirs::Dirs;
use crate::sys::files;
use crate::{net, runtime};

const FLOOR: [u32; 2] = [5, 10];
/// Where Raspberry Pi OS has kept the kernel's command line, since 2023 and before. The newer leaves a note at the older.
const PI_COMMAND_LINES: [&str; 2] = ["/boot/firmware/cmdline.txt", "/boot/cmdline.txt"];

fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn text(path: &str) -> String {
    String::from_utf8_lossy(&files::read(path.as_ref(), 1 << 20).ok().flatten().unwrap_or_default()).into_owned()
}

pub fn basics() -> Vec<Finding> {
    let mut findings = vec![version(&release())];
    for (file, option) in
        [("net", "NET_NS"), ("ipc", "IPC_NS"), ("uts", "UTS_NS"), ("pid", "PID_NS"), ("cgroup", "CGROUPS")]
    {
        if Path::new("/proc/self/ns").join(file).symlink_metadata().is_err() {
            let remedy = format!("Mount /proc, and use a kernel with CONFIG_{option}.");
            findings.push(Finding::failure(format!("there are no {file} namespaces"), remedy));
        }
    }
    if !text("/proc/self/status").contains("Seccomp_filters:") {
        let what = "there is no seccomp, so pods that name a profile are refused";
        findings.push(Finding::warning(what, "Use a kernel with CONFIG_SECCOMP_FILTER."));
    }
    findings
}

fn version(release: &str) -> Finding {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if [(); 2].map(|()| numbers.next().unwrap_or(0)) >= FLOOR {
        return Finding::fine(format!("Linux {release}"));
    }
    Finding::failure(format!("Linux {release} is too old"), "Install Linux 5.10 or later, and reboot.")
}

pub fn cgroups() -> Vec<Finding> {
    let (layout, controllers) = match runtime::Cgroups::survey() {
        Ok(found) => found,
        Err(error) => return vec![Finding::failure(error.to_string(), "")],
    };
    let mut findings = vec![Finding::fine(format!("{layout}, with {}", controllers.join(", ")))];
    let pi_file = PI_COMMAND_LINES.into_iter().find(|file| Path::new(file).exists());
    for (controller, option) in [("memory", "MEMCG"), ("cpu", "CFS_BANDWIDTH"), ("pids", "CGROUP_PIDS")] {
        if !controllers.contains(&controller) {
            let what = format!("there is no {controller} controller, so {controller} limits are not enforced");
            findings.push(Finding::warning(what, enabling(controller, option, &text("/proc/cmdline"), pi_file)));
        }
    }
    if !controllers.contains(&"devices") {
        let what = "there is no devices controller, so only privileged containers start";
        findings.push(Finding::failure(what, "Mount it, or cgroup2, under /sys/fs/cgroup."));
    }
    findings
}

/// How to get a controller, given the kernel's command line.
fn enabling(controller: &str, option: &str, command_line: &str, pi_file: Option<&str>) -> String {
    let mut disabled = command_line.split_ascii_whitespace().filter_map(|word| word.strip_prefix("cgroup_disable="));
    let is_disabled = disabled.any(|names| names.split(',').any(|name| name == controller));
    match pi_file {
        // The Pi's device tree disables it, and only its kernel knows the words that undo that.
        Some(file) if controller == "memory" => format!(
            "Add `cgroup_enable=memory cgroup_memory=1` to the end of the one line in {file}, take out \
             `cgroup_disable=memory` if it is there, and reboot."
        ),
        _ if is_disabled => format!(
            "Take `cgroup_disable={controller}` out of the kernel's command line, and reboot. With GRUB, edit \
             /etc/default/grub and run `update-grub`. On a Raspberry Pi, edit cmdline.txt, and add \
             `cgroup_enable={controller}` to the end of its one line."
        ),
        _ => format!("Mount the controller under /sys/fs/cgroup, or use a kernel with CONFIG_{option}."),
    }
}

pub fn overlay(dirs: &Dirs) -> Finding {
    let (place, state) = (super::surroundings::nearest(&dirs.state), dirs.state.display());
    match runtime::probe_overlay(place) {
        Ok(()) => Finding::fine(format!("{state} can hold images and containers")),
        Err(error) => Finding::failure(format!("{state} cannot hold images and containers"), error.to_string()),
    }
}

pub fn network_modules() -> Vec<Finding> {
    let lacks = match net::lacks() {
        Ok(lacks) if lacks.is_empty() => return vec![Finding::fine("bridge, veth and nftables work")],
        Ok(lacks) => lacks,
        Err(error) => {
            return vec![Finding::failure(error.to_string(), "Run on the machine itself, with all capabilities.")];
        }
    };
    let folder = format!("/lib/modules/{}", release());
    let finding = |net::Lack { effect, modules, error, is_fatal }| {
        let remedy = match Path::new(&folder).exists() {
            true => format!("Run `modprobe -a {modules}`. If one is missing, install the kernel's extra modules."),
            false => format!("{folder} is missing: reboot if the kernel was upgraded, or use one that has {modules}."),
        };
        let what = format!("{effect}: {error}");
        if is_fatal { Finding::failure(what, remedy) } else { Finding::warning(what, remedy) }
    };
    lacks.into_iter().map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::super::Grade;
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        for (release, is_fine) in [
            ("5.10.0-8-arm64", true),
            ("6.1.21-v8+", true),
            ("10.0", true),
            ("5.9.16", false),
            ("4.19", false),
            ("", false),
        ] {
            assert_eq!(version(release).grade == Grade::Fine, is_fine, "{release}");
        }
    }

    #[test]
    fn the_remedy_for_a_controller_suits_the_machine() {
        for (command_line, pi_file, want) in [
            (
                "cgroup_disable=memory",
                Some("/boot/cmdline.txt"),
                "cgroup_memory=1` to the end of the one line in /boot/cmd",
            ),
            ("ro cgroup_disable=cpu,memory", None, "Take `cgroup_disable=memory` out"),
            ("ro cgroup_disable=cpu", None, "CONFIG_MEMCG"),
        ] {
            let remedy = enabling("memory", "MEMCG", command_line, pi_file);
            assert!(remedy.contains(want), "{remedy}");
        }
    }
}
