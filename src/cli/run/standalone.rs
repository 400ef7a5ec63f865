//! The part of `run` that gives a node with no cluster its own store, controllers and API.

use std::rc::Rc;

use super::{Agent, Setup};
use crate::config::apply::Applier;
use crate::control::{self, Context};
use crate::node::objects::Objects;
use crate::node::services::{self, Role};
use crate::node::{cluster, edits, standalone};
use crate::server;
use crate::store::Store;
use crate::sys::task::spawn;
use crate::sys::{Result, printable};

pub async fn start(mut setup: Setup) -> Result<Agent> {
    let store = Store::open(&setup.home.dirs, setup.options.store.clone(), setup.events.clone()).await?;
    let (context, applier) = (Context::new(Rc::new(store.clone()), setup.events.clone()), Applier::default());
    setup.facts.is_standalone = true;
    setup.facts.settings.own_dns = setup.facts.settings.cluster_dns.is_empty();
    let mut agent = setup.start(Objects::standalone(context.api.clone()), Some(applier.clone())).await?;
    let (node, source) = (agent.node.clone(), agent.api_source.clone());
    standalone::keep_images(&node, &context);
    agent.tasks.push(spawn(services::run(node.clone(), Role::Standalone(context.api.clone()))));
    if let Err(failure) = standalone::register(&node, &context).await {
        log::warn!("{}", printable(&format!("cannot store the Node: {failure}")));
    }
    standalone::announce_changes(&node, &context);
    agent.tasks.push(server::api::serve(node.clone(), store, agent.options.api)?);
    // If there is none, the server has said why. Pods mount the file all the same.
    let authority = server::api::Authority::read(node.dirs()).ok().flatten();
    let certificate = authority.map(|authority| authority.certificate_pem().to_owned()).unwrap_or_default();
    agent.tasks.push(spawn(control::namespaces::run(context.clone(), certificate)));
    agent.tasks.push(spawn(applier.run(context.clone())));
    let editor = edits::Workloads { node: node.clone(), api: context.api.clone() };
    agent.tasks.push(spawn(editor.clone().tidy(context.clone())));
    let context = Context { editor: Some(Rc::new(editor)), ..context };
    agent.tasks.push(spawn(async move {
        let _link = cluster::start_embedded(node.clone(), context.api.clone(), source).await;
        let _controllers = control::start_embedded(context.clone());
        let _scheduler = spawn(control::scheduler::run(context.clone(), node.facts().name.clone()));
        standalone::claims(node, context).run().await;
    }));
    Ok(agent)
}
