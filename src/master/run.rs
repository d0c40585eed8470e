//! Starts the master, leads whenever it is elected, and drains on shutdown.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use kube::{Api, Client};
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{task::JoinSet, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    admin::{count, outages::Outage},
    cache::{Cache, watch::LoadState},
    config::{MasterConfig, Overrides, Settings},
    fpga,
    guards::{last_good_config, startup_taint::Awaited},
    leader::{
        Candidate, CandidateError, CandidateFlags, Election, HeldLease, Leadership, LeaseVersion,
        PollOutcome, RETRY_INTERVAL, lease_client, read_lease_version,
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
        cluster::{self, CallError, ConnectError, KubeconfigFlags, OwnNamespace},
        leader::lease_name,
        v1,
    },
    features::names,
    files::config::{self, ConfigSource},
    ops::{
        VERSION,
        http::{self, HealthEndpoints},
        listener::{ListenAddress, ListenError, Listener},
    },
    queue::{Backoff, RETRIES, Retries, retry_delay},
    rules::node::Tracking,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-master.conf";
const SWEEP_INTERVAL: Duration = Duration::from_mins(1);
/// How long a master whose lists are refused waits before it takes a free Lease, so that a master
/// that has loaded gets it first.
const LOADED_HEAD_START: Duration = Duration::from_secs(3);

/// The flags of `nodemark master`.
#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    overrides: Overrides,
    /// The most writes to the API server in one second; 0 means no limit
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
    cluster: KubeconfigFlags,
}

/// The flag `--instance`, which other commands take too.
#[derive(Debug, clap::Args)]
pub struct InstanceName {
    /// Prefix of the tracking annotations, as NFD's -instance
    #[arg(long = "instance", value_name = "NAME", value_parser = names::parse_dns_name)]
    pub name: Option<String>,
}

/// Why the master could not start, or had to stop.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}; fix the config, or name another with --config")]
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

/// Runs the master until `stop` is cancelled, then drains it and releases the Lease.
pub async fn run(options: Options, stop: CancellationToken) -> Result<(), StartError> {
    let mut tasks = JoinSet::new();
    let starting = Box::pin(RunningMaster::start(options, &mut tasks));
    let Some(mut running) = stop.run_until_cancelled(starting).await.transpose()? else {
        return Ok(());
    };
    let result = tokio::select! {
        () = stop.cancelled() => Ok(()),
        // Exit if any task ends: a master that has lost a watch would go on looking healthy while
        // its cache grew stale.
        _ = tasks.join_next() => Err(StartError::TaskEnded),
        () = running.lead_when_elected() => Err(StartError::TaskEnded),
    };
    info!("draining");
    running.replica.shutdown.cancel();
    if let Some(term) = &running.term {
        term.drain().await;
    }
    running.election.release().await;
    result
}

/// A master that has started.
struct RunningMaster {
    replica: Arc<Replica>,
    server: Arc<Server>,
    election: Election,
    /// The current term, while this master leads.
    term: Option<LeaderTerm>,
    /// The version that the Lease had before the first lists, until the first term begins.
    lease_before_lists: Option<LeaseVersion>,
    probe: Arc<MasterProbe>,
}

