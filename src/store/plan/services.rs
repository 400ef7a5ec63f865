//! Gives Services their cluster IPs and node ports. What is taken is whatever the stored Services hold.

use std::net::{IpAddr, Ipv4Addr};

use serde_json::Value;

use super::Planner;
use crate::api::{Failure, Reply, SERVICES};
use crate::net::Cidr;
use crate::store::{refuse, state, tree};
use crate::sys::random_u64;

const HEALTH_PORT: &str = "healthCheckNodePort";

fn gets_node_ports(spec: &Value) -> bool {
    spec["type"] == "NodePort" || (spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false)
}

/// The address that lies `offset` into the range.
pub fn address(range: Cidr, offset: u32) -> IpAddr {
    let network = if let IpAddr::V4(network) = range.network() { network.to_bits() } else { 0 };
    Ipv4Addr::from_bits(network | offset).into()
}

/// A free one of `0..count`, at random so that one just released is not soon reused. The first `spared` are left to
/// manifests that name them, for as long as there are others.
fn pick(count: u32, spared: u32, is_free: &dyn Fn(u32) -> bool) -> Option<u32> {
    let spared = spared.min(count);
    let start = spared + u32::try_from(random_u64() % u64::from(count - spared).max(1)).unwrap_or(0);
    (start..count).chain((0..start).rev()).find(|offset| is_free(*offset))
}

