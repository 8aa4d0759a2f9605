//! A gRPC stream to a control plane, on a connection of its own.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderValue, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::crypto::CryptoProvider;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_stream::Stream;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic::{Code, Status};

use super::link::Ending;
use super::token::{TokenSource, Tokens};
use crate::bootstrap::{ChannelCredentials, ServerConfig, Target};
use crate::error::{BoxError, with_sources};
use crate::limits::Budget;
use crate::resource::pb::discovery::DiscoveryRequest;
use crate::tls::{self, FileWatcher};
use crate::{Error, Limit, Validator};

const METHOD: &str = "/envoy.service.discovery.v3.AggregatedDiscoveryService/StreamAggregatedResources";
/// gRPC's minimum connect timeout.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// gRPC servers punish more frequent PINGs by default.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(300);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(20);

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub(super) struct Transport {
    target: Target,
    /// `None` for plaintext.
    tls: Option<(Option<FileWatcher>, Arc<CryptoProvider>)>,
    tokens: Tokens,
}

impl Transport {
    pub(super) fn new(
        server: &ServerConfig,
        validator: &Validator,
        google: &Option<Arc<TokenSource>>,
    ) -> Result<Self, Error> {
        let file_size = validator.budget(Limit::FileBytes);
        let tls = match &server.credentials {
            ChannelCredentials::Insecure => None,
            ChannelCredentials::Tls(files) => {
                let crypto = validator.crypto()?;
                Some((files.clone().map(|files| FileWatcher::new(files, crypto.clone(), file_size)), crypto))
            }
            #[cfg(feature = "google-default")]
            ChannelCredentials::GoogleDefault => Some((None, validator.crypto()?)),
        };
        Ok(Self { target: server.target.clone(), tls, tokens: Tokens::new(server, google, file_size) })
    }

    /// Returns once the server has spoken, which makes the connection a live one (A57).
    pub(super) async fn connect(&self) -> Result<Channel, String> {
        let mut stage = "";
        match tokio::time::timeout(CONNECT_TIMEOUT, self.handshake(&mut stage)).await {
            Ok(connected) => connected.map_err(|error| format!("{stage}: {}", with_sources(&*error))),
            Err(_) => Err(format!("{stage}: not done within {CONNECT_TIMEOUT:?}")),
        }
    }

    async fn handshake(&self, stage: &mut &'static str) -> Result<Channel, BoxError> {
        *stage = "getting a token";
        let authorization = self.tokens.headers().await?;
        *stage = "reading the files of channel_creds";
        let tls = match &self.tls {
            Some((files, crypto)) => Some(tls::client_config(files.as_ref(), crypto.clone()).await?),
            None => None,
        };

        *stage = "connecting";
        let (mut io, host, authority): (Box<dyn Io>, _, _) = match &self.target {
            Target::Tcp { host, port, authority } => {
                let stream = connect_to_any(host, *port).await?;
                stream.set_nodelay(true)?;
                (Box::new(stream), host.as_str(), authority.clone())
            }
            Target::Unix(path) => (
                Box::new(tokio::net::UnixStream::connect(path).await?),
                "localhost",
                Authority::from_static("localhost"),
            ),
        };
        let scheme = if tls.is_some() { Scheme::HTTPS } else { Scheme::HTTP };
        if let Some(config) = tls {
            *stage = "TLS handshake";
            let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
            io = Box::new(connector.connect(host.to_owned().try_into()?, io).await?);
        }

        *stage = "HTTP/2 handshake";
        let (first_read, heard) = oneshot::channel();
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT)
            .handshake(TokioIo::new(FirstRead { io, outcome: Some(first_read) }))
            .await?;
        let mut task = JoinSet::new();
        task.spawn(async move { _ = connection.await });
        heard.await.unwrap_or_else(|_| Err("the connection was closed".into()))?;
        let origin = Uri::builder().scheme(scheme).authority(authority).path_and_query("/").build()?;
        Ok(Channel { sender, origin, authorization, task })
    }
}

/// Staggers the attempts as RFC 8305 does, so that an address which drops packets hides no other.
async fn connect_to_any(host: &str, port: u16) -> io::Result<TcpStream> {
    const HEAD_START: Duration = Duration::from_millis(250);
    let (mut addresses, mut attempts) = (tokio::net::lookup_host((host, port)).await?.peekable(), JoinSet::new());
    let mut failure = io::Error::other("the name has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        tokio::select! {
            attempt = attempts.join_next() => match attempt {
                Some(connected) => match connected? {
                    Ok(stream) => return Ok(stream),
                    Err(error) => failure = error,
                },
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if addresses.peek().is_some() => {}
        }
    }
}

pub(super) struct Channel {
    sender: http2::SendRequest<tonic::body::Body>,
    origin: Uri,
    authorization: Vec<HeaderValue>,
    /// Dropping it closes the connection.
    task: JoinSet<()>,
}

impl Channel {
    pub(super) async fn open(
        self,
        requests: impl Stream<Item = DiscoveryRequest> + Send + 'static,
        size: Budget,
    ) -> Result<Responses, Ending> {
        let Self { mut sender, origin, authorization, task } = self;
        let service = tower::service_fn(move |mut request: http::Request<_>| {
            for value in &authorization {
                request.headers_mut().append(http::header::AUTHORIZATION, value.clone());
            }
            sender.send_request(request)
        });
        let mut grpc = tonic::client::Grpc::with_origin(service, origin).max_decoding_message_size(size.max());
        let call = grpc.streaming(tonic::Request::new(requests), PathAndQuery::from_static(METHOD), RawResponses);
        let stream = call.await.map_err(|status| describe(&status, size))?.into_inner();
        Ok(Responses { stream, size, _task: task })
    }
}

pub(super) struct Responses {
    stream: tonic::Streaming<Bytes>,
    size: Budget,
    _task: JoinSet<()>,
}

impl Responses {
    /// The next encoded response, or why there will be none.
    pub(super) async fn next(&mut self) -> Result<Bytes, Ending> {
        let message = self.stream.message().await.map_err(|status| describe(&status, self.size))?;
        message.ok_or_else(|| Ending::Lost("it ended the stream with OK".into()))
    }
}

fn describe(status: &Status, size: Budget) -> Ending {
    match status.code() {
        // This is how tonic reports the limit that we gave it.
        Code::OutOfRange if status.message().contains("too large") => {
            Ending::Refused(format!("it sent {}", size.exceeded()))
        }
        code => Ending::Lost(format!("the stream ended with {code:?}: {}", status.message())),
    }
}

/// Leaves responses encoded, so that they are decoded off the runtime's workers.
struct RawResponses;

impl Codec for RawResponses {
    type Encode = DiscoveryRequest;
    type Decode = Bytes;
    type Encoder = tonic_prost::ProstEncoder<DiscoveryRequest>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        tonic_prost::ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Decoder for RawResponses {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, message: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(message.copy_to_bytes(message.remaining())))
    }
}

/// Reports how the first read ends. hyper's handshake does not wait for the server.
struct FirstRead {
    io: Box<dyn Io>,
    outcome: Option<oneshot::Sender<Result<(), String>>>,
}

impl AsyncRead for FirstRead {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let read = std::task::ready!(Pin::new(&mut self.io).poll_read(cx, buf));
        if let Some(outcome) = self.outcome.take_if(|_| read.is_err() || buf.filled().len() > before) {
            let _ = outcome.send(read.as_ref().copied().map_err(ToString::to_string));
        }
        Poll::Ready(read)
    }
}

crate::forward::async_write!(FirstRead => io);
