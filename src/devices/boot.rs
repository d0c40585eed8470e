//! Which boot of the machine this is, since most faults end with one.

use std::path::Path;

use crate::files::dir::Dir;

/// Reads the boot ID. If the host's `/proc` is not mounted, it reads the container's, which has the
/// same ID.
pub fn boot_id(host_root: &Path) -> Option<String> {
    let read = |root| Dir::root(root).text("proc/sys/kernel/random/boot_id").ok();
    (read(host_root).or_else(|| read(Path::new("/")))).filter(|id| !id.is_empty())
}
