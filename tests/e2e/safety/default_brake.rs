//! With `maxRemovals` unset, the brake holds the changes that would evict pods, and no others.

use serde_json::{Value, json};

use super::{
    BOOT_ID, DAEMON_SETS, add_daemon_set, card_rule, count, fleet, restart, set_boot_id,
    until_count, until_event,
};
use crate::support::{Cluster, Host, Master, Object, RawWorker, feature, run, until, v1};

async fn tainted(cluster: &Cluster, key: &str) -> usize {
    let nodes = cluster.get("/api/v1/nodes").await;
    let nodes = nodes["items"].as_array().unwrap().iter();
    nodes
        .filter(|node| node["spec"]["taints"].to_string().contains(key))
        .count()
}

#[tokio::test]
async fn deleting_a_rule_removes_selected_labels_from_10_percent_and_unused_ones_from_all() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut workers = fleet(&cluster, &master, 60, 20).await;
    let rule = card_rule("gpu", "labels: {a.io/gpu: x, a.io/unused: x}", "hopper");
    cluster.put(&rule).await;
    until_count(&cluster, "a.io/gpu", 20).await;
    add_daemon_set(&cluster, &master, "driver", "nodeSelector: {a.io/gpu: x}").await;

    let warning = "the brake would hold the removal of label a.io/gpu on 18 of these 20 nodes, to keep the pods of DaemonSet default/driver; `nodemark admin approve a.io/gpu`";
    master
        .until_prints(&["plan", "--delete", "gpu"], warning)
        .await;
    cluster.remove(&rule).await;
    // A deleted rule stays in force for a few seconds, but a plan already leaves it out.
    master.until_prints(&["plan"], warning).await;
    until_count(&cluster, "a.io/unused", 0).await;
    for _ in 0..2 {
        let status = master.idle().await;
        assert_eq!(count(&cluster, "a.io/gpu").await, 18);
        assert_eq!(status["holds"][0]["daemonSets"], json!(["default/driver"]));
        assert_eq!(
            (&status["heldChanges"], &status["heldNodes"]),
            (&json!(18), &json!({"brake": 18}))
        );
        restart(&mut master, &mut workers, 20).await;
    }
    let expected_text = [
        "DaemonSet default/driver",
        "nodemark admin approve a.io/gpu",
    ];
    until_event(&cluster, "ChangesHeld", &expected_text).await;
    for command in [
        &["status"][..],
        &["explain", "n19", "a.io/gpu"],
        &["node", "n19"],
    ] {
        let shown = master.admin(command).await.ok();
        assert!(expected_text.iter().all(|it| shown.contains(it)), "{shown}");
    }
    assert_eq!(master.metric(r#"held_nodes{reason="brake"}"#).await, 18);

    master.admin(&["approve", "a.io/gpu"]).await.ok();
    until_count(&cluster, "a.io/gpu", 0).await;
}

#[tokio::test]
async fn a_value_change_is_held_only_while_it_would_evict_a_daemon_set() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let _workers = fleet(&cluster, &master, 10, 10).await;
    let give = async |value: &str| {
        cluster
            .put(&card_rule(
                "r",
                &format!("labels: {{a.io/tier: {value}}}"),
                "hopper",
            ))
            .await;
    };
    give("gold").await;
    until_count(&cluster, "a.io/tier=gold", 10).await;
    let term = "matchExpressions: [{key: a.io/tier, operator: In, values: [gold, silver]}]";
    let affinity = format!(
        "affinity: {{nodeAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}}}}}"
    );
    add_daemon_set(&cluster, &master, "agent", &affinity).await;
    give("silver").await;
    until_count(&cluster, "a.io/tier=silver", 10).await;

    give("sliver").await;
    master
        .until_prints(&["status"], "the change of label a.io/tier on 9 nodes")
        .await;
    master.idle().await;
    assert_eq!(count(&cluster, "a.io/tier=silver").await, 9);
    cluster
        .send("DELETE", &format!("{DAEMON_SETS}/agent"), Value::Null)
        .await;
    until_count(&cluster, "a.io/tier=sliver", 10).await;
}

