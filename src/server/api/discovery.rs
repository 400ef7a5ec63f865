//! The answers that depend on no object: discovery, the version, health, OpenAPI, and who the caller is. No I/O.

use super::authority::{ADMIN, ADMIN_GROUP};
use super::line;
use super::route::{not_allowed, subresources};
use crate::api::{NAMESPACES, Reply};
use crate::server::http::{JSON, Response, TEXT};
use crate::store::{KINDS, Kind};
use crate::sys::{KUBERNETES_VERSION, VERSION};

/// `None` if the path is not one of these.
pub fn answer(method: &str, path: &[&str]) -> Option<Reply<Response>> {
    if let ["apis", group, "v1", plural] = path
        && let Some(review) = review(group, plural)
    {
        return Some(if method == "POST" {
            Ok(Response::Json(201, String::new(), line(&review)))
        } else {
            Err(not_allowed())
        });
    }
    let response = match path {
        ["healthz" | "readyz" | "livez"] | ["healthz" | "readyz" | "livez", "ping"] => {
            Response::Whole(TEXT, "ok".into())
        }
        // An empty protobuf document. kubectl asks for it before it applies a `List`.
        ["openapi", "v2"] => Response::Whole("application/octet-stream", Vec::new()),
        _ => Response::Whole(JSON, line(&document(path)?)),
    };
    Some(if matches!(method, "GET" | "HEAD") { Ok(response) } else { Err(not_allowed()) })
}

