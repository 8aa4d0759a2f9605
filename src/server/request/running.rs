//! Running RPCs, which are judged again when their connection's policy changes in place.

use std::sync::{Arc, OnceLock, Weak};
use std::task::Context;

use atomic_waker::AtomicWaker;
use foldhash::HashMap;
use http::request::Parts;
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::listener::{ConnectionInfo, PolicyFollower, RpcFate, Tracked};
use crate::policy::{Decision, Head, Policy, Protocol, Rejection};
use crate::util::retry;

/// Those of one connection, by the address of the value. It exists only if policy changes in place.
#[derive(Default)]
struct RunningRpcs(Mutex<HashMap<usize, Weak<RunningRpc>>>);

pub(crate) struct RunningRpc {
    pub(crate) connection: ConnectionInfo,
    /// As the caller sent it, since a new policy may settle it in another way.
    pub(crate) head: Parts,
    pub(crate) protocol: Protocol,
    seed: u64,
    siblings: Arc<RunningRpcs>,
    /// Runs while the policy in force would refuse the RPC.
    countdown: Mutex<Option<AbortHandle>>,
    revoked: OnceLock<Rejection>,
    /// One for each [`Side`].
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
            siblings: connection.tracked().follower(),
            countdown: Mutex::new(None),
            revoked: OnceLock::new(),
            wakers: Default::default(),
        });
        let key = Arc::as_ptr(&rpc).addr();
        rpc.siblings.0.lock().insert(key, Arc::downgrade(&rpc));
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

    fn judge_again(&self, policy: &Policy) -> Decision {
        let caller = self.connection.caller();
        let head = Head {
            parts: &mut copy_of(&self.head),
            protocol: self.protocol,
            seed: self.seed,
        };
        match head.settle(&policy.settings.head, caller) {
            Ok(request) => policy.judge_again(&request, caller),
            // It is too late to send the caller elsewhere.
            Err(Rejection::Redirect) => Decision::Reject(Rejection::NoRoute),
            Err(rejection) => Decision::Reject(rejection),
        }
    }

    fn stop_countdown(&self) {
        if let Some(countdown) = self.countdown.lock().take() {
            countdown.abort();
        }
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
        let key = std::ptr::from_ref(self).addr();
        self.siblings.0.lock().remove(&key);
        self.stop_countdown();
    }
}

impl PolicyFollower for RunningRpcs {
    fn policy_changed(&self, connection: &Tracked) {
        // Collected first: dropping the last reference to one takes the lock.
        let running: Vec<_> = self.0.lock().values().filter_map(Weak::upgrade).collect();
        let policy = connection.policy();
        let grace = connection.revocation_grace().unwrap_or_default();
        let deadline = retry::after(Instant::now(), grace);
        for rpc in running {
            match rpc.judge_again(&policy) {
                Decision::Allow => rpc.stop_countdown(),
                Decision::Reject(rejection) => {
                    let revoke = revoke_at(deadline, Arc::downgrade(&rpc), rejection);
                    let start = || connection.runtime().spawn(revoke).abort_handle();
                    // A later edit that also refuses it does not extend its time.
                    rpc.countdown.lock().get_or_insert_with(start);
                }
            }
        }
    }
}

async fn revoke_at(deadline: Instant, rpc: Weak<RunningRpc>, rejection: Rejection) {
    tokio::time::sleep_until(deadline).await;
    let Some(rpc) = rpc.upgrade() else { return };
    if rpc.revoked.set(rejection).is_ok() {
        let report = rpc.connection.tracked().report();
        report.count_rpc(RpcFate::Revoked);
        for waker in &rpc.wakers {
            waker.wake();
        }
    }
}
