//! Steady load on one server, applied in turns.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use xds_listener::Resource;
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
        let server = Server::start(kind, programs, Launch::Plain).await?;
        self.warm_up(server).await
    }

    pub(crate) async fn count_instructions(
        self,
        kind: Kind,
        programs: &Programs,
    ) -> Result<Figures> {
        let server = Server::start(kind, programs, Launch::Callgrind).await?;
        let mut run = self.warm_up(server).await?;
        // Discards what start-up and the warm-up took.
        run.server.take_instructions()?;
        run.take_turn(COUNTED).await?;
        let each = run.server.take_instructions()? / run.latencies.len() as f64;
        Ok(vec![("each, outside the kernel", each)])
    }

    async fn warm_up(self, server: Server) -> Result<Run> {
        let dial = self.dial(&server);
        let call = self.call();
        server.plane.set(self.listener(&server));
        first_answer(&dial, &call).await?;

        let workers = self.workers(dial, &call).await?;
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

    fn dial(self, server: &Server) -> Dial {
        let mut dial = if matches!(self, Self::Connect { waits: true, .. }) {
            Dial::to(server.address)
        } else {
            server.dial()
        };
        let is_mtls = match self {
            Self::Unary { guard, .. } => guard.is_some(),
            Self::Connect { is_mtls, .. } => is_mtls,
        };
        if is_mtls {
            dial = dial.identity(&server.authority.issue(&[CALLER]));
            // So that every connection pays for a full handshake.
            if let Some(config) = &mut dial.tls {
                config.resumption = rustls::client::Resumption::disabled();
            }
        }
        dial
    }

    fn call(self) -> Call {
        match self {
            Self::Unary { guard: Some(_), .. } => Guard::call(),
            Self::Unary { guard: None, .. } | Self::Connect { .. } => Call::unary(),
        }
    }

    fn listener(self, server: &Server) -> Resource {
        let chains = match self {
            Self::Unary { .. } => 1,
            Self::Connect { chains, .. } => chains,
        };
        let last = match self {
            Self::Unary {
                guard: Some(guard), ..
            } => guard.chain(),
            Self::Connect { is_mtls: true, .. } => ChainSpec::new("a").mtls("default"),
            _ => ChainSpec::new("a"),
        };
        many_chains(server.spec(), chains, false, last)
    }

    async fn workers(self, dial: Dial, call: &Call) -> Result<Vec<Arc<Worker>>> {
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
            Self::Connect { .. } => {
                let worker = Worker::Connecting(Box::new(dial));
                workers.resize(CONNECTING_AT_ONCE, Arc::new(worker));
            }
        }
        Ok(workers)
    }
}

impl Run {
    pub(crate) async fn take_turn(&mut self, length: Duration) -> Result<()> {
        let began = Instant::now();
        let mut tasks = JoinSet::new();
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
        let cpu = self.server.cpu()? - self.cpu_before;
        let count = self.latencies.len();
        let (_, p99, _) = self.latencies.select_nth_unstable(count * 99 / 100);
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
                let source = format!("127.1.{}.{}", fastrand::u8(..), fastrand::u8(1..255));
                let dial = dial.clone().from(&source);
                checked(&dial.connect().await?, &Call::unary()).await
            }
        }
    }
}