impl RunningMaster {
    async fn start(options: Options, tasks: &mut JoinSet<()>) -> Result<Self, StartError> {
        let (namespace, instance) = (options.namespace.resolve(), options.instance.name);
        let source = ConfigSource::new(options.config, DEFAULT_CONFIG);
        let connected = cluster::connect_with_access(&options.cluster).await;
        // Without a cluster there is no last good config to fall back on, so report a bad config
        // file ahead of the connection error.
        if connected.is_err() {
            config::load::<MasterConfig>(&source)?;
        }
        let (client, access) = connected?;
        let leases = lease_client(&access).map_err(StartError::Thread)?;
        let (leases, lease) = (
            Api::namespaced(leases, &namespace),
            lease_name(instance.as_deref()),
        );
        let lease_before_lists = match read_lease_version(&leases, &lease).await {
            Err(error) if !error.is_transient() => return Err(StartError::Lease(error)),
            read => read.ok(),
        };

        // A busy API server may delay each request, so the lists and the other reads all begin at
        // once. No setting affects the lists.
        let defaults = Settings::new(&MasterConfig::default(), &options.overrides);
        let tracking = Tracking::new(instance.as_deref());
        let cache = Arc::new(Cache::new(namespace.clone(), tracking, defaults));
        cache.follow(&client, tasks);
        let account = options.worker_service_account;
        let config_maps = Api::namespaced(client.clone(), &namespace);
        let (tls, stored, authenticator) = tokio::join!(
            load_certificates(&client, &namespace, &options.tls),
            StoredRecords::read(config_maps, instance.as_deref()),
            Authenticator::new(client.clone(), &namespace, &account),
        );
        let tls = tls?;
        let last_good = last_good_config::stored(&stored.map_err(StartError::State)?);
        let live = config::load_or_last_good::<MasterConfig>(&source, last_good.as_ref())?;
        cache.configure(Settings::new(&live.value, &options.overrides));

        let replica = Arc::new(Replica {
            client: client.clone(),
            cache: cache.clone(),
            metrics: Arc::new(MasterMetrics::new()),
            config: config::follow(source, live),
            instance,
            max_qps: options.max_qps,
            worker_account: account,
            shutdown: CancellationToken::new(),
        });
        let server = Arc::new(Server {
            authenticator: Arc::new(authenticator),
            leadership: Leadership::default(),
            services: parking_lot::RwLock::default(),
            metrics: replica.metrics.clone(),
            shutdown: replica.shutdown.clone(),
        });

        raise_file_limit();
        let grpc_listener = Listener::bind(options.listen, "--listen")?;
        let http_listener = Listener::bind(options.http_listen, "--http-listen")?;
        let parallelism = cache.settings().parallelism;
        info!(version = VERSION, namespace, %parallelism, max_qps = options.max_qps, "loading");

        let bound = grpc_listener.address().map_err(CandidateError::NoRoute)?;
        let me = Candidate::new(options.candidate, bound, access.first_hop()).await?;
        let leadership = &server.leadership;
        let is_leader = {
            let leadership = leadership.clone();
            move || leadership.is_leader()
        };
        let tls = tls.spawn_refresh(tasks, is_leader, replica.metrics.certificate_expiry.clone());
        fpga::start(
            &options.fpga,
            &options.tls,
            &tls,
            &client,
            &cache,
            leadership,
            tasks,
        )?;
        tasks.spawn(follow_config(replica.clone(), options.overrides));
        tasks.spawn(sweep(cache.clone(), server.authenticator.clone()));
        let probe = Arc::new(MasterProbe {
            replica: replica.clone(),
            server: server.clone(),
            knows_role: AtomicBool::new(false),
        });
        tasks.spawn(http::serve(http_listener, probe.clone()));
        tasks.spawn(server::serve(
            grpc_listener,
            tls,
            server.clone(),
            cache.watches.clone(),
        ));
        Ok(Self {
            election: Election::new(leases, lease, me, leadership.clone()),
            replica,
            server,
            term: None,
            lease_before_lists,
            probe,
        })
    }

    /// Polls the Lease until this master has acquired it.
    ///
    /// A master that is still loading leaves the Lease to one that can do the work. If the API
    /// server refuses a list, it refuses every replica. One of them must then lead, although it
    /// cannot write, or admins could neither pause it nor get a status that names the cause.
    async fn stand_by(&mut self) -> HeldLease {
        let watches = &self.replica.cache.watches;
        loop {
            let state = watches.load_state();
            let delay = match state {
                LoadState::Loading => None,
                LoadState::Refused => Some(LOADED_HEAD_START),
                LoadState::Loaded => Some(Duration::ZERO),
            };
            match self.election.poll(delay).await {
                PollOutcome::Acquired {
                    held_lease,
                    vacant_at,
                } => {
                    // If another master may have led since the lists began, list again: rules from
                    // a lagging watch would undo what that master wrote from newer ones.
                    let before_lists = self.lease_before_lists.take();
                    if vacant_at.is_none() || vacant_at != before_lists {
                        watches.relist();
                    }
                    return held_lease;
                }
                PollOutcome::StandingBy if state == LoadState::Loaded => {
                    self.probe.set_knows_role();
                }
                PollOutcome::StandingBy | PollOutcome::Failed => {}
            }
            tokio::select! {
                () = sleep(RETRY_INTERVAL) => {}
                () = watches.loaded(), if state != LoadState::Loaded => {}
            }
        }
    }

