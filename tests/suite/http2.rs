//! What one connection must bear without losing an RPC, and what ends an RPC.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::sync::Notify;
use tonic::Code;
use tonic::body::Body;
use tower::ServiceExt;
use xds_listener::testing::*;
use xds_listener::*;

use crate::echo::{EchoServer, STREAMING, UNARY};
use crate::support::client::LOST;
use crate::support::frames::*;
use crate::support::json::chain;
use crate::support::*;

const HOST: &[(&str, &str)] = &[(":authority", "echo.test")];
const WINDOW: usize = 1 << 20;
const CANCEL: [u8; 4] = [0, 0, 0, 8];

async fn serving(server: XdsServer) -> Rig {
    let setup = Setup {
        server,
        ..Setup::default()
    };
    let rig = setup.start().await;
    let policy = RbacSpec::deny().policy("p", PolicySpec::any().path("/denied"));
    rig.apply_chain(ChainSpec::new("a").rbac("authz", policy))
        .await;
    rig
}

fn echo() -> XdsServer {
    echo_server(Credentials::xds_or_plaintext())
}

async fn assert_still_serves(client: &mut Frames, stream: u32) {
    client.start(stream, UNARY, HOST, true).await;
    assert!(promptly(client.is_served(stream)).await);
}

/// Echoes, except that `/busy` reads nothing until it is told to, and then answers with the length.
async fn with_busy_handlers(go_on: Arc<Notify>) -> Served {
    let service = tower::service_fn(move |request: Request<Body>| {
        let go_on = go_on.clone();
        async move {
            if request.uri().path() != "/busy" {
                return EchoServer::default().oneshot(request).await;
            }
            go_on.notified().await;
            let body = request.into_body().collect().await.unwrap();
            let length = body.to_bytes().len();
            Ok::<_, Infallible>(Response::new(Body::new(length.to_string())))
        }
    });
    let serve = |listener| bare_server().serve_service(listener, service, std::future::pending());
    serve_chain(XdsListener::builder(), chain(json!({})), serve).await
}

#[tokio::test]
async fn sixteen_unread_streams_hold_up_no_other() {
    let served = with_busy_handlers(Arc::default()).await;
    let client = served.connect().await;
    let nearly_a_window = "x".repeat(WINDOW - 100);
    let mut unread = Vec::new();
    for _ in 0..16 {
        let mut stream = client.open(&Call::to("/busy")).await.unwrap();
        stream.send(&nearly_a_window, false);
        unread.push(stream);
    }

    let reply = promptly(client.ask(&nearly_a_window)).await;
    assert_eq!(reply.len(), WINDOW - 100);
}

#[tokio::test]
async fn windows_full_of_tiny_messages_wait_for_their_handlers() {
    // More frames in all than h2 would keep for the connection.
    const FRAMES_EACH: usize = 200_000;
    let go_on = Arc::new(Notify::new());
    let mut client = Frames::connect(&with_busy_handlers(go_on.clone()).await.dial).await;
    client.send(&frame(SETTINGS, END_OR_ACK, 0, &[])).await;

    for stream in [1, 3, 5] {
        client.send(&headers(stream, "/busy", HOST)).await;
        let messages = frame(DATA, 0, stream, &[0; 5]).repeat(FRAMES_EACH);
        client.send(&messages).await;
        client.send(&frame(DATA, END_OR_ACK, stream, &[])).await;
    }
    client.round_trip().await;

    // Each handler answers with the length that it read: `FRAMES_EACH` times five bytes.
    go_on.notify_waiters();
    for _ in 0..3 {
        assert_eq!(client.next_of(DATA).await.unwrap().payload, b"1000000");
    }
}

