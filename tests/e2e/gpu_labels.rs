//! How GPUs show in the cluster: as labels, a feature set, and Events.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    fake_nvml::{Failure, FakeNvml, Machine},
    support::{
        Cluster, Host, Master, Object, Process, feature, http_get, nodemark, run, until,
        until_equal,
    },
};

const CHOICE: &str = "nvidia.com/device-plugin.config";
const REPLICAS: &str = "nvidia.com/gpu.replicas";
const TIMESTAMP: &str = "nvidia.com/gfd.timestamp";

struct GpuNode {
    cluster: Cluster,
    master: Master,
    host: Host,
    nvml: FakeNvml,
}

impl GpuNode {
    async fn new(gpus: u8) -> Self {
        let cluster = Cluster::acquire().await;
        let master = Master::start(&cluster, &[]).await;
        let host = Host::new(&cluster, "n0").await;
        let nvml = FakeNvml::install(&host.root, Machine::a100s(gpus));
        Self {
            cluster,
            master,
            host,
            nvml,
        }
    }

    /// A worker with the default plugins, which has to find the library under the host's root.
    fn command(&self) -> Command {
        let mut command = self.host.command(&self.master);
        command.env_remove("NODEMARK_PLUGINS");
        command
    }

    /// A worker with a folder of named configs: `default`, and `shared`, which has four replicas.
    fn with_named_configs(&self) -> Command {
        self.host.write("configs/default", "version: v1");
        self.host.write("configs/shared", &sharing(4));
        let mut command = self.command();
        command.env("NODEMARK_NVIDIA_CONFIG_DIR", self.host.root.join("configs"));
        command
    }

    async fn gpu_labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.cluster.labels("n0").await;
        labels.retain(|key, _| key.starts_with("nvidia.com/"));
        labels
    }

    async fn until_label(&self, key: &str, value: Option<&str>) {
        self.cluster.until_label("n0", key, value).await;
    }

    /// Each value that the label has had since this `resourceVersion` of the Node.
    async fn values_since(&self, version: &Value, key: &str) -> Vec<String> {
        let version = version.as_str().unwrap();
        let path = format!("/api/v1/nodes?watch=1&timeoutSeconds=1&resourceVersion={version}");
        let changes = self.cluster.kubectl(&["get", "--raw", &path]).await;
        let value = |line| {
            let change: Value = serde_json::from_str(line).unwrap();
            Some(
                change["object"]["metadata"]["labels"][key]
                    .as_str()?
                    .to_owned(),
            )
        };
        let mut values: Vec<_> = changes.lines().filter_map(value).collect();
        values.dedup();
        values
    }

    async fn choose(&self, name: Option<&str>) {
        let patch = json!({"metadata": {"labels": {CHOICE: name}}});
        self.cluster.patch_node("n0", patch).await;
    }

    async fn until_warned(&self, expected_text: &str) {
        until(&format!("the status has {expected_text:?}"), async || {
            self.master.status().await["warnings"]
                .to_string()
                .contains(expected_text)
        })
        .await;
    }

    /// Waits for `count` Events with this reason, and returns each as `TYPE MESSAGE`.
    async fn until_events(&self, reason: &str, count: usize) -> Vec<String> {
        let events = async || self.cluster.events(reason).await;
        until_equal(reason, &count, async || events().await.len()).await;
        let line = |event: &Value| {
            assert_eq!(event["involvedObject"]["name"], "n0");
            format!("{} {}", event["type"], event["message"]).replace('"', "")
        };
        events().await.iter().map(line).collect()
    }
}

fn sharing(replicas: u32) -> String {
    format!("sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {replicas}}}]}}}}")
}

#[tokio::test]
async fn gpu_labels_do_not_change_across_restarts_even_when_nvml_is_unavailable() {
    let mut node = GpuNode::new(2).await;
    let rule = "[{name: big, labels: {big: 'true'}, matchFeatures: [{feature: nvidia.gpu,
        matchExpressions: {memory: {op: Gt, value: ['40000']}}}]}]";
    node.cluster.put(&Object::rules("big", rule)).await;
    let mut worker = Process::start(&mut node.command());
    node.until_label(&feature("big"), Some("true")).await;
    let labels = node.gpu_labels().await;
    assert_eq!(labels["nvidia.com/gpu.product"], "NVIDIA-A100-SXM4-40GB");
    assert_eq!(labels["nvidia.com/gpu.count"], "2");

    // Wait until a newly generated timestamp would differ from the label.
    let stamp: i64 = labels[TIMESTAMP].parse().unwrap();
    let is_later = async || jiff::Timestamp::now().as_second() > stamp;
    until("the clock has moved", is_later).await;
    let audit = node.cluster.audit().await;
    worker.kill().await;
    run(node.command().arg("--oneshot")).await.ok();
    node.master.idle().await;
    (node.nvml).change(|it| it.failures.extend([("Init", Failure::NO_DRIVER)]));
    node.master.restart().await;
    let _worker = Process::start(&mut node.command());
    node.master.until_metric("unhealthy_devices", 2).await;
    node.master.idle().await;
    assert_eq!(audit.nodes().await, [""; 0]);

    // The saved inventory counts as known, so other labels still come and go.
    node.host.write_features("passing");
    node.until_label(&feature("passing"), Some("true")).await;
    node.host.write_features("");
    node.until_label(&feature("passing"), None).await;
    assert_eq!(node.gpu_labels().await, labels);
}

