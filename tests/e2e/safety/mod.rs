//! Promise: no single mistake strips or evicts a fleet, under default settings. Each test that a key
//! stays also shows that it can go.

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

/// Nodes `n00` and on, whose workers report `on=true`. The first `gpus` also report `gpu=hopper`.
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
        let report = worker.draft(&labels, &[("v.card", &card)]);
        worker.upload(vec![labels, card]).await.unwrap();
        worker.send(report).await.unwrap();
    }
}

/// `kill -9`, and returns when the new master has heard from all of [`fleet`] and is idle.
async fn restart(master: &mut Master, workers: &mut [RawWorker], gpus: usize) {
    master.restart().await;
    for worker in &mut *workers {
        worker.reconnect(master.channel().await).await;
    }
    report(workers, gpus).await;
    master.idle().await;
}

/// A rule of these `outputs` for the nodes whose card's model matches `regex`.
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

/// Returns when the master has seen it. `pod` is YAML for the fields of its pods' spec.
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

async fn until_event(cluster: &Cluster, reason: &str, words: &[&str]) {
    let has_all = |event: &Value| {
        words
            .iter()
            .all(|it| event["message"].as_str().unwrap().contains(it))
    };
    let is_there = async || cluster.events(reason).await.iter().any(has_all);
    until(&format!("an Event {reason} says {words:?}"), is_there).await;
}
