//! Repeated writes of one key on one Node back off, and are shown.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, interval};

use super::until_event;
use crate::support::{Cluster, Master, RawWorker, feature, until};

/// How long the rival keeps writing. Without a backoff, that would cause hundreds of writes.
const CONTENTION: Duration = Duration::from_secs(4);

#[tokio::test]
async fn repairs_back_off_when_a_rival_undoes_each_and_the_rival_is_named() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (mut worker, key) = (RawWorker::new(&cluster, &master, "n").await, feature("gpu"));
    worker.report(&[("gpu", "ours")]).await;
    cluster.until_label("n", &key, Some("ours")).await;

    let (audit, started) = (cluster.audit().await, Instant::now());
    while started.elapsed() < CONTENTION {
        let patch = json!({"metadata": {"labels": {&key: "theirs"}}});
        (cluster.send(
            "PATCH",
            "/api/v1/nodes/n?fieldManager=rival-operator",
            patch,
        ))
        .await;
    }
    let expected_text = [key.as_str(), "rival-operator"];
    until_event(&cluster, "KeyContested", &expected_text).await;
    let status = master.status().await;
    assert!(
        expected_text
            .iter()
            .all(|it| status["warnings"].to_string().contains(it)),
        "{status}"
    );
    assert_eq!(master.metric("contested_keys").await, 1);
    let writes = audit.nodes().await;
    let repairs = writes.iter().filter(|it| it.ends_with("200")).count();
    assert!((2..=12).contains(&repairs), "{writes:?}");

    // Other keys are not delayed, and the contested key is repaired in the end.
    worker.report(&[("gpu", "ours"), ("other", "x")]).await;
    cluster.until_label("n", &feature("other"), Some("x")).await;
    cluster.until_label("n", &key, Some("ours")).await;
}

#[tokio::test]
async fn writes_of_a_flapping_label_back_off_and_end_on_its_last_value() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "n").await;
    let (audit, mut ticks) = (cluster.audit().await, interval(Duration::from_millis(50)));
    for tick in 0..80 {
        ticks.tick().await;
        worker.report(&[("link", &tick.to_string())]).await;
    }
    until_event(
        &cluster,
        "KeyContested",
        &[&feature("link"), "keeps changing"],
    )
    .await;
    cluster.until_label("n", &feature("link"), Some("79")).await;
    let writes = audit.nodes().await;
    assert!(writes.len() <= 25, "{writes:?}");
    until("no key is contested", async || {
        master.metric("contested_keys").await == 0
    })
    .await;
}
