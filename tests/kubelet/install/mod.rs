//! The chart and the kustomize base, installed as they are shipped.
//!
//! Nothing in them is overridden. The lab builds the image that they name, and `network` stands in
//! for DNS and kube-proxy.

mod customized;
mod dra;
mod installation;
mod network;
mod operator;
mod ownership;
mod placement;

use installation::Installation;
use serde_json::{Value, json};

use crate::{
    e2e::{Host, ROOT, feature},
    fake_nvml::{FakeNvml, Machine},
};

const GPU: &str = "nvidia.com/gpu";
const RULE: &str = "
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata: {name: evict}
spec:
  rules:
    - name: evict
      taints: [{key: example.com/evict, effect: NoExecute}]";

/// Waits for the Node's labels, and returns them. They must describe the host, not the worker's
/// image.
async fn until_labelled(installation: &Installation) -> Value {
    installation.until_rolled_out().await;
    installation.admin(&["status", "--wait"]).await;
    let labels = installation.labels().await;
    for name in [
        "kernel-version.full",
        "system-os_release.ID",
        "cpu-model.id",
    ] {
        assert!(labels[feature(name)].is_string(), "no {name} in {labels}");
    }
    assert_eq!(installation.status().await["warnings"], json!([]));
    labels
}

async fn assert_rolling_restart_writes_nothing(installation: &Installation) {
    let (labels, writes) = (
        installation.labels().await,
        installation.node_writes().await,
    );
    assert!(writes > 0);
    let old = (
        installation.pods("master").await,
        installation.pods("worker").await,
    );
    assert_eq!((old.0.len(), old.1.len()), (2, 1));
    installation
        .kubectl(&["rollout", "restart", "deployment,daemonset"])
        .await;
    installation.until_rolled_out().await;
    assert!(old.0.is_disjoint(&installation.pods("master").await));
    assert!(old.1.is_disjoint(&installation.pods("worker").await));
    assert_eq!(installation.node_writes().await, writes);
    assert_eq!(installation.labels().await, labels);
}

/// Pauses, runs `upgrade`, which replaces every pod, and resumes. Asserts that the pause, the CA
/// and the labels survive.
async fn upgrade_while_paused(installation: &Installation, upgrade: impl Future<Output = ()>) {
    let ca = async || {
        let get = ["get", "secret/nodemark-ca", "-o", "jsonpath={.data}"];
        installation.kubectl(&get).await
    };
    let before = (ca().await, installation.labels().await);
    let masters = installation.pods("master").await;
    installation.admin(&["pause"]).await;
    upgrade.await;
    installation.until_rolled_out().await;
    assert!(masters.is_disjoint(&installation.pods("master").await));
    assert_eq!(installation.status().await["paused"], true);
    assert_eq!((ca().await, installation.labels().await), before);
    installation.admin(&["resume"]).await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn the_kustomize_base_labels_the_node_and_restarts_without_a_write() {
    let installation = Installation::new("nodemark").await;
    let deploy = format!("{ROOT}/deploy");
    installation.kubectl(&["apply", "-k", &deploy]).await;
    until_labelled(&installation).await;
    assert_rolling_restart_writes_nothing(&installation).await;

    upgrade_while_paused(&installation, async {
        let file = format!("{}/test", Host::FEATURES_DIR);
        installation.lab.write(&file, "late=true\n");
        installation.kubectl(&["apply", "-k", &deploy]).await;
        installation
            .kubectl(&["rollout", "restart", "deployment,daemonset"])
            .await;
    })
    .await;
    installation
        .until("the Node has what waited", async || {
            installation.labels().await[feature("late")] == "true"
        })
        .await;
    installation.assert_nothing_forbidden();

    installation.lab.apply(RULE).await;
    let labels = installation.labels().await;
    let base = format!("{deploy}/base");
    installation
        .kubectl(&["delete", "--wait=false", "-k", &base])
        .await;
    installation
        .until("the masters have gone", async || {
            installation.pods("master").await.is_empty()
        })
        .await;
    installation
        .kubectl(&["get", "nodefeaturerule/evict"])
        .await;
    assert_eq!(installation.labels().await, labels);
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn the_chart_installs_upgrades_and_uninstalls() {
    let installation = Installation::new("hardware").await;
    let unprivileged = "--set-json=worker.plugins=[]";
    let install = ["install", "any-name", ".", "--create-namespace"];
    installation
        .helm(&[&install[..], &[unprivileged]].concat())
        .await;
    let labels = until_labelled(&installation).await;
    assert_rolling_restart_writes_nothing(&installation).await;

    let driver = installation.lab.root.join("home/kubernetes");
    let _nvml = FakeNvml::install(&driver, Machine::a100s(2));
    let values = json!({
        "parallelism": 3,
        "pruneOnUninstall": true,
        "topology": {"enabled": true},
        "master": {"config": {"enableTaints": true}},
        "worker": {"extraArgs": ["--nvml-library=/host/home/kubernetes/usr/lib64/libnvidia-ml.so.1"]},
    });
    let values = installation.lab.file("values.json", &values.to_string());
    let upgrade = ["upgrade", "any-name", ".", "--values", &values];
    upgrade_while_paused(&installation, installation.helm(&upgrade)).await;
    assert_eq!(installation.status().await["parallelism"], 3);
    installation.lab.until_allocatable(GPU, 2).await;
    let mut now = Value::Null;
    installation
        .until("the GPUs are labelled", async || {
            now = installation.labels().await;
            now["nvidia.com/gpu.count"] == "2"
        })
        .await;
    // Apart from the GPUs, a worker that mounts the whole host finds the same labels as the
    // unprivileged one did.
    (now.as_object_mut().unwrap()).retain(|key, _| !key.starts_with("nvidia.com/"));
    assert_eq!(now, labels);
    installation
        .kubectl(&["wait", "--for=create", "noderesourcetopology/lab"])
        .await;

    let job = installation.lab.pod("job", json!({GPU: 1})).await;
    let visible = job.shell("echo $NVIDIA_VISIBLE_DEVICES").await;
    assert!(visible.starts_with("GPU-"), "{visible}");
    let pods = async || {
        (
            installation.pods("master").await,
            installation.pods("worker").await,
        )
    };
    let before = pods().await;
    installation.lab.apply(RULE).await;
    installation
        .lab
        .kubectl(&["wait", "--for=delete", "pod/job", "--timeout=60s"])
        .await;
    installation.until_rolled_out().await;
    assert_eq!(pods().await, before);
    installation.assert_nothing_forbidden();

    installation.helm(&["uninstall", "any-name"]).await;
    let node = installation.lab.node().await;
    let left = format!("{} {}", node["metadata"]["labels"], node["spec"]);
    for ours in ["feature.node", "nvidia.com", "example.com/evict"] {
        assert!(!left.contains(ours), "{left}");
    }
    installation
        .kubectl(&["get", "nodefeaturerule/evict"])
        .await;
}
