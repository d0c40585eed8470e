//! An input that is broken or unknown holds what it could have given, and nothing else.

use std::ops::Range;

use serde_json::json;

use super::{card_rule, count, fleet, restart, until_count, until_event};
use crate::support::{Cluster, Host, Master, Object, Process, feature, until};

const GPU: &str = "feature.node.kubernetes.io/pci-0302_10de.present";

#[tokio::test]
async fn a_rule_with_a_bad_edit_keeps_its_labels_even_across_a_restart() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut workers = fleet(&cluster, &master, 3, 2).await;
    let outputs = "labels: {a.io/gpu: x}, labelsTemplate: 'a.io/t-{{ len .v.card }}=x'";
    cluster.put(&card_rule("gpu", outputs, "hopper")).await;
    let given = "a.io/gpu,a.io/t-1";
    until_count(&cluster, given, 2).await;

    for (outputs, regex, cause) in [
        (outputs, "*hopper", "*hopper"),
        (
            "labelsTemplate: 'other={{ fail \"on purpose\" }}'",
            "hopper",
            "on purpose",
        ),
        ("labelsTemplate: '{{ range }}'", "hopper", "labelsTemplate"),
        (
            "labels: {a.io/gpu: 'not valid'}",
            "hopper",
            "the value must",
        ),
    ] {
        cluster
            .put(&card_rule("other", "labels: {a.io/other: x}", "."))
            .await;
        until_count(&cluster, "a.io/other", 3).await;
        cluster.put(&card_rule("gpu", outputs, regex)).await;
        until_event(&cluster, "RuleError", &[cause]).await;
        restart(&mut master, &mut workers, 2).await;
        // Other inputs go on being applied, removals included.
        cluster.put(&card_rule("other", "labels: {}", ".")).await;
        until_count(&cluster, "a.io/other", 0).await;
        let status = master.idle().await;
        assert_eq!(count(&cluster, given).await, 2, "{cause}");
        assert!(status["warnings"].to_string().contains(cause), "{status}");
        assert_eq!(
            status["heldNodes"]["broken_rule"],
            if regex == "hopper" { 2 } else { 3 }
        );
        assert_eq!(master.metric("broken_rules").await, 1);
        let explained = master
            .admin(&["explain", "n00", "a.io/t-1", "-o", "json"])
            .await;
        let item = explained.json()["items"][0].take();
        assert!(
            item["state"] == "kept" && item["reason"].to_string().contains(cause),
            "{item}"
        );
    }

    cluster
        .put(&card_rule("gpu", "labels: {a.io/gpu: x}", "hopper"))
        .await;
    until_count(&cluster, "a.io/t-1", 0).await;
    master.until_metric("broken_rules", 0).await;
    assert_eq!(count(&cluster, "a.io/gpu").await, 2);
}

#[tokio::test]
async fn a_feature_set_that_no_node_has_gets_a_warning_with_a_suggestion() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    Host::new(&cluster, "n").await.oneshot(&master).await.ok();
    let rule = |set| {
        Object::rules(
            "r",
            &format!("[{{name: r, labels: {{a: x}}, matchFeatures: [feature: {set}]}}]"),
        )
    };
    let plan = async |set| {
        let file = cluster.file("rule.json", &rule(set).0.to_string());
        master.admin(&["plan", "-f", &file]).await.ok()
    };
    let warning = "no node has the set pci.devices; did you mean pci.device?";
    assert!(plan("pci.devices").await.contains(warning));
    assert!(
        plan("vendor.card")
            .await
            .contains("no node has the set vendor.card")
    );
    for built_in in ["pci.device", "nvidia.gpu"] {
        assert!(!plan(built_in).await.contains("no node has"));
    }
    cluster.put(&rule("pci.devices")).await;
    master.until_prints(&["status"], warning).await;
}

