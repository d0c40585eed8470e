use proptest::{collection::btree_map, prelude::*, test_runner::RngSeed};
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::nfd::Taint,
    features::Attributes,
    rules::{
        desired::Desired,
        filter::{ItemKind, Policy},
        holds::{Hold, HoldReason, HoldScope},
        provenance::Provenance,
    },
};

const LABELS: &str = "nfd.node.kubernetes.io/feature-labels";
const GPU: &str = "feature.node.kubernetes.io/gpu";

pub fn view(node: &Value) -> NodeView {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let pairs = |value: &Value| {
        SharedMap::from(crate::features::Attributes::deserialize(value).unwrap_or_default())
    };
    NodeView {
        version: text(&node["metadata"]["resourceVersion"]),
        labels: pairs(&node["metadata"]["labels"]),
        annotations: pairs(&node["metadata"]["annotations"]),
        taints: Vec::deserialize(&node["spec"]["taints"]).unwrap_or_default(),
        capacity: pairs(&node["status"]["capacity"]),
        ..NodeView::default()
    }
}

fn pairs(pairs: &[(&str, &str)]) -> Attributes {
    pairs
        .iter()
        .map(|&(key, value)| (key.into(), value.into()))
        .collect()
}

fn wanting(labels: &[(&str, &str)]) -> Target {
    let desired = Desired {
        labels: pairs(labels),
        ..Desired::default()
    };
    Target {
        desired,
        report_source: ReportSource::Worker,
        ..Target::default()
    }
}

/// Applies patches as the API server does until none is needed, and returns their endpoints.
pub fn converge(node: &mut Value, target: &Target) -> Vec<Endpoint> {
    let mut endpoints = Vec::new();
    while let Some(Patch {
        endpoint, mut body, ..
    }) = diff(&view(node), target, &Tracking::new(None))
    {
        assert!(
            !endpoints.contains(&endpoint),
            "a second patch to one endpoint: {body}"
        );
        let dropped = if endpoint == Endpoint::Node {
            "status"
        } else {
            "spec"
        };
        body.as_object_mut().unwrap().remove(dropped);
        json_patch::merge(node, &body);
        endpoints.push(endpoint);
    }
    endpoints
}

#[test]
fn a_change_and_its_record_are_one_patch_tied_to_the_version() {
    let node = json!({"metadata": {
        "resourceVersion": "7",
        "labels": {"feature.node.kubernetes.io/old": "1", "theirs": "1"},
        "annotations": {LABELS: "old", "nfd.node.kubernetes.io/worker.version": "v0.9"},
    }});
    let target = wanting(&[(GPU, "true"), ("a.io/x~y", ""), ("bare", "1")]);
    let expected = json!({"metadata": {
        "resourceVersion": "7",
        "labels": {"feature.node.kubernetes.io/old": null, GPU: "true", "a.io/x~y": "", "bare": "1"},
        "annotations": {LABELS: "/bare,a.io/x~y,gpu", "nfd.node.kubernetes.io/worker.version": null},
    }});
    assert_eq!(
        diff(&view(&node), &target, &Tracking::new(None))
            .unwrap()
            .body,
        expected
    );
}

#[test]
fn a_label_that_someone_else_set_to_the_same_value_stays_theirs() {
    let mut node = json!({"metadata": {"labels": {GPU: "true"}}});
    assert_eq!(converge(&mut node, &wanting(&[(GPU, "true")])), []);
    assert_eq!(converge(&mut node, &wanting(&[])), []);
}

#[test]
fn a_label_edited_out_of_the_record_is_tracked_again_but_never_removed() {
    let tracking = Tracking::new(None);
    let before =
        view(&json!({"metadata": {"labels": {GPU: "true"}, "annotations": {LABELS: "gpu"}}}));
    let mut after = view(&json!({"metadata": {"labels": {GPU: "true"}}}));
    after.disowned = tracking.disowned(&before, &after);
    let patch = diff(&after, &wanting(&[(GPU, "true")]), &tracking).unwrap();
    assert_eq!(
        patch.body["metadata"]["annotations"],
        json!({LABELS: "gpu"})
    );
    assert_eq!(diff(&after, &wanting(&[]), &tracking), None);
}

