//! Backs off when one key of one Node is written again and again. It does no I/O, and takes the
//! time as an argument.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::rules::{
    filter::ItemKind,
    holds::{HoldReason, ItemChange},
};

const FIRST_DELAY: Duration = Duration::from_millis(250);
/// What messages call a competing writer until its name has been looked up.
const UNKNOWN_RIVAL: &str = "another writer";

/// How repeated writes back off.
struct BackoffPolicy {
    /// How many writes in a row, after the first, do not wait.
    free_writes: u32,
    max_delay: Duration,
    /// The count starts over once this long has passed, beyond the delay, with no write.
    quiet_period: Duration,
}

/// For writing the same value again, because someone has undone the last write.
const REPAIRS: BackoffPolicy = BackoffPolicy {
    free_writes: 2,
    max_delay: Duration::from_secs(30),
    quiet_period: Duration::from_mins(1),
};
/// For writing a different value, because an input has changed.
const CHANGES: BackoffPolicy = BackoffPolicy {
    free_writes: 10,
    max_delay: Duration::from_secs(8),
    quiet_period: Duration::from_secs(1),
};

impl BackoffPolicy {
    fn delay(&self, writes: u32) -> Duration {
        let factor =
            (writes.checked_sub(self.free_writes)).map_or(0, |it| 2_u32.saturating_pow(it));
        FIRST_DELAY.saturating_mul(factor).min(self.max_delay)
    }
}

/// The recent writes of one key.
#[derive(Clone, Debug)]
struct KeyWrites {
    /// The value of the last write; `None` if that removed the key.
    written: Option<String>,
    at: Instant,
    repairs: u32,
    changes: u32,
    /// Why the key is contested. It is set once a write has had to wait.
    reason: Option<HoldReason>,
}

impl KeyWrites {
    fn is_repair(&self, change: &ItemChange) -> bool {
        self.written == change.after
    }

    fn changes_end(&self) -> Instant {
        self.at + CHANGES.delay(self.changes) + CHANGES.quiet_period
    }

    fn repairs_end(&self) -> Instant {
        self.at + REPAIRS.delay(self.repairs) + REPAIRS.quiet_period
    }

    /// When the key stops showing as contested.
    fn end(&self) -> Instant {
        match self.reason {
            Some(HoldReason::Flapping) => self.changes_end(),
            _ => self.repairs_end(),
        }
    }
}

/// The recent writes to one Node, by key.
#[derive(Clone, Debug, Default)]
pub struct RecentWrites(BTreeMap<(ItemKind, String), KeyWrites>);

/// A key whose writes back off.
#[derive(Debug, PartialEq)]
pub struct ContestedKey {
    pub kind: ItemKind,
    pub key: String,
    pub reason: HoldReason,
    /// A change of the key is due, and must wait.
    pub must_wait: bool,
    /// This is the first time that a change must wait for this reason.
    pub is_new: bool,
    /// When to look at the node again.
    pub until: Instant,
}

impl RecentWrites {
    pub fn record(&mut self, change: &ItemChange, now: Instant) {
        let first = KeyWrites {
            written: change.after.clone(),
            at: now,
            repairs: 0,
            changes: 0,
            reason: None,
        };
        let count = |writes: &mut KeyWrites| {
            if writes.is_repair(change) {
                writes.repairs = writes.repairs.saturating_add(1);
            } else {
                writes.changes = writes.changes.saturating_add(1);
            }
            (writes.written, writes.at) = (change.after.clone(), now);
        };
        let entry = self.0.entry((change.kind, change.key.clone()));
        entry.and_modify(count).or_insert(first);
    }

