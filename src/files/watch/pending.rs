//! Changes not yet reported, and files still being written. Pure: time is an argument.

use std::{
    collections::{BTreeSet, HashMap},
    mem,
    path::{Path, PathBuf},
    time::Duration,
};

use tokio::time::Instant;

use super::FileChanges;

/// A burst is over after this long without an event.
pub const QUIET: Duration = Duration::from_millis(30);
/// A burst that does not end is reported this long after it began.
pub const MAX_DELAY: Duration = Duration::from_millis(250);
/// A file left open counts as complete this long after its last write.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// More changed paths than this are reported as [`FileChanges::Anything`].
pub const MAX_PATHS: usize = 4096;

/// Collects events until their burst is over.
#[derive(Default)]
pub struct PendingChanges {
    paths: BTreeSet<PathBuf>,
    anything: bool,
    burst: Option<Burst>,
    /// Files open for writing, each with the time at which it counts as complete anyway.
    writing: HashMap<PathBuf, Instant>,
}

/// When the first and the latest event of a burst came.
#[derive(Clone, Copy)]
struct Burst {
    first: Instant,
    last: Instant,
}

impl Burst {
    fn due(self) -> Instant {
        (self.last + QUIET).min(self.first + MAX_DELAY)
    }
}

impl PendingChanges {
    /// Records that any path may have changed.
    pub fn record_anything(&mut self, now: Instant) {
        self.anything = true;
        self.extend_burst(now);
    }

    /// Records a change to `path` that says nothing about its writers.
    pub fn record_change(&mut self, path: PathBuf, now: Instant) {
        if self.paths.len() < MAX_PATHS {
            self.paths.insert(path);
        } else {
            self.anything = true;
        }
        self.extend_burst(now);
    }

    /// Records a write to `path`, which its writer still has open.
    pub fn record_write(&mut self, path: PathBuf, now: Instant) {
        self.mark_open_until(path.clone(), now + WRITE_TIMEOUT);
        self.record_change(path, now);
    }

    /// Marks `path` as being written until it is closed, or until `until`.
    pub fn mark_open_until(&mut self, path: PathBuf, until: Instant) {
        self.writing.insert(path, until);
    }

    /// Records that `path` was closed, or has been replaced or removed.
    pub fn record_close(&mut self, path: PathBuf, now: Instant) {
        self.writing.remove(&path);
        self.record_change(path, now);
    }

    fn extend_burst(&mut self, now: Instant) {
        let first = self.burst.map_or(now, |burst| burst.first);
        self.burst = Some(Burst { first, last: now });
    }

    pub fn is_being_written(&self, path: &Path, now: Instant) -> bool {
        self.writing.get(path).is_some_and(|&until| now < until)
    }

    /// Whether a change to `path` itself waits to be reported.
    pub fn has_change_for(&self, path: &Path) -> bool {
        self.paths.contains(path)
    }

    /// When to call [`Self::take`] next, if no event comes first.
    pub fn due(&self) -> Option<Instant> {
        let write_timeouts = self.writing.values().copied();
        write_timeouts.chain(self.burst.map(Burst::due)).min()
    }

    /// The changes so far, if it is time to report them.
    pub fn take(&mut self, now: Instant) -> Option<FileChanges> {
        let left_open = self.writing.extract_if(|_, until| *until <= now);
        for (path, _) in left_open.collect::<Vec<_>>() {
            self.record_change(path, now);
        }
        self.burst.take_if(|burst| burst.due() <= now)?;
        let paths = mem::take(&mut self.paths);
        Some(if mem::take(&mut self.anything) {
            FileChanges::Anything
        } else {
            FileChanges::Paths(paths)
        })
    }
}
