//! Folders into which users and other programs drop files: `features.d` and `custom.d`.
//!
//! Such a file may be rewritten while it is read, or be invalid. So each keeps its last good
//! content until a complete new version has been read.

mod boot;
mod history;
mod listing;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use self::{boot::BOOT_GRACE, history::FileHistory};
use super::{Host, findings::Findings, last_good::lost};
use crate::worker::config::WorkerConfig;

pub use self::{
    boot::{Boot, BootGrace},
    history::REMOVAL_DELAY,
    listing::{KnownTexts, ListedFile, Listing, ListingError},
    watch::{FolderWatch, Writers},
};

/// The parsed content of a file, with one implementation for each kind of folder.
pub trait DropInFile: Sized + Send + Sync + 'static {
    /// The source that reads them.
    const SOURCE: &str;
    /// The largest file.
    const MAX_BYTES: usize;
    /// Whether files one level down count.
    const HAS_SUBFOLDERS: bool;

    /// The folders of such files, in the order in which they apply.
    fn folders(host: &Host) -> Vec<FolderLocation>;

    fn is_on(config: &WorkerConfig) -> bool;

    /// The error says what is wrong with the file as a whole.
    fn parse(path: &Path, text: &str) -> Result<Self, String>;

    /// The error says why `new` may not replace `old`, though it would do as a file's first text.
    fn check_edit(_new: &ParsedFile<Self>, _old: &ParsedFile<Self>) -> Result<(), String> {
        Ok(())
    }

    /// Whether `self` has every key that `older` has, so that it can replace `older` without a
    /// delay.
    fn covers(&self, older: &Self) -> bool;

    /// Merges `files`, of which later ones win. `unknown` is set if some file could not be read,
    /// and says why.
    fn findings(files: &[Arc<ParsedFile<Self>>], unknown: Option<&str>) -> Findings;
}

/// Where a drop-in folder is.
pub struct FolderLocation {
    /// Names the folder's state files. Findings are merged in the order of these names.
    pub name: &'static str,
    pub path: PathBuf,
}

/// A file's text, and what it says.
pub struct ParsedFile<T> {
    pub text: Arc<str>,
    pub content: T,
}

impl<T: DropInFile> ParsedFile<T> {
    fn new(path: &Path, text: Arc<str>) -> Result<Arc<Self>, String> {
        let content = T::parse(path, &text)?;
        Ok(Arc::new(Self { text, content }))
    }
}

/// The texts of each file that count, oldest first: the form in which a folder is saved.
pub type SavedTexts = BTreeMap<String, Vec<Arc<str>>>;

/// What a folder's files last gave.
pub struct DropInFolder<T> {
    path: PathBuf,
    files: BTreeMap<PathBuf, FileHistory<T>>,
    projected: bool,
    grace: BootGrace,
    grace_ends: Instant,
    /// The files that have had a writer since the first listing, and have no saved text. They may
    /// have given labels to whatever ran before this worker. `None` until that listing.
    never_read: Option<BTreeSet<PathBuf>>,
}

impl<T: DropInFile> DropInFolder<T> {
    pub fn new(path: PathBuf, saved: SavedTexts, now: Instant) -> Self {
        let mut files = BTreeMap::<PathBuf, FileHistory<T>>::new();
        for (name, texts) in saved {
            let file = path.join(&name);
            let history = files.entry(name.into()).or_default();
            for parsed in texts
                .into_iter()
                .flat_map(|text| ParsedFile::new(&file, text))
            {
                history.replace(Some(parsed), now);
            }
        }
        Self {
            path,
            files,
            projected: false,
            grace: BootGrace::default(),
            grace_ends: now,
            never_read: None,
        }
    }

    /// Continues the grace period that an earlier run saved, or starts one if `boot` is a new boot.
    pub fn resume_grace(&mut self, saved: BootGrace, boot: Boot, now: Instant) {
        let (grace, left) = saved.resume(boot, &self.saved());
        (self.grace, self.grace_ends) = (grace, now + left);
    }

    /// What to save for [`Self::resume_grace`]: nothing for a folder that has no files.
    pub fn saved_grace(&self) -> BootGrace {
        if self.files.is_empty() {
            return BootGrace::default();
        }
        self.grace.clone()
    }

