//! mTLS and an authorization policy from the control plane, with throwaway certificates.

#[path = "support/echo.rs"]
mod echo;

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

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (plane, mesh) = (ControlPlane::start().await?, Authority::new());
    // On a real mesh the bootstrap names the certificate files, and `AdsClient::from_env` is all it takes.
    let validator =
        Validator::builder().certificate_provider("default", mesh.issue(&["localhost"]));
    let client = AdsClient::builder(plane.bootstrap())
        .validator(validator)
        .build()?;
    let listener = XdsListener::new(TcpListener::bind("127.0.0.1:0").await?, client)?;
    let (handle, address) = (listener.handle(), listener.local_addr());
    tokio::spawn(
        XdsServer::builder(Credentials::xds_only())
            .add_service(EchoServer(greet))
            .serve(listener),
    );

    let rbac = RbacSpec::allow().policy("frontend-only", PolicySpec::any().principal(FRONTEND));
    let chain = ChainSpec::new("mtls").mtls("default").rbac("authz", rbac);
    handle
        .active(&plane.set(ListenerSpec::new(address).chain(chain)))
        .await?;

    let call = async |caller: Certificate| -> Result<String, Box<dyn std::error::Error>> {
        let tls = ClientTlsConfig::new()
            .domain_name("localhost")
            .ca_certificate(transport::Certificate::from_pem(mesh.pem()))
            .identity(transport::Identity::from_pem(
                caller.pem(),
                caller.key_pem(),
            ));
        let channel = Endpoint::from_shared(format!("https://{address}"))?
            .tls_config(tls)?
            .connect_lazy();
        let reply = echo::unary(&channel, Request::new("hello".into())).await;
        Ok(reply.unwrap_or_else(|status| format!("{:?}: {}", status.code(), status.message())))
    };
    println!("frontend: {}", call(mesh.issue(&[FRONTEND])).await?);
    println!("batch:    {}", call(mesh.issue(&[BATCH])).await?);
    println!(
        "impostor: {}",
        call(Authority::new().issue(&[FRONTEND])).await?
    );
    let stats = handle.stats();
    println!(
        "denied RPCs: {}, failed handshakes: {}",
        stats.rpcs_denied, stats.connections.handshake_failures
    );
    Ok(())
}

fn greet(request: Request<Message>) -> Message {
    let caller = request
        .extensions()
        .get::<ConnectionInfo>()
        .and_then(ConnectionInfo::spiffe_id);
    Message {
        message: format!(
            "{}, {}",
            request.get_ref().message,
            caller.unwrap_or("stranger")
        ),
    }
}
