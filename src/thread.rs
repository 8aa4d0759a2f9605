//! Work on other threads, which logs where its creator does.

use tracing::dispatcher::{self, Dispatch};
use tracing::subscriber::NoSubscriber;

/// Starts a detached thread.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(logging_here(run)).map(drop)
}

/// Runs slow work off the runtime's workers. A panic in it is the caller's.
pub(crate) async fn off_worker<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(logging_here(work)).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

fn logging_here<T>(run: impl FnOnce() -> T) -> impl FnOnce() -> T {
    // With no subscriber yet, the thread must stay free to use a global one that comes later.
    let log = Some(dispatcher::get_default(Dispatch::clone)).filter(|log| !log.is::<NoSubscriber>());
    move || {
        let _log = log.as_ref().map(dispatcher::set_default);
        run()
    }
}
