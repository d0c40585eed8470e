//! Writes to every node: by the master, and then the same by the bare client.

use std::time::Duration;

use anyhow::Result;
use nodemark::bench::MachineReport;
use tokio::time::Instant;

use crate::{
    bare::{self, Node},
    figures::{self, Comparison},
    harness::{Harness, System},
    machines,
    master::Master,
    probes::percentile,
    process::Process,
};

/// The cost of one write to every node. CPU times are in milliseconds per node.
#[derive(Clone, Copy, Default)]
struct Pass {
    nodes_a_second: f64,
    server_cpu: f64,
    master_cpu: f64,
    /// The benchmark's own CPU time, which is that of the simulated fleet or of the bare client.
    own_cpu: f64,
    requests: f64,
}

/// The master's pass and the bare client's.
type Pair = (Pass, Pass);

impl Pass {
    /// The CPU time used so far.
    fn so_far(harness: &Harness<'_>, master: Option<&Master>) -> Result<Self> {
        let each = |seconds: f64| seconds * 1e3 / harness.nodes as f64;
        let master = master.map(|master| master.process.cpu_seconds());
        Ok(Self {
            server_cpu: each(harness.cluster.cpu_seconds()?),
            master_cpu: each(master.transpose()?.unwrap_or_default()),
            own_cpu: each(Process(std::process::id()).cpu_seconds()?),
            ..Self::default()
        })
    }

    /// The difference between now and this snapshot from [`Self::so_far`].
    fn until_now(
        self,
        harness: &Harness<'_>,
        master: Option<&Master>,
        took: Duration,
    ) -> Result<Self> {
        let now = Self::so_far(harness, master)?;
        Ok(Self {
            nodes_a_second: harness.nodes as f64 / took.as_secs_f64(),
            server_cpu: now.server_cpu - self.server_cpu,
            master_cpu: now.master_cpu - self.master_cpu,
            own_cpu: now.own_cpu - self.own_cpu,
            requests: 0.0,
        })
    }
}

pub async fn rounds(harness: &mut Harness<'_>, rounds: usize) -> Result<()> {
    harness.clear().await?;
    let (mut labellings, mut rollouts, mut peak) = (Vec::new(), Vec::new(), 0.0);
    for round in 1..=rounds {
        harness.unlabel().await?;
        let (system, labelling) = label(harness, &harness.reports).await?;
        let labelled = harness.checked_nodes(None).await?;
        let (value, rollout) = roll_out(harness, &system.master).await?;
        let rolled_out = harness.checked_nodes(Some(&value)).await?;
        peak = system.master.process.peak_mib()?.max(peak);
        // The bare client has the machine to itself: no master, no watch and no fleet.
        drop(system.fleet);
        system.master.stop().await?;

        let mut nodes = harness.unlabel().await?;
        let labelling = (labelling, bare_pass(harness, &mut nodes, &labelled).await?);
        let rollout = (rollout, bare_pass(harness, &mut nodes, &rolled_out).await?);
        let rates = |(ours, bare): Pair| {
            format!(
                "{:.0} against {:.0}",
                ours.nodes_a_second, bare.nodes_a_second
            )
        };
        harness.progress.log(&format!(
            "  round {round}, nodes/s: new cluster {}, rollout {}",
            rates(labelling),
            rates(rollout)
        ));
        labellings.push(labelling);
        rollouts.push(rollout);
    }
    record(harness, &figures::ROLLOUT, &rollouts)?;
    record(harness, &figures::NEW_CLUSTER, &labellings)?;
    let passes = labellings.iter().chain(&rollouts);
    let requests = passes.map(|(ours, _)| ours.requests).fold(0.0, f64::max);
    harness.record(figures::REQUESTS, requests)?;
    harness.record(figures::MEMORY_WRITING, peak)
}

pub async fn unshared(harness: &mut Harness<'_>) -> Result<()> {
    harness.clear().await?;
    harness.unlabel().await?;
    let reports = harness.reports.iter().enumerate();
    let reports = reports.map(|(index, report)| machines::unshared(index, report));
    let (system, pass) = label(harness, &reports.collect::<Vec<_>>()).await?;
    harness.checked_nodes(None).await?;
    harness.record(figures::UNSHARED_RATE, pass.nodes_a_second)?;
    harness.record(figures::UNSHARED_MEMORY, system.master.process.peak_mib()?)?;
    system.master.stop().await
}

/// Labels a new cluster, and measures from the start of the master's process to the last Node's
/// patch.
async fn label(harness: &Harness<'_>, reports: &[MachineReport]) -> Result<(System, Pass)> {
    let mut audit = harness.cluster.audit()?;
    let (before, started) = (Pass::so_far(harness, None)?, Instant::now());
    let system = harness.launch(reports, 0).await?;
    harness.until_written(&mut audit).await?;
    let mut pass = before.until_now(harness, Some(&system.master), started.elapsed())?;
    harness.until_current(&system.master).await?;
    let counts = audit.counts()?;
    // The other requests are the pages of the first list.
    pass.requests = counts.about_one_node as f64 / harness.nodes as f64;
    harness.progress.log(&format!(
        "  {} token reviews, {} tries refused",
        counts.token_reviews,
        system.fleet.failures()
    ));
    Ok((system, pass))
}

/// Rolls out a rule, and measures from the request that applies it to the last Node's patch.
async fn roll_out(harness: &Harness<'_>, master: &Master) -> Result<(String, Pass)> {
    let mut audit = harness.cluster.audit()?;
    let (before, started) = (Pass::so_far(harness, Some(master))?, Instant::now());
    let value = harness.roll_out().await?;
    harness.until_written(&mut audit).await?;
    let mut pass = before.until_now(harness, Some(master), started.elapsed())?;
    harness.until_current(master).await?;
    pass.requests = audit.counts()?.node_requests as f64 / harness.nodes as f64;
    Ok((value, pass))
}

async fn bare_pass(harness: &Harness<'_>, nodes: &mut [Node], wanted: &[Node]) -> Result<Pass> {
    let before = Pass::so_far(harness, None)?;
    let what = "the bare client writes";
    let took = bare::patch_all(&harness.cluster, harness.progress, what, nodes, wanted).await?;
    before.until_now(harness, None, took)
}

fn record(harness: &mut Harness<'_>, comparison: &Comparison, rounds: &[Pair]) -> Result<()> {
    let median = |of: fn(&Pair) -> f64| percentile(&rounds.iter().map(of).collect::<Vec<_>>(), 50);
    let ours = median(|(ours, _)| ours.nodes_a_second);
    let bare = median(|(_, bare)| bare.nodes_a_second);
    for (figure, value) in [
        (comparison.rate, ours),
        (comparison.bare_rate, bare),
        (comparison.share, 100.0 * ours / bare),
        (comparison.master_cpu, median(|(ours, _)| ours.master_cpu)),
        (comparison.fleet_cpu, median(|(ours, _)| ours.own_cpu)),
        (comparison.server_cpu, median(|(ours, _)| ours.server_cpu)),
        (
            comparison.bare_server_cpu,
            median(|(_, bare)| bare.server_cpu),
        ),
    ] {
        harness.record(figure, value)?;
    }
    Ok(())
}
