//! Promise: under default settings, no single mistake unlabels or evicts a fleet. Each test that
//! shows a key being kept also shows that it can be removed.

mod broken_inputs;
mod contention;
mod default_brake;
mod identity;
mod stored_state;
mod unknown_objects;
mod upgrade;

use serde_json::{Value, json};

use crate::support::{Cluster, Master, Object, RawWorker, until, yaml};

const DAEMON_SETS: &str = "/apis/apps/v1/namespaces/default/daemonsets";
const BOOT_ID: &str = "proc/sys/kernel/random/boot_id";

/// Creates Nodes `n00`, `n01` and so on, whose workers report the label `on=true`. The first `gpus`
/// of them report `model=hopper` in the set `v.card`.
async fn fleet(cluster: &Cluster, master: &Master, size: usize, gpus: usize) -> Vec<RawWorker> {
    let mut workers = Vec::new();
    for number in 0..size {
        workers.push(RawWorker::new(cluster, master, &format!("n{number:02}")).await);
    }
    report(&mut workers, gpus).await;
    master.idle().await;
    workers
}

async fn report(workers: &mut [RawWorker], gpus: usize) {
    for (number, worker) in workers.iter_mut().enumerate() {
        let card =
            RawWorker::attributes([("model", if number < gpus { "hopper" } else { "none" })]);
        let labels = RawWorker::attributes([("on", "true")]);
        let report = worker.build_report(&labels, &[("v.card", &card)]);
        worker.upload(vec![labels, card]).await.unwrap();
        worker.send(report).await.unwrap();
    }
}

/// Kills and restarts the master. Returns when all the workers of [`fleet`] have reported again and
/// the queue is empty.
async fn restart(master: &mut Master, workers: &mut [RawWorker], gpus: usize) {
    master.restart().await;
    for worker in &mut *workers {
        worker.reconnect(master.channel().await).await;
    }
    report(workers, gpus).await;
    master.idle().await;
}

/// A rule that gives `outputs` to the nodes whose `model` in `v.card` matches `regex`.
fn card_rule(name: &str, outputs: &str, regex: &str) -> Object {
    let test = format!(
        "{{feature: v.card, matchExpressions: {{model: {{op: InRegexp, value: ['{regex}']}}}}}}"
    );
    Object::rules(
        name,
        &format!("[{{name: r, {outputs}, matchFeatures: [{test}]}}]"),
    )
}

async fn count(cluster: &Cluster, selector: &str) -> usize {
    let nodes = cluster
        .get(&format!("/api/v1/nodes?labelSelector={selector}"))
        .await;
    nodes["items"].as_array().unwrap().len()
}

async fn until_count(cluster: &Cluster, selector: &str, expected: usize) {
    let what = format!("{expected} nodes match {selector}");
    until(&what, async || count(cluster, selector).await == expected).await;
}

/// Creates a DaemonSet, and waits until the master is idle. `pod` is YAML for the scheduling fields
/// of its pod spec.
async fn add_daemon_set(cluster: &Cluster, master: &Master, name: &str, pod: &str) {
    let mut pod = yaml(pod);
    pod["containers"] = json!([{"name": "c", "image": "c"}]);
    let labels = json!({"app": name});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    (cluster.send(
        "POST",
        DAEMON_SETS,
        json!({"metadata": {"name": name}, "spec": spec}),
    ))
    .await;
    master.idle().await;
}

/// Sets the boot ID that the kubelet reports.
async fn set_boot_id(cluster: &Cluster, node: &str, boot_id: &str) {
    let status = json!({"status": {"nodeInfo": {"bootID": boot_id}}});
    (cluster.send("PATCH", &format!("/api/v1/nodes/{node}/status"), status)).await;
}

async fn until_event(cluster: &Cluster, reason: &str, expected_text: &[&str]) {
    let has_all = |event: &Value| {
        expected_text
            .iter()
            .all(|it| event["message"].as_str().unwrap().contains(it))
    };
    let is_there = async || cluster.events(reason).await.iter().any(has_all);
    until(
        &format!("an Event {reason} says {expected_text:?}"),
        is_there,
    )
    .await;
}
