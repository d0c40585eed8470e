//! The health of a node's devices as its worker reports it, and the changes that deserve an Event.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::{
    api::v1::{self, Hardware, Repair},
    features::names,
    text::showable,
};

pub const MAX_HEALTH_REASON_BYTES: usize = 256;
/// Past this many, a node's devices are left out. Sixteen GPUs have 112 MIG devices.
const MAX_DEVICES: usize = 256;
const MAX_ID_BYTES: usize = 96;
/// The most pods that are kept for one device.
const MAX_HOLDERS: usize = 64;
/// These limit each node's Events, so that a GPU that flaps does not crowd out those of other nodes.
const NODE_EVENTS_PER_WINDOW: usize = 20;
const POD_EVENTS_PER_WINDOW: usize = 64;
const WINDOW: Duration = Duration::from_mins(1);
/// How long an API server keeps Events by default. A recovery that is older gets no Event: it has
/// had one already, or no longer matters.
const EVENT_LIFE: SignedDuration = SignedDuration::from_hours(1);

/// The health of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthState {
    /// Why the device is unhealthy; `None` if it has recovered.
    pub unhealthy_reason: Option<String>,
    pub repair: Repair,
    pub since: Timestamp,
}

#[derive(Clone, Debug)]
struct ReportedDevice {
    hardware: Hardware,
    state: HealthState,
    holders: Vec<v1::Pod>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckState {
    Running,
    /// New faults cannot be seen, perhaps only while a driver is upgraded.
    Interrupted,
    /// That has gone on for long.
    Stopped,
}

/// One node's devices that are unhealthy or have been, by ID.
#[derive(Clone, Debug, Default)]
pub struct DeviceHealthStates {
    devices: Arc<BTreeMap<String, ReportedDevice>>,
    /// The kinds of hardware that the node has, and whether their faults can be seen. `None` until the
    /// worker has said.
    pub checked: Option<Arc<BTreeMap<Hardware, CheckState>>>,
    /// When the current rate-limit window began, and how many Events the Node and pods have had in it.
    event_window: Option<(Instant, usize, usize)>,
}

/// The devices that changed in the same way at the same time.
#[derive(Debug, PartialEq, Eq)]
pub struct HealthChange {
    pub state: HealthState,
    pub ids: Vec<String>,
    pub holders: Vec<v1::Pod>,
}

/// A pod that has been found to hold a device with a fault.
pub struct AffectedPod {
    pub pod: v1::Pod,
    pub device: String,
    pub state: HealthState,
}

impl DeviceHealthStates {
    /// For a node that is known to have no worker.
    pub fn without_hardware() -> Self {
        Self {
            checked: Some(Arc::default()),
            ..Self::default()
        }
    }

    /// Each unhealthy device of one kind, why it is so, and what it needs.
    pub fn unhealthy(&self, hardware: Hardware) -> impl Iterator<Item = (&str, &str, Repair)> {
        let devices = self
            .devices
            .iter()
            .filter(move |(_, it)| it.hardware == hardware);
        devices.filter_map(|(id, it)| {
            Some((
                id.as_str(),
                it.state.unhealthy_reason.as_deref()?,
                it.state.repair,
            ))
        })
    }

