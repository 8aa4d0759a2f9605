//! The ADS client on real streams. Its protocol is tested without I/O, beside its source.

use std::time::Instant;

use base64::Engine;
use prost::Message;
use serde_json::{Value, json};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::client::server_config;
use crate::support::json::{bootstrap, with};
use crate::support::*;

pub(crate) fn builder(bootstrap: &Value) -> AdsClientBuilder {
    AdsClient::builder(Bootstrap::from_json(&bootstrap.to_string()).unwrap())
        .keep_deleted_resources(false)
}

fn client_of(server: Value) -> AdsClient {
    let config = bootstrap("", json!({"xds_servers": [server]}));
    builder(&config).build().unwrap()
}

pub(crate) async fn push(plane: &ControlPlane, handle: &ListenerHandle, chain: &str) {
    let spec = ListenerSpec::new(handle.status().address()).chain(ChainSpec::new(chain));
    let version = plane.set(spec);
    handle.active(&version).await.unwrap();
}

#[tokio::test]
async fn listeners_and_the_applications_own_watches_share_one_stream() {
    const CLUSTER: &str = "type.googleapis.com/envoy.config.cluster.v3.Cluster";
    let folder = tempfile::tempdir().unwrap();
    let plane = ControlPlane::start_unix(folder.path().join("XDS"))
        .await
        .unwrap();
    let check = |bytes: &[u8]| {
        if bytes.len() > 3 {
            Err("too long for us".into())
        } else {
            Ok(())
        }
    };
    let uri = format!("unix:///{}/XDS", folder.path().display());
    let validator = Validator::builder().check_type(CLUSTER, check);
    let client = builder(&bootstrap(&uri, json!({})))
        .validator(validator)
        .build()
        .unwrap();

    let servers = [
        serve(client.clone(), "127.0.0.1:0"),
        serve(client.clone(), "127.0.0.2:0"),
    ];
    for (address, handle) in &servers {
        push(&plane, handle, &address.to_string()).await;
        assert_eq!(Dial::to(*address).chain().await, Some(address.to_string()));
    }

    let mut watch = client.watch_resource(CLUSTER, "c");
    let cluster = Resource::new(CLUSTER, "c", String::from("c").encode_to_vec());
    assert_eq!(plane.reply(&plane.set(cluster.clone())).await, Ok(()));
    assert_eq!(watch.next().await.unwrap().resource(), Some(&cluster));

    let longer = Resource::new(CLUSTER, "c", [cluster.bytes(), &[0x10, 1]].concat());
    let nack = plane.reply(&plane.set(longer)).await.unwrap_err();
    assert_has(nack, &["\"c\": too long for us"]);

    plane.remove(cluster);
    while !matches!(watch.next().await, Some(WatchState::Failed(_))) {}
    drop(watch);
    plane
        .wait_for_request(|request| request.type_url == CLUSTER && request.names.is_empty())
        .await;
    assert_eq!(plane.streams_opened(), 1);
    assert!(
        plane
            .requests()
            .iter()
            .all(|request| request.node_id.as_deref() == Some("test-node"))
    );
}

#[test]
fn shared_client_outlives_the_runtime_that_first_used_it() {
    let first = tokio::runtime::Runtime::new().unwrap();
    let second = tokio::runtime::Runtime::new().unwrap();
    let plane = second.block_on(ControlPlane::start()).unwrap();
    let client = plane.client();
    let [_, (_, handle)] = [&first, &second]
        .map(|runtime| runtime.block_on(async { serve(client.clone(), "127.0.0.1:0") }));

    second.block_on(push(&plane, &handle, "a"));

    drop(first);
    second.block_on(push(&plane, &handle, "b"));
    assert_eq!(handle.status().version(), Some("2"));
}

