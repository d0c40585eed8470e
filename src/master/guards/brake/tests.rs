use jiff::Timestamp;

use super::{Admission, Counts, Key};
use crate::{
    master::config::MaxRemovals,
    rules::{
        filter::ItemKind,
        holds::{Eviction, ItemChange},
        node::Owned,
    },
};

const LIMIT: MaxRemovals = MaxRemovals::Count(2);

fn key() -> Key {
    (ItemKind::Label, "example.com/gpu".into())
}

fn removal((kind, key): Key) -> ItemChange {
    ItemChange {
        kind,
        key,
        before: Some("true".into()),
        after: None,
        is_owned: true,
    }
}

/// Whether `node` may have `change`, when so many nodes have its key.
fn admit(
    counts: &mut Counts,
    node: &str,
    change: &ItemChange,
    (max, having): (MaxRemovals, usize),
    at: i64,
) -> bool {
    counts.review(node, &Owned::new());
    let admission = counts.admit(
        node,
        (change, &Eviction::MaxRemovals),
        max,
        || having,
        minute(at),
    );
    matches!(admission, Admission::Passed(_))
}

fn minute(minute: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + minute * 60).unwrap()
}

/// The nodes, each a letter, that may lose the key at that minute.
fn pass(counts: &mut Counts, nodes: &str, at: i64) -> String {
    counts.expire(minute(at));
    let passes = |node: &char| admit(counts, &node.to_string(), &removal(key()), (LIMIT, 9), at);
    nodes.chars().filter(passes).collect()
}

fn undo(counts: &mut Counts, node: &str, is_certain: bool, at: i64) {
    counts.review(node, &Owned::from_iter((!is_certain).then(key)));
    counts.expire(minute(at));
}

fn restart(counts: &Counts, nodes: &str) -> Counts {
    let stored = serde_json::to_string(&counts.record()).unwrap();
    let mut counts = Counts::resume(serde_json::from_str(&stored).unwrap());
    counts.expect(nodes.chars().map(String::from).collect());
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
    let counts = &mut Counts::default();
    assert_eq!(pass(counts, "aaab", 0), "aaab");
    assert_eq!(pass(counts, "cd", 10), "cd");
    assert_eq!(pass(counts, "e", 19), "");
}

#[test]
fn time_releases_nothing_and_each_key_has_its_own_count() {
    let counts = &mut Counts::default();
    assert_eq!(pass(counts, "abcd", 0), "ab");
    assert_eq!(pass(counts, "cde", 600), "");
    let other = removal((ItemKind::Resource, key().1));
    assert!(admit(counts, "c", &other, (LIMIT, 9), 600));
}

#[test]
fn a_percentage_is_of_the_nodes_that_had_the_key_also_across_a_restart() {
    let (mut counts, mut having) = (Counts::default(), 50);
    for node in 0..50 {
        if node == 3 {
            counts = restart(&counts, "");
        }
        let limit = (MaxRemovals::Percent(10), having);
        having -= usize::from(admit(
            &mut counts,
            &node.to_string(),
            &removal(key()),
            limit,
            0,
        ));
    }
    assert_eq!(having, 45);
}

#[test]
fn a_percentage_of_a_taint_is_of_the_nodes_that_would_get_it_and_time_adds_nothing() {
    let taint = ItemChange {
        before: None,
        after: Some(String::new()),
        ..removal((ItemKind::Taint, "example.com/t:NoExecute".into()))
    };
    let (mut counts, mut waiting) = (Counts::default(), (0..39).collect::<Vec<_>>());
    for at in [0, 600] {
        counts.expire(minute(at));
        let limit = (MaxRemovals::Percent(10), 0);
        waiting.retain(|node| !admit(&mut counts, &node.to_string(), &taint, limit, at));
        assert_eq!(waiting.len(), 36);
    }
}

#[test]
fn a_hold_ends_once_no_node_is_known_or_suspected_to_want_the_change() {
    let counts = &mut Counts::default();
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
    let counts = &mut Counts::default();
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
    let counts = &mut Counts::default();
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
fn the_first_format_opens() {
    let stored = r#"{"version":1,"keys":[{"kind":"label","key":"example.com/gpu","count":2,
        "last":"2027-01-15T08:00:00Z","tripped":"2027-01-15T08:00:00Z"}]}"#;
    let counts = &mut Counts::resume(serde_json::from_str(stored).unwrap());
    assert_eq!(pass(counts, "a", 600), "");
    assert_eq!(counts.tripped()[0].since, minute(0));
}

#[test]
fn counts_that_cannot_be_read_are_taken_for_full() {
    assert_eq!(pass(&mut Counts::unreadable(minute(0)), "a", 9), "");
    assert_eq!(pass(&mut Counts::unreadable(minute(0)), "a", 10), "a");
}

#[test]
fn approving_a_label_does_not_approve_the_taint_of_the_same_key() {
    let held = [key(), (ItemKind::Taint, format!("{}:NoExecute", key().1))];
    assert_eq!(super::meant(&key().1, &held), [&held[0]]);
    assert_eq!(super::meant(&held[1].1, &held), [&held[1]]);
    assert_eq!(super::meant(&key().1, &held[1..]), [&held[1]]);
}
