//! Virtual hosts and routes (gRFCs A28, A36).

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::head::without_port;
use super::index::{Derived, FEW, Index, Need};
use super::{HeaderKey, HeaderMatcher, Protocol, QueryMatcher, RbacFilter, Request};
use crate::matcher::StringMatcher;

#[derive(Debug, PartialEq)]
pub(crate) struct RouteTable {
    pub(crate) hosts: Box<[VirtualHost]>,
    pub(crate) keys: OverrideKeys,
    pub(super) lookup: Lookup,
    domains: Derived<Domains>,
}

/// What a table looks at to find a request's virtual host and route. Filters see the request as it is.
#[derive(Debug, PartialEq)]
pub(crate) struct Lookup {
    /// The header that stands in for the authority. It is boxed because few tables have one.
    pub(crate) host_header: Option<Box<HeaderKey>>,
    pub(crate) ignores_port: bool,
    pub(crate) ignores_path_parameters: bool,
}

impl Lookup {
    /// The request as routes see it.
    pub(super) fn view<'a>(&self, request: &Request<'a>) -> Request<'a> {
        match self
            .ignores_path_parameters
            .then(|| request.path.split_once(';'))
        {
            Some(Some((path, _))) => request.with_path(path),
            _ => *request,
        }
    }
}

/// With this, `Arc` sees at a glance that a table taken over from the last update is unchanged.
impl Eq for RouteTable {}

/// The filter names that a table's `typed_per_filter_config` maps use.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct OverrideKeys {
    /// With the number that stands for each in [`Overrides`].
    pub(crate) rbac: BTreeMap<Box<str>, u32>,
    pub(crate) client_only: BTreeSet<Box<str>>,
}

/// RBAC overrides, sorted by key.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Overrides(pub(crate) Box<[(u32, RbacFilter)]>);