#[tokio::test]
async fn messages_in_flight_to_refused_rpcs_do_not_add_up() {
    let rig = serving(echo()).await;
    let mut client = Frames::connect(&rig.dial()).await;
    // A frame that h2 discards itself is charged for good, and these would exceed its budget.
    for (stream, path) in [(1, "/denied"), (3, "/no.Such/Method"), (5, "/denied")] {
        client.send(&headers(stream, path, HOST)).await;
        assert!(!client.is_served(stream).await);
        let sent_before_it_knew = frame(DATA, 0, stream, &[0]).repeat(10_000);
        let cancel = frame(RST_STREAM, 0, stream, &CANCEL);
        client.send(&[sent_before_it_knew, cancel].concat()).await;
        let replies = client.round_trip().await;
        assert!(replies.iter().all(|frame| frame.kind != RST_STREAM));
    }
    assert_still_serves(&mut client, 7).await;

    client.send(&headers(9, "/denied", HOST)).await;
    let reset = promptly(client.next_of(RST_STREAM)).await.unwrap();
    assert_eq!(
        reset.stream, 9,
        "a client that never finishes is told to stop"
    );
    assert_eq!(reset.word(0), u32::from(h2::Reason::NO_ERROR));
}

#[tokio::test]
async fn cancellations_that_arrive_together_cost_nothing_up_to_the_limit() {
    let burst = |count: u32| -> Vec<u8> {
        let streams = (0..count).map(|n| 2 * n + 1);
        streams
            .flat_map(|id| [headers(id, UNARY, HOST), frame(RST_STREAM, 0, id, &CANCEL)].concat())
            .collect()
    };

    let rig = serving(echo()).await;
    let mut client = Frames::connect(&rig.dial()).await;
    client.send(&burst(4000)).await;
    assert_still_serves(&mut client, 8001).await;

    let rig = serving(echo().http2_max_pending_accept_reset_streams(Some(5))).await;
    let mut client = Frames::connect(&rig.dial()).await;
    client.send(&burst(30)).await;
    let goaway = promptly(client.next_of(GOAWAY)).await.unwrap();
    assert_eq!(goaway.word(4), u32::from(h2::Reason::ENHANCE_YOUR_CALM));
}

#[tokio::test]
async fn protocol_errors_close_the_connection_at_their_limit() {
    let rig = serving(echo().http2_max_local_error_reset_streams(Some(2))).await;
    let mut client = Frames::connect(&rig.dial()).await;
    // HTTP/2 forbids the `connection` header.
    for stream in [1, 3, 5] {
        let fields = [(":authority", "a"), ("connection", "close")];
        client.send(&headers(stream, UNARY, &fields)).await;
    }

    let goaway = promptly(client.next_of(GOAWAY)).await.unwrap();
    assert_eq!(goaway.word(4), u32::from(h2::Reason::ENHANCE_YOUR_CALM));
}

#[tokio::test]
async fn large_headers_and_a_panic_in_trace_fn_fail_only_their_own_rpc() {
    let trace = |request: &Request<()>| {
        assert!(!request.headers().contains_key("x-panic"), "as asked");
        tracing::Span::none()
    };
    let rig = serving(echo().trace_fn(trace)).await;
    let client = rig.connect().await;
    let mut bystander = client.stream(&Call::streaming()).await;

    for (bytes, code) in [
        (15_000, Code::Ok),
        (17_000, Code::ResourceExhausted),
        (200_000, Code::ResourceExhausted),
    ] {
        let call = Call::unary().header("x-large", "x".repeat(bytes));
        assert_eq!(client.code(&call).await, code);
    }

    let panicking = Call::unary().header("x-panic", "");
    assert_eq!(client.code(&panicking).await, LOST);
    assert_eq!(bystander.echo().await, Code::Ok);
}

#[tokio::test]
async fn deadline_ends_a_stream_that_has_begun_to_answer_whether_or_not_it_is_read() {
    let rig = serving(echo().timeout(SECOND * 30)).await;
    let timed = Call::streaming().header("grpc-timeout", "60S");
    let client = rig.connect().await;
    let mut stream = client.stream(&timed).await;
    let mut unread = Frames::connect(&rig.dial()).await;
    // SETTINGS_INITIAL_WINDOW_SIZE is one byte, so the answer cannot be sent whole.
    unread
        .send(&frame(SETTINGS, 0, 0, b"\0\x04\0\0\0\x01"))
        .await;
    unread
        .start(
            1,
            STREAMING,
            &[(":authority", "a"), ("grpc-timeout", "60S")],
            false,
        )
        .await;
    assert!(unread.is_served(1).await);

    skip(31 * SECOND).await;
    assert_eq!(
        stream.echo().await,
        Code::Ok,
        "the server's own timeout ends with the headers"
    );

    skip(30 * SECOND).await;
    let status = promptly(stream.receive()).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded);

    let reset = promptly(unread.next_of(RST_STREAM)).await.unwrap();
    assert_eq!(reset.payload, CANCEL);
}

