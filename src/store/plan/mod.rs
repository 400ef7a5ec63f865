//! Decides what a write does to one object, and what it answers. It changes nothing itself.

mod create;
mod delete;
mod pods;
mod services;
mod subresources;
mod update;

pub use pods::{is_mirror, set_condition};
use serde_json::Value;
pub use services::address;
pub use subresources::scale_of;

use super::refuse::{self, bad_request};
use super::state::{self, State};
use super::tree::{self, MAX_DEPTH, MAX_WEIGHT};
use super::{Answer, ERASE, Json, Kind, Options, Settings, Validation, Write};
use crate::api::{self, Address, Failure, Reply, Resource};
use crate::manifest::{self, Checked};
use crate::model::fields::Struct;
use crate::model::{self, FieldError};
use crate::sys::clock::Timestamp;

const MAX_UNKNOWN_FIELDS: usize = 50;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Client,
    /// The node or a controller.
    Process,
}

pub struct Request<'a> {
    pub at: &'a Address,
    pub write: Write<'a>,
    pub options: Options,
    pub origin: Origin,
}

impl<'a> Request<'a> {
    pub fn local(at: &'a Address, write: Write<'a>) -> Self {
        Self { at, write, options: Options::default(), origin: Origin::Process }
    }
}

enum Says {
    Object,
    Scale,
    This(Value),
}

pub struct Plan {
    pub kind: &'static Kind,
    pub key: String,
    /// Null for a new object.
    pub before: Value,
    /// Still with the old version. For a removal, the last state.
    pub after: Value,
    pub removes: bool,
    /// A condition that the store gave a pod, which lasts though the rest of the status may not.
    pub condition: Option<Value>,
    pub dry_run: bool,
    code: u16,
    says: Says,
    warnings: Vec<String>,
}

impl Plan {
    pub fn changes_anything(&self) -> bool {
        self.removes || self.before != self.after
    }

    /// `json` is `after` as it was stored.
    pub fn answer(&mut self, json: Json) -> Answer {
        let json = match &self.says {
            Says::Object => json,
            Says::Scale => scale_of(&self.after).to_string().into(),
            Says::This(value) => value.to_string().into(),
        };
        Answer { code: self.code, json, warnings: std::mem::take(&mut self.warnings) }
    }
}

struct Planner<'a> {
    state: &'a State,
    settings: &'a Settings,
    request: &'a Request<'a>,
    now: Timestamp,
    name: String,
    plan: Plan,
}

pub fn make(state: &State, settings: &Settings, request: &Request) -> Reply<Plan> {
    let Request { at, write, options, .. } = *request;
    let plan = Plan {
        kind: Kind::at(at)?,
        key: String::new(),
        before: Value::Null,
        after: Value::Null,
        removes: false,
        condition: None,
        dry_run: options.dry_run,
        code: if matches!(write, Write::Create(_)) { 201 } else { 200 },
        says: Says::Object,
        warnings: Vec::new(),
    };
    if plan.kind.namespaced && at.namespace.is_empty() {
        return Err(not_allowed(at));
    }
    let name = at.name.clone().unwrap_or_default();
    let mut planner = Planner { state, settings, request, now: Timestamp::now(), name, plan };
    match (write, at.subresource, at.name.is_some()) {
        (Write::Create(body), "", false) => {
            planner.decode(at.resource, body.clone()).and_then(|new| planner.create(new))
        }
        (Write::Create(body), "binding", _) => planner.bind(body),
        (Write::Create(body), "eviction", true) => planner.evict(body),
        (Write::Create(body), "token", true) => planner.token(body),
        (Write::Delete(how), "", true) => planner.delete(how),
        (Write::Replace(_) | Write::Patch(..), "scale", true) => planner.scale(),
        (Write::Replace(_) | Write::Patch(..), "" | "status" | "ephemeralcontainers" | "finalize", true) => {
            planner.update()
        }
        _ => Err(not_allowed(at)),
    }?;
    normalise(&mut planner.plan.after);
    if planner.plan.kind.is(&api::PODS) && !planner.plan.removes {
        planner.check_host_ports()?;
    }
    planner.plan.key = state::key(&at.namespace, &planner.name);
    Ok(planner.plan)
}

pub fn not_allowed(at: &Address) -> Failure {
    Failure::new(405, format!("the server does not allow this method on {at} {}", at.subresource).trim_end())
}

fn normalise(object: &mut Value) {
    Struct::of(object).into_iter().for_each(|fields| model::normalise(fields, object));
}

