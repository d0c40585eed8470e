//! Gives each test exclusive use of the lab: the single-node cluster that `scripts/lab` runs.
//!
//! A test's thread joins the lab's network namespace, and so does every process that it starts.
//! Files are shared through a folder that stands for the node's `/`.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::{BufRead, BufReader},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, symlink},
    },
    path::{Path, PathBuf},
    process::{Child, Stdio},
    sync::{Arc, LazyLock},
};

use kube::{Client, config::Kubeconfig};
use rustix::{
    fs::{CWD, FileType, Mode, makedev, mknodat},
    thread::{LinkNameSpaceType, move_into_link_name_space},
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    process::Command,
    sync::{Mutex, MutexGuard},
};

use crate::e2e::{ROOT, run, until};

pub const NODE: &str = "lab";
const PLUGINS_DIR: &str = "var/lib/kubelet/device-plugins";
/// The folders of the node from which a test's leftover files are removed before the next test.
const CLEANED_FOLDERS: [&str; 8] = [
    "",
    "dev",
    "home",
    "home/kubernetes",
    "var",
    "var/lib",
    "var/run",
    "var/run/cdi",
];

static SHARED: LazyLock<Arc<LabProcess>> = LazyLock::new(|| {
    let prepare = r#"for part in rbac crds; do kubectl apply -k "$0/deploy/$part"; done
        kubectl wait --for condition=Established crd --all"#;
    LabProcess::start(&[], prepare)
});
static LOCK: Mutex<()> = Mutex::const_new(());

/// A running `scripts/lab`. It stops and removes its folder when its standard input closes, which
/// happens when this is dropped or this process ends.
struct LabProcess {
    _script: Child,
    dir: PathBuf,
    pid: String,
    initial_files: BTreeSet<PathBuf>,
}

impl LabProcess {
    fn start(options: &[&str], prepare: &str) -> Arc<Self> {
        let command = format!(r#"({prepare}) >/dev/null; echo "$LAB" && exec cat >/dev/null"#);
        let mut script = std::process::Command::new(format!("{ROOT}/scripts/lab"))
            .args(options)
            .args(["sh", "-ec", &command, ROOT])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let line = BufReader::new(script.stdout.take().unwrap()).lines().next();
        let dir = PathBuf::from(line.expect("scripts/lab starts").unwrap());
        Arc::new(Self {
            _script: script,
            pid: fs::read_to_string(dir.join("pid")).unwrap().trim().into(),
            initial_files: files_in_cleaned_folders(&dir.join("root")),
            dir,
        })
    }

    fn kubeconfig(&self) -> PathBuf {
        self.dir.join("cluster/kubeconfig")
    }
}

fn files_in_cleaned_folders(root: &Path) -> BTreeSet<PathBuf> {
    (CLEANED_FOLDERS.iter())
        .flat_map(|folder| fs::read_dir(root.join(folder)).unwrap())
        .map(|entry| entry.unwrap().path())
        .collect()
}

/// A cluster with `deploy/rbac` and `deploy/crds` applied, and one node with no pods.
pub struct Lab {
    /// The node's `/`, for `--host-root`. The kubelet and containerd see the parts of it that
    /// `scripts/lab` lists.
    pub root: PathBuf,
    /// A folder for the test's own files. Its path is the same inside the lab.
    pub scratch: TempDir,
    admin: Client,
    process: Arc<LabProcess>,
    _guard: Option<MutexGuard<'static, ()>>,
}

impl Lab {
    fn enter(process: Arc<LabProcess>, guard: Option<MutexGuard<'static, ()>>) -> Self {
        let network = File::open(format!("/proc/{}/ns/net", process.pid)).unwrap();
        move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        Self {
            root: process.dir.join("root"),
            scratch: TempDir::new().unwrap(),
            admin: Client::try_from(Kubeconfig::read_from(process.kubeconfig()).unwrap()).unwrap(),
            process,
            _guard: guard,
        }
    }

    /// Starts a lab for this test alone, with `scripts/lab --full`. Nothing is applied to its
    /// cluster.
    pub fn full() -> Self {
        let options = ["--full", env!("CARGO_BIN_EXE_nodemark")];
        Self::enter(LabProcess::start(&options, ":"), None)
    }

    /// Waits for the shared lab, and clears what the last test left in it.
    pub async fn acquire() -> Self {
        let guard = LOCK.lock().await;
        let lab = Self::enter(SHARED.clone(), Some(guard));
        lab.kubectl(&["delete", "pods,nodefeaturerules", "--all"])
            .await;
        for left in files_in_cleaned_folders(&lab.root).difference(&SHARED.initial_files) {
            (fs::remove_file(left).or_else(|_| fs::remove_dir_all(left))).unwrap();
        }
        lab
    }

    /// The admin's kubeconfig for the shared lab.
    pub fn kubeconfig() -> PathBuf {
        SHARED.kubeconfig()
    }

    /// The path of a file that `scripts/cluster` writes.
    pub fn cluster_file(&self, name: &str) -> PathBuf {
        self.process.dir.join("cluster").join(name)
    }

