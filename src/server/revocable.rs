//! Ends an RPC that a policy changed in place no longer allows.
//!
//! hyper stops polling a response whose client withholds flow-control window. So the request's
//! body fails too, and such a client cannot go on feeding the handler.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Frame;
use tonic::Status;
use tonic::body::Body;

use super::gate;
use crate::error::BoxError;
use crate::listener::{RunningRpc, Side};

pub(super) fn request_body<B>(body: B, rpc: Option<&Arc<RunningRpc>>) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    wrap(Body::new(body), rpc.cloned(), Side::Request)
}

/// Polls a handler unless its RPC has been revoked, and keeps watch over the response's body.
#[inline]
pub(super) fn poll_response<E>(
    rpc: &mut Option<Arc<RunningRpc>>,
    cx: &mut Context<'_>,
    poll: impl FnOnce(&mut Context<'_>) -> Poll<Result<Response<Body>, E>>,
) -> Poll<Result<Response<Body>, E>> {
    let Some(running) = rpc else { return poll(cx) };
    if let Some(status) = revocation(running, Side::Response, cx) {
        return Poll::Ready(Ok(status.into_http()));
    }
    poll(cx).map_ok(|response| response.map(|body| wrap(body, rpc.take(), Side::Response)))
}

fn wrap(body: Body, rpc: Option<Arc<RunningRpc>>, side: Side) -> Body {
    match rpc {
        Some(rpc) => Body::new(Revocable { body, rpc, side, has_ended: false }),
        None => body,
    }
}

fn revocation(rpc: &RunningRpc, side: Side, cx: &Context<'_>) -> Option<Status> {
    rpc.poll_revoked(side, cx).map(|rejection| gate::rejected(rejection, &rpc.connection))
}

struct Revocable {
    body: Body,
    rpc: Arc<RunningRpc>,
    side: Side,
    has_ended: bool,
}

impl http_body::Body for Revocable {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        let Some(status) = revocation(&self.rpc, self.side, cx) else {
            return Pin::new(&mut self.body).poll_frame(cx);
        };
        if self.side == Side::Request {
            // Every time: an end of stream would look as if the client had finished.
            return Poll::Ready(Some(Err(status)));
        }
        (self.body, self.has_ended) = (Body::empty(), true);
        let mut trailers = HeaderMap::new();
        Poll::Ready(Some(status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
