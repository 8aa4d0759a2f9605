//! Why a request does not reach the service, or does not get its whole answer.

/// A cause. The server chooses the gRPC or HTTP status that suits the caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rejection {
    HeadersTooLarge,
    NotPost,
    NotGrpc,
    RelativePath,
    Malformed(&'static str),
    /// The caller must ask again, for the path that is now in the head.
    Redirect,
    RoutesUnusable,
    NoVirtualHost,
    NoRoute,
    Denied,
    WrongAction,
    /// The request did not come through the listener, so it has no policy.
    NoConnection,
    NoService,
    Overloaded,
    DeadlineExceeded,
    Draining,
}

impl Rejection {
    /// For the caller, so it names no policy.
    pub(crate) fn describe(self) -> &'static str {
        match self {
            Self::HeadersTooLarge => "the headers are larger than the server allows",
            Self::NotPost => "the method of a gRPC request must be POST",
            Self::NotGrpc => "the content-type of a gRPC request must be application/grpc",
            Self::RelativePath => "the path does not start with /",
            Self::Malformed(reason) => reason,
            Self::Redirect => "the path has an escaped slash, and is redirected",
            Self::RoutesUnusable => "the server has no usable route configuration",
            Self::NoVirtualHost => "no virtual host matches the authority",
            Self::NoRoute => "no route matches the request",
            Self::Denied => "denied by the authorization policy",
            Self::WrongAction => "the route's action is not non_forwarding_action",
            Self::NoConnection => "the request did not come through the xDS listener",
            Self::NoService => "no service has this path",
            Self::Overloaded => "too many active requests for the connection",
            Self::DeadlineExceeded => "the deadline has passed",
            Self::Draining => "the connection is draining",
        }
    }
}
