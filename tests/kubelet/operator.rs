//! A driver upgrade under the GPU Operator, which the test imitates.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::{
    e2e::{Process, nodemark, run, until, until_equal},
    fake_nvml::{FakeNvml, Gpu, Machine, Profile},
    support::{Lab, NODE},
};

const GPU: &str = "nvidia.com/gpu";
const VERSION: &str = "nvidia.com/cuda.driver-version.full";
/// This is not the usual place, so nodemark can find the driver only through `driver-ready`.
const DRIVER_ROOT: &str = "home/kubernetes/driver";
const DRIVER_READY: &str = "run/nvidia/validations/driver-ready";
const TOOLKIT_READY: &str = "run/nvidia/validations/toolkit-ready";

fn install_driver(lab: &Lab, version: &str, gpus: [Gpu; 2]) -> FakeNvml {
    let machine = Machine {
        driver_version: version.into(),
        ..Machine::new(gpus)
    };
    let nvml = FakeNvml::install(&lab.host_path(DRIVER_ROOT), machine);
    let cuda = format!("{DRIVER_ROOT}/usr/lib64/libcuda.so.{version}");
    lab.write(&cuda, version);
    let ready = format!(
        "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/{DRIVER_ROOT}\nDRIVER_ROOT_CTR_PATH=/driver-root\n\
         NVIDIA_DEV_ROOT=/\nDEV_ROOT_CTR_PATH=/host\n"
    );
    lab.write(DRIVER_READY, &ready);
    nvml
}

fn start_helper(lab: &Lab) -> Process {
    Process::start(nodemark(&["nvml-helper", "--gpu-operator", "--host-root"]).arg(&lab.root))
}

async fn until_label(lab: &Lab, key: &str, value: &str) {
    let label = async || lab.node().await["metadata"]["labels"][key].take();
    until_equal(key, &json!(value), label).await;
}

/// Every version of the Node after `node`.
async fn states_since(lab: &Lab, node: &Value) -> Vec<Value> {
    let version = node["metadata"]["resourceVersion"].as_str().unwrap();
    let path = format!("/api/v1/nodes?watch=1&timeoutSeconds=1&resourceVersion={version}");
    let changes = lab.kubectl(&["get", "--raw", &path]).await;
    let state = |line| serde_json::from_str::<Value>(line).unwrap()["object"].take();
    changes.lines().map(state).collect()
}

/// Every reference that any process has to `folder`: a mapping, an open file, a working directory,
/// or an inotify watch.
fn references_to(folder: &Path) -> Vec<PathBuf> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let file_contains =
        |file: &Path, text: &str| fs::read_to_string(file).is_ok_and(|it| it.contains(text));
    let there = folder.metadata().unwrap();
    let device = (rustix::fs::major(there.dev()) << 20) | rustix::fs::minor(there.dev());
    let watch = format!(" ino:{:x} sdev:{device:x} ", there.ino());
    let mut references = Vec::new();
    for process in entries(Path::new("/proc")).map(|entry| entry.path()) {
        let links = entries(&process.join("fd")).map(|entry| entry.path());
        let leads_there = |link: &PathBuf| link.read_link().is_ok_and(|it| it.starts_with(folder));
        references.extend(links.chain([process.join("cwd")]).filter(leads_there));
        let details = entries(&process.join("fdinfo")).map(|entry| entry.path());
        references.extend(details.filter(|file| file_contains(file, &watch)));
        references.extend(Some(process.join("maps")).filter(|it| file_contains(it, DRIVER_ROOT)));
    }
    references
}

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_driver_upgrade_restarts_no_worker_and_removes_no_label() {
    let lab = Lab::acquire().await;
    lab.until_allocatable(GPU, 0).await;
    // This gives the host its sysfs and device nodes, and a library that nothing must load.
    let with_mig_devices = |slot| Gpu::a100(slot).with_mig(&[Profile::G2_10GB; 3]);
    let hosts_own = FakeNvml::install(&lab.root, Machine::new([0, 1].map(with_mig_devices)));
    let master = lab.master(&[]).await;
    let mut helper = start_helper(&lab);
    let mut worker = Process::start(lab.worker_of(&master).arg("--gpu-operator"));

    worker.until_logged("validations/driver-ready").await;
    let old = install_driver(&lab, "560.35.03", [0, 1].map(Gpu::a100));
    until_label(&lab, VERSION, "560.35.03").await;
    worker.until_logged("validations/toolkit-ready").await;
    assert_eq!(lab.sockets(), [].into());
    assert_eq!(lab.count("allocatable", GPU).await, 0);

    lab.write(TOOLKIT_READY, "");
    lab.until_allocatable(GPU, 2).await;
    let pod = lab.pod("old", json!({GPU: 1})).await;
    assert_eq!(pod.shell("cat /usr/lib64/libcuda.so.1").await, "560.35.03");
    let driver_root = lab.root.join(DRIVER_ROOT);
    assert_ne!(references_to(&driver_root), [""; 0].map(PathBuf::from));

    // The validator restarts.
    let before = lab.node().await;
    fs::remove_file(lab.root.join(TOOLKIT_READY)).unwrap();
    lab.until_allocatable(GPU, 0).await;
    lab.write(TOOLKIT_READY, "");
    lab.until_allocatable(GPU, 2).await;

    // The operator pauses its client label, which evicts the helper.
    helper.terminate();
    assert_eq!(helper.exit_code().await, Some(0));
    assert_eq!(old.holders(), [0; 0]);
    lab.until_allocatable(GPU, 0).await;
    assert_eq!(lab.count("capacity", GPU).await, 2);
    assert_eq!(pod.status().await["phase"], "Running");
    pod.delete().await;
    for file in [DRIVER_READY, TOOLKIT_READY] {
        fs::remove_file(lab.root.join(file)).unwrap();
    }
    let is_free = async || references_to(&driver_root).is_empty();
    until("nothing holds the driver", is_free).await;
    fs::remove_dir_all(&driver_root).unwrap();
    let paused = lab.node().await;
    assert_eq!(paused["metadata"]["labels"], before["metadata"]["labels"]);

    let _new = install_driver(&lab, "570.86.10", [0, 1].map(with_mig_devices));
    lab.write(TOOLKIT_READY, "");
    let _helper = start_helper(&lab);
    until_label(&lab, VERSION, "570.86.10").await;
    let product = "NVIDIA-A100-SXM4-40GB-MIG-2g.10gb";
    until_label(&lab, "nvidia.com/gpu.product", product).await;
    lab.until_allocatable(GPU, 6).await;

    let history = states_since(&lab, &before).await;
    assert!(history.len() >= 4);
    for key in before["metadata"]["labels"].as_object().unwrap().keys() {
        let has_it = |node: &Value| node["metadata"]["labels"][key].is_string();
        assert!(history.iter().all(has_it), "{key} went");
    }
    assert!(worker.is_running());
    assert_eq!(hosts_own.openers(), [0; 0]);
    let mut status = nodemark(&["gpu", "status", "--gpu-operator", "-o", "json"]);
    status.args(["--node-name", NODE, "--host-root"]);
    assert_eq!(run(status.arg(&lab.root)).await.json()["faults"], json!([]));
}