fn document(path: &[&str]) -> Option<String> {
    let mut versions: Vec<&str> = KINDS.iter().map(|kind| kind.resource.api_version).collect();
    versions.dedup();
    let served =
        |path: &[&str]| versions.iter().copied().find(|version| root(version).split('/').eq(path.iter().copied()));
    let each =
        |describe: &dyn Fn(&str) -> Option<String>| join(&mut versions.iter().filter_map(|version| describe(version)));
    Some(match path {
        [] => format!(
            r#"{{"paths":["/api","/apis",{},"/healthz","/livez","/openapi/v3","/readyz","/version"]}}"#,
            each(&|version| Some(format!(r#""/{}""#, root(version))))
        ),
        ["version"] => version(),
        ["api"] => r#"{"kind":"APIVersions","versions":["v1"],"serverAddressByClientCIDRs":[]}"#.into(),
        ["apis"] => format!(r#"{{"kind":"APIGroupList","apiVersion":"v1","groups":[{}]}}"#, each(&group)),
        ["apis", name] => group(served(&["apis", name, "v1"])?)?,
        ["openapi", "v3"] => {
            let entry =
                |version: &str| Some(format!(r#""{0}":{{"serverRelativeURL":"/openapi/v3/{0}"}}"#, root(version)));
            format!(r#"{{"paths":{{{}}}}}"#, each(&entry))
        }
        ["openapi", "v3", rest @ ..] => openapi(served(rest)?),
        _ => resources(served(path)?),
    })
}

fn join(parts: &mut dyn Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(",")
}

fn root(api_version: &str) -> String {
    format!("{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

fn kinds_in(api_version: &str) -> impl Iterator<Item = &'static Kind> {
    KINDS.iter().filter(move |kind| kind.resource.api_version == api_version)
}

fn version() -> String {
    let minor = KUBERNETES_VERSION.split('.').nth(1).unwrap_or_default();
    let architecture = crate::node::machine::architecture();
    format!(
        r#"{{"major":"1","minor":"{minor}","gitVersion":"{KUBERNETES_VERSION}+coracle-{VERSION}","gitCommit":"","gitTreeState":"","buildDate":"","goVersion":"","compiler":"rustc","platform":"linux/{architecture}"}}"#
    )
}

/// `None` for the core group, which has no name.
fn group(api_version: &str) -> Option<String> {
    let (name, version) = api_version.split_once('/')?;
    let version = format!(r#"{{"groupVersion":"{api_version}","version":"{version}"}}"#);
    Some(format!(
        r#"{{"kind":"APIGroup","apiVersion":"v1","name":"{name}","versions":[{version}],"preferredVersion":{version}}}"#
    ))
}

fn resources(api_version: &str) -> String {
    let mut entries = Vec::new();
    let mut add = |name: &str, singular: &str, namespaced: bool, kind: &str, verbs: &str, more: &str| {
        let verbs = verbs.replace(' ', r#"",""#);
        entries.push(format!(
            r#"{{"name":"{name}","singularName":"{singular}","namespaced":{namespaced},"kind":"{kind}","verbs":["{verbs}"]{more}}}"#
        ));
    };
    if api_version == "v1" {
        add("bindings", "binding", true, "Binding", "create", "");
    }
    for kind in kinds_in(api_version) {
        let (name, plural) = (kind.resource.kind, kind.resource.plural);
        let collection = if *kind.resource == NAMESPACES { "" } else { " deletecollection" };
        let verbs = format!("create delete{collection} get list patch update watch");
        let more = format!(r#","shortNames":{:?},"categories":{:?}"#, kind.short_names, kind.categories);
        add(plural, &name.to_ascii_lowercase(), kind.namespaced, name, &verbs, &more);
        for subresource in subresources(kind) {
            let proxy_options = format!("{name}ProxyOptions");
            let (group, name, verbs) = match subresource {
                "attach" => ("", "PodAttachOptions", "create get"),
                "binding" => ("", "Binding", "create"),
                "eviction" => ("policy", "Eviction", "create"),
                "exec" => ("", "PodExecOptions", "create get"),
                "finalize" => ("", name, "update"),
                "log" => ("", name, "get"),
                "portforward" => ("", "PodPortForwardOptions", "create get"),
                "proxy" => ("", proxy_options.as_str(), "create delete get patch update"),
                "scale" => ("autoscaling", "Scale", "get patch update"),
                "token" => ("authentication.k8s.io", "TokenRequest", "create"),
                _ => ("", name, "get patch update"),
            };
            let more = if group.is_empty() { String::new() } else { format!(r#","group":"{group}","version":"v1""#) };
            add(&format!("{plural}/{subresource}"), "", kind.namespaced, name, verbs, &more);
        }
    }
    let entries = entries.join(",");
    format!(r#"{{"kind":"APIResourceList","apiVersion":"v1","groupVersion":"{api_version}","resources":[{entries}]}}"#)
}

/// It has no schemas, and says only that the server validates fields, so that kubectl leaves that to it.
fn openapi(api_version: &str) -> String {
    let (root, group) = (root(api_version), api_version.split_once('/').unwrap_or_default().0);
    let paths = join(&mut kinds_in(api_version).map(|kind| {
        let (name, plural) = (kind.resource.kind, kind.resource.plural);
        let scope = if kind.namespaced { "/namespaces/{namespace}" } else { "" };
        format!(
            r#""/{root}{scope}/{plural}/{{name}}":{{"patch":{{"x-kubernetes-group-version-kind":{{"group":"{group}","version":"v1","kind":"{name}"}},"parameters":[{{"name":"fieldValidation","in":"query"}}],"responses":{{}}}}}}"#
        )
    }));
    format!(
        r#"{{"openapi":"3.0.0","info":{{"title":"coracle","version":"{VERSION}"}},"paths":{{{paths}}},"components":{{"schemas":{{}}}}}}"#
    )
}

/// The one caller may do everything, so the question needs no reading.
fn review(group: &str, plural: &str) -> Option<String> {
    let user = format!(r#""userInfo":{{"username":"{ADMIN}","groups":["{ADMIN_GROUP}","system:authenticated"]}}"#);
    let (kind, status) = match (group, plural) {
        ("authentication.k8s.io", "selfsubjectreviews") => ("SelfSubjectReview", user.as_str()),
        ("authorization.k8s.io", "selfsubjectaccessreviews") => ("SelfSubjectAccessReview", r#""allowed":true"#),
        ("authorization.k8s.io", "selfsubjectrulesreviews") => (
            "SelfSubjectRulesReview",
            r#""resourceRules":[{"verbs":["*"],"apiGroups":["*"],"resources":["*"]}],"nonResourceRules":[{"verbs":["*"],"nonResourceURLs":["*"]}],"incomplete":false"#,
        ),
        _ => return None,
    };
    Some(format!(r#"{{"kind":"{kind}","apiVersion":"{group}/v1","metadata":{{}},"status":{{{status}}}}}"#))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_kind_can_be_found_from_the_top() {
        let get = |path: &str| -> Value {
            serde_json::from_str(&document(&path.split_terminator('/').collect::<Vec<_>>()).unwrap()).unwrap()
        };
        assert_eq!(get("apis")["groups"].as_array().unwrap().len(), 3);
        assert_eq!((&get("version")["minor"], &get("apis/batch")["name"]), (&"34".into(), &"batch".into()));
        for kind in &KINDS {
            let (root, plural) = (root(kind.resource.api_version), kind.resource.plural);
            assert!(get("")["paths"].as_array().unwrap().contains(&format!("/{root}").into()));
            assert!(get(&root)["resources"].as_array().unwrap().iter().any(|entry| entry["name"] == plural));
            let url = get("openapi/v3")["paths"][&root]["serverRelativeURL"].take();
            assert!(get(&url.as_str().unwrap()[1..])["paths"].to_string().contains(&format!("/{plural}/{{name}}")));
        }
        assert_eq!(document(&["apis", "apps", "v2"]), None);
    }
}
