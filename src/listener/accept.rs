//! `accept`, with its errors classified and retried.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use super::Shared;
use crate::error::{Error, ErrorKind};
use crate::util::retry::Backoff;
use crate::util::throttle::throttled;

/// After this many errors in a row even those of single connections cause a wait, so that no
/// errno can spin the loop.
const IMMEDIATE_RETRIES: u32 = 16;

#[derive(Clone)]
pub(super) struct Acceptor {
    socket: Arc<TcpListener>,
    retries: Retries,
    /// Kept here, not in the future, so that a cancelled wait is resumed.
    resume_at: Option<Instant>,
}

impl Acceptor {
    pub(super) fn new(socket: TcpListener, backoff: Backoff) -> Self {
        Self {
            socket: Arc::new(socket),
            retries: Retries {
                backoff,
                in_a_row: 0,
            },
            resume_at: None,
        }
    }

    /// Cancel-safe. A fatal error also stops the listener.
    pub(super) async fn accept(
        &mut self,
        shared: &Shared,
    ) -> Result<(TcpStream, SocketAddr), Error> {
        loop {
            if let Some(resume_at) = self.resume_at {
                tokio::time::sleep_until(resume_at).await;
                self.resume_at = None;
            }
            let accepted = tokio::select! {
                biased;
                accepted = self.socket.accept() => accepted,
                cause = shared.closed() => return Err(cause),
            };
            let error = match accepted {
                Ok(accepted) => {
                    self.retries.succeeded();
                    return Ok(accepted);
                }
                Err(error) => error,
            };
            shared.counters.lock().accept_errors += 1;
            let address = shared.address;
            match self.retries.failed(&error) {
                Reaction::Retry => {
                    tracing::debug!(%address, %error, "a connection failed before it was accepted")
                }
                Reaction::Wait(delay) => {
                    throttled!(shared.logs.accept, warn, %address, %error, ?delay, "cannot accept connections; retrying");
                    self.resume_at = Some(Instant::now() + delay);
                }
                Reaction::GiveUp => {
                    let error = Error::new(
                        ErrorKind::Socket,
                        format_args!("the socket on {address} is broken: {error}"),
                    );
                    shared.close(Some(error.clone()), None);
                    return Err(error);
                }
            }
        }
    }
}

#[derive(Clone)]
struct Retries {
    backoff: Backoff,
    in_a_row: u32,
}

#[derive(Debug, PartialEq)]
enum Reaction {
    Retry,
    Wait(Duration),
    GiveUp,
}

impl Retries {
    fn succeeded(&mut self) {
        if std::mem::take(&mut self.in_a_row) > 0 {
            self.backoff.reset();
        }
    }

    /// By errno, because `io::ErrorKind` is too coarse. accept(2) lists the errors that were
    /// already pending on the new connection.
    fn failed(&mut self, error: &io::Error) -> Reaction {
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
            _ => false,
        };
        if of_one_connection && self.in_a_row <= IMMEDIATE_RETRIES {
            Reaction::Retry
        } else {
            Reaction::Wait(self.backoff.next_delay())
        }
    }
}

#[cfg(test)]
mod tests {
    use libc::*;

    use super::*;

    fn retries() -> Retries {
        Retries {
            backoff: crate::listener::XdsListener::builder().backoff,
            in_a_row: 0,
        }
    }

    fn fail(retries: &mut Retries, errno: i32) -> Reaction {
        retries.failed(&io::Error::from_raw_os_error(errno))
    }

    fn wait(millis: u64) -> Reaction {
        Reaction::Wait(Duration::from_millis(millis))
    }

    #[test]
    fn only_a_broken_socket_is_fatal() {
        for errno in [
            EINTR,
            ECONNABORTED,
            ECONNRESET,
            ETIMEDOUT,
            ENETDOWN,
            EPROTO,
            EHOSTUNREACH,
            EOPNOTSUPP,
            EPERM,
        ] {
            assert_eq!(fail(&mut retries(), errno), Reaction::Retry, "{errno}");
        }
        for errno in [EMFILE, ENFILE, ENOBUFS, ENOMEM, 9999] {
            assert_eq!(fail(&mut retries(), errno), wait(5), "{errno}");
        }
        for errno in [EBADF, EINVAL, ENOTSOCK, EFAULT] {
            assert_eq!(fail(&mut retries(), errno), Reaction::GiveUp, "{errno}");
        }
    }

    #[test]
    fn waits_start_at_5_ms_double_to_a_second_and_reset_on_success() {
        let retries = &mut retries();
        for millis in [5, 10, 20, 40, 80, 160, 320, 640, 1000, 1000] {
            assert_eq!(fail(retries, EMFILE), wait(millis));
        }
        retries.succeeded();
        assert_eq!(fail(retries, EMFILE), wait(5));
    }

    #[test]
    fn no_errno_can_spin_the_loop() {
        let retries = &mut retries();
        assert!((0..IMMEDIATE_RETRIES).all(|_| fail(retries, EPROTO) == Reaction::Retry));
        assert_eq!(
            [fail(retries, EPROTO), fail(retries, EPROTO)],
            [wait(5), wait(10)]
        );
    }
}
