//! Short names for the generated protobuf types, and the helpers they lack.

use std::collections::BTreeMap;

pub(crate) use envoy_types::pb::envoy::config::core::v3 as core;
pub(crate) use envoy_types::pb::envoy::config::listener::v3 as listener;
pub(crate) use envoy_types::pb::envoy::config::rbac::v3 as rbac;
pub(crate) use envoy_types::pb::envoy::config::route::v3 as route;
pub(crate) use envoy_types::pb::envoy::extensions::filters::http::rbac::v3 as rbac_filter;
pub(crate) use envoy_types::pb::envoy::extensions::filters::listener::tls_inspector::v3 as tls_inspector;
pub(crate) use envoy_types::pb::envoy::extensions::filters::network::http_connection_manager::v3 as hcm;
pub(crate) use envoy_types::pb::envoy::extensions::path::r#match::uri_template::v3 as uri_template;
pub(crate) use envoy_types::pb::envoy::extensions::transport_sockets::tls::v3 as tls;
pub(crate) use envoy_types::pb::envoy::service::discovery::v3 as discovery;
pub(crate) use envoy_types::pb::envoy::service::status::v3 as csds;
pub(crate) use envoy_types::pb::envoy::r#type::matcher::v3 as matcher;
pub(crate) use envoy_types::pb::google::protobuf::{self as known, Any};
pub(crate) use envoy_types::pb::google::rpc::Status;
use known::value::Kind;
use serde_json::{Map, Value};

pub(crate) const LISTENER: &str = "envoy.config.listener.v3.Listener";
pub(crate) const ROUTES: &str = "envoy.config.route.v3.RouteConfiguration";
pub(crate) const WRAPPER: &str = "envoy.service.discovery.v3.Resource";
pub(crate) const HCM: &str =
    "envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager";
pub(crate) const ROUTER: &str = "envoy.extensions.filters.http.router.v3.Router";
pub(crate) const RBAC: &str = "envoy.extensions.filters.http.rbac.v3.RBAC";
pub(crate) const RBAC_OVERRIDE: &str = "envoy.extensions.filters.http.rbac.v3.RBACPerRoute";
pub(crate) const TLS_CONTEXT: &str =
    "envoy.extensions.transport_sockets.tls.v3.DownstreamTlsContext";
pub(crate) const TLS_SOCKET_NAME: &str = "envoy.transport_sockets.tls";
pub(crate) const TLS_INSPECTOR: &str =
    "envoy.extensions.filters.listener.tls_inspector.v3.TlsInspector";
pub(crate) const TYPED_STRUCTS: [&str; 2] = ["xds.type.v3.TypedStruct", "udpa.type.v1.TypedStruct"];

/// Either of [`TYPED_STRUCTS`], which `envoy-types` leaves out.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct TypedStruct {
    #[prost(string, tag = "1")]
    pub(crate) type_url: String,
    #[prost(message, optional, tag = "2")]
    pub(crate) value: Option<known::Struct>,
}

/// The message name in a type URL.
pub(crate) fn type_name(type_url: &str) -> &str {
    type_url.rsplit('/').next().unwrap_or_default()
}

#[cfg(feature = "testing")]
pub(crate) fn type_url(name: &str) -> String {
    format!("type.googleapis.com/{name}")
}

pub(crate) fn struct_from_json(object: &Map<String, Value>) -> known::Struct {
    fn convert(value: &Value) -> known::Value {
        let kind = match value {
            Value::Null => Kind::NullValue(0),
            Value::Bool(flag) => Kind::BoolValue(*flag),
            Value::Number(number) => Kind::NumberValue(number.as_f64().unwrap_or_default()),
            Value::String(text) => Kind::StringValue(text.clone()),
            Value::Array(items) => Kind::ListValue(known::ListValue {
                values: items.iter().map(convert).collect(),
            }),
            Value::Object(object) => Kind::StructValue(struct_from_json(object)),
        };
        known::Value { kind: Some(kind) }
    }
    known::Struct {
        fields: object
            .iter()
            .map(|(key, value)| (key.clone(), convert(value)))
            .collect(),
    }
}

/// Keys are sorted, so equal structs give equal text.
pub(crate) fn struct_to_json(object: &known::Struct) -> Value {
    fn convert(value: &known::Value) -> Value {
        match &value.kind {
            None | Some(Kind::NullValue(_)) => Value::Null,
            Some(Kind::BoolValue(flag)) => (*flag).into(),
            // A whole number must read back as an integer.
            Some(Kind::NumberValue(number)) if (*number as i64) as f64 == *number => {
                (*number as i64).into()
            }
            Some(Kind::NumberValue(number)) => (*number).into(),
            Some(Kind::StringValue(text)) => text.as_str().into(),
            Some(Kind::ListValue(list)) => list.values.iter().map(convert).collect(),
            Some(Kind::StructValue(object)) => struct_to_json(object),
        }
    }
    let sorted: BTreeMap<_, _> = object.fields.iter().collect();
    sorted
        .into_iter()
        .map(|(key, value)| (key.clone(), convert(value)))
        .collect()
}
