//! What real control planes send, against real TLS clients and against the command line.
//!
//! No client starts from a fixture's bootstrap as it stands: each gets servers on loopback first.

use serde_json::{Value, json};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::cli::run;
use crate::support::client::server_config;
use crate::support::json::*;
use crate::support::*;

const GOOGLE: &str = "spiffe://example-project.svc.id.goog/ns/shop/sa/frontend";
const BATCH: &str = "spiffe://cluster.local/ns/shop/sa/batch";
const PROBER: &str = "spiffe://cluster.local/ns/ops/sa/prober";
const SHOPPING: &str = "spiffe://cluster.local/ns/shopping/sa/frontend";

/// Each caller's identity, or `None` for plaintext, its call, and the verdict.
fn expectations(name: &str) -> Vec<(Option<&'static str>, Call, &'static str)> {
    let unary = Call::unary;
    let stream = Call::streaming;
    match name {
        "istio-plaintext" => {
            vec![
                (None, unary(), "allowed"),
                (None, stream(), "allowed"),
                (Some(FRONTEND), unary(), "closed"),
            ]
        }
        "istio-strict" => {
            vec![
                (Some(FRONTEND), unary(), "allowed"),
                (Some(SHOPPING), stream(), "allowed"),
                (None, unary(), "closed"),
            ]
        }
        "istio-strict-deny-allow" => vec![
            (Some(FRONTEND), unary(), "allowed"),
            (Some(FRONTEND), stream(), "allowed"),
            (Some(BATCH), unary(), "allowed"),
            (Some(BATCH), stream(), "denied"),
            (Some(PROBER), unary().header("x-probe", "yes"), "allowed"),
            (Some(PROBER), stream().header("x-probe", "yes"), "denied"),
            (Some(PROBER), unary(), "denied"),
            (Some(SHOPPING), unary(), "denied"),
            (None, unary(), "closed"),
        ],
        "traffic-director" => {
            vec![
                (Some(GOOGLE), unary(), "allowed"),
                (Some(FRONTEND), unary(), "denied"),
                (None, unary(), "closed"),
            ]
        }
        "rds" => vec![
            (None, unary().authority("echo.shop.example"), "allowed"),
            (None, stream().authority("echo.shop.example"), "denied"),
            (
                None,
                stream()
                    .authority("echo.shop.example")
                    .header("x-tenant", "shop"),
                "allowed",
            ),
            (
                None,
                unary()
                    .authority("a.internal.example")
                    .header("x-tenant", "shop"),
                "denied",
            ),
            (
                None,
                unary()
                    .authority("a.internal.example")
                    .header("x-role", "operator"),
                "allowed",
            ),
            (
                None,
                unary()
                    .authority("old.shop.example")
                    .header("x-tenant", "shop"),
                "unavailable",
            ),
            (None, unary().authority("unknown.example"), "unavailable"),
        ],
        _ => vec![
            (Some(SHOPPING), unary(), "allowed"),
            (Some(SHOPPING), stream(), "allowed"),
            (None, unary(), "allowed"),
            (None, stream(), "denied"),
        ],
    }
}

const ACCEPTED: [&str; 6] = [
    "istio-plaintext",
    "istio-strict",
    "istio-strict-deny-allow",
    "traffic-director",
    "rds",
    "permissive-tls-inspector",
];