#[tokio::test]
async fn outage_and_nack_leave_the_last_good_listener_and_deletion_obeys_the_bootstrap() {
    for (features, stays) in [
        (json!([]), false),
        (json!(["ignore_resource_deletion"]), true),
    ] {
        let plane = ControlPlane::start().await.unwrap();
        let server = json!({
            "server_uri": plane.server_uri(),
            "channel_creds": [{"type": "insecure"}],
            "server_features": features,
        });
        let (address, handle) = serve(client_of(server), "127.0.0.1:0");
        let ambient = async |kind| {
            handle
                .wait_for(|status| status.ambient_error().map(Error::kind) == kind)
                .await
                .unwrap()
        };

        push(&plane, &handle, "good").await;
        let mut client = Dial::to(address).connect().await.unwrap();

        plane.set_down(true);
        ambient(Some(ErrorKind::Unavailable)).await;
        plane.set_down(false);
        ambient(None).await;

        let no_routes = json::listener(address, json!([json::chain(json!({"routeConfig": null}))]));
        let version = plane.set(json::resource(&no_routes));
        let nack = plane.reply(&version).await.unwrap_err();
        assert_has(nack, &["route_config and rds"]);
        push(&plane, &handle, "good").await;
        assert!(client.is_undisturbed().await);

        plane.remove(ListenerSpec::new(address));
        handle
            .wait_for(|status| status.cause().or(status.ambient_error()).is_some())
            .await
            .unwrap();
        assert_eq!(Dial::to(address).chain().await.is_some(), stays);
    }
}

#[tokio::test]
async fn control_plane_that_resends_a_bad_resource_causes_no_busy_loop_and_no_flood() {
    let logs = Logs::capture();
    let plane = ControlPlane::start().await.unwrap();
    plane.resend_after_nack(true);
    let (address, handle) = serve(plane.client(), "127.0.0.1:0");

    let began = Instant::now();
    plane.set(ListenerSpec::new(address));
    until(async || {
        let requests = plane.requests();
        let nacks = requests.iter().filter(|request| request.error.is_some());
        nacks.count() >= 5
    })
    .await;
    // Five NACKs have four waits between them, each twice the last.
    assert!(began.elapsed().as_millis() >= 50 + 100 + 200 + 400);

    push(&plane, &handle, "fixed").await;
    assert_eq!(logs.count("rejected an update"), 1);
    assert_eq!(logs.count("not serving"), 1);
}

#[tokio::test]
async fn control_plane_that_keeps_closing_the_stream_causes_backoff() {
    let plane = ControlPlane::start().await.unwrap();
    let (_, handle) = serve(plane.client(), "127.0.0.1:0");
    push(&plane, &handle, "a").await;

    let began = Instant::now();
    for stream in 1..=5 {
        plane
            .wait_for_request(|request| request.stream == stream && !request.answers.is_empty())
            .await;
        plane.end_streams();
    }
    // Five streams have four waits between them, each twice the last.
    assert!(began.elapsed().as_millis() >= 50 + 100 + 200 + 400);
    assert_eq!(handle.status().ambient_error(), None);
}

/// It waits out the real timer of 15 seconds, since the client has a clock of its own.
#[tokio::test]
async fn control_plane_that_never_answers_is_named_with_the_resource_and_the_node() {
    let plane = ControlPlane::start().await.unwrap();
    let (address, handle) = serve(plane.client(), "127.0.0.1:0");

    let cause = not_serving(&handle).await;
    assert_eq!(cause.kind(), ErrorKind::NotFound);
    assert_has(
        cause,
        &[
            &format!("listening_address={address}"),
            "\"test-node\"",
            plane.server_uri(),
            "within 15s; check",
        ],
    );
}

/// `e30` and `c2ln` are `{}` and `sig` in base64.
fn jwt(subject: &str) -> String {
    let claims = json!({"sub": subject, "exp": 4_000_000_000u64}).to_string();
    format!(
        "e30.{}.c2ln",
        base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(claims)
    )
}

