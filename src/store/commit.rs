//! Carries out a plan: at once if it touches only RAM, and otherwise on disk first, one at a time.
//!
//! Versions are seen in rising order, yet a file holds its version before anyone sees it. So a write to disk takes a
//! version `GAP` ahead, and the volatile writes that pass it meanwhile take the ones in between.

use serde_json::Value;

use super::kinds::Lasting;
use super::plan::{self, Origin, Plan, Request};
use super::state::{self, Entry, State, Transition};
use super::{Answer, Json, Kind, PatchType, Store, Write, disk, refuse, tree};
use crate::api::{self, Address, Failure, Reply};
use crate::sys::pool::Pool;
use crate::sys::{Result, room, task};

const GAP: u64 = 10_000;
/// More versions than one commit takes.
const HEADROOM: u64 = 1000;

const MAX_OBJECT_BYTES: usize = 1536 << 10;
const MAX_EVENT_BYTES: usize = 64 << 10;
const MAX_OBJECTS: usize = 10_000;
const MAX_TOTAL_BYTES: usize = 48 << 20;

/// Its own thread, so that a write never queues behind the removal of a pod's files. Tests open many stores.
pub static WRITER: Pool = Pool::new("store", if cfg!(test) { 64 } else { 1 });

/// The write that is on its way to disk.
pub struct Flight {
    kind: &'static Kind,
    key: String,
    version: u64,
}

/// The right to write to disk. Whoever holds it sees no change but volatile ones.
pub struct Turn(Store);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.0.flight.take();
        self.0.0.turn.ring();
    }
}

/// What a change means for the object's file.
struct Keeping {
    on_disk: bool,
    stored_status: Value,
    touches_disk: bool,
}

impl Store {
    pub(super) async fn take_turn(&self) -> Turn {
        self.0.turn.rung().await;
        Turn(self.clone())
    }

    pub(super) async fn submit(&self, request: &Request<'_>) -> Reply<Answer> {
        let mut turn = None;
        let (mut plan, json) = loop {
            let mut plan = plan::make(&self.0.state.borrow(), &self.0.settings, request)?;
            if !plan.changes_anything() {
                let json = plan.after.to_string().into();
                break (plan, json);
            }
            let keeping = keeping(&self.0.state.borrow(), &plan, request);
            check_limits(&self.0.state.borrow(), &plan, request)?;
            if plan.dry_run {
                let json = plan.after.to_string().into();
                break (plan, json);
            } else if !keeping.touches_disk && self.may_pass(&plan) {
                let mut state = self.0.state.borrow_mut();
                let transition = transition(&mut plan, &keeping, state.version + 1);
                let json = transition.entry.json.clone();
                state.commit(transition);
                break (plan, json);
            } else if let Some(turn) = turn.take().or_else(|| self.0.turn.take().then(|| Turn(self.clone()))) {
                let owner = volatile_owner(&self.0.state.borrow(), &plan).filter(|_| keeping.touches_disk);
                if let Some(owner) = owner {
                    self.make_durable(turn, &owner).await?;
                    continue;
                }
                let json = self.persist(turn, &mut plan, keeping).await?;
                break (plan, json);
            }
            // What the plan rests on may change during the wait.
            drop((plan, keeping));
            turn = Some(self.take_turn().await);
        };
        drop(turn);
        let answer = plan.answer(json);
        drop(plan);
        // Watchers read the change before its writer can make another.
        smol::future::yield_now().await;
        Ok(answer)
    }

    /// Whether a volatile write can be made now, whatever is on its way to disk.
    fn may_pass(&self, plan: &Plan) -> bool {
        let needed = self.0.state.borrow().version + HEADROOM;
        let is_clear = |flight: &Flight| {
            needed < flight.version && !(flight.kind.is(plan.kind.resource) && flight.key == plan.key)
        };
        needed < self.0.ceiling.get() && self.0.flight.borrow().as_ref().is_none_or(is_clear)
    }

    /// As a client's change to it would.
    async fn make_durable(&self, turn: Turn, at: &Address) -> Reply<Json> {
        let nothing = tree::parse("{}");
        let request =
            Request { origin: Origin::Client, ..Request::local(at, Write::Patch(PatchType::Merge, &nothing)) };
        let mut plan = plan::make(&self.0.state.borrow(), &self.0.settings, &request)?;
        let keeping = keeping(&self.0.state.borrow(), &plan, &request);
        self.persist(turn, &mut plan, keeping).await
    }

