//! A change of the config does not give a GPU that a pod holds to another.

use serde_json::json;

use super::{GPU, admin::until_admin_prints, configure, install, visible};
use crate::{e2e::until, fake_nvml::Machine, support::Lab};

const SHARED: &str = "nvidia.com/gpu.shared";
const SLICED: &str =
    "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 4}]}}";

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn new_sharing_reaches_a_gpu_only_once_its_pod_is_gone() {
    let lab = Lab::acquire().await;
    let (_nvml, _) = install(&lab, Machine::a100s(3)).await;
    let master = lab.master(&[]).await;
    let mut worker = configure(&lab, &mut lab.worker_of(&master), "version: v1");
    let pod = lab.pod("holder", json!({GPU: 1})).await;
    // The kubelet's API leaves out an init container, which here runs until it is told to end.
    let wait = "until test -e /tmp/done; do sleep 0.2; done";
    let container = |name, script| json!({"name": name, "image": "lab/busybox:1", "command": ["sh", "-c", script]});
    let mut init = container("init", format!("mkdir -p /tmp; {wait}"));
    init["resources"] = json!({"limits": {GPU: 1}});
    let spec = json!({"hostNetwork": true, "restartPolicy": "Never", "initContainers": [init], "containers": [container("main", "true".into())]});
    lab.apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "job"}, "spec": spec})
            .to_string(),
    )
    .await;
    let is_running = async || {
        lab.get("/api/v1/namespaces/default/pods/job").await["status"]["initContainerStatuses"][0]["started"]
            == true
    };
    until("the init container runs", is_running).await;

    lab.file("nvidia.yaml", SLICED);
    lab.until_allocatable(SHARED, 4).await;
    lab.until_allocatable(GPU, 0).await;
    until_admin_prints(&["status"], "waits for these pods to end: default/holder").await;
    let held = visible(&pod).await;
    assert_ne!(
        visible(&lab.pod("sharer", json!({SHARED: 4})).await).await,
        held
    );

    worker.kill().await;
    lab.until_allocatable(SHARED, 0).await;
    let worker = configure(&lab, &mut lab.worker_of(&master), SLICED);
    lab.until_allocatable(SHARED, 4).await;
    assert!(!worker.log().contains(r#""healthy":8"#) && !worker.log().contains(r#""healthy":12"#));
    assert_eq!(
        (lab.count("capacity", GPU).await, visible(&pod).await),
        (2, held)
    );

    pod.delete().await;
    lab.until_allocatable(SHARED, 8).await;
    lab.kubectl(&[
        "exec",
        "job",
        "-c",
        "init",
        "--",
        "sh",
        "-c",
        "echo > /tmp/done",
    ])
    .await;
    lab.until_allocatable(SHARED, 12).await;
    lab.until_capacity(GPU, 0).await;
}
