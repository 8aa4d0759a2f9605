//! What is NACKed, with which path, and what is not.

use serde_json::{Value, json};
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::json::*;
use crate::support::*;

pub(crate) fn verdict(listener: &Value) -> Result<Listener, Error> {
    let validator =
        Validator::builder().certificate_provider("default", Authority::new().issue(&[]));
    validator.build().listener(resource(listener).bytes())
}

pub(crate) fn of_chains(chains: Value) -> Value {
    listener("0.0.0.0:50051".parse().unwrap(), chains)
}

fn of_listener(fields: Value) -> Value {
    with(of_chain(json!({})), fields)
}

fn of_chain(fields: Value) -> Value {
    of_chains(json!([with(chain(json!({})), fields)]))
}

fn of_matches(matchers: &[Value]) -> Value {
    of_chains(
        matchers
            .iter()
            .map(|matcher| with(chain(json!({})), json!({"filterChainMatch": matcher})))
            .collect(),
    )
}

fn of_manager(fields: Value) -> Value {
    of_chains(json!([chain(fields)]))
}

fn of_filter(filter: Value) -> Value {
    of_manager(json!({"httpFilters": [filter, filters(&[])[0]]}))
}

fn of_host(fields: Value) -> Value {
    of_manager(json!({"routeConfig": {"virtualHosts": [with(json!({"domains": ["*"]}), fields)]}}))
}

fn of_route(fields: Value) -> Value {
    of_host(json!({"routes": [with(json!({"match": {"prefix": "/"}}), fields)]}))
}

fn of_override(config: Value) -> Value {
    of_route(json!({"typedPerFilterConfig": {"f": config}}))
}

fn of_rbac(config: Value) -> Value {
    of_chains(json!([guarded(&[config])]))
}

/// The rule stands three levels down, as a permission.
fn of_permission(rule: Value) -> Value {
    of_rbac(rules(
        "DENY",
        json!({"andRules": {"rules": [{"notRule": {"orRules": {"rules": [anything(), rule]}}}]}}),
        anything(),
    ))
}

fn of_principal(id: Value) -> Value {
    of_rbac(rules(
        "DENY",
        anything(),
        json!({"orIds": {"ids": [{"notId": {"andIds": {"ids": [id]}}}]}}),
    ))
}

fn of_roots(fields: Value) -> Value {
    of_chain(tls(
        json!({"validationContext": with(roots(), fields)}),
        json!({}),
    ))
}

fn of_logger(config: Value, is_optional: bool) -> Value {
    let logger =
        json!({"auditLogger": {"name": "l", "typedConfig": config}, "isOptional": is_optional});
    of_rbac(json!({"rules": {"auditLoggingOptions": {"loggerConfigs": [logger]}}}))
}

fn range(prefix: &str, length: u32) -> Value {
    json!([{"addressPrefix": prefix, "prefixLen": length}])
}

fn unknown() -> Value {
    any("example.Unknown", json!({"anything": [1]}))
}

fn wrapped(config: Value, is_optional: bool) -> Value {
    any(
        "envoy.config.route.v3.FilterConfig",
        json!({"config": config, "isOptional": is_optional}),
    )
}

fn typed_struct(name: &str) -> Value {
    any(
        "xds.type.v3.TypedStruct",
        json!({"typeUrl": format!("type.googleapis.com/{name}")}),
    )
}

const FAULT: &str = "envoy.extensions.filters.http.fault.v3.HTTPFault";

