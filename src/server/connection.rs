//! The task that serves one connection, from its handshake to the end of its drain.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Semaphore;
use tokio::time::Sleep;

use super::options::Settings;
use super::rpc::{GrpcService, Rpcs};
use crate::listener::{Admitted, Phase};
use crate::{Connection, ConnectionInfo, retry};

/// gRFC A9: so that connections made together do not all end together.
const AGE_JITTER: f64 = 0.1;

/// Not an `async fn`, whose future would keep room for the handshake for as long as the connection lives.
pub(super) fn serve(admitted: Admitted, service: impl GrpcService, server: Arc<Settings>) -> impl Future<Output = ()> {
    let mut opening = Some(Box::pin(async { Some(Session::new(admitted.establish().await?, service, server)) }));
    let mut session = None;
    poll_fn(move |cx| {
        if let Some(future) = &mut opening {
            session = ready!(future.as_mut().poll(cx));
            opening = None;
        }
        session.as_mut().map_or(Poll::Ready(()), |session| session.poll(cx))
    })
}

struct Session<S: GrpcService> {
    http: http2::Connection<TokioIo<Connection>, Rpcs<S>, TokioExecutor>,
    info: ConnectionInfo,
    /// With the grace time that follows it.
    old_age: Option<(Pin<Box<Sleep>>, Duration)>,
    sent_goaway: bool,
    has_yielded: bool,
}

impl<S: GrpcService> Session<S> {
    fn new(io: Connection, service: S, server: Arc<Settings>) -> Self {
        let (info, options) = (io.info().clone(), &server.options);
        let places = options.concurrency_limit.map(|limit| Arc::new(Semaphore::new(limit)));
        let rpcs = Rpcs { service, connection: info.clone(), server: server.clone(), places };
        let timer = options.max_age.map(|age| Box::pin(tokio::time::sleep(retry::jittered(age, AGE_JITTER))));
        Self {
            http: server.http.serve_connection(TokioIo::new(io), rpcs),
            info,
            old_age: timer.map(|timer| (timer, options.max_age_grace.unwrap_or(Duration::MAX))),
            sent_goaway: false,
            has_yielded: false,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let tracked = self.info.tracked();
        let drain = &tracked.drain;
        // tokio runs this task as soon as one RPC has something to send. Letting the others that are
        // ready go first turns a write for each RPC into one for all of them.
        self.has_yielded = !self.has_yielded && drain.work.load(Ordering::Relaxed) > 1;
        if self.has_yielded {
            return yield_now(cx);
        }
        drain.reader.register(cx.waker());
        if let Some((_, grace)) = self.old_age.take_if(|(timer, _)| timer.as_mut().poll(cx).is_ready()) {
            tracked.drain(Duration::ZERO, grace);
        }
        let phase = drain.phase();
        let begins_now = phase >= Phase::Draining && !std::mem::replace(&mut self.sent_goaway, true);
        if begins_now {
            Pin::new(&mut self.http).graceful_shutdown();
        }
        // Read first: the poll then writes out whatever the last RPC left behind.
        let was_idle = phase == Phase::Refusing && drain.work.load(Ordering::SeqCst) == 0;
        if let Poll::Ready(outcome) = Pin::new(&mut self.http).poll(cx) {
            if let Err(error) = outcome {
                tracing::debug!(remote = %self.info.remote_addr(), ?error, "a connection ended with an error");
            }
            return Poll::Ready(());
        }
        if begins_now {
            drain.announce();
        }
        // A request that came with the preface can be answered in the segment that has our SETTINGS.
        if drain.is_corked.swap(false, Ordering::Relaxed) {
            return yield_now(cx);
        }
        // hyper would wait for ever for a client that sends no preface, or never answers its PING.
        let is_done = phase == Phase::Closed || (was_idle && !drain.is_write_blocked.load(Ordering::Relaxed));
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Goes to the back of the queue of tasks that are ready.
fn yield_now(cx: &Context<'_>) -> Poll<()> {
    cx.waker().wake_by_ref();
    Poll::Pending
}
