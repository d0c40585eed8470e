//! The master's part: the content and the lifecycle of the NodeResourceTopology.

use std::path::Path;

use serde_json::{Value, json};

use super::{
    Fixture, NO_INTERVAL, OBJECTS, RESOURCE, SHORT_INTERVAL,
    kubelet::api::{ContainerMemory, NumaNode, TopologyInfo},
};
use crate::support::{Cluster, ROOT, RawWorker, cases, feature, nodemark, run, until, v1};

const ACCEPTED: &str = r#"topology_reports_total{result="accepted"}"#;

/// Creates a NodeResourceTopology as NFD's topology updater leaves it.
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
    let fixture = Fixture::new().await;
    fixture.kubelet.pin(&[1, 2]);
    fixture.kubelet.state.lock().allocatable.memory = vec![ContainerMemory {
        memory_type: "memory".into(),
        size: 500_000_000,
        topology: Some(TopologyInfo {
            nodes: vec![NumaNode { id: 8 }],
        }),
    }];
    let _worker = fixture.worker(&[]).await;

    let object = fixture.object("n0").await;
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
    let policies = json!(["SingleNUMANodeContainerLevel"]);
    assert_eq!(object["topologyPolicies"], policies);

    assert_eq!(fixture.master.node("n0").await["topology"]["zones"], zones);
    let text = fixture.master.admin(&["node", "n0"]).await.ok();
    let table = "  ZONE    RESOURCE  CAPACITY  ALLOCATABLE  AVAILABLE  COSTS
  node-0  cpu       4         3            1          10 21
  node-8  cpu       4         4            4          21 10
  node-8  memory    1024M     500M         500M
";
    assert!(text.contains(table), "{text}");
}

#[tokio::test]
async fn a_change_is_one_write_and_idling_or_a_restart_is_none() {
    let mut fixture = Fixture::new().await;
    // This rule always fails, so `rule_errors_total` counts how often rules are evaluated.
    let failing = "{name: r, labelsTemplate: '{{ fail \"no\" }}', matchFeatures: [{feature: system.name, matchExpressions: {nodename: {op: Exists}}}]}";
    let rule = format!(
        "{{apiVersion: nfd.k8s-sigs.io/v1alpha1, kind: NodeFeatureRule, metadata: {{name: r}}, spec: {{rules: [{failing}]}}}}"
    );
    fixture.cluster.apply(&rule).await;
    let mut worker = fixture.worker(&[SHORT_INTERVAL]).await;
    let evaluations = async || fixture.master.metric("rule_errors_total").await;
    until("the rule has run", async || evaluations().await > 0).await;
    fixture.master.idle().await;
    let (before, audit) = (evaluations().await, fixture.cluster.audit().await);

    fixture.kubelet.pin(&[1]);
    fixture.until_free_cpus("2").await;
    fixture.until_scans(10).await;
    assert_eq!(evaluations().await, before);
    assert_eq!(fixture.master.metric(ACCEPTED).await, 2);

    worker.kill().await;
    let _worker = fixture.worker(&[SHORT_INTERVAL]).await;
    fixture.master.until_metric(ACCEPTED, 3).await;
    fixture.master.restart().await;
    fixture.master.until_metric(ACCEPTED, 1).await;
    fixture.until_scans(5).await;
    fixture.master.idle().await;
    assert_eq!(audit.requests(RESOURCE).await, ["patch n0 200"]);
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn a_pause_holds_the_writes_and_they_merge() {
    let fixture = Fixture::new().await;
    let _worker = fixture.worker(&[NO_INTERVAL]).await;
    fixture.master.admin(&["pause"]).await.ok();
    let audit = fixture.cluster.audit().await;
    for (accepted, cpus) in [(2, &[1][..]), (3, &[1, 2, 3])] {
        fixture.kubelet.pin(cpus);
        fixture.master.until_metric(ACCEPTED, accepted).await;
    }
    assert_eq!(fixture.master.status().await["queued"], 1);
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);
    fixture.master.admin(&["resume"]).await.ok();
    fixture.until_free_cpus("0").await;
    assert_eq!(audit.requests(RESOURCE).await, ["patch n0 200"]);
}

#[tokio::test]
async fn the_object_is_taken_over_repaired_and_deleted_with_its_node() {
    let fixture = Fixture::new().await;
    add_foreign(&fixture.cluster, "n0").await;
    let _worker = fixture.worker(&[NO_INTERVAL]).await;
    let until_restored = async || {
        let uid = fixture.cluster.node("n0").await["metadata"]["uid"].take();
        let owners = json!([{"apiVersion": "v1", "kind": "Node", "name": "n0", "uid": uid}]);
        fixture
            .until("the object is whole", |it| {
                it["metadata"]["ownerReferences"] == owners
                    && it["zones"][1]["name"] == "node-8"
                    && it["attributes"][0]["name"] == "topologyManagerPolicy"
            })
            .await;
    };
    until_restored().await;
    assert_eq!(
        fixture.object("n0").await["metadata"]["labels"]["team"],
        "a"
    );

    let path = format!("{OBJECTS}/n0");
    for (method, body) in [
        ("PATCH", json!({"zones": []})),
        ("PATCH", json!({"attributes": null})),
        ("PATCH", json!({"metadata": {"ownerReferences": null}})),
        ("DELETE", Value::Null),
    ] {
        fixture.cluster.send(method, &path, body).await;
        until_restored().await;
    }

    fixture.cluster.delete_node("n0").await;
    fixture.until("the object is gone", Value::is_null).await;
    fixture.cluster.add_node("n0").await;
    until_restored().await;
}

