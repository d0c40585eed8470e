//! What is measured. Each scenario starts from whatever state the one before it left.

mod idle;
mod steady;
mod sweep;
mod throttled;
mod throughput;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::harness::Harness;

/// The scenarios, in the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// Label a new cluster and roll out a rule, alternating with the bare client
    Throughput,
    /// Time from a report to its label, on a quiet cluster and during a rollout
    Latency,
    /// Time `admin plan` for a rule that changes every node
    Plan,
    /// Three minutes with only kubelets' updates; and one real worker
    Idle,
    /// All workers reconnect at once
    Reconnect,
    /// The master restarts
    Restart,
    /// The master loads while 20% of requests get a 429, alternating with kubectl
    Throttled,
    /// --parallelism and --max-qps, at the first size only
    Sweep,
    /// Label a new cluster in which no two nodes share a feature set
    Unshared,
}

impl Scenario {
    /// The scenarios in `named`, or all of them if it is empty.
    pub fn chosen(named: &[Self]) -> impl Iterator<Item = Self> {
        let all = Self::value_variants().iter().copied();
        all.filter(|scenario| named.is_empty() || named.contains(scenario))
    }

    pub async fn run(self, harness: &mut Harness<'_>, rounds: usize) -> Result<()> {
        let name = format!("{self:?}").to_lowercase();
        harness
            .progress
            .section(format!("{} nodes, {name}", harness.nodes));
        let result = match self {
            Self::Throughput => throughput::rounds(harness, rounds).await,
            Self::Latency => steady::latency(harness).await,
            Self::Plan => steady::plan(harness).await,
            Self::Idle => idle::run(harness).await,
            Self::Reconnect => steady::reconnect(harness).await,
            Self::Restart => steady::restart(harness).await,
            Self::Throttled => throttled::rounds(harness, rounds).await,
            Self::Sweep => sweep::all(harness).await,
            Self::Unshared => throughput::unshared(harness).await,
        };
        result.context(name)
    }
}
