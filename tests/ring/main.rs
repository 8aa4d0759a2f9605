//! The crate does no harm to an application that uses ring, and does its own TLS with it.

// It makes the calls that such applications make, whatever rustls now advises.
#![allow(deprecated)]

use std::net::SocketAddr;
use std::sync::Arc;

use envoy_types::pb::envoy::config::{core::v3 as core, listener::v3 as listener};
use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as hcm;
use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
use envoy_types::pb::google::protobuf::Any;
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use xds_listener::*;

#[test]
fn applications_own_tls_needs_no_default_provider_and_no_system_roots() {
    // This panics if a second provider is compiled in.
    rustls::ClientConfig::builder();
    // `run` hides the system's roots.
    assert_eq!(std::env::var("SSL_CERT_FILE").as_deref(), Ok("/dev/null"));
    tonic::transport::Endpoint::new("https://localhost:1").unwrap();
}

#[tokio::test]
async fn chain_tls_works_with_ring_by_default_and_when_it_is_given() {
    let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let identity = Identity::from_pem(&own.cert.pem(), &own.signing_key.serialize_pem()).unwrap();
    let ring = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(own.cert.der().clone()).unwrap();
    let config = rustls::ClientConfig::builder_with_provider(ring.clone());
    let config = config.with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(config.with_root_certificates(roots).with_no_client_auth());

    for validator in [
        Validator::builder(),
        Validator::builder().crypto_provider(ring),
    ] {
        let validator = validator
            .certificate_provider("default", Fixed(identity.clone()))
            .build();
        let resource = validator.listener(&tls_listener().encode_to_vec()).unwrap();
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let builder = XdsListener::builder().credentials(Credentials::xds_only());
        let mut listener = builder.build(socket, Fixed(resource)).unwrap();
        listener.handle().serving().await.unwrap();

        let stream = TcpStream::connect(listener.local_addr()).await.unwrap();
        let connector = tokio_rustls::TlsConnector::from(config.clone());
        let connecting = connector.connect("localhost".try_into().unwrap(), stream);
        let (accepted, connected) = tokio::join!(listener.accept(), connecting);
        connected.unwrap();
        assert!(accepted.unwrap().info().is_tls());
    }
}

struct Fixed<T>(T);

impl<T: Clone> Fixed<T> {
    fn watch(&self) -> Watch<T> {
        let sender = WatchSender::new();
        sender.send(self.0.clone());
        sender.subscribe()
    }
}

impl CertificateProvider for Fixed<Identity> {
    fn identity(&self, _: &str) -> Watch<Identity> {
        self.watch()
    }
}

impl XdsClient for Fixed<Listener> {
    fn listener_name(&self, _: SocketAddr) -> Result<String, Error> {
        Ok(self.0.name().into())
    }

    fn watch_listener(&self, _: &str) -> Watch<Listener> {
        self.watch()
    }

    fn watch_routes(&self, _: &str) -> Watch<RouteConfiguration> {
        Watch::failed(Error::new(ErrorKind::NotFound, "the routes are inline"))
    }
}

fn any(name: &str, message: impl Message) -> Any {
    Any {
        type_url: format!("type.googleapis.com/envoy.extensions.{name}"),
        value: message.encode_to_vec(),
    }
}

/// Built by hand, since the `testing` feature brings aws-lc.
fn tls_listener() -> listener::Listener {
    let router = hcm::HttpFilter {
        name: "router".into(),
        config_type: Some(hcm::http_filter::ConfigType::TypedConfig(any(
            "filters.http.router.v3.Router",
            (),
        ))),
        ..Default::default()
    };
    let manager = hcm::HttpConnectionManager {
        route_specifier: Some(hcm::http_connection_manager::RouteSpecifier::RouteConfig(
            Default::default(),
        )),
        http_filters: vec![router],
        ..Default::default()
    };
    let manager = any(
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        manager,
    );
    let instance = tls::CertificateProviderPluginInstance {
        instance_name: "default".into(),
        ..Default::default()
    };
    let common = tls::CommonTlsContext {
        tls_certificate_provider_instance: Some(instance),
        ..Default::default()
    };
    let context = tls::DownstreamTlsContext {
        common_tls_context: Some(common),
        ..Default::default()
    };
    let context = any("transport_sockets.tls.v3.DownstreamTlsContext", context);
    let chain = listener::FilterChain {
        filters: vec![listener::Filter {
            name: "manager".into(),
            config_type: Some(listener::filter::ConfigType::TypedConfig(manager)),
        }],
        transport_socket: Some(core::TransportSocket {
            name: "envoy.transport_sockets.tls".into(),
            config_type: Some(core::transport_socket::ConfigType::TypedConfig(context)),
        }),
        ..Default::default()
    };
    let socket = core::SocketAddress {
        address: "127.0.0.1".into(),
        port_specifier: Some(core::socket_address::PortSpecifier::PortValue(0)),
        ..Default::default()
    };
    listener::Listener {
        name: "tls".into(),
        address: Some(core::Address {
            address: Some(core::address::Address::SocketAddress(socket)),
        }),
        filter_chains: vec![chain],
        ..Default::default()
    }
}
