//! The decision for one request: virtual host, route, filters, action (gRFCs A36, A39, A41).

mod bits;
mod filter;
mod head;
mod index;
mod query;
mod rejection;
mod request;
mod routes;

use std::sync::Arc;

pub(crate) use self::filter::rbac::{
    Audit, Caller, Rbac, RbacFilter, RbacPolicy, Rule, StdoutLogger, Verdict,
};
pub use self::filter::rbac::{AuditEvent, AuditLogger};
pub(crate) use self::filter::{Filter, NamedFilter};
pub(crate) use self::head::{
    AuthorityRules, CertificateDetails, ClientCertRule, EscapedSlashes, Head, HeadRules, PathRules,
    Protocol, StripPort, Underscores, has_grpc_form, with_path,
};
pub(crate) use self::query::{QueryMatcher, QueryTest};
pub(crate) use self::rejection::Rejection;
pub(crate) use self::request::{HeaderKey, HeaderMatcher, Request};
pub(crate) use self::routes::{
    Lookup, OverrideKeys, Overrides, Route, RouteTable, VirtualHost, is_valid_domain,
};
use crate::error::{Error, ErrorKind};

/// A chain's `HttpConnectionManager`.
#[derive(Debug, PartialEq)]
pub(crate) struct HttpSettings {
    /// In order, without the router.
    pub(crate) filters: Box<[NamedFilter]>,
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

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub(crate) enum Decision {
    Allow,
    Reject(Rejection),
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
        let table = table.and_then(|table| {
            settings.check_overrides(&table)?;
            Ok(table)
        });
        let override_keys = match &table {
            Ok(table) if !table.keys.rbac.is_empty() => {
                let key_of = |filter: &NamedFilter| table.keys.rbac.get(&*filter.name).copied();
                settings.filters.iter().map(key_of).collect()
            }
            _ => Box::default(),
        };
        Self {
            settings,
            table,
            override_keys,
        }
    }

    /// Whether both are made of the very same parts.
    pub(crate) fn is_bound_like(&self, other: &Self) -> bool {
        let Self {
            settings,
            table,
            override_keys: _,
        } = self;
        let has_same_table = match (table, &other.table) {
            (Ok(ours), Ok(theirs)) => Arc::ptr_eq(ours, theirs),
            (Err(_), Err(_)) => true,
            (Ok(_), Err(_)) | (Err(_), Ok(_)) => false,
        };
        has_same_table && Arc::ptr_eq(settings, &other.settings)
    }

    /// Decides a new request. With only RBAC, this allocates nothing.
    pub(crate) fn decide(
        &self,
        request: &Request<'_>,
        caller: &Caller,
        observer: &mut impl Observer,
    ) -> Decision {
        self.run(request, caller, observer, |_| true)
    }

    /// Decides whether an RPC that an earlier policy let in may go on.
    pub(crate) fn judge_again(&self, request: &Request<'_>, caller: &Caller) -> Decision {
        self.run(request, caller, &mut (), Filter::judges_running_rpcs)
    }

    fn run(
        &self,
        request: &Request<'_>,
        caller: &Caller,
        observer: &mut impl Observer,
        is_asked: impl Fn(&Filter) -> bool,
    ) -> Decision {
        let Ok(table) = &self.table else {
            return Decision::Reject(Rejection::RoutesUnusable);
        };
        let Some(host) = table.host(request) else {
            return Decision::Reject(Rejection::NoVirtualHost);
        };
        observer.host(host);
        let Some((index, route)) = host.route(&table.lookup.view(request)) else {
            return Decision::Reject(Rejection::NoRoute);
        };
        observer.route(index, route);

        for (position, NamedFilter { name, filter }) in self.settings.filters.iter().enumerate() {
            if !is_asked(filter) {
                continue;
            }
            let decision = match filter {
                Filter::Rbac(own) => {
                    let rules = self.rbac_override(position, host, route).unwrap_or(own);
                    rules.decide(name, request, caller, observer)
                }
            };
            if decision != Decision::Allow {
                return decision;
            }
        }
        // A36: the filters run first, so that a denial is audited whatever the action.
        if route.serves {
            Decision::Allow
        } else {
            Decision::Reject(Rejection::WrongAction)
        }
    }

    /// A39: the route's override comes before the virtual host's.
    fn rbac_override<'a>(
        &self,
        position: usize,
        host: &'a VirtualHost,
        route: &'a Route,
    ) -> Option<&'a RbacFilter> {
        let key = (*self.override_keys.get(position)?)?;
        route.overrides.get(key).or_else(|| host.overrides.get(key))
    }
}

impl HttpSettings {
    pub(crate) fn rbac_filters(&self) -> impl Iterator<Item = (&str, &RbacFilter)> {
        self.filters
            .iter()
            .filter_map(|named| Some((&*named.name, named.filter.as_rbac()?)))
    }

    /// A39: an override for a filter of another type makes the table unusable for this chain.
    pub(crate) fn check_overrides(&self, table: &RouteTable) -> Result<(), Error> {
        let OverrideKeys { rbac, client_only } = &table.keys;
        let mismatch = |name: &str| {
            let cause = format!(
                "typed_per_filter_config[{name:?}] is not of the type that this filter takes"
            );
            Err(Error::new(ErrorKind::InvalidResource, cause))
        };
        // The router takes no override at all.
        let router = &*self.router_name;
        if rbac.contains_key(router) || client_only.contains(router) {
            return mismatch(router);
        }
        for NamedFilter { name, filter } in &self.filters {
            let has_other_type = match filter {
                Filter::Rbac(_) => client_only.contains(&**name),
            };
            if has_other_type {
                return mismatch(name);
            }
        }
        Ok(())
    }
}
