//! Keeps the framework's id in a ConfigMap, so that the next scheduler takes over this one's tasks.

use crate::api::{Address, Api, CONFIG_MAPS, Failure, Reply, Retry};
use crate::model::text;
use crate::sys::{Error, Result};

const KEY: &str = "frameworkId";

async fn read(api: &dyn Api, at: &Address) -> Reply<Option<String>> {
    match api.get(at).await {
        Err(Failure { code: Failure::NOT_FOUND, .. }) => Ok(None),
        found => Ok(Some(text(&found?.to_value()["data"][KEY]).into())),
    }
}

/// Empty if none has been stored. Like `store`, it outlasts every failure of the API server.
pub async fn load(api: &dyn Api, at: &Address) -> Result<String> {
    let mut retry = Retry::default();
    loop {
        match read(api, at).await {
            Ok(Some(id)) if id.is_empty() => {
                return Err(
                    Error::new(format!("{at} has no {KEY}")).remedy("Put the id back, or delete the ConfigMap.")
                );
            }
            Ok(id) => return Ok(id.unwrap_or_default()),
            Err(failure) => retry.wait("read the framework id", &failure).await,
        }
    }
}

/// Fails if another id is stored.
pub async fn store(api: &dyn Api, at: &Address, id: &str) -> Result<()> {
    let metadata = object! {"name": at.name.as_deref()};
    let map =
        object! {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": object! {"frameworkId": id}};
    let mut retry = Retry::default();
    loop {
        let failure = match read(api, at).await {
            Ok(Some(stored)) if stored == id => return Ok(()),
            Ok(Some(stored)) => {
                return Err(Error::new(format!("Mesos calls this framework {id}, but {at} holds {stored:?}"))
                    .remedy("Give each framework a --scheduler-name of its own."));
            }
            Ok(None) => match api.create(&CONFIG_MAPS.within(&at.namespace), &map).await {
                Ok(_) => return Ok(()),
                Err(failure) => failure,
            },
            Err(failure) => failure,
        };
        retry.wait("store the framework id", &failure).await;
    }
}
