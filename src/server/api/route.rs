//! From a method and a path to a verb and an address in the store. No I/O.

use crate::api::{Address, Failure, NAMESPACES, PODS, Reply, SERVICES};
use crate::store::{KINDS, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Replace,
    Patch,
    Delete,
    DeleteAll,
    /// A pod's log or streams.
    Connect,
    Proxy,
}

pub struct Route {
    pub verb: Verb,
    pub at: Address,
}

pub fn find(method: &str, path: &[&str], watch: bool) -> Reply<Route> {
    let (version, rest) = match path {
        ["api", version, rest @ ..] => ((*version).to_owned(), rest),
        ["apis", group, version, rest @ ..] => (format!("{group}/{version}"), rest),
        _ => return Err(not_found()),
    };
    let (old_watch, rest) = rest.strip_prefix(&["watch"]).map_or((false, rest), |rest| (true, rest));
    let (namespace, rest) = match rest {
        ["namespaces", _, "status" | "finalize"] => ("", rest),
        ["namespaces", namespace, rest @ ..] if !rest.is_empty() && !namespace.is_empty() => (*namespace, rest),
        _ => ("", rest),
    };
    let (plural, name, subresource) = match *rest {
        ["bindings"] if !namespace.is_empty() => ("pods", None, "binding"),
        [_, "", ..] => return Err(not_found()),
        [plural] => (plural, None, ""),
        [plural, name] => (plural, Some(name), ""),
        [plural, name, subresource] | [plural, name, subresource @ "proxy", ..] => (plural, Some(name), subresource),
        _ => return Err(not_found()),
    };
    let kind = KINDS.iter().find(|kind| kind.resource.plural == plural && kind.resource.api_version == version);
    let kind = kind.ok_or_else(not_found)?;
    let is_everywhere = kind.namespaced && namespace.is_empty();
    if (is_everywhere && name.is_some()) || (!kind.namespaced && !namespace.is_empty()) {
        return Err(not_found());
    }
    let subresource = subresources(kind).chain([""]).find(|known| *known == subresource).ok_or_else(not_found)?;
    let verb = match (method, name.is_some(), subresource) {
        (_, _, "proxy") if method != "CONNECT" => Verb::Proxy,
        ("GET", _, "log") | ("GET" | "POST", _, "exec" | "attach" | "portforward") => Verb::Connect,
        ("GET", named, "") if old_watch || (watch && !named) => Verb::Watch,
        ("GET", false, "") => Verb::List,
        ("POST", false, "") if !is_everywhere => Verb::Create,
        ("DELETE", false, "") if !is_everywhere && *kind.resource != NAMESPACES => Verb::DeleteAll,
        ("DELETE", true, "") => Verb::Delete,
        ("POST", _, "binding" | "eviction" | "token") => Verb::Create,
        ("PUT", true, "finalize") => Verb::Replace,
        ("GET", true, "" | "status" | "scale" | "ephemeralcontainers") => Verb::Get,
        ("PUT", true, "" | "status" | "scale" | "ephemeralcontainers") => Verb::Replace,
        ("PATCH", true, "" | "status" | "scale" | "ephemeralcontainers") => Verb::Patch,
        _ => return Err(not_allowed()),
    };
    let at = Address { name: name.map(str::to_owned), subresource, ..kind.resource.within(namespace) };
    Ok(Route { verb, at })
}

/// The store's, and the server's own.
pub fn subresources(kind: &Kind) -> impl Iterator<Item = &'static str> + use<> {
    let own: &[&str] = match kind.resource {
        resource if *resource == PODS => &["attach", "exec", "log", "portforward", "proxy"],
        resource if *resource == SERVICES => &["proxy"],
        _ => &[],
    };
    kind.subresources.iter().chain(own).copied()
}

fn not_found() -> Failure {
    Failure::new(Failure::NOT_FOUND, "the server could not find the requested resource")
}

pub fn not_allowed() -> Failure {
    Failure::new(405, "the server does not allow this method on the requested resource")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_names_one_verb_and_one_place() {
        for (request, want) in [
            ("GET api/v1/pods", "List pods   "),
            ("GET api/v1/namespaces/a", "Get namespaces  a "),
            ("PUT api/v1/namespaces/a/finalize", "Replace namespaces  a finalize"),
            ("GET api/v1/namespaces/status/pods", "List pods status  "),
            ("GET api/v1/watch/namespaces/a/pods/b", "Watch pods a b "),
            ("POST api/v1/namespaces/a/bindings", "Create pods a  binding"),
            ("PATCH apis/apps/v1/namespaces/a/deployments/b/scale", "Patch deployments a b scale"),
            ("OPTIONS api/v1/namespaces/a/pods/b:80/proxy/x/y", "Proxy pods a b:80 proxy"),
            ("DELETE api/v1/nodes", "DeleteAll nodes   "),
            ("GET api/v1/pods/b", "404"),
            ("GET api/v1/deployments", "404"),
            ("GET api/v1/namespaces/a/nodes", "404"),
            ("GET api/v1/namespaces//pods", "404"),
            ("DELETE api/v1/namespaces/a/pods/", "404"),
            ("GET api/v1/namespaces/a/secrets/b/log", "404"),
            ("GET api/v1/namespaces/a/pods/b/status/c", "404"),
            ("DELETE api/v1/pods", "405"),
            ("DELETE api/v1/namespaces", "405"),
            ("POST api/v1/pods", "405"),
            ("PUT api/v1/namespaces/a/pods", "405"),
            ("DELETE api/v1/namespaces/a/pods/b/status", "405"),
            ("GET api/v1/namespaces/a/pods/b/binding", "405"),
        ] {
            let (method, path) = request.split_once(' ').unwrap();
            let found = match find(method, &path.split('/').collect::<Vec<_>>(), false) {
                Ok(Route { verb, at: Address { resource, namespace, name, subresource } }) => {
                    format!("{verb:?} {} {namespace} {} {subresource}", resource.plural, name.unwrap_or_default())
                }
                Err(failure) => failure.code.to_string(),
            };
            assert_eq!(found, want, "{request}");
        }
    }
}
