//! `nodemark mps`, with a fake NVML and stand-ins for NVIDIA's programs. It needs no cluster.

use std::{
    env,
    fs::{self, File},
    path::PathBuf,
};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{
    fake_nvml::{Failure, FakeNvml, Machine},
    support::{Process, ROOT, nodemark, run, until},
};

const HALVES: &str = "sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}";
/// Shell commands that imitate the pod's mounts: the MPS root as `Bidirectional`, and its `shm` as
/// `HostToContainer`.
const POD_MOUNTS: &str = r#"mount --bind "$MPS" "$MPS"; mount --make-shared "$MPS"
    mount --bind "$MPS/shm" /dev/shm; mount --make-slave /dev/shm"#;

struct MpsMachine {
    root: TempDir,
    nvml: FakeNvml,
}

impl MpsMachine {
    fn new(config: &str) -> Self {
        let root = TempDir::new().unwrap();
        let nvml = FakeNvml::install(root.path(), Machine::a100s(2));
        let node = Self { root, nvml };
        node.write("configs/default", config);
        node.write("calls", "");
        fs::create_dir_all(node.path("run/nvidia/mps/shm")).unwrap();
        node
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.path().join(path)
    }

    fn resource_path(&self, resource: &str, path: &str) -> PathBuf {
        self.path(&format!("run/nvidia/mps/nvidia.com/{resource}/{path}"))
    }

    fn write(&self, path: &str, content: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path("draft"), content).unwrap();
        fs::rename(self.path("draft"), self.path(path)).unwrap();
    }

    fn in_pod(&self, mut command: Command) -> Command {
        let path = format!("{ROOT}/tests/fake_mps:{}", env::var("PATH").unwrap());
        command
            .env_clear()
            .env("PATH", path)
            .env("CALLS", self.path("calls"))
            .env("MPS", self.path("run/nvidia/mps"))
            .env("NODE_NAME", "n0")
            .env("NODEMARK_HOST_ROOT", self.root.path())
            .env("NODEMARK_NVML_LIBRARY", self.nvml.library())
            .env("NODEMARK_NVIDIA_CONFIG_DIR", self.path("configs"))
            .kill_on_drop(true);
        command
    }

    /// Starts `nodemark mps` in a mount namespace of its own, after the shell commands `mounts`.
    fn start(&self, mounts: &str) -> Process {
        let mut command = Command::new("unshare");
        command.args((!geteuid().is_root()).then_some("--map-root-user"));
        command.args(["--mount", "--propagation=private", "sh", "-ec"]);
        command.args([
            &format!("{mounts}; exec \"$0\" mps"),
            env!("CARGO_BIN_EXE_nodemark"),
        ]);
        Process::start(&mut self.in_pod(command))
    }

    /// Whether a daemon serves `resource`, judged by the lock on `.serving` as the worker does.
    fn is_serving(&self, resource: &str) -> bool {
        File::open(self.resource_path(resource, ".serving"))
            .is_ok_and(|mark| mark.try_lock_shared().is_err())
    }

    async fn until_serving(&self, resource: &str) {
        until(&format!("{resource} is served"), async || {
            self.is_serving(resource)
        })
        .await;
    }

    /// The PID of the resource's `control` daemon or its `server`.
    fn pid(&self, resource: &str, process: &str) -> Option<i32> {
        let pid = fs::read_to_string(self.resource_path(resource, &format!("pipe/{process}.pid")));
        pid.ok()?.trim().parse().ok()
    }

    async fn until_replaced(&self, resource: &str, old: i32) {
        let is_new = async || self.pid(resource, "control").is_some_and(|pid| pid != old);
        until("there is a new daemon", is_new).await;
        self.until_serving(resource).await;
    }

    /// The commands that NVIDIA's programs have received since the last call, with UUIDs replaced
    /// by `GPU0` and `GPU1`.
    fn calls(&self) -> Vec<String> {
        let mut calls = fs::read_to_string(self.path("calls")).unwrap();
        self.write("calls", "");
        for gpu in 0..2 {
            calls = calls.replace(&self.nvml.uuid(gpu), &format!("GPU{gpu}"));
        }
        let mut calls: Vec<_> = calls.lines().map(String::from).collect();
        // Compute modes are set concurrently, so sort those calls.
        let is_mode = |call: &String| call.starts_with("nvidia-smi");
        (calls.chunk_by_mut(|one, next| is_mode(one) && is_mode(next) && one[18..] == next[18..]))
            .for_each(<[_]>::sort);
        calls
    }
}

async fn until_ended(pid: i32) {
    let has_ended = async || fs::read_link(format!("/proc/{pid}/exe")).is_err();
    until("the process has ended", has_ended).await;
}

