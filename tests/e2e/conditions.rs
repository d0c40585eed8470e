//! The Node conditions for GPUs and RDMA ports, and the repairs that go through the master.
//! `tests/kubelet` covers each kind of GPU fault, and the pods that it affects.

use std::fs;

use serde_json::{Value, json};

use crate::{
    fake_nvml::{Failure, FakeNvml, Machine},
    support::{
        Cluster, Host, Master, Object, Process, RawWorker, feature, nodemark, run, until,
        until_equal, v1,
    },
};

const GPU: &str = "GPUUnhealthy";
const RDMA: &str = "RDMAUnhealthy";

async fn condition(cluster: &Cluster, node: &str, kind: &str) -> Value {
    let node = cluster.node(node).await;
    let mut conditions = node["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|it| it["type"] == kind)
        .cloned()
        .unwrap_or_default()
}

/// `expected` is the status and the reason, or empty for no condition. Returns the message.
async fn until_condition(cluster: &Cluster, node: &str, kind: &str, expected: &str) -> String {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    until_equal(kind, &expected.to_owned(), async || {
        let it = condition(cluster, node, kind).await;
        format!("{} {}", text(&it["status"]), text(&it["reason"]))
            .trim()
            .to_owned()
    })
    .await;
    text(&condition(cluster, node, kind).await["message"])
}

async fn gpu_node(cluster: &Cluster, machine: Machine) -> (Host, FakeNvml) {
    let host = Host::new(cluster, "n").await;
    let nvml = FakeNvml::install(&host.root, machine);
    (host, nvml)
}

fn start(host: &Host, master: &Master, flags: &[&str]) -> Process {
    Process::start(
        host.command(master)
            .env("NODEMARK_PLUGINS", "nvidia")
            .args(flags),
    )
}

#[tokio::test]
async fn a_fault_is_repaired_from_a_laptop_and_a_rule_taints_the_node_meanwhile() {
    let cluster = Cluster::acquire().await;
    let rule = "[{name: sick, taints: [{key: example.com/sick, effect: NoSchedule}],
        matchFeatures: [{feature: nvidia.gpu, matchExpressions: {health: {op: In, value: [unhealthy]}}}]}]";
    cluster.put(&Object::rules("sick", rule)).await;
    let master = Master::start(&cluster, &["--enable-taints"]).await;
    let (host, mut nvml) = gpu_node(&cluster, Machine::a100s(2)).await;
    let ready =
        json!({"type": "Ready", "status": "True", "lastHeartbeatTime": "2026-01-02T03:04:05Z"});
    cluster
        .send(
            "PATCH",
            "/api/v1/nodes/n/status",
            json!({"status": {"conditions": [ready]}}),
        )
        .await;
    let ready = condition(&cluster, "n", "Ready").await;
    let mut worker = start(&host, &master, &[]);
    until_condition(&cluster, "n", GPU, "False NoFault").await;
    let is_tainted = async || {
        cluster.node("n").await["spec"]
            .to_string()
            .contains("example.com/sick")
    };

    nvml.xid(1, 119);
    let message = until_condition(&cluster, "n", GPU, "True ResetRequired").await;
    assert_eq!(
        message,
        format!(
            "{}: Xid 119: GSP firmware failed; needs a reset (nodemark)",
            nvml.uuid(1)
        )
    );
    until("the node is tainted", &is_tainted).await;
    master
        .until_prints(&["gpu", "list", "--unhealthy"], &nvml.uuid(1))
        .await;
    assert!(
        !master
            .admin(&["gpu", "list", "--unhealthy"])
            .await
            .ok()
            .contains(&nvml.uuid(0))
    );
    let (faulty, labels) = (
        condition(&cluster, "n", GPU).await,
        cluster.labels("n").await,
    );

    master
        .admin(&["gpu", "release", "n", "--for=25h"])
        .await
        .fails(1, &["at most 24h"]);
    assert!(
        master
            .admin(&["gpu", "release", "n", "--for=10m"])
            .await
            .ok()
            .contains("NVML is closed")
    );
    assert_eq!(nvml.holders(), [0; 0]);
    worker.kill().await;
    master.until_metric("workers_connected", 0).await;
    master
        .admin(&["gpu", "clear", "n"])
        .await
        .fails(1, &["not connected"]);
    let (opened, _worker) = (nvml.openers(), start(&host, &master, &[]));
    master.until_metric("workers_connected", 1).await;
    master
        .until_prints(&["node", "n"], "an admin has closed NVML")
        .await;
    assert_eq!(nvml.openers(), opened);
    master.admin(&["gpu", "release", "n", "--end"]).await.ok();
    master.until_metric("unhealthy_devices", 1).await;
    assert_eq!(
        (
            condition(&cluster, "n", GPU).await,
            cluster.labels("n").await
        ),
        (faulty, labels)
    );

    master
        .admin(&["gpu", "clear", "n", "9"])
        .await
        .fails(1, &["no GPU, MIG device or RDMA port 9"]);
    assert!(
        master
            .admin(&["gpu", "clear", "n", "1"])
            .await
            .ok()
            .contains("Xid 119")
    );
    until_condition(&cluster, "n", GPU, "False NoFault").await;
    until("the taint is gone", async || !is_tainted().await).await;
    assert_eq!(condition(&cluster, "n", "Ready").await, ready);
}

