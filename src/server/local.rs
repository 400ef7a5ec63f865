//! The agent's Unix socket. Only root can reach it, so it asks for no credentials.

use std::rc::Rc;

use smol::Async;

use super::http::{self, Refusal, Request, Response, Seat, Seats, Service, TEXT};
use super::node::metrics;
use super::routes;
use super::wire::Wire;
use crate::node::Node;
use crate::sys::task::{self, Boxed, Task};
use crate::sys::{Result, socket};

/// `POST /stop` sends on `stop`. Dropping the task closes the socket and its connections.
pub fn serve(node: Rc<Node>, stop: async_channel::Sender<()>) -> Result<Task> {
    let listener = Async::new(socket::listen(&node.dirs().agent_socket())?)?;
    Ok(task::spawn(async move {
        let mut seats = Seats::default();
        loop {
            match listener.accept().await {
                Err(error) => Seats::accept_failed(error).await,
                Ok((stream, _)) => {
                    let (node, stop) = (node.clone(), stop.clone());
                    let connection = move |seat| -> Boxed<'static, ()> {
                        Box::pin(async { http::serve(Wire::new(Box::new(stream)), &Local { node, stop, seat }).await })
                    };
                    seats.admit(None, Box::new(connection)).await;
                }
            }
        }
    }))
}

struct Local {
    node: Rc<Node>,
    stop: async_channel::Sender<()>,
    seat: Seat,
}

impl Service for Local {
    fn answer<'a>(&'a self, request: &'a Request) -> Boxed<'a, Result<Response, Refusal>> {
        Box::pin(async move {
            let route = (request.method.as_str(), &request.path()[..]);
            if route == ("POST", &["stop"]) {
                // This needs no seat. A full or closed channel means that the agent is stopping already.
                let _ = self.stop.try_send(());
                return Ok(Response::Whole(TEXT, b"stopping\n".into()));
            }
            self.seat.trust()?;
            match route {
                ("GET", ["events"]) => Ok(routes::list("EventList", &mut self.node.events().list().into_iter())),
                ("GET", ["metrics"]) => Ok(Response::Whole(TEXT, metrics::agent(&self.node).into_bytes())),
                _ => routes::answer(&self.node, request).await,
            }
        })
    }
}
