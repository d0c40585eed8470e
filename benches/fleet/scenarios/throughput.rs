//! Writes to every node: by the master, and then the same by the bare client.

use std::time::Duration;

use anyhow::Result;
use nodemark::bench::MachineReport;
use tokio::time::Instant;

use crate::{
    bare::{self, Node},
    figures::{self, Contest},
    lab::{Lab, Site},
    machines,
    master::Master,
    probes::percentile,
    process::Process,
};

/// One write to every node. CPU time is in milliseconds for each.
#[derive(Clone, Copy, Default)]
struct Pass {
    nodes_a_second: f64,
    server_cpu: f64,
    master_cpu: f64,
    /// The fleet's, or the bare client's.
    own_cpu: f64,
    requests: f64,
}

/// The master's pass and the bare client's.
type Pair = (Pass, Pass);

impl Pass {
    /// The CPU time used so far.
    fn so_far(lab: &Lab<'_>, master: Option<&Master>) -> Result<Self> {
        let each = |seconds: f64| seconds * 1e3 / lab.nodes as f64;
        let master = master.map(|master| master.process.cpu_seconds());
        Ok(Self {
            server_cpu: each(lab.cluster.cpu_seconds()?),
            master_cpu: each(master.transpose()?.unwrap_or_default()),
            own_cpu: each(Process(std::process::id()).cpu_seconds()?),
            ..Self::default()
        })
    }

    /// What has been used since [`Self::so_far`] gave this.
    fn until_now(self, lab: &Lab<'_>, master: Option<&Master>, took: Duration) -> Result<Self> {
        let now = Self::so_far(lab, master)?;
        Ok(Self {
            nodes_a_second: lab.nodes as f64 / took.as_secs_f64(),
            server_cpu: now.server_cpu - self.server_cpu,
            master_cpu: now.master_cpu - self.master_cpu,
            own_cpu: now.own_cpu - self.own_cpu,
            requests: 0.0,
        })
    }
}

pub async fn rounds(lab: &mut Lab<'_>, rounds: usize) -> Result<()> {
    lab.clear().await?;
    let (mut labellings, mut rollouts, mut peak) = (Vec::new(), Vec::new(), 0.0);
    for round in 1..=rounds {
        lab.unlabel().await?;
        let (site, labelling) = label(lab, &lab.reports).await?;
        let labelled = lab.checked_nodes(None).await?;
        let (value, rollout) = roll_out(lab, &site.master).await?;
        let rolled_out = lab.checked_nodes(Some(&value)).await?;
        peak = site.master.process.peak_mib()?.max(peak);
        // The bare client has the machine to itself: no master, no watch and no fleet.
        drop(site.fleet);
        site.master.stop().await?;

        let mut nodes = lab.unlabel().await?;
        let labelling = (labelling, bare_pass(lab, &mut nodes, &labelled).await?);
        let rollout = (rollout, bare_pass(lab, &mut nodes, &rolled_out).await?);
        let rates = |(ours, bare): Pair| {
            format!(
                "{:.0} against {:.0}",
                ours.nodes_a_second, bare.nodes_a_second
            )
        };
        lab.progress.say(&format!(
            "  round {round}, nodes/s: new cluster {}, rollout {}",
            rates(labelling),
            rates(rollout)
        ));
        labellings.push(labelling);
        rollouts.push(rollout);
    }
    record(lab, &figures::ROLLOUT, &rollouts)?;
    record(lab, &figures::NEW_CLUSTER, &labellings)?;
    let passes = labellings.iter().chain(&rollouts);
    let requests = passes.map(|(ours, _)| ours.requests).fold(0.0, f64::max);
    lab.record(figures::REQUESTS, requests)?;
    lab.record(figures::MEMORY_WRITING, peak)
}

pub async fn unshared(lab: &mut Lab<'_>) -> Result<()> {
    lab.clear().await?;
    lab.unlabel().await?;
    let reports = lab.reports.iter().enumerate();
    let reports = reports.map(|(index, report)| machines::unshared(index, report));
    let (site, pass) = label(lab, &reports.collect::<Vec<_>>()).await?;
    lab.checked_nodes(None).await?;
    lab.record(figures::UNSHARED_RATE, pass.nodes_a_second)?;
    lab.record(figures::UNSHARED_MEMORY, site.master.process.peak_mib()?)?;
    site.master.stop().await
}

/// From the start of the master's process to the last Node's patch.
async fn label(lab: &Lab<'_>, reports: &[MachineReport]) -> Result<(Site, Pass)> {
    let mut audit = lab.cluster.audit()?;
    let (before, started) = (Pass::so_far(lab, None)?, Instant::now());
    let site = lab.launch(reports, 0).await?;
    lab.until_written(&mut audit).await?;
    let mut pass = before.until_now(lab, Some(&site.master), started.elapsed())?;
    lab.until_current(&site.master).await?;
    let counts = audit.counts()?;
    // The other requests are the pages of the first list.
    pass.requests = counts.about_one_node as f64 / lab.nodes as f64;
    lab.progress.say(&format!(
        "  {} token reviews, {} tries refused",
        counts.token_reviews,
        site.fleet.failures()
    ));
    Ok((site, pass))
}

/// From the request that makes the rule to the last Node's patch.
async fn roll_out(lab: &Lab<'_>, master: &Master) -> Result<(String, Pass)> {
    let mut audit = lab.cluster.audit()?;
    let (before, started) = (Pass::so_far(lab, Some(master))?, Instant::now());
    let value = lab.roll_out().await?;
    lab.until_written(&mut audit).await?;
    let mut pass = before.until_now(lab, Some(master), started.elapsed())?;
    lab.until_current(master).await?;
    pass.requests = audit.counts()?.node_requests as f64 / lab.nodes as f64;
    Ok((value, pass))
}

async fn bare_pass(lab: &Lab<'_>, nodes: &mut [Node], wanted: &[Node]) -> Result<Pass> {
    let before = Pass::so_far(lab, None)?;
    let what = "the bare client writes";
    let took = bare::bring(&lab.cluster, lab.progress, what, nodes, wanted).await?;
    before.until_now(lab, None, took)
}

fn record(lab: &mut Lab<'_>, contest: &Contest, rounds: &[Pair]) -> Result<()> {
    let median = |of: fn(&Pair) -> f64| percentile(&rounds.iter().map(of).collect::<Vec<_>>(), 50);
    let ours = median(|(ours, _)| ours.nodes_a_second);
    let bare = median(|(_, bare)| bare.nodes_a_second);
    for (figure, value) in [
        (contest.rate, ours),
        (contest.bare_rate, bare),
        (contest.share, 100.0 * ours / bare),
        (contest.master_cpu, median(|(ours, _)| ours.master_cpu)),
        (contest.fleet_cpu, median(|(ours, _)| ours.own_cpu)),
        (contest.server_cpu, median(|(ours, _)| ours.server_cpu)),
        (contest.bare_server_cpu, median(|(_, bare)| bare.server_cpu)),
    ] {
        lab.record(figure, value)?;
    }
    Ok(())
}
