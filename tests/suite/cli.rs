//! `check`, `explain`, `status` and `debug`.

use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::observability::serve_admin;
use crate::support::json::*;
use crate::support::*;

const PROGRAM: &str = env!("CARGO_BIN_EXE_xds-listener");
const STRICT: &str = "tests/fixtures/listeners/istio-strict-deny-allow.json";

pub(crate) struct Ran {
    pub(crate) code: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Ran {
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}{}", self.out, self.err))
    }
}

/// The arguments are the words of `line`.
pub(crate) fn run(line: &str) -> Ran {
    let output = Command::new(PROGRAM)
        .args(line.split_whitespace())
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran {
        code: output.status.code().unwrap(),
        out,
        err,
    }
}

#[test]
fn every_help_has_an_example() {
    for command in ["", "check", "explain", "status", "debug", "bootstrap"] {
        assert_has(
            run(&format!("{command} --help")).out,
            &[&format!("Example:\n  xds-listener {command}")],
        );
    }
}

#[test]
fn check_warns_and_its_exit_status_tells_rejected_from_unreadable() {
    let (folder, istio) = (
        tempfile::tempdir().unwrap(),
        "--bootstrap tests/fixtures/bootstrap/istio-agent.json",
    );
    let jwt = guarded(&[rules("DENY", anything(), json!({"metadata": {}}))]);
    let unreachable = with(
        chain(json!({})),
        json!({"filterChainMatch": {"serverNames": ["a"]}}),
    );
    let file = write(
        &folder,
        "l.json",
        listener("0.0.0.0:1".parse().unwrap(), json!([jwt, unreachable])).to_string(),
    );
    let ran = run(&format!(
        "check {file} tests/fixtures/listeners/rds.json --listen 0.0.0.0:50051 {istio}"
    ));
    assert_eq!((ran.code, &*ran.err), (0, ""));
    let warnings = [
        "it tests metadata",
        "filter_chains[1] \"a\": no connection can match it",
        "it is for 0.0.0.0:1,",
        "no valid route configuration \"echo-inbound\"",
        "asks for \"xds.istio.io/",
    ];
    assert_has(ran.out, &warnings);

    let google = "tests/fixtures/listeners/traffic-director.json";
    assert_eq!(run(&format!("check {google}")).code, 0);
    let ran = run(&format!("check {google} {STRICT} {istio} --json"));
    assert_eq!(
        (
            ran.code,
            &ran.json()["resources"][0]["verdict"],
            &ran.json()["resources"][1]["verdict"]
        ),
        (1, &json!("NACK"), &json!("ACK"))
    );
    let valid = fixture("listeners/rds.json");
    for rejected in [
        json!([valid, valid]),
        with(valid.clone(), json!({"name": ""})),
        any("envoy.config.listener.v3.Listner", json!({})),
    ] {
        assert_eq!(
            run(&format!(
                "check {}",
                write(&folder, "l.json", rejected.to_string())
            ))
            .code,
            1,
            "{rejected}"
        );
    }
    for unreadable in ["absent.json", "Cargo.toml", "tests"] {
        let ran = run(&format!("check {STRICT} {unreadable}"));
        assert_eq!((ran.code, &*ran.out), (2, ""));
        assert_has(ran.err, &[unreadable]);
    }
}

