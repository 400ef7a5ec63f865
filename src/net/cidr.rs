//! An address range such as `10.244.0.0/24`.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use crate::sys::Error;

/// The bits after the prefix are always zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cidr {
    network: IpAddr,
    prefix: u8,
}

impl Cidr {
    /// The range of this length around `address`, unless the prefix is longer than the address.
    pub fn around(address: IpAddr, prefix: u8) -> Option<Self> {
        let network = match address {
            IpAddr::V4(v4) if prefix <= 32 => {
                Ipv4Addr::from_bits(v4.to_bits() & !u32::MAX.unbounded_shr(prefix.into())).into()
            }
            IpAddr::V6(v6) if prefix <= 128 => {
                Ipv6Addr::from_bits(v6.to_bits() & !u128::MAX.unbounded_shr(prefix.into())).into()
            }
            _ => return None,
        };
        Some(Self { network, prefix })
    }

    pub fn network(self) -> IpAddr {
        self.network
    }

    /// The first address of an IPv4 range, which a pod subnet gives to the bridge.
    pub fn gateway(self) -> Option<Ipv4Addr> {
        let IpAddr::V4(network) = self.network else { return None };
        Some(Ipv4Addr::from_bits(network.to_bits() | 1))
    }

    pub fn prefix(self) -> u8 {
        self.prefix
    }

    pub fn contains(self, address: IpAddr) -> bool {
        Self::around(address, self.prefix) == Some(self)
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.contains(other.network) || other.contains(self.network)
    }
}

/// `10.244.0.0/24`, the pod subnet of a node that is given no other.
impl Default for Cidr {
    fn default() -> Self {
        Self { network: Ipv4Addr::new(10, 244, 0, 0).into(), prefix: 24 }
    }
}

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parts = text.split_once('/').filter(|(_, prefix)| prefix.bytes().all(|byte| byte.is_ascii_digit()));
        parts.and_then(|(address, prefix)| Self::around(address.parse().ok()?, prefix.parse().ok()?)).ok_or_else(|| {
            Error::new(format!("{text:?} is not an address range")).remedy("Write it like 10.244.0.0/24.")
        })
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.network, self.prefix)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_and_drops_host_bits() {
        for (text, want) in [
            ("10.244.3.0/24", Some("10.244.3.0/24")),
            ("10.244.3.77/20", Some("10.244.0.0/20")),
            ("1.2.3.4/0", Some("0.0.0.0/0")),
            ("1.2.3.4/32", Some("1.2.3.4/32")),
            ("fd00::1:2/112", Some("fd00::1:0/112")),
            ("1.2.3.4/33", None),
            ("1.2.3.4/+8", None),
            ("1.2.3.4/", None),
            ("1.2.3.4", None),
            ("::/129", None),
        ] {
            assert_eq!(text.parse::<Cidr>().ok().map(|cidr| cidr.to_string()).as_deref(), want, "{text}");
        }
    }
}
