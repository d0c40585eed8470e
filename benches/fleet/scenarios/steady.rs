//! Scenarios on a cluster that is already labelled.

use std::{fs, time::Duration};

use anyhow::{Result, ensure};
use tokio::time::{Instant, interval};

use crate::{
    figures,
    harness::{self, Harness, ROLLOUT_LABEL},
    master::Master,
    probes::{self, Probes, percentile},
    process,
};

/// The minimum number of probes for a percentile.
const SAMPLES: usize = 300;
const PLANS: usize = 5;

pub async fn latency(harness: &mut Harness<'_>) -> Result<()> {
    let system = harness.idle_system().await?;
    let mut probes = Probes::new(harness, &system.fleet).await?;
    let quiet = async {
        harness.progress.step("single reports", SAMPLES);
        let mut clock = interval(probes::INTERVAL);
        for _ in 0..SAMPLES {
            clock.tick().await;
            harness.progress.advance();
        }
        Ok(())
    };
    probes.during(quiet).await?;
    let quiet = std::mem::take(&mut probes.samples);

    // A small cluster needs several rollouts to give enough samples.
    while probes.samples.len() < SAMPLES {
        let mut audit = harness.cluster.audit()?;
        let value = harness.roll_out().await?;
        probes.during(harness.until_written(&mut audit)).await?;
        harness.until_current(&system.master).await?;
        harness.checked_nodes(Some(&value)).await?;
    }
    let busy = std::mem::take(&mut probes.samples);
    drop(probes);

    harness.system = Some(system);
    harness.record(figures::QUIET_MEDIAN, percentile(&quiet, 50))?;
    harness.record(figures::QUIET_P99, percentile(&quiet, 99))?;
    harness.record(figures::BUSY_MEDIAN, percentile(&busy, 50))?;
    harness.record(figures::BUSY_P99, percentile(&busy, 99))
}

/// Times `admin plan` from start to exit, including its login. Then runs plans back to back, while
/// probes show whether they delay the updaters.
pub async fn plan(harness: &mut Harness<'_>) -> Result<()> {
    let system = harness.idle_system().await?;
    let mut audit = harness.cluster.audit()?;
    harness.progress.step("plans", PLANS);
    let mut seconds = Vec::new();
    for _ in 0..PLANS {
        seconds.push(one_plan(harness).await?);
        harness.progress.advance();
    }
    ensure!(audit.counts()?.node_patches == 0, "a plan wrote a Node");

    let mut probes = Probes::new(harness, &system.fleet).await?;
    let plans = async {
        let started = Instant::now();
        while started.elapsed() < probes::INTERVAL * SAMPLES.try_into()? {
            one_plan(harness).await?;
        }
        Ok(())
    };
    probes.during(plans).await?;
    let meanwhile = percentile(&probes.samples, 99);
    drop(probes);

    harness.system = Some(system);
    harness.record(figures::PLAN, percentile(&seconds, 50))?;
    harness.record(figures::PLAN_P99, meanwhile)
}

/// Runs one plan, and returns how many seconds it took.
async fn one_plan(harness: &Harness<'_>) -> Result<f64> {
    let file = harness.cluster.path("planned.json");
    fs::write(&file, harness::rollout_rule("planned"))?;
    let (mut admin, started) = (harness.setup.admin(&harness.cluster), Instant::now());
    let plan = process::output(admin.args(["plan", "-f"]).arg(&file)).await?;
    ensure!(
        plan.contains(ROLLOUT_LABEL) && plan.replace(',', "").contains(&harness.nodes.to_string()),
        "the plan does not change every node: {plan}"
    );
    Ok(started.elapsed().as_secs_f64())
}

pub async fn reconnect(harness: &mut Harness<'_>) -> Result<()> {
    let mut system = harness.idle_system().await?;
    let (mut audit, started) = (harness.cluster.audit()?, Instant::now());
    crate::fleet::connect(
        &mut system.fleet,
        &harness.cluster,
        &harness.setup.address,
        Duration::ZERO,
    )
    .await?;
    harness.until_accepted(&system.fleet).await?;
    harness.until_current(&system.master).await?;
    harness.record(figures::RECONNECT, started.elapsed().as_secs_f64())?;
    let requests = audit.counts()?.about_one_node;
    harness.record(figures::RECONNECT_REQUESTS, requests as f64)?;
    (harness.progress).log(&format!("  {} tries refused", system.fleet.failures()));
    harness.record(figures::MEMORY, system.master.process.peak_mib()?)?;
    harness.system = Some(system);
    Ok(())
}

/// Measures from the old master's SIGTERM until the new one has every report and an empty queue.
pub async fn restart(harness: &mut Harness<'_>) -> Result<()> {
    let mut system = harness.idle_system().await?;
    let (mut audit, started) = (harness.cluster.audit()?, Instant::now());
    system.master.stop().await?;
    system.master = Master::start(&harness.setup, &harness.cluster, harness.progress, 0).await?;
    harness.until_current(&system.master).await?;
    harness.record(figures::RESTART, started.elapsed().as_secs_f64())?;
    let requests = audit.counts()?.about_one_node;
    harness.record(figures::RESTART_REQUESTS, requests as f64)?;
    harness.system = Some(system);
    Ok(())
}
