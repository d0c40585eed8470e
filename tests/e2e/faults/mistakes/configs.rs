//! Mistakes in the config files of masters and workers. The last good config must stay in force,
//! also in a process that starts while the file is bad.

use fastrand::Rng;
use futures::future::join_all;
use rustix::process::Signal;
use serde_json::Value;

use crate::faults::{masters::CONFIG_FILE, oracle, retry, world::World};

/// How many of the workers with a bad config are restarted.
const RESTARTS: usize = 3;
/// What a worker logs of a bad config.
const REFUSAL: &str = "keeping the last good config";

impl World {
    /// Without `enableTaints`, a master removes every taint that it owns.
    pub async fn misspell_master_config(&self, rng: &mut Rng) {
        let text = oracle::MASTER_CONFIG.replace("enableTaints", "enableTaint");
        self.edit_master_config(&text, rng).await;
    }

    pub async fn break_master_config(&self, rng: &mut Rng) {
        let text = oracle::MASTER_CONFIG.replace("true", "[true");
        self.edit_master_config(&text, rng).await;
    }

    /// Without `deviceLabelFields`, the GPU's label has another name.
    pub async fn misspell_worker_configs(&self, rng: &mut Rng) {
        let text = oracle::WORKER_CONFIG.replace("deviceLabelFields", "deviceLabelField");
        self.edit_worker_configs(&text, 0, rng).await;
    }

    pub async fn break_worker_configs(&self, rng: &mut Rng) {
        let text = oracle::WORKER_CONFIG.replace("[vendor]", "[vendor");
        self.edit_worker_configs(&text, 1, rng).await;
    }

    async fn edit_master_config(&self, text: &str, rng: &mut Rng) {
        let _guards = (
            self.state_lock.read().await,
            self.master_config_lock.lock().await,
        );
        let is_refused = |status: &Value| {
            let warnings = status["warnings"].to_string();
            warnings.contains("the last good config is in force")
        };
        self.cluster.file(CONFIG_FILE, text);
        self.until_status("the edit is refused", is_refused).await;

        // Both masters restart, so the next leader has never read the good file.
        {
            let _guard = self.masters_lock.lock().await;
            let standby = &self.masters[self.leader().await ^ 1];
            standby.daemon.end(Signal::KILL).await;
            standby.daemon.start_again();
            let has_started = async || standby.has_started().then_some(());
            retry("a master starts while its config is bad", has_started).await;
        }
        self.fail_over().await;
        self.until_status("it is still refused", is_refused).await;
        self.until_updated(rng.usize(..self.nodes.len())).await;

        self.cluster.file(CONFIG_FILE, oracle::MASTER_CONFIG);
        (self.until_status("the config is good", |status| !is_refused(status))).await;
    }

    /// Edits the config on the nodes whose number has this `parity`, so that the two mistakes can
    /// overlap.
    async fn edit_worker_configs(&self, text: &str, parity: usize, rng: &mut Rng) {
        // A busy node may have a new machine, whose worker has not loaded any config yet.
        let is_free = |&number: &usize| self.nodes[number].busy.try_lock().is_ok();
        let numbers = (parity..self.nodes.len()).step_by(2).filter(is_free);
        let numbers: Vec<_> = numbers.collect();
        for &number in &numbers {
            self.nodes[number].host().set_config(text);
        }
        // One worker is checked as it runs, and the others after a restart.
        let check = async |(place, &number): (usize, &usize)| {
            let _guard = self.nodes[number].busy.lock().await;
            let host = self.nodes[number].host();
            // Another machine may have taken the name since the edit.
            host.set_config(text);
            if place > 0 {
                host.worker.end(Signal::KILL).await;
                host.worker.start_again();
            }
            let has_refused = async || (host.worker.logged(REFUSAL) > 0).then_some(());
            retry("a worker refuses the edit", has_refused).await;
            self.until_shows(number, self.change(number)).await;
        };
        let checked = rng.choose_multiple(&numbers, 1 + RESTARTS);
        join_all(checked.into_iter().enumerate().map(check)).await;
        for number in numbers {
            self.nodes[number].host().set_config(oracle::WORKER_CONFIG);
        }
    }
}
