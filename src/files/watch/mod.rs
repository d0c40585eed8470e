//! Notices when files change.
//!
//! - The last change is never lost, and a burst is reported once.
//! - A watched path is followed by name: it may be missing, replaced, or reached through symbolic
//!   links that are swapped, as in a ConfigMap mount. So may the links directly inside a folder.
//! - Subfolders are not entered, and reading a file is not a change.
//! - Without inotify it polls, and goes back to inotify when it can.

mod news;
mod routes;
#[cfg(test)]
mod tests;
mod writer;

use std::{
    collections::BTreeSet,
    future, io,
    path::{Path, PathBuf},
    time::Duration,
};

use inotify::{EventMask, Inotify};
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    time::{Instant, sleep_until},
};

pub use self::writer::Writer;
use self::{news::News, routes::Routes};
use crate::text::escape;

/// How often everything is reported as changed while inotify cannot be used.
const POLL_INTERVAL: Duration = Duration::from_secs(3);
/// Polling cannot see a file being closed, so one modified this recently counts as being written.
const POLL_FRESH: Duration = Duration::from_millis(200);
/// Reads of the kernel's queue in one go, so that a flood of events cannot hold the thread.
const MAX_READS: usize = 256;

/// What changed since the last report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FileChanges {
    /// These did. Each is a path given to [`Watch::new`], or that joined with an entry's name.
    Paths(BTreeSet<PathBuf>),
    /// Anything may have: a watched path came or went, events were lost, or this is a poll.
    Anything,
}

/// Watches folders, or single files. Create it before the first read, so that no change is missed.
pub struct Watch {
    state: Mutex<State>,
}

impl Watch {
    /// Starts watching at once. Must be called inside a tokio runtime.
    pub fn new(folders: impl IntoIterator<Item = PathBuf>) -> Self {
        Self::with_opener(folders, Inotify::init)
    }

    fn with_opener(folders: impl IntoIterator<Item = PathBuf>, open: Opener) -> Self {
        let mut state = State {
            roots: folders.into_iter().collect(),
            open,
            inotify: None,
            routes: Routes::default(),
            news: News::default(),
            next_poll: None,
        };
        state.connect();
        state.arm();
        Self {
            state: Mutex::new(state),
        }
    }

    /// Waits for a change. Cancel-safe: what a dropped call had seen, the next one reports.
    pub async fn changed(&mut self) -> FileChanges {
        let state = self.state.get_mut();
        loop {
            let drained = state.drain();
            let now = Instant::now();
            if state.next_poll.is_some_and(|at| at <= now) {
                state.connect();
                state.arm();
                state.news.anything(now);
            }
            if let Some(changes) = state.news.take(now) {
                return changes;
            }
            if drained {
                state.wait().await;
            } else {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Has `path` count as being written, by a writer that was found after the watch began.
    pub fn add_writer(&mut self, path: PathBuf, writer: &Writer) {
        let until = Instant::now() + writer.time_left;
        self.state.get_mut().news.open_until(path, until);
    }

    /// Whether a writer has created or modified `path` and not yet closed it. A writer that keeps
    /// the file open is given ten seconds from its last write. Either way [`Self::changed`] fires
    /// when this stops being true.
    pub fn is_being_written(&self, path: &Path) -> bool {
        let mut state = self.state.lock();
        state.drain();
        state.news.is_being_written(path, Instant::now())
            || (state.next_poll.is_some() && is_fresh(path))
    }

    /// Whether what was just read from `path` may be half-written: the file is being written, or
    /// has changed since [`Self::changed`] last returned. If so, that fires again.
    ///
    /// Asking after the read also catches a writer that came and went during it.
    pub fn is_unsettled(&self, path: &Path) -> bool {
        self.is_being_written(path) || self.state.lock().news.names(path)
    }
}

fn is_fresh(path: &Path) -> bool {
    path.metadata()
        .and_then(|metadata| metadata.modified())
        .is_ok_and(|at| at.elapsed().is_ok_and(|age| age < POLL_FRESH))
}

type Opener = fn() -> io::Result<Inotify>;

struct State {
    roots: Vec<PathBuf>,
    open: Opener,
    inotify: Option<AsyncFd<Inotify>>,
    routes: Routes,
    news: News,
    /// Set while some path is not covered by inotify.
    next_poll: Option<Instant>,
}

impl State {
    #[expect(
        deprecated,
        reason = "its successor is unsafe; sound here, as `Inotify` owns its descriptor"
    )]
    fn connect(&mut self) {
        if self.inotify.is_none() {
            match (self.open)().and_then(|fd| AsyncFd::with_interest(fd, Interest::READABLE)) {
                Ok(inotify) => self.inotify = Some(inotify),
                Err(error) => self.poll_instead(&error),
            }
        }
    }

    /// Points the watches at whatever the roots lead to now.
    fn arm(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        match self
            .routes
            .rebuild(inotify.get_ref().watches(), &self.roots)
        {
            Ok(()) => {
                if self.next_poll.take().is_some() {
                    self.news.anything(Instant::now());
                }
            }
            Err(error) => self.poll_instead(&error),
        }
    }

    fn poll_instead(&mut self, error: &io::Error) {
        if self.next_poll.is_none() {
            tracing::warn!(
                paths = %escape(&format!("{:?}", self.roots)),
                %error,
                "cannot use inotify, so looking for changes every {POLL_INTERVAL:?}; check the \
                 folders' permissions and the sysctls fs.inotify.max_user_instances and \
                 fs.inotify.max_user_watches"
            );
        }
        let now = Instant::now();
        let waiting = self.next_poll.filter(|&at| at > now);
        self.next_poll = waiting.or(Some(now + POLL_INTERVAL));
    }

    /// Moves the kernel's events into `news`. False if some are left.
    fn drain(&mut self) -> bool {
        let mut buffer = [0; 4096];
        for _ in 0..MAX_READS {
            let Some(inotify) = &mut self.inotify else {
                return true;
            };
            let events = match inotify.get_mut().read_events(&mut buffer) {
                Ok(events) => events,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return true,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => {
                    self.disconnect(&error);
                    return true;
                }
            };
            let now = Instant::now();
            let mut rerouted = false;
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.news.anything(now);
                    rerouted = true;
                } else {
                    rerouted |= self.routes.deliver(&event, &mut self.news, now);
                }
            }
            if rerouted {
                self.arm();
            }
        }
        false
    }

    fn disconnect(&mut self, error: &io::Error) {
        self.inotify = None;
        self.routes = Routes::default();
        self.poll_instead(error);
    }

    /// Waits for an event or for the next thing that is due.
    async fn wait(&mut self) {
        let due = self.news.due().into_iter().chain(self.next_poll).min();
        let timer = async {
            match due {
                Some(at) => sleep_until(at).await,
                None => future::pending().await,
            }
        };
        let readable = async {
            match &self.inotify {
                Some(inotify) => inotify.readable().await.map(|mut it| it.clear_ready()),
                None => future::pending().await,
            }
        };
        let result = tokio::select! {
            () = timer => Ok(()),
            result = readable => result,
        };
        if let Err(error) = result {
            self.disconnect(&error);
        }
    }
}
