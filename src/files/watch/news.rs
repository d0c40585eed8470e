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
pub const WRITE_PATIENCE: Duration = Duration::from_secs(10);
/// More changed paths than this are reported as [`FileChanges::Anything`].
pub const MAX_PATHS: usize = 4096;

#[derive(Default)]
pub struct News {
    paths: BTreeSet<PathBuf>,
    anything: bool,
    burst: Option<Burst>,
    /// Files open for writing, each with the time at which it counts as complete anyway.
    writing: HashMap<PathBuf, Instant>,
}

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

impl News {
    pub fn anything(&mut self, now: Instant) {
        self.anything = true;
        self.extend_burst(now);
    }

    /// `path` changed in a way that says nothing about its writers.
    pub fn touched(&mut self, path: PathBuf, now: Instant) {
        if self.paths.len() < MAX_PATHS {
            self.paths.insert(path);
        } else {
            self.anything = true;
        }
        self.extend_burst(now);
    }

    /// A writer has `path` open.
    pub fn written(&mut self, path: PathBuf, now: Instant) {
        self.open_until(path.clone(), now + WRITE_PATIENCE);
        self.touched(path, now);
    }

    /// `path` counts as being written until it is closed, or until `until`.
    pub fn open_until(&mut self, path: PathBuf, until: Instant) {
        self.writing.insert(path, until);
    }

    /// `path` was closed, or names another file now.
    pub fn finished(&mut self, path: PathBuf, now: Instant) {
        self.writing.remove(&path);
        self.touched(path, now);
    }

    fn extend_burst(&mut self, now: Instant) {
        let first = self.burst.map_or(now, |burst| burst.first);
        self.burst = Some(Burst { first, last: now });
    }

    pub fn is_being_written(&self, path: &Path, now: Instant) -> bool {
        self.writing.get(path).is_some_and(|&until| now < until)
    }

    /// Whether a change to `path` itself waits to be reported.
    pub fn names(&self, path: &Path) -> bool {
        self.paths.contains(path)
    }

    /// When to call [`Self::take`] next, if no event comes first.
    pub fn due(&self) -> Option<Instant> {
        let patience = self.writing.values().copied();
        patience.chain(self.burst.map(Burst::due)).min()
    }

    /// The changes so far, if it is time to report them.
    pub fn take(&mut self, now: Instant) -> Option<FileChanges> {
        let left_open = self.writing.extract_if(|_, until| *until <= now);
        for (path, _) in left_open.collect::<Vec<_>>() {
            self.touched(path, now);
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
