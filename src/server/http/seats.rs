//! Bounds a server's connections, so that strangers cannot crowd out clients with a right to be there.
//!
//! A connection is a stranger until one of its requests is allowed. A new stranger is always let in:
//! if need be, it takes the seat of the oldest stranger from the address that holds the most.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::time::Duration;

use super::Refusal;
use crate::sys::task::{self, Boxed, Task};

const MAX_STRANGERS: usize = 64;
const MAX_TRUSTED: usize = 128;

/// Dropping it ends every connection.
#[derive(Default)]
pub struct Seats {
    taken: Rc<RefCell<Vec<Taken>>>,
    next_id: u64,
}

struct Taken {
    id: u64,
    peer: Option<IpAddr>,
    trusted: bool,
    task: Task,
}

#[derive(Clone)]
pub struct Seat {
    taken: Weak<RefCell<Vec<Taken>>>,
    id: u64,
}

impl Seats {
    /// Runs a new connection as a task of its own.
    pub async fn admit(&mut self, peer: Option<IpAddr>, connection: Box<dyn FnOnce(Seat) -> Boxed<'static, ()>>) {
        self.make_room();
        self.next_id += 1;
        let seat = Seat { taken: Rc::downgrade(&self.taken), id: self.next_id };
        let task = task::spawn(async move {
            connection(seat.clone()).await;
            if let Some(taken) = seat.taken.upgrade() {
                taken.borrow_mut().retain(|other| other.id != seat.id);
            }
        });
        self.taken.borrow_mut().push(Taken { id: self.next_id, peer, trusted: false, task });
        // A flood of connections must leave time for the ones already here.
        smol::future::yield_now().await;
    }

    /// Waits out a failed `accept`, which mostly means that descriptors have run short.
    pub async fn accept_failed(error: std::io::Error) {
        log::warn!("cannot accept a connection: {error}");
        smol::Timer::after(Duration::from_secs(1)).await;
    }

    fn make_room(&self) {
        let mut taken = self.taken.borrow_mut();
        let strangers = || taken.iter().enumerate().filter(|(_, seat)| !seat.trusted);
        if strangers().count() < MAX_STRANGERS {
            return;
        }
        let crowd = |peer| strangers().filter(|(_, seat)| seat.peer == peer).count();
        // Of equals, `max_by_key` takes the last, which in reverse is the oldest.
        if let Some((index, _)) = strangers().rev().max_by_key(|(_, seat)| crowd(seat.peer)) {
            drop(taken.remove(index).task);
        }
    }
}

impl Seat {
    /// Keeps this connection from being displaced.
    pub fn trust(&self) -> Result<(), Refusal> {
        let Some(taken) = self.taken.upgrade() else { return Ok(()) };
        let mut taken = taken.borrow_mut();
        if taken.iter().filter(|seat| seat.trusted && seat.id != self.id).count() >= MAX_TRUSTED {
            let message = format!("this node already serves its limit of {MAX_TRUSTED} connections; close some");
            return Err(Refusal::new(429, message));
        }
        taken.iter_mut().filter(|seat| seat.id == self.id).for_each(|seat| seat.trusted = true);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The receiver closes when the connection is ended.
    async fn connect(seats: &mut Seats, host: u8) -> (Seat, async_channel::Receiver<Seat>) {
        let (sender, receiver) = async_channel::bounded(1);
        let connection = move |seat| -> Boxed<'static, ()> {
            Box::pin(async move {
                sender.try_send(seat).unwrap();
                std::future::pending().await
            })
        };
        seats.admit(Some([10, 0, 0, host].into()), Box::new(connection)).await;
        (receiver.recv().await.unwrap(), receiver)
    }

    #[test]
    fn a_flood_displaces_only_itself() {
        task::block_on(async {
            let mut seats = Seats::default();
            let (seat, trusted) = connect(&mut seats, 1).await;
            seat.trust().unwrap();
            let (_, slow) = connect(&mut seats, 2).await;
            let (_, first) = connect(&mut seats, 1).await;
            for _ in 0..3 * MAX_STRANGERS {
                connect(&mut seats, 1).await;
            }
            assert!(first.is_closed() && !slow.is_closed() && !trusted.is_closed());
            assert_eq!(seats.taken.borrow().len(), MAX_STRANGERS + 1);
        });
    }

    #[test]
    fn trusted_connections_are_bounded_too() {
        task::block_on(async {
            let mut seats = Seats::default();
            for _ in 0..MAX_TRUSTED {
                let (seat, _) = connect(&mut seats, 1).await;
                assert_eq!((seat.trust(), seat.trust()), (Ok(()), Ok(())));
            }
            assert_eq!(connect(&mut seats, 1).await.0.trust().unwrap_err().code, 429);
        });
    }
}
