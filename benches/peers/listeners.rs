//! The Listeners that the servers are given.

use std::net::Ipv4Addr;

use xds_listener::Resource;
use xds_listener::testing::{ChainSpec, ListenerSpec, PolicySpec, RbacSpec, RouteSpec, RoutesSpec};

use crate::client::Call;
use crate::echo::UNARY;

pub(crate) const CALLER: &str = "spiffe://cluster.local/ns/shop/sa/frontend";
const TENANT: &str = "x-tenant";

pub(crate) fn host(number: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0a00_0000 + 2 * number)
}

/// Routes that serve only the authority `name`.
pub(crate) fn tagged(name: &str) -> RoutesSpec {
    RoutesSpec::new(name).host(name, [RouteSpec::prefix("/")])
}

/// The last of the chains is `last`, for loopback.
pub(crate) fn many_chains(
    mut spec: ListenerSpec,
    count: u32,
    own_routes: bool,
    last: ChainSpec,
) -> Resource {
    for n in 1..count {
        let ip = host(n).to_string();
        let mut chain = ChainSpec::new(&ip).source(&format!("{ip}/32"));
        if own_routes {
            chain = chain.routes(tagged(&ip));
        }
        spec = spec.chain(chain);
    }
    spec.chain(last.source("127.0.0.0/8")).into()
}

/// mTLS with this many routes and as many policies, of which the last match.
#[derive(Clone, Copy)]
pub(crate) enum Guard {
    /// The others differ from the match in their path, their caller or both.
    ByPath(u32),
    /// The others differ only in the value of a header.
    ByHeader(u32),
}

impl Guard {
    pub(crate) fn chain(self) -> ChainSpec {
        let (Self::ByPath(count) | Self::ByHeader(count)) = self;
        let mut routes = Vec::new();
        let mut rbac = RbacSpec::allow();
        // Number 0 is the one that matches.
        for n in (1..count).chain([0]) {
            let name = if n == 0 {
                "last".to_owned()
            } else {
                n.to_string()
            };
            routes.push(self.route(n, &name));
            rbac = rbac.policy(&name, self.policy(n, &name));
        }
        ChainSpec::new("a")
            .mtls("default")
            .routes(RoutesSpec::new("r").host("*", routes))
            .rbac("authz", rbac)
    }

    fn route(self, n: u32, name: &str) -> RouteSpec {
        match self {
            Self::ByHeader(_) => RouteSpec::path(UNARY).header(TENANT, name),
            Self::ByPath(_) if n == 0 => RouteSpec::path(UNARY),
            Self::ByPath(_) => RouteSpec::path(&format!("{UNARY}{n}")),
        }
    }

    fn policy(self, n: u32, name: &str) -> PolicySpec {
        let policy = |path: &str, caller: &str| PolicySpec::any().path(path).principal(caller);
        match self {
            Self::ByHeader(_) => policy(UNARY, CALLER).header(TENANT, name),
            Self::ByPath(_) if n == 0 => policy(UNARY, CALLER),
            Self::ByPath(_) => {
                let other_path = format!("{UNARY}{n}");
                let stranger = format!("{CALLER}{n}");
                match n % 3 {
                    0 => policy(&other_path, &stranger),
                    1 => policy(UNARY, &stranger),
                    _ => policy(&other_path, CALLER),
                }
            }
        }
    }

    /// The same for every guard, so that their costs can be compared.
    pub(crate) fn call() -> Call {
        Call::unary().header(TENANT, "last")
    }
}
