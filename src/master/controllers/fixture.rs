//! A leader for unit tests: a store, the guards and the node controller, with an API server that is
//! only a map in memory. The tests of the controllers and of the admin answers share it.

use std::{collections::BTreeMap, convert::Infallible, num::NonZeroUsize, sync::Arc};

use http::{Method, Request, Response};
use kube::{Api, Client, client::Body};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::node::{NodeController, evaluator::Evaluator};
use crate::{
    api::{cluster, protobuf},
    features::{FeatureSet, Features},
    master::{
        cache::{
            Cache, FeatureRow, NodeIdentity, NodeObject, RuleRow, Store, StoredReport, WatchUpdate,
            daemon_sets::DaemonSetRow, message_of,
        },
        config::{MasterConfig, Overrides, Settings},
        events::Events,
        guards::{brake::Brake, forgotten::ForgottenWorkers, gate::Gate, pause::PauseControl},
        jobs::Jobs,
        key::ObjectKey,
        leader::HeldLease,
        metrics::MasterMetrics,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{
        FinishedUpdate, Handler, Pool, Priority, Queue, RateLimiter, UpdateResult, WriteThrottle,
    },
    rules::node::Tracking,
};

/// A label that the tests' workers and rules give.
pub const GPU: &str = "example.com/gpu";

/// Stores objects by name, applies merge patches to them, and checks their `resourceVersion`.
#[derive(Default)]
pub struct FakeApiServer {
    objects: BTreeMap<String, Value>,
    version: u64,
    /// Each accepted write, as `NAME` or `NAME/status`.
    writes: Vec<String>,
    /// Requests for the object of this name fail.
    pub unavailable: Option<&'static str>,
    /// Runs while the next request is in flight.
    pub before_answer: Option<Box<dyn FnOnce() + Send>>,
}

impl FakeApiServer {
    fn answer(&mut self, method: &Method, url: &str, body: &[u8]) -> (u16, Value) {
        if let Some(before_answer) = self.before_answer.take() {
            before_answer();
        }
        let failure = |code: u16, reason| {
            let status =
                json!({"status": "Failure", "code": code, "reason": reason, "message": reason});
            (code, status)
        };
        let target = ["/nodes/", "/configmaps/"]
            .iter()
            .find_map(|kind| url.split_once(kind));
        let Some((_, target)) = target else {
            return failure(404, "NotFound");
        };
        let name = target.trim_end_matches("/status");
        if self.unavailable == Some(name) {
            return failure(503, "ServiceUnavailable");
        }
        if method == Method::PATCH {
            let patch: Value = serde_json::from_slice(body).unwrap();
            let expected = &patch["metadata"]["resourceVersion"];
            if !expected.is_null() && *expected != self.objects[name]["metadata"]["resourceVersion"]
            {
                return failure(409, "Conflict");
            }
            self.edit(name, &patch);
            self.writes.push(target.into());
        }
        (200, self.objects[name].clone())
    }

    /// Patches or creates an object as another client would. The master's cache does not see that.
    pub fn edit(&mut self, name: &str, patch: &Value) {
        let object = self.objects.entry(name.into()).or_default();
        merge(object, patch);
        self.version += 1;
        object["metadata"]["resourceVersion"] = self.version.to_string().into();
    }
}

/// Applies a JSON merge patch (RFC 7386).
fn merge(target: &mut Value, patch: &Value) {
    let Some(fields) = patch.as_object() else {
        return target.clone_from(patch);
    };
    for (key, value) in fields {
        if !value.is_null() {
            merge(&mut target[key], value);
        } else if let Some(target) = target.as_object_mut() {
            target.remove(key);
        }
    }
}

fn client_of(server: Arc<Mutex<FakeApiServer>>) -> Client {
    let serve = move |request: Request<Body>| {
        let server = server.clone();
        async move {
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await.unwrap();
            let (code, reply) = server.lock().answer(&head.method, head.uri.path(), &body);
            let reply = Body::from(if code == 200 && head.uri.path().contains("/nodes/") {
                protobuf::encode(&message_of(&reply))
            } else {
                reply.to_string().into_bytes()
            });
            Ok::<_, Infallible>(Response::builder().status(code).body(reply).unwrap())
        }
    };
    Client::new(tower::service_fn(serve), "default")
}

/// Runs the node controller in a pool, which is the only source of a [`WriteThrottle`].
struct Updater {
    controller: Arc<NodeController>,
    results: mpsc::UnboundedSender<UpdateResult>,
}

impl Handler<String> for Updater {
    async fn update(&self, name: &String, throttle: &WriteThrottle) -> UpdateResult {
        let result = self.controller.update(name, throttle).await;
        let _ = (self.results).send(result.err().unwrap_or(UpdateResult::Done));
        // The test decides whether to try again.
        UpdateResult::Done
    }

    fn finished(&self, _: &String, _: &FinishedUpdate) {}
}

/// A leader that has loaded. Nothing runs by itself: a test calls [`Self::update`].
pub struct TestLeader {
    pub server: Arc<Mutex<FakeApiServer>>,
    pub store: Arc<Store>,
    pub controller: Arc<NodeController>,
    pub state: Arc<StateConfigMap>,
    pub pool: Arc<Pool>,
    pub pause: Arc<PauseControl>,
    queue: Arc<Queue<String>>,
    results: tokio::sync::Mutex<mpsc::UnboundedReceiver<UpdateResult>>,
}

impl TestLeader {
    /// A leader with the default config, and `flags` on top of it.
    pub async fn new(flags: Overrides) -> Self {
        let server = Arc::new(Mutex::new(FakeApiServer::default()));
        server.lock().edit(STATE_OBJECT, &json!({}));
        let (client, lease) = (client_of(server.clone()), HeldLease::for_test());
        let stored = StoredRecords::read(Api::default_namespaced(client.clone()), None);
        let stored = stored.await.unwrap();
        let state = Arc::new(StateConfigMap::new(&stored, lease.clone()));

        let settings = Settings::new(&MasterConfig::default(), &flags);
        let cache = Arc::new(Cache::new("default".into(), Tracking::new(None), settings));
        let (store, jobs) = (Arc::new(Store::new(cache.clone())), Jobs::default());
        let metrics = Arc::new(MasterMetrics::new());
        let gate = Arc::new(Gate::new(
            client.clone(),
            lease.clone(),
            cache,
            metrics.clone(),
        ));
        let controller = Arc::new(NodeController {
            evaluator: Arc::new(Evaluator::new(store.clone())),
            client,
            store: store.clone(),
            gate: gate.clone(),
            brake: Arc::new(Brake::new(state.clone(), jobs.clone(), &stored)),
            forgotten: Arc::new(ForgottenWorkers::new(store.clone(), state.clone(), &stored)),
            memories: Arc::default(),
            rollouts: Arc::default(),
            jobs: jobs.clone(),
            events: Arc::new(Events::new(cluster::unreachable(), lease.clone(), true).0),
            metrics,
        });

        let (queue, (sender, results)) = (Arc::new(Queue::default()), mpsc::unbounded_channel());
        let updater = Arc::new(Updater {
            controller: controller.clone(),
            results: sender,
        });
        let rate = RateLimiter::per_second(1000);
        let pool = Arc::new(Pool::new(queue.clone(), updater, NonZeroUsize::MIN, rate));
        let pause = Arc::new(PauseControl::new(
            pool.clone(),
            gate,
            jobs,
            state.clone(),
            lease,
        ));
        pause.begin().await;
        Self {
            server,
            store,
            controller,
            state,
            pool,
            pause,
            queue,
            results: results.into(),
        }
    }

    /// Creates or patches a Node as another client would, and lets the cache see it.
    pub fn edit_node(&self, name: &str, patch: &Value) {
        let identity = json!({"metadata": {"name": name, "uid": name}});
        self.server.lock().edit(name, &identity);
        self.server.lock().edit(name, patch);
        let node = NodeObject::from(message_of(&self.node(name)));
        (self.store.cache.nodes).apply(WatchUpdate::Put(name.into(), node.view()));
    }

    /// Adds a Node whose worker reports `labels`, and brings it up to date.
    pub async fn add_node(&self, name: &str, labels: &[(&str, &str)]) {
        self.edit_node(name, &json!({}));
        self.send_report(name, report(labels));
        assert_eq!(self.update(name).await, UpdateResult::Done);
        self.take_writes();
    }

    /// Adds a Node that an earlier leader gave the label [`GPU`], and whose worker has not reported.
    pub fn add_silent_node(&self, name: &str) {
        let annotations = json!({"nfd.node.kubernetes.io/feature-labels": GPU});
        let metadata = json!({"labels": {GPU: "true"}, "annotations": annotations});
        self.edit_node(name, &json!({"metadata": metadata}));
    }

    /// Connects the node's worker, and accepts `report` from it.
    pub fn send_report(&self, name: &str, report: StoredReport) {
        let identity = NodeIdentity {
            node_uids: vec![name.into()],
            boot_id: None,
        };
        let (stream, _) = self.store.reports.open(name, Arc::new(identity));
        self.store.reports.accept(name, stream, report).unwrap();
    }

    /// Creates or replaces the NodeFeatureRule `name`, with `rule` as its only rule.
    pub fn apply_rule(&self, name: &str, rule: &Value) {
        let object = json!({"metadata": {"name": name, "uid": name}, "spec": {"rules": [rule]}});
        let row = RuleRow::new(&serde_json::from_value(object).unwrap());
        assert_eq!(row.error, None);
        (self.store.cache).apply_rules(WatchUpdate::Put(name.into(), row));
    }

    /// Creates or replaces a third party's NodeFeature for `node`.
    pub fn apply_features(&self, node: &str, spec: &Value) -> ObjectKey {
        let labels = json!({"nfd.node.kubernetes.io/node-name": node});
        let metadata =
            json!({"name": "vendor", "namespace": "vendor", "uid": "vendor", "labels": labels});
        let object = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let cache = &self.store.cache;
        let row = FeatureRow::new(&object, &cache.namespace, &cache.sets);
        assert_eq!(row.error, None);
        let key = row.subject.key.clone();
        (cache.features).apply(WatchUpdate::Put(key.clone(), row), |_| true);
        key
    }

    /// Adds the DaemonSet `default/driver`, which selects nodes by the label [`GPU`].
    pub fn add_gpu_daemon_set(&self) {
        let pod = json!({"containers": [], "nodeSelector": {GPU: "true"}});
        let object = json!({
            "metadata": {"name": "driver", "namespace": "default"},
            "spec": {"selector": {}, "template": {"spec": pod}},
        });
        let row = DaemonSetRow::new(serde_json::from_value(object).unwrap());
        (self.store.cache.daemon_sets).apply(WatchUpdate::Put(row.key.clone(), row));
    }

    /// Runs one update of the node, even if the pool is paused, and returns how it ended.
    pub async fn update(&self, name: &str) -> UpdateResult {
        self.pool.start();
        self.queue.add(name.into(), Priority::High);
        self.results.lock().await.recv().await.unwrap()
    }

    /// The Node as the API server has it.
    pub fn node(&self, name: &str) -> Value {
        self.server.lock().objects[name].clone()
    }

    pub fn has_label(&self, name: &str, key: &str) -> bool {
        !self.node(name)["metadata"]["labels"][key].is_null()
    }

    /// The writes that the API server has accepted since the last call.
    pub fn take_writes(&self) -> Vec<String> {
        std::mem::take(&mut self.server.lock().writes)
    }
}

/// A worker's report with these labels, and no feature sets.
pub fn report(labels: &[(&str, &str)]) -> StoredReport {
    let labels = labels
        .iter()
        .map(|&(key, value)| (key.into(), value.into()));
    StoredReport {
        features: Features::default(),
        labels: Arc::new(FeatureSet::of_attributes(labels.collect())),
        origins: None,
        holds: Vec::new(),
        boot_id: None,
        warnings: Vec::new(),
        worker_version: "test".into(),
    }
}

/// A report that has no labels, and the set `cpu.cpuid` with this one flag.
pub fn report_with_cpu_flag(flag: &str) -> StoredReport {
    let mut report = report(&[]);
    (report.features).insert("cpu.cpuid", FeatureSet::of_flags([flag.into()].into()));
    report
}

/// A rule that gives the label [`GPU`] if the operator `op` matches the flag `AVX` in `cpu.cpuid`.
pub fn avx_rule(op: &str) -> Value {
    json!({
        "name": "avx",
        "labels": {GPU: "true"},
        "matchFeatures": [{"feature": "cpu.cpuid", "matchExpressions": {"AVX": {"op": op}}}],
    })
}