impl Planner<'_> {
    pub(super) fn allocate(&mut self) -> Reply<()> {
        let mut spec = tree::take(&mut self.plan.after, "spec");
        if spec["type"] != "ExternalName" {
            self.check_family(&spec)?;
            self.choose_address(&mut spec)?;
        }
        self.choose_ports(&mut spec)?;
        tree::set(&mut self.plan.after, "spec", spec);
        Ok(())
    }

    fn unusable(&self, field: &str, why: &str) -> Failure {
        refuse::invalid_field(&SERVICES, &self.name, field, &format!("Invalid value: {why}"))
    }

    fn is_free(&self, holding: &str) -> bool {
        let own = state::key(&self.request.at.namespace, &self.name);
        self.state.holders(holding).iter().all(|holder| *holder == own && !self.plan.before.is_null())
    }

    fn check_family(&self, spec: &Value) -> Reply<()> {
        let why = "Services on this node have IPv4 addresses only";
        let is_v6 = |ip: &Value| ip.as_str().is_some_and(|ip| ip.contains(':'));
        if spec["clusterIP"] == "None" && !tree::has(spec, "selector") {
            // It is only a name, and may list endpoints of either family.
            Ok(())
        } else if spec["ipFamilyPolicy"] == "RequireDualStack" {
            Err(self.unusable("spec.ipFamilyPolicy", why))
        } else if let Some(index) = tree::items(spec, "clusterIPs").iter().position(is_v6) {
            Err(self.unusable(&format!("spec.clusterIPs[{index}]"), why))
        } else if let Some(index) = tree::items(spec, "ipFamilies").iter().position(|family| family != "IPv4") {
            Err(self.unusable(&format!("spec.ipFamilies[{index}]"), why))
        } else {
            Ok(())
        }
    }

    fn choose_address(&self, spec: &mut Value) -> Reply<()> {
        let range = self.settings.service_cidr;
        // Neither the first address is given out, nor the last.
        let last = u32::MAX.unbounded_shr(range.prefix().into());
        let is_free = |ip: IpAddr| self.is_free(&format!("ip {ip}"));
        match tree::text(spec, "clusterIP") {
            "" => {
                let offset =
                    pick(last.saturating_sub(1), (last / 16 + 1).clamp(16, 256), &|n| is_free(address(range, n + 1)));
                let full = || Failure::new(500, format!("every address in {range} is in use. Delete a Service."));
                let ip = address(range, offset.ok_or_else(full)? + 1).to_string();
                tree::set_text(spec, "clusterIP", &ip);
                tree::set(spec, "clusterIPs", vec![ip].into());
                Ok(())
            }
            asked if asked == "None" || asked == tree::text(&self.plan.before, "spec.clusterIP") => Ok(()),
            asked => {
                let is_inside = |ip: &IpAddr| {
                    Cidr::around(*ip, range.prefix()) == Some(range)
                        && ![address(range, 0), address(range, last)].contains(ip)
                };
                let why = match asked.parse().ok().filter(is_inside) {
                    // Kubernetes looks for a holder only when it stores the address.
                    Some(ip) if self.plan.dry_run || is_free(ip) => return Ok(()),
                    Some(_) => "provided IP is already allocated".into(),
                    None => format!("the provided IP is not in the range {range}"),
                };
                Err(self.unusable("spec.clusterIPs", &format!("failed to allocate IP {asked}: {why}")))
            }
        }
    }

    fn choose_ports(&self, spec: &mut Value) -> Reply<()> {
        let mut ports = tree::items(spec, "ports").to_vec();
        let mut taken: Vec<u64> = ports.iter().filter_map(|port| port["nodePort"].as_u64()).collect();
        if let Some(number) = spec[HEALTH_PORT].as_u64() {
            self.check_port("spec.healthCheckNodePort", number, taken.contains(&number))?;
            taken.push(number);
        }
        for index in 0..ports.len() {
            if let Some(number) = ports[index]["nodePort"].as_u64() {
                self.check_port(&format!("spec.ports[{index}].nodePort"), number, false)?;
            } else if gets_node_ports(spec) {
                // One port for TCP and UDP gets one node port for both.
                let twin = ports
                    .iter()
                    .filter(|port| port["port"] == ports[index]["port"])
                    .find_map(|port| port["nodePort"].as_u64());
                let is_usable = |number: &u64| {
                    !ports
                        .iter()
                        .any(|port| port["nodePort"] == *number && port["protocol"] == ports[index]["protocol"])
                };
                let number = twin.filter(is_usable).map_or_else(|| self.free_port(&mut taken), Ok)?;
                tree::set(&mut ports[index], "nodePort", number.into());
            }
        }
        if spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local" && !tree::has(spec, HEALTH_PORT) {
            tree::set(spec, HEALTH_PORT, self.free_port(&mut taken)?.into());
        }
        tree::set(spec, "ports", ports.into());
        Ok(())
    }

    fn check_port(&self, field: &str, number: u64, is_taken_here: bool) -> Reply<()> {
        let (range, old) = (&self.settings.node_ports, &self.plan.before["spec"]);
        let was_held =
            || tree::items(old, "ports").iter().any(|port| port["nodePort"] == number) || old[HEALTH_PORT] == number;
        let why = if is_taken_here || !self.is_free(&format!("node-port {number}")) {
            "provided port is already allocated".into()
        } else if self.plan.dry_run || number.try_into().is_ok_and(|number| range.contains(&number)) || was_held() {
            // A dry run in Kubernetes does not check the range either.
            return Ok(());
        } else {
            format!(
                "provided port is not in the valid range. The range of valid ports is {}-{}",
                range.start(),
                range.end()
            )
        };
        Err(self.unusable(field, &format!("{number}: {why}")))
    }

    fn free_port(&self, taken: &mut Vec<u64>) -> Reply<u64> {
        let (first, last) = (*self.settings.node_ports.start(), *self.settings.node_ports.end());
        let count = (u32::from(last) + 1).saturating_sub(first.into());
        let number = |offset| u64::from(first) + u64::from(offset);
        let is_free =
            |offset| !taken.contains(&number(offset)) && self.is_free(&format!("node-port {}", number(offset)));
        let full = || Failure::new(500, format!("every node port from {first} to {last} is in use. Delete a Service."));
        let found = number(pick(count, (count / 32).clamp(16, 128), &is_free).ok_or_else(full)?);
        taken.push(found);
        Ok(found)
    }
}
