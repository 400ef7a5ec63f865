//! Writes matches and actions as the kernel's expressions.

use super::{Action, INET, Match, Request};

const VERDICT_REGISTER: u32 = 0;
const REGISTER: u32 = 1;
const SECOND_REGISTER: u32 = 2;
const PACKET_MARK: u32 = 3;
/// The bit that kube-proxy uses for the same purpose, and that other programs therefore leave alone.
const MASQUERADE_BIT: u32 = 0x4000;

/// Their attributes are numbered as in `linux/netfilter/nf_tables.h`, and named where they are used.
impl Request {
    pub(super) fn test(&mut self, test: &Match, holds: bool) -> &mut Self {
        const INPUT_NAME: u32 = 6;
        const OUTPUT_NAME: u32 = 7;
        const TRANSPORT_PROTOCOL: u32 = 16;
        const RANDOM: u32 = 24;
        const STATUS_DNAT: u32 = 1 << 5;
        match test {
            Match::Not(test) => self.test(test, !holds),
            Match::Source(network, prefix) => self.load_address(12, *prefix).compare(&network.octets(), holds),
            Match::Destination(network, prefix) => self.load_address(16, *prefix).compare(&network.octets(), holds),
            Match::ToNode | Match::FromNode => {
                let (into, result, address_type, flags, of_source, of_destination) = (1, 2, 3, 3, 1, 2);
                let which = if *test == Match::ToNode { of_destination } else { of_source };
                let fib = &[(into, REGISTER), (result, address_type), (flags, which)];
                self.numbers("fib", fib).compare(&u32::from(libc::RTN_LOCAL).to_ne_bytes(), holds)
            }
            Match::FromLink(name) => self.load_meta(INPUT_NAME).compare(&link_name(name), holds),
            Match::ToLink(name) => self.load_meta(OUTPUT_NAME).compare(&link_name(name), holds),
            Match::Protocol(number) => self.load_meta(TRANSPORT_PROTOCOL).compare(&[*number], holds),
            Match::Port(port) => self.load_payload(2, 2, 2).compare(&port.to_be_bytes(), holds),
            Match::OriginalPort(port) => {
                let (into, key, destination_port, direction, original) = (1, 2, 12, 3, 0);
                self.expression("ct", &|ct| {
                    ct.be32(into, REGISTER).be32(key, destination_port).bytes(direction, &[original])
                });
                self.compare(&port.to_be_bytes(), holds)
            }
            Match::Redirected => {
                let (into, key, status) = (1, 2, 2);
                self.numbers("ct", &[(into, REGISTER), (key, status)]);
                self.mask(STATUS_DNAT.to_ne_bytes()).compare(&[0; 4], !holds)
            }
            Match::Marked => self.load_meta(PACKET_MARK).mask(MASQUERADE_BIT.to_ne_bytes()).compare(&[0; 4], !holds),
            Match::OneIn(times) => {
                let (at_most, above, limit) = (3, 4, u32::MAX / times.max(&1));
                self.load_meta(RANDOM).relate(&limit.to_be_bytes(), if holds { at_most } else { above })
            }
            Match::Remembered(set) => {
                let (name, key, inverted) = (1, 2, 5);
                self.load_address(12, 32).expression("lookup", &|lookup| {
                    lookup.text(name, set).be32(key, REGISTER).be32(inverted, (!holds).into())
                })
            }
            Match::Remember(set, seconds) => {
                let (name, operation, update, key, timeout) = (1, 3, 1, 4, 6);
                self.load_address(12, 32).expression("dynset", &|add| {
                    add.text(name, set).be32(operation, update).be32(key, REGISTER);
                    add.bytes(timeout, &(u64::from(*seconds) * 1000).to_be_bytes())
                })
            }
        }
    }

