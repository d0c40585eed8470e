//! Records when each worker connects and disconnects, to detect crash loops.

use std::time::Duration;

use tokio::time::Instant;

/// A worker that stays connected, or disconnected, for this long is in no crash loop. The kubelet
/// waits at most 5 minutes between restarts, and resets that backoff after 10.
const STABLE_AFTER: Duration = Duration::from_mins(10);
/// This many short connections in a row are a crash loop. A rollout and its rollback make two.
const FLAPPING_AFTER: u32 = 3;
/// A worker that has been connected for this long counts as recovered, until it disconnects again.
const RECOVERED_AFTER: Duration = Duration::from_mins(1);

/// The connections of one node's worker to this leader.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionHistory {
    /// When the worker connected, if it still is.
    connected_at: Option<Instant>,
    /// When it last disconnected.
    pub disconnected_at: Option<Instant>,
    /// How many connections in a row have ended early.
    short_connections: u32,
    /// When that count reached [`FLAPPING_AFTER`].
    flapping_since: Option<Instant>,
    /// The worker runs with `--oneshot`, so it is meant to disconnect.
    pub is_oneshot: bool,
}

impl ConnectionHistory {
    pub fn is_connected(&self) -> bool {
        self.connected_at.is_some()
    }

    /// Records that a stream has opened.
    pub fn connect(&mut self, now: Instant) {
        if self.connected_at.is_none() {
            self.forget_if_stable(now);
            self.connected_at = Some(now);
        }
        self.is_oneshot = false;
    }

    /// Records that the last stream has closed.
    pub fn disconnect(&mut self, now: Instant) {
        self.forget_if_stable(now);
        if self.connected_at.take().is_none() || self.is_oneshot {
            return;
        }
        self.disconnected_at = Some(now);
        self.short_connections = self.short_connections.saturating_add(1);
        if self.short_connections == FLAPPING_AFTER {
            self.flapping_since = Some(now);
        }
    }

    /// Since when the worker has been in a crash loop, if it is in one.
    pub fn flapping_since(&self, now: Instant) -> Option<Instant> {
        let limit = if self.is_connected() {
            RECOVERED_AFTER
        } else {
            STABLE_AFTER
        };
        self.flapping_since
            .filter(|_| self.unchanged_for(now) < limit)
    }

    fn forget_if_stable(&mut self, now: Instant) {
        if self.unchanged_for(now) >= STABLE_AFTER {
            (self.short_connections, self.flapping_since) = (0, None);
        }
    }

    fn unchanged_for(&self, now: Instant) -> Duration {
        let last_change = self.connected_at.or(self.disconnected_at);
        last_change.map_or(Duration::MAX, |time| now.saturating_duration_since(time))
    }
}
