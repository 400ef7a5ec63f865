//! The fuzz target for a client's side of a connection: heads, bodies and chunks.

use super::{Refusal, Request, Response, Service, TEXT, escape, serve};
use crate::server::wire::Wire;
use crate::sys::fuzz::{Peer, Target, pieces, seeds};
use crate::sys::task::{Boxed, block_on};

pub const REQUESTS: Target = Target {
    name: "requests",
    run,
    seeds: || {
        seeds(&[
            "GET /a/b%2Fc?d=e+f&g HTTP/1.1\r\nHost: n\r\n\r\nHEAD / HTTP/1.0\r\nConnection: x, close\r\n\r\n",
            "PUT / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\nhiGET / HTTP/1.1\n\n",
            "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\nA\r\n0123456789\r\n0\r\nT: v\r\n\r\n",
        ])
    },
};

const MAX_BODY_BYTES: usize = 64;

struct Echo;

impl Service for Echo {
    fn admit(&self, _: &Request) -> Result<usize, Refusal> {
        Ok(MAX_BODY_BYTES)
    }

    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>> {
        assert!(request.body.len() <= MAX_BODY_BYTES);
        let escaped: String = request.path().iter().map(|segment| format!("/{}", escape(segment.as_bytes()))).collect();
        if let Ok(Some((again, _))) = Request::parse(format!("GET {escaped}/ HTTP/1.1\r\n\r\n").as_bytes()) {
            assert_eq!(again.path(), request.path(), "escaping keeps a path");
        }
        let echo = [request.method.as_bytes(), escaped.as_bytes(), &request.body].concat();
        Box::pin(async { Ok(Response::Whole(TEXT, echo)) })
    }
}

fn run(input: &[u8]) {
    let answers = |pieces: &[&[u8]]| {
        let peer = Peer::new(pieces);
        let heard = peer.heard.clone();
        block_on(serve(Wire::new(Box::new(peer)), &Echo));
        heard.take().escape_ascii().to_string()
    };
    assert_eq!(answers(&pieces(input)), answers(&[input]), "the answers do not depend on how the bytes arrive");
}
