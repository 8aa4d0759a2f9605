//! A listener's counters.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use super::machine::Config;
use super::{Mode, Shared};
use crate::policy::{RbacFilter, RouteSource, Verdict};
use crate::resource::{FilterChain, NoMatch};

/// A snapshot of a listener's counters.
///
/// Labels come from the configuration, never from peers. Those that an update removes are dropped
/// with their counts; the totals keep them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ListenerStats {
    /// The serving mode.
    pub mode: Mode,
    /// All connections, with a chain or without.
    pub connections: ConnectionCounts,
    /// The same by chain name, for the chains that have had a connection.
    pub chains: BTreeMap<String, ConnectionCounts>,
    /// Errors from `accept` itself.
    pub accept_errors: u64,
    /// RPCs that RBAC denied.
    pub rpcs_denied: u64,
    /// RPCs that found no usable virtual host or route.
    pub rpcs_unroutable: u64,
    /// Requests that were refused for their method, content type, path, authority or headers.
    pub rpcs_malformed: u64,
    /// Running RPCs that were ended by a policy changed in place.
    pub rpcs_revoked: u64,
    /// Denials by policy, and every decision of shadow rules.
    pub policies: Vec<PolicyCount>,
    /// When the certificate in use expires, by provider instance.
    pub certificate_expiry: BTreeMap<String, SystemTime>,
}

/// Counts of connections.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectionCounts {
    /// Matched to a chain, so far.
    pub accepted: u64,
    /// Open now, the draining ones included.
    pub open: u64,
    /// Draining now, or waiting for their turn.
    pub draining: u64,
    /// Drains decided, so far.
    pub drained: u64,
    /// Handshakes that failed or timed out, so far.
    pub handshake_failures: u64,
    /// Closed unserved, by cause: `not_serving`, `no_filter_chain`, `unenforceable`,
    /// `connection_limit`, `handshake_limit` or `socket_error`.
    pub refused: BTreeMap<&'static str, u64>,
}

/// How often one RBAC filter reached one decision.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct PolicyCount {
    /// The filter's name.
    pub filter: String,
    /// The policy that matched. `None` if none did, which is how `ALLOW` rules deny.
    pub policy: Option<String>,
    /// Whether these are shadow rules, which are not enforced.
    pub shadow: bool,
    /// The decision. Only shadow rules have their allowed RPCs counted.
    pub allowed: bool,
    /// How often.
    pub count: u64,
}

/// Why a connection is closed unserved.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("the listener is not serving")]
    NotServing,
    #[error("{0}")]
    NoChain(NoMatch),
    #[error("{0}")]
    Unenforceable(&'static str),
    #[error("{0} connections are open (ListenerBuilder::max_connections)")]
    ConnectionLimit(usize),
    #[error("{0} handshakes are pending (ListenerBuilder::max_pending_handshakes)")]
    HandshakeLimit(usize),
    #[error("{0}")]
    Socket(io::Error),
}

#[derive(PartialEq, Eq, Hash)]
struct PolicyKey {
    filter: Arc<str>,
    policy: Option<Arc<str>>,
    shadow: bool,
    allowed: bool,
}

#[derive(Default)]
pub(crate) struct Counters {
    total: ConnectionCounts,
    chains: HashMap<Arc<str>, ConnectionCounts>,
    policies: HashMap<PolicyKey, u64>,
    rpcs_denied: u64,
    pub(super) accept_errors: u64,
    pub(super) rpcs_revoked: u64,
    pub(crate) rpcs_unroutable: u64,
    pub(crate) rpcs_malformed: u64,
}

impl Counters {
    pub(super) fn count(&mut self, chain: &Arc<str>, add: impl Fn(&mut ConnectionCounts)) {
        self.count_any(Some(chain), add);
    }

    pub(super) fn count_any(
        &mut self,
        chain: Option<&Arc<str>>,
        add: impl Fn(&mut ConnectionCounts),
    ) {
        add(&mut self.total);
        if let Some(chain) = chain {
            add(self.chains.entry(chain.clone()).or_default());
        }
    }

