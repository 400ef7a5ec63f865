//! Follows Services and their endpoints into the kernel's rules and the pods' DNS server, and puts back the rules that
//! a firewall removes.

mod gate;
mod names;
mod objects;
mod offline;
mod resolver;
mod routing;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use gate::Gate;
use objects::Known;
use resolver::Resolver;
use routing::Here;
use serde_json::{Value, json};
use smol::future::{FutureExt, pending};

use super::network::Wiring;
use super::{Node, PodView, prepare};
use crate::api::events::Subject;
use crate::api::{self, Address, Api, Failure, Feed, Resource, Selector, Update};
use crate::model::DnsPolicy;
use crate::net::services::{Plan, ServiceRules};
use crate::net::{self, Cidr, Door, TableLosses};
use crate::sys::clock::{Uptime, doubled, sleep_until};
use crate::sys::pool::Pool;
use crate::sys::task::spawn;
use crate::sys::tick::next_tick;
use crate::sys::{Error, Result, lock};

const API_SERVICE: &str = "default/kubernetes";
/// How long a restarted standalone node keeps its old rules while its slices, which live in RAM, are made again.
const REBUILD_PATIENCE: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(300);

/// Its own thread, so that a busy disk never keeps a pod in the rules.
static NETLINK: Pool = Pool::new("services", 1);

pub enum Role {
    /// Routes Services, and is their load balancer.
    Standalone(Rc<dyn Api>),
    /// Routes a cluster's Services.
    Proxy(Rc<dyn Api>),
    /// Leaves Services to another program.
    Bystander,
}

/// What has changed since the last pass.
#[derive(Default)]
struct Inbox {
    known: RefCell<Known>,
    changed: Cell<bool>,
    /// Whether the Services, and the slices, are the server's.
    is_served: Cell<[bool; 2]>,
    /// The namespaces whose Services have been kept since any last changed.
    kept_for: RefCell<Vec<String>>,
}

/// All that matters of the node and its pods.
#[derive(Clone, Default, PartialEq)]
struct Scene {
    here: Here,
    subnet: Option<Cidr>,
    /// One that comes up late may have a cluster IP in it.
    lans: Vec<Cidr>,
    has_pods: bool,
    /// Some pod has an address of its own.
    has_bridged: bool,
    /// Some `hostNetwork` pod uses the cluster's DNS.
    has_host_client: bool,
    host_ports: Vec<(Subject, Door)>,
    /// Plugins open the host ports.
    under_cni: bool,
}

struct Follower {
    node: Rc<Node>,
    api: Option<Rc<dyn Api>>,
    standalone: bool,
    inbox: Rc<Inbox>,
    rules: Arc<Mutex<ServiceRules>>,
    resolver: Option<Resolver>,
    losses: Option<TableLosses>,
    /// Those that have been given and still hold.
    warnings: Vec<(Subject, &'static str, String)>,
    has_looked_for_obstacles: bool,
    /// The node's ports that pods and Services want, and the parts of them that programs have.
    doors: Vec<Door>,
    taken: Vec<Door>,
}

/// Never ends. Dropping it leaves the rules in force.
pub async fn run(node: Rc<Node>, role: Role) {
    let (api, standalone) = match role {
        Role::Standalone(api) => (Some(api), true),
        Role::Proxy(api) => (Some(api), false),
        Role::Bystander => (None, false),
    };
    node.gate.is_used.set(api.is_some());
    let (inbox, rules) = (Rc::<Inbox>::default(), ServiceRules::new(node.dirs()));
    let follow = |resource, update| Some(spawn(feed(node.clone(), api.clone()?, inbox.clone(), resource, update)));
    let _feeds = [follow(&api::SERVICES, Known::update_services), follow(&api::ENDPOINT_SLICES, Known::update_slices)];
    // An earlier agent's rules, made in this boot, know more.
    let _stand_in = (api.is_some() && !rules.exist()).then(|| spawn(offline::stand_in(node.clone(), inbox.clone())));
    let rebuilt_by = (standalone && rules.exist()).then(|| Uptime::now() + REBUILD_PATIENCE);
    let follower = Follower {
        node,
        api,
        standalone,
        inbox,
        rules: Arc::new(Mutex::new(rules)),
        resolver: None,
        losses: None,
        warnings: Vec::new(),
        has_looked_for_obstacles: false,
        doors: Vec::new(),
        taken: Vec::new(),
    };
    follower.run(rebuilt_by).await;
}

async fn feed(
    node: Rc<Node>,
    api: Rc<dyn Api>,
    inbox: Rc<Inbox>,
    resource: &'static Resource,
    update: fn(&mut Known, Update),
) {
    let mut feed = Feed::new(api, resource.all(), Selector::default());
    loop {
        let next = feed.next().await;
        update(&mut inbox.known.borrow_mut(), next);
        let (is_services, [services, slices]) = (*resource == api::SERVICES, inbox.is_served.get());
        inbox.is_served.set([services || is_services, slices || !is_services]);
        if is_services {
            inbox.kept_for.take();
        }
        inbox.changed.set(true);
        node.gate.asked.ring();
    }
}

impl Follower {
    async fn run(mut self, mut rebuilt_by: Option<Uptime>) {
        let (changes, mut last, mut failures, mut retry) = (self.node.changes(), None, 0, None);
        loop {
            let now = Uptime::now();
            rebuilt_by = rebuilt_by.filter(|by| now < *by && !self.has_every_slice());
            // Until the truth is known, the last agent's rules are the best there are.
            let is_known = self.api.is_none() || (self.inbox.known.borrow().is_listed() && rebuilt_by.is_none());
            let (waiting, scene) = (self.node.gate.waiting.take(), self.scene());
            if self.inbox.changed.take()
                || last.as_ref() != Some(&(scene.clone(), is_known))
                || retry.is_some_and(|at| at <= now)
            {
                let settled = Box::pin(self.pass(&scene, is_known)).await;
                let delay = doubled(FIRST_RETRY, failures, LAST_RETRY);
                (failures, retry) = if settled { (0, None) } else { (failures.saturating_add(1), Some(now + delay)) };
                last = Some((scene, is_known));
            }
            if self.inbox.is_served.get()[0] {
                offline::keep(&self.node, &self.inbox.known.borrow(), &mut self.inbox.kept_for.borrow_mut());
            }
            // A cluster may be out of reach for long, and no pod should start slowly for that.
            if !is_known && self.standalone {
                self.node.gate.waiting.borrow_mut().extend(waiting);
            } else {
                drop(waiting);
            }
            let loss = async {
                match &self.losses {
                    Some(losses) => losses.next().await,
                    None => pending().await,
                }
                self.inbox.changed.set(true);
            };
            let timer = sleep_until(retry.into_iter().chain(rebuilt_by).min());
            loss.or(self.doors_change())
                .or(self.node.gate.asked.rung())
                .or(async { _ = changes.recv().await })
                .or(timer)
                .await;
        }
    }

