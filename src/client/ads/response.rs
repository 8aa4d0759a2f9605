//! Validates a `DiscoveryResponse`. This is the slow part, and it runs with no lock held.

use std::collections::BTreeMap;
use std::time::SystemTime;

use bytes::Bytes;

use super::cache::{Cached, Value};
use crate::bootstrap::canonical_name;
use crate::resource::pb;
use crate::{Error, ErrorKind, Resource, Validator, text};

/// Control planes log the NACK, and may refuse a large request.
const MAX_NACK_BYTES: usize = 64 << 10;
/// A smaller response may lie in a buffer that was made for a far larger one.
const MIN_SLICE_BYTES: usize = 1 << 20;

pub(super) struct Response {
    pub(super) type_url: String,
    pub(super) version: String,
    pub(super) nonce: String,
    /// Only the names that were asked for.
    pub(super) outcomes: BTreeMap<String, Outcome>,
    /// What is wrong with the entries that have no usable name.
    pub(super) nameless: Vec<String>,
}

pub(super) enum Outcome {
    Valid(Cached),
    Invalid(Error),
    /// An entry of `resource_errors`.
    Reported(tonic::Code, String),
}

impl Response {
    /// `lookup` takes a type URL and a name. It gives `None` if nobody asked for the resource, and
    /// otherwise what is cached.
    pub(super) fn validate(
        bytes: &Bytes,
        validator: &Validator,
        lookup: impl Fn(&str, &str) -> Option<Option<Cached>>,
    ) -> Result<Self, Error> {
        let (message, resources) = validator.response(bytes)?;
        let (type_url, version) = (message.type_url, message.version_info);
        let (mut outcomes, mut nameless) = (BTreeMap::new(), Vec::new());
        let mut record = |name: String, outcome: &dyn Fn(Option<Cached>) -> Outcome| {
            let Some(cached) = lookup(&type_url, &name) else { return };
            let outcome = match outcomes.contains_key(&name) {
                true => Outcome::Invalid(Error::new(ErrorKind::InvalidResource, "it is in the response twice")),
                false => outcome(cached),
            };
            outcomes.insert(name, outcome);
        };

        for (index, (its_type, encoding)) in resources.into_iter().enumerate() {
            // A slice saves a copy, but keeps the whole buffer alive for as long as the resource is cached.
            let fills_buffer = encoding.len() >= MIN_SLICE_BYTES.max(bytes.len() / 2);
            let encoding = if fills_buffer { bytes.slice_ref(encoding) } else { Bytes::copy_from_slice(encoding) };
            match Resource::from_shared_any(its_type.into(), encoding) {
                Ok(resource) if pb::type_name(resource.type_url()) == pb::type_name(&type_url) => {
                    record(canonical_name(resource.name()), &|cached| match value_of(&resource, cached, validator) {
                        Ok(value) => {
                            let (resource, version) = (resource.clone(), version.clone());
                            Outcome::Valid(Cached { resource, value, version, received: SystemTime::now() })
                        }
                        Err(error) => Outcome::Invalid(error),
                    });
                }
                Ok(other) => nameless.push(format!("resources[{index}]: its type is {:?}", other.type_url())),
                Err(error) => nameless.push(format!("resources[{index}]: {error}")),
            }
        }
        for (index, entry) in message.resource_errors.into_iter().enumerate() {
            let (name, status) = (entry.resource_name.unwrap_or_default().name, entry.error_detail.unwrap_or_default());
            if name.is_empty() || status.code == 0 {
                nameless.push(format!("resource_errors[{index}]: it needs a name and a status other than OK"));
            } else {
                record(canonical_name(&name), &|_| Outcome::Reported(status.code.into(), status.message.clone()));
            }
        }
        Ok(Self { type_url, version, nonce: message.nonce, outcomes, nameless })
    }

    /// The text of the NACK, or `None` for an ACK.
    pub(super) fn nack(&self) -> Option<String> {
        let named = self.outcomes.iter().filter_map(|(name, outcome)| match outcome {
            Outcome::Invalid(error) => Some(format!("{name:?}: {error}")),
            _ => None,
        });
        let mut faults = named.chain(self.nameless.iter().cloned()).map(|fault| text::one_line(&fault));
        let mut nack = faults.next()?;
        while let Some(fault) = faults.next() {
            if nack.len() > MAX_NACK_BYTES {
                return Some(format!("{nack}; and {} more", 1 + faults.count()));
            }
            nack += &format!("; {fault}");
        }
        Some(nack)
    }
}

/// An unchanged resource keeps its old value, so that listeners see at a glance that it is the same.
fn value_of(resource: &Resource, cached: Option<Cached>, validator: &Validator) -> Result<Value, Error> {
    if let Some(cached) = cached.as_ref().filter(|cached| cached.resource.bytes() == resource.bytes()) {
        return Ok(cached.value.clone());
    }
    let earlier = match &cached {
        Some(Cached { value: Value::Listener(earlier), .. }) => Some(earlier),
        _ => None,
    };
    let value = match pb::type_name(resource.type_url()) {
        pb::LISTENER => Value::Listener(validator.next_listener(resource.bytes(), earlier)?),
        pb::ROUTES => Value::Routes(validator.routes(resource.bytes())?),
        _ => validator.other(resource).map(|()| Value::Other)?,
    };
    // Maps have no order, so different bytes can still mean the same.
    Ok(cached.map(|cached| cached.value).filter(|old| *old == value).unwrap_or(value))
}
