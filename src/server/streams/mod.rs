//! Exec, attach and port-forward: numbered streams over one upgraded connection, SPDY or WebSocket.

pub mod command;
pub mod forward;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod link;
mod spdy;
pub mod websocket;

use super::http::Refusal;
pub use link::{Link, Sender};

#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// SPDY alone opens streams, with headers. A WebSocket's are there from the start.
    Open(u32, Vec<(String, String)>),
    Data(u32, Vec<u8>),
    /// The peer will write no more to this stream.
    End(u32),
    /// Nor will it read.
    Reset(u32),
}

/// How the peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken(&'static str);

/// The first protocol that the client offers and we know.
fn choose(offered: &[&str], known: &[&'static str]) -> Result<&'static str, Refusal> {
    let chosen = offered.iter().find_map(|offer| known.iter().find(|protocol| *protocol == offer));
    chosen.copied().ok_or_else(|| {
        let (offered, known) = (offered.join(", "), known.join(", "));
        Refusal::new(403, format!("unable to upgrade: the client offers [{offered}], and this node speaks [{known}]"))
    })
}

fn header<'a>(headers: &'a [(String, String)], name: &str) -> &'a str {
    headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
}
