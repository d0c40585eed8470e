use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::decision::Decision;
use crate::{
    features::SetState,
    master::{
        cache::{RuleRow, StoredReport, WatchUpdate},
        config::Overrides,
        controllers::fixture::{GPU, TestLeader, avx_rule, report, report_with_cpu_flag},
        state::{STATE_OBJECT, StoredRecords},
    },
    queue::UpdateResult,
    rules::{filter::ItemKind, node::NodeView},
};

const WITH_GPU: &[(&str, &str)] = &[(GPU, "true")];
const NO_WRITES: [&str; 0] = [];

async fn leader() -> TestLeader {
    TestLeader::new(Overrides::default()).await
}

fn decide(leader: &TestLeader, name: &str) -> Decision {
    let evaluated = leader.controller.evaluator.evaluate(name);
    leader.controller.decide(name, evaluated).unwrap().decision
}

/// The changes that are due on the node, as `+KEY` or `-KEY`.
fn due(leader: &TestLeader, name: &str) -> Vec<String> {
    let changes = decide(leader, name).comparison.due.into_iter();
    changes
        .map(|it| format!("{}{}", if it.after.is_some() { '+' } else { '-' }, it.key))
        .collect()
}

/// Updates the node, and returns the writes that this made.
async fn update(leader: &TestLeader, name: &str) -> Vec<String> {
    assert_eq!(leader.update(name).await, UpdateResult::Done);
    leader.take_writes()
}

/// A leader whose nodes `a` and `b` both run a DaemonSet that needs the label [`GPU`].
async fn leader_with_two_gpu_nodes() -> TestLeader {
    let leader = leader().await;
    leader.add_gpu_daemon_set();
    for name in ["a", "b"] {
        leader.add_node(name, WITH_GPU).await;
    }
    leader
}

/// A leader whose only node, `n`, has the startup taint and no report.
async fn leader_with_a_starting_node() -> TestLeader {
    let leader = TestLeader::new(Overrides {
        startup_taint: "example.com/starting".parse().ok(),
        ..Overrides::default()
    })
    .await;
    let taint = json!({"key": "example.com/starting", "effect": "NoSchedule"});
    leader.edit_node("n", &json!({"spec": {"taints": [taint]}}));
    leader
}

#[tokio::test]
async fn a_label_of_ours_is_removed_and_a_foreign_one_is_not() {
    let leader = leader().await;
    leader.add_node("n", WITH_GPU).await;
    leader.edit_node(
        "n",
        &json!({"metadata": {"labels": {"example.com/rack": "7"}}}),
    );
    assert!(due(&leader, "n").is_empty());

    leader.send_report("n", report(&[]));
    assert_eq!(due(&leader, "n"), ["-example.com/gpu"]);
}

#[tokio::test]
async fn a_silent_node_keeps_its_labels_until_its_worker_reports() {
    let leader = leader().await;
    leader.add_silent_node("n");
    let decision = decide(&leader, "n");
    assert!(decision.comparison.is_silent() && decision.patch.is_none());

    leader.send_report("n", report(&[]));
    assert_eq!(due(&leader, "n"), ["-example.com/gpu"]);
}

#[tokio::test]
async fn an_unknown_set_keeps_the_labels_that_an_absent_set_loses() {
    const AVX: &str = "feature.node.kubernetes.io/cpu-cpuid.AVX";
    let leader = leader().await;
    leader.add_node("n", &[(AVX, "true"), (GPU, "true")]).await;

    let mut unknown = report(&[]);
    (unknown.features).insert("cpu.cpuid", SetState::Unknown("timed out".into()));
    leader.send_report("n", unknown);
    assert_eq!(due(&leader, "n"), ["-example.com/gpu"]);

    leader.send_report("n", report(WITH_GPU));
    assert_eq!(due(&leader, "n"), [format!("-{AVX}")]);
}

