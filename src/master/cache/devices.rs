//! The health of a node's devices as its worker reports it, and the changes that deserve an Event.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::{api::v1, text::showable};

pub const MAX_HEALTH_REASON_BYTES: usize = 256;
/// Past this many, a node's devices are left out. Sixteen GPUs have 112 MIG devices.
const MAX_DEVICES: usize = 256;
const MAX_ID_BYTES: usize = 64;
/// Limits each node's Events, so that a GPU that flaps does not crowd out those of other nodes.
const EVENTS_PER_WINDOW: usize = 20;
const WINDOW: Duration = Duration::from_mins(1);
/// How long an API server keeps Events by default. A recovery that is older gets no Event: it has
/// had one already, or no longer matters.
const EVENT_LIFE: SignedDuration = SignedDuration::from_hours(1);

/// The health of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthState {
    /// Why the device is unhealthy; `None` if it has recovered.
    pub unhealthy_reason: Option<String>,
    pub since: Timestamp,
}

/// One node's devices that are unhealthy or have been, by ID.
#[derive(Clone, Debug, Default)]
pub struct DeviceHealthStates {
    states: Arc<BTreeMap<String, HealthState>>,
    /// When the current rate-limit window began, and how many Events it has had.
    event_window: Option<(Instant, usize)>,
}

/// The devices that changed in the same way at the same time.
#[derive(Debug, PartialEq, Eq)]
pub struct HealthChange {
    pub state: HealthState,
    pub ids: Vec<String>,
}

impl DeviceHealthStates {
    /// Each unhealthy device, and why.
    pub fn unhealthy(&self) -> impl Iterator<Item = (&str, &str)> {
        let states = self.states.iter();
        states.filter_map(|(id, state)| Some((id.as_str(), state.unhealthy_reason.as_deref()?)))
    }

    /// Applies `health`, and returns the changes that should become Events.
    pub fn update(&mut self, health: v1::DeviceHealth, now: Timestamp) -> Vec<HealthChange> {
        let states = health.devices.into_iter().take(MAX_DEVICES).map(|device| {
            let reason = Some(showable(&device.ailment, MAX_HEALTH_REASON_BYTES));
            let state = HealthState {
                unhealthy_reason: reason.filter(|reason| !reason.is_empty()),
                since: Timestamp::from_millisecond(device.since_unix_ms).unwrap_or(now),
            };
            (showable(&device.id, MAX_ID_BYTES), state)
        });
        let after: BTreeMap<_, _> = states.collect();
        let mut changes = changes(&self.states, &after, now);
        self.states = Arc::new(after);

        let window = self
            .event_window
            .filter(|(began, _)| began.elapsed() < WINDOW);
        let (began, sent) = window.unwrap_or((Instant::now(), 0));
        changes.truncate(EVENTS_PER_WINDOW - sent);
        self.event_window = Some((began, sent + changes.len()));
        changes
    }
}

fn changes(
    before: &BTreeMap<String, HealthState>,
    after: &BTreeMap<String, HealthState>,
    now: Timestamp,
) -> Vec<HealthChange> {
    let is_changed = |(id, state): &(&String, &HealthState)| match before.get(*id) {
        Some(earlier) => earlier.unhealthy_reason != state.unhealthy_reason,
        None => state.unhealthy_reason.is_some() || now.duration_since(state.since) < EVENT_LIFE,
    };
    // A restarted worker lists only the devices that have been unhealthy since it started. So a
    // device that is no longer listed has recovered.
    let recovered = HealthState {
        unhealthy_reason: None,
        since: now,
    };
    let unlisted = before
        .iter()
        .filter(|(id, state)| state.unhealthy_reason.is_some() && !after.contains_key(*id))
        .map(|(id, _)| (id, &recovered));

    let mut changes: Vec<HealthChange> = Vec::new();
    for (id, state) in after.iter().filter(is_changed).chain(unlisted) {
        match changes.iter_mut().find(|change| change.state == *state) {
            Some(change) => change.ids.push(id.clone()),
            None => changes.push(HealthChange {
                state: state.clone(),
                ids: vec![id.clone()],
            }),
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_800_000_000_000;

    /// Returns the Events. Each device is an ID, why it is unhealthy, and an age in minutes.
    fn events(devices: &mut DeviceHealthStates, listed: &[(&str, &str, i64)]) -> Vec<String> {
        let listed = listed.iter().map(|&(id, reason, age)| v1::DeviceState {
            id: id.into(),
            ailment: reason.into(),
            since_unix_ms: NOW - age * 60_000,
        });
        let health = v1::DeviceHealth {
            devices: listed.collect(),
        };
        let changes = devices.update(health, Timestamp::from_millisecond(NOW).unwrap());
        let line = |HealthChange { state, ids }| {
            let reason = state.unhealthy_reason.as_deref().unwrap_or("well");
            format!("{}: {reason}", ids.join("+"))
        };
        changes.into_iter().map(line).collect()
    }

    #[test]
    fn each_change_gets_one_event_which_devices_that_change_together_share() {
        let devices = &mut DeviceHealthStates::default();
        let faulty = [("a", "hang", 0), ("b", "hang", 0), ("c", "Xid\n79", 0)];
        assert_eq!(events(devices, &faulty), ["a+b: hang", "c: Xid\\n79"]);
        assert_eq!(devices.unhealthy().count(), 3);
        assert!(events(devices, &faulty).is_empty());
        // A restarted worker gives the old fault a new time, and has never seen `b` unhealthy.
        let later = [("a", "", 0), ("c", "Xid\n79", -1)];
        assert_eq!(events(devices, &later), ["a+b: well"]);
        assert_eq!(devices.unhealthy().count(), 1);
    }

    #[test]
    fn a_new_master_reports_every_fault_but_only_recent_recoveries() {
        let listed = [("a", "Xid 79", 600), ("b", "", 600), ("c", "", 5)];
        let events = events(&mut DeviceHealthStates::default(), &listed);
        assert_eq!(events, ["a: Xid 79", "c: well"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_device_that_flaps_gets_only_so_many_events_a_minute() {
        let devices = &mut DeviceHealthStates::default();
        let mut flap =
            || events(devices, &[("a", "hang", 0)]).len() + events(devices, &[("a", "", 0)]).len();
        assert_eq!((0..50).map(|_| flap()).sum::<usize>(), EVENTS_PER_WINDOW);
        tokio::time::advance(WINDOW).await;
        assert_eq!(flap(), 2);
    }
}
