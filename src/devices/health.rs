//! The devices' health, as it is sent to the master. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::api::v1;

/// Why devices are out of service, by the UUID of a GPU or of one of its partitions. A GPU's entry
/// covers its partitions.
pub type UnhealthyReasons = BTreeMap<String, String>;

/// For each device that is or has been unhealthy: the reason, empty once it has recovered, and
/// since when.
#[derive(Default)]
pub struct HealthHistory(BTreeMap<String, (String, Timestamp)>);

impl HealthHistory {
    /// The most devices that are remembered as recovered. Partitions get new UUIDs each time that
    /// they are made.
    const MAX_RECOVERED: usize = 128;

    pub fn update(&mut self, unhealthy: &UnhealthyReasons, now: Timestamp) -> v1::DeviceHealth {
        for id in unhealthy.keys() {
            self.0.entry(id.clone()).or_default();
        }
        for (id, (reason, since)) in &mut self.0 {
            let current = unhealthy.get(id).map_or("", String::as_str);
            if reason != current {
                (*reason, *since) = (current.into(), now);
            }
        }
        if self.0.len() > unhealthy.len() + Self::MAX_RECOVERED {
            (self.0).retain(|_, (reason, since)| !reason.is_empty() || *since == now);
        }
        let devices = self.0.iter().map(|(id, (reason, since))| v1::DeviceState {
            id: id.clone(),
            ailment: reason.clone(),
            since_unix_ms: since.as_millisecond(),
        });
        v1::DeviceHealth {
            devices: devices.collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_state_keeps_the_time_at_which_it_began() {
        let mut history = HealthHistory::default();
        let mut states = |unhealthy_ids: &[&str], now| {
            let unhealthy = unhealthy_ids
                .iter()
                .map(|&id| (id.into(), "hot".into()))
                .collect();
            let now = Timestamp::from_second(now).unwrap();
            let devices = history.update(&unhealthy, now).devices.into_iter();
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
