//! The first bytes of a connection, which the server batches in both directions.

use std::convert::Infallible;
use std::io::Write;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::net::TcpStream;
use tonic::body::Body;
use tower::ServiceExt;
use xds_listener::testing::*;
use xds_listener::*;

use crate::echo::UNARY;
use crate::support::frames::*;
use crate::support::*;

/// The server runs on this thread, so all of `bytes` arrive before it accepts.
fn open_with(address: std::net::SocketAddr, bytes: &[&[u8]]) -> (Frames, std::net::TcpStream) {
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    stream.write_all(&bytes.concat()).unwrap();
    stream.set_nonblocking(true).unwrap();
    let async_stream = TcpStream::from_std(stream.try_clone().unwrap()).unwrap();
    (Frames(async_stream), stream)
}

fn request(is_complete: bool) -> Vec<u8> {
    [
        headers(1, UNARY, &[(":authority", "a")]),
        frame(DATA, is_complete.into(), 1, &[0; 5]),
    ]
    .concat()
}

async fn serving() -> Rig {
    let rig = Rig::start().await;
    rig.apply_chain(ChainSpec::new("a")).await;
    rig
}

#[tokio::test]
async fn request_that_comes_with_the_preface_is_answered_along_with_the_settings() {
    let xds = MemoryClient::default();
    let (sockets, socket) = mpsc::channel();
    let (seen, had_arrived) = mpsc::channel();
    let listener = XdsListener::new(bind("127.0.0.1:0"), xds.clone()).unwrap();
    let address = listener.local_addr();
    let socket = Arc::new(parking_lot::Mutex::new(socket));
    let spec = ListenerSpec::new(address).chain(ChainSpec::new("a"));
    let version = xds.set(spec).unwrap();
    listener.handle().active(&version).await.unwrap();

    let service =
        crate::echo::EchoServer::default().map_request(move |request: http::Request<Body>| {
            let client: std::net::TcpStream = socket.lock().recv().unwrap();
            seen.send(client.peek(&mut [0]).is_ok()).unwrap();
            request
        });
    let server = XdsServer::builder(Credentials::xds_or_plaintext());
    tokio::spawn(server.serve_service(listener, service, std::future::pending()));

    let (mut client, copy) = open_with(address, &[PREFACE, &request(true)]);
    sockets.send(copy).unwrap();
    assert_eq!(client.next().await.unwrap().kind, SETTINGS);
    assert!(client.is_served(1).await);
    assert_eq!(had_arrived.try_recv(), Ok(false));
}

#[tokio::test]
async fn settings_never_wait_for_the_client_or_for_a_handler() {
    let rig = serving().await;
    let whole = [PREFACE, &request(true)].concat();
    for sent in 0..whole.len() {
        let (mut client, _) = open_with(rig.address, &[&whole[..sent]]);
        assert_eq!(
            client.next().await.unwrap().kind,
            SETTINGS,
            "after {sent} bytes"
        );
        client.send(&whole[sent..]).await;
        assert!(client.is_served(1).await, "after {sent} bytes");
    }

    let (mut client, _) = open_with(rig.address, &[PREFACE, &request(false)]);
    client.next_of(SETTINGS).await.unwrap();
    assert_eq!(client.next_of(SETTINGS).await.unwrap().flags, END_OR_ACK);
}

#[tokio::test]
async fn long_opening_is_answered_whole_and_in_order() {
    let rig = serving().await;
    let pings: Vec<_> = (0..2000u64)
        .flat_map(|number| frame(PING, 0, 0, &number.to_be_bytes()))
        .collect();
    let (mut client, _) = open_with(rig.address, &[PREFACE, &pings, &request(true)]);
    assert_eq!(client.next().await.unwrap().kind, SETTINGS);
    for number in 0..2000 {
        assert_eq!(client.next_of(PING).await.unwrap().word(4), number);
    }
    assert!(client.is_served(1).await);
}

#[tokio::test]
async fn protocol_error_in_the_opening_is_reported_before_the_close() {
    const PROTOCOL_ERROR: u32 = 1;
    let rig = serving().await;
    let (mut client, _) = open_with(rig.address, &[PREFACE, &frame(DATA, 0, 0, b"on stream 0")]);
    assert_eq!(client.next().await.unwrap().kind, SETTINGS);
    assert_eq!(
        client.next_of(GOAWAY).await.unwrap().word(4),
        PROTOCOL_ERROR
    );
    client.closed().await;
}

/// Counts the pieces that are taken from it. Each is more than the sockets can hold.
struct Endless(Arc<AtomicUsize>);

impl http_body::Body for Endless {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<http_body::Frame<Bytes>, Infallible>>> {
        self.0.fetch_add(1, Ordering::SeqCst);
        Poll::Ready(Some(Ok(http_body::Frame::data(vec![0; 1 << 20].into()))))
    }
}

#[tokio::test]
async fn client_that_never_reads_holds_back_a_response_that_began_in_the_opening() {
    let xds = MemoryClient::default();
    let socket = bind("127.0.0.1:0");
    let taken = Arc::<AtomicUsize>::default();
    socket2::SockRef::from(&socket)
        .set_send_buffer_size(4096)
        .unwrap();
    let listener = XdsListener::new(socket, xds.clone()).unwrap();
    let address = listener.local_addr();
    let counter = taken.clone();
    let spec = ListenerSpec::new(address).chain(ChainSpec::new("a"));
    let version = xds.set(spec).unwrap();
    listener.handle().active(&version).await.unwrap();

    let reply = move |_| {
        let response = http::Response::new(Endless(counter.clone()));
        std::future::ready(Ok::<_, Infallible>(response))
    };
    let server = XdsServer::builder(Credentials::xds_or_plaintext());
    tokio::spawn(server.serve_service(listener, tower::service_fn(reply), std::future::pending()));

    // The largest frames, and windows of 32 MiB.
    let settings = frame(SETTINGS, 0, 0, b"\0\x05\0\xff\xff\xff\0\x04\x02\0\0\0");
    let window = frame(WINDOW_UPDATE, 0, 0, b"\x02\0\0\0");
    let (mut client, _) = open_with(address, &[PREFACE, &settings, &window, &request(true)]);
    for _ in 0..100 {
        client.send(&frame(PING, 0, 0, &[0; 8])).await;
        tokio::task::yield_now().await;
    }

    assert!((1..5).contains(&taken.load(Ordering::SeqCst)), "{taken:?}");
    assert_eq!(client.next().await.unwrap().kind, SETTINGS);
    assert!(client.is_served(1).await);
}
