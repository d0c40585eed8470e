//! The brake on mass removal.

use serde_json::json;

use crate::support::{Cluster, Host, Master, Object, RawWorker, feature, run};

async fn count_with(cluster: &Cluster, label: &str) -> usize {
    let path = format!("/api/v1/nodes?labelSelector={}", feature(label));
    cluster.get(&path).await["items"].as_array().unwrap().len()
}

#[tokio::test]
async fn a_bad_rollout_unlabels_only_10_of_100_nodes_even_across_restarts() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &["--max-removals=10%"]).await;
    let mut fleet = Vec::new();
    for number in 0..100 {
        let mut worker = RawWorker::new(&cluster, &master, &format!("n{number:02}")).await;
        worker.report(&[("gpu", "true"), ("config", "1")]).await;
        fleet.push(worker);
    }
    master.idle().await;

    // A crash before the brake trips does not reset its count.
    for worker in &mut fleet[..6] {
        worker.report(&[("config", "2")]).await;
    }
    master.idle().await;
    for _ in 0..2 {
        master.restart().await;
        for worker in &mut fleet {
            worker.reconnect(master.channel().await).await;
            worker.report(&[("config", "2")]).await;
        }
        let status = master.idle().await;
        assert_eq!(count_with(&cluster, "gpu").await, 90);
        assert_eq!(count_with(&cluster, "config=2").await, 100);
        assert_eq!(status["holds"][0]["key"], feature("gpu"));
        assert_eq!(master.metric("held_changes").await, 90);
    }
    assert!(!cluster.events("ChangesHeld").await.is_empty());
    let shown = master.admin(&["status"]).await.ok();
    assert!(
        shown.contains("label feature.node.kubernetes.io/gpu on 90 nodes"),
        "{shown}"
    );
    let explained = master.admin(&["explain", "n99", "gpu", "-o", "json"]).await;
    assert_eq!(explained.json()["items"][0]["state"], "held");

    assert_eq!(master.names(&["--state=held,failed"]).await.len(), 90);
    let stripped = ["-l", "!feature.node.kubernetes.io/gpu", "--limit=2"];
    assert_eq!(master.names(&stripped).await, ["n00", "n01"]);
    let page = master.admin(&["nodes", "--limit=2", "--after=n96"]).await;
    assert!(page.ok().ends_with("add --after n98\n"));
    let page = master.admin(&["nodes", "--limit=2", "--after=n97"]).await;
    assert!(!page.ok().contains("--after"));
    (master.admin(&["nodes", "--state=hold"]).await).fails(2, &["hold", "held"]);
    (master.admin(&["nodes", "-l", "a b"]).await).fails(1, &["\"a b\""]);

    let typo = master.admin(&["approve", "gpu", "gpus"]).await;
    typo.fails(
        1,
        &["\"gpus\"", "did you mean feature.node.kubernetes.io/gpu?"],
    );
    assert_eq!(master.idle().await["heldChanges"], 90);
    let approved = master.admin(&["approve", "gpu", "-o", "json"]).await.json();
    assert_eq!(approved, json!({"approved": [feature("gpu")], "nodes": 90}));
    assert_eq!(master.idle().await["holds"], json!([]));
    assert_eq!(count_with(&cluster, "gpu").await, 0);
}

#[tokio::test]
async fn a_hold_ends_when_a_bad_worker_config_is_undone() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "maxRemovals: 1");
    let master = Master::start(&cluster, &["--config", &config]).await;
    let mut hosts = Vec::new();
    for name in ["a", "b", "c"] {
        hosts.push(Host::new(&cluster, name).await);
    }
    for (config, labelled, held) in [
        ("{}", 3, 0),
        ("core: {labelSources: [kernel]}", 2, 2),
        ("{}", 3, 0),
    ] {
        let config = cluster.file("worker.yaml", config);
        for host in &hosts {
            let mut worker = host.command(&master);
            run(worker.args(["--oneshot", "--config", &config]))
                .await
                .ok();
        }
        master.idle().await;
        assert_eq!(
            count_with(&cluster, "pci-0302_10de.present").await,
            labelled
        );
        assert_eq!(master.names(&["--state=held"]).await.len(), held);
    }
    (master.until_prints(&["status", "-o", "json"], r#""holds": []"#)).await;
}

#[tokio::test]
async fn resource_removals_and_no_execute_taints_are_held_as_plan_predicts() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--max-removals=0", "--enable-taints"]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    worker.report(&[("a", "1")]).await;
    let before = "[{name: r, extendedResources: {example.com/slots: '2'}}]";
    cluster.put(&Object::rules("r", before)).await;
    (cluster.until_node_has("n", "capacity", "{example.com/slots: '2'}")).await;

    let after = Object::rules(
        "r",
        "[{name: r, taints: [{key: example.com/t, effect: NoExecute}, {key: example.com/t, effect: NoSchedule}]}]",
    );
    let file = cluster.file("rule.json", &after.0.to_string());
    let plan = master.admin(&["plan", "-f", &file]).await.ok();
    assert_eq!(plan.matches("the brake would hold").count(), 2, "{plan}");
    cluster.put(&after).await;
    master.until_metric("held_changes", 2).await;
    master.idle().await;
    let state = cluster.node_state("n").await;
    assert_eq!(state["taints"], json!(["example.com/t=:NoSchedule"]));
    assert_eq!(state["capacity"], json!({"example.com/slots": "2"}));

    master.admin(&["approve", "example.com/t"]).await.ok();
    let both = "['example.com/t=:NoExecute', 'example.com/t=:NoSchedule']";
    cluster.until_node_has("n", "taints", both).await;
    assert_eq!(master.idle().await["heldChanges"], 1);
    master.admin(&["approve", "--all"]).await.ok();
    cluster.until_node_has("n", "capacity", "{}").await;
}
