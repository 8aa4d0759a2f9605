//! x
mod bootstrap;
mod chain;
mod client;
mod error;
mod forward;
mod json;
mod limits;
mod listener;
mod matcher;
mod peer;
mod policy;
mod resource;
mod retry;
mod server;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod thread;
mod throttle;
mod tls;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod tooling;
mod watch;

pub use crate::bootstrap::Bootstrap;
pub use crate::chain::MatchStep;
pub use crate::client::XdsClient;
pub use crate::client::ads::{AdsClient, AdsClientBuilder, ClientStats, ControlPlaneStats, ResourceCount};
#[cfg(feature = "file")]
pub use crate::client::file::FileClient;
pub use crate::error::{Error, ErrorKind};
pub use crate::limits::Limit;
pub use crate::listener::{
    BindOptions, Connection, ConnectionCounts, ConnectionInfo, Incoming, ListenerBuilder, ListenerHandle,
    ListenerStats, Mode, PolicyCount, Status, XdsListener,
};
pub use crate::policy::{AuditEvent, AuditLogger};
pub use crate::resource::{FilterChain, Listener, NoMatch, Resource, RouteConfiguration, Validator, ValidatorBuilder};
pub use crate::server::{Admin, GrpcService, PolicyConnection, PolicyLayer, PolicyService, Services, XdsServer};
pub use crate::tls::{CertificateProvider, Credentials, Identity, Roots};
pub use crate::watch::{Watch, WatchSender, WatchState};
