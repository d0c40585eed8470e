//! Each check fails when its promise is broken, and only then.

use super::*;

const SEED: u64 = 7;
/// Of these, 20 are in the pool.
const NODES: usize = 60;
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
            checker: Checker::new(SEED, NODES),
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

/// Has nodemark label a new Node, and then make `change` on it.
fn label_then_change(checker: &mut Checker, node: usize, change: Change) -> Vec<Breach> {
    let right = Machine::at(SEED, node, 1).settled(0);
    let mut changed = right.clone();
    changed.remove(change.key);
    changed.extend(change.value.map(|it| (change.key.into(), it.into())));
    store_new_node(checker, node, [right, changed])
}

fn store_new_node<const N: usize>(
    checker: &mut Checker,
    node: usize,
    writes: [Items; N],
) -> Vec<Breach> {
    // The first two versions are the deletion of the old Node, and the new one as it is created.
    for (items, number) in [Items::new(), Items::new()]
        .into_iter()
        .chain(writes)
        .zip(0..)
    {
        checker.see(Version {
            name: oracle::name(node),
            revision: number,
            number,
            items,
        });
    }
    checker.take_breaches()
}

#[test]
fn a_mistake_may_evict_from_a_tenth_of_its_nodes_and_no_more() {
    for mistake in Mistake::ALL {
        let mut checker = Checker::new(SEED, NODES);
        checker.begin_mistake(mistake);
        for node in oracle::pool(NODES) {
            assert_eq!(
                label_then_change(&mut checker, node, mistake.harmless_change()),
                []
            );
        }
        let mut evict = |node| label_then_change(&mut checker, node, mistake.evicting_change());
        assert_eq!([0, 3, 0].map(&mut evict), [[]; 3], "{mistake:?}");
        assert_eq!(evict(6), [Breach::Evicted], "{mistake:?}");
    }
}

#[test]
fn a_mistake_explains_its_changes_only_in_the_pool_and_only_while_it_lasts() {
    let mut checker = Checker::new(SEED, NODES);
    let (removal, taint) = (Mistake::RuleDeleted, Mistake::TaintAdded);
    checker.begin_mistake(taint);
    let outside = label_then_change(&mut checker, 1, taint.evicting_change());
    assert_eq!(outside, [Breach::Backwards]);
    checker.begin_mistake(removal);
    checker.end_mistakes();
    for change in removal.changes() {
        assert_eq!(label_then_change(&mut checker, 0, change), [Breach::Lost]);
    }
}

#[test]
fn a_taint_among_a_nodes_first_labels_evicts_nothing() {
    let mut checker = Checker::new(SEED, NODES);
    checker.begin_mistake(Mistake::TaintAdded);
    let Change { key, value } = Mistake::TaintAdded.evicting_change();
    for node in oracle::pool(NODES) {
        let mut items = Machine::at(SEED, node, 1).settled(0);
        items.insert(key.into(), value.unwrap().into());
        assert_eq!(store_new_node(&mut checker, node, [items]), []);
    }
}

#[test]
fn the_report_of_an_earlier_machine_of_the_name_is_a_breach() {
    let mut history = History::new();
    let first = history.generation + 2;
    history.write_signed(BOOT_ID, Some(&oracle::boot_id(0, first)));
    assert_eq!(history.show(first - 1), [Breach::WrongMachine]);
    assert_eq!(history.show(first), []);
}

#[test]
fn what_the_machine_no_longer_has_is_overdue_once_the_node_shows_its_last_change() {
    let mut history = History::new();
    let without = generation_with(false, history.generation);
    let overdue = |history: &mut History| {
        history.checker.require_removals(0, without);
        history.checker.take_breaches()
    };
    assert_eq!(overdue(&mut history), []);
    history.show(without);
    assert_eq!(overdue(&mut history), []);
    history.write_signed(TAINT, Some("disk"));
    assert_eq!(overdue(&mut history), [Breach::Overdue]);
}
