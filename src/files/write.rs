//! Replaces a file in one step, so that no reader sees a part of it.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use super::read::read_file;

/// As [`replace_file`], but does nothing if the file has `content` already, so that its watchers
/// are not woken.
pub fn update_file(path: &Path, content: &[u8]) -> io::Result<()> {
    if read_file(path, content.len()).is_ok_and(|present| present == content) {
        return Ok(());
    }
    replace_file(path, content)
}

/// Writes `content` to a temporary file and renames that to `path`, creating the folder if needed.
/// The temporary file ends in `.tmp` and has a random name, since two workers overlap in a rolling
/// update.
pub fn replace_file(path: &Path, content: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let temporary = path.with_extension(format!("{:08x}.tmp", fastrand::u32(..)));
    let replace = || {
        let mut file = File::create_new(&temporary)?;
        file.write_all(content)?;
        file.sync_data()?;
        fs::rename(&temporary, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&temporary)))
}
