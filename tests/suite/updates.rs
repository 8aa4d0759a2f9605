//! An update that has been accepted takes effect, whatever else is going on.

use std::net::SocketAddr;
use std::sync::mpsc;

use serde_json::json;
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::json::*;
use crate::support::*;

#[test]
fn update_does_not_wait_for_the_applications_blocking_pool() {
    for mut builder in [
        tokio::runtime::Builder::new_current_thread(),
        tokio::runtime::Builder::new_multi_thread(),
    ] {
        let runtime = builder
            .max_blocking_threads(1)
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            let (_hold, held) = mpsc::channel::<()>();
            tokio::task::spawn_blocking(move || held.recv());

            let rig = Rig::start().await;
            let deny_all = ChainSpec::new("a").rbac("authz", RbacSpec::allow());
            promptly(rig.apply_chain(deny_all)).await;
            assert_eq!(
                rig.dial().code(&Call::unary()).await,
                Some(Code::PermissionDenied)
            );
        });
    }
}

#[tokio::test(start_paused = true)]
async fn paused_clock_stands_still_while_an_update_is_applied() {
    let rig = Rig::start().await;
    for name in ["a", "b", "c"] {
        promptly(rig.apply_chain(ChainSpec::new(name))).await;
    }
}

/// Sends its Listener again whenever the listener has just dealt with it.
struct Resending {
    routes: MemoryClient,
    listener: Listener,
    sender: WatchSender<Listener>,
}

impl XdsClient for Resending {
    fn listener_name(&self, _: SocketAddr) -> Result<String, Error> {
        Ok("listener".into())
    }

    fn watch_listener(&self, _: &str) -> Watch<Listener> {
        self.source_of("");
        self.sender.subscribe()
    }

    fn watch_routes(&self, name: &str) -> Watch<RouteConfiguration> {
        self.routes.watch_routes(name)
    }

    /// The listener asks this for each status that has an error.
    fn source_of(&self, _: &str) -> Option<String> {
        self.sender.send(self.listener.clone());
        self.sender
            .warn(Error::new(ErrorKind::Unavailable, "again"));
        None
    }
}

#[tokio::test]
async fn listener_that_is_sent_again_without_pause_does_not_hold_back_routes() {
    let socket = bind("127.0.0.1:0");
    let routes = MemoryClient::default();
    let address = socket.local_addr().unwrap();
    let spec = Resource::from(ListenerSpec::new(address).chain(ChainSpec::new("a").rds("r")));
    let listener = Validator::default().listener(spec.bytes()).unwrap();
    let client = Resending {
        routes: routes.clone(),
        listener,
        sender: WatchSender::new(),
    };
    let listener = XdsListener::new(socket, client);
    let handle = listener.as_ref().unwrap().handle();

    for domain in ["a", "b"] {
        let version = routes.set(RoutesSpec::new("r").host(domain, [])).unwrap();
        let applied = handle.wait_for(|status| status.routes_version("r") == Some(&version));
        promptly(applied).await.unwrap();
    }
}

#[tokio::test]
async fn file_that_could_not_be_read_once_is_read_again() {
    let None = in_child("ulimit -n 100") else {
        return;
    };
    let folder = tempfile::tempdir().unwrap();
    let socket = bind("127.0.0.1:0");
    let text = listener(socket.local_addr().unwrap(), json!([chain(json!({}))])).to_string();
    let path = write(&folder, "l.json", &text);
    let next = write(&folder, "next.json", &text);
    let client = FileClient::new([&path], Validator::default()).unwrap();
    let listener = XdsListener::new(socket, client).unwrap();
    let handle = listener.handle();
    handle.active("1").await.unwrap();

    let descriptors: Vec<_> =
        std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    std::fs::rename(next, path).unwrap();
    handle
        .wait_for(|status| status.ambient_error().is_some())
        .await
        .unwrap();

    drop(descriptors);
    assert_eq!(
        promptly(handle.active("2")).await.unwrap().ambient_error(),
        None
    );
}

#[tokio::test]
async fn listener_waits_for_its_routes_no_longer_than_the_warming_timeout() {
    let rig = Rig::with(XdsListener::builder().warming_timeout(20 * SECOND)).await;
    let spec = rig.spec().default_chain(ChainSpec::new("a").rds("never"));
    let version = rig.xds.set(spec).unwrap();
    until(async || rig.xds.watched().contains(&"never".to_owned())).await;
    assert_eq!(rig.handle.status().mode(), Mode::Starting);

    skip(21 * SECOND).await;
    promptly(rig.handle.active(&version)).await.unwrap();
    assert_eq!(
        rig.dial().code(&Call::unary()).await,
        Some(Code::Unavailable)
    );
}

#[tokio::test]
async fn sender_learns_when_its_last_watch_is_dropped() {
    let sender = WatchSender::<Listener>::new();
    let watch = sender.subscribe();
    let mut unwatched = std::pin::pin!(sender.unwatched());
    let early = tokio::time::timeout(std::time::Duration::ZERO, &mut unwatched).await;
    assert!(early.is_err());

    drop(watch);
    promptly(unwatched).await;
}
