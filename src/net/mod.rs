//! The node's network: the pods' bridge, nftables rules and the HTTP client. It knows nothing of Kubernetes objects.

mod cidr;
pub mod cni;
mod conntrack;
mod doors;
mod firewall;
mod forwarding;
mod host;
mod lan;
mod links;
mod netlink;
mod nftables;
mod pods;
mod probe;
#[cfg(test)]
mod testing;

pub use cidr::Cidr;
pub use doors::{Door, taken};
pub use firewall::obstacles;
pub use forwarding::ForwardingOff;
pub use host::{address_changes, node_address};
pub use lan::{Harm, Lan, LanChanges, MIN_MTU, Role};
pub use nftables::TableLosses;
pub use pods::{HostPort, OtherNode, PodNetwork, Protocol, Shape, reset, survey};
pub use probe::{Lack, lacks};

pub mod dns;
pub mod http;
pub mod services;
pub mod tls;
