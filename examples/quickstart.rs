//! A control plane, a server and a client in one process, and a tour of the server's life.

#[path = "support/echo.rs"]
mod echo;

use std::net::SocketAddr;

use echo::{EchoServer, EchoStream, Message};
use tokio::net::{TcpListener, TcpSocket};
use tonic::Request;
use tonic::transport::{Channel, Endpoint};
use xds_listener::testing::{ChainSpec, ControlPlane, ListenerSpec};
use xds_listener::{ConnectionInfo, Credentials, Mode, XdsListener, XdsServer};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let plane = ControlPlane::start().await?;
    let listener = XdsListener::new(TcpListener::bind("127.0.0.1:0").await?, plane.client())?;
    let (handle, address) = (listener.handle(), listener.local_addr());
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server =
        XdsServer::builder(Credentials::xds_or_plaintext()).add_service(EchoServer(name_the_chain));
    let server = tokio::spawn(server.serve_with_shutdown(listener, async { _ = stopped.await }));
    let spec = ListenerSpec::new(address);

    println!("1. The control plane has no Listener yet.");
    println!("   {}", handle.status());
    println!("   call: {}", call(connect(address).await).await);

    println!("2. It sends one.");
    let version = plane.set(spec.clone().chain(ChainSpec::new("everyone")));
    println!("   {}", handle.active(&version).await?);
    println!("   call: {}", call(connect(address).await).await);

    println!("3. It adds a chain for one source port.");
    let socket = TcpSocket::new_v4()?;
    socket.bind("127.0.0.1:0".parse()?)?;
    let port = socket.local_addr()?.port();
    let two_chains = spec
        .clone()
        .chain(ChainSpec::new("everyone"))
        .chain(ChainSpec::new("one-port").source_port(port));
    handle.active(&plane.set(two_chains.clone())).await?;
    println!(
        "   call from port {port}: {}",
        call(connect_from(socket, address).await).await
    );
    println!(
        "   call from another port: {}",
        call(connect(address).await).await
    );

    println!("4. It sends a Listener with two chains for the same connections.");
    let version = plane.set(two_chains.chain(ChainSpec::new("everyone-again")));
    println!(
        "   NACK: {}",
        plane
            .reply(&version)
            .await
            .err()
            .ok_or("the Listener was accepted")?
    );
    println!("   call: {}", call(connect(address).await).await);

    println!("5. It replaces the chain while a stream is in flight.");
    let mut stream = EchoStream::open(&connect(address).await?).await?;
    handle
        .active(&plane.set(spec.clone().chain(ChainSpec::new("newcomers"))))
        .await?;
    println!(
        "   draining connections: {}",
        handle.stats().connections.draining
    );
    println!("   the stream: {}", stream.echo("still running").await?);
    println!("   call: {}", call(connect(address).await).await);
    stream.finish().await?;

    println!("6. It deletes the Listener.");
    plane.remove(spec.clone());
    println!(
        "   {}",
        handle
            .wait_for(|status| status.mode() == Mode::NotServing)
            .await?
    );
    println!("   call: {}", call(connect(address).await).await);

    println!("7. It sends it again.");
    println!(
        "   {}",
        handle
            .active(&plane.set(spec.chain(ChainSpec::new("back"))))
            .await?
    );
    println!("   call: {}", call(connect(address).await).await);

    drop(stop);
    server.await??;
    println!("8. {}", handle.status());
    Ok(())
}

fn name_the_chain(request: Request<Message>) -> Message {
    let chain = request
        .extensions()
        .get::<ConnectionInfo>()
        .map(ConnectionInfo::chain_name);
    Message {
        message: format!("served by chain {:?}", chain.unwrap_or_default()),
    }
}

async fn call(channel: Result<Channel>) -> String {
    let reply = async {
        Ok::<_, Box<dyn std::error::Error>>(echo::unary(&channel?, Request::new("".into())).await?)
    };
    reply.await.unwrap_or_else(|error| {
        format!(
            "failed ({})",
            error
                .downcast_ref()
                .map_or(&*error.to_string(), tonic::Status::message)
        )
    })
}

async fn connect(address: SocketAddr) -> Result<Channel> {
    Ok(Endpoint::from_shared(format!("http://{address}"))?
        .connect()
        .await?)
}

async fn connect_from(socket: TcpSocket, address: SocketAddr) -> Result<Channel> {
    let mut stream = Some(hyper_util::rt::TokioIo::new(socket.connect(address).await?));
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or("the connection is gone"))
    });
    Ok(Endpoint::from_static("http://localhost")
        .connect_with_connector(once)
        .await?)
}