#[test]
fn a_key_is_listed_once_however_it_is_spelled() {
    let list = format!("gpu, {GPU},/{GPU},/gpu,,a.io/gpu,feature.node.kubernetes.io.x/gpu");
    let node = view(&json!({"metadata": {"annotations": {LABELS: list}}}));
    let listed = Tracking::new(None).listed(&node, ItemKind::Label);
    let keys = ["a.io/gpu", "feature.node.kubernetes.io.x/gpu", GPU, "gpu"];
    assert_eq!(Vec::from_iter(listed.keys()), keys);
    assert_eq!(listed.len(), keys.len());
    assert!(keys.iter().all(|key| listed.contains(key)));
    assert!(!listed.contains("/gpu"));
}

#[test]
fn what_is_held_keeps_its_value() {
    let mut node =
        json!({"metadata": {"labels": {GPU: "from-rule"}, "annotations": {LABELS: "gpu"}}});
    let mut target = wanting(&[(GPU, "from-worker")]);
    target.held.insert((ItemKind::Label, GPU.into()));
    assert_eq!(converge(&mut node, &target), []);
    target.held.clear();
    assert_eq!(converge(&mut node, &target), [Endpoint::Node]);
}

#[test]
fn nfds_record_of_a_taint_that_two_rules_set_is_read_and_left_alone() {
    let mut node = json!({
        "metadata": {"annotations": {"nfd.node.kubernetes.io/taints": "a.io/t=1:NoSchedule,a.io/t=2:NoSchedule"}},
        "spec": {"taints": [{"key": "a.io/t", "value": "2", "effect": "NoSchedule"}]},
    });
    let mut target = wanting(&[]);
    target.desired.taints = view(&node).taints;
    assert_eq!(converge(&mut node, &target), []);
    assert_eq!(converge(&mut node, &wanting(&[])), [Endpoint::Node]);
    assert_eq!(
        (view(&node).taints, view(&node).annotations),
        (Vec::new(), super::SharedMap::default())
    );
}

#[test]
fn the_node_itself_tells_a_restarted_master_which_workers_it_has_had() {
    let mut node = json!({"metadata": {}});
    let mut history = |report_source, labels: &[_]| {
        let writes = converge(
            &mut node,
            &Target {
                report_source,
                ..wanting(labels)
            },
        )
        .len();
        let WorkerHistory {
            had_worker,
            taken_over,
        } = Tracking::new(None).history(&view(&node));
        (writes, had_worker, taken_over)
    };
    assert_eq!(history(ReportSource::NoWorker, &[]), (0, false, false));
    assert_eq!(
        history(ReportSource::NoWorker, &[(GPU, "1")]),
        (1, false, false)
    );
    assert_eq!(
        history(ReportSource::NfdWorker, &[(GPU, "1")]),
        (1, true, false)
    );
    assert_eq!(
        history(ReportSource::WorkerReplacingNfd, &[(GPU, "1")]),
        (1, true, true)
    );
    // NFD's object is gone. The marker does no harm, so it waits for another change.
    assert_eq!(
        history(ReportSource::Worker, &[(GPU, "1")]),
        (0, true, true)
    );
    assert_eq!(
        history(ReportSource::Worker, &[(GPU, "2")]),
        (1, true, false)
    );
    assert_eq!(history(ReportSource::NoWorker, &[]), (1, false, false));
    assert_eq!(view(&node).annotations, Attributes::new().into());
}

/// Few keys and values, so that they collide. Both values are valid for every kind.
fn items() -> impl Strategy<Value = Attributes> {
    let key = prop::sample::select(&[GPU, "feature.node.kubernetes.io/b", "a.io/b", "a.io/c"][..]);
    btree_map(key.prop_map(String::from), "1|2", 0..4)
}

fn taints(items: Attributes) -> Vec<Taint> {
    let taint = |(key, value)| Taint {
        key,
        value,
        effect: "NoExecute".into(),
        time_added: None,
    };
    items.into_iter().map(taint).collect()
}

