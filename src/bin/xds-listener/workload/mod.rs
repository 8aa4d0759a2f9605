//! What a container can learn about itself.

mod cni;
mod docker;
mod downward;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

pub(crate) use self::cni::cni_result;
pub(crate) use self::docker::{docker_inspect, image_config};
pub(crate) use self::downward::downward_map;

type Strings = BTreeMap<String, String>;

/// Each OCI build label, and the label-schema one that it replaces.
const BUILD_LABELS: [(&str, &str); 5] = [
    ("version", "version"),
    ("revision", "vcs-ref"),
    ("source", "vcs-url"),
    ("created", "build-date"),
    ("title", "name"),
];

#[derive(Debug, Default)]
pub(crate) struct Workload {
    pub(crate) name: Option<String>,
    pub(crate) namespace: Option<String>,
    pub(crate) labels: Strings,
    pub(crate) annotations: Strings,
    /// The primary one first.
    pub(crate) addresses: Vec<IpAddr>,
    /// Each TCP port of the container, and the host port that it is published as, if any.
    pub(crate) ports: Vec<(u16, Option<u16>)>,
}

impl Workload {
    /// Takes in a source of higher precedence.
    pub(crate) fn overlay(&mut self, over: Self) {
        self.name = over.name.or(self.name.take());
        self.namespace = over.namespace.or(self.namespace.take());
        self.labels.extend(over.labels);
        self.annotations.extend(over.annotations);
        self.ports.extend(over.ports);
        if !over.addresses.is_empty() {
            self.addresses = over.addresses;
        }
    }

    /// What the labels say about the build.
    pub(crate) fn build(&self) -> Strings {
        let facts = BUILD_LABELS.into_iter().filter_map(|(key, older)| {
            let current = self.labels.get(&format!("org.opencontainers.image.{key}"));
            Some((
                key.to_owned(),
                current
                    .or(self.labels.get(&format!("org.label-schema.{older}")))?
                    .clone(),
            ))
        });
        facts.collect()
    }

    /// Why `listen` is probably not what the process binds.
    pub(crate) fn doubts_about(&self, listen: SocketAddr) -> Vec<String> {
        let (ip, port, mut doubts) = (listen.ip().to_canonical(), listen.port(), Vec::new());
        if !(ip.is_unspecified() || ip.is_loopback() || self.addresses.contains(&ip)) {
            doubts.push(match &self.addresses[..] {
                [] => format!(
                    "--listen: no source gives the container's addresses, so {ip} was not checked"
                ),
                known => format!(
                    "--listen: the container does not have the address {ip}; it has {known:?}"
                ),
            });
        }
        let published = self.ports.iter().find(|(_, host)| *host == Some(port));
        if let Some((bound, _)) =
            published.filter(|_| self.ports.iter().all(|(bound, _)| *bound != port))
        {
            doubts.push(format!(
                "--listen: {port} is the host's port; the server binds {bound}, which names its Listener"
            ));
        }
        doubts
    }
}

/// `null` and an absent field are both empty.
fn or_empty<'de, D: serde::Deserializer<'de>, T: serde::Deserialize<'de> + Default>(
    field: D,
) -> Result<T, D::Error> {
    <Option<T> as serde::Deserialize>::deserialize(field).map(Option::unwrap_or_default)
}
