//! Decides which pod has which unit, and what its containers see of it. No I/O.

use super::scan::Unit;
use crate::control::placement::amount;
use crate::model::{Container, Pod};
use crate::runtime::Device;

views! {
    /// One unit that a pod has, from its first use to the pod's end, whether or not it is plugged in.
    pub struct Hold {
        resource: String,
        unit: String,
        /// Where the pod first found the unit's nodes. They come back there.
        paths: Vec<String>,
    }
}

/// A hold, with the key of its pod and the index of the unit that now stands behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    pub pod: String,
    pub hold: Hold,
    pub present: Option<usize>,
}

/// Binds the claims to `units` anew. A claim keeps its unit, or else takes a free one of the same resource.
pub fn bind(claims: &mut [Claim], units: &[Unit]) {
    claims.iter_mut().for_each(|claim| claim.present = None);
    for keep in [true, false] {
        for at in 0..claims.len() {
            let Claim { pod, hold, present: None } = &claims[at] else { continue };
            let fits = |unit: &Unit| unit.resource == hold.resource && (!keep || unit.id == hold.unit);
            if let Some((index, unit)) = least_used(claims, units, pod, &fits) {
                claims[at].present = Some(index);
                claims[at].hold.unit.clone_from(&unit.id);
            }
        }
    }
}

/// Gives `pod` one more unit of `resource`, if one is free.
pub fn take(claims: &mut Vec<Claim>, units: &[Unit], pod: &str, resource: &str) -> bool {
    let Some((index, unit)) = least_used(claims, units, pod, &|unit| unit.resource == resource) else { return false };
    let own = || claims.iter().filter(|claim| claim.pod == pod);
    let mut paths: Vec<String> = unit.nodes.iter().map(|node| node.path.clone()).collect();
    if let Some(first) = paths.first_mut().filter(|_| !unit.container_path.is_empty()) {
        let earlier = own().filter(|claim| claim.hold.resource == resource).count();
        *first = format!("{}{}", unit.container_path, if earlier == 0 { String::new() } else { earlier.to_string() });
    }
    let hold = Hold { resource: resource.into(), unit: unit.id.clone(), paths };
    claims.push(Claim { pod: pod.into(), hold, present: Some(index) });
    true
}

/// A device that two declarations match is still one device: only shared ones may overlap between pods.
fn least_used<'a>(
    claims: &[Claim],
    units: &'a [Unit],
    pod: &str,
    fits: &dyn Fn(&Unit) -> bool,
) -> Option<(usize, &'a Unit)> {
    let users = |index| claims.iter().filter(|claim| claim.present == Some(index)).count();
    let is_free = |index, unit: &Unit| {
        let mut others = claims.iter().filter(|claim| claim.pod != pod).filter_map(|claim| units.get(claim.present?));
        users(index) < unit.shares as usize
            && !others.any(|other| (other.shares == 1 || unit.shares == 1) && other.overlaps(unit))
    };
    units.iter().enumerate().filter(|(index, unit)| fits(unit) && is_free(*index, unit)).min_by_key(|it| users(it.0))
}

pub fn requested(container: &Container, resource: &str) -> usize {
    let asked = amount(&container.resources.limits, resource).or(amount(&container.resources.requests, resource));
    usize::try_from(asked.unwrap_or(0)).unwrap_or(usize::MAX)
}

/// How many of the pod's units come before a container's own. Those that run together get different ones, and an init
/// container borrows from those that come after it.
pub fn offset(pod: &Pod, container: &Container, resource: &str) -> usize {
    let inits = pod.spec.init_containers.iter().map(|init| (init, init.is_sidecar()));
    let all = inits.chain(pod.spec.containers.iter().map(|main| (main, true)));
    let earlier = all.take_while(|(other, _)| other.name != container.name).filter(|(_, lasts)| *lasts);
    earlier.fold(0, |sum, (other, _)| sum.saturating_add(requested(other, resource)))
}

/// The nodes of those claims that are present: each where the pod first found it, and where the machine has it now.
pub fn nodes(claims: &[&Claim], units: &[Unit]) -> Vec<Device> {
    let present = || claims.iter().filter_map(|claim| Some((&claim.hold, units.get(claim.present?)?)));
    let stem = |path: &'_ str| path.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned();
    let mut devices: Vec<Device> = Vec::new();
    let mut add = |node: &Device, path: &str| {
        if devices.iter().all(|known| known.path != path) {
            devices.push(Device { path: path.into(), ..node.clone() });
        }
    };
    for (hold, unit) in present() {
        // The nodes of one device appear one by one, so an old path goes to the next node of its own kind.
        let mut left: Vec<&Device> = unit.nodes.iter().collect();
        for (at, path) in hold.paths.iter().enumerate() {
            let is_renamed = at == 0 && (hold.paths.len() == 1 || !unit.container_path.is_empty());
            let same = left.iter().position(|node| stem(&node.path) == stem(path));
            let first = || left.first().filter(|node| is_renamed && !is_raw_usb(node, hold)).map(|_| 0);
            if let Some(found) = same.or_else(first) {
                add(left.remove(found), path);
            }
        }
    }
    for (hold, unit) in present() {
        let skipped = unit.nodes.first().is_some_and(|node| !unit.container_path.is_empty() && !is_raw_usb(node, hold));
        unit.nodes.iter().skip(skipped.into()).for_each(|node| add(node, &node.path));
    }
    devices
}

