//! An echo server on a mesh. The bootstrap comes from `GRPC_XDS_BOOTSTRAP` or `GRPC_XDS_BOOTSTRAP_CONFIG`.

#[path = "support/echo.rs"]
mod echo;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tonic::transport::server::TcpIncoming;
use xds_listener::{
    Admin, AdsClient, BindOptions, Bootstrap, Credentials, FileClient, Validator, XdsClient,
    XdsListener, XdsServer,
};

#[derive(Parser)]
struct Args {
    /// The address that xDS manages.
    #[arg(long, value_name = "IP:PORT")]
    listen: SocketAddr,
    /// A plain port for CSDS and health checks.
    #[arg(long, value_name = "IP:PORT")]
    admin: Option<SocketAddr>,
    /// Take TLS settings from the control plane. Without this every connection is plaintext.
    #[arg(long)]
    xds_credentials: bool,
    /// How long a draining connection may live.
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    drain_grace: u64,
    /// Spread drains over this time.
    #[arg(long, value_name = "SECONDS", default_value_t = 0)]
    drain_spread: u64,
    /// Apply changes of routes and RBAC to open connections, with no drain.
    #[arg(long)]
    policy_in_place: bool,
    /// Serve from this resource file, with no control plane. May be repeated.
    #[arg(long, value_name = "FILE")]
    config: Vec<PathBuf>,
    /// Accept the tls_inspector listener filter.
    #[arg(long)]
    tls_inspector: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();
    match run(Args::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("echo_server: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(args: Args) -> Result<(), Box<dyn std::error::Error>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let (client, admin) = source(&args)?;
    let listener = XdsListener::builder()
        .drain_grace(Duration::from_secs(args.drain_grace))
        .drain_spread(Duration::from_secs(args.drain_spread))
        .policy_in_place(args.policy_in_place)
        .build(BindOptions::new().bind(args.listen)?, client)?;

    if let Some(address) = args.admin {
        let incoming =
            TcpIncoming::from(BindOptions::new().bind(address)?).with_nodelay(Some(true));
        let routes = admin.listener(listener.handle()).into_routes();
        tokio::spawn(
            tonic::transport::Server::builder()
                .add_routes(routes)
                .serve_with_incoming(incoming),
        );
    }

    let credentials = if args.xds_credentials {
        Credentials::xds_or_plaintext()
    } else {
        Credentials::dangerous_always_plaintext()
    };
    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    Ok(XdsServer::builder(credentials)
        .add_service(echo::EchoServer::default())
        .serve_with_shutdown(listener, stop)
        .await?)
}

fn source(args: &Args) -> Result<(Arc<dyn XdsClient>, Admin), xds_listener::Error> {
    let mut validator = Validator::builder().tls_inspector(args.tls_inspector);
    if args.config.is_empty() {
        let client = AdsClient::builder(Bootstrap::from_env()?)
            .validator(validator)
            .build()?;
        return Ok((Arc::new(client.clone()), Admin::new().client(client)));
    }
    // With files, a bootstrap is needed only for its certificate providers.
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if is_set("GRPC_XDS_BOOTSTRAP") || is_set("GRPC_XDS_BOOTSTRAP_CONFIG") {
        validator = validator.bootstrap(&Bootstrap::from_env()?);
    }
    Ok((
        Arc::new(FileClient::new(&args.config, validator.build())?),
        Admin::new(),
    ))
}
