//! A control plane, a server and a client in one process, and a tour of the server's life.

#[path = "support/echo.rs"]
mod echo;

use std::net::SocketAddr;

use echo::{EchoServer, EchoStream, Message};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;
use tonic::Request;
use tonic::transport::{Channel, Endpoint};
use xds_listener::testing::{ChainSpec, ControlPlane, ListenerSpec};
use xds_listener::{ConnectionInfo, Credentials, Mode, XdsListener, XdsServer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let plane = ControlPlane::start().await?;
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let listener = XdsListener::new(socket, plane.client())?;
    // The server takes the listener. The handle is how the rest of the program watches it.
    let handle = listener.handle();
    let address = listener.local_addr();

    let (stop, stopped) = oneshot::channel::<()>();
    let shutdown = async {
        let _ = stopped.await;
    };
    let serving = XdsServer::builder(Credentials::xds_or_plaintext())
        .add_service(EchoServer(name_the_chain))
        .serve_with_shutdown(listener, shutdown);
    let server = tokio::spawn(serving);

    println!("1. The control plane has no Listener yet.");
    println!("   {}", handle.status());
    println!("   call: {}", call(address).await);

    println!("2. It sends one.");
    let version = plane.set(ListenerSpec::new(address).chain(ChainSpec::new("everyone")));
    // An update takes a moment to arrive, so wait until the server uses this version.
    let status = handle.active(&version).await?;
    println!("   {status}");
    println!("   call: {}", call(address).await);

    println!("3. It adds a chain for one source port.");
    // The caller binds before it connects, so that the chain can name its port.
    let caller = TcpSocket::new_v4()?;
    caller.bind("127.0.0.1:0".parse()?)?;
    let port = caller.local_addr()?.port();
    let two_chains = ListenerSpec::new(address)
        .chain(ChainSpec::new("everyone"))
        .chain(ChainSpec::new("one-port").source_port(port));
    let version = plane.set(two_chains.clone());
    handle.active(&version).await?;
    let reply = call_from(caller, address).await;
    println!("   call from port {port}: {reply}");
    println!("   call from another port: {}", call(address).await);

    println!("4. It sends a Listener with two chains for the same connections.");
    let version = plane.set(two_chains.chain(ChainSpec::new("everyone-again")));
    let Err(reason) = plane.reply(&version).await else {
        return Err("the Listener was accepted".into());
    };
    println!("   NACK: {reason}");
    // The last good Listener stays in use.
    println!("   call: {}", call(address).await);

    println!("5. It replaces the chain while a stream is in flight.");
    let mut stream = EchoStream::open(&connect(address).await?).await?;
    let version = plane.set(ListenerSpec::new(address).chain(ChainSpec::new("newcomers")));
    handle.active(&version).await?;
    let draining = handle.stats().connections.draining;
    println!("   draining connections: {draining}");
    println!("   the stream: {}", stream.echo("still running").await?);
    println!("   call: {}", call(address).await);
    stream.finish().await?;

    println!("6. It deletes the Listener.");
    plane.remove(ListenerSpec::new(address));
    let status = handle
        .wait_for(|status| status.mode() == Mode::NotServing)
        .await?;
    println!("   {status}");
    println!("   call: {}", call(address).await);

    println!("7. It sends it again.");
    let version = plane.set(ListenerSpec::new(address).chain(ChainSpec::new("back")));
    let status = handle.active(&version).await?;
    println!("   {status}");
    println!("   call: {}", call(address).await);

    // Dropping the sender completes `shutdown`.
    drop(stop);
    server.await??;
    println!("8. {}", handle.status());
    Ok(())
}

/// The server's handler.
fn name_the_chain(request: Request<Message>) -> Message {
    let info = request.extensions().get::<ConnectionInfo>();
    let chain = info.map(ConnectionInfo::chain_name).unwrap_or_default();
    Message {
        message: format!("served by chain {chain:?}"),
    }
}

/// Makes one call on a new connection, because a chain is chosen when a connection is accepted.
async fn call(address: SocketAddr) -> String {
    match connect(address).await {
        Ok(channel) => call_on(channel).await,
        Err(error) => format!("failed ({error})"),
    }
}

/// Like [`call`], from a socket that is already bound.
async fn call_from(socket: TcpSocket, address: SocketAddr) -> String {
    match connect_from(socket, address).await {
        Ok(channel) => call_on(channel).await,
        Err(error) => format!("failed ({error})"),
    }
}

async fn call_on(channel: Channel) -> String {
    match echo::unary(&channel, Request::new("".into())).await {
        Ok(reply) => reply,
        Err(status) => format!("failed ({})", status.message()),
    }
}

async fn connect(address: SocketAddr) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?;
    Ok(endpoint.connect().await?)
}

async fn connect_from(socket: TcpSocket, address: SocketAddr) -> Result<Channel> {
    let stream = socket.connect(address).await?;
    // tonic calls its connector again to reconnect, but there is only this one stream to give.
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or("the connection is gone"))
    });
    let endpoint = Endpoint::from_static("http://localhost");
    Ok(endpoint.connect_with_connector(connector).await?)
}
