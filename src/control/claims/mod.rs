//! Binds claims to volumes, gives a claim that has none a folder on this machine, and erases such a folder when a
//! client has deleted its claim.

mod plan;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use plan::is_bound;
use plan::{Standing, Step};
use serde_json::{Value, json};

use super::{Context, Queue};
use crate::api::events::Subject;
use crate::api::{Address, CLAIMS, Failure, PODS, Reply, Resource, Selector, VOLUMES, list_all};
use crate::model::{Object, Pod, VolumeSource, gaps, text};
use crate::sys::clock::Uptime;
use crate::sys::pool::Pool;
use crate::sys::{Context as _, Result, files, mount};

/// How long a claim that names a storage class waits for a volume of that class, before it gets a folder.
const PATIENCE: Duration = Duration::from_secs(5);
/// Matches this node whatever it is called.
const ANYWHERE: &str = r#"{"required": {"nodeSelectorTerms": [{"matchExpressions":
    [{"key": "kubernetes.io/os", "operator": "Exists"}]}]}}"#;

/// Erasing a large folder takes minutes, and must not hold up the threads that start pods.
static FOLDERS: Pool = Pool::new("claims", 1);

pub fn names_of(pod: &Pod) -> impl Iterator<Item = &str> {
    pod.spec.volumes.iter().filter_map(|volume| match &volume.source {
        VolumeSource::PersistentVolumeClaim(claim) => Some(claim.claim_name.as_str()),
        _ => None,
    })
}

type IsMounted = dyn Fn(&str, &str) -> bool;

pub struct Claims {
    pub context: Context,
    /// Holds `NAMESPACE/NAME` for each claim that has a folder.
    pub root: PathBuf,
    /// Whether the node has a pod that uses the claim of this namespace and name. The store does not show a static
    /// pod's claims, nor a pod that was deleted by force and is still stopping.
    pub is_mounted: Box<IsMounted>,
    /// Gets a wake-up when that may have changed.
    pub mounts_changed: async_channel::Receiver<()>,
}

impl Claims {
    pub async fn run(self) {
        let (queue, waiting) = (Queue::default(), RefCell::default());
        for resource in [&CLAIMS, &VOLUMES] {
            let queue = queue.clone();
            self.context.caches.of(resource).on_change(Box::new(move |_, _| queue.add(String::new())));
        }
        let (claims, wake) = (self.context.caches.of(&CLAIMS), queue.clone());
        let pods_changed = std::rc::Rc::new(move || {
            if claims.all().iter().any(|claim| claim.metadata.deletion_timestamp.is_some()) {
                wake.add(String::new());
            }
        });
        let in_store = pods_changed.clone();
        self.context.caches.of(&PODS).on_change(Box::new(move |_, _| in_store()));
        let on_node = async {
            while self.mounts_changed.recv().await.is_ok() {
                pods_changed();
            }
        };
        smol::future::or(queue.run("the claims", &|_| Box::pin(self.sync(&queue, &waiting))), on_node).await;
    }

    /// Takes one step for each claim and volume. Each write wakes the queue for the next. `waiting` holds, by uid,
    /// when each claim began to wait, and why it last did.
    async fn sync(&self, queue: &Queue, waiting: &RefCell<BTreeMap<String, (Uptime, String)>>) -> Reply<()> {
        let (claims, mut volumes, mut outcome) = (self.list(&CLAIMS).await?, self.list(&VOLUMES).await?, Ok(()));
        let mut waited = waiting.take();
        for claim in &claims {
            let (uid, now) = (text(&claim["metadata"]["uid"]), Uptime::now());
            let (since, told) = waited.remove(uid).unwrap_or((now, String::new()));
            let step = plan::for_claim(claim, &volumes, &self.standing(claim, now >= since + PATIENCE).await?);
            if let Step::Wait(mut why) = step {
                if now < since + PATIENCE {
                    queue.add_at(String::new(), since + PATIENCE);
                    why.clear();
                } else if why != told {
                    self.context.events.warning(&subject(claim), "FailedBinding", why.clone());
                }
                waiting.borrow_mut().insert(uid.into(), (since, why));
            } else if step != Step::Done {
                // A failure must not start the wait anew.
                waiting.borrow_mut().insert(uid.into(), (since, told));
                outcome = outcome.and(self.take(step, &CLAIMS, claim).await);
                volumes = self.list(&VOLUMES).await?;
            }
        }
        // A claim that came during the steps above may already be in a volume's `claimRef`.
        let claims = self.list(&CLAIMS).await?;
        for volume in &volumes {
            let step = plan::for_volume(volume, &claims, &self.folder(&volume["spec"]["claimRef"]).to_string_lossy());
            outcome = outcome.and(self.take(step, &VOLUMES, volume).await);
        }
        outcome
    }

