//! Promise: of several masters only the leader writes, and a standby takes over when the leader
//! stops.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::Instant;
use tonic::Code;

use crate::support::{Cluster, LEASE, Master, Object, Proxy, RawWorker, feature, until};

fn rule(value: &str) -> Object {
    let rules = format!("[{{name: r, labels: {{ruled: {value}}}}}]");
    Object::rules("r", &rules)
}

async fn connect_and_report(
    cluster: &Cluster,
    master: &Master,
    node: &str,
    value: &str,
) -> RawWorker {
    let token = cluster.worker_token(node).await;
    let worker = RawWorker::connect(master.channel().await, node, &token).await;
    let mut worker = worker.unwrap();
    worker.report(&[("gpu", value)]).await;
    worker
}

#[tokio::test]
async fn a_standby_redirects_to_the_leader_queues_nothing_and_inherits_the_pause() {
    let cluster = Cluster::acquire().await;
    let mut first = Master::start(&cluster, &[]).await;
    let second = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &first, "n0").await;
    worker.report(&[("gpu", "a")]).await;
    cluster.until_label("n0", &feature("gpu"), Some("a")).await;

    let token = cluster.worker_token("n0").await;
    let refused = RawWorker::connect(second.channel().await, "n0", &token).await;
    let refusal = refused.err().unwrap();
    assert_eq!(refusal.code(), Code::Unavailable);
    assert_eq!(
        refusal.metadata().get("nodemark-leader").unwrap(),
        &first.address
    );

    // A standby may run for days, so short-lived objects must leave nothing in its queue.
    let sets = "{features: {attributes: {a.b: {elements: {c: d}}}}}";
    for index in 0..20 {
        let name = format!("brief-{index}");
        cluster.add_node(&name).await;
        (cluster.put(&Object::features("nodemark", &name, &name, sets))).await;
        cluster.delete_node(&name).await;
    }
    let audit = cluster.audit().await;
    first.admin(&["pause", "--reason=night"]).await.ok();
    assert_eq!(second.metric("leader").await, 0);
    assert_eq!(second.metric("queue_depth").await, 0);

    first.process.terminate();
    assert_eq!(first.process.exit_code().await, Some(0));
    let holder = cluster.get(LEASE).await["spec"]["holderIdentity"].take();
    second.until_metric("leader", 1).await;
    let successor = cluster.get(LEASE).await["spec"]["holderIdentity"].take();
    assert!(
        holder.is_null() || holder == successor,
        "the old leader kept the Lease"
    );
    let status = second.status().await;
    assert_eq!(
        (&status["pauseReason"], &status["silent"]),
        (&json!("night"), &json!(1))
    );
    let _worker = connect_and_report(&cluster, &second, "n0", "a").await;
    second.admin(&["resume"]).await.ok();
    second.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn a_leader_frozen_past_its_lease_starts_no_write_and_forgets_its_reports() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let first = Master::launch(&cluster, &proxy.kubeconfig, &["--parallelism=1"]).await;
    first.until_ready().await;
    let second = Master::start(&cluster, &[]).await;
    let mut workers = Vec::new();
    for node in ["n0", "n1", "n2"] {
        cluster.add_node(node).await;
        workers.push(connect_and_report(&cluster, &first, node, "old").await);
        (cluster.until_label(node, &feature("gpu"), Some("old"))).await;
    }
    // One write is in flight, and two wait in the queue.
    proxy.hold(Proxy::NODE_PATCHES);
    cluster.put(&rule("a")).await;
    proxy.until_held(1).await;
    first.process.signal(Signal::STOP);
    let (frozen, arrivals) = (Instant::now(), proxy.state().arrivals.len());
    proxy.open();

    second.until_metric("leader", 1).await;
    assert!(
        frozen.elapsed() > Duration::from_secs(10),
        "the standby did not wait for the Lease to expire"
    );
    let _worker = connect_and_report(&cluster, &second, "n2", "new").await;
    (cluster.until_label("n2", &feature("gpu"), Some("new"))).await;

    first.process.signal(Signal::CONT);
    first.process.until_logged("lost the Lease").await;
    let end = workers[2].next_ack().await.unwrap_err();
    assert_eq!(end.code(), Code::Unavailable, "{end}");

    // When the first master leads again, it must not revert n2 to the report that it had before.
    let audit = cluster.audit().await;
    second.process.terminate();
    first.until_metric("leader", 1).await;
    assert_eq!(first.idle().await["silent"], 3);
    assert_eq!(proxy.state().arrivals.len(), arrivals);
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn a_new_leader_lists_the_rules_again_before_it_writes() {
    let cluster = Cluster::acquire().await;
    let first = Master::start(&cluster, &[]).await;
    // The standby's watch of rules never delivers an event.
    let proxy = Proxy::start(&cluster).await;
    proxy.hold("GET /apis/nfd.k8s-sigs.io/v1alpha1/nodefeaturerules?&watch=true");
    let second = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    proxy.until_held(1).await;
    cluster.add_node("n0").await;
    let _worker = connect_and_report(&cluster, &first, "n0", "a").await;
    cluster.put(&rule("a")).await;
    (cluster.until_label("n0", &feature("ruled"), Some("a"))).await;

    let audit = cluster.audit().await;
    first.process.terminate();
    second.until_metric("leader", 1).await;
    let _worker = connect_and_report(&cluster, &second, "n0", "a").await;
    second.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
}

#[tokio::test]
async fn a_deleted_lease_is_recreated_by_its_holder() {
    let cluster = Cluster::acquire().await;
    let first = Master::start(&cluster, &[]).await;
    let second = Master::start(&cluster, &[]).await;
    let holder = cluster.get(LEASE).await["spec"]["holderIdentity"].take();
    cluster.send("DELETE", LEASE, Value::Null).await;
    until("there is a Lease again", async || {
        cluster.request("GET", LEASE, &Value::Null).await.0 == 200
    })
    .await;
    assert_eq!(cluster.get(LEASE).await["spec"]["holderIdentity"], holder);
    assert_eq!(
        (first.metric("leader").await, second.metric("leader").await),
        (1, 0)
    );
}
