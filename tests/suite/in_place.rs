//! Policy in place, spread drains and shadow rules.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use http_body::Frame;
use tokio::task::JoinSet;
use tokio_stream::StreamExt;
use tonic::Code;
use tonic::body::Body;
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::client::LOST;
use crate::support::*;

fn denying(tenant: &str) -> ChainSpec {
    ChainSpec::new("a").rbac(
        "authz",
        RbacSpec::deny().policy("p", PolicySpec::any().header("tenant", tenant)),
    )
}

fn of(tenant: &str) -> Call {
    Call::streaming().header("tenant", tenant)
}

#[tokio::test(flavor = "multi_thread")]
async fn hundred_edits_under_load_close_nothing_and_never_use_an_older_policy() {
    const EDITS: u64 = 100;
    // Edit N lets in only the tickets from N on.
    let edit = |n: u64| {
        let mut rbac = RbacSpec::deny();
        for old in 0..n {
            let ticket = old.to_string();
            rbac = rbac.policy(&ticket, PolicySpec::any().header("ticket", &ticket));
        }
        ChainSpec::new("a").rbac("authz", rbac)
    };
    let rig = Rig::with(XdsListener::builder().policy_in_place(true)).await;
    rig.apply_chain(edit(1)).await;

    let active = Arc::new(AtomicU64::new(1));
    let rounds = Arc::new(AtomicU64::new(0));
    let mut load = JoinSet::new();
    for _ in 0..100 {
        let mut client = rig.connect().await;
        let active = active.clone();
        let rounds = rounds.clone();
        load.spawn(async move {
            while let edit @ ..=EDITS = active.load(Ordering::SeqCst) {
                let outdated = Call::unary().header("ticket", (edit - 1).to_string());
                assert_eq!(client.code(&outdated).await, Code::PermissionDenied);
                let valid = Call::unary().header("ticket", "always");
                assert_eq!(client.code(&valid).await, Code::Ok);
                rounds.fetch_add(1, Ordering::SeqCst);
            }
            assert!(client.is_undisturbed().await);
        });
    }

    for n in 2..=EDITS + 1 {
        let before = rounds.load(Ordering::SeqCst);
        until(async || rounds.load(Ordering::SeqCst) >= before + 20).await;
        rig.apply_chain(edit(n)).await;
        active.store(n, Ordering::SeqCst);
    }
    load.join_all().await;

    let counts = rig.handle.stats().connections;
    assert_eq!(counts.accepted, 100);
    assert_eq!(counts.drained, 0);
}

#[tokio::test]
async fn running_stream_that_is_now_denied_ends_after_the_grace_time_and_the_others_run_on() {
    let rig = Rig::with(XdsListener::builder().policy_in_place(true)).await;
    rig.apply_chain(ChainSpec::new("a")).await;
    let mut client = rig.connect().await;
    let mut revoked = client.stream(&of("red")).await;
    let mut pardoned = client.stream(&of("blue")).await;
    let mut allowed = client.stream(&of("green")).await;
    let mut unanswered = client
        .open(&Call::unary().header("tenant", "red"))
        .await
        .unwrap();
    assert!(client.is_undisturbed().await);

    let deny_blue = RbacSpec::deny().policy("p", PolicySpec::any().header("tenant", "blue"));
    rig.apply_chain(denying("red").rbac("more", deny_blue))
        .await;
    // The default grace time is 600 seconds. Blue is allowed again just before it ends.
    skip(590 * SECOND).await;
    assert_eq!(revoked.echo().await, Code::Ok);
    rig.apply_chain(denying("red")).await;
    skip(11 * SECOND).await;
    assert_eq!(
        revoked.receive().await.unwrap_err().code(),
        Code::PermissionDenied
    );
    assert_eq!(
        unanswered.receive().await.unwrap_err().code(),
        Code::PermissionDenied
    );
    assert_eq!(pardoned.echo().await, Code::Ok);
    assert_eq!(allowed.echo().await, Code::Ok);
    assert!(client.is_undisturbed().await);
    assert_eq!(rig.handle.stats().rpcs_revoked, 2);

    rig.apply_chain(denying("red").tls("default")).await;
    assert!(!client.is_undisturbed().await);
}

#[tokio::test]
async fn route_update_also_ends_the_streams_that_it_no_longer_allows() {
    let rig = Rig::with(XdsListener::builder().policy_in_place(true)).await;
    let routes =
        |rbac| RoutesSpec::new("r").host("*", [RouteSpec::prefix("/").rbac("authz", rbac)]);
    rig.xds.set(routes(RbacSpec::deny())).unwrap();
    rig.apply_chain(denying("nobody").rds("r")).await;
    let client = rig.connect().await;
    let mut stream = client.stream(&of("red")).await;

    let version = rig.xds.set(routes(RbacSpec::allow())).unwrap();
    rig.handle
        .wait_for(|status| status.routes_version("r") == Some(&version))
        .await
        .unwrap();
    skip(601 * SECOND).await;
    assert_eq!(
        stream.receive().await.unwrap_err().code(),
        Code::PermissionDenied
    );
}

struct Endless;

impl http_body::Body for Endless {
    type Data = bytes::Bytes;
    type Error = tonic::Status;

