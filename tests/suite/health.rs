//! Health and `ambient_error` tell the truth.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use xds_listener::testing::*;
use xds_listener::*;

use crate::observability::serve_admin;
use crate::support::*;

/// Waits for an obstacle with this text, or for none.
async fn await_obstacle(handle: &ListenerHandle, text: Option<&str>) {
    let is_expected = |status: &Status| match (status.obstacle(), text) {
        (Some(obstacle), Some(text)) => obstacle.to_string().contains(text),
        (obstacle, text) => obstacle.is_none() && text.is_none(),
    };
    promptly(handle.wait_for(is_expected)).await.unwrap();

    let (_, channel) = serve_admin(Admin::new().listener(handle.clone()));
    let health = HealthClient::new(channel)
        .check(HealthCheckRequest::default())
        .await
        .unwrap();
    assert_eq!(
        health.get_ref().status() == ServingStatus::Serving,
        text.is_none()
    );
}

#[tokio::test]
async fn health_waits_for_an_owner_usable_credentials_and_routes() {
    let certificate = Authority::new().issue(&["localhost"]);
    let validator = Validator::builder()
        .certificate_provider("default", certificate)
        .build();
    let xds = MemoryClient::new(validator);
    let listener = XdsListener::new(bind("127.0.0.1:0"), xds.clone()).unwrap();
    let handle = listener.handle();
    let spec = ListenerSpec::new(listener.local_addr());

    xds.set(spec.clone().chain(ChainSpec::new("plain")))
        .unwrap();
    await_obstacle(&handle, Some("nothing accepts")).await;
    assert!(handle.status().is_ready());

    tokio::spawn(echo_server(Credentials::xds_only()).serve(listener));
    await_obstacle(&handle, Some("xds_only has no fallback")).await;

    xds.set(RoutesSpec::new("r").host("*", [RouteSpec::regex("(")]))
        .unwrap_err();
    xds.set(spec.default_chain(ChainSpec::new("secure").tls("default").rds("r")))
        .unwrap();
    await_obstacle(&handle, Some("safe_regex")).await;
    assert_has(
        handle.status().ambient_error().unwrap(),
        &["route configuration \"r\""],
    );

    xds.set(RoutesSpec::new("r").host("*", [RouteSpec::prefix("/")]))
        .unwrap();
    await_obstacle(&handle, None).await;
}

struct Manual(WatchSender<Identity>);

impl CertificateProvider for Manual {
    fn identity(&self, _: &str) -> Watch<Identity> {
        self.0.subscribe()
    }
}

#[tokio::test]
async fn health_follows_the_certificate_and_needs_only_one_chain_that_works() {
    let identity = WatchSender::new();
    let validator = Validator::builder().certificate_provider("manual", Manual(identity.clone()));
    let setup = Setup {
        validator,
        ..Setup::default()
    };
    let rig = setup.start().await;
    let supply =
        |it: Certificate| identity.send(Identity::from_pem(it.pem(), it.key_pem()).unwrap());
    let secure = rig.spec().chain(ChainSpec::new("secure").tls("manual"));

    rig.apply(secure.clone()).await;
    await_obstacle(&rig.handle, Some("no certificate yet")).await;

    supply(rig.authority.issue(&["localhost"]));
    await_obstacle(&rig.handle, None).await;

    supply(rig.authority.issue_expired(&["localhost"]));
    await_obstacle(&rig.handle, Some("has expired")).await;

    rig.apply(secure.default_chain(ChainSpec::new("plain")))
        .await;
    await_obstacle(&rig.handle, None).await;
}

#[derive(prost::Message)]
struct HealthListResponse {
    #[prost(btree_map = "string, message", tag = "1")]
    statuses: BTreeMap<String, HealthCheckResponse>,
}

#[tokio::test]
async fn list_has_the_whole_server_and_each_service() {
    let rig = Rig::start().await;
    rig.apply_chain(ChainSpec::new("a")).await;
    await_obstacle(&rig.handle, None).await;
    let admin = Admin::new()
        .listener(rig.handle.clone())
        .service_name("echo");
    let (_, channel) = serve_admin(admin);
    let mut grpc = tonic::client::Grpc::new(channel);
    grpc.ready().await.unwrap();

    let path = "/grpc.health.v1.Health/List".parse().unwrap();
    let codec = tonic_prost::ProstCodec::<(), HealthListResponse>::default();
    let response = grpc
        .unary(tonic::Request::new(()), path, codec)
        .await
        .unwrap();
    let listed = response.into_inner().statuses;
    let serving = HealthCheckResponse {
        status: ServingStatus::Serving.into(),
    };
    assert_eq!(
        listed,
        BTreeMap::from([("".into(), serving), ("echo".into(), serving)])
    );
}

