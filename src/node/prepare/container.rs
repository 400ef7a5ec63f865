//! Gathers everything that one run of a container needs.

use std::path::Path;

use super::admission::check_host_image;
use super::env::{self, Inputs, Variables};
use super::sources::Fetched;
use super::{Refusal, hosts, mounts, resources, security};
use crate::api::events::Subject;
use crate::image::Image;
use crate::model::Container;
use crate::node::volumes::Volumes;
use crate::node::{PodContext, support};
use crate::runtime::{ContainerSpec, LogSpec, Pid, Sandbox};
use crate::sys::pool::DISK;
use crate::sys::{Error, Result};

pub async fn container(
    ctx: &PodContext,
    container: &Container,
    image: &Image,
    volumes: &Volumes,
    sandbox: &Sandbox,
    id: &str,
    log: &Path,
) -> Result<ContainerSpec, Refusal> {
    let (pod, settings, dir) = (&*ctx.pod, &ctx.facts.settings, ctx.container_dir(id));
    let misconfigured = |error: Error| Refusal::new("CreateContainerConfigError", &error);
    let failed = |error: Error| Refusal::new("CreateContainerError", &error);

    check_changes(ctx, container, image).map_err(misconfigured)?;
    let variables = variables(ctx, container).await.map_err(misconfigured)?;
    let user = security::user(pod, container, &image.config.user, &volumes.groups()).map_err(misconfigured)?;
    let profiles = ctx.dirs.state.join("seccomp");
    let security = security::privileges(pod, container, settings.seccomp_default, &profiles).map_err(misconfigured)?;
    let mut mounts = mounts::of_volumes(container, volumes, &variables).map_err(misconfigured)?;
    let args = variables.command_line(container, &image.config).map_err(misconfigured)?;
    if args.is_empty() {
        return Err(failed(Error::new("no command specified").remedy("Give the container a command.")));
    }
    let pid = pid_namespace(ctx, container).map_err(failed)?;
    let hostname = hosts::kernel_name(pod, &settings.cluster_domain).map_err(misconfigured)?;

    let read_only_root = container.security_context.as_ref().is_some_and(|own| own.read_only_root_filesystem);
    mounts::add_defaults(&mut mounts, ctx, container, image, &dir, read_only_root);
    let (scratch, on_demand) = (dir.join("root"), volumes.made_on_demand(container));
    let own = [ctx.run_dir.clone(), ctx.state_dir.clone()];
    let hosts_file = hosts::dir(ctx).join("hosts");
    let (shared, cluster_domain, pod_ips) = (ctx.pod.clone(), settings.cluster_domain.clone(), ctx.pod_ips.clone());
    let made = DISK.run(move || {
        if mounts.iter().any(|mount| mount.source == hosts_file) {
            hosts::write_hosts(&hosts_file, &shared, &cluster_domain, &pod_ips)?;
        }
        mounts::make_sources(&mounts, &dir, &on_demand)?;
        mounts::make_nested_targets(&mounts, &own).map(|()| mounts)
    });
    let mounts = made.await.map_err(failed)?;

    let working_dir = [&container.working_dir, &image.config.working_dir].into_iter().find(|dir| !dir.is_empty());
    Ok(ContainerSpec {
        id: id.into(),
        layers: image.layers.clone(),
        host_dirs: image.host_dirs.clone(),
        scratch,
        read_only_root,
        args,
        env: variables.environment(&image.config, &hostname, container.tty),
        working_dir: working_dir.map_or("/", String::as_str).into(),
        user,
        mounts,
        devices: Vec::new(),
        sandbox: sandbox.clone(),
        pid,
        security,
        cgroup: resources::container_cgroup(pod, id),
        resources: resources::container_resources(pod, container),
        oom_score_adj: resources::oom_score(pod, container, ctx.facts.capacity.memory_bytes),
        log: LogSpec { path: log.into(), max_bytes: settings.log_max_bytes, max_files: settings.log_max_files },
        stdin: container.stdin,
        stdin_once: container.stdin_once,
        tty: container.tty,
    })
}

/// After admission, an image can change and an ephemeral container can be added.
fn check_changes(ctx: &PodContext, container: &Container, image: &Image) -> Result<()> {
    if image.host {
        check_host_image(&ctx.pod, &ctx.facts, crate::image::HOST)?;
    }
    let Some(index) = ctx.pod.spec.ephemeral_containers.iter().position(|added| added.name == container.name) else {
        return Ok(());
    };
    let own = format!("spec.ephemeralContainers[{index}].");
    for finding in support::review(&ctx.pod).iter().filter(|finding| finding.field.starts_with(&own)) {
        if finding.refused {
            return Err(Error::new(finding.to_string()));
        }
        ctx.events.warning(&Subject::container(&ctx.pod, &container.name), "UnsupportedField", finding.to_string());
    }
    Ok(())
}

async fn variables(ctx: &PodContext, container: &Container) -> Result<Variables> {
    let services = &ctx.objects.services(&ctx.pod).await?;
    let fetched = &Fetched::fetch_or_recall(ctx, &env::sources(container)).await;
    Variables::resolve(&Inputs {
        pod: &ctx.pod,
        container,
        facts: &ctx.facts,
        pod_ips: &ctx.pod_ips,
        fetched,
        services,
    })
}

fn pid_namespace(ctx: &PodContext, container: &Container) -> Result<Pid> {
    let (spec, target) = (&ctx.pod.spec, &container.target_container_name);
    match ctx.running.get(target) {
        _ if spec.host_pid => Ok(Pid::Host),
        _ if spec.share_process_namespace => Ok(Pid::Pod(ctx.pod.key())),
        _ if target.is_empty() => Ok(Pid::Private),
        Some(id) => Ok(Pid::Container(id.clone())),
        None => Err(Error::new(format!("target container {target:?} is not running"))),
    }
}
