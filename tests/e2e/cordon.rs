//! `nodemark admin gpu`. `tests/kubelet` covers what a cordon does to allocatable GPUs and to pods.

use serde_json::{Value, json};

use crate::support::{Cluster, Master, RawWorker, v1::master_message::Kind};

const FIRST: &str = "GPU-8f6e1c52-0000";
const SECOND: &str = "GPU-17ab93d4-1111";

async fn next_cordons(worker: &mut RawWorker) -> Vec<String> {
    loop {
        let message = worker.incoming.message().await.unwrap().unwrap();
        if let Some(Kind::NodeSettings(settings)) = message.kind {
            return settings.cordoned_gpus;
        }
    }
}

async fn gpus(master: &Master) -> Value {
    master.admin(&["gpu", "list", "-o", "json"]).await.json()["gpus"].take()
}

#[tokio::test]
async fn a_cordon_is_recorded_reaches_its_worker_and_outlives_the_master_and_the_node() {
    let cluster = Cluster::acquire().await;
    let mut master = Master::start(&cluster, &[]).await;
    let mut worker = RawWorker::new(&cluster, &master, "gpu-7").await;
    assert!(next_cordons(&mut worker).await.is_empty());
    let early = master.admin(&["gpu", "cordon", "gpu-7", FIRST]).await;
    early.fails(1, &[FIRST, "its worker has reported none"]);
    worker.list_gpus(&[FIRST, SECOND]).await;
    master.until_prints(&["gpu", "list"], SECOND).await;

    for (node, uuid, expected_text) in [
        ("gpu-8", FIRST, "did you mean gpu-7?".into()),
        (
            "gpu-7",
            "GPU-8f6e1c52-000",
            format!("did you mean {FIRST}?"),
        ),
        (
            "gpu-7",
            "0\x1b",
            format!("\"0\\u{{1b}}\", only {FIRST}, {SECOND}"),
        ),
    ] {
        let refused = master.admin(&["gpu", "cordon", node, uuid]).await;
        refused.fails(1, &[&expected_text]);
    }
    assert_eq!(master.metric("cordoned_gpus").await, 0);

    let cordon = ["gpu", "cordon", "gpu-7", SECOND, "--reason=slow\nlink"];
    master.admin(&cordon).await.ok();
    assert_eq!(next_cordons(&mut worker).await, [SECOND]);
    let listed = gpus(&master).await;
    let user = cluster.kubectl(&[
        "auth",
        "whoami",
        "-o",
        "jsonpath={.status.userInfo.username}",
    ]);
    assert_eq!(listed[1]["cordon"]["by"], user.await);
    assert_eq!(
        (&listed[0]["cordon"], &listed[0]["health"]),
        (&Value::Null, &json!("healthy"))
    );
    assert!(
        master
            .admin(&["gpu", "list"])
            .await
            .ok()
            .contains("slow\\nlink")
    );

    master.restart().await;
    worker.reconnect(master.channel().await).await;
    assert_eq!(next_cordons(&mut worker).await, [SECOND]);
    drop(worker);
    cluster.delete_node("gpu-7").await;
    master.until_metric("nodes", 0).await;
    assert_eq!(gpus(&master).await[0]["cordon"], listed[1]["cordon"]);
    master
        .admin(&["gpu", "uncordon", "gpu-7", SECOND])
        .await
        .ok();
    master.restart().await;
    assert_eq!(gpus(&master).await, json!([]));
}

#[tokio::test]
async fn an_unreadable_record_of_cordons_withholds_no_other_setting() {
    let cluster = Cluster::acquire().await;
    let state = "{apiVersion: v1, kind: ConfigMap, metadata: {name: nodemark-state, namespace: nodemark}, data: {cordons: x}}";
    cluster.apply(state).await;
    let master = Master::start(&cluster, &[]).await;
    cluster.add_node("gpu-7").await;
    let labels = json!({"labels": {"nvidia.com/device-plugin.config": "sliced"}});
    (cluster.patch_node("gpu-7", json!({"metadata": labels}))).await;
    let token = cluster.worker_token("gpu-7").await;
    let worker = RawWorker::connect(master.channel().await, "gpu-7", &token).await;
    let mut incoming = worker.unwrap().incoming;
    loop {
        let message = incoming.message().await.unwrap().unwrap();
        let Some(Kind::PartialNodeSettings(settings)) = message.kind else {
            panic!("an older worker would lift its cordons: {message:?}");
        };
        assert!(settings.cordons_unknown);
        if settings.device_plugin_config == "sliced" {
            return;
        }
    }
}
