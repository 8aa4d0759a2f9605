//! The listener alone: modes, the address check, callbacks, accept errors, and failing closed.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_stream::StreamExt;
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::echo::EchoServer;
use crate::support::frames::rest_of;
use crate::support::*;

struct Bare {
    listener: XdsListener,
    xds: MemoryClient,
    handle: ListenerHandle,
    address: SocketAddr,
    identity: Certificate,
}

fn bare(builder: ListenerBuilder, address: &str) -> Bare {
    let identity = Authority::new().issue(&["localhost", FRONTEND]);
    let validator = Validator::builder()
        .certificate_provider("default", identity.clone())
        .build();
    let xds = MemoryClient::new(validator);
    let listener = builder.build(bind(address), xds.clone()).unwrap();
    Bare {
        handle: listener.handle(),
        address: listener.local_addr(),
        listener,
        xds,
        identity,
    }
}

async fn apply(xds: &MemoryClient, handle: &ListenerHandle, chain: ChainSpec) {
    let spec = ListenerSpec::new(handle.status().address()).chain(chain);
    let version = xds.set(spec).unwrap();
    handle.active(&version).await.unwrap();
}

fn reporting() -> (
    ListenerBuilder,
    tokio::sync::mpsc::UnboundedReceiver<Status>,
) {
    let (sender, changes) = tokio::sync::mpsc::unbounded_channel();
    let builder =
        XdsListener::builder().on_mode_change(move |status| _ = sender.send(status.clone()));
    (builder, changes)
}

#[tokio::test]
async fn outside_serving_clients_are_closed_without_a_byte_though_nobody_accepts() {
    let Bare {
        listener: _listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");

    assert_eq!(handle.status().mode(), Mode::Starting);
    let client = TcpStream::connect(address).await.unwrap();
    assert_eq!(rest_of(client).await, b"");

    xds.remove(&xds.listener_name(address).unwrap());
    assert_eq!(not_serving(&handle).await.kind(), ErrorKind::NotFound);
    let client = TcpStream::connect(address).await.unwrap();
    assert_eq!(rest_of(client).await, b"");
    assert_eq!(handle.stats().connections.refused["not_serving"], 2);
}

#[tokio::test]
async fn any_protocol_can_run_on_a_connection_that_knows_its_chain() {
    let Bare {
        mut listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");
    apply(&xds, &handle, ChainSpec::new("only")).await;

    let mut client = TcpStream::connect(address).await.unwrap();
    let mut connection = listener.accept().await.unwrap();
    let info = connection.info().clone();
    assert_eq!(info.chain_name(), "only");
    assert_eq!(info.local_addr(), address);
    assert_eq!(info.remote_addr(), client.local_addr().unwrap());
    client.write_u8(7).await.unwrap();
    assert_eq!(connection.read_u8().await.unwrap(), 7);

    assert!(!info.is_draining());
    apply(&xds, &handle, ChainSpec::new("renamed")).await;
    info.draining().await;
    connection.write_u8(8).await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), 8);

    // Past the default grace time of 600 seconds.
    let (read, ()) = tokio::join!(connection.read_u8(), skip(601 * SECOND));
    assert_eq!(
        read.unwrap_err().kind(),
        std::io::ErrorKind::ConnectionAborted
    );
}

