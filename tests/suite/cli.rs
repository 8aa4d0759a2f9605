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
    let out = String::from_utf8(output.stdout).unwrap();
    let err = String::from_utf8(output.stderr).unwrap();
    Ran {
        code: output.status.code().unwrap(),
        out,
        err,
    }
}

#[test]
fn every_help_has_an_example() {
    for command in ["", "check", "explain", "status", "debug", "bootstrap"] {
        let help = run(&format!("{command} --help")).out;
        assert_has(help, &[&format!("Example:\n  xds-listener {command}")]);
    }
}

#[test]
fn check_warns_and_its_exit_status_tells_rejected_from_unreadable() {
    let folder = tempfile::tempdir().unwrap();
    let istio = "--bootstrap tests/fixtures/bootstrap/istio-agent.json";
    let jwt = guarded(&[rules("DENY", anything(), json!({"metadata": {}}))]);
    let unreachable = with(
        chain(json!({})),
        json!({"filterChainMatch": {"serverNames": ["a"]}}),
    );
    let doubtful = listener("0.0.0.0:1".parse().unwrap(), json!([jwt, unreachable]));
    let file = write(&folder, "l.json", doubtful.to_string());

    let ran = run(&format!(
        "check {file} tests/fixtures/listeners/rds.json --listen 0.0.0.0:50051 {istio}"
    ));
    assert_eq!(ran.code, 0);
    assert_eq!(ran.err, "");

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
    assert_eq!(ran.code, 1);
    assert_eq!(ran.json()["resources"][0]["verdict"], json!("NACK"));
    assert_eq!(ran.json()["resources"][1]["verdict"], json!("ACK"));

    let valid = fixture("listeners/rds.json");
    for rejected in [
        json!([valid, valid]),
        with(valid.clone(), json!({"name": ""})),
        any("envoy.config.listener.v3.Listner", json!({})),
    ] {
        let file = write(&folder, "l.json", rejected.to_string());
        assert_eq!(run(&format!("check {file}")).code, 1, "{rejected}");
    }

    for unreadable in ["absent.json", "Cargo.toml", "tests"] {
        let ran = run(&format!("check {STRICT} {unreadable}"));
        assert_eq!(ran.code, 2);
        assert_eq!(ran.out, "");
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
    let document = listener("0.0.0.0:80".parse().unwrap(), chains);
    let file = write(&folder, "l.json", document.to_string());

    let missed = run(&format!(
        "explain {file} --from 1.1.1.1:2 --to 10.0.0.1:80 --json"
    ))
    .json();
    assert_eq!(missed["chain"], Value::Null);
    assert_eq!(missed["verdict"], json!("closed"));
    assert_eq!(missed["chains"][0]["lost_at"], json!("prefix_ranges"));
    assert_eq!(missed["chains"][1]["lost_at"], json!("source_ports"));

    let matched = run(&format!(
        "explain {file} --from 1.1.1.1:1 --to 10.0.0.1:80 --json"
    ))
    .json();
    assert_eq!(matched["chain"], "one-port");

    let wrong_port = run(&format!("explain {file} --from 1.1.1.1:1 --to 10.0.0.1:81"));
    assert_has(wrong_port.out, &["closed", "is for 0.0.0.0:80"]);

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
    let inspected = run(&format!("explain {permissive} --tls-inspector")).json();
    assert_eq!(inspected["chain"], "mtls");
    assert_eq!(run(&format!("explain {permissive}")).code, 2);
}

#[test]
fn control_characters_never_reach_the_terminal() {
    let folder = tempfile::tempdir().unwrap();
    let evil = "\x1b[2J\r\u{9b}\u{202e}\x7f";
    let evil_rules = json!({
        "rules": {
            "policies": {
                evil: {"permissions": [anything()], "principals": [{"metadata": {"invert": true}}]},
            },
        },
    });
    let evil_chain = with(guarded(&[evil_rules]), json!({"name": evil}));
    let evil_listener = with(
        listener("0.0.0.0:1".parse().unwrap(), json!([evil_chain])),
        json!({"name": evil}),
    );
    let file = write(&folder, "l.json", evil_listener.to_string());
    let evil_field = with(fixture("listeners/rds.json"), json!({evil: 1}));
    let misspelt = write(&folder, "m.json", evil_field.to_string());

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
        assert!(all.contains("[2J"), "{all:?}");
        let is_printable = |c: char| c == '\n' || (' '..='~').contains(&c);
        assert!(all.chars().all(is_printable), "{all:?}");
    }
    assert_eq!(run(&format!("{explain} --json")).json()["chain"], evil);
}

