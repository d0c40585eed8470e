//! Mistakes with ConfigMap `nodemark-state`. A pause must outlast them, and a change of leader too.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    faults::{
        gateway::{Failure, Target},
        world::World,
    },
    support::STATE,
};

impl World {
    /// The object is deleted while no master leads, so none can put it back.
    pub async fn delete_state_in_pause(&self) {
        let _guards = (
            self.state_lock.write().await,
            self.pause_lock.lock().await,
            self.masters_lock.lock().await,
        );
        // The Lease has the only other copy of a pause. It must be there by the time that `pause`
        // returns, even if a write to the Lease hangs.
        let hang = Failure::Silence(Duration::from_secs(2));
        tokio::join!(
            self.gateway.intercept(Target::LeaseWrite, hang),
            self.pause()
        );
        let leader = self.leader().await;
        (self.replace_leader_with(leader, self.api.delete(STATE))).await;
        self.resume_under_next_leader().await;
    }

    /// A copy from before the pause is applied, as from a backup, and the leader is killed at once.
    pub async fn overwrite_state_in_pause(&self) {
        let _guards = (
            self.state_lock.write().await,
            self.pause_lock.lock().await,
            self.masters_lock.lock().await,
        );
        let old = (self.api.request_until("GET", STATE, &Value::Null, &[200])).await;
        let old = json!({"metadata": {"name": old["metadata"]["name"]}, "data": old["data"]});
        self.pause().await;
        let leader = self.leader().await;
        self.api.request_until("PUT", STATE, &old, &[200]).await;
        self.replace_leader(leader).await;
        self.resume_under_next_leader().await;
    }
}
