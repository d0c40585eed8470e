//! Pods that ask for NVIDIA GPUs, with the master down. Only the driver is fake.

mod admin;
mod faults;
mod owners;
mod runtime;

use std::collections::BTreeSet;

use serde_json::json;
use tokio::process::Command;

use crate::{
    e2e::{Process, http_get, nodemark, run},
    fake_nvml::{FakeNvml, Gpu, Machine, Mig, Profile},
    support::{Lab, Pod},
};

const GPU: &str = "nvidia.com/gpu";
const CONTROL_NODES: &str = "nvidia-uvm nvidia-uvm-tools";

/// Installs `machine`'s GPUs on the node, and returns the fake NVML and the command for a worker.
async fn install(lab: &Lab, machine: Machine) -> (FakeNvml, Command) {
    // Otherwise the scheduler could still count the GPUs of the previous test's worker.
    lab.until_allocatable(GPU, 0).await;
    let nvml = FakeNvml::install(&lab.root, machine);
    let mut worker = lab.worker();
    worker
        .args(["--plugins=nvidia", "--nvml-library"])
        .arg(nvml.library());
    (nvml, worker)
}

fn configure(lab: &Lab, worker: &mut Command, config: &str) -> Process {
    let file = lab.file("nvidia.yaml", config);
    Process::start(worker.args(["--nvidia-config", &file]))
}

async fn visible(pod: &Pod<'_>) -> String {
    pod.shell("echo $NVIDIA_VISIBLE_DEVICES").await
}

/// The slots of the GPUs in the pod's `NVIDIA_VISIBLE_DEVICES`.
async fn slots(pod: &Pod<'_>, nvml: &FakeNvml) -> Vec<u8> {
    let gpus = &nvml.machine().gpus;
    let slot = |uuid| gpus.iter().find(|gpu| gpu.uuid == uuid).unwrap().slot;
    let mut slots: Vec<_> = visible(pod).await.split(',').map(slot).collect();
    slots.sort_unstable();
    slots
}

