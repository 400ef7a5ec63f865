//! Decides which subnet pods get, beside the networks that the machine is on. No I/O.

use std::net::Ipv4Addr;

use crate::net::{Cidr, Harm, Lan};

/// Where a subnet that nobody chose is looked for. Each is tried with a few successors.
const POD_PLACES: [[u8; 3]; 4] = [[10, 244, 0], [172, 27, 244], [192, 168, 244], [198, 18, 244]];
const SUCCESSORS: u8 = 8;

pub struct Question<'a> {
    /// By the user or the cluster.
    pub chosen: Option<Cidr>,
    /// What was picked last.
    pub picked: Cidr,
    pub in_use: &'a [Cidr],
    pub services: Option<Cidr>,
    pub lan: &'a Lan,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Choice {
    /// The error says why pods can have none.
    pub subnet: Result<Cidr, String>,
    /// Those that pods are in and must leave.
    pub barred: Vec<Cidr>,
    pub warning: Option<String>,
}

pub fn choose(question: &Question) -> Choice {
    let &Question { chosen, picked, in_use, lan, .. } = question;
    let harm = |range| lan.clash(range).map(|clash| clash.harm);
    let overlap = |range| lan.clash(range).map(|clash| format!("the pod subnet {range} overlaps {}", clash.with));
    let (subnet, warning) = match chosen {
        Some(range) if harm(range) == Some(Harm::CutsOff) => {
            let why = overlap(range).unwrap_or_default()
                + ", and would cut the node off. Give it another, by --pod-cidr or in the cluster.";
            (Err(why.clone()), Some(why))
        }
        // Another's bridge is in the way only if it has the very same addresses, and a wider route not at all.
        Some(range) => {
            let is_harmless = harm(range) == Some(Harm::Crowds) && lan.ranges.iter().all(|(other, ..)| *other != range);
            (
                Ok(range),
                overlap(range)
                    .filter(|_| !is_harmless)
                    .map(|why| why + ". Those addresses lead to only one of the two."),
            )
        }
        // Running pods are not restarted for a trifle.
        None if harm(picked) == Some(Harm::Crowds) && in_use.contains(&picked) => (Ok(picked), None),
        None => match pick(question) {
            Some(range) => (
                Ok(range),
                overlap(picked).filter(|_| range != picked).map(|why| format!("{why}, so pods use {range}")),
            ),
            None => {
                let why = "every subnet that the node tried for its pods is taken. Give --pod-cidr.".to_owned();
                (Err(why.clone()), Some(why))
            }
        },
    };
    let mut barred = Vec::new();
    for range in in_use.iter().filter(|range| Ok(*range) != subnet.as_ref() && harm(**range) >= Some(Harm::Hides)) {
        barred.extend((!barred.contains(range)).then_some(*range));
    }
    Choice { subnet, barred, warning }
}

fn pick(&Question { picked, services, lan, .. }: &Question) -> Option<Cidr> {
    let place = |step: u8| POD_PLACES.map(|[a, b, c]| Cidr::around(Ipv4Addr::new(a, b, c + step, 0).into(), 24));
    let all = std::iter::once(picked).chain((0..SUCCESSORS).flat_map(place).flatten());
    least_harmful(&mut all.filter(|range| services.is_none_or(|services| !services.overlaps(*range))), lan)
}

/// The first that clashes with nothing, or else the first that only crowds something.
pub fn least_harmful(ranges: &mut dyn Iterator<Item = Cidr>, lan: &Lan) -> Option<Cidr> {
    let judged = ranges.map(|range| (lan.clash(range).map(|clash| clash.harm), range));
    judged.filter(|(harm, _)| *harm < Some(Harm::Hides)).min_by_key(|(harm, _)| *harm).map(|(_, range)| range)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::Role::{Containers, Neighbours, Routed};

    #[test]
    fn a_subnet_gives_way_to_the_lan_unless_it_was_chosen_and_leaves_the_node_reachable() {
        const USUAL: &str = "10.244.0.0/24";
        const NEXT: &str = "172.27.244.0/24";
        for (why, other, role, is_chosen, has_pods, subnet, is_barred, warns) in [
            ("no clash", "192.168.1.0/24", Neighbours, false, true, USUAL, false, false),
            ("a wider LAN", "10.0.0.0/8", Neighbours, false, true, NEXT, true, true),
            ("a VPN's route, before any pod", "10.0.0.0/8", Routed, false, false, NEXT, false, true),
            ("and after", "10.0.0.0/8", Routed, false, true, USUAL, false, false),
            ("another node's bridge", USUAL, Containers, false, false, NEXT, false, true),
            ("chosen inside a wider LAN", "10.0.0.0/8", Neighbours, true, true, USUAL, false, true),
            ("chosen inside a wider route", "10.0.0.0/8", Routed, true, true, USUAL, false, false),
            ("chosen as the LAN itself", USUAL, Neighbours, true, true, "", true, true),
        ] {
            let (usual, lan) =
                (Cidr::default(), Lan { ranges: vec![(other.parse().unwrap(), role, "x".into())], mtu: 0 });
            let (chosen, in_use) = (is_chosen.then_some(usual), Vec::from_iter(has_pods.then_some(usual)));
            let choice = choose(&Question { chosen, picked: usual, in_use: &in_use, services: None, lan: &lan });
            let found = (choice.subnet.ok(), choice.barred == [usual], choice.warning.is_some());
            assert_eq!(found, (subnet.parse().ok(), is_barred, warns), "{why}");
        }
    }
}
