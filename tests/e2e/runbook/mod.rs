//! Follows `docs/migrating-from-nfd.md`, from NFD to nodemark and back.

mod nfd;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::{
        Cluster, Host, Master, Object, Output, Process, feature, nodemark, run, until_equal,
    },
};

/// The count in the label reveals a device that rules see twice. The annotation can come only from
/// a rule, never from a NodeFeature.
const RULES: &str = "
- name: cards
  labelsTemplate: 'cards={{ len .pci.device }}'
  annotations: {a.io/note: has a card}
  matchFeatures: [{feature: pci.device, matchExpressions: {vendor: {op: In, value: [10de]}}}]";
/// A rule that reads `nvidia.gpu`, a feature set that NFD does not have.
const OUR_RULES: &str = "
- name: big
  labels: {big: 'true'}
  annotations: {a.io/big: it is}
  matchFeatures: [{feature: nvidia.gpu, matchExpressions: {memory: {op: Gt, value: ['40000']}}}]";
const VENDOR: &str = "
labels: {vendor.io/card: x}
features: {instances: {pci.device: {elements: [{attributes: {vendor: 10de}}]}}}";
const HAND_BACK: [&str; 3] = ["hand-back", "--nfd-namespace", nfd::NAMESPACE];
const HAND_BACK_OBJECTS: &str =
    "/apis/nfd.k8s-sigs.io/v1alpha1/nodefeatures?labelSelector=nodemark.io/hand-back";

async fn machine(cluster: &Cluster, name: &str) -> Host {
    let host = Host::new(cluster, name).await;
    let config = "
core: {featureSources: [pci, local], labelSources: [pci, local]}
sources: {pci: {deviceLabelFields: [vendor]}}";
    host.write("worker.yaml", config);
    host.write_features("rack=r7");
    host
}

/// Starts nodemark's worker, and returns once the master has its report, including the GPUs if the
/// plugin is on.
async fn our_worker(master: &Master, host: &Host, flags: &[&str]) -> Process {
    let mut command = host.command(master);
    command.arg("--config").arg(host.root.join("worker.yaml"));
    let worker = Process::start(command.args(flags));
    let has_gpus = flags.contains(&"--plugins=nvidia");
    until_equal(
        &host.name,
        &json!(["connected", true, has_gpus]),
        async || {
            let node = master.node(&host.name).await;
            let gpus = &node["features"]["instances"]["nvidia.gpu"];
            json!([node["worker"], node["reportedAt"] != "", !gpus.is_null()])
        },
    )
    .await;
    worker
}

/// Each change that `plan` lists, as `ACTION KEY`.
async fn planned(master: &Master) -> Vec<String> {
    let plan = master.admin(&["plan", "-o", "json"]).await.json();
    assert_eq!(plan["silent"]["count"], 0, "{plan}");
    let changes = plan["changes"].as_array().unwrap().iter();
    let lines = changes.map(|it| format!("{} {}", it["action"], it["key"]).replace('"', ""));
    lines.collect()
}

async fn finish(cluster: &Cluster, flags: &[&str]) -> Output {
    let mut command = nodemark(&["admin", "hand-back", "--finish"]);
    run(command.args(flags).env("KUBECONFIG", cluster.kubeconfig())).await
}

async fn hand_back_objects(cluster: &Cluster) -> Vec<String> {
    let list = cluster.get(HAND_BACK_OBJECTS).await;
    let name = |item: &Value| item["metadata"]["name"].as_str().unwrap().to_owned();
    list["items"].as_array().unwrap().iter().map(name).collect()
}

