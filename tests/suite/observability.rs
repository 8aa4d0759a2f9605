//! Health, CSDS, counters and logs.

use std::net::SocketAddr;

use envoy_types::pb::envoy::service::status::v3::ClientStatusRequest;
use envoy_types::pb::envoy::service::status::v3::client_status_discovery_service_client::ClientStatusDiscoveryServiceClient;
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::*;

pub(crate) fn serve_admin(admin: Admin) -> (SocketAddr, Channel) {
    let incoming =
        tonic::transport::server::TcpIncoming::from(bind("127.0.0.1:0")).with_nodelay(Some(true));
    let address = incoming.local_addr().unwrap();
    let server = tonic::transport::Server::builder().add_routes(admin.into_routes());
    tokio::spawn(server.serve_with_incoming(incoming));

    let channel = Channel::from_shared(format!("http://{address}"))
        .unwrap()
        .connect_lazy();
    (address, channel)
}

#[tokio::test]
async fn health_follows_the_mode_and_goes_lame_before_the_socket_closes() {
    let setup = Setup {
        server: echo_server(Credentials::xds_only()).lame_duck(30 * SECOND),
        ..Setup::default()
    };
    let mut rig = setup.start().await;
    let admin = Admin::new()
        .listener(rig.handle.clone())
        .service_name("echo");
    let (_, channel) = serve_admin(admin);
    let mut health = HealthClient::new(channel);
    let about = |service: &str| HealthCheckRequest {
        service: service.into(),
    };

    assert_eq!(
        health.check(about("other")).await.unwrap_err().code(),
        Code::NotFound
    );
    let unknown = health
        .watch(about("other"))
        .await
        .unwrap()
        .into_inner()
        .message()
        .await;
    assert_eq!(
        unknown.unwrap().unwrap().status(),
        ServingStatus::ServiceUnknown
    );

    let mut changes = health.watch(about("")).await.unwrap().into_inner();
    let mut next = async || changes.message().await.unwrap().unwrap().status();
    assert_eq!(next().await, ServingStatus::NotServing);
    rig.apply_chain(ChainSpec::new("a").mtls("default")).await;
    assert_eq!(next().await, ServingStatus::Serving);
    let echo = health.check(about("echo")).await.unwrap().into_inner();
    assert_eq!(echo.status(), ServingStatus::Serving);

    rig.stop = None;
    assert_eq!(next().await, ServingStatus::NotServing);
    skip(25 * SECOND).await;
    assert_eq!(rig.dial_as(&[]).code(&Call::unary()).await, Some(Code::Ok));
    skip(6 * SECOND).await;
    assert_eq!(rig.task.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn csds_and_client_metrics_show_the_resource_in_use_and_the_rejected_one() {
    let plane = ControlPlane::start().await.unwrap();
    let client = plane.client();
    let (address, _) = serve(client.clone(), "127.0.0.1:0");
    let good = Resource::from(ListenerSpec::new(address).chain(ChainSpec::new("a")));
    let with_unknown_field = Resource::new(
        Resource::LISTENER,
        good.name(),
        [good.bytes(), &[0xf8, 0x7f, 1]].concat(),
    );
    let accepted = plane.set(with_unknown_field.clone());
    plane.reply(&accepted).await.unwrap();
    let rejected = plane.set(ListenerSpec::new(address));
    plane.reply(&rejected).await.unwrap_err();

    let (_, channel) = serve_admin(Admin::new().client(client.clone()));
    let mut csds = ClientStatusDiscoveryServiceClient::new(channel);
    let fetched = csds
        .fetch_client_status(ClientStatusRequest::default())
        .await
        .unwrap()
        .into_inner();
    let entry = &fetched.config[0].generic_xds_configs[0];
    assert_eq!(entry.client_status().as_str_name(), "NACKED");
    assert_eq!(&*entry.version_info, "1");
    assert_eq!(
        entry.xds_config.as_ref().unwrap().value,
        with_unknown_field.bytes()
    );
    assert_eq!(entry.error_state.as_ref().unwrap().version_info, "2");

    let requests = [
        ClientStatusRequest::default(),
        ClientStatusRequest {
            node_matchers: vec![Default::default()],
            ..Default::default()
        },
    ];
    let mut streamed = csds
        .stream_client_status(tokio_stream::iter(requests))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(streamed.message().await.unwrap(), Some(fetched));
    assert_eq!(
        streamed.message().await.unwrap_err().code(),
        Code::InvalidArgument
    );

    let stats = client.stats();
    let listener = "envoy.config.listener.v3.Listener";
    let server = &stats.control_planes[plane.server_uri()];
    assert!(server.connected);
    assert_eq!(server.failures, 0);
    assert_eq!(server.valid_updates[listener], 1);
    assert_eq!(server.invalid_updates[listener], 1);
    assert_eq!(&*stats.resources[0].cache_state, "nacked_but_cached");
    assert_eq!(stats.resources[0].count, 1);
}

#[tokio::test]
async fn counters_are_by_chain_and_policy_and_their_labels_go_with_the_configuration() {
    let logs = Logs::capture();
    let rig = Rig::start().await;
    let deny = RbacSpec::deny().policy(
        "no\nstreams",
        PolicySpec::any().path(crate::echo::STREAMING),
    );
    let routes = RoutesSpec::new("r").host("echo.test", [RouteSpec::prefix("/")]);
    let plain = ChainSpec::new("plain")
        .source("127.0.0.1/32")
        .rbac("authz", deny)
        .routes(routes);
    let secure = ChainSpec::new("secure")
        .source("127.0.0.2/32")
        .tls("default");
    rig.apply(rig.spec().chain(plain).chain(secure)).await;

    let client = rig.connect().await;
    for _ in 0..50 {
        assert_eq!(
            client.code(&Call::streaming()).await,
            Code::PermissionDenied
        );
        assert_eq!(
            client.code(&Call::unary().authority("other")).await,
            Code::Unavailable
        );
    }
    assert!(rig.dial().from("127.0.0.2").is_refused().await);
    assert!(rig.dial().from("127.0.0.3").is_refused().await);
    until(async || rig.handle.stats().connections.open == 1).await;

    let stats = rig.handle.stats();
    assert_eq!(stats.mode, Mode::Serving);
    assert_eq!(stats.rpcs_denied, 50);
    assert_eq!(stats.rpcs_unroutable, 50);
    assert_eq!(&*stats.policies[0].filter, "authz");
    assert_eq!(stats.policies[0].policy.as_deref(), Some("no\nstreams"));
    assert_eq!(stats.policies[0].count, 50);
    let chains: Vec<_> = stats
        .chains
        .iter()
        .map(|(name, counts)| {
            (
                &**name,
                counts.accepted,
                counts.open,
                counts.handshake_failures,
            )
        })
        .collect();
    // The name, then connections accepted, open, and failed in the handshake.
    assert_eq!(chains, [("plain", 1, 1, 0), ("secure", 1, 0, 1)]);
    assert_eq!(stats.connections.refused["no_filter_chain"], 1);
    for event in ["denied an RPC", "could not be routed"] {
        assert!((1..=10).contains(&logs.count(event)), "{}", logs.text());
    }
    assert_has(logs.text(), &[r#"policy="no\nstreams""#]);

    let _stream = client.open(&Call::unary()).await.unwrap();
    assert_eq!(client.ask("after it").await, "after it");
    rig.apply_chain(ChainSpec::new("new")).await;
    let stats = rig.handle.stats();
    assert_eq!(
        stats.chains.keys().collect::<Vec<_>>(),
        vec![&"plain".to_owned()]
    );
    assert_eq!(stats.chains["plain"].draining, 1);
    assert_eq!(stats.policies.len(), 0);
    assert_eq!(stats.rpcs_denied, 50);
    assert_eq!(stats.connections.accepted, 2);
}

#[tokio::test]
async fn flapping_mode_is_throttled_but_the_last_change_is_still_logged() {
    let logs = Logs::capture();
    let rig = Rig::start().await;
    for _ in 0..20 {
        rig.apply_chain(ChainSpec::new("a")).await;
        rig.delete().await;
    }

    // Of the 40 changes, 5 are logged and 35 suppressed.
    assert_eq!(logs.count("serving"), 5);
    skip(11 * SECOND).await;
    logs.wait_for("suppressed=35").await;
    assert_has(logs.text().lines().last().unwrap(), &["not serving"]);
}
