//! Writes to every node: by the master, and then the same by the bare client.

use std::time::Duration;

use anyhow::Result;
use nodemark::bench::MachineReport;
use tokio::time::Instant;

use crate::{
    bare,
    figures::{self, PassFigures},
    harness::{Harness, System},
    machines,
    master::{DEFAULT_MAX_QPS, Master},
    process::Process,
};

/// The cost of one write to every node. CPU times are in milliseconds per node.
#[derive(Clone, Copy, Default)]
struct Pass {
    seconds: f64,
    server_cpu: f64,
    master_cpu: Option<f64>,
    /// The benchmark's own CPU time, which is that of the simulated fleet or of the bare client.
    own_cpu: f64,
    requests: f64,
}

impl Pass {
    /// The CPU time used so far.
    fn so_far(harness: &Harness<'_>, master: Option<&Master>) -> Result<Self> {
        let each = |seconds: f64| seconds * 1e3 / harness.nodes as f64;
        let master = master.map(|master| master.process.cpu_seconds());
        Ok(Self {
            server_cpu: each(harness.cluster.cpu_seconds()?),
            master_cpu: master.transpose()?.map(each),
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
            seconds: took.as_secs_f64(),
            server_cpu: now.server_cpu - self.server_cpu,
            master_cpu: (now.master_cpu).map(|it| it - self.master_cpu.unwrap_or_default()),
            own_cpu: now.own_cpu - self.own_cpu,
            requests: 0.0,
        })
    }

    fn record(self, harness: &mut Harness<'_>, figures: &PassFigures) -> Result<()> {
        harness.record(figures.rate, harness.nodes as f64 / self.seconds)?;
        harness.record(figures.server_cpu, self.server_cpu)?;
        harness.record(figures.own_cpu, self.own_cpu)?;
        (self.master_cpu).map_or(Ok(()), |it| harness.record(figures.master_cpu, it))
    }
}

pub async fn master(harness: &mut Harness<'_>) -> Result<()> {
    harness.clear().await?;
    harness.unlabel().await?;
    let (system, labelling) = label(harness, &harness.reports).await?;
    labelling.record(harness, &figures::NEW_CLUSTER)?;
    harness.record(figures::NEW_CLUSTER_TIME, labelling.seconds)?;
    let labelled = harness.checked_nodes(None).await?;

    let (value, rollout) = roll_out(harness, &system.master).await?;
    rollout.record(harness, &figures::ROLLOUT)?;
    harness.written = Some([labelled, harness.checked_nodes(Some(&value)).await?]);
    harness.record(figures::REQUESTS, labelling.requests.max(rollout.requests))?;
    harness.record(figures::MEMORY_WRITING, system.master.process.peak_mib()?)?;
    harness.system = Some(system);
    Ok(())
}

/// Makes the changes that the last master made, with the machine to itself: no master, no watch and
/// no fleet.
pub async fn bare_client(harness: &mut Harness<'_>) -> Result<()> {
    let written = harness.written.take().into_iter().flatten();
    let mut nodes = harness.unlabel().await?;
    for (wanted, figures) in written.zip([figures::NEW_CLUSTER, figures::ROLLOUT]) {
        let (before, what) = (Pass::so_far(harness, None)?, "the bare client writes");
        let (cluster, progress) = (&harness.cluster, harness.progress);
        let took = bare::patch_all(cluster, progress, what, &mut nodes, &wanted).await?;
        (before.until_now(harness, None, took)?).record(harness, &figures)?;
    }
    Ok(())
}

pub async fn limited(harness: &mut Harness<'_>) -> Result<()> {
    let system = harness.idle_system(DEFAULT_MAX_QPS).await?;
    let (value, rollout) = roll_out(harness, &system.master).await?;
    harness.checked_nodes(Some(&value)).await?;
    harness.system = Some(system);
    harness.record(figures::LIMITED_CPU, rollout.master_cpu.unwrap_or(f64::NAN))
}

pub async fn unshared(harness: &mut Harness<'_>) -> Result<()> {
    harness.clear().await?;
    harness.unlabel().await?;
    let reports = harness.reports.iter().enumerate();
    let reports = reports.map(|(index, report)| machines::unshared(index, report));
    let (system, pass) = label(harness, &reports.collect::<Vec<_>>()).await?;
    harness.checked_nodes(None).await?;
    harness.record(figures::UNSHARED_RATE, harness.nodes as f64 / pass.seconds)?;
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
