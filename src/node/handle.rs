//! The running node, as the server, the cluster link and the pod tasks share it.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use async_channel::{Receiver, Sender};

use super::devices::Devices;
use super::objects::Objects;
use super::{Facts, PodView};
use crate::api::events::Recorder;
use crate::image::Images;
use crate::net::PodNetwork;
use crate::runtime::{Cgroups, Keeper};
use crate::sys::bell::Bell;
use crate::sys::dirs::Dirs;

pub struct Node {
    pub(super) parts: Parts,
    facts: RefCell<Rc<Facts>>,
    /// By pod key.
    views: RefCell<Vec<PodView>>,
    listeners: RefCell<Vec<Sender<()>>>,
    seen_all: Cell<bool>,
    is_halting: Cell<bool>,
    image_keepers: RefCell<Vec<ImageKeeper>>,
    pub(super) edits: super::edits::Edits,
    pub(super) gate: super::services::Gate,
}

/// Gives the images that someone still wants, as pods spell them, or `None` while it cannot tell yet.
pub type ImageKeeper = Box<dyn Fn() -> Option<Vec<String>>>;

/// The services that a node is made of.
pub struct Parts {
    pub dirs: Rc<Dirs>,
    pub keeper: Keeper,
    pub cgroups: Cgroups,
    pub images: Images,
    pub network: Arc<PodNetwork>,
    /// A CNI attachment may have been left for later.
    pub(super) cni_abandoned: Bell,
    pub devices: Devices,
    pub events: Recorder,
    pub objects: Objects,
}

impl Node {
    pub fn new(parts: Parts, facts: Facts) -> Rc<Self> {
        Rc::new(Self {
            parts,
            facts: RefCell::new(Rc::new(facts)),
            views: RefCell::default(),
            listeners: RefCell::default(),
            seen_all: Cell::new(false),
            is_halting: Cell::new(false),
            image_keepers: RefCell::default(),
            edits: Default::default(),
            gate: Default::default(),
        })
    }

    pub fn facts(&self) -> Rc<Facts> {
        self.facts.borrow().clone()
    }

    pub fn update_facts(&self, change: impl FnOnce(&mut Facts)) {
        let old = self.facts();
        let mut new = Facts::clone(&old);
        change(&mut new);
        if new != *old {
            self.facts.replace(Rc::new(new));
            self.notify();
        }
    }

    pub fn dirs(&self) -> &Dirs {
        &self.parts.dirs
    }

    pub fn keeper(&self) -> &Keeper {
        &self.parts.keeper
    }

    pub fn cgroups(&self) -> &Cgroups {
        &self.parts.cgroups
    }

    pub fn images(&self) -> &Images {
        &self.parts.images
    }

    pub fn events(&self) -> &Recorder {
        &self.parts.events
    }

    pub fn objects(&self) -> &Objects {
        &self.parts.objects
    }

    /// In order of key. A pod stays here until all that it held on the node is gone.
    pub fn pods(&self) -> Vec<PodView> {
        self.borrow_pods().to_vec()
    }

    /// The same without a copy, for those who look at every change. It must be dropped before the next `await`.
    pub fn borrow_pods(&self) -> Ref<'_, [PodView]> {
        Ref::map(self.views.borrow(), Vec::as_slice)
    }

    pub(super) fn view(&self, key: &str) -> Option<PodView> {
        self.place_of(key).ok().map(|at| self.views.borrow()[at].clone())
    }

    fn place_of(&self, key: &str) -> Result<usize, usize> {
        self.views.borrow().binary_search_by(|view| view.pod.key().as_str().cmp(key))
    }

    /// Of two pods with one name, the newer: the other was deleted by force and is still stopping.
    pub fn pod(&self, namespace: &str, name: &str) -> Option<PodView> {
        let views = self.views.borrow();
        let named = views.iter().filter(|v| v.pod.metadata.namespace == namespace && v.pod.metadata.name == name);
        named.max_by_key(|view| view.status.start_time).cloned()
    }

    /// Wakes its reader after any change to a pod's view or to the facts. Changes in a row may wake it once.
    pub fn changes(&self) -> Receiver<()> {
        let (sender, receiver) = async_channel::bounded(1);
        let mut listeners = self.listeners.borrow_mut();
        listeners.retain(|listener| !listener.is_closed());
        listeners.push(sender);
        receiver
    }

    /// Whether every source has listed its pods, and each of those pods has a view. Otherwise a missing pod proves
    /// nothing: its source may be silent, or it may have been halted.
    pub fn seen_all(&self) -> bool {
        self.seen_all.get() && !self.is_halting()
    }

    /// Pods are stopping, to go on when the node next runs.
    pub fn is_halting(&self) -> bool {
        self.is_halting.get()
    }

    pub(super) fn set_halting(&self) {
        self.is_halting.set(true);
    }

    /// Spares images from collection. `keeper` is asked only when the disk is short.
    pub fn keep_images(&self, keeper: ImageKeeper) {
        self.image_keepers.borrow_mut().push(keeper);
    }

    pub(super) fn kept_images(&self) -> Option<Vec<String>> {
        self.image_keepers.borrow().iter().try_fold(Vec::new(), |all, keeper| Some([all, keeper()?].concat()))
    }

    pub(super) fn set_seen_all(&self) {
        self.seen_all.set(true);
        self.notify();
    }

    pub(super) fn publish(&self, key: &str, view: Option<PodView>) {
        let (place, mut views) = (self.place_of(key), self.views.borrow_mut());
        match (place, view) {
            (Ok(at), Some(view)) => views[at] = view,
            (Err(at), Some(view)) => views.insert(at, view),
            (Ok(at), None) => drop(views.remove(at)),
            (Err(_), None) => {}
        }
        self.notify();
    }

    fn notify(&self) {
        for listener in self.listeners.borrow().iter() {
            let _ = listener.try_send(());
        }
    }
}