    /// Writes a file in the scratch folder, and returns its path.
    pub fn file(&self, name: &str, content: &str) -> String {
        let path = self.scratch.path().join(name);
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    /// The real path of the node's `path`. This creates its parent folder.
    pub fn host_path(&self, path: &str) -> PathBuf {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, path: &str, content: &str) {
        fs::write(self.host_path(path), content).unwrap();
    }

    /// Creates a device node with the numbers of `/dev/zero`, so that a pod can read it.
    pub fn add_device(&self, path: &str) {
        let (kind, mode) = (FileType::CharacterDevice, Mode::from_raw_mode(0o666));
        mknodat(CWD, self.host_path(path), kind, mode, makedev(1, 5)).unwrap();
    }

    /// Attaches a disk, with a link in `/dev/disk/by-id` such as udev makes. Returns the link.
    pub fn add_disk(&self, name: &str, link: &str) -> PathBuf {
        self.add_device(&format!("dev/{name}"));
        let link = self.host_path(&format!("dev/disk/by-id/{link}"));
        symlink(format!("../../{name}"), &link).unwrap();
        link
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("kubectl");
        command
            .env("KUBECONFIG", self.process.kubeconfig())
            .env("KUBECACHEDIR", self.root.with_file_name("kubectl"));
        run(command.args(arguments)).await.ok()
    }

    pub async fn apply(&self, manifest: &str) {
        self.kubectl(&["apply", "-f", &self.file("manifest.yaml", manifest)])
            .await;
    }

    pub async fn get(&self, path: &str) -> Value {
        let request = http::Request::get(path).body(Vec::new()).unwrap();
        self.admin.request(request).await.unwrap()
    }

    pub async fn node(&self) -> Value {
        self.get(&format!("/api/v1/nodes/{NODE}")).await
    }

    /// How many of `resource` the Node's status gives under `field`; 0 if it does not name it.
    pub async fn count(&self, field: &str, resource: &str) -> u64 {
        let node = self.node().await;
        let count = node["status"][field][resource].as_str().unwrap_or("0");
        count.replace('k', "000").parse().unwrap()
    }

    pub async fn until_allocatable(&self, resource: &str, count: u64) {
        self.until_count("allocatable", resource, count).await;
    }

    pub async fn until_capacity(&self, resource: &str, count: u64) {
        self.until_count("capacity", resource, count).await;
    }

    async fn until_count(&self, field: &str, resource: &str, count: u64) {
        until(&format!("{field} of {resource} is {count}"), async || {
            self.count(field, resource).await == count
        })
        .await;
    }

    /// The workers' sockets in the kubelet's `device-plugins` folder.
    pub fn sockets(&self) -> BTreeSet<PathBuf> {
        (fs::read_dir(self.root.join(PLUGINS_DIR)).unwrap())
            .map(|entry| entry.unwrap())
            .filter(|entry| entry.file_name().to_string_lossy().starts_with("nodemark-"))
            .map(|entry| entry.path())
            .collect()
    }

    /// A command that has the lab's programs, such as containerd, on its `PATH`.
    pub fn command(&self, program: &str) -> Command {
        let variables = fs::read_to_string(format!("/proc/{}/environ", self.process.pid)).unwrap();
        let mut command = Command::new(program);
        command.env(
            "PATH",
            variables
                .split('\0')
                .find_map(|it| it.strip_prefix("PATH="))
                .unwrap(),
        );
        command
    }

    /// Kills the container that has this ID in its pod's status, unless it has ended already.
    pub async fn kill_container(&self, id: &str) {
        let mut kill = self.command("nsenter");
        kill.args(["--mount", "--target", &self.process.pid])
            .args([
                "ctr",
                "--namespace=k8s.io",
                "tasks",
                "kill",
                "--signal=KILL",
            ])
            .arg(id.trim_start_matches("containerd://"));
        let output = run(&mut kill).await;
        assert!(
            output.code == 0 || output.stderr.contains("not found"),
            "{output:?}"
        );
    }

    /// Kills the kubelet, and returns when the next one has made its socket for device plugins.
    pub async fn restart_kubelet(&self) {
        let socket = self.root.join(PLUGINS_DIR).join("kubelet.sock");
        let made = || Some(socket.metadata().ok()?).map(|it| (it.ctime(), it.ctime_nsec()));
        let before = made();
        let mut kill = Command::new("nsenter");
        kill.args(["--pid", "--target", &self.process.pid])
            .args(["sh", "-c", r#"kill -KILL "$(cat "$0")""#])
            .arg(self.process.dir.join("kubelet.pid"));
        run(&mut kill).await.ok();
        until("the kubelet is back", async || {
            made().is_some_and(|now| Some(now) != before)
        })
        .await;
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = fs::read_to_string(self.process.dir.join("kubelet.log")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let last = &lines[lines.len().saturating_sub(40)..];
            eprintln!("--- end of the kubelet's log\n{}", last.join("\n"));
        }
    }
}
