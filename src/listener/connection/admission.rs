//! From an accepted socket to a connection: limits, the choice of chain, and the handshake.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsAcceptor;
use tonic::transport::server::Connected;

use super::connection::{Io, Registration};
use super::info::Secured;
use super::inspect::Inspected;
use super::read_ahead::Socket;
use super::shared::Slot;
use super::stats::Refusal;
use super::tracked::Tracked;
use super::{Connection, Phase, Shared, StreamOptions, inspect};
use crate::peer::Addresses;
use crate::resource::{FilterChain, Inspection};
use crate::tls::{self, Credentials, Transport};
use crate::util::retry;
use crate::util::throttle::throttled;

/// What the listener's user has taken on.
#[derive(Clone)]
pub(crate) struct Terms {
    pub(crate) credentials: Credentials,
    pub(crate) enforces_filters: bool,
    pub(crate) is_xds_server: bool,
}

impl Terms {
    /// How to secure a connection on `chain`, or why it would go unprotected.
    pub(super) fn transport(&self, chain: &FilterChain) -> Result<Transport, Refusal> {
        if !self.enforces_filters && !chain.http.filters.is_empty() {
            return Err(Refusal::Unenforceable(
                "its chain has RBAC; use XdsServer or PolicyLayer::split",
            ));
        }
        self.credentials
            .transport(chain.tls.as_ref())
            .map_err(Refusal::Unenforceable)
    }
}

/// A connection that has not been refused so far. Nothing has been read from it.
pub(crate) struct Admitted {
    socket: Socket,
    stage: Stage,
    handshake: Handshake,
}

/// A connection's place among those that are still opening, and the time that it has for that.
pub(crate) struct Handshake {
    pub(crate) deadline: Instant,
    _place: Slot,
}

pub(super) enum Stage {
    Matched(Registration, Transport),
    Uninspected(Inspection, Addresses, Unmatched),
}

/// A connection that has a place, but no chain yet.
pub(super) struct Unmatched {
    pub(super) shared: Arc<Shared>,
    pub(super) terms: Arc<Terms>,
    pub(super) open: Slot,
}

impl Admitted {
    pub(super) fn new(
        (stream, remote): (TcpStream, SocketAddr),
        shared: &Arc<Shared>,
        terms: &Arc<Terms>,
        options: &StreamOptions,
    ) -> Option<Self> {
        let check = || {
            if shared.config.load().is_none() {
                return Err(Refusal::NotServing);
            }
            let open = shared
                .open
                .take()
                .ok_or(Refusal::ConnectionLimit(shared.open.max))?;
            let handshaking = shared
                .handshaking
                .take()
                .ok_or(Refusal::HandshakeLimit(shared.handshaking.max))?;
            let is_wildcard = shared.address.ip().to_canonical().is_unspecified();
            let local = if is_wildcard {
                stream.local_addr().map_err(Refusal::Socket)?
            } else {
                shared.address
            };
            options.apply(&stream).map_err(Refusal::Socket)?;
            Ok((open, handshaking, Addresses { local, remote }))
        };
        let (open, handshaking, addresses) = check()
            .map_err(|why| shared.refuse(remote, None, why))
            .ok()?;
        let unmatched = Unmatched {
            shared: shared.clone(),
            terms: terms.clone(),
            open,
        };
        let stage = unmatched.choose_chain(addresses, &Inspected::NotAsked)?;
        let deadline = retry::after(Instant::now(), shared.options.handshake_timeout);
        Some(Self {
            socket: Socket::new(stream),
            stage,
            handshake: Handshake {
                deadline,
                _place: handshaking,
            },
        })
    }

    pub(super) fn needs_handshake(&self) -> bool {
        !matches!(self.stage, Stage::Matched(_, Transport::Plaintext))
    }

    /// `None` if the connection was closed, which has been counted and logged.
    /// The owner may keep the handshake open for the first bytes of its own protocol.
    pub(crate) async fn establish(self) -> Option<(Connection, Handshake)> {
        let Self {
            mut socket,
            mut stage,
            handshake,
        } = self;
        let deadline = handshake.deadline;
        // The slow paths are boxed, or every connection would allocate room for them.
        let (registration, transport) = loop {
            match stage {
                Stage::Matched(registration, transport) => break (registration, transport),
                Stage::Uninspected(inspection, addresses, unmatched) => {
                    stage =
                        Box::pin(unmatched.inspect(&mut socket, addresses, inspection, deadline))
                            .await?;
                }
            }
        };
        let (io, secured) = match transport {
            Transport::Plaintext => (Io::Plain(socket), None),
            transport => {
                Box::pin(secure(socket, transport, &registration.tracked, deadline)).await?
            }
        };
        Some((Connection::new(io, secured, registration), handshake))
    }
}

