//! How each fault is brought about. Those that people cause are in `mistakes`.

use std::{ops::Range, time::Duration};

use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use super::{
    daemon::Daemon,
    gateway::{Failure, Target},
    oracle::{self, Mistake},
    retry,
    schedule::Fault,
    worker_proxy::Left,
    world::World,
};

/// Longer than a master waits for an answer.
const FOR_EVER: Duration = Duration::from_mins(1);

pub fn millis(rng: &mut Rng, range: Range<u64>) -> Duration {
    Duration::from_millis(rng.u64(range))
}

impl World {
    /// Returns when the fault is over, and whether it took effect.
    pub async fn inject(&self, fault: Fault, rng: &mut Rng) -> bool {
        let (node, a_while) = (rng.usize(..self.nodes.len()), millis(rng, 200..3000));
        let error = Failure::Status(rng.choice([500, 502, 503, 504]).unwrap(), None);
        let intercept_all = async |target: Target, failure, count| {
            let interceptions = (0..count).map(|_| self.gateway.intercept(target.clone(), failure));
            join_all(interceptions).await.iter().all(Option::is_some)
        };
        match fault {
            Fault::LeaderKilled => self.kill_master(true, a_while).await,
            Fault::StandbyKilled => self.kill_master(false, a_while).await,
            Fault::LeaderKilledBetweenPatches => return self.kill_between_patches().await,
            Fault::LeaderKilledInPause => self.kill_in_pause().await,
            Fault::LeaderCutOff => self.cut_off_leader().await,
            Fault::ApiServerRestarted => self.restart(&self.servers.api, Signal::KILL).await,
            // Killed, an etcd of one member may lose a write that it has confirmed.
            Fault::EtcdRestarted => self.restart(&self.servers.etcd, Signal::TERM).await,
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
            Fault::Paused => self.pause_for(a_while).await,
            Fault::Resized => {
                let size = rng.choice([2, 3, 5, 10, 30, 100]).unwrap();
                let status = self.admin(&["resize", &size.to_string()]).await;
                return status["parallelism"] == size;
            }
            Fault::RulesEdited => self.edit_rules(a_while).await,
            Fault::RulesBroken => self.break_rules(rng).await,
            Fault::RulesRecreated => self.recreate_rules(a_while).await,
            Fault::RuleDeleted => self.make_evicting_mistake(Mistake::RuleDeleted, rng).await,
            Fault::RuleValueMisspelt => {
                self.make_evicting_mistake(Mistake::ValueMisspelt, rng)
                    .await;
            }
            Fault::TaintRuleAdded => self.make_evicting_mistake(Mistake::TaintAdded, rng).await,
            Fault::MasterConfigMisspelt => self.misspell_master_config(rng).await,
            Fault::MasterConfigBroken => self.break_master_config(rng).await,
            Fault::WorkerConfigMisspelt => self.misspell_worker_configs(rng).await,
            Fault::WorkerConfigBroken => self.break_worker_configs(rng).await,
            Fault::StateDeleted => self.delete_state_in_pause().await,
            Fault::StateOverwritten => self.overwrite_state_in_pause().await,
            Fault::NodeNameReused => self.reuse_node_name(node).await,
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

    async fn kill_master(&self, is_leader: bool, downtime: Duration) {
        let _guard = self.masters_lock.lock().await;
        let master = &self.masters[self.leader().await ^ usize::from(!is_leader)].daemon;
        master.end(Signal::KILL).await;
        sleep(downtime).await;
        master.start_again();
    }

    async fn restart(&self, server: &Daemon, signal: Signal) {
        let _guard = self.servers_lock.lock().await;
        server.end(signal).await;
        server.start_again();
        self.api.until_ready().await;
    }

    async fn pause_for(&self, a_while: Duration) {
        let _guard = self.pause_lock.lock().await;
        self.pause().await;
        sleep(a_while).await;
        // If the leader has gone meanwhile, the pause must also hold under the next one.
        self.leader().await;
        sleep(a_while / 2).await;
        self.resume().await;
    }

    async fn kill_between_patches(&self) -> bool {
        let _guard = self.masters_lock.lock().await;
        let intercept = self
            .gateway
            .intercept(Target::SecondPatch, Failure::Silence(FOR_EVER));
        let Some(master) = intercept.await else {
            return false;
        };
        self.replace_leader(master).await;
        true
    }

    async fn kill_in_pause(&self) {
        let _guard = (self.pause_lock.lock().await, self.masters_lock.lock().await);
        self.pause().await;
        self.replace_leader(self.leader().await).await;
        self.resume_under_next_leader().await;
    }

    /// Ends a pause once the leader has changes to write, which only the pause keeps back.
    pub async fn resume_under_next_leader(&self) {
        self.until_most_workers_are_connected().await;
        self.resume().await;
    }

    /// The leader sees the edit only when it lists again, and the standby so late that it may lead by then.
    async fn edit_rules(&self, a_while: Duration) {
        let _guard = self.rules_watch_lock.lock().await;
        let leader = self.leader().await;
        let intercept = |master, failure| {
            (self.gateway).intercept(Target::Event(master, "nodefeaturerules"), failure)
        };
        let interceptions = [
            intercept(leader, Failure::Expiry(a_while)),
            intercept(leader ^ 1, Failure::Lag(Duration::from_secs(10))),
        ];
        self.rollout.update(|rollout| rollout + 1);
        self.store_rules().await;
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
}
