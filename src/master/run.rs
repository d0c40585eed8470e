//! The master's life: set up, run, drain.

use std::{path::PathBuf, sync::Arc, time::Duration};

use kube::Api;
use prometheus_client::registry::Registry;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{sync::Notify, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    Master,
    auth::Authenticator,
    brake::{self, Brake},
    chores,
    config::{MasterConfig, Overrides, Settings},
    control::Control,
    events::Events,
    feeds, fpga,
    gpus::Cordons,
    grpc,
    leader::{Candidate, CandidateError, CandidateFlags, Election, Leadership, client_aside},
    metrics::Metrics,
    node::Tracking,
    overview::Notes,
    roll::{self, Roll},
    state::{STATE_OBJECT, State},
    store::Store,
    term,
    tls::{Certificates, TlsError, TlsFlags},
    topology::{self, Topologies},
    update::Newcomers,
    watch::Watches,
};
use crate::{
    api::{
        cluster::{self, CallError, ConnectError, Location, OwnNamespace},
        leader::lease_name,
    },
    files::config::{self, Source},
    ops::{
        VERSION,
        http::{self, Probe},
        listener::{ListenAddress, ListenError, Listener},
    },
    queue::{Pool, Rate},
    rules::names,
};

const DEFAULT_CONFIG: &str = "/etc/kubernetes/node-feature-discovery/nfd-master.conf";
/// How long the queue gets to empty after a signal. What is left is found again by the next master.
const DRAIN_GRACE: Duration = Duration::from_millis(500);
/// How long after a signal the Lease is handed over, even if writes are still in flight.
const HANDOVER: Duration = Duration::from_millis(1300);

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
    instance: Instance,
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
pub struct Instance {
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
    #[error("cannot read ConfigMap {STATE_OBJECT} ({0}); apply deploy/rbac, and check --namespace")]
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
    let Some(started) = stop
        .run_until_cancelled(Box::pin(start(options, &mut tasks)))
        .await
    else {
        return Ok(());
    };
    let Started {
        master,
        control,
        mut election,
        leads,
    } = started?;
    let run_and_drain = async {
        // A master that has lost a watch would go on looking healthy, with a cache that grows stale.
        let broken = stop.run_until_cancelled(tasks.join_next()).await.is_some();
        info!("draining");
        master.ending.cancel();
        let emptied = async {
            while !broken && control.paused().is_none() && master.queue.counts().queued > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let drained = async {
            let _ = tokio::time::timeout(DRAIN_GRACE, emptied).await;
            control.end().await;
        };
        let _ = tokio::time::timeout(HANDOVER, master.leadership.while_leading(drained)).await;
        broken
    };
    let broken = tokio::select! {
        broken = run_and_drain => broken,
        () = term::serve(&master, &control, &mut election, leads) => true,
    };
    election.resign().await;
    if broken {
        Err(StartError::TaskEnded)
    } else {
        Ok(())
    }
}

struct Started {
    master: Arc<Master>,
    control: Arc<Control>,
    election: Election,
    leads: bool,
}

async fn start(options: Options, tasks: &mut JoinSet<()>) -> Result<Started, StartError> {
    let source = Source::new(options.config, DEFAULT_CONFIG);
    let loaded = config::load_or_last_good::<MasterConfig>(&source, None)?;
    let settings = Settings::new(&loaded.value, &options.overrides);
    let namespace = options.namespace.resolve();
    let (client, access) = cluster::connect_and_locate(&options.cluster).await?;
    let tls = Certificates::load(&client, &namespace, &options.tls).await?;

    let leadership = Leadership::default();
    let (events, send_events) = Events::new(client.clone(), leadership.clone(), settings.shadow);
    let parallelism = settings.parallelism;
    let master = Arc::new(Master {
        store: Store::new(
            namespace.clone(),
            Tracking::new(options.instance.name.as_deref()),
            settings,
        ),
        topologies: Topologies::new(options.instance.name.as_deref()),
        client: client.clone(),
        leadership: leadership.clone(),
        state: State::new(
            Api::namespaced(client.clone(), &namespace),
            leadership.clone(),
        ),
        brake: Brake::default(),
        roll: Roll::default(),
        cordons: Cordons::default(),
        newcomers: Newcomers::default(),
        notes: Notes::default(),
        queue: Arc::default(),
        watches: Watches::default(),
        metrics: Metrics::new(),
        events,
        config: config::follow(source, loaded),
        max_qps: options.max_qps,
        groups_outdated: Notify::new(),
        ending: CancellationToken::new(),
    });
    let pool = Pool::new(
        master.queue.clone(),
        master.clone(),
        parallelism.0,
        Rate::per_second(options.max_qps),
    );
    let control = Arc::new(Control::new(pool, master.clone()));
    let authenticator =
        Arc::new(Authenticator::new(client, &namespace, &options.worker_service_account).await);

    raise_file_limit();
    let grpc_listener = Listener::bind(options.listen, "--listen")?;
    let http_listener = Listener::bind(options.http_listen, "--http-listen")?;
    info!(version = VERSION, namespace, %parallelism, max_qps = options.max_qps, "loading");

    let bound = grpc_listener.address().map_err(CandidateError::NoRoute)?;
    let me = Candidate::new(options.candidate, bound, &access.cluster_url).await?;
    let leases = client_aside(access).map_err(StartError::Thread)?;
    let leases = Api::namespaced(leases, &namespace);
    let lease = lease_name(options.instance.name.as_deref());
    let mut election = Election::new(leases, lease, me, leadership);
    // Before the watches start, so that a master on its own lists everything only once.
    let leads = election.try_to_win().await.map_err(StartError::Lease)?;
    if leads {
        (term::begin(&master, &control).await).map_err(StartError::State)?;
    }

    spawn_chores(tasks, &master, &control, options.overrides);
    tasks.spawn(send_events);
    tasks.spawn(chores::sweep(master.clone(), authenticator.clone()));
    let (leadership, expiry) = (
        master.leadership.clone(),
        &master.metrics.certificate_expiry,
    );
    let tls = tls.keep(tasks, move || leadership.leads(), expiry.clone());
    fpga::start(&options.fpga, &options.tls, &tls, &master, tasks)?;
    tasks.spawn(http::serve(
        http_listener,
        Arc::new((master.clone(), control.clone())),
    ));
    tasks.spawn(grpc::serve(
        grpc_listener,
        tls,
        master.clone(),
        control.clone(),
        authenticator,
    ));
    Ok(Started {
        master,
        control,
        election,
        leads,
    })
}

fn spawn_chores(
    tasks: &mut JoinSet<()>,
    master: &Arc<Master>,
    control: &Arc<Control>,
    flags: Overrides,
) {
    // First, so that nothing else finds the list of watches empty and takes that for loaded.
    for watch in feeds::follow_all(master) {
        tasks.spawn(watch);
    }
    tasks.spawn(topology::follow(master.clone()));
    tasks.spawn(roll::keep(master.clone()));
    tasks.spawn(brake::keep(master.clone()));
    tasks.spawn(control.clone().end_timed_pauses());
    tasks.spawn(chores::guard_state(master.clone()));
    tasks.spawn(chores::refresh_groups(master.clone()));
    tasks.spawn(chores::follow_config(
        master.clone(),
        control.clone(),
        flags,
    ));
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

impl Probe for (Arc<Master>, Arc<Control>) {
    fn unready(&self) -> Option<String> {
        self.0.unready()
    }

    fn metrics(&self) -> &Registry {
        let (master, control) = self;
        master.metrics.leader.set(master.leadership.leads().into());
        master
            .metrics
            .feature_sets
            .set(master.store.sets.len().try_into().unwrap_or(i64::MAX));
        master.metrics.showing(&master.status(control))
    }
}