#[test]
fn explain_shows_where_each_chain_lost_and_the_deciding_policy() {
    let folder = tempfile::tempdir().unwrap();
    let named = |name: &str, matcher| {
        with(
            chain(json!({})),
            json!({"name": name, "filterChainMatch": matcher}),
        )
    };
    let near = json!([{"addressPrefix": "10.0.0.0", "prefixLen": 8}]);
    let chains = json!([
        named("any", json!({})),
        named(
            "one-port",
            json!({"prefixRanges": near, "sourcePorts": [1]})
        )
    ]);
    let file = write(
        &folder,
        "l.json",
        listener("0.0.0.0:80".parse().unwrap(), chains).to_string(),
    );
    let missed = run(&format!(
        "explain {file} --from 1.1.1.1:2 --to 10.0.0.1:80 --json"
    ))
    .json();
    assert_eq!(
        (&missed["chain"], &missed["verdict"]),
        (&Value::Null, &json!("closed"))
    );
    assert_eq!(
        (
            &missed["chains"][0]["lost_at"],
            &missed["chains"][1]["lost_at"]
        ),
        (&json!("prefix_ranges"), &json!("source_ports"))
    );
    assert_eq!(
        run(&format!(
            "explain {file} --from 1.1.1.1:1 --to 10.0.0.1:80 --json"
        ))
        .json()["chain"],
        "one-port"
    );
    assert_has(
        run(&format!("explain {file} --from 1.1.1.1:1 --to 10.0.0.1:81")).out,
        &["closed", "is for 0.0.0.0:80"],
    );

    let call = "--method /a.B/BidirectionalStreamingEcho --principal spiffe://cluster.local/ns/shop/sa/batch";
    let ran = run(&format!(
        "explain {STRICT} --from 1.1.1.1:1 --to 10.0.0.1:50051 {call}"
    ));
    assert_has(
        ran.out,
        &[
            "\"inbound-mtls\"",
            "virtual host  *",
            "policy \"shop-no-batch-streams-0\" matches",
            "verdict       denied",
        ],
    );
    let permissive = "tests/fixtures/listeners/permissive-tls-inspector.json --from 1.1.1.1:1 --to 10.0.0.1:50051 --json --sni a --alpn h2";
    assert_eq!(
        run(&format!("explain {permissive} --tls-inspector")).json()["chain"],
        "mtls"
    );
    assert_eq!(run(&format!("explain {permissive}")).code, 2);
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let (folder, evil) = (tempfile::tempdir().unwrap(), "\x1b[2J\r\u{9b}\u{202e}\x7f");
    let evil_chain = with(
        guarded(&[
            json!({"rules": {"policies": {evil: {"permissions": [anything()], "principals": [{"metadata": {"invert": true}}]}}}}),
        ]),
        json!({"name": evil}),
    );
    let file = write(
        &folder,
        "l.json",
        with(
            listener("0.0.0.0:1".parse().unwrap(), json!([evil_chain])),
            json!({"name": evil}),
        )
        .to_string(),
    );
    let misspelt = write(
        &folder,
        "m.json",
        with(fixture("listeners/rds.json"), json!({evil: 1})).to_string(),
    );
    let explain = format!("explain {file} --from 1.1.1.1:1 --to 1.1.1.1:1");
    for line in [
        format!("check {file}"),
        format!("check {file} --json"),
        format!("check {misspelt}"),
        format!("debug {file} -o yaml"),
        format!("{explain} --json"),
        explain.clone(),
    ] {
        let ran = run(&line);
        let all = ran.out + &ran.err;
        assert!(
            all.contains("[2J") && all.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
            "{all:?}"
        );
    }
    assert_eq!(run(&format!("{explain} --json")).json()["chain"], evil);
}

#[test]
fn printed_copy_reads_back_in_either_format_with_only_the_changes_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let copy = |source: &str, flags: &str| {
        write(
            &folder,
            "copy",
            run(&format!("debug {source} --listen 127.0.0.1:7 {flags}")).out,
        )
    };
    let verdict = |file: &str, caller: &str| {
        run(&format!(
            "explain {file} --from 127.0.0.1:1 --to 127.0.0.1:7 --json {caller}"
        ))
        .json()["verdict"]
            .take()
    };
    let (google, frontend) = (
        "tests/fixtures/listeners/traffic-director.json",
        "--principal spiffe://example-project.svc.id.goog/ns/shop/sa/frontend",
    );
    assert_eq!(
        Resource::read_file(copy(google, "-o yaml")).unwrap(),
        Resource::read_file(copy(google, "-o json")).unwrap()
    );
    assert_eq!(
        [
            verdict(&copy(google, "-o yaml"), frontend),
            verdict(&copy(google, "-o yaml"), "--principal a:b")
        ],
        ["allowed", "denied"]
    );
    assert_eq!(
        verdict(&copy(google, "-o yaml --no-rbac"), "--principal a:b"),
        "allowed"
    );
    assert_eq!(verdict(&copy(google, "-o json --plaintext"), ""), "denied");
    assert_eq!(
        verdict(&copy(google, "-o json --plaintext --no-rbac"), ""),
        "allowed"
    );
    let both = write(
        &folder,
        "both",
        json!([
            fixture("listeners/rds.json"),
            fixture("routes/echo-inbound.json")
        ])
        .to_string(),
    );
    assert_eq!(
        verdict(&copy(&both, "-o yaml"), "--authority a.internal.example"),
        "denied"
    );
    assert_eq!(
        verdict(
            &copy(&both, "-o yaml --no-rbac"),
            "--authority a.internal.example"
        ),
        "allowed"
    );
}

#[test]
fn rival_resources_of_one_name_are_not_chosen_between() {
    let (folder, call) = (
        tempfile::tempdir().unwrap(),
        "--from 1.1.1.1:1 --to 1.1.1.1:50051",
    );
    let client = |listener| json!({"genericXdsConfigs": [{"xdsConfig": listener}]});
    let clients = ["istio-plaintext", "istio-strict"]
        .map(|name| client(fixture(&format!("listeners/{name}.json"))));
    let dump = write(&folder, "dump", json!({"config": clients}).to_string());
    assert_has(
        run(&format!("explain {dump} {call}")).out,
        &["closed", "given twice"],
    );
    let twice = "tests/fixtures/listeners/rds.json tests/fixtures/routes/echo-inbound.json tests/fixtures/routes/echo-inbound.json";
    assert_has(run(&format!("check {twice}")).err, &["several files"]);
    assert_eq!(run(&format!("explain {twice} {call}")).code, 2);
}

