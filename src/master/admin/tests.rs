use std::sync::Arc;

use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};
use tokio_util::sync::CancellationToken;
use tonic::Code;

use super::{inspector::Inspector, nodes::NodeQueries, outages::Outages, status::StatusBuilder};
use crate::{
    api::v1,
    features::SetState,
    files::config::LiveConfig,
    master::{
        config::Overrides,
        controllers::fixture::{GPU, TestLeader, avx_rule, report, report_with_cpu_flag},
        guards::{cordons::Cordons, lost_objects::LostObjects, pool_size::PoolSize},
        jobs::Job,
        state::StoredRecords,
    },
    queue::Priority,
    rules::filter::ItemKind,
};

const WITH_GPU: &[(&str, &str)] = &[(GPU, "true")];

async fn leader() -> TestLeader {
    TestLeader::new(Overrides::default()).await
}

/// A leader whose nodes `a` and `b` have the label [`GPU`] from the NodeFeatureRule `avx`, and run a
/// DaemonSet that needs it.
async fn leader_with_rule() -> TestLeader {
    let leader = leader().await;
    leader.add_gpu_daemon_set();
    leader.apply_rule("avx", &avx_rule("Exists"));
    for name in ["a", "b"] {
        leader.edit_node(name, &json!({}));
        leader.send_report(name, report_with_cpu_flag("AVX"));
        leader.update(name).await;
    }
    leader.take_writes();
    leader
}

/// Makes the rule of [`leader_with_rule`] stop matching. Node `a` loses the label, and `b` is held.
async fn trip_the_brake(leader: &TestLeader) {
    leader.apply_rule("avx", &avx_rule("DoesNotExist"));
    for name in ["a", "b"] {
        leader.update(name).await;
    }
}

async fn approve(leader: &TestLeader) {
    let keys = [(ItemKind::Label, GPU.into())];
    leader.controller.brake.approve(&keys).await.unwrap();
}

fn queries(leader: &TestLeader) -> Arc<NodeQueries> {
    let controller = &leader.controller;
    Arc::new(NodeQueries {
        store: leader.store.clone(),
        jobs: controller.jobs.clone(),
        brake: controller.brake.clone(),
        memories: controller.memories.clone(),
        outages: Arc::new(Outages::new(leader.store.clone(), "worker".into())),
    })
}

fn status(leader: &TestLeader) -> v1::Status {
    let (cache, state, stored) = (&leader.store.cache, &leader.state, StoredRecords::of(&[]));
    let config = LiveConfig {
        value: Arc::default(),
        warnings: Vec::new(),
        error: None,
        last_good: None,
    };
    let status_builder = StatusBuilder {
        store: leader.store.clone(),
        nodes: queries(leader),
        jobs: leader.controller.jobs.clone(),
        pause: leader.pause.clone(),
        pool_size: Arc::new(PoolSize::new(
            leader.pool.clone(),
            cache.clone(),
            state.clone(),
        )),
        brake: leader.controller.brake.clone(),
        lost_objects: Arc::new(LostObjects::new(cache.clone(), state.clone(), &stored)),
        cordons: Arc::new(Cordons::new(state.clone(), &stored)),
        config: watch::channel(config).1,
        max_qps: 1,
        shutdown: CancellationToken::new(),
        began: Instant::now(),
        lacking_hardware: Arc::default(),
    };
    status_builder.status()
}

/// The nodes that `request` lists, each as `NAME STATE`.
fn list(leader: &TestLeader, request: &v1::ListNodesRequest) -> Vec<String> {
    let nodes = queries(leader).list(request).unwrap().nodes.into_iter();
    nodes
        .map(|it| format!("{} {}", it.name, it.state))
        .collect()
}

async fn plan(leader: &TestLeader, request: v1::PlanRequest) -> v1::PlanResponse {
    Inspector::new(queries(leader)).plan(request).await.unwrap()
}

/// A request to plan the NodeFeatureRule `avx`, with `rule` as its only rule.
fn applying(rule: &Value) -> v1::PlanRequest {
    let spec = json!({"rules": [rule]}).to_string();
    v1::PlanRequest {
        master_config: None,
        apply: vec![v1::RuleObject {
            name: "avx".into(),
            spec,
        }],
        delete: Vec::new(),
    }
}

fn deleting(name: &str) -> v1::PlanRequest {
    v1::PlanRequest {
        master_config: None,
        apply: Vec::new(),
        delete: vec![name.into()],
    }
}

/// Each change of `plan`, as `ACTION KEY on NODES`.
fn changes(plan: &v1::PlanResponse) -> Vec<String> {
    let describe = |it: &v1::PlannedChange| {
        format!(
            "{} {} on {}",
            it.action,
            it.key,
            it.nodes.as_ref().unwrap().list()
        )
    };
    plan.changes.iter().map(describe).collect()
}