#[tokio::test]
async fn rpc_that_is_already_late_reaches_no_handler() {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    let counting = EchoServer(|request| {
        HANDLED.fetch_add(1, Ordering::SeqCst);
        request.into_inner()
    });
    let rig = serving(bare_server().add_service(counting)).await;
    let client = rig.connect().await;

    for timeout in ["0S", "1n"] {
        let call = Call::unary().header("grpc-timeout", timeout);
        assert_eq!(client.code(&call).await, Code::DeadlineExceeded);
    }
    assert_eq!(HANDLED.load(Ordering::SeqCst), 0);
}

#[tokio::test]
async fn drain_leaves_the_socket_open_until_a_slow_reader_has_its_whole_response() {
    const BYTES: usize = 400_000;
    let reply = tower::service_fn(async |_: Request<Body>| {
        Ok::<_, Infallible>(Response::new("x".repeat(BYTES)))
    });
    let serve = |listener| bare_server().serve_service(listener, reply, std::future::pending());
    let served = serve_chain(XdsListener::builder(), chain(json!({})), serve).await;

    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 << 10).unwrap();
    let mut client = Frames(socket.connect(served.dial.to).await.unwrap());
    // 16 MiB for each stream, and as much more for the connection.
    let wide_windows = [
        frame(SETTINGS, 0, 0, b"\0\x04\x01\0\0\0"),
        frame(WINDOW_UPDATE, 0, 0, b"\x01\0\0\0"),
    ]
    .concat();
    client.send(&[PREFACE, &wide_windows].concat()).await;
    client.start(1, UNARY, HOST, true).await;
    client.next_of(HEADERS).await.unwrap();

    served.apply(chain(json!({"mergeSlashes": true}))).await;
    for _ in 0..3 {
        skip(6 * SECOND).await;
        // The server gets its turn to close the socket too soon.
        served.connect().await;
    }

    let mut received = 0;
    while let Some(data) = client.next_of(DATA).await {
        received += data.payload.len();
        client
            .send(&frame(WINDOW_UPDATE, 0, 0, &[0, 0, 0, 1]))
            .await;
    }
    assert_eq!(received, BYTES);

    drop(client);
    until(async || served.handle.stats().connections.open == 0).await;
}

#[tokio::test]
async fn adaptive_window_grows_when_a_round_trip_fills_it() {
    let rig = serving(echo().http2_adaptive_window(Some(true))).await;
    let mut client = Frames::connect(&rig.dial()).await;
    let settings_ack = frame(SETTINGS, END_OR_ACK, 0, &[]);
    let head = headers(1, "/denied", HOST);
    client.send(&[settings_ack, head].concat()).await;

    let piece = frame(DATA, 0, 1, &[0; 16_000]);
    client.send(&piece.repeat(2)).await;
    let ping = promptly(client.next_of(PING)).await.unwrap();
    for _ in 0..4 {
        client.send(&piece).await;
        client.round_trip().await;
    }
    client
        .send(&frame(PING, END_OR_ACK, 0, &ping.payload))
        .await;

    let settings = promptly(client.next_of(SETTINGS)).await.unwrap();
    assert_eq!(settings.payload[1], 4, "SETTINGS_INITIAL_WINDOW_SIZE");
    assert!(
        (128_000..130_000).contains(&settings.word(2)),
        "{settings:?}"
    );
}

#[tokio::test]
async fn keepalive_spares_a_client_that_answers() {
    let rig = serving(echo().http2_keepalive_interval(Some(60 * SECOND))).await;
    let mut client = Frames::connect(&rig.dial()).await;
    for _ in 0..3 {
        client.round_trip().await;
        skip(61 * SECOND).await;
        let ping = promptly(client.next_of(PING)).await.unwrap();
        skip(15 * SECOND).await;
        client
            .send(&frame(PING, END_OR_ACK, 0, &ping.payload))
            .await;
    }
    assert_still_serves(&mut client, 1).await;
}
