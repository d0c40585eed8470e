//! The files that a worker reloads. No bad edit, restart or reboot removes a label.

mod extra_custom_dir;
mod folders;
mod nvidia_config;
mod worker_config;

use std::fs;

use tokio::process::Command;

use crate::support::{Cluster, Host, Master, Process, http_get, until};

/// A master, and node `n0`.
struct Fixture {
    master: Master,
    host: Host,
    cluster: Cluster,
}

impl Fixture {
    async fn new() -> Self {
        let cluster = Cluster::acquire().await;
        Self {
            master: Master::start(&cluster, &[]).await,
            host: Host::new(&cluster, "n0").await,
            cluster,
        }
    }

    fn command(&self) -> Command {
        let mut command = self.host.command(&self.master);
        command.arg("--http-listen=127.0.0.1:0");
        command
    }

    fn remove(&self, path: &str) {
        fs::remove_file(self.host.root.join(path)).unwrap();
    }

    async fn until_label(&self, key: &str, value: Option<&str>) {
        self.cluster.until_label("n0", key, value).await;
    }

    /// The label's value, once the master's queue is empty.
    async fn label(&self, key: &str) -> Option<String> {
        self.master.idle().await;
        self.cluster.labels("n0").await.remove(key)
    }

    async fn warnings(&self) -> String {
        self.master.status().await["warnings"].to_string()
    }

    async fn until_warned(&self, expected_text: &str) {
        let what = format!("the status says {expected_text:?}");
        until(&what, async || {
            self.warnings().await.contains(expected_text)
        })
        .await;
    }
}

/// Starts a worker, and returns once its first report is accepted.
async fn start(command: &mut Command) -> Process {
    let worker = Process::start(command);
    worker.until_logged("\"reported\"").await;
    worker
}

/// Waits for a line of the worker's metrics that ends in `end`.
async fn until_metric(worker: &Process, end: &str) {
    let (port, end) = (worker.port("--http-listen").await, format!("{end}\n"));
    until(&end, async || {
        http_get(port, "/metrics").await.1.contains(&end)
    })
    .await;
}
