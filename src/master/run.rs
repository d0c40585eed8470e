//! Starts the master, leads whenever it is elected, and drains on shutdown.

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
    guards::{last_good_config, startup_taint::Awaited},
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
    queue::{Backoff, Retries},
    rules::node::Tracking,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-master.conf";
const SWEEP_INTERVAL: Duration = Duration::from_mins(1);

/// The flags of `nodemark master`.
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
}

impl RunningMaster {
    async fn start(options: Options, tasks: &mut JoinSet<()>) -> Result<Self, StartError> {
        let (namespace, instance) = (options.namespace.resolve(), options.instance.name);
        let source = ConfigSource::new(options.config, DEFAULT_CONFIG);
        let connected = cluster::connect_and_locate(&options.cluster).await;
        // Without a cluster there is no last good config to fall back on, so report a bad config
        // file ahead of the connection error.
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
            shutdown: CancellationToken::new(),
        });
        let account = &options.worker_service_account;
        let server = Arc::new(Server {
            authenticator: Arc::new(Authenticator::new(client.clone(), &namespace, account).await),
            leadership: Leadership::default(),
            services: parking_lot::RwLock::default(),
            metrics: replica.metrics.clone(),
            shutdown: replica.shutdown.clone(),
        });

        raise_file_limit();
        let grpc_listener = Listener::bind(options.listen, "--listen")?;
        let http_listener = Listener::bind(options.http_listen, "--http-listen")?;
        info!(version = VERSION, namespace, %parallelism, max_qps = options.max_qps, "loading");

        let bound = grpc_listener.address().map_err(CandidateError::NoRoute)?;
        let me = Candidate::new(options.candidate, bound, access.first_hop()).await?;
        let leases = Api::namespaced(
            lease_client(&access).map_err(StartError::Thread)?,
            &namespace,
        );
        let (lease, leadership) = (lease_name(replica.instance.as_deref()), &server.leadership);
        let mut election = Election::new(leases, lease, me, leadership.clone());
        // Try for the Lease before the watches start. Acquiring it later forces a relist, which a
        // master with no rival can thus avoid.
        let held_lease = election.try_acquire().await.map_err(StartError::Lease)?;

        // Start the watches before the term begins, or the term would see no watches and conclude
        // that all have loaded.
        let cache = &replica.cache;
        cache.follow(&client, tasks);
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
            Arc::new(MasterProbe {
                replica: replica.clone(),
                server: server.clone(),
            }),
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

    /// Alternates between standing by and leading. Returns only if a task of a term has ended.
    async fn lead_when_elected(&mut self) {
        let watches = &self.replica.cache.watches;
        loop {
            let mut acquired = None;
            if self.term.is_none() {
                // A replica that cannot load must not take the Lease from one that could.
                watches.loaded().await;
                acquired = Some(self.election.acquire().await);
                // List everything again: rules from a lagging watch would undo what the last leader
                // wrote from newer ones.
                watches.relist();
            }
            let lead = async {
                if let Some(held_lease) = acquired {
                    let term = self
                        .term
                        .insert(begin_term_with_retries(&self.replica, held_lease).await);
                    *self.server.services.write() = Some(term.services.clone());
                }
                if let Some(term) = &mut self.term {
                    term.task_ended().await;
                }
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
}

impl Probe for MasterProbe {
    fn why_not_ready(&self) -> Option<String> {
        if self.replica.shutdown.is_cancelled() {
            return Some("the master is shutting down".into());
        }
        self.replica.cache.watches.why_not_loaded()
    }

    fn metrics(&self) -> &Registry {
        let Replica { metrics, cache, .. } = &*self.replica;
        let services = self.server.leader_services();
        metrics.leader.set(services.is_ok().into());
        metrics.feature_sets.set(count(cache.sets.len()).into());
        let status = match services {
            Ok(services) => services.admin.overview.status(),
            Err(_) => v1::Status {
                parallelism: count(cache.settings().parallelism.0.get()),
                ..v1::Status::default()
            },
        };
        metrics.refresh(&status, &Awaited::NAMES)
    }
}
