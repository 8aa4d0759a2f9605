//! Services for a plain port beside the xDS one: CSDS (gRFC A40) and health.

mod health;

use tonic::service::Routes;

use self::health::{HealthService, Readiness};
use crate::client::ads::{AdsClient, Csds};
use crate::listener::ListenerHandle;
use crate::resource::pb::csds::client_status_discovery_service_server as csds_server;

/// CSDS and `grpc.health.v1`, to serve on a port that the control plane does not manage.
///
/// ```no_run
/// use tonic::transport::Server;
/// use xds_listener::{Admin, AdsClient, ListenerHandle};
///
/// async fn serve_admin(
///     client: AdsClient,
///     listener: ListenerHandle,
/// ) -> Result<(), Box<dyn std::error::Error>> {
///     let admin = Admin::new().client(client).listener(listener);
///     Server::builder()
///         .add_routes(admin.into_routes())
///         .serve("127.0.0.1:50052".parse()?)
///         .await?;
///     Ok(())
/// }
/// ```
///
/// Kubernetes probes then need no mesh certificate. CSDS shows the whole configuration, policies
/// included, to anyone who can reach that port.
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

    /// Health is `SERVING` while a listener has been added and every one
    /// [is ready](crate::Status::is_ready) and has no [obstacle](crate::Status::obstacle).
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
        let health = HealthService(self.health.into());
        let csds = csds_server::ClientStatusDiscoveryServiceServer::new(Csds(self.clients));
        Routes::new(health).add_service(csds)
    }
}