#[tokio::test]
async fn listeners_admit_and_deny_the_right_callers() {
    let plane = ControlPlane::start().await.unwrap();
    let mesh = Authority::new();
    let folder = tempfile::tempdir().unwrap();
    let files = file_watcher(write_certificate(&folder, &mesh.issue(&["localhost"])));
    let config = bootstrap(
        plane.server_uri(),
        json!({"certificate_providers": {"default": files, "google_cloud_private_spiffe": files}}),
    );

    for name in ACCEPTED {
        let validator = Validator::builder().tls_inspector(name.contains("inspector"));
        let client = crate::ads::builder(&config)
            .validator(validator)
            .build()
            .unwrap();
        let (address, handle) = serve(client, "0.0.0.0:0");
        let version = plane.set(resource(&fixture_at(name, address)));
        let dial = Dial::to(address);
        if name == "rds" {
            plane
                .wait_for_request(|request| request.names == ["echo-inbound"])
                .await;
            assert!(dial.is_refused().await);
            let routes_version = plane.set(resource(&fixture("routes/echo-inbound.json")));
            assert_eq!(plane.reply(&routes_version).await, Ok(()));
        }
        handle.active(&version).await.unwrap();

        for (principal, call, expected) in expectations(name) {
            let dial = match principal {
                Some(principal) => dial.clone().identity(&mesh.issue(&[principal])),
                None => dial.clone(),
            };
            let verdict = match dial.code(&call).await {
                None => "closed",
                Some(Code::Ok) => "allowed",
                Some(Code::PermissionDenied) => "denied",
                Some(Code::Unavailable) => "unavailable",
                Some(other) => panic!("{other}"),
            };
            assert_eq!(verdict, expected, "{name}: {principal:?} {call:?}");
        }

        let stranger = Authority::new().issue(&[FRONTEND]);
        let anonymous = dial.clone().tls(mesh.pem(), None);
        assert!(anonymous.is_refused().await, "{name}");
        let untrusted = dial.tls(mesh.pem(), Some((stranger.pem(), stranger.key_pem())));
        assert!(untrusted.is_refused().await, "{name}");
    }

    let (address, handle) = serve(crate::ads::builder(&config).build().unwrap(), "0.0.0.0:0");
    for name in ["sidecar-inbound", "permissive-tls-inspector"] {
        let version = plane.set(resource(&fixture_at(name, address)));
        let nack = plane
            .wait_for_request(|request| request.answers == version && request.error.is_some())
            .await;
        assert_has(nack.error.unwrap(), &["listener_filters[0]"]);
        not_serving(&handle).await;
    }
}

#[test]
fn check_and_explain_say_the_same() {
    let path = |name| format!("tests/fixtures/listeners/{name}.json");
    let routes = "tests/fixtures/routes/echo-inbound.json";
    for name in ACCEPTED {
        let file = path(name);
        let option = if name.contains("inspector") {
            "--tls-inspector"
        } else {
            ""
        };
        assert_eq!(
            run(&format!("check {file} {routes} {option}")).code,
            0,
            "{name}"
        );
        for (principal, call, expected) in expectations(name) {
            let mut line = format!(
                "explain {file} {routes} {option} --json --from 10.0.0.2:9 --to 10.0.0.1:50051 --method {} --authority {}",
                call.path, call.authority
            );
            if let Some(name) = principal {
                line.push_str(&format!(" --principal {name}"));
            }
            for (name, value) in &call.headers {
                let value = String::from_utf8_lossy(value);
                line.push_str(&format!(" --header {name}:{value}"));
            }
            assert_eq!(run(&line).json()["verdict"], expected, "{line}");
        }
    }

    for line in [
        path("sidecar-inbound"),
        path("sidecar-inbound") + " --tls-inspector",
        path("permissive-tls-inspector"),
    ] {
        assert_eq!(run(&format!("check {line}")).code, 1);
        let explained = run(&format!(
            "explain {line} --json --from 10.0.0.2:9 --to 10.0.0.1:50051"
        ))
        .json();
        assert_eq!(explained["verdict"], json!("closed"));
        assert_eq!(explained["chain"], Value::Null);
    }
}

fn name_for(bootstrap: &Value, address: &str) -> String {
    Bootstrap::from_json(&bootstrap.to_string())
        .unwrap()
        .listener_name(address.parse().unwrap())
        .unwrap()
}

#[tokio::test]
async fn istio_agents_bootstrap() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = fixture("bootstrap/istio-agent.json");
    assert_eq!(
        name_for(&config, "0.0.0.0:50051"),
        "xds.istio.io/grpc/lds/inbound/0.0.0.0:50051"
    );

    let plane = ControlPlane::start_unix(folder.path().join("XDS"))
        .await
        .unwrap();
    config["xds_servers"][0]["server_uri"] =
        format!("unix://{}/XDS", folder.path().display()).into();
    config["certificate_providers"]["default"]["config"] =
        write_certificate(&folder, &Authority::new().issue(&[]));

    serve(crate::ads::builder(&config).build().unwrap(), "127.0.0.1:0");
    let request = plane.wait_for_request(|_| true).await;
    assert_eq!(request.node_id.as_deref(), config["node"]["id"].as_str());

    let metadata = serde_json::from_str::<Value>(&request.node_metadata.unwrap()).unwrap();
    assert_eq!(metadata, config["node"]["metadata"]);
}