/// Each Listener, with a part of the error that it must get.
#[rustfmt::skip]
fn invalid() -> Vec<(Value, &'static str)> {
    let socket = |fields| {
        let address = with(json!({"address": "::", "portValue": 1}), fields);
        of_listener(json!({"address": {"socketAddress": address}}))
    };
    let hcm = chain(json!({}))["filters"][0].clone();
    let off = any(RBAC_OVERRIDE, json!({}));
    let header = |fields| json!({"header": with(json!({"name": "x"}), fields)});
    let template = |text| {
        let config = any(
            "envoy.extensions.path.match.uri_template.v3.UriTemplateMatchConfig",
            json!({"pathTemplate": text}),
        );
        of_permission(json!({"uriTemplate": {"typedConfig": config}}))
    };
    let forward = |fields| of_route(json!({"route": with(json!({"cluster": "c"}), fields)}));

    vec![
        (
            of_listener(json!({"listenerFilters": [{"name": "proxy", "typedConfig": unknown()}]})),
            "listener_filters[0]: ",
        ),
        (of_listener(json!({"useOriginalDst": true})), "use_original_dst: "),
        (of_listener(json!({"filterChainMatcher": {}})), "filter_chain_matcher: "),
        (of_listener(json!({"address": null})), "address.socket_address: "),
        (socket(json!({"address": ""})), "socket_address.address: "),
        (socket(json!({"protocol": "UDP"})), "socket_address.protocol: "),
        (socket(json!({"portValue": null, "namedPort": "grpc"})), "named_port: "),
        (socket(json!({"portValue": 65536})), "port_value: "),
        (of_chains(json!([])), "filter_chains: it is empty"),
        
        // Filter chains and their matchers.
        (of_listener(json!({"defaultFilterChain": {}})), "default_filter_chain.filters: "),
        (of_chain(json!({"useProxyProto": true})), "filter_chains[0].use_proxy_proto: "),
        (of_chain(json!({"filters": [hcm, hcm]})), "filter_chains[0].filters: "),
        (
            of_chain(json!({"filters": [with(hcm.clone(), json!({"name": ""}))]})),
            "filters[0].name: ",
        ),
        (
            of_chain(json!({"filters": [{"name": "tcp", "typedConfig": unknown()}]})),
            "filters[0].typed_config: ",
        ),
        (
            of_matches(&[json!({"prefixRanges": range("host", 8)})]),
            "filter_chain_match.prefix_ranges[0].address_prefix: ",
        ),
        (of_matches(&[json!({"sourceType": 9})]), "source_type: "),
        (of_matches(&[json!({"sourcePorts": [1, 0]})]), "source_ports[1]: "),
        (of_matches(&[json!({"sourcePorts": [65536]})]), "source_ports[0]: "),
        (of_matches(&[json!({"sourcePorts": [5, 5]})]), "source_ports: 5 is listed twice"),
        (of_matches(&[json!({"addressSuffix": "1"})]), "address_suffix: "),
        (of_matches(&[json!({"serverNames": ["x".repeat(256)]})]), "server_names[0]: "),
        (
            of_matches(&[json!({}), json!({"destinationPort": 0})]),
            "filter_chains[1].filter_chain_match: chain \"a\" duplicates",
        ),
        (of_matches(&[json!({"destinationPort": 5}), json!({"destinationPort": 5})]), "duplicates"),
        (
            of_matches(&[
                json!({"prefixRanges": range("10.0.0.1", 99)}),
                json!({"prefixRanges": range("::ffff:10.0.0.1", 128)}),
            ]),
            "duplicates",
        ),
        (
            of_matches(&[
                json!({"prefixRanges": [{"addressPrefix": "10.0.0.1"}]}),
                json!({"prefixRanges": range("0.0.0.0", 0)}),
            ]),
            "duplicates",
        ),
        
        // The connection manager and its filters.
        (
            of_manager(json!({"xffNumTrustedHops": 1})),
            "filters[0].typed_config.xff_num_trusted_hops: ",
        ),
        (
            of_manager(json!({"originalIpDetectionExtensions": [{}]})),
            "original_ip_detection_extensions: ",
        ),
        (of_manager(json!({"routeConfig": null})), "exactly one of route_config and rds"),
        (of_manager(json!({"routeConfig": null, "scopedRoutes": {}})), "scoped_routes: "),
        (
            of_manager(json!({"routeConfig": null, "rds": {"routeConfigName": "r"}})),
            "rds.config_source: ",
        ),
        (
            of_manager(json!({"routeConfig": null, "rds": {"configSource": {"ads": {}}}})),
            "rds.route_config_name: ",
        ),
        (of_manager(json!({"httpFilters": []})), "http_filters: the last filter"),
        (
            of_filter(json!({"name": "", "typedConfig": any(RBAC, json!({}))})),
            "http_filters[0].name: ",
        ),
        (
            of_filter(json!({"name": "router", "typedConfig": unknown(), "isOptional": true})),
            "http_filters[1].name: ",
        ),
        (of_filter(json!({"name": "f"})), "http_filters[0].typed_config: "),
        (
            of_filter(json!({"name": "f", "typedConfig": unknown()})),
            "\"example.Unknown\" is not supported",
        ),
        (of_filter(json!({"name": "f", "typedConfig": any(FAULT, json!({}))})), "is for clients"),
        (of_filter(json!({"name": "f", "typedConfig": off, "isOptional": true})), "is an override"),
        (
            of_filter(json!({"name": "f", "typedConfig": typed_struct(RBAC), "isOptional": true})),
            "as a TypedStruct",
        ),
        (
            of_filter(json!({"name": "f", "typedConfig": any(ROUTER, json!({}))})),
            "not in last place",
        ),
        
        // Virtual hosts, routes and overrides.
        (of_host(json!({"domains": [""]})), "route_config.virtual_hosts[0].domains[0]: "),
        (of_host(json!({"domains": ["a", "a.*.b"]})), "domains[1]: "),
        (of_host(json!({"domains": ["*a*"]})), "domains[0]: "),
        (of_host(json!({"requireTls": "ALL"})), "require_tls: "),
        (of_route(json!({"match": null})), "routes[0].match: "),
        (
            of_route(json!({"match": {"pathSeparatedPrefix": "/a/"}})),
            "routes[0].match.path_separated_prefix: ",
        ),
        (of_route(json!({"match": {"safeRegex": {"regex": "("}}})), "match.safe_regex: "),
        (
            of_route(json!({"match": {"prefix": "", "headers": [{"name": "x"}]}})),
            "match.headers[0]: ",
        ),
        (
            of_route(json!({
                "match": {"prefix": "", "runtimeFraction": {"defaultValue": {"denominator": 7}}},
            })),
            "denominator: ",
        ),
        (
            forward(json!({"cluster": null, "weightedClusters": {"clusters": [{"weight": 0}]}})),
            "route.weighted_clusters: ",
        ),
        (
            forward(json!({
                "cluster": null,
                "weightedClusters": {"clusters": [{"weight": u32::MAX}, {"weight": 1}]},
            })),
            "weighted_clusters: ",
        ),
        (forward(json!({"retryPolicy": {"numRetries": 0}})), "retry_policy.num_retries: "),
        (
            forward(json!({"retryPolicy": {"retryBackOff": {"baseInterval": "0s"}}})),
            "retry_back_off: ",
        ),
        (
            of_route(json!({
                "match": {"prefix": "", "tlsContext": {}},
                "typedPerFilterConfig": {"f": off},
            })),
            "match.tls_context",
        ),
        (
            of_host(json!({
                "routes": [
                    {"match": {"prefix": "", "dynamicMetadata": [{}]}},
                    {"match": {"prefix": ""}, "typedPerFilterConfig": {"f": off}},
                ],
            })),
            "routes[1].typed_per_filter_config: match.dynamic_metadata",
        ),
        (of_override(unknown()), "typed_per_filter_config[\"f\"]: "),
        (of_override(wrapped(Value::Null, false)), "typed_per_filter_config[\"f\"]: "),
        (of_override(wrapped(any(RBAC, json!({})), true)), "cannot be used as an override"),
        (of_override(any(ROUTER, json!({}))), "cannot be used as an override"),
        (
            of_override(wrapped(any(RBAC_OVERRIDE, json!({"rbac": {"matcher": {}}})), true)),
            "[\"f\"].rbac.matcher: ",
        ),
        (
            of_manager(json!({
                "routeConfig": {"typedPerFilterConfig": {"f": wrapped(off.clone(), true)}},
            })),
            "belongs on a virtual host",
        ),
        
        // RBAC.
        (of_rbac(json!({"matcher": {}})), "http_filters[0].typed_config.matcher: "),
        (of_rbac(json!({"rules": {"action": 5}})), "rules.action: "),
        (
            of_rbac(json!({"rules": {"policies": {"p": {"condition": {}}}}})),
            "policies[\"p\"].condition: ",
        ),
        (
            of_rbac(json!({"rules": {"policies": {"p": {"checkedCondition": {}}}}})),
            "checked_condition: ",
        ),
        (
            of_rbac(json!({"rules": {"auditLoggingOptions": {"auditCondition": 9}}})),
            "audit_condition: ",
        ),
        (of_logger(typed_struct("nobody"), false), "logger_configs[0]: no logger \"nobody\""),
        (
            of_permission(json!({})),
            "permissions[0].and_rules.rules[0].not_rule.or_rules.rules[1]: the rule is unset",
        ),
        (of_permission(json!({"any": false})), "any: "),
        (of_permission(json!({"matcher": {}})), "rules[1].matcher: "),
        (of_permission(json!({"sourcedMetadata": {}})), "sourced_metadata: "),
        (of_permission(json!({"urlPath": {}})), "url_path.path: "),
        (of_permission(json!({"urlPath": {"path": {"prefix": ""}}})), "path.prefix: it is empty"),
        (
            of_permission(json!({"requestedServerName": {"custom": {}}})),
            "requested_server_name.custom: ",
        ),
        (
            of_permission(json!({"destinationIp": {"addressPrefix": "localhost"}})),
            "destination_ip.address_prefix: ",
        ),
        (
            of_permission(header(json!({"name": "Grpc-Timeout", "presentMatch": true}))),
            "header.name: ",
        ),
        (of_permission(header(json!({"containsMatch": ""}))), "contains_match: "),
        (
            of_principal(header(json!({"name": ":SCHEME", "presentMatch": true}))),
            "and_ids.ids[0].header.name: ",
        ),
        (of_principal(json!({})), "the rule is unset"),
        (of_principal(json!({"filterState": {}})), "filter_state: "),
        (of_principal(json!({"custom": {}})), "custom: "),
        (of_principal(json!({"sourcedMetadata": {}})), "sourced_metadata: "),
        (of_principal(json!({"authenticated": {"principalName": {}}})), "principal_name: "),
        (template("a/*"), "path_template: "),
        (template("/**/*"), "path_template: "),
        (template("/*x/y"), "path_template: "),
        (template("/{a}/{a}"), "path_template: "),
        (template("/a//b"), "path_template: "),
        
        // TLS.
        (of_chain(json!({"transportSocket": {"name": "tls"}})), "transport_socket.name: "),
        (
            of_chain(json!({
                "transportSocket": {
                    "name": "envoy.transport_sockets.tls",
                    "typedConfig": unknown(),
                },
            })),
            "transport_socket.typed_config: ",
        ),
        (of_chain(tls(json!({}), json!({"commonTlsContext": null}))), "common_tls_context: "),
        (of_chain(tls(json!({}), json!({"requireSni": true}))), "require_sni: "),
        (
            of_chain(tls(json!({}), json!({"ocspStaplePolicy": "STRICT_STAPLING"}))),
            "ocsp_staple_policy: ",
        ),
        (
            of_chain(tls(json!({}), json!({"requireClientCertificate": true}))),
            "require_client_certificate: ",
        ),
        (
            of_chain(tls(
                json!({"tlsCertificateProviderInstance": null, "tlsCertificates": [{}]}),
                json!({}),
            )),
            "tls_certificate_provider_instance: ",
        ),
        (
            of_chain(tls(
                json!({"tlsCertificateProviderInstance": {"instanceName": "typo"}}),
                json!({}),
            )),
            "\"typo\" is not among",
        ),
        (of_chain(tls(json!({"tlsParams": {}}), json!({}))), "tls_params: "),
        (of_chain(tls(json!({"customHandshaker": {}}), json!({}))), "custom_handshaker: "),
        (
            of_chain(tls(json!({"validationContextSdsSecretConfig": {}}), json!({}))),
            "validation_context_sds_secret_config: ",
        ),
        (
            of_chain(tls(
                json!({"combinedValidationContext": {"validationContextSdsSecretConfig": {}}}),
                json!({}),
            )),
            "ca_certificate_provider_instance: ",
        ),
        (
            of_chain(tls(
                json!({
                    "combinedValidationContext": {
                        "defaultValidationContext": {"crl": {}},
                        "validationContextCertificateProviderInstance": {"instanceName": "default"},
                    },
                }),
                json!({}),
            )),
            "crl: ",
        ),
        (
            of_roots(json!({"caCertificateProviderInstance": null, "systemRootCerts": {}})),
            "ca_certificate_provider_instance: ",
        ),
        (of_roots(json!({"verifyCertificateSpki": ["a"]})), "verify_certificate_spki: "),
        (of_roots(json!({"verifyCertificateHash": ["a"]})), "verify_certificate_hash: "),
        (of_roots(json!({"matchSubjectAltNames": [{}]})), "match_subject_alt_names: "),
        (of_roots(json!({"matchTypedSubjectAltNames": [{}]})), "match_typed_subject_alt_names: "),
        (
            of_roots(json!({"requireSignedCertificateTimestamp": true})),
            "require_signed_certificate_timestamp: ",
        ),
        (of_roots(json!({"customValidatorConfig": {}})), "custom_validator_config: "),
        (of_roots(json!({"maxVerifyDepth": 1})), "max_verify_depth: "),
    ]
}

