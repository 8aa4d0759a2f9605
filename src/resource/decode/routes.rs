//! `RouteConfiguration` (gRFCs A28, A36, A39).

use std::collections::HashMap;
use std::mem::take;

use super::filter::ConfigKind;
use super::{Decoder, Locate, Result, each, invalid, reject_if_set};
use crate::matcher::{Place, StringMatcher};
use crate::policy::{
    HeaderKey, Lookup, OverrideKeys, Overrides, QueryMatcher, QueryTest, RbacFilter, Route,
    RouteTable, VirtualHost, is_valid_domain,
};
use crate::resource::pb;
use crate::resource::pb::route::query_parameter_matcher::QueryParameterMatchSpecifier;
use crate::resource::pb::route::route::Action;
use crate::resource::pb::route::route_action::ClusterSpecifier;
use crate::resource::pb::route::route_match::PathSpecifier;

const VIRTUAL_HOSTS_TAG: u32 = 2;
const ROUTES_TAG: u32 = 3;
const FILTER_CONFIG: &str = "envoy.config.route.v3.FilterConfig";
const OVERRIDES: &str = "typed_per_filter_config";

enum Override {
    Rbac(RbacFilter),
    ClientOnly,
    Ignored,
}

impl Decoder<'_> {
    /// Also gives the configuration's name.
    pub(in crate::resource) fn route_table(
        &mut self,
        bytes: &[u8],
    ) -> Result<(String, RouteTable)> {
        let mut config = pb::route::RouteConfiguration::default();
        let [hosts] = self.merge_around(&mut config, bytes, [VIRTUAL_HOSTS_TAG])?;
        reject_if_set(&[
            ("vhds", config.vhds.is_some()),
            (
                "internal_only_headers",
                !config.internal_only_headers.is_empty(),
            ),
            ("route_specifiers", !config.route_specifiers.is_empty()),
        ])?;
        // gRFC A39 does not read this level.
        self.reject_guards(
            &config.typed_per_filter_config,
            "an RBAC override belongs on a virtual host or a route",
        )?;
        self.routes.spend(hosts.len()).at("virtual_hosts")?;
        let mut keys = OverrideKeys::default();
        let hosts = each("virtual_hosts", hosts, |bytes| {
            self.virtual_host(bytes, &mut keys)
        })?;
        let host_header = Some(&config.vhost_header).filter(|name| !name.is_empty());
        let lookup = Lookup {
            host_header: host_header.map(|name| HeaderKey::new(&name.to_ascii_lowercase()).into()),
            ignores_port: config.ignore_port_in_host_matching,
            ignores_path_parameters: config.ignore_path_parameters_in_path_matching,
        };
        Ok((config.name, RouteTable::new(hosts, keys, lookup)))
    }

    fn virtual_host(&mut self, bytes: &[u8], keys: &mut OverrideKeys) -> Result<VirtualHost> {
        let mut host = pb::route::VirtualHost::default();
        let [routes] = self.merge_around(&mut host, bytes, [ROUTES_TAG])?;
        self.routes.spend(routes.len()).at("routes")?;
        reject_if_set(&[
            ("require_tls", host.require_tls != 0),
            ("matcher", host.matcher.is_some()),
            ("route_specifiers", !host.route_specifiers.is_empty()),
        ])?;
        let domains = each("domains", host.domains, |mut domain| {
            if !is_valid_domain(&domain) {
                return invalid(format_args!(
                    "{domain:?} is empty, or has a * that is not alone in first or last place"
                ));
            }
            domain.make_ascii_lowercase();
            Ok(domain)
        })?;
        check_retries(host.retry_policy.as_ref()).at("retry_policy")?;
        let overrides = self.overrides(&host.typed_per_filter_config, keys)?;
        let (mut kept, mut widened_by) = (Vec::with_capacity(routes.len()), None);
        each("routes", routes, |bytes| {
            self.route(bytes, keys, &mut widened_by)
                .map(|route| kept.extend(route))
        })?;
        Ok(VirtualHost::new(host.name, domains, kept, overrides))
    }

    /// `None` for a route that A28 says to skip. `widened_by` is a match field that was ignored,
    /// in this route or an earlier one.
    fn route(
        &mut self,
        bytes: &[u8],
        keys: &mut OverrideKeys,
        widened_by: &mut Option<&str>,
    ) -> Result<Option<Route>> {
        let mut route = pb::route::Route::default();
        self.merge_around(&mut route, bytes, [])?;
        reject_if_set(&[("route_specifiers", !route.route_specifiers.is_empty())])?;
        let matcher = route.r#match.as_mut().at("match")?;
        let is_separated = matches!(
            matcher.path_specifier,
            Some(PathSpecifier::PathSeparatedPrefix(_))
        );
        let ignore_case = matcher.case_sensitive.is_some_and(|flag| !flag.value);
        let text = |place, text: String| StringMatcher::Text {
            place,
            text: text.into(),
            ignore_case,
        };
        let path = match matcher.path_specifier.take() {
            Some(PathSpecifier::Prefix(prefix)) => text(Place::Start, prefix),
            Some(PathSpecifier::PathSeparatedPrefix(prefix)) => {
                if prefix.is_empty() || prefix.ends_with('/') || prefix.contains(['?', '#']) {
                    return invalid("it must be a path with no slash at its end")
                        .at("match.path_separated_prefix");
                }
                text(Place::Start, prefix)
            }
            Some(PathSpecifier::Path(path)) => text(Place::Whole, path),
            Some(PathSpecifier::SafeRegex(regex)) => {
                self.regex(regex.regex).at("match.safe_regex")?
            }
            Some(PathSpecifier::ConnectMatcher(_)) => {
                return invalid("it is not supported").at("match.connect_matcher");
            }
            Some(PathSpecifier::PathMatchPolicy(_)) => {
                return invalid("it is not supported").at("match.path_match_policy");
            }
            None => {
                return invalid(
                    "one of prefix, path, path_separated_prefix and safe_regex must be set",
                )
                .at("match");
            }
        };
        let headers = each("match.headers", take(&mut matcher.headers), |header| {
            let mut header = self.header_matcher(header)?;
            if let HeaderKey::Binary(_) = header.key {
                header.key = HeaderKey::Absent;
            }
            Ok(header)
        })?;
        let query = each(
            "match.query_parameters",
            take(&mut matcher.query_parameters),
            |it| self.query_matcher(it),
        )?;
        let fraction = matcher
            .runtime_fraction
            .take()
            .map(millionths)
            .transpose()
            .at("match.runtime_fraction")?;
        if let Some(Action::Route(action)) = &route.action
            && !check_forwarding(action).at("route")?
        {
            return self
                .check_skipped(&route.typed_per_filter_config)
                .map(|()| None);
        }

        let overrides = self.overrides(&route.typed_per_filter_config, keys)?;
        let ignored = [
            ("tls_context", matcher.tls_context.is_some()),
            ("dynamic_metadata", !matcher.dynamic_metadata.is_empty()),
            ("filter_state", !matcher.filter_state.is_empty()),
            ("cookies", !matcher.cookies.is_empty()),
        ];
        *widened_by = ignored
            .iter()
            .find(|(_, is_set)| *is_set)
            .map(|(field, _)| *field)
            .or(*widened_by);
        // A widened route would apply its own override to other requests, or hide a later one.
        if let Some(field) = *widened_by
            && self.first_guard(&route.typed_per_filter_config).is_some()
        {
            return invalid(format_args!(
                "match.{field} of this or an earlier route is not supported, \
                 and ignoring it would change which requests this RBAC override applies to"
            ))
            .at(OVERRIDES);
        }
        let serves = matches!(route.action, Some(Action::NonForwardingAction(_)));
        Ok(Some(Route {
            name: route.name,
            path,
            is_separated,
            headers: headers.into(),
            query: query.into(),
            fraction,
            serves,
            overrides,
        }))
    }

    fn query_matcher(
        &mut self,
        parameter: pb::route::QueryParameterMatcher,
    ) -> Result<QueryMatcher> {
        if parameter.name.is_empty() {
            return invalid("it is empty").at("name");
        }
        let test = match parameter.query_parameter_match_specifier {
            None => QueryTest::Present(true),
            Some(QueryParameterMatchSpecifier::PresentMatch(is_present)) => {
                QueryTest::Present(is_present)
            }
            Some(QueryParameterMatchSpecifier::StringMatch(matcher)) => {
                QueryTest::Value(self.string_matcher(matcher).at("string_match")?)
            }
        };
        Ok(QueryMatcher {
            name: parameter.name,
            test,
        })
    }

    /// A skipped route's requests go to a later one, and so would escape its override.
    fn check_skipped(&self, configs: &HashMap<String, pb::Any>) -> Result<()> {
        self.reject_guards(
            configs,
            "gRFC A28 skips a route with this action, so its RBAC override would not apply",
        )
    }

    /// For overrides that are never read: an authorization policy must not vanish.
    fn reject_guards(&self, configs: &HashMap<String, pb::Any>, reason: &str) -> Result<()> {
        match self.first_guard(configs) {
            Some(name) => invalid(reason).at(format_args!("{OVERRIDES}[{name:?}]")),
            None => Ok(()),
        }
    }

    /// The name of the first override that can keep a caller out. One that cannot be read might.
    fn first_guard<'c>(&self, configs: &'c HashMap<String, pb::Any>) -> Option<&'c String> {
        let is_harmless = |any| {
            let classified = self
                .unwrap_override(any)
                .and_then(|(config, _)| self.classify(&config));
            classified.is_ok_and(|(kind, _)| !kind.guards())
        };
        let mut configs = sorted(configs).into_iter();
        configs
            .find(|(_, any)| !is_harmless(any))
            .map(|(name, _)| name)
    }

    fn overrides(
        &mut self,
        configs: &HashMap<String, pb::Any>,
        keys: &mut OverrideKeys,
    ) -> Result<Overrides> {
        if configs.is_empty() {
            return Ok(Overrides::default());
        }
        let mut overrides = Vec::new();
        for (name, any) in sorted(configs) {
            match self
                .filter_override(any)
                .at(format_args!("{OVERRIDES}[{name:?}]"))?
            {
                Override::Rbac(filter) => {
                    let unused = keys.rbac.len() as u32;
                    overrides.push((
                        *keys.rbac.entry(name.as_str().into()).or_insert(unused),
                        filter,
                    ));
                }
                Override::ClientOnly => _ = keys.client_only.insert(name.as_str().into()),
                Override::Ignored => {}
            }
        }
        overrides.sort_unstable_by_key(|entry| entry.0);
        Ok(Overrides(overrides.into()))
    }

    fn filter_override(&mut self, any: &pb::Any) -> Result<Override> {
        let (any, is_optional) = self.unwrap_override(any)?;
        match self.classify(&any)? {
            (ConfigKind::RbacOverride, _) => {
                let config: pb::rbac_filter::RbacPerRoute = self.decode(&any.value)?;
                Ok(Override::Rbac(
                    self.rbac_filter(config.rbac.unwrap_or_default())
                        .at("rbac")?,
                ))
            }
            (ConfigKind::Rbac | ConfigKind::Router, name) => {
                invalid(format_args!("{name} cannot be used as an override"))
            }
            (ConfigKind::ClientOnly, _) => Ok(Override::ClientOnly),
            (ConfigKind::Unknown, _) if is_optional => Ok(Override::Ignored),
            (ConfigKind::Unknown, name) => invalid(format_args!(
                "{name:?} is not supported, and is_optional is false"
            )),
        }
    }

    /// The config inside any `FilterConfig`, and whether it is optional.
    fn unwrap_override(&self, any: &pb::Any) -> Result<(pb::Any, bool)> {
        if pb::type_name(&any.type_url) != FILTER_CONFIG {
            return Ok((any.clone(), false));
        }
        let wrapper: pb::route::FilterConfig = self.decode(&any.value)?;
        Ok((wrapper.config.unwrap_or_default(), wrapper.is_optional))
    }
}