    pub(super) fn act(&mut self, action: &Action) -> &mut Self {
        let (value, verdict, code, chain) = (1, 2, 1, 2);
        match action {
            Action::Drop => self.immediate(VERDICT_REGISTER, &|data| data.nest(verdict, &|drop| drop.be32(code, 0))),
            Action::Reset => self.numbers("reject", &[(1, libc::NFT_REJECT_TCP_RST.cast_unsigned())]),
            Action::Reject => {
                let (kind, icmp, icmp_code, port_unreachable) = (1, 0, 2, 3);
                self.expression("reject", &|reject| reject.be32(kind, icmp).bytes(icmp_code, &[port_unreachable]))
            }
            Action::Mark(on) => {
                let (key, from, bit) = (2, 3, if *on { MASQUERADE_BIT } else { 0 });
                self.load_meta(PACKET_MARK).bitwise((!MASQUERADE_BIT).to_ne_bytes(), bit.to_ne_bytes());
                self.numbers("meta", &[(key, PACKET_MARK), (from, REGISTER)])
            }
            Action::Jump(target) => self.immediate(VERDICT_REGISTER, &|data| {
                data.nest(verdict, &|jump| jump.be32(code, libc::NFT_JUMP.cast_unsigned()).text(chain, target))
            }),
            Action::Return => self.immediate(VERDICT_REGISTER, &|data| {
                data.nest(verdict, &|back| back.be32(code, libc::NFT_RETURN.cast_unsigned()))
            }),
            Action::Redirect(ip, port) => {
                self.immediate(REGISTER, &|data| data.bytes(value, &ip.octets()));
                self.immediate(SECOND_REGISTER, &|data| data.bytes(value, &port.to_be_bytes()));
                let (kind, dnat, family, address, port) = (1, 1, 2, 3, 5);
                self.numbers(
                    "nat",
                    &[(kind, dnat), (family, INET.into()), (address, REGISTER), (port, SECOND_REGISTER)],
                )
            }
            Action::Masquerade => self.numbers("masq", &[]),
        }
    }

    fn load_meta(&mut self, what: u32) -> &mut Self {
        let (into, key) = (1, 2);
        self.numbers("meta", &[(into, REGISTER), (key, what)])
    }

    /// `header` is 1 for IP's and 2 for the transport's.
    fn load_payload(&mut self, header: u32, at: u32, bytes: u32) -> &mut Self {
        let (into, base, offset, length) = (1, 2, 3, 4);
        self.numbers("payload", &[(into, REGISTER), (base, header), (offset, at), (length, bytes)])
    }

    fn load_address(&mut self, at: u32, prefix: u8) -> &mut Self {
        self.load_payload(1, at, 4);
        if prefix == 32 { self } else { self.mask((!u32::MAX.unbounded_shr(prefix.into())).to_be_bytes()) }
    }

    fn mask(&mut self, bits: [u8; 4]) -> &mut Self {
        self.bitwise(bits, [0; 4])
    }

    fn bitwise(&mut self, keep: [u8; 4], flip: [u8; 4]) -> &mut Self {
        let (from, into, length, and, xor) = (1, 2, 3, 4, 5);
        self.expression("bitwise", &|bitwise| {
            bitwise.be32(from, REGISTER).be32(into, REGISTER).be32(length, 4).value(and, &keep).value(xor, &flip)
        })
    }

    fn compare(&mut self, bytes: &[u8], equal: bool) -> &mut Self {
        self.relate(bytes, (!equal).into())
    }

    fn relate(&mut self, bytes: &[u8], relation: u32) -> &mut Self {
        let (from, operator, data) = (1, 2, 3);
        self.expression("cmp", &|cmp| cmp.be32(from, REGISTER).be32(operator, relation).value(data, bytes))
    }

    fn immediate(&mut self, register: u32, fill: &dyn Fn(&mut Self) -> &mut Self) -> &mut Self {
        let (into, data) = (1, 2);
        self.expression("immediate", &|immediate| immediate.be32(into, register).nest(data, fill))
    }

    fn value(&mut self, kind: u16, bytes: &[u8]) -> &mut Self {
        self.nest(kind, &|data| data.bytes(1, bytes))
    }

    fn numbers(&mut self, name: &str, attributes: &[(u16, u32)]) -> &mut Self {
        self.expression(name, &|data| attributes.iter().fold(data, |data, &(kind, value)| data.be32(kind, value)))
    }

    fn expression(&mut self, name: &str, fill: &dyn Fn(&mut Self) -> &mut Self) -> &mut Self {
        let (element, kind, data) = (1, 1, 2);
        self.nest(element, &|expression| expression.text(kind, name).nest(data, fill))
    }
}

fn link_name(name: &str) -> Vec<u8> {
    name.bytes().chain([0; 16]).take(16).collect()
}
