//! What happens to a cluster that is labelled already.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::{Instant, interval};

use crate::{
    figures,
    lab::{self, Lab, ROLLOUT_LABEL},
    master::Master,
    probes::{self, Probes, percentile},
    process,
};

/// The fewest probes behind a percentile.
const SAMPLES: usize = 300;
const PLANS: usize = 5;

pub async fn latency(lab: &mut Lab<'_>) -> Result<()> {
    let site = lab.settled_site().await?;
    let mut probes = Probes::new(lab, &site.fleet).await?;
    let quiet = async {
        lab.progress.step("single reports", SAMPLES);
        let mut clock = interval(probes::INTERVAL);
        for _ in 0..SAMPLES {
            clock.tick().await;
            lab.progress.advance();
        }
        Ok(())
    };
    probes.during(quiet).await?;
    let quiet = std::mem::take(&mut probes.samples);

    // A small cluster needs several rollouts for that many.
    while probes.samples.len() < SAMPLES {
        let mut audit = lab.cluster.audit()?;
        let value = lab.roll_out().await?;
        probes.during(lab.until_written(&mut audit)).await?;
        lab.until_current(&site.master).await?;
        lab.checked_nodes(Some(&value)).await?;
    }
    let busy = std::mem::take(&mut probes.samples);
    drop(probes);

    lab.site = Some(site);
    lab.record(figures::QUIET_MEDIAN, percentile(&quiet, 50))?;
    lab.record(figures::QUIET_P99, percentile(&quiet, 99))?;
    lab.record(figures::BUSY_MEDIAN, percentile(&busy, 50))?;
    lab.record(figures::BUSY_P99, percentile(&busy, 99))
}

/// From the start of the command to its end, its login included. Then plans run one after another,
/// while single reports show whether the updaters are held up.
pub async fn plan(lab: &mut Lab<'_>) -> Result<()> {
    let site = lab.settled_site().await?;
    let mut audit = lab.cluster.audit()?;
    lab.progress.step("plans", PLANS);
    let mut seconds = Vec::new();
    for _ in 0..PLANS {
        seconds.push(one_plan(lab).await?);
        lab.progress.advance();
    }
    ensure!(audit.counts()?.node_patches == 0, "a plan wrote a Node");

    let mut probes = Probes::new(lab, &site.fleet).await?;
    let plans = async {
        let started = Instant::now();
        while started.elapsed() < probes::INTERVAL * SAMPLES.try_into()? {
            one_plan(lab).await?;
        }
        Ok(())
    };
    probes.during(plans).await?;
    let meanwhile = percentile(&probes.samples, 99);
    drop(probes);

    lab.site = Some(site);
    lab.record(figures::PLAN, percentile(&seconds, 50))?;
    lab.record(figures::PLAN_P99, meanwhile)
}

/// Returns the seconds that it took.
async fn one_plan(lab: &Lab<'_>) -> Result<f64> {
    let file = lab.cluster.path("planned.json");
    fs::write(&file, lab::rollout_rule("planned"))?;
    let (mut admin, started) = (lab.setup.admin(&lab.cluster), Instant::now());
    let plan = process::output(admin.args(["plan", "-f"]).arg(&file)).await?;
    ensure!(
        plan.contains(ROLLOUT_LABEL) && plan.replace(',', "").contains(&lab.nodes.to_string()),
        "the plan does not change every node: {plan}"
    );
    Ok(started.elapsed().as_secs_f64())
}

pub async fn reconnect(lab: &mut Lab<'_>) -> Result<()> {
    let mut site = lab.settled_site().await?;
    let (mut audit, started) = (lab.cluster.audit()?, Instant::now());
    crate::fleet::connect(
        &mut site.fleet,
        &lab.cluster,
        &lab.setup.address,
        Duration::ZERO,
    )
    .await?;
    lab.until_accepted(&site.fleet).await?;
    lab.until_current(&site.master).await?;
    lab.record(figures::RECONNECT, started.elapsed().as_secs_f64())?;
    let requests = audit.counts()?.about_one_node;
    lab.record(figures::RECONNECT_REQUESTS, requests as f64)?;
    (lab.progress).say(&format!("  {} tries refused", site.fleet.failures()));
    lab.record(figures::MEMORY, site.master.process.peak_mib()?)?;
    lab.site = Some(site);
    Ok(())
}

/// From the old master's SIGTERM until the new one has every report and nothing left to do.
pub async fn restart(lab: &mut Lab<'_>) -> Result<()> {
    let mut site = lab.settled_site().await?;
    let (mut audit, started) = (lab.cluster.audit()?, Instant::now());
    site.master.stop().await?;
    site.master = Master::start(&lab.setup, &lab.cluster, lab.progress, 0).await?;
    lab.until_current(&site.master).await?;
    lab.record(figures::RESTART, started.elapsed().as_secs_f64())?;
    let requests = audit.counts()?.about_one_node;
    lab.record(figures::RESTART_REQUESTS, requests as f64)?;
    lab.site = Some(site);
    Ok(())
}
