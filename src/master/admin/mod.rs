//! What admins can ask and do. Answers are worked out from the store, by the updaters' own functions.

pub mod commands;
mod explain;
pub mod gpus;
mod holds;
pub mod inspector;
pub mod nodes;
mod plan;
mod proposal;
pub mod selector;
pub mod status;
mod tally;
mod unknown_sets;

use std::sync::Arc;

use jiff::Timestamp;

use self::{
    commands::Commands, gpus::Gpus, inspector::Inspector, nodes::NodeQueries, status::Overview,
};
use crate::{features::names, text};

/// The admin services of one term as leader.
pub struct Admin {
    pub overview: Overview,
    pub nodes: Arc<NodeQueries>,
    pub inspector: Inspector,
    pub gpus: Gpus,
    pub commands: Commands,
}

/// For the protocol's counts, which have 32 bits.
pub fn count(number: usize) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}

/// RFC 3339, or empty.
fn time(time: Option<Timestamp>) -> String {
    time.map(|time| format!("{time:.0}")).unwrap_or_default()
}

/// A caller's text, for a message that quotes it.
fn shown(name: &str) -> String {
    text::escape(&text::shorten(name, 320))
}

/// Ends a message that `name` is not among `known`.
fn instead(name: &str, known: &[String]) -> String {
    match names::hint(name, known.iter().map(String::as_str)) {
        hint if hint.is_empty() && !known.is_empty() => {
            format!(", only {}", text::some_of(known.iter()))
        }
        hint => hint,
    }
}
