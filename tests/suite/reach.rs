//! Reaching the control plane: gRPC's naming, sick addresses, proxies, and the causes of failure.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use xds_listener::testing::*;
use xds_listener::*;

use crate::ads::{builder, push};
use crate::support::json::bootstrap;
use crate::support::*;

fn served_through(uri: &str) -> ListenerHandle {
    let client = builder(&bootstrap(uri, json!({}))).build().unwrap();
    let (_, handle) = serve(client, "127.0.0.1:0");
    handle
}

/// A server that sends `greeting` to each client, and then only listens.
fn sick_server(greeting: &'static [u8]) -> SocketAddr {
    let socket = bind("127.0.0.1:0");
    let address = socket.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = socket.accept().await {
            let _ = stream.write_all(greeting).await;
            tokio::spawn(async move { tokio::io::copy(&mut stream, &mut tokio::io::sink()).await });
        }
    });
    address
}

#[tokio::test]
async fn every_form_of_target_is_reached() {
    let plane = ControlPlane::start().await.unwrap();
    let address = plane.server_uri();
    for uri in [
        format!("ipv4:{address}"),
        format!("ipv4:{},{address}", free_address()),
        format!("ipv6:[::ffff:{}", address.replace(':', "]:")),
        format!("passthrough:///{address}"),
        format!("DNS:/{}", address.replace(':', "%3A")),
    ] {
        promptly(push(&plane, &served_through(&uri), "a")).await;
    }

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    for (socket, uri) in [
        (format!("{path}/a b"), format!("unix://{path}/a%20b")),
        (format!("\0{path}"), format!("unix-abstract:{path}")),
    ] {
        let plane = ControlPlane::start_unix(socket).await.unwrap();
        promptly(push(&plane, &served_through(&uri), "a")).await;
    }

    for (uri, cause) in [
        ("dns://127.0.0.1/xds.test", "names a DNS server"),
        ("ipv4:[::1]:1", "of that family"),
    ] {
        let text = bootstrap(uri, json!({})).to_string();
        let error = Bootstrap::from_json(&text).unwrap_err();
        assert_has(error, &[cause]);
    }
}

#[tokio::test]
async fn sick_address_hides_no_healthy_one() {
    let plane = ControlPlane::start().await.unwrap();
    let down = ControlPlane::start().await.unwrap();
    down.set_down(true);
    let half_settings = b"\0\0\x06\x04\0\0\0\0\0\0";
    let sick = [&b""[..], b"HTTP/1.1 400 Bad Request\r\n\r\n", half_settings]
        .map(|it| sick_server(it).to_string());

    for sick in sick.iter().map(String::as_str).chain([down.server_uri()]) {
        let uri = format!("ipv4:{sick},{}", plane.server_uri());
        promptly(push(&plane, &served_through(&uri), "a")).await;
    }
}

#[tokio::test]
async fn keepalive_gives_up_on_a_control_plane_that_has_gone_silent() {
    // The greeting is an empty SETTINGS frame.
    let uri = sick_server(b"\0\0\0\x04\0\0\0\0\0").to_string();
    let options = || builder(&bootstrap(&uri, json!({})));
    let brief = Duration::from_millis(50);
    let client = options().keepalive(brief, brief).build().unwrap();
    let (_, handle) = serve(client, "127.0.0.1:0");
    assert_has(promptly(not_serving(&handle)).await, &["no stream to"]);

    let error = options()
        .keepalive(Duration::ZERO, brief)
        .build()
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
}

