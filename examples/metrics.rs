//! Exports the counters through OpenTelemetry, here to standard output.

use opentelemetry::KeyValue;
use opentelemetry::metrics::{Meter, MeterProvider};
use opentelemetry_sdk::metrics::SdkMeterProvider;
use tokio::net::{TcpListener, TcpStream};
use xds_listener::testing::{ChainSpec, ControlPlane, ListenerSpec};
use xds_listener::{
    AdsClient, ConnectionCounts, ControlPlaneStats, ListenerHandle, Mode, XdsListener,
};

type Points = Vec<(u64, Vec<KeyValue>)>;

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let plane = ControlPlane::start().await?;
    let client = plane.client();
    let mut listener = XdsListener::new(TcpListener::bind("127.0.0.1:0").await?, client.clone())?;

    let provider = SdkMeterProvider::builder()
        .with_periodic_exporter(opentelemetry_stdout::MetricExporter::default())
        .build();
    export_listener(&provider.meter("xds-listener"), &listener.handle());
    export_client(&provider.meter("xds-listener"), &client);

    listener
        .handle()
        .active(
            &plane.set(ListenerSpec::new(listener.local_addr()).chain(ChainSpec::new("everyone"))),
        )
        .await?;
    let _caller = TcpStream::connect(listener.local_addr()).await?;
    let _connection = listener.accept().await?;
    // This exports one last time.
    Ok(provider.shutdown()?)
}

fn export_listener(meter: &Meter, handle: &ListenerHandle) {
    let by_chain = |count: fn(&ConnectionCounts) -> u64| {
        move |handle: &ListenerHandle| -> Points {
            handle
                .stats()
                .chains
                .iter()
                .map(|(name, counts)| (count(counts), vec![KeyValue::new("chain", name.clone())]))
                .collect()
        }
    };
    gauge(meter, "xds.listener.serving", handle, |handle| {
        vec![((handle.status().mode() == Mode::Serving).into(), vec![])]
    });
    gauge(
        meter,
        "xds.listener.connections.open",
        handle,
        by_chain(|counts| counts.open),
    );
    gauge(
        meter,
        "xds.listener.connections.draining",
        handle,
        by_chain(|counts| counts.draining),
    );
    counter(
        meter,
        "xds.listener.connections.accepted",
        handle,
        by_chain(|counts| counts.accepted),
    );
    counter(
        meter,
        "xds.listener.handshake_failures",
        handle,
        by_chain(|counts| counts.handshake_failures),
    );
    counter(meter, "xds.listener.accept_errors", handle, |handle| {
        vec![(handle.stats().accept_errors, vec![])]
    });
    counter(
        meter,
        "xds.listener.connections.refused",
        handle,
        |handle| {
            handle
                .stats()
                .connections
                .refused
                .into_iter()
                .map(|(cause, count)| (count, vec![KeyValue::new("cause", cause)]))
                .collect()
        },
    );
    counter(meter, "xds.listener.rpcs.denied", handle, |handle| {
        let denials = handle
            .stats()
            .policies
            .into_iter()
            .filter(|entry| !entry.shadow);
        let labels = |filter, policy: Option<String>| {
            vec![
                KeyValue::new("filter", filter),
                KeyValue::new("policy", policy.unwrap_or_default()),
            ]
        };
        denials
            .map(|entry| (entry.count, labels(entry.filter, entry.policy)))
            .collect()
    });
    gauge(meter, "xds.listener.certificate_expiry", handle, |handle| {
        let seconds = |time: std::time::SystemTime| {
            time.duration_since(std::time::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs()
        };
        let certificates = handle.stats().certificate_expiry.into_iter();
        certificates
            .map(|(provider, time)| (seconds(time), vec![KeyValue::new("provider", provider)]))
            .collect()
    });
}

/// With the names and labels of gRFC A78.
fn export_client(meter: &Meter, client: &AdsClient) {
    let target = || KeyValue::new("grpc.target", "#server");
    let by_server = |points: fn(ControlPlaneStats) -> Points| {
        move |client: &AdsClient| -> Points {
            let labelled = client
                .stats()
                .control_planes
                .into_iter()
                .flat_map(|(uri, stats)| {
                    let common = [target(), KeyValue::new("grpc.xds.server", uri)];
                    points(stats)
                        .into_iter()
                        .map(move |(value, labels)| (value, [&common[..], &labels].concat()))
                });
            labelled.collect()
        }
    };
    fn by_type(counts: impl IntoIterator<Item = (String, u64)>) -> Points {
        counts
            .into_iter()
            .map(|(name, count)| (count, vec![KeyValue::new("grpc.xds.resource_type", name)]))
            .collect()
    }
    gauge(
        meter,
        "grpc.xds_client.connected",
        client,
        by_server(|stats| vec![(stats.connected.into(), vec![])]),
    );
    counter(
        meter,
        "grpc.xds_client.server_failure",
        client,
        by_server(|stats| vec![(stats.failures, vec![])]),
    );
    counter(
        meter,
        "grpc.xds_client.resource_updates_valid",
        client,
        by_server(|stats| by_type(stats.valid_updates)),
    );
    counter(
        meter,
        "grpc.xds_client.resource_updates_invalid",
        client,
        by_server(|stats| by_type(stats.invalid_updates)),
    );
    gauge(meter, "grpc.xds_client.resources", client, move |client| {
        let points = client.stats().resources.into_iter().map(|entry| {
            let labels = [
                ("authority", entry.authority),
                ("cache_state", entry.cache_state),
                ("resource_type", entry.resource_type),
            ];
            let labels = labels.map(|(key, value)| KeyValue::new(format!("grpc.xds.{key}"), value));
            (entry.count, labels.into_iter().chain([target()]).collect())
        });
        points.collect()
    });
}

fn gauge<S: Clone + Send + Sync + 'static>(
    meter: &Meter,
    name: &'static str,
    source: &S,
    read: impl Fn(&S) -> Points + Send + Sync + 'static,
) {
    let source = source.clone();
    let gauge = meter.u64_observable_gauge(name);
    gauge
        .with_callback(move |out| {
            read(&source)
                .iter()
                .for_each(|(value, labels)| out.observe(*value, labels))
        })
        .build();
}

fn counter<S: Clone + Send + Sync + 'static>(
    meter: &Meter,
    name: &'static str,
    source: &S,
    read: impl Fn(&S) -> Points + Send + Sync + 'static,
) {
    let source = source.clone();
    let counter = meter.u64_observable_counter(name);
    counter
        .with_callback(move |out| {
            read(&source)
                .iter()
                .for_each(|(value, labels)| out.observe(*value, labels))
        })
        .build();
}
