//! What the master does to a GPU node: cordons, and the startup taint.

use serde_json::json;

use super::{GPU, install, visible};
use crate::{
    e2e::{Process, nodemark, run, until},
    fake_nvml::{FakeNvml, Machine},
    support::{Lab, NODE},
};

/// Retries an admin command until it succeeds, since the master that `Lab::master` has started may
/// not lead yet.
pub async fn admin(arguments: &[&str]) -> String {
    let mut command = nodemark(&["admin", "--master=127.0.0.1:8443"]);
    command.args(arguments).env("KUBECONFIG", Lab::kubeconfig());
    let mut printed = String::new();
    until(&format!("admin {arguments:?} succeeds"), async || {
        let output = run(&mut command).await;
        eprint!("{}", output.stderr);
        printed = output.stdout;
        output.code == 0
    })
    .await;
    printed
}

pub async fn until_admin_prints(arguments: &[&str], expected_text: &str) {
    let is_printed = async || admin(arguments).await.contains(expected_text);
    until(
        &format!("admin {arguments:?} says {expected_text}"),
        is_printed,
    )
    .await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_cordon_leaves_a_running_pod_and_outlives_master_and_worker() {
    let lab = Lab::acquire().await;
    let (_nvml, mut without_master) = install(&lab, Machine::a100s(2)).await;
    let master = lab.master(&[]).await;
    let mut worker = Process::start(&mut lab.worker_of(&master));
    let pod = lab.pod("holder", json!({GPU: 1})).await;
    let held = visible(&pod).await;
    until_admin_prints(&["gpu", "list"], &held).await;
    admin(&["status", "--wait"]).await;
    let labels = lab.node().await["metadata"]["labels"].take();

    admin(&["gpu", "cordon", NODE, &held]).await;
    lab.until_allocatable(GPU, 1).await;
    drop(master);
    worker.kill().await;
    lab.until_allocatable(GPU, 0).await;
    let mut worker = Process::start(&mut without_master);
    lab.until_allocatable(GPU, 1).await;
    assert!(!worker.log().contains(r#""healthy":2"#));

    // Delete the worker's saved cordon, so that only the master remembers it.
    worker.kill().await;
    lab.until_allocatable(GPU, 0).await;
    std::fs::remove_file(lab.root.join("var/lib/nodemark/lab/nvidia/choice.json")).unwrap();
    let master = lab.master(&[]).await;
    let worker = Process::start(&mut lab.worker_of(&master));
    worker.until_logged(r#""cordoned":1"#).await;
    lab.until_allocatable(GPU, 1).await;
    assert_eq!(visible(&pod).await, held);

    admin(&["gpu", "uncordon", NODE, &held]).await;
    lab.until_allocatable(GPU, 2).await;
    assert_eq!(lab.node().await["metadata"]["labels"], labels);
    let events = lab.get("/api/v1/events?fieldSelector=reason=DeviceUnhealthy");
    assert!(!events.await.to_string().contains("cordon"));
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn the_startup_taint_stays_until_the_gpus_are_allocatable() {
    const TAINT: &str = "example.com/starting";
    let lab = Lab::acquire().await;
    lab.until_allocatable(GPU, 0).await;
    let nvml = FakeNvml::install(&lab.root, Machine::a100s(3));
    let taint = format!("{TAINT}:NoSchedule");
    lab.kubectl(&["taint", "node", NODE, &taint]).await;
    let is_tainted = async || lab.node().await["spec"].to_string().contains(TAINT);
    let master = lab.master(&["--startup-taint", TAINT]).await;
    let mut worker = lab.worker_of(&master);
    worker.args(["--gpu-operator", "--nvml-library"]);
    let _worker = Process::start(worker.arg(nvml.library()));

    let labels = async || lab.node().await["metadata"]["labels"].take();
    let is_labelled = async || labels().await["nvidia.com/gpu.count"] == "3";
    until("the GPUs are labelled", is_labelled).await;
    until_admin_prints(&["node", NODE], "validations/driver-ready").await;
    admin(&["status", "--wait"]).await;
    assert!(is_tainted().await);

    lab.write(
        "run/nvidia/validations/driver-ready",
        "NVIDIA_DRIVER_ROOT=/",
    );
    lab.write("run/nvidia/validations/toolkit-ready", "");
    until("the taint is gone", async || !is_tainted().await).await;
    assert_eq!(lab.count("allocatable", GPU).await, 3);
}
