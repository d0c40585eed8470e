//! Scenarios on a cluster that is already labelled.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, interval};

use crate::{
    figures,
    harness::Harness,
    master::{DEFAULT_MAX_QPS, Master},
    probes::{self, Probes, SAMPLES, percentile},
};

pub async fn latency(harness: &mut Harness<'_>) -> Result<()> {
    let system = harness.idle_system(0).await?;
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

pub async fn reconnect(harness: &mut Harness<'_>) -> Result<()> {
    let mut system = harness.idle_system(0).await?;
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
    let mut system = harness.idle_system(0).await?;
    let (mut audit, started) = (harness.cluster.audit()?, Instant::now());
    let (accepted, failures) = (system.fleet.accepted(), system.fleet.failures());
    system.master.stop().await?;
    system.master = Master::start(
        &harness.setup,
        &harness.cluster,
        harness.progress,
        DEFAULT_MAX_QPS,
    )
    .await?;
    harness
        .until_accepted_beyond(&system.fleet, accepted)
        .await?;
    harness.until_current(&system.master).await?;
    harness.record(figures::RESTART, started.elapsed().as_secs_f64())?;
    let failures = system.fleet.failures() - failures;
    (harness.progress).log(&format!("  {failures} streams ended or tries failed"));
    let requests = audit.counts()?.about_one_node;
    harness.record(figures::RESTART_REQUESTS, requests as f64)?;
    harness.system = Some(system);
    Ok(())
}
