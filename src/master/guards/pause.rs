//! An admin's pause: it closes the gate, stops the pool, and outlives the master.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};
use tracing::{info, warn};

use super::gate::{Gate, PauseMode};
use crate::{
    api::cluster::CallError,
    master::{
        jobs::Jobs,
        leader::HeldLease,
        state::{STATE_OBJECT, StateConfigMap, StoredRecords},
    },
    queue::{Backoff, Pool, Retries},
    text,
};

/// The pool is paused while the ConfigMap has this key, whatever its value. So a record that is
/// damaged, or from a later release, errs on the side of not writing.
const PAUSE_KEY: &str = "pause";
/// Records which pause was ended last. The copy on the Lease is removed a moment later, and must
/// not bring that pause back.
const RESUMED_KEY: &str = "resumed";
const FORMAT_VERSION: u32 = 1;
/// How often the end of a timed pause is checked. That is a wall-clock time, and the clock may be
/// set.
const CLOCK_CHECK_INTERVAL: Duration = Duration::from_mins(1);

/// A pause, as it is stored in the ConfigMap and on the Lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pause {
    version: u32,
    pub since: Option<Timestamp>,
    pub reason: String,
    pub by: String,
    pub ends_at: Option<Timestamp>,
    pub allow_new_nodes: bool,
}

#[derive(Serialize, Deserialize)]
struct ResumedRecord {
    version: u32,
    /// When the pause began.
    since: Option<Timestamp>,
}

impl Pause {
    pub fn new(
        reason: String,
        by: String,
        ends_at: Option<Timestamp>,
        allow_new_nodes: bool,
    ) -> Self {
        Self {
            version: FORMAT_VERSION,
            since: Some(Timestamp::now()),
            reason,
            by,
            ends_at,
            allow_new_nodes,
        }
    }

    /// How long the pause still lasts; `None` if it has no end.
    fn remaining(&self) -> Option<Duration> {
        let remaining = self.ends_at?.duration_since(Timestamp::now());
        Some(remaining.try_into().unwrap_or_default())
    }

    fn parse(record: &str) -> Self {
        serde_json::from_str(record).unwrap_or_else(|_| Self {
            reason: format!(
                "ConfigMap {STATE_OBJECT} says: {}",
                text::shorten(record, 200)
            ),
            ..Self::default()
        })
    }

    /// The pause that the last leader left. Its copy on the Lease counts if the ConfigMap was
    /// deleted or overwritten while no master was there to restore it.
    fn inherited(stored: &StoredRecords, on_lease: Option<&str>) -> Option<Self> {
        let resumed = stored.parse::<ResumedRecord>(RESUMED_KEY).ok().flatten();
        let is_in_force = |pause: &Self| resumed.is_none_or(|it| it.since != pause.since);
        let copy = on_lease.map(Self::parse).filter(is_in_force);
        stored.get(PAUSE_KEY).map(Self::parse).or(copy)
    }
}

/// Starts and ends pauses, and keeps the gate and the pool in step with them.
pub struct PauseControl {
    pool: Arc<Pool>,
    gate: Arc<Gate>,
    jobs: Jobs,
    state: Arc<StateConfigMap>,
    held_lease: HeldLease,
    /// Locked for the whole of each change, so that changes happen one at a time.
    changing: Mutex<()>,
    pause: watch::Sender<Option<Pause>>,
}

impl PauseControl {
    pub fn new(
        pool: Arc<Pool>,
        gate: Arc<Gate>,
        jobs: Jobs,
        state: Arc<StateConfigMap>,
        held_lease: HeldLease,
    ) -> Self {
        Self {
            pool,
            gate,
            jobs,
            state,
            held_lease,
            changing: Mutex::default(),
            pause: watch::Sender::default(),
        }
    }

    /// Restores the pause that the last leader left.
    pub async fn load(&self, stored: &StoredRecords) -> Result<(), CallError> {
        let pause = Pause::inherited(stored, self.held_lease.pause_on_lease().as_deref());
        if pause.is_some() && stored.get(PAUSE_KEY).is_none() {
            warn!(
                "ConfigMap {STATE_OBJECT} no longer records the pause; restoring it from the Lease"
            );
            return self.store_and_apply(pause).await;
        }
        self.apply(pause).await;
        Ok(())
    }

    pub fn paused(&self) -> Option<Pause> {
        self.pause.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<Pause>> {
        self.pause.subscribe()
    }

    pub fn is_loaded(&self) -> bool {
        self.gate.is_loaded()
    }

    /// Opens the gate and starts the pool, unless it is paused. To be called once every watch has
    /// loaded.
    pub async fn begin(&self) {
        let _changing = self.changing.lock().await;
        self.gate.set_loaded();
        self.restart_pool().await;
    }

    /// Closes the gate for shutdown, and returns once the writes in flight are over.
    pub async fn end(&self) {
        self.gate.set_shutting_down();
        let _changing = self.changing.lock().await;
        self.restart_pool().await;
    }

    /// Returns once the pause is in the ConfigMap and on the Lease, and the writes in flight are
    /// over. On an error the pool is as it was, or this master no longer leads.
    pub async fn pause(&self, mut pause: Pause) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        if let Some(earlier) = self.paused() {
            pause.since = earlier.since.or(pause.since);
            if pause.reason.is_empty() {
                pause.reason = earlier.reason;
            }
        }
        self.store_and_apply(Some(pause)).await?;
        if !self.held_lease.until_pause_is_on_lease().await {
            return Err(CallError::other("this master no longer leads"));
        }
        Ok(())
    }

