//! What tonic's `Server` does, side by side with `XdsServer`.

use std::time::Duration;

use http::{Request, Response};
use tonic::body::Body;
use tonic::transport::server::TcpIncoming;
use tonic::{Code, Status};
use tower::{Service, ServiceExt};
use xds_listener::testing::*;
use xds_listener::*;

use crate::echo::{EchoServer, STREAMING, UNARY};
use crate::support::client::{Failure, LOST};
use crate::support::frames::*;
use crate::support::*;

/// Starts both servers with the same method calls, and gives a way to reach each.
macro_rules! both {
    ($($option:tt)*) => {{
        let socket = bind("127.0.0.1:0");
let xds = MemoryClient::default();
        let theirs = Dial::to(socket.local_addr().unwrap());
        let tonic = tonic::transport::Server::builder()$($option)*
            .add_service(EchoServer(describe_or_echo));
        let incoming = TcpIncoming::from(socket).with_nodelay(Some(true));
        tokio::spawn(tonic.serve_with_incoming(incoming));

        let listener = XdsListener::new(bind("127.0.0.1:0"), xds.clone()).unwrap();
        let address = listener.local_addr();
        let handle = listener.handle();
        let ours = XdsServer::builder(Credentials::xds_or_plaintext())$($option)*
            .add_service(EchoServer(describe_or_echo));
        tokio::spawn(ours.serve(listener));
        let spec = ListenerSpec::new(address).chain(ChainSpec::new("a"));
        let version = xds.set(spec).unwrap();
        handle.active(&version).await.unwrap();

        [theirs, Dial::to(address)]
    }};
}

/// A unary handler waits for its request to end, so this one never answers.
async fn stalled(client: &Client, call: &Call) -> client::Stream {
    let stream = client.open(call).await.unwrap();
    let unknown = Call::to("/no.Such/Method").header("grpc-timeout", "50m");
    client.code(&unknown).await;
    stream
}

#[tokio::test]
async fn addresses_and_unknown_methods() {
    for dial in both!() {
        let client = dial.connect().await.unwrap();
        assert_eq!(
            client.ask("addresses?").await,
            format!("{} {}", client.local, dial.to)
        );
        assert_eq!(client.ask("certs?").await, "None");

        for path in [
            "/no.Such/Method",
            "/grpc.examples.echo.Echo/None",
            "/grpc.examples.echo.Echo",
            "/",
        ] {
            assert_eq!(client.code(&Call::to(path)).await, Code::Unimplemented);
        }
    }
}

#[tokio::test]
async fn shorter_of_the_two_timeouts_applies_and_a_malformed_one_does_not() {
    let dials = both!(.timeout(3600 * SECOND));
    // tonic reports a timeout as `Cancelled`, and `XdsServer` as `DeadlineExceeded`.
    for (dial, timed_out) in dials
        .into_iter()
        .zip([Code::Cancelled, Code::DeadlineExceeded])
    {
        let client = dial.connect().await.unwrap();
        let call = Call::unary().header("grpc-timeout", "20m");
        let mut short = client.open(&call).await.unwrap();
        assert_eq!(
            promptly(short.receive()).await.unwrap_err().code(),
            timed_out
        );

        for value in ["", "m", "1x", "-1m", "000000001n", "99999999H"] {
            let call = Call::unary().header("grpc-timeout", value);
            assert_eq!(client.code(&call).await, Code::Ok, "{value}");
        }

        let mut long = stalled(&client, &Call::unary().header("grpc-timeout", "2H")).await;
        skip(3601 * SECOND).await;
        assert_eq!(
            promptly(long.receive()).await.unwrap_err().code(),
            timed_out
        );
    }
}

fn tagging<S>(
    tag: &'static str,
) -> impl tower::Layer<
    S,
    Service: Service<Request<Body>, Response = Response<Body>, Error = Failure, Future: Send>
                 + Clone
                 + Send,
> + Clone
where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<Failure>, Future: Send>
        + Clone
        + Send
        + 'static,
{
    tower::layer::layer_fn(move |inner: S| {
        tower::service_fn(move |request: Request<Body>| {
            let inner = inner.clone();
            async move {
                match request
                    .headers()
                    .get("x-fail")
                    .map(|value| value.as_bytes())
                {
                    Some(b"status") => Err(Status::not_found(tag).into()),
                    Some(_) => Err("not a status".into()),
                    None => inner.oneshot(request).await.map_err(Into::into),
                }
            }
        })
    })
}

