//! gRPC-Web and CORS for a service that has layers of its own.
//!
//! Such a layer is behind the server's check for gRPC, and the service's type does not show it. So
//! the service is asked: it gets the request's head with a method that no service has. A layer
//! answers that in its own way, and a bare tonic service runs no handler for it.

use foldhash::HashSet;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, CONTENT_TYPE};
use http::request::Parts;
use http::{Method, Request, Response};
use parking_lot::RwLock;
use tonic::body::Body;

use super::grpc_only;
use super::services::Handler;
use crate::policy::{Protocol, Rejection, with_path};

/// No protobuf name has a hyphen.
const NO_METHOD: &str = "no-such-method";
/// Callers choose the names. Past either bound, a service is asked each time.
const MAX_REMEMBERED: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

/// The services that are known to translate gRPC-Web.
#[derive(Default)]
pub(super) struct WebServices(RwLock<HashSet<Box<str>>>);

/// Takes a request that is not gRPC, and passes it on only if a layer would deal with it.
pub(super) async fn call(
    handler: &Handler,
    request: Request<Body>,
    rejection: Rejection,
    known: &WebServices,
) -> Response<Body> {
    let (head, body) = request.into_parts();
    let is_preflight =
        head.method == Method::OPTIONS && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
    let is_web_call =
        head.method == Method::POST && Protocol::of(&head.headers) == Protocol::GrpcWeb;
    if is_preflight {
        // An answer in gRPC is the bare service's, so no layer has dealt with the preflight.
        if let Some(answer) = ask(handler, &head).await
            && Protocol::of(answer.headers()) != Protocol::Grpc
        {
            return answer;
        }
    } else if is_web_call && known.translates(handler, &head).await {
        let Ok(response) = handler(Request::from_parts(head, body)).await;
        return response;
    }
    grpc_only::refuse(rejection, &head)
}

impl WebServices {
    async fn translates(&self, handler: &Handler, head: &Parts) -> bool {
        // With the content type, because a layer passes on untouched one that it does not know.
        let name = format!("{} {:?}", service_of(head), head.headers.get(CONTENT_TYPE));
        if self.0.read().contains(&*name) {
            return true;
        }
        let answer = ask(handler, head).await;
        let translates =
            answer.is_some_and(|answer| Protocol::of(answer.headers()) == Protocol::GrpcWeb);
        let mut known = self.0.write();
        if translates && known.len() < MAX_REMEMBERED && name.len() <= MAX_NAME_BYTES {
            known.insert(name.into());
        }
        translates
    }
}

/// The service's answer to `head` with no body, and with a method that it does not have.
async fn ask(handler: &Handler, head: &Parts) -> Option<Response<Body>> {
    let mut question = head.clone();
    question.uri = with_path(&head.uri, &format!("/{}/{NO_METHOD}", service_of(head)))?;
    handler(Request::from_parts(question, Body::empty()))
        .await
        .ok()
}

fn service_of(head: &Parts) -> &str {
    head.uri.path().split('/').nth(1).unwrap_or_default()
}
