//! A running master.

use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
};

use super::{
    Cluster, Output, Process, nodemark,
    process::{BINARY, nodemark_at},
    run, until,
};

pub const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/nodemark/leases/nodemark-master";

pub const STATE: &str = "/api/v1/namespaces/nodemark/configmaps/nodemark-state";

/// A `nodemark master` process, and what is needed to reach it.
pub struct Master {
    pub process: Process,
    pub address: String,
    pub http_port: u16,
    pub ca_file: String,
    /// The binary that [`Self::start_again`] runs.
    pub binary: std::path::PathBuf,
    arguments: Vec<String>,
    admin_kubeconfig: std::path::PathBuf,
}

impl Master {
    /// Starts a master, and returns when it is ready.
    pub async fn start(cluster: &Cluster, flags: &[&str]) -> Self {
        let master = Self::launch(
            cluster,
            &cluster.kubeconfig_of("nodemark-master").await,
            flags,
        )
        .await;
        master.until_ready().await;
        master
    }

    /// Starts a master, and returns when it listens. If no master is running, this deletes any
    /// Lease that is left over, so that the new master leads at once.
    pub async fn launch(cluster: &Cluster, kubeconfig: &str, flags: &[&str]) -> Self {
        let (_, lease) = cluster.request("GET", LEASE, &Value::Null).await;
        if let Some(holder) = lease["metadata"]["annotations"]["nodemark.io/address"].as_str()
            && TcpStream::connect(holder).await.is_err()
        {
            cluster.request("DELETE", LEASE, &Value::Null).await;
        }
        let fixed = [
            "master",
            "--log-format=json",
            "--http-listen=127.0.0.1:0",
            "--kubeconfig",
            kubeconfig,
        ];
        let arguments: Vec<String> = fixed.iter().chain(flags).map(|&it| it.into()).collect();
        // Each master gets its own loopback address, so that no other test can take its port while
        // it restarts.
        let host = format!(
            "127.{}.{}.{}",
            fastrand::u8(1..),
            fastrand::u8(..),
            fastrand::u8(1..255)
        );
        let process = Process::start(
            nodemark(&[])
                .args(&arguments)
                .args(["--listen", &format!("{host}:0")]),
        );
        let address = format!("{host}:{}", process.port("--listen").await);
        let ca = cluster
            .get("/api/v1/namespaces/nodemark/configmaps/nodemark-ca")
            .await;
        Self {
            http_port: process.port("--http-listen").await,
            ca_file: cluster.file("ca.crt", ca["data"]["ca.crt"].as_str().unwrap()),
            admin_kubeconfig: cluster.kubeconfig(),
            binary: BINARY.into(),
            process,
            address,
            arguments,
        }
    }

    /// Starts the master again at the same address, after its process has ended.
    pub async fn start_again(&mut self) {
        self.process = Process::start(
            nodemark_at(&self.binary, &[])
                .args(&self.arguments)
                .args(["--listen", &self.address]),
        );
        self.http_port = self.process.port("--http-listen").await;
        self.until_ready().await;
    }

    /// Kills the master with SIGKILL, and starts it again.
    pub async fn restart(&mut self) {
        self.process.kill().await;
        self.start_again().await;
    }

    pub async fn until_ready(&self) {
        until("the master is ready", async || {
            self.http("/readyz").await.0 == 200
        })
        .await;
    }

    pub fn admin_command(&self, arguments: &[&str]) -> Command {
        let mut command = nodemark(&["admin", "--master", &self.address]);
        command
            .args(arguments)
            .env("KUBECONFIG", &self.admin_kubeconfig);
        command
    }

    pub async fn admin(&self, arguments: &[&str]) -> Output {
        run(&mut self.admin_command(arguments)).await
    }

    pub async fn status(&self) -> Value {
        self.admin(&["status", "-o", "json"]).await.json()
    }

    /// Waits until the master's queue is empty, and returns its status.
    pub async fn idle(&self) -> Value {
        self.admin(&["status", "--wait", "-o", "json"]).await.json()
    }

    pub async fn node(&self, name: &str) -> Value {
        self.admin(&["node", name, "-o", "json"]).await.json()
    }

    /// The names that `admin nodes` lists with these flags.
    pub async fn names(&self, flags: &[&str]) -> Vec<String> {
        let arguments = [&["nodes", "-o", "json"], flags].concat();
        let list = self.admin(&arguments).await.json();
        let nodes = list["nodes"].as_array().unwrap().iter();
        nodes
            .map(|node| node["name"].as_str().unwrap().into())
            .collect()
    }

    /// Waits until `nodemark admin` with these arguments prints `expected_text`.
    pub async fn until_prints(&self, arguments: &[&str], expected_text: &str) {
        let is_printed = async || self.admin(arguments).await.stdout.contains(expected_text);
        until(
            &format!("admin {arguments:?} says {expected_text}"),
            is_printed,
        )
        .await;
    }

    pub async fn http(&self, path: &str) -> (u16, String) {
        http_get(self.http_port, path).await
    }

    /// The value of `nodemark_master_SERIES`, or 0 if there is no such series.
    pub async fn metric(&self, series: &str) -> u64 {
        let (prefix, text) = (
            format!("nodemark_master_{series} "),
            self.http("/metrics").await.1,
        );
        text.lines()
            .find_map(|line| line.strip_prefix(&prefix))
            .map_or(0, |value| value.parse().unwrap())
    }

    pub async fn until_metric(&self, series: &str, value: u64) {
        until(&format!("{series} is {value}"), async || {
            self.metric(series).await == value
        })
        .await;
    }

    /// Waits until this master has accepted at least `count` reports.
    pub async fn until_reports(&self, count: u64) {
        let series = r#"reports_total{result="accepted"}"#;
        until(&format!("{count} reports are accepted"), async || {
            self.metric(series).await >= count
        })
        .await;
    }
}

pub async fn http_get(port: u16, path: &str) -> (u16, String) {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream
        .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut reply = String::new();
    stream.read_to_string(&mut reply).await.unwrap();
    (
        reply[9..12].parse().unwrap(),
        reply.split_once("\r\n\r\n").unwrap().1.into(),
    )
}