/// Asserts that the pod can open the device nodes of these GPUs and of the driver, and has no
/// others.
async fn assert_device_nodes(pod: &Pod<'_>, slots: &[u8]) {
    let list = "cd /dev; for node in nvidia*; do test -c $node; cat $node; done; echo nvidia*";
    let own: Vec<_> = slots.iter().map(|slot| format!("nvidia{slot}")).collect();
    let expected = format!("{CONTROL_NODES} {} nvidiactl", own.join(" "));
    assert_eq!(pod.shell(list).await, expected);
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn each_pod_gets_its_own_whole_gpus_that_share_nvlinks() {
    let lab = Lab::acquire().await;
    // NVLinks join GPUs that are far apart in the list, which the kubelet would seldom pair by
    // chance.
    let gpu = |slot| Gpu {
        nvlinks: vec![slot ^ 4; 12],
        ..Gpu::a100(slot)
    };
    let (nvml, mut worker) = install(&lab, Machine::new((0..8).map(gpu))).await;
    let _worker = Process::start(worker.env("PASS_DEVICE_SPECS", "true"));
    lab.until_allocatable(GPU, 8).await;

    let mut taken = BTreeSet::new();
    for (name, count) in [("a", 2), ("b", 2), ("c", 2), ("single", 1)] {
        let pod = lab.pod(name, json!({GPU: count})).await;
        let own = slots(&pod, &nvml).await;
        assert_eq!(own, [own[0], own[0] ^ 4][..count]);
        assert_device_nodes(&pod, &own).await;
        taken.extend(own);
    }
    assert_eq!(taken.len(), 7);
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn pods_share_gpus_evenly_among_thousands_of_replicas() {
    const SHARED: &str = "nvidia.com/gpu.shared";
    let lab = Lab::acquire().await;
    let (nvml, mut worker) = install(&lab, Machine::a100s(8)).await;
    let config =
        "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: 1000}]}}";
    let _worker = configure(&lab, &mut worker, config);
    lab.until_allocatable(SHARED, 8000).await;

    let first = slots(&lab.pod("first", json!({SHARED: 1})).await, &nvml).await;
    let mut all = slots(&lab.pod("rest", json!({SHARED: 7})).await, &nvml).await;
    all.extend(first);
    all.sort_unstable();
    assert_eq!(all, [0, 1, 2, 3, 4, 5, 6, 7]);
    let sharer = lab.pod("sharer", json!({SHARED: 8})).await;
    assert_eq!(slots(&sharer, &nvml).await, all);
    assert_eq!(lab.count("allocatable", GPU).await, 0);
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_pod_gets_its_gpu_and_the_driver_through_cdi() {
    let lab = Lab::acquire().await;
    let (nvml, mut worker) = install(&lab, Machine::a100s(2)).await;
    let version = &nvml.machine().driver_version;
    lab.write(&format!("usr/lib64/libcuda.so.{version}"), "the driver");
    worker
        .env("NVIDIA_DRIVER_ROOT", &lab.root)
        .env("CONTAINER_DRIVER_ROOT", &lab.root)
        .env("NVIDIA_DEV_ROOT", "/");

    let mut held = Vec::new();
    for strategy in ["cdi-cri", "cdi-annotations"] {
        lab.until_allocatable(GPU, 0).await;
        let _worker = Process::start(worker.env("DEVICE_LIST_STRATEGY", strategy));
        let pod = lab.pod(strategy, json!({GPU: 1})).await;
        let slot = pod.shell("echo /dev/nvidia? | tr -dc 0-9").await;
        held.push(slot.parse().unwrap());
        assert_device_nodes(&pod, &held[held.len() - 1..]).await;
        assert_eq!(pod.shell("cat /usr/lib64/libcuda.so.1").await, "the driver");
        assert_eq!(visible(&pod).await, "void");
    }
    assert_ne!(held[0], held[1]);
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_pod_gets_its_gpu_and_the_driver_at_gkes_paths() {
    let lab = Lab::acquire().await;
    let (_nvml, mut worker) = install(&lab, Machine::new([Gpu::a100(3)])).await;
    lab.write("home/kubernetes/bin/nvidia/lib64/libcuda.so.1", "cuda ");
    lab.write("home/kubernetes/bin/nvidia/vulkan/icd.d/icd.json", "vulkan");
    let _worker = Process::start(worker.arg("--gke"));

    let pod = lab.pod("gke", json!({GPU: 1})).await;
    assert_device_nodes(&pod, &[3]).await;
    let files = "cat /usr/local/nvidia/lib64/libcuda.so.1 /etc/vulkan/icd.d/icd.json";
    assert_eq!(pod.shell(files).await, "cuda vulkan");
    let write = "touch /usr/local/nvidia/file 2>&1 || true";
    assert!(pod.shell(write).await.contains("Read-only"));
    assert_eq!(visible(&pod).await, "");
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn xid_79_on_one_gpu_of_eight_leaves_seven_allocatable() {
    let lab = Lab::acquire().await;
    let (mut nvml, mut worker) = install(&lab, Machine::a100s(8)).await;
    let _worker = Process::start(&mut worker);
    lab.until_allocatable(GPU, 8).await;

    nvml.lose(3);
    lab.until_allocatable(GPU, 7).await;
    assert_eq!(lab.count("capacity", GPU).await, 8);
    let pod = lab.pod("all", json!({GPU: 7})).await;
    assert_eq!(slots(&pod, &nvml).await, [0, 1, 2, 4, 5, 6, 7]);
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_new_mig_layout_drops_the_old_resources_to_0() {
    const SMALL: &str = "nvidia.com/mig-1g.5gb";
    const LARGE: &str = "nvidia.com/mig-3g.20gb";
    let lab = Lab::acquire().await;
    let machine = Machine::new([Gpu::a100(0).with_mig(&[Profile::G1_5GB; 7]), Gpu::a100(1)]);
    let (mut nvml, mut worker) = install(&lab, machine).await;
    let _worker = configure(&lab, &mut worker, "flags: {migStrategy: mixed}");
    lab.until_allocatable(SMALL, 7).await;
    lab.until_allocatable(GPU, 1).await;

    nvml.change(|machine| {
        for gpu in &mut machine.gpus {
            gpu.mig = Mig::Enabled(vec![Profile::G3_20GB; 2]);
        }
    });
    lab.until_capacity(SMALL, 0).await;
    lab.until_capacity(GPU, 0).await;
    lab.until_allocatable(LARGE, 4).await;

    let uuid = visible(&lab.pod("mig", json!({LARGE: 1})).await).await;
    let mut gpus = nvml.machine().gpus.iter();
    assert!(gpus.any(|gpu| (0..2).any(|index| gpu.mig_uuid(index) == uuid)));
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_saved_cordon_keeps_new_pods_off_a_gpu_and_leaves_the_one_that_has_it() {
    let lab = Lab::acquire().await;
    let (nvml, mut command) = install(&lab, Machine::a100s(2)).await;
    let mut worker = Process::start(command.arg("--http-listen=127.0.0.1:0"));
    let pod = lab.pod("holder", json!({GPU: 1})).await;
    let (held, slot) = (visible(&pod).await, slots(&pod, &nvml).await[0]);
    worker.kill().await;
    lab.until_allocatable(GPU, 0).await;

    let saved = json!({"version": 1, "saved": {"config": "", "cordons": [held]}});
    lab.write(
        "var/lib/nodemark/lab/nvidia/choice.json",
        &saved.to_string(),
    );
    let worker = Process::start(&mut command);
    lab.until_allocatable(GPU, 1).await;
    assert_eq!(lab.count("capacity", GPU).await, 2);
    assert_eq!(visible(&pod).await, held);
    pod.delete().await;
    let next = lab.pod("next", json!({GPU: 1})).await;
    assert_eq!(slots(&next, &nvml).await, [slot ^ 1]);
    assert!(!worker.log().contains(r#""healthy":2"#));

    let (_, metrics) = http_get(worker.port("--http-listen").await, "/metrics").await;
    for series in [r#""cordoned"} 1"#, r#""unhealthy"} 0"#] {
        assert!(metrics.contains(series), "{metrics}");
    }
    let mut status = nodemark(&["gpu", "status", "--host-root"]);
    let table = run(status.arg(&lab.root)).await.ok();
    let mut cordoned = table
        .lines()
        .filter(|row| row.ends_with("healthy, cordoned"));
    assert!(cordoned.next().unwrap().contains(&held), "{table}");
    assert_eq!(cordoned.next(), None);
}
