//! The rows of the comparison. Each run has a fresh server.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use xds_listener::Resource;
use xds_listener::testing::{ChainSpec, ListenerSpec, PolicySpec, RbacSpec, RouteSpec, RoutesSpec};

use crate::client::{Call, Dial};
use crate::echo::UNARY;
use crate::server::{Kind, Programs, Server, checked, first_answer};
use crate::{Figures, Result};

const CALLER: &str = "spiffe://cluster.local/ns/shop/sa/frontend";
const WARM_UP: Duration = Duration::from_millis(300);
const MEASURED: Duration = Duration::from_millis(1200);
const CONNECTIONS: usize = 4;
const STREAMS_EACH: usize = 8;
const CONNECTING_AT_ONCE: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Workload {
    /// With this many routes and policies over mTLS, or with none in plaintext.
    Unary(u32),
    Connections {
        chains: u32,
        is_mtls: bool,
    },
    Update {
        chains: u32,
        own_routes: bool,
    },
    Cube,
    Idle,
    OtherChain,
    NoDescriptors,
}

pub(crate) fn all() -> Vec<(&'static str, &'static [Kind], Workload)> {
    let all: &[_] = &[Kind::Ours, Kind::Go, Kind::Tonic];
    let (xds, ours) = (&all[..2], &all[..1]);
    vec![
        ("unary, plaintext", all, Workload::Unary(0)),
        ("unary, mTLS, 1 route and policy", xds, Workload::Unary(1)),
        ("unary, mTLS, 100 routes and policies", xds, Workload::Unary(100)),
        ("unary, mTLS, 1000 routes and policies", xds, Workload::Unary(1000)),
        ("connection and one RPC, 1 chain", all, Workload::Connections { chains: 1, is_mtls: false }),
        ("connection and one RPC, 10000 chains", xds, Workload::Connections { chains: 10_000, is_mtls: false }),
        ("connection and one RPC, mTLS", xds, Workload::Connections { chains: 1, is_mtls: true }),
        ("Listener of 10000 chains", xds, Workload::Update { chains: 10_000, own_routes: false }),
        (
            "Listener of 10000 chains, each with its own routes",
            xds,
            Workload::Update { chains: 10_000, own_routes: true },
        ),
        ("Listener of 100000 chains", ours, Workload::Update { chains: 100_000, own_routes: false }),
        // grpc-go would build all 27 million combinations.
        ("Listener of 300 x 300 x 300 match entries", ours, Workload::Cube),
        ("idle connections", all, Workload::Idle),
        ("30 changes to another chain, 100 connections", xds, Workload::OtherChain),
        ("out of descriptors", all, Workload::NoDescriptors),
    ]
}

pub(crate) fn host(number: u32) -> Ipv4Addr {
    Ipv4Addr::from(0x0a00_0000 + 2 * number)
}

fn tagged(name: &str) -> RoutesSpec {
    RoutesSpec::new(name).host(name, [RouteSpec::prefix("/")])
}

/// The last of the chains is `last`, for loopback.
fn many_chains(spec: ListenerSpec, count: u32, own_routes: bool, last: ChainSpec) -> Resource {
    let others = (1..count).map(|n| host(n).to_string()).map(|ip| {
        let chain = ChainSpec::new(&ip).source(&format!("{ip}/32"));
        if own_routes { chain.routes(tagged(&ip)) } else { chain }
    });
    others.fold(spec, ListenerSpec::chain).chain(last.source("127.0.0.0/8")).into()
}

/// The others differ from the match in their path, their caller or both.
fn guarded(count: u32) -> ChainSpec {
    let routes = (1..count).map(|n| RouteSpec::path(&format!("{UNARY}{n}"))).chain([RouteSpec::path(UNARY)]);
    let rbac = (1..count).fold(RbacSpec::allow(), |rbac, n| {
        let (path, caller) = (format!("{UNARY}{n}"), format!("{CALLER}{n}"));
        let (path, caller) = [(&*path, &*caller), (UNARY, &caller), (&path, CALLER)][n as usize % 3];
        rbac.policy(&n.to_string(), PolicySpec::any().path(path).principal(caller))
    });
    let rbac = rbac.policy("last", PolicySpec::any().path(UNARY).principal(CALLER));
    ChainSpec::new("a").mtls("default").routes(RoutesSpec::new("r").host("*", routes)).rbac("authz", rbac)
}

