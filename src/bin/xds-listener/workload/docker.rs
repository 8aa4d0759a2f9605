//! Image configurations, and the output of `docker inspect`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;
use xds_listener::tooling::{convert_json, parse_json};

use super::{Strings, Workload, or_empty};

/// cri-dockerd adds these, each after `io.kubernetes.`.
const RUNTIME_LABELS: [&str; 7] =
    ["pod.name", "pod.namespace", "pod.uid", "container.name", "container.logpath", "sandbox.id", "docker.type"];

#[derive(Deserialize)]
struct Image {
    #[serde(alias = "Config", deserialize_with = "or_empty")]
    config: Config,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Config {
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
    config: Config,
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
}

type Ports = BTreeMap<String, Option<Vec<Binding>>>;

#[derive(Deserialize)]
struct Binding {
    #[serde(rename = "HostPort", default, deserialize_with = "or_empty")]
    host_port: String,
}

#[derive(Deserialize)]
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
    let Image { config } = convert_json(&document)?;
    if config.digest.is_some() {
        return Err("this is an image's manifest; give its configuration".into());
    }
    Ok(Workload { labels: config.labels, ..Workload::default() })
}

pub(crate) fn docker_inspect(text: &str) -> Result<Workload, String> {
    let container: Container = convert_json(&only_object(text)?)?;
    let name = Some(container.name.trim_start_matches('/').to_owned()).filter(|name| !name.is_empty());
    let mut workload = Workload { name, labels: container.config.labels, ..Workload::default() };
    if workload.labels.contains_key("io.kubernetes.docker.type") {
        split_pod_labels(&mut workload);
    }

    let networks = &container.network_settings.networks;
    for (network, address) in
        networks.iter().map(|(name, one)| (name, &one.v4)).chain(networks.iter().map(|(name, one)| (name, &one.v6)))
    {
        if !address.is_empty() {
            let malformed = |_| format!("NetworkSettings.Networks.{network}: {address:?} is not an IP address");
            workload.addresses.push(address.parse::<IpAddr>().map_err(malformed)?);
        }
    }
    for (port, bindings) in container.network_settings.ports.iter().chain(&container.host_config.port_bindings) {
        let (number, protocol) = port.split_once('/').unwrap_or((port, "tcp"));
        let bound = number.parse().map_err(|_| format!("{port:?} is not a port"))?;
        if protocol == "tcp" {
            // An empty host port, or a range of them, is only a request.
            let published = bindings.iter().flatten().map(|binding| binding.host_port.parse().ok());
            workload.ports.extend(published.chain([None]).map(|host| (bound, host)));
        }
    }
    Ok(workload)
}

fn split_pod_labels(workload: &mut Workload) {
    for (key, value) in std::mem::take(&mut workload.labels) {
        match (key.strip_prefix("annotation."), key.strip_prefix("io.kubernetes.")) {
            (Some(annotation), _) => _ = workload.annotations.insert(annotation.into(), value),
            (_, Some("pod.name")) => workload.name = Some(value),
            (_, Some("pod.namespace")) => workload.namespace = Some(value),
            (_, Some(own)) if RUNTIME_LABELS.contains(&own) => {}
            _ => _ = workload.labels.insert(key, value),
        }
    }
}

/// `docker inspect` prints a list.
fn only_object(text: &str) -> Result<Value, String> {
    match parse_json(text)? {
        Value::Array(mut items) if items.len() == 1 && items[0].is_object() => Ok(items.remove(0)),
        Value::Array(items) => Err(format!("it is a list of {}; inspect exactly one container or image", items.len())),
        other => Ok(other),
    }
}
