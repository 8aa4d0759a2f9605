//! Dispatch to tonic services by the first segment of the path.

use std::convert::Infallible;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::{Request, Response};
use tonic::body::Body;
use tower::{Service, ServiceExt};

type Reply = Pin<Box<dyn Future<Output = Result<Response<Body>, Infallible>> + Send>>;
type Handler = Arc<dyn Fn(Request<Body>) -> Reply + Send + Sync>;

/// The services added to an [`XdsServer`](crate::XdsServer), as the one service that its layers wrap.
///
/// It dispatches on the same undecoded path that policy judged.
#[derive(Clone, Default)]
pub struct Services(Arc<Table>);

#[derive(Clone, Default)]
struct Table {
    /// Sorted by name.
    named: Vec<(&'static str, Handler)>,
    fallback: Option<Handler>,
}

impl Services {
    /// A service with no name gets the requests that no other claims.
    pub(super) fn add<S>(&mut self, name: Option<&'static str>, service: S)
    where
        S: Service<Request<Body>, Response = Response<Body>, Error = Infallible> + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        let handler: Handler = Arc::new(move |request| Box::pin(service.clone().oneshot(request)));
        let table = Arc::make_mut(&mut self.0);
        match name.map(|name| (name, table.position(name))) {
            Some((_, Ok(taken))) => table.named[taken].1 = handler,
            Some((name, Err(free))) => table.named.insert(free, (name, handler)),
            None => table.fallback = Some(handler),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.named.is_empty() && self.0.fallback.is_none()
    }
}

impl Table {
    fn position(&self, name: &str) -> Result<usize, usize> {
        self.named.binary_search_by_key(&name, |entry| entry.0)
    }
}

impl<B> Service<Request<B>> for Services
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<crate::error::BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = Reply;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Reply {
        let name = request.uri().path().strip_prefix('/').and_then(|path| path.split_once('/'));
        let named = name.and_then(|(name, _)| self.0.position(name).ok()).map(|at| &self.0.named[at].1);
        match named.or(self.0.fallback.as_ref()) {
            Some(handler) => handler(request.map(Body::new)),
            None => Box::pin(std::future::ready(Ok(tonic::Status::unimplemented("").into_http()))),
        }
    }
}

impl fmt::Debug for Services {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.named.iter().map(|entry| entry.0)).finish()
    }
}
