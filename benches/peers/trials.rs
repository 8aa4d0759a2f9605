//! The rows that put a fresh server through one event.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use xds_listener::Resource;
use xds_listener::testing::ChainSpec;

use crate::client::{Call, Dial};
use crate::listeners::{host, many_chains, tagged};
use crate::server::{Kind, Launch, Programs, Server, checked, first_answer};
use crate::{Figures, Result};

pub(crate) const FIRST_RPC: &str = "ms until the first RPC";
pub(crate) const RESIDENT: &str = "MiB resident";
pub(crate) const RESIDENT_EACH: &str = "KiB resident each";
pub(crate) const DROPPED: &str = "dropped";
pub(crate) const CORE: &str = "% of a core";

#[derive(Clone, Copy)]
pub(crate) enum Trial {
    /// The server's first.
    Listener {
        chains: u32,
        own_routes: bool,
    },
    /// A second Listener, in which the routes of one chain differ.
    Edit {
        chains: u32,
    },
    Cube,
    Idle {
        at_once: usize,
    },
    OtherChain,
    NoDescriptors,
}

impl Trial {
    pub(crate) async fn run(self, kind: Kind, programs: &Programs) -> Result<Figures> {
        let launch = if matches!(self, Self::NoDescriptors) {
            Launch::FewDescriptors
        } else {
            Launch::Plain
        };
        let server = &Server::start(kind, programs, launch).await?;
        let (dial, call, plain) = (&server.dial(), &Call::unary(), || ChainSpec::new("a"));
        let serve = |chains, own_routes| {
            activate(
                server,
                many_chains(server.spec(), chains, own_routes, plain()),
                first_answer(dial, call),
            )
        };
        match self {
            Self::Listener { chains, own_routes } => serve(chains, own_routes).await,
            Self::Edit { chains } => {
                let (before, after) = (
                    plain().routes(tagged("before")),
                    plain().routes(tagged("after")),
                );
                server
                    .plane
                    .set(many_chains(server.spec(), chains, true, before));
                first_answer(dial, &Call::unary().authority("before")).await?;
                let call = Call::unary().authority("after");
                activate(
                    server,
                    many_chains(server.spec(), chains, true, after),
                    first_answer(dial, &call),
                )
                .await
            }
            Self::Cube => {
                let range = |n| format!("{}/32", host(n));
                let cube = (1..300).fold(plain(), |chain, n| {
                    chain.destination(&range(n)).source(&range(n))
                });
                let cube =
                    (20_000..20_300).fold(cube.destination("127.0.0.0/8"), ChainSpec::source_port);
                activate(
                    server,
                    many_chains(server.spec(), 1, false, cube),
                    first_answer_from(20_000..20_300, dial),
                )
                .await
            }
            Self::Idle { at_once } => {
                serve(1, false).await?;
                idle(server, dial, at_once).await
            }
            Self::OtherChain => {
                serve(1, false).await?;
                change_other_chain(server, dial).await
            }
            Self::NoDescriptors => {
                serve(1, false).await?;
                exhaust_descriptors(server, dial).await
            }
        }
    }
}

async fn activate<T>(
    server: &Server,
    listener: Resource,
    answered: impl Future<Output = Result<T>>,
) -> Result<Figures> {
    let began = Instant::now();
    server.plane.set(listener);
    answered.await?;
    Ok(vec![
        (FIRST_RPC, began.elapsed().as_secs_f64() * 1e3),
        (RESIDENT, server.kib("VmRSS:")? / 1024.0),
    ])
}

/// Each has had one RPC.
async fn idle(server: &Server, dial: &Dial, at_once: usize) -> Result<Figures> {
    const FIRST: usize = 200;
    const MORE: usize = 3000;
    let (mut clients, mut before) = (Vec::new(), [0.0; 2]);
    while clients.len() < FIRST + MORE {
        if clients.len() == FIRST {
            before = [server.kib("VmRSS:")?, server.kib("VmData:")?];
        }
        let open = |dial: Dial| async move { first_answer(&dial, &Call::unary()).await };
        for client in JoinSet::from_iter(std::iter::repeat_n(dial.clone(), at_once).map(open))
            .join_all()
            .await
        {
            clients.push(client?);
        }
    }
    Ok(vec![
        (
            RESIDENT_EACH,
            (server.kib("VmRSS:")? - before[0]) / MORE as f64,
        ),
        (
            "KiB mapped each",
            (server.kib("VmData:")? - before[1]) / MORE as f64,
        ),
    ])
}

async fn exhaust_descriptors(server: &Server, dial: &Dial) -> Result<Figures> {
    const WATCHED: Duration = Duration::from_secs(1);
    let mut waiting = Vec::new();
    for _ in 0..100 {
        waiting.push(dial.tcp().await?);
    }
    let before = server.cpu()?;
    tokio::time::sleep(WATCHED).await;
    Ok(vec![(
        CORE,
        100.0 * (server.cpu()? - before).div_duration_f64(WATCHED),
    )])
}

async fn change_other_chain(server: &Server, dial: &Dial) -> Result<Figures> {
    let (mut clients, mut dropped) = (Vec::new(), 0);
    for _ in 0..100 {
        clients.push(first_answer(dial, &Call::unary()).await?);
    }
    for tag in (0..30).map(|change| format!("v{change}")) {
        let other = ChainSpec::new("other")
            .source("127.0.0.2/32")
            .routes(tagged(&tag));
        server.plane.set(
            server
                .spec()
                .chain(ChainSpec::new("a").source("127.0.0.0/8"))
                .chain(other),
        );
        first_answer(
            &dial.clone().from("127.0.0.2"),
            &Call::unary().authority(&tag),
        )
        .await?;
        tokio::time::sleep(Duration::from_millis(20)).await;
        for client in &mut clients {
            if checked(client, &Call::unary()).await.is_err() {
                (*client, dropped) = (first_answer(dial, &Call::unary()).await?, dropped + 1);
            }
        }
    }
    Ok(vec![(DROPPED, dropped.into())])
}

/// Tries each of the source ports in turn.
async fn first_answer_from(ports: std::ops::Range<u16>, dial: &Dial) -> Result<()> {
    for port in ports {
        let socket = tokio::net::TcpSocket::new_v4()?;
        socket.bind(([127, 2, fastrand::u8(..), fastrand::u8(1..255)], port).into())?;
        socket.set_nodelay(true)?;
        let attempt = async {
            checked(
                &dial
                    .handshake(socket.connect(dial.to).await?, dial.to)
                    .await?,
                &Call::unary(),
            )
            .await
        };
        if attempt.await.is_ok() {
            return Ok(());
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    Err("it was never served".into())
}
