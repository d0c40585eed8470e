//! The two masters: how they start, which one leads, and how a leader is replaced.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::Path,
    sync::Arc,
};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{
    daemon::{Daemon, nodemark},
    gateway::Gateway,
    retry,
    worker_proxy::WorkerProxy,
    world::World,
};
use crate::support::LEASE;

/// The name of the config file that both masters read, among the cluster's scratch files.
pub const CONFIG_FILE: &str = "master.yaml";

pub struct Replica {
    pub daemon: Daemon,
    pub address: String,
    http: String,
}

/// On an IP address of its own, so that nobody takes the port while its master is down.
fn free_address() -> String {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1);
    let listener = TcpListener::bind((ip, 0)).unwrap();
    listener.local_addr().unwrap().to_string()
}

impl Replica {
    pub async fn start(
        number: usize,
        binary: &Path,
        folder: &Path,
        config: &str,
        gateway: &Arc<Gateway>,
        proxy: &Arc<WorkerProxy>,
    ) -> Self {
        let (name, address, http) = (format!("master-{number}"), free_address(), free_address());
        let kubeconfig = folder.join(format!("{name}.kubeconfig"));
        fs::write(&kubeconfig, gateway.open(number).await).unwrap();
        let advertised = proxy.listen(vec![address.clone()]).await;
        let mut command = nodemark(binary, &["master", "--config", config, "--pod-name", &name]);
        command.args(["--listen", &address, "--http-listen", &http]);
        command.args(["--advertise-address", &advertised, "--kubeconfig"]);
        command.arg(kubeconfig);
        Self {
            daemon: Daemon::start(command, folder.join(format!("{name}.log"))),
            address,
            http,
        }
    }

    pub async fn leads(&self) -> bool {
        let metrics = async {
            let (mut stream, mut text) = (TcpStream::connect(&self.http).await?, String::new());
            stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
            stream.read_to_string(&mut text).await.map(|_| text)
        };
        (metrics.await).is_ok_and(|text| text.contains("\nnodemark_master_leader 1\n"))
    }

    pub fn has_started(&self) -> bool {
        self.daemon.logged("listening flag=") > 0
    }

    /// A master may exit while it starts, as when the API server is down, but not once it listens.
    pub fn has_crashed(&self) -> bool {
        self.daemon.exit().is_some() && self.has_started()
    }
}

impl World {
    pub async fn leader(&self) -> usize {
        retry("a master leads", async || {
            let leads = [self.masters[0].leads().await, self.masters[1].leads().await];
            leads.iter().position(|&leads| leads)
        })
        .await
    }

    /// Kills the leader and starts it again. The caller holds `masters_lock`.
    pub async fn replace_leader(&self, leader: usize) {
        self.replace_leader_with(leader, async {}).await;
    }

    /// As [`Self::replace_leader`], and runs `meanwhile` before the Lease is released.
    pub async fn replace_leader_with(&self, leader: usize, meanwhile: impl Future<Output = ()>) {
        self.leaders_killed.update(|count| count + 1);
        self.masters[leader].daemon.end(Signal::KILL).await;
        // The Lease can be released early once no request of the dead master is in flight.
        let finished = async || self.gateway.calls[leader].is_empty().then_some(());
        retry("its calls are over", finished).await;
        meanwhile.await;
        let release = |lease: &Value| match lease["spec"]["holderIdentity"].as_str() {
            Some(holder) if holder.starts_with(&format!("master-{leader}_")) => {
                json!({"spec": {"holderIdentity": null}})
            }
            _ => json!({}),
        };
        self.api.update(LEASE, release).await;
        self.masters[leader].daemon.start_again();
    }

    /// Returns when a leader has been killed since the call, and most workers have reached the next.
    /// Faults that wait at the same time share one kill, which keeps a round short.
    pub async fn fail_over(&self) {
        let killed_before = self.leaders_killed.get();
        let _guard = self.masters_lock.lock().await;
        if self.leaders_killed.get() == killed_before {
            self.replace_leader(self.leader().await).await;
        }
        self.until_most_workers_are_connected().await;
    }

    pub async fn until_most_workers_are_connected(&self) {
        let most = self.nodes.len() as u64 * 3 / 4;
        let are_connected = |status: &Value| status["connected"].as_u64() > Some(most);
        (self.until_status("most workers are connected", are_connected)).await;
    }
}
