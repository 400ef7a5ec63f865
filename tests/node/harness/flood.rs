//! Bytes with no end, and an HTTP server that answers with them.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;

use super::TestNode;

pub const OK: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n";

#[derive(Clone)]
pub struct Flood {
    start: Vec<u8>,
    repeated: Vec<u8>,
}

impl Flood {
    /// `start`, and then `repeated` for as long as the other side listens.
    pub fn endless(start: impl AsRef<[u8]>, repeated: &str) -> Self {
        Self { start: start.as_ref().into(), repeated: repeated.repeat(1 + (16 << 10) / repeated.len()).into() }
    }

    pub fn just(bytes: impl AsRef<[u8]>) -> Self {
        Self { start: bytes.as_ref().into(), repeated: Vec::new() }
    }

    pub fn body(body: &str) -> Self {
        Self::answer("200 OK", body)
    }

    pub fn answer(status: &str, body: &str) -> Self {
        Self::just(format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// Goes on until it is all sent, the other side hangs up, or `is_answered`.
    pub fn pour(&self, sink: &mut dyn Write, is_answered: &dyn Fn() -> bool) -> io::Result<()> {
        sink.write_all(&self.start)?;
        while !self.repeated.is_empty() && !is_answered() {
            sink.write_all(&self.repeated)?;
        }
        sink.flush()
    }
}

/// On the node's loopback.
pub struct Server {
    pub address: SocketAddr,
    listener: TcpListener,
}

impl Server {
    /// Gives each flood to the requests whose first line holds its text, and 404 to others.
    pub fn start(node: &TestNode, routes: Vec<(&'static str, Flood)>) -> Self {
        let (listener, routes) = (node.inside(|| TcpListener::bind("127.0.0.1:0").unwrap()), Arc::new(routes));
        let server = Self { address: listener.local_addr().unwrap(), listener: listener.try_clone().unwrap() };
        std::thread::spawn(move || {
            for stream in listener.incoming().map_while(Result::ok) {
                let routes = routes.clone();
                std::thread::spawn(move || answer(&stream, &routes));
            }
        });
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read).unwrap();
    }
}

fn answer(mut stream: &TcpStream, routes: &[(&str, Flood)]) -> io::Result<u64> {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    match routes.iter().find(|(part, _)| head.first().is_some_and(|line| line.contains(part))) {
        Some((_, flood)) => flood.pour(&mut stream, &|| false)?,
        None => stream.write_all(b"HTTP/1.1 404 No\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")?,
    }
    // Closing with the request's body unread would reset the connection, and lose the answer.
    io::copy(&mut stream, &mut io::sink())
}
