//! A fake control plane that speaks real ADS on loopback.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server as ads;
use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::task::JoinSet;
use tokio_stream::wrappers::{TcpListenerStream, UnixListenerStream};
use tokio_stream::{Stream, StreamExt};
use tonic::transport::server::Connected;

use super::ads_service::{Service, State};
use crate::bootstrap::Bootstrap;
use crate::client::ads::AdsClient;
use crate::resource::Resource;

/// A state-of-the-world ADS server that records every request. Dropping it ends its streams.
///
/// ```
/// use xds_listener::XdsListener;
/// use xds_listener::testing::{ChainSpec, ControlPlane, ListenerSpec};
///
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let plane = ControlPlane::start().await?;
/// let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
/// let listener = XdsListener::new(socket, plane.client())?;
///
/// let spec = ListenerSpec::new(listener.local_addr()).chain(ChainSpec::new("everyone"));
/// let version = plane.set(spec);
/// assert_eq!(plane.reply(&version).await, Ok(()));
/// # Ok(()) }
/// ```
///
/// It sends each client the resources that it names, and stays silent until it has one of them.
#[derive(Debug)]
pub struct ControlPlane {
    server_uri: String,
    state: Arc<State>,
    _server: JoinSet<()>,
}

/// A `DiscoveryRequest` that a [`ControlPlane`] received.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdsRequest {
    /// Which stream it came on, counting from 1.
    pub stream: usize,
    /// The type of the resources that it is about.
    pub type_url: String,
    /// The names that it subscribes to.
    pub names: Vec<String>,
    /// The last version that the client accepted.
    pub version: String,
    /// The version of the response that it answers, or empty.
    pub answers: String,
    /// For a NACK, the reason.
    pub error: Option<String>,
    /// The node's id, if it has a node.
    pub node_id: Option<String>,
    /// The node's metadata, as JSON.
    pub node_metadata: Option<String>,
    /// The stream's `authorization` header.
    pub authorization: Option<String>,
}

impl ControlPlane {
    /// Starts on a free port of 127.0.0.1.
    pub async fn start() -> io::Result<Self> {
        let socket = TcpListener::bind("127.0.0.1:0").await?;
        let uri = socket.local_addr()?.to_string();
        Ok(Self::serve(uri, without_delay(socket)))
    }

    /// Starts on a free port of 127.0.0.1, with TLS. [`bootstrap_json`](Self::bootstrap_json) does
    /// not know the client's files, so write the bootstrap around [`server_uri`](Self::server_uri).
    pub async fn start_tls(config: rustls::ServerConfig) -> io::Result<Self> {
        let socket = TcpListener::bind("127.0.0.1:0").await?;
        let uri = socket.local_addr()?.to_string();
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let secured = without_delay(socket).then(move |stream| {
            let tls = tls.clone();
            async move { tls.accept(stream?).await }
        });
        Ok(Self::serve(uri, secured))
    }

    /// Starts on a Unix socket, as Istio's agent does.
    pub async fn start_unix(path: impl AsRef<Path>) -> io::Result<Self> {
        let socket = UnixListener::bind(&path)?;
        let uri = format!("unix:{}", path.as_ref().display());
        Ok(Self::serve(uri, UnixListenerStream::new(socket)))
    }

    fn serve<I>(
        server_uri: String,
        incoming: impl Stream<Item = io::Result<I>> + Send + 'static,
    ) -> Self
    where
        I: AsyncRead + AsyncWrite + Connected + Unpin + Send + 'static,
    {
        let state = Arc::<State>::default();
        let service = ads::AggregatedDiscoveryServiceServer::new(Service(state.clone()));
        // A `JoinSet` aborts its task when it is dropped.
        let mut server = JoinSet::new();
        server.spawn(async {
            let _ = tonic::transport::Server::builder()
                .serve_with_incoming(service, incoming)
                .await;
        });
        Self {
            server_uri,
            state,
            _server: server,
        }
    }

    /// Its address, as a bootstrap gives it.
    pub fn server_uri(&self) -> &str {
        &self.server_uri
    }

