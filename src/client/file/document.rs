//! Turns a JSON or YAML text into values.

use serde_json::Value;

use crate::limits::{Budget, Limit};
use crate::resource::Validator;
use crate::util::json;

/// The same as JSON's.
const MAX_DEPTH: usize = 128;

/// One value for each document in the text.
pub(super) fn parse(text: &str, validator: &Validator) -> Result<Vec<Value>, String> {
    let text = text.trim_start_matches('\u{feff}');
    let start = text.trim_start();
    if start.starts_with("//") || start.starts_with("/*") {
        return Err("it starts with a comment, but JSON has none and YAML's start with #".into());
    }
    let yaml_nodes = validator.budget(Limit::YamlNodes);
    if !start.starts_with(['{', '[']) {
        return yaml(text, yaml_nodes);
    }
    // JSON is YAML too, but its own parser is quicker and explains its errors in its own terms.
    json::check_size(text, validator.budget(Limit::JsonValues))?;
    match json::parse_unchecked(text) {
        Ok(document) => Ok(vec![document]),
        Err(as_json) => yaml(text, yaml_nodes).map_err(|_| as_json),
    }
}

fn yaml(text: &str, nodes: Budget) -> Result<Vec<Value>, String> {
    let max = nodes.max();
    let events = max.saturating_mul(2);
    let options = serde_saphyr::options! {
        // `yes` and `no` are header values more often than they are booleans.
        strict_booleans: true,
        // `!ENV NAME` must not become the text "NAME".
        reject_unsupported_tags: true,
        with_snippet: false,
        alias_limits: serde_saphyr::alias_limits! {
            max_total_replayed_events: events,
            max_alias_expansions_per_anchor: max,
        },
        budget: serde_saphyr::budget! {
            max_nodes: max,
            max_events: events,
            max_recorded_anchor_events: events,
            max_aliases: max,
            max_anchors: max,
            max_merge_keys: max,
            max_documents: max,
            max_depth: MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
    };
    match serde_saphyr::from_multiple_with_options::<json::Strict>(text, options) {
        Ok(documents) => Ok(documents.into_iter().map(|document| document.0).collect()),
        Err(error) => {
            let cause = error.to_string();
            if is_about_node_limit(&cause) {
                Err(format!("{}: {cause}", nodes.exceeded()))
            } else {
                Err(format!("invalid YAML: {cause}"))
            }
        }
    }
}

fn is_about_node_limit(cause: &str) -> bool {
    let is_about_a_limit = cause.contains("budget") || cause.contains("limit");
    // "Depth" or "depth": that limit is fixed, so raising the one on nodes would not help.
    is_about_a_limit && !cause.contains("epth")
}
