//! Reading the bootstrap.

use serde_json::{Value, json};
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::json::{bootstrap, file_watcher, fixture, with};
use crate::support::*;

fn load(fields: Value) -> Result<Bootstrap, Error> {
    Bootstrap::from_json(&bootstrap("127.0.0.1:1", fields).to_string())
}

fn of_server(fields: Value) -> Value {
    let server = with(
        json!({"server_uri": "host:1", "channel_creds": [{"type": "insecure"}]}),
        fields,
    );
    json!({"xds_servers": [server]})
}

#[test]
fn errors_name_the_field_and_the_cause() {
    let uri = |uri: &str| of_server(json!({"server_uri": uri}));
    let files = |config| json!({"certificate_providers": {"p": file_watcher(config)}});
    let every = |interval| files(json!({"ca_certificate_file": "a", "refresh_interval": interval}));
    for (fields, expected) in [
        (
            json!({"xds_servers": []}),
            "xds_servers: it is missing or empty",
        ),
        (json!({"xds_servers": {}}), "xds_servers: it must be a list"),
        (
            json!({"xdsServers": []}),
            "xds_servers: it is also given as xdsServers",
        ),
        (uri(""), "xds_servers[0].server_uri: it is missing"),
        (uri("http://host:1"), "is not a supported gRPC target"),
        (uri("https://host"), "is not a supported gRPC target"),
        (uri("host:99999"), "has no valid port"),
        (uri("a b:1"), "has no valid host"),
        (uri("unix://relative"), "has no socket path"),
        (
            of_server(json!({"channel_creds": null})),
            "xds_servers[0].channel_creds: it is missing",
        ),
        (
            of_server(json!({
                "channel_creds": [
                    {"type": "tls", "config": {"certificate_file": "a"}},
                    {"type": "insecure"},
                ],
            })),
            "channel_creds[0].config: ",
        ),
        (
            of_server(json!({"call_creds": [{"type": "jwt_token_file"}]})),
            "call_creds[0].config.jwt_token_file: it is missing",
        ),
        (json!({"node": {"id": 7}}), "node.id: it must be a string"),
        (
            json!({"node": {"metadata": []}}),
            "node.metadata: it must be an object",
        ),
        (
            files(json!({})),
            "certificate_providers[\"p\"].config: it names no file",
        ),
        (
            every(json!("10m")),
            "refresh_interval: it must be a positive number of seconds",
        ),
        (every(json!("0s")), "refresh_interval: "),
        (every(json!(60)), "refresh_interval: "),
        (
            json!({
                "authorities": {"a": {"client_listener_resource_name_template": "xdstp://b/%s"}},
            }),
            "must start with xdstp://a/",
        ),
        (
            json!({"server_listener_resource_name_template": "xdstp://a/t/%s"}),
            "\"a\" is not listed in authorities",
        ),
    ] {
        assert_has(load(fields).expect_err(expected), &[expected]);
    }
    let error = Bootstrap::from_json("{\"node\": {}, \"node\": {}}").unwrap_err();
    assert_has(error, &["\"node\" appears twice", "line 1"]);
}

#[test]
fn every_form_of_target_and_unknown_things_load() {
    for uri in [
        "host",
        "host:1",
        "dns:///host:1",
        "dns:host",
        "[::1]:1",
        "::1",
        "unix:a",
        "unix:/a",
        "unix:///a",
        "unix:////a",
    ] {
        let server =
            of_server(json!({"server_uri": uri, "server_features": [1, {}, "new"], "new": 1}));
        let fields = with(
            server,
            json!({"certificate_providers": {"p": {"plugin_name": "new"}}}),
        );
        assert!(load(fields).is_ok(), "{uri}");
    }
}