    /// Nothing tells of a program that starts or stops listening, so it is looked for at each tick.
    async fn doors_change(&self) {
        while !self.doors.is_empty() {
            next_tick().await;
            if net::taken(&self.doors) != self.taken {
                return self.inbox.changed.set(true);
            }
        }
        pending().await
    }

    /// The controller makes a slice, if only an empty one, for each Service with a selector.
    fn has_every_slice(&self) -> bool {
        let known = self.inbox.known.borrow();
        let mut selecting =
            known.services.values().filter(|it| !it.spec.selector.is_empty() && it.spec.kind != "ExternalName");
        known.is_listed() && selecting.all(|service| known.slices_of(service).next().is_some())
    }

    fn scene(&self) -> Scene {
        let (facts, pods) = (self.node.facts(), self.node.borrow_pods());
        let ip = if let Some(IpAddr::V4(ip)) = facts.ip { Some(ip) } else { None };
        let is_leaving = |view: &&PodView| {
            !view.pod.spec.host_network
                && !view.runtime.released
                && (view.pod.metadata.deletion_timestamp.is_some() || view.runtime.removed_by.is_some())
        };
        let leaving = pods.iter().filter(is_leaving).filter(|_| self.api.is_some());
        let leaving = leaving.filter_map(|view| view.status.pod_ip.parse().ok()).collect();
        let mut specs = pods.iter().map(|view| &view.pod.spec);
        let mut host_ports = Vec::new();
        for view in pods.iter().filter(|view| !view.runtime.released) {
            let ports = prepare::host_ports(&view.pod);
            host_ports.extend(ports.iter().filter_map(Door::of).map(|door| (Subject::pod(&view.pod), door)));
        }
        Scene {
            host_ports,
            under_cni: matches!(facts.network.wiring, Wiring::Cni(_)),
            here: Here { name: facts.name.clone(), ip, standalone: self.standalone, leaving },
            subnet: facts.pod_cidr,
            lans: facts.network.lans.clone(),
            has_pods: !pods.is_empty(),
            has_bridged: specs.clone().any(|spec| !spec.host_network),
            has_host_client: specs
                .any(|spec| spec.host_network && spec.dns_policy == DnsPolicy::ClusterFirstWithHostNet),
        }
    }

