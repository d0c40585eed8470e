//! Formats counts, times, names and samples of nodes for the answers to admins.

use jiff::Timestamp;

use crate::{api::v1::NodeSample, features::names, text};

/// How many nodes a [`NodeSample`] names.
const SHOWN_NAMES: usize = 5;

/// Converts a count to the protocol's 32 bits, saturating.
pub fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// Formats `time` to the second; empty if there is none.
pub fn rfc3339(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{time:.0}")).unwrap_or_default()
}

/// Shortens and escapes a caller's text, so that a message can quote it.
pub fn quotable(name: &str) -> String {
    text::escape(&text::shorten(name, 320))
}

/// The end of a message which says that `name` is not among `known`: a similar name, or else some
/// of the known ones.
pub fn suggestion(name: &str, known: &[String]) -> String {
    match names::hint(name, known.iter().map(String::as_str)) {
        hint if hint.is_empty() && !known.is_empty() => {
            format!(", only {}", text::some_of(known.iter()))
        }
        hint => hint,
    }
}

impl NodeSample {
    /// Counts one more node. Nodes must be added in name order.
    pub fn add(&mut self, name: &str) {
        self.count += 1;
        if self.names.len() < SHOWN_NAMES {
            self.names.push(name.into());
        }
    }

    /// `names` must be in order.
    pub fn of(names: &[impl AsRef<str>]) -> Self {
        Self {
            count: count(names.len()),
            names: names
                .iter()
                .take(SHOWN_NAMES)
                .map(|it| it.as_ref().into())
                .collect(),
        }
    }

    /// Adds other nodes, in any order.
    pub fn merge(&mut self, other: &Self) {
        self.count += other.count;
        for name in &other.names {
            let at = self.names.partition_point(|it| it < name);
            if at < SHOWN_NAMES {
                self.names.insert(at, name.clone());
                self.names.truncate(SHOWN_NAMES);
            }
        }
    }

    /// `a, b, c, d, e, ...`
    pub fn list(&self) -> String {
        let more = if self.count as usize > self.names.len() {
            ", ..."
        } else {
            ""
        };
        format!("{}{more}", self.names.join(", "))
    }
}

impl std::fmt::Display for NodeSample {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.count {
            0 => formatter.write_str("no node"),
            1 => write!(formatter, "1 node ({})", self.list()),
            count => write!(formatter, "{count} nodes ({})", self.list()),
        }
    }
}