#[tokio::test]
async fn an_object_whose_node_was_deleted_while_no_master_ran_is_collected() {
    let cluster = Cluster::acquire().await;
    cluster.add_node("here").await;
    let kept = add_foreign(&cluster, "here").await;
    add_foreign(&cluster, "gone").await;
    let fixture = Fixture::on(cluster).await;
    until("it is gone", async || {
        fixture.object("gone").await.is_null()
    })
    .await;
    fixture.master.idle().await;
    assert_eq!(fixture.object("here").await, kept);
}

#[tokio::test]
async fn only_our_object_is_withdrawn_when_topology_is_off_forgotten_or_pruned() {
    let mut fixture = Fixture::new().await;
    let foreign = add_foreign(&fixture.cluster, "n0").await;
    let off = fixture.host.worker(&fixture.master).await;
    fixture.master.until_metric(ACCEPTED, 1).await;
    fixture.master.idle().await;
    assert_eq!(fixture.object("n0").await, foreign);
    drop(off);

    let publish_once = async |fixture: &Fixture| {
        let mut once = fixture.host.command(&fixture.master);
        run(once.args(["--oneshot", "--topology"])).await.ok();
        fixture.until_free_cpus("3").await;
    };
    publish_once(&fixture).await;
    fixture.host.oneshot(&fixture.master).await.ok();
    fixture.master.idle().await;
    assert!(!fixture.object("n0").await.is_null());
    let off = fixture.host.worker(&fixture.master).await;
    fixture.until("the object is gone", Value::is_null).await;
    drop(off);

    publish_once(&fixture).await;
    fixture.master.until_metric("workers_connected", 0).await;
    fixture.master.admin(&["forget", "n0"]).await.ok();
    fixture.until("the object is gone", Value::is_null).await;

    publish_once(&fixture).await;
    fixture.master.process.kill().await;
    add_foreign(&fixture.cluster, "n1").await;
    let account = fixture.cluster.kubeconfig_of("nodemark-master").await;
    for (flags, is_gone) in [(&["--dry-run"][..], false), (&[], true)] {
        let output = run(nodemark(&["prune", "--kubeconfig", &account]).args(flags)).await;
        assert!(output.ok().contains("its NodeResourceTopology"));
        assert_eq!(fixture.object("n0").await.is_null(), is_gone);
    }
    assert!(!fixture.object("n1").await.is_null());
}

#[tokio::test]
async fn a_missing_crd_or_permission_delays_no_label_and_a_late_crd_is_noticed() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let crd = format!("{RESOURCE}.topology.node.k8s.io");
    cluster.kubectl(&["delete", "crd", &crd]).await;
    let mut fixture = Fixture::on(cluster).await;
    assert_eq!(fixture.warnings().await, "[]");
    let audit = fixture.cluster.audit().await;
    let _worker = fixture.launch(&[NO_INTERVAL]);
    let label = feature("kernel-version.major");
    fixture.cluster.until_label("n0", &label, Some("6")).await;
    fixture
        .until_warned("the CRD for noderesourcetopologies is not installed")
        .await;
    assert_eq!(audit.requests(RESOURCE).await, [""; 0]);

    // Prefer the scheduler plugins' own CRD if the recorded cases are there, since users install
    // that one.
    let crd = if cfg!(no_cases) {
        Path::new(ROOT).join(format!("deploy/crds/{RESOURCE}.yaml"))
    } else {
        cases().join("crds/topology.yaml")
    };
    let crd = std::fs::read_to_string(crd).unwrap();
    fixture.cluster.apply(&crd).await;
    fixture.until_free_cpus("3").await;
    assert_eq!(fixture.master.idle().await["warnings"], json!([]));

    let role = "/apis/rbac.authorization.k8s.io/v1/clusterroles/nodemark-master";
    let mut rules = fixture.cluster.get(role).await["rules"].take();
    (rules.as_array_mut().unwrap()).retain(|rule| rule["resources"][0] != RESOURCE);
    fixture
        .cluster
        .send("PATCH", role, json!({"rules": rules}))
        .await;
    fixture.master.restart().await;
    fixture.host.write_features("late=1\n");
    (fixture
        .cluster
        .until_label("n0", &feature("late"), Some("1")))
    .await;
    fixture
        .until_warned("cannot watch noderesourcetopologies")
        .await;
}

#[tokio::test]
async fn a_topology_past_a_limit_is_refused_and_the_last_good_one_stays() {
    let fixture = Fixture::new().await;
    let mut worker = RawWorker::new(&fixture.cluster, &fixture.master, "n1").await;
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
    fixture
        .until_warned("it has 129 zones; the limit is 128")
        .await;
    assert!(
        fixture
            .warnings()
            .await
            .contains(r"n1: topology: a\\u{1b}[2J")
    );
    let refused = r#"topology_reports_total{result="refused"}"#;
    assert_eq!(fixture.master.metric(refused).await, 1);
    let zones = async || fixture.object("n1").await["zones"].as_array().map(Vec::len);
    until("it has two zones", async || zones().await == Some(2)).await;
}
