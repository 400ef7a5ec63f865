//! Offers the board's devices as extended resources, gives them to pods, and follows them as they are replugged.

mod declare;
mod follow;
mod holds;
mod scan;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::PathBuf;

pub use declare::{Declaration, PREFIX, load};
pub use follow::start;
use holds::{Claim, Hold};
use scan::Unit;
use serde_json::Value;

use super::{Facts, Node};
use crate::model::{Container, FromJson, Pod, ToJson};
use crate::runtime::{ContainerSpec, Device};
use crate::sys::bell::Bell;
use crate::sys::dirs::Dirs;
use crate::sys::{Error, Result, files};

/// The reason of a container that waits for a device.
pub const UNAVAILABLE: &str = "DeviceUnavailable";
/// In the pod's folder on the tmpfs, so that its holds end with that folder.
const RECORD: &str = "devices";
const MAX_RECORD_BYTES: u64 = 16 << 20;

/// What the node's facts say of devices.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// For each declared name, how much is plugged in.
    pub amounts: BTreeMap<String, i64>,
    /// Rises whenever a pod that waits for a device should look again.
    turn: u32,
}

impl Offer {
    /// Whether the node alone says how much of this resource it has.
    pub fn covers(&self, resource: &str) -> bool {
        resource.starts_with(PREFIX) || self.amounts.contains_key(resource)
    }
}

impl Facts {
    /// Sets the extended resources to these, which others have given the node, and its devices.
    pub fn set_extended(&mut self, mut amounts: BTreeMap<String, i64>) {
        amounts.retain(|name, _| !self.devices.covers(name));
        amounts.extend(self.devices.amounts.clone());
        (self.allocatable.other, self.capacity.other) = (amounts.clone(), amounts);
    }
}

pub struct Devices {
    declarations: Vec<Declaration>,
    pods: PathBuf,
    units: RefCell<Vec<Unit>>,
    /// Oldest first.
    claims: RefCell<Vec<Claim>>,
    /// A pod has ended, and others may take its units.
    freed: Bell,
}

/// What one container gets.
#[derive(Default)]
pub struct Grant {
    devices: Vec<Device>,
    variables: Vec<String>,
}

impl Grant {
    pub fn add_to(self, spec: &mut ContainerSpec) {
        // Root's group would open far more than the device.
        spec.user.extra_groups.extend(self.devices.iter().map(|device| device.gid).filter(|gid| *gid != 0));
        for variable in self.variables {
            let name = variable.split_inclusive('=').next().unwrap_or_default();
            if !spec.env.iter().any(|own| own.starts_with(name)) {
                spec.env.push(variable);
            }
        }
        spec.devices = self.devices;
    }
}

impl Devices {
    /// Takes up the holds of the pods that an earlier agent left running.
    pub fn open(dirs: &Dirs, declarations: Vec<Declaration>) -> Self {
        let (pods, mut claims) = (dirs.run.join("pods"), Vec::new());
        for key in files::list(&pods).unwrap_or_default() {
            let Ok(Some(bytes)) = files::read(&pods.join(&key).join(RECORD), MAX_RECORD_BYTES) else { continue };
            let held = Vec::<Hold>::read(&serde_json::from_slice(&bytes).unwrap_or_default()).unwrap_or_default();
            claims.extend(held.into_iter().map(|hold| Claim {
                pod: key.to_string_lossy().into(),
                hold,
                present: None,
            }));
        }
        Self { declarations, pods, units: RefCell::default(), claims: claims.into(), freed: Bell::default() }
    }

    /// For the pods with these keys, once their processes are gone.
    pub(super) fn release(&self, is_gone: &dyn Fn(&str) -> bool) {
        if self.claims.borrow_mut().extract_if(.., |claim| is_gone(&claim.pod)).count() > 0 {
            self.freed.ring();
        }
    }

    fn save(&self, claims: &[Claim], key: &str) -> Result<()> {
        let held: Value = claims.iter().filter(|claim| claim.pod == key).map(|claim| claim.hold.to_value()).collect();
        files::write_atomic(&self.pods.join(key).join(RECORD), held.to_string().as_bytes())
    }

