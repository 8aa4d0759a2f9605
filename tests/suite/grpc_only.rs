//! gRPC handlers get only gRPC, other callers get HTTP statuses, and REST and gRPC-Web still work.

use std::convert::Infallible;
use std::future::pending;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::{Value, json};
use tokio_stream::StreamExt;
use tonic::Code;
use tonic::body::Body;
use tonic::service::{LayerExt, Routes};
use tonic_web::GrpcWebLayer;
use tower::Layer;
use xds_listener::grpc_only::GrpcOnlyLayer;
use xds_listener::*;

use crate::echo::{EchoServer, UNARY};
use crate::support::json::*;
use crate::support::*;

const MESSAGE: &[u8] = b"\0\0\0\0\x04\x0a\x02hi";

fn request(method: &str, path: &str, types: &[&str]) -> Request<&'static [u8]> {
    let mut builder = Request::builder()
        .method(method)
        .uri(format!("http://shop.test{path}"));
    for value in types {
        builder = builder.header("content-type", *value);
    }
    builder.body(MESSAGE).unwrap()
}

async fn open<F: Future<Output: Send> + Send + 'static>(
    serve: impl FnOnce(XdsListener) -> F,
) -> Served {
    serve_chain(XdsListener::builder(), chain(json!({})), serve).await
}

fn under_tonic(listener: XdsListener, routes: Routes) -> impl Future<Output: Send> + Send {
    let (policy, incoming) = PolicyLayer::split(listener);
    tonic::transport::Server::builder()
        .layer(policy)
        .add_routes(routes)
        .serve_with_incoming(incoming)
}

#[tokio::test]
async fn no_way_of_serving_runs_a_handler_for_another_method_or_type() {
    let echo = EchoServer::default;
    let guarded = || GrpcOnlyLayer::new().layer(echo());
    for served in [
        open(|listener| bare_server().add_service(echo()).serve(listener)).await,
        open(|listener| {
            bare_server()
                .add_routes(Routes::new(echo()))
                .serve(listener)
        })
        .await,
        open(|listener| bare_server().serve_service(listener, guarded(), pending())).await,
        open(|listener| under_tonic(listener, Routes::new(guarded()))).await,
    ] {
        let client = served.connect().await;
        for (method, types, status) in [
            ("POST", &["application/grpc"][..], 200),
            ("POST", &["application/grpc+proto"], 200),
            ("POST", &["application/grpc;v=1"], 200),
            ("GET", &["application/grpc"], 405),
            ("post", &["application/grpc"], 405),
            ("POST", &[], 415),
            ("PUT", &["text/plain"], 415),
            ("POST", &["Application/GRPC"], 415),
            ("POST", &["application/grpcx"], 415),
            ("POST", &["application/grpc-web"], 415),
            ("POST", &["application/grpc", "application/grpc"], 415),
        ] {
            let response = client.fetch(request(method, UNARY, types)).await.unwrap();
            let ran = response.body().contains("hi");
            assert_eq!(response.status().as_u16(), status, "{method} {types:?}");
            assert_eq!(ran, status == 200, "{method} {types:?}");
            assert_eq!(response.headers().contains_key("allow"), status == 405);
        }
        assert_eq!(client.fetch(preflight()).await.unwrap().status(), 415);
        // The eight rows that were refused, and the preflight.
        assert_eq!(served.handle.stats().rpcs_malformed, 9);
    }
}

fn preflight() -> Request<&'static [u8]> {
    let mut preflight = request("OPTIONS", UNARY, &[]);
    preflight
        .headers_mut()
        .insert("access-control-request-method", "POST".parse().unwrap());
    preflight
}

#[tokio::test]
async fn rest_routes_work_beside_services_and_a_path_that_nobody_has_gets_404() {
    const PATHS: [&str; 5] = [
        "/version",
        "/users/list",
        "/v1.0/users",
        "/Users/list",
        "/a.b/c.js",
    ];
    let mut router = Routes::new(EchoServer::default()).into_axum_router();
    for path in PATHS {
        router = router.route(path, axum::routing::any(async || "rest"));
    }
    let served = open(|listener| bare_server().add_routes(router.into()).serve(listener)).await;
    let client = served.connect().await;

    for path in PATHS {
        let response = client.fetch(get(path)).await.unwrap();
        assert_eq!(response.body(), "rest");
    }
    assert_eq!(client.code(&Call::unary()).await, Code::Ok);

    for (path, status) in [
        ("/none", 404),
        ("/Greeter/SayHello", 415),
        ("/pkg.Service/lower", 415),
    ] {
        let response = client.fetch(get(path)).await.unwrap();
        assert_eq!(response.status(), status, "{path}");
    }
}

