//! The part of `run` that gives a node with no cluster its own store, controllers and API.

use super::{Agent, Setup};
use crate::config::Op;
use crate::node::objects::Objects;
use crate::sys::Result;

pub async fn start(setup: Setup) -> Result<Agent> {
    let agent = setup.start(Objects::new(None), None).await?;
    agent.api_source.send(Op::Set, Vec::new()).await;
    Ok(agent)
}
