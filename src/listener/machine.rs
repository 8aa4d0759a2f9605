//! Which configuration is in force (gRFC A36): modes, the address check and warming. There is no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::error::{Error, ErrorKind};
use crate::policy::{HttpSettings, Policy, RouteSource, RouteTable};
use crate::resource::{Listener, RouteConfiguration};
use crate::util::retry;
use crate::watch::WatchState;

type Routes = Result<RouteConfiguration, Error>;

/// A Listener with all the routes that it names.
#[derive(Debug)]
pub(super) struct Config {
    pub(super) listener: Listener,
    /// A36: routes that failed to load fail their RPCs, but the listener keeps accepting.
    pub(super) routes: BTreeMap<Arc<str>, Routes>,
}

#[derive(Debug)]
pub(super) enum Outcome {
    Starting,
    Serving(Config),
    NotServing(Error),
}

pub(super) struct Machine {
    bound: SocketAddr,
    warming_timeout: Duration,
    active: Option<Candidate>,
    /// With the time at which it stops waiting for its routes.
    pending: Option<(Candidate, Instant)>,
    /// Why there is no active Listener.
    failure: Option<Error>,
    /// The routes of both the active and the pending Listener. `None` until they resolve.
    routes: BTreeMap<Arc<str>, Option<Routes>>,
    /// Why the Listener, or a route configuration that is still in use, may be stale.
    stale_listener: Option<Error>,
    stale_routes: BTreeMap<Arc<str>, Error>,
}

struct Candidate {
    listener: Listener,
    rds_names: BTreeSet<Arc<str>>,
}

impl Machine {
    pub(super) fn new(bound: SocketAddr, warming_timeout: Duration) -> Self {
        Self {
            bound,
            warming_timeout,
            active: None,
            pending: None,
            failure: None,
            routes: BTreeMap::new(),
            stale_listener: None,
            stale_routes: BTreeMap::new(),
        }
    }

    pub(super) fn handle_listener(&mut self, state: WatchState<Listener>, now: Instant) {
        let listener = match state {
            WatchState::Pending => return,
            WatchState::Ready {
                resource,
                ambient_error,
            } => {
                self.stale_listener = ambient_error;
                resource.check_address(self.bound).map(|()| resource)
            }
            WatchState::Failed(error) => Err(error),
        };
        match listener {
            Ok(listener) => {
                let rds_names = listener.rds_names();
                // Being sent again must not put off the deadline.
                let waiting = self
                    .pending
                    .take()
                    .filter(|(pending, _)| pending.rds_names == rds_names);
                let deadline = waiting
                    .map_or(retry::after(now, self.warming_timeout), |(_, deadline)| {
                        deadline
                    });
                rds_names
                    .iter()
                    .for_each(|name| _ = self.routes.entry(name.clone()).or_default());
                self.pending = Some((
                    Candidate {
                        listener,
                        rds_names,
                    },
                    deadline,
                ));
            }
            Err(error) => (self.active, self.pending, self.failure) = (None, None, Some(error)),
        }
    }

    pub(super) fn handle_routes(&mut self, name: &str, state: WatchState<RouteConfiguration>) {
        let Some(routes) = self.routes.get_mut(name) else {
            return;
        };
        self.stale_routes.remove(name);
        match state {
            WatchState::Ready {
                resource,
                ambient_error,
            } => {
                *routes = Some(Ok(resource));
                self.stale_routes
                    .extend(ambient_error.map(|error| (name.into(), error)));
            }
            WatchState::Failed(error) => *routes = Some(Err(error)),
            WatchState::Pending => {}
        }
    }

    /// Activates the pending Listener if it is ready, and says what is in force.
    pub(super) fn poll_outcome(&mut self, now: Instant) -> Outcome {
        let is_resolved = |name: &Arc<str>| self.routes.get(name).is_some_and(Option::is_some);
        let ready = self.pending.take_if(|(pending, deadline)| {
            now >= *deadline || pending.rds_names.iter().all(is_resolved)
        });
        if let Some((ready, _)) = ready {
            self.active = Some(ready);
        }
        let candidates = [
            self.active.as_ref(),
            self.pending.as_ref().map(|(pending, _)| pending),
        ];
        self.routes.retain(|name, _| {
            candidates
                .iter()
                .flatten()
                .any(|candidate| candidate.rds_names.contains(name))
        });
        self.stale_routes
            .retain(|name, _| self.routes.contains_key(name));

        let Some(active) = &self.active else {
            return self
                .failure
                .clone()
                .map_or(Outcome::Starting, Outcome::NotServing);
        };
        let late = || {
            Err(Error::new(
                ErrorKind::Unavailable,
                format!("it did not arrive within {:?}", self.warming_timeout),
            ))
        };
        let routes = active.rds_names.iter().map(|name| {
            (
                name.clone(),
                self.routes
                    .entry(name.clone())
                    .or_default()
                    .get_or_insert_with(late)
                    .clone(),
            )
        });
        Outcome::Serving(Config {
            listener: active.listener.clone(),
            routes: routes.collect(),
        })
    }

    /// What is wrong with the Listener's latest update, or else with that of one of its routes.
    pub(super) fn ambient_error(&self) -> Option<Error> {
        if self.stale_listener.is_some() {
            return self.stale_listener.clone();
        }
        let mut failed = self
            .routes
            .iter()
            .filter_map(|(name, routes)| Some((name, routes.as_ref()?.as_ref().err()?)));
        let (name, error) = failed.next().or(self.stale_routes.first_key_value())?;
        // A new error: the version that it may reject is not the Listener's.
        Some(Error::new(
            error.kind(),
            format_args!("route configuration {name:?}: {error}"),
        ))
    }

    /// The route configurations that must be watched.
    pub(super) fn wanted_routes(&self) -> impl Iterator<Item = &Arc<str>> {
        self.routes.keys()
    }

    pub(super) fn wants_routes(&self, name: &str) -> bool {
        self.routes.contains_key(name)
    }

    /// When to poll again if no event comes first.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.pending.as_ref().map(|(_, deadline)| *deadline)
    }
}

impl Config {
    pub(super) fn policy(&self, settings: &Arc<HttpSettings>) -> Policy {
        Policy::new(settings.clone(), self.table(settings).cloned())
    }

    pub(super) fn table<'a>(
        &'a self,
        settings: &'a HttpSettings,
    ) -> Result<&'a Arc<RouteTable>, Error> {
        match &settings.routes {
            RouteSource::Inline(table) => Ok(table),
            RouteSource::Rds(name) => match self.routes.get(name) {
                Some(routes) => routes
                    .as_ref()
                    .map(|routes| &routes.table)
                    .map_err(Error::clone),
                None => Err(Error::new(
                    ErrorKind::NotFound,
                    "the route configuration is not watched",
                )),
            },
        }
    }

    pub(super) fn has_same_listener(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.listener.parts, &other.listener.parts)
    }

    /// Whether they differ in versions at most.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        self.has_same_listener(other)
            && self
                .routes
                .values()
                .zip(other.routes.values())
                .all(|pair| match pair {
                    (Ok(a), Ok(b)) => Arc::ptr_eq(&a.table, &b.table),
                    (a, b) => a.as_ref().err() == b.as_ref().err(),
                })
    }
}