impl Overrides {
    pub(super) fn get(&self, key: u32) -> Option<&RbacFilter> {
        self.0
            .binary_search_by_key(&key, |entry| entry.0)
            .ok()
            .map(|at| &self.0[at].1)
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct VirtualHost {
    pub(crate) name: String,
    /// In lower case.
    pub(crate) domains: Vec<String>,
    pub(crate) routes: Box<[Route]>,
    pub(crate) overrides: Overrides,
    index: Derived<Index>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Route {
    pub(crate) name: String,
    pub(crate) path: StringMatcher,
    /// Whether the path's prefix must be followed by a slash or by nothing.
    pub(crate) is_separated: bool,
    pub(crate) headers: Box<[HeaderMatcher]>,
    pub(crate) query: Box<[QueryMatcher]>,
    /// The share of requests that match, in millionths.
    pub(crate) fraction: Option<u32>,
    /// Whether the action is `non_forwarding_action`.
    pub(crate) serves: bool,
    pub(crate) overrides: Overrides,
}

impl RouteTable {
    pub(crate) fn new(hosts: Vec<VirtualHost>, keys: OverrideKeys, lookup: Lookup) -> Self {
        let domains = Derived(Domains::new(&hosts));
        Self {
            hosts: hosts.into(),
            keys,
            lookup,
            domains,
        }
    }

    pub(super) fn host(&self, request: &Request<'_>) -> Option<&VirtualHost> {
        let Some(header) = &self.lookup.host_header else {
            return self.host_named(request.authority);
        };
        match request.first_value(header) {
            Some(name) => self.host_named(&String::from_utf8_lossy(&name)),
            // Envoy reads the header only if there is a choice to make.
            None => self.hosts.first().filter(|_| self.has_only_wildcard()),
        }
    }

    fn host_named(&self, name: &str) -> Option<&VirtualHost> {
        let name = if self.lookup.ignores_port {
            without_port(name)
        } else {
            name
        };
        self.domains
            .0
            .find(&self.hosts, name)
            .map(|host| &self.hosts[host])
    }

    fn has_only_wildcard(&self) -> bool {
        matches!(&*self.hosts, [only] if only.domains == ["*"])
    }

    /// Every override, with the name of its filter.
    pub(crate) fn overrides(&self) -> impl Iterator<Item = (&str, &RbacFilter)> {
        let names: HashMap<u32, &str> = self
            .keys
            .rbac
            .iter()
            .map(|(name, key)| (*key, &**name))
            .collect();
        let hosts = if names.is_empty() {
            &[]
        } else {
            &self.hosts[..]
        };
        let maps = hosts.iter().flat_map(|host| {
            host.routes
                .iter()
                .map(|route| &route.overrides)
                .chain([&host.overrides])
        });
        maps.flat_map(|map| &map.0)
            .filter_map(move |(key, filter)| Some((*names.get(key)?, filter)))
    }
}

impl VirtualHost {
    pub(crate) fn new(
        name: String,
        domains: Vec<String>,
        routes: Vec<Route>,
        overrides: Overrides,
    ) -> Self {
        let index = Derived(Index::new(routes.iter().map(Route::need)));
        Self {
            name,
            domains,
            routes: routes.into(),
            overrides,
            index,
        }
    }

    pub(super) fn route(&self, request: &Request<'_>) -> Option<(usize, &Route)> {
        let index = self.index.0.first(request, None, |index| {
            let route = &self.routes[index];
            let draw = || {
                fastrand::Rng::with_seed(request.seed.wrapping_add(index as u64)).u32(..1_000_000)
            };
            route.matches_path(request.path)
                && route.matches_query(request)
                && route.headers.iter().all(|header| header.matches(request))
                && route.fraction.is_none_or(|fraction| draw() < fraction)
        })?;
        Some((index, &self.routes[index]))
    }
}

impl Route {
    fn matches_path(&self, path: &str) -> bool {
        if !self.path.matches(path.as_bytes()) {
            return false;
        }
        match &self.path {
            StringMatcher::Text { text, .. } if self.is_separated => {
                matches!(path.as_bytes().get(text.len()), None | Some(b'/'))
            }
            _ => true,
        }
    }

    fn matches_query(&self, request: &Request<'_>) -> bool {
        if self.query.is_empty() {
            return true;
        }
        match request.query() {
            // gRFC A28 skips such a route, which is safe only for an RPC that has no query.
            None if request.protocol == Protocol::Grpc => false,
            query => self
                .query
                .iter()
                .all(|matcher| matcher.matches(query.unwrap_or_default())),
        }
    }

    fn need(&self) -> Need<'_> {
        Need::All(
            self.headers
                .iter()
                .map(Need::header)
                .chain([Need::path(&self.path)])
                .collect(),
        )
    }
}

/// A domain may have one `*`, in first or last place.
pub(crate) fn is_valid_domain(domain: &str) -> bool {
    let fixed = domain
        .strip_prefix('*')
        .or(domain.strip_suffix('*'))
        .unwrap_or(domain);
    !domain.is_empty() && !fixed.contains('*')
}

/// The first virtual host that lists each domain.
#[derive(Debug)]
struct Domains {
    /// Left out if there are few domains and none of them is a pattern other than `*`. Most tables
    /// are like that, and a Listener may have thousands of tables.
    maps: Option<Box<Maps>>,
    any: Option<usize>,
}

#[derive(Debug, Default)]
struct Maps {
    exact: HashMap<Box<str>, usize>,
    suffixes: Wildcards,
    prefixes: Wildcards,
}

/// The fixed parts of `*.suffix` patterns, or of `prefix.*` ones.
#[derive(Debug, Default)]
struct Wildcards {
    hosts: HashMap<Box<str>, usize>,
    lengths: BTreeSet<usize>,
}

impl Domains {
    fn new(hosts: &[VirtualHost]) -> Self {
        let any = hosts
            .iter()
            .position(|host| host.domains.iter().any(|domain| domain == "*"));
        let domains = hosts
            .iter()
            .enumerate()
            .flat_map(|(index, host)| host.domains.iter().map(move |d| (index, d)));
        let is_plain = |domain: &str| domain == "*" || !domain.contains('*');
        if hosts.len() <= FEW
            && domains
                .clone()
                .enumerate()
                .all(|(seen, (_, domain))| seen < FEW && is_plain(domain))
        {
            return Self { maps: None, any };
        }
        let mut maps = Box::<Maps>::default();
        for (index, domain) in domains {
            match (domain.strip_prefix('*'), domain.strip_suffix('*')) {
                (Some(""), _) => {}
                (Some(suffix), _) => maps.suffixes.insert(suffix, index),
                (_, Some(prefix)) => maps.prefixes.insert(prefix, index),
                _ => _ = maps.exact.entry(domain.as_str().into()).or_insert(index),
            }
        }
        Self {
            maps: Some(maps),
            any,
        }
    }

    fn find(&self, hosts: &[VirtualHost], authority: &str) -> Option<usize> {
        let Some(maps) = &self.maps else {
            let lists = |host: &VirtualHost| {
                host.domains
                    .iter()
                    .any(|domain| domain.eq_ignore_ascii_case(authority))
            };
            return hosts.iter().position(lists).or(self.any);
        };
        let mut authority = Cow::from(authority);
        if authority.bytes().any(|b| b.is_ascii_uppercase()) {
            authority.to_mut().make_ascii_lowercase();
        }
        let end = authority.len();
        let by_suffix = || {
            maps.suffixes
                .longest(end, |length| authority.get(end - length..))
        };
        let by_prefix = || maps.prefixes.longest(end, |length| authority.get(..length));
        maps.exact
            .get(&*authority)
            .copied()
            .or_else(by_suffix)
            .or_else(by_prefix)
            .or(self.any)
    }
}

impl Wildcards {
    fn insert(&mut self, fixed: &str, host: usize) {
        self.hosts.entry(fixed.into()).or_insert(host);
        self.lengths.insert(fixed.len());
    }

    /// Only parts shorter than `whole` count: a wildcard stands for at least one character.
    fn longest<'a>(&self, whole: usize, part: impl Fn(usize) -> Option<&'a str>) -> Option<usize> {
        self.lengths
            .range(..whole)
            .rev()
            .find_map(|&length| self.hosts.get(part(length)?).copied())
    }
}
