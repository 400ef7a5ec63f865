//! Fetches the ConfigMaps and Secrets that a pod names, all at once.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::api::events::Subject;
use crate::api::{CONFIG_MAPS, Reply, SECRETS, Version};
use crate::image::Credentials;
use crate::node::PodContext;
use crate::node::objects::Data;
use crate::sys::clock::timeout;
use crate::sys::task::{Boxed, join_all};
use crate::sys::{Error, Result};

/// How long a restart waits for fresh answers when it has old ones.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source<'a> {
    ConfigMap(&'a str),
    Secret(&'a str),
}

impl Source<'_> {
    pub async fn is_unchanged(self, ctx: &PodContext, version: &Version) -> bool {
        let (resource, name) = match self {
            Self::ConfigMap(name) => (&CONFIG_MAPS, name),
            Self::Secret(name) => (&SECRETS, name),
        };
        ctx.objects.is_unchanged(&ctx.pod, resource, name, version).await
    }

    fn key(self) -> String {
        match self {
            Self::ConfigMap(name) => format!("configmap/{name}"),
            Self::Secret(name) => format!("secret/{name}"),
        }
    }
}

/// One pod's latest answers for its variables and pull secrets.
#[derive(Clone, Default)]
pub struct LastFetched(Rc<RefCell<BTreeMap<String, Option<Rc<Data>>>>>);

/// An answer for each source that was asked for. `None` if there is no such object.
#[derive(Default)]
pub struct Fetched<'a>(pub Vec<(Source<'a>, Reply<Option<Rc<Data>>>)>);

impl<'a> Fetched<'a> {
    pub async fn fetch(ctx: &PodContext, sources: &[Source<'a>]) -> Self {
        let (mut unique, mut requests) = (Vec::new(), Vec::<Boxed<_>>::new());
        for &source in sources {
            if !unique.contains(&source) {
                unique.push(source);
                requests.push(match source {
                    Source::ConfigMap(name) => Box::pin(ctx.objects.config_map(&ctx.pod, name)),
                    Source::Secret(name) => Box::pin(ctx.objects.secret(&ctx.pod, name)),
                });
            }
        }
        Self(unique.into_iter().zip(join_all(requests).await).collect())
    }

    /// For what a restart needs: while the API server is out of reach, the pod's last answers stand in.
    pub async fn fetch_or_recall(ctx: &PodContext, sources: &[Source<'a>]) -> Self {
        let recall = |source: Source<'a>| Some((source, Ok(ctx.last_fetched.0.borrow().get(&source.key())?.clone())));
        let mut fetched = match sources.iter().copied().map(recall).collect() {
            Some(recalled) => timeout(PATIENCE, Self::fetch(ctx, sources)).await.unwrap_or(Self(recalled)),
            None => Self::fetch(ctx, sources).await,
        };
        for entry in fetched.0.iter_mut().filter(|_| !ctx.objects.announces_for(&ctx.pod)) {
            match entry {
                (source, Ok(data)) => drop(ctx.last_fetched.0.borrow_mut().insert(source.key(), data.clone())),
                (source, Err(failure)) if failure.is_refusal() => {
                    ctx.last_fetched.0.borrow_mut().remove(&source.key());
                }
                (source, Err(_)) => recall(*source).into_iter().for_each(|recalled| *entry = recalled),
            }
        }
        fetched
    }

    /// `None` only for an optional source that does not exist.
    pub fn get(&self, source: Source, optional: bool) -> Result<Option<&Data>> {
        match (self.0.iter().find(|(asked, _)| *asked == source).map(|(_, answer)| answer), source) {
            (Some(Ok(Some(data))), _) => Ok(Some(data)),
            (Some(Err(error)), _) => Err(error.clone().into()),
            _ if optional => Ok(None),
            (_, Source::ConfigMap(name)) => Err(Error::new(format!("configmap {name:?} not found"))),
            (_, Source::Secret(name)) => Err(Error::new(format!("secret {name:?} not found"))),
        }
    }
}

/// A secret that cannot be used is reported, and the pull goes ahead without it.
pub async fn pull_credentials(ctx: &PodContext) -> Credentials {
    let names = || ctx.pod.spec.image_pull_secrets.iter().map(|secret| &*secret.name).filter(|name| !name.is_empty());
    let fetched = Fetched::fetch_or_recall(ctx, &names().map(Source::Secret).collect::<Vec<_>>()).await;
    let (mut credentials, mut failed) = (Credentials::default(), Vec::new());
    for name in names() {
        let Ok(Some(data)) = fetched.get(Source::Secret(name), false) else {
            failed.push(name.to_owned());
            continue;
        };
        let config = match data.secret_type.as_str() {
            "kubernetes.io/dockerconfigjson" => data.entries.get(".dockerconfigjson"),
            "kubernetes.io/dockercfg" => data.entries.get(".dockercfg"),
            _ => None,
        };
        match config.map(|config| credentials.add_docker_config(config)) {
            Some(Ok(())) => {}
            Some(Err(error)) => failed.push(format!("{name}: {error}")),
            None => failed.push(format!("{name}: its type is not kubernetes.io/dockerconfigjson")),
        }
    }
    if !failed.is_empty() {
        let message = format!(
            "Unable to retrieve some image pull secrets ({}); attempting to pull the image may not succeed.",
            failed.join(", ")
        );
        ctx.events.warning(&Subject::pod(&ctx.pod), "FailedToRetrieveImagePullSecret", message);
    }
    credentials
}
