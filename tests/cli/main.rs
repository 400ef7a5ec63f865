//! Commands that need no node.

mod check;
mod mesos;
