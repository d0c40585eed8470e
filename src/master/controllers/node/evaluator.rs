//! Evaluates the rules for one node, away from the threads that serve probes, the Lease and admins.

use std::{num::NonZeroUsize, pin::pin, sync::Arc, thread::available_parallelism};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use crate::{
    master::{
        blocking,
        cache::{NodeInputs, RuleSnapshot, Store},
        controllers::overruns::{Overruns, over_budget},
    },
    queue::{UpdateResult, WriteThrottle},
    rules::{desired::Desired, node::ReportSource},
};

/// How many nodes are evaluated at once: one for each CPU, within these bounds. The lower keeps one
/// slow node from delaying all others, and the upper limits memory.
const MIN_THREADS: usize = 2;
const MAX_THREADS: usize = 4;

/// One node's inputs, and what the rules make of them.
pub struct Evaluated {
    pub inputs: NodeInputs,
    pub rules: RuleSnapshot,
    /// See [`NodeInputs::compute`].
    pub computed: Option<(Desired, ReportSource)>,
}

/// Evaluates a few nodes at a time, however many updaters there are.
pub struct Evaluator {
    store: Arc<Store>,
    threads: Arc<Semaphore>,
    overruns: Mutex<Overruns>,
}

impl Evaluator {
    pub fn new(store: Arc<Store>) -> Self {
        let cpus = available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            store,
            threads: Arc::new(Semaphore::new(cpus.clamp(MIN_THREADS, MAX_THREADS))),
            overruns: Mutex::default(),
        }
    }

    /// Evaluates the node `name`, and then calls `decide`, both on a blocking thread.
    ///
    /// A pause does not wait for the rules, so this fails as soon as the pool stops. It does wait
    /// for `decide`, which may change the node's memory and the brake's counts.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        throttle: &WriteThrottle,
        decide: impl FnOnce(Evaluated) -> T + Send + 'static,
    ) -> Result<T, UpdateResult> {
        let (evaluator, name) = (self.clone(), name.to_owned());
        let (begin_deciding, mut has_begun_deciding) = oneshot::channel();
        let mut work = pin!(async {
            let thread = self.threads.clone().acquire_owned().await;
            blocking::run(move || {
                let (evaluated, _thread) = (evaluator.evaluate(&name), thread);
                begin_deciding.send(()).ok().map(|()| decide(evaluated))
            })
            .await
        });
        let decided = tokio::select! {
            biased;
            () = throttle.stopped() => {
                has_begun_deciding.close();
                has_begun_deciding.try_recv().map_err(|_| UpdateResult::Interrupted)?;
                work.await
            }
            decided = &mut work => decided,
        };
        decided.ok_or(UpdateResult::Interrupted)
    }

    /// Evaluates the node on this thread, and refuses the objects that prove to be over budget.
    pub fn evaluate(&self, name: &str) -> Evaluated {
        let (inputs, rules) = (self.store.inputs(name), self.store.rules());
        let computed = inputs.node.as_ref().and_then(|_| inputs.compute(&rules));
        let over_budget = computed
            .iter()
            .flat_map(|(desired, _)| over_budget(desired));
        let confirmed = self.overruns.lock().confirm(name, over_budget);
        if !confirmed.is_empty() {
            self.store.cache.refuse_rules(&rules.rows, &confirmed);
        }
        Evaluated {
            inputs,
            rules,
            computed,
        }
    }
}
