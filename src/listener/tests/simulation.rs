//! Random histories through the client's state machine and the listener's driver, against a model of the
//! gRFCs. Connections are registered and updated by the real code, but have no sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::json;

use crate::client::XdsClient;
use crate::client::ads::simulated::{Simulated, Watched, server};
use crate::error::Error;
use crate::listener::connection::Registration;
use crate::listener::{BindOptions, Enforces, Mode, Phase, XdsListener};
use crate::peer::Addresses;
use crate::resource::{Listener, Resource, RouteConfiguration};
use crate::testing::{ChainSpec, ListenerSpec, RoutesSpec};
use crate::tls::Credentials;
use crate::watch::{Watch, WatchSender};

const LISTENER: &str = "listener";
const ROUTES: [&str; 2] = ["r0", "r1"];
const WARMING_TIMEOUT: Duration = Duration::from_secs(60);

/// A valid resource. Its number is the name of its chain, or of its virtual host.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Version {
    number: u32,
    routes: Option<&'static str>,
    is_misaddressed: bool,
}

#[derive(Clone, Copy, Debug)]
enum Event {
    Connect(usize),
    Disconnect(usize),
    Valid(usize, &'static str, Version),
    Invalid(usize, &'static str),
    Deletion(usize),
    TimersExpire,
    WarmingExpires,
}

/// The rules, stated as plainly as they can be.
#[derive(Debug, Default)]
struct Model {
    drops_invalid: bool,
    drops_deleted: bool,
    /// For each server with a stream, whether it has answered.
    streams: [Option<bool>; 2],
    is_down: [bool; 2],
    current: usize,
    /// For each watched name: the resource, and whether something went wrong with it.
    cache: BTreeMap<&'static str, (Option<Version>, bool)>,
    has_failed: bool,
    active: Option<Version>,
    pending: Option<Version>,
    /// The routes that have resolved, to a resource or to an error.
    resolved: BTreeMap<&'static str, Option<u32>>,
}

impl Model {
    fn apply(&mut self, event: Event) {
        if let Event::Valid(link, ..) | Event::Invalid(link, _) | Event::Deletion(link) = event {
            (self.streams[link], self.is_down[link], self.current) = (Some(true), false, link);
            if link == 0 {
                (self.streams[1], self.is_down[1]) = (None, false);
            }
        }
        let mut fail = |name, drops: bool| {
            let cached = self.cache[name].0.filter(|_| !drops);
            self.cache.insert(name, (cached, true));
        };
        match event {
            Event::Invalid(_, name) => fail(name, self.drops_invalid),
            Event::Deletion(_) => {
                if self.cache[LISTENER].0.is_some() {
                    self.cache.insert(
                        LISTENER,
                        (self.cache[LISTENER].0.filter(|_| !self.drops_deleted), true),
                    );
                }
            }
            Event::Connect(link) => self.streams[link] = Some(false),
            Event::Disconnect(link) => {
                self.is_down[link] |= self.streams[link].take() != Some(true)
            }
            Event::Valid(_, name, version) => _ = self.cache.insert(name, (Some(version), false)),
            // The Listener that was waiting becomes active, and its routes count as failed.
            Event::WarmingExpires => self.resolved.extend(
                self.pending
                    .and_then(|it| it.routes)
                    .map(|name| (name, None)),
            ),
            Event::TimersExpire if self.streams == [None; 2] => {}
            Event::TimersExpire => self
                .cache
                .values_mut()
                .for_each(|entry| entry.1 |= entry.0.is_none()),
        }
        // Once for the event, once for a watch that it starts, and once for the one that this ends.
        (0..3).for_each(|_| self.settle());
    }

    fn settle(&mut self) {
        if self.is_down[0] && self.cache.values().any(|entry| *entry == (None, false)) {
            self.current = 1;
        }
        let is_down = self.is_down[self.current];
        match self.cache[LISTENER] {
            (Some(version), _) if !version.is_misaddressed => self.pending = Some(version),
            (None, false) if !is_down => {}
            _ => (self.active, self.pending, self.has_failed) = (None, None, true),
        }
        let heard = self
            .cache
            .iter()
            .filter(|(_, (cached, has_fault))| cached.is_some() || *has_fault || is_down);
        self.resolved
            .extend(heard.map(|(name, (cached, _))| (*name, cached.map(|version| version.number))));
        if let Some(ready) = self.pending.take_if(|version| {
            version
                .routes
                .is_none_or(|name| self.resolved.contains_key(name))
        }) {
            self.active = Some(ready);
        }
        let wanted: Vec<_> = [self.active, self.pending]
            .into_iter()
            .flatten()
            .filter_map(|version| version.routes)
            .collect();
        self.cache
            .retain(|name, _| *name == LISTENER || wanted.contains(name));
        self.resolved.retain(|name, _| wanted.contains(name));
        wanted
            .into_iter()
            .for_each(|name| _ = self.cache.entry(name).or_default());
    }

    fn mode(&self) -> Mode {
        match self.active {
            Some(_) => Mode::Serving,
            None if self.has_failed => Mode::NotServing,
            None => Mode::Starting,
        }
    }

    /// The chain and the virtual host in force. Inline routes have the host `*`.
    fn serving(&self) -> Option<(String, Option<String>)> {
        let active = self.active?;
        let host = active.routes.map_or(Some("*".into()), |name| {
            self.resolved[name].map(|number| number.to_string())
        });
        Some((active.number.to_string(), host))
    }

    fn random_event(&self, rng: &mut Rng, number: u32) -> Event {
        let (link, name) = (
            rng.usize(..=self.current),
            *rng.choice(self.cache.keys()).unwrap(),
        );
        let routes = (name == LISTENER && rng.u32(..4) > 0).then(|| ROUTES[rng.usize(..2)]);
        match (self.streams[link], rng.u32(..20)) {
            (_, 0) => Event::TimersExpire,
            (_, 1) => Event::WarmingExpires,
            (Some(_), 2..6) | (None, 2..10) => Event::Disconnect(link),
            (None, _) => Event::Connect(link),
            (Some(_), 6..8) => Event::Invalid(link, name),
            (Some(_), 8) => Event::Deletion(link),
            (Some(_), roll) => Event::Valid(
                link,
                name,
                Version {
                    number,
                    routes,
                    is_misaddressed: roll == 9,
                },
            ),
        }
    }
}

/// The ADS state machine as the listener's client.
#[derive(Clone)]
struct SimulatedClient(Arc<Mutex<Simulated>>);

/// Cancels a watch when dropped.
struct Subscription<T>(SimulatedClient, Option<Watched<T>>);

impl<T> Drop for Subscription<T> {
    fn drop(&mut self) {
        self.0.0.lock().unwatch(self.1.take().unwrap());
    }
}

impl SimulatedClient {
    fn hand_out<T: Clone + Send + Sync + 'static>(&self, mut watched: Watched<T>) -> Watch<T> {
        let watch = std::mem::replace(&mut watched.watch, WatchSender::new().subscribe());
        watch.holding(Subscription(self.clone(), Some(watched)))
    }
}

impl XdsClient for SimulatedClient {
    fn listener_name(&self, _: SocketAddr) -> Result<String, Error> {
        Ok(LISTENER.into())
    }