#[tokio::test]
async fn a_deleted_rule_keeps_what_it_gave_and_gives_no_more_unless_it_is_applied_again() {
    let leader = leader().await;
    let rule = |value| json!({"name": "r", "labels": {GPU: value}});
    leader.add_node("unreached", &[]).await;
    leader.apply_rule("r", &rule("old"));
    leader.add_node("outdated", &[]).await;
    leader.apply_rule("r", &rule("new"));
    leader.add_node("current", &[]).await;
    let all_due = || ["unreached", "outdated", "current"].map(|name| due(&leader, name).join(" "));
    let (cache, before) = (&leader.store.cache, all_due());
    assert_eq!(before, ["+example.com/gpu", "+example.com/gpu", ""]);

    cache.apply_rules(WatchUpdate::Delete("r".into()));
    assert_eq!(all_due(), [""; 3]);
    leader.send_report("unreached", report(&[("example.com/rack", "7")]));
    assert_eq!(update(&leader, "unreached").await, ["unreached"]);
    assert!(!leader.has_label("unreached", GPU));

    leader.apply_rule("r", &rule("new"));
    assert_eq!(all_due(), before);

    cache.apply_rules(WatchUpdate::Delete("r".into()));
    cache.rules.mark_deleted(&["r".into()].into());
    assert_eq!(all_due(), ["", "-example.com/gpu", "-example.com/gpu"]);
}

#[tokio::test]
async fn a_deleted_rule_does_not_finish_a_rename_by_half_and_holds_no_other_removal() {
    let leader = leader().await;
    let rule = |key: &str| json!({"name": "r", "labels": {key: "true"}});
    leader.apply_rule("r", &rule("example.com/old"));
    leader.add_node("n", WITH_GPU).await;
    leader.apply_rule("r", &rule("example.com/new"));
    assert_eq!(due(&leader, "n"), ["+example.com/new", "-example.com/old"]);

    let cache = &leader.store.cache;
    cache.apply_rules(WatchUpdate::Delete("r".into()));
    leader.send_report("n", report(&[]));
    assert_eq!(due(&leader, "n"), ["-example.com/gpu"]);

    cache.rules.mark_deleted(&["r".into()].into());
    assert_eq!(due(&leader, "n"), ["-example.com/gpu", "-example.com/old"]);
}

#[tokio::test]
async fn a_deleted_node_feature_changes_nothing_through_the_rules_that_read_it() {
    let spec = json!({"features": {"flags": {"cpu.cpuid": {"elements": {"AVX": {}}}}}});
    for (op, change) in [
        ("Exists", "+example.com/gpu"),
        ("DoesNotExist", "-example.com/gpu"),
    ] {
        let leader = leader().await;
        leader.apply_rule("avx", &avx_rule(op));
        leader.add_node("n", &[]).await;
        leader.send_report("n", report_with_cpu_flag("SSE"));
        update(&leader, "n").await;
        let key = leader.apply_features("n", &spec);
        assert_eq!(due(&leader, "n"), [change]);

        (leader.store.cache.features).apply(WatchUpdate::Delete(key), |_| true);
        assert!(due(&leader, "n").is_empty());
    }
}

#[tokio::test]
async fn a_deleted_node_feature_does_not_finish_a_rename_by_half_through_rules() {
    let term = json!({"feature": "v.model", "matchName": {"op": "Exists"}});
    let template = "{{ range .v.model }}example.com/{{ .Name }}=true{{ end }}";
    let for_any_model = json!({"name": "r", "labelsTemplate": template, "matchFeatures": [term]});
    let for_each_model = ["old", "new"].map(|model| {
        let term = json!({"feature": "v.model", "matchExpressions": {model: {"op": "Exists"}}});
        let labels = json!({format!("example.com/{model}"): "true"});
        json!({"name": model, "labels": labels, "matchFeatures": [term]})
    });
    let spec = |model: &str| json!({"features": {"flags": {"v.model": {"elements": {model: {}}}}}});
    for rules in [&[for_any_model][..], &for_each_model] {
        let leader = leader().await;
        for rule in rules {
            leader.apply_rule(rule["name"].as_str().unwrap(), rule);
        }
        leader.apply_features("n", &spec("old"));
        leader.add_node("n", &[]).await;
        let key = leader.apply_features("n", &spec("new"));
        assert_eq!(due(&leader, "n"), ["+example.com/new", "-example.com/old"]);

        let features = &leader.store.cache.features;
        features.apply(WatchUpdate::Delete(key.clone()), |_| true);
        assert!(due(&leader, "n").is_empty());
        features.mark_deleted(&[key].into());
        assert_eq!(due(&leader, "n"), ["-example.com/old"]);
    }
}

