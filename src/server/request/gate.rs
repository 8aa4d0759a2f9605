//! Applies a connection's policy to a request, before anything else sees it (gRFCs A36, A41).

use std::sync::Arc;

use http::HeaderMap;
use http::request::Parts;

use crate::error::Error;
use crate::listener::{ConnectionInfo, RunningRpc};
use crate::policy::{AuditEvent, Head, Observer, Protocol, Rejection, Verdict};
use crate::util::text;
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
    let running = tracked
        .shared
        .options
        .policy_in_place
        .then(|| RunningRpc::register(connection, &head));
    let policy = tracked.policy.load();
    let decision = head
        .settle(&policy.settings.head, connection.caller())
        .and_then(|request| {
            policy.decide(
                &request,
                connection.caller(),
                &mut Recorder {
                    connection,
                    path: request.path,
                },
            )
        });
    decision.inspect_err(|&rejection| match rejection {
        // The recorder has reported it, with its policy.
        Rejection::Denied => {}
        Rejection::RoutesUnusable
        | Rejection::NoVirtualHost
        | Rejection::NoRoute
        | Rejection::WrongAction => {
            report_unroutable(rejection, policy.table.as_ref().err(), parts, connection);
        }
        _ => report_malformed(rejection, parts, connection),
    })?;
    connection.extend_for_tonic(&mut parts.extensions);
    Ok(running)
}

/// h2 is given a far larger limit, because it closes the connection at a few times its own.
pub(super) fn check_size(
    head: &Parts,
    max_bytes: usize,
    connection: &ConnectionInfo,
) -> Result<(), Rejection> {
    let authority = head
        .uri
        .authority()
        .map_or("", |authority| authority.as_str());
    let target = head
        .uri
        .path_and_query()
        .map_or("", |target| target.as_str());
    let pseudo_headers =
        head.method.as_str().len() + authority.len() + target.len() + 4 * FIELD_OVERHEAD;
    if pseudo_headers + fields_size(&head.headers) <= max_bytes {
        return Ok(());
    }
    report_malformed(Rejection::HeadersTooLarge, head, connection);
    Err(Rejection::HeadersTooLarge)
}

pub(super) fn fields_size(headers: &HeaderMap) -> usize {
    headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + FIELD_OVERHEAD)
        .sum()
}

pub(in crate::server) fn report_malformed(
    rejection: Rejection,
    head: &Parts,
    connection: &ConnectionInfo,
) {
    let shared = &connection.tracked().shared;
    shared.counters.lock().rpcs_malformed += 1;
    let (chain, remote, reason) = (
        connection.chain_name(),
        connection.remote_addr(),
        rejection.describe(),
    );
    throttled!(shared.logs.malformed, info, ?chain, %remote, method = %text::one_line(head.uri.path()), reason,
        "refused a malformed request");
}

fn report_unroutable(
    rejection: Rejection,
    cause: Option<&Error>,
    head: &Parts,
    connection: &ConnectionInfo,
) {
    let shared = &connection.tracked().shared;
    shared.counters.lock().rpcs_unroutable += 1;
    let (chain, reason) = (connection.chain_name(), rejection.describe());
    let authority = head
        .uri
        .authority()
        .map_or("", |authority| authority.as_str());
    let cause = cause.map(tracing::field::display);
    throttled!(shared.logs.rpc, warn, ?chain, authority = %text::one_line(authority),
        method = %text::one_line(head.uri.path()), reason, cause, "an RPC could not be routed");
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
            ..
        } = *verdict;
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
