//! Promise: an object that is over its budget is refused once, and harms nothing else.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    fixture::{GPU, TestLeader, report},
    group::GroupController,
};
use crate::{
    api::sets::MAX_REPORT_SETS,
    features::FeatureSet,
    gocompat::template::LargeRenderLock,
    master::{
        cache::{
            FeatureRow, GroupRow, RuleRow, WatchUpdate,
            quota::{MemoryQuota, Quota},
        },
        config::Overrides,
        key::ObjectKey,
    },
    queue::UpdateResult,
    rules::budget::{CostKind, OverBudget},
};

const NODES: [&str; 3] = ["a", "b", "c"];

async fn leader() -> TestLeader {
    let leader = TestLeader::new(Overrides::default()).await;
    for name in NODES {
        leader.add_node(name, &[]).await;
    }
    leader
}

fn metadata(key: &ObjectKey, second: u32) -> Value {
    json!({
        "name": key.name,
        "namespace": key.namespace,
        "uid": key.to_string(),
        "creationTimestamp": format!("2026-01-01T00:00:{second:02}Z"),
    })
}

/// A NodeFeatureRule that was created at this `second`.
fn rule_row(name: &str, second: u32, rules: &[Value]) -> RuleRow {
    let object = json!({"metadata": metadata(&name.into(), second), "spec": {"rules": rules}});
    RuleRow::new(&serde_json::from_value(object).unwrap())
}

/// A tenant's NodeFeature for `node`, and its key.
fn feature_row(leader: &TestLeader, node: &str, spec: &Value) -> (ObjectKey, FeatureRow) {
    let key = ObjectKey::from(format!("tenant/for-{node}").as_str());
    let mut metadata = metadata(&key, 0);
    metadata["labels"] = json!({"nfd.node.kubernetes.io/node-name": node});
    let object = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
    (key, FeatureRow::new(&object, "", &leader.store.cache.sets))
}

fn apply_rules(leader: &TestLeader, name: &str, second: u32, rules: &[Value]) {
    let row = rule_row(name, second, rules);
    (leader.store.cache).apply_rules(WatchUpdate::Put(name.into(), row));
}

fn apply_group(leader: &TestLeader, key: &str, second: u32, rules: &[Value]) {
    let spec = json!({"featureGroupRules": rules});
    let object = json!({"metadata": metadata(&key.into(), second), "spec": spec});
    let row = GroupRow::new(&serde_json::from_value(object).unwrap());
    (leader.store.cache).apply_groups(WatchUpdate::Put(key.into(), row));
}

fn group_controller(leader: &TestLeader) -> GroupController {
    let nodes = &leader.controller;
    GroupController {
        store: leader.store.clone(),
        gate: nodes.gate.clone(),
        jobs: nodes.jobs.clone(),
        events: nodes.events.clone(),
        metrics: nodes.metrics.clone(),
        members: parking_lot::Mutex::default(),
    }
}

/// Gives the nodes `a` and `b` the set `x.trigger`, through a tenant's NodeFeatures.
fn trigger_by_node_features(leader: &TestLeader) {
    let cache = &leader.store.cache;
    for node in ["a", "b"] {
        let features = json!({"flags": {"x.trigger": {"elements": {"x": {}}}}});
        let (key, row) = feature_row(leader, node, &json!({"features": features}));
        cache.features.apply(WatchUpdate::Put(key, row), |_| true);
    }
}

fn refusal(leader: &TestLeader, name: &str) -> Option<OverBudget> {
    leader.store.rules().row(name).unwrap().rules.refusal()
}

async fn update(leader: &TestLeader, names: &[&str]) {
    for name in names {
        assert_eq!(leader.update(name).await, UpdateResult::Done);
    }
}

fn gives_gpu() -> Value {
    json!({"name": "gpu", "labels": {GPU: "true"}})
}

fn renders(template: &str) -> Value {
    json!({"name": "template", "varsTemplate": template, "matchAny": [{"matchFeatures": []}]})
}

fn prints(bytes: usize) -> Value {
    renders(&format!("v={{{{ repeat {bytes} `x` }}}}"))
}

/// Rules that give [`GPU`], and are over their budget on a node that has the set `x.trigger`.
fn heavy_with_trigger() -> Vec<Value> {
    let mut large = prints(900_000);
    large["matchAny"][0]["matchFeatures"] = json!([{"feature": "x.trigger"}]);
    vec![gives_gpu(), large.clone(), large.clone(), large]
}

