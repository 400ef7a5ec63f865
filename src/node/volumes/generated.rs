//! Volumes whose files the node writes. `configMap`, `secret` and `downwardAPI` are each a projection of one part.

use std::path::PathBuf;

use super::atomic::{self, File, Payload};
use super::{Ready, empty_dir, next_check, token};
use crate::api::Version;
use crate::model::{DownwardApiFile, KeyToPath, Pod, TokenProjection, Volume, VolumeSource};
use crate::node::PodContext;
use crate::node::prepare::sources::{Fetched, Source};
use crate::node::prepare::{downward, run_as_user};
use crate::sys::clock::Uptime;
use crate::sys::task::{Boxed, join_all};
use crate::sys::{Error, Result};

pub enum Part<'a> {
    Object { source: Source<'a>, items: &'a [KeyToPath], optional: bool },
    Downward(&'a [DownwardApiFile]),
    Token(&'a TokenProjection),
}

/// What a volume of a cluster's pod was written from.
#[derive(Clone, Default)]
pub struct Basis {
    /// Of each object that can change, after the index of its part.
    versions: Vec<(usize, Version)>,
    /// When the first of its tokens is to be renewed.
    renew: Option<Uptime>,
}

/// The parts, and the mode of files that name none.
pub fn parts(volume: &Volume) -> (Vec<Part<'_>>, u32) {
    let object = |source, items, optional| Part::Object { source, items, optional };
    let (parts, mode) = match &volume.source {
        VolumeSource::ConfigMap(map) => {
            (vec![object(Source::ConfigMap(&map.name), &map.items, map.optional)], map.default_mode)
        }
        VolumeSource::Secret(secret) => {
            (vec![object(Source::Secret(&secret.secret_name), &secret.items, secret.optional)], secret.default_mode)
        }
        VolumeSource::DownwardApi(fields) => (vec![Part::Downward(&fields.items)], fields.default_mode),
        VolumeSource::Projected(projected) => {
            let mut parts = Vec::new();
            for one in &projected.sources {
                parts.extend(
                    one.config_map.iter().map(|map| object(Source::ConfigMap(&map.name), &map.items, map.optional)),
                );
                parts.extend(one.secret.iter().map(|map| object(Source::Secret(&map.name), &map.items, map.optional)));
                parts.extend(one.downward_api.iter().map(|fields| Part::Downward(&fields.items)));
                parts.extend(one.service_account_token.iter().map(Part::Token));
            }
            (parts, projected.default_mode)
        }
        _ => (Vec::new(), None),
    };
    (parts, mode.unwrap_or(0o644))
}

fn path(ctx: &PodContext, volume: &Volume) -> PathBuf {
    ctx.run_dir.join("volumes").join(&volume.name)
}

fn poll(ctx: &PodContext) -> Option<Uptime> {
    (!ctx.objects.announces_for(&ctx.pod)).then(|| next_check(Uptime::now()))
}

/// The volume as it was last written, if it ever was.
pub fn left_over(ctx: &PodContext, volume: &Volume) -> Option<Ready> {
    let path = path(ctx, volume);
    let written = !parts(volume).0.is_empty() && atomic::is_published(&path);
    written.then(|| Ready { path, read_only: true, live: true, due: poll(ctx), ..Ready::default() })
}

/// The volume as it is, if time has changed nothing in it. Asking for versions spares a slow link the objects.
pub async fn confirm(ctx: &PodContext, volume: &Volume, earlier: &Ready) -> Option<Ready> {
    let basis = earlier.basis.as_ref().filter(|basis| basis.renew.is_none_or(|renew| Uptime::now() < renew))?;
    let (parts, mut checks) = (parts(volume).0, Vec::<Boxed<_>>::new());
    for (index, version) in &basis.versions {
        let Part::Object { source, .. } = parts.get(*index)? else { return None };
        checks.push(Box::pin(source.is_unchanged(ctx, version)));
    }
    let is_unchanged = !join_all(checks).await.contains(&false);
    let due = poll(ctx).filter(|_| !basis.versions.is_empty()).into_iter().chain(basis.renew).min();
    is_unchanged.then(|| Ready { due, ..earlier.clone() })
}

/// The files are in RAM, so writing them does not hold up the executor. `published` is from the last write.
pub async fn write(ctx: &PodContext, volume: &Volume, published: Option<u64>) -> Result<Ready> {
    let (parts, default_mode) = parts(volume);
    // The files of this boot are at least as new as anything kept from the last.
    let fresh = left_over(ctx, volume).map(|_| PodContext { objects: ctx.objects.only_fresh(), ..ctx.clone() });
    let ctx = fresh.as_ref().unwrap_or(ctx);
    let (mut sources, mut tokens) = (Vec::new(), Vec::<Boxed<_>>::new());
    for part in &parts {
        match part {
            Part::Object { source, .. } => sources.push(*source),
            Part::Token(wanted) => tokens.push(Box::pin(token::current(ctx, wanted))),
            Part::Downward(_) => {}
        }
    }
    let (fetched, tokens) = smol::future::zip(Fetched::fetch(ctx, &sources), join_all(tokens)).await;

    let (pod, group) = (&*ctx.pod, ctx.pod.spec.security_context.fs_group);
    let (mut payload, mut tokens, mut due, mut live) = (Payload::default(), tokens.into_iter(), Vec::new(), false);
    let file = |bytes, mode: Option<u32>| File { bytes, mode: mode.unwrap_or(default_mode), owner: None };
    let (mut versions, mut renewals) = (Vec::new(), Vec::new());
    for (index, part) in parts.iter().enumerate() {
        match *part {
            Part::Object { source, items, optional } => {
                let data = fetched.get(source, optional)?;
                // Nothing stops a file in the manifest folder from being edited, and an announcement costs nothing.
                if ctx.objects.announces_for(pod) || !data.is_some_and(|data| data.immutable) {
                    live = true;
                    due.extend(poll(ctx));
                    let version = data.map_or_else(|| Some(Version::default()), |data| data.version.clone());
                    versions.push(version.map(|version| (index, version)));
                }
                let Some(data) = data else { continue };
                for (key, bytes) in data.entries.iter().filter(|_| items.is_empty()) {
                    payload.insert(key, file(bytes.clone(), None))?;
                }
                for item in items {
                    match data.entries.get(&item.key) {
                        Some(bytes) => payload.insert(&item.path, file(bytes.clone(), item.mode))?,
                        None if optional => {}
                        None => return Err(missing_key(source, &item.key)),
                    }
                }
            }
            Part::Downward(items) => {
                live = true;
                for item in items {
                    let text = match (&item.field_ref, &item.resource_field_ref) {
                        (Some(field), _) => downward::field(pod, &field.field_path, &ctx.facts, &ctx.pod_ips)?,
                        (None, Some(selector)) => downward::resource(pod, None, selector, &ctx.facts)?,
                        (None, None) => String::new(),
                    };
                    payload.insert(&item.path, file(text.into(), item.mode))?;
                }
            }
            Part::Token(wanted) => {
                let Some(held) = tokens.next().transpose()? else { continue };
                // A token is private as soon as it is known who must read it.
                let owner = sole_user(pod);
                let mode = owner.or(group).map(|_| 0o600);
                payload.insert(&wanted.path, File { owner, ..file(held.text.into(), mode) })?;
                live = true;
                renewals.push(held.renew);
            }
        }
    }
    // The kubelet's other generated volumes are the tops of their own tmpfs, which are sticky.
    let (path, sticky) = (path(ctx, volume), !matches!(volume.source, VolumeSource::ConfigMap(_)));
    let fingerprint = Some(payload.fingerprint());
    if published != fingerprint {
        empty_dir::make_open_dir(&path, if sticky { 0o1777 } else { 0o777 }, group)?;
        atomic::publish(&path, &payload, group)?;
    }
    let renew = renewals.into_iter().min();
    let basis = versions.into_iter().collect::<Option<_>>().map(|versions| Basis { versions, renew });
    let due = due.into_iter().chain(renew).min();
    Ok(Ready { path, fingerprint, basis, read_only: true, live, due, ..Ready::default() })
}

fn missing_key(source: Source, key: &str) -> Error {
    Error::new(match source {
        Source::ConfigMap(name) => format!("configmap references non-existent config key: {key} (configmap {name})"),
        Source::Secret(name) => format!("references non-existent secret key: {key} (secret {name})"),
    })
}

/// The `runAsUser` that all of the pod's containers share, if they do.
fn sole_user(pod: &Pod) -> Option<u32> {
    let mut users = pod.spec.init_containers.iter().chain(&pod.spec.containers).map(|one| run_as_user(pod, one));
    let first = users.next()?;
    first.filter(|_| users.all(|user| user == first))
}
