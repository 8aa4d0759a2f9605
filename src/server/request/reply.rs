//! The server's own answers: a gRPC status for a gRPC caller, and an HTTP one for any other.

use http::header::{ALLOW, CONTENT_TYPE, LOCATION};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use tonic::{Code, Status};

use crate::listener::ConnectionInfo;
use crate::policy::{Protocol, Rejection};

pub(in crate::server) struct Reply {
    pub(super) rejection: Rejection,
    message: String,
}

impl Reply {
    pub(in crate::server) fn new(
        rejection: Rejection,
        connection: Option<&ConnectionInfo>,
    ) -> Self {
        let reason = rejection.describe();
        let node_id = connection.and_then(|connection| connection.tracked().report().node_id());
        let message = match node_id {
            Some(node) => format!("{reason} (xDS node {node:?})"),
            None => reason.to_owned(),
        };
        Self { rejection, message }
    }

    pub(super) fn status(&self) -> Status {
        let (code, _) = statuses(self.rejection);
        Status::new(code, &self.message)
    }

    pub(super) fn trailers(&self) -> Option<HeaderMap> {
        let mut trailers = HeaderMap::new();
        self.status().add_header(&mut trailers).ok()?;
        Some(trailers)
    }

    /// The response to a request that has not been passed on.
    pub(in crate::server) fn response_to(
        &self,
        head: &Parts,
        protocol: Protocol,
    ) -> Response<String> {
        let mut response = self.response(protocol, head.method == Method::HEAD);
        if self.rejection == Rejection::Redirect
            && let Some(target) = head.uri.path_and_query()
            && let Ok(location) = HeaderValue::try_from(target.as_str())
        {
            response.headers_mut().insert(LOCATION, location);
        }
        response
    }

    pub(in crate::server) fn response(
        &self,
        protocol: Protocol,
        answers_head: bool,
    ) -> Response<String> {
        // These two go to a caller that is only half gRPC, so they carry both statuses, as in
        // grpc-go.
        let has_both = matches!(self.rejection, Rejection::NotPost | Rejection::NotGrpc);
        let mut response = if protocol == Protocol::Grpc || has_both {
            self.status().into_http()
        } else {
            self.plain_text(answers_head)
        };
        if protocol != Protocol::Grpc || has_both {
            let (_, http_status) = statuses(self.rejection);
            *response.status_mut() = http_status;
        }
        if self.rejection == Rejection::NotPost {
            response
                .headers_mut()
                .insert(ALLOW, HeaderValue::from_static("POST"));
        }
        response
    }

    fn plain_text(&self, answers_head: bool) -> Response<String> {
        let text = if answers_head {
            String::new()
        } else {
            self.message.clone()
        };
        let mut response = Response::new(text);
        let content_type = HeaderValue::from_static("text/plain");
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }
}

fn statuses(rejection: Rejection) -> (Code, StatusCode) {
    match rejection {
        Rejection::HeadersTooLarge => (
            Code::ResourceExhausted,
            StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        ),
        Rejection::NotPost => (Code::Internal, StatusCode::METHOD_NOT_ALLOWED),
        Rejection::NotGrpc => (Code::InvalidArgument, StatusCode::UNSUPPORTED_MEDIA_TYPE),
        Rejection::RelativePath => (Code::Unimplemented, StatusCode::BAD_REQUEST),
        Rejection::Malformed(_) => (Code::Internal, StatusCode::BAD_REQUEST),
        Rejection::Redirect => (Code::Internal, StatusCode::TEMPORARY_REDIRECT),
        Rejection::NoVirtualHost | Rejection::NoRoute => (Code::Unavailable, StatusCode::NOT_FOUND),
        Rejection::RoutesUnusable | Rejection::WrongAction | Rejection::Draining => {
            (Code::Unavailable, StatusCode::SERVICE_UNAVAILABLE)
        }
        Rejection::Denied | Rejection::NoConnection => {
            (Code::PermissionDenied, StatusCode::FORBIDDEN)
        }
        Rejection::NoService => (Code::Unimplemented, StatusCode::NOT_FOUND),
        Rejection::Overloaded => (Code::ResourceExhausted, StatusCode::SERVICE_UNAVAILABLE),
        Rejection::DeadlineExceeded => (Code::DeadlineExceeded, StatusCode::GATEWAY_TIMEOUT),
    }
}