#[tokio::test]
async fn gfds_leftover_labels_stay_until_nvml_answers_and_are_then_ignored() {
    let mut node = GpuNode::new(1).await;
    let stale = "labels: {nvidia.com/gpu.count: '7', nvidia.com/mig-1g.5gb.count: '7'}";
    let object = Object::features("gpu-operator", "nvidia-features-for-n0", "n0", stale);
    node.cluster.put(&object).await;
    let file = format!("{}/gfd", Host::FEATURES_DIR);
    (node.host).write(
        &file,
        "nvidia.com/gpu.family=old\nnvidia.com/mig.strategy=mixed",
    );
    node.host
        .write_features("nvidia.com/gpu.workload.config=container");
    (node.nvml).change(|it| it.failures.extend([("Init", Failure::NO_DRIVER)]));
    let worker = Process::start(&mut node.command());
    worker.until_logged("the driver is not loaded").await;
    node.until_label("nvidia.com/gpu.family", Some("old")).await;
    assert_eq!(node.gpu_labels().await["nvidia.com/gpu.count"], "7");
    node.until_warned("nvidia.gpu is unknown").await;

    node.nvml.change(|it| it.failures.clear());
    node.until_label("nvidia.com/gpu.count", Some("1")).await;
    let labels = node.gpu_labels().await;
    assert_eq!(labels["nvidia.com/gpu.family"], "ampere");
    assert_eq!(labels["nvidia.com/gpu.workload.config"], "container");
    assert!(!labels.contains_key("nvidia.com/mig-1g.5gb.count"));
    assert!(!labels.contains_key("nvidia.com/mig.strategy"));
}

