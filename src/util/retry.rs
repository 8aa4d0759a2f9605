//! Exponential delays. The `backoff` crate is unmaintained, so no other module names it.

use std::time::Duration;

use backoff::backoff::Backoff as _;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};

#[derive(Clone, Debug)]
pub(crate) struct Backoff {
    delays: ExponentialBackoff,
    jitter: f64,
}

impl Backoff {
    /// Doubles from `first` to `max`, with no jitter.
    pub(crate) fn doubling(first: Duration, max: Duration) -> Self {
        Self::new(first, max, 2.0, 0.0)
    }

    /// gRPC's connection backoff.
    pub(crate) fn grpc() -> Self {
        Self::new(Duration::from_secs(1), Duration::from_secs(120), 1.6, 0.2)
    }

    fn new(first: Duration, max: Duration, multiplier: f64, jitter: f64) -> Self {
        // The crate's defaults give up after 15 minutes, and its jitter can exceed the maximum.
        let delays = ExponentialBackoffBuilder::new()
            .with_initial_interval(first.min(max))
            .with_max_interval(max)
            .with_multiplier(multiplier)
            .with_randomization_factor(0.0)
            .with_max_elapsed_time(None)
            .build();
        Self { delays, jitter }
    }

    pub(crate) fn next_delay(&mut self) -> Duration {
        let max = self.delays.max_interval;
        let delay = self.delays.next_backoff().unwrap_or(max);
        jittered(delay, self.jitter).min(max)
    }

    pub(crate) fn reset(&mut self) {
        self.delays.reset();
    }
}

/// `duration`, changed at random by up to `fraction` of itself either way.
pub(crate) fn jittered(duration: Duration, fraction: f64) -> Duration {
    if fraction == 0.0 {
        return duration;
    }
    let factor = 1.0 + fraction * (2.0 * fastrand::f64() - 1.0);
    Duration::try_from_secs_f64(duration.as_secs_f64() * factor).unwrap_or(duration)
}

/// `from + delay`, where users may say "never" with `Duration::MAX`.
pub(crate) fn after(from: tokio::time::Instant, delay: Duration) -> tokio::time::Instant {
    const DECADE: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
    from + delay.min(DECADE)
}

/// Sleeps until `deadline`, or for ever.
pub(crate) async fn until(deadline: Option<tokio::time::Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