fn success() -> Value {
    tree::parse(r#"{"apiVersion":"v1","kind":"Status","metadata":{},"status":"Success"}"#)
}

fn annotations(object: &mut Value) -> &mut Value {
    tree::place(object, "metadata.annotations")
}

impl Planner<'_> {
    fn is(&self, resource: &Resource) -> bool {
        self.plan.kind.is(resource)
    }

    fn resource(&self) -> &'static Resource {
        self.plan.kind.resource
    }

    fn find(&self, resource: &Resource, name: &str) -> Option<Value> {
        self.state.find(resource, &state::key(&self.request.at.namespace, name))
    }

    /// Starts the plan from the object as it is.
    fn load(&mut self) -> Reply<()> {
        let found = self.find(self.resource(), &self.name);
        self.plan.before = found.ok_or_else(|| refuse::not_found(self.resource(), &self.name))?;
        self.plan.after = self.plan.before.clone();
        Ok(())
    }

    fn conflict(&self, why: &str) -> Failure {
        refuse::conflict(self.resource(), &self.name, why)
    }

    fn forbidden(&self, why: &str) -> Failure {
        refuse::forbidden(self.resource(), &self.name, why)
    }

    fn judge(&self, errors: &[FieldError]) -> Reply<()> {
        if errors.is_empty() { Ok(()) } else { Err(refuse::invalid(self.resource(), &self.name, errors)) }
    }

    /// Refuses a `uid` or `resourceVersion` in `wanted` that is not the object's.
    fn require(&self, wanted: &Value, fields: &[&str]) -> Reply<()> {
        for field in fields {
            match (tree::text(wanted, field), tree::text(&self.plan.before["metadata"], field)) {
                (wanted, found) if wanted.is_empty() || wanted == found => {}
                (wanted, found) if *field == "uid" => {
                    return Err(self.conflict(&format!(
                        "its UID is {found}, not {wanted}. It may have been deleted and created again."
                    )));
                }
                _ => {
                    return Err(self.conflict(
                        "the object has been modified; please apply your changes to the latest version and try again",
                    ));
                }
            }
        }
        Ok(())
    }

    /// Makes of a body what Go would read, and checks that it belongs at the address.
    fn decode(&mut self, resource: &Resource, mut body: Value) -> Reply<Value> {
        let Resource { api_version, kind, .. } = *resource;
        let (at, is_patched) = (self.request.at, matches!(self.request.write, Write::Patch(..)));
        let unreadable = |why: &str| match is_patched {
            true => refuse::invalid_field(resource, &self.name, "patch", &format!("Invalid value: {why}")),
            false => bad_request(format!("{kind} in version {api_version:?} cannot be handled as a {kind}: {why}")),
        };
        let Some(weight) = tree::weigh(&body, MAX_DEPTH).filter(|_| body.is_object()) else {
            return Err(unreadable(&format!("it must be a map of fields, at most {MAX_DEPTH} levels deep")));
        };
        // Ahead of the defaults, which multiply it. There is room to edit an object that is at the limit.
        if weight > MAX_WEIGHT + MAX_WEIGHT / 4 {
            return Err(refuse::too_heavy(resource, tree::text(&body, "metadata.name")));
        }
        for (field, wanted) in [("apiVersion", api_version), ("kind", kind)] {
            match tree::child(&mut body, field) {
                found if found.is_null() || *found == "" || *found == wanted => *found = wanted.into(),
                found => return Err(unreadable(&format!("its {field} is {:.100}", found.to_string()))),
            }
        }
        let Checked { unknown, wrong } = manifest::check_fields(&mut body);
        let unknown: Vec<_> =
            unknown.iter().take(MAX_UNKNOWN_FIELDS).map(|path| format!("unknown field {path:?}")).collect();
        match (wrong, self.request.options.validation) {
            (Some(why), _) => return Err(unreadable(&why)),
            (_, Validation::Strict) if !unknown.is_empty() => {
                return Err(unreadable(&format!("strict decoding error: {}", unknown.join(", "))));
            }
            (_, Validation::Warn) => self.plan.warnings.extend(unknown),
            _ => {}
        }
        let (name, namespace) = (tree::text(&body, "metadata.name"), tree::text(&body, "metadata.namespace"));
        if at.name.is_some() && name != self.name && !(name.is_empty() && at.subresource == "token") {
            let message =
                format!("the name of the object ({name:.300}) does not match the name on the URL ({})", self.name);
            return Err(bad_request(message));
        } else if self.plan.kind.namespaced && !namespace.is_empty() && namespace != at.namespace {
            let message = "the namespace of the provided object does not match the namespace sent on the request";
            return Err(bad_request(message.into()));
        }
        tree::set(&mut body, "metadata.namespace", self.plan.kind.namespaced.then_some(at.namespace.as_str()).into());
        tree::copy(&mut body, &Value::Null, "metadata.managedFields metadata.selfLink");
        tree::take(&mut body, &format!("metadata.annotations.{ERASE}"));
        Ok(body)
    }

    /// What a PUT sends, or what a PATCH makes of `current`.
    fn proposed(&mut self, resource: &Resource, mut current: Value) -> Reply<Value> {
        match self.request.write {
            Write::Patch(kind, patch) => kind.apply(&mut current, patch)?,
            Write::Create(body) | Write::Replace(body) | Write::Delete(body) => current.clone_from(body),
        }
        self.decode(resource, current)
    }
}
