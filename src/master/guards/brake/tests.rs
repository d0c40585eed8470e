use jiff::Timestamp;

use super::{BrakeCounts, BrakeDecision, BrakeKey};
use crate::{
    master::config::MaxRemovals,
    rules::{
        filter::{ItemKeys, ItemKind},
        holds::{Eviction, ItemChange},
    },
};

const LIMIT: MaxRemovals = MaxRemovals::Count(2);

fn key() -> BrakeKey {
    (ItemKind::Label, "example.com/gpu".into())
}

fn removal((kind, key): BrakeKey) -> ItemChange {
    ItemChange {
        kind,
        key,
        before: Some("true".into()),
        after: None,
        is_owned: true,
    }
}

/// Whether `node` may have `change`, given the limit and how many nodes have the key.
fn admit(
    counts: &mut BrakeCounts,
    node: &str,
    change: &ItemChange,
    (max, nodes_with_key): (MaxRemovals, usize),
    at: i64,
) -> bool {
    counts.reset_node(node, &ItemKeys::new());
    let admission = counts.admit(
        node,
        (change, &Eviction::MaxRemovals),
        max,
        || nodes_with_key,
        minute(at),
    );
    matches!(admission, BrakeDecision::Admitted(_))
}

fn minute(minute: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + minute * 60).unwrap()
}

/// The nodes, each a letter, that may lose the key at that minute.
fn pass(counts: &mut BrakeCounts, nodes: &str, at: i64) -> String {
    counts.expire(minute(at));
    let passes = |node: &char| admit(counts, &node.to_string(), &removal(key()), (LIMIT, 9), at);
    nodes.chars().filter(passes).collect()
}

fn undo(counts: &mut BrakeCounts, node: &str, is_certain: bool, at: i64) {
    counts.reset_node(node, &ItemKeys::from_iter((!is_certain).then(key)));
    counts.expire(minute(at));
}

fn restart(counts: &BrakeCounts, nodes: &str) -> BrakeCounts {
    let stored = serde_json::to_string(&counts.record()).unwrap();
    let mut counts = BrakeCounts::restore(serde_json::from_str(&stored).unwrap());
    counts.set_unchecked(nodes.chars().map(String::from).collect());
    counts
}

#[test]
fn a_limit_is_a_count_or_a_share_of_the_nodes() {
    let of = |text: &str, nodes| text.parse::<MaxRemovals>().ok().map(|it| it.of(nodes));
    let found = [
        of("0", 9),
        of("7", 9),
        of("10%", 109),
        of("10%", 3),
        of("0%", 9),
    ];
    assert_eq!(found, [0, 7, 10, 1, 0].map(Some));
    for bad in ["", "%", "-1", "101%", "2.5%", "ten", "99999999999"] {
        assert_eq!(of(bad, 9), None, "{bad}");
    }
}

#[test]
fn a_retry_counts_once_and_removals_that_are_far_apart_never_trip_it() {
    let counts = &mut BrakeCounts::default();
    assert_eq!(pass(counts, "aaab", 0), "aaab");
    assert_eq!(pass(counts, "cd", 10), "cd");
    assert_eq!(pass(counts, "e", 19), "");
}

#[test]
fn time_releases_nothing_and_each_key_has_its_own_count() {
    let counts = &mut BrakeCounts::default();
    assert_eq!(pass(counts, "abcd", 0), "ab");
    assert_eq!(pass(counts, "cde", 600), "");
    let other = removal((ItemKind::Resource, key().1));
    assert!(admit(counts, "c", &other, (LIMIT, 9), 600));
}

#[test]
fn a_percentage_is_of_the_nodes_that_had_the_key_also_across_a_restart() {
    let (mut counts, mut nodes_with_key) = (BrakeCounts::default(), 50);
    for node in 0..50 {
        if node == 3 {
            counts = restart(&counts, "");
        }
        let limit = (MaxRemovals::Percent(10), nodes_with_key);
        nodes_with_key -= usize::from(admit(
            &mut counts,
            &node.to_string(),
            &removal(key()),
            limit,
            0,
        ));
    }
    assert_eq!(nodes_with_key, 45);
}

#[test]
fn a_percentage_of_a_taint_is_of_the_nodes_that_would_get_it_and_time_adds_nothing() {
    let taint = ItemChange {
        before: None,
        after: Some(String::new()),
        ..removal((ItemKind::Taint, "example.com/t:NoExecute".into()))
    };
    let (mut counts, mut waiting) = (BrakeCounts::default(), (0..39).collect::<Vec<_>>());
    for at in [0, 600] {
        counts.expire(minute(at));
        let limit = (MaxRemovals::Percent(10), 0);
        waiting.retain(|node| !admit(&mut counts, &node.to_string(), &taint, limit, at));
        assert_eq!(waiting.len(), 36);
    }
}

#[test]
fn a_hold_ends_once_no_node_is_known_or_suspected_to_want_the_change() {
    let counts = &mut BrakeCounts::default();
    pass(counts, "abcd", 0);
    undo(counts, "c", true, 20);
    undo(counts, "d", false, 20);
    assert_eq!(counts.tripped()[0].nodes, 1);
    undo(counts, "d", true, 20);
    assert_eq!(counts.tripped(), []);
    assert_eq!(pass(counts, "efg", 20), "ef");
}

#[test]
fn an_approval_lasts_as_long_as_its_rollout() {
    let counts = &mut BrakeCounts::default();
    pass(counts, "abc", 0);
    assert_eq!(counts.approve(&key(), minute(1)), ["c".into()].into());
    assert!(counts.held_on("c").is_empty());
    assert_eq!(pass(counts, "cde", 9), "cde");
    let counts = &mut restart(counts, "");
    assert_eq!(pass(counts, "fgh", 18), "fgh");
    assert_eq!(pass(counts, "ijk", 29), "ij");
}

#[test]
fn a_new_leader_goes_on_counting_and_holds_until_it_has_seen_every_node() {
    let counts = &mut BrakeCounts::default();
    pass(counts, "a", 0);
    let counts = &mut restart(counts, "abcd");
    assert_eq!(pass(counts, "bc", 1), "b");

    let counts = &mut restart(counts, "cd");
    undo(counts, "d", true, 600);
    assert_eq!(pass(counts, "c", 600), "");
    undo(counts, "c", true, 600);
    assert_eq!(counts.tripped(), []);
}

#[test]
fn version_1_is_read() {
    let stored = r#"{"version":1,"keys":[{"kind":"label","key":"example.com/gpu","count":2,
        "last":"2027-01-15T08:00:00Z","tripped":"2027-01-15T08:00:00Z"}]}"#;
    let counts = &mut BrakeCounts::restore(serde_json::from_str(stored).unwrap());
    assert_eq!(pass(counts, "a", 600), "");
    assert_eq!(counts.tripped()[0].since, minute(0));
}

#[test]
fn counts_that_cannot_be_read_are_assumed_to_be_at_the_limit() {
    assert_eq!(pass(&mut BrakeCounts::unreadable(minute(0)), "a", 9), "");
    assert_eq!(pass(&mut BrakeCounts::unreadable(minute(0)), "a", 10), "a");
}

#[test]
fn approving_a_label_does_not_approve_the_taint_of_the_same_key() {
    let held = [key(), (ItemKind::Taint, format!("{}:NoExecute", key().1))];
    assert_eq!(super::matching_keys(&key().1, &held), [&held[0]]);
    assert_eq!(super::matching_keys(&held[1].1, &held), [&held[1]]);
    assert_eq!(super::matching_keys(&key().1, &held[1..]), [&held[1]]);
}
