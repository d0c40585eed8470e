//! `nodemark prune` removes all that nodemark owns, and nothing else.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{
    Cluster, Host, LEASE, Master, Object, Output, Process, Proxy, nodemark, run, yaml,
};

async fn prune(kubeconfig: &str, flags: &[&str]) -> Output {
    run(nodemark(&["prune", "--kubeconfig", kubeconfig]).args(flags)).await
}

/// Creates a Node with one label, which the tracking annotation in `namespace` lists as owned.
async fn add_labelled(cluster: &Cluster, name: &str, namespace: &str) {
    let annotations = json!({format!("{namespace}/feature-labels"): "a.io/x"});
    let metadata = json!({"name": name, "labels": {"a.io/x": "1"}, "annotations": annotations});
    let node = json!({"metadata": metadata});
    cluster.send("POST", "/api/v1/nodes", node).await;
}

#[tokio::test]
async fn prune_restores_each_node_and_a_dry_run_writes_nothing() {
    let cluster = Cluster::acquire().await;
    let host = Host::new(&cluster, "n0").await;
    cluster.add_node("workerless").await;
    let theirs = "
metadata: {labels: {feature.node.kubernetes.io/theirs: x}, annotations: {a.io/theirs: x}}
status: {capacity: {a.io/theirs: '1'}}";
    cluster.patch_node("n0/status", yaml(theirs)).await;
    let taint = json!({"key": "a.io/theirs", "effect": "NoSchedule"});
    cluster.add_taint("n0", taint).await;
    let both = async || -> [Value; 2] {
        [
            cluster.node_state("n0").await,
            cluster.node_state("workerless").await,
        ]
    };
    let before = both().await;

    let rules = "
- name: all
  labels: {a.io/label: x}
  annotations: {a.io/note: x}
  extendedResources: {a.io/slots: '1'}
  taints: [{key: a.io/taint, effect: NoSchedule}]";
    cluster.put(&Object::rules("all", rules)).await;
    let mut master = Master::start(&cluster, &["--enable-taints"]).await;
    host.report_only(&master, "a.io/worker").await;
    master.idle().await;
    master.process.kill().await;
    cluster.add_node("untouched").await;
    let obsolete = "metadata: {annotations: {nfd.node.kubernetes.io/master.version: v0.9}}";
    cluster.patch_node("n0", yaml(obsolete)).await;

    // Prune runs with the master's roles, as a job after an uninstall would.
    let kubeconfig = cluster.kubeconfig_of("nodemark-master").await;
    let audit = cluster.audit().await;
    let dry_run_output = "\
n0: would remove 5
  label a.io/label
  label a.io/worker
  annotation a.io/note
  resource a.io/slots
  taint a.io/taint:NoSchedule
workerless: would remove 4
  label a.io/label
  annotation a.io/note
  resource a.io/slots
  taint a.io/taint:NoSchedule
Nodes that would be pruned: 2
";
    assert_eq!(
        prune(&kubeconfig, &["--dry-run"]).await.ok(),
        dry_run_output
    );
    assert_eq!(audit.nodes().await, [""; 0]);

    let done = dry_run_output
        .replace("would remove", "removed")
        .replace("that would be ", "");
    assert_eq!(prune(&kubeconfig, &[]).await.ok(), done);
    assert_eq!(both().await, before);
    assert_eq!(
        cluster.node("n0").await["status"]["allocatable"],
        before[0]["capacity"]
    );
    // Delete the killed master's Lease, so that this run does not wait for it to expire again.
    cluster.request("DELETE", LEASE, &Value::Null).await;
    assert_eq!(prune(&kubeconfig, &[]).await.ok(), "Nodes pruned: 0\n");
    assert_eq!(audit.nodes().await.len(), 4, "one write for each endpoint");
}

