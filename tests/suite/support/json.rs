//! Resources in proto JSON, for what the builders cannot say.

use std::net::SocketAddr;

use serde_json::{Value, json};
use xds_listener::{Resource, XdsClient};

pub(crate) const HCM: &str =
    "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager";
pub(crate) const ROUTER: &str = "envoy.extensions.filters.http.router.v3.Router";
pub(crate) const RBAC: &str = "envoy.extensions.filters.http.rbac.v3.RBAC";
pub(crate) const RBAC_OVERRIDE: &str = "envoy.extensions.filters.http.rbac.v3.RBACPerRoute";

pub(crate) fn resource(value: &Value) -> Resource {
    Resource::parse(&value.to_string()).unwrap().remove(0)
}

pub(crate) fn any(type_name: &str, fields: Value) -> Value {
    with(
        json!({"@type": format!("type.googleapis.com/{type_name}")}),
        fields,
    )
}

/// `base` with these fields added or replaced.
pub(crate) fn with(mut base: Value, fields: Value) -> Value {
    let fields = fields.as_object().unwrap().clone();
    base.as_object_mut().unwrap().extend(fields);
    base
}

pub(crate) fn listener(address: SocketAddr, chains: Value) -> Value {
    let name = xds_listener::testing::MemoryClient::default()
        .listener_name(address)
        .unwrap();
    let address = json!({"socketAddress": {"address": address.ip(), "portValue": address.port()}});
    any(
        "envoy.config.listener.v3.Listener",
        json!({"name": name, "address": address, "filterChains": chains}),
    )
}

/// A chain that serves everything, but for these fields of its `HttpConnectionManager`.
pub(crate) fn chain(manager: Value) -> Value {
    let base = json!({
        "routeConfig": routes(json!([route(json!({"prefix": "/"}))])),
        "httpFilters": filters(&[]),
    });
    json!({"name": "a", "filters": [{"name": "hcm", "typedConfig": any(HCM, with(base, manager))}]})
}

pub(crate) fn routes(routes: Value) -> Value {
    json!({"virtualHosts": [{"domains": ["*"], "routes": routes}]})
}

pub(crate) fn route(matcher: Value) -> Value {
    json!({"match": matcher, "nonForwardingAction": {}})
}

/// RBAC filters named `rbac0`, `rbac1` and so on, and the router.
pub(crate) fn filters(configs: &[Value]) -> Value {
    let mut filters = Vec::new();
    for (n, config) in configs.iter().enumerate() {
        filters.push(json!({"name": format!("rbac{n}"), "typedConfig": any(RBAC, config.clone())}));
    }
    filters.push(json!({"name": "router", "typedConfig": any(ROUTER, json!({}))}));
    Value::Array(filters)
}

/// RBAC with one policy, `p`.
pub(crate) fn rules(action: &str, permission: Value, principal: Value) -> Value {
    json!({
        "rules": {
            "action": action,
            "policies": {"p": {"permissions": [permission], "principals": [principal]}},
        },
    })
}

pub(crate) fn anything() -> Value {
    json!({"any": true})
}

pub(crate) fn guarded(configs: &[Value]) -> Value {
    chain(json!({"httpFilters": filters(configs)}))
}

/// A transport socket with the identity of the provider `default`, and these further fields.
pub(crate) fn tls(common: Value, context: Value) -> Value {
    let common = with(
        json!({"tlsCertificateProviderInstance": {"instanceName": "default"}}),
        common,
    );
    let config = any(
        "envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext",
        with(json!({"commonTlsContext": common}), context),
    );
    json!({"transportSocket": {"name": "envoy.transport_sockets.tls", "typedConfig": config}})
}

pub(crate) fn roots() -> Value {
    json!({"caCertificateProviderInstance": {"instanceName": "default"}})
}

pub(crate) fn fixture(path: &str) -> Value {
    let text = std::fs::read_to_string(format!("tests/fixtures/{path}")).unwrap();
    serde_json::from_str(&text).unwrap()
}

/// A Listener from the fixtures, moved to `address` along with any policy on its port.
pub(crate) fn fixture_at(name: &str, address: SocketAddr) -> Value {
    let moved = listener(address, json!([]));
    let text = fixture(&format!("listeners/{name}.json")).to_string();
    let text = text.replace(
        "\"destinationPort\":50051",
        &format!("\"destinationPort\":{}", address.port()),
    );
    with(
        serde_json::from_str(&text).unwrap(),
        json!({"name": moved["name"], "address": moved["address"]}),
    )
}

/// A bootstrap for a control plane on loopback, with these further fields.
pub(crate) fn bootstrap(server_uri: &str, fields: Value) -> Value {
    let base = json!({
        "xds_servers": [{"server_uri": server_uri, "channel_creds": [{"type": "insecure"}]}],
        "node": {"id": "test-node"},
        "server_listener_resource_name_template": "grpc/server?xds.resource.listening_address=%s",
    });
    with(base, fields)
}

pub(crate) fn file_watcher(config: Value) -> Value {
    json!({"plugin_name": "file_watcher", "config": config})
}
