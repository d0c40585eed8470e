//! Looks up paths below the root folder of the host, or of a driver's container.

use std::path::{Path, PathBuf};

use super::dir::Dir;

/// A folder that stands for `/`. Its methods take absolute paths as the host or the container would
/// write them, and resolve links inside the folder. The kernel would instead resolve
/// `/host/var/run`, a link to `/run`, to this container's own `/run`.
///
/// What cannot be read counts as not there.
#[derive(Clone, Debug)]
pub struct Root(pub PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("{} is not a folder; set --host-root to where the machine's / is mounted", .0.display())]
pub struct HostRootError(PathBuf);

/// Checks that `--host-root` is a folder. A missing one would look like a machine with no hardware.
pub fn check_host_root(path: &Path) -> Result<(), HostRootError> {
    path.is_dir()
        .then_some(())
        .ok_or_else(|| HostRootError(path.to_owned()))
}

impl Root {
    fn enter(&self, path: &str) -> Option<Dir<'_>> {
        Dir::root(&self.0).enter(path.trim_start_matches('/')).ok()
    }

    pub fn has(&self, path: &str) -> bool {
        self.enter(path).is_some()
    }

    /// Returns where this process finds `path`, or would create it.
    pub fn locate(&self, path: &str) -> PathBuf {
        let (mut ancestor, mut missing) = (Path::new(path), Vec::new());
        loop {
            let found = self
                .enter(&ancestor.to_string_lossy())
                .map(|found| found.path());
            match (found, ancestor.parent().zip(ancestor.file_name())) {
                (None, Some((parent, name))) => {
                    missing.push(name);
                    ancestor = parent;
                }
                (found, _) => {
                    let mut located = found.unwrap_or_else(|| self.0.clone());
                    located.extend(missing.iter().rev());
                    return located;
                }
            }
        }
    }

    /// Returns `path` with its links resolved, still relative to this root.
    pub fn resolve(&self, path: &str) -> Option<String> {
        let mut real = self.enter(path)?.path();
        // Under the real root, `Dir` does not resolve links itself.
        if self.0 == Path::new("/") {
            real = real.canonicalize().ok()?;
        }
        Some(format!("/{}", real.strip_prefix(&self.0).ok()?.to_str()?))
    }

    /// The names in `folder`, in order.
    pub fn names(&self, folder: &str) -> Vec<String> {
        let names = self.enter(folder).and_then(|folder| folder.names().ok());
        names.unwrap_or_default()
    }

    /// Reads the text of `file`, and trims it. It is empty if the file cannot be read.
    pub fn text(&self, file: &str) -> String {
        let text = Dir::root(&self.0).text(file.trim_start_matches('/'));
        text.unwrap_or_default()
    }
}