    /// Returns whether all is as it should be.
    async fn pass(&mut self, scene: &Scene, is_known: bool) -> bool {
        let (mut warnings, mut statuses, mut faults) = (Vec::new(), Vec::new(), Vec::new());
        let (mut plan, mut doors) = (None, scene.host_ports.clone());
        if is_known {
            faults.extend(self.serve_names(scene).err());
            plan = Some(self.plan(scene, &mut warnings, &mut statuses, &mut doors));
        }
        self.doors = doors.iter().map(|(_, door)| *door).collect();
        self.taken = net::taken(&self.doors);
        plan.iter_mut().for_each(|plan| plan.spared.clone_from(&self.taken));
        for (at, (subject, door)) in doors.iter().enumerate() {
            let is_lost = scene.under_cni && at < scene.host_ports.len();
            let effect = if is_lost { "the CNI network may take that from it" } else { "keeps it" };
            for part in self.taken.iter().filter_map(|taken| taken.overlap(*door)) {
                let text =
                    format!("A program on the node listens on {part}, and {effect}. Stop it, or choose another port.");
                warnings.push((subject.clone(), "PortInUse", text));
            }
        }
        let has_rules =
            scene.has_bridged || plan.as_ref().is_some_and(|it| !it.services.is_empty() || it.dns.is_some());
        if has_rules && self.losses.is_none() {
            // A kernel that cannot tell of this has no nftables, which is reported below.
            self.losses = TableLosses::subscribe().ok();
        }
        if has_rules && self.standalone && !std::mem::replace(&mut self.has_looked_for_obstacles, true) {
            spawn(report_obstacles(self.node.clone())).detach();
        }
        let applied = self.apply(plan, scene.has_bridged).await;
        faults.extend(self.resolver.as_mut().and_then(|resolver| resolver.set_has_rules(applied.is_ok()).err()));
        faults.extend(applied.err().map(|error| error.during("cannot route Services")));
        for (at, patch) in statuses {
            let Some(api) = &self.api else { break };
            let failure = api.patch(&at, &patch).await.err().filter(|failure| failure.code != Failure::NOT_FOUND);
            faults.extend(failure.map(|failure| Error::from(failure).during(format!("cannot update {at}"))));
        }
        let node = Subject::node(&scene.here.name);
        warnings.extend(faults.iter().map(|fault| (node.clone(), "FailedServiceRules", fault.to_string())));
        for (subject, reason, message) in warnings.iter().filter(|warning| !self.warnings.contains(warning)) {
            self.node.events().warning(subject, reason, message.clone());
        }
        self.warnings = warnings;
        faults.is_empty()
    }

    /// Once started the server stays, so that the rules do not change with every Job.
    fn serve_names(&mut self, scene: &Scene) -> Result<()> {
        let settings = &self.node.facts().settings;
        self.resolver.take_if(|resolver| Some(resolver.pods) != scene.subnet);
        let is_needed = settings.own_dns && (scene.has_bridged || scene.has_host_client);
        if let Some(subnet) = scene.subnet.filter(|_| is_needed && self.resolver.is_none()) {
            self.resolver = Some(Resolver::start(subnet, settings)?);
        }
        self.resolver.iter().for_each(|resolver| resolver.learn(&self.inbox.known.borrow(), settings));
        Ok(())
    }

    fn plan(
        &self,
        scene: &Scene,
        warnings: &mut Vec<(Subject, &'static str, String)>,
        statuses: &mut Vec<(Address, Value)>,
        doors: &mut Vec<(Subject, Door)>,
    ) -> Plan {
        let known = self.inbox.known.borrow();
        let mut routing = routing::decide(&known, &scene.here);
        warnings.extend(routing.warnings.into_iter().map(|(it, reason, text)| (it.subject.clone(), reason, text)));
        doors.extend(routing.doors.into_iter().map(|(service, door)| (service.subject.clone(), door)));
        for (service, ip) in routing.statuses {
            let ingress = ip.map(|ip| json!([{"ip": ip.to_string(), "ipMode": "VIP"}]));
            let at = api::SERVICES.named(&service.namespace, &service.name).sub("status");
            statuses.push((at, json!({"status": {"loadBalancer": {"ingress": ingress.unwrap_or_default()}}})));
        }
        let has_clients = self.resolver.is_some() || scene.has_bridged || (scene.has_pods && !self.standalone);
        if !has_clients && routing.services.iter().all(|service| service.name == API_SERVICE) {
            routing.services.clear();
        }
        let mut ports = routing.services.iter().flat_map(|service| &service.ports);
        Plan {
            loopback: self.standalone && ports.any(|port| port.node_port != 0),
            services: routing.services,
            pods: scene.subnet,
            dns: self.resolver.as_ref().map(Resolver::address),
            dns_for_node: scene.has_host_client,
            spared: Vec::new(),
        }
    }

    /// With no plan, only the pods' own table is looked after.
    async fn apply(&self, plan: Option<Plan>, has_bridged: bool) -> Result<()> {
        let ports = plan.iter().flat_map(|plan| &plan.services).flat_map(|service| &service.ports);
        let local = ports.flat_map(|port| &port.endpoints).filter(|endpoint| endpoint.local);
        let targets: Vec<Ipv4Addr> = local.map(|endpoint| *endpoint.address.ip()).collect();
        let (rules, network) = (self.rules.clone(), self.node.parts.network.clone());
        let work = move || {
            let loopback = plan.as_ref().map(|plan| plan.loopback);
            let applied = plan.map_or(Ok(()), |plan| lock(&rules).apply(plan));
            applied.and(if has_bridged { network.mend(loopback == Some(true)) } else { Ok(()) })
        };
        NETLINK.run(work).await?;
        self.node.gate.set_targets(&targets, Uptime::now());
        Ok(())
    }
}

async fn report_obstacles(node: Rc<Node>) {
    for obstacle in NETLINK.run(|| Ok(net::obstacles())).await.unwrap_or_default() {
        node.events().warning(&Subject::node(&node.facts().name), "FirewallInTheWay", obstacle);
    }
}
