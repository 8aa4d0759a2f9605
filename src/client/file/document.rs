//! Finds the resources in a JSON or YAML text.

use std::collections::HashSet;

use serde_json::Value;

use super::from_json;
use crate::limits::Budget;
use crate::resource::pb;
use crate::{Resource, json};

const WRAPPER_FIELDS: [&str; 9] = [
    "@type",
    "resources",
    "version_info",
    "versionInfo",
    "type_url",
    "typeUrl",
    "nonce",
    "control_plane",
    "controlPlane",
];
/// The same as JSON's.
const MAX_DEPTH: usize = 128;

pub(super) fn resources(text: &str, yaml_nodes: Budget) -> Result<Vec<Resource>, String> {
    let text = text.trim_start_matches('\u{feff}');
    if text.trim_start().starts_with("//") || text.trim_start().starts_with("/*") {
        return Err("it starts with a comment, but JSON has none and YAML's start with #".into());
    }
    // JSON is YAML too, but its own parser is quicker and explains its errors in its own terms.
    let documents = match text.trim_start().starts_with(['{', '[']).then(|| json::parse(text)) {
        Some(Ok(document)) => vec![document],
        Some(Err(as_json)) => yaml(text, yaml_nodes).map_err(|_| as_json)?,
        None => yaml(text, yaml_nodes)?,
    };
    let mut found = Vec::new();
    for (index, document) in documents.iter().enumerate() {
        let in_document = |cause| if documents.len() > 1 { format!("document {}: {cause}", index + 1) } else { cause };
        collect(document, "", &mut found).map_err(in_document)?;
    }
    if found.is_empty() { Err("it holds no resource".into()) } else { Ok(found) }
}

fn yaml(text: &str, nodes: Budget) -> Result<Vec<Value>, String> {
    let (max, events) = (nodes.max(), nodes.max().saturating_mul(2));
    let options = serde_saphyr::options! {
            // `yes` and `no` are header values more often than they are booleans.
            strict_booleans: true,
    // `!ENV NAME` must not become the text "NAME".
    reject_unsupported_tags: true,
            with_snippet: false,
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: events, max_alias_expansions_per_anchor: max },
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
            let is_limit = (cause.contains("budget") || cause.contains("limit")) && !cause.contains("epth");
            Err(if is_limit { format!("{}: {cause}", nodes.exceeded()) } else { format!("invalid YAML: {cause}") })
        }
    }
}

fn collect(value: &Value, path: &str, found: &mut Vec<Resource>) -> Result<(), String> {
    let member =
        |names: &[&'static str]| names.iter().find_map(|name| Some((from_json::join(path, name), value.get(name)?)));
    if let Value::Array(items) = value {
        return items
            .iter()
            .enumerate()
            .try_for_each(|(index, item)| collect(item, &format!("{path}[{index}]"), found));
    }
    if let Some((inner, resources)) = member(&["resources"]) {
        let mut keys = value.as_object().into_iter().flat_map(|object| object.keys());
        return match keys.find(|key| !WRAPPER_FIELDS.contains(&key.as_str())) {
            Some(key) => Err(format!("{}: unknown field beside resources", from_json::join(path, key))),
            None => collect(resources, &inner, found),
        };
    }
    let type_name = value.get("@type").and_then(Value::as_str).map(pb::type_name);
    let may_be_dump = type_name.is_none_or(|name| name.starts_with("envoy.service.status."));
    if may_be_dump && member(&["config", "generic_xds_configs", "genericXdsConfigs"]).is_some() {
        return collect_dump(value, path, 0, &mut HashSet::new(), found);
    }
    let any = from_json::any(value, path)?;
    // A type that we cannot encode still has a name to report, and so may one with none.
    let written_name = member(&["name", "cluster_name", "clusterName"]).and_then(|(_, name)| name.as_str());
    let nameless = Resource::new(&any.type_url, written_name.unwrap_or_default(), Vec::new());
    found.push(Resource::from_any(any.type_url, any.value).unwrap_or(nameless));
    Ok(())
}

/// The fields of a `ClientStatusResponse`, a `ClientConfig` or a `GenericXdsConfig`, without
/// underscores and in lower case. Each level's first is the one that leads to the resources.
const DUMP_FIELDS: [&str; 3] = [
    "config @type",
    "genericxdsconfigs @type node clientscope xdsconfig",
    "xdsconfig typeurl name versioninfo lastupdated configstatus clientstatus errorstate isstaticresource",
];

/// Two clients of one process may hold the same resource, and `seen` keeps it from counting twice.
fn collect_dump<'a>(
    value: &'a Value,
    path: &str,
    level: usize,
    seen: &mut HashSet<&'a Value>,
    found: &mut Vec<Resource>,
) -> Result<(), String> {
    let level = level.max(usize::from(level == 0 && value.get("config").is_none()));
    let (fields, object) = match (DUMP_FIELDS.get(level), value) {
        (_, Value::Null) => return Ok(()),
        (None, _) => return if seen.insert(value) { collect(value, path, found) } else { Ok(()) },
        (_, Value::Array(items)) => {
            let mut items = items.iter().enumerate();
            return items.try_for_each(|(at, item)| collect_dump(item, &format!("{path}[{at}]"), level, seen, found));
        }
        (Some(fields), Value::Object(object)) => (fields, object),
        _ => return Err(format!("{path}: it must be an object")),
    };
    for (key, inner) in object {
        let (path, plain) = (from_json::join(path, key), key.replace('_', "").to_ascii_lowercase());
        match fields.split(' ').position(|known| known == plain) {
            Some(0) => collect_dump(inner, &path, level + 1, seen, found)?,
            Some(_) => {}
            None => return Err(format!("{path}: a CSDS dump has no such field")),
        }
    }
    Ok(())
}
