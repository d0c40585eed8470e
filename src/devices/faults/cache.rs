//! The worker's copy of the faults, kept in step with their file. If the file cannot be used, the
//! faults are still kept in memory.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Faults,
    file::{Error, FaultFile},
};
use crate::files::{blocking::BlockingTask, watch::FileWatch};

const RETRY: Duration = Duration::from_secs(5);

pub struct FaultCache {
    pub faults: Faults,
    pub warning: Option<String>,
    file: FaultFile,
    watch: FileWatch,
    /// What the file held when it was last read or written.
    base: Faults,
    /// Whether the file may have changed since it was last read.
    is_stale: bool,
    /// Set after a failure.
    retry_at: Option<Instant>,
    task: BlockingTask<SyncResult>,
}

/// The result of merging our faults with the file's.
struct SyncResult {
    sent: Faults,
    /// What the file holds now.
    base: Faults,
    merged: Faults,
    error: Option<Error>,
    was_damaged: bool,
}

impl FaultCache {
    pub fn new(file: FaultFile) -> Self {
        Self {
            faults: Faults::default(),
            warning: None,
            watch: FileWatch::new([file.path().to_owned(), file.damaged_copy()]),
            file,
            base: Faults::default(),
            is_stale: true,
            retry_at: None,
            task: BlockingTask::default(),
        }
    }

    /// Waits until the file is written. Cancel-safe.
    pub async fn changed(&mut self) {
        self.watch.changed().await;
        self.is_stale = true;
    }

    /// Merges in the file's changes, and writes ours.
    pub async fn sync(&mut self) {
        let is_due = self
            .retry_at
            .map_or(self.faults != self.base, |at| at <= Instant::now());
        if !self.is_stale && !is_due {
            return;
        }
        let (file, base, ours) = (self.file.clone(), self.base.clone(), self.faults.clone());
        let (error, was_damaged) = match self.task.run(move || sync_file(&file, base, ours)).await {
            // An overdue exchange may have started before our latest changes, so those are merged
            // in again.
            Ok(done) => {
                self.faults = self.faults.merged_onto(&done.sent, &done.merged);
                self.base = done.base;
                (done.error.map(|error| error.to_string()), done.was_damaged)
            }
            Err(error) => (
                Some(format!("{}: {error}", self.file.path().display())),
                false,
            ),
        };
        self.is_stale = false;
        self.retry_at = error.is_some().then(|| Instant::now() + RETRY);
        let error = error.map(|error| format!("new faults will not outlive a restart: {error}"));
        self.warning = error.or_else(|| was_damaged.then(|| damage_warning(&self.file)));
    }
}

pub fn damage_warning(file: &FaultFile) -> String {
    format!(
        "earlier faults may be forgotten: their file was damaged; delete {} when you have checked the hardware",
        file.damaged_copy().display()
    )
}

fn sync_file(file: &FaultFile, base: Faults, sent: Faults) -> SyncResult {
    let merge = |theirs: Option<&Faults>| sent.merged_onto(&base, theirs.unwrap_or(&base));
    let (base, merged, error) = match file.read() {
        // With nothing to write, the folder need not be writable, nor even there.
        Ok(theirs) if merge(Some(&theirs)) == theirs => (theirs.clone(), theirs, None),
        read => match file.update(merge) {
            Ok(merged) => (merged.clone(), merged, None),
            Err(error) => {
                let merged = merge(read.as_ref().ok());
                (read.unwrap_or(base), merged, Some(error))
            }
        },
    };
    SyncResult {
        sent,
        base,
        merged,
        error,
        was_damaged: file.damaged_copy().exists(),
    }
}