#[test]
fn printed_copy_reads_back_in_either_format_with_only_the_changes_asked_for() {
    let folder = tempfile::tempdir().unwrap();
    let copy = |source: &str, flags: &str| {
        let ran = run(&format!("debug {source} --listen 127.0.0.1:7 {flags}"));
        write(&folder, "copy", ran.out)
    };
    let verdict = |file: &str, caller: &str| {
        let ran = run(&format!(
            "explain {file} --from 127.0.0.1:1 --to 127.0.0.1:7 --json {caller}"
        ));
        ran.json()["verdict"].take()
    };
    let google = "tests/fixtures/listeners/traffic-director.json";
    let frontend = "--principal spiffe://example-project.svc.id.goog/ns/shop/sa/frontend";

    assert_eq!(
        Resource::read_file(copy(google, "-o yaml")).unwrap(),
        Resource::read_file(copy(google, "-o json")).unwrap()
    );
    assert_eq!(verdict(&copy(google, "-o yaml"), frontend), "allowed");
    assert_eq!(
        verdict(&copy(google, "-o yaml"), "--principal a:b"),
        "denied"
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

    let documents = json!([
        fixture("listeners/rds.json"),
        fixture("routes/echo-inbound.json")
    ]);
    let both = write(&folder, "both", documents.to_string());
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
    let folder = tempfile::tempdir().unwrap();
    let call = "--from 1.1.1.1:1 --to 1.1.1.1:50051";
    let client = |listener| json!({"genericXdsConfigs": [{"xdsConfig": listener}]});
    let clients = ["istio-plaintext", "istio-strict"]
        .map(|name| client(fixture(&format!("listeners/{name}.json"))));
    let dump = write(&folder, "dump", json!({"config": clients}).to_string());

    let ran = run(&format!("explain {dump} {call}"));
    assert_has(ran.out, &["closed", "given twice"]);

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
        json!({
            "tlsCertificates": [{"privateKey": {"inlineString": "SECRET"}}],
            "validationContext": other_roots,
        }),
        json!({}),
    );
    let folder = tempfile::tempdir().unwrap();
    let live = listener(
        "0.0.0.0:1".parse().unwrap(),
        json!([with(by_host, secured)]),
    );
    let file = write(&folder, "live", live.to_string());

    let ran = run(&format!("debug {file} -o json"));
    assert_eq!(ran.code, 0);
    assert!(!ran.out.contains("SECRET"));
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
    // 137 is 128 plus the signal's number, as a shell reports it.
    for (ending, code) in [("exit 7", 7), ("kill -9 $$", 137)] {
        let output = debug(&format!(
            "cat \"$GRPC_XDS_BOOTSTRAP\" >&2 && printf %s \"$XDS_DEBUG_DIR\" && {ending}"
        ));
        let folder = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(code));
        assert!(folder.contains("xds-debug-"));
        assert!(!std::path::Path::new(&folder).exists());
    }

    // 127 is a shell's status for a command that is not found.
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
    let (live, _) = serve(client.clone(), "127.0.0.1:0");
    let (admin, _) = serve_admin(Admin::new().client(client));

    let accepted = plane.set(resource(&fixture_at("istio-strict-deny-allow", live)));
    plane.reply(&accepted).await.unwrap();
    let rejected = plane.set(ListenerSpec::new(live));
    plane.reply(&rejected).await.unwrap_err();

    let status = run(&format!("status {admin}")).out;
    assert_has(
        status,
        &[
            "\"test-node\"",
            "STATE   TYPE      NAME",
            "NACKED  Listener  grpc/server?",
            "filter_chains: it is empty",
        ],
    );

    let entry = run(&format!("status {admin} --json")).json()["clients"][0]["resources"][0].take();
    assert_eq!(entry["version"], json!("1"));
    assert_eq!(entry["rejected_version"], json!("2"));
    assert!(entry["age_seconds"].is_u64());

    let not_admin = run(&format!("status {}", plane.server_uri()));
    assert_has(not_admin.err, &["no CSDS service"]);

    let copy = run(&format!("debug {admin} -o json")).out;
    assert_has(&copy, &["shop-no-batch-streams-0"]);
    assert!(!copy.contains("test-node"));

    let address = free_address();
    let batch = "spiffe://cluster.local/ns/shop/sa/batch";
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
        let line = lines.next_line().await.unwrap().unwrap();
        if let Some((_, folder)) = line.split_once("XDS_DEBUG_DIR=") {
            break std::path::PathBuf::from(folder);
        }
    };
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
    let caller = |n| {
        let roots = read("ca.pem");
        let pem = read(&format!("client-{n}.pem"));
        let key = read(&format!("client-{n}.key"));
        Dial::to(address).tls(&roots, Some((&pem, &key)))
    };

    until(async || !caller(1).is_refused().await).await;
    let outcomes = [
        caller(1).code(&Call::streaming()).await,
        caller(2).code(&Call::unary()).await,
        caller(2).code(&Call::streaming()).await,
    ];
    let pid = Pid::from_raw(debug.id().unwrap() as i32).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(
        outcomes,
        [Some(Code::Ok), Some(Code::Ok), Some(Code::PermissionDenied)]
    );
    assert_eq!(debug.wait().await.unwrap().code(), Some(0));
    assert!(!folder.exists());
    assert_eq!(plane.streams_opened(), 1);
}

#[test]
fn yaml_copy_reads_back_the_same_whatever_the_names() {
    let folder = tempfile::tempdir().unwrap();
    for name in [
        "a\u{202e}b",
        "on",
        "1",
        "<<",
        "null",
        "x\u{1b}\u{7f}: y",
        "\u{85}",
        " a\n\n",
        "a\\u0041",
    ] {
        let filter = any(RBAC, json!({"rules": {"policies": {name: {}}}}));
        let mut chain = guarded(&[filter]);
        chain["name"] = name.into();
        let original = listener("0.0.0.0:1".parse().unwrap(), json!([chain]));
        let file = write(&folder, "l.json", original.to_string());

        let copy =
            |format| Resource::parse(&run(&format!("debug {file} -o {format}")).out).unwrap();
        assert_eq!(copy("yaml"), copy("json"), "{name:?}");
    }
}
