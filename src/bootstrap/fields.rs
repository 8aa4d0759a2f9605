//! Walks the bootstrap's JSON, keeping the path for error messages.

use std::fmt::Display;

use serde_json::{Map, Value};

/// A value and where it is. An absent field is `null`.
pub(super) struct Field<'a> {
    path: String,
    value: &'a Value,
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self {
            path: String::new(),
            value,
        }
    }

    /// The member called `name`, in snake_case or camelCase.
    pub(super) fn get(&self, name: &str) -> Result<Self, String> {
        let mut words = name.split('_');
        let mut camel = words.next().unwrap_or_default().to_owned();
        for word in words {
            camel += &(word[..1].to_ascii_uppercase() + &word[1..]);
        }
        let object = self.object()?;
        let member = |key: &str| object?.get(key).filter(|value| !value.is_null());
        let path = if self.path.is_empty() {
            name.to_owned()
        } else {
            format!("{}.{name}", self.path)
        };
        match (member(name), member(&camel)) {
            (Some(_), Some(_)) if camel != name => {
                Err(format!("{path}: it is also given as {camel}"))
            }
            (snake, camel) => Ok(Self {
                path,
                value: snake.or(camel).unwrap_or(&Value::Null),
            }),
        }
    }

    pub(super) fn object(&self) -> Result<Option<&'a Map<String, Value>>, String> {
        self.typed("an object", Value::as_object)
    }

    pub(super) fn entries(&self) -> Result<Vec<(&'a str, Self)>, String> {
        let entries = self.object()?.into_iter().flatten();
        Ok(entries
            .map(|(key, value)| {
                (
                    key.as_str(),
                    Self {
                        path: format!("{}[{key:?}]", self.path),
                        value,
                    },
                )
            })
            .collect())
    }

    pub(super) fn items(&self) -> Result<Vec<Self>, String> {
        let items = self
            .typed("a list", Value::as_array)?
            .into_iter()
            .flatten()
            .enumerate();
        Ok(items
            .map(|(index, value)| Self {
                path: format!("{}[{index}]", self.path),
                value,
            })
            .collect())
    }

    /// An empty string counts as absent.
    pub(super) fn text(&self) -> Result<Option<&'a str>, String> {
        Ok(self
            .typed("a string", Value::as_str)?
            .filter(|text| !text.is_empty()))
    }

    pub(super) fn required_text(&self) -> Result<&'a str, String> {
        self.text()?
            .ok_or_else(|| self.fault("it is missing or empty"))
    }

    pub(super) fn fault(&self, reason: impl Display) -> String {
        let path = if self.path.is_empty() {
            "the top level"
        } else {
            &self.path
        };
        format!("{path}: {reason}")
    }

    fn typed<T>(
        &self,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, String> {
        match read(self.value) {
            None if !self.value.is_null() => Err(self.fault(format_args!("it must be {expected}"))),
            value => Ok(value),
        }
    }
}
