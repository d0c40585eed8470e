//! The master's part: the object's content and its life.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    NO_INTERVAL, OBJECTS, QUICK, RESOURCE, Site,
    kubelet::api::{ContainerMemory, NumaNode, TopologyInfo},
};
use crate::support::{Cluster, ROOT, RawWorker, cases, feature, nodemark, run, until, v1};

const TAKEN: &str = r#"topology_reports_total{result="accepted"}"#;

/// As NFD's updater leaves it.
async fn add_foreign(cluster: &Cluster, name: &str) -> Value {
    let namespace = cluster.get("/api/v1/namespaces/default").await;
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": "default", "uid": namespace["metadata"]["uid"]});
    let object = json!({
        "apiVersion": "topology.node.k8s.io/v1alpha2",
        "kind": "NodeResourceTopology",
        "metadata": {"name": name, "labels": {"team": "a"}, "ownerReferences": [owner]},
        "zones": [{"name": "node-1", "type": "Node", "resources": [{"name": "cpu", "capacity": 1, "allocatable": 1, "available": 1}]}],
        "attributes": [{"name": "old", "value": "1"}],
        "topologyPolicies": ["None"],
    });
    cluster.send("POST", OBJECTS, object).await
}

#[tokio::test]
async fn the_object_shows_the_zones_and_so_does_admin_node() {
    let site = Site::new().await;
    site.kubelet.pin(&[1, 2]);
    site.kubelet.state.lock().allocatable.memory = vec![ContainerMemory {
        memory_type: "memory".into(),
        size: 500_000_000,
        topology: Some(TopologyInfo {
            nodes: vec![NumaNode { id: 8 }],
        }),
    }];
    let _worker = site.worker(&[]).await;

    let object = site.object("n0").await;
    let resource = |name, [capacity, allocatable, available]: [&str; 3]| json!({"name": name, "capacity": capacity, "allocatable": allocatable, "available": available});
    let costs = |[near, far]: [u8; 2]| json!([{"name": "node-0", "value": near}, {"name": "node-8", "value": far}]);
    let second = [
        resource("cpu", ["4"; 3]),
        resource("memory", ["1024M", "500M", "500M"]),
    ];
    let zones = json!([
        {"name": "node-0", "type": "Node", "costs": costs([10, 21]), "resources": [resource("cpu", ["4", "3", "1"])]},
        {"name": "node-8", "type": "Node", "costs": costs([21, 10]), "resources": second},
    ]);
    assert_eq!(object["zones"], zones);
    let attributes = object["attributes"].as_array().unwrap();
    assert_eq!(attributes[0]["name"], "nodeTopologyPodsFingerprint");
    let policy = [
        json!({"name": "topologyManagerPolicy", "value": "single-numa-node"}),
        json!({"name": "topologyManagerScope", "value": "container"}),
    ];
    assert_eq!(attributes[1..], policy);
    let word = json!(["SingleNUMANodeContainerLevel"]);
    assert_eq!(object["topologyPolicies"], word);

    assert_eq!(site.master.node("n0").await["topology"]["zones"], zones);
    let text = site.master.admin(&["node", "n0"]).await.ok();
    let table = "  ZONE    RESOURCE  CAPACITY  ALLOCATABLE  AVAILABLE  COSTS
  node-0  cpu       4         3            1          10 21
  node-8  cpu       4         4            4          21 10
  node-8  memory    1024M     500M         500M
";
    assert!(text.contains(table), "{text}");
}

