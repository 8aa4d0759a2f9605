//! `docs/fields.md` lists every field, and the validator does with each what that page says.

use std::collections::{BTreeMap, BTreeSet};

use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Value, json};
use xds_listener::testing::Authority;
use xds_listener::{Error, Listener, Validator};

use crate::support::json::*;

const LISTENER: &str = "envoy.config.listener.v3.Listener";

fn descriptors() -> DescriptorPool {
    DescriptorPool::decode(&include_bytes!("../../src/client/file/descriptors.bin")[..]).unwrap()
}

/// The fate of each field, by its full name.
fn fates() -> BTreeMap<String, &'static str> {
    let mut fates = BTreeMap::new();
    for section in include_str!("../../docs/fields.md").split("\n## `").skip(1) {
        let (message, table) = section.split_once('`').unwrap();
        let rows = table
            .lines()
            .filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
        for (fate, fields) in rows {
            // Every second piece is between backticks.
            for field in fields.split('`').skip(1).step_by(2) {
                let earlier = fates.insert(format!("envoy.{message}.{field}"), fate);
                assert!(earlier.is_none(), "{field} is listed twice");
            }
        }
    }
    fates
}

/// The message that a field holds, unless it is one of protobuf's own.
fn inner_message(field: &FieldDescriptor) -> Option<MessageDescriptor> {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => inner_message(&entry.map_entry_value_field()),
        Kind::Message(message) if message.package_name() != "google.protobuf" => Some(message),
        _ => None,
    }
}

#[test]
fn every_field_is_enforced_rejected_or_listed() {
    let pool = descriptors();
    let mut fates = fates();
    // What an `Any` holds is not in the descriptors, so the messages on the page are the starting
    // points.
    let mut waiting: Vec<_> = fates
        .keys()
        .map(|field| field.rsplit_once('.').unwrap().0.to_owned())
        .collect();
    waiting.push(LISTENER.into());

    let mut seen = BTreeSet::new();
    while let Some(name) = waiting.pop() {
        let message = pool.get_message_by_name(&name).expect(&name);
        if !seen.insert(name) {
            continue;
        }
        for field in message.fields() {
            let fate = fates.remove(field.full_name());
            let fate =
                fate.unwrap_or_else(|| panic!("{} is not in docs/fields.md", field.full_name()));
            if fate == "Enforced"
                && let Some(inner) = inner_message(&field)
            {
                waiting.push(inner.full_name().to_owned());
            }
        }
    }
    assert_eq!(fates, BTreeMap::new(), "these fields do not exist");
}

/// A valid Listener with each message that has a field which is rejected or does nothing.
fn specimen() -> Value {
    let matcher = json!({"name": "x", "stringMatch": {"safeRegex": {"regex": "a"}}});
    let template = any(
        "envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig",
        json!({"pathTemplate": "/*"}),
    );
    let permission = json!({
        "orRules": {"rules": [{"header": matcher}, {"uriTemplate": {"typedConfig": template}}]},
    });
    let wrapped = any(
        "envoy.config.route.v3.FilterConfig",
        json!({"config": any(RBAC_OVERRIDE, json!({}))}),
    );
    let host = json!({
        "domains": ["*"],
        "routes": [route(json!({"prefix": "/", "runtimeFraction": {}}))],
        "typedPerFilterConfig": {"rbac0": wrapped},
    });
    let inline = chain(json!({
        "routeConfig": {"virtualHosts": [host]},
        "httpFilters": filters(&[rules("DENY", permission, json!({"metadata": {}}))]),
        "commonHttpProtocolOptions": {},
        "schemeHeaderTransformation": {},
        "setCurrentClientCertDetails": {},
    }));

    let secure = tls(
        json!({"combinedValidationContext": {"defaultValidationContext": roots()}}),
        json!({}),
    );
    let rds = chain(
        json!({"routeConfig": null, "rds": {"routeConfigName": "r", "configSource": {"self": {}}}}),
    );
    let chains = json!([
        with(inline, secure),
        with(rds, json!({"filterChainMatch": {"sourcePorts": [1]}}))
    ]);

    let inspector = any(
        "envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
        json!({}),
    );
    with(
        listener("127.0.0.1:1".parse().unwrap(), chains),
        json!({"listenerFilters": [{"typedConfig": inspector}]}),
    )
}

/// Notes a JSON pointer to the first instance of each message.
fn find_messages(
    value: &Value,
    message: MessageDescriptor,
    at: String,
    found: &mut BTreeMap<String, String>,
) {
    found
        .entry(message.full_name().into())
        .or_insert(at.clone());
    for field in message.fields() {
        let at = format!("{at}/{}", field.json_name());
        let members: Vec<_> = match &value[field.json_name()] {
            Value::Array(items) => items
                .iter()
                .enumerate()
                .map(|(n, item)| (format!("{at}/{n}"), item))
                .collect(),
            Value::Object(map) if field.is_map() => map
                .iter()
                .map(|(key, it)| (format!("{at}/{key}"), it))
                .collect(),
            object @ Value::Object(_) => vec![(at, object)],
            _ => Vec::new(),
        };
        for (at, member) in members {
            let packed = member["@type"]
                .as_str()
                .map(|url| url.rsplit('/').next().unwrap());
            let packed = packed.and_then(|name| message.parent_pool().get_message_by_name(name));
            if let Some(inner) = packed.or(inner_message(&field)) {
                find_messages(member, inner, at, found);
            }
        }
    }
}

/// A value other than the default.
fn sample(field: &FieldDescriptor) -> Value {
    let one = match field.kind() {
        Kind::Bool => json!(true),
        Kind::String => json!("x"),
        Kind::Message(message) => match message.name() {
            "BoolValue" => json!(true),
            "UInt32Value" | "UInt64Value" => json!(1),
            "Duration" => json!("1s"),
            _ => json!({}),
        },
        _ => json!(1),
    };
    if field.is_list() { json!([one]) } else { one }
}

#[test]
fn rejected_fields_are_nacked_and_listed_ones_change_nothing() {
    let pool = descriptors();
    let specimen = specimen();
    let validator = Validator::builder()
        .tls_inspector(true)
        .certificate_provider("default", Authority::new().issue(&[]));
    let validator = validator.build();
    let judge = |listener: &Value| -> Result<Listener, Error> {
        validator.listener(resource(listener).bytes())
    };
    let unchanged = judge(&specimen).unwrap();
    let mut places = BTreeMap::new();
    let root = pool.get_message_by_name(LISTENER).unwrap();
    find_messages(&specimen, root, String::new(), &mut places);

    for (name, fate) in fates() {
        let (message, field) = name.rsplit_once('.').unwrap();
        // No server takes a Listener that has an `ApiListener`.
        if ["Enforced", "Fails requests"].contains(&fate) || message.ends_with("ApiListener") {
            continue;
        }
        let descriptor = pool.get_message_by_name(message).unwrap();
        let field = descriptor.get_field_by_name(field).unwrap();

        let mut edited = specimen.clone();
        let place = places.get(message).expect(message);
        let object = edited.pointer_mut(place).unwrap().as_object_mut().unwrap();
        for rival in field
            .containing_oneof()
            .iter()
            .flat_map(|oneof| oneof.fields())
        {
            object.remove(rival.json_name());
        }
        object.insert(field.json_name().into(), sample(&field));

        match judge(&edited) {
            Ok(listener) => {
                assert!(fate != "Rejected", "{name} is listed as {fate}");
                assert!(listener == unchanged, "{name} is listed as {fate}");
            }
            Err(error) => assert_eq!(fate, "Rejected", "{name}: {error}"),
        }
    }
}