#[tokio::test]
async fn mtls_files_and_the_token_file_are_read_again() {
    let logs = Logs::everything();
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::new();
    let tls = server_config(&authority.issue(&["127.0.0.1"]), Some(authority.pem()));
    let plane = ControlPlane::start_tls(tls).await.unwrap();
    let files = write_certificate(&folder, &authority.issue_expired(&[]));
    let token_file = write(&folder, "token", "not-a-jwt-secret");
    let client = client_of(json!({
        "server_uri": format!("dns:///{}", plane.server_uri()),
        "channel_creds": [{"type": "tls", "config": files}],
        "call_creds": [
            {"type": "unknown"},
            {"type": "jwt_token_file", "config": {"jwt_token_file": token_file}},
        ],
    }));

    let (_, handle) = serve(client, "127.0.0.1:0");
    assert_has(
        not_serving(&handle).await,
        &["UNAUTHENTICATED", &token_file],
    );

    write(&folder, "token", jwt("first") + "\r\n");
    logs.wait_for("CertificateExpired").await;
    write_certificate(&folder, &authority.issue(&[]));
    push(&plane, &handle, "a").await;

    let token_on = async |stream| {
        let request = plane
            .wait_for_request(|request| request.stream == stream)
            .await;
        request.authorization.unwrap()
    };
    assert_eq!(token_on(1).await, format!("Bearer {}", jwt("first")));

    write(&folder, "token", jwt("second"));
    plane.end_streams();
    assert_eq!(token_on(2).await, format!("Bearer {}", jwt("second")));

    std::fs::remove_file(token_file).unwrap();
    plane.end_streams();
    assert_eq!(token_on(3).await, format!("Bearer {}", jwt("second")));

    // No token is logged: each one from `jwt` begins with `e30.`.
    assert_eq!(logs.count("e30.") + logs.count("not-a-jwt-secret"), 0);
}

#[tokio::test]
async fn token_goes_neither_over_plaintext_nor_to_a_control_plane_with_another_name() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::new();
    let token_file = write(&folder, "token", jwt("a"));
    let call_creds = json!({
        "call_creds": [{"type": "jwt_token_file", "config": {"jwt_token_file": token_file}}],
    });

    let plain = ControlPlane::start().await.unwrap();
    let server = with(
        call_creds.clone(),
        json!({"server_uri": plain.server_uri(), "channel_creds": [{"type": "insecure"}]}),
    );
    serve(client_of(server), "127.0.0.1:0");
    assert_eq!(plain.wait_for_request(|_| true).await.authorization, None);

    let impostor = ControlPlane::start_tls(server_config(&authority.issue(&["elsewhere"]), None))
        .await
        .unwrap();
    let ca_file = write(&folder, "ca", authority.pem());
    let tls = json!([{"type": "tls", "config": {"ca_certificate_file": ca_file}}]);
    let server = with(
        call_creds,
        json!({"server_uri": impostor.server_uri(), "channel_creds": tls}),
    );
    let (_, handle) = serve(client_of(server), "127.0.0.1:0");
    assert_has(
        not_serving(&handle).await,
        &["TLS handshake", "not valid for name"],
    );
    assert_eq!(impostor.streams_opened(), 0);
}

/// The token source is the test's own, so no credential is ever looked for.
#[tokio::test]
async fn system_roots_serve_tls_with_no_files_and_google_default() {
    let folder = tempfile::tempdir().unwrap();
    let shell = format!(
        "export SSL_CERT_FILE={0}/roots SSL_CERT_DIR={0}",
        folder.path().display()
    );
    let None = in_child(&shell) else {
        return;
    };

    let authority = Authority::new();
    std::fs::write(std::env::var("SSL_CERT_FILE").unwrap(), authority.pem()).unwrap();
    let plane = ControlPlane::start_tls(server_config(&authority.issue(&["127.0.0.1"]), None))
        .await
        .unwrap();
    let with_credentials = |kind| {
        bootstrap(
            "",
            json!({
                "xds_servers": [
                    {"server_uri": plane.server_uri(), "channel_creds": [{"type": kind}]},
                ],
            }),
        )
    };

    let (address, handle) = serve(
        builder(&with_credentials("tls")).build().unwrap(),
        "127.0.0.1:0",
    );
    push(&plane, &handle, "a").await;
    assert_eq!(Dial::to(address).code(&Call::unary()).await, Some(Code::Ok));
    #[cfg(feature = "google-default")]
    {
        let client = builder(&with_credentials("google_default"))
            .google_token_source(|| async { Ok("access".into()) });
        serve(client.build().unwrap(), "127.0.0.1:0");
        let request = plane.wait_for_request(|request| request.stream == 2).await;
        assert_eq!(request.authorization.unwrap(), "Bearer access");
    }
}
