//! TLS and plaintext on one port.

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::frames::{Frames, SETTINGS, rest_of};
use crate::support::json::*;
use crate::support::*;

async fn inspecting() -> (Rig, Dial) {
    let certificate = Authority::new().issue(&[
        "localhost",
        "api.shop.test",
        "www.shop.test",
        "a.eu.shop.test",
        "shop.test",
    ]);
    let validator = Validator::builder()
        .tls_inspector(true)
        .certificate_provider("named", certificate.clone());
    let setup = Setup {
        validator,
        ..Setup::default()
    };
    let rig = setup.start().await;

    let secure = |name| ChainSpec::new(name).tls("named");
    let chains = [
        ChainSpec::new("plain").transport_protocol("raw_buffer"),
        secure("tls").transport_protocol("tls"),
        secure("istio")
            .transport_protocol("tls")
            .application_protocol("istio-h2"),
        secure("exact").server_name("API.shop.test"),
        secure("wildcard").server_name("*.shop.test"),
        secure("longer").server_name("*.eu.shop.test"),
    ];
    let spec = chains
        .into_iter()
        .fold(rig.spec().tls_inspector(), ListenerSpec::chain);
    rig.apply(spec).await;

    let dial = rig.dial().tls(certificate.root_pem(), None);
    (rig, dial)
}

#[tokio::test]
async fn transport_server_name_and_alpn_choose_the_chain_as_in_envoy() {
    let (rig, mut secure) = inspecting().await;
    let _silent = rig.dial().tcp().await.unwrap();
    assert_eq!(rig.dial().chain().await.unwrap(), "plain");

    for (name, chain) in [
        ("localhost", "tls"),
        ("shop.test", "tls"),
        ("api.SHOP.test", "exact"),
        ("www.shop.test", "wildcard"),
        ("a.eu.shop.test", "longer"),
    ] {
        let dial = secure.clone().server_name(name);
        assert_eq!(dial.chain().await.unwrap(), chain);
    }

    secure.tls.as_mut().unwrap().alpn_protocols =
        vec![b"istio".into(), b"istio-h2".into(), b"h2".into()];
    assert_eq!(secure.chain().await.unwrap(), "istio");

    let partial_wildcard = ChainSpec::new("a").server_name("*shop");
    let error = rig
        .xds
        .set(rig.spec().tls_inspector().chain(partial_wildcard))
        .unwrap_err();
    assert_has(error, &["whole first label"]);
}

#[tokio::test]
async fn client_hello_may_arrive_in_pieces() {
    let (rig, secure) = inspecting().await;
    let (ours, mut theirs) = tokio::io::duplex(1 << 16);
    let mut socket = rig.dial().tcp().await.unwrap();
    tokio::spawn(async move {
        // A TLS record's header has five bytes, of which the last two are its length.
        let mut record = vec![0; 5];
        theirs.read_exact(&mut record).await.unwrap();
        record.resize(usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        theirs.read_exact(&mut record).await.unwrap();
        // Many records, each of them sent a byte at a time.
        let records = record
            .chunks(100)
            .flat_map(|piece| [&[22, 3, 1, 0, piece.len() as u8], piece].concat());
        for byte in records {
            socket.write_u8(byte).await.unwrap();
            tokio::task::yield_now().await;
        }
        let _ = tokio::io::copy_bidirectional(&mut socket, &mut theirs).await;
    });

    let api = secure.server_name("api.shop.test");
    let client = api.handshake(ours, rig.address).await.unwrap();
    assert_eq!(client.ask("chain?").await, "exact");
}

#[tokio::test]
async fn silent_client_is_closed_at_the_timeout_or_treated_as_plaintext() {
    let (rig, _) = inspecting().await;
    for continues in [false, true] {
        let config = any(
            "envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
            json!({}),
        );
        let inspector = json!([{"name": "i", "typedConfig": config}]);
        let fields = json!({
            "listenerFilters": inspector,
            "listenerFiltersTimeout": "0.05s",
            "continueOnListenerFiltersTimeout": continues,
        });
        let inspecting = with(listener(rig.address, json!([chain(json!({}))])), fields);
        rig.apply(resource(&inspecting)).await;

        let socket = rig.dial().tcp().await.unwrap();
        let got_settings = promptly(Frames(socket).next_of(SETTINGS)).await.is_some();
        assert_eq!(got_settings, continues);
    }

    let setup = Setup {
        validator: Validator::builder().tls_inspector(true),
        listener: XdsListener::builder().handshake_timeout(SECOND / 20),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply(rig.spec().tls_inspector().chain(ChainSpec::new("a")))
        .await;
    let silent = rig.dial().tcp().await.unwrap();
    assert_eq!(promptly(rest_of(silent)).await, b"");
}

#[tokio::test]
async fn rbac_sees_the_server_name_only_when_the_listener_inspects() {
    let (rig, secure) = inspecting().await;
    let only_api = guarded(&[rules(
        "ALLOW",
        json!({"requestedServerName": {"exact": "api.shop.test"}}),
        anything(),
    )]);
    let secured = tls(
        json!({"tlsCertificateProviderInstance": {"instanceName": "named"}}),
        json!({}),
    );
    let chains = json!([with(only_api, secured)]);
    let config = any(
        "envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector",
        json!({}),
    );
    let inspector = json!({"name": "i", "typedConfig": config});
    let inspecting = with(
        listener(rig.address, chains.clone()),
        json!({"listenerFilters": [inspector]}),
    );
    rig.apply(resource(&inspecting)).await;

    assert_eq!(
        secure.code(&Call::unary()).await,
        Some(Code::PermissionDenied)
    );
    let api = secure.server_name("api.shop.test");
    let mut client = api.connect().await.unwrap();
    assert_eq!(client.code(&Call::unary()).await, Code::Ok);

    rig.apply(resource(&listener(rig.address, chains))).await;
    client.closed().await;
    assert_eq!(api.code(&Call::unary()).await, Some(Code::PermissionDenied));
}
