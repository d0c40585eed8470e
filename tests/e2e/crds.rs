//! NFD's custom resources have the same effect as under NFD, whichever program's CRDs are
//! installed.

use std::{fs, path::Path};

use serde_json::{Value, json};

use crate::support::{
    Cluster, Host, Master, NODE_NAME_LABEL, Object, Process, ROOT, cases, feature, nodemark, run,
    until, until_equal, yaml,
};

async fn delete_crds(cluster: &Cluster) {
    let names = ["nodefeatures", "nodefeaturerules", "nodefeaturegroups"]
        .map(|plural| format!("{plural}.nfd.k8s-sigs.io"));
    let arguments = ["delete", "crd", &names[0], &names[1], &names[2]];
    cluster.kubectl(&arguments).await;
}

async fn install_crds(cluster: &Cluster, flag: &str, path: &Path) {
    let path = path.to_str().unwrap();
    cluster.kubectl(&["apply", flag, path]).await;
    let established = ["wait", "--for=condition=Established", "crd", "--all"];
    cluster.kubectl(&established).await;
}

/// Loads an object from NFD's end-to-end tests, with the namespace and node that it had in the
/// recording.
fn recorded_object(folder: &Path, name: &str) -> Object {
    let mut object = yaml(&fs::read_to_string(folder.join(format!("{name}.yaml"))).unwrap());
    if object["kind"] != "NodeFeatureRule" {
        object["metadata"]["namespace"] = "default".into();
        object["metadata"]["labels"] = json!({NODE_NAME_LABEL: "n0"});
    }
    Object(object)
}

/// Repeats each recorded step, and checks the Node and the number of writes after it.
async fn replay(cluster: &Cluster, cases: &Path) {
    let folder = cases.join("rules");
    let steps = fs::read(folder.join("recorded.json")).unwrap();
    let steps: Vec<Value> = serde_json::from_slice(&steps).unwrap();
    assert!(steps.len() > 1);
    let master = Master::start(cluster, &["--enable-taints"]).await;
    let host = Host::new(cluster, "n0").await;
    let config = folder.join("fake-worker.yaml");
    let _worker = Process::start(host.command(&master).arg("--config").arg(config));

    let mut capacity = &json!({});
    let mut audit = cluster.audit().await;
    for (index, recorded) in steps.iter().enumerate() {
        let (step, expected) = (recorded["step"].as_str().unwrap(), &recorded["node"]);
        match step.split_once(' ') {
            None => master.until_reports(1).await,
            Some(("apply", name)) => cluster.put(&recorded_object(&folder, name)).await,
            Some(("delete", name)) => cluster.remove(&recorded_object(&folder, name)).await,
            Some(_) => panic!("unknown step {step}"),
        }
        until_equal(step, expected, async || cluster.node_state("n0").await).await;
        master.idle().await;
        let writes = audit.nodes().await;
        audit = cluster.audit().await;
        let count = |write: &str| writes.iter().filter(|it| *it == write).count();
        let (node, status) = (count("patch n0 200"), count("patch n0/status 200"));
        assert!(
            node <= 1 && node + status == writes.len(),
            "step {index}, {step}: {writes:?}"
        );
        let resources_changed = *capacity != expected["capacity"];
        assert_eq!(status, usize::from(resources_changed), "{step}");
        capacity = &expected["capacity"];
    }

    // The first group needs a feature set that the fake worker lacks.
    let groups =
        ["nodefeaturegroup-1", "nodefeaturegroup-2"].map(|name| recorded_object(&folder, name));
    for group in &groups {
        cluster.put(group).await;
    }
    let status = async |group: &Object| cluster.get(&group.path()).await["status"].take();
    let only_n0 = json!({"nodes": [{"name": "n0"}]});
    until_equal("the group", &only_n0, async || status(&groups[1]).await).await;
    master.idle().await;
    assert_eq!(status(&groups[0]).await, Value::Null);
}

#[tokio::test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
async fn every_step_recorded_from_nfd_is_reproduced() {
    let cases = cases();
    replay(&Cluster::acquire().await, &cases).await;
}

#[tokio::test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
async fn nfds_own_crds_work_in_place_of_ours() {
    let cases = cases();
    let cluster = Cluster::acquire().await;
    delete_crds(&cluster).await;
    install_crds(&cluster, "-f", &cases.join("crds/nfd.yaml")).await;
    replay(&cluster, &cases).await;
    install_crds(&cluster, "-k", &Path::new(ROOT).join("deploy/crds")).await;
}

#[tokio::test]
async fn the_master_runs_without_the_crds_and_notices_when_they_arrive() {
    let cluster = Cluster::acquire().await;
    delete_crds(&cluster).await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    host.report_only(&master, "a.io/worker").await;
    cluster.until_label("n0", "a.io/worker", Some("true")).await;
    let warnings = async || master.status().await["warnings"].to_string();
    let missing = "the CRD for nodefeaturerules is not installed; to use them, apply deploy/crds";
    assert!(warnings().await.contains(missing));

    install_crds(&cluster, "-k", &Path::new(ROOT).join("deploy/crds")).await;
    let group = Object::group("default", "all", "[name: all]");
    for object in [
        &Object::rules("late", "[{name: r, labels: {a.io/rule: x}}]"),
        &Object::features("default", "late", "n0", "labels: {a.io/object: x}"),
        &group,
    ] {
        cluster.put(object).await;
    }
    let all = "{a.io/worker: 'true', a.io/rule: x, a.io/object: x}";
    cluster.until_node_has("n0", "labels", all).await;
    until("the group is served", async || {
        cluster.get(&group.path()).await["status"]["nodes"][0]["name"] == "n0"
    })
    .await;
    assert!(!warnings().await.contains("CRD for nodefeature"));
    assert_eq!(master.process.log().matches(missing).count(), 1);
}

#[tokio::test]
#[cfg_attr(no_cases, ignore = "needs NODEMARK_CASES")]
async fn nfds_samples_are_accepted_and_give_the_same_labels_in_a_cluster_as_offline() {
    let cases = cases();
    let samples = cases.join("rules/samples");
    let cluster = Cluster::acquire().await;
    cluster.add_node("example-node").await;
    let namespace = json!({"metadata": {"name": "node-feature-discovery"}});
    cluster
        .request("POST", "/api/v1/namespaces", &namespace)
        .await;
    let apply = [
        "apply",
        "--validate=strict",
        "-f",
        samples.to_str().unwrap(),
    ];
    cluster.kubectl(&apply).await;
    let master = Master::start(&cluster, &[]).await;
    assert_eq!(master.idle().await["warnings"], json!([]));

    // Export the objects as a user would: a `List` of each kind, with all the fields that the
    // server adds.
    let mut offline = nodemark(&["labels", "--strict", "-o", "json"]);
    for (flag, kind) in [("--rules", "nfr"), ("--from", "nodefeatures")] {
        let list = cluster.kubectl(&["get", kind, "-A", "-o", "yaml"]).await;
        offline.args([flag, &cluster.file(kind, &list)]);
    }
    let labels = cluster.node_state("example-node").await["labels"].take();
    assert_eq!(labels, run(&mut offline).await.json());
    assert_eq!(labels[feature("my.backref.feature")], "true");
    assert_eq!(master.metric("rule_errors_total").await, 0);
}
