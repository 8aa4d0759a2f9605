//! The application's view of a listener.

use std::fmt;
use std::sync::Arc;

use tokio_stream::wrappers::WatchStream;

use super::{ListenerStats, Mode, Shared, Status};
use crate::error::{Error, ErrorKind};

/// Reads and awaits a listener's state. Cloning is cheap, and it does not keep the listener open.
#[derive(Clone)]
pub struct ListenerHandle(pub(super) Arc<Shared>);

impl ListenerHandle {
    /// The current state.
    pub fn status(&self) -> Status {
        self.0.reporter.status.borrow().clone()
    }

    /// Waits until the mode is [`Mode::Serving`]. Fails only if the listener closes first.
    pub async fn serving(&self) -> Result<Status, Error> {
        self.wait_for(|status| status.mode() == Mode::Serving).await
    }

    /// Waits until the Listener of this version is in force, on open connections too.
    /// Fails if the client rejects that version, or if the listener closes first.
    pub async fn active(&self, version: &str) -> Result<Status, Error> {
        let is_active = |status: &Status| status.version() == Some(version);
        let rejection =
            |status: &Status| status.error.clone().filter(|error| error.rejects(version));
        let status = self
            .wait_for(|status| is_active(status) || rejection(status).is_some())
            .await?;
        match rejection(&status) {
            Some(error) if !is_active(&status) => Err(error),
            _ => Ok(status),
        }
    }

    /// Waits for a state that passes `test`. Fails only if the listener closes first.
    ///
    /// States in quick succession may coalesce. To see each change of mode, use
    /// [`ListenerBuilder::on_mode_change`](crate::ListenerBuilder::on_mode_change).
    pub async fn wait_for(&self, mut test: impl FnMut(&Status) -> bool) -> Result<Status, Error> {
        let mut changes = self.0.reporter.status.subscribe();
        loop {
            // Cloned, so that `test` runs with no lock held.
            let status = changes.borrow_and_update().clone();
            if test(&status) {
                return Ok(status);
            }
            if status.is_closed || changes.changed().await.is_err() {
                return Err(Error::new(ErrorKind::Closed, status));
            }
        }
    }

    /// A snapshot of the counters. Its cost grows with the number of open connections.
    pub fn stats(&self) -> ListenerStats {
        ListenerStats::of(&self.0)
    }

    pub(crate) fn changes(&self) -> WatchStream<Status> {
        WatchStream::new(self.0.reporter.status.subscribe())
    }
}

impl fmt::Debug for ListenerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ListenerHandle")
            .field(&self.status())
            .finish()
    }
}