#[tokio::test]
async fn an_object_is_refused_everywhere_after_two_nodes_and_holds_its_label() {
    let leader = leader().await;
    apply_rules(&leader, "o", 0, &heavy_with_trigger());
    update(&leader, &["a", "b"]).await;
    for name in ["a", "b"] {
        assert_eq!(refusal(&leader, "o"), None);
        let mut triggering = report(&[]);
        (triggering.features).insert("x.trigger", FeatureSet::of_flags(["x".into()].into()));
        leader.send_report(name, triggering);
        update(&leader, &[name, name]).await;
    }
    assert!(refusal(&leader, "o").is_some());

    // A new list does not make it run again.
    apply_rules(&leader, "o", 0, &heavy_with_trigger());
    update(&leader, &NODES).await;
    assert_eq!(
        NODES.map(|it| leader.has_label(it, GPU)),
        [true, true, false]
    );

    // A change of another object does, since that object's output may have been the cause.
    apply_rules(&leader, "other", 1, &[]);
    update(&leader, &["c"]).await;
    assert!(leader.has_label("c", GPU));

    apply_rules(&leader, "o", 0, &[]);
    update(&leader, &NODES).await;
    assert_eq!(NODES.map(|it| leader.has_label(it, GPU)), [false; 3]);
}

#[tokio::test]
async fn node_features_cannot_spend_the_budget_that_rules_need() {
    let leader = leader().await;
    trigger_by_node_features(&leader);
    apply_rules(&leader, "o", 0, &heavy_with_trigger());
    update(&leader, &NODES).await;
    assert_eq!(NODES.map(|it| leader.has_label(it, GPU)), [true; 3]);
    assert_eq!(refusal(&leader, "o"), None);

    // The label may rest on the features that are left out, so it stays for as long as they are.
    apply_rules(&leader, "o", 0, &heavy_with_trigger()[1..]);
    update(&leader, &NODES).await;
    assert_eq!(
        NODES.map(|it| leader.has_label(it, GPU)),
        [true, true, false]
    );
    apply_rules(&leader, "o", 0, &[]);
    update(&leader, &NODES).await;
    assert_eq!(NODES.map(|it| leader.has_label(it, GPU)), [false; 3]);
}

#[tokio::test]
async fn an_object_for_which_older_ones_leave_too_little_runs_once_they_are_gone() {
    let many = vec![json!({"name": "empty"}); 4000];
    for (rules, kind) in [
        (many, CostKind::Rules),
        (vec![prints(900_000); 2], CostKind::Output),
    ] {
        let leader = leader().await;
        apply_rules(
            &leader,
            "newer",
            2,
            &[rules.clone(), vec![gives_gpu()]].concat(),
        );
        apply_rules(&leader, "older", 1, &rules);
        update(&leader, &NODES).await;
        assert_eq!(refusal(&leader, "newer"), Some(OverBudget::InSum(kind)));
        assert!(refusal(&leader, "older").is_none() && !leader.has_label("a", GPU));

        let cache = &leader.store.cache;
        cache.apply_rules(WatchUpdate::Delete("older".into()));
        cache.rules.mark_deleted(&["older".into()].into());
        cache.refit_rules();
        update(&leader, &NODES).await;
        assert!(leader.has_label("a", GPU));
    }
}

#[tokio::test]
async fn groups_have_a_budget_of_their_own_and_one_that_passes_it_is_left_as_it_is() {
    let leader = leader().await;
    let groups = group_controller(&leader);
    let members_due = |keys: [&str; 3]| {
        groups.run_round(&CancellationToken::new());
        keys.map(|key| groups.due(&key.into()).map_or(0, |(_, nodes)| nodes.len()))
    };
    let keys = ["one/older", "one/newer", "two/other"];
    for (second, key) in (0..).zip(keys) {
        apply_group(&leader, key, second, &[prints(400_000)]);
    }
    assert_eq!(members_due(keys), [3, 0, 3]);
    // The refused group has run on two nodes, and never runs again.
    assert_eq!(members_due(keys), [3, 0, 3]);
    assert_eq!(groups.metrics.rule_errors.get(), 2);

    apply_rules(
        &leader,
        "o",
        9,
        &[gives_gpu(), prints(900_000), prints(900_000)],
    );
    update(&leader, &["a"]).await;
    assert!(leader.has_label("a", GPU));

    (leader.store.cache).apply_groups(WatchUpdate::Delete(keys[0].into()));
    assert_eq!(members_due(keys), [0, 3, 3]);
}

