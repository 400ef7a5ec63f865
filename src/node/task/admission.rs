//! Decides when a pod may take its seat: at first, and when it is an edit of the pod that has the seat.

use std::rc::Rc;
use std::sync::Arc;

use super::jobs::Job;
use super::{Message, PodTask};
use crate::api::events::Subject;
use crate::config::replaced;
use crate::model::{Phase, Pod, PodStatus};
use crate::node::ledger::Ledger;
use crate::node::lifecycle::{Cause, Input, State, pull_back_off};
use crate::node::pull::Occasion;
use crate::node::seats::{Seat, Seats};
use crate::node::{PodRuntime, PodView, edits, prepare, pressure};
use crate::sys::clock::{Timestamp, Uptime};
use crate::sys::pool::DISK;

/// The pod with its first state, or `None` once a refused pod is no longer wanted.
///
/// A static pod that was refused is judged again whenever the node changes, since nothing would replace it.
pub async fn admit(seats: &Seats, seat: &Seat, mut pod: Arc<Pod>) -> Option<(Arc<Pod>, State)> {
    let (node, key) = (&seats.node, pod.key());
    let mut refused: Option<Rc<PodStatus>> = None;
    loop {
        if refused.is_none() || (pod.is_static() && !seats.once) {
            let ledger = Ledger::of(node.dirs(), &pod);
            let lasting = ledger.lasting(node.dirs());
            // Pressure keeps new pods away, and no pod from returning after a reboot.
            let is_new = lasting.is_none() && pod.status.start_time.is_none();
            let pressed = pressure::refusal(&pod, node.facts().pressure).filter(|_| is_new);
            let judge = || match pressed {
                Some(message) => Err(prepare::Refusal { reason: "Evicted".into(), message }),
                None => seats.admit(&pod, &node.facts()),
            };
            let state = State::begin(&pod, lasting, &ledger.logged_attempts(&pod), Timestamp::now(), Uptime::now());
            let will_run = state.ending.is_none() && pod.metadata.deletion_timestamp.is_none();
            match if will_run { judge() } else { Ok(Vec::new()) } {
                Ok(warnings) => {
                    for warning in warnings {
                        node.events().warning(&Subject::pod(&pod), "UnsupportedField", warning);
                    }
                    return Some((pod, state));
                }
                Err(refusal) if refused.as_ref().is_some_and(|shown| shown.reason == refusal.reason) => {}
                Err(refusal) => refused = Some(Rc::new(refuse(seats, &pod, &refusal))),
            }
        }
        seats.hold(seat, None);
        let runtime = Rc::new(PodRuntime { released: true, ..PodRuntime::default() });
        node.publish(&key, refused.clone().map(|status| PodView { pod: pod.clone(), status, runtime }));
        seat.bell.rung().await;
        let Some(wanted) = seat.wanted().filter(|wanted| wanted.key() == key && !seats.node.is_halting()) else {
            if !seats.node.is_halting() {
                // It may have run before a reboot.
                super::erase(node, &pod).await;
            }
            node.publish(&key, None);
            return None;
        };
        pod = wanted;
    }
}

fn refuse(seats: &Seats, pod: &Pod, refusal: &prepare::Refusal) -> PodStatus {
    seats.node.events().warning(&Subject::pod(pod), &refusal.reason, refusal.message.clone());
    PodStatus {
        observed_generation: pod.metadata.generation,
        phase: Phase::Failed,
        reason: refusal.reason.clone(),
        message: format!("Pod was rejected: {}", refusal.message),
        start_time: Some(Timestamp::now()),
        qos_class: Some(pod.spec.qos()),
        ..PodStatus::default()
    }
}

impl PodTask {
    /// Whether this pod should keep running until an edit of it is ready to.
    pub(super) fn is_worth_keeping(&self) -> bool {
        let state = self.life.state();
        let has_run = !self.lasting.is_empty() || state.slots.iter().any(|slot| slot.run.is_some());
        state.ending.is_none() && (has_run || self.seat.is_standing_in.get())
    }

    /// Ends this pod once `next` would be admitted and has all its images.
    pub(super) fn prepare_successor(&mut self, next: Arc<Pod>) {
        if self.successor == Some(next.key()) {
            return;
        }
        self.abandon_successor();
        self.successor = Some(next.key());
        let (shared, seat, current) = (self.shared.clone(), self.seat.clone(), self.life.pod().clone());
        self.jobs.start(Job::Successor, async move {
            let (seats, mut failures) = (&shared.seats, 0);
            // The source has mostly done this. It has not for a pod that changed files, or one that it no longer knew.
            let (state, pod) = (seats.node.dirs().state.clone(), current.clone());
            if let Err(error) = DISK.run(move || replaced::keep(&state, pod.source(), &pod)).await {
                shared.warn("FailedSave", &error);
            }
            while let Err(cause) = ready_to_run(seats, &next).await {
                edits::not_applied(&seats.node, &Subject::pod(&next), &cause);
                // A version that has passed its trial stands in better than one that has not.
                if edits::is_unproven(&seats.node, &current, &next) {
                    return Message::Input(Input::End(Cause::Removed));
                }
                failures += 1;
                smol::Timer::after(pull_back_off(failures)).await;
            }
            seat.staged_for.set(next.key());
            Message::Input(Input::End(Cause::Removed))
        });
    }

    pub(super) fn abandon_successor(&mut self) {
        self.successor = None;
        self.jobs.cancel(Job::Successor);
    }
}

async fn ready_to_run(seats: &Seats, pod: &Arc<Pod>) -> Result<(), String> {
    seats.admit(pod, &seats.node.facts()).map_err(|refusal| refusal.message)?;
    edits::fetch_images(&seats.node, pod, Occasion::FirstStart).await
}
