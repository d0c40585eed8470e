//! Which RDMA ports have a fault. Pure: time is an argument.
//!
//! Only a port that has been up can fail, since many are never cabled. The history forgets a port
//! when it fails, so that after `gpu clear` it counts as one that is not cabled.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::sysfs::{MAX_PORTS, Port};
use crate::devices::faults::{Fault, Faults};

/// How long a port must be down or gone. A shorter break only counts as a flap.
const DOWN_FOR: SignedDuration = SignedDuration::from_secs(3);
/// A port flaps if it goes down this often within [`FLAP_WINDOW`].
const MAX_DOWNS: usize = 3;
const FLAP_WINDOW: SignedDuration = SignedDuration::from_mins(10);
/// How long after a boot the ports get for their driver and their subnet manager.
const BOOT_GRACE: SignedDuration = SignedDuration::from_mins(10);

pub const DOWN: &str = "PortDown";
pub const MISSING: &str = "PortMissing";
pub const FLAPPING: &str = "PortFlapping";

/// The reason for a fault, and what ends it other than `gpu clear`.
pub fn describe(fault: &Fault) -> (&'static str, &'static str) {
    match fault.check.as_deref() {
        Some(DOWN) => ("the port is down", "its coming up"),
        Some(MISSING) => ("the port has vanished", "its coming up"),
        Some(FLAPPING) => ("the port keeps going down", "10 minutes without going down"),
        _ => ("a later release's check has failed", "`gpu clear`"),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PortHistory {
    boot_id: Option<String>,
    /// When a worker first ran in this boot.
    boot_seen: Timestamp,
    /// The ports are known from an earlier boot, so `boot_seen` is soon after this one began.
    has_rebooted: bool,
    /// By [`Port::key`], the ports that have been up.
    ports: BTreeMap<String, KnownPort>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct KnownPort {
    name: String,
    /// Whether going down would be a fault. It is not once it is one already.
    is_expected: bool,
    /// It has not been up since the boot.
    is_awaited: bool,
    down_since: Option<Timestamp>,
    link_downed: Option<u64>,
    /// When it went down, within [`FLAP_WINDOW`].
    downs: Vec<Timestamp>,
}

impl PortHistory {
    pub fn is_empty(&self) -> bool {
        self.ports.is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.ports.values().any(|port| port.name == name)
    }

    /// The keys of the known ports that are not among `ports`.
    pub fn absent(&self, ports: &[Port]) -> Vec<String> {
        let present: BTreeSet<_> = ports.iter().map(Port::key).collect();
        self.ports
            .keys()
            .filter(|key| !present.contains(*key))
            .cloned()
            .collect()
    }

    /// Forgets a port that is gone for a good reason, and its faults.
    pub fn forget(&mut self, faults: &mut Faults, key: &str) {
        self.ports.remove(key);
        faults.faults.retain(|it| it.parent != key);
    }

    /// For a worker's start: nothing tells when the breaks that were counted in its absence happened.
    pub fn forget_counts(&mut self) {
        self.ports
            .values_mut()
            .for_each(|port| port.link_downed = None);
    }

    /// Raises and ends faults. `ports` is `None` if the kernel has no RDMA class.
    pub fn update(
        &mut self,
        faults: &mut Faults,
        ports: Option<&[Port]>,
        boot_id: Option<&str>,
        now: Timestamp,
    ) {
        if self.boot_id.as_deref() != boot_id || self.is_empty() {
            self.has_rebooted = !self.is_empty();
            (self.boot_id, self.boot_seen) = (boot_id.map(Into::into), now);
            for port in self.ports.values_mut() {
                (port.is_awaited, port.down_since, port.link_downed) = (true, None, None);
            }
        }
        let has_grace = now.duration_since(self.boot_seen) < BOOT_GRACE;
        let physical = ports
            .into_iter()
            .flatten()
            .filter(|it| !it.is_virtual_function);
        let present: BTreeMap<_, _> = physical.map(|port| (port.key(), port)).collect();
        for (key, _) in present
            .iter()
            .filter(|(_, port)| port.is_up() == Some(true))
        {
            if self.ports.contains_key(key) || self.ports.len() >= MAX_PORTS {
                continue;
            }
            // A cloud machine comes back with its adapters at other addresses.
            let replaced = self
                .ports
                .iter()
                .find(|(key, it)| it.is_awaited && !present.contains_key(*key));
            if let Some(replaced) = replaced.map(|(key, _)| key.clone()) {
                self.forget(faults, &replaced);
            }
            self.ports.insert(key.clone(), KnownPort::default());
        }
        for (key, known) in self.ports.iter_mut().filter(|_| ports.is_some()) {
            let port = present.get(key).copied();
            known.observe(port, now);
            let fault = |check: &str| Fault {
                parent: key.clone(),
                check: Some(check.into()),
                persistent: true,
                ..Fault::new(&known.name, boot_id, known.down_since.unwrap_or(now))
            };
            let is_over = |it: &Fault| match it.check.as_deref() {
                Some(FLAPPING) => now.duration_since(it.last_seen) >= FLAP_WINDOW,
                _ => port.and_then(Port::is_up) == Some(true),
            };
            faults.faults.retain(|it| it.parent != *key || !is_over(it));
            let is_flapping = || {
                faults
                    .faults
                    .iter()
                    .any(|it| it.parent == *key && it.check.as_deref() == Some(FLAPPING))
            };
            if known.downs.last() == Some(&now) && (known.downs.len() >= MAX_DOWNS || is_flapping())
            {
                faults.record(fault(FLAPPING));
            }
            let has_failed = known
                .down_since
                .is_some_and(|since| now.duration_since(since) >= DOWN_FOR);
            // A machine that comes back from a boot with no RDMA at all has been changed on purpose.
            // And soon after a boot, a driver's container may replace the kernel's own driver.
            let is_excused = (known.is_awaited && (has_grace || present.is_empty()))
                || (port.is_none() && has_grace && self.has_rebooted);
            if known.is_expected && has_failed && !is_excused {
                faults.add_if_new(fault(if port.is_some() { DOWN } else { MISSING }));
                known.is_expected = false;
            }
        }
        self.ports.retain(|key, known| {
            let is_removed = known.is_awaited && !has_grace && present.is_empty();
            let has_fault = faults.faults.iter().any(|it| it.parent == *key);
            has_fault || (known.is_expected && !is_removed)
        });
        if self.is_empty() {
            *self = Self::default();
        }
    }
}

impl KnownPort {
    fn observe(&mut self, port: Option<&Port>, now: Timestamp) {
        let Some(is_up) = port.map_or(Some(false), Port::is_up) else {
            return;
        };
        let was_up = self.is_expected && !self.is_awaited && self.down_since.is_none();
        let counted = port.and_then(|it| it.link_downed);
        // The adapter's count has the breaks that began and ended between two polls.
        let downs = match (was_up, is_up) {
            (false, _) => 0,
            (true, false) => 1,
            (true, true) => counted
                .zip(self.link_downed)
                .map_or(0, |(now, before)| now.saturating_sub(before)),
        };
        self.downs
            .retain(|&at| now.duration_since(at) < FLAP_WINDOW);
        self.downs.extend((0..downs).take(MAX_DOWNS).map(|_| now));
        self.downs
            .drain(..self.downs.len().saturating_sub(MAX_DOWNS));
        self.link_downed = counted;
        if let Some(port) = port {
            self.name = port.name();
        }
        if is_up {
            (self.is_expected, self.is_awaited, self.down_since) = (true, false, None);
        } else {
            self.down_since.get_or_insert(now);
        }
    }
}