/// Whether this is the raw node of a device whose driver has yet to make its own.
fn is_raw_usb(node: &Device, hold: &Hold) -> bool {
    node.path.starts_with("/dev/bus/") && hold.paths.len() > 1
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::prepare::fixtures::pod;

    fn unit(resource: &str, shares: u32, nodes: &[(&str, u32)]) -> Unit {
        let node =
            |(name, minor): &(&str, u32)| Device { path: format!("/dev/{name}"), minor: *minor, ..Device::default() };
        let (id, nodes) = (nodes[0].0.into(), nodes.iter().map(node).collect());
        Unit { resource: resource.into(), id, shares, nodes, ..Unit::default() }
    }

    fn seen(claims: &[Claim], units: &[Unit], pod: &str) -> String {
        let own: Vec<_> = claims.iter().filter(|claim| claim.pod == pod).collect();
        Vec::from_iter(nodes(&own, units).iter().map(|node| format!("{}={}", &node.path[5..], node.minor))).join(" ")
    }

    #[test]
    fn a_device_comes_back_where_its_pod_first_found_it() {
        let (mut claims, units) = (Vec::new(), [unit("r", 1, &[("tty0", 0)]), unit("r", 1, &[("tty1", 1)])]);
        assert_eq!(["a", "b", "c"].map(|pod| take(&mut claims, &units, pod, "r")), [true, true, false]);
        for (units, a, b) in [
            (vec![unit("r", 1, &[("tty1", 1)])], "", "tty1=1"),
            (vec![unit("r", 1, &[("tty1", 1)]), unit("r", 1, &[("acm2", 2)])], "tty0=2 acm2=2", "tty1=1"),
        ] {
            bind(&mut claims, &units);
            assert_eq!([seen(&claims, &units, "a"), seen(&claims, &units, "b")], [a, b]);
        }
    }

    #[test]
    fn the_raw_usb_node_never_stands_in_for_a_drivers() {
        let named = |nodes| Unit { container_path: "/dev/radio".into(), ..unit("r", 1, nodes) };
        let mut claims = Vec::new();
        take(&mut claims, &[named(&[("tty0", 0), ("bus/5", 5)])], "a", "r");
        for (unit, want) in [
            (named(&[("bus/6", 6)]), "bus/5=6 bus/6=6"),
            (named(&[("tty1", 1), ("bus/6", 6)]), "radio=1 bus/5=6 bus/6=6"),
        ] {
            bind(&mut claims, std::slice::from_ref(&unit));
            assert_eq!(seen(&claims, &[unit], "a"), want);
        }
    }

    #[test]
    fn whatever_is_plugged_in_no_exclusive_device_has_two_pods() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut claims, mut units, mut granted) = (Vec::<Claim>::new(), Vec::new(), 0);
        for _ in 0..3000 {
            let (pod, resource) = (random.u8(..6).to_string(), ["x", "y", "shared"][random.usize(..3)]);
            match random.u8(..4) {
                0 => claims.retain(|claim| claim.pod != pod),
                1 => {
                    let plugged = |at: usize| {
                        let resource = ["x", "y", "shared"][at % 3];
                        let shares = if resource == "shared" { 2 } else { 1 };
                        random.bool().then(|| unit(resource, shares, &[(&format!("n{at}"), random.u32(..4))]))
                    };
                    units = (0..6).filter_map(plugged).collect();
                    bind(&mut claims, &units);
                }
                _ => granted += usize::from(take(&mut claims, &units, &pod, resource)),
            }
            let present = Vec::from_iter(claims.iter().filter_map(|claim| Some((claim, &units[claim.present?]))));
            for (claim, unit) in &present {
                assert!(
                    present.iter().filter(|other| other.0.present == claim.present).count() <= unit.shares as usize
                );
                assert!(unit.shares > 1 || present.iter().all(|it| it.0.pod == claim.pod || !it.1.overlaps(unit)));
            }
        }
        assert!(granted > 100);
    }

    #[test]
    fn containers_that_run_together_get_different_units() {
        let asking = |name: &str| json!({"name": name, "resources": {"limits": {"a.test/r": "1"}}});
        let mut sidecar = asking("sidecar");
        sidecar["restartPolicy"] = "Always".into();
        let inits = [asking("first"), sidecar, asking("second")];
        let pod = pod(json!({"initContainers": inits, "containers": [asking("a"), asking("b")]}));
        assert!(pod.all_containers().map(|container| offset(&pod, container, "a.test/r")).eq([0, 0, 1, 1, 2]));
    }
}
