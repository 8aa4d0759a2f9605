//! Opens a live HTTP/2 connection to a control plane.

use std::sync::Arc;
use std::time::Duration;

use http::uri::Scheme;
use http::{HeaderValue, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::ClientConfig;
use rustls::crypto::CryptoProvider;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};
use tokio_rustls::TlsConnector;

use super::AdsClientBuilder;
use super::dial::{self, Endpoint, Io, Proxies};
use super::greeting::Greeting;
use super::stream::Channel;
use super::token::Tokens;
use crate::bootstrap::{ChannelCredentials, ServerConfig, Target};
use crate::error::{BoxError, Error, with_sources};
use crate::limits::Limit;
use crate::resource::Validator;
use crate::tls::{self, FileWatcher};

/// gRPC's minimum connect timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// RFC 8305: how long one address is tried before the next joins in.
const HEAD_START: Duration = Duration::from_millis(250);

/// When to send a PING on a quiet connection, and how long to wait for its answer.
#[derive(Clone, Copy)]
pub(super) struct PingSchedule {
    pub(super) interval: Duration,
    pub(super) timeout: Duration,
}

pub(super) struct Connector {
    target: Target,
    proxies: Proxies,
    /// `None` for plaintext.
    tls: Option<Tls>,
    tokens: Tokens,
    keepalive: PingSchedule,
}

struct Tls {
    files: Option<FileWatcher>,
    crypto: Arc<CryptoProvider>,
}

/// What the attempts at each of a target's addresses have in common.
#[derive(Clone)]
struct Attempt {
    tls: Option<Arc<ClientConfig>>,
    authorization: Vec<HeaderValue>,
    keepalive: PingSchedule,
    deadline: Instant,
}

impl Connector {
    pub(super) fn new(
        server: &ServerConfig,
        validator: &Validator,
        options: &AdsClientBuilder,
    ) -> Result<Self, Error> {
        let file_size = validator.budget(Limit::FileBytes);
        let tls = match &server.credentials {
            ChannelCredentials::Insecure => None,
            ChannelCredentials::Tls(files) => {
                let crypto = validator.crypto()?;
                let files = files
                    .clone()
                    .map(|files| FileWatcher::new(files, crypto.clone(), file_size));
                Some(Tls { files, crypto })
            }
            #[cfg(feature = "google-default")]
            ChannelCredentials::GoogleDefault => Some(Tls {
                files: None,
                crypto: validator.crypto()?,
            }),
        };
        Ok(Self {
            target: server.target.clone(),
            proxies: Proxies::from_env(),
            tls,
            tokens: Tokens::new(server, &options.google_tokens, file_size),
            keepalive: options.keepalive,
        })
    }

    /// Returns once a server has sent its SETTINGS, which makes the connection a live one (A57).
    ///
    /// The first `skipped` addresses are tried last.
    pub(super) async fn connect(&self, skipped: usize) -> Result<Channel, String> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let authorization = step("getting a token", deadline, self.tokens.headers()).await?;
        let tls = match &self.tls {
            Some(Tls { files, crypto }) => {
                let reading = tls::client_config(files.as_ref(), crypto.clone());
                let config = step("reading the files of channel_creds", deadline, reading).await?;
                Some(Arc::new(config))
            }
            None => None,
        };
        let resolving = dial::endpoints(&self.target, &self.proxies);
        let mut endpoints = step("connecting", deadline, resolving).await?;
        let first = skipped.checked_rem(endpoints.len()).unwrap_or(0);
        endpoints.rotate_left(first);
        let attempt = Attempt {
            tls,
            authorization,
            keepalive: self.keepalive,
            deadline,
        };
        attempt.race(endpoints).await
    }
}

impl Attempt {
    /// Whole handshakes race, so an address that accepts and then fails or stalls hides no other.
    async fn race(self, endpoints: Vec<Endpoint>) -> Result<Channel, String> {
        let mut waiting = endpoints.into_iter().peekable();
        let mut running = JoinSet::new();
        let mut failures = Vec::new();
        loop {
            if let Some(endpoint) = waiting.next() {
                running.spawn(self.clone().open(endpoint));
            }
            let finished = tokio::select! {
                finished = running.join_next() => finished,
                () = tokio::time::sleep(HEAD_START), if waiting.peek().is_some() => continue,
            };
            match finished {
                Some(Ok(Ok(channel))) => return Ok(channel),
                Some(Ok(Err(failure))) => failures.push(failure),
                Some(Err(panic)) => failures.push(panic.to_string()),
                None => break,
            }
        }
        // Sorted, so that the same outage is not reported as a new one.
        failures.sort();
        failures.dedup();
        Err(failures.join("; "))
    }

    async fn open(self, endpoint: Endpoint) -> Result<Channel, String> {
        let deadline = self.deadline;
        let mut io = step(endpoint.stage(), deadline, endpoint.connect()).await?;
        if let Some(config) = &self.tls {
            let handshake = secure(io, endpoint.server_name(), config.clone());
            io = step("TLS handshake", deadline, handshake).await?;
        }
        step(
            "HTTP/2 handshake",
            deadline,
            self.speak_http2(io, &endpoint),
        )
        .await
    }

    async fn speak_http2(self, io: Box<dyn Io>, endpoint: &Endpoint) -> Result<Channel, BoxError> {
        let (outcome, heard) = oneshot::channel();
        let io = Greeting::new(io, outcome);
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(self.keepalive.interval)
            .keep_alive_timeout(self.keepalive.timeout)
            .handshake(TokioIo::new(io))
            .await?;
        let mut task = JoinSet::new();
        task.spawn(async move {
            let _ = connection.await;
        });
        let greeted = heard.await.map_err(|_| "the connection was closed")?;
        greeted?;

        let scheme = if self.tls.is_some() {
            Scheme::HTTPS
        } else {
            Scheme::HTTP
        };
        let origin = Uri::builder()
            .scheme(scheme)
            .authority(endpoint.authority())
            .path_and_query("/")
            .build()?;
        Ok(Channel {
            sender,
            origin,
            authorization: self.authorization,
            task,
        })
    }
}

async fn secure(
    io: Box<dyn Io>,
    name: &str,
    config: Arc<ClientConfig>,
) -> Result<Box<dyn Io>, BoxError> {
    let handshake = TlsConnector::from(config).connect(name.to_owned().try_into()?, io);
    let stream = handshake.await.map_err(tls::explained)?;
    Ok(Box::new(stream))
}

/// Runs one stage of connecting, and names it if it fails.
async fn step<T, E: Into<BoxError>>(
    stage: &str,
    deadline: Instant,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T, String> {
    match timeout_at(deadline, work).await {
        Ok(done) => done.map_err(|error| format!("{stage}: {}", with_sources(&*error.into()))),
        Err(_) => Err(format!("{stage}: not done within {CONNECT_TIMEOUT:?}")),
    }
}