#[tokio::test]
async fn a_release_ends_by_itself_and_is_no_fault_and_a_cordon_by_index_has_an_event() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (host, nvml) = gpu_node(&cluster, Machine::a100s(2)).await;
    let _worker = start(&host, &master, &[]);
    until_condition(&cluster, "n", GPU, "False NoFault").await;
    master
        .admin(&["gpu", "release", "n", "--for=3s"])
        .await
        .ok();
    for unhealthy in [2, 0] {
        master.until_metric("unhealthy_devices", unhealthy).await;
        assert_eq!(condition(&cluster, "n", GPU).await["status"], "False");
    }
    master
        .admin(&["gpu", "cordon", "n", "0", "--reason=fan"])
        .await
        .ok();
    let has_event = async || {
        cluster
            .events("GPUCordoned")
            .await
            .iter()
            .any(|it| it.to_string().contains(&nvml.uuid(0)))
    };
    until("the cordon has an Event", has_event).await;
}

#[tokio::test]
async fn a_driver_that_is_not_there_is_no_fault_and_the_condition_can_be_renamed_and_removed() {
    let cluster = Cluster::acquire().await;
    let config = cluster.file("master.yaml", "{}");
    let mut master = Master::start(&cluster, &["--config", &config]).await;
    let mut machine = Machine::a100s(1);
    machine.failures.insert("Init", Failure::NO_DRIVER);
    let (host, mut nvml) = gpu_node(&cluster, machine).await;
    let mut worker = start(&host, &master, &[]);
    until_condition(&cluster, "n", GPU, "Unknown DriverUnavailable").await;
    nvml.change(|machine| machine.failures.clear());
    until_condition(&cluster, "n", GPU, "False NoFault").await;
    assert_eq!(condition(&cluster, "n", RDMA).await, Value::Null);

    let ready = "AcceleratedHardwareReady";
    cluster.file("master.yaml", &format!("gpuCondition: {ready}=False"));
    until_condition(&cluster, "n", ready, "True NoFault").await;
    assert_eq!(condition(&cluster, "n", GPU).await, Value::Null);
    cluster
        .send(
            "PATCH",
            "/api/v1/nodes/n/status",
            json!({"status": {"conditions": []}}),
        )
        .await;
    until_condition(&cluster, "n", ready, "True NoFault").await;

    worker.kill().await;
    master.until_metric("workers_connected", 0).await;
    master.admin(&["forget", "n"]).await.ok();
    until_condition(&cluster, "n", ready, "").await;
    let _worker = start(&host, &master, &[]);
    until_condition(&cluster, "n", ready, "True NoFault").await;
    master.process.terminate();
    master.process.exit_code().await;
    let pruned = run(nodemark(&["prune"]).env("KUBECONFIG", cluster.kubeconfig()))
        .await
        .ok();
    assert!(pruned.contains(&format!("condition {ready}")), "{pruned}");
    assert_eq!(condition(&cluster, "n", ready).await, Value::Null);
}

