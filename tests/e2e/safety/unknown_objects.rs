//! Rules and NodeFeatures that the master cannot see are unknown, not deleted.

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, STATE, until};

const RULES: &str = "nodefeaturerules.nfd.k8s-sigs.io";
const FEATURES: &str = "nodefeatures.nfd.k8s-sigs.io";

async fn edit_crd(cluster: &Cluster, name: &str, edit: impl Fn(&mut Value)) {
    let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
    let mut crd = cluster.get(&path).await;
    edit(&mut crd["spec"]["versions"][0]);
    (cluster.send("PATCH", &path, json!({"spec": crd["spec"]}))).await;
}

/// Sets up a cluster that will not be reused, in which Node `n` has one label from a rule and one
/// from a NodeFeature.
async fn labelled() -> (Cluster, Master, [Object; 2]) {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let master = Master::start(&cluster, &[]).await;
    cluster.add_node("n").await;
    let objects = [
        Object::rules("r", "[{name: r, labels: {a.io/rule: x}}]"),
        Object::features("default", "vendor", "n", "labels: {a.io/vendor: x}"),
    ];
    for object in &objects {
        cluster.put(object).await;
    }
    until_both(&cluster).await;
    until("both are stored with their CRD", async || {
        let state = cluster.request("GET", STATE, &Value::Null).await.1["data"].to_string();
        state.contains("default/vendor") && state.contains("a.io/rule") && !state.contains("null")
    })
    .await;
    (cluster, master, objects)
}

async fn until_both(cluster: &Cluster) {
    cluster
        .until_node_has("n", "labels", "{a.io/rule: x, a.io/vendor: x}")
        .await;
}

#[tokio::test]
async fn rules_that_are_not_served_or_may_not_be_listed_remove_nothing() {
    let (cluster, mut master, [rule, _]) = labelled().await;
    let audit = cluster.audit().await;
    let restarts_and_holds = async |master: &mut Master| {
        master.restart().await;
        master
            .until_prints(
                &["status"],
                "nothing is removed while NodeFeatureRules cannot be listed",
            )
            .await;
        assert_eq!(master.idle().await["rulesUnknown"], true);
    };
    edit_crd(&cluster, RULES, |version| version["served"] = false.into()).await;
    until("rules are not served", async || !cluster.has(&rule).await).await;
    restarts_and_holds(&mut master).await;
    // Start with no stored state, as when taking over from NFD.
    master.process.kill().await;
    cluster.send("DELETE", STATE, Value::Null).await;
    master.start_again().await;
    restarts_and_holds(&mut master).await;

    cluster.install().await;
    cluster.revoke("nodefeaturerules").await;
    restarts_and_holds(&mut master).await;
    assert_eq!(audit.nodes().await, [""; 0]);

    cluster.install().await;
    master.until_metric("rules_unknown", 0).await;
    cluster.remove(&rule).await;
    cluster
        .until_node_has("n", "labels", "a.io/vendor: x")
        .await;
}

#[tokio::test]
async fn node_features_lost_with_their_crd_are_held_until_they_return_or_an_admin_approves() {
    let (cluster, mut master, [_, vendor]) = labelled().await;
    let audit = cluster.audit().await;
    let missing = "NodeFeatures that went with their CRD are missing (default/vendor)";
    cluster.kubectl(&["delete", "crd", FEATURES]).await;
    master.until_prints(&["status"], missing).await;
    cluster.install().await;
    master.restart().await;
    master.until_prints(&["status"], missing).await;
    cluster.put(&vendor).await;
    master.until_metric("rules_unknown", 0).await;
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    cluster.kubectl(&["delete", "crd", FEATURES]).await;
    master.until_prints(&["status"], missing).await;
    master.admin(&["approve", FEATURES]).await.ok();
    cluster.until_node_has("n", "labels", "a.io/rule: x").await;
}

#[tokio::test]
async fn a_rule_that_an_older_crd_has_pruned_is_read_again_when_the_crd_is_upgraded() {
    let (cluster, mut master, _) = labelled().await;
    let features = "{labels: {a.io/vendor: x}, features: {flags: {v.card: {elements: {a: {}}}}}}";
    cluster
        .put(&Object::features("default", "vendor", "n", features))
        .await;
    let term = "{feature: v.card, matchName: {op: In, value: [b]}}";
    let rule = Object::rules(
        "by-name",
        &format!("[{{name: r, labels: {{a.io/b: x}}, matchFeatures: [{term}]}}]"),
    );
    cluster.put(&rule).await;
    edit_crd(&cluster, RULES, |version| {
        let spec = &mut version["schema"]["openAPIV3Schema"]["properties"]["spec"];
        let term =
            &mut spec["properties"]["rules"]["items"]["properties"]["matchFeatures"]["items"];
        term["properties"]
            .as_object_mut()
            .unwrap()
            .remove("matchName")
            .unwrap();
    })
    .await;
    let is_pruned = async || {
        !cluster.get(&rule.path()).await["spec"]
            .to_string()
            .contains("matchName")
    };
    until("the rule is pruned", is_pruned).await;
    master.restart().await;
    cluster.until_label("n", "a.io/b", Some("x")).await;

    cluster.install().await;
    until_both(&cluster).await;
}
