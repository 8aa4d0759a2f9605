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
    let rig = Setup {
        validator,
        ..Setup::default()
    }
    .start()
    .await;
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
    rig.apply(
        chains
            .into_iter()
            .fold(rig.spec().tls_inspector(), ListenerSpec::chain),
    )
    .await;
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
        assert_eq!(
            secure.clone().server_name(name).chain().await.unwrap(),
            chain
        );
    }
    secure.tls.as_mut().unwrap().alpn_protocols =
        vec![b"istio".into(), b"istio-h2".into(), b"h2".into()];
    assert_eq!(secure.chain().await.unwrap(), "istio");
    assert_has(
        rig.xds
            .set(
                rig.spec()
                    .tls_inspector()
                    .chain(ChainSpec::new("a").server_name("*shop")),
            )
            .unwrap_err(),
        &["whole first label"],
    );
}

#[tokio::test]
async fn client_hello_may_arrive_in_pieces() {
    let (rig, secure) = inspecting().await;
    let (ours, mut theirs) = tokio::io::duplex(1 << 16);
    let mut socket = rig.dial().tcp().await.unwrap();
    tokio::spawn(async move {
        let mut record = vec![0; 5];
        theirs.read_exact(&mut record).await.unwrap();
        record.resize(usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        theirs.read_exact(&mut record).await.unwrap();
        // Many records, each of them sent a byte at a time.
        for byte in record
            .chunks(100)
            .flat_map(|piece| [&[22, 3, 1, 0, piece.len() as u8], piece].concat())
        {
            socket.write_u8(byte).await.unwrap();
            tokio::task::yield_now().await;
        }
        let _ = tokio::io::copy_bidirectional(&mut socket, &mut theirs).await;
    });
    assert_eq!(
        secure
            .server_name("api.shop.test")
            .handshake(ours, rig.address)
            .await
            .unwrap()
            .ask("chain?")
            .await,
        "exact"
    );
}

#[tokio::test]
async fn silent_client_is_closed_at_the_timeout_or_treated_as_plaintext() {
    let (rig, _) = inspecting().await;
    for continues in [false, true] {
        let inspector = json!([{"name": "i", "typedConfig": any("envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector", json!({}))}]);
        let fields = json!({"listenerFilters": inspector, "listenerFiltersTimeout": "0.05s", "continueOnListenerFiltersTimeout": continues});
        rig.apply(resource(&with(
            listener(rig.address, json!([chain(json!({}))])),
            fields,
        )))
        .await;
        assert_eq!(
            Frames(rig.dial().tcp().await.unwrap())
                .next_of(SETTINGS)
                .await
                .is_some(),
            continues
        );
    }
    let setup = Setup {
        validator: Validator::builder().tls_inspector(true),
        listener: XdsListener::builder().handshake_timeout(SECOND / 20),
        ..Setup::default()
    };
    let rig = setup.start().await;
    rig.apply(rig.spec().tls_inspector().chain(ChainSpec::new("a")))
        .await;
    assert_eq!(rest_of(rig.dial().tcp().await.unwrap()).await, b"");
}

#[tokio::test]
async fn rbac_sees_the_server_name_only_when_the_listener_inspects() {
    let (rig, secure) = inspecting().await;
    let only_api = guarded(&[rules(
        "ALLOW",
        json!({"requestedServerName": {"exact": "api.shop.test"}}),
        anything(),
    )]);
    let chains = json!([with(
        only_api,
        tls(
            json!({"tlsCertificateProviderInstance": {"instanceName": "named"}}),
            json!({})
        )
    )]);
    let inspector = json!({"name": "i", "typedConfig": any("envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector", json!({}))});
    rig.apply(resource(&with(
        listener(rig.address, chains.clone()),
        json!({"listenerFilters": [inspector]}),
    )))
    .await;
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
