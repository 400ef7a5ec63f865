//! Mesos's `cpus`, `mem` and `ports`, by role. Other resources, and revocable ones, are never used.

use serde_json::Value;

use super::wire::{read_integer, read_thousandths};
use crate::control::placement::{self, CPU, MEMORY};
use crate::model::{Pod, items, text};

pub const ANY_ROLE: &str = "*";
const CPUS: &str = "cpus";
const MEM: &str = "mem";
const PORTS: &str = "ports";

/// In thousandths of a core and of a MiB, which is as exact as Mesos is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub cpus: i64,
    pub mem: i64,
}

impl Size {
    pub fn limits_of(pod: &Pod) -> Self {
        let mem = (u128::from(placement::limit(pod, MEMORY).unsigned_abs()) * 1000).div_ceil(1 << 20);
        Self { cpus: placement::limit(pod, CPU), mem: mem.try_into().unwrap_or(i64::MAX) }
    }

    pub fn memory_bytes(self) -> i64 {
        self.mem.saturating_mul(1 << 20) / 1000
    }

    pub fn plus(self, other: Self) -> Self {
        Self { cpus: self.cpus.saturating_add(other.cpus), mem: self.mem.saturating_add(other.mem) }
    }

    /// Never below zero.
    pub fn minus(self, other: Self) -> Self {
        Self { cpus: self.cpus.saturating_sub(other.cpus).max(0), mem: self.mem.saturating_sub(other.mem).max(0) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resources(Vec<Resource>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Resource {
    name: &'static str,
    role: String,
    /// Of a dynamic reservation, which a task must repeat.
    reservation: Value,
    thousandths: i64,
    /// Inclusive.
    ports: Vec<(u16, u16)>,
}

impl Resources {
    pub fn read(list: &Value) -> Self {
        Self(items(list).iter().filter_map(Resource::read).collect())
    }

    pub fn unreserved(size: Size) -> Self {
        let scalar = |(name, thousandths)| Resource {
            name,
            role: ANY_ROLE.into(),
            reservation: Value::Null,
            thousandths,
            ports: Vec::new(),
        };
        Self([(CPUS, size.cpus), (MEM, size.mem)].map(scalar).into())
    }

    pub fn to_value(&self) -> Value {
        Value::Array(self.0.iter().map(Resource::to_value).collect())
    }

    /// Over all roles.
    pub fn size(&self) -> Size {
        let sum = |name| {
            let named = self.0.iter().filter(|resource| resource.name == name);
            named.fold(0i64, |sum, resource| sum.saturating_add(resource.thousandths))
        };
        Size { cpus: sum(CPUS), mem: sum(MEM) }
    }

    /// Takes from `roles` in their order. On failure, gives the name of what is short, and leaves itself spoilt.
    pub fn take(&mut self, size: Size, roles: &[String]) -> Result<Self, &'static str> {
        let mut taken = Vec::new();
        for (name, mut wanted) in [(CPUS, size.cpus), (MEM, size.mem)] {
            for role in roles {
                for resource in self.0.iter_mut().filter(|resource| resource.name == name && resource.role == *role) {
                    let thousandths = wanted.min(resource.thousandths);
                    if thousandths > 0 {
                        (wanted, resource.thousandths) = (wanted - thousandths, resource.thousandths - thousandths);
                        taken.push(Resource { thousandths, ..resource.clone() });
                    }
                }
            }
            if wanted > 0 {
                return Err(name);
            }
        }
        Ok(Self(taken))
    }

    /// Moves the port to `into`. Zero asks for the first that is free.
    pub fn take_port(&mut self, wanted: u16, roles: &[String], into: &mut Self) -> Option<u16> {
        for role in roles {
            for resource in self.0.iter_mut().filter(|resource| resource.role == *role) {
                let holds = |&(first, last): &(u16, u16)| wanted == 0 || (first..=last).contains(&wanted);
                let Some(at) = resource.ports.iter().position(holds) else { continue };
                let (first, last) = resource.ports.remove(at);
                let port = wanted.max(first);
                if port < last {
                    resource.ports.insert(at, (port + 1, last));
                }
                if first < port {
                    resource.ports.insert(at, (first, port - 1));
                }
                into.0.push(Resource { ports: vec![(port, port)], ..resource.clone() });
                return Some(port);
            }
        }
        None
    }
}

impl Resource {
    fn read(value: &Value) -> Option<Self> {
        let name =
            [CPUS, MEM, PORTS].into_iter().find(|name| value["name"] == *name && value["revocable"].is_null())?;
        // An agent may describe a reservation in the newer form, a stack.
        let newer = items(&value["reservations"]).last().unwrap_or(&Value::Null);
        let role = [text(&value["role"]), text(&newer["role"])].into_iter().find(|role| !role.is_empty());
        let reservation = match text(&newer["type"]) {
            "DYNAMIC" => object! {"principal": newer["principal"].clone(), "labels": newer["labels"].clone()},
            _ => value["reservation"].clone(),
        };
        let range = |range: &Value| {
            let first = u16::try_from(read_integer(&range["begin"])?.max(1)).ok()?;
            let last = u16::try_from(read_integer(&range["end"])?.min(u16::MAX.into())).ok()?;
            (first <= last && name == PORTS).then_some((first, last))
        };
        Some(Self {
            name,
            role: role.unwrap_or(ANY_ROLE).into(),
            reservation,
            thousandths: read_thousandths(&value["scalar"]["value"]),
            ports: items(&value["ranges"]["range"]).iter().filter_map(range).collect(),
        })
    }

    fn to_value(&self) -> Value {
        let mut value =
            object! {"name": self.name, "role": self.role.as_str(), "reservation": self.reservation.clone()};
        if self.name == PORTS {
            let ranges = self.ports.iter().map(|&(first, last)| object! {"begin": first, "end": last});
            (value["type"], value["ranges"]) = ("RANGES".into(), object! {"range": Value::Array(ranges.collect())});
        } else {
            (value["type"], value["scalar"]) = ("SCALAR".into(), object! {"value": self.thousandths as f64 / 1000.0});
        }
        value
    }
}
