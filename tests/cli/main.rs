//! Commands that need no node.
