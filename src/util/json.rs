//! JSON that refuses a repeated key, where `serde_json` would silently keep the last.

use std::fmt;

use serde::de::{self, Deserialize, DeserializeOwned, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::limits::{Budget, Limit, Limits};

pub(crate) fn parse(text: &str) -> Result<Value, String> {
    check_size(text, Limits::default().budget(Limit::JsonValues))?;
    parse_unchecked(text)
}

/// Three bytes of text can take hundreds in memory, so the values are counted before any is built.
pub(crate) fn check_size(text: &str, mut values: Budget) -> Result<(), String> {
    let count = text
        .bytes()
        .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
        .count();
    values.spend(count).map_err(|exceeded| exceeded.to_string())
}

/// For a text that [`check_size`] has passed.
pub(crate) fn parse_unchecked(text: &str) -> Result<Value, String> {
    const BYTE_ORDER_MARK: char = '\u{feff}';
    match serde_json::from_str(text.trim_start_matches(BYTE_ORDER_MARK)) {
        Ok(Strict(value)) => Ok(value),
        Err(error) => Err(format!("invalid JSON: {error}")),
    }
}

/// Converts to a typed value. An error starts with the path of the field at fault.
pub(crate) fn convert<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    serde_path_to_error::deserialize(value).map_err(|error| error.to_string())
}

/// A value in which no object repeats a key.
pub(crate) struct Strict(pub(crate) Value);

impl<'de> Deserialize<'de> for Strict {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictVisitor).map(Self)
    }
}

struct StrictVisitor;

macro_rules! scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for StrictVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(Strict(item)) = items.next_element()? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            if object.contains_key(&key) {
                return Err(de::Error::custom(format_args!(
                    "the key {key:?} appears twice"
                )));
            }
            let Strict(value) = entries.next_value::<Strict>()?;
            object.insert(key, value);
        }
        Ok(object.into())
    }
}
