//! Follows the machine's networks, the CNI configuration and what the cluster says, and keeps the plan true to them.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_channel::Receiver;
use smol::future::{FutureExt, pending};

use super::attach::PLUGINS;
use super::choice::{Question, choose};
use super::{Allocation, CniUse, Settings, Wiring, read_range, write_range};
use crate::api::events::Subject;
use crate::net::cni::{Attachments, Network};
use crate::net::{self, Cidr, Harm, LanChanges, Role, Shape};
use crate::node::Node;
use crate::sys::clock::timeout;
use crate::sys::inotify::Inotify;
use crate::sys::pool::DISK;
use crate::sys::task::spawn;
use crate::sys::watches::Watches;
use crate::sys::{Error, Result, printable};

/// Holds the subnet that the node picked, if that is not the usual one. With it, a LAN that is slow to come up after a
/// reboot does not make the pods start twice.
const PICKED: &str = "own-pod-cidr";
const FIRST_RETRY: Duration = Duration::from_secs(5);
const LAST_RETRY: Duration = Duration::from_secs(3600);
const CLASH: &str = "NetworkClash";

struct Follower {
    node: Rc<Node>,
    settings: Settings,
    picked: Cidr,
    /// `None` where CNI is never used.
    cni_folder: Option<(Arc<Inotify>, Watches)>,
    /// The reason and text of each warning that still holds.
    warned: Vec<(&'static str, String)>,
}

/// Returns once the facts have the first plan.
pub async fn start(node: Rc<Node>, settings: Settings) -> Result<()> {
    let inotify = (settings.in_cluster && settings.cni != CniUse::Never).then(Inotify::new);
    let inotify = inotify.and_then(|made| made.inspect_err(|error| log::warn!("{error}")).ok()).map(Arc::new);
    let cni_folder = inotify.map(|inotify| (inotify.clone(), Watches::new(inotify)));
    let picked = settings
        .passing_subnet
        .or_else(|| read_range(node.dirs(), &node.dirs().state.join(PICKED)))
        .unwrap_or_default();
    let (lan, changes) = (LanChanges::subscribe()?, node.changes());
    spawn(retry_deletions(node.clone())).detach();
    let mut own = Follower { node, settings, picked, cni_folder, warned: Vec::new() };
    let mut seen = own.inputs();
    let mut is_sound = own.review().await;
    let follow = async move {
        loop {
            let again = async { if is_sound { pending().await } else { _ = smol::Timer::after(FIRST_RETRY).await } };
            // Plugins change routes with every pod, and the LAN is their affair.
            let under_cni = matches!(own.node.facts().network.wiring, Wiring::Cni(_));
            let machine = async { if under_cni { pending().await } else { lan.next().await } };
            own.news(&seen, &changes).or(machine).or(again).await;
            seen = own.inputs();
            is_sound = own.review().await;
        }
    };
    spawn(follow).detach();
    Ok(())
}

type Inputs = (Allocation, Option<Arc<[net::OtherNode]>>, Vec<String>);

impl Follower {
    /// What the rest of the node contributes. Pods' addresses count only while something waits for some to be given up.
    fn inputs(&self) -> Inputs {
        let (facts, pods) = (self.node.facts(), self.node.borrow_pods());
        let pods = pods.iter().filter(|view| view.runtime.netns.is_some());
        let is_astray = |ip: &&String| match facts.network.wiring {
            Wiring::Bridge => facts.pod_cidr.zip(ip.parse().ok()).is_some_and(|(subnet, ip)| !subnet.contains(ip)),
            Wiring::AwaitingCni(_) => true,
            _ => false,
        };
        let astray = pods.map(|view| &view.status.pod_ip).filter(is_astray).cloned().collect();
        (facts.network.allocation, facts.network.other_nodes.clone(), astray)
    }

    async fn news(&self, seen: &Inputs, changes: &Receiver<()>) {
        let from_node = async { while self.inputs() == *seen && changes.recv().await.is_ok() {} };
        let from_folder = async {
            match &self.cni_folder {
                Some((inotify, _)) if inotify.next().await.is_ok() => {}
                _ => pending().await,
            }
        };
        from_node.or(from_folder).await;
    }

    /// False if it should be tried again.
    async fn review(&mut self) -> bool {
        let mut warnings = Vec::new();
        let outcome = self.plan(&mut warnings).await;
        warnings.extend(outcome.as_ref().err().map(|error| ("FailedNetworkUpdate", error.to_string())));
        for (reason, message) in warnings.iter().filter(|warning| !self.warned.contains(warning)) {
            self.node.events().warning(&Subject::node(&self.node.facts().name), reason, message.clone());
        }
        self.warned = warnings;
        outcome.is_ok()
    }

