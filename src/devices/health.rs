//! The devices' health, as it is sent to the master.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use tracing::{info, warn};

use crate::{
    api::v1::{self, Hardware, Repair},
    features::Attributes,
    text::escape,
};

/// Why devices are out of service, by their ID. A GPU's entry covers its partitions.
pub type UnhealthyReasons = BTreeMap<String, Unhealthy>;

/// Why one device is out of service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unhealthy {
    /// It has no time or count of events, so that it changes only when health does.
    pub reason: String,
    /// `None` if the hardware is not to blame, as when its driver is being upgraded.
    pub repair: Repair,
    /// When its fault began.
    pub since: Option<Timestamp>,
}

impl Unhealthy {
    /// For a device that has no fault, and cannot be used all the same.
    pub fn not_ready(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            ..Self::default()
        }
    }
}

/// Logs each device that has gone out of service, or come back.
pub fn log_changes(before: &UnhealthyReasons, after: &UnhealthyReasons) {
    for (device, Unhealthy { reason, .. }) in after {
        if before.get(device).is_none_or(|it| it.reason != *reason) {
            warn!(device = escape(device), reason, "out of service");
        }
    }
    for device in before.keys().filter(|&it| !after.contains_key(it)) {
        info!(device = escape(device), "no longer out of service");
    }
}

/// The attributes by which rules match a device that needs `repair`.
pub fn attributes(repair: Repair) -> Attributes {
    let health = match repair {
        Repair::None => "healthy",
        _ => "unhealthy",
    };
    let pairs = [("health", health), ("repair", repair.name())];
    pairs
        .map(|(name, value)| (name.into(), value.into()))
        .into()
}

/// Whether a node has one kind of hardware, and whether its faults can be seen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Monitoring {
    #[default]
    NoHardware,
    Active,
    /// New faults cannot be seen, for this reason.
    Interrupted(String),
}

/// How long an interruption may last before it is more than an upgrade of the driver.
const MAX_INTERRUPTION: SignedDuration = SignedDuration::from_mins(15);

#[derive(Default)]
pub struct HealthHistory {
    /// For each device that is or has been unhealthy: why, with an empty reason once it has
    /// recovered, and since when.
    devices: BTreeMap<String, (Unhealthy, Timestamp)>,
    interrupted_since: Option<Timestamp>,
}

impl HealthHistory {
    /// The most devices that are remembered as recovered. Partitions get new UUIDs each time that
    /// they are made.
    const MAX_RECOVERED: usize = 128;

    /// Returns the message for the master, as yet without holders.
    pub fn update(
        &mut self,
        (hardware, monitoring): (Hardware, &Monitoring),
        unhealthy: &UnhealthyReasons,
        now: Timestamp,
    ) -> v1::DeviceHealth {
        for id in unhealthy.keys() {
            self.devices.entry(id.clone()).or_default();
        }
        for (id, (state, since)) in &mut self.devices {
            let current = unhealthy.get(id).cloned().unwrap_or_default();
            if *state != current {
                (*since, *state) = (current.since.unwrap_or(now), current);
            }
        }
        if self.devices.len() > unhealthy.len() + Self::MAX_RECOVERED {
            (self.devices).retain(|_, (state, since)| !state.reason.is_empty() || *since == now);
        }
        let devices = self
            .devices
            .iter()
            .map(|(id, (state, since))| v1::DeviceState {
                id: id.clone(),
                ailment: state.reason.clone(),
                since_unix_ms: since.as_millisecond(),
                hardware: hardware.into(),
                repair: state.repair.into(),
                holders: Vec::new(),
            });
        let unknown_reason = match monitoring {
            Monitoring::NoHardware => None,
            Monitoring::Active => Some(String::new()),
            Monitoring::Interrupted(reason) => Some(reason.clone()),
        };
        let is_interrupted = matches!(monitoring, Monitoring::Interrupted(_));
        self.interrupted_since = is_interrupted.then(|| self.interrupted_since.unwrap_or(now));
        let check = unknown_reason.map(|unknown_reason| v1::HardwareCheck {
            hardware: hardware.into(),
            unknown_reason,
            lasting: self
                .interrupted_since
                .is_some_and(|since| now.duration_since(since) >= MAX_INTERRUPTION),
        });
        v1::DeviceHealth {
            devices: devices.collect(),
            checked: Some(v1::CheckedHardware {
                kinds: Vec::from_iter(check),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interruption_is_lasting_after_fifteen_minutes_in_a_row() {
        let (mut history, away) = (
            HealthHistory::default(),
            Monitoring::Interrupted("no driver".into()),
        );
        for (minute, monitoring, expected) in [
            (0, &away, false),
            (9, &Monitoring::Active, false),
            (10, &away, false),
            (24, &away, false),
            (25, &away, true),
        ] {
            let now = Timestamp::from_second(60 * minute).unwrap();
            let health = history.update((Hardware::Gpu, monitoring), &[].into(), now);
            assert_eq!(
                health.checked.unwrap().kinds[0].lasting,
                expected,
                "{minute}"
            );
        }
    }

    #[test]
    fn each_state_keeps_the_time_at_which_it_began() {
        let mut history = HealthHistory::default();
        let mut states = |unhealthy_ids: &[&str], now| {
            let unhealthy = unhealthy_ids
                .iter()
                .map(|&id| (id.into(), Unhealthy::not_ready("hot")))
                .collect();
            let now = Timestamp::from_second(now).unwrap();
            let devices = history
                .update((Hardware::Gpu, &Monitoring::Active), &unhealthy, now)
                .devices
                .into_iter();
            let line =
                |it: v1::DeviceState| format!("{}={}@{}", it.id, it.ailment, it.since_unix_ms);
            devices.map(line).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(states(&[], 1), "");
        assert_eq!(states(&["a"], 2), "a=hot@2000");
        assert_eq!(states(&["a", "b"], 3), "a=hot@2000 b=hot@3000");
        assert_eq!(states(&["b"], 4), "a=@4000 b=hot@3000");
    }
}
