//! Taints, annotations and extended resources.

use serde_json::json;

use crate::support::{Cluster, Host, Master, Object, Proxy, until_equal, yaml};

const IF_FAULTY: &str =
    "matchFeatures: [{feature: local.label, matchExpressions: {faulty: {op: Exists}}}]";

fn taint_if_faulty(effect: &str) -> Object {
    let taint = format!("{{key: a.io/faulty, effect: {effect}}}");
    let rules = format!("[{{name: r, taints: [{taint}], {IF_FAULTY}}}]");
    Object::rules("taint", &rules)
}

#[tokio::test]
async fn a_taint_that_another_controller_adds_concurrently_is_kept() {
    let cluster = Cluster::acquire().await;
    cluster.put(&taint_if_faulty("NoSchedule")).await;
    let host = Host::new(&cluster, "n0").await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &["--enable-taints"]).await;
    master.until_ready().await;
    let audit = cluster.audit().await;

    // The first of their taints differs from ours only in its effect.
    let dated =
        json!({"key": "a.io/faulty", "effect": "NoExecute", "timeAdded": "2026-01-02T03:04:05Z"});
    let plain = json!({"key": "b.io/drain", "value": "1", "effect": "NoSchedule"});
    for (features, theirs, expected) in [
        (
            "faulty",
            &dated,
            "['a.io/faulty=:NoExecute', 'a.io/faulty=:NoSchedule']",
        ),
        (
            "",
            &plain,
            "['a.io/faulty=:NoExecute', 'b.io/drain=1:NoSchedule']",
        ),
    ] {
        proxy.hold(Proxy::NODE_PATCHES);
        host.report_only(&master, features).await;
        proxy.until_held(1).await;
        cluster.add_taint("n0", theirs.clone()).await;
        proxy.open();
        master.idle().await;
        assert_eq!(cluster.node_state("n0").await["taints"], yaml(expected));
    }
    assert_eq!(cluster.node("n0").await["spec"]["taints"][1], dated);
    let refused_then_applied = ["patch n0 409", "patch n0 200"];
    assert_eq!(audit.nodes().await, refused_then_applied.repeat(2));
}

#[tokio::test]
async fn a_no_execute_taint_is_restored_and_only_the_workers_report_removes_it() {
    let cluster = Cluster::acquire().await;
    cluster.put(&taint_if_faulty("NoExecute")).await;
    let mut master = Master::start(&cluster, &["--enable-taints"]).await;
    let host = Host::new(&cluster, "n0").await;
    host.write_features("faulty");
    let mut worker = host.worker(&master).await;
    let tainted = "['a.io/faulty=:NoExecute']";
    cluster.until_node_has("n0", "taints", tainted).await;
    cluster
        .patch_node("n0", json!({"spec": {"taints": null}}))
        .await;
    cluster.until_node_has("n0", "taints", tainted).await;

    // The worker dies, as if the taint had evicted it.
    worker.kill().await;
    host.write_features("");
    master.restart().await;
    assert_eq!(master.idle().await["silent"], 1);
    assert_eq!(cluster.node_state("n0").await["taints"], yaml(tainted));
    let _worker = host.worker(&master).await;
    cluster.until_node_has("n0", "taints", "[]").await;
}

#[tokio::test]
async fn status_is_written_only_when_resources_change_or_the_kubelet_zeroes_them() {
    let cluster = Cluster::acquire().await;
    let rules = "
- name: slots
  extendedResources: {a.io/slots: '@local.label.slots'}
  annotations: {a.io/note: has slots}
  taints: [{key: a.io/slotted, effect: NoSchedule}]
  matchFeatures: [{feature: local.label, matchExpressions: {slots: {op: Exists}}}]";
    cluster.put(&Object::rules("slots", rules)).await;
    let master = Master::start(&cluster, &["--enable-taints"]).await;
    let host = Host::new(&cluster, "n0").await;
    let set_status = async |resources| {
        let status = json!({"capacity": resources, "allocatable": resources});
        cluster
            .patch_node("n0/status", json!({"status": status}))
            .await;
    };
    let until_resources = async |expected: &str| {
        let expected = yaml(&format!("[{expected}, {expected}]"));
        until_equal("capacity and allocatable", &expected, async || {
            let status = cluster.node("n0").await["status"].take();
            json!([status["capacity"], status["allocatable"]])
        })
        .await;
        master.idle().await;
    };
    set_status(json!({"cpu": "8"})).await;

    let (node, status) = ("patch n0 200", "patch n0/status 200");
    let steps: [(_, _, &[_]); 4] = [
        ("slots=4", "{cpu: '8', a.io/slots: '4'}", &[node, status]),
        ("slots=4\nrack=r7", "{cpu: '8', a.io/slots: '4'}", &[node]),
        ("", "{cpu: '8'}", &[node, status]),
        ("slots=2", "{cpu: '8', a.io/slots: '2'}", &[node, status]),
    ];
    for (features, resources, writes) in steps {
        let audit = cluster.audit().await;
        host.report_only(&master, features).await;
        until_resources(resources).await;
        assert_eq!(audit.nodes().await, writes, "{features}");
    }

    // A kubelet sets extended resources to 0 when it registers again.
    let audit = cluster.audit().await;
    set_status(json!({"a.io/slots": "0"})).await;
    until_resources("{cpu: '8', a.io/slots: '2'}").await;
    assert_eq!(audit.nodes().await, [status]);
}

#[tokio::test]
async fn values_that_the_api_server_rewrites_are_written_once() {
    let cluster = Cluster::acquire().await;
    let rules = "
- name: notations
  extendedResources:
    {a: 1024Mi, b: 1.5Gi, c: '1e3', d: 100u, e: '+007', f: '.5', g: '1.', h: '-0', i: 7Ei, j: 0.1Ki,
     k: '1E-9', l: '9223372036854775807', a.io/m: 2000m, a.io/n: '0.9999'}
  taints:
    - {key: a.io/zoned, effect: NoExecute, timeAdded: '2026-01-02T03:04:05.678+01:00'}
    - {key: a.io/lower-case, effect: NoExecute, timeAdded: '2026-01-02t03:04:05z'}";
    cluster.put(&Object::rules("notations", rules)).await;
    cluster.add_node("n0").await;
    let audit = cluster.audit().await;
    let mut master = Master::start(&cluster, &["--enable-taints"]).await;
    assert_eq!(master.idle().await["warnings"], json!([]));
    master.restart().await;
    master.idle().await;
    assert_eq!(audit.nodes().await, ["patch n0 200", "patch n0/status 200"]);
    let node = cluster.node("n0").await;
    assert_eq!(node["status"]["capacity"].as_object().unwrap().len(), 14);
    let added = |index: usize| &node["spec"]["taints"][index]["timeAdded"];
    assert_eq!(
        [added(1), added(2)],
        ["2026-01-02T02:04:05Z", "2026-01-02T03:04:05Z"]
    );
}

#[tokio::test]
async fn a_term_with_no_expressions_matches_and_gives_its_template_no_elements() {
    let cluster = Cluster::acquire().await;
    let rules = "
- name: empty
  labels: {a.io/matched: x}
  labelsTemplate: 'a.io/elements={{ len .local.label }}'
  matchFeatures: [{feature: local.label, matchExpressions: {}}]";
    cluster.put(&Object::rules("empty", rules)).await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.report_only(&master, "a.io/rack=r7").await;
    let labels = "{a.io/rack: r7, a.io/matched: x, a.io/elements: '0'}";
    cluster.until_node_has("n0", "labels", labels).await;
}