#[tokio::test]
async fn rejected_routes_and_a_dropped_sender_are_reported_and_logged() {
    let logs = Logs::capture();
    let rig = Rig::start().await;
    let routes = |route| RoutesSpec::new("r").host("*", [route]);
    rig.xds.set(routes(RouteSpec::prefix("/"))).unwrap();
    rig.apply_chain(ChainSpec::new("a").rds("r")).await;

    rig.xds.set(routes(RouteSpec::regex("("))).unwrap_err();
    let has_error = rig
        .handle
        .wait_for(|status| status.ambient_error().is_some());
    let stale = promptly(has_error).await.unwrap();
    assert_has(
        stale.ambient_error().unwrap(),
        &["route configuration \"r\"", "safe_regex"],
    );
    assert_has(logs.text(), &["may be stale", "safe_regex"]);

    rig.xds.set(routes(RouteSpec::prefix("/"))).unwrap();
    let has_no_error = rig
        .handle
        .wait_for(|status| status.ambient_error().is_none());
    promptly(has_no_error).await.unwrap();

    struct Once(Listener);
    impl XdsClient for Once {
        fn listener_name(&self, _: std::net::SocketAddr) -> Result<String, Error> {
            Ok("once".into())
        }
        fn watch_listener(&self, _: &str) -> Watch<Listener> {
            let sender = WatchSender::new();
            sender.send(self.0.clone());
            sender.subscribe()
        }
        fn watch_routes(&self, _: &str) -> Watch<RouteConfiguration> {
            WatchSender::new().subscribe()
        }
    }
    let any_port = Resource::from(
        ListenerSpec::new("127.0.0.1:0".parse().unwrap()).chain(ChainSpec::new("a")),
    );
    let listener = Validator::default().listener(any_port.bytes()).unwrap();
    let (address, _) = serve(Once(listener), "127.0.0.1:0");
    promptly(logs.wait_for("dropped the watch")).await;
    assert_eq!(Dial::to(address).chain().await.as_deref(), Some("a"));
}

#[tokio::test]
async fn active_fails_for_a_version_that_a_check_or_the_rules_reject() {
    let plane = ControlPlane::start().await.unwrap();
    let no_forbidden_name = |bytes: &[u8]| {
        if bytes.windows(9).any(|it| it == b"forbidden") {
            Err("we do not like that name".into())
        } else {
            Ok(())
        }
    };
    let validator = Validator::builder().check_type(Resource::LISTENER, no_forbidden_name);
    let client = AdsClient::builder(plane.bootstrap())
        .validator(validator)
        .build()
        .unwrap();
    let (address, handle) = serve(client, "127.0.0.1:0");
    let active = async |spec: ListenerSpec| promptly(handle.active(&plane.set(spec))).await;
    let spec = ListenerSpec::new(address);

    assert_has(active(spec.clone()).await.unwrap_err(), &["filter_chains"]);

    active(spec.clone().chain(ChainSpec::new("a")))
        .await
        .unwrap();
    let forbidden = spec.chain(ChainSpec::new("forbidden"));
    let error = active(forbidden).await.unwrap_err();
    assert_has(error, &["we do not like that name"]);
}

/// Calls back into the library for each event.
struct Inquisitive(Arc<OnceLock<(ListenerHandle, AdsClient)>>);

impl<S: tracing::Subscriber> Layer<S> for Inquisitive {
    fn on_event(&self, event: &tracing::Event<'_>, _: Context<'_, S>) {
        if let Some((handle, client)) = self.0.get()
            && event.metadata().target().starts_with("xds_listener")
        {
            let _ = (handle.status(), handle.stats(), client.stats());
        }
    }
}

#[tokio::test]
async fn subscriber_may_ask_for_the_status_and_the_counters() {
    let _global = Logs::capture();
    let known = Arc::new(OnceLock::new());
    let subscriber = tracing_subscriber::fmt()
        .with_writer(std::io::sink)
        .finish()
        .with(Inquisitive(known.clone()));
    let _guard = tracing::subscriber::set_default(subscriber);

    let plane = ControlPlane::start().await.unwrap();
    let client = plane.client();
    let (address, handle) = serve(client.clone(), "127.0.0.1:0");
    known.set((handle.clone(), client)).unwrap();

    // Each of these logs, and would deadlock if it did so under a lock.
    crate::ads::push(&plane, &handle, "a").await;
    let rejected = plane.set(ListenerSpec::new(address));
    assert!(plane.reply(&rejected).await.is_err());

    plane.end_streams();
    crate::ads::push(&plane, &handle, "b").await;
    assert_eq!(Dial::to(address).chain().await.as_deref(), Some("b"));
}

#[tokio::test]
async fn failed_routes_are_reported_before_stale_ones() {
    let rig = Rig::start().await;
    let invalid = |name| RoutesSpec::new(name).host("*", [RouteSpec::regex("(")]);
    rig.xds.set(RoutesSpec::new("a")).unwrap();
    rig.xds.set(invalid("a")).unwrap_err();
    rig.xds.set(invalid("b")).unwrap_err();

    let listener = rig.spec().chain(ChainSpec::new("a").rds("a"));
    rig.apply(listener.default_chain(ChainSpec::new("b").rds("b")))
        .await;
    assert_has(
        rig.handle.status().ambient_error().unwrap(),
        &["route configuration \"b\""],
    );
}
