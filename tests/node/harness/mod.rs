//! A throwaway node for each test, and images to run on it.
//!
//! ```ignore
//! let mut node = TestNode::started();
//! node.add_pod("web", json!({"containers": [{"sh": "echo ahoy; exec sleep 1000"}]}));
//! node.wait_for_log("web", "main", "ahoy");
//! node.kill();
//! node.start();
//! assert_eq!(node.exec("web", "main", "hostname").success(), "web-test\n");
//! ```
//!
//! Dropping the node runs `coracle reset`, and fails the test if that leaves anything behind.

pub mod admin;
pub mod cap;
pub mod flood;
pub mod image;
mod machine;
mod netlink;
mod node;
mod pods;
mod process;
pub mod registry;

use std::time::{Duration, Instant};

pub use machine::{NEIGHBOUR_IP, NODE_IP};
pub use node::{NODE_NAME, TestNode};
pub use pods::{container_status, pod_manifest};
pub use process::{Output, Process};

/// For every wait. Only a failing test spends it, so it allows for a slow and busy machine.
pub const DEADLINE: Duration = Duration::from_secs(120);

/// Repeats `attempt` until it gives a value. Its error says what it saw instead, for the failure message.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(seen) => assert!(began.elapsed() < DEADLINE, "gave up waiting for {what}; last saw: {seen}"),
        }
        std::thread::sleep((began.elapsed() / 4).clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()).ok_or_else(|| "that it is not so".into()));
}
