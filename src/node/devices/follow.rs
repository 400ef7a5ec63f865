//! Keeps the facts, the pods' holds and the running containers in step with what is plugged in.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use smol::future::{FutureExt, pending};

use super::scan::{Scan, Unit, scan};
use super::{Declaration, holds};
use crate::api::events::Subject;
use crate::node::{ContainerView, Node, PodView};
use crate::runtime::{self, Device};
use crate::sys::inotify::{Inotify, Watch, WatchFlags};
use crate::sys::pool::DISK;
use crate::sys::task::spawn;
use crate::sys::{Error, Result};

/// Not writes, which every use of `/dev/null` would report.
const CHANGES: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::MOVE_SELF);

struct Follower {
    node: Rc<Node>,
    declarations: Arc<[Declaration]>,
    inotify: Option<Inotify>,
    watches: Vec<Watch>,
    /// What each running container was last given, by its id.
    given: BTreeMap<String, Vec<Device>>,
}

/// Returns once the facts list the devices. A node with none pays nothing.
pub async fn start(node: Rc<Node>) {
    let devices = &node.parts.devices;
    if devices.declarations.is_empty() && devices.claims.borrow().is_empty() {
        return;
    }
    let (declarations, changes) = (devices.declarations.as_slice().into(), node.changes());
    let inotify = Inotify::new().inspect_err(cannot_follow).ok();
    let mut own = Follower { node, declarations, inotify, watches: Vec::new(), given: BTreeMap::new() };
    own.look().await;
    let follow = async move {
        loop {
            own.update_containers().await;
            let plugged = async {
                match &own.inotify {
                    Some(inotify) if inotify.next().await.is_ok() => true,
                    _ => pending().await,
                }
            };
            let freed = async {
                own.node.parts.devices.freed.rung().await;
                own.rebind();
                false
            };
            if plugged.or(freed).or(async { changes.recv().await.is_err() }).await {
                own.look().await;
            }
        }
    };
    spawn(follow).detach();
}

fn cannot_follow(error: &Error) {
    log::warn!("a device that is plugged in later may go unnoticed: {error}");
}

impl Follower {
    /// Scans again whenever a folder is newly watched, since it may have changed just before.
    async fn look(&mut self) {
        for _ in 0..8 {
            let declarations = self.declarations.clone();
            let found = DISK.run(move || Ok(scan(&declarations, "/dev".as_ref(), "/sys".as_ref()))).await;
            let Ok(Scan { units, folders }) = found.inspect_err(cannot_follow) else { return };
            self.take_stock(units);
            let Some(inotify) = &self.inotify else { return };
            let watch = |dir: &std::path::PathBuf| {
                inotify.watch(dir, CHANGES).inspect_err(|error| _ = dir.exists().then(|| cannot_follow(error))).ok()
            };
            let watches: Vec<Watch> = folders.iter().filter_map(watch).collect();
            self.watches.iter().filter(|old| !watches.contains(old)).for_each(|old| inotify.unwatch(*old));
            if std::mem::replace(&mut self.watches, watches) == self.watches {
                return;
            }
        }
    }

    fn take_stock(&self, units: Vec<Unit>) {
        let (node, before) = (&self.node, self.node.facts());
        let mut amounts: BTreeMap<String, i64> = BTreeMap::new();
        for Declaration { name, .. } in self.declarations.iter() {
            let present = units.iter().filter(|unit| unit.resource == *name).map(|unit| i64::from(unit.shares)).sum();
            if amounts.insert(name.clone(), present).is_none() && before.devices.amounts.get(name) != Some(&present) {
                let subject = Subject::node(&before.name);
                if present == 0 {
                    let declared = self.declarations.iter().filter(|other| other.name == *name);
                    let what = declared.map(Declaration::describe).collect::<Vec<_>>().join("; ");
                    node.events().warning(&subject, "DeviceMissing", format!("{name}: nothing matches {what}"));
                } else {
                    node.events().normal(&subject, "DevicePresent", format!("{name}: the node offers {present}"));
                }
            }
        }
        if node.parts.devices.units.replace(units) != *node.parts.devices.units.borrow() {
            self.rebind();
        }
        node.update_facts(|facts| {
            facts.devices.amounts = amounts;
            facts.set_extended(facts.capacity.other.clone());
        });
    }

    fn rebind(&self) {
        let devices = &self.node.parts.devices;
        let mut claims = devices.claims.borrow_mut();
        let before = claims.clone();
        holds::bind(&mut claims, &devices.units.borrow());
        for (claim, _) in claims.iter().zip(before).filter(|(claim, before)| claim.hold != before.hold) {
            devices.save(&claims, &claim.pod).unwrap_or_else(|error| log::warn!("{error}"));
        }
        self.node.update_facts(|facts| facts.devices.turn = facts.devices.turn.wrapping_add(1));
    }

    /// A container is also brought up to date when it is first seen, since a device may have changed as it started.
    async fn update_containers(&mut self) {
        let (node, mut given) = (self.node.clone(), BTreeMap::new());
        for view in node.pods() {
            for run in view.runtime.containers.iter().filter(|run| run.running) {
                let Some(container) = view.pod.container(&run.name) else { continue };
                let (grant, lacking) = node.parts.devices.share(&view.pod, container);
                if grant.variables.is_empty() {
                    continue;
                }
                let known = self.given.remove(&run.id);
                if known.as_ref() != Some(&grant.devices) {
                    let subject = Subject::container(&view.pod, &run.name);
                    let paths = grant.devices.iter().map(|device| device.path.as_str()).collect::<Vec<_>>().join(", ");
                    match (regrant(&node, &view, run, grant.devices.clone()).await, lacking) {
                        (Err(error), _) => node.events().warning(&subject, "FailedDeviceUpdate", error.to_string()),
                        (_, Some(name)) => {
                            node.events().warning(&subject, "DeviceMissing", format!("{name} is unplugged"))
                        }
                        _ if known.is_some() => {
                            node.events().normal(&subject, "DevicePresent", format!("It has {paths}"))
                        }
                        _ => {}
                    }
                }
                given.insert(run.id.clone(), grant.devices);
            }
        }
        self.given = given;
    }
}

async fn regrant(node: &Node, view: &PodView, run: &ContainerView, devices: Vec<Device>) -> Result<()> {
    let Some(record) = node.keeper().list().await?.into_iter().find(|record| record.id == run.id) else {
        return Ok(());
    };
    let security = view.pod.container(&run.name).and_then(|container| container.security_context.as_ref());
    let (cgroups, cgroup, privileged) =
        (node.cgroups().clone(), run.cgroup.clone(), security.is_some_and(|own| own.privileged));
    DISK.run(move || {
        let outcome = runtime::regrant(&cgroups, &cgroup, &record, privileged, &devices);
        // The container may have ended meanwhile.
        outcome.or_else(|error| if cgroups.contains(&cgroup, record.pid) { Err(error) } else { Ok(()) })
    })
    .await
}
