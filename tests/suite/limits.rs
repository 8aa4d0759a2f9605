//! Past a limit comes a quick refusal that names it. Hostile input runs under caps on memory and
//! CPU time.

use prost::Message;
use serde_json::{Value, json};
use xds_listener::testing::*;
use xds_listener::*;

use crate::support::json::*;
use crate::support::*;

/// Linux counts only writable private memory against `-d`.
const CAPS: &str = "ulimit -d 1500000; ulimit -t 60";

fn spec() -> ListenerSpec {
    ListenerSpec::new("[::]:1".parse().unwrap())
}

fn host(n: u32) -> String {
    format!("{}/32", std::net::Ipv4Addr::from(0x0a00_0000 + 2 * n))
}

fn judge(listener: impl Into<Resource>) -> Result<Listener, Error> {
    Validator::default().listener(listener.into().bytes())
}

fn of_rule(rule: Value) -> Resource {
    resource(&listener(
        "[::]:1".parse().unwrap(),
        json!([guarded(&[rules("DENY", rule, anything())])]),
    ))
}

fn nested(depth: usize) -> Value {
    (1..depth).fold(anything(), |rule, _| json!({"notRule": rule}))
}

fn of_regexes(patterns: impl Iterator<Item = String>) -> ListenerSpec {
    let routes = patterns.map(|pattern| RouteSpec::regex(&pattern));
    let routes = RoutesSpec::new("r").host("*", routes);
    spec().chain(ChainSpec::new("a").routes(routes))
}

/// A length-delimited field.
fn field(number: u32, payload: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encode_length_delimiter((number << 3 | 2) as usize, &mut bytes).unwrap();
    prost::encode_length_delimiter(payload.len(), &mut bytes).unwrap();
    [&bytes, payload].concat()
}

fn of_manager_bytes(manager: &[u8]) -> Resource {
    let any = [
        field(1, format!("type.googleapis.com/{HCM}").as_bytes()),
        field(2, manager),
    ]
    .concat();
    let chain = field(3, &field(3, &[field(1, b"hcm"), field(4, &any)].concat()));
    Resource::new(
        Resource::LISTENER,
        "",
        [Resource::from(spec()).bytes(), &chain].concat(),
    )
}

#[tokio::test]
async fn each_limit_is_configurable_and_exact_and_the_last_good_listener_keeps_serving() {
    type Sized = fn(ListenerSpec, u32) -> ListenerSpec;
    let ports: Sized =
        |spec, n| spec.chain((1..=n as u16).fold(ChainSpec::new("a"), ChainSpec::source_port));
    let rows: [(Limit, Sized); 5] = [
        (Limit::FilterChains, |spec, n| {
            (0..n).fold(spec, |spec, n| {
                spec.chain(ChainSpec::new("a").source(&host(n)))
            })
        }),
        (Limit::MatchEntries, ports),
        (Limit::TableEntries, ports),
        (Limit::Routes, |spec, n| {
            let routes = RoutesSpec::new("r").host("*", (1..n).map(|_| RouteSpec::prefix("/")));
            spec.chain(ChainSpec::new("a").routes(routes))
        }),
        (Limit::Policies, |spec, n| {
            let rbac = (0..n).fold(RbacSpec::allow(), |rbac, n| {
                rbac.policy(&host(n), PolicySpec::any())
            });
            spec.chain(ChainSpec::new("a").rbac("f", rbac))
        }),
    ];

    for (limit, sized) in rows {
        let setup = Setup {
            validator: Validator::builder().limit(limit, 5),
            ..Setup::default()
        };
        let rig = setup.start().await;
        rig.apply(sized(rig.spec(), 5)).await;
        rig.apply_chain(ChainSpec::new("good")).await;

        let error = rig.xds.set(sized(rig.spec(), 6)).unwrap_err();
        assert_has(error, &["more than 5 ", &format!("(Limit::{limit:?})")]);
        assert_eq!(rig.dial().chain().await.unwrap(), "good");
    }

    assert!(judge(of_rule(nested(32))).is_ok());
    let error = judge(of_rule(nested(33))).unwrap_err();
    assert_has(error, &["Limit::RuleDepth"]);
}

