//! Which inodes to watch for a path, and what their events mean for it.
//!
//! inotify watches inodes, while callers care about names. So a path is walked as the kernel walks
//! it, and every folder on the way is watched for the one name that the walk takes from it.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs,
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use inotify::{Event, EventMask, WatchDescriptor, WatchMask, Watches};
use tokio::time::Instant;

use super::pending::PendingChanges;

/// Symbolic links followed in one path, as in the kernel.
const MAX_HOPS: usize = 40;
/// Symbolic links in one folder whose targets are watched too.
const MAX_LINKS: usize = 1024;

const NAME_EVENTS: WatchMask = WatchMask::CREATE
    .union(WatchMask::DELETE)
    .union(WatchMask::MOVE)
    .union(WatchMask::ATTRIB)
    .union(WatchMask::EXCL_UNLINK)
    // One inode may serve several routes, so masks are added together and not replaced.
    .union(WatchMask::MASK_ADD);
const CONTENT_EVENTS: WatchMask = NAME_EVENTS
    .union(WatchMask::MODIFY)
    .union(WatchMask::CLOSE_WRITE);

/// The events after which a name leads to another inode, or to none.
const RENAMED: EventMask = EventMask::CREATE
    .union(EventMask::DELETE)
    .union(EventMask::MOVED_FROM)
    .union(EventMask::MOVED_TO);

/// For each watched inode, the caller's paths that its events affect.
#[derive(Default)]
pub struct EventRoutes(HashMap<WatchDescriptor, Vec<EventRoute>>);

/// One reason for which an inode is watched.
struct EventRoute {
    /// The path as the caller knows it.
    path: PathBuf,
    /// Whether the caller named `path` itself. Otherwise it is a link inside a folder that the
    /// caller named.
    is_root: bool,
    role: InodeRole,
}

enum InodeRole {
    /// The inode is what the path leads to.
    Target,
    /// The inode is a folder, and the path goes through this entry of it.
    Step(PathBuf),
}

impl EventRoutes {
    /// Walks `roots` again, and replaces all watches. After an error, the paths that could be
    /// watched still are.
    pub fn rebuild(&mut self, watches: Watches, roots: &[PathBuf]) -> io::Result<()> {
        let mut walker = Walker {
            watches,
            routes: Self::default(),
            result: Ok(()),
        };
        for root in roots {
            walker.walk(root, true);
            let links = (fs::read_dir(root).into_iter().flatten())
                .map_while(Result::ok)
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            for link in links.take(MAX_LINKS) {
                walker.walk(&link.path(), false);
            }
        }
        for (old, _) in self.0.drain() {
            if !walker.routes.0.contains_key(&old) {
                // The kernel has already dropped the watch of a deleted inode.
                let _ = walker.watches.remove(old);
            }
        }
        *self = walker.routes;
        walker.result
    }

    /// Records `event` in `pending`. Returns true if a path may now lead to another inode, which
    /// needs a rebuild.
    pub fn deliver(
        &self,
        event: &Event<&OsStr>,
        pending: &mut PendingChanges,
        now: Instant,
    ) -> bool {
        let renamed = event.mask.intersects(RENAMED);
        let gone = (event.mask).intersects(EventMask::IGNORED | EventMask::UNMOUNT);
        let mut rerouted = false;
        for route in self.0.get(&event.wd).into_iter().flatten() {
            let (path, moved) = match (&route.role, event.name) {
                (InodeRole::Target, Some(name)) => {
                    rerouted |= renamed;
                    (route.path.join(name), false)
                }
                (InodeRole::Step(entry), Some(name)) if entry.ends_with(name) => {
                    (route.path.clone(), renamed)
                }
                (InodeRole::Target, None) => (route.path.clone(), gone),
                (InodeRole::Step(_), None) if gone => (route.path.clone(), true),
                (InodeRole::Step(_), _) => continue,
            };
            // A change of a folder's permissions may also make a path reachable or unreachable.
            rerouted |= moved || event.mask.contains(EventMask::ATTRIB | EventMask::ISDIR);
            if moved && route.is_root {
                pending.record_anything(now);
            }
            let entry = match &route.role {
                InodeRole::Step(entry) => entry,
                InodeRole::Target => &path,
            };
            if is_write(event.mask, entry) {
                pending.record_write(path, now);
            } else if renamed || event.mask.contains(EventMask::CLOSE_WRITE) {
                pending.record_close(path, now);
            } else {
                pending.record_change(path, now);
            }
        }
        rerouted
    }
}

/// Whether the event shows a writer at work on `entry`, so that a close will follow.
fn is_write(mask: EventMask, entry: &Path) -> bool {
    // Links and sockets are created without being opened. A new file that is not empty was either
    // linked into place or has a MODIFY on its way.
    let is_blank = |file: fs::Metadata| file.is_file() && file.len() == 0 && file.nlink() == 1;
    (mask.contains(EventMask::MODIFY) && !mask.contains(EventMask::ISDIR))
        || (mask == EventMask::CREATE && entry.symlink_metadata().is_ok_and(is_blank))
}

/// Adds the watches for one rebuild.
struct Walker {
    watches: Watches,
    routes: EventRoutes,
    result: io::Result<()>,
}

impl Walker {
    /// Watches every folder on the way to `path`, and then its target. Each folder is watched
    /// before its entry is looked up, so no change falls between the two.
    fn walk(&mut self, path: &Path, is_root: bool) {
        let route = |role| EventRoute {
            path: path.to_owned(),
            is_root,
            role,
        };
        let mut remaining = components_reversed(
            &std::path::absolute(Path::new(".").join(path)).unwrap_or_default(),
        );
        let mut here = PathBuf::new();
        let mut hops = 0;
        while let Some(name) = remaining.pop() {
            if name == ".." {
                here.pop();
                continue;
            }
            let next = here.join(&name);
            if name == "/" || name == "." {
                here = next;
                continue;
            }
            // A new file is written to before it can have a watch of its own, so its folder's watch
            // must report writes.
            let may_be_file = remaining.is_empty() && !next.is_dir();
            let mask = if may_be_file {
                CONTENT_EVENTS
            } else {
                NAME_EVENTS
            };
            let watched = self.add(&here, mask, route(InodeRole::Step(next.clone())));
            let found = next.symlink_metadata();
            match watched {
                // A folder that can be searched but not read cannot be watched. That is ignored,
                // since it only hides a rare rename in it.
                Err(error) if error.kind() == ErrorKind::PermissionDenied && found.is_ok() => {}
                Err(error) => self.result = Err(error),
                Ok(()) => {}
            }
            match found {
                Ok(entry) if !entry.is_symlink() => here = next,
                Ok(_) if hops < MAX_HOPS => {
                    hops += 1;
                    let Ok(target) = next.read_link() else { return };
                    remaining.extend(components_reversed(&target));
                }
                _ => return,
            }
        }
        // Only the file's own inode shows writes made through a bind mount or a hard link.
        let wanted = here.is_file() || (is_root && here.is_dir());
        if wanted && let Err(error) = self.add(&here, CONTENT_EVENTS, route(InodeRole::Target)) {
            self.result = Err(error);
        }
    }

    fn add(&mut self, inode: &Path, mask: WatchMask, route: EventRoute) -> io::Result<()> {
        match self.watches.add(inode, mask) {
            Ok(watch) => self.routes.0.entry(watch).or_default().push(route),
            // The inode has just been removed. The watch on its parent reports that.
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// The components of `path`, last first.
fn components_reversed(path: &Path) -> Vec<OsString> {
    path.iter().rev().map(OsStr::to_owned).collect()
}
