//! A count with a cap.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::Notify;

pub(in crate::listener) struct Places {
    pub(super) max: usize,
    taken: AtomicUsize,
    emptied: Notify,
}

/// Is given back when dropped.
pub(super) struct Place(Arc<Places>);

impl Places {
    pub(super) fn new(max: usize) -> Arc<Self> {
        Arc::new(Self {
            max,
            taken: AtomicUsize::new(0),
            emptied: Notify::new(),
        })
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<Place> {
        let had_room = self.taken.fetch_add(1, Ordering::SeqCst) < self.max;
        // Made in any case: if there was no room, dropping it takes the count back.
        let place = Place(self.clone());
        had_room.then_some(place)
    }

    /// Waits until none is taken.
    pub(in crate::listener) async fn all_free(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.taken.load(Ordering::SeqCst) == 0 {
                return;
            }
            emptied.await;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if self.0.taken.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.emptied.notify_waiters();
        }
    }
}