    /// Ends the pause. Returns how many failed updates were queued again.
    pub async fn resume(&self) -> Result<usize, CallError> {
        let _changing = self.changing.lock().await;
        self.store_and_apply(None).await?;
        Ok(self.jobs.queue.requeue_failed())
    }

    /// Ends each timed pause when its time is up. Never returns.
    pub async fn end_timed_pauses(&self) {
        let mut pauses = self.pause.subscribe();
        let mut retries = Retries::new(Backoff::RECONNECT);
        loop {
            let remaining = pauses
                .borrow_and_update()
                .as_ref()
                .and_then(Pause::remaining);
            match remaining {
                None => drop(pauses.changed().await),
                Some(Duration::ZERO) => {
                    if let Err(error) = self.expire().await {
                        warn!(%error, "the pause is over, but ConfigMap {STATE_OBJECT} cannot be written");
                        retries.wait().await;
                    } else {
                        retries.reset();
                    }
                }
                Some(remaining) => {
                    drop(timeout(remaining.min(CLOCK_CHECK_INTERVAL), pauses.changed()).await);
                }
            }
        }
    }

    async fn expire(&self) -> Result<(), CallError> {
        let _changing = self.changing.lock().await;
        // An admin may have paused again meanwhile.
        if self.paused().and_then(|pause| pause.remaining()) == Some(Duration::ZERO) {
            self.store_and_apply(None).await?;
            info!(
                requeued = self.jobs.queue.requeue_failed(),
                "the timed pause has ended"
            );
        }
        Ok(())
    }

    async fn store_and_apply(&self, pause: Option<Pause>) -> Result<(), CallError> {
        let record = (PAUSE_KEY, pause.as_ref().map(|pause| json!(pause)));
        match (self.paused(), &pause) {
            (Some(Pause { since, .. }), None) => {
                let resumed = json!(ResumedRecord {
                    version: FORMAT_VERSION,
                    since
                });
                (self.state.write_all([record, (RESUMED_KEY, Some(resumed))])).await?;
            }
            _ => self.state.write_all([record]).await?,
        }
        self.apply(pause).await;
        Ok(())
    }

    async fn apply(&self, pause: Option<Pause>) {
        self.gate.set_paused(match &pause {
            None => PauseMode::No,
            Some(pause) if pause.allow_new_nodes => PauseMode::ExceptNewNodes,
            Some(_) => PauseMode::Fully,
        });
        (self.held_lease).set_pause_on_lease(pause.as_ref().map(|pause| json!(pause).to_string()));
        self.pause.send_replace(pause);
        self.restart_pool().await;
    }

    /// Stops the pool, and starts it again if the gate allows. When this returns, every running
    /// update has seen the gate as it is now.
    async fn restart_pool(&self) {
        self.pool.stop().await;
        if self.paused().is_none() {
            self.jobs.queue.retry_deferred();
        }
        if self.gate.needs_updaters() {
            self.pool.start();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = r#"{"version":1,"since":"2026-01-02T03:04:05Z","reason":"upgrade"}"#;

    #[test]
    fn a_pause_of_any_release_is_read() {
        let first = Pause::parse(FIRST);
        assert_eq!(
            (first.since, first.reason.as_str()),
            ("2026-01-02T03:04:05Z".parse().ok(), "upgrade")
        );
        assert_eq!(
            Pause::parse(r#"{"version":2,"reason":"later","until":3}"#).reason,
            "later"
        );
        assert_eq!(
            Pause::parse("by hand").reason,
            "ConfigMap nodemark-state says: by hand"
        );
    }

    #[tokio::test]
    async fn the_copy_on_the_lease_counts_unless_that_very_pause_was_ended() {
        let resumed = |since| format!(r#"{{"version":1,"since":"{since}"}}"#);
        let is_paused = |records: &[(&str, &str)], on_lease| {
            Pause::inherited(&StoredRecords::of(records), on_lease).is_some()
        };
        assert!(!is_paused(&[], None));
        assert!(is_paused(&[], Some(FIRST)));
        assert!(is_paused(
            &[(RESUMED_KEY, &resumed("2025-01-01T00:00:00Z"))],
            Some(FIRST)
        ));
        assert!(!is_paused(
            &[(RESUMED_KEY, &resumed("2026-01-02T03:04:05Z"))],
            Some(FIRST)
        ));
    }
}
