//! `grpc.health.v1.Health`, answered from the listeners' status.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio_stream::{StreamExt, StreamMap};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, BoxStream};
use tonic::server::{Grpc, NamedService};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer, SERVICE_NAME};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_prost::ProstCodec;
use tower::{Service, service_fn};

use crate::listener::ListenerHandle;

const LIST_PATH: &str = "/grpc.health.v1.Health/List";
/// The name that stands for the whole server.
const WHOLE_SERVER: &str = "";

#[derive(Clone, Debug, Default)]
pub(super) struct Readiness {
    pub(super) listeners: Vec<ListenerHandle>,
    pub(super) names: BTreeSet<String>,
}

/// tonic-health's server, with the `List` method that it lacks.
#[derive(Clone)]
pub(super) struct HealthService(pub(super) Arc<Readiness>);

#[derive(prost::Message)]
struct HealthListResponse {
    #[prost(btree_map = "string, message", tag = "1")]
    statuses: BTreeMap<String, HealthCheckResponse>,
}

impl Readiness {
    fn of(&self, service: &str) -> ServingStatus {
        if service != WHOLE_SERVER && !self.names.contains(service) {
            return ServingStatus::ServiceUnknown;
        }
        let mut statuses = self.listeners.iter().map(ListenerHandle::status);
        let all_work = statuses.all(|status| status.is_ready() && status.obstacle().is_none());
        if all_work && !self.listeners.is_empty() {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }

    fn list(&self) -> HealthListResponse {
        // Asked once, so that the entries agree.
        let status = self.of(WHOLE_SERVER).into();
        let names = self.names.iter().cloned().chain([WHOLE_SERVER.to_owned()]);
        let statuses = names
            .map(|name| (name, HealthCheckResponse { status }))
            .collect();
        HealthListResponse { statuses }
    }
}

#[tonic::async_trait]
impl Health for Readiness {
    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.of(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("unknown service")),
            status => Ok(Response::new(HealthCheckResponse {
                status: status.into(),
            })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let readiness = self.clone();
        let service = request.into_inner().service;
        let changes: StreamMap<_, _> = self
            .listeners
            .iter()
            .map(ListenerHandle::changes)
            .enumerate()
            .collect();
        // A watch answers at once, and never ends, even with no listener to follow.
        let moments = tokio_stream::once(())
            .chain(changes.map(drop))
            .chain(tokio_stream::pending());
        let mut last: Option<ServingStatus> = None;
        let updates = moments.filter_map(move |()| {
            let status = readiness.of(&service);
            if last == Some(status) {
                return None;
            }
            last = Some(status);
            Some(Ok(HealthCheckResponse {
                status: status.into(),
            }))
        });
        Ok(Response::new(Box::pin(updates)))
    }
}

impl NamedService for HealthService {
    const NAME: &str = SERVICE_NAME;
}

impl Service<http::Request<Body>> for HealthService {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let readiness = self.0.clone();
        if request.uri().path() != LIST_PATH {
            return HealthServer::from_arc(readiness).call(request);
        }
        let list = service_fn(move |_: Request<()>| {
            std::future::ready(Ok::<_, Status>(Response::new(readiness.list())))
        });
        Box::pin(async move { Ok(Grpc::new(ProstCodec::default()).unary(list, request).await) })
    }
}
