//! Reads a drop-in folder once.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{DropInFile, ParsedFile};
use crate::{files::dir::ReadError, files::read::read_file};

/// The most files in one drop-in folder, subfolders included.
pub const MAX_FILES: usize = 1000;
/// The most bytes in all of them.
pub const MAX_FOLDER_BYTES: usize = 8 << 20;

pub struct Listing<T> {
    /// By path below the folder, which is the order in which they apply.
    pub entries: BTreeMap<PathBuf, ListedFile<T>>,
    pub subfolders: Vec<PathBuf>,
    /// Whether the folder is a ConfigMap mount.
    pub projected: bool,
}

pub enum ListedFile<T> {
    Good(Arc<ParsedFile<T>>),
    /// A writer has it open or has just changed it, so what was read may be incomplete.
    Unsettled {
        open: bool,
    },
    /// It cannot be read, for this reason, so its content is unknown.
    Unreadable(String),
    /// It is too large or malformed.
    Refused(String),
    /// A folder, a pipe or the like.
    NotAFile,
}

/// Why there is no listing.
pub enum ListingError {
    NotFound,
    Failed(String),
}

/// The newest text of each file, so that one that has not changed is not parsed again.
pub type KnownTexts<T> = BTreeMap<PathBuf, Arc<ParsedFile<T>>>;

impl<T: DropInFile> Listing<T> {
    pub fn read(folder: &Path, known: &KnownTexts<T>) -> Result<Self, ListingError> {
        let failed = |cause| ListingError::Failed(ReadError::new(folder, cause).to_string());
        let too_much = |what| failed(io::Error::other(format!("it holds more than {what}")));
        let mut listing = Self {
            entries: BTreeMap::new(),
            subfolders: Vec::new(),
            projected: folder.join("..data").is_symlink(),
        };
        let mut files = Vec::new();
        match listing.find(folder, Path::new(""), &mut files) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(ListingError::NotFound);
            }
            found => found.map_err(failed)?,
        }
        if files.len() > MAX_FILES {
            return Err(too_much(format!("{MAX_FILES} files")));
        }
        let mut bytes = 0;
        for name in files {
            let Some(entry) = read_entry(&folder.join(&name), known.get(&name)) else {
                continue;
            };
            if let ListedFile::Good(parsed) = &entry {
                bytes += parsed.text.len();
            }
            if bytes > MAX_FOLDER_BYTES {
                return Err(too_much(format!("{MAX_FOLDER_BYTES} bytes")));
            }
            listing.entries.insert(name, entry);
        }
        listing.subfolders.sort_unstable();
        Ok(listing)
    }

    fn find(&mut self, folder: &Path, below: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
        let may_descend = T::HAS_SUBFOLDERS && below.as_os_str().is_empty();
        for entry in fs::read_dir(folder.join(below))? {
            let entry = entry?;
            let file_name = entry.file_name();
            let starts_with = |dots| file_name.as_encoded_bytes().starts_with(dots);
            let name = below.join(&file_name);
            // Names with two dots are the inner workings of a ConfigMap mount.
            if may_descend && !starts_with(b"..") && entry.file_type().is_ok_and(|t| t.is_dir()) {
                match self.find(folder, &name, files) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => {
                        let entry = ListedFile::Unreadable(error.to_string());
                        self.entries.insert(name.clone(), entry);
                    }
                    _ => {}
                }
                // A file that has turned into a folder is not a file that was deleted.
                self.entries
                    .entry(name.clone())
                    .or_insert(ListedFile::NotAFile);
                self.subfolders.push(name);
            } else if !starts_with(b".") && files.len() <= MAX_FILES {
                files.push(name);
            }
        }
        Ok(())
    }
}

/// `None` if the file has gone since it was listed.
fn read_entry<T: DropInFile>(
    path: &Path,
    known: Option<&Arc<ParsedFile<T>>>,
) -> Option<ListedFile<T>> {
    let bytes = match fs::metadata(path) {
        Ok(metadata) if !metadata.is_file() => return Some(ListedFile::NotAFile),
        metadata => metadata.and_then(|_| read_file(path, T::MAX_BYTES)),
    };
    let bytes = match bytes {
        Ok(bytes) => bytes,
        Err(error) => {
            return match error.kind() {
                io::ErrorKind::NotFound => path
                    .is_symlink()
                    .then(|| ListedFile::Unreadable("it is a link to nothing".into())),
                io::ErrorKind::FileTooLarge => Some(ListedFile::Refused(format!("it is {error}"))),
                _ => Some(ListedFile::Unreadable(error.to_string())),
            };
        }
    };
    let text = String::from_utf8_lossy(&bytes);
    Some(match known.filter(|known| *known.text == *text) {
        Some(known) => ListedFile::Good(Arc::clone(known)),
        None => {
            ParsedFile::new(path, text.into()).map_or_else(ListedFile::Refused, ListedFile::Good)
        }
    })
}