    /// Takes all that the pod will need or nothing, so that no two pods can each have half of it.
    fn take_all(&self, pod: &Pod, offer: &Offer) -> Result<()> {
        let (key, mut claims) = (pod.key(), self.claims.borrow().clone());
        for container in pod.all_containers() {
            for resource in requests(container, offer) {
                let needed =
                    holds::offset(pod, container, resource).saturating_add(holds::requested(container, resource));
                let held = claims.iter().filter(|claim| claim.pod == key && claim.hold.resource == resource).count();
                if !(held..needed).all(|_| holds::take(&mut claims, &self.units.borrow(), &key, resource)) {
                    return Err(self.shortage(resource, needed, offer));
                }
            }
        }
        if claims.len() != self.claims.borrow().len() {
            self.save(&claims, &key)?;
            self.claims.replace(claims);
        }
        Ok(())
    }

    /// What the container has that is plugged in, and the first resource of which it lacks something.
    fn share(&self, pod: &Pod, container: &Container) -> (Grant, Option<String>) {
        let (key, claims, units) = (pod.key(), self.claims.borrow(), self.units.borrow());
        let (mut own, mut grant, mut lacking) = (Vec::new(), Grant::default(), None);
        for resource in names(container) {
            let of_pod = claims.iter().filter(|claim| claim.pod == key && claim.hold.resource == resource);
            let share =
                of_pod.skip(holds::offset(pod, container, resource)).take(holds::requested(container, resource));
            let paths: Vec<&str> = share.clone().flat_map(|claim| &claim.hold.paths).map(String::as_str).collect();
            if !paths.is_empty() {
                let name =
                    resource.rsplit('/').next().unwrap_or_default().to_ascii_uppercase().replace(['-', '.'], "_");
                grant.variables.push(format!("CORACLE_DEVICE_{name}={}", paths.join(",")));
            }
            lacking = lacking.or(share.clone().any(|claim| claim.present.is_none()).then(|| resource.to_owned()));
            own.extend(share);
        }
        grant.devices = holds::nodes(&own, &units);
        (grant, lacking)
    }

    fn shortage(&self, resource: &str, needed: usize, offer: &Offer) -> Error {
        let declared = self.declarations.iter().filter(|declaration| declaration.name == resource);
        let what = declared.map(Declaration::describe).collect::<Vec<_>>().join("; ");
        let waiting = format!("waiting for device {resource}");
        match offer.amounts.get(resource).map(|amount| usize::try_from(*amount).unwrap_or(0)) {
            None => Error::new("this node declares no such device").remedy("Declare it with --device."),
            Some(0) => Error::new(format!("nothing matches {what}")).remedy("Plug it in."),
            Some(amount) if amount < needed => Error::new(format!("the pod needs {needed}, and {what} gives {amount}")),
            Some(_) => Error::new(format!("all that matches {what} is in use"))
                .remedy("Remove the pod that has it, or declare the device as shared."),
        }
        .during(waiting)
    }
}

/// The container's devices. The error says what it is waiting for, and the node's facts change when that may be over.
pub(super) fn grant(node: &Node, pod: &Pod, container: &Container) -> Result<Grant> {
    let (devices, offer) = (&node.parts.devices, &node.facts().devices);
    if requests(container, offer).next().is_none() {
        return Ok(Grant::default());
    }
    devices.take_all(pod, offer)?;
    match devices.share(pod, container) {
        (_, Some(resource)) => Err(devices.shortage(&resource, holds::requested(container, &resource), offer)),
        (grant, None) => Ok(grant),
    }
}

/// An extended resource has a limit, and a request only if that is the same.
fn names(container: &Container) -> impl Iterator<Item = &str> {
    container.resources.limits.iter().filter(|(_, amount)| !amount.is_zero()).map(|(name, _)| name.as_str())
}

fn requests<'a>(container: &'a Container, offer: &'a Offer) -> impl Iterator<Item = &'a str> {
    names(container).filter(|name| offer.covers(name))
}