    /// A bootstrap that points here, for the node `test-node`, with no certificate provider.
    pub fn bootstrap_json(&self) -> String {
        let server = json!({
            "server_uri": self.server_uri,
            "channel_creds": [{"type": "insecure"}],
        });
        let bootstrap = json!({
            "xds_servers": [server],
            "node": {"id": "test-node"},
            "server_listener_resource_name_template": super::TEMPLATE,
        });
        bootstrap.to_string()
    }

    /// [`bootstrap_json`](Self::bootstrap_json), parsed.
    pub fn bootstrap(&self) -> Bootstrap {
        Bootstrap::from_json(&self.bootstrap_json()).expect("the bootstrap is well formed")
    }

    /// A new client of this control plane, with gRPC's defaults whatever the environment says.
    pub fn client(&self) -> AdsClient {
        AdsClient::builder(self.bootstrap())
            .keep_deleted_resources(false)
            .build()
            .expect("plaintext needs nothing")
    }

    /// Adds or replaces a resource, and gives the new version of its type.
    pub fn set(&self, resource: impl Into<Resource>) -> String {
        let resource = resource.into();
        self.edit(resource.type_url(), |all| {
            all.insert(resource.name().into(), resource.clone());
        })
    }

    /// Deletes a resource, and gives the new version of its type.
    pub fn remove(&self, resource: impl Into<Resource>) -> String {
        let resource = resource.into();
        self.edit(resource.type_url(), |all| {
            all.remove(resource.name());
        })
    }

    fn edit(&self, type_url: &str, edit: impl FnOnce(&mut BTreeMap<String, Resource>)) -> String {
        let mut version = 0;
        self.state.content.send_modify(|content| {
            content.last_version += 1;
            version = content.last_version;
            let of_type = content.types.entry(type_url.into()).or_default();
            of_type.version = version;
            edit(&mut of_type.by_name);
        });
        version.to_string()
    }

    /// Waits for the first answer to a version: `Ok` for an ACK, the reason for a NACK.
    /// A version that is replaced before it is sent never gets one.
    pub async fn reply(&self, version: &str) -> Result<(), String> {
        let answer = self
            .wait_for_request(|request| request.answers == version)
            .await;
        match answer.error {
            None => Ok(()),
            Some(reason) => Err(reason),
        }
    }

    /// Waits for a request that passes `test`. One that came earlier counts.
    pub async fn wait_for_request(&self, test: impl Fn(&AdsRequest) -> bool) -> AdsRequest {
        let mut requests = self.state.requests.subscribe();
        loop {
            if let Some(found) = requests
                .borrow_and_update()
                .iter()
                .find(|request| test(request))
            {
                return found.clone();
            }
            // `self` holds the sender, so this cannot fail.
            let _ = requests.changed().await;
        }
    }

    /// Every request so far, in order.
    pub fn requests(&self) -> Vec<AdsRequest> {
        self.state.requests.borrow().clone()
    }

    /// How many streams have been opened, refused ones included.
    pub fn streams_opened(&self) -> usize {
        self.state.content.borrow().streams_opened
    }

    /// Ends the open streams with `UNAVAILABLE`, as a restart would.
    pub fn end_streams(&self) {
        self.state
            .content
            .send_modify(|content| content.restarts += 1);
    }

    /// While it is down, every stream ends at once with `UNAVAILABLE`.
    pub fn set_down(&self, is_down: bool) {
        self.state
            .content
            .send_modify(|content| content.is_down = is_down);
    }

    /// Answers each NACK with the same response at once, as go-control-plane does. Default: off.
    pub fn resend_after_nack(&self, enabled: bool) {
        self.state
            .content
            .send_modify(|content| content.resends_after_nack = enabled);
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        // The streams run in tasks of their own, which aborting the server does not end.
        self.set_down(true);
    }
}

fn without_delay(socket: TcpListener) -> impl Stream<Item = io::Result<TcpStream>> {
    TcpListenerStream::new(socket).map(|accepted| -> io::Result<TcpStream> {
        let stream = accepted?;
        stream.set_nodelay(true)?;
        Ok(stream)
    })
}
