//! Reads a host's files from below a root, as if that were `/`.

use std::{
    ffi::OsString,
    fs::{self, File},
    io,
    path::{Component, Path, PathBuf},
};

use rustix::io::Errno;

use super::read::{open_file, read_file};

/// The largest host file, in bytes. A kernel config, the largest in practice, has 300 kB.
pub const MAX_FILE_BYTES: usize = 4 << 20;
/// Symbolic links followed in one path: Linux's own limit.
const MAX_LINKS: usize = 40;

/// A file or folder that could not be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", path.display())]
pub struct ReadError {
    pub path: PathBuf,
    pub cause: io::Error,
}

impl ReadError {
    pub fn new(path: impl Into<PathBuf>, cause: impl Into<io::Error>) -> Self {
        Self {
            path: path.into(),
            cause: cause.into(),
        }
    }

    /// Whether the file is not there. sysfs returns `ENODEV` for a file that is removed while it is
    /// open.
    pub fn is_not_found(&self) -> bool {
        self.cause.kind() == io::ErrorKind::NotFound
            || Errno::from_io_error(&self.cause) == Some(Errno::NODEV)
    }
}

/// Turns "not found" into `None`, and keeps every other error.
pub fn optional<T>(result: Result<T, ReadError>) -> Result<Option<T>, ReadError> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        result => result.map(Some),
    }
}

/// A folder of the host. Absolute links and `..` that are met below it stay inside the root.
#[derive(Clone, Debug)]
pub struct Dir<'a> {
    root: &'a Path,
    /// The path relative to `root`, with links resolved. If `root` is `/`, the kernel resolves them
    /// instead.
    real: PathBuf,
    /// The path as the caller gave it, for messages.
    shown: PathBuf,
}

impl<'a> Dir<'a> {
    pub fn root(root: &'a Path) -> Self {
        Self {
            root,
            real: PathBuf::new(),
            shown: root.to_owned(),
        }
    }

    /// The path at which this process finds the folder.
    pub fn path(&self) -> PathBuf {
        self.root.join(&self.real)
    }

    /// The path of `name` in this folder, for messages.
    pub fn show(&self, name: &str) -> PathBuf {
        self.shown.join(name)
    }

    /// Descends to `name`, which must exist. It may have several components, and may be a file.
    pub fn enter(&self, name: &str) -> Result<Self, ReadError> {
        let real = self.with_resolved(name, |real| {
            fs::metadata(self.root.join(&real)).map(|_| real)
        })?;
        Ok(Self {
            root: self.root,
            real,
            shown: self.show(name),
        })
    }

    pub fn has(&self, name: &str) -> Result<bool, ReadError> {
        Ok(optional(self.enter(name))?.is_some())
    }

    pub fn is_folder(&self) -> bool {
        self.path().is_dir()
    }

    /// The names of the entries, in order.
    pub fn names(&self) -> Result<Vec<String>, ReadError> {
        let list = || -> io::Result<Vec<String>> {
            fs::read_dir(self.path())?
                .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
                .collect()
        };
        let mut names = list().map_err(|cause| ReadError::new(&self.shown, cause))?;
        names.sort_unstable();
        Ok(names)
    }

    /// The entries that are folders or lead to one, in name order. One that is unplugged meanwhile
    /// is left out.
    pub fn folders(&self) -> Result<Vec<(String, Self)>, ReadError> {
        let mut folders = Vec::new();
        for name in self.names()? {
            if let Some(folder) = optional(self.enter(&name))?.filter(Self::is_folder) {
                folders.push((name, folder));
            }
        }
        Ok(folders)
    }

    pub fn open(&self, name: &str) -> Result<File, ReadError> {
        self.with_resolved(name, |real| open_file(&self.root.join(real)))
    }

    /// Reads the text of the file `name`, and trims it.
    pub fn text(&self, name: &str) -> Result<String, ReadError> {
        let bytes = self.with_resolved(name, |real| {
            read_file(&self.root.join(real), MAX_FILE_BYTES)
        })?;
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// Runs `action` on the resolved path of `name`, and adds the path to its error.
    fn with_resolved<T>(
        &self,
        name: &str,
        action: impl FnOnce(PathBuf) -> io::Result<T>,
    ) -> Result<T, ReadError> {
        self.resolve(Path::new(name))
            .and_then(action)
            .map_err(|cause| ReadError::new(self.show(name), cause))
    }

    /// Resolves the links in `name` without leaving the root. `openat2` would do this, but kernels
    /// before 5.6 and older seccomp profiles lack it.
    fn resolve(&self, name: &Path) -> io::Result<PathBuf> {
        if self.root == Path::new("/") {
            return Ok(self.real.join(name));
        }
        let mut real = self.real.clone();
        let mut remaining: Vec<OsString> = components_reversed(name).collect();
        let mut links = 0;
        while let Some(component) = remaining.pop() {
            if component == ".." {
                real.pop();
                continue;
            }
            real.push(component);
            let target = match fs::read_link(self.root.join(&real)) {
                Ok(target) => target,
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => continue,
                Err(error) => return Err(error),
            };
            links += 1;
            if links > MAX_LINKS {
                return Err(Errno::LOOP.into());
            }
            real.pop();
            if target.is_absolute() {
                real.clear();
            }
            remaining.extend(components_reversed(&target));
        }
        Ok(real)
    }
}

fn components_reversed(path: &Path) -> impl Iterator<Item = OsString> {
    path.components()
        .rev()
        .filter(|component| matches!(component, Component::Normal(_) | Component::ParentDir))
        .map(|component| component.as_os_str().to_owned())
}
