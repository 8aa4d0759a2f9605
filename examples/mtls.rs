//! mTLS and an authorization policy from the control plane, with throwaway certificates.

#[path = "support/echo.rs"]
mod echo;

use std::net::SocketAddr;

use echo::{EchoServer, Message};
use tokio::net::TcpListener;
use tonic::Request;
use tonic::transport::{self, ClientTlsConfig, Endpoint};
use xds_listener::testing::{
    Authority, Certificate, ChainSpec, ControlPlane, ListenerSpec, PolicySpec, RbacSpec,
};
use xds_listener::{AdsClient, ConnectionInfo, Credentials, Validator, XdsListener, XdsServer};

const FRONTEND: &str = "spiffe://cluster.local/ns/shop/sa/frontend";
const BATCH: &str = "spiffe://cluster.local/ns/shop/sa/batch";

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[tokio::main]
async fn main() -> Result<()> {
    let plane = ControlPlane::start().await?;
    let mesh = Authority::new();

    // On a real mesh the bootstrap names the certificate files, and `AdsClient::from_env` is all
    // it takes.
    let certificate = mesh.issue(&["localhost"]);
    let validator = Validator::builder().certificate_provider("default", certificate);
    let client = AdsClient::builder(plane.bootstrap())
        .validator(validator)
        .build()?;

    let socket = TcpListener::bind("127.0.0.1:0").await?;
    let listener = XdsListener::new(socket, client)?;
    let handle = listener.handle();
    let address = listener.local_addr();
    let server = XdsServer::builder(Credentials::xds_only()).add_service(EchoServer(greet));
    tokio::spawn(server.serve(listener));

    // The control plane sends no keys: it names the certificate provider that was added above.
    let rbac = RbacSpec::allow().policy("frontend-only", PolicySpec::any().principal(FRONTEND));
    let chain = ChainSpec::new("mtls").mtls("default").rbac("authz", rbac);
    let version = plane.set(ListenerSpec::new(address).chain(chain));
    handle.active(&version).await?;

    let frontend = mesh.issue(&[FRONTEND]);
    println!("frontend: {}", call(address, &mesh, &frontend).await?);

    // The mesh vouches for this caller, but no policy allows it.
    let batch = mesh.issue(&[BATCH]);
    println!("batch:    {}", call(address, &mesh, &batch).await?);

    // The right name from the wrong authority does not get past the handshake.
    let impostor = Authority::new().issue(&[FRONTEND]);
    println!("impostor: {}", call(address, &mesh, &impostor).await?);

    let stats = handle.stats();
    println!(
        "denied RPCs: {}, failed handshakes: {}",
        stats.rpcs_denied, stats.connections.handshake_failures
    );
    Ok(())
}

/// The server's handler.
fn greet(request: Request<Message>) -> Message {
    let info = request.extensions().get::<ConnectionInfo>();
    let caller = info
        .and_then(ConnectionInfo::spiffe_id)
        .unwrap_or("stranger");
    let greeting = &request.get_ref().message;
    Message {
        message: format!("{greeting}, {caller}"),
    }
}

/// Makes one call as `caller`, and gives the reply or the reason that there was none.
async fn call(address: SocketAddr, mesh: &Authority, caller: &Certificate) -> Result<String> {
    let root = transport::Certificate::from_pem(mesh.pem());
    let identity = transport::Identity::from_pem(caller.pem(), caller.key_pem());
    let tls = ClientTlsConfig::new()
        .domain_name("localhost")
        .ca_certificate(root)
        .identity(identity);
    // Lazily, so that a failed handshake shows as the status of the call.
    let channel = Endpoint::from_shared(format!("https://{address}"))?
        .tls_config(tls)?
        .connect_lazy();
    match echo::unary(&channel, Request::new("hello".into())).await {
        Ok(reply) => Ok(reply),
        Err(status) => Ok(format!("{:?}: {}", status.code(), status.message())),
    }
}
