//! The ADS protocol, with errors (gRFC A88), fallback (A71) and federation (A47).
//!
//! `handle_*` feeds in an event and the time; `poll_*` takes out what is to be done. There is no I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::authority::{Authority, DataErrors};
use super::cache::{Entry, FaultKind, Known, Sink};
use super::link::{Ending, Link};
use super::notice::{GENERATOR_ADVICE, Notice};
use super::response::{Outcome, Response};
use crate::bootstrap::{Bootstrap, ServerConfig, authority_of, canonical_name, unescaped};
use crate::error::{Error, ErrorKind};
use crate::resource::pb;

const DOES_NOT_EXIST_AFTER: Duration = Duration::from_secs(15);
const TIMEOUT_AFTER: Duration = Duration::from_secs(30);

const MISSING_ADVICE: &str = "check that it has a resource of this name for this node; \
    Istio has a Listener only if a Service selects the pod and targets the port";

pub(super) struct Machine {
    pub(super) links: Vec<Link>,
    /// `None` is the authority of names that are not `xdstp:` ones.
    pub(super) authorities: BTreeMap<Option<String>, Authority>,
    keep_deleted: bool,
    last_id: u64,
    /// To be taken out and logged after each event.
    pub(super) notices: Vec<Notice>,
}

/// A period in which one control plane is needed. Events from an earlier one are ignored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Session {
    pub(super) link: usize,
    id: u64,
}

#[derive(Debug)]
pub(super) struct WatchId {
    type_url: String,
    name: String,
    id: u64,
}

impl Machine {
    pub(super) fn new(bootstrap: &Bootstrap, keep_deleted: bool) -> Self {
        let mut links: Vec<Link> = Vec::new();
        let mut link_for = |config: &ServerConfig| {
            links
                .iter()
                .position(|link| link.config == *config)
                .unwrap_or_else(|| {
                    links.push(Link::new(config.clone()));
                    links.len() - 1
                })
        };
        let named = bootstrap
            .authorities
            .iter()
            .map(|(name, servers)| (Some(name.clone()), servers));
        let authorities =
            [(None, &bootstrap.servers)]
                .into_iter()
                .chain(named)
                .map(|(name, servers)| {
                    let links = servers.iter().map(&mut link_for).collect();
                    (
                        name,
                        Authority {
                            links,
                            depth: 0,
                            watches: 0,
                            entries: BTreeMap::new(),
                        },
                    )
                });
        let authorities = authorities.collect();
        Self {
            links,
            authorities,
            keep_deleted,
            last_id: 0,
            notices: Vec::new(),
        }
    }

    pub(super) fn handle_watch(
        &mut self,
        type_url: &str,
        name: &str,
        sink: Sink,
        now: Instant,
    ) -> Result<WatchId, Error> {
        let (name, key) = (canonical_name(name), authority_of(name));
        let Some(authority) = self.authorities.get_mut(&key) else {
            let cause = format!(
                "the bootstrap's authorities do not list {:?}",
                key.unwrap_or_default()
            );
            return Err(Error::new(ErrorKind::Bootstrap, cause));
        };
        authority.watches += 1;
        let entry = authority
            .entries
            .entry(type_url.into())
            .or_default()
            .entry(name.clone())
            .or_default();
        let is_first = !entry.is_watched();
        self.last_id += 1;
        entry.sinks.push((self.last_id, sink));
        if is_first {
            authority
                .in_use()
                .iter()
                .for_each(|&link| self.links[link].resubscribe(type_url, now));
        }
        let watch = WatchId {
            type_url: type_url.into(),
            name,
            id: self.last_id,
        };
        // First, so that the watcher hears of no outage while there is a server to fall back to.
        if authority.fall_back(&mut self.links, &mut self.notices, now) {
            authority.publish(&self.links);
        } else if let Some((_, sink)) = authority.entries[type_url][&watch.name].sinks.last() {
            sink(authority.entries[type_url][&watch.name].state(authority.outage(&self.links)));
        }
        self.update_sessions();
        Ok(watch)
    }

