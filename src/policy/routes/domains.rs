//! Finds the virtual host for an authority.

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::HashMap;

use super::VirtualHost;
use crate::policy::index::FEW;

/// A domain may have one `*`, in first or last place.
pub(crate) fn is_valid_domain(domain: &str) -> bool {
    let without_star = domain.strip_prefix('*').or(domain.strip_suffix('*'));
    let fixed = without_star.unwrap_or(domain);
    !domain.is_empty() && !fixed.contains('*')
}

/// The first virtual host that lists each domain.
#[derive(Debug)]
pub(super) struct Domains {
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
    pub(super) fn new(hosts: &[VirtualHost]) -> Self {
        let lists_any = |host: &VirtualHost| host.domains.iter().any(|domain| domain == "*");
        let any = hosts.iter().position(lists_any);
        let maps = needs_maps(hosts).then(|| Box::new(Maps::new(hosts)));
        Self { maps, any }
    }

    /// The position in `hosts` of the one that matches best. `*` is the last resort.
    pub(super) fn find(&self, hosts: &[VirtualHost], authority: &str) -> Option<usize> {
        let found = match &self.maps {
            Some(maps) => maps.find(authority),
            None => hosts.iter().position(|host| lists(host, authority)),
        };
        found.or(self.any)
    }
}

fn needs_maps(hosts: &[VirtualHost]) -> bool {
    if hosts.len() > FEW {
        return true;
    }
    let domains = hosts.iter().flat_map(|host| &host.domains);
    for (seen, domain) in domains.enumerate() {
        let is_pattern = domain != "*" && domain.contains('*');
        if seen >= FEW || is_pattern {
            return true;
        }
    }
    false
}

fn lists(host: &VirtualHost, authority: &str) -> bool {
    host.domains
        .iter()
        .any(|domain| domain.eq_ignore_ascii_case(authority))
}

impl Maps {
    fn new(hosts: &[VirtualHost]) -> Self {
        let mut maps = Self::default();
        for (index, host) in hosts.iter().enumerate() {
            for domain in &host.domains {
                maps.insert(domain, index);
            }
        }
        maps
    }

    fn insert(&mut self, domain: &str, host: usize) {
        // `Domains::any` stands for this one.
        if domain == "*" {
            return;
        }
        if let Some(suffix) = domain.strip_prefix('*') {
            self.suffixes.insert(suffix, host);
        } else if let Some(prefix) = domain.strip_suffix('*') {
            self.prefixes.insert(prefix, host);
        } else {
            self.exact.entry(domain.into()).or_insert(host);
        }
    }

    /// In Envoy's order: the exact name, the longest suffix, the longest prefix.
    fn find(&self, authority: &str) -> Option<usize> {
        let mut authority = Cow::from(authority);
        if authority.bytes().any(|b| b.is_ascii_uppercase()) {
            authority.to_mut().make_ascii_lowercase();
        }
        if let Some(&host) = self.exact.get(&*authority) {
            return Some(host);
        }
        let end = authority.len();
        if let Some(host) = self
            .suffixes
            .longest(end, |length| authority.get(end - length..))
        {
            return Some(host);
        }
        self.prefixes.longest(end, |length| authority.get(..length))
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
