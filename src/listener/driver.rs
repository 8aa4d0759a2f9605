//! The listener's own task: it feeds the state machine from the watches, puts the outcome in
//! force, and closes connections while there is nothing to serve.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::{AbortHandle, JoinError, JoinSet};
use tokio::time::Instant;

use super::Shared;
use super::accept::Acceptor;
use super::health::Health;
use super::machine::{Config, Machine, Outcome};
use super::stats::Refusal;
use crate::client::XdsClient;
use crate::error::{Error, ErrorKind};
use crate::resource::{Listener, RouteConfiguration};
use crate::util::retry;
use crate::util::thread::off_worker;
use crate::util::throttle::throttled;
use crate::watch::{Watch, WatchState};

const MAX_WARNINGS_PER_UPDATE: usize = 20;

/// A name, its watch, and whether the watch still has a sender.
type RouteChange = (Arc<str>, Watch<RouteConfiguration>, bool);

pub(super) struct Driver {
    shared: Arc<Shared>,
    client: Box<dyn XdsClient>,
    name: String,
    machine: Machine,
    /// `None` once its sender is gone.
    listener: Option<Watch<Listener>>,
    health: Health,
    /// Each task waits for one change, and hands its watch back.
    route_changes: JoinSet<RouteChange>,
    route_watches: HashMap<Arc<str>, AbortHandle>,
    in_force: Option<Arc<Config>>,
    had_warnings: bool,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, client: Box<dyn XdsClient>, name: String) -> Self {
        Self {
            machine: Machine::new(shared.address, shared.options.warming_timeout),
            listener: Some(client.watch_listener(&name)),
            health: Health::new(shared.owner.subscribe()),
            route_changes: JoinSet::new(),
            route_watches: HashMap::new(),
            in_force: None,
            had_warnings: false,
            shared,
            client,
            name,
        }
    }

    pub(super) async fn run(mut self, mut acceptor: Acceptor) {
        loop {
            let next_listener = async { Some(self.listener.as_mut()?.next().await) };
            tokio::select! {
                biased;
                Some(state) = next_listener => self.handle_listener(state),
                Some(change) = self.route_changes.join_next_with_id() => self.handle_routes(change),
                () = retry::until(self.machine.deadline()) => {}
                () = self.health.changed() => {}
                () = retry::until(self.shared.reporter.log_owed_at()) => self.shared.reporter.log_status(),
                // Nobody may be calling `accept` yet, and clients must not hang in the backlog.
                accepted = acceptor.accept(&self.shared), if self.in_force.is_none() => {
                    let Ok((_stream, remote)) = accepted else { return };
                    self.shared.refuse(remote, None, Refusal::NotServing);
                    continue;
                }
            }
            // Whatever woke it: a Listener that keeps coming must not hold these back. One response can
            // bring thousands, and they are put in force together.
            while let Some(change) = self.route_changes.try_join_next_with_id() {
                self.handle_routes(change);
            }
            self.settle().await;
            // A watch that is always ready would keep the tasks of the route watches from running.
            tokio::task::yield_now().await;
        }
    }

    fn handle_listener(&mut self, state: Option<WatchState<Listener>>) {
        let Some(state) = state.or_else(|| self.listener.take().map(|watch| final_state(&watch)))
        else {
            return;
        };
        self.machine.handle_listener(state, Instant::now());
    }

    fn handle_routes(&mut self, change: Result<(tokio::task::Id, RouteChange), JoinError>) {
        let Ok((task, (name, watch, is_open))) = change else {
            return;
        };
        // A task can finish just before it is cancelled.
        if self
            .route_watches
            .get(&name)
            .is_none_or(|current| current.id() != task)
        {
            return;
        }
        if is_open {
            self.machine.handle_routes(&name, watch.state());
            self.await_change(name, watch);
        } else {
            self.machine.handle_routes(&name, final_state(&watch));
        }
    }

    fn await_change(&mut self, name: Arc<str>, mut watch: Watch<RouteConfiguration>) {
        let key = name.clone();
        let task = self.route_changes.spawn(async move {
            let is_open = watch.next().await.is_some();
            (name, watch, is_open)
        });
        self.route_watches.insert(key, task);
    }

    async fn settle(&mut self) {
        let outcome = self.machine.poll_outcome(Instant::now());
        // New watches start before old ones are cancelled, so that the stream stays open.
        let new = self
            .machine
            .wanted_routes()
            .filter(|name| !self.route_watches.contains_key(*name));
        let new: Vec<_> = new.cloned().collect();
        if !new.is_empty() {
            let watches = self
                .client
                .watch_many_routes(&new.iter().map(AsRef::as_ref).collect::<Vec<_>>());
            for (name, watch) in new.into_iter().zip(watches) {
                self.await_change(name, watch);
            }
        }
        self.route_watches
            .extract_if(|name, _| !self.machine.wants_routes(name))
            .for_each(|(_, task)| task.abort());

        match outcome {
            Outcome::Starting => {}
            Outcome::NotServing(error) => {
                if self.in_force.take().is_some() {
                    let shared = self.shared.clone();
                    off_worker(move || shared.activate(None)).await;
                }
                self.shared.reporter.not_serving(self.in_context(&error));
            }
            Outcome::Serving(config) => {
                let config = Arc::new(config);
                let before = self.in_force.replace(config.clone());
                if before
                    .as_ref()
                    .is_none_or(|before| !before.is_same(&config))
                {
                    let (shared, config) = (self.shared.clone(), config.clone());
                    // Its cost grows with the number of chains and of connections.
                    let activate = move || {
                        shared.activate(Some(&config));
                        drop(before);
                        warnings(&config)
                    };
                    let warnings = off_worker(activate).await;
                    self.log(&warnings);
                }
                let ambient_error = self
                    .machine
                    .ambient_error()
                    .map(|error| self.in_context(&error));
                let obstacle = self.health.obstacle(&config);
                self.shared
                    .reporter
                    .serving(&config, ambient_error, obstacle);
            }
        }
    }

    fn in_context(&self, error: &Error) -> Error {
        let node = self
            .shared
            .node_id
            .as_ref()
            .map(|id| format!(" for node {id:?}"))
            .unwrap_or_default();
        let source = self
            .client
            .source_of(&self.name)
            .map(|source| format!(" from {source}"))
            .unwrap_or_default();
        error.about(format_args!("Listener {:?}{node}{source}", self.name))
    }

    fn log(&mut self, warnings: &[String]) {
        let (address, logs) = (self.shared.address, &self.shared.logs);
        if !warnings.is_empty() {
            let shown = warnings[..warnings.len().min(MAX_WARNINGS_PER_UPDATE)].join("; ");
            throttled!(logs.config, warn, %address, count = warnings.len(), warnings = %shown, "parts of the configuration cannot work");
        } else if self.had_warnings {
            throttled!(logs.config, info, %address, "the configuration no longer has parts that cannot work");
        }
        self.had_warnings = !warnings.is_empty();
    }
}

