//! Running beside NVIDIA's programs: the NVML helper on its socket, and the shadow worker.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::{
        fs::{MetadataExt, PermissionsExt, symlink},
        net::UnixListener,
    },
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use crate::{
    fake_nvml::{Failure, FakeNvml, Machine},
    gpu_status::gpu,
    support::{Cluster, Host, Master, Output, Process, nodemark, run, until},
};

const SOCKET: &str = "run/nodemark/nvml.sock";
const DRIVER_READY: &str = "run/nvidia/validations/driver-ready";

/// A machine whose driver is in a container, and has been validated.
struct OperatorMachine {
    root: TempDir,
    driver: FakeNvml,
}

impl OperatorMachine {
    fn new() -> Self {
        let root = tempdir().unwrap();
        let unusable = FakeNvml::install(root.path(), Machine::a100s(2));
        fs::remove_file(unusable.library()).unwrap();
        let driver = FakeNvml::install(&root.path().join("run/nvidia/driver"), Machine::a100s(2));
        let node = Self { root, driver };
        fs::create_dir(node.path("run/nvidia/validations")).unwrap();
        node.validate("NVIDIA_DRIVER_ROOT=/run/nvidia/driver");
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn validate(&self, text: &str) {
        fs::write(self.path(DRIVER_READY), text).unwrap();
    }

    async fn helper(&self) -> Process {
        let mut command = nodemark(&["nvml-helper", "--gpu-operator", "--host-root"]);
        let helper = Process::start(command.arg(self.root.path()));
        helper.until_logged("listening").await;
        helper
    }

    async fn status(&self) -> Output {
        let arguments = ["status", "--gpu-operator", "-o", "json"];
        run(&mut gpu(self.root.path(), &arguments)).await
    }

    async fn connect(&self, first_bytes: &str) -> UnixStream {
        let mut stream = UnixStream::connect(self.path(SOCKET)).await.unwrap();
        stream.write_all(first_bytes.as_bytes()).await.unwrap();
        stream
    }

    async fn connect_with_hello(&self) -> UnixStream {
        self.connect("{\"hello\":{\"version\":1}}\n").await
    }

    async fn until_holders(&self, count: usize) {
        let holds = async || self.driver.holders().len() == count;
        until(&format!("{count} processes have NVML open"), holds).await;
    }
}

async fn read_to_end(mut stream: UnixStream) -> String {
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    reply
}

#[tokio::test]
async fn the_helper_serves_the_operators_driver_on_a_private_socket_and_releases_it() {
    let node = OperatorMachine::new();
    let absent = ["cannot reach `nodemark nvml-helper`", SOCKET];
    node.status().await.fails(1, &absent);
    let mut first = node.helper().await;
    let mode = |path| node.path(path).metadata().unwrap().permissions().mode();
    assert_eq!(mode(SOCKET) & 0o777, 0o660);
    assert_eq!(mode("run/nodemark") & 0o007, 0);
    assert_eq!(node.status().await.json()["devices"][1]["healthy"], true);
    node.until_holders(0).await;

    // During a rollout, the old helper may exit after the new one has started.
    let held = node.connect_with_hello().await;
    node.until_holders(1).await;
    let mut second = node.helper().await;
    first.terminate();
    assert_eq!(first.exit_code().await, Some(0));
    assert_eq!(node.driver.holders(), [0; 0]);
    assert!(read_to_end(held).await.contains("pod is ending"));

    let held = node.connect_with_hello().await;
    node.until_holders(1).await;
    fs::remove_file(node.path(DRIVER_READY)).unwrap();
    node.until_holders(0).await;
    assert!(read_to_end(held).await.contains("driver has changed"));
    let missing = ["has not written", DRIVER_READY];
    node.status().await.fails(1, &missing);

    node.validate("NVIDIA_DRIVER_ROOT=/run/nvidia/driver");
    until("NVML answers", async || node.status().await.code == 0).await;
    node.until_holders(0).await;
    let _held = node.connect_with_hello().await;
    node.until_holders(1).await;
    second.kill().await;
    node.until_holders(0).await;
}

#[tokio::test]
async fn hung_nvml_calls_block_only_their_own_helper_processes() {
    let mut node = OperatorMachine::new();
    let _helper = node.helper().await;
    (node.driver).change(|it| it.failures.extend([("Count", Failure::HangForever)]));
    let mut hung = Vec::new();
    for _ in 0..8 {
        hung.push(node.connect_with_hello().await);
    }
    node.until_holders(8).await;
    let refusal = ["runs 8 processes already"];
    node.status().await.fails(1, &refusal);

    drop(hung);
    node.until_holders(0).await;
    node.driver.change(|it| it.failures.clear());
    assert_eq!(node.status().await.json()["driverVersion"], "550.54.15");
}

#[tokio::test]
async fn the_helper_answers_a_newer_worker_in_version_1_and_rejects_other_protocols() {
    let node = OperatorMachine::new();
    let _helper = node.helper().await;
    let reply = read_to_end(node.connect("GET / HTTP/1.0\n").await).await;
    assert!(reply.contains("did not send a worker's hello"), "{reply}");
    assert_eq!(node.driver.openers(), [0; 0]);

    let newer_hello = "{\"hello\":{\"version\":7,\"wants\":[]}}\n{\"reset\":0}\n";
    let mut lines = BufReader::new(node.connect(newer_hello).await).lines();
    let mut next =
        async || serde_json::from_str::<Value>(&lines.next_line().await.unwrap().unwrap()).unwrap();
    assert_eq!(next().await, json!({"hello": {"version": 1}}));
    assert_eq!(next().await["opened"]["gpuCount"], 2);
}

#[tokio::test]
async fn a_helper_that_cannot_serve_says_why_and_destroys_nothing() {
    let node = OperatorMachine::new();
    let alone = run(&mut nodemark(&["nvml-helper"])).await;
    alone.fails(1, &["--nvml-socket"]);
    let file = node.path(DRIVER_READY);
    let taken = run(nodemark(&["nvml-helper", "--nvml-socket"]).arg(&file)).await;
    taken.fails(1, &["driver-ready", "other than a socket"]);
    assert!(file.is_file());

    node.validate("IS_HOST_DRIVER=true");
    let _helper = node.helper().await;
    let expected_text = ["no absolute path as NVIDIA_DRIVER_ROOT"];
    node.status().await.fails(1, &expected_text);
}

/// Every path below `folder`, except the worker's state, with its ctime.
fn snapshot(folder: &Path) -> BTreeMap<PathBuf, (i64, i64)> {
    let mut entries = BTreeMap::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let (path, metadata) = (entry.path(), entry.metadata().unwrap());
        // The fake library records in `fake-nvml.pids` who opens it.
        if path.ends_with("var/lib/nodemark") || path.ends_with("fake-nvml.pids") {
            continue;
        }
        if metadata.is_dir() {
            entries.extend(snapshot(&path));
        }
        entries.insert(path, (metadata.ctime(), metadata.ctime_nsec()));
    }
    entries
}

