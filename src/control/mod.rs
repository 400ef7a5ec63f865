//! Decides where pods belong.

pub mod placement;
