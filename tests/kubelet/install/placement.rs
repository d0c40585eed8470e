//! Where the real scheduler puts masters, which tolerate every taint.

use std::collections::BTreeMap;

use serde_json::json;

use super::Installation;
use crate::support::NODE;

const RULE: &str = "
apiVersion: nfd.k8s-sigs.io/v1alpha1
kind: NodeFeatureRule
metadata: {name: mistake}
spec:
  rules:
    - name: mistake
      taints:
        - {key: example.com/mistake, effect: NoExecute}
        - {key: example.com/mistake, effect: NoSchedule}";
const MASTERS: &str = "--selector=app.kubernetes.io/component=master";

async fn install(values: &[&str]) -> Installation {
    let installation = Installation::new("nodemark").await;
    let install = ["install", "nodemark", ".", "--create-namespace"];
    let fixed = ["--set-json=worker.plugins=[]"];
    installation
        .helm(&[&install[..], &fixed, values].concat())
        .await;
    installation.until_rolled_out().await;
    installation
}

async fn until_taints(installation: &Installation, count: usize) {
    installation
        .until(&format!("the Node has {count} taints"), async || {
            let node = installation.lab.node().await;
            node["spec"]["taints"].as_array().map_or(0, Vec::len) == count
        })
        .await;
}

/// Waits until the masters that are not terminating are on exactly these nodes.
async fn until_masters_on(installation: &Installation, expected: [&str; 2]) {
    let path =
        "/api/v1/namespaces/nodemark/pods?labelSelector=app.kubernetes.io/component%3Dmaster";
    installation
        .until(&format!("masters are on {expected:?}"), async || {
            let pods = installation.lab.get(path).await;
            let mut nodes: Vec<_> = (pods["items"].as_array().unwrap().iter())
                .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
                .filter_map(|pod| pod["spec"]["nodeName"].as_str())
                .collect();
            nodes.sort_unstable();
            nodes == expected
        })
        .await;
}

/// Creates a Node with no kubelet, so its pods are scheduled but never start or finish terminating.
async fn add_node(installation: &Installation, name: &str, cpu: &str, memory: &str) {
    let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/hostname": name});
    let resources = BTreeMap::from([("cpu", cpu), ("memory", memory), ("pods", "110")]);
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": resources, "allocatable": resources},
    });
    installation.lab.apply(&node.to_string()).await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_new_master_starts_and_removes_a_taint_that_every_node_has() {
    // The user's tolerations are added to the chart's.
    let own = r#"--set-json=master.tolerations=[{"key":"example.com/own","operator":"Exists"}]"#;
    let installation = install(&["--set=master.config.enableTaints=true", own]).await;
    let masters = installation.pods("master").await;
    installation.lab.apply(RULE).await;
    until_taints(&installation, 2).await;

    installation.kubectl(&["delete", "pods", MASTERS]).await;
    installation.until_rolled_out().await;
    assert!(masters.is_disjoint(&installation.pods("master").await));
    until_taints(&installation, 2).await;
    installation
        .kubectl(&["delete", "nodefeaturerule/mistake"])
        .await;
    until_taints(&installation, 0).await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_master_leaves_a_drained_or_dead_node_and_its_replacement_goes_elsewhere() {
    let term = json!({"matchExpressions": [{"key": "retired", "operator": "DoesNotExist"}]});
    let affinity =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let affinity = format!("--set-json=master.affinity.nodeAffinity={affinity}");
    let installation = install(&[&affinity]).await;
    // These Nodes are so small that, without the anti-affinity, the scheduler would prefer the node
    // that is being drained.
    add_node(&installation, "a", "400m", "1536Mi").await;
    add_node(&installation, "b", "400m", "1536Mi").await;
    // The lab has no disruption controller, without which no eviction is allowed.
    let drain = ["drain", NODE, "--ignore-daemonsets", "--disable-eviction"];
    installation.kubectl(&drain).await;
    until_masters_on(&installation, ["a", "b"]).await;

    // Without this label, the scheduler could pick the cordoned node again now that it has no
    // master.
    installation
        .kubectl(&["label", "node", NODE, "retired=true"])
        .await;
    add_node(&installation, "c", "200m", "768Mi").await;
    // Taint the Node as the node controller does when a node dies.
    let dead = ["NoSchedule", "NoExecute"].map(|it| format!("node.kubernetes.io/unreachable:{it}"));
    installation
        .kubectl(&["taint", "node", "a", &dead[0], &dead[1]])
        .await;
    until_masters_on(&installation, ["b", "c"]).await;
    assert_eq!(
        installation.pods("master").await.len(),
        3,
        "one pod was replaced"
    );
}
