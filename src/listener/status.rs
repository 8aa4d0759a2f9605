//! The serving mode, and how changes of it reach the application.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::machine::Config;
use crate::Error;
use crate::throttle::{Throttle, throttled};

/// How many changes may wait for a slow callback.
const QUEUED_CHANGES: usize = 64;

/// Whether a listener takes connections (gRFC A36).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// There is no configuration yet. Connections are closed at once.
    Starting,
    /// Connections are matched to filter chains.
    Serving,
    /// There is no usable configuration. Connections are closed at once.
    NotServing,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "starting",
            Self::Serving => "serving",
            Self::NotServing => "not serving",
        })
    }
}

/// A listener's state at one moment.
#[derive(Clone, Debug, PartialEq)]
pub struct Status {
    address: SocketAddr,
    mode: Mode,
    error: Option<Error>,
    version: Option<Arc<str>>,
    routes_versions: Arc<BTreeMap<Arc<str>, String>>,
    is_shutting_down: bool,
    pub(super) is_closed: bool,
}

impl Status {
    /// The address that the socket is bound to.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The mode.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Why the mode is [`Mode::NotServing`].
    pub fn cause(&self) -> Option<&Error> {
        self.error.as_ref().filter(|_| self.mode == Mode::NotServing)
    }

    /// While serving, why the Listener may be stale: a rejected update or an outage, for example.
    pub fn ambient_error(&self) -> Option<&Error> {
        self.error.as_ref().filter(|_| self.mode == Mode::Serving)
    }

    /// The version of the Listener in force. One that is ACKed may still be waiting for its routes.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The version in force of a route configuration that the Listener names.
    pub fn routes_version(&self, name: &str) -> Option<&str> {
        self.routes_versions.get(name).map(String::as_str)
    }

    /// Whether a health check should pass: it is serving, and shutdown has not begun.
    pub fn is_ready(&self) -> bool {
        self.mode == Mode::Serving && !self.is_shutting_down
    }

    fn stop_serving(&mut self, cause: Error) {
        (self.mode, self.error) = (Mode::NotServing, Some(cause));
        (self.version, self.routes_versions) = (None, Arc::default());
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.address, self.mode)?;
        self.cause().map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}

pub(super) type Callback = Box<dyn FnMut(&Status) + Send>;

/// Publishes the status, logs its changes and queues them for the callback.
pub(crate) struct Reporter {
    pub(super) status: watch::Sender<Status>,
    queue: Option<Arc<Queue>>,
    log: Throttle,
}

#[derive(Default)]
struct Queue {
    /// `None` comes last, and ends the thread.
    changes: Mutex<VecDeque<Option<Status>>>,
    filled: Condvar,
}

impl Reporter {
    pub(super) fn new(address: SocketAddr, callback: Option<Callback>) -> io::Result<Self> {
        let queue = callback.map(|callback| {
            let queue = Arc::<Queue>::default();
            let theirs = queue.clone();
            crate::thread::spawn("xds-mode", move || theirs.deliver(callback)).map(|()| queue)
        });
        let status = Status {
            address,
            mode: Mode::Starting,
            error: None,
            version: None,
            routes_versions: Arc::default(),
            is_shutting_down: false,
            is_closed: false,
        };
        Ok(Self { status: watch::Sender::new(status), queue: queue.transpose()?, log: Throttle::default() })
    }

    pub(super) fn serving(&self, config: &Config, ambient_error: Option<Error>) {
        let routes = config.routes.iter();
        let versions = routes.filter_map(|(name, routes)| Some((name.clone(), routes.as_ref().ok()?.version().into())));
        let versions = Arc::new(versions.collect());
        self.change(|status| {
            (status.mode, status.error) = (Mode::Serving, ambient_error);
            (status.version, status.routes_versions) = (Some(config.listener.version().into()), versions);
        });
    }

    pub(super) fn not_serving(&self, cause: Error) {
        self.change(|status| status.stop_serving(cause));
    }

    pub(crate) fn shutting_down(&self) {
        self.change(|status| status.is_shutting_down = true);
    }

    /// Only a failure is worth a callback: the application knows of a shutdown that it asked for.
    pub(super) fn close(&self, failure: Option<Error>) {
        let is_failure = failure.is_some();
        if let Some(failure) = failure {
            self.not_serving(failure);
        }
        self.status.send_if_modified(|status| {
            if std::mem::replace(&mut status.is_closed, true) {
                return false;
            }
            if !is_failure {
                status.stop_serving(Error::new(crate::ErrorKind::Closed, "the listener has shut down"));
            }
            if let Some(queue) = &self.queue {
                queue.push(None, !is_failure);
            }
            true
        });
    }

    /// When to log the status again, if the throttle swallowed its latest change.
    pub(super) fn log_owed_at(&self) -> Option<tokio::time::Instant> {
        self.log.reopens_at()
    }

    pub(super) fn log_status(&self) {
        self.log(&self.status.borrow());
    }

    fn log(&self, status: &Status) {
        let address = status.address;
        match status.cause() {
            Some(cause) => throttled!(self.log, warn, %address, %cause, "not serving"),
            None => throttled!(self.log, info, %address, version = ?status.version().unwrap_or_default(), "serving"),
        }
    }

    fn change(&self, edit: impl FnOnce(&mut Status)) {
        self.status.send_if_modified(|status| {
            if status.is_closed {
                return false;
            }
            let before = status.clone();
            edit(status);
            if (status.mode, status.cause()) != (before.mode, before.cause()) {
                self.log(status);
                // Under the status's lock, which keeps the order.
                self.queue.iter().for_each(|queue| queue.push(Some(status.clone()), false));
            }
            *status != before
        });
    }
}

impl Queue {
    fn push(&self, change: Option<Status>, discard_earlier: bool) {
        let mut changes = self.changes.lock();
        let keep = if discard_earlier { 0 } else { QUEUED_CHANGES - 1 };
        let excess = changes.len().saturating_sub(keep);
        changes.drain(..excess);
        changes.push_back(change);
        self.filled.notify_one();
    }

    fn deliver(&self, mut callback: Callback) {
        loop {
            let mut changes = self.changes.lock();
            self.filled.wait_while(&mut changes, |changes| changes.is_empty());
            let Some(status) = changes.pop_front().flatten() else { return };
            drop(changes);
            // The panic hook has already reported it.
            let _ = catch_unwind(AssertUnwindSafe(|| callback(&status)));
        }
    }
}
