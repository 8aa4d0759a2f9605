//! The listener as a stream.

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio_stream::Stream;

use super::{Connection, XdsListener};

type Next = Pin<Box<dyn Future<Output = Option<(XdsListener, Connection)>> + Send>>;

/// A listener's connections, for `tonic::transport::Server::serve_with_incoming`.
///
/// Compared with [`XdsServer`](crate::XdsServer), this gives up:
///
/// - **Graceful drains.** tonic cannot send a GOAWAY to one connection. So a connection's I/O fails
///   at the drain deadline, and at once if it would now be refused, whatever RPCs are running.
/// - **Routes and RBAC.** A connection whose chain has RBAC is closed, and routes are ignored,
///   unless the stream comes from [`PolicyLayer::split`](crate::PolicyLayer::split).
/// - **[`ConnectionInfo`](crate::ConnectionInfo) and `peer_certs` in handlers**, with the same exception.
/// - **The deadline for the HTTP/2 preface.**
///
/// tonic would retry an error without a pause, so a broken socket ends the stream instead.
/// [`Status::cause`](crate::Status::cause) then says why.
pub struct Incoming<C = Connection> {
    next: Option<Next>,
    wrap: fn(Connection) -> C,
}

impl Incoming {
    pub(super) fn new(listener: XdsListener) -> Self {
        Self::wrapping(listener, std::convert::identity)
    }
}

impl<C> Incoming<C> {
    pub(crate) fn wrapping(listener: XdsListener, wrap: fn(Connection) -> C) -> Self {
        Self {
            next: Some(next(listener)),
            wrap,
        }
    }
}

/// The future owns the listener, and hands it back with the connection.
fn next(mut listener: XdsListener) -> Next {
    Box::pin(async move {
        let connection = listener.accept().await.ok()?;
        Some((listener, connection))
    })
}

impl<C> Stream for Incoming<C> {
    type Item = Result<C, Infallible>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(pending) = &mut self.next else {
            return Poll::Ready(None);
        };
        let (listener, connection) = ready!(pending.as_mut().poll(cx)).unzip();
        self.next = listener.map(next);
        Poll::Ready(connection.map(self.wrap).map(Ok))
    }
}

impl<C> fmt::Debug for Incoming<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming").finish_non_exhaustive()
    }
}