    pub(super) fn handle_unwatch(&mut self, watch: &WatchId, now: Instant) {
        let Some(authority) = self.authorities.get_mut(&authority_of(&watch.name)) else {
            return;
        };
        let Some(entries) = authority.entries.get_mut(&watch.type_url) else {
            return;
        };
        let Some(entry) = entries.get_mut(&watch.name) else {
            return;
        };
        entry.sinks.retain(|(id, _)| *id != watch.id);
        if !entry.is_watched() {
            let in_use = &authority.links[..=authority.depth];
            if in_use.iter().all(|&link| self.links[link].stream.is_none()) {
                entries.remove(&watch.name);
            }
            in_use
                .iter()
                .for_each(|&link| self.links[link].resubscribe(&watch.type_url, now));
        }
        authority.watches -= 1;
        self.update_sessions();
    }

    /// The stream is on a live connection.
    pub(super) fn handle_connected(&mut self, session: Session, now: Instant) {
        let Some(link) = live(&mut self.links, session) else {
            return;
        };
        link.open(now);
        for (type_url, entries) in self
            .authorities
            .values()
            .filter(|a| a.uses(session.link))
            .flat_map(|a| &a.entries)
        {
            link.resubscribe(type_url, now);
            // A control plane may stay silent if the version says that we have all there is.
            if entries.values().all(|entry| entry.cached.is_none()) {
                link.versions.remove(type_url);
            }
        }
    }

    /// The stream ended or could not be opened. Gives the time for the next attempt.
    pub(super) fn handle_disconnected(
        &mut self,
        session: Session,
        ending: &Ending,
        now: Instant,
    ) -> Option<Instant> {
        let link = live(&mut self.links, session)?;
        let uri = link.config.uri.clone();
        let (Ending::Lost(cause) | Ending::Unwelcome(cause) | Ending::Refused(cause)) = ending;
        let (before, cause) = (link.outage.clone(), crate::util::text::one_line(cause));
        let delay = link.close(ending, now);
        let changed = link.outage != before;
        let notice = match link.outage.clone() {
            None if link.has_begun_to_flap() => Some(Notice::StreamsKeepEnding { uri, cause }),
            None => Some(Notice::StreamEnded { uri, cause }),
            Some(_) if !changed => None,
            Some(error) if matches!(ending, Ending::Unwelcome(_)) => {
                Some(Notice::NodeRefused(error))
            }
            Some(error) => Some(Notice::Unreachable(error)),
        };
        self.notices.extend(notice);
        for authority in self
            .authorities
            .values_mut()
            .filter(|authority| authority.uses(session.link))
        {
            if authority.fall_back(&mut self.links, &mut self.notices, now) || changed {
                authority.publish(&self.links);
            }
        }
        self.update_sessions();
        Some(now + delay)
    }

    pub(super) fn handle_response(&mut self, session: Session, response: Response, now: Instant) {
        let Some(link) = live(&mut self.links, session) else {
            return;
        };
        let recovered = link.outage.is_some();
        link.heard_response();
        if recovered {
            self.notices.push(Notice::Reachable {
                uri: link.config.uri.clone(),
            });
        }
        if response.is_for_sidecar && !link.takes_us_for_sidecar {
            link.takes_us_for_sidecar = true;
            self.notices.push(Notice::TakenForSidecar {
                uri: link.config.uri.clone(),
            });
        }
        let was_asked_for = self.reply(session.link, &response, now);
        for authority in self
            .authorities
            .values_mut()
            .filter(|authority| authority.uses(session.link))
        {
            let outage_before = authority.outage(&self.links).is_some();
            if was_asked_for {
                authority.return_to(session.link, &mut self.links, now);
                let rules = DataErrors::new(&self.links[session.link].config, self.keep_deleted);
                authority.apply(&response, &rules, &mut self.notices);
            }
            if recovered || outage_before {
                authority.publish(&self.links);
            }
        }
        self.update_sessions();
    }

