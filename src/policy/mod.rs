//! The decision for one request: virtual host, route, RBAC filters, action (gRFCs A36, A39, A41).

mod audit;
mod bits;
mod head;
mod index;
mod query;
mod rbac;
mod rejection;
mod request;
mod routes;
mod rule;

use std::sync::Arc;

pub(crate) use self::audit::{Audit, StdoutLogger};
pub use self::audit::{AuditEvent, AuditLogger};
pub(crate) use self::head::{
    AuthorityRules, CertificateDetails, ClientCertRule, EscapedSlashes, Head, HeadRules, PathRules,
    Protocol, StripPort, Underscores, has_grpc_form, with_path,
};
pub(crate) use self::query::{QueryMatcher, QueryTest};
pub(crate) use self::rbac::{Caller, Rbac, RbacFilter, RbacPolicy};
pub(crate) use self::rejection::Rejection;
pub(crate) use self::request::{HeaderKey, HeaderMatcher, Request};
pub(crate) use self::routes::{
    Lookup, OverrideKeys, Overrides, Route, RouteTable, VirtualHost, is_valid_domain,
};
pub(crate) use self::rule::Rule;
use crate::error::{Error, ErrorKind};
use crate::peer::Peer;

/// A chain's `HttpConnectionManager`.
#[derive(Debug, PartialEq)]
pub(crate) struct HttpSettings {
    /// In order, without the router.
    pub(crate) filters: Box<[(Arc<str>, Arc<RbacFilter>)]>,
    pub(crate) router_name: Arc<str>,
    pub(crate) routes: RouteSource,
    pub(crate) head: HeadRules,
}

#[derive(Debug, PartialEq)]
pub(crate) enum RouteSource {
    Inline(Arc<RouteTable>),
    Rds(Arc<str>),
}

/// A chain's filters, bound to the route table in force.
#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) settings: Arc<HttpSettings>,
    pub(crate) table: Result<Arc<RouteTable>, Error>,
    /// For each filter, the key of its overrides in the table. Empty if the table has none.
    override_keys: Box<[Option<u32>]>,
}

/// One set of RBAC rules' answer to one request.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(feature = "cli"),
    expect(dead_code, reason = "only `explain` asks what was judged")
)]
pub(crate) struct Verdict<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) peer: &'a Peer,
    pub(crate) filter: &'a Arc<str>,
    pub(crate) rules: &'a Rbac,
    pub(crate) shadow: bool,
    pub(crate) matched: Option<&'a Arc<str>>,
    pub(crate) allowed: bool,
}

/// Is told of each stage of a decision.
pub(crate) trait Observer {
    fn host(&mut self, _host: &VirtualHost) {}
    fn route(&mut self, _index: usize, _route: &Route) {}
    fn verdict(&mut self, _verdict: Verdict<'_>) {}
}

impl Observer for () {}

impl Policy {
    pub(crate) fn new(settings: Arc<HttpSettings>, table: Result<Arc<RouteTable>, Error>) -> Self {
        let table = table.and_then(|table| settings.check_overrides(&table).map(|()| table));
        let override_keys = match &table {
            Ok(table) if !table.keys.rbac.is_empty() => settings
                .filters
                .iter()
                .map(|(name, _)| table.keys.rbac.get(&**name).copied())
                .collect(),
            _ => Box::default(),
        };
        Self {
            settings,
            table,
            override_keys,
        }
    }

    pub(crate) fn decide(
        &self,
        request: &Request<'_>,
        caller: &Caller,
        observer: &mut impl Observer,
    ) -> Result<(), Rejection> {
        let table = self.table.as_ref().map_err(|_| Rejection::RoutesUnusable)?;
        let host = table.host(request).ok_or(Rejection::NoVirtualHost)?;
        observer.host(host);
        let (index, route) = host
            .route(&table.lookup.view(request))
            .ok_or(Rejection::NoRoute)?;
        observer.route(index, route);

        for (position, (name, own)) in self.settings.filters.iter().enumerate() {
            let key = self.override_keys.get(position).copied().flatten();
            let replacement =
                key.and_then(|key| route.overrides.get(key).or_else(|| host.overrides.get(key)));
            for (rules, shadow) in replacement.unwrap_or(own).rule_sets() {
                let matched = rules.first_match(request, caller);
                let allowed = matched.is_some() == rules.allows_on_match;
                observer.verdict(Verdict {
                    request,
                    peer: &caller.peer,
                    filter: name,
                    rules,
                    shadow,
                    matched,
                    allowed,
                });
                if !allowed && !shadow {
                    return Err(Rejection::Denied);
                }
            }
        }
        // A36: the filters run first, so that a denial is audited whatever the action.
        if route.serves {
            Ok(())
        } else {
            Err(Rejection::WrongAction)
        }
    }
}

impl HttpSettings {
    /// A39: an override for a filter of another type makes the table unusable for this chain.
    pub(crate) fn check_overrides(&self, table: &RouteTable) -> Result<(), Error> {
        let OverrideKeys { rbac, client_only } = &table.keys;
        let router = Some(&*self.router_name)
            .filter(|name| rbac.contains_key(*name) || client_only.contains(*name));
        let mut filters = self.filters.iter().map(|(name, _)| &**name);
        match router.or_else(|| filters.find(|name| client_only.contains(*name))) {
            None => Ok(()),
            Some(name) => Err(Error::new(
                ErrorKind::InvalidResource,
                format_args!(
                    "typed_per_filter_config[{name:?}] is not of the type that this filter takes"
                ),
            )),
        }
    }
}
