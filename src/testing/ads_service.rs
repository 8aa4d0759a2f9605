//! The fake control plane's side of each ADS stream.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use envoy_types::pb::envoy::service::discovery::v3::aggregated_discovery_service_server as ads;
use tokio::sync::{mpsc, watch};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::AdsRequest;
use crate::resource::pb::discovery::{
    DeltaDiscoveryRequest, DeltaDiscoveryResponse, DiscoveryRequest, DiscoveryResponse,
};
use crate::resource::{Resource, pb};

#[derive(Debug, Default)]
pub(super) struct State {
    pub(super) content: watch::Sender<Content>,
    pub(super) requests: watch::Sender<Vec<AdsRequest>>,
}

#[derive(Debug, Default)]
pub(super) struct Content {
    pub(super) last_version: u64,
    /// By type URL.
    pub(super) types: HashMap<String, ResourcesOfType>,
    pub(super) is_down: bool,
    /// Raised to end the open streams.
    pub(super) restarts: u64,
    pub(super) resends_after_nack: bool,
    pub(super) streams_opened: usize,
}

#[derive(Debug, Default)]
pub(super) struct ResourcesOfType {
    pub(super) version: u64,
    pub(super) by_name: BTreeMap<String, Resource>,
}

pub(super) struct Service(pub(super) Arc<State>);

#[tonic::async_trait]
impl ads::AggregatedDiscoveryService for Service {
    type StreamAggregatedResourcesStream = ReceiverStream<Result<DiscoveryResponse, Status>>;
    type DeltaAggregatedResourcesStream =
        tokio_stream::Empty<Result<DeltaDiscoveryResponse, Status>>;

    async fn stream_aggregated_resources(
        &self,
        request: Request<Streaming<DiscoveryRequest>>,
    ) -> Result<Response<Self::StreamAggregatedResourcesStream>, Status> {
        let (responses, stream) = mpsc::channel(4);
        let authorization = request
            .metadata()
            .get("authorization")
            .and_then(|value| value.to_str().ok());
        let mut session = Session {
            authorization: authorization.map(str::to_owned),
            ..Session::default()
        };
        self.0.content.send_modify(|content| {
            content.streams_opened += 1;
            session.number = content.streams_opened;
            session.restarts = content.restarts;
        });
        let state = self.0.clone();
        tokio::spawn(async move { session.run(&state, request.into_inner(), &responses).await });
        Ok(Response::new(ReceiverStream::new(stream)))
    }

    async fn delta_aggregated_resources(
        &self,
        _: Request<Streaming<DeltaDiscoveryRequest>>,
    ) -> Result<Response<Self::DeltaAggregatedResourcesStream>, Status> {
        Err(Status::unimplemented(
            "only state of the world is supported",
        ))
    }
}

/// One stream.
#[derive(Default)]
struct Session {
    number: usize,
    /// [`Content::restarts`] when it opened.
    restarts: u64,
    authorization: Option<String>,
    subscriptions: BTreeMap<String, Subscription>,
}

#[derive(Default)]
struct Subscription {
    names: Vec<String>,
    sent_version: Option<u64>,
    was_answered: bool,
}

impl Session {
    /// Returns when either side ends the stream. The `Option` is only there for `?`.
    async fn run(
        &mut self,
        state: &State,
        mut requests: Streaming<DiscoveryRequest>,
        responses: &mpsc::Sender<Result<DiscoveryResponse, Status>>,
    ) -> Option<()> {
        let mut content = state.content.subscribe();
        loop {
            // A statement of its own, so that the borrow ends before anything is awaited.
            let due = self.due(&content.borrow_and_update());
            match due {
                Ok(due) => {
                    for response in due {
                        responses.send(Ok(response)).await.ok()?;
                    }
                }
                Err(status) => return responses.send(Err(status)).await.ok(),
            }
            tokio::select! {
                request = requests.next() => self.receive(request?.ok()?, state),
                changed = content.changed() => changed.ok()?,
            }
        }
    }

    fn receive(&mut self, request: DiscoveryRequest, state: &State) {
        let subscription = self
            .subscriptions
            .entry(request.type_url.clone())
            .or_default();
        let resends = request.error_detail.is_some() && state.content.borrow().resends_after_nack;
        let has_new_name = request
            .resource_names
            .iter()
            .any(|name| !subscription.names.contains(name));
        if resends || has_new_name {
            subscription.sent_version = None;
        }
        subscription.names.clone_from(&request.resource_names);
        self.record(request, state);
    }

    fn record(&self, request: DiscoveryRequest, state: &State) {
        let metadata = request
            .node
            .as_ref()
            .and_then(|node| node.metadata.as_ref());
        let record = AdsRequest {
            stream: self.number,
            node_metadata: metadata.map(|metadata| pb::struct_to_json(metadata).to_string()),
            node_id: request.node.map(|node| node.id),
            type_url: request.type_url,
            names: request.resource_names,
            version: request.version_info,
            answers: request.response_nonce,
            error: request.error_detail.map(|status| status.message),
            authorization: self.authorization.clone(),
        };
        state.requests.send_modify(|requests| requests.push(record));
    }

    /// The responses that have not been sent yet, or the status that ends the stream.
    fn due(&mut self, content: &Content) -> Result<Vec<DiscoveryResponse>, Status> {
        if content.is_down || content.restarts != self.restarts {
            return Err(Status::unavailable("the control plane is going away"));
        }
        let mut due = Vec::new();
        for (type_url, subscription) in &mut self.subscriptions {
            let Some(of_type) = content.types.get(type_url) else {
                continue;
            };
            if let Some(response) = subscription.next_response(type_url, of_type) {
                due.push(response);
            }
        }
        Ok(due)
    }
}

impl Subscription {
    fn next_response(
        &mut self,
        type_url: &str,
        of_type: &ResourcesOfType,
    ) -> Option<DiscoveryResponse> {
        if self.sent_version == Some(of_type.version) {
            return None;
        }
        self.sent_version = Some(of_type.version);

        let resources: Vec<_> = self
            .names
            .iter()
            .filter_map(|name| of_type.by_name.get(name))
            .map(Resource::to_any)
            .collect();
        // Silent until there is something to send. After that, an empty response tells of a
        // deletion.
        if resources.is_empty() && !self.was_answered {
            return None;
        }
        self.was_answered = true;

        Some(DiscoveryResponse {
            type_url: type_url.to_owned(),
            version_info: of_type.version.to_string(),
            // A NACK carries the last good version, so only the nonce can say which one it answers.
            nonce: of_type.version.to_string(),
            resources,
            ..Default::default()
        })
    }
}
