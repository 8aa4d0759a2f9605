//! What the client knows about one resource, and who is watching it (gRFC A88).

use std::time::SystemTime;

use crate::error::Error;
use crate::resource::{Listener, Resource, RouteConfiguration};
use crate::watch::WatchState;

/// Passes a resource's state on to one watch.
pub(super) type Sink = Box<dyn Fn(WatchState<&Cached>) + Send>;

pub(super) struct Watcher {
    pub(super) id: u64,
    pub(super) sink: Sink,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Listener(Listener),
    Routes(RouteConfiguration),
    /// Of a type that only the application knows.
    Other,
}

#[derive(Clone, Debug)]
pub(super) struct Cached {
    pub(super) resource: Resource,
    pub(super) value: Value,
    pub(super) version: String,
    pub(super) received: SystemTime,
}

/// The latest thing to go wrong with a resource.
#[derive(Clone, Debug)]
pub(super) struct Fault {
    pub(super) kind: FaultKind,
    pub(super) error: Error,
    /// The version that was rejected, or that brought the error.
    pub(super) version: String,
    pub(super) noticed: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum FaultKind {
    Nacked,
    DoesNotExist,
    ReceivedError,
    Timeout,
}

/// An encoding that failed validation. Control planes answer a NACK by sending it again.
#[derive(Clone, Debug)]
pub(super) struct Rejected {
    pub(super) resource: Resource,
    pub(super) error: Error,
    pub(super) judged: std::time::Instant,
}

/// The earlier verdicts that can save validating a resource.
pub(super) struct Known {
    /// As it was asked for.
    pub(super) name: String,
    pub(super) cached: Option<Cached>,
    pub(super) rejected: Option<Rejected>,
}

#[derive(Default)]
pub(super) struct Entry {
    pub(super) rejected: Option<Rejected>,
    pub(super) cached: Option<Cached>,
    pub(super) fault: Option<Fault>,
    /// An entry with none stays until the control plane has been told. A watch that starts before
    /// then needs the cached resource, because the control plane would not send it again.
    pub(super) watchers: Vec<Watcher>,
}

impl Entry {
    /// Whether nothing at all has been heard about it.
    pub(super) fn is_requested(&self) -> bool {
        self.cached.is_none() && self.fault.is_none()
    }

    pub(super) fn fault_kind(&self) -> Option<FaultKind> {
        self.fault.as_ref().map(|fault| fault.kind)
    }

    pub(super) fn known(&self, name: &str) -> Known {
        Known {
            name: name.to_owned(),
            cached: self.cached.clone(),
            rejected: self.rejected.clone(),
        }
    }

    pub(super) fn is_watched(&self) -> bool {
        !self.watchers.is_empty()
    }

    pub(super) fn fail(&mut self, kind: FaultKind, error: Error, version: &str, evict: bool) {
        self.fault = Some(Fault {
            kind,
            error,
            version: version.into(),
            noticed: SystemTime::now(),
        });
        if evict {
            self.cached = None;
        }
    }

    /// `outage` is the connectivity error of the control plane in use, if it has one.
    pub(super) fn state(&self, outage: Option<&Error>) -> WatchState<&Cached> {
        let fault = self.fault.as_ref().map(|fault| &fault.error);
        // An outage lasts until a response, so it must not hide that a silent control plane lacks
        // the resource.
        let error = if self.cached.is_some() {
            outage.or(fault)
        } else {
            fault.or(outage)
        };
        match (&self.cached, error.cloned()) {
            (Some(resource), ambient_error) => WatchState::Ready {
                resource,
                ambient_error,
            },
            (None, Some(error)) => WatchState::Failed(error),
            (None, None) => WatchState::Pending,
        }
    }

    pub(super) fn publish(&self, outage: Option<&Error>) {
        for watcher in &self.watchers {
            (watcher.sink)(self.state(outage));
        }
    }
}
