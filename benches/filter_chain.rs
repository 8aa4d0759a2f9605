//! Filter-chain lookup beside a linear scan, and the time to validate a Listener and build its table.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ipnet::IpNet;
use xds_listener::testing::{ChainSpec, ListenerSpec, RouteSpec, RoutesSpec};
use xds_listener::{Resource, Validator};

const SIZES: [u32; 6] = [1, 10, 100, 1000, 10_000, 100_000];
/// Enough addresses that neither the branch predictor nor the first-level cache can learn them.
const VARIED: usize = 1 << 14;

/// Each chain matches one even address, so the odd ones miss.
fn address(is_v6: bool, number: u32) -> IpAddr {
    if is_v6 {
        IpAddr::V6((0xfd00 << 112 | u128::from(number) << 64).into())
    } else {
        IpAddr::V4((0x0a00_0000 + number).into())
    }
}

fn ranges(is_v6: bool, chains: u32) -> Vec<IpNet> {
    (0..chains)
        .map(|chain| address(is_v6, 2 * chain).into())
        .collect()
}

fn listener(ranges: &[IpNet]) -> Resource {
    let chains = ranges
        .iter()
        .map(|range| ChainSpec::new(&range.to_string()).source(&range.to_string()));
    chains
        .fold(
            ListenerSpec::new(([0, 0, 0, 0], 50051).into()),
            ListenerSpec::chain,
        )
        .into()
}

fn scan(ranges: &[IpNet], remote: SocketAddr) -> Option<&IpNet> {
    ranges
        .iter()
        .filter(|range| range.contains(&remote.ip()))
        .max_by_key(|range| range.prefix_len())
}

fn lookup(criterion: &mut Criterion) {
    for (family, is_v6) in [("ipv4", false), ("ipv6", true)] {
        let mut group = criterion.benchmark_group(format!("lookup/{family}"));
        for chains in SIZES {
            let ranges = ranges(is_v6, chains);
            let listener = Validator::default()
                .listener(listener(&ranges).bytes())
                .expect("it is valid");
            let (local, from) = (SocketAddr::new(address(is_v6, 1), 50051), |number| {
                SocketAddr::new(address(is_v6, number), 40_000)
            });
            let mut rng = fastrand::Rng::with_seed(1);
            let varied: Vec<_> = (0..VARIED).map(|_| from(rng.u32(..2 * chains))).collect();
            for &remote in &varied[..100] {
                let mut found = None;
                assert_eq!(
                    allocation_counter::measure(|| found = listener.chain_for(local, remote).ok())
                        .count_total,
                    0
                );
                assert_eq!(
                    found.map(|chain| chain.name().to_owned()),
                    scan(&ranges, remote).map(IpNet::to_string)
                );
            }

            let middle = chains / 2 * 2;
            for (name, remotes) in [
                ("hit", &vec![from(middle)]),
                ("miss", &vec![from(middle + 1)]),
                ("varied", &varied),
            ] {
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

fn build(criterion: &mut Criterion) {
    let (mut group, validator) = (criterion.benchmark_group("build"), Validator::default());
    group.sample_size(10);
    for chains in SIZES {
        let resource = listener(&ranges(false, chains));
        group.throughput(Throughput::Elements(chains.into()));
        group.bench_function(BenchmarkId::new("chains", chains), |bencher| {
            bencher.iter(|| validator.listener(resource.bytes()))
        });
    }
    let own_routes = ranges(false, 10_000)
        .into_iter()
        .map(|range| range.to_string())
        .map(|range| {
            ChainSpec::new(&range)
                .source(&range)
                .routes(RoutesSpec::new(&range).host(&range, [RouteSpec::prefix("/")]))
        });
    let resource = Resource::from(own_routes.fold(
        ListenerSpec::new(([0, 0, 0, 0], 50051).into()),
        ListenerSpec::chain,
    ));
    group.throughput(Throughput::Elements(10_000));
    group.bench_function("10000 chains with own routes", |bencher| {
        bencher.iter(|| validator.listener(resource.bytes()).expect("it is valid"))
    });
    let cube =
        (1..)
            .zip(ranges(false, 300))
            .fold(ChainSpec::new("cube"), |chain, (port, range)| {
                chain
                    .destination(&range.to_string())
                    .source(&range.to_string())
                    .source_port(port)
            });
    let cube = Resource::from(ListenerSpec::new(([0, 0, 0, 0], 50051).into()).chain(cube));
    group.throughput(Throughput::Elements(900));
    group.bench_function("300 x 300 x 300", |bencher| {
        bencher.iter(|| validator.listener(cube.bytes()))
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_millis(200)).measurement_time(Duration::from_millis(600)).nresamples(2000);
    targets = lookup, build
}
criterion_main!(benches);