    async fn list(&self, resource: &'static Resource) -> Reply<Vec<Value>> {
        Ok(list_all(&*self.context.api, &resource.all(), &Selector::default())
            .await?
            .iter()
            .map(Object::to_value)
            .collect())
    }

    /// `names` has a claim's `namespace` and `name`. The store has checked that both are DNS names.
    fn folder(&self, names: &Value) -> PathBuf {
        self.root.join(text(&names["namespace"])).join(text(&names["name"]))
    }

    async fn standing(&self, claim: &Value, has_waited: bool) -> Reply<Standing> {
        let metadata = &claim["metadata"];
        let (namespace, name) = (text(&metadata["namespace"]), text(&metadata["name"]));
        let mut is_in_use = false;
        if !metadata["deletionTimestamp"].is_null() {
            let placed = Selector { fields: "spec.nodeName!=".into(), ..Selector::default() };
            let pods = list_all(&*self.context.api, &PODS.within(namespace), &placed).await?;
            let mut pods = pods.iter().filter_map(|pod| Pod::from_value(&pod.to_value()).ok());
            is_in_use = pods.any(|pod| !pod.status.phase.is_terminal() && names_of(&pod).any(|used| used == name))
                || (self.is_mounted)(namespace, name);
        }
        Ok(Standing { is_in_use, has_data: !is_bound(claim) && self.folder(metadata).exists(), has_waited })
    }

    async fn take(&self, step: Step, resource: &'static Resource, object: &Value) -> Reply<()> {
        let (api, metadata) = (&*self.context.api, &object["metadata"]);
        let mut at = resource.named(text(&metadata["namespace"]), text(&metadata["name"]));
        let mut patch = json!({"metadata": {"uid": metadata["uid"]}});
        match step {
            Step::Done | Step::Wait(_) => return Ok(()),
            Step::Provision => return self.provision(object).await,
            Step::Delete => return api.delete(&at, &json!({"preconditions": patch["metadata"]})).await,
            Step::Reserve(volume) => {
                (at, patch) = (VOLUMES.named("", &volume), json!({"spec": {"claimRef": reference(object)}}));
            }
            Step::Name(volume) => {
                patch["metadata"]["annotations"]["pv.kubernetes.io/bind-completed"] = "yes".into();
                patch["spec"]["volumeName"] = volume.into();
            }
            Step::Status(status) => {
                self.warn_of_gaps(object);
                (at, patch["status"]) = (Address::sub(at, "status"), status);
            }
            Step::Release { erase } => {
                if erase {
                    self.on_folder(object, "VolumeFailedDelete", erase_folder).await?;
                    log::info!("erased the data of {at}");
                }
                patch["metadata"]["$deleteFromPrimitiveList/finalizers"] =
                    vec![plan::CLAIM_PROTECTION, plan::VOLUME_PROTECTION].into();
            }
        }
        api.patch(&at, &patch).await.map(drop).or_else(Failure::unless_missing)
    }

    fn warn_of_gaps(&self, object: &Value) {
        // `provision` speaks of the class, when it is ignored.
        let is_news = |(field, _): &(&str, &str)| *field != "spec.storageClassName" && !plan::is_own(object);
        for (field, why) in gaps::standalone(object).filter(is_news) {
            self.context.events.warning(&subject(object), "UnsupportedField", format!("{field}: {why}"));
        }
    }

    async fn on_folder(&self, claim: &Value, failure: &str, work: fn(&Path) -> Result<()>) -> Result<()> {
        let folder = self.folder(&claim["metadata"]);
        let done = FOLDERS.run(move || work(&folder)).await;
        done.inspect_err(|error| self.context.events.warning(&subject(claim), failure, error.to_string()))
    }

