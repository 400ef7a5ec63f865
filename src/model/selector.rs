//! Node selectors.

use super::StringMap;

views! {
    /// Matches if any term does.
    pub struct NodeSelector {
        node_selector_terms: Vec<NodeSelectorTerm>,
    }

    /// An empty one matches nothing.
    pub struct NodeSelectorTerm {
        match_expressions: Vec<Requirement>,
        match_fields: Vec<Requirement>,
    }

    pub struct Requirement {
        key: String,
        operator: String,
        values: Vec<String>,
    }
}

/// Whether `labels` has every pair of `wanted`, as a pod's `nodeSelector` asks.
pub fn has_labels(labels: &StringMap, wanted: &StringMap) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

impl NodeSelector {
    pub fn matches(&self, node_name: &str, labels: &StringMap) -> bool {
        self.node_selector_terms.iter().any(|term| {
            !(term.match_expressions.is_empty() && term.match_fields.is_empty())
                && term.match_expressions.iter().all(|rule| rule.matches(labels))
                && term.match_fields.iter().all(|rule| rule.key == "metadata.name" && rule.accepts(Some(node_name)))
        })
    }
}

impl Requirement {
    pub(super) fn matches(&self, labels: &StringMap) -> bool {
        self.accepts(labels.get(&self.key).map(String::as_str))
    }

    fn accepts(&self, found: Option<&str>) -> bool {
        let listed = || self.values.iter().any(|value| Some(value.as_str()) == found);
        let order = || match self.values.as_slice() {
            [bound] => Some(found?.parse::<i64>().ok()?.cmp(&bound.parse().ok()?)),
            _ => None,
        };
        match self.operator.as_str() {
            "In" => listed(),
            "NotIn" => !listed(),
            "Exists" => found.is_some(),
            "DoesNotExist" => found.is_none(),
            "Gt" => order().is_some_and(|order| order.is_gt()),
            "Lt" => order().is_some_and(|order| order.is_lt()),
            _ => false,
        }
    }
}