#[tokio::test]
async fn traffic_directors_bootstrap() {
    match Bootstrap::from_file("tests/fixtures/bootstrap/traffic-director.json") {
        Ok(_) if cfg!(feature = "google-default") => {}
        other => assert_has(
            other.unwrap_err(),
            &["google_default needs", "`google-default` feature"],
        ),
    }

    let top = ControlPlane::start().await.unwrap();
    let other = ControlPlane::start().await.unwrap();
    let mut config = fixture("bootstrap/traffic-director.json");
    let servers =
        |plane: &ControlPlane| bootstrap(plane.server_uri(), json!({}))["xds_servers"].take();
    config["xds_servers"] = servers(&top);
    let authorities = config["authorities"].as_object_mut().unwrap();
    for authority in authorities.values_mut() {
        authority["xds_servers"] = servers(&other);
    }
    config["certificate_providers"] = Value::Null;
    assert_eq!(
        name_for(&config, "0.0.0.0:50051"),
        "grpc/server?xds.resource.listening_address=0.0.0.0:50051"
    );

    let (_, handle) = serve(crate::ads::builder(&config).build().unwrap(), "127.0.0.1:0");
    crate::ads::push(&top, &handle, "a").await;
    assert_eq!(other.streams_opened(), 0);
}

#[tokio::test]
async fn federations_bootstrap() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::new();
    let mut config = fixture("bootstrap/federation.json");
    let name = |address| {
        format!(
            "xdstp://inbound.mesh.example/envoy.config.listener.v3.Listener/grpc/server/{address}?tenant=shop"
        )
    };
    assert_eq!(name_for(&config, "0.0.0.0:50051"), name("0.0.0.0:50051"));
    assert_eq!(name_for(&config, "[::]:50051"), name("%5B::%5D:50051"));

    let top = ControlPlane::start().await.unwrap();
    let tls = server_config(&authority.issue(&["127.0.0.1"]), Some(authority.pem()));
    let policy = ControlPlane::start_tls(tls).await.unwrap();
    config["xds_servers"][0]["server_uri"] = top.server_uri().into();
    let own = &mut config["authorities"]["inbound.mesh.example"]["xds_servers"][0];
    own["server_uri"] = policy.server_uri().into();
    own["channel_creds"][0]["config"] = write_certificate(&folder, &authority.issue(&[]));

    let (address, handle) = serve(crate::ads::builder(&config).build().unwrap(), "127.0.0.1:0");
    let routes = "xdstp://routes.mesh.example/envoy.config.route.v3.RouteConfiguration/r";
    top.set(RoutesSpec::new(routes).host("*", [RouteSpec::prefix("/")]));
    let listener = ListenerSpec::new(address)
        .name(&name_for(&config, &address.to_string()))
        .chain(ChainSpec::new("a").rds(routes));
    handle.active(&policy.set(listener)).await.unwrap();
    assert_eq!(Dial::to(address).code(&Call::unary()).await, Some(Code::Ok));
}

#[tokio::test]
async fn fallbacks_bootstrap() {
    let folder = tempfile::tempdir().unwrap();
    let authority = Authority::new();
    let mut config = fixture("bootstrap/fallback.json");
    let certificate = authority.issue(&["127.0.0.1", "localhost"]);
    let primary = ControlPlane::start_tls(server_config(&certificate, None))
        .await
        .unwrap();
    let cache = ControlPlane::start_unix(folder.path().join("cache"))
        .await
        .unwrap();
    let files = write_certificate(&folder, &certificate);
    config["xds_servers"][0]["server_uri"] = primary.server_uri().into();
    config["xds_servers"][0]["channel_creds"][1]["config"] = files.clone();
    config["xds_servers"][1]["server_uri"] = cache.server_uri().into();
    config["certificate_providers"]["identity"]["config"] =
        with(files.clone(), json!({"ca_certificate_file": null}));
    config["certificate_providers"]["roots"]["config"] =
        json!({"ca_certificate_file": files["ca_certificate_file"]});

    primary.set_down(true);
    let (address, _) = serve(crate::ads::builder(&config).build().unwrap(), "127.0.0.1:0");
    let spec = |name| {
        ListenerSpec::new(address).chain(ChainSpec::new(name).mtls_with_roots("identity", "roots"))
    };
    let is_on = async |name: &str| match Dial::to(address).identity(&certificate).connect().await {
        Ok(client) => client
            .call(&Call::unary(), "chain?")
            .await
            .is_ok_and(|chain| chain == name),
        Err(_) => false,
    };

    cache.set(spec("cache"));
    primary.set(spec("primary"));
    until(async || is_on("cache").await).await;

    primary.set_down(false);
    until(async || is_on("primary").await).await;
    assert_eq!(cache.streams_opened(), 1);
}