#[tokio::test]
async fn an_object_that_is_deleted_and_recreated_causes_no_write() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut workers = fleet(&cluster, &master, 10, 10).await;
    let objects = [
        card_rule("r", "labels: {a.io/rule: x}", "hopper"),
        Object::features("default", "vendor", "n00", "labels: {a.io/vendor: x}"),
    ];
    for object in &objects {
        cluster.put(object).await;
    }
    until_count(&cluster, "a.io/rule", 10).await;
    until_count(&cluster, "a.io/vendor", 1).await;
    master.idle().await;

    let audit = cluster.audit().await;
    for object in &objects {
        let file = cluster.file("object.json", &object.0.to_string());
        cluster.kubectl(&["replace", "--force", "-f", &file]).await;
        master.idle().await;
        cluster.remove(object).await;
        master
            .until_prints(&["status", "-o", "json"], r#""pendingDeletions": 1"#)
            .await;
        // That holds even if the master restarts in between.
        master.restart().await;
        for worker in &mut workers {
            worker.reconnect(master.channel().await).await;
        }
        super::report(&mut workers, 10).await;
        cluster.put(object).await;
        master.idle().await;
    }
    assert_eq!(audit.nodes().await, [""; 0]);

    for object in &objects {
        cluster.remove(object).await;
    }
    until_count(&cluster, "a.io/rule", 0).await;
    until_count(&cluster, "a.io/vendor", 0).await;
}

#[tokio::test]
async fn deleting_a_rule_stops_its_rollout_at_once() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let _workers = fleet(&cluster, &master, 3, 3).await;
    let rule = card_rule("r", "labels: {a.io/rule: x}", "hopper");
    master.admin(&["pause"]).await;
    cluster.put(&rule).await;
    master.until_prints(&["plan"], "a.io/rule").await;
    cluster.remove(&rule).await;
    (master.until_prints(&["status", "-o", "json"], r#""pendingDeletions": 1"#)).await;

    let audit = cluster.audit().await;
    master.admin(&["resume"]).await;
    (master.until_prints(&["status"], "that has been deleted")).await;
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    cluster.put(&rule).await;
    until_count(&cluster, "a.io/rule", 3).await;
}

#[tokio::test]
async fn a_gpu_without_a_driver_holds_only_its_own_labels_and_those_of_rules_that_read_it() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--enable-taints"]).await;
    let host = Host::new(&cluster, "n").await;
    // These labels were left by GFD and NFD.
    let left = json!({"nvidia.com/gpu.count": "8", "a.io/by-gpu": "x", "a.io/stale": "x"});
    let list = json!({"nfd.node.kubernetes.io/feature-labels": "a.io/by-gpu,a.io/stale,nvidia.com/gpu.count"});
    cluster
        .patch_node(
            "n",
            json!({"metadata": {"labels": left, "annotations": list}}),
        )
        .await;
    let by_gpu = "[{name: r, labels: {a.io/by-gpu: x}, matchFeatures: [feature: nvidia.gpu]}]";
    let mistake =
        "[{name: r, labels: {nvidia.com/mine: x}, taints: [{key: a.io/t, effect: NoSchedule}]}]";
    let mistake = Object::rules("mistake", mistake);
    for object in [&Object::rules("by-gpu", by_gpu), &mistake] {
        cluster.put(object).await;
    }
    let _worker = Process::start(host.command(&master).env_remove("NODEMARK_PLUGINS"));
    cluster
        .until_node_has("n", "taints", "['a.io/t=:NoSchedule']")
        .await;

    cluster.remove(&mistake).await;
    cluster.until_node_has("n", "taints", "[]").await;
    let (status, mut labels) = (master.idle().await, cluster.labels("n").await);
    labels.retain(|key, _| !key.contains("kubernetes.io/"));
    assert_eq!(
        labels.keys().collect::<Vec<_>>(),
        ["a.io/by-gpu", "nvidia.com/gpu.count"]
    );
    let hold = &status["held"][0];
    assert_eq!(
        (&hold["reason"], &hold["keys"]),
        (&json!("unknown_set"), &json!(["label nvidia.com/*"]))
    );

    host.write(&format!("{}/0000:07:00.0/vendor", Host::PCI_DIR), "0x1002");
    let _restarted = Process::start(host.command(&master).env_remove("NODEMARK_PLUGINS"));
    cluster.until_label("n", "nvidia.com/gpu.count", None).await;
    cluster.until_label("n", "a.io/by-gpu", None).await;
}