#[tokio::test]
async fn a_deleted_rule_holds_another_rules_removal_only_where_its_own_change_waits() {
    let leader = leader().await;
    let rule = |key: &str| json!({"name": "r", "labels": {key: "true"}});
    leader.apply_rule("other", &rule("example.com/old"));
    leader.add_node("unreached", &[]).await;
    leader.apply_rule("deleted", &rule(GPU));
    leader.add_node("current", &[]).await;

    (leader.store.cache).apply_rules(WatchUpdate::Delete("deleted".into()));
    leader.apply_rule("other", &rule("example.com/new"));
    assert_eq!(due(&leader, "unreached"), ["+example.com/new"]);
    assert_eq!(
        due(&leader, "current"),
        ["+example.com/new", "-example.com/old"]
    );
}

#[tokio::test]
async fn the_startup_taint_waits_for_a_deleted_rule_that_may_be_applied_again() {
    let leader = leader_with_a_starting_node().await;
    leader.apply_rule("r", &json!({"name": "r", "labels": {GPU: "true"}}));
    let cache = &leader.store.cache;
    cache.apply_rules(WatchUpdate::Delete("r".into()));
    leader.send_report("n", report(&[]));
    assert!(due(&leader, "n").is_empty());

    cache.rules.mark_deleted(&["r".into()].into());
    assert_eq!(due(&leader, "n"), ["-example.com/starting:NoSchedule"]);
}

#[tokio::test]
async fn a_broken_rule_keeps_the_label_that_an_unmatched_rule_loses() {
    let leader = leader().await;
    leader.add_node("n", &[]).await;
    leader.send_report("n", report_with_cpu_flag("AVX"));
    leader.apply_rule("avx", &avx_rule("Exists"));
    assert_eq!(update(&leader, "n").await, ["n"]);

    leader.apply_rule("avx", &avx_rule("NoSuchOperator"));
    assert!(due(&leader, "n").is_empty());

    leader.apply_rule("avx", &avx_rule("DoesNotExist"));
    assert_eq!(due(&leader, "n"), ["-example.com/gpu"]);
}

#[tokio::test]
async fn the_brake_holds_a_no_execute_taint_on_an_old_node_but_not_on_a_new_one() {
    let flags = Overrides {
        enable_taints: Some(true),
        ..Overrides::default()
    };
    let taint = json!({"key": "example.com/t", "effect": "NoExecute"});
    for (created, is_held) in [(Timestamp::UNIX_EPOCH, true), (Timestamp::now(), false)] {
        let leader = TestLeader::new(flags.clone()).await;
        leader.apply_rule("taint", &json!({"name": "taint", "taints": [taint]}));
        // The default limit lets one node through.
        for name in ["first", "second"] {
            leader.edit_node(name, &json!({"metadata": {"creationTimestamp": created}}));
            leader.send_report(name, report(&[]));
        }
        assert_eq!(due(&leader, "first"), ["+example.com/t:NoExecute"]);
        assert_eq!(due(&leader, "second").is_empty(), is_held);
    }
}

