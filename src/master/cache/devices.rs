//! What a worker has said of its devices' health, and which of it is news.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::{api::v1, text::showable};

pub const MAX_AILMENT_BYTES: usize = 256;
/// Past this many, a node's devices are left out. Sixteen GPUs have 112 MIG devices.
const MAX_DEVICES: usize = 256;
const MAX_ID_BYTES: usize = 64;
/// So that one node whose GPU flaps does not crowd out the Events of others.
const EVENTS_PER_WINDOW: usize = 20;
const WINDOW: Duration = Duration::from_mins(1);
/// How long an API server keeps Events by default. An older recovery has been told, or is no news.
const EVENT_LIFE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthState {
    /// `None` if the device has recovered.
    pub ailment: Option<String>,
    pub since: Timestamp,
}

/// One node's devices that are unhealthy or have been, by ID.
#[derive(Clone, Debug, Default)]
pub struct Devices {
    states: Arc<BTreeMap<String, HealthState>>,
    /// When the window of Events began, and how many it has had.
    told: Option<(Instant, usize)>,
}

/// The devices that changed in the same way at the same time.
#[derive(Debug, PartialEq, Eq)]
pub struct HealthChange {
    pub state: HealthState,
    pub ids: Vec<String>,
}

impl Devices {
    /// Each unhealthy device, and why.
    pub fn ailing(&self) -> impl Iterator<Item = (&str, &str)> {
        let states = self.states.iter();
        states.filter_map(|(id, state)| Some((id.as_str(), state.ailment.as_deref()?)))
    }

    /// Returns the changes that are to be told.
    pub fn update(&mut self, health: v1::DeviceHealth, now: Timestamp) -> Vec<HealthChange> {
        let states = health.devices.into_iter().take(MAX_DEVICES).map(|device| {
            let ailment = Some(showable(&device.ailment, MAX_AILMENT_BYTES));
            let state = HealthState {
                ailment: ailment.filter(|ailment| !ailment.is_empty()),
                since: Timestamp::from_millisecond(device.since_unix_ms).unwrap_or(now),
            };
            (showable(&device.id, MAX_ID_BYTES), state)
        });
        let after: BTreeMap<_, _> = states.collect();
        let mut changes = changes(&self.states, &after, now);
        self.states = Arc::new(after);

        let window = self.told.filter(|(began, _)| began.elapsed() < WINDOW);
        let (began, told) = window.unwrap_or((Instant::now(), 0));
        changes.truncate(EVENTS_PER_WINDOW - told);
        self.told = Some((began, told + changes.len()));
        changes
    }
}

fn changes(
    before: &BTreeMap<String, HealthState>,
    after: &BTreeMap<String, HealthState>,
    now: Timestamp,
) -> Vec<HealthChange> {
    let is_news = |(id, state): &(&String, &HealthState)| match before.get(*id) {
        Some(earlier) => earlier.ailment != state.ailment,
        None => state.ailment.is_some() || now.duration_since(state.since) < EVENT_LIFE,
    };
    // A worker that has restarted does not list what has been well since it started.
    let well = HealthState {
        ailment: None,
        since: now,
    };
    let unlisted = before
        .iter()
        .filter(|(id, state)| state.ailment.is_some() && !after.contains_key(*id))
        .map(|(id, _)| (id, &well));

    let mut changes: Vec<HealthChange> = Vec::new();
    for (id, state) in after.iter().filter(is_news).chain(unlisted) {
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

    /// Each device is an ID, an ailment and an age in minutes.
    fn told(devices: &mut Devices, listed: &[(&str, &str, i64)]) -> Vec<String> {
        let listed = listed.iter().map(|&(id, ailment, age)| v1::DeviceState {
            id: id.into(),
            ailment: ailment.into(),
            since_unix_ms: NOW - age * 60_000,
        });
        let health = v1::DeviceHealth {
            devices: listed.collect(),
        };
        let changes = devices.update(health, Timestamp::from_millisecond(NOW).unwrap());
        let line = |HealthChange { state, ids }| {
            let ailment = state.ailment.as_deref().unwrap_or("well");
            format!("{}: {ailment}", ids.join("+"))
        };
        changes.into_iter().map(line).collect()
    }

    #[test]
    fn each_change_is_told_once_and_devices_that_change_together_share_an_event() {
        let devices = &mut Devices::default();
        let sick = [("a", "hang", 0), ("b", "hang", 0), ("c", "Xid\n79", 0)];
        assert_eq!(told(devices, &sick), ["a+b: hang", "c: Xid\\n79"]);
        assert_eq!(devices.ailing().count(), 3);
        assert!(told(devices, &sick).is_empty());
        // A new worker dates the old fault anew, and has never seen `b` ill.
        let later = [("a", "", 0), ("c", "Xid\n79", -1)];
        assert_eq!(told(devices, &later), ["a+b: well"]);
        assert_eq!(devices.ailing().count(), 1);
    }

    #[test]
    fn a_new_master_tells_of_every_fault_but_only_of_recent_recoveries() {
        let listed = [("a", "Xid 79", 600), ("b", "", 600), ("c", "", 5)];
        let told = told(&mut Devices::default(), &listed);
        assert_eq!(told, ["a: Xid 79", "c: well"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_device_that_flaps_gets_only_so_many_events_a_minute() {
        let devices = &mut Devices::default();
        let mut flap =
            || told(devices, &[("a", "hang", 0)]).len() + told(devices, &[("a", "", 0)]).len();
        assert_eq!((0..50).map(|_| flap()).sum::<usize>(), EVENTS_PER_WINDOW);
        tokio::time::advance(WINDOW).await;
        assert_eq!(flap(), 2);
    }
}