#[tokio::test]
async fn gpu_labels_wait_until_every_gpu_has_answered() {
    let mut node = GpuNode::new(2).await;
    let start = node.cluster.node("n0").await["metadata"]["resourceVersion"].take();
    (node.nvml).change(|it| it.gpus[1].failures.extend([("*", Failure::UNKNOWN)]));
    let worker = Process::start(&mut node.command());
    worker.until_logged("only 1 have ever answered").await;
    worker.until_logged(r#""healthy":1"#).await;
    node.until_warned("nvidia.gpu is unknown").await;
    node.nvml.change(|it| it.gpus[1].failures.clear());
    let count = "nvidia.com/gpu.count";
    node.until_label(count, Some("2")).await;
    assert_eq!(node.values_since(&start, count).await, ["2"]);
}

#[tokio::test]
async fn a_node_label_selects_a_config_and_the_worker_remembers_it() {
    let mut node = GpuNode::new(1).await;
    node.choose(Some("shared")).await;
    let start = node.cluster.node("n0").await["metadata"]["resourceVersion"].take();
    let mut worker = Process::start(&mut node.with_named_configs());
    node.until_label(REPLICAS, Some("4")).await;
    node.choose(None).await;
    node.until_label(REPLICAS, Some("1")).await;
    // The default config was never in force before the chosen one.
    assert_eq!(node.values_since(&start, REPLICAS).await, ["4", "1"]);
    node.choose(Some("shared")).await;
    node.until_label(REPLICAS, Some("4")).await;

    worker.kill().await;
    node.master.process.kill().await;
    let worker = Process::start(node.with_named_configs().arg("--http-listen=127.0.0.1:0"));
    let port = worker.port("--http-listen").await;
    let until_metric = async |line: &str| {
        until(line, async || {
            http_get(port, "/metrics").await.1.contains(line)
        })
        .await;
    };
    until_metric(r#"resource="nvidia.com/gpu",health="healthy"} 4"#).await;
    node.master.start_again().await;

    node.host.write("configs/shared", &sharing(6));
    node.until_label(REPLICAS, Some("6")).await;
    let labels = node.gpu_labels().await;
    node.host
        .write("configs/shared", "flags: {migStrategy: some}");
    node.until_warned("flags.migStrategy").await;
    until_metric("nvidia_config_error 1").await;
    assert_eq!(node.gpu_labels().await, labels);
    node.choose(Some("missing")).await;
    node.until_warned("missing").await;
    assert_eq!(node.gpu_labels().await[REPLICAS], "6");
    node.choose(Some("default")).await;
    node.until_label(REPLICAS, Some("1")).await;
    until_metric("nvidia_config_error 0").await;
}

#[tokio::test]
async fn a_first_oneshot_run_uses_the_config_that_the_node_selects() {
    let node = GpuNode::new(1).await;
    node.choose(Some("shared")).await;
    run(node.with_named_configs().arg("--oneshot")).await.ok();
    node.until_label(REPLICAS, Some("4")).await;
}

#[tokio::test]
async fn a_health_change_is_one_event_even_if_the_master_was_down() {
    let mut node = GpuNode::new(2).await;
    let _worker = Process::start(&mut node.command());
    node.until_label("nvidia.com/gpu.count", Some("2")).await;
    let (labels, uuid) = (node.gpu_labels().await, node.nvml.uuid(1));

    node.master.process.kill().await;
    node.nvml.xid(1, 48);
    node.master.start_again().await;
    let event = &node.until_events("DeviceUnhealthy", 1).await[0];
    assert!(
        event.starts_with("Warning Xid 48") && event.ends_with(&uuid),
        "{event}"
    );
    node.until_warned(&format!("{uuid} is out of service"))
        .await;
    node.master.restart().await;
    node.master.until_metric("unhealthy_devices", 1).await;

    let mut clear = nodemark(&["gpu", "clear", "--host-root"]);
    run(clear.arg(&node.host.root)).await.ok();
    let event = &node.until_events("DeviceHealthy", 1).await[0];
    assert!(
        event.starts_with("Normal") && event.ends_with(&uuid),
        "{event}"
    );
    node.master.until_metric("unhealthy_devices", 0).await;
    node.until_events("DeviceUnhealthy", 1).await;
    assert_eq!(node.gpu_labels().await, labels);
}

#[tokio::test]
async fn gpus_that_no_container_could_use_are_out_of_service_and_say_why() {
    let node = GpuNode::new(1).await;
    let mut command = node.with_named_configs();
    (node.host).write("configs/mps", &sharing(2).replace("timeSlicing", "mps"));
    (node.host).write(
        "configs/cdi",
        "flags: {plugin: {deviceListStrategy: cdi-cri}}",
    );
    node.host.write("var/run/cdi", "not a folder");
    let _worker = Process::start(&mut command);
    for (config, cause) in [("mps", "no MPS daemon"), ("cdi", "the CDI spec")] {
        node.choose(Some(config)).await;
        node.until_warned(cause).await;
        assert_eq!(node.master.metric("unhealthy_devices").await, 1);
    }
    node.choose(None).await;
    node.master.until_metric("unhealthy_devices", 0).await;
}

#[tokio::test]
async fn a_node_without_gpus_has_no_gpu_label_and_never_opens_nvml() {
    let node = GpuNode::new(0).await;
    let gpu = node.host.root.join(Host::PCI_DIR).join("0000:07:00.0");
    std::fs::remove_dir_all(gpu).unwrap();
    let _worker = Process::start(&mut node.command());
    let system = feature("system-os_release.ID");
    node.until_label(&system, Some("debian")).await;
    assert_eq!(node.gpu_labels().await, BTreeMap::new());
    assert_eq!(node.nvml.openers(), [0; 0]);
    assert_eq!(node.master.status().await["warnings"], json!([]));
}

#[tokio::test]
async fn the_offline_commands_see_gpus_and_a_bad_config_names_its_key() {
    let root = tempfile::tempdir().unwrap();
    let _nvml = FakeNvml::install(root.path(), Machine::a100s(2));
    let offline = async |arguments: &[&str], config: &str| {
        let file = root.path().join("nvidia.yaml");
        std::fs::write(&file, config).unwrap();
        let mut command = nodemark(arguments);
        command.arg("--host-root").arg(root.path());
        run(command.env("CONFIG_FILE", file)).await
    };
    let labels = offline(&["labels", "-ojson"], &sharing(3)).await.json();
    assert_eq!(
        labels["nvidia.com/gpu.product"],
        "NVIDIA-A100-SXM4-40GB-SHARED"
    );
    let features = offline(&["features", "-ojson"], "").await.json();
    let gpus = &features["instances"]["nvidia.gpu"]["elements"];
    assert_eq!(gpus[1]["attributes"]["family"], "ampere");
    let without = offline(&["labels", "--plugins=none"], "").await.ok();
    assert!(!without.contains("nvidia.com"), "{without}");

    let bad = "flags:\n  migStrategy: some";
    for command in [&["labels"][..], &["worker", "--node-name=n0"]] {
        let expected_text = ["nvidia.yaml:2", "flags.migStrategy"];
        offline(command, bad).await.fails(1, &expected_text);
    }
}