    /// Drops all that the files gave.
    pub fn forget(&mut self) {
        self.files.clear();
        self.grace.awaited.clear();
    }

    pub fn saved(&self) -> SavedTexts {
        let texts = |history: &FileHistory<T>| history.all().map(|p| Arc::clone(&p.text)).collect();
        let files = self.files.iter();
        files
            .map(|(name, history)| (name.to_string_lossy().into_owned(), texts(history)))
            .collect()
    }

    pub fn known(&self) -> KnownTexts<T> {
        let files = self.files.iter();
        files
            .filter_map(|(name, history)| Some((name.clone(), Arc::clone(history.current()?))))
            .collect()
    }

    /// Applies a listing, and returns what the folder gives now. `state` is where this is saved.
    pub fn update(
        &mut self,
        listing: Result<Listing<T>, ListingError>,
        state: &Path,
        now: Instant,
    ) -> Findings {
        let mut problems = FolderProblems::default();
        if now >= self.grace_ends {
            self.grace.awaited.clear();
        }
        match listing {
            Ok(mut listing) => {
                self.projected = listing.projected;
                self.keep_awaited(&mut listing.entries, &mut problems);
                self.track_never_read(&listing.entries, &mut problems);
                self.apply_entries(listing.entries, now, &mut problems);
            }
            Err(ListingError::NotFound) if self.files.is_empty() => {}
            Err(ListingError::NotFound) => {
                let reason = format!("{} has gone", self.path.display());
                self.keep_all(&lost(&reason, state), &mut problems);
            }
            Err(ListingError::Failed(reason)) => self.keep_all(&reason, &mut problems),
        }
        self.files.retain(|_, history| {
            history.expire(now);
            history.all().next().is_some()
        });

        // NFD takes a ConfigMap mount's inner folder for a subfolder, and so runs its files twice.
        // That gives labels to rules that refer to later ones.
        let twice = self.projected && T::HAS_SUBFOLDERS;
        let first_run = self
            .files
            .iter()
            .filter(|(name, _)| twice && name.iter().count() == 1);
        let files = first_run
            .chain(&self.files)
            .flat_map(|(_, history)| history.effective());
        let files: Vec<_> = files.cloned().collect();
        let mut findings = T::findings(&files, problems.unknown.as_deref());
        findings.warnings.append(&mut problems.warnings);
        let expires = self.files.values().filter_map(FileHistory::due).min();
        findings.provisional = problems.unsettled || expires.is_some();
        let expires = expires.map(|at| at.saturating_duration_since(now));
        let changes = [findings.valid_for, expires, self.grace_left(now)];
        findings.valid_for = changes.into_iter().flatten().min();
        findings
    }

    fn grace_left(&self, now: Instant) -> Option<Duration> {
        (!self.grace.awaited.is_empty()).then(|| self.grace_ends.saturating_duration_since(now))
    }

    /// Lists each file from an earlier boot that is missing or empty as if it had its saved text.
    fn keep_awaited(
        &mut self,
        entries: &mut BTreeMap<PathBuf, ListedFile<T>>,
        problems: &mut FolderProblems,
    ) {
        let is_blank = |parsed: &ParsedFile<T>| parsed.text.trim().is_empty();
        self.grace.awaited.retain(|name| {
            let history = self.files.get(Path::new(name));
            let Some(saved) = history
                .and_then(FileHistory::last_complete)
                .filter(|it| !is_blank(it))
            else {
                return false;
            };
            match entries.get(Path::new(name)) {
                Some(ListedFile::Good(parsed)) if !is_blank(parsed) => return false,
                Some(ListedFile::Good(_)) | None => {}
                Some(_) => return true,
            }
            entries.insert(name.into(), ListedFile::Good(Arc::clone(saved)));
            problems.warnings.push(format!(
                "{} keeps what it gave before the machine booted: it is missing or empty, and its \
                 writer gets {} minutes to write it again",
                self.path.join(name).display(),
                BOOT_GRACE.as_secs() / 60
            ));
            true
        });
    }