    async fn persist(&self, turn: Turn, plan: &mut Plan, keeping: Keeping) -> Reply<Json> {
        let version = self.0.state.borrow().version + GAP;
        let has_room = self.0.is_reserved.get() && version + HEADROOM < self.0.ceiling.get();
        let ceiling = (!has_room).then(|| disk::ceiling_for(version));
        let transition = transition(plan, &keeping, version);
        let json = transition.entry.json.clone();
        let file = keeping.touches_disk.then(|| disk::path(&self.0.folder, plan.kind, &plan.key));
        let text = (!plan.removes).then(|| match transition.entry.stored_status {
            None => json.clone(),
            Some(_) => {
                let mut stored = plan.after.clone();
                tree::set(&mut stored, "status", keeping.stored_status);
                stored.to_string().into()
            }
        });
        let folder = self.0.folder.clone();
        #[cfg(test)]
        let gate = self.0.gate.borrow().clone();
        let is_deletion = plan.removes || tree::has(&plan.after, "metadata.deletionTimestamp");
        // Losing its file early only makes its deletion a forced one, and only if the agent restarts meanwhile.
        let needs_no_file =
            is_deletion && plan.kind.is(&api::PODS) && tree::items(&plan.after, "metadata.finalizers").is_empty();
        // So that a deletion can orphan an object's dependents.
        let owners = |object| tree::items(object, "metadata.ownerReferences").len();
        let may_use_reserve = is_deletion || owners(&plan.after) < owners(&plan.before);
        let write = move || -> Result<()> {
            #[cfg(test)]
            gate.iter().for_each(|gate| _ = gate.recv_blocking());
            ceiling.map_or(Ok(()), |ceiling| disk::reserve(&folder, ceiling))?;
            let Some(file) = file else { return Ok(()) };
            let mut change = || disk::change(&file, text.as_deref().map(str::as_bytes));
            match (change(), folder.parent()) {
                (Err(error), _) if room::is_full(&error) && needs_no_file => disk::change(&file, None),
                (Err(error), Some(state)) if room::is_full(&error) && may_use_reserve => {
                    room::with_reserve(state, &mut change)
                }
                (outcome, _) => outcome,
            }
        };
        self.0.flight.replace(Some(Flight { kind: plan.kind, key: plan.key.clone(), version }));
        // A task of its own, so that RAM follows the disk even if the caller is dropped.
        let (done, outcome) = async_channel::bounded::<Result<()>>(1);
        task::spawn(async move {
            let (written, shared) = (WRITER.run(write).await, &turn.0.0);
            if written.is_ok() {
                shared.ceiling.set(ceiling.unwrap_or(shared.ceiling.get()));
                shared.is_reserved.set(true);
                shared.state.borrow_mut().commit(transition);
            }
            drop(turn);
            let _ = done.try_send(written);
        })
        .detach();
        outcome.recv().await.map_err(|_| Failure::new(503, "the node is stopping"))?.map(|()| json).map_err(|error| {
            let error =
                error.during(format!("cannot store {} {}", plan.kind.resource.kind, plan.key.trim_start_matches('/')));
            Failure::new(
                500,
                error.remedy("Nothing was changed. Free some space or mend the disk, and try again.").to_string(),
            )
        })
    }
}

/// An owner that is not on disk. A restart would give it another uid, and so have the object collected.
fn volatile_owner(state: &State, plan: &Plan) -> Option<Address> {
    tree::items(&plan.after, "metadata.ownerReferences").iter().filter(|_| !plan.removes).find_map(|owner| {
        let (kind, name) =
            (Kind::named(tree::text(owner, "apiVersion"), tree::text(owner, "kind"))?, tree::text(owner, "name"));
        let namespace = tree::text(&plan.after, "metadata.namespace");
        let is_volatile = !state.entry(kind, &state::key(namespace, name))?.on_disk && !kind.is(&api::EVENTS);
        is_volatile.then(|| kind.resource.named(namespace, name))
    })
}

