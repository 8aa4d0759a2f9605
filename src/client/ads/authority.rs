//! The resources of one authority: which control plane they come from (gRFC A71), and what a
//! response does to them (gRFC A88).

use std::collections::BTreeMap;

use tokio::time::Instant;

use super::cache::{Entry, FaultKind};
use super::link::Link;
use super::notice::Notice;
use super::response::{Outcome, Response};
use crate::bootstrap::ServerConfig;
use crate::error::{Error, ErrorKind};
use crate::resource::Resource;

/// The types whose responses list every resource, so that absence means deletion.
const COMPLETE_TYPES: [&str; 2] = [
    Resource::LISTENER,
    "type.googleapis.com/envoy.config.cluster.v3.Cluster",
];

pub(super) struct Authority {
    /// Indexes of links, highest priority first.
    pub(super) links: Vec<usize>,
    /// How far it has fallen back. The links above are retried meanwhile.
    pub(super) depth: usize,
    pub(super) watches: usize,
    /// By type URL, then by name.
    pub(super) entries: BTreeMap<String, BTreeMap<String, Entry>>,
}

/// Which errors evict a cached resource.
pub(super) struct DataErrors {
    uri: String,
    evict_all: bool,
    evict_deleted: bool,
}

impl DataErrors {
    pub(super) fn new(server: &ServerConfig, keep_deleted: bool) -> Self {
        let evict_all = server.features.fail_on_data_errors;
        let evict_deleted =
            evict_all || !(keep_deleted || server.features.ignore_resource_deletion);
        Self {
            uri: server.uri.clone(),
            evict_all,
            evict_deleted,
        }
    }
}

impl Authority {
    pub(super) fn in_use(&self) -> &[usize] {
        &self.links[..=self.depth]
    }

    pub(super) fn uses(&self, link: usize) -> bool {
        self.in_use().contains(&link)
    }

    pub(super) fn outage<'a>(&self, links: &'a [Link]) -> Option<&'a Error> {
        links[self.links[self.depth]].outage.as_ref()
    }

    fn all_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values().flat_map(BTreeMap::values)
    }

    pub(super) fn publish(&self, links: &[Link]) {
        self.all_entries()
            .for_each(|entry| entry.publish(self.outage(links)));
    }

    /// A71: only while the control plane in use is down and something is still missing.
    pub(super) fn fall_back(
        &mut self,
        links: &mut [Link],
        notices: &mut Vec<Notice>,
        now: Instant,
    ) -> bool {
        let before = self.depth;
        while self.outage(links).is_some()
            && self.depth + 1 < self.links.len()
            && self
                .all_entries()
                .any(|entry| entry.is_watched() && entry.is_requested())
        {
            self.depth += 1;
            let link = &mut links[self.links[self.depth]];
            notices.push(Notice::FallingBack {
                uri: link.config.uri.clone(),
            });
            self.entries
                .keys()
                .for_each(|type_url| link.resubscribe(type_url, now));
        }
        self.depth != before
    }

    /// `link` has answered, so those below it are let go.
    pub(super) fn return_to(&mut self, link: usize, links: &mut [Link], now: Instant) {
        let position = self
            .links
            .iter()
            .position(|&known| known == link)
            .unwrap_or(self.depth);
        for &below in &self.links[position + 1..=self.depth] {
            self.entries
                .keys()
                .for_each(|type_url| links[below].resubscribe(type_url, now));
        }
        // The cache is about to hold this link's resources, whatever versions those above gave us.
        self.links[..position]
            .iter()
            .for_each(|&above| links[above].versions.clear());
        self.depth = position;
    }

    pub(super) fn apply(
        &mut self,
        response: &Response,
        rules: &DataErrors,
        notices: &mut Vec<Notice>,
    ) {
        let (uri, version) = (&rules.uri, &response.version);
        let is_complete = COMPLETE_TYPES.contains(&response.type_url.as_str());
        for (name, entry) in self
            .entries
            .get_mut(&response.type_url)
            .into_iter()
            .flatten()
        {
            let fault = entry.fault.as_ref().map(|fault| fault.kind);
            match response.outcomes.get(name) {
                Some(Outcome::Valid(cached)) => {
                    if fault == Some(FaultKind::DoesNotExist) && entry.cached.is_some() {
                        notices.push(Notice::DeletedHasReturned { name: name.clone() });
                    }
                    (entry.cached, entry.fault) = (Some(cached.clone()), None);
                    entry.rejected = None;
                }
                Some(Outcome::Invalid(error, rejected)) => {
                    entry.rejected.clone_from(rejected);
                    let error = error
                        .about(format_args!("version {version:?} from {uri} is invalid"))
                        .rejecting(version);
                    entry.fail(FaultKind::Nacked, error, version, rules.evict_all);
                }
                Some(Outcome::Reported(code, message)) => {
                    let kind = match code {
                        tonic::Code::NotFound => ErrorKind::NotFound,
                        tonic::Code::PermissionDenied => ErrorKind::PermissionDenied,
                        _ => ErrorKind::Unavailable,
                    };
                    let error = Error::new(
                        kind,
                        format!("{uri} reports {code:?}: {message}; check its logs for this node"),
                    );
                    notices.push(Notice::ErrorReported {
                        name: name.clone(),
                        error: error.clone(),
                    });
                    let evict = kind != ErrorKind::Unavailable
                        && if is_complete {
                            rules.evict_deleted
                        } else {
                            rules.evict_all
                        };
                    entry.fail(FaultKind::ReceivedError, error, version, evict);
                }
                // A resource whose name cannot be read may be this one.
                None if is_complete
                    && response.nameless.is_empty()
                    && entry.cached.is_some()
                    && !matches!(
                        fault,
                        Some(FaultKind::DoesNotExist | FaultKind::ReceivedError)
                    ) =>
                {
                    let cause =
                        format!("{uri} deleted it; check what the control plane has for this node");
                    if !rules.evict_deleted {
                        notices.push(Notice::DeletionIgnored {
                            uri: uri.clone(),
                            name: name.clone(),
                        });
                    }
                    entry.fail(
                        FaultKind::DoesNotExist,
                        Error::new(ErrorKind::NotFound, cause),
                        version,
                        rules.evict_deleted,
                    );
                }
                None => continue,
            }
            // The link that answered is now the one in use, and has no outage.
            entry.publish(None);
        }
    }
}