#[tokio::test]
async fn a_port_that_goes_down_or_vanishes_sets_its_condition_across_restarts() {
    let cluster = Cluster::acquire().await;
    let rule = "[{name: ndr, labels: {ndr: 'true'}, matchFeatures: [{feature: rdma.port,
        matchExpressions: {rate: {op: Gt, value: ['399']}, state: {op: In, value: [ACTIVE]}}}]}]";
    cluster.put(&Object::rules("ndr", rule)).await;
    let mut master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n").await;
    let set = |device, file, value| {
        host.write(
            &format!("sys/class/infiniband/mlx5_{device}/ports/1/{file}"),
            value,
        );
    };
    for (device, state) in [(0, "4: ACTIVE"), (1, "4: ACTIVE"), (2, "1: DOWN")] {
        set(device, "state", state);
    }
    set(0, "rate", "400 Gb/sec (4X NDR)");
    let mut worker = host.worker(&master).await;
    until_condition(&cluster, "n", RDMA, "False NoFault").await;
    cluster
        .until_label("n", &feature("ndr"), Some("true"))
        .await;

    set(0, "state", "1: DOWN");
    let message = until_condition(&cluster, "n", RDMA, "True InspectionRequired").await;
    assert_eq!(
        message,
        "mlx5_0/1: the port is down; needs an inspection (nodemark)"
    );
    cluster.until_label("n", &feature("ndr"), None).await;
    master.idle().await;
    let audit = cluster.audit().await;
    worker.kill().await;
    master.restart().await;
    let _worker = host.worker(&master).await;
    master.until_metric("unhealthy_rdma_ports", 1).await;
    assert_eq!(master.idle().await["unhealthyDevices"], 0);
    assert_eq!(audit.nodes().await, [""; 0]);
    assert_eq!(cluster.events("DeviceUnhealthy").await.len(), 1);

    set(0, "state", "4: ACTIVE");
    until_condition(&cluster, "n", RDMA, "False NoFault").await;
    fs::remove_dir_all(host.root.join("sys/class/infiniband/mlx5_1")).unwrap();
    assert!(
        until_condition(&cluster, "n", RDMA, "True InspectionRequired")
            .await
            .contains("mlx5_1/1: the port has vanished")
    );
    master.admin(&["gpu", "clear", "n", "mlx5_1/1"]).await.ok();
    until_condition(&cluster, "n", RDMA, "False NoFault").await;
    assert_eq!(condition(&cluster, "n", GPU).await, Value::Null);
}

#[tokio::test]
async fn a_storm_of_faults_costs_few_writes_and_a_pause_none() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let worker = RawWorker::new(&cluster, &master, "n").await;
    let report = async |reason: &str| {
        let device = v1::DeviceState {
            ailment: reason.into(),
            repair: v1::Repair::Reset.into(),
            ..Default::default()
        };
        let checked = Some(v1::CheckedHardware {
            kinds: vec![v1::HardwareCheck::default()],
        });
        worker
            .send_unanswered(v1::worker_message::Kind::DeviceHealth(v1::DeviceHealth {
                devices: vec![device],
                checked,
            }))
            .await;
        master.until_prints(&["node", "n"], reason).await;
        master.admin(&["status"]).await.ok();
    };
    let shows = async |reason: &str| {
        condition(&cluster, "n", GPU)
            .await
            .to_string()
            .contains(reason)
    };
    let (audit, began) = (cluster.audit().await, tokio::time::Instant::now());
    for number in 0..40 {
        report(&format!("fault {number}")).await;
    }
    until("the last fault is shown", async || shows("fault 39").await).await;
    let (writes, allowed) = (
        audit.nodes().await.len() as u64,
        11 + began.elapsed().as_secs() / 5,
    );
    assert!(
        writes <= allowed && allowed < 40,
        "{writes} writes, {allowed} allowed"
    );
    assert!(cluster.events("DeviceUnhealthy").await.len() < 40);

    master.admin(&["pause"]).await.ok();
    report("in the pause").await;
    assert!(shows("fault 39").await);
    master.admin(&["resume"]).await.ok();
    until("the newest fault is shown", async || {
        shows("in the pause").await
    })
    .await;
}

