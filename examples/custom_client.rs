//! An `XdsClient` of your own, and the listener alone with a protocol that is not gRPC.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use xds_listener::testing::{ChainSpec, ListenerSpec};
use xds_listener::{
    Error, ErrorKind, Listener, Resource, RouteConfiguration, Validator, Watch, WatchSender,
    XdsClient, XdsListener,
};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = PushClient::default();
    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let mut listener = XdsListener::new(socket, client.clone())?;
    let address = listener.local_addr();

    // The builders stand in for the application's own source of encoded Listeners.
    let chain = ChainSpec::new("loopback").source("127.0.0.0/8");
    let resource = Resource::from(ListenerSpec::new(address).chain(chain));
    client.push("1", resource.bytes());
    let status = listener.handle().active("1").await?;
    println!("{status}");

    let mut caller = TcpStream::connect(address).await?;
    let mut connection = listener.accept().await?;
    let greeting = format!("hello from chain {:?}", connection.info().chain_name());
    connection.write_all(greeting.as_bytes()).await?;
    // The caller reads until the connection closes.
    drop(connection);

    let mut heard = String::new();
    caller.read_to_string(&mut heard).await?;
    println!("{heard}");
    Ok(())
}

/// Serves one Listener, from wherever the application finds its bytes.
#[derive(Clone, Default)]
struct PushClient {
    validator: Validator,
    listener: WatchSender<Listener>,
}

impl PushClient {
    /// An invalid update leaves the last good Listener in use.
    fn push(&self, version: &str, bytes: &[u8]) {
        match self.validator.listener(bytes) {
            Ok(listener) => self.listener.send(listener.with_version(version)),
            Err(error) => self.listener.warn(error),
        }
    }
}

impl XdsClient for PushClient {
    fn listener_name(&self, _bound: SocketAddr) -> Result<String, Error> {
        Ok("the-listener".into())
    }

    fn watch_listener(&self, _name: &str) -> Watch<Listener> {
        self.listener.subscribe()
    }

    fn watch_routes(&self, _name: &str) -> Watch<RouteConfiguration> {
        Watch::failed(Error::new(
            ErrorKind::NotFound,
            "this client has inline routes only",
        ))
    }
}
