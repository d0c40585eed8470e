//! A real containerd that has CDI off.

use super::install;
use crate::{e2e::Process, fake_nvml::Machine, support::Lab};

#[tokio::test]
#[cfg_attr(no_lab, ignore = "needs root and a kubelet")]
async fn a_runtime_that_would_start_a_claims_pod_without_its_gpu_is_named() {
    let lab = Lab::acquire().await;
    let (socket, folder) = (
        lab.host_path("run/containerd/containerd.sock"),
        lab.scratch.path().display(),
    );
    let config = format!(
        r#"version = 2
        root = "{folder}/root"
        state = "{folder}/state"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = "{}"
        [plugins."io.containerd.grpc.v1.cri"]
        cni.conf_dir = "{folder}/cni"
        "#,
        socket.display()
    );
    let containerd = Process::start(
        lab.command("containerd")
            .args(["--config", &lab.file("containerd.toml", &config)]),
    );
    containerd.until_logged("successfully booted").await;

    let (_nvml, mut worker) = install(&lab, Machine::a100s(1)).await;
    let worker = Process::start(
        worker
            .arg("--nvidia-dra")
            .env("KUBECONFIG", Lab::kubeconfig()),
    );
    worker
        .until_logged("has CDI off, so a pod would start without its GPU")
        .await;
}
