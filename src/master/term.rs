//! Builds and owns everything that lives for one term as leader.
//!
//! It is all dropped when the Lease is lost, so each term begins like a fresh start: with no
//! reports, with the stored state, and with lists that are newer than the last leader's last write.

use std::{sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use kube::{Api, Client};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    admin::{
        Admin, commands::Commands, fleet::LackingHardware, gpus::Gpus, inspector::Inspector,
        nodes::NodeQueries, outages::Outages, status::StatusBuilder,
    },
    cache::{Cache, Store, topology::publisher},
    config::MasterConfig,
    controllers::{
        Dispatcher, WatchEvents,
        conditions::ConditionController,
        garbage::GarbageCollector,
        group::GroupController,
        node::{NodeController, causes::Rollouts, evaluator::Evaluator, memory::NodeMemories},
        topology::TopologyController,
    },
    events::Events,
    guards::{
        brake::Brake, cordons::Cordons, forgotten::ForgottenWorkers, gate::Gate, last_good_config,
        lost_objects::LostObjects, pause::PauseControl, pool_size::PoolSize,
    },
    jobs::Jobs,
    leader::HeldLease,
    metrics::MasterMetrics,
    server::{LeaderServices, ReportHandler},
    state::{STATE_OBJECT, StateConfigMap, StoredRecords},
};
use crate::{
    api::cluster::CallError,
    files::config::LiveConfig,
    queue::{Pool, RateLimiter},
};

const SWEEP_INTERVAL: Duration = Duration::from_mins(1);
/// How long a report or an object may wait for a Node that this master has never seen.
const ORPHAN_GRACE: SignedDuration = SignedDuration::from_mins(10);
/// How long the queue gets to empty on shutdown. The next leader rediscovers whatever is left.
const DRAIN_GRACE: Duration = Duration::from_millis(500);
/// How long a shutdown waits for the pool in all, even if writes are still in flight.
const DRAIN_DEADLINE: Duration = Duration::from_millis(1200);
/// How long a shutdown then waits for the stored state to be written, before it releases the Lease.
const STORE_DEADLINE: Duration = Duration::from_millis(400);

/// The state that a master has whether it leads or not.
pub struct Replica {
    pub client: Client,
    pub cache: Arc<Cache>,
    pub metrics: Arc<MasterMetrics>,
    pub config: watch::Receiver<LiveConfig<MasterConfig>>,
    pub instance: Option<String>,
    pub max_qps: u32,
    /// The name of the workers' ServiceAccount.
    pub worker_account: String,
    /// Cancelled when the master starts to shut down.
    pub shutdown: CancellationToken,
}

/// One term as leader. Dropping it aborts the term's tasks.
pub struct LeaderTerm {
    pub services: LeaderServices,
    components: TermComponents,
    pause: Arc<PauseControl>,
    tasks: JoinSet<()>,
}

/// The components that the controllers and the gRPC services share.
struct TermComponents {
    held_lease: HeldLease,
    state: Arc<StateConfigMap>,
    store: Arc<Store>,
    jobs: Jobs,
    events: Arc<Events>,
    gate: Arc<Gate>,
    brake: Arc<Brake>,
    lost_objects: Arc<LostObjects>,
    forgotten: Arc<ForgottenWorkers>,
    cordons: Arc<Cordons>,
    memories: Arc<NodeMemories>,
    outages: Arc<Outages>,
    rollouts: Arc<Rollouts>,
    lacking_hardware: Arc<LackingHardware>,
    garbage: Arc<GarbageCollector>,
    topology: Arc<TopologyController>,
    conditions: Arc<ConditionController>,
    groups: Arc<GroupController>,
}

impl LeaderTerm {
    /// Loads the stored state and starts the term's tasks. Nothing is written to a Node until the
    /// watches are current.
    pub async fn begin(replica: &Replica, held_lease: HeldLease) -> Result<Self, CallError> {
        let Replica { client, cache, .. } = replica;
        let api = Api::namespaced(client.clone(), &cache.namespace);
        let stored = StoredRecords::read(api, replica.instance.as_deref()).await?;
        let mut tasks = JoinSet::new();
        let components = TermComponents::new(replica, held_lease, &stored, &mut tasks);
        let TermComponents { state, jobs, .. } = &components;
        if stored.needs_migration() {
            state.restore().await?;
        }

        let pool = Arc::new(Pool::new(
            jobs.queue.clone(),
            Arc::new(components.dispatcher(replica)),
            cache.settings().parallelism.0,
            RateLimiter::per_second(replica.max_qps),
        ));
        let pool_size = Arc::new(PoolSize::new(pool.clone(), cache.clone(), state.clone()));
        pool_size.load(&stored).await?;
        let (gate, held_lease) = (components.gate.clone(), components.held_lease.clone());
        let pause = Arc::new(PauseControl::new(
            pool,
            gate,
            jobs.clone(),
            state.clone(),
            held_lease,
        ));
        pause.load(&stored).await?;

        components.spawn_tasks(replica, &pause, &pool_size, &mut tasks);
        info!("leading");
        Ok(Self {
            services: LeaderServices {
                admin: Arc::new(components.admin(replica, &pause, pool_size)),
                reports: Arc::new(components.report_handler(replica, &pause)),
            },
            components,
            pause,
            tasks,
        })
    }

