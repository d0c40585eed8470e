//! The progress bar, and polling loops that advance it.

use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep};

/// A wait fails when its count has not grown for this long.
const STALL_TIMEOUT: Duration = Duration::from_mins(2);

pub struct Progress(ProgressBar);

impl Progress {
    pub fn new() -> Result<Self> {
        let style = "{elapsed_precise} {prefix}: {msg} {wide_bar} {pos}/{len}";
        let style = ProgressStyle::with_template(style)?;
        Ok(Self(ProgressBar::new(0).with_style(style)))
    }

    /// Prints a line above the bar. It is printed even if there is no terminal for the bar.
    pub fn log(&self, line: &str) {
        let seconds = self.0.elapsed().as_secs();
        let (minutes, seconds) = (seconds / 60, seconds % 60);
        (self.0).suspend(|| eprintln!("{minutes:2}:{seconds:02} {line}"));
    }

    pub fn section(&self, title: String) {
        self.log(&title);
        self.0.set_prefix(title);
    }

    pub fn step(&self, what: &'static str, total: usize) {
        self.0.set_message(what);
        self.0.set_length(total as u64);
        self.0.set_position(0);
    }

    pub fn advance(&self) {
        self.0.inc(1);
    }

    /// Polls `count` every `interval`, until it reaches `total`.
    pub async fn until(
        &self,
        what: &'static str,
        total: usize,
        interval: Duration,
        mut count: impl AsyncFnMut() -> Result<usize>,
    ) -> Result<()> {
        self.step(what, total);
        let (mut best, mut since) = (0, Instant::now());
        loop {
            let done = count().await?;
            if done >= total {
                return Ok(());
            }
            if done > best {
                (best, since) = (done, Instant::now());
                self.0.set_position(done as u64);
            }
            ensure!(
                since.elapsed() < STALL_TIMEOUT,
                "{what}: stuck at {done} of {total}"
            );
            sleep(interval).await;
        }
    }

    pub fn finish(&self) {
        self.0.finish_and_clear();
    }
}
