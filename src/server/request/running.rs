//! Running RPCs, which are judged again when their connection's policy changes in place.

use std::sync::{Arc, OnceLock, Weak};
use std::task::Context;

use atomic_waker::AtomicWaker;
use foldhash::HashMap;
use http::request::Parts;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::ConnectionInfo;
use super::tracked::Tracked;
use crate::policy::{Head, Protocol, Rejection};
use crate::util::retry;

/// By the address of the value. Empty unless policy changes in place.
#[derive(Default)]
pub(super) struct RunningRpcs(Mutex<HashMap<usize, Weak<RunningRpc>>>);

pub(crate) struct RunningRpc {
    pub(crate) connection: ConnectionInfo,
    /// As the caller sent it, since a new policy may settle it in another way.
    pub(crate) head: Parts,
    pub(crate) protocol: Protocol,
    seed: u64,
    /// Runs while the policy in force would refuse the RPC.
    countdown: Mutex<Option<AbortHandle>>,
    revoked: OnceLock<Rejection>,
    wakers: [AtomicWaker; 2],
}

/// The two directions of an RPC, which different tasks may poll.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Side {
    Request,
    Response,
}

impl RunningRpc {
    /// Call this before the RPC is first judged, so that no change can fall between the two.
    pub(crate) fn register(connection: &ConnectionInfo, head: &Head<'_>) -> Arc<Self> {
        let rpc = Arc::new(Self {
            connection: connection.clone(),
            head: copy_of(head.parts),
            protocol: head.protocol,
            seed: head.seed,
            countdown: Mutex::new(None),
            revoked: OnceLock::new(),
            wakers: Default::default(),
        });
        connection
            .tracked()
            .running
            .0
            .lock()
            .insert(Arc::as_ptr(&rpc).addr(), Arc::downgrade(&rpc));
        rpc
    }

    /// Why the RPC must end now. If it need not, the task is woken when that changes.
    pub(crate) fn poll_revoked(&self, side: Side, cx: &Context<'_>) -> Option<Rejection> {
        self.wakers[side as usize].register(cx.waker());
        self.revocation()
    }

    pub(crate) fn revocation(&self) -> Option<Rejection> {
        self.revoked.get().copied()
    }
}

/// Without the extensions, which policy does not read.
fn copy_of(head: &Parts) -> Parts {
    let (mut copy, ()) = http::Request::new(()).into_parts();
    copy.method = head.method.clone();
    copy.uri = head.uri.clone();
    copy.headers = head.headers.clone();
    copy
}

impl Drop for RunningRpc {
    fn drop(&mut self) {
        self.connection
            .tracked()
            .running
            .0
            .lock()
            .remove(&std::ptr::from_ref(self).addr());
        self.countdown
            .get_mut()
            .take()
            .inspect(|countdown| countdown.abort());
    }
}

impl RunningRpcs {
    pub(super) fn judge_again(&self, connection: &Tracked) {
        // Collected first: dropping the last reference to one takes the lock.
        let running: Vec<_> = self.0.lock().values().filter_map(Weak::upgrade).collect();
        let policy = connection.policy.load();
        let deadline = retry::after(Instant::now(), connection.shared.options.drain_grace);
        for rpc in running {
            let caller = rpc.connection.caller();
            let head = Head {
                parts: &mut copy_of(&rpc.head),
                protocol: rpc.protocol,
                seed: rpc.seed,
            };
            let settled = head.settle(&policy.settings.head, caller);
            // It is too late to send the caller elsewhere.
            let decision = match settled {
                Err(Rejection::Redirect) => Err(Rejection::NoRoute),
                settled => settled.and_then(|request| policy.decide(&request, caller, &mut ())),
            };
            let mut countdown = rpc.countdown.lock();
            match decision {
                Ok(()) => _ = countdown.take().inspect(|countdown| countdown.abort()),
                // A later edit that also refuses it does not extend its time.
                Err(_) if countdown.is_some() => {}
                Err(rejection) => {
                    let revoke = revoke_at(deadline, Arc::downgrade(&rpc), rejection);
                    *countdown = Some(connection.shared.runtime.spawn(revoke).abort_handle());
                }
            }
        }
    }
}

async fn revoke_at(deadline: Instant, rpc: Weak<RunningRpc>, rejection: Rejection) {
    tokio::time::sleep_until(deadline).await;
    if let Some(rpc) = rpc
        .upgrade()
        .filter(|rpc| rpc.revoked.set(rejection).is_ok())
    {
        rpc.connection.tracked().shared.counters.lock().rpcs_revoked += 1;
        rpc.wakers.iter().for_each(AtomicWaker::wake);
    }
}
