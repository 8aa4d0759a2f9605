//! An open connection as the listener knows it, and what an update does to it (gRFC A36).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::{HashMap, HashSet};

use super::builder::Options;
use super::drain::Drain;
use super::inspect::Inspected;
use super::machine::Config;
use super::running::RunningRpcs;
use super::{Phase, Shared, Terms};
use crate::peer::{Addresses, Hello};
use crate::policy::{HttpSettings, Policy};
use crate::resource::FilterChain;
use crate::tls::ChainTls;

pub(crate) struct Tracked {
    pub(crate) shared: Arc<Shared>,
    pub(crate) chain_name: Arc<str>,
    pub(crate) policy: ArcSwap<Policy>,
    pub(crate) drain: Arc<Drain>,
    pub(super) addresses: Addresses,
    pub(super) inspected: Inspected,
    pub(super) tls: Option<Arc<ChainTls>>,
    pub(super) terms: Arc<Terms>,
    pub(super) running: RunningRpcs,
    /// Whether its owner tells the peer of a drain. A plain tonic server cannot.
    pub(super) drains_gracefully: AtomicBool,
}

impl Tracked {
    pub(super) fn hello(&self) -> Option<&Hello> {
        self.inspected.hello()
    }

    /// Begins to drain after `delay`, and closes by force after `grace`. Both count from now.
    pub(crate) fn drain(&self, delay: Duration, grace: Duration) {
        if self.drain.schedule(delay, grace, &self.shared.runtime) {
            self.shared
                .counters
                .lock()
                .count(&self.chain_name, |counts| counts.drained += 1);
        }
    }

    /// A connection that nobody sends a GOAWAY follows the newest policy instead, until it is closed.
    pub(crate) fn refuses_streams(&self) -> bool {
        let phase = self.drain.phase();
        phase == Phase::Closed
            || (phase == Phase::Refusing && self.drains_gracefully.load(Ordering::SeqCst))
    }

    pub(crate) fn handshake_failed(&self, error: &std::io::Error) {
        self.shared
            .handshake_failed(self.addresses.remote, Some(&self.chain_name), error);
    }

    fn adopt(&self, policy: Policy) {
        self.policy.store(Arc::new(policy));
        self.running.judge_again(self);
    }
}

/// A change of configuration, applied to one connection after another.
pub(super) struct Update<'a> {
    /// `None` outside Serving.
    config: Option<&'a Config>,
    options: &'a Options,
    /// Whether connections drain even if nothing changed for them.
    drains_all: bool,
    chain_names: Option<HashSet<&'a str>>,
    /// Comparing policies is costly, and most connections ask about the same pair. The old one is
    /// held so that its address cannot be reused.
    compared: HashMap<(usize, usize), (Arc<HttpSettings>, bool)>,
}

impl<'a> Update<'a> {
    pub(super) fn new(
        before: Option<&Config>,
        config: Option<&'a Config>,
        options: &'a Options,
    ) -> Self {
        let changed = || {
            before
                .zip(config)
                .is_some_and(|(before, config)| before.listener != config.listener)
        };
        let drains_all = options.drain_all && !options.policy_in_place && changed();
        Self {
            config,
            options,
            drains_all,
            chain_names: None,
            compared: HashMap::default(),
        }
    }

    pub(super) fn apply(&mut self, connection: &Tracked) {
        let grace = self.options.drain_grace;
        let is_graceful = connection.drains_gracefully.load(Ordering::SeqCst);
        let Some((config, chain)) = self.successor(connection) else {
            // With nobody to send a GOAWAY, the peer would go on using what is now forbidden.
            return connection.drain(
                Duration::ZERO,
                if is_graceful { grace } else { Duration::ZERO },
            );
        };
        let (old, new) = (connection.policy.load_full(), config.policy(&chain.http));
        let is_renamed = chain.name != connection.chain_name;
        let is_edited = !self.is_same(&old.settings, &chain.http);
        let tables = |policy: &Policy| policy.table.as_ref().map(Arc::as_ptr).ok();
        let has_new_policy =
            is_edited || tables(&old) != tables(&new) || !Arc::ptr_eq(&old.settings, &new.settings);

        // A connection that has been sent its GOAWAY keeps the last policy it saw, and needs a deadline
        // if that is outdated. In place, its running RPCs are judged again instead.
        let is_leaving = is_graceful && connection.drain.phase() >= Phase::Draining;
        let mut waits = !is_leaving || self.options.policy_in_place;
        if is_renamed || self.drains_all || (is_edited && !self.options.policy_in_place) {
            let window = self.options.drain_spread.min(grace / 2);
            waits &= !window.is_zero()
                && (!is_renamed || self.has_chain(config, &connection.chain_name));
            connection.drain(
                if waits {
                    window.mul_f64(fastrand::f64())
                } else {
                    Duration::ZERO
                },
                grace,
            );
        }
        // Streams that race with a GOAWAY use the old policy. All others must get the new one.
        if has_new_policy && (waits || !is_graceful) {
            connection.adopt(new);
        }
    }

    /// The chain that the connection would get now, if its transport could still serve that chain.
    fn successor(&self, connection: &Tracked) -> Option<(&'a Config, &'a FilterChain)> {
        let config = self.config?;
        let chain = config
            .listener
            .pick(&connection.addresses, connection.hello())
            .ok()?;
        let same_inspection =
            config.listener.parts.inspection.is_some() == connection.inspected.was_asked();
        (same_inspection
            && chain.tls == connection.tls
            && connection.terms.transport(chain).is_ok())
        .then_some((config, chain))
    }

    fn is_same(&mut self, old: &Arc<HttpSettings>, new: &Arc<HttpSettings>) -> bool {
        let pair = (Arc::as_ptr(old).addr(), Arc::as_ptr(new).addr());
        pair.0 == pair.1
            || self
                .compared
                .entry(pair)
                .or_insert_with(|| (old.clone(), old == new))
                .1
    }

    fn has_chain(&mut self, config: &'a Config, name: &str) -> bool {
        self.chain_names
            .get_or_insert_with(|| config.listener.chains().map(FilterChain::name).collect())
            .contains(name)
    }
}