impl Workload {
    pub(crate) async fn run(self, kind: Kind, programs: &Programs) -> Result<Figures> {
        let server =
            &Server::start(kind, programs, if matches!(self, Self::NoDescriptors) { 64 } else { 4096 }).await?;
        let (plain, call) = (ChainSpec::new("a"), Call::unary());
        let (chains, own_routes, chain) = match self {
            Self::Unary(count @ 1..) => (1, false, guarded(count)),
            Self::Connections { chains, is_mtls } => {
                (chains, false, if is_mtls { plain.mtls("default") } else { plain })
            }
            Self::Update { chains, own_routes } => (chains, own_routes, plain),
            Self::Cube => {
                let range = |n| format!("{}/32", host(n));
                let cube = (1..300).fold(plain, |chain, n| chain.destination(&range(n)).source(&range(n)));
                (1, false, (20_000..20_300).fold(cube.destination("127.0.0.0/8"), ChainSpec::source_port))
            }
            _ => (1, false, plain),
        };
        let mut dial = server.dial();
        if matches!(self, Self::Unary(1..) | Self::Connections { is_mtls: true, .. }) {
            dial = dial.identity(&server.authority.issue(&[CALLER]));
            dial.tls.iter_mut().for_each(|config| config.resumption = rustls::client::Resumption::disabled());
        }
        let listener = many_chains(server.spec(), chains, own_routes, chain);
        let began = Instant::now();
        server.plane.set(listener);
        if matches!(self, Self::Cube) {
            first_answer_from(20_000..20_300, &dial).await?;
        } else {
            first_answer(&dial, &call).await?;
        }

        match self {
            Self::Update { .. } | Self::Cube => Ok(vec![
                ("ms until the first RPC", began.elapsed().as_secs_f64() * 1e3),
                ("MiB resident", server.kib("VmRSS:")? / 1024.0),
            ]),
            Self::Unary(_) => {
                let mut clients = Vec::new();
                for _ in 0..CONNECTIONS {
                    clients.push(Arc::new(dial.connect().await?));
                }
                let rpc = move |worker: usize| {
                    let (client, call) = (clients[worker % CONNECTIONS].clone(), call.clone());
                    async move { checked(&client, &call).await }
                };
                load(server, CONNECTIONS * STREAMS_EACH, rpc).await
            }
            Self::Connections { .. } => {
                let connect = move |_| {
                    // Many sources, so that ports in TIME_WAIT do not run out.
                    let dial = dial.clone().from(&format!("127.1.{}.{}", fastrand::u8(..), fastrand::u8(1..255)));
                    async move { checked(&dial.connect().await?, &Call::unary()).await }
                };
                load(server, CONNECTING_AT_ONCE, connect).await
            }
            Self::Idle => idle(server, &dial).await,
            Self::OtherChain => change_other_chain(server, &dial).await,
            Self::NoDescriptors => {
                let mut waiting = Vec::new();
                for _ in 0..100 {
                    waiting.push(dial.tcp().await?);
                }
                let before = server.cpu()?;
                tokio::time::sleep(MEASURED).await;
                Ok(vec![("% of a core", 100.0 * (server.cpu()? - before).div_duration_f64(MEASURED))])
            }
        }
    }
}

/// Keeps `workers` operations in flight.
async fn load<F>(
    server: &Server,
    workers: usize,
    operation: impl Fn(usize) -> F + Clone + Send + 'static,
) -> Result<Figures>
where
    F: Future<Output = Result<()>> + Send,
{
    let run_for = async |length| {
        let (began, cpu, mut tasks) = (Instant::now(), server.cpu()?, JoinSet::new());
        for (worker, operation) in std::iter::repeat_n(operation.clone(), workers).enumerate() {
            tasks.spawn(async move {
                let mut latencies = Vec::new();
                while began.elapsed() < length {
                    let sent = Instant::now();
                    operation(worker).await?;
                    latencies.push(sent.elapsed());
                }
                Ok(latencies)
            });
        }
        let mut latencies = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let (elapsed, cpu, count) = (began.elapsed(), server.cpu()? - cpu, latencies.len());
        let p99 = *latencies.select_nth_unstable(count * 99 / 100).1;
        Result::Ok(vec![
            ("µs of server CPU each", cpu.as_secs_f64() * 1e6 / count as f64),
            ("per second", count as f64 / elapsed.as_secs_f64()),
            ("ms at p99", p99.as_secs_f64() * 1e3),
        ])
    };
    run_for(WARM_UP).await?;
    run_for(MEASURED).await
}

/// Each has had one RPC.
async fn idle(server: &Server, dial: &Dial) -> Result<Figures> {
    const FIRST: usize = 200;
    const MORE: usize = 3000;
    let (mut clients, mut before) = (Vec::new(), [0.0; 2]);
    while clients.len() < FIRST + MORE {
        if clients.len() == FIRST {
            before = [server.kib("VmRSS:")?, server.kib("VmData:")?];
        }
        clients.push(first_answer(dial, &Call::unary()).await?);
    }
    Ok(vec![
        ("KiB resident each", (server.kib("VmRSS:")? - before[0]) / MORE as f64),
        ("KiB mapped each", (server.kib("VmData:")? - before[1]) / MORE as f64),
    ])
}

async fn change_other_chain(server: &Server, dial: &Dial) -> Result<Figures> {
    let (mut clients, mut dropped) = (Vec::new(), 0);
    for _ in 0..100 {
        clients.push(first_answer(dial, &Call::unary()).await?);
    }
    for tag in (0..30).map(|change| format!("v{change}")) {
        let other = ChainSpec::new("other").source("127.0.0.2/32").routes(tagged(&tag));
        server.plane.set(server.spec().chain(ChainSpec::new("a").source("127.0.0.0/8")).chain(other));
        first_answer(&dial.clone().from("127.0.0.2"), &Call::unary().authority(&tag)).await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
        for client in &mut clients {
            if checked(client, &Call::unary()).await.is_err() {
                (*client, dropped) = (first_answer(dial, &Call::unary()).await?, dropped + 1);
            }
        }
    }
    Ok(vec![("dropped", dropped.into())])
}

/// Tries each of the source ports in turn.
async fn first_answer_from(ports: std::ops::Range<u16>, dial: &Dial) -> Result<()> {
    for port in ports {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 2, fastrand::u8(..), fastrand::u8(1..255)], port).into())?;
        socket.set_nodelay(true)?;
        let attempt =
            async { checked(&dial.handshake(socket.connect(dial.to).await?, dial.to).await?, &Call::unary()).await };
        if attempt.await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Err("it was never served".into())
}
