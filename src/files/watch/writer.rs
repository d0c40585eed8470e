//! Finds a writer that opened a file before it was watched, which inotify does not report.

use std::{fs::File, io, os::fd::AsRawFd as _, path::Path, time::Duration};

use super::pending::WRITE_TIMEOUT;
use crate::files::read::open_file;

/// The `fcntl` command that sets the signal for a file's lease. The `libc` crate lacks it.
const F_SETSIG: libc::c_int = 10;

/// A program that has a file open, and has written to it recently.
pub struct FileWriter {
    /// How long until the file counts as complete anyway.
    pub(super) time_left: Duration,
}

impl FileWriter {
    /// Returns the writer of `path`, if it has one. This blocks. If the kernel cannot tell, an
    /// empty file is taken to have a writer.
    pub fn of(path: &Path) -> Option<Self> {
        let file = open_file(path).ok()?;
        let metadata = file.metadata().ok()?;
        let age = metadata.modified().ok()?.elapsed().unwrap_or_default();
        let time_left = WRITE_TIMEOUT.checked_sub(age)?;
        let is_open = is_open_for_writing(&file).unwrap_or(metadata.len() == 0);
        is_open.then_some(Self { time_left })
    }
}

/// The kernel grants a read lease only while no process has the file open for writing. Only the
/// file's owner, or a process with `CAP_LEASE`, may ask for one.
fn is_open_for_writing(file: &File) -> io::Result<bool> {
    // If a writer opens the file during the lease, the kernel signals us. The default signal,
    // SIGIO, would end this process, so it is changed to SIGURG, which is ignored.
    fcntl(file, F_SETSIG, libc::SIGURG)?;
    match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
        Ok(()) => fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).map(|()| false),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(true),
        Err(error) => Err(error),
    }
}

#[expect(unsafe_code, reason = "rustix has no call for leases")]
fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the commands used here take an integer, not a pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write as _, time::SystemTime};

    use super::*;

    #[test]
    fn a_writer_counts_until_it_closes_the_file_or_has_been_idle_too_long() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("f");
        let mut file = File::create(&path).unwrap();
        file.set_modified(SystemTime::now() - WRITE_TIMEOUT * 2)
            .unwrap();
        assert!(FileWriter::of(&path).is_none());
        file.write_all(b"a").unwrap();
        assert!(FileWriter::of(&path).is_some());

        // A child that another test starts shares this process's files for a moment, so the file
        // that is to count as closed is written by a process of its own.
        let closed = folder.path().join("closed");
        let touch = std::process::Command::new("touch").arg(&closed).status();
        assert!(touch.unwrap().success());
        assert!(FileWriter::of(&closed).is_none());
    }
}