#[test]
fn copy_drops_inline_keys_and_warns_where_it_may_differ() {
    let by_host = guarded(&[rules(
        "DENY",
        json!({"header": {"name": ":authority", "suffixMatch": ":1"}}),
        anything(),
    )]);
    let other_roots = json!({"caCertificateProviderInstance": {"instanceName": "other"}});
    let secured = tls(
        json!({"tlsCertificates": [{"privateKey": {"inlineString": "SECRET"}}], "validationContext": other_roots}),
        json!({}),
    );
    let (folder, live) = (
        tempfile::tempdir().unwrap(),
        listener(
            "0.0.0.0:1".parse().unwrap(),
            json!([with(by_host, secured)]),
        ),
    );
    let ran = run(&format!(
        "debug {} -o json",
        write(&folder, "live", live.to_string())
    ));
    assert!(ran.code == 0 && !ran.out.contains("SECRET"));
    assert_has(
        ran.err,
        &[
            "rules depend on :authority",
            "several certificate providers",
        ],
    );
}

#[test]
fn debug_passes_on_the_exit_status_and_cleans_up() {
    let debug = |script: &str| {
        Command::new(PROGRAM)
            .args(["debug", STRICT, "--", "sh", "-c", script])
            .output()
            .unwrap()
    };
    for (ending, code) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let output = debug(&format!(
            "cat \"$GRPC_XDS_BOOTSTRAP\" >&2 && printf %s \"$XDS_DEBUG_DIR\" && {ending}"
        ));
        let folder = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(folder.contains("xds-debug-") && !std::path::Path::new(&folder).exists());
    }
    assert_eq!(
        run(&format!("debug {STRICT} -- /no/such/program")).code,
        127
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn status_reads_a_live_server_and_debug_copies_it() {
    let plane = ControlPlane::start().await.unwrap();
    let validator =
        Validator::builder().certificate_provider("default", Authority::new().issue(&[]));
    let client = AdsClient::builder(plane.bootstrap())
        .validator(validator)
        .build()
        .unwrap();
    let ((live, _), (admin, _)) = (
        serve(client.clone(), "127.0.0.1:0"),
        serve_admin(Admin::new().client(client)),
    );
    plane
        .reply(&plane.set(resource(&fixture_at("istio-strict-deny-allow", live))))
        .await
        .unwrap();
    plane
        .reply(&plane.set(ListenerSpec::new(live)))
        .await
        .unwrap_err();

    assert_has(
        run(&format!("status {admin}")).out,
        &[
            "\"test-node\"",
            "STATE   TYPE      NAME",
            "NACKED  Listener  grpc/server?",
            "filter_chains: it is empty",
        ],
    );
    let entry = run(&format!("status {admin} --json")).json()["clients"][0]["resources"][0].take();
    assert_eq!(
        (
            &entry["version"],
            &entry["rejected_version"],
            entry["age_seconds"].is_u64()
        ),
        (&json!("1"), &json!("2"), true)
    );
    assert_has(
        run(&format!("status {}", plane.server_uri())).err,
        &["no CSDS service"],
    );
    let copy = run(&format!("debug {admin} -o json")).out;
    assert_has(&copy, &["shop-no-batch-streams-0"]);
    assert!(!copy.contains("test-node"));

    let (address, batch) = (free_address(), "spiffe://cluster.local/ns/shop/sa/batch");
    let line =
        format!("debug {admin} --listen {address} --principal {FRONTEND} --principal {batch} --");
    let mut debug = tokio::process::Command::new(PROGRAM);
    debug
        .args(line.split(' '))
        .arg(example("echo_server"))
        .args(["--listen", &address.to_string(), "--xds-credentials"]);
    let mut debug = debug
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(debug.stderr.take().unwrap()).lines();
    let folder = loop {
        if let Some((_, folder)) = lines
            .next_line()
            .await
            .unwrap()
            .unwrap()
            .split_once("XDS_DEBUG_DIR=")
        {
            break std::path::PathBuf::from(folder);
        }
    };
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    let caller = |n| {
        Dial::to(address).tls(
            &read("ca.pem"),
            Some((
                &read(&format!("client-{n}.pem")),
                &read(&format!("client-{n}.key")),
            )),
        )
    };
    until(async || !caller(1).is_refused().await).await;
    let outcomes = [
        caller(1).code(&Call::streaming()).await,
        caller(2).code(&Call::unary()).await,
        caller(2).code(&Call::streaming()).await,
    ];
    kill_process(
        Pid::from_raw(debug.id().unwrap() as i32).unwrap(),
        Signal::TERM,
    )
    .unwrap();
    assert_eq!(
        outcomes,
        [Some(Code::Ok), Some(Code::Ok), Some(Code::PermissionDenied)]
    );
    assert_eq!(debug.wait().await.unwrap().code(), Some(0));
    assert!(!folder.exists() && plane.streams_opened() == 1);
}