    /// Schedules the ACK or NACK. False for a type that this stream never asked for.
    fn reply(&mut self, link: usize, response: &Response, now: Instant) -> bool {
        let link = &mut self.links[link];
        let subscription = link
            .stream
            .as_mut()
            .and_then(|stream| stream.types.get_mut(&response.type_url));
        let Some(subscription) = subscription.filter(|subscription| subscription.was_sent) else {
            return false;
        };
        let (nack, version) = (response.nack(), &response.version);
        let repeats = subscription.reply(response.nonce.clone(), nack.clone(), now);
        match nack {
            None => {
                _ = link
                    .versions
                    .insert(response.type_url.clone(), version.clone())
            }
            Some(_) if repeats => {}
            Some(reason) => {
                let version = crate::util::text::one_line(version);
                self.notices.push(Notice::Rejected {
                    uri: link.config.uri.clone(),
                    version,
                    reason,
                });
            }
        }
        let (valid, invalid) = link
            .counts
            .updates
            .entry(response.type_url.clone())
            .or_default();
        *valid += response
            .outcomes
            .values()
            .filter(|outcome| matches!(outcome, Outcome::Valid(_)))
            .count() as u64;
        *invalid += response
            .outcomes
            .values()
            .filter(|outcome| matches!(outcome, Outcome::Invalid(..)))
            .count() as u64;
        *invalid += response.nameless.len() as u64;
        true
    }

    /// Gives up on the resources whose time is over, and says when the next one's is.
    pub(super) fn handle_timers(&mut self, session: Session, now: Instant) -> Option<Instant> {
        let link = live(&mut self.links, session)?;
        let (uri, is_transient) = (
            link.config.uri.clone(),
            link.config.features.timer_is_transient,
        );
        let advice = if link.takes_us_for_sidecar {
            GENERATOR_ADVICE
        } else {
            MISSING_ADVICE
        };
        let (mut expired, mut next) = (Vec::new(), None::<Instant>);
        for (type_url, subscription) in &mut link.stream.as_mut()?.types {
            // This runs after every event, so the timers are searched only when one is due.
            if subscription
                .next_timer
                .is_some_and(|deadline| deadline <= now)
            {
                let due = subscription
                    .timers
                    .extract_if(|_, deadline| *deadline <= now);
                expired.extend(due.map(|(name, _)| (type_url.clone(), name)));
                subscription.next_timer = subscription.timers.values().copied().min();
            }
            next = subscription.next_timer.into_iter().chain(next).min();
        }
        for (type_url, name) in expired {
            let authority = self
                .authorities
                .get_mut(&authority_of(&name))
                .filter(|a| a.uses(session.link));
            let Some(authority) = authority else { continue };
            let outage = authority.outage(&self.links);
            let entry = authority
                .entries
                .get_mut(&type_url)
                .and_then(|entries| entries.get_mut(&name));
            let Some(entry) = entry.filter(|entry| entry.is_requested()) else {
                continue;
            };
            let (fault, kind, wait) = match is_transient {
                true => (FaultKind::Timeout, ErrorKind::Unavailable, TIMEOUT_AFTER),
                false => (
                    FaultKind::DoesNotExist,
                    ErrorKind::NotFound,
                    DOES_NOT_EXIST_AFTER,
                ),
            };
            entry.fail(
                fault,
                Error::new(
                    kind,
                    format!("{uri} did not send it within {wait:?}; {advice}"),
                ),
                "",
                false,
            );
            entry.publish(outage);
        }
        next
    }

