//! Why a resource is invalid, and where.

use std::fmt::{self, Display};

use crate::error::{Error, ErrorKind};
use crate::limits::Exceeded;

#[derive(Debug)]
pub(in crate::resource) struct Invalid {
    /// Innermost field first: each caller adds its own on the way out.
    path: Vec<String>,
    reason: String,
}

pub(super) fn invalid<T>(reason: impl Display) -> Result<T, Invalid> {
    Err(Invalid {
        path: Vec::new(),
        reason: reason.to_string(),
    })
}

/// Fails on the first of `fields` that is set.
#[inline]
pub(super) fn reject_if_set(fields: &[(&str, bool)]) -> Result<(), Invalid> {
    match fields.iter().find(|(_, is_set)| *is_set) {
        Some((field, _)) => {
            invalid("it is not supported, and ignoring it would be unsafe").at(field)
        }
        None => Ok(()),
    }
}

/// Converts each element of a repeated field.
pub(super) fn each<I: IntoIterator, T>(
    field: &str,
    items: I,
    mut convert: impl FnMut(I::Item) -> Result<T, Invalid>,
) -> Result<Vec<T>, Invalid> {
    let items = items.into_iter();
    let mut converted = Vec::with_capacity(items.size_hint().0);
    for (index, item) in items.enumerate() {
        let value = convert(item).at(format_args!("{field}[{index}]"))?;
        converted.push(value);
    }
    Ok(converted)
}

pub(super) trait Locate<T> {
    /// Says that a failure is inside `field`.
    fn at(self, field: impl Display) -> Result<T, Invalid>;
}

impl<T, E: Into<Invalid>> Locate<T> for Result<T, E> {
    fn at(self, field: impl Display) -> Result<T, Invalid> {
        self.map_err(|error| {
            let mut error = error.into();
            error.path.push(field.to_string());
            error
        })
    }
}

impl<T> Locate<T> for Option<T> {
    fn at(self, field: impl Display) -> Result<T, Invalid> {
        match self {
            Some(value) => Ok(value),
            None => invalid("it is missing").at(field),
        }
    }
}

impl From<String> for Invalid {
    fn from(reason: String) -> Self {
        Self {
            path: Vec::new(),
            reason,
        }
    }
}

impl From<Exceeded> for Invalid {
    fn from(exceeded: Exceeded) -> Self {
        exceeded.to_string().into()
    }
}

impl From<prost::DecodeError> for Invalid {
    fn from(error: prost::DecodeError) -> Self {
        error.to_string().into()
    }
}

impl Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, field) in self.path.iter().enumerate().rev() {
            let separator = if depth == 0 { ": " } else { "." };
            write!(f, "{field}{separator}")?;
        }
        f.write_str(&self.reason)
    }
}

impl From<Invalid> for Error {
    fn from(invalid: Invalid) -> Self {
        Self::new(ErrorKind::InvalidResource, invalid)
    }
}
