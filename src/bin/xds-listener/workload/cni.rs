//! CNI results of versions 0.1.0 to 1.1.0, bare or in libcni's cache file.

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;
use xds_listener::tooling::{convert_json, parse_json};

use super::{Strings, TcpPort, Workload, or_empty};

const CACHE_KIND: &str = "cniCacheV1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cache {
    #[serde(default, deserialize_with = "or_empty")]
    cni_args: Vec<(String, String)>,
    #[serde(default, deserialize_with = "or_empty")]
    capability_args: Capabilities,
    result: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Capabilities {
    #[serde(rename = "portMappings", deserialize_with = "or_empty")]
    ports: Vec<PortMapping>,
    #[serde(
        rename = "io.kubernetes.cri.pod-annotations",
        deserialize_with = "or_empty"
    )]
    annotations: Strings,
}

/// containerd capitalises the keys.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortMapping {
    #[serde(alias = "HostPort")]
    host_port: u16,
    #[serde(alias = "ContainerPort")]
    container_port: u16,
    #[serde(alias = "Protocol", default, deserialize_with = "or_empty")]
    protocol: String,
}

#[derive(Default, Deserialize)]
#[serde(default, expecting = "a CNI result")]
struct PluginResult {
    ip4: Option<OldAddress>,
    ip6: Option<OldAddress>,
    #[serde(deserialize_with = "or_empty")]
    ips: Vec<Address>,
    #[serde(deserialize_with = "or_empty")]
    interfaces: Vec<Interface>,
}

#[derive(Deserialize)]
struct OldAddress {
    ip: String,
}

#[derive(Deserialize)]
struct Address {
    address: String,
    /// Some plugins write -1 for none.
    interface: Option<i64>,
}

#[derive(Deserialize)]
struct Interface {
    #[serde(default, deserialize_with = "or_empty")]
    sandbox: String,
}

pub(crate) fn cni_result(text: &str) -> Result<Workload, String> {
    let document = parse_json(text)?;
    match document.get("kind") {
        None => Ok(Workload {
            addresses: addresses(&document)?,
            ..Workload::default()
        }),
        Some(kind) if kind == CACHE_KIND => from_cache(convert_json(&document)?),
        Some(kind) => Err(format!(
            "kind: {kind} is not supported; only {CACHE_KIND} is"
        )),
    }
}

fn from_cache(cache: Cache) -> Result<Workload, String> {
    let argument = |wanted: &str| {
        let last = cache.cni_args.iter().rfind(|(key, _)| key == wanted);
        last.map(|(_, value)| value.clone())
    };
    let mut ports = Vec::new();
    for mapping in &cache.capability_args.ports {
        if mapping.protocol.is_empty() || mapping.protocol.eq_ignore_ascii_case("tcp") {
            ports.push(TcpPort {
                container: mapping.container_port,
                host: Some(mapping.host_port),
            });
        }
    }
    Ok(Workload {
        name: argument("K8S_POD_NAME"),
        namespace: argument("K8S_POD_NAMESPACE"),
        addresses: addresses(&cache.result).map_err(|cause| format!("result: {cause}"))?,
        ports,
        annotations: cache.capability_args.annotations,
        labels: Strings::new(),
    })
}

fn addresses(result: &Value) -> Result<Vec<IpAddr>, String> {
    if let Some(code) = result.get("code") {
        let message = &result["msg"];
        return Err(format!("it records a failure, code {code}: {message}"));
    }
    let is_old = has_old_layout(result)?;
    let result: PluginResult = convert_json(result)?;
    let ranges = if is_old {
        old_ranges(&result)
    } else {
        pod_ranges(&result)?
    };
    let mut found = Vec::new();
    for range in ranges {
        let Ok(network) = range.parse::<ipnet::IpNet>() else {
            return Err(format!("{range:?} is not in CIDR form"));
        };
        if !network.addr().is_loopback() {
            found.push(network.addr());
        }
    }
    if found.is_empty() {
        let field = if is_old { "ip4 or ip6" } else { "ips" };
        return Err(format!(
            "it has no address of the pod in {field}, where its cniVersion puts them"
        ));
    }
    Ok(found)
}

/// Whether the addresses are in `ip4` and `ip6`, and not in `ips`.
fn has_old_layout(result: &Value) -> Result<bool, String> {
    let version = &result["cniVersion"];
    // With no version, the fields tell.
    if version.is_null() || version.as_str() == Some("") {
        return Ok(result.get("ips").is_none());
    }
    match version.as_str() {
        Some("0.1.0" | "0.2.0") => Ok(true),
        Some("0.3.0" | "0.3.1" | "0.4.0" | "1.0.0" | "1.1.0") => Ok(false),
        _ => Err(format!(
            "cniVersion {version} is not supported; 0.1.0 to 1.1.0 are"
        )),
    }
}

fn old_ranges(result: &PluginResult) -> Vec<&str> {
    let both = result.ip4.iter().chain(&result.ip6);
    both.map(|old| old.ip.as_str()).collect()
}

fn pod_ranges(result: &PluginResult) -> Result<Vec<&str>, String> {
    let mut ranges = Vec::new();
    for (index, entry) in result.ips.iter().enumerate() {
        if let Some(at) = entry.interface.and_then(|at| usize::try_from(at).ok()) {
            let Some(interface) = result.interfaces.get(at) else {
                return Err(format!(
                    "ips[{index}].interface: there is no interface {at}"
                ));
            };
            // An interface with no sandbox is the host's.
            if interface.sandbox.is_empty() {
                continue;
            }
        }
        ranges.push(entry.address.as_str());
    }
    Ok(ranges)
}