#[tokio::test]
async fn a_change_is_one_write_and_idling_or_a_restart_is_none() {
    let mut site = Site::new().await;
    // Each evaluation of it is counted.
    let failing = "{name: r, labelsTemplate: '{{ fail \"no\" }}', matchFeatures: [{feature: system.name, matchExpressions: {nodename: {op: Exists}}}]}";
    let rule = format!(
        "{{apiVersion: nfd.k8s-sigs.io/v1alpha1, kind: NodeFeatureRule, metadata: {{name: r}}, spec: {{rules: [{failing}]}}}}"
    );
    site.cluster.apply(&rule).await;
    let mut worker = site.worker(&[QUICK]).await;
    let evaluations = async || site.master.metric("rule_errors_total").await;
    until("the rule has run", async || evaluations().await > 0).await;
    site.master.idle().await;
    let (before, audit) = (evaluations().await, site.cluster.audit().await);

    site.kubelet.pin(&[1]);
    site.until_free_cpus("2").await;
    site.until_scans(10).await;
    assert_eq!(evaluations().await, before);
    assert_eq!(site.master.metric(TAKEN).await, 2);

    worker.kill().await;
    let _worker = site.worker(&[QUICK]).await;
    site.master.until_metric(TAKEN, 3).await;
    site.master.restart().await;
    site.master.until_metric(TAKEN, 1).await;
    site.until_scans(5).await;
    site.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await, ["patch n0 200"]);
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn a_pause_holds_the_writes_and_they_merge() {
    let site = Site::new().await;
    let _worker = site.worker(&[NO_INTERVAL]).await;
    site.master.admin(&["pause"]).await.ok();
    let audit = site.cluster.audit().await;
    for (taken, cpus) in [(2, &[1][..]), (3, &[1, 2, 3])] {
        site.kubelet.pin(cpus);
        site.master.until_metric(TAKEN, taken).await;
    }
    assert_eq!(site.master.status().await["queued"], 1);
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);
    site.master.admin(&["resume"]).await.ok();
    site.until_free_cpus("0").await;
    assert_eq!(audit.requests(RESOURCE).await, ["patch n0 200"]);
}

#[tokio::test]
async fn the_object_is_taken_over_restored_and_goes_with_its_node() {
    let site = Site::new().await;
    add_foreign(&site.cluster, "n0").await;
    let _worker = site.worker(&[NO_INTERVAL]).await;
    let is_whole = async || {
        let uid = site.cluster.node("n0").await["metadata"]["uid"].take();
        let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": "n0", "uid": uid}]);
        site.until("the object is whole", |it| {
            it["metadata"]["ownerReferences"] == owners
                && it["zones"][1]["name"] == "node-8"
                && it["attributes"][0]["name"] == "topologyManagerPolicy"
        })
        .await;
    };
    is_whole().await;
    assert_eq!(site.object("n0").await["metadata"]["labels"]["team"], "a");

    let path = format!("{OBJECTS}/n0");
    for (method, body) in [
        ("PATCH", json!({"zones": []})),
        ("PATCH", json!({"attributes": null})),
        ("PATCH", json!({"metadata": {"ownerReferences": null}})),
        ("DELETE", Value::Null),
    ] {
        site.cluster.send(method, &path, body).await;
        is_whole().await;
    }

    site.cluster.delete_node("n0").await;
    site.until("the object is gone", Value::is_null).await;
    site.cluster.add_node("n0").await;
    is_whole().await;
}

#[tokio::test]
async fn an_object_whose_node_went_while_no_master_ran_is_collected() {
    let cluster = Cluster::lease().await;
    cluster.add_node("here").await;
    let kept = add_foreign(&cluster, "here").await;
    add_foreign(&cluster, "gone").await;
    let site = Site::on(cluster).await;
    until("it is gone", async || site.object("gone").await.is_null()).await;
    site.master.idle().await;
    assert_eq!(site.object("here").await, kept);
}