/// What `explain` says of the label [`GPU`] on `node`.
async fn explain(leader: &TestLeader, node: &str) -> v1::ExplainedItem {
    let request = v1::ExplainRequest {
        node: node.into(),
        key: GPU.into(),
    };
    let response = Inspector::new(queries(leader)).explain(request).await;
    response.unwrap().items.remove(0)
}

fn mentions(lines: &[String], text: &str) -> bool {
    lines.iter().any(|line| line.contains(text))
}

#[tokio::test]
async fn status_counts_a_node_as_silent_until_its_worker_reports() {
    let leader = leader().await;
    leader.add_node("a", WITH_GPU).await;
    leader.add_silent_node("b");
    let counts = |it: v1::Status| (it.nodes, it.connected, it.silent);
    assert_eq!(counts(status(&leader)), (2, 1, 1));

    leader.send_report("b", report(WITH_GPU));
    assert_eq!(counts(status(&leader)), (2, 2, 0));
}

#[tokio::test]
async fn status_shows_what_the_brake_holds_until_it_is_approved() {
    let leader = leader_with_rule().await;
    trip_the_brake(&leader).await;
    let held = status(&leader);
    assert_eq!((held.held_changes, held.holds[0].key.as_str()), (1, GPU));
    assert_eq!(held.holds[0].daemon_sets, ["default/driver"]);
    assert!(mentions(
        &held.warnings,
        "nodemark admin approve example.com/gpu"
    ));

    approve(&leader).await;
    let approved = status(&leader);
    assert_eq!((approved.held_changes, approved.holds.len()), (0, 0));
    assert!(mentions(
        &approved.warnings,
        "the brake is off for example.com/gpu"
    ));
}

#[tokio::test]
async fn status_warns_of_a_broken_rule_until_it_is_fixed() {
    let leader = leader_with_rule().await;
    leader.apply_rule("avx", &avx_rule("NoSuchOperator"));
    let broken = status(&leader);
    assert_eq!(broken.broken_rules, 1);
    assert!(mentions(&broken.warnings, "NoSuchOperator"));

    leader.apply_rule("avx", &avx_rule("Exists"));
    let fixed = status(&leader);
    assert_eq!((fixed.broken_rules, fixed.warnings), (0, Vec::new()));
}

#[tokio::test]
async fn nodes_shows_the_first_state_that_applies_and_filters_by_any() {
    let leader = leader_with_rule().await;
    trip_the_brake(&leader).await;
    leader.add_silent_node("c");
    leader.send_report("d", report(&[]));
    (leader.controller.jobs).add(Job::Node("c".into()), Priority::Low);
    assert_eq!(
        list(&leader, &v1::ListNodesRequest::default()),
        ["a current", "b held", "c silent", "d unregistered"]
    );

    let queued = v1::ListNodesRequest {
        states: vec!["queued".into()],
        ..Default::default()
    };
    assert_eq!(list(&leader, &queued), ["c silent"]);
    let labelled = v1::ListNodesRequest {
        selector: GPU.into(),
        ..Default::default()
    };
    assert_eq!(list(&leader, &labelled), ["b held", "c silent"]);
}

#[tokio::test]
async fn the_pages_of_nodes_list_each_node_once() {
    let leader = leader_with_rule().await;
    let page = |after: &str| {
        let request = v1::ListNodesRequest {
            after: after.into(),
            limit: 1,
            ..Default::default()
        };
        (
            list(&leader, &request),
            queries(&leader).list(&request).unwrap().next,
        )
    };
    assert_eq!(page(""), (vec!["a current".into()], "a".into()));
    assert_eq!(page("a"), (vec!["b current".into()], String::new()));
}

#[tokio::test]
async fn a_misspelt_node_or_state_is_refused_with_a_hint() {
    let leader = leader().await;
    leader.add_node("worker-1", &[]).await;
    let queries = queries(&leader);
    assert!(queries.must_exist("worker-1").is_ok());
    let error = queries.must_exist("wroker-1").unwrap_err();
    assert!(error.code() == Code::NotFound && error.message().contains("worker-1"));

    let request = v1::ListNodesRequest {
        states: vec!["silnet".into()],
        ..Default::default()
    };
    let error = queries.list(&request).unwrap_err();
    assert!(error.code() == Code::InvalidArgument && error.message().contains("silent"));
}

