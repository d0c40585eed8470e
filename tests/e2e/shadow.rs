//! Running beside NFD's master, either in shadow mode or by mistake.

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, RawWorker, feature, until};

const TRACKING: &str = "nfd.node.kubernetes.io/feature-labels";

/// Labels a Node as NFD's master does.
async fn nfd_writes(cluster: &Cluster, node: &str, tracking: &str, labels: Value) {
    let keys = labels.as_object().unwrap().keys();
    let keys: Vec<_> = keys
        .map(|key| key.trim_start_matches(&feature("")))
        .collect();
    let metadata = json!({"labels": labels, "annotations": {tracking: keys.join(",")}});
    let path = format!("/api/v1/nodes/{node}?fieldManager=nfd-master");
    cluster
        .send("PATCH", &path, json!({"metadata": metadata}))
        .await;
}

#[tokio::test]
async fn a_shadow_writes_nothing_and_shows_exactly_what_differs() {
    const STAMP: &str = "nvidia.com/gfd.timestamp";
    let cluster = Cluster::acquire().await;
    let audit = cluster.audit().await;
    let master = Master::start(&cluster, &["--shadow"]).await;
    let mut fleet = Vec::new();
    for node in ["a", "b"] {
        fleet.push(RawWorker::new(&cluster, &master, node).await);
        let spec = format!("labels: {{gpu: 'true', {STAMP}: '1'}}");
        let labels = json!({feature("gpu"): "true", STAMP: "1"});
        nfd_writes(&cluster, node, TRACKING, labels).await;
        (master.until_prints(&["plan"], "Incomplete: 1 of")).await;
        (master.admin(&["plan", "--exit-code"]).await).fails(1, &["incomplete"]);
        cluster.put(&Object::nfd_report("nfd", node, &spec)).await;
        master.until_metric("workers_silent", 0).await;
        cluster
            .set_device_counts(node, "nvidia.com/gpu", 2, 2)
            .await;
    }
    (master.until_prints(&["plan"], "has not reported on 2 nodes")).await;
    for worker in &mut fleet {
        worker.list_gpus(&["GPU-1", "GPU-2"]).await;
        worker.report(&[("gpu", "true"), (STAMP, "2")]).await;
    }
    let is_equal = async || master.admin(&["plan", "--exit-code"]).await.code == 0;
    until("the plan is empty", is_equal).await;
    let plan = master.admin(&["plan"]).await.ok();
    assert_eq!(plan, "No differences on 2 nodes.\n");
    assert_eq!(master.idle().await["shadowDifferences"], 0);

    master.admin(&["pause"]).await.ok();
    fleet[0].report(&[(STAMP, "2")]).await;
    master.until_metric("shadow_differences", 1).await;
    fleet[1].list_gpus(&["GPU-1"]).await;
    master.until_metric("shadow_differences", 2).await;
    let plan = master.admin(&["plan", "-o", "json"]).await.json();
    let change = |action, kind, key: &str, before, after: Option<&str>, node| {
        let nodes = json!({"count": 1, "names": [node]});
        json!({"action": action, "kind": kind, "key": key, "before": before, "after": after, "nodes": nodes})
    };
    let expected = [
        change("remove", "label", &feature("gpu"), "true", None, "a"),
        change("change", "resource", "nvidia.com/gpu", "2", Some("1"), "b"),
    ];
    assert_eq!(plan["changes"], json!(expected));

    let broken = Object::rules("broken", "[{name: r, labelsTemplate: '{{'}]");
    cluster.put(&broken).await;
    master.process.until_logged("RuleError").await;
    cluster.delete_node("b").await;
    master.until_metric("nodes", 1).await;
    assert_eq!(master.idle().await["rivalMaster"], false);
    for resource in ["nodes", "nodefeatures", "events"] {
        assert_eq!(audit.requests(resource).await, [""; 0]);
    }
}

#[tokio::test]
async fn an_nfd_master_that_still_writes_is_named_and_one_of_another_instance_is_not() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("before").await;
    nfd_writes(&cluster, "before", TRACKING, json!({feature("a"): "1"})).await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    let other = format!("other.{TRACKING}");
    nfd_writes(&cluster, "n", &other, json!({feature("b"): "1"})).await;
    worker.report(&[("a", "1")]).await;
    cluster.until_label("n", &feature("a"), Some("1")).await;
    let mut worker = RawWorker::new(&cluster, &master, "contested").await;
    worker.report(&[("a", "1")]).await;
    (cluster.until_label("contested", &feature("a"), Some("1"))).await;
    // When nodemark itself removes all its labels from a node, it does not suspect a rival master.
    worker.report(&[]).await;
    cluster.until_node_has("contested", "labels", "{}").await;
    worker.report(&[("a", "1")]).await;
    assert_eq!(master.idle().await["rivalMaster"], false);

    let strip = json!({"labels": {feature("a"): null}, "annotations": {TRACKING: null}});
    cluster.patch_node("n", json!({"metadata": strip})).await;
    (master.until_prints(&["status"], "or a prune, is still writing, last to n ")).await;
    nfd_writes(&cluster, "contested", TRACKING, json!({feature("a"): "2"})).await;
    let expected_text = "NFD's master is still writing, last to contested";
    master.until_prints(&["status"], expected_text).await;
    assert_eq!(master.metric("rival_master").await, 1);
}
