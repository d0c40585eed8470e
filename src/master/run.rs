//! The master's life: set up, run, drain.

use std::{path::PathBuf, sync::Arc, time::Duration};

use kube::Api;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    admin::count,
    cache::Cache,
    config::{MasterConfig, Overrides, Settings},
    fpga,
    guards::last_good_config,
    leader::{
        Candidate, CandidateError, CandidateFlags, Election, HeldLease, Leadership, lease_client,
    },
    metrics::MasterMetrics,
    server::{
        self, Server,
        auth::Authenticator,
        tls::{Certificates, TlsError, TlsFlags},
    },
    state::{STATE_OBJECT, StoredRecords},
    term::{LeaderTerm, Replica},
};
use crate::{
    api::{
        cluster::{self, CallError, ConnectError, Location, OwnNamespace},
        leader::lease_name,
        v1,
    },
    features::names,
    files::config::{self, ConfigSource},
    ops::{
        VERSION,
        http::{self, Probe},
        listener::{ListenAddress, ListenError, Listener},
    },
    queue::Backoff,
    rules::node::Tracking,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-master.conf";
const SWEEP_INTERVAL: Duration = Duration::from_mins(1);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    overrides: Overrides,
    /// Writes a second to the API server, at most; 0 is no limit
    #[arg(long, value_name = "N", default_value_t = 200)]
    max_qps: u32,
    /// Where workers and admins connect
    #[arg(long, value_name = "ADDRESS", default_value = ":8443")]
    listen: ListenAddress,
    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, value_name = "ADDRESS", default_value = ":8080")]
    http_listen: ListenAddress,
    /// Config file, reloaded when it changes [default: NFD's nfd-master.conf, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The ServiceAccount that workers must have
    #[arg(long, value_name = "NAME", default_value = "nodemark-worker")]
    worker_service_account: String,
    #[command(flatten)]
    instance: InstanceName,
    #[command(flatten)]
    candidate: CandidateFlags,
    #[command(flatten)]
    tls: TlsFlags,
    #[command(flatten)]
    fpga: fpga::FpgaFlags,
    #[command(flatten)]
    namespace: OwnNamespace,
    #[command(flatten)]
    cluster: Location,
}

#[derive(Debug, clap::Args)]
pub struct InstanceName {
    /// Prefix of the tracking annotations, as NFD's -instance
    #[arg(long = "instance", value_name = "NAME", value_parser = names::parse_dns_name)]
    pub name: Option<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}; mend the config, or name another with --config")]
    Config(#[from] config::Error),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot use ConfigMap {STATE_OBJECT} ({0}); apply deploy/rbac, and check --namespace")]
    State(CallError),
    #[error(transparent)]
    Candidate(#[from] CandidateError),
    #[error("cannot use the master's Lease ({0}); apply deploy/rbac, and check --namespace")]
    Lease(CallError),
    #[error("cannot start a thread for the Lease: {0}")]
    Thread(std::io::Error),
    #[error("a task of the master ended, which is a bug in nodemark")]
    TaskEnded,
}

/// Runs until `stop`.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), StartError> {
    let mut tasks = JoinSet::new();
    let starting = Box::pin(Running::start(options, &mut tasks));
    let Some(mut running) = stop.run_until_cancelled(starting).await.transpose()? else {
        return Ok(());
    };
    let result = tokio::select! {
        () = stop.cancelled() => Ok(()),
        // A master that has lost a watch would go on looking healthy, with a cache that grows stale.
        _ = tasks.join_next() => Err(StartError::TaskEnded),
        () = running.lead_when_elected() => Err(StartError::TaskEnded),
    };
    info!("draining");
    running.replica.ending.cancel();
    if let Some(term) = &running.term {
        term.drain().await;
    }
    running.election.resign().await;
    result
}

struct Running {
    replica: Arc<Replica>,
    server: Arc<Server>,
    election: Election,
    term: Option<LeaderTerm>,
}

