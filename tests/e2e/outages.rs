//! A node that should have a worker, and has none that works, has a state and a metric.

use serde_json::{Value, json};

use crate::support::{Cluster, Host, Master, ROOT, RawWorker, until_equal};

async fn until_state(master: &Master, node: &str, state: &str) {
    let read = async || master.node(node).await["state"].take();
    until_equal(&format!("the state of {node}"), &json!(state), read).await;
}

/// The outages in `status`, each as its state and its nodes.
async fn outages(master: &Master) -> Value {
    let status = master.idle().await;
    let all = status["outages"].as_array().unwrap().iter();
    all.map(|it| json!([it["state"], it["names"]])).collect()
}

#[tokio::test]
async fn the_workers_daemon_set_decides_which_nodes_have_an_outage() {
    let cluster = Cluster::acquire().await;
    let base = cluster
        .kubectl(&["kustomize", &format!("{ROOT}/deploy/base")])
        .await;
    let mut documents = base.split("\n---\n");
    let daemon_set = documents.find(|it| it.contains("\nkind: DaemonSet"));
    cluster.apply(daemon_set.unwrap()).await;
    let mut master = Master::start(&cluster, &[]).await;
    let set_os = async |node, os| {
        let labels = json!({"labels": {"kubernetes.io/os": os}});
        cluster.patch_node(node, json!({"metadata": labels})).await;
    };
    for (node, os) in [("new", "linux"), ("windows", "windows")] {
        cluster.add_node(node).await;
        set_os(node, os).await;
    }
    let labels = json!({"kubernetes.io/os": "linux", "type": "virtual-kubelet"});
    let node = json!({"metadata": {"name": "virtual", "labels": labels}});
    cluster.send("POST", "/api/v1/nodes", node).await;
    let mut worker = RawWorker::new(&cluster, &master, "old").await;
    set_os("old", "linux").await;
    worker.report(&[("a", "1")]).await;
    until_state(&master, "new", "worker-missing").await;
    assert_eq!(outages(&master).await, json!([["worker-missing", ["new"]]]));

    drop(worker);
    until_state(&master, "old", "worker-down").await;
    for state in ["worker-down", "worker-missing"] {
        let series = format!(r#"outage_nodes{{state="{state}"}}"#);
        assert_eq!(master.metric(&series).await, 1);
    }
    (master.until_prints(&["status"], "1 worker-down, for up to")).await;
    assert_eq!(
        master.names(&["--state=current"]).await,
        ["virtual", "windows"]
    );

    // The next leader has never met the worker, and finds the same.
    master.restart().await;
    assert_eq!(master.names(&["--state=worker-down"]).await, ["old"]);
    assert_eq!(master.node("old").await["state"], "silent");

    set_os("old", "windows").await;
    let token = cluster.worker_token("new").await;
    let _worker = RawWorker::connect(master.channel().await, "new", &token).await;
    until_equal("outages", &json!([]), async || outages(&master).await).await;
}

#[tokio::test]
async fn without_a_daemon_set_a_worker_that_dies_or_keeps_dying_is_an_outage() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    cluster.add_node("plain").await;
    let (host, once) = (
        Host::new(&cluster, "n0").await,
        Host::new(&cluster, "once").await,
    );
    for state in ["worker-down", "worker-down", "worker-flapping"] {
        once.oneshot(&master).await.ok();
        let mut worker = host.worker(&master).await;
        until_state(&master, "n0", "current").await;
        worker.kill().await;
        until_state(&master, "n0", state).await;
        assert_eq!(outages(&master).await, json!([[state, ["n0"]]]));
    }
    let series = r#"outage_nodes{state="worker-flapping"}"#;
    assert_eq!(master.metric(series).await, 1);

    master.admin(&["forget", "n0"]).await.ok();
    assert_eq!(outages(&master).await, json!([]));
    assert_eq!(master.metric(series).await, 0);
}