#[tokio::test]
async fn an_evicting_taint_reaches_a_tenth_of_its_nodes_and_every_new_node() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "enableTaints: true");
    let master = Master::start(&cluster, &["--config", &config]).await;
    let _workers = fleet(&cluster, &master, 20, 0).await;
    for name in ["bare-1", "bare-2"] {
        cluster.add_node(name).await;
    }
    master.until_metric("nodes", 22).await;
    master.idle().await;
    let rule = "[{name: r, taints: [{key: a.io/bad, effect: NoExecute}]}]";
    cluster.put(&Object::rules("r", rule)).await;
    master.until_metric("held_changes", 20).await;
    master.idle().await;
    assert_eq!(tainted(&cluster, "a.io/bad").await, 2);

    let mut new = RawWorker::new(&cluster, &master, "new").await;
    new.report(&[("on", "true")]).await;
    until("the new node has the taint", async || {
        tainted(&cluster, "a.io/bad").await == 3
    })
    .await;
    cluster.file("master.yaml", "{enableTaints: true, maxRemovals: 100%}");
    until("the brake is off", async || {
        tainted(&cluster, "a.io/bad").await == 23
    })
    .await;
}

#[tokio::test]
async fn new_nodes_get_an_evicting_taint_also_if_the_set_that_decides_it_comes_late() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--enable-taints"]).await;
    let taint = |key| format!("taints: [{{key: {key}, effect: NoExecute}}]");
    cluster
        .put(&card_rule("r", &taint("a.io/gpu"), "hopper"))
        .await;
    let mut workers = Vec::new();
    for name in ["a", "b", "c"] {
        let mut worker = RawWorker::new(&cluster, &master, name).await;
        let labels = RawWorker::attributes([("on", "true")]);
        let mut report = worker.build_report(&labels, &[]);
        let state = Some(v1::set_reading::State::Unknown("no driver".into()));
        report
            .sets
            .insert("v.card".into(), v1::SetReading { state });
        worker.upload(vec![labels]).await.unwrap();
        worker.send(report).await.unwrap();
        workers.push(worker);
    }
    until_count(&cluster, &feature("on"), 3).await;
    master.idle().await;
    super::report(&mut workers, 3).await;
    assert_eq!(master.idle().await["heldChanges"], 0);
    assert_eq!(tainted(&cluster, "a.io/gpu").await, 3);
    cluster
        .put(&card_rule("r", &taint("a.io/bad"), "hopper"))
        .await;
    master.until_metric("held_changes", 2).await;
}

#[tokio::test]
async fn the_gpu_operators_labels_are_held_until_the_gpu_is_removed() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (gpu, release) = (
        feature("pci-0302_10de.present"),
        feature("system-os_release.ID"),
    );
    let mut hosts = Vec::new();
    for name in ["a", "b", "c"] {
        let host = Host::new(&cluster, name).await;
        host.oneshot(&master).await.ok();
        hosts.push(host);
    }
    until_count(&cluster, &gpu, 3).await;
    let config = cluster.file("worker.yaml", "core: {featureSources: [kernel]}");
    for host in &hosts {
        run(host
            .command(&master)
            .args(["--oneshot", "--config", &config]))
        .await
        .ok();
    }
    until_count(&cluster, &feature("cpu-model.family"), 0).await;
    let status = master.idle().await;
    assert_eq!(
        (count(&cluster, &gpu).await, count(&cluster, &release).await),
        (2, 2)
    );
    assert!(
        status["warnings"].to_string().contains("the GPU Operator"),
        "{status}"
    );

    for host in &hosts {
        host.write(&format!("{}/0000:07:00.0/vendor", Host::PCI_DIR), "0x1002");
        host.oneshot(&master).await.ok();
    }
    until_count(&cluster, &gpu, 0).await;
}