    async fn plan(&mut self, warnings: &mut Vec<(&'static str, String)>) -> Result<()> {
        let (node, cni) = (self.node.clone(), self.cni(warnings));
        let (dirs, network, before) = (node.dirs().clone(), node.parts.network.clone(), node.facts());
        let (lan, in_use) = DISK.run(move || Ok((net::survey(&dirs)?, network.subnets_in_use()?))).await?;
        let allocation = if self.settings.in_cluster { node.facts().network.allocation } else { Allocation::Lacking };
        let given = if let Allocation::Given(range) = allocation { Some(range) } else { None };
        let (chosen, services) = (given.or(self.settings.subnet), self.settings.services);
        let mut choice = choose(&Question { chosen, picked: self.picked, in_use: &in_use, services, lan: &lan });
        if allocation == Allocation::Awaited {
            // Pods may be in the very subnet that the cluster is about to name.
            choice.barred.retain(|range| lan.clash(*range).is_some_and(|clash| clash.harm == Harm::CutsOff));
        }
        let (wiring, subnet) = match (cni, choice.subnet) {
            (Some(wiring), _) => (wiring, None),
            _ if allocation == Allocation::Awaited => (Wiring::AwaitingSubnet, None),
            (None, subnet) => {
                warnings.extend(choice.warning.map(|text| (CLASH, text)));
                subnet.map_or_else(|why| (Wiring::Blocked(why), None), |subnet| (Wiring::Bridge, Some(subnet)))
            }
        };
        let hidden = services.and_then(|range| Some((range, lan.clash(range).filter(|it| it.harm > Harm::Crowds)?)));
        warnings.extend(hidden.map(|(range, clash)| {
            let effect = "A Service hides its ports on the machine that has its address. Give --service-cidr.";
            (CLASH, format!("the Service range {range} overlaps {}. {effect}", clash.with))
        }));

        let lans =
            lan.ranges.iter().filter(|(_, role, _)| *role == Role::Neighbours).map(|(range, ..)| *range).collect();
        let shape = Shape { subnet, barred: choice.barred.clone(), mtu: self.settings.mtu.unwrap_or(lan.mtu) };
        let (network, is_cni) = (node.parts.network.clone(), matches!(wiring, Wiring::Cni(_)));
        let others = if is_cni { Some(Arc::default()) } else { before.network.other_nodes.clone() };
        let applied = DISK.run(move || {
            network.reshape(&shape)?;
            others.map_or(Ok(Vec::new()), |others| network.reach(&others, &lan))
        });
        let notes = applied.await;
        if let (Wiring::Cni(network), true) = (&wiring, wiring != before.network.wiring) {
            log::info!("pods join CNI network {}", network.name);
        }
        node.update_facts(|facts| {
            facts.pod_cidr = if is_cni { given } else { subnet };
            (facts.network.wiring, facts.network.barred, facts.network.lans) = (wiring, choice.barred, lans);
        });
        if let Some(picked) = subnet.filter(|subnet| chosen.is_none() && *subnet != self.picked) {
            let file = node.dirs().state.join(PICKED);
            self.picked = picked;
            if self.settings.passing_subnet.is_none() {
                DISK.run(move || write_range(&file, picked)).await?;
            }
        }
        warnings.extend(notes?.into_iter().map(|note| ("NoPodRoute", note)));
        Ok(())
    }

    /// `None` for the bridge.
    fn cni(&mut self, warnings: &mut Vec<(&'static str, String)>) -> Option<Wiring> {
        let Settings { in_cluster: true, cni: mode @ (CniUse::Auto | CniUse::Wait), cni_conf_dir, cni_path, .. } =
            &self.settings
        else {
            return None;
        };
        let watched = self.cni_folder.as_mut().map_or(Ok(()), |(_, watches)| watches.renew(cni_conf_dir));
        let mut warn = |error: &Error| warnings.push(("InvalidCNIConfig", error.to_string()));
        watched.unwrap_or_else(|error| warn(&error));
        match Network::find(cni_conf_dir, cni_path).inspect_err(warn) {
            Ok(Some(network)) => Some(Wiring::Cni(network.into())),
            Err(error) => Some(Wiring::AwaitingCni(error.to_string())),
            // Some networks take their file away while they restart.
            Ok(None) if *mode == CniUse::Wait || Attachments::new(self.node.dirs()).any() => {
                Some(Wiring::AwaitingCni(format!("there is no CNI configuration in {}", cni_conf_dir.display())))
            }
            Ok(None) => None,
        }
    }
}

/// A plugin may be unable to DEL until its own daemon runs, as after a reboot.
async fn retry_deletions(node: Rc<Node>) {
    let (attachments, mut delay) = (Attachments::new(node.dirs()), FIRST_RETRY);
    loop {
        if !attachments.has_abandoned() {
            node.parts.cni_abandoned.rung().await;
            delay = FIRST_RETRY;
            continue;
        }
        let own = attachments.clone();
        if let Err(error) = PLUGINS.run(move || own.retry()).await {
            log::warn!("a pod that is gone may still hold an address: {}", printable(&error.to_string()));
            timeout(delay, node.parts.cni_abandoned.rung()).await;
            delay = delay.saturating_mul(2).min(LAST_RETRY);
        }
    }
}