    fn track_never_read(
        &mut self,
        entries: &BTreeMap<PathBuf, ListedFile<T>>,
        problems: &mut FolderProblems,
    ) {
        let never_read = self.never_read.get_or_insert_with(|| {
            let unsaved = entries
                .keys()
                .filter(|&name| !self.files.contains_key(name));
            unsaved.cloned().collect()
        });
        never_read.retain(|name| matches!(entries.get(name), Some(ListedFile::Unsettled { .. })));
        if let Some(name) = never_read.first() {
            let reason = format!("{} is being written", self.path.join(name).display());
            problems.incomplete(T::SOURCE, reason);
        }
    }

    /// Keeps what every file last gave, because the folder cannot be listed.
    fn keep_all(&mut self, reason: &str, problems: &mut FolderProblems) {
        self.files
            .values_mut()
            .for_each(FileHistory::restore_last_good);
        let source = T::SOURCE;
        problems.warnings.push(if self.files.is_empty() {
            problems.unknown = Some(reason.to_owned());
            format!("source {source} is unknown: {reason}")
        } else {
            format!("source {source} keeps what its files last gave: {reason}")
        });
    }

    fn apply_entries(
        &mut self,
        entries: BTreeMap<PathBuf, ListedFile<T>>,
        now: Instant,
        problems: &mut FolderProblems,
    ) {
        self.track_deletions(&entries, now);
        for (name, entry) in entries {
            let path = self.path.join(&name);
            let path = path.display();
            let (reason, unknown) = match entry {
                ListedFile::Good(parsed) => {
                    let history = self.files.entry(name.clone()).or_default();
                    let old = history.last_complete();
                    let Some(Err(reason)) = old.map(|old| T::check_edit(&parsed, old)) else {
                        history.replace(Some(parsed), now);
                        continue;
                    };
                    (reason, false)
                }
                ListedFile::Unsettled { open } => {
                    if open {
                        self.files
                            .entry(name)
                            .and_modify(FileHistory::mark_being_written);
                    }
                    problems.unsettled = true;
                    continue;
                }
                ListedFile::NotAFile if !self.files.contains_key(&name) => continue,
                ListedFile::NotAFile => ("it is not a regular file".into(), false),
                ListedFile::Refused(reason) => (reason, false),
                ListedFile::Unreadable(reason) => (reason, true),
            };
            if let Some(history) = self.files.get_mut(&name) {
                history.restore_last_good();
            }
            let warning = if self.files.keys().any(|file| file.starts_with(&name)) {
                format!("{path} keeps what it last gave: {reason}")
            } else if unknown {
                problems.incomplete(T::SOURCE, format!("cannot read {path}: {reason}"));
                continue;
            } else {
                format!("{path} is skipped: {reason}")
            };
            problems.warnings.push(warning);
        }
    }

    fn track_deletions(&mut self, entries: &BTreeMap<PathBuf, ListedFile<T>>, now: Instant) {
        let known = self.known();
        let is_new = |name, text: &str| known.get(name).is_none_or(|known| *known.text != *text);
        let fresh: Vec<&str> = entries
            .iter()
            .filter_map(|(name, entry)| match entry {
                ListedFile::Good(parsed) if is_new(name, &parsed.text) => Some(&*parsed.text),
                _ => None,
            })
            .collect();
        self.files.retain(|name, history| {
            let folder = name.parent().and_then(|folder| entries.get(folder));
            if entries.contains_key(name) || matches!(folder, Some(ListedFile::Unreadable(_))) {
                return true;
            }
            // If a temporary file was renamed into place, drop its history at once. Otherwise its
            // text would override the next edit of the real file.
            let renamed = history.current().is_some_and(|p| fresh.contains(&&*p.text));
            history.replace(None, now);
            !renamed
        });
    }
}

#[derive(Default)]
struct FolderProblems {
    warnings: Vec<String>,
    /// Why a file that never gave anything cannot be read.
    unknown: Option<String>,
    unsettled: bool,
}

impl FolderProblems {
    fn incomplete(&mut self, source: &str, reason: String) {
        let warning = format!("source {source} is incomplete: {reason}");
        self.warnings.push(warning);
        self.unknown.get_or_insert(reason);
    }
}