#[test]
fn invalid_listeners_are_nacked_with_the_fields_path() {
    for (listener, expected) in invalid() {
        assert_has(verdict(&listener).expect_err(expected), &[expected]);
    }
}

#[test]
fn what_is_safe_to_ignore_is_accepted() {
    let optional = json!({"name": "f", "typedConfig": unknown(), "isOptional": true});
    for listener in [
        of_listener(json!({
            "trafficDirection": "OUTBOUND",
            "useOriginalDst": false,
            "additionalAddresses": [{}],
        })),
        of_listener(json!({
            "defaultFilterChain": with(
                chain(json!({})),
                json!({"filterChainMatch": {"sourcePorts": [0]}}),
            ),
        })),
        of_matches(&[
            json!({}),
            json!({"prefixRanges": range("::", 0)}),
            json!({"prefixRanges": range("0.0.0.0", 0)}),
        ]),
        of_manager(json!({"httpFilters": [filters(&[])[0], optional]})),
        of_manager(json!({
            "routeConfig": null,
            "rds": {"routeConfigName": "r", "configSource": {"self": {}}},
        })),
        of_route(json!({
            "match": {"prefix": "", "grpc": {}},
            "typedPerFilterConfig": {"f": any(RBAC_OVERRIDE, json!({}))},
        })),
        of_override(any(FAULT, json!({}))),
        of_override(wrapped(unknown(), true)),
        of_rbac(json!({"rules": {"action": "LOG", "policies": {"p": {"condition": {}}}}})),
        of_rbac(json!({"shadowRules": {"policies": {"p": {"condition": {}}}}})),
        of_logger(typed_struct("nobody"), true),
        of_roots(json!({"allowExpiredCertificate": true, "trustedCa": {}})),
    ] {
        assert_eq!(verdict(&listener).err(), None, "{listener}");
    }
}

