//! node

mod facts;
pub mod machine;
pub mod objects;
