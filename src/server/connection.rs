//! The task that serves one connection, from its handshake to the end of its drain.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::sync::Semaphore;

use super::options::Options;
use super::rpc::{GrpcService, Rpcs};
use crate::listener::{Admitted, Phase};
use crate::retry;

/// gRFC A9: so that connections made together do not all end together.
const AGE_JITTER: f64 = 0.1;

type Http = http2::Builder<TokioExecutor>;

pub(super) async fn serve(admitted: Admitted, service: impl GrpcService, http: Arc<Http>, options: Arc<Options>) {
    let Some(io) = admitted.establish().await else { return };
    let info = io.info().clone();
    let places = options.concurrency_limit.map(|limit| Arc::new(Semaphore::new(limit)));
    let rpcs = Rpcs { service, connection: info.clone(), options: options.clone(), places };
    let (tracked, mut connection) = (info.tracked(), pin!(http.serve_connection(TokioIo::new(io), rpcs)));
    let drain = &tracked.drain;
    let mut old_age = options.max_age.map(|age| Box::pin(tokio::time::sleep(retry::jittered(age, AGE_JITTER))));
    let (mut sent_goaway, mut has_yielded) = (false, false);

    poll_fn(|cx| {
        // tokio runs this task as soon as one RPC has something to send. Letting the others that are
        // ready go first turns a write for each RPC into one for all of them.
        has_yielded = !has_yielded && drain.work.load(Ordering::Relaxed) > 1;
        if has_yielded {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        drain.reader.register(cx.waker());
        if old_age.take_if(|timer| timer.as_mut().poll(cx).is_ready()).is_some() {
            tracked.drain(Duration::ZERO, options.max_age_grace.unwrap_or(Duration::MAX));
        }
        let phase = drain.phase();
        let begins_now = phase >= Phase::Draining && !std::mem::replace(&mut sent_goaway, true);
        if begins_now {
            connection.as_mut().graceful_shutdown();
        }
        // Read first: the poll then writes out whatever the last RPC left behind.
        let was_idle = phase == Phase::Refusing && drain.work.load(Ordering::SeqCst) == 0;
        if let Poll::Ready(outcome) = connection.as_mut().poll(cx) {
            if let Err(error) = outcome {
                tracing::debug!(remote = %info.remote_addr(), ?error, "a connection ended with an error");
            }
            return Poll::Ready(());
        }
        if begins_now {
            drain.announce();
        }
        // hyper would wait for ever for a client that sends no preface, or never answers its PING.
        let is_done = phase == Phase::Closed || (was_idle && !drain.is_write_blocked.load(Ordering::Relaxed));
        if is_done { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}
