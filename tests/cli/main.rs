//! Commands that need no node.

mod architecture;
mod check;
mod mesos;