#[tokio::test]
async fn layers_run_in_order_and_their_errors_become_statuses() {
    for dial in both!(.layer(tagging("first")).layer(tagging("second"))) {
        let client = dial.connect().await.unwrap();
        let failing = Call::unary().header("x-fail", "status");
        let status = client.call(&failing, "").await.unwrap_err();
        assert_eq!(status.code(), Code::NotFound);
        assert_eq!(status.message(), "first");
        assert_eq!(
            client.code(&Call::unary().header("x-fail", "other")).await,
            LOST
        );
        assert_eq!(client.code(&Call::unary()).await, Code::Ok);
    }
}

#[tokio::test]
async fn concurrency_limit_is_per_connection_and_queues_or_sheds() {
    for dial in both!(.concurrency_limit_per_connection(1).load_shed(true)) {
        let client = dial.connect().await.unwrap();
        let _holder = stalled(&client, &Call::unary()).await;
        assert_eq!(client.code(&Call::unary()).await, Code::ResourceExhausted);
        assert_eq!(dial.code(&Call::unary()).await, Some(Code::Ok));
    }

    for dial in both!(.concurrency_limit_per_connection(1)) {
        let mut client = Frames::connect(&dial).await;
        client.start(1, UNARY, &[(":authority", "a")], false).await;
        client.start(3, UNARY, &[(":authority", "a")], true).await;
        for _ in 0..3 {
            client.send(&frame(PING, 0, 0, &[0; 8])).await;
            while let Some(frame) = client.next().await.filter(|frame| frame.kind != PING) {
                assert_eq!(frame.stream, 0);
            }
        }
        client.send(&frame(DATA, END_OR_ACK, 1, &[])).await;
        assert!(client.is_served(3).await);
    }
}

/// The settings, each as its identifier and value, and what is added to the connection's window.
async fn announced(dial: &Dial) -> (Vec<(u8, u32)>, u32) {
    let mut client = Frames(dial.tcp().await.unwrap());
    client.send(PREFACE).await;
    let settings = client.next_of(SETTINGS).await.unwrap();
    // A setting has two bytes of identifier and four of value.
    let settings = (0..settings.payload.len())
        .step_by(6)
        .map(|at| (settings.payload[at + 1], settings.word(at + 2)));
    let settings = settings.collect();
    let increment = client.next_of(WINDOW_UPDATE).await.unwrap().word(0);
    (settings, increment)
}

#[tokio::test]
async fn windows_frames_and_streams_are_announced_alike() {
    let [theirs, ours] = both!(.initial_stream_window_size(70_000).initial_connection_window_size(200_000)
        .max_frame_size(20_000).http2_max_header_list_size(4000).max_concurrent_streams(7));
    // Settings 3 to 6 are streams, stream window, frame size and header list size.
    // A connection's window starts at 65,535.
    let expected = |header_bytes| {
        (
            vec![(3, 7), (4, 70_000), (5, 20_000), (6, header_bytes)],
            200_000 - 65_535,
        )
    };
    assert_eq!(announced(&theirs).await, expected(4000));
    // Ours decodes more than it takes, so that a large request fails alone.
    assert_eq!(announced(&ours).await, expected(256 << 10));

    for dial in [theirs, ours] {
        let big = Call::unary().header("x-big", [b'x'; 5000]);
        assert_ne!(dial.code(&big).await, Some(Code::Ok));
    }
}

#[tokio::test]
async fn streams_are_not_capped_at_hypers_200() {
    for dial in both!() {
        let client = dial.connect().await.unwrap();
        let mut streams = Vec::new();
        while streams.len() < 300 {
            streams.push(client.stream(&Call::streaming()).await);
        }
        assert_eq!(streams[0].echo().await, Code::Ok);
    }
}

#[tokio::test]
async fn keepalive_closes_a_connection_that_does_not_answer() {
    let interval = Some(Duration::from_millis(20));
    let timeout = Some(Duration::from_millis(20));
    for dial in both!(.http2_keepalive_interval(interval).http2_keepalive_timeout(timeout)) {
        let mut client = Frames::connect(&dial).await;
        assert_eq!(client.next_of(PING).await.unwrap().flags, 0);
        client.closed().await;
    }
}

