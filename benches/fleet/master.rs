//! The master under test.

use std::{
    fs::{self, File},
    net::TcpListener,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
    time::timeout,
};

use crate::{
    cluster::Cluster,
    process::{self, Process},
    progress::Progress,
};

pub const DEFAULT_MAX_QPS: u32 = 200;
const DEADLINE: Duration = Duration::from_mins(1);

/// The settings that stay the same across restarts of the master.
#[derive(Clone)]
pub struct Setup {
    pub binary: PathBuf,
    pub kubeconfig: PathBuf,
    pub address: String,
    pub http_address: String,
    pub log: PathBuf,
}

impl Setup {
    pub fn new(binary: &Path, kubeconfig: PathBuf, log: PathBuf) -> Result<Self> {
        // These are below Linux's ephemeral ports, one of which a worker could take while the
        // master restarts.
        let ports = (0..100).map(|_| fastrand::u16(10_000..20_000));
        let mut free = ports.filter_map(|port| TcpListener::bind(("127.0.0.1", port)).ok());
        let (grpc, http) = free.next().zip(free.next()).context("no port is free")?;
        File::create(&log)?;
        Ok(Self {
            binary: binary.into(),
            kubeconfig,
            address: grpc.local_addr()?.to_string(),
            http_address: http.local_addr()?.to_string(),
            log,
        })
    }

    pub fn admin(&self, cluster: &Cluster) -> Command {
        let mut admin = process::command(&self.binary);
        admin.env("KUBECONFIG", cluster.path("kubeconfig"));
        admin.args(["admin", "--master", &self.address]);
        admin
    }
}

pub struct Master {
    pub process: Process,
    pub max_qps: u32,
    child: Child,
    http_address: String,
}

impl Master {
    /// Starts a master, and returns when it is ready, which is when a Service would send it
    /// workers.
    pub async fn start(
        setup: &Setup,
        cluster: &Cluster,
        progress: &Progress,
        max_qps: u32,
    ) -> Result<Self> {
        let child = process::command(&setup.binary)
            .env("KUBECONFIG", &setup.kubeconfig)
            .args(["master", "--max-qps", &max_qps.to_string()])
            .args(["--listen", &setup.address])
            .args(["--http-listen", &setup.http_address])
            .stderr(File::options().append(true).open(&setup.log)?)
            .spawn()?;
        let mut master = Self {
            process: Process(child.id().context("the master has no id")?),
            max_qps,
            child,
            http_address: setup.http_address.clone(),
        };
        let is_ready = async || {
            if let Some(status) = master.child.try_wait()? {
                bail!("the master ended with {status}: {}", setup.log.display());
            }
            Ok(master.get("/readyz").await.is_ok().into())
        };
        let interval = Duration::from_millis(20);
        (progress.until("the master loads", 1, interval, is_ready)).await?;

        let path = "/api/v1/namespaces/nodemark/configmaps/nodemark-ca";
        let published: Value = cluster.admin.get(path).await?;
        let ca = published["data"]["ca.crt"].as_str().context("no CA")?;
        // Replace the file atomically, since running workers may be reading it.
        fs::write(cluster.path("nodemark-ca.new"), ca)?;
        fs::rename(
            cluster.path("nodemark-ca.new"),
            cluster.path("nodemark-ca.crt"),
        )?;
        Ok(master)
    }

    /// Stops the master with SIGTERM, as the kubelet does.
    pub async fn stop(mut self) -> Result<()> {
        let pid = Pid::from_raw(self.process.0.try_into()?);
        kill_process(pid.context("the master has no id")?, Signal::TERM)?;
        let status = timeout(DEADLINE, self.child.wait()).await??;
        ensure!(status.success(), "the master ended with {status}");
        Ok(())
    }

    /// How many nodes have a worker that has reported, and no update waiting, running or failed.
    pub async fn current_nodes(&self) -> Result<usize> {
        let metrics = self.get("/metrics").await?;
        let gauge = |name: &str| -> Result<usize> {
            let series = format!("nodemark_master_{name} ");
            let value = metrics.lines().find_map(|line| line.strip_prefix(&series));
            Ok(value.context(series)?.parse()?)
        };
        let behind = [
            "workers_silent",
            "queue_depth",
            "updates_running",
            "updates_failed",
        ];
        let behind = behind.into_iter().map(gauge).sum::<Result<usize>>()?;
        Ok(gauge("workers_connected")?.saturating_sub(behind))
    }

    pub async fn has_written(&self) -> Result<bool> {
        let series = r#"nodemark_master_writes_total{resource="nodes"}"#;
        Ok(self.get("/metrics").await?.contains(series))
    }

    pub async fn get(&self, path: &str) -> Result<String> {
        let exchange = async {
            let mut stream = TcpStream::connect(&self.http_address).await?;
            let request = format!("GET {path} HTTP/1.0\r\n\r\n");
            stream.write_all(request.as_bytes()).await?;
            let mut reply = String::new();
            stream.read_to_string(&mut reply).await?;
            ensure!(reply.split(' ').nth(1) == Some("200"), "{reply}");
            Ok(reply)
        };
        let result = timeout(DEADLINE, exchange).await;
        (result.context("no answer").flatten()).with_context(|| format!("the master's {path}"))
    }
}