fn transition(plan: &mut Plan, keeping: &Keeping, version: u64) -> Transition {
    let Keeping { on_disk, ref stored_status, .. } = *keeping;
    let stored_status = (on_disk && *stored_status != plan.after["status"]).then(|| stored_status.to_string().into());
    Transition {
        kind: plan.kind,
        key: plan.key.clone(),
        entry: Entry { json: state::stamp(&mut plan.after, version), stored_status, on_disk, version },
        removes: plan.removes,
        released: state::holdings(plan.kind, &plan.before),
        held: if plan.removes { Vec::new() } else { state::holdings(plan.kind, &plan.after) },
    }
}

fn keeping(state: &State, plan: &Plan, request: &Request) -> Keeping {
    let Plan { kind, before, after, .. } = plan;
    let entry = state.entry(kind, &plan.key);
    let (was_on_disk, from_client) = (entry.is_some_and(|entry| entry.on_disk), request.origin == Origin::Client);
    let is_mirror = kind.is(&api::PODS) && plan::is_mirror(after);
    let is_volatile = kind.is(&api::EVENTS) || (!from_client && (is_mirror || kind.is(&api::ENDPOINT_SLICES)));
    let on_disk = was_on_disk || !(is_volatile || plan.removes);

    let old = match entry {
        Some(entry) => entry.stored_status.as_deref().map_or_else(|| before["status"].clone(), tree::parse),
        None => tree::parse(kind.first_status),
    };
    let mut stored_status = old.clone();
    match kind.lasting {
        _ if from_client && (entry.is_none() || request.at.subresource == "status") => {
            stored_status = after["status"].clone();
        }
        Lasting::Only(fields) => tree::copy(&mut stored_status, &after["status"], fields),
        Lasting::WhenFinished if entry.is_some() && !state::is_finished(before) && !state::is_finished(after) => {
            plan.condition.iter().for_each(|condition| plan::set_condition(&mut stored_status, condition));
        }
        Lasting::WhenFinished | Lasting::All => stored_status = after["status"].clone(),
    }
    let same_but_status = |a: &Value, b: &Value| {
        a.as_object().is_some_and(|a| a.iter().all(|(name, value)| name == "status" || b[name] == *value))
    };
    let is_unchanged =
        was_on_disk && stored_status == old && same_but_status(before, after) && same_but_status(after, before);
    Keeping { on_disk, stored_status, touches_disk: on_disk && (plan.removes || !is_unchanged) }
}

/// A deletion always passes, and so does whatever shrinks an object.
fn check_limits(state: &State, plan: &Plan, request: &Request) -> Reply<()> {
    let (bytes, old) = (plan.after.to_string().len(), state.entry(plan.kind, &plan.key).map(|entry| entry.json.len()));
    let (resource, name) = (plan.kind.resource, tree::text(&plan.after, "metadata.name"));
    let weigh = |object| tree::weigh(object, usize::MAX);
    if matches!(request.write, Write::Delete(_)) || request.at.subresource == "eviction" {
        return Ok(());
    } else if weigh(&plan.after) > Some(tree::MAX_WEIGHT) && weigh(&plan.after) > weigh(&plan.before) {
        return Err(refuse::too_heavy(resource, name));
    } else if Some(bytes) <= old {
        return Ok(());
    }
    let is_event = plan.kind.is(&api::EVENTS);
    let limit = if is_event { MAX_EVENT_BYTES } else { MAX_OBJECT_BYTES };
    if bytes > limit {
        let message = format!("{} {name:?} would take {bytes} bytes as JSON, and the limit is {limit}", resource.kind);
        return Err(Failure::new(413, message));
    }
    // The node and the controllers can still report on what exists.
    let is_exempt = is_event || (old.is_some() && request.origin == Origin::Process);
    let (count, total) = state.usage();
    if !is_exempt && ((old.is_none() && count >= MAX_OBJECTS) || total + bytes - old.unwrap_or(0) > MAX_TOTAL_BYTES) {
        let why =
            format!("the store holds at most {MAX_OBJECTS} objects and {} MiB. Delete some.", MAX_TOTAL_BYTES >> 20);
        return Err(refuse::forbidden(resource, name, &why));
    }
    Ok(())
}
