//! What the fuzzer in `tests/fuzz` runs. Each target says whether its input was accepted.

#[allow(dead_code)]
#[path = "../../src/bin/xds-listener/workload/mod.rs"]
mod workload;

use std::sync::LazyLock;

use xds_listener::testing::{ChainSpec, ListenerSpec, RouteSpec, RoutesSpec};
use xds_listener::tooling::{self, Probe};
use xds_listener::{Bootstrap, Listener, Resource, Roots, Validator};

pub(crate) type Target = fn(&[u8]) -> bool;

pub(crate) const ALL: [(&str, Target); 6] = [
    ("resource", resource),
    ("regex", |bytes| with_text(bytes, regex)),
    ("bootstrap", |bytes| with_text(bytes, bootstrap)),
    ("spiffe", |bytes| {
        with_text(bytes, |text| {
            Roots::from_spiffe_bundle_map(text).is_ok() || Roots::from_pem(text).is_ok()
        })
    }),
    ("files", |bytes| with_text(bytes, files)),
    ("workload", |bytes| with_text(bytes, container_metadata)),
];

static VALIDATOR: LazyLock<Validator> = LazyLock::new(|| tooling::validator(None, true));

fn with_text(bytes: &[u8], target: fn(&str) -> bool) -> bool {
    target(&String::from_utf8_lossy(bytes))
}

fn serves(listener: &Listener, path: &str) -> bool {
    let address = "10.0.0.1:50051".parse().unwrap();
    let uri = format!("http://echo.shop.example{path}").parse().unwrap();
    let principal = if path.len() > 3 {
        Some("spiffe://cluster.local/ns/shop/sa/batch".into())
    } else {
        None
    };
    let probe = Probe {
        from: address,
        to: address,
        uri,
        headers: Default::default(),
        principal,
        sni: None,
        alpn: Vec::new(),
    };
    tooling::explain(listener, &[], &probe).verdict == tooling::Verdict::Allowed
}

/// The same bytes must get the same verdict twice, or an unchanged Listener would drain.
fn resource(bytes: &[u8]) -> bool {
    let listener = VALIDATOR.listener(bytes);
    let routes = VALIDATOR.routes(bytes);
    assert!(listener == VALIDATOR.listener(bytes));
    assert!(routes == VALIDATOR.routes(bytes));

    // The results do not matter, only that nothing panics.
    let _ = tooling::to_json(&Resource::new(Resource::LISTENER, "", bytes.into()));
    if let Ok(routes) = &routes {
        let _ = routes.warnings();
    }
    if let Ok(listener) = &listener {
        let _ = listener.warnings();
        serves(listener, "/");
        serves(listener, "/a.B/C");
    }
    listener.is_ok() || routes.is_ok()
}

/// A pattern that escaped its anchors would match a path with something more on both sides.
fn regex(pattern: &str) -> bool {
    let routes = RoutesSpec::new("r").host("*", [RouteSpec::regex(pattern)]);
    let spec =
        ListenerSpec::new("[::]:1".parse().unwrap()).chain(ChainSpec::new("a").routes(routes));
    let resource = Resource::from(spec);
    let Ok(listener) = VALIDATOR.listener(resource.bytes()) else {
        return false;
    };
    assert!(!serves(&listener, "/~") || pattern.contains(['/', '.', '[', '\\']));
    true
}

fn bootstrap(text: &str) -> bool {
    Bootstrap::from_json(text)
        .and_then(|bootstrap| bootstrap.listener_name("[::1]:1".parse().unwrap()))
        .is_ok()
}

/// What is printed must read back as a resource with the same meaning.
fn files(text: &str) -> bool {
    let Ok(resources) = Resource::parse(text) else {
        return false;
    };
    for resource in resources
        .iter()
        .filter(|resource| resource.type_url() == Resource::LISTENER)
    {
        let listener = VALIDATOR.listener(resource.bytes());
        let printed = tooling::to_json(resource);
        if let (Ok(listener), Ok(printed)) = (listener, printed) {
            let again = Resource::parse(&printed.to_string()).unwrap();
            assert!(
                listener.name().is_empty()
                    || VALIDATOR.listener(again[0].bytes()).unwrap() == listener
            );
        }
    }
    true
}

fn container_metadata(text: &str) -> bool {
    let read = [
        workload::cni_result(text),
        workload::docker_inspect(text),
        workload::image_config(text),
    ];
    for found in read.iter().flatten() {
        let _ = found.build();
        let _ = found.doubts_about("10.0.0.1:1".parse().unwrap());
    }
    let is_downward_map = workload::downward_map(text).is_ok();
    is_downward_map || read.iter().any(Result::is_ok)
}