#[test]
fn every_match_field_takes_part_in_choosing_the_chain() {
    let local = "10.0.0.1:80".parse().unwrap();
    let far = "10.9.0.1:5".parse().unwrap();
    let near = "10.0.0.1:6".parse().unwrap();

    // The matcher, and the step at which each client misses the chain, if it does.
    for (matcher, for_far, for_near) in [
        (
            json!({"destinationPort": 80}),
            Some(MatchStep::DestinationPort),
            Some(MatchStep::DestinationPort),
        ),
        (
            json!({"prefixRanges": range("10.9.0.0", 16)}),
            Some(MatchStep::Destination),
            Some(MatchStep::Destination),
        ),
        (
            json!({"serverNames": ["a"]}),
            Some(MatchStep::ServerName),
            Some(MatchStep::ServerName),
        ),
        (json!({"transportProtocol": "raw_buffer"}), None, None),
        (
            json!({"transportProtocol": "tls"}),
            Some(MatchStep::TransportProtocol),
            Some(MatchStep::TransportProtocol),
        ),
        (
            json!({"applicationProtocols": ["h2"]}),
            Some(MatchStep::ApplicationProtocol),
            Some(MatchStep::ApplicationProtocol),
        ),
        (
            json!({"directSourcePrefixRanges": range("10.9.9.9", 16)}),
            None,
            Some(MatchStep::DirectSource),
        ),
        (
            json!({"sourceType": "EXTERNAL"}),
            None,
            Some(MatchStep::SourceType),
        ),
        (
            json!({"sourceType": "SAME_IP_OR_LOOPBACK"}),
            Some(MatchStep::SourceType),
            None,
        ),
        (
            json!({"sourcePrefixRanges": range("::ffff:10.0.0.0", 112)}),
            Some(MatchStep::Source),
            None,
        ),
        (
            json!({"sourcePorts": [5]}),
            None,
            Some(MatchStep::SourcePort),
        ),
    ] {
        let listener = verdict(&of_matches(std::slice::from_ref(&matcher))).unwrap();
        let miss = |remote| {
            listener
                .chain_for(local, remote)
                .err()
                .map(|miss| miss.step())
        };
        assert_eq!(miss(far), for_far, "{matcher}");
        assert_eq!(miss(near), for_near, "{matcher}");

        let is_warned_of =
            for_far == for_near && for_far.is_some_and(|step| step != MatchStep::Destination);
        assert_eq!(listener.warnings().len(), usize::from(is_warned_of));
    }
}

