//! HTTP filters, and which kind a `typed_config` is (gRFC A39). Each filter's own rules have a
//! file.

mod rbac;

use std::sync::Arc;

use super::{Decoder, Locate, Result, invalid, reject_if_set};
use crate::policy::Filter;
use crate::resource::pb;
use crate::resource::pb::hcm::http_filter::ConfigType;

const CLIENT_ONLY: [&str; 4] = [
    "envoy.extensions.filters.http.fault.v3.HTTPFault",
    "envoy.extensions.filters.http.gcp_authn.v3.GcpAuthnFilterConfig",
    "envoy.extensions.filters.http.stateful_session.v3.StatefulSession",
    "envoy.extensions.filters.http.stateful_session.v3.StatefulSessionPerRoute",
];

/// What a filter's configuration is, going by its type alone.
#[derive(Clone, Copy)]
pub(super) enum ConfigKind {
    Router,
    Rbac,
    RbacOverride,
    ClientOnly,
    Unknown,
}

/// An entry of `http_filters`.
#[derive(Clone)]
pub(super) struct FilterEntry {
    pub(super) name: Arc<str>,
    pub(super) role: FilterRole,
}

#[derive(Clone)]
pub(super) enum FilterRole {
    Filter(Filter),
    Router,
    /// It is optional, and not supported.
    Dropped,
}

impl ConfigKind {
    /// Whether it can keep a caller out, and so must never be dropped or widened.
    pub(super) fn guards(self) -> bool {
        match self {
            Self::Rbac | Self::RbacOverride => true,
            Self::Router | Self::ClientOnly | Self::Unknown => false,
        }
    }
}

impl Decoder<'_> {
    pub(super) fn filter_entry(&mut self, bytes: &[u8]) -> Result<FilterEntry> {
        let filter: pb::hcm::HttpFilter = self.decode(bytes)?;
        let is_discovered = matches!(filter.config_type, Some(ConfigType::ConfigDiscovery(_)));
        reject_if_set(&[("config_discovery", is_discovered && !filter.is_optional)])?;
        Ok(FilterEntry {
            name: filter.name.as_str().into(),
            role: self.filter_role(&filter).at("typed_config")?,
        })
    }

    fn filter_role(&mut self, filter: &pb::hcm::HttpFilter) -> Result<FilterRole> {
        let any = match &filter.config_type {
            Some(ConfigType::TypedConfig(any)) => any,
            _ if filter.is_optional => return Ok(FilterRole::Dropped),
            _ => return invalid("it is missing"),
        };
        let (kind, name) = self.classify(any)?;
        match kind {
            ConfigKind::Router => {
                // None of its fields is read, but it must be protobuf.
                self.decode::<()>(&any.value)?;
                Ok(FilterRole::Router)
            }
            ConfigKind::Rbac => {
                let rbac = self.rbac_filter(self.decode(&any.value)?)?;
                Ok(FilterRole::Filter(Filter::Rbac(rbac.into())))
            }
            ConfigKind::RbacOverride => {
                invalid(format_args!("{name} is an override, not a filter's config"))
            }
            ConfigKind::ClientOnly | ConfigKind::Unknown if filter.is_optional => {
                Ok(FilterRole::Dropped)
            }
            ConfigKind::ClientOnly => invalid(format_args!(
                "{name} is for clients, and is_optional is false"
            )),
            ConfigKind::Unknown => invalid(format_args!(
                "{name:?} is not supported, and is_optional is false"
            )),
        }
    }

    /// Also gives the type's name, which for a `TypedStruct` is the inner one.
    pub(super) fn classify(&self, any: &pb::Any) -> Result<(ConfigKind, String)> {
        let outer = pb::type_name(&any.type_url);
        let is_struct = pb::TYPED_STRUCTS.contains(&outer);
        let name = if is_struct {
            let inner: pb::TypedStruct = self.decode(&any.value)?;
            pb::type_name(&inner.type_url).to_owned()
        } else {
            outer.to_owned()
        };
        let kind = match name.as_str() {
            pb::ROUTER => ConfigKind::Router,
            pb::RBAC => ConfigKind::Rbac,
            pb::RBAC_OVERRIDE => ConfigKind::RbacOverride,
            name if CLIENT_ONLY.contains(&name) => ConfigKind::ClientOnly,
            _ => ConfigKind::Unknown,
        };
        // Its fields would not be read, and an empty filter admits everyone.
        if is_struct && (kind.guards() || matches!(kind, ConfigKind::Router)) {
            return invalid(format_args!("{name} cannot be given as a TypedStruct"));
        }
        Ok((kind, name))
    }
}