impl Running {
    async fn start(options: Options, tasks: &mut JoinSet<()>) -> Result<Self, StartError> {
        let (namespace, instance) = (options.namespace.resolve(), options.instance.name);
        let source = ConfigSource::new(options.config, DEFAULT_CONFIG);
        let connected = cluster::connect_and_locate(&options.cluster).await;
        // Without a cluster there is no last good config, and a bad file is the first thing to mend.
        if connected.is_err() {
            config::load::<MasterConfig>(&source)?;
        }
        let (client, access) = connected?;
        let tls = Certificates::load(&client, &namespace, &options.tls).await?;
        let stored = StoredRecords::read(
            Api::namespaced(client.clone(), &namespace),
            instance.as_deref(),
        );
        let last_good = last_good_config::stored(&stored.await.map_err(StartError::State)?);
        let live = config::load_or_last_good::<MasterConfig>(&source, last_good.as_ref())?;
        let settings = Settings::new(&live.value, &options.overrides);
        let parallelism = settings.parallelism;
        let tracking = Tracking::new(instance.as_deref());
        let replica = Arc::new(Replica {
            client: client.clone(),
            cache: Arc::new(Cache::new(namespace.clone(), tracking, settings)),
            metrics: Arc::new(MasterMetrics::new()),
            config: config::follow(source, live),
            instance,
            max_qps: options.max_qps,
            ending: CancellationToken::new(),
        });
        let account = &options.worker_service_account;
        let server = Arc::new(Server {
            authenticator: Arc::new(Authenticator::new(client.clone(), &namespace, account).await),
            leadership: Leadership::default(),
            services: parking_lot::RwLock::default(),
            metrics: replica.metrics.clone(),
            ending: replica.ending.clone(),
        });

        raise_file_limit();
        let grpc_listener = Listener::bind(options.listen, "--listen")?;
        let http_listener = Listener::bind(options.http_listen, "--http-listen")?;
        info!(version = VERSION, namespace, %parallelism, max_qps = options.max_qps, "loading");

        let bound = grpc_listener.address().map_err(CandidateError::NoRoute)?;
        let me = Candidate::new(options.candidate, bound, &access.cluster_url).await?;
        let leases = Api::namespaced(
            lease_client(access).map_err(StartError::Thread)?,
            &namespace,
        );
        let (lease, leadership) = (lease_name(replica.instance.as_deref()), &server.leadership);
        let mut election = Election::new(leases, lease, me, leadership.clone());
        // Before the watches start, so that a master on its own lists everything only once.
        let held_lease = election.try_to_win().await.map_err(StartError::Lease)?;

        // Before the term begins, or it would find the list of watches empty and take that for loaded.
        let cache = &replica.cache;
        cache.follow(&client, tasks);
        let (leads, expiry) = (
            leadership.clone(),
            replica.metrics.certificate_expiry.clone(),
        );
        let tls = tls.keep(tasks, move || leads.leads(), expiry);
        fpga::start(
            &options.fpga,
            &options.tls,
            &tls,
            &client,
            cache,
            leadership,
            tasks,
        )?;
        tasks.spawn(follow_config(replica.clone(), options.overrides));
        tasks.spawn(sweep(cache.clone(), server.authenticator.clone()));
        let term = match held_lease {
            Some(held_lease) => Some(
                LeaderTerm::begin(&replica, held_lease)
                    .await
                    .map_err(StartError::State)?,
            ),
            None => None,
        };
        *server.services.write() = term.as_ref().map(|term| term.services.clone());
        tasks.spawn(http::serve(
            http_listener,
            Arc::new((replica.clone(), server.clone())),
        ));
        tasks.spawn(server::serve(
            grpc_listener,
            tls,
            server.clone(),
            cache.watches.clone(),
        ));
        Ok(Self {
            replica,
            server,
            election,
            term,
        })
    }

    /// Leads whenever it can. Returns only if a task of a term has ended.
    async fn lead_when_elected(&mut self) {
        let watches = &self.replica.cache.watches;
        loop {
            let mut won = None;
            if self.term.is_none() {
                // A replica that cannot load must not take the Lease from one that could.
                watches.loaded().await;
                won = Some(self.election.win().await);
                // Rules from a watch that lags would undo what the last leader made of newer ones.
                watches.relist();
            }
            let lead = async {
                if let Some(held_lease) = won {
                    let term = self
                        .term
                        .insert(begin_in_the_end(&self.replica, held_lease).await);
                    *self.server.services.write() = Some(term.services.clone());
                }
                if let Some(term) = &mut self.term {
                    term.task_ended().await;
                }
            };
            tokio::select! {
                () = self.election.keep() => {}
                () = lead => return,
            }
            warn!("lost the Lease, or could not renew it in time; standing by");
            *self.server.services.write() = None;
            self.term = None;
        }
    }
}

async fn begin_in_the_end(replica: &Replica, held_lease: HeldLease) -> LeaderTerm {
    let mut failures = 0_u32;
    loop {
        match LeaderTerm::begin(replica, held_lease.clone()).await {
            Ok(term) => return term,
            Err(error) => {
                warn!(%error, "cannot use ConfigMap {STATE_OBJECT}, so nothing is written yet");
            }
        }
        sleep(Backoff::RECONNECT.delay(failures)).await;
        failures = failures.saturating_add(1);
    }
}

async fn follow_config(replica: Arc<Replica>, flags: Overrides) {
    let mut config = replica.config.clone();
    loop {
        let live = config.borrow_and_update().clone();
        replica.cache.configure(Settings::new(&live.value, &flags));
        replica
            .metrics
            .config_error
            .set(live.error.is_some().into());
        if config.changed().await.is_err() {
            return;
        }
    }
}

async fn sweep(cache: Arc<Cache>, authenticator: Arc<Authenticator>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        cache.sets.sweep();
        authenticator.sweep();
    }
}

/// Each worker takes a file descriptor, and the usual soft limit is 1,024.
fn raise_file_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit {
        current: most,
        maximum: most,
    };
    let _ = setrlimit(Resource::Nofile, limit);
}

impl Probe for (Arc<Replica>, Arc<Server>) {
    fn unready(&self) -> Option<String> {
        let (replica, _) = self;
        if replica.ending.is_cancelled() {
            return Some("the master is shutting down".into());
        }
        replica.cache.watches.why_not_loaded()
    }

    fn metrics(&self) -> &Registry {
        let (Replica { metrics, cache, .. }, services) = (&*self.0, self.1.leader_services());
        metrics.leader.set(services.is_ok().into());
        metrics.feature_sets.set(count(cache.sets.len()).into());
        metrics.showing(&match services {
            Ok(services) => services.admin.overview.status(),
            Err(_) => v1::Status {
                parallelism: count(cache.settings().parallelism.0.get()),
                ..v1::Status::default()
            },
        })
    }
}
