//! Background threads.

use tracing::dispatcher::{self, Dispatch};
use tracing::subscriber::NoSubscriber;

/// Starts a detached thread that logs where its creator does.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    // With no subscriber yet, the thread must stay free to use a global one that comes later.
    let log = Some(dispatcher::get_default(Dispatch::clone)).filter(|log| !log.is::<NoSubscriber>());
    let run = move || {
        let _log = log.as_ref().map(dispatcher::set_default);
        run();
    };
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop)
}
