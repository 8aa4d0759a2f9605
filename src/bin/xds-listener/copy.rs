//! Turns a live server's resources into ones that work on this machine.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Map, Value, json};
use xds_listener::tooling::{self, Accepted};
use xds_listener::{Listener, Resource};

use crate::Result;
use crate::check::{Judged, judge};

/// The one certificate provider instance of a copy.
pub(crate) const PROVIDER: &str = "throwaway";
pub(crate) const TEMPLATE: &str = "grpc/server?xds.resource.listening_address=%s";

pub(crate) struct Changes {
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) plaintext: bool,
    pub(crate) no_rbac: bool,
}

pub(crate) struct Copy {
    pub(crate) address: SocketAddr,
    /// A `resources:` wrapper with the Listener and its routes. It says nothing of the node.
    pub(crate) document: Value,
    /// Where the copy may not behave as the original does.
    pub(crate) warnings: BTreeSet<String>,
}

pub(crate) fn copy(resources: Vec<Resource>, changes: &Changes) -> Result<Copy> {
    let judged = judge("", resources, &tooling::validator(None, true));
    let (resource, listener, original) = choose(&judged, changes.listen)?;
    let address = changes
        .listen
        .unwrap_or((Ipv4Addr::LOCALHOST, original.port()).into());
    if address.port() == 0 {
        return Err("the copy needs a port; give one with --listen".into());
    }
    let mut editor = Editor {
        changes,
        ports: (original.port(), address.port()),
        routes: BTreeSet::new(),
        first_provider: None,
        warnings: BTreeSet::new(),
    };
    let missing = tooling::route_problems(listener, &crate::check::valid_routes(&judged));
    editor
        .warnings
        .extend(missing.iter().map(|why| format!("RPCs will fail: {why}")));

    let mut copied = tooling::to_json(resource)?;
    editor.visit(&mut copied, false);
    copied["name"] = TEMPLATE.replace("%s", &address.to_string()).into();
    copied["address"] =
        json!({"socketAddress": {"address": address.ip(), "portValue": address.port()}});
    copied
        .as_object_mut()
        .map(|listener| listener.remove("additionalAddresses"));
    let mut all = vec![copied];
    for one in &judged {
        let name = local_name(one.resource.name());
        if matches!(one.verdict, Ok(Accepted::Routes(_))) && editor.routes.contains(&name) {
            let mut routes = tooling::to_json(&one.resource)?;
            editor.visit(&mut routes, false);
            routes["name"] = name.into();
            all.push(routes);
        }
    }
    Ok(Copy {
        address,
        document: json!({"resources": all}),
        warnings: editor.warnings,
    })
}

fn choose(
    judged: &[Judged],
    listen: Option<SocketAddr>,
) -> Result<(&Resource, &Listener, SocketAddr)> {
    let servers = judged.iter().filter_map(|one| match &one.verdict {
        Ok(Accepted::Listener(listener)) => {
            Some((&one.resource, listener, tooling::address_of(listener)?))
        }
        _ => None,
    });
    let mut servers: Vec<_> = servers.collect();
    let addresses: Vec<_> = servers.iter().map(|server| server.2).collect();
    if servers.len() > 1 {
        servers.retain(|server| listen.is_some_and(|listen| listen.port() == server.2.port()));
    }
    match (
        &servers[..],
        judged.iter().find_map(|one| one.verdict.as_ref().err()),
    ) {
        ([only], _) => Ok(*only),
        _ if !addresses.is_empty() => Err(format!(
            "there are Listeners for {addresses:?}; pick one by its port in --listen"
        )
        .into()),
        (_, Some(error)) => {
            Err(format!("there is no valid server Listener to copy: {error}").into())
        }
        (_, None) => {
            Err("there is no server Listener to copy; `xds-listener status` may say why".into())
        }
    }
}

/// An `xdstp:` name would need the live bootstrap's authorities.
fn local_name(name: &str) -> String {
    if name.starts_with("xdstp:") {
        format!("copy of {}", tooling::canonical_name(name))
    } else {
        name.to_owned()
    }
}

struct Editor<'a> {
    changes: &'a Changes,
    /// The original's and the copy's.
    ports: (u16, u16),
    routes: BTreeSet<String>,
    first_provider: Option<String>,
    warnings: BTreeSet<String>,
}

