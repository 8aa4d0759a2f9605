//! The serving mode, and what else the application can know of a listener's state.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::error::Error;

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
    pub(super) mode: Mode,
    /// The cause of not serving, or the ambient error while serving.
    pub(super) error: Option<Error>,
    pub(super) obstacle: Option<Error>,
    pub(super) version: Option<Arc<str>>,
    pub(super) routes_versions: Arc<BTreeMap<Arc<str>, String>>,
    pub(super) is_shutting_down: bool,
    pub(super) is_closed: bool,
}

impl Status {
    pub(super) fn starting(address: SocketAddr) -> Self {
        Self {
            address,
            mode: Mode::Starting,
            error: None,
            obstacle: None,
            version: None,
            routes_versions: Arc::default(),
            is_shutting_down: false,
            is_closed: false,
        }
    }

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
        self.error
            .as_ref()
            .filter(|_| self.mode == Mode::NotServing)
    }

    /// While serving, why the Listener or its routes may be stale: a rejected update or an outage,
    /// for example.
    pub fn ambient_error(&self) -> Option<&Error> {
        self.error.as_ref().filter(|_| self.mode == Mode::Serving)
    }

    /// While serving, why no call can succeed: nothing accepts yet, or every chain lacks its
    /// certificates or its routes, or is one that the credentials refuse.
    pub fn obstacle(&self) -> Option<&Error> {
        self.obstacle.as_ref()
    }

    /// The version of the Listener in force. One that is ACKed may still be waiting for its routes.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref()
    }

    /// The version in force of a route configuration that the Listener names.
    pub fn routes_version(&self, name: &str) -> Option<&str> {
        self.routes_versions.get(name).map(String::as_str)
    }

    /// Whether it is serving, and shutdown has not begun. A health check should also ask for
    /// [`obstacle`](Self::obstacle), as [`Admin`](crate::Admin)'s does.
    pub fn is_ready(&self) -> bool {
        self.mode == Mode::Serving && !self.is_shutting_down
    }

    /// Whether the listener has stopped for good.
    pub(in crate::listener) fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// The NACK of this version of the Listener, if that is the latest news of it.
    pub(in crate::listener) fn rejection_of(&self, version: &str) -> Option<&Error> {
        self.error.as_ref().filter(|error| error.rejects(version))
    }

    pub(super) fn stop_serving(&mut self, cause: Error) {
        self.mode = Mode::NotServing;
        self.error = Some(cause);
        self.obstacle = None;
        self.version = None;
        self.routes_versions = Arc::default();
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is {}", self.address, self.mode)?;
        self.cause().map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}
