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
    let answer = match tokio::time::timeout(TIMEOUT, call(address)).await {
        Ok(answer) => answer,
        Err(_) => Err(format!("no answer within {TIMEOUT:?}")),
    };
    answer.map_err(|cause| format!("cannot read CSDS from {address}: {cause}").into())
}

async fn call(address: &str) -> std::result::Result<Vec<ClientConfig>, String> {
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
    let request = ClientStatusRequest::default();
    match client.fetch_client_status(request).await {
        Ok(response) => Ok(response.into_inner().config),
        Err(status) => Err(describe_failure(&status)),
    }
}

fn describe_failure(status: &tonic::Status) -> String {
    let message = status.message();
    match status.code() {
        Code::Unimplemented => "it has no CSDS service; is this the server's admin port?".into(),
        code => format!("{code:?}: {message}; is this a plaintext admin port?"),
    }
}
