//! Rules that disappear because their CRD was deleted count as unknown, not as deleted.

use serde_json::json;

use crate::support::{Cluster, Master, Object, STATE, feature, until};

const CRD: &str = "nodefeaturerules.nfd.k8s-sigs.io";

fn rule(name: &str) -> Object {
    Object::rules(name, &format!("[{{name: r, labels: {{{name}: 'true'}}}}]"))
}

/// Applies the rules, and waits until their labels are on node `n` and the master has stored their
/// names for its successor.
async fn apply(cluster: &Cluster, names: &[&str]) {
    for name in names {
        cluster.put(&rule(name)).await;
        cluster.until_label("n", &feature(name), Some("true")).await;
    }
    let is_stored = async || {
        let state = cluster.request("GET", STATE, &().into()).await.1;
        let record = state["data"]["rules"].as_str().unwrap_or_default();
        names
            .iter()
            .all(|name| record.contains(&format!("\"{name}\"")))
            && !record.contains("null")
            && !record.contains("true")
    };
    until("the rules are stored", is_stored).await;
}

#[tokio::test]
async fn deleting_the_crd_removes_no_label_until_the_rules_return_or_an_admin_approves() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let mut master = Master::start(&cluster, &[]).await;
    cluster.add_node("n").await;
    let features = |spec| Object::features("nodemark", "vendor", "n", spec);
    cluster.put(&features("labels: {own: 'true'}")).await;
    apply(&cluster, &["one", "two", "three", "four"]).await;

    // Deleting a rule removes its label, whether or not a master is running at the time.
    cluster.remove(&rule("three")).await;
    cluster.until_label("n", &feature("three"), None).await;
    master.process.kill().await;
    cluster.remove(&rule("four")).await;
    master.start_again().await;
    cluster.until_label("n", &feature("four"), None).await;
    master.idle().await;

    let audit = cluster.audit().await;
    cluster.kubectl(&["delete", "crd", CRD]).await;
    master
        .until_prints(&["status"], "are missing (one, two)")
        .await;
    assert_eq!(master.metric("rules_unknown").await, 1);
    cluster.put(&features("labels: {}")).await;
    master.restart().await;
    master.idle().await;
    // After a reinstall, the CRD always exists for a moment without its rules.
    cluster.install().await;
    // These two rules would change the Node if the master took rule `two` for deleted.
    let dependent = "[{name: r, labels: {without-two: 'true'}, matchFeatures: [{feature: rule.matched, matchExpressions: {two: {op: DoesNotExist}}}]}]";
    cluster.put(&Object::rules("z", dependent)).await;
    let overridden = "[{name: r, labels: {one: 'true', two: overridden}}]";
    cluster.put(&Object::rules("one", overridden)).await;
    master.until_prints(&["status"], "are missing (two)").await;
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
    let file = cluster.file("two.json", &rule("two").0.to_string());
    for flags in [["-f", &file], ["--delete", "two"]] {
        let plan = master.admin(&["plan", flags[0], flags[1]]).await.ok();
        assert!(plan.contains(&feature("own")), "{plan}");
    }
    apply(&cluster, &["two"]).await;
    cluster.until_label("n", &feature("own"), None).await;
    assert_eq!(master.idle().await["rulesUnknown"], false);

    // The CRD is deleted and recreated while no master runs.
    master.process.kill().await;
    cluster.kubectl(&["delete", "crd", CRD]).await;
    cluster.install().await;
    master.start_again().await;
    master.until_metric("rules_unknown", 1).await;
    master.idle().await;
    assert_eq!(audit.nodes().await, ["patch n 200"]);
    let typo = master
        .admin(&["approve", "nodefeaturerules.nfd.k8s.io"])
        .await;
    typo.fails(1, &[CRD]);
    master.admin(&["approve", CRD]).await.ok();
    cluster.until_node_has("n", "labels", "{}").await;
    master.restart().await;
    assert_eq!(master.idle().await["rulesUnknown"], false);

    master.process.kill().await;
    (cluster.send("PATCH", STATE, json!({"data": {"rules": "{"}}))).await;
    master.start_again().await;
    master.until_prints(&["status"], "could not be read").await;
    master.admin(&["approve", CRD]).await.ok();

    // If the master cannot read the CRD, it cannot tell why a rule has disappeared.
    cluster.revoke("customresourcedefinitions").await;
    cluster.put(&rule("five")).await;
    (cluster.until_label("n", &feature("five"), Some("true"))).await;
    cluster.remove(&rule("five")).await;
    master.until_prints(&["status"], "apply deploy/rbac").await;
    let is_approved = async || {
        master.idle().await;
        assert!(cluster.labels("n").await.contains_key(&feature("five")));
        master.admin(&["approve", CRD]).await.code == 0
    };
    until("the master has seen the rule go", is_approved).await;
    cluster.until_label("n", &feature("five"), None).await;
}
