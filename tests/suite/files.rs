//! Resource files, and the client that serves from them.

use serde_json::json;
use tonic::Code;
use xds_listener::*;

use crate::support::json::*;
use crate::support::*;

const YAML: &str = r#"# The same as echo-inbound.json, as a person would write it.
"@type": type.googleapis.com/envoy.config.route.v3.RouteConfiguration
name: echo-inbound
virtual_hosts:
- name: public
  domains: [echo.shop.example]
  routes:
  - name: unary-open  # No RBAC here.
    match: {path: /grpc.examples.echo.Echo/UnaryEcho}
    non_forwarding_action: &serve {}
    typed_per_filter_config:
      authz: {"@type": type.googleapis.com/envoy.extensions.filters.http.rbac.v3.RBACPerRoute}
  - {name: rest, match: {prefix: /grpc.examples.echo.Echo/}, nonForwardingAction: *serve}
"#;

fn routes_in(resource: &Resource) -> RouteConfiguration {
    Validator::default().routes(resource.bytes()).unwrap()
}

#[test]
fn every_container_and_every_way_of_saving_gives_the_same_resource() {
    let folder = tempfile::tempdir().unwrap();
    let mut clean = fixture("routes/echo-inbound.json");
    clean["virtualHosts"].as_array_mut().unwrap().truncate(1);
    let never_received =
        json!({"typeUrl": Resource::LISTENER, "name": "a", "clientStatus": "REQUESTED"});
    let client = json!({
        "node": {"id": "n"},
        "genericXdsConfigs": [{"name": "echo-inbound", "xdsConfig": clean}, never_received],
    });
    let documents = [
        json!([clean]),
        json!({"version_info": "1", "resources": [clean]}),
        any(
            "envoy.service.discovery.v3.Resource",
            json!({"resource": clean}),
        ),
        json!({"config": [client, client]}),
    ];
    let texts = documents
        .iter()
        .map(|document| format!("{document:#}"))
        .chain([YAML.into(), format!("---\n{YAML}...\n---\n# Nothing.\n")]);

    for saved in texts.flat_map(|text| as_people_save(&text)) {
        let read = Resource::read_file(write(&folder, "file", saved)).unwrap();
        assert_eq!(
            read.iter().map(routes_in).collect::<Vec<_>>(),
            [routes_in(&resource(&clean))]
        );
    }

    let two_documents = Resource::parse(&format!("{YAML}---\n{YAML}")).unwrap();
    assert_eq!(two_documents.len(), 2);
}

#[test]
fn numbers_may_be_quoted_and_yaml_words_stay_text() {
    let header = |value: &str| {
        let route = format!("match: {{prefix: /, headers: [{{name: x, {value}}}]}}");
        Resource::parse(&format!(
            "'@type': {}\nname: r\nvirtual_hosts: [{{routes: [{{{route}}}]}}]",
            Resource::ROUTES
        ))
    };

    assert_eq!(
        header("range_match: {start: '1', end: '9'}").unwrap(),
        header("range_match: {start: 1, end: 9}").unwrap()
    );
    assert_eq!(
        header("exact_match: no").unwrap(),
        header("exact_match: 'no'").unwrap()
    );

    for number in ["1.10", "007", "0x10", "true"] {
        let read = header(&format!("exact_match: {number}"));
        let quoted = header(&format!("exact_match: '{number}'"));
        if read != quoted {
            assert_has(read.unwrap_err(), &["write text in quotes"]);
        }
    }
}