#[test]
fn all_of_loopback_is_local_whatever_the_local_address() {
    let listener = verdict(&of_matches(&[json!({"sourceType": "SAME_IP_OR_LOOPBACK"})])).unwrap();
    for remote in ["127.9.9.9:1", "[::1]:1", "[::ffff:127.0.0.2]:1"] {
        let chosen = listener.chain_for("10.0.0.1:80".parse().unwrap(), remote.parse().unwrap());
        assert!(chosen.is_ok(), "{remote}");
    }
}

#[test]
fn address_that_no_server_can_have_is_accepted_with_a_warning() {
    for socket in [
        json!({"address": "0.0.0.0"}),
        json!({"address": "localhost", "portValue": 1}),
    ] {
        let listener =
            verdict(&of_listener(json!({"address": {"socketAddress": socket}}))).unwrap();
        assert_has(&listener.warnings()[0], &["no server can match it"]);
    }
}

#[test]
fn equal_listeners_are_equal_however_their_maps_are_encoded() {
    let encode = |last: &str| {
        let names = (0..20).map(|n| n.to_string()).chain([last.into()]);
        let rbac = names.fold(RbacSpec::allow(), |rbac, name| {
            rbac.policy(&name, PolicySpec::any().path(&name))
        });
        Resource::from(
            ListenerSpec::new("[::]:1".parse().unwrap())
                .chain(ChainSpec::new("a").rbac("authz", rbac)),
        )
    };

    let [a, b, c] = [encode("same"), encode("same"), encode("other")];
    assert_ne!(a.bytes(), b.bytes());
    let [a, b, c] =
        [a, b, c].map(|resource| Validator::default().listener(resource.bytes()).unwrap());
    assert!(a == b);
    assert!(a != c);
}

#[test]
fn damaged_bytes_never_panic() {
    let valid = resource(&fixture("listeners/istio-strict-deny-allow.json"));
    let mut rng = fastrand::Rng::with_seed(1);
    let validator = Validator::builder()
        .certificate_provider("default", Authority::new().issue(&[]))
        .build();

    let verdicts = (0..1000).map(|_| {
        let mut bytes = valid.bytes().to_vec();
        bytes[rng.usize(..valid.bytes().len())] = rng.u8(..);
        validator.listener(&bytes).is_ok()
    });
    let accepted = verdicts.filter(|is_valid| *is_valid).count();
    assert!((1..1000).contains(&accepted));
}
