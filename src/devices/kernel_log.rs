//! Reads the kernel's log from `/dev/kmsg`, and resumes where an earlier worker left off.
//!
//! A record is one line: `PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;MESSAGE`. The kernel writes any
//! control character in the message as `\xNN`, and starts further lines of a record with a space.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use crate::files::root::Root;

const DEVICE: &str = "/dev/kmsg";
/// The kernel's own limit on a record. It refuses a read into a smaller buffer.
const MAX_LINE_BYTES: usize = 8192;
/// The most lines in one read. Those of a storm are left for the next.
const MAX_LINES: usize = 50_000;
/// How far back a worker without a cursor looks. What is older may have been repaired since.
const LOOK_BACK: Duration = Duration::from_mins(5);

/// Where in the log to resume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogCursor {
    boot_id: Option<String>,
    /// The sequence number of the first record that has not been dealt with.
    next: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct LogRecord {
    /// How long before the read it was logged.
    pub age: Duration,
    pub message: String,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the kernel log at {}: {}", .0.display(), .1)]
pub struct LogError(PathBuf, io::Error);

pub struct KernelLog {
    host: Root,
    is_wanted: fn(&str) -> bool,
    open: Option<OpenLog>,
}

struct OpenLog {
    reader: BufReader<File>,
    line: Vec<u8>,
    /// Set while the records are from before the log was opened.
    backlog: Option<Backlog>,
}

struct Backlog {
    /// The first sequence number to take. `None` without a cursor.
    from: Option<u64>,
    /// The time since the boot, when the log was opened.
    uptime: Duration,
}

impl KernelLog {
    /// Only the messages that `is_wanted` picks are returned.
    pub fn new(host_root: &Path, is_wanted: fn(&str) -> bool) -> Self {
        Self {
            host: Root(host_root.to_owned()),
            is_wanted,
            open: None,
        }
    }

    /// The records that have come since the last call, or at first since `cursor`. It does not
    /// block. To spare writes, `cursor` moves only at a new boot and past wanted records.
    pub fn read(
        &mut self,
        cursor: &mut Option<LogCursor>,
        boot_id: Option<&str>,
    ) -> Result<Vec<LogRecord>, LogError> {
        let is_current = |cursor: &LogCursor| cursor.boot_id.as_deref() == boot_id;
        let from = cursor
            .as_ref()
            .map(|it| if is_current(it) { it.next } else { 0 });
        let mut read = || {
            let mut log = self
                .open
                .take()
                .map_or_else(|| OpenLog::new(&self.host, from), Ok)?;
            let read = log.read(self.is_wanted)?;
            self.open = Some(log);
            Ok(read)
        };
        let (records, next) = read().map_err(|error| LogError(self.host.locate(DEVICE), error))?;
        if !records.is_empty() || !cursor.as_ref().is_some_and(is_current) {
            let boot_id = boot_id.map(Into::into);
            *cursor = Some(LogCursor { boot_id, next });
        }
        Ok(records)
    }
}

impl OpenLog {
    fn new(host: &Root, from: Option<u64>) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        let file = File::from(rustix::fs::open(host.locate(DEVICE), flags, Mode::empty())?);
        let seconds = host
            .text("/proc/uptime")
            .split('.')
            .next()
            .and_then(|it| it.parse().ok());
        let uptime = Duration::from_secs(seconds.unwrap_or(0));
        Ok(Self {
            reader: BufReader::with_capacity(MAX_LINE_BYTES, file),
            line: Vec::new(),
            backlog: Some(Backlog { from, uptime }),
        })
    }

    /// Returns the wanted records, and the sequence number after the last one that was read.
    fn read(&mut self, is_wanted: fn(&str) -> bool) -> io::Result<(Vec<LogRecord>, u64)> {
        let (mut records, mut next) = (Vec::new(), 0);
        for _ in 0..MAX_LINES {
            let Some(line) = self.next_line()? else {
                self.backlog = None;
                break;
            };
            let Some((sequence, logged, message)) = parse(&line) else {
                continue;
            };
            next = sequence.saturating_add(1);
            // The log's clock drifts from the uptime, so only the backlog is dated by it.
            let backlog = self.backlog.as_ref();
            let age = backlog.map_or(Duration::ZERO, |it| it.uptime.saturating_sub(logged));
            let is_new =
                backlog.is_none_or(|it| it.from.map_or(age <= LOOK_BACK, |from| sequence >= from));
            if is_new && is_wanted(message) {
                let message = message.into();
                records.push(LogRecord { age, message });
            }
        }
        Ok((records, next))
    }

    /// `None` if there is no whole line yet.
    fn next_line(&mut self) -> io::Result<Option<String>> {
        let room = MAX_LINE_BYTES - self.line.len();
        match (&mut self.reader)
            .take(room as u64)
            .read_until(b'\n', &mut self.line)
        {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            // The kernel has overwritten records that were not read yet, and goes on with the oldest.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(Some(String::new()));
            }
            read => read?,
        };
        let is_whole = self.line.ends_with(b"\n") || self.line.len() == MAX_LINE_BYTES;
        let line = is_whole.then(|| std::mem::take(&mut self.line));
        Ok(line.map(|line| String::from_utf8_lossy(&line).into_owned()))
    }
}

