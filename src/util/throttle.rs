//! Keeps events that a peer or a control plane can repeat from flooding the log.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(10);
const EVENTS_PER_PERIOD: u32 = 5;

/// Lets a few events through in each period.
#[derive(Debug, Default)]
pub(crate) struct Throttle(Mutex<Period>);

#[derive(Debug, Default)]
struct Period {
    began: Option<Instant>,
    passed: u32,
    suppressed: u64,
}

impl Throttle {
    /// If the latest event was suppressed, when the next would pass.
    pub(crate) fn reopens_at(&self) -> Option<Instant> {
        let period = self.0.lock();
        if period.suppressed == 0 {
            return None;
        }
        period.began.map(|began| began + PERIOD)
    }

    /// If this event may be logged, how many were suppressed since the last that was.
    pub(crate) fn pass(&self) -> Option<u64> {
        let now = Instant::now();
        let mut period = self.0.lock();
        if period.began.is_none_or(|began| now >= began + PERIOD) {
            period.began = Some(now);
            period.passed = 0;
        }
        if period.passed == EVENTS_PER_PERIOD {
            period.suppressed += 1;
            return None;
        }
        period.passed += 1;
        Some(std::mem::take(&mut period.suppressed))
    }
}

/// A `tracing` event behind a [`Throttle`], with a `suppressed` field when any were.
macro_rules! throttled {
    ($throttle:expr, $level:ident, $($event:tt)*) => {
        if let Some(suppressed) = $throttle.pass() {
            let suppressed = (suppressed > 0).then_some(suppressed);
            tracing::$level!(suppressed, $($event)*);
        }
    };
}
pub(crate) use throttled;