#[tokio::test]
async fn connection_that_would_now_be_refused_fails_at_once_unless_its_owner_drains_it() {
    let Bare {
        mut listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");
    apply(&xds, &handle, ChainSpec::new("a")).await;
    let _clients = [
        TcpStream::connect(address).await.unwrap(),
        TcpStream::connect(address).await.unwrap(),
    ];
    let mut ordinary = listener.accept().await.unwrap();
    let mut drained = listener.accept().await.unwrap();
    drained.take_over_drain();

    let deny_all = ChainSpec::new("a").rbac("authz", RbacSpec::allow());
    apply(&xds, &handle, deny_all).await;
    assert!(ordinary.write_u8(1).await.is_err());
    assert!(drained.info().is_draining());
    assert!(drained.write_u8(1).await.is_ok());
}

#[tokio::test]
async fn bare_listener_closes_what_it_would_leave_unprotected_and_says_why() {
    let logs = Logs::capture();
    let Bare {
        mut listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");

    for chain in [
        ChainSpec::new("a").tls("default"),
        ChainSpec::new("a").rbac("authz", RbacSpec::deny()),
    ] {
        apply(&xds, &handle, chain).await;
        tokio::select! {
            accepted = listener.accept() => panic!("{accepted:?}"),
            sent = rest_of(TcpStream::connect(address).await.unwrap()) => assert_eq!(sent, b""),
        }
    }

    assert_has(
        logs.text(),
        &["its chain requires TLS", "its chain has RBAC"],
    );
}

#[tokio::test]
async fn accept_is_cancel_safe_even_during_a_handshake() {
    let builder = XdsListener::builder().credentials(Credentials::xds_only());
    let Bare {
        mut listener,
        xds,
        handle,
        address,
        identity,
    } = bare(builder, "127.0.0.1:0");
    apply(&xds, &handle, ChainSpec::new("a").mtls("default")).await;

    let dial = Dial::to(address).identity(&identity);
    let _clients: Vec<_> = (0..10)
        .map(|_| dial.clone())
        .map(|dial| tokio::spawn(async move { dial.connect().await }))
        .collect();

    // The yield cancels each `accept` that is not ready at once.
    let mut accepted = Vec::new();
    while accepted.len() < 10 {
        tokio::select! {
            biased;
            connection = listener.accept() => accepted.push(connection.unwrap()),
            () = tokio::task::yield_now() => {}
        }
    }

    for connection in &accepted {
        assert_eq!(connection.info().spiffe_id(), Some(FRONTEND));
    }
}

#[tokio::test]
async fn plain_tonic_server_serves_the_incoming_stream() {
    let Bare {
        listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");
    let server = tonic::transport::Server::builder().add_service(EchoServer(describe_or_echo));
    tokio::spawn(server.serve_with_incoming(listener.into_incoming()));
    apply(&xds, &handle, ChainSpec::new("a")).await;

    let mut client = Dial::to(address).connect().await.unwrap();
    assert_eq!(
        client.ask("addresses?").await,
        format!("{} {address}", client.local)
    );

    xds.remove(&xds.listener_name(address).unwrap());
    client.closed().await;
}

#[tokio::test]
async fn policy_layer_gives_a_plain_tonic_server_mtls_and_the_newest_rbac() {
    let builder = XdsListener::builder().credentials(Credentials::xds_only());
    let Bare {
        listener,
        xds,
        handle,
        address,
        identity,
    } = bare(builder, "127.0.0.1:0");
    let (policy, incoming) = PolicyLayer::split(listener);
    let server = || {
        tonic::transport::Server::builder()
            .layer(policy.clone())
            .add_service(EchoServer(describe_or_echo))
    };
    tokio::spawn(server().serve_with_incoming(incoming));

    let chain = |rbac| ChainSpec::new("a").mtls("default").rbac("authz", rbac);
    let only_frontend = RbacSpec::allow().policy("p", PolicySpec::any().principal(FRONTEND));
    apply(&xds, &handle, chain(only_frontend)).await;
    let frontend = Dial::to(address).identity(&identity);
    let client = frontend.connect().await.unwrap();
    assert_eq!(
        client.ask("addresses?").await,
        format!("{} {address}", client.local)
    );
    assert_eq!(client.ask("certs?").await, "Some(1)");

    apply(&xds, &handle, chain(RbacSpec::allow())).await;
    assert_eq!(client.code(&Call::unary()).await, Code::PermissionDenied);

    let elsewhere = bind("127.0.0.1:0");
    let dial = Dial::to(elsewhere.local_addr().unwrap());
    let plain_incoming = tonic::transport::server::TcpIncoming::from(elsewhere);
    tokio::spawn(server().serve_with_incoming(plain_incoming));
    assert_eq!(
        dial.code(&Call::unary()).await,
        Some(Code::PermissionDenied)
    );
}

#[tokio::test]
async fn policy_layer_stops_admitting_five_seconds_into_a_drain_that_was_taken_over() {
    let Bare {
        listener,
        xds,
        handle,
        address,
        ..
    } = bare(XdsListener::builder(), "127.0.0.1:0");
    let (policy, incoming) = PolicyLayer::split(listener);
    let incoming = incoming.map(|accepted| {
        if let Ok(connection) = &accepted {
            connection.get_ref().take_over_drain();
        }
        accepted
    });
    let server = tonic::transport::Server::builder()
        .layer(policy)
        .add_service(EchoServer::default());
    tokio::spawn(server.serve_with_incoming(incoming));
    apply(&xds, &handle, ChainSpec::new("a")).await;
    let client = Dial::to(address).connect().await.unwrap();

    let deny_all = ChainSpec::new("a").rbac("authz", RbacSpec::allow());
    apply(&xds, &handle, deny_all).await;
    assert_eq!(client.code(&Call::unary()).await, Code::Ok);
    skip(6 * SECOND).await;
    assert_eq!(client.code(&Call::unary()).await, Code::Unavailable);
}

#[tokio::test]
async fn address_is_compared_by_value_and_port_zero_matches_any() {
    for (bound, written, any_port) in [
        ("[::1]:0", "0:0:0:0:0:0:0:1", false),
        ("127.0.0.2:0", "::ffff:127.0.0.2", false),
        ("127.0.0.2:0", "127.0.0.2", true),
    ] {
        let Bare {
            listener: _listener,
            xds,
            handle,
            address,
            ..
        } = bare(XdsListener::builder(), bound);
        assert_eq!(
            xds.watched(),
            [format!(
                "grpc/server?xds.resource.listening_address={address}"
            )]
        );

        let mut listener = json::listener(address, json!([json::chain(json!({}))]));
        let port = if any_port { 0 } else { address.port() };
        listener["address"]["socketAddress"] = json!({"address": written, "portValue": port});
        xds.set(json::resource(&listener)).unwrap();
        let status = handle
            .wait_for(|status| status.mode() != Mode::Starting)
            .await
            .unwrap();
        assert_eq!(status.mode(), Mode::Serving);
    }
}

#[tokio::test]
async fn listener_for_another_address_or_for_clients_is_not_served_and_the_cause_says_where_to_look()
 {
    let plane = ControlPlane::start().await.unwrap();
    let (address, handle) = serve(plane.client(), "127.0.0.1:0");
    let at = |ip: &str, port: Option<u16>| {
        json!({
            "address": {"socketAddress": {"address": ip, "portValue": port}},
        })
    };
    let port = Some(address.port());

    for (fields, meant_for) in [
        (
            at("127.0.0.9", port),
            format!("127.0.0.9:{}", address.port()),
        ),
        (at("0.0.0.0", port), "0.0.0.0".into()),
        (at("127.0.0.1", Some(1)), "127.0.0.1:1,".into()),
        (at("127.0.0.1", None), "no port".into()),
        (at("localhost", port), "not an IP address".into()),
        (json!({"apiListener": {}}), "clients".into()),
    ] {
        let listener = json::with(
            json::listener(address, json!([json::chain(json!({}))])),
            fields,
        );
        let version = plane.set(json::resource(&listener));
        assert_eq!(plane.reply(&version).await, Ok(()));

        let status = handle
            .wait_for(|status| {
                status
                    .cause()
                    .is_some_and(|cause| cause.to_string().contains(&meant_for))
            })
            .await;
        let cause = status.unwrap().cause().unwrap().clone();
        assert_eq!(cause.kind(), ErrorKind::AddressMismatch);
        assert_has(
            cause,
            &[
                &format!("bound to {address}"),
                "grpc/server?",
                "test-node",
                plane.server_uri(),
                "check",
            ],
        );
        assert!(Dial::to(address).is_refused().await);
    }
}

#[tokio::test]
async fn callback_hears_each_change_once_in_order_and_nothing_after_close() {
    let (builder, mut changes) = reporting();
    let Bare {
        listener,
        xds,
        handle,
        address,
        ..
    } = bare(builder, "127.0.0.1:0");
    assert!(xds.set(ListenerSpec::new(address)).is_err());
    let first = changes.recv().await.unwrap();
    assert_eq!(first.address(), address);
    assert_eq!(first.mode(), Mode::NotServing);
    assert_has(first.cause().unwrap(), &["filter_chains: it is empty"]);

    for name in ["a", "b", "c"] {
        apply(&xds, &handle, ChainSpec::new(name)).await;
    }
    assert!(xds.set(ListenerSpec::new(address)).is_err());
    let status = handle
        .wait_for(|status| status.ambient_error().is_some())
        .await
        .unwrap();
    assert_eq!(status.mode(), Mode::Serving);

    xds.remove(&xds.listener_name(address).unwrap());
    assert_eq!(changes.recv().await.unwrap().mode(), Mode::Serving);
    assert_eq!(
        changes.recv().await.unwrap().cause().unwrap().kind(),
        ErrorKind::NotFound
    );

    listener.close().await;
    assert!(TcpStream::connect(address).await.is_err());
    assert_eq!(xds.watched(), [""; 0]);
    xds.set(ListenerSpec::new(address).chain(ChainSpec::new("late")))
        .unwrap();
    assert_eq!(changes.recv().await, None);
    assert_eq!(
        handle.serving().await.unwrap_err().kind(),
        ErrorKind::Closed
    );
}

#[tokio::test]
async fn blocked_or_panicking_callback_harms_nothing_and_gets_the_newest_changes() {
    let (release, blocked) = mpsc::channel::<()>();
    let (sender, mut seen) = tokio::sync::mpsc::unbounded_channel();
    let rig = Rig::with(XdsListener::builder().on_mode_change(move |status| {
        let _ = blocked.recv();
        sender.send(status.version().map(str::to_owned)).unwrap();
        std::panic::resume_unwind(Box::new("the callback panics"));
    }))
    .await;

    for _ in 0..100 {
        rig.delete().await;
        rig.apply_chain(ChainSpec::new("a")).await;
    }
    assert_eq!(rig.connect().await.ask("hello").await, "hello");

    drop(release);
    let mut calls = 1;
    while seen.recv().await.unwrap().as_deref() != Some("100") {
        calls += 1;
    }
    // At most the call that was blocked and the 64 changes that the queue holds.
    assert!((2..=65).contains(&calls), "{calls}");
}

#[tokio::test]
async fn chains_are_chosen_by_address_and_a_miss_closes_only_that_connection() {
    let logs = Logs::capture();
    let setup = Setup {
        bind: "[::]:0",
        ..Setup::default()
    };
    let rig = setup.start().await;
    let chains = [
        ChainSpec::new("near")
            .destination("127.0.0.2/32")
            .source("127.0.0.8/30"),
        ChainSpec::new("v4").destination("127.0.0.0/8"),
        ChainSpec::new("v6").source("::/0"),
    ];
    rig.apply(chains.into_iter().fold(rig.spec(), ListenerSpec::chain))
        .await;

    let outside = rig.dial().at("127.0.0.2").from("127.0.0.7");
    assert_eq!(outside.chain().await, None);
    assert_has(logs.text(), &["removed by source_prefix_ranges"]);

    let inside = rig.dial().at("127.0.0.2").from("127.0.0.9");
    assert_eq!(inside.chain().await.unwrap(), "near");
    assert_eq!(rig.dial().chain().await.unwrap(), "v4");
    assert_eq!(rig.dial().at("::1").chain().await.unwrap(), "v6");
}

#[tokio::test]
async fn new_listener_waits_for_its_routes_and_route_updates_drain_nobody() {
    let rig = Rig::start().await;
    let routes = |host| RoutesSpec::new("r").host(host, [RouteSpec::prefix("/")]);
    rig.apply_chain(ChainSpec::new("old")).await;

    let spec = rig.spec().chain(ChainSpec::new("new").rds("r"));
    let version = rig.xds.set(spec).unwrap();
    until(async || rig.xds.watched().contains(&"r".into())).await;
    assert_eq!(rig.dial().chain().await.unwrap(), "old");
    rig.xds.set(routes("echo.test")).unwrap();
    rig.handle.active(&version).await.unwrap();

    let mut client = rig.connect().await;
    assert_eq!(client.ask("chain?").await, "new");
    let version = rig.xds.set(routes("other.test")).unwrap();
    rig.handle
        .wait_for(|status| status.routes_version("r") == Some(&version))
        .await
        .unwrap();
    assert_eq!(client.code(&Call::unary()).await, Code::Unavailable);
    assert_eq!(
        client.code(&Call::unary().authority("other.test")).await,
        Code::Ok
    );
    assert!(client.is_undisturbed().await);

    let spec = rig.spec().chain(ChainSpec::new("new").rds("never"));
    let version = rig.xds.set(spec).unwrap();
    until(async || rig.xds.watched().contains(&"never".into())).await;
    // Past the default warming timeout.
    skip(61 * SECOND).await;
    rig.handle.active(&version).await.unwrap();
    assert_eq!(
        rig.dial().code(&Call::unary()).await,
        Some(Code::Unavailable)
    );

    rig.delete().await;
    until(async || rig.xds.watched().len() == 1).await;
}

struct Faulty(WatchSender<Listener>);

impl XdsClient for Faulty {
    fn listener_name(&self, _: SocketAddr) -> Result<String, Error> {
        Ok("name".into())
    }

    fn watch_listener(&self, _: &str) -> Watch<Listener> {
        self.0.subscribe()
    }

    fn watch_routes(&self, _: &str) -> Watch<RouteConfiguration> {
        panic!("a faulty client")
    }
}

#[tokio::test]
async fn client_that_panics_stops_the_listener_instead_of_freezing_its_policy() {
    let sender = WatchSender::new();
    let mut listener = XdsListener::new(bind("127.0.0.1:0"), Faulty(sender.clone())).unwrap();
    let spec = ListenerSpec::new(listener.local_addr());
    let send = |chain| {
        let resource = Resource::from(spec.clone().chain(chain));
        let validated = Validator::default().listener(resource.bytes()).unwrap();
        sender.send(validated)
    };
    send(ChainSpec::new("a"));
    listener.handle().serving().await.unwrap();

    send(ChainSpec::new("a").rds("r"));
    assert_has(listener.accept().await.unwrap_err(), &["panicked"]);
    assert_eq!(listener.handle().status().mode(), Mode::NotServing);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn broken_socket_ends_the_stream_and_is_published_as_the_cause() {
    let socket = bind("127.0.0.1:0");
    let xds = MemoryClient::default();
    let same_socket = socket2::SockRef::from(&socket).try_clone().unwrap();
    let (builder, mut changes) = reporting();
    let listener = builder.build(socket, xds.clone()).unwrap();
    apply(&xds, &listener.handle(), ChainSpec::new("a")).await;

    same_socket.shutdown(std::net::Shutdown::Both).unwrap();
    assert!(listener.into_incoming().next().await.is_none());
    assert_eq!(changes.recv().await.unwrap().mode(), Mode::Serving);
    assert_eq!(
        changes.recv().await.unwrap().cause().unwrap().kind(),
        ErrorKind::Socket
    );
}

#[tokio::test]
async fn out_of_descriptors_it_backs_off_says_so_and_recovers() {
    let None = in_child("ulimit -n 100") else {
        return;
    };
    let logs = Logs::capture();
    let rig = Rig::start().await;
    rig.apply_chain(ChainSpec::new("a")).await;
    let earlier = rig.connect().await;
    let socket = tokio::net::TcpSocket::new_v4().unwrap();

    let hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    let began = std::time::Instant::now();
    let waiting = socket.connect(rig.address).await.unwrap();
    until(async || rig.handle.stats().accept_errors >= 8).await;
    // The waits between eight attempts. A loop that spins gets there at once.
    assert!(began.elapsed() >= Duration::from_millis(5 + 10 + 20 + 40 + 80 + 160 + 320));
    assert_has(
        logs.text(),
        &["cannot accept connections", "Too many open files"],
    );
    assert_eq!(earlier.ask("still").await, "still");

    drop(hoard);
    let client = rig.dial().handshake(waiting, rig.address).await.unwrap();
    assert_eq!(client.ask("again").await, "again");
}

#[tokio::test]
async fn shutdown_cuts_a_backoff_short() {
    let None = in_child("ulimit -n 100") else {
        return;
    };
    let mut rig =
        Rig::with(XdsListener::builder().accept_backoff(3600 * SECOND, 3600 * SECOND)).await;
    rig.apply_chain(ChainSpec::new("a")).await;

    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    let _hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    let _waiting = socket.connect(rig.address).await.unwrap();
    until(async || rig.handle.stats().accept_errors == 1).await;

    rig.stop = None;
    assert_eq!(rig.task.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn caps_on_connections_and_handshakes_refuse_at_once_and_name_themselves() {
    let logs = Logs::capture();
    let builder = XdsListener::builder()
        .max_connections(2)
        .max_pending_handshakes(1);
    let rig = Rig::with(builder).await;
    rig.apply_chain(ChainSpec::new("a")).await;

    let first = rig.connect().await;
    let silent = rig.dial().tcp().await.unwrap();
    assert!(rig.dial().is_refused().await);

    drop(first);
    until(async || rig.handle.stats().connections.open == 1).await;
    assert!(rig.dial().is_refused().await);
    assert_has(logs.text(), &["max_connections", "max_pending_handshakes"]);

    drop(silent);
    until(async || rig.handle.stats().connections.open == 0).await;
    assert_eq!(rig.connect().await.ask("room").await, "room");
}

#[tokio::test]
async fn bind_options_share_a_port_and_choose_the_stacks() {
    let shared = BindOptions::new().reuse_port(true).backlog(8);
    let first = shared.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = first.local_addr().unwrap();
    assert!(shared.bind(address).is_ok());
    let error = BindOptions::new().bind(address).unwrap_err();
    assert_has(error, &[&address.to_string()]);

    for is_dual in [true, false] {
        let socket = BindOptions::new()
            .dual_stack(is_dual)
            .bind("[::]:0".parse().unwrap())
            .unwrap();
        assert_eq!(socket2::SockRef::from(&socket).only_v6().unwrap(), !is_dual);
    }
}

#[tokio::test]
async fn reuse_address_reaches_the_socket() {
    for enabled in [false, true] {
        let socket = BindOptions::new()
            .reuse_address(enabled)
            .bind("127.0.0.1:0".parse().unwrap())
            .unwrap();
        assert_eq!(
            socket2::SockRef::from(&socket).reuse_address().unwrap(),
            enabled
        );
    }
}