#[test]
fn bootstrap_as_people_save_it_is_the_same_bootstrap() {
    let folder = tempfile::tempdir().unwrap();
    let clean = Bootstrap::from_file("tests/fixtures/bootstrap/fallback.json").unwrap();
    let document = with(
        fixture("bootstrap/fallback.json"),
        json!({"authorities": null}),
    );
    let text = format!("{document:#}");
    let spellings = [
        ("xds_servers", "xdsServers"),
        ("server_uri", "serverUri"),
        ("sub_zone", "subZone"),
        ("ca_certificate_file", "caCertificateFile"),
    ];
    let mut camel = text.clone();
    for (snake_case, camel_case) in spellings {
        camel = camel.replace(snake_case, camel_case);
    }

    for saved in as_people_save(&text).into_iter().chain([camel.into()]) {
        let file = write(&folder, "b.json", saved);
        assert_eq!(Bootstrap::from_file(file).unwrap(), clean);
    }

    // UTF-16 with no byte order mark, and Latin-1.
    let unmarked: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [unmarked, b"{\"node\": {\"id\": \"caf\xe9\"}}".into()] {
        let file = write(&folder, "b.json", saved);
        let error = Bootstrap::from_file(file).unwrap_err();
        assert_has(error, &["b.json", "save it as UTF-8"]);
    }
}

#[tokio::test]
async fn template_is_needed_at_the_start_unless_code_names_the_listener_and_providers_only_for_tls()
{
    let plane = ControlPlane::start().await.unwrap();
    let client = || {
        let no_template = json!({"server_listener_resource_name_template": null});
        crate::ads::builder(&bootstrap(plane.server_uri(), no_template))
    };
    let error = XdsListener::new(bind("127.0.0.1:0"), client().build().unwrap()).unwrap_err();
    assert_has(error, &["server_listener_resource_name_template"]);

    let named = client().listener_name(|_| "mine".into()).build().unwrap();
    let (address, _) = serve(named, "127.0.0.1:0");
    let reply = async |chain| {
        let spec = ListenerSpec::new(address).name("mine").chain(chain);
        plane.reply(&plane.set(spec)).await
    };
    assert_eq!(reply(ChainSpec::new("a")).await, Ok(()));

    let nack = reply(ChainSpec::new("a").tls("default")).await.unwrap_err();
    assert_has(nack, &["certificate_providers"]);
}

#[tokio::test(start_paused = true)]
async fn server_can_wait_for_a_bootstrap_that_is_written_late() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("late.json");
    let text = bootstrap("host:1", json!({})).to_string();
    let error = Bootstrap::wait_for_file(&path, 5 * SECOND)
        .await
        .unwrap_err();
    assert_has(error, &["after waiting 5s", "late.json"]);

    let agent = async {
        for written in [&text[..10], &text] {
            tokio::time::sleep(10 * SECOND).await;
            write(&folder, "late.json", written);
        }
    };
    let (loaded, ()) = tokio::join!(Bootstrap::wait_for_file(&path, 60 * SECOND), agent);
    assert_eq!(loaded.unwrap().node_id(), "test-node");
}

#[tokio::test]
async fn from_env_gives_the_whole_process_one_client_and_an_empty_variable_is_unset() {
    let socket = tempfile::tempdir().unwrap().path().with_extension("xds");
    let config = bootstrap(&format!("unix:{}", socket.display()), json!({}));
    let shell = format!(
        "export GRPC_XDS_BOOTSTRAP= SOCKET={} GRPC_XDS_BOOTSTRAP_CONFIG='{config}'",
        socket.display()
    );
    let None = in_child(&shell) else {
        std::fs::remove_file(socket).unwrap();
        return;
    };

    let plane = ControlPlane::start_unix(std::env::var("SOCKET").unwrap())
        .await
        .unwrap();
    for _ in 0..2 {
        let (_, handle) = serve(AdsClient::from_env().unwrap(), "127.0.0.1:0");
        crate::ads::push(&plane, &handle, "a").await;
    }
    assert_eq!(plane.streams_opened(), 1);
}

#[tokio::test]
async fn wait_from_env_waits_for_the_file_that_the_variable_names() {
    let folder = tempfile::tempdir().unwrap();
    let shell = format!(
        "export GRPC_XDS_BOOTSTRAP={}/late.json",
        folder.path().display()
    );
    if in_child(&shell).is_some() {
        return;
    }

    let mut waiting = std::pin::pin!(Bootstrap::wait_from_env(60 * SECOND));
    let too_early = tokio::time::timeout(SECOND / 10, &mut waiting).await;
    assert!(too_early.is_err());

    let path = std::env::var("GRPC_XDS_BOOTSTRAP").unwrap();
    let text = bootstrap("127.0.0.1:1", json!({})).to_string();
    std::fs::write(path, text).unwrap();
    assert_eq!(waiting.await.unwrap().node_id(), "test-node");
}