#[tokio::test]
async fn node_shows_only_our_labels_and_says_why_a_set_is_unknown() {
    let leader = leader().await;
    leader.add_node("n", WITH_GPU).await;
    leader.edit_node(
        "n",
        &json!({"metadata": {"labels": {"example.com/rack": "7"}}}),
    );
    let mut unknown = report(WITH_GPU);
    (unknown.features).insert("cpu.cpuid", SetState::Unknown("timed out".into()));
    leader.send_report("n", unknown);
    let detail = queries(&leader).detail("n");
    assert!(detail.labels.keys().eq([GPU]));
    assert_eq!(detail.unknown["cpu.cpuid"], "timed out");

    leader.send_report("n", report_with_cpu_flag("AVX"));
    let detail = queries(&leader).detail("n");
    assert!(detail.unknown.is_empty() && detail.features.contains_key("cpu.cpuid"));
}

#[tokio::test]
async fn node_suggests_forget_only_while_the_node_is_silent() {
    let leader = leader().await;
    leader.add_silent_node("n");
    let warnings = || queries(&leader).detail("n").warnings;
    assert!(mentions(&warnings(), "nodemark admin forget n"));

    leader.send_report("n", report(WITH_GPU));
    assert!(warnings().is_empty());
}

#[tokio::test]
async fn a_plan_shows_evictions_and_the_brake_without_writing_or_counting() {
    let leader = leader_with_rule().await;
    assert!(
        plan(&leader, v1::PlanRequest::default())
            .await
            .changes
            .is_empty()
    );

    let planned = plan(&leader, deleting("avx")).await;
    assert_eq!(changes(&planned), ["remove example.com/gpu on a, b"]);
    assert_eq!(
        planned.daemon_sets[0].lost.as_ref().unwrap().names,
        ["a", "b"]
    );
    assert!(mentions(&planned.warnings, "on 1 of these 2 nodes"));
    assert!(leader.take_writes().is_empty());
    assert_eq!(status(&leader).held_changes, 0);

    trip_the_brake(&leader).await;
    assert_eq!(status(&leader).held_changes, 1);
}

#[tokio::test]
async fn a_plan_removes_nothing_for_a_broken_rule_or_on_a_silent_node() {
    let leader = leader_with_rule().await;
    leader.add_silent_node("c");
    let broken = plan(&leader, applying(&avx_rule("NoSuchOperator"))).await;
    assert!(broken.changes.is_empty());
    assert_eq!(broken.errors[0].rule, "avx");

    let unmatched = plan(&leader, applying(&avx_rule("DoesNotExist"))).await;
    assert_eq!(changes(&unmatched), ["remove example.com/gpu on a, b"]);
    assert_eq!(unmatched.silent.unwrap().names, ["c"]);
}

#[tokio::test]
async fn a_plan_to_delete_a_rule_that_does_not_exist_is_refused() {
    let inspector = Inspector::new(queries(&leader_with_rule().await));
    let error = inspector.plan(deleting("avz")).await.unwrap_err();
    assert_eq!(error.code(), Code::NotFound);
}

#[tokio::test]
async fn explain_names_the_rule_behind_a_label_and_follows_it_until_it_is_gone() {
    let leader = leader_with_rule().await;
    let item = explain(&leader, "b").await;
    assert_eq!(item.state, "set");
    assert!(item.source.contains("avx"), "{item:?}");

    trip_the_brake(&leader).await;
    assert_eq!(explain(&leader, "b").await.state, "held");
    approve(&leader).await;
    assert_eq!(explain(&leader, "b").await.state, "pending");
    leader.update("b").await;
    assert_eq!(explain(&leader, "b").await.state, "absent");
}

#[tokio::test]
async fn explain_shows_a_silent_nodes_label_as_kept_until_its_worker_reports() {
    let leader = leader().await;
    leader.add_silent_node("n");
    assert_eq!(explain(&leader, "n").await.state, "kept");

    leader.send_report("n", report(&[]));
    assert_eq!(explain(&leader, "n").await.state, "pending");
}

#[tokio::test]
async fn explain_does_not_use_up_the_brakes_limit() {
    let leader = leader_with_rule().await;
    leader.apply_rule("avx", &avx_rule("DoesNotExist"));
    assert_eq!(explain(&leader, "a").await.state, "pending");
    assert_eq!(explain(&leader, "b").await.state, "pending");

    leader.update("a").await;
    assert_eq!(explain(&leader, "b").await.state, "held");
}

#[tokio::test]
async fn a_long_history_keeps_its_newest_changes_and_counts_the_others() {
    let leader = leader().await;
    let keys: Vec<_> = (0..700).map(|it| format!("a.io/k{it}")).collect();
    let labels: Vec<_> = keys.iter().map(|key| (key.as_str(), "x")).collect();
    for name in ["d", "b", "a", "c"] {
        leader.add_node(name, &labels).await;
    }
    let history = super::history::history(&queries(&leader), &v1::HistoryRequest::default());
    let history = history.unwrap();
    let of = |node| history.changes.iter().filter(|it| it.node == node).count();
    assert_eq!((of("a"), of("c"), history.omitted), (300, 700, 1800));
}