#[tokio::test]
async fn only_a_machines_own_changes_across_a_reboot_bypass_the_brake() {
    const RELEASE: &str = "proc/sys/kernel/osrelease";
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let (kernel, mut hosts) = (feature("kernel-version.full"), Vec::new());
    for name in ["a", "b", "c"] {
        hosts.push(Host::new(&cluster, name).await);
        hosts.last().unwrap().write_features("a.io/driver=old");
    }
    add_daemon_set(&cluster, &master, "old", "nodeSelector: {a.io/driver: old}").await;
    let boot = async |master: &Master, boot_id: &str, release: &str| {
        for host in &hosts {
            host.write(BOOT_ID, boot_id);
            host.write(RELEASE, release);
            set_boot_id(&cluster, &host.name, boot_id).await;
            host.oneshot(master).await.ok();
        }
        master.idle().await;
    };
    let rules = |pool: &str, late: &str| {
        let by_kernel = "{name: k, labels: {a.io/kernel: '@kernel.version.major'}}";
        Object::rules(
            "r",
            &format!(
                "[{by_kernel}, {{name: p, labels: {{a.io/pool: {pool}, a.io/late: {late}}}}}]"
            ),
        )
    };
    cluster.put(&rules("x", "x")).await;
    boot(&master, "first", "1.0.0").await;
    add_daemon_set(&cluster, &master, "pool", "nodeSelector: {a.io/pool: x}").await;
    for major in 1..=3 {
        let selector = format!("nodeSelector: {{{kernel}: {major}.0.0, a.io/kernel: '{major}'}}");
        add_daemon_set(&cluster, &master, &format!("driver-{major}"), &selector).await;
    }
    add_daemon_set(&cluster, &master, "late", "nodeSelector: {a.io/late: x}").await;
    cluster.put(&rules("typo", "x")).await;
    master.until_metric("held_changes", 2).await;

    let on = async |major| {
        count(
            &cluster,
            &format!("{kernel}={major}.0.0,a.io/kernel={major}"),
        )
        .await
    };
    boot(&master, "second", "2.0.0").await;
    assert_eq!(on(2).await, 3);
    // A vendor's tool writes its file a while after the boot.
    for host in &hosts {
        host.write_features("a.io/driver=new");
    }
    boot(&master, "second", "2.0.0").await;
    assert_eq!(count(&cluster, "a.io/driver=new").await, 3);

    // The new master has not seen the previous boot ID, and gets a bad rule edit together with the
    // reboot.
    master.restart().await;
    cluster.put(&rules("typo", "typo")).await;
    master.idle().await;
    boot(&master, "third", "3.0.0").await;
    let kept = count(&cluster, "a.io/pool=x").await;
    assert_eq!(
        (on(3).await, kept, count(&cluster, "a.io/late=x").await),
        (3, 2, 2)
    );
    boot(&master, "third", "4.0.0").await;
    assert_eq!((on(3).await, on(4).await), (2, 1));
}

#[tokio::test]
async fn every_removal_counts_while_daemon_sets_cannot_be_listed() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    cluster.revoke("daemonsets").await;
    let master = Master::start(&cluster, &[]).await;
    let _workers = fleet(&cluster, &master, 5, 5).await;
    cluster
        .put(&card_rule("r", "labels: {a.io/unused: x}", "hopper"))
        .await;
    until_count(&cluster, "a.io/unused", 5).await;
    cluster.put(&card_rule("r", "labels: {}", "hopper")).await;
    master
        .until_prints(&["status"], "on 4 nodes, since DaemonSets cannot be listed")
        .await;
    master.idle().await;
    assert_eq!(count(&cluster, "a.io/unused").await, 4);
    let plan = master.admin(&["plan"]).await.ok();
    assert!(plan.contains("DaemonSets were not checked"), "{plan}");
    cluster.install().await;
    until_count(&cluster, "a.io/unused", 0).await;
}