impl Editor<'_> {
    fn visit(&mut self, value: &mut Value, in_rbac: bool) {
        match value {
            Value::Array(items) => {
                items.retain(|filter| !(self.changes.no_rbac && is_rbac(&filter["typedConfig"])));
                items.iter_mut().for_each(|item| self.visit(item, in_rbac));
            }
            Value::Object(object) => {
                let in_rbac = in_rbac || object.get("@type").is_some_and(is_rbac_type);
                if in_rbac {
                    self.edit_rule(object)
                } else {
                    self.edit(object)
                }
                let header = object
                    .get("name")
                    .and_then(Value::as_str)
                    .unwrap_or_default();
                if [":authority", "host"]
                    .iter()
                    .any(|name| header.eq_ignore_ascii_case(name))
                {
                    self.warn_of_authority();
                }
                object
                    .values_mut()
                    .for_each(|member| self.visit(member, in_rbac));
            }
            _ => {}
        }
    }

    fn edit(&mut self, object: &mut Map<String, Value>) {
        if self.changes.plaintext {
            object.remove("transportSocket");
        }
        if let Some(Value::Object(overrides)) = object
            .get_mut("typedPerFilterConfig")
            .filter(|_| self.changes.no_rbac)
        {
            overrides.retain(|_, config| !is_rbac(config) && !is_rbac(&config["config"]));
        }
        // gRPC servers ignore these, and they can hold the live server's keys.
        object.retain(|key, _| !["tlsCertificates", "sessionTicketKeys"].contains(&key.as_str()));
        if let Some(Value::String(instance)) = object.get_mut("instanceName") {
            let original = std::mem::replace(instance, PROVIDER.into());
            if *self.first_provider.get_or_insert(original.clone()) != original {
                self.warnings.insert(
                    "several certificate providers have become one, so every chain trusts the same root".into(),
                );
            }
        }
        let is_host = |text: &Value| text.as_str().is_some_and(|text| text != "*");
        if object
            .get("domains")
            .and_then(Value::as_array)
            .is_some_and(|domains| domains.iter().any(is_host))
        {
            self.warn_of_authority();
        }
        if let Some(Value::String(name)) = object.get_mut("routeConfigName") {
            *name = local_name(name);
            self.routes.insert(name.clone());
        }
        self.warn_of(
            object,
            &[
                "prefixRanges",
                "sourcePrefixRanges",
                "directSourcePrefixRanges",
                "sourceType",
            ],
        );
    }

    /// A rule on the local port must give the same answer on the copy's port.
    fn edit_rule(&mut self, rule: &mut Map<String, Value>) {
        let number = |value: &Value| value.as_i64().unwrap_or_default();
        let ports = match (
            rule.get("destinationPort").and_then(Value::as_i64),
            rule.get("destinationPortRange"),
        ) {
            (Some(port), _) => port..port + 1,
            (_, Some(range)) => number(&range["start"])..number(&range["end"]),
            _ => 0..0,
        };
        let (original, copy) = self.ports;
        if original != 0 && ports.contains(&original.into()) != ports.contains(&copy.into()) {
            let port = if ports.contains(&original.into()) {
                copy
            } else {
                original
            };
            *rule = Map::from_iter([("destinationPort".into(), port.into())]);
        }
        self.warn_of(
            rule,
            &["destinationIp", "sourceIp", "remoteIp", "directRemoteIp"],
        );
        if self.changes.plaintext && rule.contains_key("authenticated") {
            self.warnings.insert(
                "policies on the caller's identity never match in plaintext; see --no-rbac".into(),
            );
        }
    }

    fn warn_of_authority(&mut self) {
        self.warnings.insert(
            "rules depend on :authority, so callers of the copy must send the original's".into(),
        );
    }

    fn warn_of(&mut self, object: &Map<String, Value>, fields: &[&str]) {
        let found = fields.iter().filter(|field| object.contains_key(**field));
        self.warnings
            .extend(found.map(|field| {
                format!("{field} is unchanged, but addresses on this machine differ")
            }));
    }
}

fn is_rbac(config: &Value) -> bool {
    is_rbac_type(&config["@type"])
}

fn is_rbac_type(type_url: &Value) -> bool {
    type_url
        .as_str()
        .is_some_and(|url| url.contains("envoy.extensions.filters.http.rbac.v3."))
}
