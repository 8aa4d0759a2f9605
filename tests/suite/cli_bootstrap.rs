//! `bootstrap`, and the formats of container metadata that it reads.

use serde_json::{Value, json};

use crate::cli::{Ran, run};
use crate::support::*;

/// An `@` in `flags` stands for the folder of fixtures.
fn bootstrap(flags: &str) -> Ran {
    let flags = flags.replace('@', "tests/fixtures/workload/");
    run(&format!("bootstrap --server 127.0.0.1:1 {flags}"))
}

fn metadata(flags: &str) -> Value {
    bootstrap(flags).json()["node"]["metadata"].take()
}

#[test]
fn downward_api_files_and_only_the_annotations_asked_for() {
    let labels = json!({
        "app": "echo",
        "app.kubernetes.io/version": "1.4.2",
        "canary": "",
        "pod-template-hash": "6d5f7c9b84",
        "version": "v1",
    });
    assert_eq!(
        metadata("--labels @labels --annotations @annotations"),
        json!({"LABELS": labels})
    );

    let expected = json!({
        "example.com/query": "a=b&c=d",
        "example.com/escapes": "tab\there back\\slash esc\x1b nbsp\u{a0} café",
        "proxy.istio.io/config": "holdApplicationUntilProxyStarts: true\nterminationDrainDuration: 30s\n",
    });
    let asked: String = expected
        .as_object()
        .unwrap()
        .keys()
        .map(|key| format!(" --annotation {key}"))
        .collect();
    assert_eq!(
        metadata(&format!("--annotations @annotations {asked}"))["ANNOTATIONS"],
        expected
    );
    assert_has(
        bootstrap("--annotations @annotations --annotation typo").err,
        &["no source has the annotation \"typo\""],
    );

    let folder = tempfile::tempdir().unwrap();
    let text = std::fs::read_to_string("tests/fixtures/workload/labels").unwrap();
    for saved in as_people_save(&text)
        .into_iter()
        .chain([text.replace('\n', "\r").into()])
    {
        let file = write(&folder, "labels", saved);
        assert_eq!(metadata(&format!("--labels {file}"))["LABELS"], labels);
    }
    let escaped = write(&folder, "labels", r#"a="\xc3\xa9\U0001f600""#);
    let found = metadata(&format!("--labels {escaped}"));
    assert_eq!(found["LABELS"]["a"], "é😀");

    let empty = write(&folder, "labels", "");
    assert_eq!(metadata(&format!("--labels {empty}")), json!({}));
}

#[test]
fn image_and_container_inspection() {
    let image = metadata("--image-config @oci-image-config.json");
    assert_eq!(image["LABELS"].as_object().unwrap().len(), 4);
    assert_eq!(
        image["BUILD"]["revision"],
        json!("0123456789abcdef0123456789abcdef01234567")
    );

    let container = metadata("--docker-inspect @docker-inspect.json");
    assert_eq!(container["INSTANCE_IPS"], json!("172.18.0.5"));
    assert_eq!(container["NAME"], json!("echo"));
    assert_eq!(container["BUILD"]["version"], json!("1.4.2"));

    let sandbox = metadata(
        "--docker-inspect @docker-inspect-pod-sandbox.json --annotation inject.istio.io/templates",
    );
    assert_eq!(
        sandbox,
        json!({
            "LABELS": {"app": "echo", "version": "v1"},
            "ANNOTATIONS": {"inject.istio.io/templates": "grpc-agent"},
            "NAME": "echo-6d5f7c9b84-abcde",
            "NAMESPACE": "shop",
        })
    );
}

#[test]
fn cni_results_give_the_pods_addresses_and_later_sources_win() {
    for file in [
        "cni-result-0.2.0.json",
        "cni-result-0.4.0.json",
        "cni-cache-1.1.0.json",
    ] {
        assert_eq!(
            metadata(&format!("--cni-result @{file}"))["INSTANCE_IPS"],
            "10.244.1.17,fd00:10:244:1::17"
        );
    }

    let all = metadata(
        "--docker-inspect @docker-inspect.json --cni-result @cni-cache-1.1.0.json --labels @labels --label app=mine",
    );
    assert_eq!(all["INSTANCE_IPS"], "10.244.1.17,fd00:10:244:1::17");
    assert_eq!(all["NAME"], "echo-6d5f7c9b84-abcde");
    assert_eq!(all["NAMESPACE"], "shop");
    assert_eq!(all["LABELS"]["app"], "mine");
}

#[test]
fn listen_is_checked_against_addresses_and_published_ports() {
    // An empty `doubt` means that nothing is printed.
    for (source, listen, doubt) in [
        (
            "--docker-inspect @docker-inspect.json",
            "172.18.0.5:50051",
            "",
        ),
        ("--docker-inspect @docker-inspect.json", "0.0.0.0:50052", ""),
        (
            "--docker-inspect @docker-inspect.json",
            "0.0.0.0:32768",
            "32768 is the host's port; the server binds 50051",
        ),
        (
            "--docker-inspect @docker-inspect-pod-sandbox.json",
            "0.0.0.0:30051",
            "the server binds 50051",
        ),
        (
            "--cni-result @cni-cache-1.1.0.json",
            "[::]:30051",
            "the server binds 50051",
        ),
        (
            "--cni-result @cni-result-0.4.0.json",
            "10.244.1.1:50051",
            "does not have the address 10.244.1.1",
        ),
    ] {
        let ran = bootstrap(&format!("{source} --listen {listen}"));
        assert!(ran.err.contains(doubt), "{listen}: {}", ran.err);
        assert_eq!(
            ran.err.is_empty(),
            doubt.is_empty(),
            "{listen}: {}",
            ran.err
        );
    }
}

#[test]
fn presets_shape_the_node_and_plaintext_is_the_default_only_on_this_machine() {
    let istio =
        bootstrap("--preset istio --cni-result @cni-cache-1.1.0.json --labels @labels").json();
    let agents = crate::support::json::fixture("bootstrap/istio-agent.json");
    for pointer in [
        "/node/id",
        "/node/metadata/GENERATOR",
        "/node/metadata/CLUSTER_ID",
        "/certificate_providers",
        "/server_listener_resource_name_template",
    ] {
        let expected = agents.pointer(pointer).expect(pointer);
        assert_eq!(istio.pointer(pointer), Some(expected));
    }
    assert_eq!(
        istio["node"]["metadata"]["LABELS"].get("pod-template-hash"),
        None
    );
    assert_has(bootstrap("--preset istio").err, &["give --ip"]);

    let google = bootstrap(
        "--preset google --project-number 12 --network mesh:m --label app=echo --ip 10.0.0.1",
    )
    .json();
    assert_has(
        &google["node"]["id"],
        &["projects/12/networks/mesh:m/nodes/"],
    );
    assert_eq!(google["node"]["metadata"]["app"], "echo");
    assert_eq!(google["node"]["metadata"]["INSTANCE_IP"], "10.0.0.1");

    let credentials =
        |bootstrap: Value| bootstrap["xds_servers"][0]["channel_creds"][0]["type"].clone();
    let remote = run("bootstrap --server plane.example:443").json();
    assert_eq!(credentials(google), "google_default");
    assert_eq!(credentials(istio), "insecure");
    assert_eq!(credentials(remote), "tls");
    assert_has(
        run("bootstrap --server http://plane").err,
        &["not a supported gRPC target"],
    );
}

#[test]
fn bad_input_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    for (flag, text, cause) in [
        (
            "cni-result",
            r#"{"cniVersion": "1.2.0", "ips": []}"#,
            "cniVersion \"1.2.0\" is not supported",
        ),
        (
            "cni-result",
            r#"{"code": 7, "msg": "no addresses left"}"#,
            "no addresses left",
        ),
        (
            "cni-result",
            r#"{"cniVersion": "0.2.0", "ips": [{"address": "10.0.0.1/8"}]}"#,
            "no address of the pod in ip4 or ip6",
        ),
        (
            "cni-result",
            r#"{"cniVersion": "1.0.0", "ips": [{"address": "10.0.0.1/8", "interface": 3}]}"#,
            "no interface 3",
        ),
        ("cni-result", r#"{"kind": "cniCacheV2"}"#, "cniCacheV2"),
        ("docker-inspect", "[{}, {}]", "exactly one container"),
        (
            "docker-inspect",
            r#"[{"Config": {"Labels": {"a": 1}}}]"#,
            "Config.Labels.a: ",
        ),
        (
            "image-config",
            r#"{"config": {"digest": "sha256:1"}}"#,
            "manifest",
        ),
        (
            "image-config",
            r#"[{"Config": {}, "NetworkSettings": {}}]"#,
            "give it to --docker-inspect",
        ),
        ("labels", "a=\"1\"\nb=2", "line 2: expected key=\"value\""),
        ("labels", "a=\"1\"\na=\"2\"", "appears twice"),
        ("labels", r#"a="\ud83d\ude00""#, "not a code point"),
        ("labels", r#"a="\/""#, "unknown escape"),
    ] {
        let file = write(&folder, "input", text);
        let ran = bootstrap(&format!("--{flag} {file}"));
        assert_eq!(ran.code, 2, "{text}");
        assert_eq!(ran.out, "", "{text}");
        assert_has(ran.err, &["input: ", cause]);
    }
}

#[test]
fn older_and_sparser_descriptions_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let read = |flag: &str, content: Value| {
        let file = write(&folder, "file", content.to_string());
        metadata(&format!("--{flag} {file}"))
    };

    let podman = json!({
        "Config": {},
        "NetworkSettings": {"IPAddress": "10.88.0.7", "GlobalIPv6Address": "fd00::7"},
    });
    assert_eq!(
        read("docker-inspect", podman)["INSTANCE_IPS"],
        "10.88.0.7,fd00::7"
    );

    let cni = json!({"ips": [{"address": "10.4.0.7/16", "interface": -1}]});
    assert_eq!(read("cni-result", cni)["INSTANCE_IPS"], "10.4.0.7");

    let image = json!({"architecture": "amd64", "rootfs": {}});
    assert_eq!(read("image-config", image), json!({}));
}

#[test]
fn istio_preset_writes_the_credentials_for_the_tls_port() {
    let istio = "--preset istio --node-id n --server-ca ca.pem";
    assert_has(bootstrap(istio).err, &["--token-file"]);

    let ran = bootstrap(&format!(
        "{istio} --token-file token --client-cert c.pem --client-key k.pem"
    ));
    let server = &ran.json()["xds_servers"][0];
    let files = json!({
        "ca_certificate_file": "ca.pem",
        "certificate_file": "c.pem",
        "private_key_file": "k.pem",
    });
    assert_eq!(
        server["channel_creds"],
        json!([{"type": "tls", "config": files}])
    );
    assert_eq!(server["call_creds"][0]["config"]["jwt_token_file"], "token");

    xds_listener::Bootstrap::from_json(&ran.out).unwrap();
    assert_has(
        bootstrap("--token-file token --channel-creds insecure").err,
        &["needs TLS"],
    );
}
