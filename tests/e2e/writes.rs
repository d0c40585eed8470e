//! Promises: nodemark removes only what it owns, writes once for each change, and never writes
//! without one.

use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use crate::support::{
    Cluster, Host, Master, Process, Proxy, RawWorker, feature, nodemark, run, until, until_within,
};

const TRACKING: &str = "nfd.node.kubernetes.io/feature-labels";

#[tokio::test]
async fn this_machines_real_features_become_labels_in_one_patch() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host {
        root: "/".into(),
        ..Host::new(&cluster, "n0").await
    };
    let audit = cluster.audit().await;
    let _worker = Process::start(
        host.command(&master)
            .arg("--state-dir")
            .arg(cluster.scratch.path()),
    );
    master.until_reports(1).await;
    master.idle().await;

    let mut labels = cluster.labels("n0").await;
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert_eq!(
        labels[&feature("kernel-version.major")],
        release.split('.').next().unwrap()
    );
    labels.remove("kubernetes.io/hostname");
    assert_eq!(
        json!(labels),
        run(&mut nodemark(&["labels", "-o", "json"])).await.json()
    );
    assert_eq!(audit.nodes().await, ["patch n0 200"]);
}

#[tokio::test]
async fn a_label_that_someone_else_set_is_never_removed() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    let theirs =
        json!({"kubernetes.io/hostname": "n0", feature("theirs"): "1", feature("shared"): "1"});
    cluster
        .patch_node("n0", json!({"metadata": {"labels": theirs}}))
        .await;

    worker
        .report(&[("ours", "1"), ("vendor.io/ours", "1"), ("shared", "1")])
        .await;
    cluster.until_label("n0", &feature("ours"), Some("1")).await;
    assert_eq!(
        cluster.node("n0").await["metadata"]["annotations"],
        json!({TRACKING: "ours,vendor.io/ours"})
    );
    worker.report(&[]).await;
    cluster.until_label("n0", &feature("ours"), None).await;
    assert_eq!(cluster.node("n0").await["metadata"]["labels"], theirs);
}

#[tokio::test]
async fn drift_is_repaired_within_a_second_and_other_changes_cost_no_write() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    worker.report(&[("gpu", "true")]).await;
    master.idle().await;
    let right = cluster.node("n0").await["metadata"].take();

    let audit = cluster.audit().await;
    worker.report(&[("gpu", "true")]).await;
    cluster
        .patch_node(
            "n0/status",
            json!({"status": {"nodeInfo": {"bootID": "new"}}}),
        )
        .await;
    for drift in [
        json!({"labels": {feature("gpu"): null}}),
        json!({"labels": {feature("gpu"): "no"}}),
        json!({"annotations": null}),
    ] {
        cluster.patch_node("n0", json!({"metadata": drift})).await;
        until_within(
            Duration::from_secs(1),
            "the drift is repaired",
            async || {
                let now = cluster.node("n0").await["metadata"].take();
                now["labels"] == right["labels"] && now["annotations"] == right["annotations"]
            },
        )
        .await;
    }
    master.idle().await;
    assert_eq!(audit.nodes().await, ["patch n0 200"; 3]);
}

#[tokio::test]
async fn a_write_from_a_stale_cache_is_refused_and_spends_no_retry() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.until_ready().await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    let audit = cluster.audit().await;
    proxy.hold(Proxy::NODE_PATCHES);
    worker.report(&[("gpu", "true")]).await;
    for round in 0..8 {
        proxy.until_held(1).await;
        cluster
            .patch_node(
                "n0/status",
                json!({"status": {"nodeInfo": {"bootID": round.to_string()}}}),
            )
            .await;
        proxy.release(1);
    }
    proxy.open();
    cluster
        .until_label("n0", &feature("gpu"), Some("true"))
        .await;
    let mut expected = vec!["patch n0 409"; 8];
    expected.push("patch n0 200");
    assert_eq!(audit.nodes().await, expected);
    assert_eq!(
        (
            master.metric("update_conflicts_total").await,
            master.metric("update_retries_total").await
        ),
        (8, 0)
    );
}

#[tokio::test]
async fn concurrent_writes_by_another_client_are_never_undone_and_fail_no_update() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    let end = Instant::now() + Duration::from_secs(5);

    let rival = async {
        let mut round = 0;
        while Instant::now() < end {
            let (last, next) = (json!(round.to_string()), (round + 1).to_string());
            let node = cluster
                .patch_node(
                    "n0/status",
                    json!({"status": {"nodeInfo": {"bootID": next}}}),
                )
                .await;
            assert!(
                round == 0 || node["metadata"]["labels"]["rival"] == last,
                "the rival's label was undone"
            );
            let labels = json!({"rival": next, format!("rival-{}", round % 50): "kept"});
            let node = cluster
                .patch_node("n0", json!({"metadata": {"labels": labels}}))
                .await;
            assert_eq!(
                node["status"]["nodeInfo"]["bootID"], next,
                "the rival's status was undone"
            );
            round += 1;
        }
        round
    };
    let reports = async {
        let mut round = 0;
        while Instant::now() < end {
            round += 1;
            worker
                .report(&[
                    ("round", &round.to_string()),
                    (&format!("only-in-{round}"), "true"),
                ])
                .await;
        }
        round
    };
    let (rival_rounds, last) = tokio::join!(rival, reports);

    until("the last report is on the Node", async || {
        cluster.labels("n0").await.get(&feature("round")) == Some(&last.to_string())
    })
    .await;
    let labels = cluster.labels("n0").await;
    let count = |prefix: &str| labels.keys().filter(|key| key.starts_with(prefix)).count();
    assert_eq!(
        (count("rival-"), count(&feature("only-in-"))),
        (rival_rounds.min(50), 1)
    );
    assert_eq!(master.idle().await["failed"], 0);
    assert_eq!(master.metric("update_retries_total").await, 0);
    assert!(
        master.metric("update_conflicts_total").await > 0,
        "no write ever conflicted"
    );
}

#[tokio::test]
async fn an_invalid_or_denied_label_is_dropped_alone_and_named() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n0").await;
    let bad = [
        ("bad name\u{1b}[2J", "1"),
        ("bad-value", "a b"),
        ("node-role.kubernetes.io/control-plane", ""),
    ];
    worker
        .report(&[bad[0], bad[1], bad[2], ("good", "1")])
        .await;
    cluster.until_label("n0", &feature("good"), Some("1")).await;
    assert_eq!(cluster.labels("n0").await.len(), 2);

    let (log, shown) = (
        master.process.log(),
        master.admin(&["node", "n0"]).await.ok(),
    );
    for name in [
        "bad name",
        "bad-value",
        "node-role.kubernetes.io/control-plane",
    ] {
        assert_eq!(
            (log.matches(name).count(), shown.matches(name).count()),
            (1, 1),
            "{name}:\n{log}\n{shown}"
        );
    }
    assert!(shown.contains(r"bad name\u{1b}[2J"), "{shown}");
}
