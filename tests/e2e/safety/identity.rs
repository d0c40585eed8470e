//! Neither an earlier machine with a node's name nor the node itself can make the master write what
//! it should not.

use serde_json::json;

use super::{BOOT_ID, set_boot_id};
use crate::support::{Cluster, Host, Master, Object, Process, RawWorker, feature, until};

#[tokio::test]
async fn a_stream_left_open_does_not_label_a_new_node_of_the_same_name() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut vanished = RawWorker::new(&cluster, &master, "n").await;
    vanished.report(&[("gpu", "old")]).await;
    cluster.until_label("n", &feature("gpu"), Some("old")).await;

    cluster.delete_node("n").await;
    let mut next = RawWorker::new(&cluster, &master, "n").await;
    let ended = vanished.next_ack().await.unwrap_err();
    assert!(ended.message().contains("has been recreated"), "{ended}");
    master.idle().await;
    assert_eq!(cluster.node_state("n").await["labels"], json!({}));
    next.report(&[("disk", "new")]).await;
    let labels = format!("{}: new", feature("disk"));
    cluster.until_node_has("n", "labels", &labels).await;
}

#[tokio::test]
async fn a_surviving_worker_labels_a_recreated_node_only_if_the_boot_ids_match() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let old = Host::new(&cluster, "n").await;
    old.write(BOOT_ID, "old-machine\n");
    old.write_features("machine=old");
    set_boot_id(&cluster, "n", "old-machine").await;
    let worker: Process = old.worker(&master).await;
    let register = async |boot_id: &str| {
        cluster.delete_node("n").await;
        let node = json!({"metadata": {"name": "n"}, "status": {"nodeInfo": {"bootID": boot_id}}});
        cluster.send("POST", "/api/v1/nodes", node).await;
    };
    cluster
        .until_label("n", &feature("machine"), Some("old"))
        .await;

    register("other-machine").await;
    worker.until_logged("the Node's is other-machine").await;
    master
        .until_prints(&["status"], "the worker's boot ID is old-machine")
        .await;
    master.idle().await;
    assert_eq!(cluster.node_state("n").await["labels"], json!({}));

    register("old-machine").await;
    cluster
        .until_label("n", &feature("machine"), Some("old"))
        .await;
}

#[tokio::test]
async fn a_node_cannot_have_its_quarantine_removed_by_listing_it_as_nodemarks() {
    const QUARANTINE: &str = "node-restriction.kubernetes.io/quarantine";
    const LABELS: &str = "nfd.node.kubernetes.io/feature-labels";
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    let asked = [("on", "true"), (QUARANTINE, "true")];
    worker.report(&asked).await;
    cluster.until_label("n", &feature("on"), Some("true")).await;
    for key in ["node.kubernetes.io/out-of-service", "a.io/quarantine"] {
        cluster
            .add_taint("n", json!({"key": key, "effect": "NoSchedule"}))
            .await;
    }
    let taints = cluster.node_state("n").await["taints"].take();
    let forged = json!({
        "labels": {QUARANTINE: "true", "a.io/listed": "x"},
        "annotations": {
            LABELS: format!("on,a.io/listed,{QUARANTINE}"),
            "nfd.node.kubernetes.io/taints": "node.kubernetes.io/out-of-service:NoSchedule,a.io/quarantine:NoSchedule",
        },
    });
    cluster.patch_node("n", json!({"metadata": forged})).await;
    // The master trusts the annotation for a key that it could have written itself.
    cluster.until_label("n", "a.io/listed", None).await;
    master.restart().await;
    worker.reconnect(master.channel().await).await;
    worker.report(&asked).await;
    cluster
        .put(&Object::rules("r", "[{name: r, labels: {a.io/later: x}}]"))
        .await;
    cluster.until_label("n", "a.io/later", Some("x")).await;
    until("the holds show", async || {
        master.status().await["heldNodes"]["not_permitted"] == 1
    })
    .await;
    let state = cluster.node_state("n").await;
    assert_eq!(
        (&state["labels"][QUARANTINE], &state["taints"]),
        (&json!("true"), &taints)
    );
}
