//! How each fault is brought about.

use std::{fs, ops::Range, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{
    NODES,
    gateway::{Failure, Target},
    oracle, retry,
    schedule::Fault,
    worker_proxy::Left,
    world::World,
};
use crate::support::{Host, feature};

const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/nodemark/leases/nodemark-master";
/// Longer than a master waits for an answer.
const FOR_EVER: Duration = Duration::from_mins(1);

fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

impl World {
    /// Returns when the fault is over, and whether it took effect.
    pub async fn inject(&self, fault: Fault, rng: &mut Rng) -> bool {
        let (node, a_while) = (rng.usize(..NODES), millis(rng, 200..3000));
        let error = Failure::Status(rng.choice([500, 502, 503, 504]).unwrap(), None);
        let intercept_all = async |target: Target, failure, count| {
            let interceptions = (0..count).map(|_| self.gateway.intercept(target.clone(), failure));
            join_all(interceptions).await.iter().all(Option::is_some)
        };
        match fault {
            Fault::LeaderKilled | Fault::StandbyKilled => {
                let _guard = self.masters_lock.lock().await;
                let victim = self.leader().await ^ usize::from(fault == Fault::StandbyKilled);
                self.masters[victim].daemon.end(Signal::KILL).await;
                sleep(a_while).await;
                self.masters[victim].daemon.start_again();
            }
            Fault::LeaderKilledBetweenPatches => return self.kill_between_patches().await,
            Fault::LeaderKilledInPause => self.kill_in_pause().await,
            Fault::LeaderCutOff => self.cut_off_leader().await,
            Fault::ApiServerRestarted | Fault::EtcdRestarted => {
                let _guard = self.servers_lock.lock().await;
                // Killed, an etcd of one member may lose a write that it has confirmed.
                let (server, signal) = match fault {
                    Fault::EtcdRestarted => (&self.servers.etcd, Signal::TERM),
                    _ => (&self.servers.api, Signal::KILL),
                };
                server.end(signal).await;
                server.start_again();
                self.api.until_ready().await;
            }
            Fault::WatchLags | Fault::WatchExpires => {
                let master = self.leader().await ^ usize::from(rng.u8(..4) == 0);
                let failure = match fault {
                    Fault::WatchLags => Failure::Lag(a_while),
                    _ => Failure::Expiry(a_while),
                };
                return intercept_all(Target::Event(master, "nodes"), failure, 1).await;
            }
            Fault::Throttled => {
                let failure = Failure::Status(429, Some(rng.u8(1..=3)));
                return intercept_all(Target::NodeWrite, failure, rng.u8(1..15)).await;
            }
            Fault::ServerErrors => {
                return intercept_all(Target::AnyRequest, error, rng.u8(1..10)).await;
            }
            Fault::NodeRefused => return self.refuse_node(node, error).await,
            Fault::ReplyIsAnError => return intercept_all(Target::Reply, error, 1).await,
            Fault::ReplyLost => {
                return intercept_all(Target::Reply, Failure::Silence(Duration::ZERO), 1).await;
            }
            Fault::ReplyHangs => {
                return intercept_all(Target::Reply, Failure::Silence(a_while), 1).await;
            }
            Fault::ReplyHangsPastDeadline => {
                return intercept_all(Target::Reply, Failure::Silence(FOR_EVER), 1).await;
            }
            Fault::MasterLeftHalfOpen | Fault::WorkerLeftHalfOpen => {
                let left = match fault {
                    Fault::MasterLeftHalfOpen => Left::Master,
                    _ => Left::Worker,
                };
                let cut = async || self.proxy.cut(left, rng).then_some(());
                retry("a stream is open", cut).await;
            }
            Fault::Paused => {
                let _guard = self.pause_lock.lock().await;
                self.pause().await;
                sleep(a_while).await;
                // If the leader has gone meanwhile, the next one gets its chance to forget the pause.
                self.leader().await;
                sleep(a_while / 2).await;
                self.resume().await;
            }
            Fault::Resized => {
                let size = rng.choice([2, 3, 5, 10, 30, 100]).unwrap();
                let status = self.admin(&["resize", &size.to_string()]).await;
                return status["parallelism"] == size;
            }
            Fault::RulesEdited => self.edit_rules(a_while).await,
            Fault::WorkerKilled
            | Fault::SourceLost
            | Fault::TokenExpires
            | Fault::NodeRecreated
            | Fault::RivalLabels
            | Fault::RivalTaints
            | Fault::Drift => return self.inject_on_node(fault, node, rng).await,
        }
        true
    }

    async fn kill_between_patches(&self) -> bool {
        let _guard = self.masters_lock.lock().await;
        let intercept = self
            .gateway
            .intercept(Target::SecondPatch, Failure::Silence(FOR_EVER));
        let Some(master) = intercept.await else {
            return false;
        };
        self.replace_master(master).await;
        true
    }

    async fn kill_in_pause(&self) {
        let _guard = (self.pause_lock.lock().await, self.masters_lock.lock().await);
        self.pause().await;
        self.replace_master(self.leader().await).await;
        // The new leader then has changes to write, which only the stored pause keeps back.
        retry("most workers are back", async || {
            let status = self.admin(&["status"]).await;
            (status["connected"].as_u64()? > NODES as u64 * 3 / 4).then_some(())
        })
        .await;
        self.resume().await;
    }

    async fn replace_master(&self, master: usize) {
        self.masters[master].daemon.end(Signal::KILL).await;
        // The Lease can be released early once no request of the dead master is in flight.
        let finished = async || self.gateway.calls[master].is_empty().then_some(());
        retry("its calls are over", finished).await;
        let release = |lease: &Value| match lease["spec"]["holderIdentity"].as_str() {
            Some(holder) if holder.starts_with(&format!("master-{master}_")) => {
                json!({"spec": {"holderIdentity": null}})
            }
            _ => json!({}),
        };
        self.api.update(LEASE, release).await;
        self.masters[master].daemon.start_again();
    }

    /// The leader sees the edit only when it lists again, and the standby so late that it may lead by then.
    async fn edit_rules(&self, a_while: Duration) {
        let leader = self.leader().await;
        let intercept = |master, failure| {
            (self.gateway).intercept(Target::Event(master, "nodefeaturerules"), failure)
        };
        let interceptions = [
            intercept(leader, Failure::Expiry(a_while)),
            intercept(leader ^ 1, Failure::Lag(Duration::from_secs(10))),
        ];
        self.roll_out().await;
        // A master that is down, or is listing, gets no event.
        let _ = timeout(Duration::from_secs(3), join_all(interceptions)).await;
    }

    async fn refuse_node(&self, node: usize, error: Failure) -> bool {
        let _guard = self.nodes[node].busy.lock().await;
        let target = Target::WriteTo(oracle::name(node));
        let refusals = join_all((0..6).map(|_| self.gateway.intercept(target.clone(), error)));
        // More than once, since other faults may spend some of its retries.
        let changes = async {
            loop {
                self.change(node);
                sleep(Duration::from_secs(8)).await;
            }
        };
        tokio::select! {
            refusals = refusals => refusals.iter().all(Option::is_some),
            () = changes => unreachable!(),
        }
    }

    async fn cut_off_leader(&self) {
        let _guard = self.masters_lock.lock().await;
        let leader = self.leader().await;
        *self.gateway.cut_off.lock() = Some(leader);
        let replaced = async || self.masters[leader ^ 1].leads().await.then_some(());
        retry("the other master leads", replaced).await;
        *self.gateway.cut_off.lock() = None;
    }

    async fn inject_on_node(&self, fault: Fault, number: usize, rng: &mut Rng) -> bool {
        let (node, name) = (&self.nodes[number], oracle::name(number));
        let _guard = node.busy.lock().await;
        self.note(&format!("{fault:?} is on {name}"));
        // The machine changes first, so that a report or a write is in flight during the fault.
        self.change(number);
        sleep(millis(rng, 0..100)).await;
        match fault {
            Fault::WorkerKilled => {
                node.worker.end(Signal::KILL).await;
                self.change(number);
                sleep(millis(rng, 0..5000)).await;
                node.worker.start_again();
            }
            Fault::SourceLost => {
                let folder = node.host.root.join(Host::FEATURES_DIR);
                let away = node.host.root.join("away");
                fs::rename(&folder, &away).unwrap();
                sleep(millis(rng, 0..3000)).await;
                // The new worker can report only what the old one saved.
                node.worker.end(Signal::KILL).await;
                node.worker.start_again();
                let reported = async || (node.worker.logged("reported master=") > 0).then_some(());
                retry("it has reported without its source", reported).await;
                sleep(millis(rng, 1000..3000)).await;
                fs::rename(away, folder).unwrap();
            }
            Fault::TokenExpires => {
                self.leader().await;
                let ends = || node.worker.logged("the token has expired");
                let (before, file) = (ends(), format!("{name}.token"));
                let short = self.cluster.with_lifetime(&node.token, rng.i64(3..5));
                self.cluster.file(&file, &short);
                let ended = retry("it ends", async || (ends() > before).then_some(()));
                // If another fault has hit its review, the master keeps the old token.
                let ended = timeout(Duration::from_secs(8), ended).await.is_ok();
                self.change(number);
                self.cluster.file(&file, &node.token);
                return ended;
            }
            Fault::NodeRecreated => {
                let (all, one) = ("/api/v1/nodes", format!("/api/v1/nodes/{name}"));
                (self
                    .api
                    .request_until("DELETE", &one, &Value::Null, &[200, 404]))
                .await;
                sleep(millis(rng, 0..2000) * u32::from(rng.bool())).await;
                let labels = json!({"kubernetes.io/hostname": name});
                let fresh = json!({"metadata": {"name": name, "labels": labels}});
                self.api
                    .request_until("POST", all, &fresh, &[201, 409])
                    .await;
            }
            _ => {
                let (part, patch) = rival(fault, rng);
                self.api.update_node(&format!("{name}{part}"), patch).await;
            }
        }
        true
    }
}

/// Another controller's write: its subresource, and its patch for a given Node. Its keys
/// resemble nodemark's as closely as they can.
fn rival(fault: Fault, rng: &mut Rng) -> (&'static str, impl Fn(&Value) -> Value) {
    let (variant, value) = (rng.u8(..4), rng.u8(1..).to_string());
    let is_status = fault != Fault::RivalTaints && variant == 0;
    let patch = move |node: &Value| {
        let amounts = |key: &str, amount: &str| json!({"status": {"capacity": {key: amount}, "allocatable": {key: amount}}});
        let taints_but = |effect: &str| {
            let mut taints = node["spec"]["taints"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            taints
                .retain(|taint| taint["key"] != "example.com/faulty" || taint["effect"] != effect);
            taints
        };
        match (fault, variant) {
            (Fault::RivalTaints, _) => {
                let effect = ["NoExecute", "PreferNoSchedule"][usize::from(variant % 2)];
                let mut taints = taints_but(effect);
                taints.push(json!({
                    "key": "example.com/faulty", "value": value, "effect": effect,
                    "timeAdded": "2026-01-02T03:04:05Z",
                }));
                json!({"spec": {"taints": taints}})
            }
            (Fault::RivalLabels, 0) => amounts("example.com/tapes", &value),
            (Fault::RivalLabels, _) => {
                let keys = json!({feature("rival"): value, "example.com/has-rival": value});
                json!({"metadata": {"labels": keys, "annotations": keys}})
            }
            // As a kubelet does when it registers again.
            (_, 0) if node["status"]["capacity"]["example.com/disks"].is_string() => {
                amounts("example.com/disks", "0")
            }
            (_, 1) => json!({"metadata": {"labels": {"example.com/gpu": value}}}),
            _ => json!({
                "metadata": {"labels": {feature("serial"): null}},
                "spec": {"taints": taints_but("NoSchedule")},
            }),
        }
    };
    (if is_status { "/status" } else { "" }, patch)
}
