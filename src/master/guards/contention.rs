//! Backs off when one key of one Node is written again and again. Pure: time is an argument.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::rules::{
    filter::ItemKind,
    holds::{HoldReason, ItemChange},
};

const FIRST_DELAY: Duration = Duration::from_millis(250);
/// Stands for a rival until its name has been looked up.
const SOME_RIVAL: &str = "another writer";

/// How writes for one cause back off.
struct Pace {
    /// Writes in a row that do not wait, after the first.
    free: u32,
    max_delay: Duration,
    /// A row of writes is over once this long has passed beyond its delay.
    calm: Duration,
}

/// Writing the value of the last write again, since someone has undone that.
const REPAIRS: Pace = Pace {
    free: 2,
    max_delay: Duration::from_secs(30),
    calm: Duration::from_mins(1),
};
/// Writing another value, since an input has changed.
const CHANGES: Pace = Pace {
    free: 10,
    max_delay: Duration::from_secs(8),
    calm: Duration::from_secs(1),
};

impl Pace {
    fn delay(&self, writes: u32) -> Duration {
        let factor = (writes.checked_sub(self.free)).map_or(0, |it| 2_u32.saturating_pow(it));
        FIRST_DELAY.saturating_mul(factor).min(self.max_delay)
    }
}

/// The recent writes of one key.
#[derive(Clone, Debug)]
struct Streak {
    written: Option<String>,
    at: Instant,
    repairs: u32,
    changes: u32,
    /// Set once a write has had to wait.
    reason: Option<HoldReason>,
}

impl Streak {
    fn is_repair(&self, change: &ItemChange) -> bool {
        self.written == change.after
    }

    fn changes_end(&self) -> Instant {
        self.at + CHANGES.delay(self.changes) + CHANGES.calm
    }

    fn repairs_end(&self) -> Instant {
        self.at + REPAIRS.delay(self.repairs) + REPAIRS.calm
    }

    /// When it no longer shows as contested.
    fn end(&self) -> Instant {
        match self.reason {
            Some(HoldReason::Flapping) => self.changes_end(),
            _ => self.repairs_end(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct RecentWrites(BTreeMap<(ItemKind, String), Streak>);

/// A key whose writes back off.
#[derive(Debug, PartialEq)]
pub struct Contested {
    pub kind: ItemKind,
    pub key: String,
    pub reason: HoldReason,
    /// A change of it that is due must wait.
    pub must_wait: bool,
    /// This is the first time that it does.
    pub is_new: bool,
    /// When to look at the node again.
    pub until: Instant,
}

impl RecentWrites {
    pub fn record(&mut self, change: &ItemChange, now: Instant) {
        let first = Streak {
            written: change.after.clone(),
            at: now,
            repairs: 0,
            changes: 0,
            reason: None,
        };
        let count = |streak: &mut Streak| {
            if streak.is_repair(change) {
                streak.repairs = streak.repairs.saturating_add(1);
            } else {
                streak.changes = streak.changes.saturating_add(1);
            }
            (streak.written, streak.at) = (change.after.clone(), now);
        };
        let entry = self.0.entry((change.kind, change.key.clone()));
        entry.and_modify(count).or_insert(first);
    }

    /// Forgets the rows of writes that are over.
    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, streak| {
            if streak.end() <= now {
                streak.reason = None;
            }
            if streak.changes_end() <= now {
                streak.changes = 0;
            }
            now < streak.repairs_end()
        });
    }

    /// The keys whose writes back off, given that these changes are `due`.
    pub fn contested(&mut self, due: &[ItemChange], now: Instant) -> Vec<Contested> {
        let mut waits = BTreeMap::new();
        for change in due {
            let key = (change.kind, change.key.clone());
            let Some(streak) = self.0.get_mut(&key) else {
                continue;
            };
            let (delay, reason) = if streak.is_repair(change) {
                (
                    REPAIRS.delay(streak.repairs),
                    HoldReason::Rival(SOME_RIVAL.into()),
                )
            } else if change.before.is_some() {
                (CHANGES.delay(streak.changes), HoldReason::Flapping)
            } else {
                // A key that comes and goes is better there than not.
                continue;
            };
            if now < streak.at + delay {
                let is_rival = |reason: &HoldReason| matches!(reason, HoldReason::Rival(_));
                let is_new = streak.reason.as_ref().map(is_rival) != Some(is_rival(&reason));
                if is_new {
                    streak.reason = Some(reason);
                }
                waits.insert(key, (streak.at + delay, is_new));
            }
        }
        let contested = |(key, streak): (&(ItemKind, String), &Streak)| {
            let (reason, wait) = (streak.reason.clone()?, waits.get(key));
            Some(Contested {
                kind: key.0,
                key: key.1.clone(),
                reason,
                must_wait: wait.is_some(),
                is_new: wait.is_some_and(|&(_, is_new)| is_new),
                until: wait.map_or(streak.end(), |&(until, _)| until),
            })
        };
        self.0.iter().filter_map(contested).collect()
    }

    pub fn name_rival(&mut self, kind: ItemKind, key: &str, rival: String) {
        if let Some(streak) = self.0.get_mut(&(kind, key.into())) {
            streak.reason = Some(HoldReason::Rival(rival));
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
    fn a_value_that_flaps_backs_off_and_one_that_changes_at_a_calm_pace_never_does() {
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
    fn a_key_shows_as_contested_from_its_first_wait_until_all_is_calm() {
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
