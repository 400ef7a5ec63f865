//! Fuzz targets for what a container answers to a probe.

use super::{MAX_OUTPUT, grpc, http};
use crate::sys::fuzz::{Peer, Target, pieces, seeds};

pub const HTTP_ANSWER: Target = Target {
    name: "probe answers",
    run: http_answer,
    seeds: || {
        seeds(&[
            "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
            "HTTP/1.1 500 No\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n",
            "HTTP/1.0 302 Found\r\nLocation : http://pod:81/a/../b c?d#e\r\nX: y\r\n z\r\n\r\nmoved",
        ])
    },
};

pub const GRPC_ANSWER: Target = Target {
    name: "gRPC answers",
    run: |input| drop(smol::future::block_on(grpc::check(&mut Peer::new(&pieces(input)), "pod:1", ""))),
    seeds: || {
        seeds(&[b"\0\0\0\x04\0\0\0\0\0\0\0\x07\0\0\0\0\0\x01\0\0\0\0\x02\x08\x01\
            \0\0\x15\x01\x05\0\0\0\x01\x88\x40\x0bgrpc-status\x010\0\x81\x1f\x81\x1f"])
    },
};

fn http_answer(input: &[u8]) {
    let Ok(Some(whole)) = http::parse(input, true) else { return };
    assert!(whole.body.len() <= MAX_OUTPUT);
    let mut received = Vec::new();
    for piece in pieces(input) {
        received.extend_from_slice(piece);
        if let Some(early) = http::parse(&received, false).expect("the start of a sound answer is sound") {
            assert_eq!((early.status, &early.body), (whole.status, &whole.body), "later bytes change nothing");
        }
    }
    let request = http::Request { host: "pod".into(), port: 80, target: "/a/b?c".into(), ..Default::default() };
    if let Some(next) = request.redirected(&whole.location) {
        assert_eq!(next.host, request.host, "a probe never leaves its pod");
        assert!(next.target.starts_with('/') && next.target.bytes().all(|byte| byte.is_ascii_graphic()));
    }
}
