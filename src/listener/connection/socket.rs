//! Socket options, for the listening socket and for accepted ones.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::{Domain, Protocol, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream};

/// Binds a listening socket with the options that a server usually wants.
///
/// ```
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// use xds_listener::BindOptions;
///
/// let address = ([127, 0, 0, 1], 0).into();
/// let socket = BindOptions::new().reuse_port(true).bind(address)?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BindOptions {
    dual_stack: bool,
    reuse_address: bool,
    reuse_port: bool,
    backlog: u32,
}

impl BindOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            dual_stack: true,
            reuse_address: true,
            reuse_port: false,
            backlog: 4096,
        }
    }

    /// Whether an IPv6 socket also takes IPv4 connections. Default: on.
    pub fn dual_stack(self, enabled: bool) -> Self {
        Self {
            dual_stack: enabled,
            ..self
        }
    }

    /// Sets `SO_REUSEADDR`, so that a restart need not wait for old connections. Default: on.
    pub fn reuse_address(self, enabled: bool) -> Self {
        Self {
            reuse_address: enabled,
            ..self
        }
    }

    /// Sets `SO_REUSEPORT`, so that several sockets can share the port. Default: off.
    pub fn reuse_port(self, enabled: bool) -> Self {
        Self {
            reuse_port: enabled,
            ..self
        }
    }

    /// How many connections may wait to be accepted. The system may lower it. Default: 4,096.
    pub fn backlog(self, backlog: u32) -> Self {
        Self { backlog, ..self }
    }

    /// Binds and listens. An error names the address.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn bind(&self, address: SocketAddr) -> io::Result<TcpListener> {
        self.listen(address).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen on {address}: {error}"))
        })
    }

    fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = Socket::new(
            Domain::for_address(address),
            Type::STREAM,
            Some(Protocol::TCP),
        )?;
        if address.is_ipv6() {
            socket.set_only_v6(!self.dual_stack)?;
        }
        socket.set_reuse_address(self.reuse_address)?;
        socket.set_reuse_port(self.reuse_port)?;
        socket.set_nonblocking(true)?;
        socket.bind(&address.into())?;
        socket.listen(self.backlog.try_into().unwrap_or(i32::MAX))?;
        TcpListener::from_std(socket.into())
    }
}

impl Default for BindOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// For accepted sockets. `None` is the default.
#[derive(Clone, Debug, Default)]
pub(crate) struct StreamOptions {
    pub(crate) nodelay: Option<bool>,
    pub(crate) keepalive: Keepalive,
    pub(crate) keepalive_interval: Option<Duration>,
    pub(crate) keepalive_retries: Option<u32>,
}

/// When TCP keepalive probes begin.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Keepalive {
    #[default]
    Unset,
    Never,
    After(Duration),
}

/// Both the idle time and the interval of a Go listener, and so of grpc-go.
const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(15);

impl Keepalive {
    /// An idle time wins over `Never`, whichever of the two has it.
    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unset, _) | (Self::Never, Self::After(_)) => other,
            _ => self,
        }
    }
}

impl From<Option<Duration>> for Keepalive {
    fn from(idle: Option<Duration>) -> Self {
        idle.map_or(Self::Never, Self::After)
    }
}

impl StreamOptions {
    /// These options, and `other` where they say nothing.
    pub(crate) fn or(&self, other: &Self) -> Self {
        Self {
            nodelay: self.nodelay.or(other.nodelay),
            keepalive: self.keepalive.or(other.keepalive),
            keepalive_interval: self.keepalive_interval.or(other.keepalive_interval),
            keepalive_retries: self.keepalive_retries.or(other.keepalive_retries),
        }
    }

    pub(super) fn apply(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(self.nodelay.unwrap_or(true))?;
        let idle = match self.keepalive {
            Keepalive::Never => return Ok(()),
            Keepalive::Unset => DEFAULT_KEEPALIVE,
            Keepalive::After(idle) => idle,
        };
        let interval = match self.keepalive_interval {
            None if self.keepalive == Keepalive::Unset => Some(DEFAULT_KEEPALIVE),
            chosen => chosen,
        };
        // Linux counts whole seconds in this range, and anything else would fail every connection.
        let seconds =
            |time: Duration| time.clamp(Duration::from_secs(1), Duration::from_secs(32_767));
        let mut keepalive = TcpKeepalive::new().with_time(seconds(idle));
        if let Some(interval) = interval {
            keepalive = keepalive.with_interval(seconds(interval));
        }
        if let Some(retries) = self.keepalive_retries {
            // Linux refuses any other count.
            keepalive = keepalive.with_retries(retries.clamp(1, 127));
        }
        SockRef::from(stream).set_tcp_keepalive(&keepalive)
    }
}