    async fn provision(&self, claim: &Value) -> Reply<()> {
        self.on_folder(claim, "ProvisioningFailed", make_folder).await?;
        let (asked, folder) = (&claim["spec"], self.folder(&claim["metadata"]).to_string_lossy().into_owned());
        let mut volume = json!({"apiVersion": "v1", "kind": "PersistentVolume"});
        let wanted = asked["volumeName"].as_str().filter(|name| !name.is_empty());
        volume["metadata"]["name"] = wanted.map_or_else(|| plan::own_volume_name(claim), Into::into).into();
        volume["metadata"]["annotations"][plan::PROVISIONED_BY] = plan::PROVISIONER.into();
        let spec = &mut volume["spec"];
        (spec["accessModes"], spec["capacity"]) =
            (asked["accessModes"].clone(), asked["resources"]["requests"].clone());
        (spec["claimRef"], spec["persistentVolumeReclaimPolicy"]) = (reference(claim), "Delete".into());
        (spec["local"]["path"], spec["nodeAffinity"]) = (folder.as_str().into(), ANYWHERE.parse().unwrap_or_default());
        let message = format!("The claim's data is in {folder}, whose size is not limited");
        let class = asked["storageClassName"].as_str();
        if let Some(class) = class {
            spec["storageClassName"] = class.into();
        }
        self.context.api.create(&VOLUMES.all(), &volume).await?;
        let events = &self.context.events;
        match class.filter(|class| !["local-path", "standard"].contains(class)) {
            None => events.normal(&subject(claim), "ProvisioningSucceeded", message),
            Some(class) => {
                let message = format!("There is no storage class {class:?} here. {message}");
                events.warning(&subject(claim), "StorageClassIgnored", message);
            }
        }
        Ok(())
    }
}

fn subject(claim: &Value) -> Subject {
    Object::from_value(claim).map_or_else(|_| Subject::named(CLAIMS.kind, "", ""), |claim| Subject::object(&claim))
}

fn reference(claim: &Value) -> Value {
    let mut reference = json!({"apiVersion": "v1", "kind": CLAIMS.kind});
    for field in ["namespace", "name", "uid"] {
        reference[field] = claim["metadata"][field].clone();
    }
    reference
}

/// Any user in a pod may write to it. The folders above keep the machine's users out.
fn make_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        return Ok(());
    }
    // Made under a name that no claim can have, so that a power cut never leaves it with the wrong mode.
    let draft = folder.with_file_name(".new");
    files::create_dir_durable(&draft)?;
    let open = std::fs::set_permissions(&draft, PermissionsExt::from_mode(0o777));
    open.and_then(|()| std::fs::File::open(&draft)?.sync_all()).cannot("prepare", &draft)?;
    std::fs::rename(&draft, folder).cannot("create", folder)?;
    files::sync_parent(folder)
}

fn erase_folder(folder: &Path) -> Result<()> {
    // Moved aside first, so that no pod that starts meanwhile, and no later claim, finds half of it.
    let aside = folder.with_file_name(format!("~{}", folder.file_name().unwrap_or_default().display()));
    if [folder, &aside].iter().all(|path| path.symlink_metadata().is_err()) {
        return Ok(());
    }
    mount::remove_tree(&aside)?;
    // A mount point cannot be moved.
    let doomed = if std::fs::rename(folder, &aside).is_ok() { &aside } else { folder };
    files::sync_parent(folder)?;
    mount::remove_tree(doomed)?;
    files::sync_parent(folder)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn erasing_finishes_what_a_crash_left_and_spares_the_neighbours() {
        for left in [&["data"][..], &["~data"], &["data", "~data"], &[]] {
            let root = tempfile::tempdir().unwrap();
            for name in left.iter().chain(&["other"]) {
                std::fs::create_dir_all(root.path().join(name).join("inside")).unwrap();
            }
            erase_folder(&root.path().join("data")).unwrap();
            assert_eq!(files::list(root.path()).unwrap(), ["other"], "{left:?}");
        }
    }
}