fn targets() -> impl Strategy<Value = Target> {
    let report_source = prop::sample::select(
        &[
            ReportSource::NoWorker,
            ReportSource::Worker,
            ReportSource::WorkerReplacingNfd,
        ][..],
    );
    (
        [items(), items(), items(), items()],
        prop::bool::weighted(0.2),
        report_source,
    )
        .prop_map(
            |([labels, annotations, resources, tainted], holds_removals, report_source)| {
                let desired = Desired {
                    labels,
                    annotations,
                    resources: resources
                        .into_iter()
                        .map(|(key, amount)| (key, amount.parse().unwrap()))
                        .collect(),
                    taints: taints(tainted),
                    holds: Vec::from_iter(holds_removals.then(|| Hold {
                        scope: HoldScope::Removals,
                        reason: HoldReason::UnknownObjects("rules cannot be listed".into()),
                    })),
                    ..Desired::default()
                };
                Target {
                    desired,
                    report_source,
                    ..Target::default()
                }
            },
        )
}

fn wanted(desired: &Desired, kind: ItemKind, key: &str) -> Option<String> {
    match kind {
        ItemKind::Label => desired.labels.get(key).cloned(),
        ItemKind::Annotation => desired.annotations.get(key).cloned(),
        ItemKind::Resource => desired.resources.get(key).map(ToString::to_string),
        ItemKind::Taint => desired
            .taints
            .iter()
            .find(|taint| key.starts_with(&taint.key))
            .map(|taint| taint.value.clone()),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    /// The model: a key is ours from when we write it, and only what is ours goes.
    #[test]
    fn patches_reach_the_target_and_remove_only_what_we_wrote(
        foreign in [items(), items(), items(), items()],
        targets in prop::collection::vec(targets(), 1..5),
        keeps_foreign: bool,
    ) {
        let [labels, annotations, capacity, tainted] = foreign;
        let mut node = json!({
            "metadata": {"labels": labels, "annotations": annotations},
            "spec": {"taints": taints(tainted)},
            "status": {"capacity": capacity},
        });
        let mut ours = std::collections::BTreeSet::new();
        for target in targets {
            let (before, tracking) = (view(&node), Tracking::new(None));
            let constraints = WriteConstraints { policy: &Policy::default(), overwrite: !keeps_foreign, past_provenance: &Provenance::default() };
            let comparison = Comparison::new(&before, target.desired.clone(), target.report_source, &tracking, constraints);
            converge(&mut node, &comparison.target);
            let after = view(&node);
            for kind in ItemKind::ALL {
                for name in [GPU, "feature.node.kubernetes.io/b", "a.io/b", "a.io/c"] {
                    let key = if kind == ItemKind::Taint { format!("{name}:NoExecute") } else { name.into() };
                    let (had, entry) = (before.value(kind, &key).map(String::from), (kind, key.clone()));
                    let expected = match wanted(&target.desired, kind, &key) {
                        Some(_) if keeps_foreign && had.is_some() && !ours.contains(&entry) => had.clone(),
                        None if !ours.contains(&entry) || !target.desired.holds.is_empty() => had.clone(),
                        wanted => wanted,
                    };
                    prop_assert_eq!(after.value(kind, &key), expected.as_deref(), "{:?}", entry);
                    if expected.is_none() {
                        ours.remove(&entry);
                    } else if expected != had {
                        ours.insert(entry.clone());
                    }
                    prop_assert_eq!(Tracking::new(None).listed(&after, kind).contains(&key), ours.contains(&entry));
                }
            }
        }
    }
}

#[test]
fn a_prune_leaves_what_no_master_could_have_written() {
    let (quarantine, role) = (
        "node-restriction.kubernetes.io/bad",
        "node-role.kubernetes.io/gpu",
    );
    let unschedulable =
        json!([{"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}]);
    let mut node = json!({
        "metadata": {
            "labels": {quarantine: "1", role: "1", GPU: "1"},
            "annotations": {
                LABELS: format!("{quarantine},{role},gpu"),
                "nfd.node.kubernetes.io/taints": "node.kubernetes.io/unschedulable:NoSchedule",
            },
        },
        "spec": {"taints": unschedulable},
    });
    for _ in 0..2 {
        let patch = prune(&view(&node), &Tracking::new(None)).unwrap();
        json_patch::merge(&mut node, &patch.body);
    }
    assert_eq!(prune(&view(&node), &Tracking::new(None)), None);
    let left =
        json!({"metadata": {"labels": {quarantine: "1"}}, "spec": {"taints": unschedulable}});
    assert_eq!(view(&node), view(&left));
}