#[tokio::test]
async fn the_brake_exempts_a_removal_only_if_a_reboot_caused_it() {
    let in_boot = |id: &str, labels| StoredReport {
        boot_id: Some(id.into()),
        ..report(labels)
    };
    for (next_boot, is_held) in [("first", true), ("second", false)] {
        let leader = leader_with_two_gpu_nodes().await;
        for name in ["a", "b"] {
            leader.send_report(name, in_boot("first", WITH_GPU));
            update(&leader, name).await;
            leader.send_report(name, in_boot(next_boot, &[]));
        }
        assert_eq!(due(&leader, "a"), ["-example.com/gpu"]);
        assert_eq!(due(&leader, "b").is_empty(), is_held);
    }
}

#[tokio::test]
async fn a_change_is_one_write_to_each_endpoint_and_no_change_is_none() {
    let leader = leader().await;
    leader.add_node("n", &[]).await;
    leader.send_report("n", report(&[(GPU, "true"), ("example.com/nic", "true")]));
    assert_eq!(update(&leader, "n").await, ["n"]);
    assert!(leader.has_label("n", GPU));
    assert_eq!(update(&leader, "n").await, NO_WRITES);

    let rule = json!({
        "name": "slots",
        "labels": {"example.com/slots": "true"},
        "extendedResources": {"example.com/slots": "4"},
    });
    leader.apply_rule("slots", &rule);
    assert_eq!(update(&leader, "n").await, ["n", "n/status"]);
    assert_eq!(
        leader.node("n")["status"]["capacity"]["example.com/slots"],
        "4"
    );
    assert_eq!(update(&leader, "n").await, NO_WRITES);
}

#[tokio::test]
async fn a_write_from_a_stale_cache_is_refused_until_the_watch_catches_up() {
    let leader = leader().await;
    leader.add_node("n", &[]).await;
    leader.send_report("n", report(WITH_GPU));
    leader.server.lock().edit("n", &json!({}));
    assert_eq!(leader.update("n").await, UpdateResult::Stale);
    assert!(!leader.has_label("n", GPU));

    leader.edit_node("n", &json!({}));
    assert_eq!(update(&leader, "n").await, ["n"]);
}

#[tokio::test]
async fn a_failed_write_queues_its_node_only_if_the_watch_showed_a_change_meanwhile() {
    for is_changed in [true, false] {
        let leader = leader().await;
        leader.add_node("n", &[]).await;
        leader.send_report("n", report(WITH_GPU));
        let cache = leader.store.cache.clone();
        let changed = NodeView {
            version: "1000".into(),
            ..NodeView::clone(&cache.nodes.get("n").unwrap())
        };
        let show_change = move || drop(cache.nodes.apply(WatchUpdate::Put("n".into(), changed)));
        leader.server.lock().before_answer = is_changed.then(|| Box::new(show_change) as _);
        leader.server.lock().unavailable = Some("n");

        assert!(matches!(
            leader.update("n").await,
            UpdateResult::Error { .. }
        ));
        assert_eq!(
            leader.controller.jobs.queue.counts().queued,
            usize::from(is_changed)
        );
    }
}

#[tokio::test]
async fn a_rule_that_returns_unchanged_requeues_nodes_only_if_it_was_deleted() {
    let leader = leader().await;
    let object =
        json!({"metadata": {"name": "r", "uid": "r"}, "spec": {"rules": [avx_rule("Exists")]}});
    let rules = &leader.store.cache.rules;
    let put = || {
        let row = RuleRow::new(&serde_json::from_value(object.clone()).unwrap());
        let applied = rules.apply(WatchUpdate::Put("r".into(), row), |_| true);
        applied.holds_changed || !applied.edits.is_empty()
    };
    assert_eq!([put(), put()], [true, false]);

    rules.apply(WatchUpdate::Delete("r".into()), |_| true);
    assert_eq!([put(), put()], [true, false]);
}

