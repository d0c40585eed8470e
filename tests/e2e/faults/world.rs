//! The cluster, the masters and the machines of a fault run.

use std::{
    cell::Cell,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{sync::RwLock, time::sleep};

use super::{
    admin::LastStatus,
    api::{self, Api},
    checker::{Checker, MARKER_NODE},
    daemon::link_binary,
    etcd_watch,
    gateway::Gateway,
    masters::{CONFIG_FILE, Replica},
    node::{Fleet, Node, PreparedHost},
    oracle::{self, Mistake},
    servers::Servers,
    settings::Settings,
    worker_proxy::WorkerProxy,
};
use crate::support::{Cluster, Host, Process};

/// The lifetime of a token that is not meant to expire, in seconds.
const MONTH: i64 = 30 * 24 * 3600;
/// The time between two changes of a machine, somewhere in the cluster.
const CHURN: Duration = Duration::from_millis(100);

/// Held by a fault that must not overlap with others that take it.
pub type Lock = tokio::sync::Mutex<()>;

pub struct World {
    pub nodes: Vec<Node>,
    pub masters: Vec<Replica>,
    pub master_binary: PathBuf,
    pub servers: Servers,
    pub cluster: Cluster,
    pub api: Api,
    pub gateway: Arc<Gateway>,
    pub proxy: Arc<WorkerProxy>,
    pub checker: Arc<Mutex<Checker>>,
    pub fleet: Fleet,
    // A fault that takes several of these locks takes them in this order.
    /// Shared by the mistakes that nodemark survives by what it stores in `nodemark-state`, and
    /// taken whole to destroy that object. Both at once would be two mistakes, not one.
    pub state_lock: RwLock<()>,
    pub master_config_lock: Lock,
    pub rules_watch_lock: Lock,
    pub servers_lock: Lock,
    pub pause_lock: Lock,
    pub masters_lock: Lock,
    pub leaders_killed: Cell<u32>,
    pub last_status: LastStatus,
    /// Counts the edits of the main rules.
    pub rollout: Cell<u32>,
    pub are_rules_broken: Cell<bool>,
    /// For the logs. It stays if the run fails.
    folder: PathBuf,
    fault_log: File,
}

impl World {
    pub async fn start(settings: &Settings) -> Self {
        let Settings { seed, nodes, .. } = *settings;
        Process::allow_many_files();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let folder = folder.join(format!("faults-{:08x}", fastrand::u32(..)));
        eprintln!("FAULT_SEED={seed}; the logs are in {}", folder.display());

        let home = folder.join("cluster");
        let servers = Servers::start(&home).await;
        let api = Api::new(&home.join("kubeconfig")).await;
        api.until_ready().await;
        let checker = Arc::new(Mutex::new(Checker::new(seed, nodes)));
        let etcd_folder = File::open(&home).unwrap();
        tokio::spawn(etcd_watch::watch(etcd_folder, checker.clone()));
        let cluster = Cluster::adopt(home).await;
        cluster.put(&oracle::rules(0)).await;
        for rules in Mistake::ALL.into_iter().filter_map(Mistake::right_rules) {
            cluster.put(&rules).await;
        }
        for daemon_set in oracle::daemon_sets() {
            let path = "/apis/apps/v1/namespaces/nodemark/daemonsets";
            cluster.send("POST", path, daemon_set).await;
        }
        cluster.add_node(MARKER_NODE).await;

        let token = cluster.token("nodemark-master", json!({})).await;
        let token = cluster.with_lifetime(&token, MONTH);
        let gateway = Gateway::new(api::client(&cluster.kubeconfig(), Some(token)).await);
        let proxy = Arc::default();
        let config = cluster.file(CONFIG_FILE, oracle::MASTER_CONFIG);
        let [master_binary, worker_binary] = ["master", "worker"].map(|role| {
            let link = folder.join(format!("nodemark-{role}"));
            link_binary(&link, &settings.binary);
            link
        });
        let masters = vec![
            Replica::start(0, &master_binary, &folder, &config, &gateway, &proxy).await,
            Replica::start(1, &master_binary, &folder, &config, &gateway, &proxy).await,
        ];

        let ca = "/api/v1/namespaces/nodemark/configmaps/nodemark-ca";
        let ca = api.request_until("GET", ca, &Value::Null, &[200]).await;
        let addresses = masters.iter().map(|it| it.address.clone()).collect();
        let fleet = Fleet {
            seed,
            service: proxy.listen(addresses).await,
            ca_file: cluster.file("ca.crt", ca["data"]["ca.crt"].as_str().unwrap()),
            logs: folder.join("workers"),
            binary: worker_binary,
        };
        Self {
            nodes: start_nodes(nodes, &cluster, &api, &fleet).await,
            fault_log: File::create(folder.join("faults.log")).unwrap(),
            state_lock: RwLock::default(),
            master_config_lock: Lock::default(),
            rules_watch_lock: Lock::default(),
            servers_lock: Lock::default(),
            pause_lock: Lock::default(),
            masters_lock: Lock::default(),
            leaders_killed: Cell::default(),
            last_status: LastStatus::default(),
            rollout: Cell::default(),
            are_rules_broken: Cell::default(),
            masters,
            master_binary,
            servers,
            cluster,
            api,
            gateway,
            proxy,
            checker,
            fleet,
            folder,
        }
    }

    /// Writes to the log of faults.
    pub fn note(&self, line: &str) {
        writeln!(&self.fault_log, "{:.3} {line}", jiff::Timestamp::now()).unwrap();
    }

    /// Takes a machine to its next generation, and returns that.
    pub fn change(&self, number: usize) -> u32 {
        let node = &self.nodes[number];
        node.generation.update(|generation| generation + 1);
        node.host().set_generation(node.generation.get());
        node.generation.get()
    }

    /// Changes machines, and sends their kubelets' heartbeats, for ever.
    pub async fn churn(&self, mut rng: Rng) {
        let last = Cell::new(0);
        let changes = async {
            loop {
                last.set(rng.usize(..self.nodes.len()));
                if self.nodes[last.get()].busy.try_lock().is_ok() {
                    self.change(last.get());
                }
                // The changes slow down while Nodes lag, so that a slow computer can catch up.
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
        let behind = nodes.map(|it| checker.generation(&it.name) < it.generation.get());
        behind.map(u32::from).sum()
    }

    /// Restarts servers and masters that could not start, and ends the run at the first breach.
    pub async fn supervise(&self) {
        loop {
            self.assert_no_breach();
            let starting = self.masters.iter().filter(|master| !master.has_crashed());
            let servers = [&self.servers.etcd, &self.servers.api];
            for daemon in starting.map(|master| &master.daemon).chain(servers) {
                if daemon.exit().is_some() {
                    daemon.start_again();
                }
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    pub fn assert_no_breach(&self) {
        if let Some((_, report)) = self.checker.lock().breaches.first() {
            self.note(report);
            panic!("{report}");
        }
        for master in self.masters.iter().filter(|master| master.has_crashed()) {
            master.daemon.assert_running();
        }
        for node in &self.nodes {
            node.host().worker.assert_running();
        }
    }

    pub fn finish(self) {
        let workers = fs::read_dir(&self.fleet.logs).unwrap();
        let masters = self.masters.iter().map(|it| it.daemon.log.clone());
        for log in workers.map(|it| it.unwrap().path()).chain(masters) {
            let panicked = fs::read_to_string(&log).unwrap().contains("panicked");
            assert!(!panicked, "see {}", log.display());
        }
        let folder = self.folder.clone();
        drop(self);
        // This may fail while the servers are still ending.
        let _ = fs::remove_dir_all(folder);
    }
}

async fn start_nodes(count: usize, cluster: &Cluster, api: &Api, fleet: &Fleet) -> Vec<Node> {
    let prepare = async |number| {
        let name = oracle::name(number);
        let files = Host::new(cluster, &name).await;
        let token = fs::read_to_string(&files.token_file).unwrap();
        let token = cluster.with_lifetime(&token, MONTH);
        cluster.file(&format!("{name}.token"), &token);
        let host = PreparedHost::new(files, fleet, number, 1);
        let status = format!("{name}/status");
        api.update_node(&status, |_| host.node_object()).await;
        (name, token, host)
    };
    // No worker starts until all files exist, since each new file would wake every running worker.
    let prepared: Vec<_> = (stream::iter(0..count).map(prepare).buffered(8).collect()).await;
    fs::create_dir(&fleet.logs).unwrap();
    let start = |(name, token, host): (_, _, PreparedHost)| Node {
        host: Rc::new(host.start(fleet)).into(),
        busy: Lock::default(),
        generation: Cell::new(1),
        name,
        token,
    };
    prepared.into_iter().map(start).collect()
}
