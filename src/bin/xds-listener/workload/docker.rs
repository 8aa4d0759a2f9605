//! Image configurations, and the output of `docker inspect`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;
use xds_listener::tooling::{convert_json, parse_json};

use super::{Strings, TcpPort, Workload, or_empty};

/// cri-dockerd adds these, each after `io.kubernetes.`.
const RUNTIME_LABELS: [&str; 7] = [
    "pod.name",
    "pod.namespace",
    "pod.uid",
    "container.name",
    "container.logpath",
    "sandbox.id",
    "docker.type",
];

const IMAGE_FIELDS: [&str; 6] = [
    "config",
    "Config",
    "rootfs",
    "RootFS",
    "architecture",
    "Architecture",
];

#[derive(Deserialize)]
struct Image {
    #[serde(default, alias = "Config", deserialize_with = "or_empty")]
    config: RunConfig,
}

#[derive(Default, Deserialize)]
#[serde(
    default,
    rename_all = "PascalCase",
    expecting = "an object with Labels"
)]
struct RunConfig {
    #[serde(deserialize_with = "or_empty")]
    labels: Strings,
    /// Only a manifest has one here: its `config` points to the configuration.
    #[serde(rename = "digest")]
    digest: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    #[serde(default, deserialize_with = "or_empty")]
    name: String,
    config: RunConfig,
    #[serde(default, deserialize_with = "or_empty")]
    host_config: HostConfig,
    network_settings: NetworkSettings,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct HostConfig {
    #[serde(deserialize_with = "or_empty")]
    port_bindings: Ports,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NetworkSettings {
    #[serde(deserialize_with = "or_empty")]
    ports: Ports,
    #[serde(deserialize_with = "or_empty")]
    networks: BTreeMap<String, Network>,
    /// Older Docker and Podman give the default network's addresses only here.
    #[serde(flatten)]
    default_network: Network,
}

type Ports = BTreeMap<String, Option<Vec<Binding>>>;

#[derive(Deserialize)]
struct Binding {
    #[serde(rename = "HostPort", default, deserialize_with = "or_empty")]
    host_port: String,
}

#[derive(Default, Deserialize)]
struct Network {
    #[serde(rename = "IPAddress", default, deserialize_with = "or_empty")]
    v4: String,
    #[serde(rename = "GlobalIPv6Address", default, deserialize_with = "or_empty")]
    v6: String,
}

pub(crate) fn image_config(text: &str) -> Result<Workload, String> {
    let document = only_object(text)?;
    // Its labels may include a pod's annotations.
    if document.get("NetworkSettings").is_some() {
        return Err("this describes a container, not an image; give it to --docker-inspect".into());
    }
    // An image may have no `config`, but then something else must show that it is one.
    let is_image = IMAGE_FIELDS
        .iter()
        .any(|field| document.get(field).is_some());
    if !is_image {
        return Err("it has neither config nor rootfs, so it is no image's configuration".into());
    }
    let Image { config } = convert_json(&document)?;
    if config.digest.is_some() {
        return Err("this is an image's manifest; give its configuration".into());
    }
    Ok(Workload {
        labels: config.labels,
        ..Workload::default()
    })
}

pub(crate) fn docker_inspect(text: &str) -> Result<Workload, String> {
    let container: Container = convert_json(&only_object(text)?)?;
    let name = container.name.trim_start_matches('/');
    let mut workload = Workload {
        name: (!name.is_empty()).then(|| name.to_owned()),
        labels: container.config.labels,
        ..Workload::default()
    };
    if workload.labels.contains_key("io.kubernetes.docker.type") {
        split_pod_labels(&mut workload);
    }

    workload.addresses = addresses(&container.network_settings)?;
    workload.ports = tcp_ports(&container.network_settings.ports)?;
    let requested = tcp_ports(&container.host_config.port_bindings)?;
    workload.ports.extend(requested);
    Ok(workload)
}

/// cri-dockerd keeps a pod's name, namespace and annotations among the container's labels.
fn split_pod_labels(workload: &mut Workload) {
    for (key, value) in std::mem::take(&mut workload.labels) {
        if let Some(annotation) = key.strip_prefix("annotation.") {
            workload.annotations.insert(annotation.into(), value);
            continue;
        }
        match key.strip_prefix("io.kubernetes.") {
            Some("pod.name") => workload.name = Some(value),
            Some("pod.namespace") => workload.namespace = Some(value),
            Some(own) if RUNTIME_LABELS.contains(&own) => {}
            _ => {
                workload.labels.insert(key, value);
            }
        }
    }
}

/// IPv4 first, since the first address is the primary one.
fn addresses(settings: &NetworkSettings) -> Result<Vec<IpAddr>, String> {
    let mut addresses = Vec::new();
    for (name, network) in &settings.networks {
        let place = format!("NetworkSettings.Networks.{name}");
        add_addresses(&mut addresses, network, &place)?;
    }
    add_addresses(&mut addresses, &settings.default_network, "NetworkSettings")?;
    addresses.sort_by_key(IpAddr::is_ipv6);
    Ok(addresses)
}

fn add_addresses(
    addresses: &mut Vec<IpAddr>,
    network: &Network,
    place: &str,
) -> Result<(), String> {
    for text in [&network.v4, &network.v6] {
        if text.is_empty() {
            continue;
        }
        let Ok(address) = text.parse::<IpAddr>() else {
            return Err(format!("{place}: {text:?} is not an IP address"));
        };
        if !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    Ok(())
}

fn tcp_ports(ports: &Ports) -> Result<Vec<TcpPort>, String> {
    let mut found = Vec::new();
    for (port, bindings) in ports {
        let (number, protocol) = port.split_once('/').unwrap_or((port, "tcp"));
        let Ok(container) = number.parse::<u16>() else {
            return Err(format!("{port:?} is not a port"));
        };
        if protocol != "tcp" {
            continue;
        }
        for binding in bindings.iter().flatten() {
            // An empty host port, or a range of them, is only a request.
            let host = binding.host_port.parse().ok();
            found.push(TcpPort { container, host });
        }
        // It is the container's port even if it has no binding.
        found.push(TcpPort {
            container,
            host: None,
        });
    }
    Ok(found)
}

/// `docker inspect` prints a list.
fn only_object(text: &str) -> Result<Value, String> {
    match parse_json(text)? {
        Value::Array(mut items) if items.len() == 1 && items[0].is_object() => Ok(items.remove(0)),
        Value::Array(items) => Err(format!(
            "it is a list of {}; inspect exactly one container or image",
            items.len()
        )),
        other => Ok(other),
    }
}