/// A record's sequence number, its time since the boot, and its message.
fn parse(line: &str) -> Option<(u64, Duration, &str)> {
    let (head, message) = line.split_once(';')?;
    let mut numbers = head.split(',').map(|field| field.parse::<u64>().ok());
    let (_priority, sequence, micros) = (numbers.next()??, numbers.next()??, numbers.next()??);
    Some((sequence, Duration::from_micros(micros), message.trim_end()))
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    fn host(log: &[u8]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (folder, name, text) in [("dev", "kmsg", log), ("proc", "uptime", b"1000.25 3.5\n")] {
            fs::create_dir(root.path().join(folder)).unwrap();
            fs::write(root.path().join(folder).join(name), text).unwrap();
        }
        root
    }

    fn read(log: &mut KernelLog, cursor: &mut Option<LogCursor>, boot_id: &str) -> String {
        let records = log.read(cursor, Some(boot_id)).unwrap();
        let shown = records
            .iter()
            .map(|it| format!("{}@{}", it.message, it.age.as_secs()));
        shown.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_worker_resumes_at_its_cursor_and_without_one_looks_back_five_minutes() {
        let root = host(
            b"4,1,5000000,-;old\n4,2,900000000,-;recent\n SUBSYSTEM=pci\n6,3,901000000,-;noise\n",
        );
        let open = || KernelLog::new(root.path(), |message| message != "noise");
        let append = |text: &str| {
            let file = File::options()
                .append(true)
                .open(root.path().join("dev/kmsg"));
            file.unwrap().write_all(text.as_bytes()).unwrap();
        };
        let (mut log, mut cursor) = (open(), None);
        assert_eq!(read(&mut log, &mut cursor, "a"), "recent@100");
        append("4,4,1,-;li");
        assert_eq!(read(&mut log, &mut cursor, "a"), "");
        append("ve\n");
        assert_eq!(read(&mut log, &mut cursor, "a"), "live@0");

        append("4,5,10000000,-;missed\n");
        assert_eq!(read(&mut open(), &mut cursor, "a"), "missed@990");
        assert_eq!(read(&mut open(), &mut cursor, "a"), "");
        assert!(read(&mut open(), &mut cursor, "b").starts_with("old@995 recent@100"));
    }

    #[test]
    fn damaged_lines_are_skipped_and_a_storm_is_read_in_parts() {
        let mut text = [
            &b"\xff\0;\n1,2\n1,99999999999999999999,3;x\n"[..],
            &vec![b'x'; 20_000],
            b"\n",
        ]
        .concat();
        text.extend("4,7,999000000,-;storm\n".repeat(MAX_LINES).bytes());
        let root = host(&text);
        let (mut log, mut cursor) = (KernelLog::new(root.path(), |_| true), None);
        let counts = [(); 2].map(|()| log.read(&mut cursor, None).unwrap().len());
        assert_eq!(counts, [MAX_LINES - 6, 6]);

        let error = KernelLog::new(&root.path().join("proc"), |_| true).read(&mut None, None);
        assert!(
            error
                .unwrap_err()
                .to_string()
                .contains("dev/kmsg: No such file")
        );
    }
}