    pub(super) fn refused(&mut self, chain: Option<&Arc<str>>, refusal: &Refusal) {
        let cause = match refusal {
            Refusal::NotServing => "not_serving",
            Refusal::NoChain(_) => "no_filter_chain",
            Refusal::Unenforceable(_) => "unenforceable",
            Refusal::ConnectionLimit(_) => "connection_limit",
            Refusal::HandshakeLimit(_) => "handshake_limit",
            Refusal::Socket(_) => "socket_error",
        };
        self.count_any(chain, |counts| {
            *counts.refused.entry(cause).or_default() += 1
        });
    }

    pub(crate) fn verdict(&mut self, verdict: &Verdict<'_>) {
        let Verdict {
            filter,
            matched,
            shadow,
            allowed,
            ..
        } = *verdict;
        *self
            .policies
            .entry(PolicyKey {
                filter: filter.clone(),
                policy: matched.cloned(),
                shadow,
                allowed,
            })
            .or_default() += 1;
        self.rpcs_denied += u64::from(!shadow && !allowed);
    }

    /// The live labels are gathered with no lock held, and only if there are any to check.
    pub(super) fn forget_stale_labels(counters: &Mutex<Self>, config: &Config) {
        if !counters.lock().chains.is_empty() {
            let live: HashSet<_> = config.listener.chains().map(FilterChain::name).collect();
            counters
                .lock()
                .chains
                .retain(|name, _| live.contains(&**name));
        }
        if !counters.lock().policies.is_empty() {
            let mut live = HashSet::default();
            for (name, filter) in rbac_filters(config) {
                let policies = filter.rule_sets().flat_map(|(rules, _)| &rules.policies);
                live.extend(
                    policies
                        .map(|policy| Some(&*policy.name))
                        .chain([None])
                        .map(|policy| (name, policy)),
                );
            }
            counters
                .lock()
                .policies
                .retain(|key, _| live.contains(&(&*key.filter, key.policy.as_deref())));
        }
    }
}

fn rbac_filters(config: &Config) -> impl Iterator<Item = (&str, &RbacFilter)> {
    let settings = config.listener.parts.distinct_http.iter();
    let inline = settings
        .clone()
        .filter_map(|settings| match &settings.routes {
            RouteSource::Inline(table) => Some(table),
            RouteSource::Rds(_) => None,
        });
    let tables = inline.chain(config.routes.values().flatten().map(|routes| &routes.table));
    let own = settings
        .flat_map(|settings| &settings.filters)
        .map(|(name, filter)| (&**name, &**filter));
    own.chain(tables.flat_map(|table| table.overrides()))
}

impl ListenerStats {
    pub(super) fn of(shared: &Shared) -> Self {
        let mode = shared.reporter.status.borrow().mode();
        let counters = shared.counters.lock();
        let policies = counters.policies.iter().map(|(key, count)| PolicyCount {
            filter: key.filter.to_string(),
            policy: key.policy.as_deref().map(str::to_owned),
            shadow: key.shadow,
            allowed: key.allowed,
            count: *count,
        });
        let mut stats = Self {
            mode,
            connections: counters.total.clone(),
            chains: counters
                .chains
                .iter()
                .map(|(name, counts)| (name.to_string(), counts.clone()))
                .collect(),
            accept_errors: counters.accept_errors,
            rpcs_denied: counters.rpcs_denied,
            rpcs_unroutable: counters.rpcs_unroutable,
            rpcs_malformed: counters.rpcs_malformed,
            rpcs_revoked: counters.rpcs_revoked,
            policies: policies.collect(),
            certificate_expiry: BTreeMap::new(),
        };
        drop(counters);
        stats.policies.sort_unstable();
        for connection in shared.connections() {
            let is_draining = u64::from(connection.drain.is_scheduled());
            for counts in [
                &mut stats.connections,
                stats
                    .chains
                    .entry(connection.chain_name.to_string())
                    .or_default(),
            ] {
                counts.open += 1;
                counts.draining += is_draining;
            }
        }
        for tls in shared
            .config
            .load_full()
            .iter()
            .flat_map(|config| &config.listener.parts.distinct_tls)
        {
            if let Some(expiry) = tls.expiry() {
                let earliest = stats
                    .certificate_expiry
                    .entry(tls.identity.instance.clone())
                    .or_insert(expiry);
                *earliest = expiry.min(*earliest);
            }
        }
        stats
    }
}
