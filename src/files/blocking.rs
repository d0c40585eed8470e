//! Runs blocking calls that may hang forever or panic, off the runtime and with a deadline.
//!
//! Each job has a thread of its own. If a thread from tokio's pool hung, it would keep the process
//! from exiting.

use std::{future, io, thread, time::Duration};

use tokio::{sync::oneshot, time::timeout};

/// How long the caller waits for a job. The job itself cannot be stopped.
pub const DEADLINE: Duration = Duration::from_secs(5);

/// Why a blocking job has no result.
#[derive(Debug, thiserror::Error)]
pub enum BlockingError {
    #[error("no answer within {DEADLINE:?}")]
    Overdue,
    #[error("the code that reads it panicked, which is a bug")]
    Panicked,
    #[error("cannot start a thread: {0}")]
    Thread(#[from] io::Error),
}

/// Runs one job at a time, so that a call that hangs costs one thread, however often it is
/// repeated.
#[derive(Default)]
pub enum BlockingTask<T> {
    #[default]
    Idle,
    /// A job has missed its deadline, and is still running.
    Overdue(oneshot::Receiver<T>),
    /// An overdue job has ended, and its result has not been taken yet.
    Late(Result<T, BlockingError>),
}

impl<T: Send + 'static> BlockingTask<T> {
    /// Runs `job`, unless an earlier one is overdue: then the result is that one's.
    pub async fn run(
        &mut self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, BlockingError> {
        let (mut result, deadline) = match std::mem::take(self) {
            Self::Idle => (start(job)?, DEADLINE),
            Self::Overdue(result) => (result, Duration::ZERO),
            Self::Late(result) => return result,
        };
        if let Ok(result) = timeout(deadline, &mut result).await {
            return result.map_err(|_| BlockingError::Panicked);
        }
        *self = Self::Overdue(result);
        Err(BlockingError::Overdue)
    }

    pub fn is_overdue(&self) -> bool {
        matches!(self, Self::Overdue(_))
    }

    /// Drops the result of an overdue job that has ended, so that the next [`Self::run`] starts a
    /// new job.
    pub fn discard_late(&mut self) {
        if matches!(self, Self::Late(_)) {
            *self = Self::Idle;
        }
    }

    /// Waits for an overdue job to end, and keeps its result for the next [`Self::run`]. It never
    /// returns if no job is overdue.
    pub async fn overdue_ended(&mut self) {
        let Self::Overdue(result) = self else {
            return future::pending().await;
        };
        *self = Self::Late(result.await.map_err(|_| BlockingError::Panicked));
    }
}

/// Runs a job that cannot hang, with no deadline.
pub async fn run_to_end<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, BlockingError> {
    start(job)?.await.map_err(|_| BlockingError::Panicked)
}

fn start<T: Send + 'static>(
    job: impl FnOnce() -> T + Send + 'static,
) -> io::Result<oneshot::Receiver<T>> {
    let (sender, result) = oneshot::channel();
    let thread = thread::Builder::new().name("blocking".into());
    thread.spawn(move || drop(sender.send(job())))?;
    Ok(result)
}