/// Each label or annotation that was removed or changed in any version of a Node after those in
/// `list`.
async fn changed_since(cluster: &Cluster, list: &Value) -> BTreeSet<String> {
    let version = list["metadata"]["resourceVersion"].as_str().unwrap();
    let path = format!("/api/v1/nodes?watch=1&timeoutSeconds=1&resourceVersion={version}");
    let events = cluster.kubectl(&["get", "--raw", &path]).await;
    let later = (events.lines()).map(|line| serde_json::from_str::<Value>(line).unwrap());
    let first = list["items"].as_array().unwrap().iter().cloned();
    let (mut seen, mut changed) = (BTreeMap::new(), BTreeSet::new());
    for node in first.chain(later.map(|mut event| event["object"].take())) {
        let name = node["metadata"]["name"].as_str().unwrap().to_owned();
        let mut items = serde_json::Map::new();
        for field in ["labels", "annotations"] {
            items.extend(node["metadata"][field].as_object().cloned().unwrap());
        }
        items.retain(|key, _| !key.starts_with("nfd.node.") && !key.starts_with("nodemark.io/"));
        for (key, before) in seen.insert(name.clone(), items.clone()).unwrap_or_default() {
            match items.get(&key) {
                None => changed.insert(format!("{name} lost {key}")),
                Some(after) => *after != before && changed.insert(format!("{key} changed")),
            };
        }
    }
    changed
}

/// Migrates both machines from NFD to nodemark, and rolls the canary back once on the way.
async fn migrate(cluster: &Cluster, hosts: &[Host; 2]) -> (Master, Vec<Process>) {
    const GPUS: &[&str] = &["--plugins=nvidia"];
    const NEW_STAMP: &str = "change nvidia.com/gfd.timestamp";
    let shadow = Master::start(cluster, &["--shadow"]).await;
    for host in hosts {
        our_worker(&shadow, host, &["--plugins=nvidia", "--shadow"]).await;
    }
    assert_eq!(planned(&shadow).await, [""; 0]);
    shadow.admin(&HAND_BACK).await.fails(1, &["shadow mode"]);
    shadow.admin(&["pause"]).await.ok();
    drop(shadow);

    let master = Master::start(cluster, &[]).await;
    assert_eq!(master.status().await["paused"], true);
    assert_eq!(planned(&master).await, [""; 0]);
    let move_pool = async |host| {
        master.admin(&["pause"]).await.ok();
        let worker = our_worker(&master, host, GPUS).await;
        assert_eq!(planned(&master).await, [NEW_STAMP]);
        master.admin(&["resume"]).await.ok();
        master.idle().await;
        worker
    };
    let canary = &hosts[0];
    move_pool(canary).await.kill().await;
    master.until_metric("workers_connected", 0).await;
    master.admin(&["forget", &canary.name]).await.ok();
    master.idle().await;
    assert_eq!(master.node(&canary.name).await["worker"], "nfd");

    let workers = vec![move_pool(&hosts[0]).await, move_pool(&hosts[1]).await];
    (master, workers)
}

