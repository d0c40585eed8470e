//! The state that the first release stored is loaded, and the upgrade writes no Node.

use std::{env, path::PathBuf};

use serde_json::{Value, json};

use super::{card_rule, count, fleet, restart, until_count};
use crate::support::{Cluster, Host, Master, Object, Process, STATE, until};

const CRD: &str = "nodefeaturerules.nfd.k8s-sigs.io";

/// Asserts that a pause, 4 nodes held by the brake, a cordon and a lost rule have been loaded and
/// are still in force.
async fn assert_state_loaded(cluster: &Cluster, master: &Master) {
    let status = master.status().await;
    assert_eq!(
        (&status["pauseReason"], &status["cordonedGpus"]),
        (&json!("upgrade"), &json!(1))
    );
    assert_eq!(
        (&status["holds"][0]["key"], &status["rulesUnknown"]),
        (&json!("a.io/held"), &json!(true))
    );
    master.admin(&["resume"]).await.ok();
    assert_eq!(master.idle().await["heldChanges"], 4);
    assert_eq!(
        (
            count(cluster, "a.io/held").await,
            count(cluster, "a.io/lost").await
        ),
        (4, 5)
    );
}

async fn assert_holds_can_be_approved(cluster: &Cluster, master: &Master) {
    master.admin(&["approve", CRD]).await.ok();
    master.until_metric("held_changes", 8).await;
    master.admin(&["approve", "--all"]).await.ok();
    until_count(cluster, "a.io/lost", 0).await;
    until_count(cluster, "a.io/held", 0).await;
}

#[tokio::test]
async fn version_1_of_the_stored_state_loads_with_no_node_written() {
    let state = json!({
        "pause": r#"{"allowNewNodes":false,"by":"admin","endsAt":null,"reason":"upgrade","since":"2026-01-02T03:04:05Z","version":1}"#,
        "brake": r#"{"keys":[{"count":0,"key":"a.io/held","kind":"label","tripped":"2026-01-02T03:04:05Z"}],"version":1}"#,
        "cordons": r#"{"nodes":{"n00":{"GPU-1":{"by":"admin","since":"2026-01-02T03:04:05Z"}}},"version":1}"#,
        "rules": r#"{"rules":{"lost":{"crd":"an-earlier-one","lost":true,"uid":"1"}},"version":1}"#,
    });
    for instance in [None, Some("blue")] {
        let cluster = Cluster::acquire().await;
        let flag = instance.map(|name| format!("--instance={name}"));
        let flags = [Some("--max-removals=1"), flag.as_deref()];
        let flags: Vec<_> = flags.into_iter().flatten().collect();
        let mut master = Master::start(&cluster, &flags).await;
        let mut workers = fleet(&cluster, &master, 5, 4).await;
        let rules = [
            card_rule("held", "labels: {a.io/held: x}", "hopper"),
            card_rule("lost", "labels: {a.io/lost: x}", "."),
        ];
        for rule in &rules {
            cluster.put(rule).await;
        }
        until_count(&cluster, "a.io/held,a.io/lost", 4).await;
        master.idle().await;
        master.process.kill().await;
        for rule in &rules {
            cluster.remove(rule).await;
        }
        let object = json!({"metadata": {"name": "nodemark-state"}, "data": state});
        cluster.send("PUT", STATE, object).await;

        let audit = cluster.audit().await;
        master.start_again().await;
        for worker in &mut workers {
            worker.reconnect(master.channel().await).await;
        }
        super::report(&mut workers, 4).await;
        assert_state_loaded(&cluster, &master).await;
        // By now an instance has its own keys, so it does not load the shared pause again.
        restart(&mut master, &mut workers, 4).await;
        assert_eq!(audit.nodes().await, [""; 0]);
        assert_holds_can_be_approved(&cluster, &master).await;
    }
}

#[tokio::test]
#[ignore = "needs a build of commit 25f0b12, named by NODEMARK_RELEASED"]
async fn upgrading_from_the_first_release_writes_no_node() {
    let released =
        PathBuf::from(env::var_os("NODEMARK_RELEASED").expect("NODEMARK_RELEASED is set"));
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let mut master = Master::start(&cluster, &["--max-removals=1"]).await;
    let current = std::mem::replace(&mut master.binary, released.clone());
    master.restart().await;
    let (mut hosts, mut workers) = (Vec::new(), Vec::new());
    for number in 0..5 {
        let host = Host::new(&cluster, &format!("n{number:02}")).await;
        host.write_features("rack=r7");
        workers.push(Process::start(&mut host.command_of(&released, &master)));
        hosts.push(host);
    }
    let rule = |name: &str, labels: &str| {
        Object::rules(name, &format!("[{{name: r, labels: {{{labels}}}}}]"))
    };
    cluster
        .put(&rule("lost", "a.io/lost: x, a.io/held: x"))
        .await;
    master.until_metric("workers_connected", 5).await;
    until_count(&cluster, "a.io/held,feature.node.kubernetes.io/rack", 5).await;
    cluster.put(&rule("lost", "a.io/lost: x")).await;
    master.until_metric("held_changes", 4).await;
    let gpu = crate::support::RawWorker::new(&cluster, &master, "gpu").await;
    gpu.list_gpus(&["GPU-1"]).await;
    master.until_prints(&["gpu", "list"], "GPU-1").await;
    master.admin(&["gpu", "cordon", "gpu", "GPU-1"]).await.ok();
    cluster.delete_node("gpu").await;
    cluster.kubectl(&["delete", "crd", CRD]).await;
    let is_lost = async || {
        cluster.request("GET", STATE, &Value::Null).await.1["data"]["rules"]
            .to_string()
            .contains("true")
    };
    until("the loss is stored", is_lost).await;
    master.admin(&["pause", "--reason=upgrade"]).await.ok();

    // The master is upgraded first, and serves the old workers. Then the workers are upgraded, and
    // their sources become unreadable.
    let audit = cluster.audit().await;
    master.binary = current;
    master.restart().await;
    master.until_reports(5).await;
    assert_state_loaded(&cluster, &master).await;
    for (worker, host) in workers.iter_mut().zip(&hosts) {
        worker.kill().await;
        host.break_folder(Host::PCI_DIR);
        host.break_folder(Host::FEATURES_DIR);
        *worker = host.worker(&master).await;
        assert_eq!(master.node(&host.name).await["unknown"], json!({}));
    }
    master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);
    assert_holds_can_be_approved(&cluster, &master).await;
}
