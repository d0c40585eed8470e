//! Where the real scheduler puts masters, which tolerate every taint.

use std::collections::BTreeMap;

use serde_json::json;

use super::Site;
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

async fn install(values: &[&str]) -> Site {
    let site = Site::new("nodemark").await;
    let install = ["install", "nodemark", ".", "--create-namespace"];
    let fixed = ["--set-json=worker.plugins=[]"];
    site.helm(&[&install[..], &fixed, values].concat()).await;
    site.until_rolled_out().await;
    site
}

async fn until_taints(site: &Site, count: usize) {
    site.until(&format!("the Node has {count} taints"), async || {
        let node = site.lab.node().await;
        node["spec"]["taints"].as_array().map_or(0, Vec::len) == count
    })
    .await;
}

/// Waits until the masters that are not terminating are on exactly these nodes.
async fn until_masters_on(site: &Site, expected: [&str; 2]) {
    let path =
        "/api/v1/namespaces/nodemark/pods?labelSelector=app.kubernetes.io/component%3Dmaster";
    site.until(&format!("masters are on {expected:?}"), async || {
        let pods = site.lab.get(path).await;
        let mut nodes: Vec<_> = (pods["items"].as_array().unwrap().iter())
            .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
            .filter_map(|pod| pod["spec"]["nodeName"].as_str())
            .collect();
        nodes.sort_unstable();
        nodes == expected
    })
    .await;
}

/// A Node with no kubelet, so its pods are scheduled but never start or finish terminating.
async fn add_node(site: &Site, name: &str, cpu: &str, memory: &str) {
    let labels = json!({"kubernetes.io/os": "linux", "kubernetes.io/hostname": name});
    let resources = BTreeMap::from([("cpu", cpu), ("memory", memory), ("pods", "110")]);
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": resources, "allocatable": resources},
    });
    site.lab.apply(&node.to_string()).await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_new_master_starts_and_takes_back_a_taint_that_every_node_has() {
    // Tolerations of the user's own add to the chart's.
    let own = r#"--set-json=master.tolerations=[{"key":"example.com/own","operator":"Exists"}]"#;
    let site = install(&["--set=master.config.enableTaints=true", own]).await;
    let masters = site.pods("master").await;
    site.lab.apply(RULE).await;
    until_taints(&site, 2).await;

    site.kubectl(&["delete", "pods", MASTERS]).await;
    site.until_rolled_out().await;
    assert!(masters.is_disjoint(&site.pods("master").await));
    until_taints(&site, 2).await;
    site.kubectl(&["delete", "nodefeaturerule/mistake"]).await;
    until_taints(&site, 0).await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_master_leaves_a_drained_or_dead_node_and_its_replacement_goes_elsewhere() {
    let term = json!({"matchExpressions": [{"key": "retired", "operator": "DoesNotExist"}]});
    let affinity =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let affinity = format!("--set-json=master.affinity.nodeAffinity={affinity}");
    let site = install(&[&affinity]).await;
    // Each is so small that the scheduler would otherwise prefer the node that is being left.
    add_node(&site, "a", "400m", "512Mi").await;
    add_node(&site, "b", "400m", "512Mi").await;
    // The lab has no disruption controller, without which no eviction is allowed.
    let drain = ["drain", NODE, "--ignore-daemonsets", "--disable-eviction"];
    site.kubectl(&drain).await;
    until_masters_on(&site, ["a", "b"]).await;

    // A cordoned node with no master on it would be as good a place as any, but for this.
    site.kubectl(&["label", "node", NODE, "retired=true"]).await;
    add_node(&site, "c", "200m", "256Mi").await;
    // As the node controller does.
    let dead = ["NoSchedule", "NoExecute"].map(|it| format!("node.kubernetes.io/unreachable:{it}"));
    site.kubectl(&["taint", "node", "a", &dead[0], &dead[1]])
        .await;
    until_masters_on(&site, ["b", "c"]).await;
    assert_eq!(site.pods("master").await.len(), 3, "one pod was replaced");
}
