//! Validates a `DiscoveryResponse`. This is the slow part, and it runs with no lock held.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;

use super::cache::{Cached, Known, Rejected, Value};
use crate::bootstrap::canonical_name;
use crate::error::{Error, ErrorKind};
use crate::resource::{Resource, Validator, pb};
use crate::util::text;

/// Control planes log the NACK, and may refuse a large request.
const MAX_NACK_BYTES: usize = 64 << 10;
/// A smaller response may lie in a buffer that was made for a far larger one.
const MIN_SLICE_BYTES: usize = 1 << 20;
/// How long a rejection stands for the same bytes. Not for ever: the application's checks may change
/// their minds, and other resources may make room for its regexes.
const REJECTION_LIFETIME: Duration = Duration::from_secs(60);
/// The inbound Listener that Istio makes for an Envoy sidecar.
const SIDECAR_LISTENER: &str = "virtualInbound";

pub(super) struct Response {
    pub(super) type_url: String,
    pub(super) version: String,
    pub(super) nonce: String,
    /// Only the names that were asked for.
    pub(super) outcomes: BTreeMap<String, Outcome>,
    /// What is wrong with the entries that have no usable name.
    pub(super) nameless: Vec<String>,
    /// Whether it has an Istio sidecar's Listener, and none that was asked for.
    pub(super) is_for_sidecar: bool,
}

pub(super) enum Outcome {
    Valid(Cached),
    /// With the encoding, if that is what is at fault.
    Invalid(Error, Option<Rejected>),
    /// An entry of `resource_errors`.
    Reported(tonic::Code, String),
}

impl Response {
    /// `lookup` takes a type URL and a name. It gives `None` if nobody asked for the resource, and
    /// otherwise what is known of it.
    pub(super) fn validate(
        bytes: &Bytes,
        validator: &Validator,
        lookup: impl Fn(&str, &str) -> Option<Known>,
    ) -> Result<Self, Error> {
        let (message, resources) = validator.response(bytes)?;
        let (type_url, version) = (message.type_url, message.version_info);
        let (mut outcomes, mut nameless) = (BTreeMap::new(), Vec::new());
        let mut has_sidecar_listener = false;
        let mut record = |name: String, outcome: &dyn Fn(Known) -> Outcome| {
            has_sidecar_listener |= name == SIDECAR_LISTENER;
            let Some(known) = lookup(&type_url, &name) else {
                return;
            };
            let name = known.name.clone();
            let outcome = match outcomes.contains_key(&name) {
                true => Outcome::Invalid(
                    Error::new(ErrorKind::InvalidResource, "it is in the response twice"),
                    None,
                ),
                false => outcome(known),
            };
            outcomes.insert(name, outcome);
        };

        for (index, (its_type, encoding)) in resources.into_iter().enumerate() {
            // A slice saves a copy, but keeps the whole buffer alive for as long as the resource is cached.
            let fills_buffer = encoding.len() >= MIN_SLICE_BYTES.max(bytes.len() / 2);
            let encoding = if fills_buffer {
                bytes.slice_ref(encoding)
            } else {
                Bytes::copy_from_slice(encoding)
            };
            match Resource::from_shared_any(its_type.into(), encoding) {
                Ok(resource) if pb::type_name(resource.type_url()) == pb::type_name(&type_url) => {
                    record(canonical_name(resource.name()), &|known| {
                        judge(&resource, &version, known, validator)
                    });
                }
                Ok(other) => nameless.push(format!(
                    "resources[{index}]: its type is {:?}",
                    other.type_url()
                )),
                Err(error) => nameless.push(format!("resources[{index}]: {error}")),
            }
        }
        for (index, entry) in message.resource_errors.into_iter().enumerate() {
            let (name, status) = (
                entry.resource_name.unwrap_or_default().name,
                entry.error_detail.unwrap_or_default(),
            );
            if name.is_empty() || status.code == 0 {
                nameless.push(format!(
                    "resource_errors[{index}]: it needs a name and a status other than OK"
                ));
            } else {
                record(canonical_name(&name), &|_| {
                    Outcome::Reported(status.code.into(), status.message.clone())
                });
            }
        }
        let is_for_sidecar = has_sidecar_listener && outcomes.is_empty();
        Ok(Self {
            type_url,
            version,
            nonce: message.nonce,
            outcomes,
            nameless,
            is_for_sidecar,
        })
    }

    /// The text of the NACK, or `None` for an ACK.
    pub(super) fn nack(&self) -> Option<String> {
        let named = self
            .outcomes
            .iter()
            .filter_map(|(name, outcome)| match outcome {
                Outcome::Invalid(error, _) => Some(format!("{name:?}: {error}")),
                _ => None,
            });
        let mut faults = named
            .chain(self.nameless.iter().cloned())
            .map(|fault| text::one_line(&fault));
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

fn judge(resource: &Resource, version: &str, known: Known, validator: &Validator) -> Outcome {
    let stands = |rejected: &Rejected| {
        rejected.judged.elapsed() < REJECTION_LIFETIME && rejected.resource == *resource
    };
    if let Some(rejected) = known.rejected.filter(stands) {
        return Outcome::Invalid(rejected.error.clone(), Some(rejected));
    }
    let verdict = value_of(resource, known.cached, validator);
    let resource = resource.clone();
    match verdict {
        Ok(value) => Outcome::Valid(Cached {
            resource,
            value,
            version: version.into(),
            received: SystemTime::now(),
        }),
        Err(error) => Outcome::Invalid(
            error.clone(),
            Some(Rejected {
                resource,
                error,
                judged: Instant::now(),
            }),
        ),
    }
}

/// An unchanged resource keeps its old value, so that listeners see at a glance that it is the same.
fn value_of(
    resource: &Resource,
    cached: Option<Cached>,
    validator: &Validator,
) -> Result<Value, Error> {
    if let Some(cached) = cached
        .as_ref()
        .filter(|cached| cached.resource.bytes() == resource.bytes())
    {
        return Ok(cached.value.clone());
    }
    let earlier = match &cached {
        Some(Cached {
            value: Value::Listener(earlier),
            ..
        }) => Some(earlier),
        _ => None,
    };
    let value = match pb::type_name(resource.type_url()) {
        pb::LISTENER => Value::Listener(validator.next_listener(resource.bytes(), earlier)?),
        pb::ROUTES => Value::Routes(validator.routes(resource.bytes())?),
        _ => validator.other(resource).map(|()| Value::Other)?,
    };
    // Maps have no order, so different bytes can still mean the same.
    Ok(cached
        .map(|cached| cached.value)
        .filter(|old| *old == value)
        .unwrap_or(value))
}
