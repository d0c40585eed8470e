//! Each check fails when its promise is broken, and only then.

use super::*;

const SEED: u64 = 7;
const TAINT: &str = "taint example.com/faulty:NoSchedule";
const DISKS: &str = "capacity example.com/disks";

/// The checker, and Node `n0`.
struct History {
    checker: Checker,
    number: i64,
    items: Items,
    generation: u32,
}

/// The first generation from `from` on that has both the taint and the resource, or neither.
fn generation_with(both: bool, from: u32) -> u32 {
    let fits = |generation: &u32| {
        let wanted = Machine::at(SEED, 0, *generation).wanted(0);
        [TAINT, DISKS].map(|key| wanted.contains_key(key)) == [both; 2]
    };
    (from..from + 100).find(fits).unwrap()
}

impl History {
    /// The Node is right, and has something of every kind.
    fn new() -> Self {
        let mut history = Self {
            checker: Checker::new(SEED),
            number: 0,
            items: Items::new(),
            generation: generation_with(true, 1),
        };
        history.write("label zone", Some("a"));
        assert_eq!(history.show(history.generation), []);
        history
    }

    fn store(&mut self) -> Vec<Breach> {
        self.number += 1;
        self.checker.see(Version {
            name: oracle::name(0),
            revision: self.number,
            number: self.number,
            items: self.items.clone(),
        });
        self.checker.take_breaches()
    }

    fn write(&mut self, key: &str, value: Option<&str>) -> Vec<Breach> {
        self.items.remove(key);
        self.items.extend(value.map(|it| (key.into(), it.into())));
        self.store()
    }

    fn write_signed(&mut self, key: &str, value: Option<&str>) -> Vec<Breach> {
        (self.items).insert(format!("annotation {MARK}"), self.number.to_string());
        self.write(key, value)
    }

    fn show(&mut self, generation: u32) -> Vec<Breach> {
        self.items.retain(|key, _| !oracle::is_ours(key));
        (self.items).extend(Machine::at(SEED, 0, generation).settled(0));
        self.store()
    }

    fn log(&mut self, number: i64, paused: bool) {
        let paused = paused.then(|| (format!("annotation {PAUSED}"), String::new()));
        let mark = (format!("annotation {MARK}"), number.to_string());
        self.checker.see(Version {
            name: MARKER_NODE.into(),
            revision: 0,
            number,
            items: paused.into_iter().chain([mark]).collect(),
        });
    }
}

#[test]
fn whatever_goes_while_the_machine_has_it_is_a_loss() {
    let mut history = History::new();
    for (key, value) in Machine::at(SEED, 0, history.generation).wanted(0) {
        assert_eq!(history.write(&key, None), [Breach::Lost], "{key}");
        assert_eq!(history.write(&key, Some(&value)), [], "{key}");
    }
    assert_eq!(history.write(DISKS, Some("0")), [Breach::Lost]);
    assert_eq!(history.write_signed(TAINT, None), []);
    assert_eq!(history.show(history.generation), []);
    assert_eq!(history.show(generation_with(false, history.generation)), []);
}

#[test]
fn any_change_to_what_is_foreign_is_a_breach() {
    let mut history = History::new();
    for key in [
        "label feature.node.kubernetes.io/rival",
        "annotation example.com/rival",
        "taint example.com/faulty:NoExecute",
        "capacity example.com/rival",
    ] {
        assert_eq!(history.write_signed(key, Some("1")), [], "{key}");
        for value in [Some("2"), None, Some("1")] {
            assert_eq!(history.write(key, value), [Breach::Foreign], "{key}");
        }
    }
    let mark = format!("annotation {MARK}");
    assert_eq!(history.write(&mark, None), [Breach::Foreign]);
}

#[test]
fn even_a_right_write_is_a_breach_in_a_pause() {
    let mut history = History::new();
    history.log(1, true);
    assert_eq!(history.write_signed("label zone", None), []);
    assert_eq!(history.show(history.generation + 1), [Breach::WriteInPause]);
    history.log(2, false);
    assert_eq!(history.show(history.generation + 2), []);
}

#[test]
fn an_older_report_over_a_newer_one_is_a_breach() {
    let mut history = History::new();
    assert_eq!(history.show(history.generation - 1), [Breach::Backwards]);
}

#[test]
fn what_has_gone_may_not_come_back_unless_the_machine_has_had_it_again() {
    let mut history = History::new();
    let without = generation_with(false, history.generation);
    assert_eq!(history.show(without), []);
    assert_eq!(history.write(TAINT, Some("disk")), [Breach::Backwards]);
    assert_eq!(history.write(DISKS, Some("1")), [Breach::Backwards]);
    assert_eq!(history.show(without), []);
    // The Node never showed the generation in between, of which the worker still holds this.
    let later = generation_with(false, generation_with(true, without));
    assert_eq!(history.show(later), []);
    assert_eq!(history.write(TAINT, Some("disk")), []);
}

#[test]
fn older_rules_over_newer_ones_are_a_breach() {
    let mut history = History::new();
    assert_eq!(history.write(ROLLOUT, Some("2")), []);
    assert_eq!(history.write(ROLLOUT, Some("1")), [Breach::Backwards]);
}

#[test]
fn a_version_that_the_watch_skips_is_a_breach() {
    let mut history = History::new();
    history.number += 1;
    assert_eq!(history.show(history.generation + 1), [Breach::Gap]);
}

#[test]
fn a_node_is_right_only_with_all_that_it_should_have_and_no_more() {
    let mut history = History::new();
    let generation = generation_with(false, history.generation);
    let is_right = |history: &History| history.checker.wrong(0, generation, 0).is_none();
    assert!(!is_right(&history));
    for (key, value) in [
        (TAINT, Some("disk")),
        (ROLLOUT, Some("1")),
        ("label example.com/gpu", None),
        ("annotation nfd.node.kubernetes.io/feature-labels", None),
        ("annotation nodemark.io/workerless", Some("true")),
    ] {
        history.show(generation);
        assert!(is_right(&history));
        history.write_signed(key, value);
        assert!(!is_right(&history), "{key}");
    }
}
