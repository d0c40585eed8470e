//! Third parties' NodeFeatures, NodeFeatureGroups, and garbage collection.

use serde_json::{Value, json};

use crate::support::{Cluster, Host, Master, Object, Proxy, until, until_equal, yaml};

async fn until_collected(cluster: &Cluster, object: &Object) {
    let what = format!("{} is collected", object.path());
    until(&what, async || !cluster.has(object).await).await;
}

#[tokio::test]
async fn node_features_merge_with_the_workers_report_in_nfds_order() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.report_only(&master, "a.io/by=worker").await;

    // NFD's order: first the master's namespace, where the worker's report sorts under its node's
    // name, and then the rest by name and namespace.
    let places = [
        ("nodemark", "a"),
        ("nodemark", "z"),
        ("vendor", "b"),
        ("default", "n0"),
        ("vendor", "n0"),
    ];
    let objects = places.map(|(namespace, name)| {
        let spec = "
labels: {a.io/by: ID}
features:
  flags: {v.flag: {elements: {ID: {}}}}
  attributes: {v.attribute: {elements: {by: ID}}}
  instances: {v.instance: {elements: [attributes: {by: ID}]}}";
        let spec = spec.replace("ID", &format!("{namespace}-{name}"));
        Object::features(namespace, name, "n0", &spec)
    });
    for object in objects.iter().rev() {
        cluster.put(object).await;
    }
    let rules = "
- name: merged
  labels: {a.io/attribute: '@v.attribute.by'}
  labelsTemplate: |
    a.io/flags={{ len .v.flag }}
    a.io/instances={{ range .v.instance }}{{ .by }}.{{ end }}end
  matchFeatures:
    - {feature: v.flag, matchName: {op: Exists}}
    - {feature: v.instance, matchExpressions: {}}";
    cluster.put(&Object::rules("merged", rules)).await;
    let all = "
a.io/by: vendor-n0
a.io/attribute: vendor-n0
a.io/flags: '5'
a.io/instances: nodemark-a.nodemark-z.vendor-b.default-n0.vendor-n0.end";
    cluster.until_node_has("n0", "labels", all).await;

    let next = ["default-n0", "vendor-b", "nodemark-z", "worker"];
    for (object, next) in objects.iter().rev().zip(next) {
        cluster.remove(object).await;
        cluster.until_label("n0", "a.io/by", Some(next)).await;
    }
}

#[tokio::test]
async fn a_node_that_never_had_a_worker_follows_its_objects_across_a_restart() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let features_for = |node| Object::features("default", "card", node, "labels: {a.io/card: x}");
    cluster.put(&features_for("n0")).await;
    for node in ["n0", "n1"] {
        cluster.add_node(node).await;
    }
    cluster.until_label("n0", "a.io/card", Some("x")).await;

    master.restart().await;
    cluster.put(&features_for("n1")).await;
    cluster.until_label("n1", "a.io/card", Some("x")).await;
    cluster.until_node_has("n0", "labels", "{}").await;
    assert_eq!(cluster.node_state("n0").await["annotations"], json!({}));
}