impl Unmatched {
    async fn inspect(
        self,
        socket: &mut Socket,
        addresses: Addresses,
        inspection: Inspection,
        deadline: Instant,
    ) -> Option<Stage> {
        let own_deadline = retry::after(Instant::now(), inspection.timeout);
        let found = tokio::select! {
            found = timeout_at(deadline.min(own_deadline), inspect::client_hello(socket)) => found,
            _ = self.shared.closed() => return None,
        };
        let failure = match found {
            Ok(Ok(Some(hello))) => {
                return self.choose_chain(addresses, &Inspected::Tls(hello.into()));
            }
            Ok(Ok(None)) => return self.choose_chain(addresses, &Inspected::Plaintext),
            Err(_) if inspection.continue_on_timeout && own_deadline < deadline => {
                return self.choose_chain(addresses, &Inspected::Plaintext);
            }
            Ok(Err(error)) => error,
            Err(_) => timed_out("the first bytes"),
        };
        self.shared
            .handshake_failed(addresses.remote, None, &failure);
        None
    }

    /// One look at the configuration says both whether to inspect and which chain to take, so an
    /// update cannot come between the two.
    pub(super) fn choose_chain(self, addresses: Addresses, inspected: &Inspected) -> Option<Stage> {
        let Self {
            shared,
            terms,
            open,
        } = self;
        let refuse = |chain, why| shared.refuse(addresses.remote, chain, why);
        loop {
            let config = shared
                .config
                .load_full()
                .ok_or_else(|| refuse(None, Refusal::NotServing))
                .ok()?;
            let inspected = match config.listener.parts.inspection {
                None => Inspected::NotAsked,
                Some(_) if inspected.was_asked() => inspected.clone(),
                Some(inspection) => {
                    return Some(Stage::Uninspected(
                        inspection,
                        addresses,
                        Self {
                            shared,
                            terms,
                            open,
                        },
                    ));
                }
            };
            let chain = config.listener.pick(&addresses, inspected.hello());
            let chain = chain
                .map_err(|miss| refuse(None, Refusal::NoChain(miss)))
                .ok()?;
            let transport = terms
                .transport(chain)
                .map_err(|why| shared.refuse(addresses.remote, Some(&chain.name), why))
                .ok()?;
            let tracked = Arc::new(Tracked {
                shared: shared.clone(),
                chain_name: chain.name.clone(),
                policy: ArcSwap::from_pointee(config.policy(&chain.http)),
                drain: Arc::default(),
                addresses,
                inspected,
                tls: chain.tls.clone(),
                terms: terms.clone(),
                running: Default::default(),
                drains_gracefully: AtomicBool::new(terms.is_xds_server),
            });
            if !shared.register(&tracked, &config) {
                continue;
            }
            shared
                .counters
                .lock()
                .count(&chain.name, |counts| counts.accepted += 1);
            if chain.tls.is_some() && terms.credentials.ignores_chain_tls() {
                let (address, chain) = (shared.address, &chain.name);
                throttled!(shared.logs.ignored_tls, warn, %address, ?chain, "the chain asks for TLS, but the server's credentials ignore that");
            }
            return Some(Stage::Matched(
                Registration {
                    tracked,
                    _open: open,
                },
                transport,
            ));
        }
    }
}

async fn secure(
    socket: Socket,
    transport: Transport,
    tracked: &Tracked,
    deadline: Instant,
) -> Option<(Io, Option<Secured>)> {
    let mut awaited = "the certificate provider, which has no certificate or no roots yet";
    let handshake = async {
        let server = match transport {
            Transport::Plaintext => return Ok((Io::Plain(socket), None)),
            Transport::Own(server) => server,
            Transport::Xds(tls) => tls.server_config().await.map_err(io::Error::other)?,
        };
        awaited = "the peer's TLS handshake";
        let stream = TlsAcceptor::from(server.config.clone())
            .accept(socket)
            .await
            .map_err(tls::explained)?;
        let info = Box::new(stream.connect_info());
        let principal = tls::principal_of(info.peer_certs().unwrap_or_default(), &server)
            .map_err(io::Error::other)?;
        Ok((Io::Tls(Box::new(stream)), Some(Secured { principal, info })))
    };
    let outcome = tokio::select! {
        biased;
        outcome = timeout_at(deadline, handshake) => outcome,
        () = tracked.drain.reached(Phase::Refusing) => return None,
    };
    outcome
        .unwrap_or_else(|_| Err(timed_out(awaited)))
        .inspect_err(|error| tracked.handshake_failed(error))
        .ok()
}

pub(crate) fn timed_out(awaited: &str) -> io::Error {
    io::Error::new(
        io::ErrorKind::TimedOut,
        format!("timed out waiting for {awaited}"),
    )
}

impl Shared {
    pub(super) fn handshake_failed(
        &self,
        remote: SocketAddr,
        chain: Option<&Arc<str>>,
        error: &io::Error,
    ) {
        self.counters
            .lock()
            .count_any(chain, |counts| counts.handshake_failures += 1);
        let (address, chain) = (self.address, chain.map(tracing::field::debug));
        let text = || crate::util::text::one_line(&error.to_string());
        match error.kind() {
            // TCP health probes look like this.
            io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset => {
                tracing::debug!(%address, %remote, chain, "the peer left during the handshake");
            }
            _ => {
                throttled!(self.logs.handshake, warn, %address, %remote, chain, error = %text(), "a handshake failed")
            }
        }
    }
}