/// A map's order varies, and neither the compiled value nor the error may.
fn sorted(configs: &HashMap<String, pb::Any>) -> Vec<(&String, &pb::Any)> {
    let mut configs = Vec::from_iter(configs);
    configs.sort_unstable_by_key(|(name, _)| *name);
    configs
}

fn millionths(fraction: pb::core::RuntimeFractionalPercent) -> Result<u32> {
    let fraction = fraction.default_value.unwrap_or_default();
    let scale = match fraction.denominator {
        0 => 10_000,
        1 => 100,
        2 => 1,
        unknown => {
            return invalid(format_args!("unknown value {unknown}"))
                .at("default_value.denominator");
        }
    };
    Ok(fraction.numerator.saturating_mul(scale))
}

/// A client's checks, which A36 inherits. Says whether a client would keep the route.
fn check_forwarding(action: &pb::route::RouteAction) -> Result<bool> {
    match &action.cluster_specifier {
        None | Some(ClusterSpecifier::ClusterHeader(_)) => return Ok(false),
        Some(ClusterSpecifier::WeightedClusters(weighted)) => {
            let weights = weighted
                .clusters
                .iter()
                .filter_map(|cluster| cluster.weight);
            let total: u64 = weights.map(|weight| u64::from(weight.value)).sum();
            if total == 0 || total > u32::MAX.into() {
                return invalid(format_args!("the weights sum to {total}")).at("weighted_clusters");
            }
        }
        Some(_) => {}
    }
    check_retries(action.retry_policy.as_ref())
        .at("retry_policy")
        .map(|()| true)
}

fn check_retries(policy: Option<&pb::route::RetryPolicy>) -> Result<()> {
    let Some(policy) = policy else { return Ok(()) };
    if policy.num_retries.is_some_and(|count| count.value == 0) {
        return invalid("it must be at least 1").at("num_retries");
    }
    let is_positive = |interval: pb::known::Duration| (interval.seconds, interval.nanos) > (0, 0);
    match &policy.retry_back_off {
        Some(pause)
            if !(pause.base_interval.is_some_and(is_positive)
                && pause.max_interval.is_none_or(is_positive)) =>
        {
            invalid("its intervals must be positive").at("retry_back_off")
        }
        _ => Ok(()),
    }
}
