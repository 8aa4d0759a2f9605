//! Filter-chain lookup beside a linear scan, and the time to validate a Listener and build its
//! table.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ipnet::IpNet;
use xds_listener::testing::{ChainSpec, ListenerSpec, RouteSpec, RoutesSpec};
use xds_listener::{Listener, Resource, Validator};

const SIZES: [u32; 6] = [1, 10, 100, 1000, 10_000, 100_000];
/// Enough addresses that neither the branch predictor nor the first-level cache can learn them.
const VARIED: usize = 1 << 14;

fn lookup(criterion: &mut Criterion) {
    for (family, is_v6) in [("ipv4", false), ("ipv6", true)] {
        let mut group = criterion.benchmark_group(format!("lookup/{family}"));
        for chains in SIZES {
            let ranges = ranges(is_v6, chains);
            let listener = Validator::default()
                .listener(listener(&ranges).bytes())
                .expect("it is valid");
            let local = SocketAddr::new(address(is_v6, 1), 50051);
            let from = |number| SocketAddr::new(address(is_v6, number), 40_000);
            let mut rng = fastrand::Rng::with_seed(1);
            let varied: Vec<_> = (0..VARIED).map(|_| from(rng.u32(..2 * chains))).collect();
            for &remote in &varied[..100] {
                check_lookup(&listener, &ranges, local, remote);
            }

            // Even, so that it hits.
            let middle = chains / 2 * 2;
            let hit = vec![from(middle)];
            let miss = vec![from(middle + 1)];
            for (name, remotes) in [("hit", &hit), ("miss", &miss), ("varied", &varied)] {
                let mut remotes = remotes.iter().cycle();
                group.bench_function(BenchmarkId::new(name, chains), |bencher| {
                    bencher.iter(|| {
                        remotes
                            .next()
                            .map(|remote| listener.chain_for(black_box(local), black_box(*remote)))
                    });
                });
            }
            group.bench_function(BenchmarkId::new("linear scan", chains), |bencher| {
                bencher.iter(|| scan(&ranges, black_box(from(middle))))
            });
        }
    }
}

/// A lookup allocates nothing, and agrees with the linear scan.
fn check_lookup(listener: &Listener, ranges: &[IpNet], local: SocketAddr, remote: SocketAddr) {
    let mut found = None;
    let allocations =
        allocation_counter::measure(|| found = listener.chain_for(local, remote).ok());
    assert_eq!(allocations.count_total, 0);

    let name = found.map(|chain| chain.name().to_owned());
    assert_eq!(name, scan(ranges, remote).map(IpNet::to_string));
}

fn build(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("build");
    let validator = Validator::default();
    group.sample_size(10);
    for chains in SIZES {
        let resource = listener(&ranges(false, chains));
        group.throughput(Throughput::Elements(chains.into()));
        group.bench_function(BenchmarkId::new("chains", chains), |bencher| {
            bencher.iter(|| validator.listener(resource.bytes()))
        });
    }

    let resource = listener_with_own_routes(&ranges(false, 10_000));
    group.throughput(Throughput::Elements(10_000));
    group.bench_function("10000 chains with own routes", |bencher| {
        bencher.iter(|| validator.listener(resource.bytes()).expect("it is valid"))
    });

    let cube = cube_listener(&ranges(false, 300));
    group.throughput(Throughput::Elements(900));
    group.bench_function("300 x 300 x 300", |bencher| {
        bencher.iter(|| validator.listener(cube.bytes()))
    });
}

fn listener(ranges: &[IpNet]) -> Resource {
    let mut spec = empty_listener();
    for range in ranges {
        let range = range.to_string();
        spec = spec.chain(ChainSpec::new(&range).source(&range));
    }
    spec.into()
}

fn listener_with_own_routes(ranges: &[IpNet]) -> Resource {
    let mut spec = empty_listener();
    for range in ranges {
        let range = range.to_string();
        let routes = RoutesSpec::new(&range).host(&range, [RouteSpec::prefix("/")]);
        spec = spec.chain(ChainSpec::new(&range).source(&range).routes(routes));
    }
    spec.into()
}

/// One chain with a destination, a source and a source port for each range.
fn cube_listener(ranges: &[IpNet]) -> Resource {
    let mut chain = ChainSpec::new("cube");
    for (port, range) in (1..).zip(ranges) {
        let range = range.to_string();
        chain = chain.destination(&range).source(&range).source_port(port);
    }
    empty_listener().chain(chain).into()
}

fn empty_listener() -> ListenerSpec {
    ListenerSpec::new(([0, 0, 0, 0], 50051).into())
}

fn scan(ranges: &[IpNet], remote: SocketAddr) -> Option<&IpNet> {
    ranges
        .iter()
        .filter(|range| range.contains(&remote.ip()))
        .max_by_key(|range| range.prefix_len())
}

fn ranges(is_v6: bool, chains: u32) -> Vec<IpNet> {
    (0..chains)
        .map(|chain| address(is_v6, 2 * chain).into())
        .collect()
}

/// Each chain matches one even address, so the odd ones miss.
fn address(is_v6: bool, number: u32) -> IpAddr {
    if is_v6 {
        IpAddr::V6((0xfd00 << 112 | u128::from(number) << 64).into())
    } else {
        IpAddr::V4((0x0a00_0000 + number).into())
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_millis(600))
        .nresamples(2000);
    targets = lookup, build
}
criterion_main!(benches);