    /// Resets the counts of the keys that have been quiet for long enough.
    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, writes| {
            if writes.end() <= now {
                writes.reason = None;
            }
            if writes.changes_end() <= now {
                writes.changes = 0;
            }
            now < writes.repairs_end()
        });
    }

    /// The keys whose writes back off, given that these changes are `due`.
    pub fn contested(&mut self, due: &[ItemChange], now: Instant) -> Vec<ContestedKey> {
        let mut waits = BTreeMap::new();
        for change in due {
            let key = (change.kind, change.key.clone());
            let Some(writes) = self.0.get_mut(&key) else {
                continue;
            };
            let (delay, reason) = if writes.is_repair(change) {
                (
                    REPAIRS.delay(writes.repairs),
                    HoldReason::Rival(UNKNOWN_RIVAL.into()),
                )
            } else if change.before.is_some() {
                (CHANGES.delay(writes.changes), HoldReason::Flapping)
            } else {
                // Adding a key never waits: if it comes and goes, having it does less harm than
                // lacking it.
                continue;
            };
            if now < writes.at + delay {
                let is_rival = |reason: &HoldReason| matches!(reason, HoldReason::Rival(_));
                let is_new = writes.reason.as_ref().map(is_rival) != Some(is_rival(&reason));
                if is_new {
                    writes.reason = Some(reason);
                }
                waits.insert(key, (writes.at + delay, is_new));
            }
        }
        let contested = |(key, writes): (&(ItemKind, String), &KeyWrites)| {
            let (reason, wait) = (writes.reason.clone()?, waits.get(key));
            Some(ContestedKey {
                kind: key.0,
                key: key.1.clone(),
                reason,
                must_wait: wait.is_some(),
                is_new: wait.is_some_and(|&(_, is_new)| is_new),
                until: wait.map_or(writes.end(), |&(until, _)| until),
            })
        };
        self.0.iter().filter_map(contested).collect()
    }

    /// Records who keeps undoing the writes of `key`.
    pub fn name_rival(&mut self, kind: ItemKind, key: &str, rival: String) {
        if let Some(writes) = self.0.get_mut(&(kind, key.into())) {
            writes.reason = Some(HoldReason::Rival(rival));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(before: Option<&str>, after: Option<&str>) -> ItemChange {
        ItemChange {
            kind: ItemKind::Label,
            key: "gpu".into(),
            before: before.map(Into::into),
            after: after.map(Into::into),
            is_owned: true,
        }
    }

    /// Offers the change that `due` makes of the last value written, every `step` ms for `steps`
    /// times. Returns the times of the writes, in ms.
    fn writes(step: u64, steps: u64, due: impl Fn(Option<&str>) -> ItemChange) -> Vec<u64> {
        let (start, mut recent) = (Instant::now(), RecentWrites::default());
        let (mut times, mut written) = (Vec::new(), None);
        for time in (0..steps).map(|it| it * step) {
            let (change, now) = (due(written.as_deref()), start + Duration::from_millis(time));
            recent.expire(now);
            let contested = recent.contested(std::slice::from_ref(&change), now);
            if !contested.iter().any(|it| it.must_wait) {
                recent.record(&change, now);
                written = change.after;
                times.push(time);
            }
        }
        times
    }

    #[test]
    fn the_first_repairs_do_not_wait_and_later_ones_wait_ever_longer_up_to_a_limit() {
        let times = writes(10, 10_000, |_| change(Some("rival"), Some("ours")));
        let gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert_eq!(
            gaps,
            [
                10, 10, 250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000
            ]
        );
    }

    #[test]
    fn a_value_that_flaps_backs_off_and_one_that_changes_slowly_never_does() {
        let flip =
            |last: Option<&str>| change(last, Some(if last == Some("a") { "b" } else { "a" }));
        assert_eq!(writes(100, 80, flip).len(), 15);
        assert_eq!(writes(1100, 80, flip).len(), 80);
    }

    #[test]
    fn a_key_that_comes_and_goes_is_put_back_at_once() {
        let toggle = |last: Option<&str>| change(last, last.xor(Some("true")));
        let times = writes(100, 600, toggle);
        assert!(times.len() < 35, "{times:?}");
        assert!(
            times[1..]
                .chunks_exact(2)
                .all(|pair| pair[1] - pair[0] == 100)
        );
    }

    #[test]
    fn a_key_shows_as_contested_from_its_first_wait_until_its_quiet_period_ends() {
        let (start, mut recent) = (Instant::now(), RecentWrites::default());
        let repair = [change(None, Some("ours"))];
        (0..3).for_each(|_| recent.record(&repair[0], start));
        assert_eq!(recent.contested(&[], start), []);
        assert!(recent.contested(&repair, start)[0].is_new);
        assert!(!recent.contested(&repair, start)[0].is_new);
        let shown = recent.contested(&[], start).remove(0);
        assert!(!shown.must_wait);
        recent.expire(shown.until);
        assert_eq!(recent.contested(&repair, shown.until), []);
    }
}
