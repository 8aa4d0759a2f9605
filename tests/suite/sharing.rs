//! Compiled settings are shared between chains and between updates, and no verdict depends on that.

use std::net::SocketAddr;
use std::sync::Arc;

use serde_json::{Value, json};
use tonic::Code;
use xds_listener::testing::*;
use xds_listener::*;

use crate::echo::UNARY;
use crate::support::json::*;
use crate::support::*;

/// The count of `Arc`s tells how many are alive.
struct Logger(#[expect(dead_code)] Arc<()>);

impl AuditLogger for Logger {
    fn log(&self, _: &AuditEvent<'_>) {}
}

/// A chain for 127.0.0.`host` that serves `path`, and audits with the action `action`.
fn audited(host: u8, path: &str, action: &str) -> Value {
    let logger = any(
        "udpa.type.v1.TypedStruct",
        json!({"typeUrl": "example/mine"}),
    );
    let mut rbac = rules(action, anything(), anything());
    rbac["rules"]["auditLoggingOptions"] =
        json!({"loggerConfigs": [{"auditLogger": {"typedConfig": logger}}]});
    let manager = json!({
        "routeConfig": routes(json!([route(json!({"path": path}))])),
        "httpFilters": filters(&[rbac]),
    });
    let source = json!({"addressPrefix": format!("127.0.0.{host}"), "prefixLen": 32});
    with(
        chain(manager),
        json!({"filterChainMatch": {"sourcePrefixRanges": [source]}}),
    )
}

#[tokio::test]
async fn filter_is_compiled_once_for_all_chains_and_updates_and_freed_with_its_last_use() {
    let plane = ControlPlane::start().await.unwrap();
    let alive = Arc::new(());
    let (made, makings) = std::sync::mpsc::channel();
    let weak = Arc::downgrade(&alive);
    let factory = move |_: &str| {
        made.send(()).unwrap();
        Ok(Logger(weak.upgrade().unwrap()))
    };
    let client = AdsClient::builder(plane.bootstrap())
        .validator(Validator::builder().audit_logger("mine", factory));
    let (address, handle) = serve(client.build().unwrap(), "127.0.0.1:0");

    // `compiled` is how many loggers the update makes.
    for (path, action, compiled, code) in [
        (UNARY, "ALLOW", 1, Code::Ok),
        ("/moved", "ALLOW", 0, Code::Unavailable),
        (UNARY, "DENY", 1, Code::PermissionDenied),
        (UNARY, "ALLOW", 1, Code::Ok),
    ] {
        let chains = json!([audited(1, path, action), audited(2, "/other", action)]);
        let version = plane.set(resource(&listener(address, chains)));
        handle.active(&version).await.unwrap();
        assert_eq!(makings.try_iter().count(), compiled, "{path} {action}");
        assert_eq!(Dial::to(address).code(&Call::unary()).await, Some(code));
        // One count is the test's own, and the other is the one logger that is left.
        until(async || Arc::strong_count(&alive) == 2).await;
    }
}

/// Each number is a chain of that size. Equal numbers have equal routes and policies.
fn sized(address: SocketAddr, sizes: &[usize]) -> Resource {
    let chains = (1..).zip(sizes).map(|(port, &size)| {
        // The first pattern is in every chain.
        let routes = (0..size).map(|n| RouteSpec::regex(&format!("/{}/.*", n * (size + 100))));
        let policy = PolicySpec::any().principal_regex(&format!("caller{size}.*"));
        let chain = ChainSpec::new("a")
            .source_port(port)
            .routes(RoutesSpec::new("r").host("*", routes));
        chain.rbac("f", RbacSpec::allow().policy("p", policy))
    });
    chains
        .fold(ListenerSpec::new(address), ListenerSpec::chain)
        .into()
}

#[tokio::test]
async fn parts_that_are_taken_over_count_against_the_limits() {
    for (limit, max) in [
        (Limit::Routes, 12),
        (Limit::Policies, 3),
        (Limit::TotalRegexBytes, 70_000),
    ] {
        let plane = ControlPlane::start().await.unwrap();
        let validator = Validator::builder().limit(limit, max);
        let client = AdsClient::builder(plane.bootstrap())
            .validator(validator.clone())
            .build()
            .unwrap();
        let (address, _handle) = serve(client, "127.0.0.1:0");
        let fresh = validator.build();

        let mut rng = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..40 {
            let sizes: Vec<_> = (0..rng.usize(2..9)).map(|_| rng.usize(1..6)).collect();
            let resource = sized(address, &sizes);
            let reply = plane.reply(&plane.set(resource.clone())).await;
            let verdict = fresh.listener(resource.bytes());
            assert_eq!(reply.is_ok(), verdict.is_ok(), "{limit:?} {sizes:?}");
            if let (Err(nack), Err(error)) = (reply, verdict) {
                assert_has(nack, &[&format!("Limit::{limit:?}"), &error.to_string()]);
                refused += 1;
            }
        }
        assert!((5..35).contains(&refused), "{limit:?}: {refused}");
    }
}

/// Activation examines each use, so the limits have to bound the uses.
#[test]
fn shared_parts_count_once_for_each_distinct_manager() {
    for (limit, each) in [(Limit::Policies, 1), (Limit::Routes, 2)] {
        let judge = |count: u16| {
            let chains = (1..=count).map(|port| {
                let http_filters = filters(&[rules("ALLOW", anything(), anything())]);
                let manager = json!({"statPrefix": port.to_string(), "httpFilters": http_filters});
                with(
                    chain(manager),
                    json!({"filterChainMatch": {"sourcePorts": [port]}}),
                )
            });
            let listener = resource(&listener("[::]:1".parse().unwrap(), chains.collect()));
            let validator = Validator::builder().limit(limit, 3 * each).build();
            validator.listener(listener.bytes())
        };

        assert!(judge(3).is_ok());
        let error = judge(4).unwrap_err();
        assert_has(error, &["filter_chains[3]", &format!("Limit::{limit:?}")]);
    }
}
