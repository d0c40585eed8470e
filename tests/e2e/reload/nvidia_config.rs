//! NVIDIA's config, as one file and as a folder of named ones.

use serde_json::json;
use tokio::process::Command;

use super::{Site, start, until_metric};
use crate::{
    fake_nvml::{FakeNvml, Machine},
    support::Process,
};

const REPLICAS: &str = "nvidia.com/gpu.replicas";
const FOUR: &str = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 4}]}}";
const FOUR_OFFERED: &str = r#"resource="nvidia.com/gpu",health="healthy"} 4"#;

impl Site {
    /// `variable` is set to `path` on the host.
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

    async fn runs_on_four_replicas_despite(&self, worker: &Process, cause: &str) {
        self.until_warned(cause).await;
        until_metric(worker, "nvidia_config_error 1").await;
        until_metric(worker, FOUR_OFFERED).await;
        assert_eq!(self.label(REPLICAS).await.as_deref(), Some("4"));
    }
}

#[tokio::test]
async fn gpus_are_offered_by_the_last_good_configs_after_a_restart() {
    let site = Site::new().await;
    let _nvml = FakeNvml::install(&site.host.root, Machine::a100s(1));
    let command = || {
        let mut command = site.with_gpus("NODEMARK_NVIDIA_CONFIG", "nvidia.yaml");
        command.env("NODEMARK_CONFIG", site.host.root.join("worker.yaml"));
        command
    };
    site.host.write("worker.yaml", "{}");
    site.host.write("nvidia.yaml", FOUR);
    let mut worker = start(&mut command()).await;
    site.until_label(REPLICAS, Some("4")).await;
    site.host
        .write("nvidia.yaml", &FOUR.replace("timeSlicing", "timeSlice"));
    site.runs_on_four_replicas_despite(&worker, "timeSlice: unknown key")
        .await;

    site.host.write("worker.yaml", "core: [");
    for (text, cause) in [("shareing: {}", "shareing: unknown"), ("version: v2", "v2")] {
        worker.kill().await;
        site.host.write("nvidia.yaml", text);
        worker = start(&mut command()).await;
        site.runs_on_four_replicas_despite(&worker, cause).await;
    }
    site.host.write("nvidia.yaml", "version: v1");
    site.until_label(REPLICAS, Some("1")).await;
    until_metric(&worker, "nvidia_config_error 0").await;
}

#[tokio::test]
async fn the_named_config_that_was_in_force_outlives_a_restart_while_the_chosen_one_is_bad() {
    let site = Site::new().await;
    let _nvml = FakeNvml::install(&site.host.root, Machine::a100s(1));
    let command = || site.with_gpus("NODEMARK_NVIDIA_CONFIG_DIR", "configs");
    site.host.write("configs/default", "{}");
    site.host.write("configs/broken", "version: v2");
    site.host.write("configs/shared", FOUR);
    site.choose("shared").await;
    let mut worker = start(&mut command()).await;
    site.until_label(REPLICAS, Some("4")).await;

    site.host.write("configs/shared", "shareing: {}");
    for (name, cause) in [
        ("shared", "shareing: unknown key"),
        ("broken", "broken:1: version"),
        ("absent", "which is not among"),
    ] {
        site.choose(name).await;
        site.runs_on_four_replicas_despite(&worker, cause).await;
        worker.kill().await;
        worker = start(&mut command()).await;
        site.runs_on_four_replicas_despite(&worker, cause).await;
    }
    site.choose("default").await;
    site.until_label(REPLICAS, Some("1")).await;
}

#[tokio::test]
async fn on_a_first_start_the_default_config_does_not_stand_in_for_a_bad_chosen_one() {
    let site = Site::new().await;
    let _nvml = FakeNvml::install(&site.host.root, Machine::a100s(1));
    let command = || site.with_gpus("NODEMARK_NVIDIA_CONFIG_DIR", "configs");
    site.host.write("configs/default", "{}");
    site.host.write("configs/shared", "version: v2");
    site.choose("shared").await;
    let mut worker = start(&mut command()).await;
    site.until_warned("shared:1: version").await;
    worker.kill().await;
    let _worker = start(&mut command()).await;
    site.host.features("example.com/restarted");
    site.until_label("example.com/restarted", Some("true"))
        .await;
    assert_eq!(site.label(REPLICAS).await, None);

    site.host.write("configs/shared", FOUR);
    site.until_label(REPLICAS, Some("4")).await;
}
