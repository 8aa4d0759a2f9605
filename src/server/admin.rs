//! Services for a plain port beside the xDS one: CSDS (gRFC A40) and health.

use std::collections::BTreeSet;

use tokio_stream::{StreamExt, StreamMap};
use tonic::codegen::BoxStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::client::ads::Csds;
use crate::resource::pb::csds::client_status_discovery_service_server::ClientStatusDiscoveryServiceServer;
use crate::{AdsClient, ListenerHandle};

/// CSDS and `grpc.health.v1`, to serve on a port that the control plane does not manage.
///
/// Kubernetes probes then need no mesh certificate. CSDS shows the whole configuration, policies
/// included, to anyone who can reach that port.
///
/// ```no_run
/// # use xds_listener::{Admin, AdsClient, XdsListener};
/// # async fn serve(client: AdsClient, listener: XdsListener) -> Result<(), Box<dyn std::error::Error>> {
/// let admin = Admin::new().client(client).listener(listener.handle());
/// tonic::transport::Server::builder().add_routes(admin.into_routes()).serve("127.0.0.1:50052".parse()?).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Admin {
    clients: Vec<AdsClient>,
    health: Readiness,
}

impl Admin {
    /// With no client and no listener yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Shows this client's resources through CSDS.
    pub fn client(mut self, client: AdsClient) -> Self {
        self.clients.push(client);
        self
    }

    /// Health is `SERVING` while a listener has been added and every one [is ready](crate::Status::is_ready).
    pub fn listener(mut self, listener: ListenerHandle) -> Self {
        self.health.listeners.push(listener);
        self
    }

    /// Answers health checks for this service name as for `""`, the whole server.
    pub fn service_name(mut self, name: impl Into<String>) -> Self {
        self.health.names.insert(name.into());
        self
    }

    /// The two services.
    pub fn into_routes(self) -> Routes {
        Routes::new(HealthServer::new(self.health))
            .add_service(ClientStatusDiscoveryServiceServer::new(Csds(self.clients)))
    }
}

#[derive(Clone, Debug, Default)]
struct Readiness {
    listeners: Vec<ListenerHandle>,
    names: BTreeSet<String>,
}

impl Readiness {
    fn of(&self, service: &str) -> ServingStatus {
        if !service.is_empty() && !self.names.contains(service) {
            ServingStatus::ServiceUnknown
        } else if !self.listeners.is_empty() && self.listeners.iter().all(|listener| listener.status().is_ready()) {
            ServingStatus::Serving
        } else {
            ServingStatus::NotServing
        }
    }
}

#[tonic::async_trait]
impl Health for Readiness {
    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        match self.of(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("unknown service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let (readiness, service, mut last) = (self.clone(), request.into_inner().service, None);
        let changes: StreamMap<_, _> = self.listeners.iter().map(ListenerHandle::changes).enumerate().collect();
        let moments = tokio_stream::once(()).chain(changes.map(drop)).chain(tokio_stream::pending());
        Ok(Response::new(Box::pin(moments.filter_map(move |()| {
            let status = readiness.of(&service);
            (last.replace(status) != Some(status)).then_some(Ok(HealthCheckResponse { status: status.into() }))
        }))))
    }
}
