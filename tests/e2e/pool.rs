//! The promises of the work queue and of the pool of updaters.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    Cluster, Host, Master, Process, Proxy, RawWorker, feature, until, until_within,
};

async fn fleet(cluster: &Cluster, master: &Master, size: usize) -> Vec<RawWorker> {
    master.until_ready().await;
    let mut workers = Vec::new();
    for index in 0..size {
        workers.push(RawWorker::new(cluster, master, &format!("n{index}")).await);
    }
    master.until_metric("nodes", size as u64).await;
    workers
}

#[tokio::test]
async fn five_reports_in_a_pause_are_one_patch_and_the_pause_survives_kill_9() {
    let cluster = Cluster::acquire().await;
    let audit_of_all = cluster.audit().await;
    let mut master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let _worker = host.worker(&master).await;
    master.idle().await;

    let audit = cluster.audit().await;
    let paused = master
        .admin(&[
            "pause",
            "--reason",
            "driver \u{1b}[31mupgrade",
            "-o",
            "json",
        ])
        .await
        .json();
    assert!(
        paused["pausedSince"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .is_ok(),
        "{paused}"
    );
    for step in 1..=5 {
        host.write_features(&format!("step={step}"));
        master.until_reports(1 + step).await;
    }
    assert_eq!(master.status().await["queued"], 1);

    master.restart().await;
    master.until_reports(1).await;
    let again = master.admin(&["pause", "-o", "json"]).await.json();
    for key in ["paused", "pausedSince", "pauseReason"] {
        assert_eq!(
            (&master.status().await[key], &again[key]),
            (&paused[key], &paused[key])
        );
    }
    assert!(
        master
            .admin(&["status"])
            .await
            .ok()
            .contains(r": driver \u{1b}[31mupgrade")
    );
    assert_eq!(
        (
            master.metric("paused").await,
            master.metric("queue_depth").await
        ),
        (1, 1)
    );
    master
        .admin(&["status", "--wait", "--timeout=300ms"])
        .await
        .fails(1, &["1 left"]);
    assert_eq!(audit.nodes().await, [""; 0]);

    for _ in 0..2 {
        assert_eq!(
            master.admin(&["resume", "-o", "json"]).await.json()["paused"],
            false
        );
    }
    master.idle().await;
    assert_eq!(cluster.labels("n0").await[&feature("step")], "5");
    assert_eq!(audit.nodes().await, ["patch n0 200"]);
    assert_eq!(
        audit_of_all.nodes().await,
        ["patch n0 200"; 2],
        "no GET, ever"
    );
    master.restart().await;
    assert_eq!(master.status().await["paused"], false);
}

#[tokio::test]
async fn a_refused_node_gets_six_tries_then_fails_alone_and_recovers_by_itself() {
    let mut cluster = Cluster::acquire().await;
    cluster.discard_after_test();
    let master = Master::start(&cluster, &[]).await;
    let mut workers = fleet(&cluster, &master, 2).await;
    cluster
        .apply(
            "
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: frozen}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [''], apiVersions: [v1], operations: [UPDATE], resources: [nodes], resourceNames: [n0]}]
  validations: [{expression: 'false', message: n0 is frozen}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: frozen}
spec: {policyName: frozen, validationActions: [Deny]}
",
        )
        .await;
    let probe = json!({"metadata": {"labels": {"probe": "1"}}});
    until("the policy holds", async || {
        cluster
            .request("PATCH", "/api/v1/nodes/n0?dryRun=All", &probe)
            .await
            .0
            == 422
    })
    .await;

    let audit = cluster.audit().await;
    for worker in &mut workers {
        worker.report(&[("gpu", "true")]).await;
    }
    cluster
        .until_label("n1", &feature("gpu"), Some("true"))
        .await;
    assert_eq!(
        master.metric("updates_failed").await,
        0,
        "n1 did not wait for n0"
    );
    let status = master.idle().await;
    let mut requests = audit.nodes().await;
    requests.sort();
    assert_eq!(
        requests,
        [&["patch n0 422"; 6][..], &["patch n1 200"]].concat()
    );

    assert_eq!(status["failed"], 1);
    assert!(
        status["warnings"].to_string().contains("n0 is frozen"),
        "{status}"
    );
    assert_eq!(master.node("n0").await["state"], "failed");
    for (series, value) in [
        ("updates_failed", 1),
        ("update_retries_total", 5),
        ("update_failures_total", 1),
    ] {
        assert_eq!(master.metric(series).await, value, "{series}");
    }
    until("there is an Event", async || {
        !cluster.events("UpdateFailed").await.is_empty()
    })
    .await;
    assert!(
        cluster
            .kubectl(&["describe", "node", "n0"])
            .await
            .contains("n0 is frozen")
    );

    cluster
        .kubectl(&["delete", "validatingadmissionpolicybinding", "frozen"])
        .await;
    until_within(
        Duration::from_secs(80),
        "the sweep has tried again",
        async || master.metric("updates_failed").await == 0,
    )
    .await;
    assert_eq!(cluster.labels("n0").await[&feature("gpu")], "true");
}