#[tokio::test]
async fn mistakes_in_a_workers_own_files_and_rules_hold_their_labels() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n").await;
    let run = async |lines: &str, template: &str| {
        let rule = format!(
            "[{{name: r, labelsTemplate: '{template}', matchFeatures: [feature: pci.device]}}]"
        );
        host.write(
            "etc/kubernetes/node-feature-discovery/custom.d/r.yaml",
            &rule,
        );
        host.write_features(lines);
        std::fs::remove_dir_all(host.root.join("var")).ok();
        host.oneshot(&master).await.ok();
        master.idle().await;
        let mut labels = cluster.labels("n").await;
        labels.retain(|key, _| key.starts_with("a.io/"));
        labels.into_keys().collect::<Vec<_>>().join(" ")
    };
    let template = "a.io/rule-{{ 1 }}=x";
    assert_eq!(
        run("a.io/file=x\na.io/other=x", template).await,
        "a.io/file a.io/other a.io/rule-1"
    );
    let failing = "a.io/rule-{{ div 1 0 }}=x";
    assert_eq!(
        run("a.io/file=not valid", failing).await,
        "a.io/file a.io/rule-1"
    );
    host.break_folder(Host::PCI_DIR);
    assert_eq!(run("", template).await, "a.io/rule-1");
    assert_eq!(run("", "a.io/renamed-{{ 1 }}=x").await, "");
}

#[tokio::test]
async fn an_object_or_a_file_that_is_too_large_loses_its_own_new_output_and_nothing_else() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n").await;
    let notes = |count| {
        let note = |n| json!({"name": format!("r{n}"), "annotations": {format!("a.io/n{n}"): "x".repeat(900)}});
        Object::rules(
            "notes",
            &(0..count)
                .map(note)
                .collect::<serde_json::Value>()
                .to_string(),
        )
    };
    cluster.put(&notes(1)).await;
    // Each file is within the limit for one file, but these four together nearly fill a Node.
    let long_keys = |numbers: Range<usize>| {
        let line = |number| format!("{}a/{}{number:03}=x", "a.".repeat(126), "x".repeat(59));
        numbers.map(line).collect::<Vec<_>>().join("\n")
    };
    for file in 0..4 {
        let path = format!("{}/long-{file}", Host::FEATURES_DIR);
        host.write(&path, &long_keys(file * 180..(file + 1) * 180));
    }
    host.write_features("old=x");
    host.oneshot(&master).await.ok();
    let has_note = async || cluster.node_state("n").await["annotations"]["a.io/n0"].is_string();
    until("the annotation is there", has_note).await;
    cluster.until_label("n", GPU, Some("true")).await;
    master.idle().await;

    let audit = cluster.audit().await;
    cluster.put(&notes(270)).await;
    until_event(&cluster, "RuleError", &["too much for one Node"]).await;
    host.write_features(&long_keys(800..1000));
    host.oneshot(&master).await.ok();
    master
        .until_prints(&["status"], "features.d/test is left out")
        .await;
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    host.write(&format!("{}/small", Host::FEATURES_DIR), "small=x");
    host.oneshot(&master).await.ok();
    cluster.until_label("n", &feature("small"), Some("x")).await;
    cluster.put(&notes(0)).await;
    until("the annotation is gone", async || !has_note().await).await;
    host.write_features("new=x");
    host.oneshot(&master).await.ok();
    cluster.until_label("n", &feature("old"), None).await;
}