#[tokio::test]
async fn old_connections_are_drained_and_then_cut() {
    for dial in both!(.max_connection_age(100 * SECOND)) {
        let mut client = Frames::connect(&dial).await;
        skip(111 * SECOND).await;
        assert_eq!(client.next_of(GOAWAY).await.unwrap().word(4), 0);
    }

    for dial in both!(.max_connection_age(100 * SECOND).max_connection_age_grace(50 * SECOND)) {
        let mut client = Frames::connect(&dial).await;
        client
            .start(1, STREAMING, &[(":authority", "a")], false)
            .await;
        assert!(client.is_served(1).await);
        skip(111 * SECOND).await;
        client.send(&frame(DATA, 0, 1, &[0; 5])).await;
        assert!(client.is_served(1).await);
        skip(51 * SECOND).await;
        client.closed().await;
    }
}

#[tokio::test]
async fn edit_of_another_chain_puts_no_deadline_on_a_connection_that_is_draining_for_age() {
    let server = echo_server(Credentials::xds_or_plaintext()).max_connection_age(100 * SECOND);
    let setup = Setup {
        server,
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply_chain(ChainSpec::new("a")).await;
    let client = rig.connect().await;
    let mut stream = client.stream(&Call::streaming()).await;
    skip(111 * SECOND).await;
    until(async || rig.handle.stats().connections.draining == 1).await;

    let other = ChainSpec::new("b").source_port(1);
    rig.apply(rig.spec().chain(ChainSpec::new("a")).chain(other))
        .await;
    skip(601 * SECOND).await;
    assert_eq!(stream.echo().await, Code::Ok);

    rig.apply_chain(ChainSpec::new("a").rbac("authz", RbacSpec::allow()))
        .await;
    skip(601 * SECOND).await;
    assert_eq!(
        stream.receive().await.unwrap_err().code(),
        Code::Unavailable
    );
}

/// `TCP_NODELAY` and the keepalive time of the server's end of a connection in this process.
#[cfg(target_os = "linux")]
fn socket_options(client: &Client) -> (bool, Option<Duration>) {
    let socket = servers_end(client);
    (
        socket.tcp_nodelay().unwrap(),
        socket
            .keepalive()
            .unwrap()
            .then(|| socket.tcp_keepalive_time().unwrap()),
    )
}

#[cfg(target_os = "linux")]
fn servers_end(client: &Client) -> socket2::Socket {
    use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
    let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
    let mut sockets = (0..1000)
        .filter_map(|fd| pidfd_getfd(&process, fd, PidfdGetfdFlags::empty()).ok())
        .map(socket2::Socket::from);
    sockets
        .find(|socket| {
            socket
                .peer_addr()
                .is_ok_and(|peer| peer.as_socket() == Some(client.local))
        })
        .unwrap()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn accepted_sockets_get_nodelay_and_keepalive() {
    let None = in_child("") else { return };
    let changed = echo_server(Credentials::xds_or_plaintext())
        .tcp_nodelay(false)
        .tcp_keepalive(Some(9 * SECOND));
    for (setup, expected) in [
        (Setup::default(), (true, Some(15 * SECOND))),
        (
            Setup {
                listener: XdsListener::builder().tcp_keepalive(None),
                ..Setup::default()
            },
            (true, None),
        ),
        (
            Setup {
                server: echo_server(Credentials::xds_or_plaintext()).tcp_keepalive(None),
                ..Setup::default()
            },
            (true, None),
        ),
        (
            Setup {
                listener: XdsListener::builder().tcp_keepalive(7 * SECOND),
                ..Setup::default()
            },
            (true, Some(7 * SECOND)),
        ),
        (
            Setup {
                server: changed,
                ..Setup::default()
            },
            (false, Some(9 * SECOND)),
        ),
    ] {
        let rig = setup.start().await;
        rig.apply_chain(ChainSpec::new("a")).await;
        assert_eq!(socket_options(&rig.connect().await), expected);
    }

    let server =
        echo_server(Credentials::xds_or_plaintext()).tcp_keepalive_interval(Some(3 * SECOND));
    let setup = Setup {
        server: server.tcp_keepalive_retries(Some(4)),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply_chain(ChainSpec::new("a")).await;
    let socket = servers_end(&rig.connect().await);
    assert_eq!(socket.tcp_keepalive_interval().unwrap(), 3 * SECOND);
    assert_eq!(socket.tcp_keepalive_retries().unwrap(), 4);
}

#[tokio::test]
async fn optional_service_is_served_only_if_there_is_one() {
    for (service, code) in [
        (Some(EchoServer::default()), Code::Ok),
        (None, Code::Unimplemented),
    ] {
        let server =
            XdsServer::builder(Credentials::xds_or_plaintext()).add_optional_service(service);
        let setup = Setup {
            server,
            ..Setup::default()
        };
        let rig = setup.start().await;
        rig.apply_chain(ChainSpec::new("a")).await;
        assert_eq!(rig.dial().code(&Call::unary()).await, Some(code));
    }
}

#[tokio::test]
async fn rbac_runs_before_the_users_layers_and_unclaimed_paths_go_to_added_routes() {
    let xds = MemoryClient::default();
    let logs = Logs::capture();
    let listener = XdsListener::new(bind("127.0.0.1:0"), xds.clone()).unwrap();
    let address = listener.local_addr();
    let handle = listener.handle();
    let log = tower::util::MapRequestLayer::new(|request: Request<Body>| {
        tracing::info!("the layer saw {}", request.uri().path());
        request
    });
    let server = XdsServer::builder(Credentials::xds_or_plaintext())
        .layer(log)
        .trace_fn(|_| tracing::info_span!("my_span"));
    let routes = tonic::service::Routes::new(EchoServer::default());
    tokio::spawn(server.add_routes(routes).serve(listener));

    let only_unary = RbacSpec::allow().policy("p", PolicySpec::any().path(UNARY));
    let chain = ChainSpec::new("a").rbac("authz", only_unary);
    let version = xds.set(ListenerSpec::new(address).chain(chain)).unwrap();
    handle.active(&version).await.unwrap();

    assert_eq!(
        Dial::to(address).code(&Call::streaming()).await,
        Some(Code::PermissionDenied)
    );
    assert_eq!(Dial::to(address).code(&Call::unary()).await, Some(Code::Ok));
    assert_eq!(logs.count("the layer saw"), 1);
    assert_eq!(logs.count("my_span"), 1);
}

#[tokio::test]
async fn option_that_http2_forbids_fails_at_the_start() {
    let setup = Setup {
        server: echo_server(Credentials::xds_only()).max_frame_size(1),
        ..Setup::default()
    };
    let rig = setup.start().await;
    let error = rig.task.await.unwrap().unwrap_err();
    assert_has(error, &["max_frame_size is 1"]);
}

#[tokio::test]
async fn panic_while_accepting_reaches_the_caller_and_closes_the_socket() {
    struct Unique;
    impl Clone for Unique {
        fn clone(&self) -> Self {
            panic!("there is only one");
        }
    }

    let xds = MemoryClient::default();
    let unique = Unique;
    let listener = XdsListener::new(bind("127.0.0.1:0"), xds.clone()).unwrap();
    let address = listener.local_addr();
    let spec = ListenerSpec::new(address).chain(ChainSpec::new("a"));
    let version = xds.set(spec).unwrap();
    listener.handle().active(&version).await.unwrap();

    let service = tower::service_fn(move |_| {
        // Captured, so that cloning the service panics.
        let _ = &unique;
        let response = http::Response::new(tonic::body::Body::empty());
        std::future::ready(Ok::<_, std::convert::Infallible>(response))
    });
    let server = XdsServer::builder(Credentials::xds_or_plaintext());
    let serving = tokio::spawn(server.serve_service(listener, service, std::future::pending()));

    assert!(Dial::to(address).is_refused().await);
    assert_eq!(
        serving.await.unwrap_err().into_panic().downcast_ref(),
        Some(&"there is only one")
    );
    until(async || Dial::to(address).tcp().await.is_err()).await;
}

#[tokio::test]
async fn add_service_takes_an_intercepted_service() {
    let guard = |request: tonic::Request<()>| {
        if request.metadata().contains_key("x-pass") {
            Ok(request)
        } else {
            Err(tonic::Status::unauthenticated("no pass"))
        }
    };
    let service =
        tonic::service::interceptor::InterceptedService::new(EchoServer(describe_or_echo), guard);
    let setup = Setup {
        server: bare_server().add_optional_service(Some(service)),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply_chain(ChainSpec::new("a")).await;

    assert_eq!(
        rig.dial().code(&Call::unary()).await,
        Some(Code::Unauthenticated)
    );
    assert_eq!(
        rig.dial().code(&Call::unary().header("x-pass", "1")).await,
        Some(Code::Ok)
    );
}