#[tokio::test]
async fn response_that_is_too_large_is_an_error_that_watchers_hear_of() {
    let None = in_child(CAPS) else { return };
    let plane = ControlPlane::start().await.unwrap();
    let client = AdsClient::builder(plane.bootstrap())
        .validator(Validator::builder().limit(Limit::MessageBytes, 2000));
    let (address, handle) = serve(client.build().unwrap(), "127.0.0.1:0");
    crate::ads::push(&plane, &handle, "good").await;

    plane.set(ListenerSpec::new(address).chain(ChainSpec::new(&"x".repeat(2000))));
    let status = handle
        .wait_for(|status| status.ambient_error().is_some())
        .await
        .unwrap();
    assert_has(status.ambient_error().unwrap(), &["Limit::MessageBytes"]);
    assert_eq!(Dial::to(address).chain().await.unwrap(), "good");

    crate::ads::push(&plane, &handle, "small again").await;
}

#[test]
fn tiny_fields_cannot_be_decoded_into_gigabytes() {
    let None = in_child(CAPS) else { return };
    let listener = |bytes: &[u8]| {
        Resource::new(
            Resource::LISTENER,
            "",
            [Resource::from(spec()).bytes(), bytes].concat(),
        )
    };
    let routes = |count| field(2, &field(3, b"").repeat(count));
    for (resource, refusal) in [
        (
            listener(&field(3, b"").repeat(200_001)),
            "Limit::FilterChains",
        ),
        (
            listener(&field(3, b"").repeat(10_000_000)),
            "Limit::MessageFields",
        ),
        (
            listener(&field(22, b"").repeat(3_000_000)),
            "Limit::MessageFields",
        ),
        (
            of_manager_bytes(&field(4, &routes(900_000))),
            "Limit::Routes",
        ),
        (
            of_manager_bytes(&field(
                31,
                &field(4, &field(1, &field(5, &routes(900_000)))),
            )),
            "scoped_routes",
        ),
    ] {
        assert_has(judge(resource).unwrap_err(), &[refusal]);
    }

    let deep = (0..5000).fold(true.encode_to_vec(), |inner, _| field(8, &inner));
    let rbac = field(
        1,
        &field(2, &[field(1, b"p"), field(2, &field(1, &deep))].concat()),
    );
    let filter = [
        field(1, b"f"),
        field(4, &[field(1, RBAC.as_bytes()), field(2, &rbac)].concat()),
    ]
    .concat();
    let manager = [field(4, b""), field(5, &filter)].concat();
    let error = judge(of_manager_bytes(&manager)).unwrap_err();
    assert_has(error, &["recursion limit"]);
}

#[test]
fn long_lists_are_ordinary_work_and_matchers_built_to_defeat_sharing_are_refused() {
    let None = in_child(CAPS) else { return };
    let cube = (1..=300).fold(ChainSpec::new("cube"), |chain, n| {
        chain
            .destination(&host(n))
            .source(&host(n))
            .source_port(n as u16)
    });
    let listener = judge(spec().chain(cube)).unwrap();
    // The first of the destinations, with the last of the sources and ports.
    let local = "10.0.0.2:1".parse().unwrap();
    let remote = "10.0.2.88:300".parse().unwrap();
    assert!(listener.chain_for(local, remote).is_ok());

    // Each destination leads to a different set of chains, and every set has the wide chain's
    // sources.
    let wide = (0..3000).fold(ChainSpec::new("wide"), |chain, n| {
        chain.destination(&host(n)).source(&host(n))
    });
    let unshared = (0..3000).fold(spec().chain(wide), |spec, n| {
        spec.chain(ChainSpec::new("narrow").destination(&host(n)))
    });
    assert_has(judge(unshared).unwrap_err(), &["Limit::TableEntries"]);
}

#[test]
fn regexes_and_warnings_are_bounded() {
    let None = in_child(CAPS) else { return };
    for pattern in [
        r"(\pL{100}){100}".into(),
        "a".repeat(1_000_000),
        r"\pL".repeat(1000),
        format!("(?i){}", r"[a\W]{0}".repeat(1000)),
    ] {
        let error = judge(of_regexes([pattern].into_iter())).unwrap_err();
        assert_has(error, &["Limit::RegexBytes"]);
    }

    let deep = "(".repeat(5000) + &")".repeat(5000);
    let error = judge(of_regexes([deep].into_iter())).unwrap_err();
    assert_has(error, &["nested"]);

    let many = Resource::from(of_regexes((0..1000).map(|n| format!("a{{{n}}}"))));
    let small = Validator::builder()
        .limit(Limit::TotalRegexBytes, 1 << 20)
        .build();
    let error = small.listener(many.bytes()).unwrap_err();
    assert_has(error, &["Limit::TotalRegexBytes"]);

    let rbac = (0..5000).fold(RbacSpec::allow(), |rbac, n| {
        rbac.policy(&n.to_string(), PolicySpec::any().principal("a"))
    });
    let name = "o".repeat(1 << 20);
    let long_names = spec().chain(ChainSpec::new(&name).rbac(&name, rbac));
    let warnings = judge(long_names).unwrap().warnings();
    assert!(warnings.len() == 5000);
    assert!(warnings.iter().all(|warning| warning.len() < 1000));
}