#[test]
fn mistakes_are_errors_with_their_path() {
    let strict = fixture("listeners/istio-strict-deny-allow.json").to_string();
    for (text, expected) in [
        (
            strict.replace("principalName", "principleName"),
            "httpFilters[0].typedConfig.rules.policies[\"shop-no-batch-streams-0\"].principals[0].andIds.ids[0].orIds.ids[0].authenticated.principleName: ",
        ),
        (strict.replace("\"DENY\"", "\"DENIED\""), "rules.action: "),
        (
            strict.replace("50051}", "\"many\"}"),
            "address.socketAddress.portValue: ",
        ),
        (
            strict.replace("\"prefix\":\"/\"", "\"prefix\":\"/\",\"path\":\"/\""),
            "cannot be set together with",
        ),
        (
            strict.replace("\"filterChains\"", "\"filter_chains\":[],\"filterChains\""),
            "cannot be set together with",
        ),
        (
            strict.replace("\"action\"", "\"action\":\"LOG\",\"action\""),
            "\"action\" appears twice",
        ),
        (strict[..500].into(), "invalid JSON: EOF"),
        (
            YAML.replace("  routes:", "  route:"),
            "virtual_hosts[0].route: VirtualHost has no such field",
        ),
        (
            YAML.replace("name: public", "name: public\n  name: again"),
            "duplicate mapping key: name",
        ),
        (
            format!("{YAML}---\nname: untyped"),
            "document 2: @type: it is missing",
        ),
        (
            json!({"resources": [], "resource": []}).to_string(),
            "resource: unknown field",
        ),
        (format!("// Mine.\n{strict}"), "it starts with a comment"),
        (
            strict.replace("\"rules\":{", "\"@value\":\"\",\"rules\":{"),
            "cannot be set together with @value",
        ),
        (
            json!({"config": [{"genericXdsConfigs": [{"xdsConfg": {}}]}]}).to_string(),
            "config[0].genericXdsConfigs[0].xdsConfg: ",
        ),
        (YAML.replace("name: public", "name: !ENV NAME"), "ENV"),
        ("# Nothing yet.".into(), "it holds no resource"),
    ] {
        assert_has(Resource::parse(&text).expect_err(expected), &[expected]);
    }
}

#[tokio::test]
async fn file_client_reloads_and_keeps_the_last_good_state_through_bad_saves() {
    let folder = tempfile::tempdir().unwrap();
    let socket = bind("127.0.0.1:0");
    let address = socket.local_addr().unwrap();
    let named = |name: &str| {
        let chains = json!([with(chain(json!({})), json!({"name": name}))]);
        with(listener(address, chains), json!({"name": "any name"})).to_string()
    };

    let broken = write(&folder, "l.json", "{");
    let error = FileClient::new([broken], Validator::default()).unwrap_err();
    assert_has(error, &["l.json: invalid JSON"]);

    let paths = [
        write(&folder, "l.json", named("first")),
        write(&folder, "r.yaml", YAML),
    ];
    let files = FileClient::new(&paths, Validator::default()).unwrap();
    let listener = XdsListener::new(socket, files).unwrap();
    let handle = listener.handle();
    let dial = Dial::to(address);
    tokio::spawn(echo_server(Credentials::xds_or_plaintext()).serve(listener));
    handle.active("1").await.unwrap();
    let mut client = dial.connect().await.unwrap();

    for (saved, cause) in [
        (named("half")[..90].into(), "EOF"),
        (String::new(), "no resource"),
        (named("x").replace("Router", "Rooter"), "is not supported"),
    ] {
        std::fs::write(&paths[0], saved).unwrap();
        handle
            .wait_for(|status| {
                status
                    .ambient_error()
                    .is_some_and(|error| error.to_string().contains(cause))
            })
            .await
            .unwrap();
        assert_eq!(dial.chain().await.unwrap(), "first");
    }

    write(&folder, "l.json", named("first"));
    assert_eq!(handle.active("2").await.unwrap().ambient_error(), None);
    assert!(client.is_undisturbed().await);

    write(&folder, "l.json", fixture_at("rds", address).to_string());
    handle.active("3").await.unwrap();
    let call = Call::unary().authority("echo.shop.example");
    assert_eq!(dial.code(&call).await, Some(Code::Ok));

    write(&folder, "l.json", fixture("listeners/rds.json").to_string());
    assert_has(not_serving(&handle).await, &["0.0.0.0:50051", "l.json"]);
}

#[tokio::test]
async fn echo_server_runs_from_a_file_with_no_control_plane() {
    let folder = tempfile::tempdir().unwrap();
    let address = free_address();
    let config = write(
        &folder,
        "l.json",
        fixture_at("istio-plaintext", address).to_string(),
    );
    let mut server = tokio::process::Command::new(example("echo_server"));
    server.args([
        "--listen",
        &address.to_string(),
        "--config",
        &config,
        "--policy-in-place",
        "--drain-spread",
        "1",
        "--tls-inspector",
    ]);
    let mut server = server
        .env_clear()
        .stderr(std::process::Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .unwrap();

    until(async || Dial::to(address).code(&Call::unary()).await == Some(Code::Ok)).await;
    assert_eq!(server.try_wait().unwrap(), None);
}
