//! The master's config file: filters, restrictions, and edits while it runs.

use serde_json::{Value, json};

use crate::support::{Cluster, Host, Master, Object, until, until_equal, yaml};

async fn start(cluster: &Cluster, config: &str) -> Master {
    Master::start(cluster, &["--config", &cluster.file("master.yaml", config)]).await
}

/// Waits until the Node has exactly the `expected` keys, apart from the tracking annotations.
async fn until_keys(cluster: &Cluster, what: &str, expected: &str) {
    let mut expected: Vec<_> = expected.split_whitespace().map(String::from).collect();
    expected.sort();
    until_equal(what, &expected, async || {
        let node = cluster.node_state("n0").await;
        let maps = ["labels", "annotations", "capacity"].map(|part| node[part].as_object());
        let taints = node["taints"].as_array().unwrap().iter();
        let mut keys: Vec<_> = (maps.into_iter().flatten().flat_map(|map| map.keys()))
            .map(String::as_str)
            .chain(taints.map(|taint| taint.as_str().unwrap().split_once('=').unwrap().0))
            .filter(|key| !key.starts_with("nfd.node.kubernetes.io/"))
            .map(String::from)
            .collect();
        keys.sort();
        keys
    })
    .await;
}

#[tokio::test]
async fn each_filter_and_restriction_takes_effect_when_the_file_changes() {
    let cluster = Cluster::acquire().await;
    let master = start(&cluster, "# Every key is commented out, as NFD ships it.").await;
    let host = Host::new(&cluster, "n0").await;
    host.report_only(&master, "w.io/worker\nx.kubernetes.io/own")
        .await;
    let vendors = "{labels: {v.io/object: x}, features: {flags: {v.card: {elements: {}}}}}";
    let rules = "
- name: all
  labels: {r.io/label: x}
  annotations: {r.io/note: x}
  extendedResources: {r.io/slots: '1'}
  taints: [{key: r.io/taint, effect: NoSchedule}]
  matchFeatures: [feature: v.card]";
    cluster
        .put(&Object::features("vendor", "card", "n0", vendors))
        .await;
    cluster.put(&Object::rules("all", rules)).await;
    let all = "w.io/worker v.io/object r.io/label r.io/note r.io/slots";
    until_keys(&cluster, "the defaults", all).await;

    // Each row has a config, the keys that it adds, and the keys that it removes.
    let trusted = "restrictions: {nodeFeatureNamespaceSelector: {matchExpressions: [{key: a.io/trusted, operator: Exists}]}}";
    for (config, added, removed) in [
        ("enableTaints: true", "r.io/taint", ""),
        ("extraLabelNs: [x.kubernetes.io]", "x.kubernetes.io/own", ""),
        (
            "denyLabelNs: [v.io, '*w.io']",
            "",
            "v.io/object w.io/worker",
        ),
        ("labelWhiteList: ^(wor|obj)", "", "r.io/label"),
        (
            "restrictions: {disableLabels: true}",
            "",
            "w.io/worker v.io/object r.io/label",
        ),
        ("restrictions: {disableAnnotations: true}", "", "r.io/note"),
        (
            "restrictions: {disableExtendedResources: true}",
            "",
            "r.io/slots",
        ),
        (
            "restrictions: {denyNodeFeatureLabels: true}",
            "",
            "v.io/object",
        ),
        (
            "{restrictions: null, denyLabelNs: null, labelWhiteList: ''}",
            "",
            "",
        ),
        (trusted, "", "v.io/object r.io/label r.io/note r.io/slots"),
    ] {
        cluster.file("master.yaml", config);
        let kept = all.split(' ').filter(|key| !removed.contains(key));
        let expected: Vec<_> = kept.chain([added]).collect();
        until_keys(&cluster, config, &expected.join(" ")).await;
    }

    for (value, expected) in [(json!("yes"), all), (Value::Null, "w.io/worker")] {
        let patch = json!({"metadata": {"labels": {"a.io/trusted": value}}});
        cluster
            .send("PATCH", "/api/v1/namespaces/vendor", patch)
            .await;
        until_keys(&cluster, "a change to the Namespace", expected).await;
    }
}

