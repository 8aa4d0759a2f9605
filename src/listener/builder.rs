//! The listener's options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::accept::Acceptor;
use super::driver::Driver;
use super::reporter::{Callback, Reporter};
use super::{Shared, Status, StreamOptions, Terms, XdsListener};
use crate::client::XdsClient;
use crate::error::{Error, ErrorKind};
use crate::tls::Credentials;
use crate::util::retry::Backoff;

#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) drain_grace: Duration,
    pub(crate) policy_in_place: bool,
    pub(super) drain_spread: Duration,
    pub(super) drain_all: bool,
    pub(super) handshake_timeout: Duration,
    pub(super) warming_timeout: Duration,
    pub(super) max_connections: usize,
    pub(super) max_handshakes: usize,
}

/// Builds an [`XdsListener`].
#[must_use]
pub struct ListenerBuilder {
    pub(super) options: Options,
    stream_options: StreamOptions,
    credentials: Credentials,
    pub(super) backoff: Backoff,
    callback: Option<Callback>,
}

impl ListenerBuilder {
    pub(super) fn new() -> Self {
        let options = Options {
            drain_grace: Duration::from_secs(600),
            policy_in_place: false,
            drain_spread: Duration::ZERO,
            drain_all: false,
            handshake_timeout: Duration::from_secs(120),
            warming_timeout: Duration::from_secs(60),
            max_connections: usize::MAX,
            max_handshakes: 16_384,
        };
        Self {
            options,
            stream_options: StreamOptions::default(),
            credentials: Credentials::unchosen(),
            backoff: Backoff::doubling(Duration::from_millis(5), Duration::from_secs(1)),
            callback: None,
        }
    }

    /// Calls `callback` when the mode changes, and again whenever the cause of not serving does.
    ///
    /// It runs on a thread of its own, in order, so it may block or panic. If it falls far behind,
    /// the oldest changes are skipped. Changes after the listener has closed are not reported.
    pub fn on_mode_change(mut self, callback: impl FnMut(&Status) + Send + 'static) -> Self {
        self.callback = Some(Box::new(callback));
        self
    }

    /// Makes [`XdsListener::accept`] do TLS handshakes. [`XdsServer`](crate::XdsServer) uses its own
    /// credentials instead. Default: plaintext, and a connection whose chain has TLS is closed.
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        self.credentials = credentials;
        self
    }

    /// How long a connection may live once its drain is decided. Default: 10 minutes.
    pub fn drain_grace(mut self, grace: Duration) -> Self {
        self.options.drain_grace = grace;
        self
    }

    /// Applies a change of routes or HTTP filters to open connections, with no drain. Default: off,
    /// as gRFC A36 prescribes.
    ///
    /// The next RPC uses the new policy. A running RPC that it would refuse is ended after the
    /// drain grace time. A change of TLS settings or of the chain's name still drains.
    pub fn policy_in_place(mut self, enabled: bool) -> Self {
        self.options.policy_in_place = enabled;
        self
    }

    /// Starts each drain at a random moment of `window`, so that clients do not all reconnect at
    /// once. Default: zero. At most half of the drain grace time is used.
    ///
    /// While a connection waits, its new RPCs are judged by the new policy. A change of TLS
    /// settings, a removed chain and a deleted Listener do not wait.
    pub fn drain_spread(mut self, window: Duration) -> Self {
        self.options.drain_spread = window;
        self
    }

    /// Also drains the connections that a changed Listener would serve just as before, as gRFC A36
    /// prescribes. Default: off. It has no effect with [`policy_in_place`](Self::policy_in_place).
    pub fn drain_all_on_update(mut self, enabled: bool) -> Self {
        self.options.drain_all = enabled;
        self
    }

    /// One deadline for TLS inspection, the wait for certificates, the TLS handshake and, under
    /// [`XdsServer`](crate::XdsServer), the HTTP/2 preface. Default: 120 seconds.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.options.handshake_timeout = timeout;
        self
    }

    /// How long a new Listener waits for its routes before it becomes active without them, for
    /// clients that have no timer of their own. Default: 60 seconds.
    pub fn warming_timeout(mut self, timeout: Duration) -> Self {
        self.options.warming_timeout = timeout;
        self
    }

    /// Closes new connections while this many are open, so that descriptors remain for the control
    /// plane and for certificate files. Default: no cap.
    pub fn max_connections(mut self, max: usize) -> Self {
        self.options.max_connections = max;
        self
    }

    /// Closes new connections while this many are in their handshake. Default: 16,384.
    pub fn max_pending_handshakes(mut self, max: usize) -> Self {
        self.options.max_handshakes = max;
        self
    }

    /// The wait after a temporary accept error: `first`, doubling up to `max`. Default: 5 ms to
    /// 1 s. Values are kept between 1 ms and an hour.
    pub fn accept_backoff(mut self, first: Duration, max: Duration) -> Self {
        let bounded =
            |delay: Duration| delay.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        self.backoff = Backoff::doubling(bounded(first), bounded(max));
        self
    }

    /// Sets `TCP_NODELAY` on accepted sockets. Default: on.
    pub fn tcp_nodelay(mut self, enabled: bool) -> Self {
        self.stream_options.nodelay = Some(enabled);
        self
    }

    /// Sends TCP keepalive probes on accepted sockets that have been idle this long, or never.
    /// Default: after 15 seconds and then every 15 seconds, as in grpc-go.
    pub fn tcp_keepalive(mut self, idle: impl Into<Option<Duration>>) -> Self {
        self.stream_options.keepalive = idle.into().into();
        self
    }

    /// Builds it; see [`XdsListener::new`].
    pub fn build(self, socket: TcpListener, client: impl XdsClient) -> Result<XdsListener, Error> {
        let unusable = |cause: &dyn fmt::Display| {
            Error::new(
                ErrorKind::Socket,
                format_args!("cannot start the listener: {cause}"),
            )
        };
        let runtime = Handle::try_current().map_err(|e| unusable(&e))?;
        let address = socket.local_addr().map_err(|e| unusable(&e))?;
        let name = client.listener_name(address)?;
        let reporter = Reporter::new(address, self.callback).map_err(|e| unusable(&e))?;
        let shared = Arc::new(Shared::new(
            address,
            client.node_id(),
            self.options,
            reporter,
            runtime,
        ));
        let acceptor = Acceptor::new(socket, self.backoff);
        let mut driver = JoinSet::new();
        driver.spawn(Driver::new(shared.clone(), Box::new(client), name).run(acceptor.clone()));
        Ok(XdsListener {
            shared,
            terms: Arc::new(Terms {
                credentials: self.credentials,
                enforces_filters: false,
                is_xds_server: false,
            }),
            stream_options: self.stream_options,
            acceptor,
            announced: None,
            handshakes: JoinSet::new(),
            driver,
        })
    }
}

impl fmt::Debug for ListenerBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenerBuilder")
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
