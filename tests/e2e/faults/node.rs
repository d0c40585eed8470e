//! One Node name, the machine that has it now, and that machine's worker.

use std::{
    cell::{Cell, RefCell},
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use serde_json::{Value, json};

use super::{
    daemon::{Daemon, nodemark},
    oracle::{self, Machine},
    world::Lock,
};
use crate::support::Host;

const CONFIG: &str = "worker.yaml";
const USB_BUS: &str = "sys/bus/usb/devices";

/// What all workers share.
pub struct Fleet {
    pub seed: u64,
    /// The address of the masters' Service.
    pub service: String,
    pub ca_file: String,
    pub logs: PathBuf,
    pub binary: PathBuf,
}

pub struct Node {
    pub name: String,
    pub token: String,
    /// Held by a fault that acts on this node.
    pub busy: Lock,
    pub generation: Cell<u32>,
    pub host: RefCell<Rc<RunningHost>>,
}

impl Node {
    /// The machine that has this name now.
    pub fn host(&self) -> Rc<RunningHost> {
        self.host.borrow().clone()
    }
}

/// A machine's files, before its worker starts.
pub struct PreparedHost {
    files: Host,
    number: usize,
    boot_id: String,
}

impl PreparedHost {
    /// `files` has the hardware of [`Host::new`]. The machine begins at `generation`.
    pub fn new(files: Host, fleet: &Fleet, number: usize, generation: u32) -> Self {
        let boot_id = oracle::boot_id(number, generation);
        files.write("proc/sys/kernel/random/boot_id", &format!("{boot_id}\n"));
        files.write_features(&Machine::at(fleet.seed, number, generation).feature_file());
        files.write(CONFIG, oracle::WORKER_CONFIG);
        if oracle::has_unknown_source(number) {
            // A file in place of the folder cannot be listed, not even by root.
            files.write(USB_BUS, "");
        }
        Self {
            files,
            number,
            boot_id,
        }
    }

    /// The Node as this machine's kubelet registers it.
    pub fn node_object(&self) -> Value {
        let name = &self.files.name;
        json!({
            "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}},
            "status": {"nodeInfo": {"bootID": self.boot_id}},
        })
    }

    pub fn start(self, fleet: &Fleet) -> RunningHost {
        let files = &self.files;
        let mut command = nodemark(
            &fleet.binary,
            &["worker", "--plugins=none", "--node-name", &files.name],
        );
        command.args(["--master", &fleet.service, "--ca-file", &fleet.ca_file]);
        command.args(["--token-file", &files.token_file]);
        command.arg("--config").arg(files.root.join(CONFIG));
        command.arg("--host-root").arg(&files.root);
        command.env("TOKIO_WORKER_THREADS", "2");
        RunningHost {
            worker: Daemon::start(command, fleet.logs.join(format!("{}.log", self.boot_id))),
            node_object: self.node_object(),
            seed: fleet.seed,
            number: self.number,
            files: self.files,
        }
    }
}

pub struct RunningHost {
    pub files: Host,
    pub worker: Daemon,
    /// The Node as this machine's kubelet registers it.
    pub node_object: Value,
    seed: u64,
    number: usize,
}

impl RunningHost {
    pub fn set_generation(&self, generation: u32) {
        let machine = Machine::at(self.seed, self.number, generation);
        let file = Path::new(Host::FEATURES_DIR).join("test");
        self.replace_file(&file, &machine.feature_file());
    }

    pub fn set_config(&self, text: &str) {
        self.replace_file(Path::new(CONFIG), text);
    }

    pub fn has_reported(&self) -> bool {
        self.worker.logged("reported master=") > 0
    }

    fn replace_file(&self, path: &Path, text: &str) {
        let root = &self.files.root;
        self.files.write("draft", text);
        fs::rename(root.join("draft"), root.join(path)).unwrap();
    }
}
