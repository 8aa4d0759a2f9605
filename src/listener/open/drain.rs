//! The phases of one connection's drain, and their deadlines.
//!
//! Every deadline counts from a moment that the server chose. None waits for the peer, which could
//! put it off for ever by withholding its preface or its answer to a PING.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use atomic_waker::AtomicWaker;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

use crate::util::retry;

/// How long streams may still race in after the drain begins. grpc-go waits as long for its PING.
const REFUSE_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    Open,
    /// The peer should be told to go elsewhere.
    Draining,
    /// New streams are refused, and the connection closes once it is idle.
    Refusing,
    /// It must close now, or has.
    Closed,
}

#[derive(Default)]
pub(crate) struct Drain {
    phase: AtomicU8,
    /// Whether the GOAWAY has been queued.
    announced: AtomicBool,
    changed: Notify,
    /// Woken at each change. A connection's halves may be polled from two tasks.
    pub(crate) reader: AtomicWaker,
    pub(super) writer: AtomicWaker,
    plan: Mutex<Option<Box<Plan>>>,
}

struct Plan {
    begin: Instant,
    close: Instant,
    timer: AbortHandle,
}

impl Drain {
    #[inline]
    pub(crate) fn phase(&self) -> Phase {
        [Phase::Open, Phase::Draining, Phase::Refusing, Phase::Closed]
            [usize::from(self.phase.load(SeqCst) & 3)]
    }

    pub(super) fn is_scheduled(&self) -> bool {
        self.plan.lock().is_some()
    }

    /// A second drain can only bring the deadlines forward. Says whether this is the first.
    pub(super) fn schedule(
        self: &Arc<Self>,
        delay: Duration,
        grace: Duration,
        runtime: &Handle,
    ) -> bool {
        let now = Instant::now();
        let (mut begin, mut close) = (retry::after(now, delay), retry::after(now, grace));
        let mut plan = self.plan.lock();
        if self.phase() == Phase::Closed {
            return false;
        }
        if let Some(earlier) = &*plan {
            (begin, close) = (begin.min(earlier.begin), close.min(earlier.close));
            if (begin, close) == (earlier.begin, earlier.close) {
                return false;
            }
            earlier.timer.abort();
        }
        let steps = [
            (begin, Phase::Draining),
            (begin + REFUSE_AFTER, Phase::Refusing),
            (close, Phase::Closed),
        ];
        steps
            .iter()
            .filter(|(due, _)| *due <= now)
            .for_each(|(_, phase)| self.advance(*phase));
        let drain = self.clone();
        let timer = runtime.spawn(async move {
            for (due, phase) in steps {
                sleep_until(due.min(close)).await;
                drain.advance(phase);
            }
        });
        plan.replace(Box::new(Plan {
            begin,
            close,
            timer: timer.abort_handle(),
        }))
        .is_none()
    }

    /// The connection is gone.
    pub(super) fn finish(&self) {
        let mut plan = self.plan.lock();
        self.phase.store(Phase::Closed as u8, SeqCst);
        self.changed.notify_waiters();
        plan.take().inspect(|plan| plan.timer.abort());
    }

    pub(crate) fn announce(&self) {
        self.announced.store(true, SeqCst);
        self.changed.notify_waiters();
    }

    pub(super) fn is_announced(&self) -> bool {
        self.announced.load(SeqCst) || self.phase() == Phase::Closed
    }

    pub(crate) async fn reached(&self, phase: Phase) {
        self.wait_until(|drain| drain.phase() >= phase).await;
    }

    pub(super) async fn wait_until(&self, test: impl Fn(&Self) -> bool) {
        loop {
            let changed = self.changed.notified();
            if test(self) {
                return;
            }
            changed.await;
        }
    }

    fn advance(&self, phase: Phase) {
        self.phase.fetch_max(phase as u8, SeqCst);
        self.changed.notify_waiters();
        self.reader.wake();
        self.writer.wake();
    }
}
