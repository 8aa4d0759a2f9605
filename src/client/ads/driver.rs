//! Runs the state machine: a task for each control plane that it needs.
//!
//! The tasks have a thread and a runtime of their own. A client is shared by the whole process, so
//! it must not stop with one of the application's runtimes, or wait behind its work.

use std::cell::OnceCell;
use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;

use super::AdsClientBuilder;
use super::cache::Sink;
use super::link::Ending;
use super::machine::{Machine, Session, WatchId};
use super::response::Response;
use super::stream::Channel;
use super::transport::Transport;
use crate::bootstrap::{Node, unescaped};
use crate::error::{Error, ErrorKind};
use crate::limits::Limit;
use crate::resource::pb::discovery::DiscoveryRequest;
use crate::resource::{Validator, pb};
use crate::util::retry;
use crate::util::throttle::Throttle;

pub(super) struct Shared {
    pub(super) options: AdsClientBuilder,
    pub(super) node: pb::core::Node,
    validator: Validator,
    /// One for each of the machine's links.
    transports: Vec<Transport>,
    state: Mutex<State>,
    changed: Notify,
    log: Throttle,
    runtime: Handle,
    /// Dropping it ends the thread.
    _running: oneshot::Sender<()>,
}

struct State {
    machine: Machine,
    tasks: Vec<Option<(Session, AbortHandle)>>,
    /// How many callers are in the middle of subscribing to a list of names.
    subscribers: usize,
}

/// Cancels a watch when dropped.
pub(super) struct Subscription(Arc<Shared>, WatchId);

impl Drop for Subscription {
    fn drop(&mut self) {
        self.0
            .update(|machine, now| machine.handle_unwatch(&self.1, now));
    }
}

impl Shared {
    pub(super) fn new(options: AdsClientBuilder) -> Result<Self, Error> {
        let validator = options
            .validator
            .clone()
            .bootstrap(&options.bootstrap)
            .build();
        let machine = Machine::new(&options.bootstrap, options.keep_deleted);
        let transports = machine
            .links
            .iter()
            .map(|link| Transport::new(&link.config, &validator, &options));
        let transports: Vec<_> = transports.collect::<Result<_, _>>()?;
        let (runtime, _running) = start_runtime().map_err(|e| {
            Error::new(
                ErrorKind::Socket,
                format!("cannot start the xDS client: {e}"),
            )
        })?;
        let state = Mutex::new(State {
            tasks: vec![None; transports.len()],
            machine,
            subscribers: 0,
        });
        Ok(Self {
            node: encode_node(&options.bootstrap.node),
            options,
            validator,
            transports,
            state,
            changed: Notify::new(),
            log: Throttle::default(),
            runtime,
            _running,
        })
    }

    pub(super) fn subscribe(
        self: &Arc<Self>,
        type_url: &str,
        name: &str,
        sink: Sink,
    ) -> Result<Subscription, Error> {
        let watch = self.update(|machine, now| machine.handle_watch(type_url, name, sink, now))?;
        Ok(Subscription(self.clone(), watch))
    }

