//! A master and workers for the lab's node.

use tokio::process::Command;

use super::{Lab, NODE};
use crate::e2e::{Process, nodemark};

/// The lab has its own network namespace, so this port is free unless a test runs a master.
const MASTER: &str = "127.0.0.1:8443";

pub struct Master {
    _process: Process,
    ca_file: String,
    token_file: String,
}

impl Lab {
    /// Starts a master with only the permissions in `deploy/rbac`, and returns when it listens.
    pub async fn master(&self, flags: &[&str]) -> Master {
        let admin = std::fs::read_to_string(Self::kubeconfig()).unwrap();
        let token = self.token(&["nodemark-master"]).await;
        let own = admin.replace("token: admin", &format!("token: {token}"));
        assert_ne!(own, admin);
        let process = Process::start(
            nodemark(&["master", "--log-format=json", "--listen", MASTER])
                .args(["--http-listen=127.0.0.1:0", "--kubeconfig"])
                .arg(self.file("master.kubeconfig", &own))
                .args(flags),
        );
        process.port("--listen").await;
        let ca = self
            .get("/api/v1/namespaces/nodemark/configmaps/nodemark-ca")
            .await;
        let token = self
            .token(&[
                "nodemark-worker",
                "--audience=nodemark",
                "--bound-object-kind=Node",
                "--bound-object-name",
                NODE,
            ])
            .await;
        Master {
            _process: process,
            ca_file: self.file("ca.crt", ca["data"]["ca.crt"].as_str().unwrap()),
            token_file: self.file("worker.token", &token),
        }
    }

    async fn token(&self, arguments: &[&str]) -> String {
        let create = ["create", "token", "--namespace=nodemark"];
        self.kubectl(&[&create, arguments].concat()).await
    }

    /// A worker whose master is down.
    pub fn worker(&self) -> Command {
        let mut command = nodemark(&["worker", "--log-format=json", "--master", MASTER]);
        command
            .args(["--node-name", NODE, "--host-root"])
            .arg(&self.root)
            .env("NODEMARK_TOKEN_FILE", self.scratch.path().join("no-token"))
            .env("NODEMARK_CA_FILE", self.scratch.path().join("no-ca"));
        command
    }

    /// A worker that reports to `master`, with a token bound to the node.
    pub fn worker_of(&self, master: &Master) -> Command {
        // The master refuses a worker whose boot ID is not the kubelet's, as the fake NVML's is.
        let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
        self.write("proc/sys/kernel/random/boot_id", &boot_id);
        let mut command = self.worker();
        command
            .env("NODEMARK_TOKEN_FILE", &master.token_file)
            .env("NODEMARK_CA_FILE", &master.ca_file);
        command
    }
}