#[tokio::test]
async fn a_pause_holds_back_the_gpu_config_also_across_a_restart_and_plan_shows_it() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let (host, mut nvml) = gpu_node(&cluster, Machine::a100s(2)).await;
    let flags = [
        "--nvidia-config",
        &cluster.file("nvidia.yaml", "version: v1"),
    ];
    let mut worker = start(&host, &master, &flags);
    cluster
        .until_label("n", "nvidia.com/gpu.replicas", Some("1"))
        .await;
    master.admin(&["pause"]).await.ok();
    let saved = async || {
        fs::read_to_string(host.root.join("var/lib/nodemark/n/nvidia/choice.json"))
            .unwrap_or_default()
    };
    until("the worker knows of the pause", async || {
        saved().await.contains(r#""paused":true"#)
    })
    .await;

    cluster.file(
        "nvidia.yaml",
        "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 4}]}}",
    );
    master
        .until_prints(&["plan"], "nvidia.com/gpu.shared")
        .await;
    master
        .until_prints(&["plan"], "nvidia.com/gpu.replicas")
        .await;
    master
        .until_prints(&["status"], "waits for `nodemark admin resume`")
        .await;
    nvml.xid(0, 48);
    worker.until_logged(r#""healthy":1,"unhealthy":1"#).await;
    assert!(!worker.log().contains("gpu.shared"));
    worker.kill().await;
    let worker = start(&host, &master, &flags);
    worker.until_logged(r#""healthy":1,"unhealthy":1"#).await;
    assert!(!worker.log().contains("gpu.shared"));

    master.admin(&["resume"]).await.ok();
    worker.until_logged(r#""healthy":4,"unhealthy":4"#).await;
    cluster
        .until_label("n", "nvidia.com/gpu.replicas", Some("4"))
        .await;
}

#[tokio::test]
async fn a_labels_only_node_loses_its_startup_taint_and_a_cordon_there_says_that_it_has_no_effect()
{
    const TAINT: &str = "example.com/starting";
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &["--startup-taint", TAINT]).await;
    let (host, _nvml) = gpu_node(&cluster, Machine::a100s(1)).await;
    cluster
        .add_taint("n", json!({"key": TAINT, "effect": "NoSchedule"}))
        .await;
    let _worker = start(&host, &master, &["--nvidia-labels-only"]);
    until("the taint is gone", async || {
        !cluster.node("n").await["spec"].to_string().contains(TAINT)
    })
    .await;
    assert_eq!(cluster.labels("n").await["nvidia.com/gpu.count"], "1");
    assert!(
        master
            .admin(&["gpu", "cordon", "n", "0"])
            .await
            .ok()
            .contains("no effect")
    );
}

#[tokio::test]
async fn the_clique_label_stays_while_one_gpu_disagrees_and_goes_with_the_fabric() {
    const CLIQUE: &str = "nvidia.com/gpu.clique";
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let join = |cliques: [Option<u32>; 3]| {
        move |machine: &mut Machine| {
            for (gpu, clique) in machine.gpus.iter_mut().zip(cliques) {
                gpu.fabric = clique.map(|clique| (1, clique));
            }
        }
    };
    let (host, mut nvml) = gpu_node(&cluster, Machine::a100s(3)).await;
    nvml.change(join([Some(7); 3]));
    let _worker = start(&host, &master, &[]);
    let label = "00000000-0000-0000-0000-000000000001.7";
    cluster.until_label("n", CLIQUE, Some(label)).await;
    nvml.change(join([Some(8), Some(7), Some(7)]));
    master
        .until_prints(
            &["node", "n"],
            &format!("GPU 0 ({}) is in clique", nvml.uuid(0)),
        )
        .await;
    master.idle().await;
    assert_eq!(cluster.labels("n").await[CLIQUE], label);
    nvml.change(join([None; 3]));
    cluster.until_label("n", CLIQUE, None).await;
}