    /// The next request to send, or when to ask again if no event comes first.
    pub(super) fn poll_request(
        &mut self,
        session: Session,
        now: Instant,
    ) -> Result<pb::discovery::DiscoveryRequest, Option<Instant>> {
        let link = live(&mut self.links, session).ok_or(None)?;
        let stream = link.stream.as_mut().ok_or(None)?;
        let wait = if link.config.features.timer_is_transient {
            TIMEOUT_AFTER
        } else {
            DOES_NOT_EXIST_AFTER
        };
        for (type_url, subscription) in &mut stream.types {
            if subscription.due.take_if(|due| *due <= now).is_none() {
                continue;
            }
            let (mut names, running) = (Vec::new(), std::mem::take(&mut subscription.timers));
            let authorities = self
                .authorities
                .values_mut()
                .filter(|authority| authority.uses(session.link));
            for entries in authorities.filter_map(|authority| authority.entries.get_mut(type_url)) {
                entries.retain(|_, entry| entry.is_watched());
                for (name, entry) in entries {
                    names.push(name.clone());
                    if entry.is_requested() {
                        subscription.timers.insert(
                            name.clone(),
                            running.get(name).copied().unwrap_or(now + wait),
                        );
                    }
                }
            }
            subscription.next_timer = subscription.timers.values().copied().min();
            // As a stream's first request, an empty list would ask for everything.
            if !names.is_empty() || subscription.was_sent {
                let version = link.versions.get(type_url).cloned().unwrap_or_default();
                return Ok(subscription.request(type_url, names, version, now));
            }
        }
        Err(stream
            .types
            .values()
            .filter_map(|subscription| subscription.due)
            .min())
    }

    /// For each link, the session that should be running.
    pub(super) fn sessions(&self) -> impl Iterator<Item = Option<Session>> {
        self.links.iter().enumerate().map(|(link, state)| {
            Some(Session {
                link,
                id: state.session?,
            })
        })
    }

    /// `None` if nobody asked this control plane for the resource, and otherwise what is known of it.
    pub(super) fn lookup(&self, session: Session, type_url: &str, name: &str) -> Option<Known> {
        let authority = self
            .authorities
            .get(&authority_of(name))
            .filter(|authority| authority.uses(session.link))?;
        Some(authority.entries.get(type_url)?.get(name)?.known(name))
    }

    /// The `xdstp:` names of a type as they were asked for, by their [`unescaped`] form.
    pub(super) fn spellings(&self, type_url: &str) -> BTreeMap<Vec<u8>, String> {
        let entries = self
            .authorities
            .values()
            .filter_map(|authority| authority.entries.get(type_url));
        let names = entries.flat_map(BTreeMap::keys);
        names
            .filter_map(|name| Some((unescaped(name)?, name.clone())))
            .collect()
    }

    /// Every watched resource: its authority, type URL, name and state.
    pub(super) fn watched(&self) -> impl Iterator<Item = (Option<&str>, &str, &str, &Entry)> {
        self.authorities.iter().flat_map(|(authority, state)| {
            state.entries.iter().flat_map(move |(type_url, entries)| {
                let watched = entries.iter().filter(|(_, entry)| entry.is_watched());
                watched.map(move |(name, entry)| {
                    (
                        authority.as_deref(),
                        type_url.as_str(),
                        name.as_str(),
                        entry,
                    )
                })
            })
        })
    }

    pub(super) fn current_server(&self, name: &str) -> Option<&str> {
        let authority = self.authorities.get(&authority_of(name))?;
        Some(&self.links[authority.links[authority.depth]].config.uri)
    }

    fn update_sessions(&mut self) {
        for (index, link) in self.links.iter_mut().enumerate() {
            let is_needed = self
                .authorities
                .values()
                .any(|authority| authority.watches > 0 && authority.uses(index));
            if is_needed != link.session.is_some() {
                self.last_id += 1;
                link.begin_session(is_needed.then_some(self.last_id));
            }
        }
        for authority in self
            .authorities
            .values_mut()
            .filter(|authority| authority.watches == 0)
        {
            if authority
                .in_use()
                .iter()
                .all(|&link| self.links[link].stream.is_none())
            {
                authority.entries.clear();
                authority.depth = 0;
            }
        }
    }
}

fn live(links: &mut [Link], session: Session) -> Option<&mut Link> {
    Some(&mut links[session.link]).filter(|link| link.session == Some(session.id))
}
