//! Timed pauses, and pauses that still let new nodes be labelled.

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, RawWorker, feature, until};

#[tokio::test]
async fn a_timed_pause_names_its_user_and_ends_by_itself_also_under_a_new_master() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    for bad in ["--for=0", "--for=-1m", "--for=30"] {
        master.admin(&["pause", bad]).await.fails(2, &["--for"]);
    }
    let paused = master
        .admin(&["pause", "--for=1h", "-o", "json"])
        .await
        .json();
    let user = cluster.kubectl(&[
        "auth",
        "whoami",
        "-o",
        "jsonpath={.status.userInfo.username}",
    ]);
    assert_eq!(paused["pausedBy"], user.await);
    let state = "/api/v1/namespaces/nodemark/configmaps/nodemark-state";
    cluster.send("DELETE", state, Value::Null).await;
    let is_back = async || cluster.request("GET", state, &Value::Null).await.0 == 200;
    until("the state is written again", is_back).await;
    master.restart().await;
    assert_eq!(master.status().await["pausedUntil"], paused["pausedUntil"]);

    worker.reconnect(master.channel().await).await;
    worker.report(&[("a", "1")]).await;
    assert_eq!(master.status().await["queued"], 1);
    master.admin(&["pause", "--for=1s"]).await.ok();
    cluster.until_label("n", &feature("a"), Some("1")).await;
    master.restart().await;
    assert_eq!(master.status().await["paused"], false);
}

#[tokio::test]
async fn a_pause_can_let_new_nodes_through_until_they_are_complete() {
    const TAINT: &str = "example.com/starting";
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &["--startup-taint", TAINT]).await;
    let rule = "[{name: r, extendedResources: {example.com/slots: '2'}}]";
    cluster.put(&Object::rules("r", rule)).await;
    let mut old = RawWorker::new(&cluster, &master, "old").await;
    old.report(&[("a", "1")]).await;
    cluster.until_label("old", &feature("a"), Some("1")).await;
    master.admin(&["pause", "--allow-new-nodes"]).await.ok();
    master.restart().await;
    old.reconnect(master.channel().await).await;
    old.report(&[("a", "2")]).await;

    let mut new = RawWorker::new(&cluster, &master, "new").await;
    let taint = json!({"key": TAINT, "effect": "NoSchedule"});
    cluster.add_taint("new", taint).await;
    new.list_gpus(&["GPU-1"]).await;
    new.report(&[("a", "2")]).await;
    (cluster.until_node_has("new", "capacity", "{example.com/slots: '2'}")).await;
    new.report(&[("a", "2"), ("driver", "550")]).await;
    (cluster.until_label("new", &feature("driver"), Some("550"))).await;
    cluster
        .set_device_counts("new", "nvidia.com/gpu", 1, 1)
        .await;
    cluster.until_node_has("new", "taints", "[]").await;

    // From here on, the pause applies to the new node like any other.
    master.until_metric("updates_running", 0).await;
    new.report(&[("a", "3")]).await;
    master.until_metric("queue_depth", 2).await;
    assert_eq!(master.names(&["--state=queued"]).await, ["new", "old"]);
    assert_eq!(cluster.labels("new").await[&feature("a")], "2");
    assert_eq!(cluster.labels("old").await[&feature("a")], "1");
    master.admin(&["resume"]).await.ok();
    cluster.until_label("new", &feature("a"), Some("3")).await;
    cluster.until_label("old", &feature("a"), Some("2")).await;
}