/// A listener that can no longer follow its configuration must not go on serving it.
impl Drop for Driver {
    fn drop(&mut self) {
        let panicked = || {
            Error::new(
                ErrorKind::Closed,
                "the listener's task panicked, probably inside the xDS client or a certificate provider",
            )
        };
        self.shared
            .close(std::thread::panicking().then(panicked), None);
    }
}

/// The state of a watch whose sender is gone. It must not stay pending, or pass for being up to date.
fn final_state<T: Clone>(watch: &Watch<T>) -> WatchState<T> {
    let dropped = Error::new(
        ErrorKind::Unavailable,
        "the xDS client dropped the watch, so no update will come",
    );
    match watch.state() {
        WatchState::Pending => WatchState::Failed(dropped),
        WatchState::Ready {
            resource,
            ambient_error,
        } => WatchState::Ready {
            resource,
            ambient_error: ambient_error.or(Some(dropped)),
        },
        failed @ WatchState::Failed(_) => failed,
    }
}

fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for (name, routes) in &config.routes {
        let found = match routes {
            Ok(routes) => routes.warnings(),
            Err(error) => vec![format!("its RPCs fail: {error}")],
        };
        warnings.extend(found.iter().map(|warning| {
            format!(
                "route configuration {}: {warning}",
                crate::util::text::quoted(name)
            )
        }));
    }
    for settings in &config.listener.parts.distinct_http {
        let table = config.table(settings);
        warnings.extend(
            table
                .ok()
                .and_then(|table| settings.check_overrides(table).err())
                .map(|e| format!("RPCs fail: {e}")),
        );
    }
    warnings.extend(config.listener.warnings());
    warnings
}
