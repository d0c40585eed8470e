//! Gives the programs that write a folder's files time to write them again after a boot.

use std::{collections::BTreeSet, path::Path, time::Duration};

use serde::{Deserialize, Serialize};

use super::SavedTexts;
use crate::files::dir::Dir;

/// How long a file from an earlier boot may be missing or empty. It counts from the worker's first
/// start in a boot, since many such programs are pods that start when the worker does.
pub const BOOT_GRACE: Duration = Duration::from_mins(5);

/// The machine's current boot. What cannot be read is `None`.
#[derive(Default)]
pub struct Boot {
    pub id: Option<String>,
    uptime: Option<Duration>,
}

impl Boot {
    /// Blocks.
    pub fn read(host_root: &Path) -> Self {
        let read = |path| Dir::root(host_root).text(path).ok();
        let seconds = |text: String| text.split(['.', ' ']).next()?.parse().ok();
        Self {
            id: read("proc/sys/kernel/random/boot_id").filter(|id| !id.is_empty()),
            uptime: read("proc/uptime")
                .and_then(seconds)
                .map(Duration::from_secs),
        }
    }
}

/// Which boot a folder's saved texts belong to, and which files have not been written in it yet.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct BootGrace {
    boot_id: Option<String>,
    /// The files that keep their saved text while they are missing or empty.
    pub awaited: BTreeSet<String>,
    /// When that ends, in seconds since the boot.
    until_uptime: u64,
}

impl BootGrace {
    /// For a worker that starts in `boot` and finds `self` and `saved` on disk: the grace that
    /// applies, and how much of it is left.
    pub fn resume(mut self, boot: Boot, saved: &SavedTexts) -> (Self, Duration) {
        let is_new_boot = match (&self.boot_id, &boot.id) {
            (Some(earlier), Some(current)) => earlier != current,
            _ => boot.uptime.is_some_and(|uptime| uptime < BOOT_GRACE),
        };
        let uptime = boot.uptime.unwrap_or_default();
        if is_new_boot {
            self.awaited = saved.keys().cloned().collect();
            self.until_uptime = uptime.saturating_add(BOOT_GRACE).as_secs();
        }
        self.boot_id = boot.id.or(self.boot_id);
        let left = Duration::from_secs(self.until_uptime).saturating_sub(uptime);
        (self, left.min(BOOT_GRACE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Starts a worker that has saved one file. Returns for how many seconds it awaits that file.
    fn start(grace: &mut BootGrace, id: Option<&str>, uptime: Option<u64>) -> u64 {
        let boot = Boot {
            id: id.map(str::to_owned),
            uptime: uptime.map(Duration::from_secs),
        };
        let left;
        (*grace, left) = grace
            .clone()
            .resume(boot, &[("f".into(), Vec::new())].into());
        left.as_secs() * u64::from(grace.awaited.contains("f"))
    }

    #[test]
    fn the_grace_counts_from_the_first_start_in_a_boot_and_no_restart_prolongs_it() {
        let mut grace = BootGrace::default();
        assert_eq!(start(&mut grace, Some("a"), Some(9000)), 0);
        assert_eq!(start(&mut grace, Some("b"), Some(600)), 300);
        assert_eq!(start(&mut grace, Some("b"), Some(700)), 200);
        assert_eq!(start(&mut grace, Some("b"), Some(900)), 0);
        assert_eq!(start(&mut grace, Some("c"), Some(u64::MAX)), 0);
    }

    #[test]
    fn without_a_saved_boot_id_the_uptime_tells_a_boot() {
        for (uptime, left) in [(Some(299), 300), (Some(300), 0), (None, 0)] {
            assert_eq!(start(&mut BootGrace::default(), Some("a"), uptime), left);
        }
    }
}