#[tokio::test]
async fn a_group_lists_the_nodes_that_match_and_keeps_those_that_are_silent() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let rack = |rack| {
        let term = format!(
            "{{feature: local.label, matchExpressions: {{rack: {{op: In, value: [{rack}]}}}}}}"
        );
        Object::group(
            "vendor",
            "rack",
            &format!("[{{name: r, matchFeatures: [{term}]}}]"),
        )
    };
    let group = rack("r7");
    let until_members = async |names: &[&str]| {
        let nodes: Value = names.iter().map(|name| json!({"name": name})).collect();
        until_equal("the group's nodes", &nodes, async || {
            cluster.get(&group.path()).await["status"]["nodes"].take()
        })
        .await;
    };
    let hosts = [
        Host::new(&cluster, "n0").await,
        Host::new(&cluster, "n1").await,
    ];
    hosts[0].report_only(&master, "rack=r7").await;
    hosts[1].report_only(&master, "rack=r8").await;
    cluster.put(&group).await;
    until_members(&["n0"]).await;
    cluster.put(&rack("r8")).await;
    until_members(&["n1"]).await;
    hosts[0].report_only(&master, "rack=r8").await;
    until_members(&["n0", "n1"]).await;
    let (status, emptied) = (group.path() + "/status", json!({"status": {"nodes": []}}));
    cluster.send("PATCH", &status, emptied).await;
    until_members(&["n0", "n1"]).await;

    let audit = cluster.audit().await;
    master.restart().await;
    assert_eq!(master.idle().await["silent"], 2);
    assert_eq!(audit.requests("nodefeaturegroups").await, [""; 0]);

    cluster.add_node("n2").await;
    let in_rack = "features: {attributes: {local.label: {elements: {rack: r8}}}}";
    cluster
        .put(&Object::features("default", "x", "n2", in_rack))
        .await;
    until_members(&["n0", "n1", "n2"]).await;
    master.admin(&["forget", "n0"]).await.ok();
    until_members(&["n1", "n2"]).await;
    for node in ["n1", "n2"] {
        cluster.delete_node(node).await;
    }
    until_members(&[]).await;
}

#[tokio::test]
async fn only_node_features_of_deleted_nodes_are_garbage_collected() {
    let cluster = Cluster::acquire().await;
    let features_for = |namespace, name, node| Object::features(namespace, name, node, "{}");
    let mut unlabelled = features_for("default", "unlabelled", "");
    unlabelled.0["metadata"]["labels"].take();
    let kept = [features_for("default", "kept", "n1"), unlabelled];
    let of_n0 = [
        features_for("default", "a", "n0"),
        features_for("vendor", "b", "n0"),
    ];
    let earlier = features_for("default", "earlier", "went-before-the-master-came");
    for node in ["n0", "n1"] {
        cluster.add_node(node).await;
    }
    for object in kept.iter().chain(&of_n0).chain([&earlier]) {
        cluster.put(object).await;
    }
    let master = Master::start(&cluster, &[]).await;
    until_collected(&cluster, &earlier).await;

    let early = features_for("default", "early", "not-registered-yet");
    cluster.put(&early).await;
    cluster.delete_node("n0").await;
    for object in &of_n0 {
        until_collected(&cluster, object).await;
    }
    master.idle().await;
    for object in kept.iter().chain([&early]) {
        assert!(cluster.has(object).await, "{}", object.path());
    }
}

#[tokio::test]
async fn a_node_feature_is_not_collected_if_it_gets_a_node_again_in_time() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let features_for = |node| Object::features("default", "card", node, "labels: {a.io/card: x}");
    for node in ["n0", "n1"] {
        cluster.add_node(node).await;
    }
    cluster.put(&features_for("n0")).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    master.idle().await;

    // The Node is recreated just after its deletion.
    proxy.hold("GET /api/v1/nodes?&fieldSelector");
    cluster.delete_node("n0").await;
    proxy.until_held(1).await;
    cluster.add_node("n0").await;
    proxy.open();
    master.idle().await;
    assert!(cluster.has(&features_for("n0")).await);

    // The object's owner points it at another Node while its deletion is in flight.
    proxy.hold("DELETE ");
    cluster.delete_node("n0").await;
    proxy.until_held(1).await;
    cluster.put(&features_for("n1")).await;
    proxy.open();
    master.idle().await;
    assert!(cluster.has(&features_for("n1")).await);
    assert_eq!(
        cluster.node_state("n1").await["labels"],
        yaml("a.io/card: x")
    );
}

#[tokio::test]
async fn an_object_that_a_finalizer_holds_is_deleted_once() {
    let cluster = Cluster::acquire().await;
    let mut held = Object::features("default", "held", "gone", "{}");
    held.0["metadata"]["finalizers"] = json!(["a.io/hold"]);
    cluster.put(&held).await;
    let audit = cluster.audit().await;
    for _ in 0..2 {
        Master::start(&cluster, &[]).await.idle().await;
    }
    assert_eq!(audit.requests("nodefeatures").await, ["delete held 200"]);
    let released = json!({"metadata": {"finalizers": null}});
    cluster.send("PATCH", &held.path(), released).await;
}