#[tokio::test]
async fn a_failed_node_is_requeued_by_a_change_by_requeue_and_by_resume() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    let mut workers = fleet(&cluster, &master, 4).await;
    proxy.state().refusals.extend([(503, None); 4 * 6]);
    for worker in &mut workers {
        worker.report(&[("gpu", "true")]).await;
    }
    assert_eq!(master.idle().await["failed"], 4);
    assert_eq!(
        proxy.state().arrivals.len(),
        4 * 6,
        "no layer below the queue retries"
    );

    workers[0].report(&[("gpu", "changed")]).await;
    assert_eq!(master.idle().await["failed"], 3);
    master.admin(&["requeue", "n1"]).await.ok();
    assert_eq!(master.idle().await["failed"], 2);
    cluster.delete_node("n2").await;
    master.until_metric("updates_failed", 1).await;
    master.admin(&["resume"]).await.ok();
    assert_eq!(master.idle().await["failed"], 0);
    assert_eq!(
        proxy.state().arrivals.len(),
        4 * 6 + 3,
        "a deleted Node is not retried"
    );
}

#[tokio::test]
async fn a_404_or_409_from_a_proxy_is_retried_like_any_other_error() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &[]).await;
    let mut workers = fleet(&cluster, &master, 1).await;
    proxy.state().refusals.extend([(404, None), (409, None)]);
    workers[0].report(&[("step", "1")]).await;
    cluster.until_label("n0", &feature("step"), Some("1")).await;
    assert_eq!(master.metric("update_retries_total").await, 2);
}

#[tokio::test]
async fn writes_obey_retry_after_and_the_rate_limit() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &["--max-qps=2"]).await;
    let mut workers = fleet(&cluster, &master, 6).await;
    let span = || {
        let arrivals = std::mem::take(&mut proxy.state().arrivals);
        (arrivals.len(), arrivals[arrivals.len() - 1] - arrivals[0])
    };
    proxy.state().refusals.push_back((429, Some(2)));
    workers[0].report(&[("step", "1")]).await;
    master.idle().await;
    let (tries, time) = span();
    assert!(
        tries == 2 && time >= Duration::from_secs(2),
        "{tries} in {time:?}"
    );

    for worker in &mut workers {
        worker.report(&[("step", "2")]).await;
    }
    master.idle().await;
    // Two writes go in the first burst, and the other four at intervals of half a second.
    let (writes, time) = span();
    assert!(
        writes == 6 && time >= Duration::from_millis(1800),
        "{writes} in {time:?}"
    );
}

#[tokio::test]
async fn n_updaters_have_n_requests_in_flight_and_never_two_for_one_node() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &["--parallelism=3"]).await;
    let mut workers = fleet(&cluster, &master, 12).await;
    proxy.hold(Proxy::NODE_PATCHES);
    let mut step = 0;
    for size in [3, 7, 2] {
        assert_eq!(
            master
                .admin(&["resize", &size.to_string(), "-o", "json"])
                .await
                .json()["parallelism"],
            size
        );
        let in_flight = proxy.state().held;
        proxy.release(in_flight);
        until("the earlier writes are over", async || {
            let state = proxy.state();
            state.in_flight.len() == state.held
        })
        .await;
        proxy.state().most_in_flight = 0;
        // Every node reports again and again, even while its update is in flight.
        for _ in 0..3 {
            step += 1;
            for worker in &mut workers {
                worker.report(&[("step", &step.to_string())]).await;
            }
            proxy.until_held(size).await;
            proxy.release(1);
        }
        proxy.until_held(size).await;
        assert_eq!(proxy.state().most_in_flight, size);
    }
    proxy.open();
    master.idle().await;
    assert!(!proxy.state().two_for_one_node);
    for index in 0..workers.len() {
        assert_eq!(
            cluster.labels(&format!("n{index}")).await[&feature("step")],
            step.to_string()
        );
    }
}

#[tokio::test]
async fn pause_returns_only_when_no_write_is_in_flight() {
    let cluster = Cluster::acquire().await;
    let proxy = Proxy::start(&cluster).await;
    let master = Master::launch(&cluster, &proxy.kubeconfig, &["--parallelism=2"]).await;
    let mut workers = fleet(&cluster, &master, 5).await;
    proxy.hold(Proxy::NODE_PATCHES);
    for worker in &mut workers {
        worker.report(&[("gpu", "true")]).await;
    }
    proxy.until_held(2).await;

    let mut pause = Process::start(
        master
            .admin_command(&["pause"])
            .stdout(std::process::Stdio::null()),
    );
    master.until_metric("paused", 1).await;
    proxy.release(1);
    master.until_metric("updates_running", 1).await;
    assert!(pause.is_running());
    proxy.open();
    assert_eq!(pause.exit_code().await, Some(0));
    let status = master.status().await;
    assert_eq!(status["updating"], 0);
    assert!(status["queued"].as_u64() >= Some(3), "{status}");
    assert_eq!(proxy.state().arrivals.len(), 2);
}