    fn watch_listener(&self, name: &str) -> Watch<Listener> {
        self.hand_out(self.0.lock().watch_listener(name))
    }

    fn watch_routes(&self, name: &str) -> Watch<RouteConfiguration> {
        self.hand_out(self.0.lock().watch_routes(name))
    }
}

/// The product: a listener and its driver, on a paused clock.
struct System {
    client: SimulatedClient,
    listener: XdsListener,
}

impl System {
    fn new(features: &[&str]) -> Self {
        let client = Simulated::new(
            &json!({"xds_servers": [server("a", features), server("b", features)]}),
            false,
        );
        let client = SimulatedClient(Arc::new(Mutex::new(client)));
        let socket = BindOptions::new()
            .bind((Ipv4Addr::LOCALHOST, 0).into())
            .unwrap();
        let builder = XdsListener::builder()
            .warming_timeout(WARMING_TIMEOUT)
            .drain_grace(Duration::MAX);
        let mut listener = builder.build(socket, client.clone()).unwrap();
        listener.amend_terms(|terms| {
            terms.credentials = Credentials::xds_or_plaintext();
            terms.enforces = Enforces::AllFilters;
            terms.runs_drains = true;
        });
        Self { listener, client }
    }

    async fn apply(&self, event: Event) {
        self.feed(event);
        if let Event::WarmingExpires = event {
            tokio::time::advance(WARMING_TIMEOUT).await;
        }
        // The clock moves on only once the driver has nothing left to do.
        tokio::time::sleep(Duration::from_millis(1)).await;
        let mut client = self.client.0.lock();
        for link in client.links() {
            client.requests(link);
        }
    }

