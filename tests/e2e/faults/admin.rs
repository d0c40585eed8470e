//! The run's calls of `nodemark admin`.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{
    TIMEOUT,
    checker::{MARKER_NODE, PAUSED},
    daemon::nodemark,
    retry,
    world::World,
};

/// The time between two polls of the status. Each starts a process.
const POLL_INTERVAL: Duration = Duration::from_millis(300);

/// The last status, and when it was asked for.
pub type LastStatus = tokio::sync::Mutex<Option<(Instant, Value)>>;

impl World {
    /// Runs `nodemark admin` until it succeeds.
    pub async fn admin(&self, arguments: &[&str]) -> Value {
        retry(&format!("admin {arguments:?} succeeds"), async || {
            let master = &self.masters[self.leader().await].address;
            let mut command = nodemark(
                &self.master_binary,
                &["admin", "--master", master, "-o", "json"],
            );
            command.args(arguments);
            command.env("KUBECONFIG", self.cluster.kubeconfig());
            let output = timeout(TIMEOUT, command.output()).await;
            let output = output.expect("the command ends").unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            self.note(&format!("admin {arguments:?}: {} {error:?}", output.status));
            (output.status.success()).then(|| serde_json::from_slice(&output.stdout).unwrap())
        })
        .await
    }

    /// A status that is newer than this call. Callers that wait at the same time share one.
    pub async fn status(&self) -> Value {
        let called = Instant::now();
        let mut last = self.last_status.lock().await;
        if let Some((asked, status)) = &*last {
            if *asked >= called {
                return status.clone();
            }
            sleep(POLL_INTERVAL.saturating_sub(asked.elapsed())).await;
        }
        let (asked, status) = (Instant::now(), self.admin(&["status"]).await);
        *last = Some((asked, status.clone()));
        status
    }

    pub async fn until_status(&self, what: &str, holds: impl Fn(&Value) -> bool) {
        retry(what, async || holds(&self.status().await).then_some(())).await;
    }

    pub async fn pause(&self) {
        self.admin(&["pause"]).await;
        self.mark_pause(Some("true")).await;
    }

    pub async fn resume(&self) {
        self.mark_pause(None).await;
        self.admin(&["resume"]).await;
    }

    async fn mark_pause(&self, value: Option<&str>) {
        let patch = json!({"metadata": {"annotations": {PAUSED: value}}});
        self.api.update_node(MARKER_NODE, |_| patch.clone()).await;
    }
}
