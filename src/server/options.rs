//! The server's options.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioTimer};

use super::XdsServer;
use crate::listener::StreamOptions;
use crate::{Error, ErrorKind};

/// hyper's own default, 200, would stall busy clients without a word.
const MAX_CONCURRENT_STREAMS: u32 = 10_000;

#[derive(Debug, Default)]
pub(super) struct Options {
    pub(super) tcp: StreamOptions,
    pub(super) timeout: Option<Duration>,
    pub(super) concurrency_limit: Option<usize>,
    pub(super) load_shed: bool,
    pub(super) trace: Option<TraceFn>,
    pub(super) max_age: Option<Duration>,
    pub(super) max_age_grace: Option<Duration>,
    pub(super) lame_duck: Duration,
    pub(super) shutdown_grace: Option<Duration>,
    stream_window: Option<u32>,
    connection_window: Option<u32>,
    adaptive_window: bool,
    max_streams: Option<Option<u32>>,
    keepalive_interval: Option<Duration>,
    keepalive_timeout: Option<Duration>,
    max_pending_resets: Option<usize>,
    max_local_resets: Option<usize>,
    max_header_list_size: Option<u32>,
    max_frame_size: Option<u32>,
}

/// What all connections of a running server share.
pub(super) struct Settings {
    pub(super) options: Options,
    pub(super) http: http2::Builder<TokioExecutor>,
}

type MakeSpan = dyn Fn(&http::Request<()>) -> tracing::Span + Send + Sync;

pub(super) struct TraceFn(pub(super) Arc<MakeSpan>);

impl fmt::Debug for TraceFn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("TraceFn")
    }
}

impl Options {
    /// Fails on the values that h2 would panic on, once for each connection.
    pub(super) fn http2(&self) -> Result<http2::Builder<TokioExecutor>, Error> {
        let windows = 0..=i32::MAX.cast_unsigned();
        for (name, value, range) in [
            ("max_frame_size", self.max_frame_size, 1 << 14..=(1 << 24) - 1),
            ("initial_stream_window_size", self.stream_window, windows.clone()),
            ("initial_connection_window_size", self.connection_window, windows),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::new(
                    ErrorKind::Usage,
                    format_args!("{name} is {value}, but HTTP/2 allows {range:?}"),
                ));
            }
        }
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new())
            .auto_date_header(false)
            .initial_stream_window_size(self.stream_window)
            .initial_connection_window_size(self.connection_window)
            .adaptive_window(self.adaptive_window)
            .max_concurrent_streams(self.max_streams.unwrap_or(Some(MAX_CONCURRENT_STREAMS)))
            .keep_alive_interval(self.keepalive_interval)
            .max_pending_accept_reset_streams(self.max_pending_resets)
            .max_frame_size(self.max_frame_size);
        self.keepalive_timeout.map(|timeout| http.keep_alive_timeout(timeout));
        self.max_local_resets.map(|max| http.max_local_error_reset_streams(max));
        self.max_header_list_size.map(|max| http.max_header_list_size(max));
        Ok(http)
    }
}

impl<L> XdsServer<L> {
    fn with(mut self, set: impl FnOnce(&mut Options)) -> Self {
        set(&mut self.options);
        self
    }

    /// On shutdown, keeps serving for this long while health checks report not serving, so that
    /// load balancers move away before the socket closes. Default: zero.
    pub fn lame_duck(self, duration: Duration) -> Self {
        self.with(|options| options.lame_duck = duration)
    }

