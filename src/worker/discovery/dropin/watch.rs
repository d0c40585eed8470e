//! Watches a drop-in folder, and knows which of its files are being written.

use std::path::PathBuf;

use super::listing::{ListedFile, Listing};
use crate::files::watch::{FileWatch, FileWriter};

pub type Writers = Vec<(PathBuf, FileWriter)>;

/// Watches a folder and its subfolders.
pub struct FolderWatch {
    folder: PathBuf,
    subfolders: Vec<PathBuf>,
    pub watch: FileWatch,
    /// Whether `watch` has been told of the writers that came before it.
    pub knows_writers: bool,
}

impl FolderWatch {
    pub fn new(folder: PathBuf, subfolders: Vec<PathBuf>) -> Self {
        let below = subfolders.iter().map(|name| folder.join(name));
        Self {
            watch: FileWatch::new(below.chain([folder.clone()])),
            folder,
            subfolders,
            knows_writers: false,
        }
    }

    pub fn add_writers(&mut self, writers: Writers) {
        for (path, writer) in writers {
            self.watch.add_writer(path, &writer);
        }
        self.knows_writers = true;
    }

    /// Watches `subfolders` from now on. Returns true if they differ from those before, in which
    /// case a change may have been missed.
    pub fn set_subfolders(&mut self, subfolders: &[PathBuf]) -> bool {
        let differ = self.subfolders != subfolders;
        if differ {
            *self = Self::new(self.folder.clone(), subfolders.to_vec());
        }
        differ
    }

    pub fn mark_unsettled<T>(&self, listing: &mut Listing<T>) {
        for (name, entry) in &mut listing.entries {
            let path = self.folder.join(name);
            if !listing.subfolders.contains(name) && self.watch.is_unsettled(&path) {
                let open = self.watch.is_being_written(&path);
                *entry = ListedFile::Unsettled { open };
            }
        }
    }
}