#[tokio::test]
async fn stopping_the_pool_does_not_wait_for_a_rule_that_is_running() {
    let leader = leader().await;
    // This render takes enough memory to need the lock, so it cannot end while the test has that.
    let template = "{{ range 8 }}{{ $_ := repeat 900000 `x` }}{{ end }}";
    apply_rules(&leader, "o", 0, &[renders(template), gives_gpu()]);
    let lock = LargeRenderLock::default();
    lock.acquire();
    let stop = async {
        while Arc::strong_count(&leader.controller.evaluator) == 1 {
            tokio::task::yield_now().await;
        }
        leader.pool.stop().await;
    };
    let (result, ()) = tokio::join!(leader.update("a"), stop);
    assert_eq!(result, UpdateResult::Interrupted);
    drop(lock);
    update(&leader, &["a"]).await;
    assert!(leader.has_label("a", GPU));
}

#[tokio::test]
async fn node_features_cannot_get_a_group_refused() {
    let leader = leader().await;
    trigger_by_node_features(&leader);
    let rules = [json!({"name": "all"}), heavy_with_trigger().remove(1)];
    apply_group(&leader, "team/g", 0, &rules);
    let groups = group_controller(&leader);
    groups.run_round(&CancellationToken::new());
    let (_, members) = groups.due(&"team/g".into()).unwrap();
    assert_eq!(members, ["c".into()]);
}

#[tokio::test]
async fn an_object_that_outgrows_the_memory_quota_holds_its_label_until_it_fits() {
    const LIMIT: usize = 64 << 10;
    let leader = leader().await;
    let (cache, mut quota) = (&leader.store.cache, MemoryQuota::new(LIMIT));
    for (rule, has_label) in [
        (gives_gpu(), true),
        (json!({"name": "x".repeat(LIMIT)}), true),
        (json!({"name": "r"}), false),
    ] {
        let row = rule_row("o", 0, &[rule]);
        cache.apply_rules(WatchUpdate::Put("o".into(), quota.admit(&"o".into(), row)));
        update(&leader, &["a"]).await;
        assert_eq!(leader.has_label("a", GPU), has_label);
    }

    let flags = json!({"x.y": {"elements": {"x".repeat(LIMIT): {}}}});
    for (spec, has_label) in [
        (json!({"labels": {GPU: "true"}}), true),
        (json!({"labels": {"large": "x".repeat(LIMIT)}}), true),
        (json!({"features": {"flags": flags}}), true),
        (json!({}), false),
    ] {
        let (key, row) = feature_row(&leader, "a", &spec);
        let put = WatchUpdate::Put(key.clone(), quota.admit(&key, row));
        cache.features.apply(put, |_| true);
        update(&leader, &["a"]).await;
        assert_eq!(leader.has_label("a", GPU), has_label);
    }
}

#[tokio::test]
async fn a_node_feature_that_rules_cannot_see_changes_no_value_and_adds_no_key() {
    let leader = leader().await;
    let labels_with_sets = async |names: Vec<String>| {
        let set = |name| (name, json!({"elements": {"x": {}}}));
        let flags: serde_json::Map<_, _> = names.into_iter().map(set).collect();
        let (key, row) = feature_row(&leader, "a", &json!({"features": {"flags": flags}}));
        (leader.store.cache.features).apply(WatchUpdate::Put(key, row), |_| true);
        update(&leader, &["a"]).await;
        leader.node("a")["metadata"]["labels"].take()
    };
    let term = |op| json!([{"feature": "x.y", "matchExpressions": {"x": {"op": op}}}]);
    let mut with_other_flag = report(&[]);
    (with_other_flag.features).insert("x.y", FeatureSet::of_flags(["other".into()].into()));
    let rules = [
        json!({"name": "basic", "labels": {"a.io/tier": "basic"}}),
        json!({"name": "gold", "labels": {"a.io/tier": "gold"}, "matchFeatures": term("Exists")}),
        json!({"name": "lacks", "labels": {"a.io/lacks": "x"}, "matchFeatures": term("DoesNotExist")}),
    ];
    apply_rules(&leader, "o", 0, &rules);
    apply_rules(&leader, "heavy", 1, &heavy_with_trigger()[1..]);
    leader.send_report("a", with_other_flag);

    let too_many = (0..=MAX_REPORT_SETS).map(|number| format!("x.{number}"));
    let over_budget = vec!["x.y".into(), "x.trigger".into()];
    for sets in [vec!["x.y".into()], too_many.collect(), over_budget] {
        assert_eq!(labels_with_sets(sets).await, json!({"a.io/tier": "gold"}));
    }
    let without = json!({"a.io/tier": "basic", "a.io/lacks": "x"});
    assert_eq!(labels_with_sets(Vec::new()).await, without);
}
