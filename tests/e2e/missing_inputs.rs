//! Promise: a missing or unreadable input changes nothing. A label is removed only on evidence from
//! the source that gave it.

use std::fs;

use serde_json::json;

use crate::support::{Cluster, Host, Master, Process, feature, run, until};

const GPU: &str = "feature.node.kubernetes.io/pci-0302_10de.present";

#[tokio::test]
async fn restarting_everything_writes_nothing_even_if_sources_have_become_unreadable() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut fleet = Vec::new();
    for name in [
        "intact",
        "unreadable",
        "unmounted",
        "unreadable-and-amnesic",
    ] {
        let host = Host::new(&cluster, name).await;
        host.write_features("rack=r7");
        fleet.push((host.worker(&master).await, host));
        cluster.until_label(name, GPU, Some("true")).await;
    }
    master.idle().await;
    let audit = cluster.audit().await;

    master.process.kill().await;
    for (worker, host) in &mut fleet {
        worker.kill().await;
        if host.name.starts_with("unreadable") {
            host.break_folder(Host::PCI_DIR);
            host.break_folder(Host::FEATURES_DIR);
        }
    }
    for gone in ["sys", "etc"]
        .map(|dir| fleet[2].1.root.join(dir))
        .into_iter()
        .chain([fleet[3].1.root.join("var")])
    {
        fs::remove_dir_all(gone).unwrap();
    }
    master.start_again().await;
    assert_eq!(master.idle().await["silent"], 4);
    for (worker, host) in &mut fleet {
        *worker = host.worker(&master).await;
    }
    let status = master.idle().await;
    assert_eq!(
        (&status["silent"], &status["connected"]),
        (&json!(0), &json!(4))
    );
    assert_eq!(audit.nodes().await, [""; 0]);

    assert_eq!(master.node("unreadable").await["unknown"], json!({}));
    let stateless = master.node("unreadable-and-amnesic").await;
    assert!(
        stateless["unknown"]["pci.device"]
            .as_str()
            .unwrap()
            .contains(Host::PCI_DIR),
        "{stateless}"
    );
    assert!(
        status["warnings"]
            .to_string()
            .contains("label feature.node.kubernetes.io/pci-*: held, since pci.device is unknown"),
        "{status}"
    );
}

#[tokio::test]
async fn a_label_is_removed_only_once_its_source_is_read_without_it() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write_features("old");
    host.oneshot(&master).await.ok();
    cluster.until_label("n0", GPU, Some("true")).await;

    // While a set is unknown its labels stay, but those of other sources are still added and
    // removed.
    fs::remove_dir_all(host.root.join("var")).unwrap();
    host.break_folder(Host::PCI_DIR);
    host.write_features("new");
    host.oneshot(&master).await.ok();
    cluster
        .until_label("n0", &feature("new"), Some("true"))
        .await;
    let labels = cluster.labels("n0").await;
    assert!(
        labels.contains_key(GPU) && !labels.contains_key(&feature("old")),
        "{labels:?}"
    );

    fs::remove_file(host.root.join(Host::PCI_DIR)).unwrap();
    fs::create_dir(host.root.join(Host::PCI_DIR)).unwrap();
    host.oneshot(&master).await.ok();
    cluster.until_label("n0", GPU, None).await;
}

#[tokio::test]
async fn disabling_a_source_removes_its_labels() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.oneshot(&master).await.ok();
    cluster.until_label("n0", GPU, Some("true")).await;

    let config = cluster.file("worker.yaml", "core: {featureSources: [all, -pci]}");
    run(host
        .command(&master)
        .args(["--oneshot", "--config", &config]))
    .await
    .ok();
    cluster.until_label("n0", GPU, None).await;
}

#[tokio::test]
async fn a_silent_node_is_left_untouched_until_an_admin_forgets_its_worker() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let mut worker = host.worker(&master).await;
    cluster.until_label("n0", GPU, Some("true")).await;
    master
        .admin(&["forget", "n0"])
        .await
        .fails(1, &["FailedPrecondition", "connected"]);

    let audit = cluster.audit().await;
    worker.kill().await;
    master.until_metric("workers_connected", 0).await;
    assert_eq!(master.node("n0").await["worker"], "disconnected");
    master.restart().await;
    cluster
        .patch_node("n0", json!({"metadata": {"labels": {GPU: "edited"}}}))
        .await;
    until("the master has seen the edit", async || {
        master.node("n0").await["labels"][GPU] == "edited"
    })
    .await;
    master.admin(&["requeue"]).await.ok();
    assert_eq!(master.idle().await["silent"], 1);
    assert_eq!(master.node("n0").await["state"], "silent");
    assert_eq!(audit.nodes().await, [""; 0]);

    master.admin(&["forget", "n0"]).await.ok();
    assert_eq!(master.idle().await["silent"], 0);
    let node = cluster.node("n0").await;
    assert_eq!(
        node["metadata"]["labels"],
        json!({"kubernetes.io/hostname": "n0"})
    );
    assert_eq!(node["metadata"]["annotations"], json!(null));
}

#[tokio::test]
async fn nothing_is_written_while_a_list_is_forbidden_and_admins_can_see_why_and_pause() {
    let cluster = Cluster::acquire().await;
    cluster.revoke("namespaces").await;
    let (host, audit) = (Host::new(&cluster, "n0").await, cluster.audit().await);
    let kubeconfig = cluster.kubeconfig_of("nodemark-master").await;
    let master = Master::launch(&cluster, &kubeconfig, &[]).await;
    host.oneshot(&master).await.ok();
    let only_namespaces = (503, "the master is still loading namespaces\n".into());
    assert_eq!(master.http("/readyz").await, only_namespaces);
    let status = master.status().await;
    assert_eq!(
        (&status["ready"], &status["queued"]),
        (&json!(false), &json!(1))
    );
    let warnings = status["warnings"].to_string();
    assert!(warnings.contains("cannot watch namespaces"), "{warnings}");
    assert_eq!(master.http("/healthz").await.0, 200);
    master.admin(&["pause"]).await.ok();

    cluster.install().await;
    master.until_ready().await;
    assert_eq!(audit.nodes().await, [""; 0]);
    master.admin(&["resume"]).await.ok();
    cluster.until_label("n0", GPU, Some("true")).await;
}

#[tokio::test]
async fn a_recreated_node_is_labelled_from_the_connected_worker() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let mut worker: Process = host.worker(&master).await;
    cluster.until_label("n0", GPU, Some("true")).await;
    cluster.delete_node("n0").await;
    cluster.add_node("n0").await;
    cluster.until_label("n0", GPU, Some("true")).await;

    // The token names the old Node's UID, and is still accepted.
    master.restart().await;
    master.until_reports(1).await;

    cluster.delete_node("n0").await;
    until("the Node is gone", async || {
        master.node("n0").await["state"] == "unregistered"
    })
    .await;
    worker.kill().await;
    let nodes = async || master.admin(&["nodes", "-o", "json"]).await.json();
    until("the report is dropped", async || {
        nodes().await == json!({"nodes": []})
    })
    .await;
}
