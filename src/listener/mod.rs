//! The listener: a socket whose mode and filter chains come from an xDS client.
//!
//! Configuration flows from the client through [`machine`] into [`shared`], driven by the task in
//! [`driver`]. Connections flow from [`accept`] through [`admission`] to the caller.

mod accept;
mod admission;
mod builder;
mod connection;
mod drain;
mod driver;
mod handle;
mod health;
mod incoming;
mod info;
mod inspect;
mod machine;
mod read_ahead;
mod reporter;
mod running;
mod shared;
#[cfg(test)]
mod simulation;
mod socket;
mod stats;
mod status;
mod tracked;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::accept::Acceptor;
pub(crate) use self::admission::{Admitted, Handshake, Terms, timed_out};
pub use self::builder::ListenerBuilder;
pub use self::connection::Connection;
pub(crate) use self::drain::{Drain, Phase};
pub use self::handle::ListenerHandle;
pub use self::incoming::Incoming;
pub use self::info::ConnectionInfo;
pub(crate) use self::running::{RunningRpc, Side};
pub(crate) use self::shared::Shared;
pub use self::socket::BindOptions;
pub(crate) use self::socket::StreamOptions;
pub use self::stats::{ConnectionCounts, ListenerStats, PolicyCount};
pub use self::status::{Mode, Status};
use crate::client::XdsClient;
use crate::error::Error;

/// A TCP listener that serves when, and as, its Listener resource says.
///
/// Hand it to an [`XdsServer`](crate::XdsServer), or call [`accept`](Self::accept) and speak any
/// protocol. Used alone it enforces **no routes**, and it closes connections whose chain has TLS
/// unless [`ListenerBuilder::credentials`] is set, or RBAC unless it is used through
/// [`PolicyLayer::split`](crate::PolicyLayer::split).
///
/// Dropping it closes the socket, cancels its watches and drains its connections.
pub struct XdsListener {
    pub(crate) shared: Arc<Shared>,
    pub(crate) terms: Arc<Terms>,
    pub(crate) stream_options: StreamOptions,
    acceptor: Acceptor,
    announced: Option<Arc<Terms>>,
    handshakes: JoinSet<Option<Connection>>,
    driver: JoinSet<()>,
}

impl XdsListener {
    /// Subscribes to the Listener for the socket's address, with the default options.
    ///
    /// It fails if the client cannot name that Listener, or outside a tokio runtime. Trouble with
    /// the control plane is never an error here: see [`handle`](Self::handle).
    pub fn new(socket: TcpListener, client: impl XdsClient) -> Result<Self, Error> {
        Self::builder().build(socket, client)
    }

    /// Starts from the default options.
    pub fn builder() -> ListenerBuilder {
        ListenerBuilder::new()
    }

    /// The address that the socket is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.shared.address
    }

    /// A view of the mode and the counters, which outlives the listener.
    pub fn handle(&self) -> ListenerHandle {
        ListenerHandle(self.shared.clone())
    }

    /// Waits for a connection that matches a filter chain, and has finished any TLS handshake.
    ///
    /// Temporary errors are retried, so an error means that the socket is broken for good.
    /// Cancel-safe: no connection is lost, and no backoff is forgotten.
    pub async fn accept(&mut self) -> Result<Connection, Error> {
        self.announce_owner();
        loop {
            tokio::select! {
                biased;
                Some(done) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = done {
                        return Ok(connection);
                    }
                }
                accepted = self.acceptor.accept(&self.shared) => {
                    match Admitted::new(accepted?, &self.shared, &self.terms, &self.stream_options) {
                        Some(admitted) if admitted.needs_handshake() => {
                            self.handshakes.spawn(async { Some(admitted.establish().await?.0) });
                        }
                        // With no handshake this is ready at once, so it cannot be cancelled halfway.
                        Some(admitted) => if let Some((connection, _)) = admitted.establish().await {
                            return Ok(connection);
                        },
                        None => {}
                    }
                }
            }
        }
    }

    /// Turns it into the stream that `tonic::transport::Server::serve_with_incoming` takes.
    ///
    /// See [`Incoming`] for what that gives up.
    pub fn into_incoming(self) -> Incoming {
        Incoming::new(self)
    }

    /// Like dropping it, but returns only once the socket is closed.
    pub async fn close(self) {
        self.close_with_grace(None).await;
    }

    pub(crate) async fn close_with_grace(mut self, grace: Option<std::time::Duration>) {
        self.shared.close(None, grace);
        self.handshakes.shutdown().await;
        self.driver.shutdown().await;
    }

    /// The next connection that is not refused, before any handshake. Cancel-safe.
    pub(crate) async fn admit(&mut self) -> Result<Admitted, Error> {
        self.announce_owner();
        loop {
            let accepted = self.acceptor.accept(&self.shared).await?;
            if let Some(admitted) =
                Admitted::new(accepted, &self.shared, &self.terms, &self.stream_options)
            {
                return Ok(admitted);
            }
        }
    }

    /// Health waits for this: until something accepts, connections hang in the backlog.
    fn announce_owner(&mut self) {
        let is_known = self
            .announced
            .as_ref()
            .is_some_and(|terms| Arc::ptr_eq(terms, &self.terms));
        if !is_known {
            self.announced = Some(self.terms.clone());
            self.shared.owner.send_replace(self.announced.clone());
        }
    }
}

impl Drop for XdsListener {
    fn drop(&mut self) {
        self.shared.close(None, None);
    }
}

impl fmt::Debug for XdsListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("XdsListener")
            .field(&self.handle().status())
            .finish()
    }
}