    fn poll_frame(
        self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<Frame<Self::Data>, Self::Error>>> {
        std::task::Poll::Ready(Some(Ok(Frame::data([0; 5][..].into()))))
    }
}

#[tokio::test]
async fn client_that_withholds_its_window_cannot_go_on_feeding_the_handler() {
    let xds = MemoryClient::default();
    let (heard, mut handler) = tokio::sync::mpsc::unbounded_channel();
    let listener = XdsListener::builder()
        .policy_in_place(true)
        .build(bind("127.0.0.1:0"), xds.clone())
        .unwrap();
    let handle = listener.handle();
    let address = listener.local_addr();

    let service = tower::service_fn(move |request: http::Request<Body>| {
        let heard = heard.clone();
        let codec = &mut tonic_prost::ProstCodec::<(), ()>::default();
        let mut messages = tonic::Streaming::new_request(
            tonic::codec::Codec::decoder(codec),
            request.into_body(),
            None,
            None,
        );
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let _ = heard.send(message.map_err(|status| status.code()));
            }
        });
        async { Ok::<_, tonic::Status>(http::Response::new(Endless)) }
    });
    let server = XdsServer::builder(Credentials::xds_or_plaintext());
    tokio::spawn(server.serve_service(listener, service, std::future::pending()));

    let apply = async |chain| {
        let version = xds.set(ListenerSpec::new(address).chain(chain)).unwrap();
        handle.active(&version).await.unwrap()
    };
    apply(ChainSpec::new("a")).await;
    let client = Dial::to(address).window(5).connect().await.unwrap();
    let mut stream = client.open(&of("red")).await.unwrap();
    stream.send("", false);
    assert_eq!(handler.recv().await, Some(Ok(())));

    apply(denying("red")).await;
    skip(601 * SECOND).await;
    assert_eq!(handler.recv().await, Some(Err(Code::PermissionDenied)));
    let ending = loop {
        if let Err(status) = stream.receive().await {
            break status.code();
        }
    };
    assert_eq!(ending, Code::PermissionDenied);
}

#[tokio::test]
async fn drains_are_spread_and_waiting_connections_get_the_new_policy() {
    let rig = Rig::with(XdsListener::builder().drain_spread(250 * SECOND)).await;
    rig.apply_chain(ChainSpec::new("a")).await;
    let mut clients = Vec::new();
    for _ in 0..60 {
        clients.push(rig.connect().await);
    }
    let mut stream = clients[0].stream(&of("green")).await;

    rig.apply_chain(denying("red")).await;
    let mut still_waiting = async || {
        let mut count = 0;
        for client in &mut clients {
            // Its turn may come at any moment, but the old policy must never let this through.
            let code = client.code(&of("red")).await;
            assert!([Code::PermissionDenied, LOST].contains(&code), "{code}");
            count += usize::from(client.is_undisturbed().await);
        }
        count
    };
    assert!(still_waiting().await > 50);

    // Halfway through the spread, and then past its end.
    skip(125 * SECOND).await;
    assert!((8..=52).contains(&still_waiting().await));
    skip(126 * SECOND).await;
    assert_eq!(still_waiting().await, 0);
    assert_eq!(stream.echo().await, Code::Ok);

    // Past the default grace time of 600 seconds, counted from the update.
    skip(350 * SECOND).await;
    assert_eq!(
        stream.receive().await.unwrap_err().code(),
        Code::Unavailable
    );
}

#[tokio::test]
async fn change_of_tls_removed_chain_and_deletion_do_not_wait_their_turn() {
    let year = 365 * 24 * 3600 * SECOND;
    // `None` deletes the Listener.
    for change in [
        Some(ChainSpec::new("a").tls("default")),
        Some(ChainSpec::new("b")),
        None,
    ] {
        let builder = XdsListener::builder()
            .drain_spread(year)
            .drain_grace(2 * year);
        let rig = Rig::with(builder).await;
        rig.apply_chain(ChainSpec::new("a")).await;
        let mut client = rig.connect().await;

        let edited = rig
            .spec()
            .chain(ChainSpec::new("a"))
            .chain(denying("red").source("127.0.0.1/32"));
        rig.apply(edited).await;
        assert!(client.is_undisturbed().await);

        match change {
            Some(chain) => rig.apply_chain(chain).await,
            None => rig.delete().await,
        }
        client.closed().await;
    }
}

#[tokio::test]
async fn shadow_rules_are_counted_and_logged_but_never_enforced_and_only_if_asked_for() {
    for is_enabled in [true, false] {
        let logs = Logs::capture();
        let setup = Setup {
            validator: Validator::builder().shadow_rules(is_enabled),
            ..Setup::default()
        };
        let rig = setup.start().await;
        let trial = RbacSpec::allow()
            .policy("p", PolicySpec::any().header("tenant", "red"))
            .shadow();
        rig.apply_chain(ChainSpec::new("a").rbac("trial", trial))
            .await;

        let client = rig.connect().await;
        for tenant in ["red", "blue", "blue"] {
            assert_eq!(client.code(&of(tenant)).await, Code::Ok);
        }

        let stats = rig.handle.stats();
        let counts: Vec<_> = stats
            .policies
            .iter()
            .map(|entry| {
                (
                    entry.policy.as_deref(),
                    entry.shadow,
                    entry.allowed,
                    entry.count,
                )
            })
            .collect();
        let expected = if is_enabled {
            vec![(None, true, false, 2), (Some("p"), true, true, 1)]
        } else {
            vec![]
        };
        assert_eq!(counts, expected);
        assert_eq!(stats.rpcs_denied, 0);
        assert_eq!(logs.count("would have denied"), 2 * usize::from(is_enabled));
    }
}
