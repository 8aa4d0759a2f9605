//! Envoy's protobuf in; immutable, validated values or the text of a NACK out.

// Control planes still send fields that Envoy has deprecated.
#[allow(deprecated)]
mod decode;
mod model;
pub(crate) mod pb;
mod raw;
mod validator;
mod warnings;

pub(crate) use self::model::Inspection;
pub use self::model::{FilterChain, Listener, NoMatch, RouteConfiguration};
pub use self::raw::Resource;
pub use self::validator::{Validator, ValidatorBuilder};
