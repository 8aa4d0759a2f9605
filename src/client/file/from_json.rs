//! Proto JSON to protobuf.
//!
//! `prost-reflect` reads the values. The walk over messages is ours, so that every error has a
//! path and an `Any` of an unknown type is no error.

use base64::Engine;
use prost::Message;
use prost_reflect::{
    DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value as Field,
};
use serde_json::{Map, Value};

use super::schema;
use crate::resource::pb;

pub(super) fn join(path: &str, field: &str) -> String {
    if path.is_empty() {
        field.to_owned()
    } else {
        format!("{path}.{field}")
    }
}

fn any(value: &Value, path: &str) -> Result<pb::Any, String> {
    let object = object(value, path)?;
    let Some(type_url) = object.get("@type").and_then(Value::as_str) else {
        if object.is_empty() {
            return Ok(pb::Any::default());
        }
        return Err(format!(
            "{}: it is missing; write it as type.googleapis.com/ and the message's full name",
            join(path, "@type")
        ));
    };
    typed(object, type_url, path)
}

/// Encodes `object` as a message of this type. For an unknown type the encoding is empty.
pub(super) fn typed(
    object: &Map<String, Value>,
    type_url: &str,
    path: &str,
) -> Result<pb::Any, String> {
    let value = match (
        schema::readable(type_url),
        object.get("@value").and_then(Value::as_str),
    ) {
        // This is how grpcurl prints a type that it does not know.
        (_, Some(encoded)) => {
            if let Some(key) = object
                .keys()
                .find(|key| !["@type", "@value", "@error"].contains(&key.as_str()))
            {
                return Err(format!(
                    "{}: it cannot be set together with @value",
                    join(path, key)
                ));
            }
            base64::prelude::BASE64_STANDARD
                .decode(encoded)
                .map_err(|e| format!("{}: {e}", join(path, "@value")))?
        }
        (Some(descriptor), None) => fields(
            descriptor,
            object.iter().filter(|(key, _)| *key != "@type"),
            path,
        )?
        .encode_to_vec(),
        (None, None) => Vec::new(),
    };
    Ok(pb::Any {
        type_url: type_url.into(),
        value,
    })
}

fn message(descriptor: MessageDescriptor, value: &Value, path: &str) -> Result<Field, String> {
    if descriptor.full_name() == schema::ANY {
        let encoded = any(value, path)?.encode_to_vec();
        return DynamicMessage::decode(descriptor, &*encoded)
            .map(Field::Message)
            .map_err(|e| format!("{path}: {e}"));
    }
    fields(descriptor, object(value, path)?.iter(), path).map(Field::Message)
}

fn fields<'a>(
    descriptor: MessageDescriptor,
    members: impl Iterator<Item = (&'a String, &'a Value)>,
    path: &str,
) -> Result<DynamicMessage, String> {
    let mut built = DynamicMessage::new(descriptor.clone());
    let mut given: Vec<(&String, FieldDescriptor)> = Vec::new();
    for (key, value) in members {
        let path = join(path, key);
        let field = descriptor
            .get_field_by_json_name(key)
            .or_else(|| descriptor.get_field_by_name(key));
        let field =
            field.ok_or_else(|| format!("{path}: {} has no such field", descriptor.name()))?;
        if value.is_null() {
            continue;
        }
        let is_rival = |other: &FieldDescriptor| {
            *other == field
                || field
                    .containing_oneof()
                    .is_some_and(|one| other.containing_oneof() == Some(one))
        };
        if let Some((rival, _)) = given.iter().find(|(_, other)| is_rival(other)) {
            return Err(format!("{path}: it cannot be set together with {rival}"));
        }
        built
            .try_set_field(&field, field_value(&field, value, &path)?)
            .map_err(|e| format!("{path}: {e}"))?;
        given.push((key, field));
    }
    Ok(built)
}

fn field_value(field: &FieldDescriptor, value: &Value, path: &str) -> Result<Field, String> {
    let element = match field.kind() {
        Kind::Message(entry) if field.is_map() => match entry.map_entry_key_field().kind() {
            Kind::String => entry.map_entry_value_field().kind(),
            _ => Kind::Bytes,
        },
        kind => kind,
    };
    match element {
        Kind::Message(element) if !schema::is_well_known(&element) => {
            if field.is_map() {
                let entries = object(value, path)?.iter().map(|(key, value)| {
                    Ok((
                        MapKey::String(key.clone()),
                        message(element.clone(), value, &format!("{path}[{key:?}]"))?,
                    ))
                });
                entries.collect::<Result<_, String>>().map(Field::Map)
            } else if field.is_list() {
                let items = value
                    .as_array()
                    .ok_or_else(|| format!("{path}: it must be a list"))?
                    .iter()
                    .enumerate();
                items
                    .map(|(at, item)| message(element.clone(), item, &format!("{path}[{at}]")))
                    .collect::<Result<_, _>>()
                    .map(Field::List)
            } else {
                message(element, value, path)
            }
        }
        _ => {
            let alone = Value::Object(Map::from_iter([(field.name().to_owned(), value.clone())]));
            let advice = if element == Kind::String && !value.is_string() {
                "; write text in quotes"
            } else {
                ""
            };
            let parsed = DynamicMessage::deserialize(field.parent_message().clone(), alone);
            Ok(parsed
                .map_err(|cause| format!("{path}: {cause}{advice}"))?
                .get_field(field)
                .into_owned())
        }
    }
}

pub(super) fn object<'a>(value: &'a Value, path: &str) -> Result<&'a Map<String, Value>, String> {
    value.as_object().ok_or_else(|| {
        format!(
            "{}: it must be an object",
            if path.is_empty() {
                "the top level"
            } else {
                path
            }
        )
    })
}