#[tokio::test]
async fn a_shadow_worker_reports_its_gpus_and_changes_nothing_on_the_host() {
    let cluster = Cluster::acquire().await;
    let master = Master::start(&cluster, &[]).await;
    let host = Host::new(&cluster, "n0").await;
    let _nvml = FakeNvml::install(&host.root, Machine::a100s(2));
    let config = "flags: {plugin: {deviceListStrategy: cdi-cri}}
sharing: {mps: {resources: [{name: gpu, replicas: 3}]}}";
    host.write("nvidia.yaml", config);
    for folder in [
        "var/lib/nodemark",
        "var/lib/kubelet/device-plugins",
        "dev/disk/by-id",
    ] {
        fs::create_dir_all(host.root.join(folder)).unwrap();
    }
    host.write("usr/lib64/fake-nvml.pids", "");
    symlink("../../vda", host.root.join("dev/disk/by-id/vol-ab12c")).unwrap();
    let plugins = host.root.join("var/lib/kubelet/device-plugins");
    drop(UnixListener::bind(plugins.join("nodemark-dead.sock")).unwrap());
    let command = || {
        let mut command = host.command(&master);
        command
            .env("NODEMARK_PLUGINS", "nvidia,volumes")
            .env("CONFIG_FILE", host.root.join("nvidia.yaml"));
        command
    };

    let before = snapshot(&host.root);
    let mut shadow = Process::start(command().arg("--shadow"));
    (cluster.until_label("n0", "nvidia.com/gpu.replicas", Some("3"))).await;
    // The shadow already logs what would go wrong after the switch.
    shadow.until_logged("the driver has no libcuda").await;
    master.idle().await;
    assert_eq!(master.metric("unhealthy_devices").await, 0);
    shadow.terminate();
    assert_eq!(shadow.exit_code().await, Some(0));
    assert_eq!(snapshot(&host.root), before);

    let _worker = Process::start(&mut command());
    until(
        "a normal worker writes its CDI specs and sockets",
        async || {
            host.root.join("var/run/cdi").exists() && fs::read_dir(&plugins).unwrap().count() >= 2
        },
    )
    .await;
}
