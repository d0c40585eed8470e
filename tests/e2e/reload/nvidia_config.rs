//! NVIDIA's config, as one file and as a folder of named ones.

use serde_json::json;
use tokio::process::Command;

use super::{Fixture, start, until_metric};
use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::Process,
};

const REPLICAS: &str = "nvidia.com/gpu.replicas";
const FOUR_REPLICAS: &str = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}";
const FOUR_OFFERED: &str = r#"resource="nvidia.com/gpu",health="healthy"} 4"#;

impl Fixture {
    /// A worker with the default plugins, and with `variable` set to `path` under the host's root.
    fn with_gpus(&self, variable: &str, path: &str) -> Command {
        let mut command = self.command();
        command.env_remove("NODEMARK_PLUGINS");
        command.env(variable, self.host.root.join(path));
        command
    }

    async fn choose(&self, name: &str) {
        let patch = json!({"metadata": {"labels": {"nvidia.com/device-plugin.config": name}}});
        self.cluster.patch_node("n0", patch).await;
    }

    async fn assert_four_replicas_despite(&self, worker: &Process, cause: &str) {
        self.until_warned(cause).await;
        until_metric(worker, "nvidia_config_error 1").await;
        until_metric(worker, FOUR_OFFERED).await;
        assert_eq!(self.label(REPLICAS).await.as_deref(), Some("4"));
    }
}

#[tokio::test]
async fn gpus_are_advertised_with_the_last_good_configs_after_a_restart() {
    let fixture = Fixture::new().await;
    let _nvml = FakeNvml::install(&fixture.host.root, Machine::a100s(1));
    let command = || {
        let mut command = fixture.with_gpus("NODEMARK_NVIDIA_CONFIG", "nvidia.yaml");
        command.env("NODEMARK_CONFIG", fixture.host.root.join("worker.yaml"));
        command
    };
    fixture.host.write("worker.yaml", "{}");
    fixture.host.write("nvidia.yaml", FOUR_REPLICAS);
    let mut worker = start(&mut command()).await;
    fixture.until_label(REPLICAS, Some("4")).await;
    fixture.host.write(
        "nvidia.yaml",
        &FOUR_REPLICAS.replace("timeSlicing", "timeSlice"),
    );
    fixture
        .assert_four_replicas_despite(&worker, "timeSlice: unknown key")
        .await;

    fixture.host.write("worker.yaml", "core: [");
    for (text, cause) in [("shareing: {}", "shareing: unknown"), ("version: v2", "v2")] {
        worker.kill().await;
        fixture.host.write("nvidia.yaml", text);
        worker = start(&mut command()).await;
        fixture.assert_four_replicas_despite(&worker, cause).await;
    }
    fixture.host.write("nvidia.yaml", "version: v1");
    fixture.until_label(REPLICAS, Some("1")).await;
    until_metric(&worker, "nvidia_config_error 0").await;
}

#[tokio::test]
async fn the_last_good_named_config_survives_a_restart_while_the_selected_one_is_bad() {
    let fixture = Fixture::new().await;
    let _nvml = FakeNvml::install(&fixture.host.root, Machine::a100s(1));
    let command = || fixture.with_gpus("NODEMARK_NVIDIA_CONFIG_DIR", "configs");
    fixture.host.write("configs/default", "{}");
    fixture.host.write("configs/broken", "version: v2");
    fixture.host.write("configs/shared", FOUR_REPLICAS);
    fixture.choose("shared").await;
    let mut worker = start(&mut command()).await;
    fixture.until_label(REPLICAS, Some("4")).await;

    fixture.host.write("configs/shared", "shareing: {}");
    for (name, cause) in [
        ("shared", "shareing: unknown key"),
        ("broken", "broken:1: version"),
        ("absent", "which is not among"),
    ] {
        fixture.choose(name).await;
        fixture.assert_four_replicas_despite(&worker, cause).await;
        worker.kill().await;
        worker = start(&mut command()).await;
        fixture.assert_four_replicas_despite(&worker, cause).await;
    }
    fixture.choose("default").await;
    fixture.until_label(REPLICAS, Some("1")).await;
}

#[tokio::test]
async fn a_first_start_does_not_fall_back_to_the_default_if_the_selected_config_is_bad() {
    let fixture = Fixture::new().await;
    let _nvml = FakeNvml::install(&fixture.host.root, Machine::a100s(1));
    let command = || fixture.with_gpus("NODEMARK_NVIDIA_CONFIG_DIR", "configs");
    fixture.host.write("configs/default", "{}");
    fixture.host.write("configs/shared", "version: v2");
    fixture.choose("shared").await;
    let mut worker = start(&mut command()).await;
    fixture.until_warned("shared:1: version").await;
    worker.kill().await;
    let _worker = start(&mut command()).await;
    fixture.host.write_features("example.com/restarted");
    fixture
        .until_label("example.com/restarted", Some("true"))
        .await;
    assert_eq!(fixture.label(REPLICAS).await, None);

    fixture.host.write("configs/shared", FOUR_REPLICAS);
    fixture.until_label(REPLICAS, Some("4")).await;
}
