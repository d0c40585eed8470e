//! Three minutes in which nothing changes, for the master and for one real worker.

use std::{fs::File, time::Duration};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    process::Child,
    time::{Instant, interval},
};

use crate::{
    figures, fleet,
    harness::{FAST_POLL, Harness},
    machines,
    master::Master,
    process::{self, Process},
};

/// Long enough to include the master's ping of each worker, which is the least frequent periodic
/// task of either.
const WINDOW: Duration = Duration::from_secs(182);
/// How often a kubelet writes its Node's status when nothing has changed.
const HEARTBEAT: Duration = Duration::from_mins(5);
const SCRAPE: Duration = Duration::from_secs(15);
const REAL_NODE: &str = "this-machine";

pub async fn run(harness: &mut Harness<'_>) -> Result<()> {
    let system = harness.idle_system(0).await?;
    let node = json!({"metadata": {"name": REAL_NODE}});
    harness.cluster.add_node(REAL_NODE, &node).await?;
    let measured = measure(harness, &system.master).await;
    process::output(
        harness
            .cluster
            .kubectl()
            .args(["delete", "node", REAL_NODE]),
    )
    .await?;
    harness.system = Some(system);
    measured
}

async fn measure(harness: &mut Harness<'_>, master: &Master) -> Result<()> {
    let mut child = start_worker(harness).await?;
    let worker = Process(child.id().context("the worker has ended")?);
    let mut audit = harness.cluster.audit()?;
    let before = (master.process.cpu_seconds()?, worker.cpu_seconds()?);
    let started = Instant::now();
    tokio::select! {
        Err(error) = send_heartbeats(harness) => return Err(error),
        Err(error) = scrape_metrics(master) => return Err(error),
        () = wait(harness) => {}
    }
    let percent = 100.0 / started.elapsed().as_secs_f64();
    let master_cpu = (master.process.cpu_seconds()? - before.0) * percent;
    let worker_cpu = (worker.cpu_seconds()? - before.1) * percent;
    harness.record(figures::IDLE_CPU, master_cpu)?;
    harness.record(figures::IDLE_WRITES, audit.counts()?.node_patches as f64)?;
    ensure!(
        worker.children()?.is_empty(),
        "the worker has loaded NVML, so its figures are not those without"
    );
    harness.record(figures::WORKER_OWN_MEMORY, worker.anonymous_mib()?)?;
    harness.record(figures::WORKER_MEMORY, worker.peak_mib()?)?;
    harness.record(figures::WORKER_CPU, worker_cpu)?;
    Ok(child.kill().await?)
}

/// Starts a real worker, and returns when its Node is labelled. It reads this machine's hardware,
/// but touches no kubelet that may run here.
async fn start_worker(harness: &Harness<'_>) -> Result<Child> {
    let cluster = &harness.cluster;
    let mut audit = cluster.audit()?;
    let mut worker = process::command(&harness.setup.binary);
    worker.args(["worker", "--node-name", REAL_NODE, "--nvidia-labels-only"]);
    worker.args(["--http-listen", "127.0.0.1:0"]);
    worker.args(fleet::connection_flags(
        cluster,
        &harness.setup.address,
        REAL_NODE,
    ));
    for flag in ["--features-dir", "--state-dir", "--kubelet-dir"] {
        // The worker watches the parent folder for a `custom.d`, so keep it apart from the
        // cluster's logs, which would wake it.
        let folder = cluster.path("worker").join(flag.trim_start_matches('-'));
        std::fs::create_dir_all(&folder)?;
        worker.arg(flag).arg(folder);
    }
    let log = File::create(harness.results.folder().join("worker.log"))?;
    let worker = worker.stderr(log).spawn()?;
    let is_labelled = async || Ok(audit.counts()?.written.contains(REAL_NODE).into());
    (harness
        .progress
        .until("a real worker", 1, FAST_POLL, is_labelled))
    .await?;
    Ok(worker)
}

async fn wait(harness: &Harness<'_>) {
    let seconds = WINDOW.as_secs().try_into().unwrap_or(usize::MAX);
    harness.progress.step("seconds", seconds);
    let mut clock = interval(Duration::from_secs(1));
    for _ in 0..=seconds {
        clock.tick().await;
        harness.progress.advance();
    }
}

async fn send_heartbeats(harness: &Harness<'_>) -> Result<()> {
    let mut clock = interval(HEARTBEAT / u32::try_from(harness.nodes)?);
    for index in (0..harness.nodes).cycle() {
        clock.tick().await;
        let now = format!("{:.0}", Timestamp::now());
        let beats = machines::CONDITIONS.map(|it| json!({"type": it, "lastHeartbeatTime": now}));
        let body = json!({"status": {"conditions": beats}}).to_string();
        let name = machines::name(index);
        let path = format!("/api/v1/nodes/{name}/status?fieldManager=kubelet");
        let kind = "application/strategic-merge-patch+json";
        let _: IgnoredAny = (harness
            .cluster
            .admin
            .send("PATCH", &path, kind, body.into()))
        .await?;
    }
    Ok(())
}

async fn scrape_metrics(master: &Master) -> Result<()> {
    let mut clock = interval(SCRAPE);
    loop {
        clock.tick().await;
        master.get("/metrics").await?;
    }
}