    /// Sends no request until `subscribe` has returned. Each request lists every name, so one for
    /// each new name would cost both ends the square of their number.
    pub(super) fn in_one_request<T>(&self, subscribe: impl FnOnce() -> T) -> T {
        self.state.lock().subscribers += 1;
        let watches = subscribe();
        self.state.lock().subscribers -= 1;
        self.changed.notify_waiters();
        watches
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&self.state.lock().machine)
    }

    /// Feeds the machine an event, then starts and stops tasks to match the sessions it wants.
    fn update<T>(self: &Arc<Self>, event: impl FnOnce(&mut Machine, Instant) -> T) -> T {
        let mut state = self.state.lock();
        let State {
            machine,
            tasks,
            subscribers,
        } = &mut *state;
        // The caller may be in a runtime whose clock is paused.
        let result = event(machine, std::time::Instant::now().into());
        for (wanted, task) in machine.sessions().zip(tasks) {
            if let Some((_, stale)) = task.take_if(|(running, _)| Some(*running) != wanted) {
                stale.abort();
            }
            if let (Some(session), None) = (wanted, &task) {
                *task = Some((
                    session,
                    self.runtime.spawn(self.clone().run(session)).abort_handle(),
                ));
            }
        }
        if *subscribers == 0 {
            self.changed.notify_waiters();
        }
        let notices = std::mem::take(&mut machine.notices);
        drop(state);
        for notice in notices {
            notice.log(&self.log);
        }
        result
    }

    // Boxed because it is recursive: `update` spawns it, and it calls `update`.
    fn run(
        self: Arc<Self>,
        session: Session,
    ) -> std::pin::Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            // An address that connects and then serves nothing must not be the first choice for ever.
            let mut skipped_addresses = 0;
            loop {
                let Err(ending) = self.stream(session, skipped_addresses).await;
                let next_attempt =
                    self.update(|machine, now| machine.handle_disconnected(session, &ending, now));
                if self.read(|machine| machine.links[session.link].outage.is_some()) {
                    skipped_addresses += 1;
                }
                match next_attempt {
                    Some(next_attempt) => tokio::time::sleep_until(next_attempt).await,
                    None => return,
                }
            }
        })
    }

    /// One stream, from connecting until it fails.
    async fn stream(
        self: &Arc<Self>,
        session: Session,
        skipped_addresses: usize,
    ) -> Result<Infallible, Ending> {
        let channel = self.transports[session.link]
            .connect(skipped_addresses)
            .await
            .map_err(Ending::Lost)?;
        self.update(|machine, now| machine.handle_connected(session, now));
        // Requests are made only when there is room, so none can queue up or go stale.
        let (requests, outgoing) = mpsc::channel(1);
        tokio::select! {
            biased;
            never = self.send(session, requests) => match never {},
            ended = self.receive(session, channel, outgoing) => ended,
            never = self.run_timers(session) => match never {},
        }
    }

    async fn send(&self, session: Session, requests: mpsc::Sender<DiscoveryRequest>) -> Infallible {
        while let Ok(room) = requests.reserve().await {
            let changed = self.changed.notified();
            let polled = match &mut *self.state.lock() {
                State {
                    machine,
                    subscribers: 0,
                    ..
                } => machine.poll_request(session, Instant::now()),
                _ => Err(None),
            };
            match polled {
                Ok(request) => {
                    // java-control-plane looks for the node in every request.
                    room.send(DiscoveryRequest {
                        node: Some(self.node.clone()),
                        ..request
                    });
                    self.changed.notify_waiters();
                }
                Err(due) => tokio::select! { () = changed => {}, () = retry::until(due) => {} },
            }
        }
        // The receiving side reports why the stream ended.
        std::future::pending().await
    }

    async fn receive(
        self: &Arc<Self>,
        session: Session,
        channel: Channel,
        outgoing: mpsc::Receiver<DiscoveryRequest>,
    ) -> Result<Infallible, Ending> {
        let mut responses = channel
            .open(
                ReceiverStream::new(outgoing),
                self.validator.budget(Limit::MessageBytes),
            )
            .await?;
        loop {
            let (bytes, shared) = (responses.next().await?, self.clone());
            let validating = tokio::task::spawn_blocking(move || shared.validate(session, &bytes));
            let response = validating
                .await
                .map_err(|panic| Ending::Refused(panic.to_string()))?;
            let response = response.map_err(|error| {
                Ending::Refused(format!("it sent a response that cannot be read: {error}"))
            })?;
            self.update(|machine, now| machine.handle_response(session, response, now));
        }
    }

    /// Takes the lock only for each look at the cache.
    fn validate(&self, session: Session, bytes: &Bytes) -> Result<Response, Error> {
        let lookup = |type_url: &str, name: &str| {
            self.read(|machine| machine.lookup(session, type_url, name))
        };
        // A control plane that parses a name as a URI may write it back with other escapes.
        let spellings = OnceCell::new();
        let lookup_respelt = |type_url: &str, name: &str| {
            let key = unescaped(name)?;
            let spellings =
                spellings.get_or_init(|| self.read(|machine| machine.spellings(type_url)));
            lookup(type_url, spellings.get(&key)?)
        };
        Response::validate(bytes, &self.validator, |type_url, name| {
            lookup(type_url, name).or_else(|| lookup_respelt(type_url, name))
        })
    }

    async fn run_timers(&self, session: Session) -> Infallible {
        loop {
            let changed = self.changed.notified();
            let next = self
                .state
                .lock()
                .machine
                .handle_timers(session, Instant::now());
            tokio::select! { () = changed => {}, () = retry::until(next) => {} }
        }
    }
}

fn start_runtime() -> std::io::Result<(Handle, oneshot::Sender<()>)> {
    let ((running, stopped), (started, handle)) = (oneshot::channel(), std::sync::mpsc::channel());
    crate::util::thread::spawn("xds-client", move || {
        match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("xds-client")
            .build()
        {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                let _ = runtime.block_on(stopped);
            }
            Err(error) => _ = started.send(Err(error)),
        }
    })?;
    Ok((handle.recv().map_err(std::io::Error::other)??, running))
}

fn encode_node(node: &Node) -> pb::core::Node {
    let version =
        pb::core::node::UserAgentVersionType::UserAgentVersion(env!("CARGO_PKG_VERSION").into());
    pb::core::Node {
        id: node.id.clone(),
        cluster: node.cluster.clone(),
        locality: node
            .locality
            .clone()
            .map(|[region, zone, sub_zone]| pb::core::Locality {
                region,
                zone,
                sub_zone,
            }),
        metadata: node.metadata.as_ref().map(pb::struct_from_json),
        user_agent_name: env!("CARGO_PKG_NAME").into(),
        user_agent_version_type: Some(version),
        client_features: vec![
            "envoy.lb.does_not_support_overprovisioning".into(),
            "xds.config.resource-in-sotw".into(),
        ],
        ..Default::default()
    }
}
