//! `status --wait`.

use std::time::Duration;

use anyhow::{anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::time::{Instant, sleep, timeout_at};

use super::session::Session;
use crate::{api::v1, cli::output};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long the master may be unreachable, as it is while it restarts.
const MAX_OUTAGE: Duration = Duration::from_mins(1);
/// However short the timeout, the master gets this long to answer.
const MIN_ANSWER_TIME: Duration = Duration::from_secs(5);
const TIMED_OUT: &str = "the queue did not empty in time";

/// Shows a progress bar, if there is a terminal, until no update is queued or running, and no
/// deletion is pending.
pub async fn until_idle(
    master: &mut Session,
    timeout: Option<Duration>,
) -> anyhow::Result<v1::Status> {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {msg}")?;
    let bar = ProgressBar::new(0)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut warned_of_pause = false;
    loop {
        let answer = master.status_within(MAX_OUTAGE);
        let status = match deadline {
            None => answer.await?,
            Some(deadline) => timeout_at(deadline.max(Instant::now() + MIN_ANSWER_TIME), answer)
                .await
                .map_err(|_| anyhow!("{TIMED_OUT}: the master is unreachable"))??,
        };
        let left = [status.queued, status.updating, status.pending_deletions];
        let left: u64 = left.into_iter().map(u64::from).sum();
        if left == 0 && status.ready {
            return Ok(status);
        }
        if status.paused && !std::mem::replace(&mut warned_of_pause, true) {
            bar.suspend(|| {
                output::warn("the pool is paused, so this waits for `nodemark admin resume`");
            });
        }
        // Work that arrives meanwhile makes the bar longer, and never moves it back.
        let length = bar.length().unwrap_or(0).max(bar.position() + left);
        bar.set_length(length);
        bar.set_position(length - left);
        let phase = if status.ready { "" } else { ", still loading" };
        let state = format!("{left} left, {} failed{phase}", status.failed);
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            bail!("{TIMED_OUT}: {state}");
        }
        bar.set_message(state);
        sleep(POLL_INTERVAL).await;
    }
}
