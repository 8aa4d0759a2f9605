//! `grpc.examples.echo.Echo`, written out so that nobody needs `protoc`.

// Each example, test and benchmark uses its own part of this.
#![allow(dead_code, unreachable_pub)]

use std::convert::Infallible;
use std::task::{Context, Poll};

use http::uri::PathAndQuery;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codegen::BoxFuture;
use tonic::transport::Channel;
use tonic::{Request, Response, Status, Streaming};
use tonic_prost::ProstCodec;
use tower::service_fn;

pub const UNARY: &str = "/grpc.examples.echo.Echo/UnaryEcho";
pub const STREAMING: &str = "/grpc.examples.echo.Echo/BidirectionalStreamingEcho";

#[derive(Clone, PartialEq, prost::Message)]
pub struct Message {
    #[prost(string, tag = "1")]
    pub message: String,
}

impl From<&str> for Message {
    fn from(text: &str) -> Self {
        Self {
            message: text.into(),
        }
    }
}

/// The service. Its function makes the reply of `UnaryEcho`.
#[derive(Clone)]
pub struct EchoServer(pub fn(Request<Message>) -> Message);

impl Default for EchoServer {
    fn default() -> Self {
        Self(Request::into_inner)
    }
}

impl tonic::server::NamedService for EchoServer {
    const NAME: &str = "grpc.examples.echo.Echo";
}

impl tower::Service<http::Request<Body>> for EchoServer {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let reply = self.0;
        let mut grpc = tonic::server::Grpc::new(ProstCodec::<Message, Message>::default());
        match request.uri().path() {
            UNARY => {
                let method = service_fn(move |request| {
                    std::future::ready(Ok(Response::new(reply(request))))
                });
                Box::pin(async move { Ok(grpc.unary(method, request).await) })
            }
            STREAMING => {
                let echo = |request: Request<Streaming<Message>>| {
                    std::future::ready(Ok(Response::new(request.into_inner())))
                };
                Box::pin(async move { Ok(grpc.streaming(service_fn(echo), request).await) })
            }
            _ => Box::pin(async { Ok(Status::unimplemented("").into_http()) }),
        }
    }
}

/// Calls `UnaryEcho`.
pub async fn unary(channel: &Channel, request: Request<Message>) -> Result<String, Status> {
    let mut grpc = ready(channel).await?;
    let path = PathAndQuery::from_static(UNARY);
    let response: Response<Message> = grpc.unary(request, path, ProstCodec::default()).await?;
    Ok(response.into_inner().message)
}

/// A call of `BidirectionalStreamingEcho`.
pub struct EchoStream {
    requests: mpsc::Sender<Message>,
    responses: Streaming<Message>,
}

impl EchoStream {
    pub async fn open(channel: &Channel) -> Result<Self, Status> {
        let (requests, outgoing) = mpsc::channel(1);
        let mut grpc = ready(channel).await?;
        let request = Request::new(ReceiverStream::new(outgoing));
        let path = PathAndQuery::from_static(STREAMING);
        let response = grpc.streaming(request, path, ProstCodec::default()).await?;
        Ok(Self {
            requests,
            responses: response.into_inner(),
        })
    }

    pub async fn echo(&mut self, text: &str) -> Result<String, Status> {
        // If the call is over, the response says why.
        let _ = self.requests.send(text.into()).await;
        match self.responses.message().await? {
            Some(response) => Ok(response.message),
            None => Err(Status::aborted("the stream ended")),
        }
    }

    /// Ends the requests, and waits for the server to end the call.
    pub async fn finish(mut self) -> Result<(), Status> {
        drop(self.requests);
        self.responses.message().await?;
        Ok(())
    }
}

async fn ready(channel: &Channel) -> Result<tonic::client::Grpc<Channel>, Status> {
    let mut grpc = tonic::client::Grpc::new(channel.clone());
    grpc.ready()
        .await
        .map_err(|error| Status::unavailable(error.to_string()))?;
    Ok(grpc)
}