    /// Applies `health`, and returns what should become Events on the Node and on pods.
    pub fn update(
        &mut self,
        health: v1::DeviceHealth,
        now: Timestamp,
    ) -> (Vec<HealthChange>, Vec<AffectedPod>) {
        // A kind of hardware that only a later release knows has no condition here.
        let check = |it: v1::HardwareCheck| {
            let state = match (it.unknown_reason.is_empty(), it.lasting) {
                (true, _) => CheckState::Running,
                (false, false) => CheckState::Interrupted,
                (false, true) => CheckState::Stopped,
            };
            Some((Hardware::try_from(it.hardware).ok()?, state))
        };
        self.checked =
            (health.checked).map(|it| Arc::new(it.kinds.into_iter().filter_map(check).collect()));
        let mut listed = health.devices;
        listed.sort_by_key(|device| device.ailment.is_empty());
        let devices = listed.into_iter().take(MAX_DEVICES).filter_map(|device| {
            let state = HealthState {
                unhealthy_reason: nonempty(&device.ailment),
                repair: Repair::from_wire(device.repair),
                since: Timestamp::from_millisecond(device.since_unix_ms).unwrap_or(now),
            };
            let (hardware, holders) = (
                Hardware::try_from(device.hardware).ok()?,
                valid_pods(&device.holders),
            );
            Some((
                showable(&device.id, MAX_ID_BYTES),
                ReportedDevice {
                    hardware,
                    state,
                    holders,
                },
            ))
        });
        let after: BTreeMap<_, _> = devices.collect();
        let (mut changes, mut pods) = (
            changes(&self.devices, &after, now),
            affected_pods(&self.devices, &after),
        );
        self.devices = Arc::new(after);

        let window = self
            .event_window
            .filter(|(began, ..)| began.elapsed() < WINDOW);
        let (began, on_node, on_pods) = window.unwrap_or((Instant::now(), 0, 0));
        changes.truncate(NODE_EVENTS_PER_WINDOW - on_node);
        pods.truncate(POD_EVENTS_PER_WINDOW - on_pods);
        self.event_window = Some((began, on_node + changes.len(), on_pods + pods.len()));
        (changes, pods)
    }
}

fn nonempty(reason: &str) -> Option<String> {
    (!reason.is_empty()).then(|| showable(reason, MAX_HEALTH_REASON_BYTES))
}

/// The first of `pods` whose names are valid, since a namespace becomes part of a URL.
pub fn valid_pods(pods: &[v1::Pod]) -> Vec<v1::Pod> {
    let is_valid = |pod: &&v1::Pod| {
        names::is_dns_name(&pod.namespace)
            && names::is_dns_name(&pod.name)
            && (pod.uid.is_empty() || names::is_dns_name(&pod.uid))
    };
    pods.iter()
        .filter(is_valid)
        .take(MAX_HOLDERS)
        .cloned()
        .collect()
}

impl HealthState {
    /// A restarted worker gives a state that is no fault a new time.
    fn is_like(&self, other: &Self) -> bool {
        (&self.unhealthy_reason, self.repair) == (&other.unhealthy_reason, other.repair)
    }
}

fn changes(
    before: &BTreeMap<String, ReportedDevice>,
    after: &BTreeMap<String, ReportedDevice>,
    now: Timestamp,
) -> Vec<HealthChange> {
    let is_changed = |(id, ReportedDevice { state, .. }): &(&String, &ReportedDevice)| match before
        .get(*id)
    {
        Some(earlier) => !earlier.state.is_like(state),
        None => state.unhealthy_reason.is_some() || now.duration_since(state.since) < EVENT_LIFE,
    };
    let listed = after
        .iter()
        .filter(is_changed)
        .map(|(id, it)| (id, &it.state, &it.holders[..]));
    // A restarted worker lists only the devices that have been unhealthy since it started. So a
    // device that is no longer listed has recovered.
    let recovered = HealthState {
        unhealthy_reason: None,
        repair: Repair::None,
        since: now,
    };
    let unlisted = before
        .iter()
        .filter(|(id, it)| it.state.unhealthy_reason.is_some() && !after.contains_key(*id))
        .map(|(id, _)| (id, &recovered, &[][..]));

    let mut changes: Vec<HealthChange> = Vec::new();
    for (id, state, holders) in listed.chain(unlisted) {
        match changes.iter_mut().find(|change| change.state == *state) {
            Some(change) => {
                change.ids.push(id.clone());
                let new: Vec<_> = holders
                    .iter()
                    .filter(|it| !change.holders.contains(it))
                    .cloned()
                    .collect();
                change.holders.extend(new);
            }
            None => changes.push(HealthChange {
                state: state.clone(),
                ids: vec![id.clone()],
                holders: holders.to_vec(),
            }),
        }
    }
    changes
}

fn affected_pods(
    before: &BTreeMap<String, ReportedDevice>,
    after: &BTreeMap<String, ReportedDevice>,
) -> Vec<AffectedPod> {
    let mut pods = Vec::new();
    for (id, device) in after
        .iter()
        .filter(|(_, it)| it.state.repair != Repair::None)
    {
        let earlier = before.get(id).filter(|it| it.state.is_like(&device.state));
        let is_new = |pod: &&v1::Pod| earlier.is_none_or(|it| !it.holders.contains(pod));
        pods.extend(device.holders.iter().filter(is_new).map(|pod| AffectedPod {
            pod: pod.clone(),
            device: id.clone(),
            state: device.state.clone(),
        }));
    }
    pods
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
            ..v1::DeviceState::default()
        });
        let health = v1::DeviceHealth {
            devices: listed.collect(),
            checked: None,
        };
        let (changes, _) = devices.update(health, Timestamp::from_millisecond(NOW).unwrap());
        let line = |HealthChange { state, ids, .. }| {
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
        assert_eq!(devices.unhealthy(Hardware::Gpu).count(), 3);
        assert!(events(devices, &faulty).is_empty());
        // A restarted worker gives the old fault a new time, and has never seen `b` unhealthy.
        let later = [("a", "", 0), ("c", "Xid\n79", -1)];
        assert_eq!(events(devices, &later), ["a+b: well"]);
        assert_eq!(devices.unhealthy(Hardware::Gpu).count(), 1);
    }

    #[test]
    fn a_new_master_reports_every_fault_but_only_recent_recoveries() {
        let listed = [("a", "Xid 79", 600), ("b", "", 600), ("c", "", 5)];
        let events = events(&mut DeviceHealthStates::default(), &listed);
        assert_eq!(events, ["a: Xid 79", "c: well"]);
    }

    #[tokio::test(start_paused = true)]
    async fn each_holder_of_a_faulty_device_is_told_once_and_a_storm_only_so_often() {
        let mut devices = DeviceHealthStates::default();
        let mut told = |reason: &str, repair: Repair, names: &[&str]| {
            let pod = |name: &&str| v1::Pod {
                namespace: "ns".into(),
                name: (*name).into(),
                uid: String::new(),
            };
            let device = v1::DeviceState {
                ailment: reason.into(),
                repair: repair.into(),
                holders: names.iter().map(pod).collect(),
                ..v1::DeviceState::default()
            };
            let health = v1::DeviceHealth {
                devices: vec![device],
                checked: None,
            };
            let (_, pods) = devices.update(health, Timestamp::UNIX_EPOCH);
            pods.into_iter().map(|it| it.pod.name).collect::<Vec<_>>()
        };
        assert!(told("no driver", Repair::None, &["a"]).is_empty());
        assert_eq!(told("Xid 79", Repair::Reboot, &["a", "../b"]), ["a"]);
        assert_eq!(told("Xid 79", Repair::Reboot, &["a", "c"]), ["c"]);
        let storm = (0..100).map(|it| told(&it.to_string(), Repair::Wait, &["a"]).len());
        assert_eq!(storm.sum::<usize>(), POD_EVENTS_PER_WINDOW - 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_device_that_flaps_gets_only_so_many_events_a_minute() {
        let devices = &mut DeviceHealthStates::default();
        let mut flap =
            || events(devices, &[("a", "hang", 0)]).len() + events(devices, &[("a", "", 0)]).len();
        assert_eq!(
            (0..50).map(|_| flap()).sum::<usize>(),
            NODE_EVENTS_PER_WINDOW
        );
        tokio::time::advance(WINDOW).await;
        assert_eq!(flap(), 2);
    }
}
