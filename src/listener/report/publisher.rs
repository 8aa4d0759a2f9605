//! Publishes the status, logs its changes and queues them for the application's callback.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};
use tokio::time::Instant;

use super::status::{Mode, Status};
use crate::error::{Error, ErrorKind};
use crate::util::throttle::{Throttle, throttled};

/// How many changes may wait for a slow callback.
const QUEUED_CHANGES: usize = 64;

pub(in crate::listener) type Callback = Box<dyn FnMut(&Status) + Send>;

pub(in crate::listener) struct Publisher {
    status: watch::Sender<Status>,
    callback: Option<CallbackQueue>,
    mode_log: Throttle,
    staleness_log: Throttle,
}

/// What [`Status`] shows of a listener that is serving.
pub(in crate::listener) struct ServingState {
    pub(in crate::listener) version: Arc<str>,
    pub(in crate::listener) routes_versions: BTreeMap<Arc<str>, String>,
    pub(in crate::listener) ambient_error: Option<Error>,
    pub(in crate::listener) obstacle: Option<Error>,
}

struct CallbackQueue {
    changes: broadcast::Sender<Status>,
    /// Set by a normal close, after which the changes that are still queued are of no interest.
    is_cancelled: Arc<AtomicBool>,
}

impl Publisher {
    pub(in crate::listener) fn new(
        address: SocketAddr,
        callback: Option<Callback>,
    ) -> io::Result<Self> {
        Ok(Self {
            status: watch::Sender::new(Status::starting(address)),
            callback: callback.map(CallbackQueue::start).transpose()?,
            mode_log: Throttle::default(),
            staleness_log: Throttle::default(),
        })
    }

    pub(in crate::listener) fn current(&self) -> Status {
        self.status.borrow().clone()
    }

    pub(in crate::listener) fn subscribe(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    /// Waits until the listener has stopped for good, and says why.
    pub(in crate::listener) async fn closed(&self) -> Error {
        let mut changes = self.subscribe();
        let closed = changes.wait_for(Status::is_closed).await;
        let cause = closed.ok().and_then(|status| status.cause().cloned());
        cause.unwrap_or_else(shut_down)
    }

    pub(in crate::listener) fn serving(&self, state: ServingState) {
        self.change(|status| {
            status.mode = Mode::Serving;
            status.error = state.ambient_error;
            status.obstacle = state.obstacle;
            status.version = Some(state.version);
            status.routes_versions = Arc::new(state.routes_versions);
        });
    }

    pub(in crate::listener) fn not_serving(&self, cause: Error) {
        self.change(|status| status.stop_serving(cause));
    }

    pub(in crate::listener) fn shutting_down(&self) {
        self.change(|status| status.is_shutting_down = true);
    }

    /// Only a failure is worth a callback or a log: the application knows of a shutdown that it
    /// asked for.
    pub(in crate::listener) fn close(&self, failure: Option<Error>) {
        // One step, or a late `serving` could come between the failure and the close.
        let close = |status: &mut Status, cause| {
            status.stop_serving(cause);
            status.is_closed = true;
        };
        match failure {
            Some(failure) => self.change(|status| close(status, failure)),
            None => {
                self.publish(|status| {
                    if let Some(queue) = &self.callback {
                        queue.is_cancelled.store(true, Ordering::SeqCst);
                    }
                    close(status, shut_down());
                });
            }
        }
    }

    /// When to log the status again, if the throttle swallowed its latest change.
    pub(in crate::listener) fn log_owed_at(&self) -> Option<Instant> {
        self.mode_log.reopens_at()
    }

    pub(in crate::listener) fn log_status(&self) {
        self.log_mode(&self.current());
    }

    /// Logs with no lock held, since a subscriber may block or ask for the status.
    fn change(&self, edit: impl FnOnce(&mut Status)) {
        let Some((before, after)) = self.publish(edit) else {
            return;
        };
        if differ_in_mode(&before, &after) {
            self.log_mode(&after);
        }
        if let Some(error) = after
            .ambient_error()
            .filter(|_| after.ambient_error() != before.ambient_error())
        {
            let address = after.address();
            throttled!(self.staleness_log, warn, %address, %error,
                "the configuration in force may be stale");
        }
    }

    /// Gives the status before and after, unless the listener had already closed.
    fn publish(&self, edit: impl FnOnce(&mut Status)) -> Option<(Status, Status)> {
        let mut change = None;
        self.status.send_if_modified(|status| {
            if status.is_closed {
                return false;
            }
            let before = status.clone();
            edit(status);
            // Queued under the status's lock, which keeps the order.
            if let Some(queue) = &self.callback
                && (status.is_closed || differ_in_mode(&before, status))
            {
                let _ = queue.changes.send(status.clone());
            }
            let is_modified = *status != before;
            change = Some((before, status.clone()));
            is_modified
        });
        change
    }

    fn log_mode(&self, status: &Status) {
        let address = status.address();
        match status.cause() {
            Some(cause) => throttled!(self.mode_log, warn, %address, %cause, "not serving"),
            None => {
                throttled!(self.mode_log, info, %address, version = ?status.version().unwrap_or_default(),
                    "serving")
            }
        }
    }
}

fn shut_down() -> Error {
    Error::new(ErrorKind::Closed, "the listener has shut down")
}

fn differ_in_mode(before: &Status, after: &Status) -> bool {
    before.mode() != after.mode() || before.cause() != after.cause()
}

impl CallbackQueue {
    fn start(callback: Callback) -> io::Result<Self> {
        let (changes, queued) = broadcast::channel(QUEUED_CHANGES);
        let is_cancelled = Arc::new(AtomicBool::new(false));
        let flag = is_cancelled.clone();
        crate::util::thread::spawn("xds-mode", move || deliver(queued, &flag, callback))?;
        Ok(Self {
            changes,
            is_cancelled,
        })
    }
}

/// Ends with the listener, though handles may keep the sender alive for longer.
fn deliver(
    mut queued: broadcast::Receiver<Status>,
    is_cancelled: &AtomicBool,
    mut callback: Callback,
) {
    loop {
        let status = match queued.blocking_recv() {
            Ok(status) => status,
            // A slow callback misses the oldest changes.
            Err(RecvError::Lagged(_)) => continue,
            Err(RecvError::Closed) => return,
        };
        if is_cancelled.load(Ordering::SeqCst) {
            return;
        }
        // The panic hook has already reported it.
        let _ = catch_unwind(AssertUnwindSafe(|| callback(&status)));
        if status.is_closed {
            return;
        }
    }
}
