//! A resource of any type, as the control plane encoded it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::pb;
use crate::error::{Error, ErrorKind};

/// An xDS resource that has not been decoded. Cloning is cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Resource(Arc<Parts>);

#[derive(PartialEq, Eq)]
struct Parts {
    type_url: String,
    name: String,
    bytes: Bytes,
}

/// Every xDS resource type has its name in field 1.
#[derive(Message)]
struct Named {
    #[prost(string, tag = "1")]
    name: String,
}

/// The parts of `envoy.service.discovery.v3.Resource` that matter, without its unbounded lists.
#[derive(Message)]
struct Wrapper {
    #[prost(message, optional, tag = "2")]
    resource: Option<pb::Any>,
    #[prost(string, tag = "3")]
    name: String,
    #[prost(message, optional, tag = "8")]
    resource_name: Option<Named>,
}

impl Resource {
    /// The type URL of a Listener.
    pub const LISTENER: &str = "type.googleapis.com/envoy.config.listener.v3.Listener";
    /// The type URL of a RouteConfiguration.
    pub const ROUTES: &str = "type.googleapis.com/envoy.config.route.v3.RouteConfiguration";

    /// A resource with the given protobuf encoding. Nothing is checked.
    pub fn new(type_url: impl Into<String>, name: impl Into<String>, bytes: Vec<u8>) -> Self {
        Self(Arc::new(Parts {
            type_url: type_url.into(),
            name: name.into(),
            bytes: bytes.into(),
        }))
    }

    /// Reads the two fields of a `google.protobuf.Any`. Unwraps
    /// `envoy.service.discovery.v3.Resource` if need be, and finds the name.
    pub fn from_any(type_url: impl Into<String>, value: Vec<u8>) -> Result<Self, Error> {
        Self::from_shared_any(type_url.into(), value.into())
    }

    pub(crate) fn from_shared_any(mut type_url: String, mut bytes: Bytes) -> Result<Self, Error> {
        let mut name = String::new();
        if pb::type_name(&type_url) == pb::WRAPPER {
            let wrapper = Wrapper::decode(bytes).map_err(|e| unreadable(&e))?;
            let any = wrapper
                .resource
                .ok_or_else(|| unreadable(&"the Resource wrapper is empty"))?;
            type_url = any.type_url;
            bytes = any.value.into();
            name = wrapper.resource_name.map_or(wrapper.name, |name| name.name);
        }
        if name.is_empty() {
            name = name_inside(&bytes)?;
        }
        Ok(Self(Arc::new(Parts {
            type_url,
            name,
            bytes,
        })))
    }

    /// The type URL, such as [`Resource::LISTENER`].
    pub fn type_url(&self) -> &str {
        &self.0.type_url
    }

    /// The name that watchers ask for.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The protobuf encoding.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// What ADS would reject before looking inside: a type that is no resource, or no name.
    #[cfg(feature = "file")]
    pub(crate) fn check_identity(&self) -> Result<(), Error> {
        const OTHER_TYPES: [&str; 6] = [
            "envoy.config.cluster.v3.Cluster",
            "envoy.config.core.v3.TypedExtensionConfig",
            "envoy.config.endpoint.v3.ClusterLoadAssignment",
            "envoy.config.route.v3.ScopedRouteConfiguration",
            "envoy.extensions.transport_sockets.tls.v3.Secret",
            "envoy.service.runtime.v3.Runtime",
        ];
        let cause = match pb::type_name(self.type_url()) {
            pb::LISTENER | pb::ROUTES if self.name().is_empty() => "it has no name".into(),
            name if [pb::LISTENER, pb::ROUTES].contains(&name) || OTHER_TYPES.contains(&name) => {
                return Ok(());
            }
            name => format!("{name:?} is not an xDS resource type"),
        };
        Err(Error::new(ErrorKind::InvalidResource, cause))
    }

    pub(crate) fn to_any(&self) -> pb::Any {
        pb::Any {
            type_url: self.type_url().into(),
            value: self.bytes().into(),
        }
    }
}

fn name_inside(bytes: &[u8]) -> Result<String, Error> {
    let mut named = Named::default();
    let decoded = named.merge(bytes);
    // A name that was read before the damage still says whose resource is invalid.
    if !named.name.is_empty() {
        return Ok(named.name);
    }
    match decoded {
        Ok(()) => Err(unreadable(&"it has no name")),
        Err(error) => Err(unreadable(&error)),
    }
}

fn unreadable(cause: &dyn fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidResource, cause)
}

impl fmt::Debug for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resource")
            .field("type_url", &self.type_url())
            .field("name", &self.name())
            .finish_non_exhaustive()
    }
}