#[tokio::test]
async fn https_proxy_is_used_but_not_for_loopback_or_no_proxy() {
    let variables = format!(
        "export HTTPS_PROXY=http://user:open-sesame@{} NO_PROXY=0.0.0.0",
        free_address()
    );
    if in_child(&variables).is_some() {
        return;
    }

    let logs = Logs::everything();
    let plane = ControlPlane::start().await.unwrap();
    let proxy_url = std::env::var("HTTPS_PROXY").unwrap();
    let proxy = bind(proxy_url.rsplit('@').next().unwrap());
    let (heads, mut heard) = mpsc::unbounded_channel();
    let upstream = plane.server_uri().to_owned();
    tokio::spawn(async move {
        loop {
            let mut client = BufReader::new(proxy.accept().await.unwrap().0);
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                client.read_line(&mut head).await.unwrap();
            }
            heads.send(head).unwrap();
            let mut server = TcpStream::connect(&upstream).await.unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });

    for direct in ["127.0.0.1", "localhost", "0.0.0.0"] {
        let uri = plane.server_uri().replace("127.0.0.1", direct);
        push(&plane, &served_through(&uri), "a").await;
    }
    assert!(heard.is_empty());

    push(&plane, &served_through("xds.test"), "a").await;
    assert_has(
        heard.recv().await.unwrap(),
        &[
            "CONNECT xds.test:443 HTTP/1.1",
            "Basic dXNlcjpvcGVuLXNlc2FtZQ==",
        ],
    );
    assert_eq!(logs.count("open-sesame"), 0);
}

#[tokio::test]
async fn xdstp_name_may_come_back_with_other_escapes() {
    const NAME: &str = "xdstp://mesh.test/envoy.config.listener.v3.Listener/a:b";
    let plane = ControlPlane::start().await.unwrap();
    let authorities = json!({"authorities": {"mesh.test": {}}});
    let options = builder(&bootstrap(plane.server_uri(), authorities));
    let client = options.listener_name(|_| NAME.into()).build().unwrap();
    let (address, handle) = serve(client, "127.0.0.1:0");

    let respelt = Resource::from(
        ListenerSpec::new(address)
            .name(&NAME.replace("a:b", "a%3Ab"))
            .chain(ChainSpec::new("a")),
    );
    // The control plane files it under the name that is asked for.
    let version = plane.set(Resource::new(
        Resource::LISTENER,
        NAME,
        respelt.bytes().into(),
    ));
    promptly(handle.active(&version)).await.unwrap();
}

#[tokio::test]
async fn log_names_a_missing_generator_and_clients_that_evict_each_other() {
    let logs = Logs::capture();
    let plane = ControlPlane::start().await.unwrap();
    let client = plane.client();
    let (address, handle) = serve(client.clone(), "127.0.0.1:0");
    let sidecar = Resource::from(ListenerSpec::new(address).name("virtualInbound"));
    let name = client.listener_name(address).unwrap();
    plane.set(Resource::new(
        Resource::LISTENER,
        name,
        sidecar.bytes().into(),
    ));
    promptly(logs.wait_for("GENERATOR")).await;

    for stream in 1..=4 {
        assert_eq!(logs.count("evict each other"), 0);
        push(&plane, &handle, &stream.to_string()).await;
        plane.end_streams();
        until(async || plane.streams_opened() > stream).await;
    }
    promptly(logs.wait_for("evict each other")).await;
}

#[tokio::test]
async fn refused_node_is_not_called_unreachable() {
    let logs = Logs::capture();
    let incoming = tonic::transport::server::TcpIncoming::from(bind("127.0.0.1:0"));
    let handle = served_through(&incoming.local_addr().unwrap().to_string());
    let refuse = |_| async {
        let status = tonic::Status::invalid_argument("no IP");
        Ok::<_, std::convert::Infallible>(status.into_http::<String>())
    };
    tokio::spawn(
        tonic::transport::Server::builder()
            .serve_with_incoming(tower::service_fn(refuse), incoming),
    );

    assert_has(
        not_serving(&handle).await,
        &["refused this node", "no IP", "the node's id"],
    );
    logs.wait_for("the control plane refuses this node").await;
    assert_eq!(logs.count("unreachable"), 0);
}

#[tokio::test]
async fn no_proxy_star_covers_addresses_too() {
    let variables = format!("export HTTPS_PROXY=http://{} NO_PROXY='*'", free_address());
    if in_child(&variables).is_some() {
        return;
    }
    let plane = ControlPlane::start().await.unwrap();
    // This reaches the local machine, but is no loopback address.
    let uri = plane.server_uri().replace("127.0.0.1", "0.0.0.0");
    promptly(push(&plane, &served_through(&uri), "a")).await;
}
