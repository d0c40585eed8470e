//! What is measured. Each scenario starts from whatever state the one before it left.

mod idle;
mod questions;
mod steady;
mod sweep;
mod throttled;
mod throughput;

use anyhow::{Context, Result};
use clap::ValueEnum;

pub use self::questions::print_history_memory;
use crate::{harness::Harness, subject::Subject};

/// The scenarios, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Label a new cluster and roll out a rule
    Throughput,
    /// Time from a report to its label, on a quiet cluster and during a rollout
    Latency,
    /// Time `admin plan` for a rule that changes every node
    Plan,
    /// Time `admin query`, `outliers` and `history`, and fill a history
    Questions,
    /// Three minutes with only kubelets' updates; and one real worker
    Idle,
    /// All workers reconnect at once
    Reconnect,
    /// The master restarts
    Restart,
    /// Roll out a rule at the default --max-qps
    Limited,
    /// The master loads while 20% of requests get a 429
    Throttled,
    /// --parallelism and --max-qps, at the first size only
    Sweep,
    /// Label a new cluster in which no two nodes share a feature set
    Unshared,
}

impl Scenario {
    /// Of the scenarios in `named`, or of all if it is empty, those that measure `subject`.
    pub fn chosen(named: &[Self], subject: Subject) -> impl Iterator<Item = Self> {
        let measures_subject = move |scenario: &Self| match subject {
            Subject::Current => true,
            Subject::Old => !matches!(scenario, Self::Questions | Self::Throttled | Self::Sweep),
            Subject::Bare => matches!(scenario, Self::Throughput | Self::Throttled),
        };
        let all = Self::value_variants().iter().copied();
        all.filter(|scenario| named.is_empty() || named.contains(scenario))
            .filter(measures_subject)
    }

    pub async fn run(self, harness: &mut Harness<'_>) -> Result<()> {
        let name = format!("{}, {self:?}", harness.subject).to_lowercase();
        harness
            .progress
            .section(format!("{} nodes, {name}", harness.nodes));
        let result = match self {
            Self::Throughput if harness.subject == Subject::Bare => {
                throughput::bare_client(harness).await
            }
            Self::Throughput => throughput::master(harness).await,
            Self::Latency => steady::latency(harness).await,
            Self::Plan => questions::plan(harness).await,
            Self::Questions => questions::fleet(harness).await,
            Self::Idle => idle::run(harness).await,
            Self::Reconnect => steady::reconnect(harness).await,
            Self::Restart => steady::restart(harness).await,
            Self::Limited => throughput::limited(harness).await,
            Self::Throttled => throttled::run(harness).await,
            Self::Sweep => sweep::all(harness).await,
            Self::Unshared => throughput::unshared(harness).await,
        };
        result.context(name)
    }
}
