//! The chart under the GPU Operator, whose part the test plays: first as a shadow, then for real.

use serde_json::json;

use super::{GPU, Site};
use crate::{
    e2e::feature,
    fake_nvml::{FakeNvml, Machine},
    support::NODE,
};

const DRIVER_ROOT: &str = "run/nvidia/driver";

async fn set_client_label(site: &Site, value: &str) {
    let label = format!("nvidia.com/gpu.deploy.client={value}");
    site.kubectl(&["label", "--overwrite", "node", NODE, &label])
        .await;
}

#[tokio::test]
#[cfg_attr(any(no_chart, no_lab), ignore = "needs helm and a kubelet")]
async fn a_shadow_writes_nothing_and_then_the_operator_can_evict_nvml_alone() {
    let site = Site::new("nodemark").await;
    let lab = &site.lab;
    // The first gives the host its device nodes.
    let _devices = FakeNvml::install(&lab.root, Machine::a100s(2));
    let nvml = FakeNvml::install(&lab.place(DRIVER_ROOT), Machine::a100s(2));
    let version = &nvml.machine().driver_version;
    lab.write(
        &format!("{DRIVER_ROOT}/usr/lib64/libcuda.so.{version}"),
        version,
    );
    let roots = format!("NVIDIA_DRIVER_ROOT=/{DRIVER_ROOT}\nNVIDIA_DEV_ROOT=/\n");
    lab.write("run/nvidia/validations/driver-ready", &roots);
    lab.write("run/nvidia/validations/toolkit-ready", "");
    set_client_label(&site, "true").await;

    let release = ["nodemark", ".", "--values=values-gpu-operator.yaml"];
    let install = ["install", "--create-namespace", "--set=shadow=true"];
    site.helm(&[&install[..], &release].concat()).await;
    site.until_rolled_out().await;
    site.until("the shadow has seen the GPUs", async || {
        site.admin(&["node", NODE]).await.contains("A100")
    })
    .await;
    assert_eq!(site.node_writes().await, 0);
    assert_eq!(lab.sockets(), [].into());
    site.assert_nothing_forbidden();

    site.helm(&[&["upgrade"][..], &release].concat()).await;
    site.until_rolled_out().await;
    lab.until_allocatable(GPU, 2).await;
    site.until("the Node is labelled", async || {
        let labels = site.labels().await;
        labels["nvidia.com/gpu.count"] == "2" && labels[feature("cpu-model.id")].is_string()
    })
    .await;
    let job = lab.pod("job", json!({GPU: 1})).await;
    assert_eq!(&job.shell("cat /usr/lib64/libcuda.so.1").await, version);

    let (worker, writes) = (site.pods("worker").await, site.node_writes().await);
    set_client_label(&site, "paused-for-driver-upgrade").await;
    site.until("the helper has gone", async || {
        site.pods("nvml-helper").await.is_empty()
    })
    .await;
    lab.until_allocatable(GPU, 0).await;
    set_client_label(&site, "true").await;
    lab.until_allocatable(GPU, 2).await;
    site.until_rolled_out().await;
    assert_eq!(site.pods("worker").await, worker);
    assert_eq!(site.node_writes().await, writes);
}