#[tokio::test]
async fn only_our_object_is_withdrawn_when_topology_is_off_forgotten_or_pruned() {
    let mut site = Site::new().await;
    let foreign = add_foreign(&site.cluster, "n0").await;
    let off = site.host.worker(&site.master).await;
    site.master.until_metric(TAKEN, 1).await;
    site.master.idle().await;
    assert_eq!(site.object("n0").await, foreign);
    drop(off);

    let publish_once = async |site: &Site| {
        let mut once = site.host.command(&site.master);
        run(once.args(["--oneshot", "--topology"])).await.ok();
        site.until_free_cpus("3").await;
    };
    publish_once(&site).await;
    site.host.oneshot(&site.master).await.ok();
    site.master.idle().await;
    assert!(!site.object("n0").await.is_null());
    let off = site.host.worker(&site.master).await;
    site.until("the object is gone", Value::is_null).await;
    drop(off);

    publish_once(&site).await;
    site.master.until_metric("workers_connected", 0).await;
    site.master.admin(&["forget", "n0"]).await.ok();
    site.until("the object is gone", Value::is_null).await;

    publish_once(&site).await;
    site.master.process.kill().await;
    add_foreign(&site.cluster, "n1").await;
    let account = site.cluster.kubeconfig_of("nodemark-master").await;
    for (flags, is_gone) in [(&["--dry-run"][..], false), (&[], true)] {
        let said = run(nodemark(&["prune", "--kubeconfig", &account]).args(flags)).await;
        assert!(said.ok().contains("its NodeResourceTopology"));
        assert_eq!(site.object("n0").await.is_null(), is_gone);
    }
    assert!(!site.object("n1").await.is_null());
}

#[tokio::test]
async fn a_missing_crd_or_permission_holds_up_no_label_and_is_noticed_when_it_comes() {
    let mut cluster = Cluster::lease().await;
    cluster.spoil();
    let crd = format!("{RESOURCE}.topology.node.k8s.io");
    cluster.kubectl(&["delete", "crd", &crd]).await;
    let mut site = Site::on(cluster).await;
    assert_eq!(site.warnings().await, "[]");
    let audit = site.cluster.audit().await;
    let _worker = site.launch(&[NO_INTERVAL]);
    let label = feature("kernel-version.major");
    site.cluster.until_label("n0", &label, Some("6")).await;
    site.until_warned("the CRD for noderesourcetopologies is not installed")
        .await;
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);

    // The schedulers' own CRD if it is at hand, since that is the one that users install.
    let crd = if cfg!(no_cases) {
        Path::new(ROOT).join(format!("deploy/crds/{RESOURCE}.yaml"))
    } else {
        cases().join("crds/topology.yaml")
    };
    let crd = std::fs::read_to_string(crd).unwrap();
    site.cluster.apply(&crd).await;
    site.until_free_cpus("3").await;
    assert_eq!(site.master.idle().await["warnings"], json!([]));

    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodemark-master";
    let mut rules = site.cluster.get(role).await["rules"].take();
    (rules.as_array_mut().unwrap()).retain(|rule| rule["resources"][0] != RESOURCE);
    site.cluster
        .send("PATCH", role, json!({"rules": rules}))
        .await;
    site.master.restart().await;
    site.host.features("late=1\n");
    (site.cluster.until_label("n0", &feature("late"), Some("1"))).await;
    site.until_warned("cannot watch noderesourcetopologies")
        .await;
}

#[tokio::test]
async fn a_topology_past_a_limit_is_refused_and_the_last_good_one_stays() {
    let site = Site::new().await;
    let mut worker = RawWorker::new(&site.cluster, &site.master, "n1").await;
    for count in [2, 129] {
        let zone = |id| v1::Zone {
            id,
            ..v1::Zone::default()
        };
        let found = v1::topology_report::State::Found(v1::Topology {
            zones: (0..count).map(zone).collect(),
            ..v1::Topology::default()
        });
        let kind = Some(v1::worker_message::Kind::Topology(v1::TopologyReport {
            state: Some(found),
            warnings: vec!["a\u{1b}[2J".into()],
        }));
        worker
            .outgoing
            .send(v1::WorkerMessage { kind })
            .await
            .unwrap();
    }
    worker.report(&[("still", "heard")]).await;
    site.until_warned("it has 129 zones; the limit is 128")
        .await;
    assert!(site.warnings().await.contains(r"n1: topology: a\\u{1b}[2J"));
    let refused = r#"topology_reports_total{result="refused"}"#;
    assert_eq!(site.master.metric(refused).await, 1);
    let zones = async || site.object("n1").await["zones"].as_array().map(Vec::len);
    until("it has two zones", async || zones().await == Some(2)).await;
}
