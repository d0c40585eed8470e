//! The texts of one file that count at the moment. Pure: time is an argument.
//!
//! A text that is replaced or deleted still applies for a while, with the newer texts on top of it.
//! So an added or changed line takes effect at once, and a removed line only if it stays away.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{DropInFile, ParsedFile};

/// How long something must be missing from a file to count as removed.
pub const REMOVAL_DELAY: Duration = Duration::from_millis(1500);
/// The longest that a removal is delayed while its file keeps growing or stays open.
pub const MAX_REMOVAL_DELAY: Duration = Duration::from_secs(30);
/// The most replaced texts that are kept for one file. The watch reports fewer changes than this
/// within [`REMOVAL_DELAY`].
const MAX_REPLACED: usize = 64;

pub struct FileHistory<T> {
    /// Oldest first.
    replaced: Vec<Replaced<T>>,
    current: Option<Arc<ParsedFile<T>>>,
    /// A writer has the file, so nothing is known to be missing from it yet.
    is_being_written: bool,
}

struct Replaced<T> {
    parsed: Arc<ParsedFile<T>>,
    since: Instant,
    until: Instant,
}

impl<T> Default for FileHistory<T> {
    fn default() -> Self {
        Self {
            replaced: Vec::new(),
            current: None,
            is_being_written: false,
        }
    }
}

impl<T: DropInFile> FileHistory<T> {
    /// The file has this text now, or is gone.
    pub fn replace(&mut self, new: Option<Arc<ParsedFile<T>>>, now: Instant) {
        if std::mem::take(&mut self.is_being_written) {
            self.prolong(now);
        }
        let text =
            |parsed: &Option<Arc<ParsedFile<T>>>| parsed.as_ref().map(|p| Arc::clone(&p.text));
        match (text(&self.current), text(&new)) {
            (old, new) if old == new => return,
            (Some(old), Some(new)) if new.starts_with(&*old) => self.prolong(now),
            _ => {}
        }
        if let Some(parsed) = std::mem::replace(&mut self.current, new) {
            if self.replaced.len() == MAX_REPLACED {
                self.replaced.remove(0);
            }
            self.replaced.push(Replaced {
                parsed,
                since: now,
                until: now + REMOVAL_DELAY,
            });
        }
        if let Some(new) = &self.current {
            self.replaced.retain(|Replaced { parsed: old, .. }| {
                let covered = new.text == old.text || new.content.covers(&old.content);
                !covered || is_cut_short(&new.text, &old.text)
            });
        }
    }

    /// A writer has the file open.
    pub fn mark_being_written(&mut self) {
        self.is_being_written = true;
    }

    /// Called when the file is broken. The last complete text becomes the current one again.
    pub fn restore_last_good(&mut self) {
        if let Some(whole) = self.last_complete().cloned() {
            self.replaced
                .retain(|replaced| !Arc::ptr_eq(&replaced.parsed, &whole));
            self.current = Some(whole);
        }
        self.is_being_written = false;
    }

    fn prolong(&mut self, now: Instant) {
        for replaced in &mut self.replaced {
            replaced.until = (now + REMOVAL_DELAY).min(replaced.since + MAX_REMOVAL_DELAY);
        }
    }

    /// Drops the replaced texts whose removal delay is over.
    pub fn expire(&mut self, now: Instant) {
        if self.is_being_written {
            self.prolong(now);
        }
        self.replaced.retain(|replaced| now < replaced.until);
    }

    /// When to call [`Self::expire`].
    pub fn due(&self) -> Option<Instant> {
        self.replaced.iter().map(|replaced| replaced.until).min()
    }

    pub fn current(&self) -> Option<&Arc<ParsedFile<T>>> {
        self.current.as_ref()
    }

    /// The newest text that is not just the start of an earlier one.
    pub fn last_complete(&self) -> Option<&Arc<ParsedFile<T>>> {
        self.effective().last()
    }

    /// Every text that is kept, oldest first.
    pub fn all(&self) -> impl Iterator<Item = &Arc<ParsedFile<T>>> {
        let replaced = self.replaced.iter().map(|replaced| &replaced.parsed);
        replaced.chain(&self.current)
    }

    /// The texts to apply, oldest first. One that is only the start of an earlier one is being
    /// written in pieces: it may end in half a value, or lack a line that overrides another.
    pub fn effective(&self) -> impl Iterator<Item = &Arc<ParsedFile<T>>> {
        self.all().enumerate().filter_map(|(index, parsed)| {
            let mut earlier = self.all().take(index);
            let partial = earlier.any(|earlier| is_cut_short(&parsed.text, &earlier.text));
            (!partial).then_some(parsed)
        })
    }
}

/// Whether `new` is `old` with its end missing, including at least one line break. So a change from
/// `a=10` to `a=1` counts as an edit, if the writer does not end its lines.
fn is_cut_short(new: &str, old: &str) -> bool {
    old.strip_prefix(new)
        .is_some_and(|rest| rest.contains('\n'))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::worker::discovery::local::FeatureFile;

    /// The texts in effect at `then`, after each step's text was seen at its time, in milliseconds.
    fn after(steps: &[(u64, &str)], then: u64) -> Vec<String> {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut history = FileHistory::<FeatureFile>::default();
        for &(millis, text) in steps {
            history.replace(
                ParsedFile::new(Path::new("f"), text.into()).ok(),
                at(millis),
            );
            history.expire(at(millis));
        }
        history.expire(at(then));
        history.effective().map(|it| it.text.to_string()).collect()
    }

    #[test]
    fn each_removal_has_its_own_wait() {
        let steps = [(0, "a\nb\n"), (0, "a\n"), (1400, "")];
        assert_eq!(after(&steps, 1499), ["a\nb\n"]);
        assert_eq!(after(&steps, 1500), ["a\n"]);
        assert_eq!(after(&steps, 2900), [""]);
    }

    #[test]
    fn an_edit_that_removes_nothing_leaves_nothing_behind() {
        assert_eq!(after(&[(0, "a=10"), (0, "a=1")], 0), ["a=1"]);
        assert_eq!(after(&[(0, "a\n"), (0, ""), (9, "b\na\n")], 9), ["b\na\n"]);
    }

    #[test]
    fn a_file_that_keeps_growing_puts_removals_off_but_not_for_good() {
        let texts: Vec<String> = (0..40).map(|lines| "a\n".repeat(lines)).collect();
        let growth = (0..).step_by(1000).zip(texts.iter().map(String::as_str));
        let steps: Vec<_> = [(0, "z\n")].into_iter().chain(growth).collect();
        assert_eq!(after(&steps[..11], 10_000)[0], "z\n");
        assert_eq!(after(&steps, 39_000).len(), 1);
    }
}
