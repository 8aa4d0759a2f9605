//! mTLS load under every fault at once. `SOAK_SECONDS` sets its length; the default is ten minutes.
//!
//! `cargo test --test suite -- --ignored --nocapture soak`

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::Code;
use xds_listener::testing::*;

use crate::echo::{STREAMING, UNARY};
use crate::support::frames::*;
use crate::support::json::{bootstrap, file_watcher};
use crate::support::*;

const BATCH: &str = "spiffe://cluster.local/ns/shop/sa/batch";

pub(crate) fn resident_kib() -> usize {
    let pid = std::process::id().to_string();
    let output = std::process::Command::new("ps")
        .args(["-o", "rss=", "-p", &pid])
        .output();
    let text = String::from_utf8(output.unwrap().stdout).unwrap();
    text.trim().parse().unwrap()
}

#[derive(Clone, Default)]
struct Tally(Arc<Mutex<BTreeMap<&'static str, u64>>>);

impl Tally {
    fn add(&self, what: &'static str) {
        *self.0.lock().entry(what).or_default() += 1;
    }
}

/// Calls until `end`, on a new connection whenever the server drains the last.
async fn call(dial: Dial, is_allowed: bool, end: Instant, tally: Tally) {
    while Instant::now() < end {
        let client = match dial.connect().await {
            Ok(client) => client,
            Err(_) => {
                tally.add("connections lost to exhaustion or to a drain before their first RPC");
                sleep(SECOND / 20).await;
                continue;
            }
        };
        for _ in (0..2000).take_while(|_| Instant::now() < end) {
            match client.call(&Call::unary(), "hello").await {
                Ok(reply) if is_allowed && reply == "hello" => tally.add("allowed RPCs served"),
                Err(status) if !is_allowed && status.code() == Code::PermissionDenied => {
                    tally.add("denied RPCs denied")
                }
                Err(status) if status.code() == client::LOST => {
                    tally.add("streams that a GOAWAY left out");
                    break;
                }
                other => panic!("allowed: {is_allowed}, but {other:?}"),
            }
        }
    }
}

async fn misbehave(dial: &Dial, tally: &Tally) -> Option<()> {
    let stalled: Vec<_> = [dial.tcp().await.ok()?, dial.tcp().await.ok()?].into();
    tally.add("rounds of stalled handshakes");

    let junk: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..))
        .take(2000)
        .collect();
    dial.tcp().await.ok()?.write_all(&junk).await.ok()?;
    tally.add("rounds of junk");

    let connector = tokio_rustls::TlsConnector::from(Arc::new(dial.tls.clone()?));
    let mut stream = connector
        .connect("localhost".try_into().ok()?, dial.tcp().await.ok()?)
        .await
        .ok()?;
    // A client's streams have odd numbers. Error code 8 is CANCEL.
    let resets = (0..500).flat_map(|n| {
        [
            headers(2 * n + 1, STREAMING, &[(":authority", "a")]),
            frame(RST_STREAM, 0, 2 * n + 1, &[0, 0, 0, 8]),
        ]
        .concat()
    });
    let bytes = PREFACE.iter().copied().chain(resets).collect::<Vec<_>>();
    let _ = stream.write_all(&bytes).await;
    tally.add("rounds of rapid resets");

    for stream in stalled {
        rest_of(stream).await;
    }
    Some(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes ten minutes"]
async fn soak() {
    static HANDLED: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
    if let Some(output) = in_child("ulimit -n 256") {
        return print!("{}", String::from_utf8_lossy(&output.stdout));
    }

    let seconds = std::env::var("SOAK_SECONDS").map_or(600, |seconds| seconds.parse().unwrap());
    let length = Duration::from_secs(seconds);
    let plane = ControlPlane::start().await.unwrap();
    let mesh = Authority::new();
    let folder = tempfile::tempdir().unwrap();
    let tally = Tally::default();
    let files = file_watcher(write_certificate(&folder, &mesh.issue(&["localhost"])));
    let providers = json!({"certificate_providers": {"default": files}});
    let client = crate::ads::builder(&bootstrap(plane.server_uri(), providers))
        .build()
        .unwrap();
    let listener = xds_listener::XdsListener::builder()
        .handshake_timeout(3 * SECOND)
        .build(bind("127.0.0.1:0"), client)
        .unwrap();
    let address = listener.local_addr();
    let handle = listener.handle();
    let counting = crate::echo::EchoServer(|request| {
        HANDLED.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        request.into_inner()
    });
    let server = xds_listener::XdsServer::builder(xds_listener::Credentials::xds_only())
        .add_service(counting);
    tokio::spawn(server.serve(listener));

    let rbac = |round: u32| {
        RbacSpec::allow().policy(&round.to_string(), PolicySpec::any().principal(FRONTEND))
    };
    let routes = |round| {
        RoutesSpec::new("r").host(
            "*",
            [
                RouteSpec::path(UNARY).rbac("authz", rbac(round)),
                RouteSpec::prefix("/"),
            ],
        )
    };
    let spec = |round| {
        let chain = ChainSpec::new("a")
            .mtls("default")
            .rds("r")
            .rbac("authz", rbac(round));
        ListenerSpec::new(address).chain(chain)
    };

    plane.set(routes(0));
    handle.active(&plane.set(spec(0))).await.unwrap();
    let dial = |name| Dial::to(address).identity(&mesh.issue(&[name]));

    let mut round = 0;
    let mut run_for = async |length| {
        let end = Instant::now() + length;
        let mut load = JoinSet::new();
        for name in [
            FRONTEND, FRONTEND, FRONTEND, FRONTEND, FRONTEND, FRONTEND, BATCH, BATCH,
        ] {
            load.spawn(call(dial(name), name == FRONTEND, end, tally.clone()));
        }

        while Instant::now() < end {
            round += 1;
            let attacker = dial(FRONTEND);
            let tally_ = tally.clone();
            load.spawn(async move { _ = misbehave(&attacker, &tally_).await });

            plane.set(routes(round));
            tally.add("route updates");
            sleep(SECOND / 2).await;

            handle.active(&plane.set(spec(round))).await.unwrap();
            tally.add("Listener updates");
            write_certificate(&folder, &mesh.issue(&["localhost"]));
            tally.add("certificate rotations");
            sleep(SECOND / 2).await;

            if round % 12 == 0 {
                plane.end_streams();
                tally.add("control plane restarts");
            } else if round % 5 == 0 {
                let socket = tokio::net::TcpSocket::new_v4().unwrap();
                let _hoard: Vec<_> =
                    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
                let _waiting = socket.connect(address).await;
                sleep(SECOND / 2).await;
                tally.add("descriptor exhaustions");
            }
            while let Some(ended) = load.try_join_next() {
                ended.unwrap();
            }
        }

        load.join_all().await;
        until(async || {
            handle.stats().connections.open == 0 && handle.status().ambient_error().is_none()
        })
        .await;
        sleep(SECOND).await;
        (alive_tasks(), open_descriptors(), resident_kib())
    };
    // The allocator's arenas and the threads' stacks fill up first.
    let before = run_for(length / 10).await;
    let after = run_for(length).await;

    let counts = tally.0.lock().clone();
    let stats = handle.stats();
    println!(
        "{counts:#?}\n{:?}\naccept errors: {}\n(tasks, descriptors, KiB) before {before:?}, after {after:?}",
        stats.connections, stats.accept_errors
    );
    assert_eq!(
        counts["allowed RPCs served"],
        HANDLED.load(std::sync::atomic::Ordering::SeqCst),
        "an RPC was handled but not answered"
    );
    let (tasks_before, descriptors_before, kib_before) = before;
    let (tasks_after, descriptors_after, kib_after) = after;
    assert_eq!(tasks_after, tasks_before);
    assert_eq!(descriptors_after, descriptors_before);
    assert!(kib_after < kib_before + kib_before / 4);
}
