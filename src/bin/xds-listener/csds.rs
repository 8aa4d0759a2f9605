//! Reads a live server's configuration. This is the only call that is ever made to it.

use std::time::Duration;

use envoy_types::pb::envoy::service::status::v3::client_status_discovery_service_client::ClientStatusDiscoveryServiceClient;
use envoy_types::pb::envoy::service::status::v3::{ClientConfig, ClientStatusRequest};
use tonic::Code;
use tonic::transport::Endpoint;
use xds_listener::tooling::describe;

use crate::Result;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// `address` is `host:port` or `unix:path`, and plaintext.
pub(crate) async fn fetch(address: &str) -> Result<Vec<ClientConfig>> {
    let fetch = async {
        let has_scheme = address.starts_with("unix:") || address.starts_with("http://");
        let uri = if has_scheme {
            address.to_owned()
        } else {
            format!("http://{address}")
        };
        let endpoint =
            Endpoint::from_shared(uri).map_err(|_| "it is not of the form HOST:PORT".to_owned())?;
        let channel = endpoint.connect().await.map_err(|error| describe(&error))?;
        let mut client = ClientStatusDiscoveryServiceClient::new(channel)
            .max_decoding_message_size(MAX_RESPONSE_BYTES);
        client
            .fetch_client_status(ClientStatusRequest::default())
            .await
            .map_err(|status| match status.code() {
                Code::Unimplemented => {
                    "it has no CSDS service; is this the server's admin port?".into()
                }
                code => format!(
                    "{code:?}: {}; is this a plaintext admin port?",
                    status.message()
                ),
            })
    };
    let response = tokio::time::timeout(TIMEOUT, fetch)
        .await
        .unwrap_or_else(|_| Err(format!("no answer within {TIMEOUT:?}")));
    Ok(response
        .map_err(|cause| format!("cannot read CSDS from {address}: {cause}"))?
        .into_inner()
        .config)
}
