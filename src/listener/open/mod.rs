//! What a listener, its task and its connections have in common: the configuration in force, and
//! the connections that it governs.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::Terms;
use super::builder::Options;
use super::machine::Config;
use super::reporter::Reporter;
use super::stats::{Counters, Refusal};
use super::tracked::{Tracked, Update};
use crate::error::Error;
use crate::util::throttle::{Throttle, throttled};

pub(crate) struct Shared {
    pub(crate) address: SocketAddr,
    pub(crate) node_id: Option<String>,
    pub(crate) options: Options,
    pub(crate) reporter: Reporter,
    pub(crate) counters: Mutex<Counters>,
    pub(crate) logs: Logs,
    pub(super) runtime: Handle,
    /// `None` outside Serving. It changes only under the lock of `registry`.
    pub(super) config: ArcSwapOption<Config>,
    pub(super) open: Arc<Slots>,
    pub(super) handshaking: Arc<Slots>,
    /// `None` until something accepts.
    pub(super) owner: watch::Sender<Option<Arc<Terms>>>,
    registry: Mutex<Registry>,
}

/// A throttle for each kind of event, so that a flood of one hides no other.
#[derive(Default)]
pub(crate) struct Logs {
    pub(super) accept: Throttle,
    pub(super) config: Throttle,
    pub(super) refusal: Throttle,
    pub(super) handshake: Throttle,
    pub(super) ignored_tls: Throttle,
    pub(crate) rpc: Throttle,
    pub(crate) malformed: Throttle,
    pub(crate) denial: Throttle,
    pub(crate) shadow: Throttle,
}

#[derive(Default)]
struct Registry {
    /// By the address of the value.
    connections: HashMap<usize, Arc<Tracked>>,
    is_closed: bool,
}

impl Shared {
    pub(super) fn new(
        address: SocketAddr,
        node_id: Option<String>,
        options: Options,
        reporter: Reporter,
        runtime: Handle,
    ) -> Self {
        Self {
            open: Slots::new(options.max_connections),
            handshaking: Slots::new(options.max_handshakes),
            counters: Mutex::default(),
            logs: Logs::default(),
            config: ArcSwapOption::empty(),
            registry: Mutex::default(),
            owner: watch::Sender::new(None),
            address,
            node_id,
            options,
            reporter,
            runtime,
        }
    }

    /// Registers a connection, unless `config`, which chose its chain, is no longer in force.
    /// So every connection is either matched by the new configuration or examined by `activate`.
    pub(super) fn register(&self, connection: &Arc<Tracked>, config: &Arc<Config>) -> bool {
        let mut registry = self.registry.lock();
        let is_current = self
            .config
            .load()
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, config));
        if is_current {
            registry
                .connections
                .insert(Arc::as_ptr(connection).addr(), connection.clone());
        }
        is_current
    }

    pub(super) fn deregister(&self, connection: &Arc<Tracked>) {
        let connections = &mut self.registry.lock().connections;
        connections.remove(&Arc::as_ptr(connection).addr());
        if connections.capacity() > 64.max(8 * connections.len()) {
            connections.shrink_to(2 * connections.len());
        }
    }

    pub(super) fn connections(&self) -> Vec<Arc<Tracked>> {
        self.registry.lock().connections.values().cloned().collect()
    }

    /// Puts a configuration in force, or none, for new connections and for open ones.
    pub(super) fn activate(&self, config: Option<&Arc<Config>>) {
        let registry = self.registry.lock();
        if registry.is_closed {
            return;
        }
        let before = self.config.swap(config.cloned());
        let connections: Vec<_> = registry.connections.values().cloned().collect();
        drop(registry);

        let mut update = Update::new(before.as_deref(), config.map(Arc::as_ref), &self.options);
        connections
            .iter()
            .for_each(|connection| update.apply(connection));
        if let Some(config) = config {
            for tls in &config.listener.parts.distinct_tls {
                tls.start_providers();
            }
            Counters::forget_stale_labels(&self.counters, config);
        }
    }

    /// Stops for good, and drains the connections. Later updates are dropped.
    /// A second call can only bring the deadline forward, by naming a grace time.
    pub(crate) fn close(&self, failure: Option<Error>, grace: Option<Duration>) {
        let mut registry = self.registry.lock();
        let is_first = !std::mem::replace(&mut registry.is_closed, true);
        let _config = self.config.swap(None);
        drop(registry);
        self.reporter.close(failure);
        if let Some(grace) = grace.or(is_first.then_some(self.options.drain_grace)) {
            self.connections()
                .iter()
                .for_each(|connection| connection.drain(Duration::ZERO, grace));
        }
    }

    /// Waits until the listener has stopped for good, and says why.
    pub(super) async fn closed(&self) -> Error {
        let mut changes = self.reporter.status.subscribe();
        let cause = changes
            .wait_for(|status| status.is_closed)
            .await
            .ok()
            .and_then(|status| status.cause().cloned());
        cause.unwrap_or_else(|| {
            Error::new(
                crate::error::ErrorKind::Closed,
                "the listener has shut down",
            )
        })
    }

    /// Waits until no connection is open.
    pub(crate) async fn drained(&self) {
        loop {
            let emptied = self.open.emptied.notified();
            if self.open.taken.load(Ordering::SeqCst) == 0 {
                return;
            }
            emptied.await;
        }
    }

    /// Counts and logs a connection that is about to be closed unserved.
    pub(super) fn refuse(&self, remote: SocketAddr, chain: Option<&Arc<str>>, refusal: Refusal) {
        self.counters.lock().refused(chain, &refusal);
        let (address, chain) = (self.address, chain.map(tracing::field::debug));
        match refusal {
            // The mode has been logged with its cause, and probes make this routine.
            Refusal::NotServing => {
                tracing::debug!(%address, %remote, "closed a connection while not serving")
            }
            _ => {
                throttled!(self.logs.refusal, warn, %address, %remote, chain, reason = %refusal, "closed a connection")
            }
        }
    }
}

/// A count with a cap.
pub(super) struct Slots {
    pub(super) max: usize,
    taken: AtomicUsize,
    emptied: Notify,
}

/// Gives its place back when dropped.
pub(super) struct Slot(Arc<Slots>);

impl Slots {
    fn new(max: usize) -> Arc<Self> {
        Arc::new(Self {
            max,
            taken: AtomicUsize::new(0),
            emptied: Notify::new(),
        })
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<Slot> {
        let had_room = self.taken.fetch_add(1, Ordering::SeqCst) < self.max;
        Some(Slot(self.clone())).filter(|_| had_room)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.0.taken.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.emptied.notify_waiters();
        }
    }
}
