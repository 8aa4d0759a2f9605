//! `HttpConnectionManager` and its filters (gRFCs A36, A39, A41).

use std::sync::Arc;

use foldhash::HashSet;

use super::head::head_rules;
use super::{Decoder, Locate, Result, each, invalid, reject_if_set};
use crate::policy::{HttpSettings, RbacFilter, RouteSource};
use crate::resource::pb;
use crate::resource::pb::core::config_source::ConfigSourceSpecifier;
use crate::resource::pb::hcm::http_connection_manager::RouteSpecifier;
use crate::resource::pb::hcm::http_filter::ConfigType;

const ROUTE_CONFIG_TAG: u32 = 4;
const HTTP_FILTERS_TAG: u32 = 5;
const SCOPED_ROUTES_TAG: u32 = 31;
const CLIENT_ONLY: [&str; 4] = [
    "envoy.extensions.filters.http.fault.v3.HTTPFault",
    "envoy.extensions.filters.http.gcp_authn.v3.GcpAuthnFilterConfig",
    "envoy.extensions.filters.http.stateful_session.v3.StatefulSession",
    "envoy.extensions.filters.http.stateful_session.v3.StatefulSessionPerRoute",
];

/// What a filter's configuration is, going by its type alone.
pub(super) enum Config {
    Router,
    Rbac,
    RbacOverride,
    ClientOnly,
    Unknown,
}

#[derive(Clone)]
pub(super) enum Filter {
    Router,
    Rbac(Arc<RbacFilter>),
}

/// `None` for an optional filter that is not supported.
pub(super) type NamedFilter = (Arc<str>, Option<Filter>);

impl Decoder<'_> {
    pub(super) fn http_settings(&mut self, bytes: &[u8]) -> Result<HttpSettings> {
        let mut manager = pb::hcm::HttpConnectionManager::default();
        let [mut inline, filters, scoped] = self.merge_around(
            &mut manager,
            bytes,
            [ROUTE_CONFIG_TAG, HTTP_FILTERS_TAG, SCOPED_ROUTES_TAG],
        )?;
        reject_if_set(&[
            // Left undecoded, since they can hold routes that would not be taken one at a time.
            ("scoped_routes", !scoped.is_empty()),
            ("xff_num_trusted_hops", manager.xff_num_trusted_hops != 0),
            (
                "original_ip_detection_extensions",
                !manager.original_ip_detection_extensions.is_empty(),
            ),
        ])?;
        let head = head_rules(&manager)?;
        let routes = match (manager.route_specifier, inline.next(), inline.next()) {
            (None, Some(inline), None) => {
                RouteSource::Inline(self.shared_table(inline).at("route_config")?)
            }
            (Some(RouteSpecifier::Rds(rds)), None, _) => RouteSource::Rds(rds_name(rds).at("rds")?),
            _ => return invalid("exactly one of route_config and rds must be set"),
        };

        let filters = each("http_filters", filters, |bytes| self.shared_filter(bytes))?;
        let mut names = HashSet::default();
        each("http_filters", &filters, |(name, _)| {
            if name.is_empty() || (filters.len() > 1 && !names.insert(name)) {
                return invalid(format_args!("{name:?} is empty or repeated")).at("name");
            }
            Ok(())
        })?;
        let mut filters = filters
            .into_iter()
            .filter_map(|(name, filter)| Some((name, filter?)));
        let Some((router_name, Filter::Router)) = filters.next_back() else {
            return invalid("the last filter must be the router").at("http_filters");
        };
        let filters = filters.map(|(name, filter)| match filter {
            Filter::Rbac(rbac) => Ok((name, rbac)),
            Filter::Router => {
                invalid(format_args!("the router {name:?} is not in last place")).at("http_filters")
            }
        });
        Ok(HttpSettings {
            filters: filters.collect::<Result<_>>()?,
            router_name,
            routes,
            head,
        })
    }

    pub(super) fn named_filter(&mut self, bytes: &[u8]) -> Result<NamedFilter> {
        let filter: pb::hcm::HttpFilter = self.decode(bytes)?;
        let is_discovered = matches!(filter.config_type, Some(ConfigType::ConfigDiscovery(_)));
        reject_if_set(&[("config_discovery", is_discovered && !filter.is_optional)])?;
        Ok((
            filter.name.as_str().into(),
            self.http_filter(&filter).at("typed_config")?,
        ))
    }

    fn http_filter(&mut self, filter: &pb::hcm::HttpFilter) -> Result<Option<Filter>> {
        let Some(ConfigType::TypedConfig(any)) = &filter.config_type else {
            return if filter.is_optional {
                Ok(None)
            } else {
                invalid("it is missing")
            };
        };
        match self.classify(any)? {
            (Config::Router, _) => self.decode::<()>(&any.value).map(|()| Some(Filter::Router)),
            (Config::Rbac, _) => Ok(Some(Filter::Rbac(
                self.rbac_filter(self.decode(&any.value)?)?.into(),
            ))),
            (Config::RbacOverride, name) => {
                invalid(format_args!("{name} is an override, not a filter's config"))
            }
            (Config::ClientOnly | Config::Unknown, _) if filter.is_optional => Ok(None),
            (Config::ClientOnly, name) => invalid(format_args!(
                "{name} is for clients, and is_optional is false"
            )),
            (Config::Unknown, name) => invalid(format_args!(
                "{name:?} is not supported, and is_optional is false"
            )),
        }
    }

    /// Also gives the type's name, which for a `TypedStruct` is the inner one.
    pub(super) fn classify(&self, any: &pb::Any) -> Result<(Config, String)> {
        let outer = pb::type_name(&any.type_url);
        let is_struct = pb::TYPED_STRUCTS.contains(&outer);
        let name = match is_struct {
            true => pb::type_name(&self.decode::<pb::TypedStruct>(&any.value)?.type_url).to_owned(),
            false => outer.to_owned(),
        };
        let config = match name.as_str() {
            pb::ROUTER | pb::RBAC | pb::RBAC_OVERRIDE if is_struct => {
                return invalid(format_args!("{name} cannot be given as a TypedStruct"));
            }
            pb::ROUTER => Config::Router,
            pb::RBAC => Config::Rbac,
            pb::RBAC_OVERRIDE => Config::RbacOverride,
            name if CLIENT_ONLY.contains(&name) => Config::ClientOnly,
            _ => Config::Unknown,
        };
        Ok((config, name))
    }
}

fn rds_name(rds: pb::hcm::Rds) -> Result<Arc<str>> {
    let other_source =
        |field| invalid(format_args!("it must be ads or self, not {field}")).at("config_source");
    match rds
        .config_source
        .and_then(|source| source.config_source_specifier)
    {
        Some(ConfigSourceSpecifier::Ads(_) | ConfigSourceSpecifier::Self_(_)) => {}
        Some(ConfigSourceSpecifier::ApiConfigSource(_)) => {
            return other_source("api_config_source");
        }
        Some(ConfigSourceSpecifier::Path(_)) => return other_source("path"),
        Some(ConfigSourceSpecifier::PathConfigSource(_)) => {
            return other_source("path_config_source");
        }
        None => {
            return invalid("it is missing or empty, and must be ads or self").at("config_source");
        }
    }
    if rds.route_config_name.is_empty() {
        return invalid("it is empty").at("route_config_name");
    }
    Ok(rds.route_config_name.into())
}
