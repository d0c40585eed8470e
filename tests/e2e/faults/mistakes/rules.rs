//! Mistakes in NodeFeatureRules.

use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use serde_json::Value;
use tokio::time::sleep;

use crate::{
    faults::{
        oracle::{self, Mistake},
        retry,
        world::World,
    },
    support::Object,
};

impl World {
    /// Stores the main rules as `rollout` and `are_rules_broken` say now.
    pub async fn store_rules(&self) {
        let path = self.main_rules().path();
        self.api.update(&path, |_| self.main_rules().0).await;
    }

    fn main_rules(&self) -> Object {
        if self.are_rules_broken.get() {
            oracle::broken_rules(self.rollout.get())
        } else {
            oracle::rules(self.rollout.get())
        }
    }

    /// One rule gets a bad regex and another a bad template, across a change of leader.
    pub async fn break_rules(&self, rng: &mut Rng) {
        let _guard = self.state_lock.read().await;
        let until_shown = async || {
            let is_shown = |status: &Value| status["brokenRules"] == 2;
            (self.until_status("both broken rules are shown", is_shown)).await;
        };
        self.are_rules_broken.set(true);
        self.store_rules().await;
        until_shown().await;
        self.fail_over().await;
        until_shown().await;
        self.until_updated(rng.usize(..self.nodes.len())).await;
        self.are_rules_broken.set(false);
        self.store_rules().await;
    }

    /// As `kubectl delete` and then `kubectl apply`, with `gap` between them.
    pub async fn recreate_rules(&self, gap: Duration) {
        // A server that is down, or a watch that lags, could stretch the gap past the 10 s for which
        // a deleted rule counts. Its labels would then be right to go.
        let _guards = (
            self.state_lock.read().await,
            self.rules_watch_lock.lock().await,
            self.servers_lock.lock().await,
        );
        self.leader().await;
        self.delete(&self.main_rules()).await;
        sleep(gap).await;
        self.create(&self.main_rules()).await;
        // No server restarts until the leader has answered once more, and so has had the event.
        self.status().await;
    }

    /// Makes a mistake that is a valid input, so that only the brake can keep pods from eviction.
    pub async fn make_evicting_mistake(&self, mistake: Mistake, rng: &mut Rng) {
        let _guard = self.state_lock.read().await;
        let (right, wrong) = (mistake.right_rules(), mistake.wrong_rules());
        self.checker.lock().begin_mistake(mistake);
        self.switch(right.as_ref(), wrong.as_ref()).await;

        let (_, key) = mistake.evicting_change().key.split_once(' ').unwrap();
        let is_held = |status: &Value| {
            let mut holds = status["holds"].as_array().into_iter().flatten();
            holds.any(|hold| hold["key"] == key)
        };
        let what = format!("the brake holds {key}");
        self.until_status(&what, is_held).await;
        self.fail_over().await;
        let pool = rng.choose_multiple(oracle::pool(self.nodes.len()), 2);
        join_all(pool.into_iter().map(|node| self.until_updated(node))).await;

        // The brake must hold nothing else. Other faults may keep a few nodes waiting for minutes.
        let what = format!("the harmless part of {mistake:?} is on most of the pool");
        retry(&what, async || {
            let reached = self.checker.lock().nodes_with(mistake.harmless_change());
            let is_most = reached.len() > oracle::pool(self.nodes.len()).count() / 2;
            (is_most && reached.into_iter().any(oracle::has_unknown_source)).then_some(())
        })
        .await;
        self.switch(wrong.as_ref(), right.as_ref()).await;
    }

    /// `None` stands for no object.
    async fn switch(&self, from: Option<&Object>, to: Option<&Object>) {
        match (from, to) {
            (Some(_), Some(to)) => drop(self.api.update(&to.path(), |_| to.0.clone()).await),
            (Some(from), None) => self.delete(from).await,
            (None, Some(to)) => self.create(to).await,
            (None, None) => {}
        }
    }

    async fn delete(&self, object: &Object) {
        self.api.delete(&object.path()).await;
    }

    async fn create(&self, object: &Object) {
        self.api.create(&object.collection(), &object.0).await;
    }
}