    /// Alternates between standing by and leading. Returns only if a task of a term has ended.
    async fn lead_when_elected(&mut self) {
        loop {
            let held_lease = self.stand_by().await;
            let lead = async {
                let term = begin_term_with_retries(&self.replica, held_lease).await;
                let term = self.term.insert(term);
                *self.server.services.write() = Some(term.services.clone());
                self.probe.set_knows_role();
                term.task_ended().await;
            };
            tokio::select! {
                () = self.election.keep_renewing() => {}
                () = lead => return,
            }
            warn!("lost the Lease, or could not renew it in time; standing by");
            *self.server.services.write() = None;
            self.term = None;
        }
    }
}

/// Loads the certificates. The first master must write them, so this retries a throttled write as
/// the queue would.
async fn load_certificates(
    client: &Client,
    namespace: &str,
    flags: &TlsFlags,
) -> Result<Certificates, TlsError> {
    for errors in 0..RETRIES {
        match Certificates::load(client, namespace, flags).await {
            Err(TlsError::Cluster { cause, .. }) if cause.code == Some(429) => {
                sleep(retry_delay(errors, cause.retry_after)).await;
            }
            loaded => return loaded,
        }
    }
    Certificates::load(client, namespace, flags).await
}

/// Begins a term, and retries for as long as the stored state cannot be used.
async fn begin_term_with_retries(replica: &Replica, held_lease: HeldLease) -> LeaderTerm {
    let mut retries = Retries::new(Backoff::RECONNECT);
    loop {
        match LeaderTerm::begin(replica, held_lease.clone()).await {
            Ok(term) => return term,
            Err(error) => {
                warn!(%error, "cannot use ConfigMap {STATE_OBJECT}, so nothing is written yet");
            }
        }
        retries.wait().await;
    }
}

/// Applies each reload of the config file to the cache.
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

/// Periodically frees the feature sets and the callers' entries that are no longer in use.
async fn sweep(cache: Arc<Cache>, authenticator: Arc<Authenticator>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        cache.sets.sweep();
        authenticator.sweep();
    }
}

/// Raises the soft limit on open files to the hard limit. Each worker takes a file descriptor, and
/// the usual soft limit is 1,024.
fn raise_file_limit() {
    let hard_limit = getrlimit(Resource::Nofile).maximum;
    let limit = Rlimit {
        current: hard_limit,
        maximum: hard_limit,
    };
    let _ = setrlimit(Resource::Nofile, limit);
}

/// Answers `/readyz` and `/metrics`.
struct MasterProbe {
    replica: Arc<Replica>,
    server: Arc<Server>,
    /// Whether this master, once loaded, has begun to lead or has found that another does. Until
    /// then it could neither serve nor redirect a worker.
    knows_role: AtomicBool,
}

impl MasterProbe {
    fn set_knows_role(&self) {
        self.knows_role.store(true, Ordering::Relaxed);
    }
}

impl HealthEndpoints for MasterProbe {
    fn why_not_ready(&self) -> Option<String> {
        if self.replica.shutdown.is_cancelled() {
            return Some("the master is shutting down".into());
        }
        self.replica.cache.watches.why_not_loaded().or_else(|| {
            (!self.knows_role.load(Ordering::Relaxed))
                .then(|| "the master has yet to lead, or to find the leader".into())
        })
    }

    fn metrics(&self) -> &Registry {
        let Replica { metrics, cache, .. } = &*self.replica;
        let services = self.server.leader_services();
        metrics.leader.set(services.is_ok().into());
        metrics.feature_sets.set(count(cache.sets.len()).into());
        let status = match services {
            Ok(services) => services.admin.status_builder.status(),
            Err(_) => v1::Status {
                parallelism: count(cache.settings().parallelism.0.get()),
                ..v1::Status::default()
            },
        };
        metrics.refresh(&status, &Awaited::NAMES, &Outage::NAMES)
    }
}
