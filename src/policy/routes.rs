//! Virtual hosts and routes (gRFCs A28, A36).

use std::borrow::Cow;

use foldhash::{HashMap, HashSet};

use super::index::{Derived, Index, Need};
use super::{HeaderMatcher, RbacFilter, Request};
use crate::matcher::StringMatcher;

#[derive(Debug, PartialEq)]
pub(crate) struct RouteTable {
    pub(crate) hosts: Box<[VirtualHost]>,
    pub(crate) keys: OverrideKeys,
    domains: Derived<Domains>,
}

/// The filter names that a table's `typed_per_filter_config` maps use.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct OverrideKeys {
    /// With the number that stands for each in [`Overrides`].
    pub(crate) rbac: HashMap<Box<str>, u32>,
    pub(crate) client_only: HashSet<Box<str>>,
}

/// RBAC overrides, sorted by key.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Overrides(pub(crate) Box<[(u32, RbacFilter)]>);

impl Overrides {
    pub(super) fn get(&self, key: u32) -> Option<&RbacFilter> {
        self.0.binary_search_by_key(&key, |entry| entry.0).ok().map(|at| &self.0[at].1)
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
    pub(crate) headers: Box<[HeaderMatcher]>,
    /// The share of requests that match, in millionths.
    pub(crate) fraction: Option<u32>,
    /// Whether the action is `non_forwarding_action`.
    pub(crate) serves: bool,
    pub(crate) overrides: Overrides,
}

impl RouteTable {
    pub(crate) fn new(hosts: Vec<VirtualHost>, keys: OverrideKeys) -> Self {
        let domains = Derived(Domains::new(&hosts));
        Self { hosts: hosts.into(), keys, domains }
    }

    pub(super) fn host(&self, authority: &str) -> Option<&VirtualHost> {
        self.domains.0.find(authority).map(|host| &self.hosts[host])
    }

    /// Every override, with the name of its filter.
    pub(crate) fn overrides(&self) -> impl Iterator<Item = (&str, &RbacFilter)> {
        let names: HashMap<u32, &str> = self.keys.rbac.iter().map(|(name, key)| (*key, &**name)).collect();
        let hosts = if names.is_empty() { &[] } else { &self.hosts[..] };
        let maps =
            hosts.iter().flat_map(|host| host.routes.iter().map(|route| &route.overrides).chain([&host.overrides]));
        maps.flat_map(|map| &map.0).filter_map(move |(key, filter)| Some((*names.get(key)?, filter)))
    }
}

impl VirtualHost {
    pub(crate) fn new(name: String, domains: Vec<String>, routes: Vec<Route>, overrides: Overrides) -> Self {
        let index = Derived(Index::new(routes.iter().map(Route::need)));
        Self { name, domains, routes: routes.into(), overrides, index }
    }

    pub(super) fn route(&self, request: &Request<'_>) -> Option<(usize, &Route)> {
        let index = self.index.0.first(request, |index| {
            let route = &self.routes[index];
            let draw = || fastrand::Rng::with_seed(request.seed.wrapping_add(index as u64)).u32(..1_000_000);
            route.path.matches(request.path.as_bytes())
                && route.headers.iter().all(|header| header.matches(request))
                && route.fraction.is_none_or(|fraction| draw() < fraction)
        })?;
        Some((index, &self.routes[index]))
    }
}

impl Route {
    fn need(&self) -> Need<'_> {
        Need::All(self.headers.iter().map(Need::header).chain([Need::path(&self.path)]).collect())
    }
}

/// A domain may have one `*`, in first or last place.
pub(crate) fn is_valid_domain(domain: &str) -> bool {
    let fixed = domain.strip_prefix('*').or(domain.strip_suffix('*')).unwrap_or(domain);
    !domain.is_empty() && !fixed.contains('*')
}

/// The first virtual host that lists each domain.
#[derive(Debug, Default)]
struct Domains {
    exact: HashMap<Box<str>, usize>,
    /// Most tables have none, and a Listener may have thousands of tables.
    wildcards: Option<Box<[Wildcards; 2]>>,
    any: Option<usize>,
}

/// The fixed parts of `*.suffix` patterns, or of `prefix.*` ones.
#[derive(Debug, Default)]
struct Wildcards {
    hosts: HashMap<Box<str>, usize>,
    lengths: std::collections::BTreeSet<usize>,
}

impl Domains {
    fn new(hosts: &[VirtualHost]) -> Self {
        let mut domains = Self::default();
        for (index, host) in hosts.iter().enumerate() {
            for domain in &host.domains {
                let suffix = domain.strip_prefix('*').map(|fixed| (0, fixed));
                match suffix.or(domain.strip_suffix('*').map(|fixed| (1, fixed))) {
                    None => _ = domains.exact.entry(domain.as_str().into()).or_insert(index),
                    Some((_, "")) => _ = domains.any.get_or_insert(index),
                    Some((kind, fixed)) => {
                        let wildcards = &mut domains.wildcards.get_or_insert_default()[kind];
                        wildcards.hosts.entry(fixed.into()).or_insert(index);
                        wildcards.lengths.insert(fixed.len());
                    }
                }
            }
        }
        domains
    }

    fn find(&self, authority: &str) -> Option<usize> {
        if self.exact.is_empty() && self.wildcards.is_none() {
            return self.any;
        }
        let mut authority = Cow::from(authority);
        if authority.bytes().any(|b| b.is_ascii_uppercase()) {
            authority.to_mut().make_ascii_lowercase();
        }
        let by_wildcard = || {
            let [suffixes, prefixes] = &**self.wildcards.as_ref()?;
            let end = authority.len();
            let by_suffix = suffixes.longest(end, |length| authority.get(end - length..));
            by_suffix.or_else(|| prefixes.longest(end, |length| authority.get(..length)))
        };
        self.exact.get(&*authority).copied().or_else(by_wildcard).or(self.any)
    }
}

impl Wildcards {
    /// Only parts shorter than `whole` count: a wildcard stands for at least one character.
    fn longest<'a>(&self, whole: usize, part: impl Fn(usize) -> Option<&'a str>) -> Option<usize> {
        self.lengths.range(..whole).rev().find_map(|&length| self.hosts.get(part(length)?).copied())
    }
}
