//! A folder that is `/` to someone else: the host, or a driver's container.

use std::path::{Path, PathBuf};

use super::dir::Dir;

/// It takes absolute paths, as its owner writes them, and follows links within itself. The kernel
/// would take `/host/var/run`, a link to `/run`, to this container's own `/run`.
///
/// What cannot be read counts as not there.
#[derive(Clone, Debug)]
pub struct Root(pub PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("{} is not a folder; set --host-root to where the machine's / is mounted", .0.display())]
pub struct HostRootError(PathBuf);

/// A root that is missing would read as a machine that has nothing, so it is an error.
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

    /// Where this process finds `path`, or would make it.
    pub fn locate(&self, path: &str) -> PathBuf {
        let (mut there, mut missing) = (Path::new(path), Vec::new());
        loop {
            let found = self
                .enter(&there.to_string_lossy())
                .map(|found| found.path());
            match (found, there.parent().zip(there.file_name())) {
                (None, Some((parent, name))) => {
                    missing.push(name);
                    there = parent;
                }
                (found, _) => {
                    let mut located = found.unwrap_or_else(|| self.0.clone());
                    located.extend(missing.iter().rev());
                    return located;
                }
            }
        }
    }

    /// `path` without links.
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

    pub fn text(&self, file: &str) -> String {
        let text = Dir::root(&self.0).text(file.trim_start_matches('/'));
        text.unwrap_or_default()
    }
}
