//! The node's ResourceSlice, and what else the driver publishes.

use std::{os::unix::net::UnixListener, time::Duration};

use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    node::{DRIVER, DraNode, SLICES},
    wire::health::{
        HealthStatus, NodeWatchResourcesRequest,
        dra_resource_health_client::DraResourceHealthClient,
    },
};
use crate::{
    fake_nvml::{Gpu, Machine, Mig, Profile},
    support::{Host, Master, Process, http_get, until},
};

async fn until_metric(process: &Process, series: &str) {
    let port = process.port("--http-listen").await;
    until(series, async || {
        http_get(port, "/metrics")
            .await
            .1
            .contains(&format!("nodemark_worker_{series}\n"))
    })
    .await;
}

#[tokio::test]
async fn the_slice_and_the_health_stream_follow_faults_and_mig_layouts() {
    let mut node = DraNode::new(Machine::a100s(2)).await;
    let worker = node.start().await;
    node.until_published("gpu-0 gpu-1").await;
    let mut client = DraResourceHealthClient::new(worker.channel.clone());
    let mut stream = client
        .node_watch_resources(NodeWatchResourcesRequest {})
        .await
        .unwrap()
        .into_inner();
    let mut until_health = async |expected: [HealthStatus; 2]| {
        let differs = |devices: Vec<_>| {
            devices
                .iter()
                .map(super::wire::health::DeviceHealth::health)
                .ne(expected)
        };
        let wait = async { while differs(stream.message().await.unwrap().unwrap().devices) {} };
        timeout(Duration::from_mins(1), wait).await.unwrap();
    };

    node.nvml
        .change(|machine| machine.health(0).remap_failed = true);
    node.until_published("gpu-1").await;
    until_health([HealthStatus::Unhealthy, HealthStatus::Healthy]).await;
    worker
        .assert_refuses(&node.allocate("gpu-0").await, "gpu-0 is unhealthy")
        .await;
    node.nvml
        .change(|machine| machine.health(0).remap_failed = false);
    until_health([HealthStatus::Healthy; 2]).await;

    node.nvml.change(|machine| {
        machine.gpus[1].mig = Mig::Enabled(vec![Profile::G3_20GB, Profile::G1_5GB_ME]);
    });
    node.until_published("gpu-0 gpu-1-mig-3g20gb-9-0 gpu-1-mig-1g5gb-me-20-1")
        .await;
    until_metric(&worker.process, "dra_devices 3").await;
}

#[tokio::test]
async fn a_restart_writes_nothing_and_a_slice_that_is_deleted_or_edited_comes_back() {
    let node = DraNode::new(Machine::new([
        Gpu::a100(0),
        Gpu::a100(1).with_mig(&[Profile::G7_40GB]),
        Gpu::gb10(2),
    ]))
    .await;
    let (mut worker, all) = (node.start().await, "gpu-0 gpu-1-mig-7g40gb-0-0 gpu-2");
    node.until_published(all).await;
    let before = node.slices().await;
    worker.process.kill().await;
    let worker = node.start().await;
    worker.prepare(&node.allocate("gpu-0").await).await.unwrap();
    until_metric(&worker.process, "dra_claims 1").await;
    assert_eq!(node.slices().await, before);

    let path = format!(
        "{SLICES}/{}",
        before[0]["metadata"]["name"].as_str().unwrap()
    );
    let mut edited = before[0].clone();
    edited["spec"]["devices"] = json!([{"name": "other"}]);
    for (method, body) in [("PUT", edited), ("DELETE", Value::Null)] {
        node.cluster.send(method, &path, body).await;
        node.until_published(all).await;
    }
}

#[tokio::test]
async fn another_driver_of_the_name_keeps_ours_out_until_it_has_gone() {
    let node = DraNode::new(Machine::a100s(1)).await;
    let rival = UnixListener::bind(node.registry().join("gpu.nvidia.com-reg.sock")).unwrap();
    let pool = json!({"name": node.name, "generation": 7, "resourceSliceCount": 1});
    let spec = json!({"driver": DRIVER, "nodeName": node.name, "pool": pool, "devices": [{"name": "theirs"}]});
    node.cluster
        .send(
            "POST",
            SLICES,
            json!({"metadata": {"generateName": "rival-"}, "spec": spec}),
        )
        .await;
    let process = Process::start(&mut node.command());
    process
        .until_logged("another driver gpu.nvidia.com is registered")
        .await;
    until_metric(&process, "dra_error 1").await;
    assert_eq!(node.socket(), None);
    node.until_published("theirs").await;

    drop(rival);
    let worker = node.register(process).await;
    node.until_published("gpu-0").await;
    assert_eq!(node.slices().await[0]["spec"]["pool"]["generation"], 8);
    until_metric(&worker.process, "dra_error 0").await;
}

#[tokio::test]
async fn a_missing_api_or_permission_is_a_warning() {
    let node = DraNode::new(Machine::a100s(1)).await;
    // A server from before Kubernetes 1.34 answers 404 as this path does.
    let admin = std::fs::read_to_string(node.cluster.kubeconfig()).unwrap();
    let old = regex::Regex::new(r"https://[\d.:]+")
        .unwrap()
        .replace(&admin, "$0/old");
    for (kubeconfig, warning) in [
        (
            node.cluster.file("old.kubeconfig", &old),
            "does not serve resource.k8s.io/v1",
        ),
        (
            node.cluster.kubeconfig_of("nodemark-worker").await,
            "check that the chart has nvidia.dra.enabled",
        ),
    ] {
        let mut process = Process::start(node.command().env("KUBECONFIG", kubeconfig));
        process.until_logged(warning).await;
        until_metric(&process, "dra_error 1").await;
        assert!(process.is_running());
    }
}

#[tokio::test]
async fn a_shadow_shows_how_its_slice_would_differ_and_writes_nothing() {
    let node = DraNode::new(Machine::a100s(2)).await;
    let mut worker = node.start().await;
    node.until_published("gpu-0 gpu-1").await;
    worker.process.kill().await;
    std::fs::remove_file(node.state_file("claims.json")).unwrap();

    let (host, master) = (
        Host::new(&node.cluster, &node.name).await,
        Master::start(&node.cluster, &["--shadow"]).await,
    );
    let mut shadow = node.command_for(&master.address);
    shadow
        .arg("--shadow")
        .env("NODEMARK_TOKEN_FILE", &host.token_file)
        .env("NODEMARK_CA_FILE", &master.ca_file);
    let _shadow = Process::start(&mut shadow);
    master.until_prints(&["gpu", "list"], "A100").await;
    assert!(!master.admin(&["plan"]).await.ok().contains(DRIVER));

    let mut slice = node.slices().await.remove(0);
    slice["spec"]["devices"][1]["attributes"]["brand"]["string"] = "Tesla".into();
    let path = format!("{SLICES}/{}", slice["metadata"]["name"].as_str().unwrap());
    let slice = node.cluster.send("PUT", &path, slice).await;
    master.until_prints(&["plan"], "gpu.nvidia.com/gpu-1").await;
    let plan = master.admin(&["plan"]).await.ok();
    assert!(
        plan.contains("brand=Nvidia") && !plan.contains("gpu.nvidia.com/gpu-0"),
        "{plan}"
    );
    assert_eq!(node.slices().await[0]["spec"], slice["spec"]);
    assert!(node.socket().is_none() && !node.state_file("claims.json").exists());
}
