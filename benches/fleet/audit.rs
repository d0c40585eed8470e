//! Counts the master's requests from the API server's audit log. Reading the log needs no watch,
//! and so adds no load to the server.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::Path,
};

use anyhow::Result;
use serde::Deserialize;

const MASTER: &str = "system:serviceaccount:nodemark:nodemark-master";

/// Counts the requests that are logged after it is opened.
pub struct Audit {
    log: BufReader<File>,
    /// The part of the last line that has been written so far.
    line: Vec<u8>,
    counts: RequestCounts,
}

#[derive(Default)]
pub struct RequestCounts {
    /// Every request about Nodes except watches, whatever its result.
    pub node_requests: usize,
    pub node_patches: usize,
    /// The requests that name one Node, which leaves out the pages of a list.
    pub about_one_node: usize,
    /// The Nodes that were patched successfully.
    pub written: HashSet<String>,
    pub token_reviews: usize,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AuditEvent {
    verb: String,
    user: User,
    object_ref: ObjectRef,
    response_status: ResponseStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectRef {
    resource: String,
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseStatus {
    code: u16,
}

impl Audit {
    pub fn open(path: &Path) -> Result<Self> {
        let mut log = BufReader::new(File::open(path)?);
        // The end may be in the middle of a line.
        log.seek(SeekFrom::End(-1))?;
        log.skip_until(b'\n')?;
        Ok(Self {
            log,
            line: Vec::new(),
            counts: RequestCounts::default(),
        })
    }

    pub fn counts(&mut self) -> Result<&RequestCounts> {
        while self.log.read_until(b'\n', &mut self.line)? > 0 && self.line.ends_with(b"\n") {
            if self.line.starts_with(b"{\"kind\"") {
                self.counts.add(serde_json::from_slice(&self.line)?);
            }
            self.line.clear();
        }
        Ok(&self.counts)
    }
}

impl RequestCounts {
    fn add(&mut self, event: AuditEvent) {
        if event.user.username != MASTER || event.verb == "watch" {
            return;
        }
        self.token_reviews += usize::from(event.object_ref.resource == "tokenreviews");
        if event.object_ref.resource == "nodes" {
            self.node_requests += 1;
            self.about_one_node += usize::from(!event.object_ref.name.is_empty());
            self.node_patches += usize::from(event.verb == "patch");
            if event.verb == "patch" && event.response_status.code == 200 {
                self.written.insert(event.object_ref.name);
            }
        }
    }
}
