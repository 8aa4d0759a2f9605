//! Which accept errors are retried, and after how long.

use std::io;
use std::time::Duration;

use libc::*;

use crate::listener::XdsListener;
use crate::listener::accept::{IMMEDIATE_RETRIES, Reaction, Retries};

fn retries() -> Retries {
    Retries::new(XdsListener::builder().backoff)
}

fn fail(retries: &mut Retries, errno: i32) -> Reaction {
    retries.failed(&io::Error::from_raw_os_error(errno))
}

fn wait(millis: u64) -> Reaction {
    Reaction::Wait(Duration::from_millis(millis))
}

#[test]
fn only_a_broken_socket_is_fatal() {
    for errno in [
        EINTR,
        ECONNABORTED,
        ECONNRESET,
        ETIMEDOUT,
        ENETDOWN,
        EPROTO,
        EHOSTUNREACH,
        EOPNOTSUPP,
        EPERM,
    ] {
        assert_eq!(fail(&mut retries(), errno), Reaction::Retry, "{errno}");
    }
    for errno in [EMFILE, ENFILE, ENOBUFS, ENOMEM, 9999] {
        assert_eq!(fail(&mut retries(), errno), wait(5), "{errno}");
    }
    for errno in [EBADF, EINVAL, ENOTSOCK, EFAULT] {
        assert_eq!(fail(&mut retries(), errno), Reaction::GiveUp, "{errno}");
    }
}

#[test]
fn waits_start_at_5_ms_double_to_a_second_and_reset_on_success() {
    let retries = &mut retries();
    for millis in [5, 10, 20, 40, 80, 160, 320, 640, 1000, 1000] {
        assert_eq!(fail(retries, EMFILE), wait(millis));
    }
    retries.succeeded();
    assert_eq!(fail(retries, EMFILE), wait(5));
}

#[test]
fn no_errno_can_spin_the_loop() {
    let retries = &mut retries();
    assert!((0..IMMEDIATE_RETRIES).all(|_| fail(retries, EPROTO) == Reaction::Retry));
    assert_eq!(
        [fail(retries, EPROTO), fail(retries, EPROTO)],
        [wait(5), wait(10)]
    );
}
