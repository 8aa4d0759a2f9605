//! Routing and RBAC for one request, through `PolicyLayer` on a real mTLS connection, and the time
//! to validate them. The match is always the last. Each figure includes making the request.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

#[allow(dead_code)]
#[path = "../tests/suite/support/client.rs"]
mod client;
#[path = "../examples/support/echo.rs"]
mod echo;

use std::convert::Infallible;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use echo::UNARY;
use tokio_stream::StreamExt;
use tonic::body::Body;
use tower::{Layer, Service};
use xds_listener::testing::*;
use xds_listener::*;

const CALLER: &str = "spiffe://cluster.local/ns/shop/sa/frontend";
const SIZES: [usize; 4] = [1, 100, 1000, 10_000];

/// Makes a chain with this many entries.
type Shape = fn(usize) -> ChainSpec;

const SHAPES: [(&str, Shape); 10] = [
    ("routes by path", |count| {
        routes(count, |n| RouteSpec::path(&format!("{UNARY}{n}")))
    }),
    ("routes by prefix", |count| {
        routes(count, |n| RouteSpec::prefix(&format!("/service{n}/")))
    }),
    ("routes by header", |count| {
        routes(count, |n| {
            RouteSpec::prefix("/").header("x-tenant", &n.to_string())
        })
    }),
    ("routes by regex", |count| {
        routes(count, |n| RouteSpec::regex(&format!("/service{n}/.*")))
    }),
    ("routes by open regex", |count| {
        routes(count, |n| RouteSpec::regex(&format!(".*/Method{n}")))
    }),
    ("virtual hosts", |count| {
        let hosts = (1..count)
            .map(|n| format!("*.host{n}.test"))
            .chain(["*.test".into()]);
        chain().routes(hosts.fold(RoutesSpec::new("r"), |routes, host| {
            routes.host(&host, [RouteSpec::prefix("/")])
        }))
    }),
    ("policies by path", |count| {
        policies(count, |n| {
            PolicySpec::any()
                .path(&format!("{UNARY}{n}"))
                .principal(CALLER)
        })
    }),
    ("policies by principal", |count| {
        policies(count, |n| {
            PolicySpec::any().principal(&format!("{CALLER}{n}"))
        })
    }),
    ("policies by principal regex", |count| {
        policies(count, |n| {
            PolicySpec::any().principal_regex(&format!(".*/ns/n{n}/.*"))
        })
    }),
    ("policies by header", |count| {
        policies(count, |n| {
            PolicySpec::any().header("x-tenant", &n.to_string())
        })
    }),
];

fn chain() -> ChainSpec {
    ChainSpec::new("a").mtls("default")
}

fn routes(count: usize, other: fn(usize) -> RouteSpec) -> ChainSpec {
    chain().routes(
        RoutesSpec::new("r").host("*", (1..count).map(other).chain([RouteSpec::path(UNARY)])),
    )
}

fn policies(count: usize, other: fn(usize) -> PolicySpec) -> ChainSpec {
    let others = (1..count).fold(RbacSpec::allow(), |rbac, n| {
        rbac.policy(&n.to_string(), other(n))
    });
    chain().rbac(
        "authz",
        others.policy("last", PolicySpec::any().path(UNARY).principal(CALLER)),
    )
}

fn policy(criterion: &mut Criterion) {
    let (runtime, certificate) = (
        tokio::runtime::Runtime::new().expect("a runtime"),
        Authority::new().issue(&["localhost", CALLER]),
    );
    let validator = Validator::builder()
        .certificate_provider("default", certificate.clone())
        .build();
    let xds = MemoryClient::new(validator.clone());
    let connect = async {
        let builder = XdsListener::builder().credentials(Credentials::xds_only());
        let listener = builder.build(
            tokio::net::TcpListener::bind("127.0.0.1:0").await?,
            xds.clone(),
        )?;
        let (handle, (layer, mut incoming)) = (listener.handle(), PolicyLayer::split(listener));
        let address = handle
            .active(&xds.set(ListenerSpec::new(handle.status().address()).chain(chain()))?)
            .await?
            .address();
        let dial = client::Dial::to(address)
            .identity(&certificate)
            .unconfirmed();
        let (client, connection) = tokio::join!(dial.connect(), incoming.next());
        Ok::<_, client::Failure>((
            handle,
            layer,
            connection.ok_or("no connection")??,
            (client?, incoming),
        ))
    };
    let (handle, layer, connection, _open) =
        runtime.block_on(connect).expect("a connection on loopback");
    let mut service = layer.layer(tower::service_fn(|_| {
        std::future::ready(Ok::<_, Infallible>(http::Response::new(Body::empty())))
    }));
    let uri: http::Uri = format!("https://echo.test{UNARY}").parse().expect("a URI");

    for (name, shape) in SHAPES {
        let mut group = criterion.benchmark_group(name);
        for count in SIZES {
            let resource =
                Resource::from(ListenerSpec::new(handle.status().address()).chain(shape(count)));
            runtime
                .block_on(handle.active(&xds.set(resource.clone()).expect("it is valid")))
                .expect("it is open");
            group.throughput(Throughput::Elements(1)).sample_size(50).bench_function(
                BenchmarkId::new("decide", count),
                |bencher| {
                    bencher.iter(|| {
                        let request = http::Request::post(uri.clone())
                            .header("x-tenant", "none")
                            .extension(connection.get_ref().info().clone());
                        let reply = std::pin::pin!(service.call(request.body(Body::empty()).expect("a request")));
                        let reply = reply.poll(&mut Context::from_waker(Waker::noop()));
                        assert!(
                            matches!(reply, Poll::Ready(Ok(response)) if response.headers().is_empty()),
                            "it was refused"
                        );
                    });
                },
            );
            group
                .throughput(Throughput::Elements(count as u64))
                .sample_size(10);
            group.bench_function(BenchmarkId::new("validate", count), |bencher| {
                bencher.iter(|| validator.listener(resource.bytes()))
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(600)).nresamples(2000);
    targets = policy
}
criterion_main!(benches);
