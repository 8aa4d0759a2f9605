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
    pub(crate) ports: Vec<TcpPort>,
}

#[derive(Debug)]
pub(crate) struct TcpPort {
    container: u16,
    /// The host's port that it is published as, if any.
    host: Option<u16>,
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
        let mut facts = Strings::new();
        for (key, older_key) in BUILD_LABELS {
            let current = self.labels.get(&format!("org.opencontainers.image.{key}"));
            let older = self.labels.get(&format!("org.label-schema.{older_key}"));
            if let Some(value) = current.or(older) {
                facts.insert(key.to_owned(), value.clone());
            }
        }
        facts
    }

    /// Why `listen` is probably not what the process binds.
    pub(crate) fn doubts_about(&self, listen: SocketAddr) -> Vec<String> {
        let mut doubts = Vec::new();
        let ip = listen.ip().to_canonical();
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

        let port = listen.port();
        let is_container_port = self.ports.iter().any(|known| known.container == port);
        let published = self.ports.iter().find(|known| known.host == Some(port));
        if !is_container_port && let Some(published) = published {
            let bound = published.container;
            doubts.push(format!(
                "--listen: {port} is the host's port; the server binds {bound}, which names its \
                 Listener"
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
