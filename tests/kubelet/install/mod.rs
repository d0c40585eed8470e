//! The chart and the kustomize base, installed as they are shipped.
//!
//! Nothing in them is overridden. The lab builds the image that they name, and `network` stands in
//! for DNS and kube-proxy.

mod network;
mod operator;
mod ownership;
mod placement;
mod site;

use serde_json::{Value, json};
use site::Site;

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

/// The Node's labels, once it has them. They are those of the host, not of the worker's image.
async fn until_labelled(site: &Site) -> Value {
    site.until_rolled_out().await;
    site.admin(&["status", "--wait"]).await;
    let labels = site.labels().await;
    for name in [
        "kernel-version.full",
        "system-os_release.ID",
        "cpu-model.id",
    ] {
        assert!(labels[feature(name)].is_string(), "no {name} in {labels}");
    }
    assert_eq!(site.status().await["warnings"], json!([]));
    labels
}

async fn a_rolling_restart_writes_nothing(site: &Site) {
    let (labels, writes) = (site.labels().await, site.node_writes().await);
    assert!(writes > 0);
    let old = (site.pods("master").await, site.pods("worker").await);
    assert_eq!((old.0.len(), old.1.len()), (2, 1));
    site.kubectl(&["rollout", "restart", "deployment,daemonset"])
        .await;
    site.until_rolled_out().await;
    assert!(old.0.is_disjoint(&site.pods("master").await));
    assert!(old.1.is_disjoint(&site.pods("worker").await));
    assert_eq!(site.node_writes().await, writes);
    assert_eq!(site.labels().await, labels);
}

/// Pauses, has `upgrade` replace every pod, and resumes. The pause and the CA outlive that.
async fn in_a_pause(site: &Site, upgrade: impl Future<Output = ()>) {
    let ca = async || {
        let get = ["get", "secret/nodemark-ca", "-o", "jsonpath={.data}"];
        site.kubectl(&get).await
    };
    let before = (ca().await, site.labels().await);
    let masters = site.pods("master").await;
    site.admin(&["pause"]).await;
    upgrade.await;
    site.until_rolled_out().await;
    assert!(masters.is_disjoint(&site.pods("master").await));
    assert_eq!(site.status().await["paused"], true);
    assert_eq!((ca().await, site.labels().await), before);
    site.admin(&["resume"]).await;
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn the_kustomize_base_labels_the_node_and_restarts_without_a_write() {
    let site = Site::new("nodemark").await;
    let deploy = format!("{ROOT}/deploy");
    site.kubectl(&["apply", "-k", &deploy]).await;
    until_labelled(&site).await;
    a_rolling_restart_writes_nothing(&site).await;

    in_a_pause(&site, async {
        let file = format!("{}/test", Host::FEATURES_DIR);
        site.lab.write(&file, "late=true\n");
        site.kubectl(&["apply", "-k", &deploy]).await;
        site.kubectl(&["rollout", "restart", "deployment,daemonset"])
            .await;
    })
    .await;
    site.until("the Node has what waited", async || {
        site.labels().await[feature("late")] == "true"
    })
    .await;
    site.assert_nothing_forbidden();

    site.lab.apply(RULE).await;
    let labels = site.labels().await;
    let base = format!("{deploy}/base");
    site.kubectl(&["delete", "--wait=false", "-k", &base]).await;
    site.until("the masters have gone", async || {
        site.pods("master").await.is_empty()
    })
    .await;
    site.kubectl(&["get", "nodefeaturerule/evict"]).await;
    assert_eq!(site.labels().await, labels);
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn the_chart_installs_upgrades_and_uninstalls() {
    let site = Site::new("hardware").await;
    let unprivileged = "--set-json=worker.plugins=[]";
    let install = ["install", "any-name", ".", "--create-namespace"];
    site.helm(&[&install[..], &[unprivileged]].concat()).await;
    let labels = until_labelled(&site).await;
    a_rolling_restart_writes_nothing(&site).await;

    let driver = site.lab.root.join("home/kubernetes");
    let _nvml = FakeNvml::install(&driver, Machine::a100s(2));
    let values = json!({
        "parallelism": 3,
        "pruneOnUninstall": true,
        "topology": {"enabled": true},
        "master": {"config": {"enableTaints": true}},
        "worker": {"extraArgs": ["--nvml-library=/host/home/kubernetes/usr/lib64/libnvidia-ml.so.1"]},
    });
    let values = site.lab.file("values.json", &values.to_string());
    let upgrade = ["upgrade", "any-name", ".", "--values", &values];
    in_a_pause(&site, site.helm(&upgrade)).await;
    assert_eq!(site.status().await["parallelism"], 3);
    site.lab.until_allocatable(GPU, 2).await;
    let mut now = Value::Null;
    site.until("the GPUs are labelled", async || {
        now = site.labels().await;
        now["nvidia.com/gpu.count"] == "2"
    })
    .await;
    // The few folders that an unprivileged worker gets show as much as the whole host does.
    (now.as_object_mut().unwrap()).retain(|key, _| !key.starts_with("nvidia.com/"));
    assert_eq!(now, labels);
    site.kubectl(&["wait", "--for=create", "noderesourcetopology/lab"])
        .await;

    let job = site.lab.pod("job", json!({GPU: 1})).await;
    let visible = job.shell("echo $NVIDIA_VISIBLE_DEVICES").await;
    assert!(visible.starts_with("GPU-"), "{visible}");
    let pods = async || (site.pods("master").await, site.pods("worker").await);
    let before = pods().await;
    site.lab.apply(RULE).await;
    site.lab
        .kubectl(&["wait", "--for=delete", "pod/job", "--timeout=60s"])
        .await;
    site.until_rolled_out().await;
    assert_eq!(pods().await, before);
    site.assert_nothing_forbidden();

    site.helm(&["uninstall", "any-name"]).await;
    let node = site.lab.node().await;
    let left = format!("{} {}", node["metadata"]["labels"], node["spec"]);
    for ours in ["feature.node", "nvidia.com", "example.com/evict"] {
        assert!(!left.contains(ours), "{left}");
    }
    site.kubectl(&["get", "nodefeaturerule/evict"]).await;
}
