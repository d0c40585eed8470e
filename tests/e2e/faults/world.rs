//! The cluster, the masters and the machines of a fault run.

use std::{
    cell::Cell,
    env,
    fs::{self, File},
    io::Write,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::{
    NODES, TIMEOUT,
    api::{self, Api},
    checker::{Checker, MARK, MARKER_NODE, PAUSED},
    daemon::Daemon,
    etcd_watch,
    gateway::Gateway,
    oracle::{self, Machine},
    retry,
    servers::Servers,
    worker_proxy::WorkerProxy,
};
use crate::support::{Cluster, Host, Process};

/// The life of a token that is not meant to end, in seconds.
const MONTH: i64 = 30 * 24 * 3600;
/// The time between two changes of a machine, somewhere in the cluster.
const CHURN: Duration = Duration::from_millis(100);
/// Held by a fault that must not overlap with others that take it.
type Lock = tokio::sync::Mutex<()>;

pub struct World {
    pub nodes: Vec<Node>,
    pub masters: Vec<Replica>,
    pub servers: Servers,
    pub cluster: Cluster,
    pub api: Api,
    pub gateway: Arc<Gateway>,
    pub proxy: Arc<WorkerProxy>,
    pub checker: Arc<Mutex<Checker>>,
    pub masters_lock: Lock,
    pub servers_lock: Lock,
    pub pause_lock: Lock,
    seed: u64,
    rollout: Cell<u32>,
    /// For the logs. It stays if the run fails.
    folder: PathBuf,
    fault_log: File,
}

pub struct Node {
    pub host: Host,
    pub worker: Daemon,
    pub token: String,
    pub busy: Lock,
    generation: Cell<u32>,
}

pub struct Replica {
    pub daemon: Daemon,
    address: String,
    http: String,
}

/// Workers run at a low priority. In a real cluster they would not share a CPU with the servers.
fn nodemark(arguments: &[&str]) -> Command {
    let binary = env::var_os("FAULT_BINARY").unwrap_or(env!("CARGO_BIN_EXE_nodemark").into());
    let niceness = if arguments[0] == "worker" { "15" } else { "0" };
    let mut command = Command::new("nice");
    command.args(["-n", niceness]).arg(binary);
    command.args(arguments).env_clear().kill_on_drop(true);
    command
}

/// On an IP address of its own, so that nobody takes the port while its master is down.
fn free_address() -> String {
    let ip = Ipv4Addr::new(127, fastrand::u8(1..), fastrand::u8(..), 1);
    let listener = TcpListener::bind((ip, 0)).unwrap();
    listener.local_addr().unwrap().to_string()
}

impl Replica {
    async fn start(
        number: usize,
        folder: &Path,
        gateway: &Arc<Gateway>,
        proxy: &Arc<WorkerProxy>,
    ) -> Self {
        let (name, address, http) = (format!("master-{number}"), free_address(), free_address());
        let kubeconfig = folder.join(format!("{name}.kubeconfig"));
        fs::write(&kubeconfig, gateway.open(number).await).unwrap();
        let advertised = proxy.listen(vec![address.clone()]).await;
        let mut command = nodemark(&["master", "--enable-taints", "--pod-name", &name]);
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
}

impl World {
    pub async fn start(seed: u64) -> Self {
        Process::allow_many_files();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder = folder.join(format!("faults-{:08x}", fastrand::u32(..)));
        eprintln!("FAULT_SEED={seed}; the logs are in {}", folder.display());

        let home = folder.join("cluster");
        let servers = Servers::start(&home).await;
        let api = Api::new(&home.join("kubeconfig")).await;
        api.until_ready().await;
        let checker = Arc::new(Mutex::new(Checker::new(seed)));
        tokio::spawn(etcd_watch::watch(
            File::open(&home).unwrap(),
            checker.clone(),
        ));
        let cluster = Cluster::adopt(home).await;
        cluster.put(&oracle::rules(0)).await;
        cluster.add_node(MARKER_NODE).await;

        let token = cluster.token("nodemark-master", json!({})).await;
        let token = cluster.with_lifetime(&token, MONTH);
        let gateway = Gateway::new(api::client(&cluster.kubeconfig(), Some(token)).await);
        let proxy = Arc::default();
        let masters = vec![
            Replica::start(0, &folder, &gateway, &proxy).await,
            Replica::start(1, &folder, &gateway, &proxy).await,
        ];
        let mut world = Self {
            nodes: Vec::new(),
            fault_log: File::create(folder.join("faults.log")).unwrap(),
            masters_lock: Lock::default(),
            servers_lock: Lock::default(),
            pause_lock: Lock::default(),
            rollout: Cell::default(),
            masters,
            servers,
            cluster,
            api,
            gateway,
            proxy,
            checker,
            seed,
            folder,
        };
        world.nodes = world.start_workers().await;
        world
    }

    async fn start_workers(&self) -> Vec<Node> {
        let ca = "/api/v1/namespaces/nodemark/configmaps/nodemark-ca";
        let ca = self
            .api
            .request_until("GET", ca, &Value::Null, &[200])
            .await;
        let ca = (self.cluster).file("ca.crt", ca["data"]["ca.crt"].as_str().unwrap());
        let masters = self.masters.iter().map(|it| it.address.clone()).collect();
        let service = self.proxy.listen(masters).await;
        let prepare = async |number| {
            let name = oracle::name(number);
            let host = Host::new(&self.cluster, &name).await;
            host.features(&Machine::at(self.seed, number, 1).feature_file());
            host.write("worker.yaml", oracle::WORKER_CONFIG);
            let token = fs::read_to_string(&host.token_file).unwrap();
            let token = self.cluster.with_lifetime(&token, MONTH);
            let file = self.cluster.file(&format!("{name}.token"), &token);
            let mut command = nodemark(&["worker", "--plugins=none", "--node-name", &name]);
            command.args([
                "--master",
                &service,
                "--ca-file",
                &ca,
                "--token-file",
                &file,
            ]);
            command.arg("--config").arg(host.root.join("worker.yaml"));
            command.arg("--host-root").arg(&host.root);
            command.env("TOKIO_WORKER_THREADS", "2");
            (command, host, token)
        };
        // No worker starts until all files exist, since each new file would wake every running worker.
        let prepared: Vec<_> = (stream::iter(0..NODES).map(prepare).buffered(8).collect()).await;
        let start = |(command, host, token): (_, Host, _)| Node {
            worker: Daemon::start(
                command,
                self.folder.join(format!("workers/{}.log", host.name)),
            ),
            busy: Lock::default(),
            generation: Cell::new(1),
            host,
            token,
        };
        fs::create_dir(self.folder.join("workers")).unwrap();
        prepared.into_iter().map(start).collect()
    }

    /// Writes to the log of faults.
    pub fn note(&self, line: &str) {
        writeln!(&self.fault_log, "{:.3} {line}", jiff::Timestamp::now()).unwrap();
    }

    /// Takes a machine to its next generation.
    pub fn change(&self, number: usize) {
        let Node {
            host, generation, ..
        } = &self.nodes[number];
        generation.update(|generation| generation + 1);
        let machine = Machine::at(self.seed, number, generation.get());
        host.write("draft", &machine.feature_file());
        let file = host.root.join(Host::FEATURES_DIR).join("test");
        fs::rename(host.root.join("draft"), file).unwrap();
    }

    /// Changes machines, and sends their kubelets' heartbeats, for ever.
    pub async fn churn(&self, mut rng: Rng) {
        let last = Cell::new(0);
        let changes = async {
            loop {
                last.set(rng.usize(..NODES));
                if self.nodes[last.get()].busy.try_lock().is_ok() {
                    self.change(last.get());
                }
                // So that a slow machine does not fall ever further behind.
                sleep(CHURN + CHURN * self.behind() / 25).await;
            }
        };
        // Heartbeats go to the Node that is about to be written, so that some cause a conflict.
        let heartbeats = async {
            loop {
                self.api.heartbeat(&oracle::name(last.get())).await;
                sleep(CHURN * 3).await;
            }
        };
        tokio::join!(changes, heartbeats);
    }

    /// How many Nodes do not show their machine's last change.
    fn behind(&self) -> u32 {
        let (checker, nodes) = (self.checker.lock(), self.nodes.iter());
        let behind = nodes.map(|it| checker.generation(&it.host.name) < it.generation.get());
        behind.map(u32::from).sum()
    }

    /// Changes a label of every Node.
    pub async fn roll_out(&self) {
        self.rollout.update(|rollout| rollout + 1);
        let rules = oracle::rules(self.rollout.get());
        self.api.update(&rules.path(), |_| rules.0.clone()).await;
    }

    pub async fn leader(&self) -> usize {
        retry("a master leads", async || {
            let leads = [self.masters[0].leads().await, self.masters[1].leads().await];
            leads.iter().position(|&leads| leads)
        })
        .await
    }

    /// Runs `nodemark admin` until it succeeds.
    pub async fn admin(&self, arguments: &[&str]) -> Value {
        retry(&format!("admin {arguments:?} succeeds"), async || {
            let master = &self.masters[self.leader().await].address;
            let mut command = nodemark(&["admin", "--master", master, "-o", "json"]);
            command.args(arguments);
            command.env("KUBECONFIG", self.cluster.kubeconfig());
            let output = timeout(TIMEOUT, command.output()).await;
            let output = output.expect("the command ends").unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            self.note(&format!("admin {arguments:?}: {} {error:?}", output.status));
            (output.status.success()).then(|| serde_json::from_slice(&output.stdout).unwrap())
        })
        .await
    }

    pub async fn pause(&self) {
        self.admin(&["pause"]).await;
        self.mark_pause(Some("true")).await;
    }

    pub async fn resume(&self) {
        self.mark_pause(None).await;
        self.admin(&["resume"]).await;
    }

    async fn mark_pause(&self, value: Option<&str>) {
        let patch = json!({"metadata": {"annotations": {PAUSED: value}}});
        self.api.update_node(MARKER_NODE, |_| patch.clone()).await;
    }

    /// Returns when the checker has seen all that is stored now.
    pub async fn until_seen(&self) {
        let marker = self.api.update_node(MARKER_NODE, |_| json!({})).await;
        let mark = &marker["metadata"]["annotations"][MARK];
        retry("the watch has caught up", async || {
            (mark == self.checker.lock().annotation(MARKER_NODE, MARK)?).then_some(())
        })
        .await;
    }

    pub fn wrong_nodes(&self) -> Vec<String> {
        let (checker, nodes) = (self.checker.lock(), self.nodes.iter().enumerate());
        nodes
            .filter_map(|(n, node)| checker.wrong(n, node.generation.get(), self.rollout.get()))
            .collect()
    }

    /// Returns when every worker is connected and every Node is right.
    pub async fn until_right(&self) {
        self.until_seen().await;
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let (status, wrong) = (self.admin(&["status"]).await, self.wrong_nodes());
            let is_idle = ["queued", "updating", "failed"].map(|key| &status[key]) == [0; 3];
            if wrong.is_empty() && is_idle && status["connected"] == NODES {
                return;
            }
            assert!(Instant::now() < deadline, "{status:#}\n{wrong:#?}");
            // This queues the failed nodes and no others. The sweep would, within a minute.
            if status["failed"] != 0 {
                self.admin(&["resume"]).await;
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    /// Restarts servers and masters that could not start, and ends the run at the first breach.
    pub async fn supervise(&self) {
        loop {
            self.assert_no_breach();
            let masters = self.masters.iter().map(|master| &master.daemon);
            for daemon in masters.chain([&self.servers.etcd, &self.servers.api]) {
                if daemon.exit().is_some() && !has_crashed(daemon) {
                    daemon.start_again();
                }
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    fn processes(&self) -> impl Iterator<Item = &Daemon> {
        let masters = self.masters.iter().map(|master| &master.daemon);
        masters.chain(self.nodes.iter().map(|node| &node.worker))
    }

    pub fn assert_no_breach(&self) {
        if let Some((_, report)) = self.checker.lock().breaches.first() {
            self.note(report);
            panic!("{report}");
        }
        let workers = self.nodes.iter().map(|node| &node.worker);
        let mut left = (self.masters.iter().map(|master| &master.daemon))
            .filter(|master| has_crashed(master))
            .chain(workers.filter(|worker| worker.exit().is_some()));
        assert_eq!(left.next().map(|it| &it.log), None, "a process has ended");
    }

    pub fn finish(self) {
        for Daemon { log, .. } in self.processes() {
            let panicked = fs::read_to_string(log).unwrap().contains("panicked");
            assert!(!panicked, "see {}", log.display());
        }
        let folder = self.folder.clone();
        drop(self);
        // This may fail while the servers are still ending.
        let _ = fs::remove_dir_all(folder);
    }
}

/// A master may exit while it starts, as when the API server is down, but not once it listens.
fn has_crashed(master: &Daemon) -> bool {
    master.exit().is_some() && master.logged("listening flag=") > 0
}