    /// How long running RPCs may take once the socket has closed. Default: the listener's
    /// [drain grace time](crate::ListenerBuilder::drain_grace).
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        self.with(|options| options.shutdown_grace = Some(grace))
    }

    /// How long an RPC may take to produce its response's headers, any wait for the concurrency limit
    /// included. A shorter `grpc-timeout` from the client applies in any case. Default: none.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.with(|options| options.timeout = Some(timeout))
    }

    /// How many handlers may run at once for one connection. Others wait. Default: no limit.
    pub fn concurrency_limit_per_connection(self, limit: usize) -> Self {
        self.with(|options| options.concurrency_limit = Some(limit.min(tokio::sync::Semaphore::MAX_PERMITS)))
    }

    /// Fails an RPC with `RESOURCE_EXHAUSTED` when it would otherwise wait for the concurrency
    /// limit, or for the service to be ready. Default: off.
    pub fn load_shed(self, enabled: bool) -> Self {
        self.with(|options| options.load_shed = enabled)
    }

    /// Runs each allowed RPC's handler in the span that `make_span` returns.
    pub fn trace_fn(self, make_span: impl Fn(&http::Request<()>) -> tracing::Span + Send + Sync + 'static) -> Self {
        self.with(|options| options.trace = Some(TraceFn(Arc::new(make_span))))
    }

    /// Drains a connection at this age, give or take 10% (gRFC A9). Default: none.
    pub fn max_connection_age(self, age: Duration) -> Self {
        self.with(|options| options.max_age = Some(age))
    }

    /// Closes a connection by force this long after it was drained for its age. Default: never.
    pub fn max_connection_age_grace(self, grace: Duration) -> Self {
        self.with(|options| options.max_age_grace = Some(grace))
    }

    /// How many streams a client may have open on one connection; `None` for no limit. Default: 10,000.
    pub fn max_concurrent_streams(self, max: impl Into<Option<u32>>) -> Self {
        self.with(|options| options.max_streams = Some(max.into()))
    }

    /// HTTP/2's flow-control window for each stream. Default: 1 MiB.
    pub fn initial_stream_window_size(self, bytes: impl Into<Option<u32>>) -> Self {
        self.with(|options| options.stream_window = bytes.into())
    }

    /// HTTP/2's flow-control window for each connection. Default: 1 MiB.
    pub fn initial_connection_window_size(self, bytes: impl Into<Option<u32>>) -> Self {
        self.with(|options| options.connection_window = bytes.into())
    }

    /// Sizes both windows from the measured bandwidth and delay. Default: off.
    pub fn http2_adaptive_window(self, enabled: Option<bool>) -> Self {
        self.with(|options| options.adaptive_window = enabled.unwrap_or_default())
    }

    /// Sends a PING on a connection that has been silent this long. Default: none.
    pub fn http2_keepalive_interval(self, interval: Option<Duration>) -> Self {
        self.with(|options| options.keepalive_interval = interval)
    }

    /// Closes a connection that does not answer that PING within this time. Default: 20 seconds.
    pub fn http2_keepalive_timeout(self, timeout: Option<Duration>) -> Self {
        self.with(|options| options.keepalive_timeout = timeout)
    }

    /// Closes a connection once this many of its streams were reset before they were accepted.
    /// Default: 20.
    pub fn http2_max_pending_accept_reset_streams(self, max: Option<usize>) -> Self {
        self.with(|options| options.max_pending_resets = max)
    }

    /// Closes a connection once the server has had to reset this many of its streams for protocol
    /// errors. Default: 1,024. Unlike in tonic, `None` means that default.
    pub fn http2_max_local_error_reset_streams(self, max: Option<usize>) -> Self {
        self.with(|options| options.max_local_resets = max)
    }

    /// The largest set of request headers. Default: 16 KiB.
    pub fn http2_max_header_list_size(self, bytes: impl Into<Option<u32>>) -> Self {
        self.with(|options| options.max_header_list_size = bytes.into())
    }

    /// The largest HTTP/2 frame that a client may send. Default: 16 KiB.
    pub fn max_frame_size(self, bytes: impl Into<Option<u32>>) -> Self {
        self.with(|options| options.max_frame_size = bytes.into())
    }

    /// Sets `TCP_NODELAY`. Default: as the listener does, which is on.
    pub fn tcp_nodelay(self, enabled: bool) -> Self {
        self.with(|options| options.tcp.nodelay = Some(enabled))
    }

    /// Sends TCP keepalive probes after this idle time. Default: as the listener does, which is never.
    pub fn tcp_keepalive(self, idle: Option<Duration>) -> Self {
        self.with(|options| options.tcp.keepalive = idle)
    }

    /// The time between those probes. Default: the system's.
    pub fn tcp_keepalive_interval(self, interval: Option<Duration>) -> Self {
        self.with(|options| options.tcp.keepalive_interval = interval)
    }

    /// How many of those probes may go unanswered. Default: the system's.
    pub fn tcp_keepalive_retries(self, retries: Option<u32>) -> Self {
        self.with(|options| options.tcp.keepalive_retries = retries)
    }
}
