//! CNI results of versions 0.1.0 to 1.1.0, bare or in libcni's cache file.

use std::net::IpAddr;

use serde::Deserialize;
use xds_listener::tooling::{convert_json, parse_json};

use super::{Strings, Workload, or_empty};

const CACHE_KIND: &str = "cniCacheV1";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cache {
    #[serde(default, deserialize_with = "or_empty")]
    cni_args: Vec<(String, String)>,
    #[serde(default, deserialize_with = "or_empty")]
    capability_args: Capabilities,
    result: serde_json::Value,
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
#[serde(default)]
struct Outcome {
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
        None => {
            return Ok(Workload {
                addresses: addresses(&document)?,
                ..Workload::default()
            });
        }
        Some(kind) if kind != CACHE_KIND => {
            return Err(format!(
                "kind: {kind} is not supported; only {CACHE_KIND} is"
            ));
        }
        Some(_) => {}
    }
    let cache: Cache = convert_json(&document)?;
    let argument = |key: &str| {
        cache
            .cni_args
            .iter()
            .rfind(|pair| pair.0 == key)
            .map(|pair| pair.1.clone())
    };
    let tcp = cache
        .capability_args
        .ports
        .iter()
        .filter(|port| port.protocol.is_empty() || port.protocol.eq_ignore_ascii_case("tcp"));
    Ok(Workload {
        name: argument("K8S_POD_NAME"),
        namespace: argument("K8S_POD_NAMESPACE"),
        addresses: addresses(&cache.result).map_err(|cause| format!("result: {cause}"))?,
        ports: tcp
            .map(|port| (port.container_port, Some(port.host_port)))
            .collect(),
        annotations: cache.capability_args.annotations,
        labels: Strings::new(),
    })
}

fn addresses(result: &serde_json::Value) -> Result<Vec<IpAddr>, String> {
    if let Some(code) = result.get("code") {
        return Err(format!(
            "it records a failure, code {code}: {}",
            result["msg"]
        ));
    }
    let version = result
        .get("cniVersion")
        .filter(|version| !version.is_null());
    let is_old = match version.map_or(Some(""), serde_json::Value::as_str) {
        // With no version, the fields tell.
        Some("") => result.get("ips").is_none(),
        Some("0.1.0" | "0.2.0") => true,
        Some("0.3.0" | "0.3.1" | "0.4.0" | "1.0.0" | "1.1.0") => false,
        _ => {
            return Err(format!(
                "cniVersion {} is not supported; 0.1.0 to 1.1.0 are",
                result["cniVersion"]
            ));
        }
    };
    let outcome: Outcome = convert_json(result)?;
    let mut ranges: Vec<_> = outcome
        .ip4
        .iter()
        .chain(&outcome.ip6)
        .filter(|_| is_old)
        .map(|old| &old.ip)
        .collect();
    for (index, entry) in outcome.ips.iter().enumerate().filter(|_| !is_old) {
        let interface = entry
            .interface
            .and_then(|at| usize::try_from(at).ok())
            .map(|at| {
                outcome.interfaces.get(at).ok_or(format!(
                    "ips[{index}].interface: there is no interface {at}"
                ))
            });
        // An interface with no sandbox is the host's.
        if interface
            .transpose()?
            .is_none_or(|interface| !interface.sandbox.is_empty())
        {
            ranges.push(&entry.address);
        }
    }
    let parse = |range: &String| {
        range
            .parse::<ipnet::IpNet>()
            .map(|range| range.addr())
            .map_err(|_| format!("{range:?} is not in CIDR form"))
    };
    let mut found = ranges
        .into_iter()
        .map(parse)
        .collect::<Result<Vec<_>, _>>()?;
    found.retain(|address| !address.is_loopback());
    if found.is_empty() {
        let field = if is_old { "ip4 or ip6" } else { "ips" };
        return Err(format!(
            "it has no address of the pod in {field}, where its cniVersion puts them"
        ));
    }
    Ok(found)
}