    fn feed(&self, event: Event) {
        let mut client = self.client.0.lock();
        let bound = self.listener.local_addr();
        let listener = ListenerSpec::new(bound).name(LISTENER);
        let mut respond = |link, resource: Resource| {
            client.respond(link, resource.type_url(), std::slice::from_ref(&resource))
        };
        match event {
            Event::Valid(
                link,
                LISTENER,
                Version {
                    number,
                    routes,
                    is_misaddressed,
                },
            ) => {
                let chain = routes
                    .into_iter()
                    .fold(ChainSpec::new(&number.to_string()), ChainSpec::rds);
                let address = if is_misaddressed {
                    (bound.ip(), 1).into()
                } else {
                    bound
                };
                respond(link, listener.address(address).chain(chain).into());
            }
            Event::Valid(link, name, version) => respond(
                link,
                RoutesSpec::new(name)
                    .host(&version.number.to_string(), [])
                    .into(),
            ),
            Event::Invalid(link, LISTENER) => respond(link, listener.into()),
            Event::Invalid(link, name) => respond(link, RoutesSpec::new(name).host("", []).into()),
            Event::Deletion(link) => client.respond(link, Resource::LISTENER, &[]),
            Event::Connect(link) => client.connect(link),
            Event::Disconnect(link) => _ = client.disconnect(link),
            Event::TimersExpire => client.advance(16.0),
            Event::WarmingExpires => {}
        }
    }

    fn connect(&self) -> Option<Registration> {
        let bound = self.listener.local_addr();
        self.listener.admission.imagine(Addresses {
            local: bound,
            remote: bound,
        })
    }

    /// The links in use, and the names that are cached.
    fn client_state(&self) -> (Vec<usize>, Vec<String>) {
        let client = self.client.0.lock();
        (client.links(), client.entries())
    }
}

fn served_by(connection: &Registration) -> (String, Option<String>) {
    let host = connection
        .tracked
        .policy()
        .table
        .as_ref()
        .ok()
        .map(|table| table.hosts[0].name.clone());
    (connection.tracked.chain_name().to_string(), host)
}

async fn run(histories: u64) {
    let mut seen = BTreeMap::<_, u64>::new();
    for seed in 0..histories {
        let rng = &mut Rng::with_seed(seed);
        let features: Vec<_> = ["fail_on_data_errors", "ignore_resource_deletion"]
            .into_iter()
            .filter(|_| rng.u32(..3) == 0)
            .collect();
        let drops_invalid = features.contains(&"fail_on_data_errors");
        let cache = BTreeMap::from([(LISTENER, (None, false))]);
        let mut model = Model {
            drops_invalid,
            drops_deleted: drops_invalid || features.is_empty(),
            cache,
            ..Model::default()
        };
        let (system, mut history) = (System::new(&features), Vec::new());
        let (mut connections, mut ever_active) = (Vec::new(), BTreeSet::new());
        for number in 0..rng.u32(1..60) {
            let event = model.random_event(rng, number);
            history.push(event);
            model.apply(event);
            system.apply(event).await;
            let newest = system.connect();
            let (links, entries) = system.client_state();
            let mode = system.listener.handle().status().mode();
            let actual = (
                mode,
                newest.as_ref().map(served_by),
                links.len() - 1,
                entries,
            );
            let expected = (
                model.mode(),
                model.serving(),
                model.current,
                model.cache.keys().map(ToString::to_string).collect(),
            );
            assert_eq!(actual, expected, "seed {seed}, {features:?}: {history:?}");

            ever_active.extend(model.serving());
            connections.extend(newest.filter(|_| rng.u32(..4) == 0));
            for connection in &connections {
                let (served, is_draining) = (
                    served_by(connection),
                    connection.tracked.drain().phase() > Phase::Open,
                );
                assert!(
                    ever_active.contains(&served),
                    "seed {seed}: {served:?} was never active in {history:?}"
                );
                assert!(
                    is_draining || Some(served) == model.serving(),
                    "seed {seed}: a stale connection in {history:?}"
                );
            }
            *seen
                .entry((
                    model.mode().to_string(),
                    model.current,
                    model.pending.is_some(),
                ))
                .or_default() += 1;
        }

        let open = system.listener.admission.open.clone();
        open.close(None, None);
        assert!(system.connect().is_none(), "seed {seed}");
        assert!(
            connections
                .iter()
                .all(|open| open.tracked.drain().phase() > Phase::Open),
            "seed {seed}"
        );
        system.listener.close().await;
        drop(connections);
        // Lets the runtime drop the route watches and the timers of the drains.
        tokio::time::sleep(Duration::from_millis(1)).await;
        let client = system.client.0.lock();
        assert_eq!(
            (client.links(), client.entries(), open.all().len()),
            (vec![], vec![], 0),
            "seed {seed}"
        );
    }
    // Every mode, on either server, with and without a pending Listener.
    assert_eq!(seen.len(), 12, "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn a_thousand_histories() {
    run(1000).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "takes a minute or two; .ci/run includes it"]
async fn twenty_thousand_histories() {
    run(20_000).await;
}
