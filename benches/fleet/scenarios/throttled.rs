//! How long a master takes to load from a busy API server, beside kubectl.

use anyhow::{Result, ensure};
use tokio::time::Instant;

use crate::{
    figures,
    harness::Harness,
    master::{Master, Setup},
    process,
    relay::Relay,
    subject::Subject,
};

/// The share of requests that get a 429.
const REFUSED: f64 = 0.2;
/// Chance decides most of one run's time, so each round is several runs, and its figure is their mean.
const RUNS_PER_ROUND: usize = 10;

pub async fn run(harness: &mut Harness<'_>) -> Result<()> {
    harness.clear().await?;
    let relay = Relay::start(&harness.cluster, REFUSED).await?;
    // This fills kubectl's cache of the API's resources.
    kubectl(harness, &relay).await?;
    let mut seconds = 0.0;
    for _ in 0..RUNS_PER_ROUND {
        seconds += match harness.subject {
            Subject::Bare => kubectl(harness, &relay).await?,
            Subject::Current | Subject::Old => master(harness, &relay).await?,
        };
    }
    harness.record(figures::THROTTLED, seconds / RUNS_PER_ROUND as f64)
}

/// The seconds from a master's start until it has loaded, leads and is ready.
async fn master(harness: &Harness<'_>, relay: &Relay) -> Result<f64> {
    let setup = Setup {
        kubeconfig: relay.kubeconfig.clone(),
        ..harness.setup.clone()
    };
    let started = Instant::now();
    let master = Master::start(&setup, &harness.cluster, harness.progress, 0).await?;
    let seconds = started.elapsed().as_secs_f64();
    let (metrics, nodes) = (master.get("/metrics").await?, harness.nodes);
    let has_all = metrics.contains(&format!("\nnodemark_master_nodes {nodes}\n"));
    ensure!(has_all, "the master is ready, but does not lead all Nodes");
    master.stop().await?;
    Ok(seconds)
}

/// The seconds that kubectl takes to read every Node whole, and to print only the names.
async fn kubectl(harness: &Harness<'_>, relay: &Relay) -> Result<f64> {
    let mut kubectl = harness.cluster.kubectl();
    kubectl.env("KUBECONFIG", &relay.kubeconfig);
    let started = Instant::now();
    let names = process::output(kubectl.args(["get", "nodes", "-o", "name"])).await?;
    ensure!(
        names.lines().count() == harness.nodes,
        "kubectl lacks Nodes"
    );
    Ok(started.elapsed().as_secs_f64())
}
