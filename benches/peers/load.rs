//! Steady load on one server, applied in turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use xds_listener::testing::ChainSpec;

use crate::client::{Call, Client, Dial};
use crate::listeners::{CALLER, Guard, many_chains};
use crate::server::{Kind, Launch, Programs, Server, checked, first_answer};
use crate::{Figures, Result};

pub(crate) const CPU: &str = "µs of server CPU each";
const WARM_UP: Duration = Duration::from_millis(200);
const COUNTED: Duration = Duration::from_secs(2);
const CONNECTING_AT_ONCE: usize = 8;

#[derive(Clone, Copy)]
pub(crate) enum Load {
    Unary {
        connections: usize,
        calls_each: usize,
        guard: Option<Guard>,
    },
    /// A new connection for each RPC. A client that `waits` first has a PING answered, so it takes
    /// the extra round trip of those that wait for the server's SETTINGS.
    Connect {
        chains: u32,
        is_mtls: bool,
        waits: bool,
    },
}

pub(crate) struct Run {
    server: Server,
    /// Each keeps one operation in flight.
    workers: Vec<Arc<Worker>>,
    latencies: Vec<Duration>,
    elapsed: Duration,
    cpu_before: Duration,
}

enum Worker {
    Calling(Client, Call),
    Connecting(Box<Dial>),
}

impl Load {
    pub(crate) async fn start(self, kind: Kind, programs: &Programs) -> Result<Run> {
        self.warm_up(Server::start(kind, programs, Launch::Plain).await?)
            .await
    }

    pub(crate) async fn count_instructions(
        self,
        kind: Kind,
        programs: &Programs,
    ) -> Result<Figures> {
        let mut run = self
            .warm_up(Server::start(kind, programs, Launch::Callgrind).await?)
            .await?;
        run.server.take_instructions()?;
        run.take_turn(COUNTED).await?;
        Ok(vec![(
            "each, outside the kernel",
            run.server.take_instructions()? / run.latencies.len() as f64,
        )])
    }

    async fn warm_up(self, server: Server) -> Result<Run> {
        let plain = ChainSpec::new("a");
        let (chains, chain, is_mtls, call) = match self {
            Self::Unary {
                guard: Some(guard), ..
            } => (1, guard.chain(), true, Guard::call()),
            Self::Unary { guard: None, .. } => (1, plain, false, Call::unary()),
            Self::Connect {
                chains, is_mtls, ..
            } => (
                chains,
                if is_mtls {
                    plain.mtls("default")
                } else {
                    plain
                },
                is_mtls,
                Call::unary(),
            ),
        };
        let mut dial = if matches!(self, Self::Connect { waits: true, .. }) {
            Dial::to(server.address)
        } else {
            server.dial()
        };
        if is_mtls {
            dial = dial.identity(&server.authority.issue(&[CALLER]));
            dial.tls
                .iter_mut()
                .for_each(|config| config.resumption = rustls::client::Resumption::disabled());
        }
        server
            .plane
            .set(many_chains(server.spec(), chains, false, chain));
        first_answer(&dial, &call).await?;

        let mut workers = Vec::new();
        match self {
            Self::Unary {
                connections,
                calls_each,
                ..
            } => {
                for _ in 0..connections {
                    let worker = Worker::Calling(dial.connect().await?, call.clone());
                    workers.extend(std::iter::repeat_n(Arc::new(worker), calls_each));
                }
            }
            Self::Connect { .. } => workers.resize(
                CONNECTING_AT_ONCE,
                Arc::new(Worker::Connecting(dial.into())),
            ),
        }
        let mut run = Run {
            server,
            workers,
            latencies: Vec::new(),
            elapsed: Duration::ZERO,
            cpu_before: Duration::ZERO,
        };
        run.take_turn(WARM_UP).await?;
        Ok(Run {
            latencies: Vec::new(),
            elapsed: Duration::ZERO,
            cpu_before: run.server.cpu()?,
            ..run
        })
    }
}

impl Run {
    pub(crate) async fn take_turn(&mut self, length: Duration) -> Result<()> {
        let (began, mut tasks) = (Instant::now(), JoinSet::new());
        for worker in self.workers.clone() {
            tasks.spawn(async move {
                let mut latencies = Vec::new();
                while began.elapsed() < length {
                    let sent = Instant::now();
                    worker.operate().await?;
                    latencies.push(sent.elapsed());
                }
                Result::Ok(latencies)
            });
        }
        let finished = tasks.join_all().await;
        self.elapsed += began.elapsed();
        for latencies in finished {
            self.latencies.extend(latencies?);
        }
        Ok(())
    }

    /// The CPU includes what the server did between its turns, such as collecting garbage.
    pub(crate) fn figures(mut self) -> Result<Figures> {
        let (cpu, count) = (self.server.cpu()? - self.cpu_before, self.latencies.len());
        let p99 = *self.latencies.select_nth_unstable(count * 99 / 100).1;
        Ok(vec![
            (CPU, cpu.as_secs_f64() * 1e6 / count as f64),
            ("per second", count as f64 / self.elapsed.as_secs_f64()),
            ("ms at p99", p99.as_secs_f64() * 1e3),
        ])
    }
}

impl Worker {
    async fn operate(&self) -> Result<()> {
        match self {
            Self::Calling(client, call) => checked(client, call).await,
            Self::Connecting(dial) => {
                // Many sources, so that ports in TIME_WAIT do not run out.
                let dial = dial.clone().from(&format!(
                    "127.1.{}.{}",
                    fastrand::u8(..),
                    fastrand::u8(1..255)
                ));
                checked(&dial.connect().await?, &Call::unary()).await
            }
        }
    }
}
