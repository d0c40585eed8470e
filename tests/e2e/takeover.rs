//! nodemark takes over the Nodes that NFD leaves behind, without changing them.

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::{Cluster, Host, Master, Object, Proxy, feature, until, until_equal, yaml};

const NFD: &str = "node-feature-discovery";
const RULES: &str = "
- name: rack
  labels: {racked: 'true'}
  annotations: {a.io/note: in a rack}
  extendedResources: {a.io/slots: '@local.label.slots', memory-side: 1024Mi}
  taints:
    - {key: a.io/z, value: '1', effect: NoExecute}
    - {key: a.io/a, effect: NoSchedule}
  matchFeatures: [{feature: local.label, matchExpressions: {rack: {op: Exists}}}]";
const NFD_REPORT: &str = "
features: {attributes: {local.label: {elements: {rack: r7, slots: '4'}}}}
labels: {rack: r7, slots: '4'}";
const SAME_FROM_OUR_WORKER: &str = "rack=r7\nslots=4";

/// Sets up Node `n0` as NFD leaves it. Returns the machine, and the NodeFeature of NFD's worker.
async fn left_by_nfd(cluster: &Cluster) -> (Host, Object) {
    let host = Host::new(cluster, "n0").await;
    let report = Object::nfd_report(NFD, "n0", NFD_REPORT);
    let vendors = Object::features("default", "vendor", "n0", "labels: {vendor.io/card: x}");
    for object in [&report, &vendors, &Object::rules("rack", RULES)] {
        cluster.put(object).await;
    }
    let node = "
metadata:
  labels:
    feature.node.kubernetes.io/by-hand: x
    feature.node.kubernetes.io/rack: r7
    feature.node.kubernetes.io/racked: 'true'
    feature.node.kubernetes.io/slots: '4'
    vendor.io/card: x
  annotations:
    a.io/note: in a rack
    nfd.node.kubernetes.io/extended-resources: a.io/slots,memory-side
    nfd.node.kubernetes.io/feature-annotations: a.io/note
    nfd.node.kubernetes.io/feature-labels: rack,racked,slots,vendor.io/card
    nfd.node.kubernetes.io/taints: a.io/z=1:NoExecute,a.io/a:NoSchedule
spec:
  taints:
    - {key: a.io/a, effect: NoSchedule}
    - {key: a.io/by-hand, effect: NoSchedule}
    - {key: a.io/z, value: '1', effect: NoExecute}
status:
  capacity: {cpu: '8', a.io/slots: '4', feature.node.kubernetes.io/memory-side: 1Gi}";
    for endpoint in ["n0", "n0/status"] {
        cluster.patch_node(endpoint, yaml(node)).await;
    }
    (host, report)
}

async fn until_seen_as(master: &Master, state: &str, worker: &str) {
    until_equal("n0", &json!([state, worker]), async || {
        let node = master.node("n0").await;
        json!([node["state"], node["worker"]])
    })
    .await;
    master.idle().await;
}

#[tokio::test]
async fn a_node_as_nfd_leaves_it_is_taken_over_without_a_write_and_then_owned() {
    let cluster = Cluster::acquire().await;
    let (host, report) = left_by_nfd(&cluster).await;
    let audit = cluster.audit().await;
    let mut master = Master::start(&cluster, &["--enable-taints"]).await;
    until_seen_as(&master, "current", "nfd").await;
    master.restart().await;
    until_seen_as(&master, "current", "nfd").await;

    // NFD's worker pod is deleted, and its object is collected with it.
    cluster.remove(&report).await;
    until_seen_as(&master, "silent", "none").await;
    master.restart().await;
    until_seen_as(&master, "silent", "none").await;
    host.report_only(&master, SAME_FROM_OUR_WORKER).await;
    until_seen_as(&master, "current", "disconnected").await;
    assert_eq!(audit.nodes().await, [""; 0]);

    host.report_only(&master, "").await;
    let left = "
labels: {feature.node.kubernetes.io/by-hand: x, vendor.io/card: x}
annotations: {nfd.node.kubernetes.io/feature-labels: vendor.io/card}
taints: ['a.io/by-hand=:NoSchedule']
capacity: {cpu: '8'}";
    until_equal("n0", &yaml(left), async || cluster.node_state("n0").await).await;
}

#[tokio::test]
async fn nfds_worker_counts_only_until_ours_has_reported() {
    let cluster = Cluster::acquire().await;
    let (host, report) = left_by_nfd(&cluster).await;
    let mut master = Master::start(&cluster, &["--enable-taints"]).await;
    let nfd_reports = async |rack| {
        let spec = NFD_REPORT.replace("r7", rack);
        cluster.put(&Object::nfd_report(NFD, "n0", &spec)).await;
    };
    let rack = feature("rack");
    nfd_reports("r8").await;
    cluster.until_label("n0", &rack, Some("r8")).await;

    let audit = cluster.audit().await;
    host.report_only(&master, "rack=r8\nslots=4").await;
    until_seen_as(&master, "current", "disconnected").await;
    assert_eq!(audit.nodes().await, [""; 0]);

    // Once the two reports differ, the master marks the Node. Otherwise it would go back to NFD's
    // report after a restart.
    nfd_reports("r9").await;
    until("the Node is marked", async || {
        cluster.node_state("n0").await["annotations"]["nodemark.io/taken-over"] == "true"
    })
    .await;
    master.restart().await;
    until_seen_as(&master, "silent", "none").await;
    assert_eq!(cluster.labels("n0").await[&rack], "r8");

    host.report_only(&master, SAME_FROM_OUR_WORKER).await;
    cluster.until_label("n0", &rack, Some("r7")).await;
    cluster.remove(&report).await;
    master.restart().await;
    host.report_only(&master, SAME_FROM_OUR_WORKER).await;
    master.idle().await;
    assert_eq!(audit.nodes().await, ["patch n0 200"; 2]);
}

