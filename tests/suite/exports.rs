//! Files as other programs write them.

use serde_json::json;
use xds_listener::*;

use crate::cli::run;
use crate::support::json::*;
use crate::support::*;

fn names_in(document: serde_json::Value) -> Vec<String> {
    let resources = Resource::parse(&document.to_string()).unwrap();
    resources
        .iter()
        .map(|resource| resource.name().to_owned())
        .collect()
}

#[test]
fn check_finds_resources_in_static_configurations_and_dumps() {
    for (file, found) in [
        ("envoy-static.yaml", "Listener  cart"),
        ("envoy-config-dump.json", "Listener  cart"),
        ("csds-by-type.json", "Listener  cart"),
        (
            "routes-without-type.yaml",
            "RouteConfiguration  cart-routes",
        ),
    ] {
        let ran = run(&format!("check tests/fixtures/exports/{file}"));
        assert_eq!(ran.code, 0, "{file}");
        assert_eq!(ran.out.lines().count(), 1, "{file}");
        assert_eq!(ran.err, "", "{file}");
        assert_has(ran.out, &["ACK", found]);
    }

    let ran = run("check tests/fixtures/exports/csds-nacked.json --json");
    assert_has(
        &ran.err,
        &["records a NACK of \"cart\", version \"8\": xff_num_trusted_hops"],
    );
    assert_eq!(ran.json()["recorded_nacks"][0]["version"], "8");
}

#[test]
fn wrappers_are_opened_and_only_the_version_in_force_is_taken() {
    let named = |name| with(fixture("listeners/rds.json"), json!({"name": name}));
    let mut untyped = named("untyped");
    untyped.as_object_mut().unwrap().remove("@type");
    let cluster = any("envoy.config.cluster.v3.Cluster", json!({"name": "c"}));
    let entries = json!([
        {"name": "x", "resource": named("wrapped")},
        {"name": "c", "resource": cluster},
        untyped,
    ]);
    assert_eq!(
        names_in(json!({"resources": entries})),
        ["wrapped", "c", "untyped"]
    );

    let state = |name| json!({"listener": named(name)});
    let listeners = json!({"dynamic_listeners": [
        {
            "active_state": state("active"),
            "warming_state": state("next"),
            "draining_state": state("old"),
        },
        {
            "warming_state": state("first"),
            "error_state": {"failed_configuration": named("bad"), "details": "no"},
        },
    ]});
    let bootstrap = json!({"bootstrap": {"static_resources": {"listeners": [named("again")]}}});
    let configs = [
        any("envoy.admin.v3.BootstrapConfigDump", bootstrap),
        any("envoy.admin.v3.ListenersConfigDump", listeners),
    ];
    assert_eq!(
        names_in(json!({"xds": {"gateway": {"configs": configs}}})),
        ["active", "first"]
    );
    assert_eq!(
        names_in(json!({"static_resources": {"listeners": [{}]}})),
        ["static_resources.listeners[0]"]
    );
}

#[test]
fn what_cannot_be_read_is_located_and_what_is_dropped_is_logged() {
    let unknown = json!([fixture("listeners/rds.json"), {"name": "c", "connectTimeout": "1s"}]);
    let error = Resource::parse(&unknown.to_string()).unwrap_err();
    assert_has(
        error,
        &["[1].@type", "connectTimeout", "RouteConfiguration"],
    );
    assert_has(Resource::parse("[{}, {}]").unwrap_err(), &["[0].@type"]);

    let too_many = format!("[{}{{}}]", "{},".repeat(3_000_000));
    assert_has(
        Resource::parse(&too_many).unwrap_err(),
        &["Limit::JsonValues"],
    );

    let logs = Logs::capture();
    names_in(fixture("listeners/rds.json"));
    assert_eq!(logs.count("dropped the content"), 0);

    names_in(any("envoy.config.cluster.v3.Cluster", json!({"name": "c"})));
    assert_has(logs.text(), &["dropped the content", "v3.Cluster"]);
}

#[tokio::test]
async fn file_client_finds_routes_whose_parameters_are_in_another_order() {
    let name = |query| format!("xdstp://a/envoy.config.route.v3.RouteConfiguration/r?{query}");
    let folder = tempfile::tempdir().unwrap();
    let routes = with(
        fixture("routes/echo-inbound.json"),
        json!({"name": name("b=2&a=1")}),
    );
    let file = write(&folder, "r.json", routes.to_string());
    let client = FileClient::new([file], Validator::default()).unwrap();

    let watch = client.watch_routes(&name("a=1&b=2"));
    assert!(watch.state().resource().is_some());
}

#[test]
fn explain_takes_istios_principals_and_says_what_a_near_miss_needs() {
    let ran = run(
        "explain tests/fixtures/listeners/istio-strict-deny-allow.json --from 10.0.0.7:1 --to 10.0.0.1:50051 \
        --method /grpc.examples.echo.Echo/UnaryEcho --principal cluster.local/ns/ops/sa/prober --json",
    );
    let misses = ran.json()["filters"][1]["near_misses"].take();
    let miss = misses
        .as_array()
        .unwrap()
        .iter()
        .find(|miss| miss["policy"] == "shop-echo-callers-1")
        .unwrap();
    assert_eq!(miss["failed"], json!(["header x-probe is \"yes\""]));
}

#[test]
fn no_listener_vanishes_beside_a_good_resource() {
    let good = fixture("listeners/rds.json");
    let misspelt = json!({"name": "a", "filter_chain": [{"typed_config": any(HCM, json!({}))}]});
    let nack = json!({"name": "a", "errorState": {"details": "too odd"}});
    for (document, cause) in [
        (json!([good, misspelt]), "[1].@type"),
        (
            json!({"type_url": Resource::LISTENER, "resources": [good, misspelt]}),
            "filter_chain: ",
        ),
        (
            json!({"listeners": [good, misspelt]}),
            "listeners[1].filter_chain: ",
        ),
        (
            json!([good, {"static_resources": {"listener": []}}]),
            "static_resources.listener: ",
        ),
        (
            json!({"resources": [good], "Resources": [good]}),
            "two spellings",
        ),
        (
            json!({"genericXdsConfigs": [nack]}),
            "no resource, but records a NACK of \"a\": too odd",
        ),
    ] {
        assert_has(
            Resource::parse(&document.to_string()).unwrap_err(),
            &[cause],
        );
    }

    // Two clients, from a printer that writes unset fields.
    let entry = json!({"activeState": null, "warmingState": {"listener": good}});
    let by_type = json!([{"listenerConfig": {"dynamicListeners": [entry]}}]);
    let client = json!({"genericXdsConfigs": [], "xdsConfig": by_type});
    assert_eq!(names_in(json!({"config": [client, client]})).len(), 1);
}
