//! The setting `maxRemovals`.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

/// How many nodes may lose one key in one window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub enum MaxRemovals {
    Count(u32),
    Percent(u8),
}

/// What the brake limits, and to how many nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BrakeSettings {
    pub max: MaxRemovals,
    /// Whether every removal counts towards `max`. If not, only the changes that would evict pods
    /// do.
    pub counts_every_removal: bool,
}

impl BrakeSettings {
    /// Returns the settings for a `maxRemovals` that is set or unset, or `None` if it turns the
    /// brake off.
    pub fn new(max_removals: Option<MaxRemovals>) -> Option<Self> {
        (max_removals != Some(MaxRemovals::Percent(100))).then(|| Self {
            max: max_removals.unwrap_or(MaxRemovals::Percent(10)),
            counts_every_removal: max_removals.is_some(),
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("give a number of nodes, such as 20, or a whole percentage up to 100, such as 10%")]
pub struct BadMaxRemovals;

impl MaxRemovals {
    /// Returns the limit for a key that `nodes` nodes have. A percentage rounds down, but not to 0,
    /// which would hold every change in a small cluster.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Self::Count(count) => count as usize,
            Self::Percent(0) => 0,
            Self::Percent(percent) => (nodes * usize::from(percent) / 100).max(1),
        }
    }
}

impl FromStr for MaxRemovals {
    type Err = BadMaxRemovals;

    fn from_str(text: &str) -> Result<Self, BadMaxRemovals> {
        let parsed = match text.strip_suffix('%') {
            Some(percent) => (percent.parse().ok())
                .filter(|&percent| percent <= 100)
                .map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        parsed.ok_or(BadMaxRemovals)
    }
}

impl TryFrom<String> for MaxRemovals {
    type Error = BadMaxRemovals;

    fn try_from(text: String) -> Result<Self, BadMaxRemovals> {
        text.parse()
    }
}

impl fmt::Display for MaxRemovals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(formatter, "{count}"),
            Self::Percent(percent) => write!(formatter, "{percent}%"),
        }
    }
}