#[tokio::test]
async fn restrictions_that_exclude_nfds_node_feature_leave_its_node_untouched() {
    let cluster = Cluster::acquire().await;
    left_by_nfd(&cluster).await;
    let audit = cluster.audit().await;
    for restriction in [
        "denyNodeFeatureLabels: true",
        "nodeFeatureNamespaceSelector: {matchLabels: {kubernetes.io/metadata.name: default}}",
    ] {
        let config = cluster.file("master.yaml", &format!("restrictions: {{{restriction}}}"));
        let master = Master::start(&cluster, &["--config", &config]).await;
        until_seen_as(&master, "silent", "none").await;
    }
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn an_instance_leaves_alone_what_another_installation_owns() {
    let cluster = Cluster::acquire().await;
    let (host, report) = left_by_nfd(&cluster).await;
    let before = cluster.node_state("n0").await;
    let audit = cluster.audit().await;
    let trial = Master::start(&cluster, &["--instance=trial"]).await;
    until_seen_as(&trial, "current", "nfd").await;
    assert_eq!(cluster.node_state("n0").await, before);

    // The Node has a worker for one of the two, and none for the other.
    cluster.remove(&report).await;
    let usual = Master::start(&cluster, &["--enable-taints", "--deny-label-ns=trial.io"]).await;
    host.report_only(&usual, SAME_FROM_OUR_WORKER).await;
    let rule = Object::rules("trial", "[{name: r, labels: {trial.io/on: x}}]");
    cluster.put(&rule).await;
    cluster.until_label("n0", "trial.io/on", Some("x")).await;
    for master in [&usual, &trial] {
        let wait = ["status", "--wait", "--timeout=20s"];
        master.admin(&wait).await.ok();
    }
    assert_eq!(audit.nodes().await, ["patch n0 200"]);
    assert_eq!(cluster.node_state("n0").await["taints"], before["taints"]);
}

#[tokio::test]
async fn an_instance_takes_over_the_taints_that_nfd_recorded_without_its_name() {
    let cluster = Cluster::acquire().await;
    let (host, _) = left_by_nfd(&cluster).await;
    let before = cluster.node_state("n0").await["taints"].take();
    let master = Master::start(&cluster, &["--instance=x", "--enable-taints"]).await;
    master.idle().await;
    assert_eq!(cluster.node_state("n0").await["taints"], before);
    host.report_only(&master, "").await;
    let left = "['a.io/by-hand=:NoSchedule']";
    cluster.until_node_has("n0", "taints", left).await;
}

#[tokio::test]
async fn the_master_writes_nothing_and_is_not_ready_while_a_paged_list_keeps_failing() {
    const NODES: usize = 250;
    const FEATURES: &str = "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeatures";
    let cluster = Cluster::acquire().await;
    // Without its vendor's object, each Node would lose a label.
    let add = async |index| {
        let name = format!("n{index}");
        let annotations = json!({"nfd.node.kubernetes.io/feature-labels": "a.io/card", "nodemark.io/workerless": "true"});
        let metadata =
            json!({"name": name, "labels": {"a.io/card": "x"}, "annotations": annotations});
        let node = json!({"metadata": metadata});
        cluster.send("POST", "/api/v1/nodes", node).await;
        let object = Object::features("default", &name, &name, "labels: {a.io/card: x}");
        cluster.put(&object).await;
    };
    stream::iter(0..NODES).for_each_concurrent(8, add).await;

    let proxy = Proxy::start(&cluster).await;
    proxy.hold(&format!("GET {FEATURES}?"));
    let audit = cluster.audit().await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    // The first page arrives. The second fails, and then its token expires.
    for refusal in [None, Some(504), Some(410), None] {
        proxy.until_held(1).await;
        proxy.state().held_refusals.extend(refusal);
        proxy.release(1);
        proxy.until_held(1).await;
        let loading = (503, "the master is still loading nodefeatures\n".into());
        until_equal("/readyz", &loading, async || master.http("/readyz").await).await;
    }
    assert!(master.process.log().contains("cannot watch nodefeatures"));

    proxy.open();
    assert_eq!(master.idle().await["warnings"], json!([]));
    assert_eq!(audit.nodes().await, [""; 0]);
    assert_eq!(audit.requests("nodefeatures").await, [""; 0]);

    // Deleting the collections is far quicker than the next test's cleanup, which deletes one by
    // one.
    drop(master);
    let objects = FEATURES.replace("/nodef", "/namespaces/default/nodef");
    for collection in ["/api/v1/nodes", &objects] {
        cluster.send("DELETE", collection, Value::Null).await;
    }
}