    /// Waits until one of the term's tasks ends, which would be a bug.
    pub async fn task_ended(&mut self) {
        self.tasks.join_next().await;
    }

    /// Gives queued work a moment to finish, stops the pool, and brings the stored state up to date
    /// for the next leader.
    pub async fn drain(&self) {
        let TermComponents {
            jobs,
            state,
            lost_objects,
            ..
        } = &self.components;
        let emptied = async {
            while self.pause.paused().is_none() && jobs.queue.counts().queued > 0 {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let stopped = async {
            let _ = timeout(DRAIN_GRACE, emptied).await;
            self.pause.end().await;
        };
        let _ = timeout(DRAIN_DEADLINE, stopped).await;
        let stored = async { state.restore().await.and(lost_objects.store().await) };
        if !matches!(timeout(STORE_DEADLINE, stored).await, Ok(Ok(()))) {
            warn!("cannot bring ConfigMap {STATE_OBJECT} up to date for the next leader");
        }
    }
}

impl TermComponents {
    fn new(
        replica: &Replica,
        held_lease: HeldLease,
        stored: &StoredRecords,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let Replica {
            client,
            cache,
            metrics,
            ..
        } = replica;
        let state = Arc::new(StateConfigMap::new(stored, held_lease.clone()));
        let (store, jobs) = (Arc::new(Store::new(cache.clone())), Jobs::default());
        let (events, send_events) =
            Events::new(client.clone(), held_lease.clone(), cache.settings().shadow);
        tasks.spawn(send_events);
        let gate = Arc::new(Gate::new(
            client.clone(),
            held_lease.clone(),
            cache.clone(),
            metrics.clone(),
        ));
        let events = Arc::new(events);
        Self {
            groups: Arc::new(GroupController {
                store: store.clone(),
                gate: gate.clone(),
                jobs: jobs.clone(),
                events: events.clone(),
                metrics: metrics.clone(),
                members: parking_lot::Mutex::default(),
            }),
            events,
            brake: Arc::new(Brake::new(state.clone(), jobs.clone(), stored)),
            lost_objects: Arc::new(LostObjects::new(cache.clone(), state.clone(), stored)),
            forgotten: Arc::new(ForgottenWorkers::new(store.clone(), state.clone(), stored)),
            cordons: Arc::new(Cordons::new(state.clone(), stored)),
            memories: Arc::default(),
            rollouts: Arc::default(),
            lacking_hardware: Arc::default(),
            outages: Arc::new(Outages::new(store.clone(), replica.worker_account.clone())),
            garbage: Arc::new(GarbageCollector {
                client: client.clone(),
                store: store.clone(),
                gate: gate.clone(),
                jobs: jobs.clone(),
            }),
            topology: Arc::new(TopologyController::new(
                client.clone(),
                store.clone(),
                gate.clone(),
                jobs.clone(),
                publisher(replica.instance.as_deref()),
            )),
            conditions: Arc::new(ConditionController {
                store: store.clone(),
                gate: gate.clone(),
                jobs: jobs.clone(),
                budgets: dashmap::DashMap::new(),
            }),
            held_lease,
            state,
            store,
            jobs,
            gate,
        }
    }

    fn dispatcher(&self, replica: &Replica) -> Dispatcher {
        Dispatcher {
            nodes: Arc::new(NodeController {
                evaluator: Arc::new(Evaluator::new(self.store.clone())),
                client: replica.client.clone(),
                store: self.store.clone(),
                gate: self.gate.clone(),
                brake: self.brake.clone(),
                forgotten: self.forgotten.clone(),
                memories: self.memories.clone(),
                jobs: self.jobs.clone(),
                events: self.events.clone(),
                rollouts: self.rollouts.clone(),
                metrics: replica.metrics.clone(),
            }),
            groups: self.groups.clone(),
            garbage: self.garbage.clone(),
            topology: self.topology.clone(),
            conditions: self.conditions.clone(),
            gate: self.gate.clone(),
            held_lease: self.held_lease.clone(),
            cache: replica.cache.clone(),
            events: self.events.clone(),
            metrics: replica.metrics.clone(),
        }
    }

    fn admin(
        &self,
        replica: &Replica,
        pause: &Arc<PauseControl>,
        pool_size: Arc<PoolSize>,
    ) -> Admin {
        let nodes = Arc::new(NodeQueries {
            store: self.store.clone(),
            jobs: self.jobs.clone(),
            brake: self.brake.clone(),
            memories: self.memories.clone(),
            outages: self.outages.clone(),
        });
        Admin {
            status_builder: StatusBuilder {
                store: self.store.clone(),
                nodes: nodes.clone(),
                jobs: self.jobs.clone(),
                pause: pause.clone(),
                pool_size: pool_size.clone(),
                brake: self.brake.clone(),
                lost_objects: self.lost_objects.clone(),
                cordons: self.cordons.clone(),
                config: replica.config.clone(),
                max_qps: replica.max_qps,
                shutdown: replica.shutdown.clone(),
                began: Instant::now(),
                lacking_hardware: self.lacking_hardware.clone(),
            },
            inspector: Inspector::new(nodes.clone()),
            gpus: Gpus {
                nodes: nodes.clone(),
                cordons: self.cordons.clone(),
                events: self.events.clone(),
            },
            commands: Commands {
                store: self.store.clone(),
                jobs: self.jobs.clone(),
                pause: pause.clone(),
                pool_size,
                brake: self.brake.clone(),
                lost_objects: self.lost_objects.clone(),
                forgotten: self.forgotten.clone(),
                topology: self.topology.clone(),
                conditions: self.conditions.clone(),
            },
            nodes,
        }
    }

    fn report_handler(&self, replica: &Replica, pause: &PauseControl) -> ReportHandler {
        ReportHandler {
            pause: pause.subscribe(),
            store: self.store.clone(),
            jobs: self.jobs.clone(),
            topology: self.topology.clone(),
            conditions: self.conditions.clone(),
            cordons: self.cordons.clone(),
            forgotten: self.forgotten.clone(),
            events: self.events.clone(),
            metrics: replica.metrics.clone(),
            held_lease: self.held_lease.clone(),
        }
    }

    /// Subscribes to the watches, and spawns the term's background loops. The pool starts once the
    /// watches are current.
    fn spawn_tasks(
        &self,
        replica: &Replica,
        pause: &Arc<PauseControl>,
        pool_size: &Arc<PoolSize>,
        tasks: &mut JoinSet<()>,
    ) {
        let watch_events = Arc::new(WatchEvents {
            store: self.store.clone(),
            jobs: self.jobs.clone(),
            brake: self.brake.clone(),
            garbage: self.garbage.clone(),
            topology: self.topology.clone(),
            conditions: self.conditions.clone(),
            events: self.events.clone(),
        });
        replica
            .cache
            .listen(Arc::<WatchEvents>::downgrade(&watch_events));
        let groups = self.groups.clone();
        let (cache, pause, memories) =
            (replica.cache.clone(), pause.clone(), self.memories.clone());
        let (state, pool_size, config) = (
            self.state.clone(),
            pool_size.clone(),
            replica.config.clone(),
        );
        let (lost_objects, outages) = (self.lost_objects.clone(), self.outages.clone());
        let (rollouts, lacking_hardware) = (self.rollouts.clone(), self.lacking_hardware.clone());
        tasks.spawn(async move {
            let WatchEvents {
                brake,
                topology,
                events,
                store,
                ..
            } = &*watch_events;
            let once_loaded = async {
                cache.watches.until_relisted().await;
                watch_events.resync();
                pause.begin().await;
                let (nodes, paused) = (cache.nodes.names().len(), pause.paused().is_some());
                info!(nodes, paused, "ready");
                tokio::join!(
                    lost_objects.keep_storing(),
                    groups.keep_computing(),
                    rollouts.keep_summing_up(events),
                    lacking_hardware.keep_counting(store),
                    sweep(&watch_events, &memories)
                );
            };
            tokio::join!(
                once_loaded,
                state.keep_restoring(),
                last_good_config::keep_storing(&state, config),
                pause.end_timed_pauses(),
                pool_size.follow_config(),
                brake.keep_expiring_and_storing(&cache),
                outages.keep_checking(),
                topology.resync_after_lists(),
            );
        });
    }
}

/// Periodically requeues failed updates, and frees what belongs to Nodes that are gone. It never
/// returns.
async fn sweep(handlers: &WatchEvents, memories: &NodeMemories) {
    let is_old = |time: Option<Timestamp>| {
        time.is_none_or(|time| Timestamp::now().duration_since(time) > ORPHAN_GRACE)
    };
    loop {
        sleep(SWEEP_INTERVAL).await;
        handlers.jobs.queue.requeue_failed();
        handlers.garbage.queue_orphans(is_old);
        handlers.garbage.drop_orphaned_reports(is_old);
        handlers.topology.queue_orphans(is_old);
        handlers.conditions.sweep();
        memories.sweep();
    }
}