#[tokio::test]
async fn a_bad_edit_keeps_the_last_good_config_and_shows_in_status_metrics_and_log() {
    let cluster = Cluster::acquire().await;
    let master = start(&cluster, "denyLabelNs: [denied.io]").await;
    let host = Host::new(&cluster, "n0").await;
    for (round, (bad, cause)) in [
        ("\ndenyLabelNs: [", "master.yaml:2"),
        ("\n\nlabelWhiteList: '('", "master.yaml:3"),
        (
            "restrictions: {disableLabels: maybe}",
            "restrictions.disableLabels",
        ),
        (
            "denyLableNs: [denied.io]",
            "denyLableNs: unknown key; the nearest real one is denyLabelNs",
        ),
        ("# denyLabelNs: [denied.io]", "the file is empty"),
    ]
    .into_iter()
    .enumerate()
    {
        cluster.file("master.yaml", bad);
        until(&format!("the status names {cause}"), async || {
            let warnings = master.status().await["warnings"].to_string();
            warnings.contains("the last good config is in force") && warnings.contains(cause)
        })
        .await;
        master.until_metric("config_error", 1).await;
        let log = master.process.log();
        let is_warning =
            |line: &&str| line.contains("keeping the last good") && line.contains(cause);
        assert_eq!(log.lines().filter(is_warning).count(), 1, "{log}");

        host.report_only(&master, &format!("denied.io/x\na.io/round={round}"))
            .await;
        let labels = format!("a.io/round: '{round}'");
        cluster.until_node_has("n0", "labels", &labels).await;
    }

    cluster.file("master.yaml", "nfdApiParallelism: 3");
    cluster.until_label("n0", "denied.io/x", Some("true")).await;
    assert_eq!(master.metric("config_error").await, 0);
    let status = master.status().await;
    assert_eq!(status["parallelism"], 3);
    assert_eq!(status["warnings"], json!([]));
}

#[tokio::test]
async fn no_publish_writes_nothing_until_it_is_lifted() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("n0").await;
    let group = Object::group("default", "all", "[name: all]");
    let features_for = |node| Object::features("default", node, node, "labels: {a.io/card: x}");
    for object in [&group, &features_for("n0"), &features_for("gone")] {
        cluster.put(object).await;
    }
    let audit = cluster.audit().await;
    let master = start(&cluster, "noPublish: true").await;
    let warnings = master.idle().await["warnings"].to_string();
    assert!(warnings.contains("noPublish"), "{warnings}");
    for resource in ["nodes", "nodefeatures", "nodefeaturegroups"] {
        assert_eq!(audit.requests(resource).await, [""; 0]);
    }

    cluster.file("master.yaml", "noPublish: false");
    cluster.until_label("n0", "a.io/card", Some("x")).await;
    until("the group is written", async || {
        cluster.get(&group.path()).await["status"].is_object()
    })
    .await;
}

#[tokio::test]
async fn without_allow_overwrite_owned_values_are_updated_and_foreign_ones_are_kept() {
    let cluster = Cluster::acquire().await;
    let master = start(&cluster, "restrictions: {allowOverwrite: false}").await;
    let host = Host::new(&cluster, "n0").await;
    let theirs = "
metadata: {labels: {a.io/theirs: '9'}, annotations: {a.io/theirs: '9'}}
status: {capacity: {a.io/theirs: '9'}}";
    cluster.patch_node("n0/status", yaml(theirs)).await;
    host.report_only(&master, "").await;

    let until_all = async |ours: Value, theirs: &str| {
        let expected = vec![json!([ours, theirs]); 3];
        until_equal("ours and theirs", &expected, async || {
            let node = cluster.node_state("n0").await;
            let pair = |part| json!([node[part]["a.io/ours"], node[part]["a.io/theirs"]]);
            ["labels", "annotations", "capacity"].map(pair).into()
        })
        .await;
    };
    let rule = |value| {
        let both = format!("{{a.io/ours: '{value}', a.io/theirs: '{value}'}}");
        let outputs = format!("labels: {both}, annotations: {both}, extendedResources: {both}");
        Object::rules("both", &format!("[{{name: r, {outputs}}}]"))
    };
    for value in ["1", "2"] {
        cluster.put(&rule(value)).await;
        until_all(value.into(), "9").await;
    }
    cluster.remove(&rule("2")).await;
    until_all(Value::Null, "9").await;

    cluster.put(&rule("3")).await;
    cluster.file("master.yaml", "restrictions: {allowOverwrite: true}");
    until_all("3".into(), "3").await;
}
