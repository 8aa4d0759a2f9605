//! Applies a connection's policy to a request, before anything else sees it (gRFCs A36, A41).

use std::sync::Arc;

use http::HeaderMap;
use http::request::Parts;

use super::running::RunningRpc;
use crate::error::Error;
use crate::listener::{ConnectionInfo, PolicyKey, RpcFate, Topic};
use crate::policy::{AuditEvent, Decision, Head, Observer, Protocol, Rejection, Verdict};
use crate::util::text::one_line;
use crate::util::throttle::throttled;

/// What HTTP/2 counts for each header beside its name and value (RFC 9113, 6.5.2).
const FIELD_OVERHEAD: usize = 32;

/// Lets a request through, or says why not. If policy can change in place, it also gives the means
/// to end the RPC later.
pub(in crate::server) fn admit(
    parts: &mut Parts,
    protocol: Protocol,
    connection: &ConnectionInfo,
) -> Result<Option<Arc<RunningRpc>>, Rejection> {
    let tracked = connection.tracked();
    let head = Head {
        parts,
        protocol,
        seed: fastrand::u64(..),
    };
    // Before the policy is loaded, so that no change can fall between the two.
    let can_be_revoked = tracked.revocation_grace().is_some();
    let running = can_be_revoked.then(|| RunningRpc::register(connection, &head));
    let policy = tracked.policy();
    let caller = connection.caller();
    let decision = match head.settle(&policy.settings.head, caller) {
        Ok(request) => {
            let mut recorder = Recorder {
                connection,
                path: request.path,
            };
            policy.decide(&request, caller, &mut recorder)
        }
        Err(rejection) => Decision::Reject(rejection),
    };
    match decision {
        Decision::Allow => {
            // What tonic's `remote_addr`, `local_addr` and `peer_certs` look for.
            parts.extensions.insert(connection.tcp_info());
            if let Some(tls) = connection.tls_info() {
                parts.extensions.insert(tls.clone());
            }
            Ok(running)
        }
        Decision::Reject(rejection) => {
            report_rejection(rejection, policy.table.as_ref().err(), parts, connection);
            Err(rejection)
        }
    }
}

/// h2 is given a far larger limit, because it closes the connection at a few times its own.
pub(super) fn check_size(
    head: &Parts,
    max_bytes: usize,
    connection: &ConnectionInfo,
) -> Result<(), Rejection> {
    if pseudo_headers_size(head) + fields_size(&head.headers) <= max_bytes {
        return Ok(());
    }
    report_malformed(Rejection::HeadersTooLarge, head, connection);
    Err(Rejection::HeadersTooLarge)
}

fn pseudo_headers_size(head: &Parts) -> usize {
    let authority = head.uri.authority().map_or("", |it| it.as_str());
    let target = head.uri.path_and_query().map_or("", |it| it.as_str());
    // There are four: `:method`, `:scheme`, `:authority` and `:path`.
    head.method.as_str().len() + authority.len() + target.len() + 4 * FIELD_OVERHEAD
}

pub(super) fn fields_size(headers: &HeaderMap) -> usize {
    headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD)
        .sum()
}

fn report_rejection(
    rejection: Rejection,
    routes_error: Option<&Error>,
    head: &Parts,
    connection: &ConnectionInfo,
) {
    match rejection {
        // The recorder has reported it, with its policy.
        Rejection::Denied => {}
        Rejection::RoutesUnusable
        | Rejection::NoVirtualHost
        | Rejection::NoRoute
        | Rejection::WrongAction => {
            report_unroutable(rejection, routes_error, head, connection);
        }
        _ => report_malformed(rejection, head, connection),
    }
}

pub(in crate::server) fn report_malformed(
    rejection: Rejection,
    head: &Parts,
    connection: &ConnectionInfo,
) {
    let report = connection.tracked().report();
    report.count_rpc(RpcFate::Malformed);
    throttled!(
        report.throttle(Topic::Malformed),
        info,
        chain = ?connection.chain_name(),
        remote = %connection.remote_addr(),
        method = %one_line(head.uri.path()),
        reason = rejection.describe(),
        "refused a malformed request"
    );
}

fn report_unroutable(
    rejection: Rejection,
    cause: Option<&Error>,
    head: &Parts,
    connection: &ConnectionInfo,
) {
    let report = connection.tracked().report();
    report.count_rpc(RpcFate::Unroutable);
    let authority = head.uri.authority().map_or("", |it| it.as_str());
    throttled!(
        report.throttle(Topic::Unroutable),
        warn,
        chain = ?connection.chain_name(),
        authority = %one_line(authority),
        method = %one_line(head.uri.path()),
        reason = rejection.describe(),
        cause = cause.map(tracing::field::display),
        "an RPC could not be routed"
    );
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
        let Verdict {
            filter,
            rules,
            shadow,
            allowed,
            matched,
            ..
        } = *verdict;
        let report = self.connection.tracked().report();
        let principal = self.connection.spiffe_id().unwrap_or_default();
        let policy = matched.map_or("", |name| &**name);
        if !shadow && rules.audit.wants(allowed) {
            rules.audit.log(&AuditEvent {
                rpc_method: self.path,
                principal,
                matched_rule: policy,
                authorized: allowed,
            });
        }
        if shadow || !allowed {
            report.count_decision(PolicyKey {
                filter: filter.clone(),
                policy: matched.cloned(),
                shadow,
                allowed,
            });
        }
        if allowed {
            return;
        }
        let (topic, message) = if shadow {
            (Topic::ShadowDenial, "shadow rules would have denied an RPC")
        } else {
            (Topic::Denial, "denied an RPC")
        };
        throttled!(
            report.throttle(topic),
            info,
            ?filter,
            ?policy,
            method = %one_line(self.path),
            ?principal,
            remote = %self.connection.remote_addr(),
            "{message}"
        );
    }
}
