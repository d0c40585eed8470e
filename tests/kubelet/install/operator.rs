//! The chart under the GPU Operator, which the test imitates: first in shadow mode, then for real.

use serde_json::json;

use super::{GPU, Installation};
use crate::{
    e2e::feature,
    fake_nvml::{FakeNvml, Machine},
    support::NODE,
};

const DRIVER_ROOT: &str = "run/nvidia/driver";

async fn set_client_label(installation: &Installation, value: &str) {
    let label = format!("nvidia.com/gpu.deploy.client={value}");
    installation
        .kubectl(&["label", "--overwrite", "node", NODE, &label])
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_shadow_writes_nothing_and_the_operator_can_then_evict_only_the_nvml_helper() {
    let installation = Installation::new("nodemark").await;
    let lab = &installation.lab;
    // The first install only creates the host's device nodes. The second is the operator's driver.
    let _devices = FakeNvml::install(&lab.root, Machine::a100s(2));
    let nvml = FakeNvml::install(&lab.host_path(DRIVER_ROOT), Machine::a100s(2));
    let version = &nvml.machine().driver_version;
    lab.write(
        &format!("{DRIVER_ROOT}/usr/lib64/libcuda.so.{version}"),
        version,
    );
    let roots = format!("NVIDIA_DRIVER_ROOT=/{DRIVER_ROOT}\nNVIDIA_DEV_ROOT=/\n");
    lab.write("run/nvidia/validations/driver-ready", &roots);
    lab.write("run/nvidia/validations/toolkit-ready", "");
    set_client_label(&installation, "true").await;

    let release = ["nodemark", ".", "--values=values-gpu-operator.yaml"];
    let install = ["install", "--create-namespace", "--set=shadow=true"];
    installation.helm(&[&install[..], &release].concat()).await;
    installation.until_rolled_out().await;
    installation
        .until("the shadow has seen the GPUs", async || {
            installation.admin(&["node", NODE]).await.contains("A100")
        })
        .await;
    assert_eq!(installation.node_writes().await, 0);
    assert_eq!(lab.sockets(), [].into());
    installation.assert_nothing_forbidden();

    installation
        .helm(&[&["upgrade"][..], &release].concat())
        .await;
    installation.until_rolled_out().await;
    lab.until_allocatable(GPU, 2).await;
    installation
        .until("the Node is labelled", async || {
            let labels = installation.labels().await;
            labels["nvidia.com/gpu.count"] == "2" && labels[feature("cpu-model.id")].is_string()
        })
        .await;
    let job = lab.pod("job", json!({GPU: 1})).await;
    assert_eq!(&job.shell("cat /usr/lib64/libcuda.so.1").await, version);

    let (worker, writes) = (
        installation.pods("worker").await,
        installation.node_writes().await,
    );
    set_client_label(&installation, "paused-for-driver-upgrade").await;
    installation
        .until("the helper has gone", async || {
            installation.pods("nvml-helper").await.is_empty()
        })
        .await;
    lab.until_allocatable(GPU, 0).await;
    set_client_label(&installation, "true").await;
    lab.until_allocatable(GPU, 2).await;
    installation.until_rolled_out().await;
    assert_eq!(installation.pods("worker").await, worker);
    assert_eq!(installation.node_writes().await, writes);
}