#[tokio::test]
async fn nothing_is_written_during_a_pause_and_the_change_follows_its_end() {
    let leader = leader().await;
    leader.add_node("n", &[]).await;
    (leader
        .pause
        .load(&StoredRecords::of(&[("pause", "{}")]))
        .await)
        .unwrap();
    leader.send_report("n", report(WITH_GPU));
    assert_eq!(leader.update("n").await, UpdateResult::Deferred);
    assert_eq!(leader.take_writes(), NO_WRITES);

    leader.pause.resume().await.unwrap();
    update(&leader, "n").await;
    assert!(leader.has_label("n", GPU));
}

#[tokio::test]
async fn a_shadow_does_not_write_what_another_master_would() {
    for shadow in [true, false] {
        let leader = TestLeader::new(Overrides {
            shadow,
            ..Overrides::default()
        })
        .await;
        leader.add_node("n", WITH_GPU).await;
        assert_eq!(leader.has_label("n", GPU), !shadow);
    }
}

#[tokio::test]
async fn forgetting_a_silent_nodes_worker_removes_its_labels() {
    let leader = leader().await;
    leader.add_silent_node("n");
    assert_eq!(update(&leader, "n").await, NO_WRITES);

    assert!(leader.controller.forgotten.forget("n").await.is_ok());
    // The `forget` is stored before the Node is written, and is cleared after it.
    assert_eq!(
        update(&leader, "n").await,
        [STATE_OBJECT, "n", STATE_OBJECT]
    );
    assert!(!leader.has_label("n", GPU));
}

#[tokio::test]
async fn an_eviction_past_the_limit_waits_for_an_approval() {
    let leader = leader_with_two_gpu_nodes().await;
    for name in ["a", "b"] {
        leader.send_report(name, report(&[]));
        update(&leader, name).await;
    }
    assert!(!leader.has_label("a", GPU) && leader.has_label("b", GPU));

    let keys = [(ItemKind::Label, GPU.into())];
    assert_eq!(leader.controller.brake.approve(&keys).await.unwrap(), 1);
    update(&leader, "b").await;
    assert!(!leader.has_label("b", GPU));
}

#[tokio::test]
async fn an_eviction_is_written_only_after_its_count_is_stored() {
    let leader = leader_with_two_gpu_nodes().await;
    leader.send_report("a", report(&[]));
    leader.server.lock().unavailable = Some(STATE_OBJECT);
    assert!(matches!(
        leader.update("a").await,
        UpdateResult::Error { .. }
    ));
    assert!(leader.has_label("a", GPU));

    leader.server.lock().unavailable = None;
    assert_eq!(update(&leader, "a").await, [STATE_OBJECT, "a"]);
    assert!(!leader.has_label("a", GPU));
}

#[tokio::test]
async fn the_startup_taint_stays_until_the_labels_are_written_and_then_goes() {
    let leader = leader_with_a_starting_node().await;
    assert_eq!(update(&leader, "n").await, NO_WRITES);

    leader.send_report("n", report(WITH_GPU));
    let first = decide(&leader, "n").patch.unwrap().changes;
    assert!(first.iter().map(|change| &change.key).eq([GPU]));
    assert_eq!(update(&leader, "n").await, ["n", "n"]);
    assert!(leader.store.cache.nodes.get("n").unwrap().taints.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_label_that_someone_keeps_undoing_is_repaired_only_after_a_backoff() {
    let leader = leader().await;
    leader.add_node("n", WITH_GPU).await;
    let undo = || leader.edit_node("n", &json!({"metadata": {"labels": {GPU: "false"}}}));
    for _ in 0..3 {
        undo();
        assert_eq!(update(&leader, "n").await, ["n"]);
    }
    undo();
    assert_eq!(update(&leader, "n").await, NO_WRITES);
    assert_eq!(leader.controller.jobs.queue.counts().queued, 0);

    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!(leader.controller.jobs.queue.counts().queued, 1);
    assert_eq!(update(&leader, "n").await, ["n"]);
}
