//! What `--parallelism` and `--max-qps` do to a rollout, and to single reports in the midst of it.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::{
    harness::{FAST_POLL, Harness, System},
    probes::{Probes, percentile},
    process,
    results::Point,
};

const PARALLELISM: [u32; 6] = [1, 2, 5, 10, 50, 200];
/// 0, which means no limit, comes last so that the backlog that the sweep leaves drains quickly.
const MAX_QPS: [u32; 3] = [100, 200, 0];
/// Long enough to use up the rate limiter's burst.
const WARM_UP: Duration = Duration::from_secs(2);
const WINDOW: Duration = Duration::from_secs(5);

pub async fn all(harness: &mut Harness<'_>) -> Result<()> {
    let mut system = harness.idle_system(0).await?;
    for max_qps in MAX_QPS {
        system.master.stop().await?;
        drop(system.fleet);
        system = harness.launch(&harness.reports, max_qps).await?;
        harness.until_accepted(&system.fleet).await?;
        // The backlog from the previous master would delay the probes.
        harness.until_current(&system.master).await?;
        for parallelism in PARALLELISM {
            let point = measure(harness, &system, parallelism).await?;
            harness.progress.log(&format!("  {point}"));
            harness.results.add_point(point)?;
        }
    }
    system.master.stop().await
}

async fn measure(harness: &Harness<'_>, system: &System, parallelism: u32) -> Result<Point> {
    let mut admin = harness.setup.admin(&harness.cluster);
    process::output(admin.args(["resize", &parallelism.to_string()])).await?;
    harness.progress.step("rollouts", 1);
    let mut probes = Probes::new(harness, &system.fleet).await?;
    let measure = async {
        sleep(WARM_UP).await;
        let (mut audit, started) = (harness.cluster.audit()?, Instant::now());
        let window = async {
            sleep(WINDOW).await;
            Ok(audit.counts()?.node_patches as f64 / started.elapsed().as_secs_f64())
        };
        probes.during(window).await
    };
    let writes_a_second = tokio::select! {
        Err(error) = keep_rolling_out(harness) => return Err(error),
        rate = measure => rate?,
    };
    Ok(Point {
        max_qps: system.master.max_qps,
        parallelism,
        writes_a_second,
        median_ms: percentile(&probes.samples, 50),
        p99_ms: percentile(&probes.samples, 99),
    })
}

/// Changes the rule whenever a quarter of the nodes have it, so that the queue never runs dry.
async fn keep_rolling_out(harness: &Harness<'_>) -> Result<()> {
    loop {
        let mut audit = harness.cluster.audit()?;
        harness.roll_out().await?;
        while audit.counts()?.node_patches < harness.nodes.div_ceil(4) {
            sleep(FAST_POLL).await;
        }
    }
}
