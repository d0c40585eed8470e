//! Admins' commands stay in force across master restarts, whatever happens to ConfigMap
//! `nodemark-state`.

use serde_json::{Value, json};

use crate::support::{Cluster, LEASE, Master, Proxy, RawWorker, STATE, feature, run, until};

async fn stored(cluster: &Cluster, key: &str) -> Value {
    cluster.request("GET", STATE, &Value::Null).await.1["data"][key].take()
}

/// Deletes the ConfigMap, or replaces it with one that holds `data`.
async fn damage(cluster: &Cluster, data: &Value) {
    if data.is_null() {
        cluster.send("DELETE", STATE, Value::Null).await;
    } else {
        let object = json!({"metadata": {"name": "nodemark-state"}, "data": data});
        cluster.send("PUT", STATE, object).await;
    }
}

#[tokio::test]
async fn only_resume_ends_a_pause() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    master.admin(&["pause"]).await.ok();
    master.admin(&["resume"]).await.ok();
    let backup = cluster.get(STATE).await["data"].take();
    let reason = "DEL \u{7f}, CSI \u{9b}, NEL \u{85}";
    master.admin(&["pause", "--reason", reason]).await.ok();
    let pause = stored(&cluster, "pause").await;
    let is_back = async || stored(&cluster, "pause").await == pause;
    let on_lease =
        async || cluster.get(LEASE).await["metadata"]["annotations"]["nodemark.io/pause"].take();
    until("the Lease has the pause", async || {
        on_lease().await == pause
    })
    .await;

    for data in [Value::Null, json!({}), backup] {
        damage(&cluster, &data).await;
        until("the leader has put the pause back", is_back).await;

        damage(&cluster, &data).await;
        master.process.terminate();
        assert_eq!(master.process.exit_code().await, Some(0));
        assert!(is_back().await);

        damage(&cluster, &data).await;
        master.start_again().await;
        assert!(is_back().await);
        assert_eq!(master.status().await["pauseReason"], reason);
    }
    worker.reconnect(master.channel().await).await;
    worker.report(&[("a", "1")]).await;
    assert_eq!(master.status().await["queued"], 1);

    // The pause's copy on the Lease has no effect after a `resume`, even if the master is killed
    // before it can remove that copy.
    master.admin(&["resume"]).await.ok();
    master.process.kill().await;
    let copy = json!({"metadata": {"annotations": {"nodemark.io/pause": pause}}});
    cluster.send("PATCH", LEASE, copy).await;
    master.start_again().await;
    worker.reconnect(master.channel().await).await;
    worker.report(&[("a", "2")]).await;
    cluster.until_label("n", &feature("a"), Some("2")).await;
    until("the copy is gone", async || on_lease().await.is_null()).await;
}

#[tokio::test]
async fn forget_and_resize_survive_a_failover_until_they_are_undone() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "nfdApiParallelism: 5");
    let mut master = Master::start(&cluster, &["--config", &config]).await;
    let mut workers = Vec::new();
    for name in ["gone", "back"] {
        let mut worker = RawWorker::new(&cluster, &master, name).await;
        worker.report(&[("a", "1")]).await;
        cluster.until_label(name, &feature("a"), Some("1")).await;
        workers.push(worker);
    }
    master.restart().await;
    for command in [
        &["pause"][..],
        &["forget", "gone"],
        &["forget", "back"],
        &["resize", "3"],
    ] {
        master.admin(command).await.ok();
    }
    workers[1].reconnect(master.channel().await).await;
    master.restart().await;
    assert_eq!(master.status().await["parallelism"], 3);
    master.admin(&["resume"]).await.ok();
    cluster.until_label("gone", &feature("a"), None).await;
    assert_eq!(master.idle().await["silent"], 1);
    assert_eq!(cluster.labels("back").await[&feature("a")], "1");
    assert_eq!(stored(&cluster, "forgotten").await, Value::Null);

    cluster.file("master.yaml", "nfdApiParallelism: 7");
    master.until_metric("parallelism", 7).await;
    until("the size is no longer stored", async || {
        stored(&cluster, "parallelism").await.is_null()
    })
    .await;
}

#[tokio::test]
async fn a_failed_node_stays_failed_in_a_pause_that_allows_new_nodes() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.until_ready().await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    worker.report(&[("a", "1")]).await;
    cluster.until_label("n", &feature("a"), Some("1")).await;
    proxy.state().refusals.extend([(500, None); 6]);
    worker.report(&[("a", "2")]).await;
    master.until_metric("updates_failed", 1).await;

    master.admin(&["pause", "--allow-new-nodes"]).await.ok();
    // This queues the failed nodes, as the sweep does each minute.
    master.admin(&["requeue"]).await.ok();
    let mut new = RawWorker::new(&cluster, &master, "new").await;
    new.report(&[("a", "1")]).await;
    cluster.until_label("new", &feature("a"), Some("1")).await;
    assert_eq!(master.names(&["--state=failed"]).await, ["n"]);
    master.admin(&["resume"]).await.ok();
    cluster.until_label("n", &feature("a"), Some("2")).await;
    master.until_metric("updates_failed", 0).await;
}

#[tokio::test]
async fn a_new_master_starts_on_the_last_good_config() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "extraLabelNs: [node-role.kubernetes.io]");
    let mut master = Master::start(&cluster, &["--config", &config]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    let role = "node-role.kubernetes.io/gpu";
    until("the config is stored", async || {
        stored(&cluster, "config").await.is_string()
    })
    .await;
    for (bad, cause) in [
        ("extraLabelNs: [", "master.yaml"),
        ("extraLabelNS2: []", "extraLabelNS2"),
    ] {
        master.process.kill().await;
        cluster.file("master.yaml", bad);
        master.start_again().await;
        worker.reconnect(master.channel().await).await;
        worker.report(&[(role, "x"), ("cause", cause)]).await;
        cluster
            .until_label("n", &feature("cause"), Some(cause))
            .await;
        assert!(cluster.labels("n").await.contains_key(role));
        let warnings = master.status().await["warnings"].to_string();
        assert!(
            warnings.contains("the last good config is in force") && warnings.contains(cause),
            "{warnings}"
        );
        assert_eq!(master.metric("config_error").await, 1);
    }
    cluster.file("master.yaml", "{}");
    cluster.until_label("n", role, None).await;

    // Without a saved config for that path, a bad config is fatal.
    let other = cluster.file("other.yaml", "extraLabelNs: [");
    let kubeconfig = cluster.kubeconfig_of("nodemark-master").await;
    let mut start =
        crate::support::nodemark(&["master", "--kubeconfig", &kubeconfig, "--config", &other]);
    run(&mut start)
        .await
        .fails(1, &["other.yaml", "fix the config"]);
}
