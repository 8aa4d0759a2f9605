//! The defence against a flood of requests that are cancelled as soon as they are made.
//!
//! h2 counts only those that are waiting at one moment, and a steady flood can stay below that.

use std::time::Duration;

use tokio::time::Instant;

const PERIOD: Duration = Duration::from_secs(10);
/// How many of the largest bursts that h2 takes may come in one period.
const BURSTS_PER_PERIOD: usize = 4;

#[derive(Default)]
pub(super) struct EarlyResets {
    period_began: Option<Instant>,
    count: usize,
}

impl EarlyResets {
    /// Counts one, and says whether they have become a flood.
    pub(super) fn count(&mut self, largest_burst: usize) -> bool {
        let now = Instant::now();
        if self.period_began.is_none_or(|began| now >= began + PERIOD) {
            *self = Self {
                period_began: Some(now),
                count: 0,
            };
        }
        self.count += 1;
        self.count > largest_burst.saturating_mul(BURSTS_PER_PERIOD)
    }
}
