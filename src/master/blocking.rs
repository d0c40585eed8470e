//! Runs work that can take long away from the async threads.

use std::{future::pending, panic::resume_unwind};

use tokio::{
    runtime::Handle,
    task::{JoinError, spawn_blocking},
};
use tokio_util::sync::CancellationToken;

/// Runs `work` on a blocking thread, and passes on its panic. If the future is dropped, `work`
/// still runs to its end.
pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let ended = spawn_blocking(work).await;
    match ended.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => pending().await,
    }
}

/// Runs `work` on a thread of its own, which it may block, until this future is dropped.
pub async fn run_on_own_thread(work: impl Future<Output = ()> + Send + 'static) {
    let dropped = CancellationToken::new();
    let _cancel_on_drop = dropped.clone().drop_guard();
    let until_dropped = async move {
        tokio::select! {
            // The runtime may be shutting down, and `work` must then not use its timers.
            biased;
            () = dropped.cancelled() => {}
            () = work => {}
        }
    };
    run(|| Handle::current().block_on(until_dropped)).await;
}