#[test]
fn files_and_yaml_aliases_are_bounded() {
    let None = in_child(CAPS) else { return };
    let error = Resource::read_file("/dev/zero").unwrap_err();
    assert_has(error, &["Limit::FileBytes"]);
    let error = Bootstrap::from_file("/dev/zero").unwrap_err();
    assert_has(error, &["Limit::FileBytes"]);

    // Each level names the one before it nine times.
    let laughs = (1..12).fold("a0: &a0 [x]\n".to_owned(), |text, n| {
        format!(
            "{text}a{n}: &a{n} [{}]\n",
            format!("*a{},", n - 1).repeat(9)
        )
    });
    assert_has(Resource::parse(&laughs).unwrap_err(), &["Limit::YamlNodes"]);

    let long_string = format!(
        "a: &a {}\nb: [{}]",
        "x".repeat(1 << 20),
        "*a,".repeat(10_000)
    );
    let error = Resource::parse(&long_string).unwrap_err();
    assert_has(error, &["Limit::YamlNodes"]);

    let error = Resource::parse(&"[".repeat(100_000)).unwrap_err();
    assert_has(error, &["recursion limit"]);
    let error = Resource::parse(&"- ".repeat(100_000)).unwrap_err();
    assert_has(error, &["invalid YAML"]);

    let small = Validator::builder().limit(Limit::FileBytes, 10).build();
    let error = FileClient::new(["tests/fixtures/listeners/rds.json"], small).unwrap_err();
    assert_has(error, &["more than 10 bytes"]);
}

#[test]
fn fields_that_are_read_without_prost_follow_protobufs_rules() {
    let router = [field(1, b"router"), field(4, &field(1, ROUTER.as_bytes()))].concat();
    let manager = [field(5, &router), field(4, b"")].concat();
    let config = [
        field(1, b"other.Type"),
        field(2, b"\xff"),
        field(2, &manager),
        field(1, HCM.as_bytes()),
    ]
    .concat();
    let filter = [field(4, &config), field(1, b"hcm")].concat();
    let with = |fields: &[Vec<u8>]| {
        judge(Resource::new(
            Resource::LISTENER,
            "",
            [Resource::from(spec()).bytes(), &fields.concat()].concat(),
        ))
    };

    // The last occurrence of a scalar counts, and those of a message are merged.
    let merged = with(&[
        field(25, &field(3, &filter)),
        field(25, &field(7, b"named")),
    ])
    .unwrap();
    let address = "127.0.0.1:1".parse().unwrap();
    assert_eq!(merged.chain_for(address, address).unwrap().name(), "named");

    let of_filter = |filter: &[&[u8]]| field(3, &field(3, &filter.concat()));
    // Field 99 as a group.
    let begin = vec![0x9b, 0x06];
    let end = vec![0x9c, 0x06];
    assert!(with(&[begin.clone(), end.clone(), of_filter(&[&filter])]).is_ok());
    for (fields, cause) in [
        (vec![begin, of_filter(&[&filter]), end], "failed to decode"),
        (
            field(3, &filter)
                .chunks(20)
                .map(|piece| field(25, piece))
                .collect(),
            "default_filter_chain",
        ),
        // The key of `filter_chains`, but for a bit that does not fit in 64.
        (
            vec![
                [
                    &b"\x9a\x80\x80\x80\x80\x80\x80\x80\x80\x02"[..],
                    &of_filter(&[&filter])[1..],
                ]
                .concat(),
            ],
            "not valid protobuf",
        ),
        (
            vec![of_filter(&[&filter, &field(5, b"")])],
            "config_discovery: ",
        ),
        (
            vec![of_filter(&[&filter, &field(4, &config)])],
            "more than one config",
        ),
        (
            vec![of_filter(&[
                &field(1, b"hcm"),
                &field(4, &[&field(1, b"\xff"), &config[..]].concat()),
            ])],
            "type_url",
        ),
    ] {
        assert_has(with(&fields).unwrap_err(), &[cause]);
    }
}
