//! A pod's network, IPC and UTS namespaces. Bind mounts keep them alive, so they need no process.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use rustix::mount::{MountFlags, mount_bind};
use rustix::thread::UnshareFlags;

use super::{Sandbox, SandboxSpec};
use crate::sys::{Context, Error, Result, files, mount, process};

/// Written last and removed first, so a sandbox that has it is whole.
const COMPLETE: &str = "sandbox-complete";
/// The pinned network namespace.
pub const NET: &str = "net";
const PARTS: [&str; 5] = [COMPLETE, NET, "ipc", "uts", "shm"];

/// Makes the sandbox, or finds the one that an earlier call made. It blocks.
pub fn create(spec: &SandboxSpec) -> Result<Sandbox> {
    let own = |name: &str, hosts: bool| (!hosts).then(|| spec.dir.join(name));
    let sandbox = Sandbox {
        net: own(NET, spec.host_network),
        ipc: own("ipc", spec.host_ipc),
        uts: own("uts", spec.host_network),
        shm: own("shm", spec.host_ipc).unwrap_or_else(|| "/dev/shm".into()),
    };
    if !spec.dir.join(COMPLETE).exists() {
        destroy(&spec.dir)?;
        files::create_dir(&spec.dir)?;
        // The thread ends inside the new namespaces, so no other work can ever run there by mistake.
        let (wanted, places) = (spec.clone(), sandbox.clone());
        let (done, outcome) = async_channel::bounded(1);
        let work = Box::new(move || drop(done.try_send(build(&wanted, &places))));
        let _ = crate::sys::pool::spawn_thread("sandbox", work)?.join();
        if let Err(error) = outcome.try_recv().unwrap_or_else(|_| Err(Error::new("the sandbox's thread failed"))) {
            let _ = destroy(&spec.dir);
            return Err(error);
        }
    }
    Ok(sandbox)
}

/// Unpins the namespaces. Anything else in `dir` stays.
pub fn destroy(dir: &Path) -> Result<()> {
    PARTS.iter().try_for_each(|part| mount::remove_tree(&dir.join(part)))?;
    let _ = fs::remove_dir(dir);
    Ok(())
}

fn build(spec: &SandboxSpec, sandbox: &Sandbox) -> Result<()> {
    for (name, kind, pin) in [
        ("net", UnshareFlags::NEWNET, &sandbox.net),
        ("ipc", UnshareFlags::NEWIPC, &sandbox.ipc),
        ("uts", UnshareFlags::NEWUTS, &sandbox.uts),
    ] {
        let Some(pin) = pin else { continue };
        process::unshare(kind).context(|| format!("cannot create a {name} namespace"))?;
        File::create(pin).cannot("create", pin)?;
        mount_bind(format!("/proc/thread-self/ns/{name}"), pin).cannot("pin a namespace at", pin)?;
    }
    if sandbox.uts.is_some() {
        rustix::system::sethostname(spec.hostname.as_bytes())
            .context(|| format!("cannot set the host name {:?}", spec.hostname))?;
    }
    if sandbox.ipc.is_some() {
        files::create_dir(&sandbox.shm)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount::new("tmpfs", &sandbox.shm, flags, "mode=1777,size=65536k").cannot("mount a tmpfs on", &sandbox.shm)?;
    }
    for (name, value) in &spec.sysctls {
        sysctl_path(name, spec)
            .and_then(|path| Ok(File::options().write(true).open(path)?.write_all(value.as_bytes())?))
            .context(|| format!("cannot set sysctl {name} to {value:?}"))?;
    }
    let complete = spec.dir.join(COMPLETE);
    File::create(&complete).map(drop).cannot("create", &complete)
}

/// Refuses a sysctl that would change the machine.
fn sysctl_path(name: &str, spec: &SandboxSpec) -> Result<PathBuf> {
    // The first separator is the one in use. In a dotted name, a slash stands for a dot, as in `eth0/100`.
    let dotted = name.chars().find(|c| matches!(c, '.' | '/')) == Some('.');
    let swap = |c| match c {
        '.' if dotted => '/',
        '/' if dotted => '.',
        other => other,
    };
    let path: String = name.chars().map(swap).collect();
    let under = |prefixes: &[&str]| prefixes.iter().any(|prefix| path.starts_with(prefix));
    let private = (!spec.host_network && under(&["net/", "kernel/domainname"]))
        || (!spec.host_ipc && under(&["kernel/shm", "kernel/msg", "kernel/sem", "fs/mqueue/"]));
    if !private || path.split('/').any(|part| part == "..") {
        return Err(Error::new("it does not belong to a namespace of the pod's own").remedy("Set it on the node."));
    }
    Ok(Path::new("/proc/sys").join(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pods_own_sysctls_have_a_path() {
        for (name, hosts, want) in [
            ("net.ipv4.conf.eth0/100.forwarding", false, Some("net/ipv4/conf/eth0.100/forwarding")),
            ("net/ipv4/conf/eth0.100/forwarding", false, Some("net/ipv4/conf/eth0.100/forwarding")),
            ("kernel.shm_rmid_forced", false, Some("kernel/shm_rmid_forced")),
            ("kernel.shm_rmid_forced", true, None),
            ("net.core.somaxconn", true, None),
            ("vm.swappiness", false, None),
            ("net/../vm/swappiness", false, None),
            ("net.//.vm.swappiness", false, None),
        ] {
            let spec = SandboxSpec { host_network: hosts, host_ipc: hosts, ..SandboxSpec::default() };
            assert_eq!(sysctl_path(name, &spec).ok(), want.map(|path| Path::new("/proc/sys").join(path)), "{name}");
        }
    }
}
