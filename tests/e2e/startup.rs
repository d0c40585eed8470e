//! The startup taint. `tests/kubelet` tests it with GPUs that a real kubelet counts.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use crate::support::{Cluster, Master, RawWorker, feature, nodemark, run, until};

const TAINT: &str = "startup-taint.cluster-autoscaler.kubernetes.io/nodemark";

#[tokio::test]
async fn only_the_startup_taint_is_removed_once_labels_and_gpus_are_ready() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", &format!("startupTaint: {TAINT}"));
    let master = Master::start(&cluster, &["--config", &config]).await;
    let mut plain = RawWorker::new(&cluster, &master, "plain").await;
    let mut gpu = RawWorker::new(&cluster, &master, "gpu").await;
    for node in ["plain", "gpu"] {
        for key in [TAINT, "example.com/other"] {
            let taint = json!({"key": key, "effect": "NoSchedule"});
            cluster.add_taint(node, taint).await;
        }
    }
    let waiting = |what| format!(r#"startup_taint_nodes{{waiting_for="{what}"}}"#);
    master.until_metric(&waiting("worker"), 2).await;
    (master.until_prints(&["explain", "gpu"], "waits for its worker")).await;

    let (audit, other) = (cluster.audit().await, "['example.com/other=:NoSchedule']");
    plain.report(&[("a", "1")]).await;
    cluster.until_node_has("plain", "taints", other).await;
    assert_eq!(cluster.labels("plain").await[&feature("a")], "1");
    master.idle().await;
    assert_eq!(audit.nodes().await, ["patch plain 200"; 2]);

    gpu.list_gpus(&["GPU-1", "GPU-2"]).await;
    gpu.report(&[("a", "1")]).await;
    cluster.until_label("gpu", &feature("a"), Some("1")).await;
    let explain = ["explain", "gpu", TAINT];
    (master.until_prints(&explain, "does not count nvidia.com/gpu")).await;
    cluster
        .set_device_counts("gpu", "nvidia.com/gpu", 2, 0)
        .await;
    master.until_prints(&explain, "is allocatable").await;
    master.idle().await;
    assert_eq!(master.metric(&waiting("gpus")).await, 1);
    cluster
        .set_device_counts("gpu", "nvidia.com/gpu", 2, 1)
        .await;
    cluster.until_node_has("gpu", "taints", other).await;
    master.until_metric(&waiting("gpus"), 0).await;
}

#[tokio::test]
async fn a_wait_counts_from_when_the_taint_was_first_seen_even_if_nobody_asked() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--startup-taint", TAINT]).await;
    let taint = json!({"key": TAINT, "effect": "NoSchedule"});
    cluster.add_node("n0").await;
    cluster.add_taint("n0", taint.clone()).await;
    (master.until_prints(&["explain", "n0"], "waits for its worker")).await;
    let seen = Instant::now();
    until("2 s have passed", async || {
        seen.elapsed() > Duration::from_secs(2)
    })
    .await;
    let oldest = async || master.status().await["startup"][0]["oldestSeconds"].as_u64();
    assert!(oldest().await >= Some(2));

    // A taint that is set again starts a new wait.
    let again = Instant::now();
    (cluster.patch_node("n0", json!({"spec": {"taints": []}}))).await;
    (cluster.patch_node("n0", json!({"spec": {"taints": [taint]}}))).await;
    until("the wait is new", async || {
        oldest()
            .await
            .is_some_and(|it| it <= again.elapsed().as_secs())
    })
    .await;
}

#[tokio::test]
async fn the_startup_taint_must_be_a_bare_key_that_kubernetes_does_not_own() {
    for (key, expected_text) in [
        ("node.kubernetes.io/not-ready", "for Kubernetes to remove"),
        ("example.com/a:NoSchedule", "key alone"),
    ] {
        let refused = run(&mut nodemark(&["master", "--startup-taint", key])).await;
        refused.fails(2, &["--startup-taint", expected_text]);
    }
}