#[tokio::test]
async fn prune_retries_a_conflict_and_removes_only_its_instances_keys() {
    let cluster = Cluster::acquire().await;
    add_labelled(&cluster, "ours", "x.nfd.node.kubernetes.io").await;
    add_labelled(&cluster, "theirs", "nfd.node.kubernetes.io").await;
    let proxy = Proxy::start(&cluster).await;
    proxy.hold(Proxy::NODE_PATCHES);
    let heartbeat = async {
        proxy.until_held(1).await;
        let status = json!({"status": {"nodeInfo": {"bootID": "new"}}});
        cluster.patch_node("ours/status", status).await;
        proxy.open();
    };
    let (output, ()) = tokio::join!(prune(&proxy.kubeconfig, &["--instance=x"]), heartbeat);
    output.ok();
    assert_eq!(cluster.node_state("ours").await["labels"], json!({}));
    assert_eq!(cluster.labels("theirs").await["a.io/x"], "1");
}

#[tokio::test]
async fn a_node_that_cannot_be_pruned_is_named_and_fails_the_command() {
    let cluster = Cluster::acquire().await;
    add_labelled(&cluster, "n0", "nfd.node.kubernetes.io").await;
    let proxy = Proxy::start(&cluster).await;
    proxy.state().refusals.extend([(403, None); 10]);
    let output = prune(&proxy.kubeconfig, &[]).await;
    output.fails(1, &["1 of 1 Nodes could not be pruned"]);
    assert!(output.stderr.contains("cannot prune n0: 403"), "{output:?}");
    assert_eq!(output.stdout, "");
}

#[tokio::test]
async fn prune_refuses_while_a_master_runs_and_goes_ahead_when_it_stops() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("n0").await;
    let rules = "[{name: r, labels: {a.io/x: '1'}}]";
    cluster.put(&Object::rules("r", rules)).await;
    let master = Master::start(&cluster, &[]).await;
    cluster.until_label("n0", "a.io/x", Some("1")).await;
    master.idle().await;
    let version = async || cluster.node("n0").await["metadata"]["resourceVersion"].take();
    let before = version().await;

    // An admin can find the Lease in any namespace, but the master's account only in its own.
    let admin = cluster.kubeconfig();
    let admin = admin.to_str().unwrap();
    let account = cluster.kubeconfig_of("nodemark-master").await;
    let (as_admin, as_master, misdirected, dry_run) = tokio::join!(
        prune(admin, &["--namespace=default"]),
        prune(&account, &[]),
        prune(&account, &["--namespace=default"]),
        prune(admin, &["--dry-run"]),
    );
    for output in [as_admin, as_master] {
        let expected_text = ["nothing was removed", "Lease nodemark/nodemark-master"];
        output.fails(1, &expected_text);
    }
    misdirected.fails(1, &["nothing was removed", "cannot read Lease"]);
    assert!(dry_run.ok().contains("label a.io/x"));
    assert_eq!(version().await, before);

    let waiting = Process::start(nodemark(&["prune", "--kubeconfig", admin]).stdout(Stdio::null()));
    waiting.until_logged("waiting for it to stop").await;
    master.process.terminate();
    cluster.until_label("n0", "a.io/x", None).await;
}

#[tokio::test]
async fn prune_refuses_during_a_hand_back() {
    let cluster = Cluster::acquire().await;
    cluster.request("DELETE", LEASE, &Value::Null).await;
    add_labelled(&cluster, "n0", "nfd.node.kubernetes.io").await;
    let mut bridge = Object::features("default", "0-nodemark-n0", "n0", "{}");
    bridge.0["metadata"]["labels"]["nodemark.io/hand-back"] = "bridge".into();
    cluster.put(&bridge).await;
    cluster
        .put(&Object::features("default", "other", "n0", "{}"))
        .await;
    let account = cluster.kubeconfig_of("nodemark-master").await;
    let output = prune(&account, &[]).await;
    output.fails(1, &["nothing was removed", "handed back to NFD"]);
    assert_eq!(cluster.labels("n0").await["a.io/x"], "1");

    cluster.remove(&bridge).await;
    prune(&account, &[]).await.ok();
    assert_eq!(cluster.node_state("n0").await["labels"], json!({}));
}
