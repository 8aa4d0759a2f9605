//! The client's metrics (gRFC A78).

use std::collections::BTreeMap;

use super::cache::{Entry, FaultKind};
use super::machine::Machine;
use crate::resource::pb;

/// A snapshot of an [`AdsClient`](crate::AdsClient)'s `grpc.xds_client.*` metrics (gRFC A78).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClientStats {
    /// By `server_uri`, for every control plane in the bootstrap.
    pub control_planes: BTreeMap<String, ControlPlaneStats>,
    /// `resources`: how many are being watched, by state.
    pub resources: Vec<ResourceCount>,
}

/// The metrics of one control plane.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ControlPlaneStats {
    /// `connected`: whether there is a working stream.
    pub connected: bool,
    /// `server_failure`: how often it went from healthy to unhealthy.
    pub failures: u64,
    /// `resource_updates_valid`, by message name. Unchanged resources count too.
    pub valid_updates: BTreeMap<String, u64>,
    /// `resource_updates_invalid`, by message name.
    pub invalid_updates: BTreeMap<String, u64>,
}

/// How many watched resources have one combination of labels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResourceCount {
    /// `#old` for names that are not `xdstp:` ones.
    pub authority: String,
    /// The message name, such as `envoy.config.listener.v3.Listener`.
    pub resource_type: String,
    /// `requested`, `acked`, `timeout`, `nacked`, `does_not_exist` or `received_error`. The last
    /// three end in `_but_cached` while an earlier version stays in use.
    pub cache_state: String,
    /// How many.
    pub count: u64,
}

impl ClientStats {
    pub(super) fn of(machine: &Machine) -> Self {
        let mut control_planes = BTreeMap::<_, ControlPlaneStats>::new();
        for link in &machine.links {
            let stats = control_planes.entry(link.config.uri.clone()).or_default();
            stats.connected |= link.counts.connected;
            stats.failures += link.counts.failures;
            for (type_url, (valid, invalid)) in &link.counts.updates {
                *stats
                    .valid_updates
                    .entry(pb::type_name(type_url).into())
                    .or_default() += valid;
                *stats
                    .invalid_updates
                    .entry(pb::type_name(type_url).into())
                    .or_default() += invalid;
            }
        }
        let mut counts = BTreeMap::<_, u64>::new();
        for (authority, type_url, _, entry) in machine.watched() {
            *counts
                .entry((
                    authority.unwrap_or("#old"),
                    pb::type_name(type_url),
                    cache_state(entry),
                ))
                .or_default() += 1;
        }
        let resources =
            counts
                .into_iter()
                .map(
                    |((authority, resource_type, cache_state), count)| ResourceCount {
                        authority: authority.into(),
                        resource_type: resource_type.into(),
                        cache_state,
                        count,
                    },
                );
        Self {
            control_planes,
            resources: resources.collect(),
        }
    }
}

fn cache_state(entry: &Entry) -> String {
    let state = match entry.fault.as_ref().map(|fault| fault.kind) {
        None => {
            return if entry.cached.is_some() {
                "acked"
            } else {
                "requested"
            }
            .into();
        }
        Some(FaultKind::Timeout) => "timeout",
        Some(FaultKind::Nacked) => "nacked",
        Some(FaultKind::DoesNotExist) => "does_not_exist",
        Some(FaultKind::ReceivedError) => "received_error",
    };
    format!(
        "{state}{}",
        if entry.cached.is_some() {
            "_but_cached"
        } else {
            ""
        }
    )
}
