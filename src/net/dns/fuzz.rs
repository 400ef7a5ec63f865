//! The fuzz target for DNS: the bytes are a pod's query, and then another server's response.

use super::wire::{self, Code};
use super::{Data, Record, Server, Zone};
use crate::net::Cidr;
use crate::sys::fuzz::Target;

pub const DNS: Target = Target { name: "dns", run, seeds };

const SERVICE: &str = "web.ns.svc.c.local";

fn seeds() -> Vec<Vec<u8>> {
    let names = [SERVICE, "loop.c.local", "out.c.local", "10-0-0-5.ns.pod.c.local", "5.0.0.10.in-addr.arpa", "c.local"];
    let mut messages: Vec<_> = names.iter().filter_map(|name| wire::question(name, wire::A)).collect();
    let mut with_edns = wire::question(SERVICE, wire::ANY).expect("a name");
    with_edns.extend([0, 0, 41, 16, 0, 0, 0, 0, 0, 0, 0]);
    wire::set_word(&mut with_edns, 10, 1);
    let address = Record { name: SERVICE.into(), data: Data::Address([10, 0, 0, 1].into()) };
    let response = wire::parse(&with_edns).expect("a query").respond(Code::Success, &[address], None, 512);
    messages.extend([with_edns, response]);
    messages
}

fn server() -> std::rc::Rc<Server> {
    let pods: Cidr = "10.0.0.0/24".parse().expect("a range");
    let record = |name: &str, data| Record { name: name.into(), data };
    let mut records: Vec<_> = (0..40).map(|last| record(SERVICE, Data::Address([10, 0, 0, last].into()))).collect();
    records.extend([
        record(SERVICE, Data::Service(80, SERVICE.into())),
        record("loop.c.local", Data::Alias("loop.c.local".into())),
        record("out.c.local", Data::Alias("example.org".into())),
        record("5.0.0.10.in-addr.arpa", Data::Pointer(SERVICE.into())),
    ]);
    let server = Server::new(pods, Box::new(Vec::new));
    server.set_zone(Zone::new("c.local", pods, records));
    server
}

fn run(message: &[u8]) {
    thread_local!(static SERVER: std::rc::Rc<Server> = server());
    if let Some(query) = wire::parse(message) {
        let limit = query.udp_limit();
        let response = SERVER.with(|server| server.answer_here(&query, limit)).unwrap_or_else(|| query.too_long());
        assert!(response.len() <= limit.into(), "the response fits the client's datagram");
        assert!(wire::answers(&response, message), "it has the query's id and question");
        assert!(wire::parse(&response).is_none(), "a response is never answered");
        let passed_on = query.for_upstream(message);
        assert_eq!(wire::parse(&passed_on).map(|again| (again.udp_limit(), again.name)), Some((limit, query.name)));
    }
    let asked = wire::question(SERVICE, wire::A).expect("a name");
    let _ = (wire::answers(message, &asked), wire::is_truncated(message));
    let found = wire::answers_of(message, wire::A);
    let records: Vec<_> = found.iter().map(|data| Record { name: "example.org".into(), data: data.clone() }).collect();
    let relayed = wire::parse(&asked).expect("a query").respond(wire::code(message), &records, None, u16::MAX);
    assert!(wire::is_truncated(&relayed) || wire::answers_of(&relayed, wire::A) == found, "addresses pass unchanged");
}