async fn stop(mut mps: Process) {
    mps.terminate();
    assert_eq!(mps.exit_code().await, Some(0));
}

#[tokio::test]
async fn mps_limits_each_client_and_restores_the_compute_mode_on_exit() {
    let node = MpsMachine::new(HALVES);
    let mps = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    assert_eq!(
        node.calls(),
        [
            "nvidia-smi -i GPU0 -c EXCLUSIVE_PROCESS",
            "nvidia-smi -i GPU1 -c EXCLUSIVE_PROCESS",
            "gpu: start GPU0,GPU1",
            "gpu: set_default_device_pinned_mem_limit 0 20480M",
            "gpu: set_default_device_pinned_mem_limit 1 20480M",
            "gpu: set_default_active_thread_percentage 50",
        ]
    );
    let daemon = node.pid("gpu", "control").unwrap();
    let mounts = fs::read_to_string(format!("/proc/{daemon}/mounts")).unwrap();
    assert!(mounts.contains("/run/nvidia/mps/shm tmpfs rw,nosuid,nodev,noexec"));
    mps.until_logged("Starting control daemon").await;
    assert!(!mps.log().contains("NEW UI"));

    stop(mps).await;
    assert_eq!(
        node.calls(),
        [
            "gpu: quit -t 10",
            "nvidia-smi -i GPU0 -c DEFAULT",
            "nvidia-smi -i GPU1 -c DEFAULT"
        ]
    );
    assert!(!node.is_serving("gpu"));
    until_ended(daemon).await;
}

#[tokio::test]
async fn a_daemon_that_dies_or_hangs_is_replaced_under_the_same_mounts() {
    let node = MpsMachine::new(HALVES);
    let mps = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    let first = node.calls();
    let pids = || ["control", "server"].map(|process| node.pid("gpu", process).unwrap());
    let shared = |daemon| PathBuf::from(format!("/proc/{daemon}/root/dev/shm/segment"));
    let pipes = File::open(node.resource_path("gpu", "pipe")).unwrap();

    let [daemon, server] = pids();
    fs::write(shared(daemon), "").unwrap();
    kill_process(Pid::from_raw(daemon).unwrap(), Signal::KILL).unwrap();
    node.until_replaced("gpu", daemon).await;
    until_ended(server).await;
    assert_eq!(node.calls(), first);

    let [daemon, server] = pids();
    fs::write(node.resource_path("gpu", "pipe/hang"), "").unwrap();
    mps.until_logged("gave no answer").await;
    node.until_replaced("gpu", daemon).await;
    until_ended(server).await;
    assert!(shared(pids()[0]).exists());
    assert!(rustix::fs::statat(pipes, "control.pid", rustix::fs::AtFlags::empty()).is_ok());
    stop(mps).await;
}

