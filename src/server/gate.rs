//! Applies a connection's policy to a request, before anything else sees it (gRFCs A36, A41).

use std::sync::Arc;

use http::header::HOST;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{Request, Uri};
use tonic::{Code, Status};

use crate::listener::RunningRpc;
use crate::policy::{self, AuditEvent, Observer, Rejection, Verdict};
use crate::throttle::throttled;
use crate::{ConnectionInfo, text};

/// Lets a request through, or gives the status that ends it. If policy can change in place, it also
/// gives the means to end the RPC later.
pub(super) fn admit<B>(
    request: &mut Request<B>,
    connection: &ConnectionInfo,
) -> Result<Option<Arc<RunningRpc>>, Status> {
    // First: a URI that is given an authority would also gain a slash.
    if !request.uri().path().starts_with('/') {
        return Err(status(Code::Unimplemented, "the path does not start with /", connection));
    }
    settle_authority(request, connection.is_tls()).map_err(|why| status(Code::Internal, why, connection))?;

    let (tracked, seed) = (connection.tracked(), fastrand::u64(..));
    let shared = &tracked.shared;
    let running = shared.options.policy_in_place.then(|| RunningRpc::register(connection, request, seed));
    let view = policy::Request::new(request.method(), request.uri(), request.headers(), seed);
    let policy = tracked.policy.load();
    if let Err(rejection) = policy.decide(&view, connection.caller(), &mut Recorder { connection, path: view.path }) {
        if rejection != Rejection::Denied {
            shared.counters.lock().rpcs_unroutable += 1;
            let (chain, reason) = (connection.chain_name(), rejection.describe());
            let cause = policy.table.as_ref().err().map(tracing::field::display);
            throttled!(shared.logs.rpc, warn, ?chain, authority = %text::one_line(view.authority),
                method = %text::one_line(view.path), reason, cause, "an RPC could not be routed");
        }
        return Err(rejected(rejection, connection));
    }
    connection.extend_for_tonic(request.extensions_mut());
    Ok(running)
}

pub(super) fn rejected(rejection: Rejection, connection: &ConnectionInfo) -> Status {
    let code = if rejection == Rejection::Denied { Code::PermissionDenied } else { Code::Unavailable };
    status(code, rejection.describe(), connection)
}

fn status(code: Code, reason: &str, connection: &ConnectionInfo) -> Status {
    match &connection.tracked().shared.node_id {
        Some(node) => Status::new(code, format!("{reason} (xDS node {node:?})")),
        None => Status::new(code, reason),
    }
}

/// Leaves one authority, in the URI, so that routes, RBAC and the service all see the same.
fn settle_authority<B>(request: &mut Request<B>, is_tls: bool) -> Result<(), &'static str> {
    let mut host = None;
    if request.headers().contains_key(HOST) {
        if request.headers().get_all(HOST).iter().nth(1).is_some() {
            return Err("the request has several host headers");
        }
        host = request.headers_mut().remove(HOST);
    }
    if request.uri().authority().is_none() {
        let host = host.ok_or("the request has neither :authority nor host")?;
        let authority = Authority::try_from(host.as_bytes()).map_err(|_| "the host header is malformed")?;
        let path = request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder().scheme(if is_tls { Scheme::HTTPS } else { Scheme::HTTP });
        *request.uri_mut() =
            uri.authority(authority).path_and_query(path).build().map_err(|_| "the URI is malformed")?;
    }
    // Policy would see `user@host` where the service sees `host`. RFC 9113 forbids it.
    match request.uri().authority() {
        Some(authority) if authority.as_str().contains('@') => Err("the authority has user information"),
        _ => Ok(()),
    }
}

/// Audits, counts and logs RBAC's verdicts.
struct Recorder<'a> {
    connection: &'a ConnectionInfo,
    path: &'a str,
}

impl Observer for Recorder<'_> {
    #[inline]
    fn verdict(&mut self, verdict: Verdict<'_>) {
        if verdict.shadow || !verdict.allowed || verdict.rules.audit.on_allow {
            self.record(&verdict);
        }
    }
}

impl Recorder<'_> {
    fn record(&self, verdict: &Verdict<'_>) {
        let Verdict { filter, rules, shadow, allowed, .. } = *verdict;
        let shared = &self.connection.tracked().shared;
        let principal = self.connection.spiffe_id().unwrap_or_default();
        let policy = verdict.matched.map_or("", |name| &**name);
        if !shadow && rules.audit.wants(allowed) {
            rules.audit.log(&AuditEvent {
                rpc_method: self.path,
                principal,
                matched_rule: policy,
                authorized: allowed,
            });
        }
        if shadow || !allowed {
            shared.counters.lock().verdict(verdict);
        }
        if !allowed {
            let (log, message) = match shadow {
                true => (&shared.logs.shadow, "shadow rules would have denied an RPC"),
                false => (&shared.logs.denial, "denied an RPC"),
            };
            let remote = self.connection.remote_addr();
            throttled!(log, info, ?filter, ?policy, method = %text::one_line(self.path), ?principal, %remote, "{message}");
        }
    }
}
