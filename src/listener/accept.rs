//! `accept`, with its errors classified and retried.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use super::open::OpenConnections;
use super::report::Topic;
use crate::error::{Error, ErrorKind};
use crate::util::retry::Backoff;
use crate::util::throttle::throttled;

/// After this many errors in a row even those of single connections cause a wait, so that no
/// errno can spin the loop.
pub(super) const IMMEDIATE_RETRIES: u32 = 16;

/// The owner has one and the driver another, for the same socket.
#[derive(Clone)]
pub(super) struct Acceptor {
    socket: Arc<TcpListener>,
    open: Arc<OpenConnections>,
    retries: Retries,
    /// Kept here, not in the future, so that a cancelled wait is resumed.
    resume_at: Option<Instant>,
}

impl Acceptor {
    pub(super) fn new(socket: TcpListener, open: Arc<OpenConnections>, backoff: Backoff) -> Self {
        Self {
            socket: Arc::new(socket),
            open,
            retries: Retries::new(backoff),
            resume_at: None,
        }
    }

    /// Cancel-safe. A fatal error also stops the listener.
    pub(super) async fn accept(&mut self) -> Result<(TcpStream, SocketAddr), Error> {
        loop {
            if let Some(resume_at) = self.resume_at {
                tokio::time::sleep_until(resume_at).await;
                self.resume_at = None;
            }
            let accepted = tokio::select! {
                biased;
                accepted = self.socket.accept() => accepted,
                cause = self.open.report.status.closed() => return Err(cause),
            };
            match accepted {
                Ok(accepted) => {
                    self.retries.succeeded();
                    return Ok(accepted);
                }
                Err(error) => self.handle_error(&error)?,
            }
        }
    }

    fn handle_error(&mut self, error: &io::Error) -> Result<(), Error> {
        let report = &self.open.report;
        let address = report.address();
        report.counters().accept_errors += 1;
        match self.retries.failed(error) {
            Reaction::Retry => {
                tracing::debug!(%address, %error, "a connection failed before it was accepted");
            }
            Reaction::Wait(delay) => {
                let log = report.throttle(Topic::Accept);
                throttled!(log, warn, %address, %error, ?delay,
                    "cannot accept connections; retrying");
                self.resume_at = Some(Instant::now() + delay);
            }
            Reaction::GiveUp => {
                let cause = format!("the socket on {address} is broken: {error}");
                let error = Error::new(ErrorKind::Socket, cause);
                self.open.close(Some(error.clone()), None);
                return Err(error);
            }
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Retries {
    backoff: Backoff,
    in_a_row: u32,
}

#[derive(Debug, PartialEq)]
pub(super) enum Reaction {
    Retry,
    Wait(Duration),
    GiveUp,
}

impl Retries {
    pub(super) fn new(backoff: Backoff) -> Self {
        Self {
            backoff,
            in_a_row: 0,
        }
    }

    pub(super) fn succeeded(&mut self) {
        if std::mem::take(&mut self.in_a_row) > 0 {
            self.backoff.reset();
        }
    }

    /// By errno, because `io::ErrorKind` is too coarse. accept(2) lists the errors that were
    /// already pending on the new connection.
    pub(super) fn failed(&mut self, error: &io::Error) -> Reaction {
        use libc::*;
        self.in_a_row = self.in_a_row.saturating_add(1);
        let of_one_connection = match error.raw_os_error() {
            Some(EBADF | EINVAL | ENOTSOCK | EFAULT) => return Reaction::GiveUp,
            Some(
                EINTR | EPERM | ECONNABORTED | ECONNRESET | ETIMEDOUT | EPROTO | ENOPROTOOPT
                | EOPNOTSUPP,
            ) => true,
            Some(ENETDOWN | ENETUNREACH | EHOSTDOWN | EHOSTUNREACH) => true,
            #[cfg(target_os = "linux")]
            Some(ENONET) => true,
            // A lack of descriptors or memory, or something unknown: waiting may help.
            _ => false,
        };
        if of_one_connection && self.in_a_row <= IMMEDIATE_RETRIES {
            Reaction::Retry
        } else {
            Reaction::Wait(self.backoff.next_delay())
        }
    }
}
