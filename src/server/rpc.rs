//! One RPC under `XdsServer`: policy, deadline, the service, and its errors turned into statuses.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{HeaderMap, Request, Response};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;
use pin_project_lite::pin_project;
use tokio::time::Sleep;
use tonic::Status;
use tonic::body::Body;
use tower::Service;

use super::options::Settings;
use super::{gate, revocable};
use crate::ConnectionInfo;
use crate::error::BoxError;
use crate::listener::{Drain, Phase, RunningRpc};

/// A tower service that [`XdsServer`](crate::XdsServer) can serve. Every cloneable service from
/// `http::Request<tonic::body::Body>` to an `http::Response` with a body of `Bytes` is one.
pub trait GrpcService: sealed::Serve {}

impl<S: sealed::Serve> GrpcService for S {}

mod sealed {
    use super::*;

    /// `Service`, with the bounds that the server needs.
    pub trait Serve: Clone + Send + 'static {
        type Body: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
        type Error: Into<BoxError>;
        type Future: Future<Output = Result<Response<Self::Body>, Self::Error>> + Send;

        #[doc(hidden)]
        fn poll_rpc_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>>;
        #[doc(hidden)]
        fn call_rpc(&mut self, request: Request<Body>) -> Self::Future;
    }

    impl<S, B> Serve for S
    where
        S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        type Body = B;
        type Error = S::Error;
        type Future = S::Future;

        fn poll_rpc_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
            Service::poll_ready(self, cx).map_err(Into::into)
        }

        fn call_rpc(&mut self, request: Request<Body>) -> S::Future {
            Service::call(self, request)
        }
    }
}

/// The service that hyper calls for each stream of one connection.
pub(super) struct Rpcs<S> {
    pub(super) service: S,
    pub(super) connection: ConnectionInfo,
    pub(super) server: Arc<Settings>,
    /// The places for handlers, if there is a concurrency limit.
    pub(super) places: Option<Arc<tokio::sync::Semaphore>>,
}

impl<S: GrpcService> hyper::service::Service<Request<Incoming>> for Rpcs<S> {
    type Response = Response<CountedBody>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, BoxError>> + Send>>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        let drain = &self.connection.tracked().drain;
        if self.connection.tracked().refuses_streams() {
            // Not a status: this reset tells the client that it is safe to retry elsewhere.
            return Box::pin(std::future::ready(Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into())));
        }
        let work = Work::new(drain);
        let running = match gate::admit(&mut request, &self.connection) {
            Ok(running) => running,
            Err(status) => {
                let response = status.into_http().map(|body| CountedBody { body, work });
                return Box::pin(std::future::ready(Ok(response)));
            }
        };
        request.extensions_mut().insert(self.connection.clone());
        let mut request = request.map(|body| revocable::request_body(body, running.as_ref()));
        let mut span = None;
        if let Some(trace) = &self.server.options.trace {
            let (head, body) = request.into_parts();
            let head = Request::from_parts(head, ());
            span = Some(trace.0(&head));
            request = head.map(|()| body);
        }
        let timeout = [grpc_timeout(request.headers()), self.server.options.timeout].into_iter().flatten().min();
        Box::pin(Rpc {
            handler: handle(self.service.clone(), request, self.places.clone(), self.server.options.load_shed),
            deadline: timeout.map(tokio::time::sleep),
            span,
            running,
            work: Some(work),
        })
    }
}

async fn handle<S: GrpcService>(
    mut service: S,
    request: Request<Body>,
    places: Option<Arc<tokio::sync::Semaphore>>,
    load_shed: bool,
) -> Result<Response<Body>, BoxError> {
    let overloaded = || Status::resource_exhausted("too many active requests for the connection");
    let _place = match &places {
        None => None,
        Some(places) if load_shed => Some(places.try_acquire().map_err(|_| overloaded())?),
        Some(places) => Some(Box::pin(places.acquire()).await?),
    };
    poll_fn(|cx| match service.poll_rpc_ready(cx) {
        Poll::Pending if load_shed => Poll::Ready(Err(overloaded().into())),
        readiness => readiness,
    })
    .await?;
    Ok(service.call_rpc(request).await.map_err(Into::into)?.map(Body::new))
}

pin_project! {
    struct Rpc<F> {
        #[pin]
        handler: F,
        #[pin]
        deadline: Option<Sleep>,
        span: Option<tracing::Span>,
        running: Option<Arc<RunningRpc>>,
        work: Option<Work>,
    }
}

impl<F: Future<Output = Result<Response<Body>, BoxError>>> Future for Rpc<F> {
    type Output = Result<Response<CountedBody>, BoxError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let _entered = this.span.as_ref().map(tracing::Span::enter);
        let response = match revocable::poll_response(this.running, cx, |cx| this.handler.poll(cx)) {
            Poll::Ready(Ok(response)) => response,
            // An error that is no status resets the stream, as it does in tonic.
            Poll::Ready(Err(error)) => Status::try_from_error(error)?.into_http(),
            Poll::Pending => {
                ready!(this.deadline.as_pin_mut().map_or(Poll::Pending, |deadline| deadline.poll(cx)));
                Status::from_error(Box::new(tonic::TimeoutExpired(()))).into_http()
            }
        };
        let work = this.work.take().ok_or("polled after it was ready")?;
        Poll::Ready(Ok(response.map(|body| CountedBody { body, work })))
    }
}

/// A malformed header is ignored, as it is in tonic.
fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    static NAME: http::HeaderName = http::HeaderName::from_static("grpc-timeout");
    let (unit, digits) = headers.get(&NAME)?.as_bytes().split_last().filter(|(_, digits)| digits.len() <= 8)?;
    let count: u64 = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(match unit {
        b'H' => Duration::from_secs(count * 3600),
        b'M' => Duration::from_secs(count * 60),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

/// Keeps a draining connection from being closed as idle.
struct Work(Arc<Drain>);

impl Work {
    fn new(drain: &Arc<Drain>) -> Self {
        drain.work.fetch_add(1, Ordering::SeqCst);
        Self(drain.clone())
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        if self.0.work.fetch_sub(1, Ordering::SeqCst) == 1 && self.0.phase() >= Phase::Refusing {
            self.0.reader.wake();
        }
    }
}

/// A response body that counts as work, as does each piece of its data until h2 has written it.
/// An RPC's task ends while its last piece may still be waiting for flow control.
pub(super) struct CountedBody {
    body: Body,
    work: Work,
}

pub(super) struct CountedData {
    data: Bytes,
    _work: Work,
}

impl http_body::Body for CountedBody {
    type Data = CountedData;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<CountedData>, Status>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        frame.map_ok(|frame| frame.map_data(|data| CountedData { data, _work: Work::new(&self.work.0) }))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Buf for CountedData {
    fn remaining(&self) -> usize {
        self.data.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.data
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}