#[tokio::test]
async fn migrating_from_nfd_and_back_loses_no_label() {
    let cluster = &Cluster::acquire().await;
    let hosts = [machine(cluster, "a").await, machine(cluster, "b").await];
    let [a, b] = &hosts;
    cluster.put(&Object::rules("cards", RULES)).await;
    (cluster.put(&Object::features("default", "vendor", "a", VENDOR))).await;
    let mut nfd_objects = Vec::new();
    for host in &hosts {
        FakeNvml::install(&host.root, Machine::a100s(2));
        let gpus = json!({"status": {"capacity": {"nvidia.com/gpu": "2"}}});
        (cluster.patch_node(&format!("{}/status", host.name), gpus)).await;
        nfd_objects.push([
            nfd::worker(cluster, host).await,
            nfd::gfd(cluster, host).await,
        ]);
        nfd::master(cluster, &host.name).await;
    }
    let start = cluster.get("/api/v1/nodes").await;
    let labels = cluster.labels("a").await;
    assert_eq!(labels[&feature("pci-10de.present")], "true");
    assert_eq!(labels["nvidia.com/gpu.count"], "2");

    let (master, workers) = migrate(cluster, &hosts).await;

    // NFD's objects are deleted for one node. For the other they stay, and become stale.
    for object in &nfd_objects[0] {
        cluster.remove(object).await;
    }
    for object in &mut nfd_objects[1] {
        object.0["spec"] = json!({"labels": {"rack": "old", "nvidia.com/gpu.count": "7"}});
        cluster.put(object).await;
    }
    cluster.put(&Object::rules("ours", OUR_RULES)).await;
    for name in ["a", "b"] {
        cluster
            .until_label(name, &feature("big"), Some("true"))
            .await;
    }

    master.admin(&HAND_BACK).await.ok();
    assert_eq!(master.status().await["paused"], true);
    drop((master, workers));
    let nfd_master = async || {
        nfd::master(cluster, "a").await;
        nfd::master(cluster, "b").await;
    };
    let drop_flags = ["--drop", "big,a.io/big"];
    // NFD's master starts first. Then its worker starts on one node, and GFD on the other.
    nfd_master().await;
    nfd::worker(cluster, a).await;
    nfd::gfd(cluster, b).await;
    nfd_master().await;
    let early = finish(cluster, &drop_flags).await;
    early.fails(1, &["still bridged: 2 nodes (a, b)"]);
    for expected_text in ["label nvidia.com/gpu.count ", "not published on 1 node (b)"] {
        assert!(early.stdout.contains(expected_text), "{early:?}");
    }
    nfd_master().await;
    nfd::gfd(cluster, a).await;
    nfd::worker(cluster, b).await;
    nfd_master().await;

    let without_drop = finish(cluster, &["-o", "json"]).await;
    without_drop.fails(1, &["--drop"]);
    let both = json!({"count": 2, "names": ["a", "b"]});
    assert_eq!(
        serde_json::from_str::<Value>(&without_drop.stdout).unwrap()["needed"],
        json!({"annotation a.io/big": both, format!("label {}", feature("big")): both})
    );
    nfd_master().await;
    let mut expected = BTreeSet::from(["nvidia.com/gfd.timestamp changed".to_owned()]);
    assert_eq!(changed_since(cluster, &start).await, expected);

    finish(cluster, &drop_flags).await.ok();
    assert_eq!(hand_back_objects(cluster).await, [""; 0]);
    nfd_master().await;
    for key in [feature("big"), "a.io/big".into()] {
        expected.extend(["a", "b"].map(|name| format!("{name} lost {key}")));
    }
    assert_eq!(changed_since(cluster, &start).await, expected);
}

#[tokio::test]
async fn a_hand_back_names_the_nodes_that_it_cannot_cover_and_can_be_cancelled() {
    let cluster = &Cluster::acquire().await;
    let (host, silent) = (machine(cluster, "a").await, machine(cluster, "b").await);
    cluster.put(&Object::rules("cards", RULES)).await;
    let gone = nfd::worker(cluster, &silent).await;
    nfd::master(cluster, "b").await;
    let master = Master::start(cluster, &[]).await;
    let _worker = our_worker(&master, &host, &[]).await;
    cluster.until_label("a", &feature("cards"), Some("1")).await;

    for (namespace, expected_text) in [
        ("gpu-operater", "there is no namespace gpu-operater"),
        ("default", "are in namespace gpu-operator, not default"),
    ] {
        let arguments = ["hand-back", "--nfd-namespace", namespace];
        master.admin(&arguments).await.fails(1, &[expected_text]);
    }
    assert_eq!(master.admin(&["hand-back"]).await.code, 2);
    assert_eq!(master.status().await["paused"], false);

    cluster.remove(&gone).await;
    master.until_metric("workers_silent", 1).await;
    let before = cluster.labels("b").await;
    for _ in 0..2 {
        let partly = master.admin(&HAND_BACK).await;
        partly.fails(1, &["1 node (b)", "start NFD's workers before its master"]);
        assert_eq!(
            hand_back_objects(cluster).await,
            ["0-nodemark-a", "0-nodemark-b", "a"]
        );
    }
    nfd::master(cluster, "b").await;
    assert_eq!(cluster.labels("b").await, before);

    // The hand-back objects keep no label in place for nodemark's master, and its rules see no
    // device twice.
    master.admin(&["resume"]).await.ok();
    host.write_features("");
    cluster.until_label("a", &feature("rack"), None).await;
    assert_eq!(cluster.labels("a").await[&feature("cards")], "1");
}