#[tokio::test]
async fn grpc_web_works_as_a_layer_and_around_one_service() {
    let wrapped = || GrpcWebLayer::new().named_layer(EchoServer::default());
    let layered = bare_server()
        .layer(GrpcWebLayer::new())
        .add_service(EchoServer::default());
    for served in [
        open(|listener| layered.serve(listener)).await,
        open(|listener| bare_server().add_service(wrapped()).serve(listener)).await,
        open(|listener| {
            bare_server()
                .add_routes(Routes::new(wrapped()))
                .serve(listener)
        })
        .await,
    ] {
        let client = served.connect().await;
        for _ in 0..2 {
            let response = client
                .fetch(request("POST", UNARY, &["application/grpc-web+proto"]))
                .await
                .unwrap();
            assert_has(response.body(), &["hi", "grpc-status:0"]);
        }

        for untranslated in ["text/plain", "application/grpc-web+x"] {
            let response = client
                .fetch(request("POST", UNARY, &[untranslated]))
                .await
                .unwrap();
            assert_eq!(response.status(), 415);
        }

        let response = client
            .fetch(request("GET", UNARY, &["application/grpc-web"]))
            .await
            .unwrap();
        assert_eq!(response.body(), "");
    }
}

#[tokio::test]
async fn cors_layer_around_one_service_still_answers_a_preflight() {
    let cors = tower::layer::layer_fn(|inner: EchoServer| {
        tower::service_fn(move |request: Request<Body>| {
            let inner = inner.clone();
            async move {
                if request.method() != "OPTIONS" {
                    return tower::ServiceExt::oneshot(inner, request).await;
                }
                Ok(Response::builder()
                    .header("access-control-allow-origin", "*")
                    .body(Body::empty())
                    .unwrap())
            }
        })
    });
    let service = cors.named_layer(EchoServer::default());
    let served = open(|listener| bare_server().add_service(service).serve(listener)).await;
    let client = served.connect().await;

    let response = client.fetch(preflight()).await.unwrap();
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
}

/// Answers with one piece of a body that never ends.
fn download() -> axum::Router {
    let endless = async || {
        let pieces = tokio_stream::once(Ok::<_, Infallible>(Frame::data(Bytes::from("piece"))));
        axum::body::Body::new(StreamBody::new(pieces.chain(tokio_stream::pending())))
    };
    axum::Router::new().route("/download", axum::routing::get(endless))
}

fn denying(path: &str) -> Value {
    let forwarding = json!({"match": {"path": "/forward"}, "route": {"cluster": "c"}});
    let served = ["/admin", "/download"].map(|path| route(json!({"path": path})));
    let rule = rules(
        "DENY",
        json!({"urlPath": {"path": {"exact": path}}}),
        anything(),
    );
    let config = routes(json!([forwarding, served[0], served[1]]));
    chain(json!({"httpFilters": filters(&[rule]), "routeConfig": config}))
}

#[tokio::test]
async fn other_callers_are_refused_with_an_http_status_and_a_revoked_download_is_cut() {
    let in_place = || {
        XdsListener::builder()
            .policy_in_place(true)
            .drain_grace(SECOND / 100)
    };
    for served in [
        serve_chain(in_place(), denying("/admin"), |it| {
            bare_server().add_routes(download().into()).serve(it)
        })
        .await,
        serve_chain(in_place(), denying("/admin"), |it| {
            under_tonic(it, download().into())
        })
        .await,
    ] {
        let client = served.connect().await;
        for (path, status, reason) in [
            ("/admin", 403, "denied"),
            ("/none", 404, "no route"),
            ("/forward", 503, "action"),
        ] {
            for request in [get(path), request("POST", path, &["application/grpc-web"])] {
                let response = client.fetch(request).await.unwrap();
                assert_eq!(response.status(), status);
                assert_eq!(response.headers()["content-type"], "text/plain");
                assert_has(response.body(), &[reason]);
            }
        }

        let head = client.fetch(request("HEAD", "/admin", &[])).await.unwrap();
        assert_eq!(head.status().as_u16(), 403);
        assert_eq!(head.body().as_str(), "");

        let revoke = async {
            // Streams are taken in order, so after this answer the download is running.
            client.fetch(get("/none")).await.unwrap();
            served.apply(denying("/download")).await;
        };
        let (cut, ()) = tokio::join!(biased; promptly(client.fetch(get("/download"))), revoke);
        assert_eq!(cut.unwrap_err().reason(), Some(h2::Reason::INTERNAL_ERROR));
    }
}