#[tokio::test]
async fn a_config_change_restarts_only_the_affected_daemon() {
    let config = |replicas| {
        format!(
            "sharing: {{mps: {{resources: [{{name: gpu, rename: a, devices: [0], replicas: 2}}, \
             {{name: gpu, rename: b, devices: [1], replicas: {replicas}}}]}}}}"
        )
    };
    let mut node = MpsMachine::new("version: v1");
    node.write("configs/shared", &config(2));
    let mps = node.start(POD_MOUNTS);
    mps.until_logged("idle").await;
    assert_eq!((node.calls(), node.nvml.openers()), (vec![], vec![]));

    let choose = |node: &MpsMachine, name| {
        let choice = format!(r#"{{"version":1,"saved":{{"config":"{name}"}}}}"#);
        node.write("var/lib/nodemark/n0/nvidia/choice.json", &choice);
    };
    choose(&node, "shared");
    node.until_serving("a").await;
    node.until_serving("b").await;
    node.calls();

    // Neither a bad config nor a failure of NVML restarts a daemon.
    node.nvml
        .change(|machine| machine.failures = [("*", Failure::UNKNOWN)].into());
    let old = node.pid("b", "control").unwrap();
    node.write("configs/shared", &config(1));
    mps.until_logged("replicas").await;
    node.write("configs/shared", &config(4));
    node.until_replaced("b", old).await;
    assert_eq!(
        node.calls(),
        [
            "b: quit -t 10",
            "nvidia-smi -i GPU1 -c DEFAULT",
            "nvidia-smi -i GPU1 -c EXCLUSIVE_PROCESS",
            "b: start GPU1",
            "b: set_default_device_pinned_mem_limit 0 10240M",
            "b: set_default_active_thread_percentage 25",
        ]
    );

    choose(&node, "");
    until("neither is served", async || {
        !node.is_serving("a") && !node.is_serving("b")
    })
    .await;
    stop(mps).await;
    assert_eq!(
        node.calls()
            .iter()
            .filter(|call| call.ends_with("DEFAULT"))
            .count(),
        2
    );
}

#[tokio::test]
async fn a_start_with_a_bad_config_uses_the_one_that_the_worker_saved() {
    let node = MpsMachine::new("sharing: [");
    let saved = serde_json::json!({"path": node.path("configs/default"), "text": HALVES});
    let stored = format!(r#"{{"version":1,"saved":{saved}}}"#);
    node.write("var/lib/nodemark/n0/config/nvidia.json", &stored);
    let mps = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    mps.until_logged("keeping the last good config").await;
    node.write("configs/default", "{}");
    until("it is not served", async || !node.is_serving("gpu")).await;
    stop(mps).await;
}

#[tokio::test]
async fn a_lost_gpu_does_not_restart_the_daemon_that_it_shares_with_others() {
    let mut node = MpsMachine::new("");
    node.nvml.change(|machine| *machine = Machine::a100s(3));
    // Resource `b` is only a marker: its restart shows that the next scan of the GPUs has been
    // acted on.
    let config = |replicas| {
        format!(
            "sharing: {{mps: {{resources: [{{name: gpu, rename: b, devices: 1, replicas: {replicas}}}, \
             {{name: gpu, replicas: 2}}]}}}}"
        )
    };
    node.write("configs/default", &config(2));
    let mps = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    node.until_serving("b").await;
    let [pair, other] = ["gpu", "b"].map(|resource| node.pid(resource, "control").unwrap());

    node.nvml.lose(2);
    node.write("configs/default", &config(4));
    node.until_replaced("b", other).await;
    assert!(node.is_serving("gpu"));
    assert_eq!(node.pid("gpu", "control"), Some(pair));
    stop(mps).await;
}

#[tokio::test]
async fn a_lost_gpu_moves_no_other_gpu_to_another_resource() {
    let mut node = MpsMachine::new("");
    node.nvml.change(|machine| *machine = Machine::a100s(3));
    let config = |replicas| {
        format!(
            "sharing: {{mps: {{resources: [{{name: gpu, rename: b, devices: 2, replicas: 2}}, \
             {{name: gpu, replicas: {replicas}}}]}}}}"
        )
    };
    node.write("configs/default", &config(2));
    let mps = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    node.until_serving("b").await;
    let [last, pair] = ["gpu", "b"].map(|resource| node.pid(resource, "control").unwrap());

    node.nvml.lose(0);
    node.write("configs/default", &config(4));
    node.until_replaced("gpu", last).await;
    assert_eq!(node.pid("b", "control"), Some(pair));
    stop(mps).await;
}

#[tokio::test]
async fn mps_waits_for_a_late_driver_and_says_what_it_lacks() {
    let mut node = MpsMachine::new(HALVES);
    node.nvml
        .change(|machine| machine.failures = [("Init", Failure::NO_DRIVER)].into());
    node.write("calls.refuse", "");
    let mps = node.start(POD_MOUNTS);
    mps.until_logged("waiting for NVML").await;
    node.nvml.change(|machine| machine.failures.clear());
    mps.until_logged("Insufficient Permissions").await;
    assert!(!node.is_serving("gpu"));
    fs::remove_file(node.path("calls.refuse")).unwrap();
    node.until_serving("gpu").await;
    stop(mps).await;
}

#[tokio::test]
async fn a_pod_that_cannot_serve_leaves_the_gpus_and_other_daemons_alone() {
    let node = MpsMachine::new(HALVES);
    let refused = async |mounts: &str, expected_text| {
        let mps = node.start(mounts);
        mps.until_logged(expected_text).await;
        stop(mps).await;
        assert_eq!(node.calls(), [""; 0]);
    };
    refused("true", "/dev/shm is not").await;
    refused(
        &format!("{POD_MOUNTS}; PATH=/nowhere"),
        "cannot run nvidia-cuda-mps-control",
    )
    .await;

    let mut first = node.start(POD_MOUNTS);
    node.until_serving("gpu").await;
    node.calls();
    refused(POD_MOUNTS, "another MPS daemon").await;
    assert!(node.is_serving("gpu"));

    // The orphaned daemon now looks like another program's, such as NVIDIA's own.
    first.kill().await;
    until("it is not served", async || !node.is_serving("gpu")).await;
    refused(POD_MOUNTS, "another MPS daemon").await;
    let server = node.pid("gpu", "server").and_then(Pid::from_raw);
    kill_process(server.unwrap(), Signal::TERM).unwrap();
}

#[tokio::test]
async fn a_bad_config_at_the_start_names_its_key() {
    let node = MpsMachine::new(&HALVES.replace('2', "many"));
    run(&mut node.in_pod(nodemark(&["mps"])))
        .await
        .fails(1, &["replicas"]);
}
