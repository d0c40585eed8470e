//! Reads a file's bytes, and decodes them as text.

use std::{
    borrow::Cow,
    fs::File,
    io::{self, Read as _},
    os::unix::fs::FileTypeExt as _,
    path::Path,
};

use rustix::fs::{Mode, OFlags};

use super::{Error, ParseFailure};

/// Reads `path`, which may be a pipe. More than `limit` bytes is an error.
pub fn read_bytes(path: &Path, limit: usize) -> Result<Vec<u8>, Error> {
    let file = path.to_string_lossy().into();
    match read_at_most(path, limit + 1) {
        Ok(bytes) if bytes.len() > limit => Err(Error::TooLarge { file, limit }),
        Ok(bytes) => Ok(bytes),
        Err(cause) => Err(Error::Read { file, cause }),
    }
}

fn read_at_most(path: &Path, length: usize) -> io::Result<Vec<u8>> {
    // A plain `open` of a FIFO waits for a writer that may never come, so this one does not block.
    // The reads then do, so that a writer that has it open is waited for.
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    let mut bytes = Vec::new();
    (&file).take(length as u64).read_to_end(&mut bytes)?;
    if bytes.is_empty() && file.metadata()?.file_type().is_fifo() {
        return Err(io::Error::other("nothing was written to this pipe"));
    }
    Ok(bytes)
}

/// Decodes `bytes` as UTF-8, or as UTF-16 if they start with its byte order mark. Malformed bytes
/// are an error, and so is a NUL, which is what UTF-16 without the mark and UTF-32 decode to.
pub(super) fn to_text(bytes: &[u8]) -> Result<Cow<'_, str>, ParseFailure> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // The decoder marks each malformed sequence with U+FFFD, which a valid file may hold too.
    let is_bad = |c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER);
    match text.split_once(is_bad) {
        Some((before, _)) => Err(ParseFailure {
            line: before.split('\n').count(),
            cause: "this is not text; save the file as UTF-8".to_owned(),
        }),
        // Files that were joined with `cat` have a byte order mark each. The decoder removes only
        // the first, and the others would become part of a key.
        None if text.contains("\n\u{feff}") => Ok(text.replace("\n\u{feff}", "\n").into()),
        None => Ok(text),
    }
}
