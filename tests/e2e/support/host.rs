//! A folder that stands in for a machine, and the worker that runs on it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use super::{
    Cluster, Master, Output, Process,
    process::{BINARY, nodemark_at},
    run,
};

/// A fake machine. `root` is the worker's `--host-root`.
pub struct Host {
    pub name: String,
    pub root: PathBuf,
    pub token_file: String,
}

impl Host {
    pub const FEATURES_DIR: &str = "etc/kubernetes/node-feature-discovery/features.d";
    pub const PCI_DIR: &str = "sys/bus/pci/devices";

    /// Creates a machine with one NVIDIA GPU, its Node, and a token for its worker.
    pub async fn new(cluster: &Cluster, name: &str) -> Self {
        cluster.add_node(name).await;
        let token_file = cluster.file(&format!("{name}.token"), &cluster.worker_token(name).await);
        let host = Self {
            name: name.into(),
            root: cluster.scratch.path().join(name),
            token_file,
        };
        host.write("etc/os-release", "ID=debian\nVERSION_ID=\"12\"\n");
        host.write("proc/sys/kernel/osrelease", "6.1.0-18-amd64\n");
        let gpu = [
            ("class", "0x030200"),
            ("vendor", "0x10de"),
            ("device", "0x20b0"),
            ("subsystem_vendor", "0x10de"),
            ("subsystem_device", "0x134f"),
        ];
        for (file, value) in gpu {
            host.write(&format!("{}/0000:07:00.0/{file}", Self::PCI_DIR), value);
        }
        fs::create_dir_all(host.root.join(Self::FEATURES_DIR)).unwrap();
        host
    }

    pub fn write(&self, path: &str, content: &str) {
        let path = self.root.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Replaces the content of `features.d/test`, the machine's one feature file.
    pub fn write_features(&self, lines: &str) {
        self.write(&format!("{}/test", Self::FEATURES_DIR), lines);
    }

    /// Replaces a folder with a file, so that even root cannot list it.
    pub fn break_folder(&self, path: &str) {
        fs::remove_dir_all(self.root.join(path)).unwrap();
        fs::write(self.root.join(path), "").unwrap();
    }

    /// The command for a worker on this machine that reports to `master`.
    pub fn command(&self, master: &Master) -> Command {
        self.command_of(BINARY.as_ref(), master)
    }

    /// Like [`Self::command`], but runs another build of nodemark.
    pub fn command_of(&self, binary: &Path, master: &Master) -> Command {
        let mut command = nodemark_at(binary, &["worker", "--log-format=json", "--host-root"]);
        command
            .arg(&self.root)
            .env("NODE_NAME", &self.name)
            .env("NODEMARK_MASTER", &master.address);
        command
            // The GPU has no driver, so its labels would be unknown.
            .env("NODEMARK_PLUGINS", "none")
            .env("NODEMARK_TOKEN_FILE", &self.token_file)
            .env("NODEMARK_CA_FILE", &master.ca_file);
        command
    }

    /// Starts a worker, and returns once its first report is accepted.
    pub async fn worker(&self, master: &Master) -> Process {
        let worker = Process::start(&mut self.command(master));
        worker.until_logged("\"reported\"").await;
        worker
    }

    /// Runs a one-shot worker that reports only these lines of a feature file.
    pub async fn report_only(&self, master: &Master, lines: &str) {
        self.write_features(lines);
        let sources = "core: {featureSources: [local], labelSources: [local]}";
        self.write("local.yaml", sources);
        let mut command = self.command(master);
        command.args(["--oneshot", "--config"]);
        run(command.arg(self.root.join("local.yaml"))).await.ok();
    }

    pub async fn oneshot(&self, master: &Master) -> Output {
        run(self.command(master).arg("--oneshot")).await
    }
}
