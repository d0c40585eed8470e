//! The targets that run the whole way to a Node: upload, admission, desired state and diff.

use std::sync::LazyLock;

use prost::Message;
use serde_json::{Value, json};

use super::{accepted, assert_printable, parts};
use crate::{
    api::{
        nfd::NodeFeatureRuleSpec,
        sets,
        v1::{self, set_reading::State},
    },
    features::{Attributes, FeatureSet, Packed, names},
    files::yaml,
    master::cache::{NodeObject, ReportRejection, SetPool, admit, message_of},
    rules::{
        RuleSet,
        desired::{self, Contribution, Desired},
        filter::Policy,
        node::{self, NodeView, Patch, ReportSource, Target, Tracking},
    },
};

/// The seed report and rules. A target replaces one of them with its input, and keeps the other.
const REPORT: &[u8] = include_bytes!("../../fuzz/seeds/report");
const RULES: &[u8] = include_bytes!("../../fuzz/seeds/rules");
/// The names given to the sets that follow a report's labels in the input.
const SETS: [&str; 4] = ["local.label", "kernel.version", "cpu.cpuid", "pci.device"];
/// The namespace of the Node's keys that are not nodemark's. It is too long for a fuzzer to guess.
const FOREIGN: &str = "3f9c1b7e5a2d48c6b0e4f8a1d7c3952e6b4a0f18d2c7e9b35a61c8f04d7e2b9.example";

static SEED_RULES: LazyLock<RuleSet> = LazyLock::new(|| compile(RULES).unwrap());
static SEED_DESIRED: LazyLock<Desired> = LazyLock::new(|| compute(REPORT, &SEED_RULES).unwrap());

/// Takes a `Report` as protobuf, followed by its sets.
pub fn report(input: &[u8]) -> bool {
    compute(input, &SEED_RULES).map(write_to_a_node).is_some()
}

/// Takes the spec of a NodeFeatureRule, as YAML.
pub fn rules(input: &[u8]) -> bool {
    let desired = compile(input).and_then(|rules| compute(REPORT, &rules));
    desired.map(write_to_a_node).is_some()
}

/// Takes the values of a Node's four tracking annotations, as if someone had edited them.
pub fn tracking(input: &[u8]) -> bool {
    let (mut node, target) = (foreign_node(), target(SEED_DESIRED.clone()));
    apply_target(&mut node, &target);
    let lists = [
        "feature-labels",
        "feature-annotations",
        "extended-resources",
        "taints",
    ];
    for (list, part) in lists.iter().zip(parts(input)) {
        node["metadata"]["annotations"][format!("nfd.node.kubernetes.io/{list}")] =
            String::from_utf8_lossy(part).into();
    }
    let mut pruned = node.clone();
    apply_target(&mut node, &target);
    let labels = view(&node).labels;
    let wanted = &target.desired.labels;
    assert!(wanted.iter().all(|(key, it)| labels.get(key) == Some(it)));
    prune(&mut pruned);
    let foreign = view(&foreign_node());
    let remaining = view(&pruned);
    assert!(
        foreign
            .labels
            .keys()
            .all(|it| remaining.labels.contains_key(it))
    );
    assert!(
        foreign
            .taints
            .iter()
            .all(|it| remaining.taints.contains(it))
    );
    remaining == foreign
}

fn compile(input: &[u8]) -> Option<RuleSet> {
    let documents = accepted(yaml::parse("file", input))?;
    let spec = accepted(documents.first()?.decode::<NodeFeatureRuleSpec>())?;
    let rules = RuleSet::compile("object", &spec.value.rules);
    rules.problems().for_each(|it| assert_printable(&it));
    Some(rules)
}

/// Encodes a set that is written as text. Its first line is `f` for flags, `a` for attributes, or
/// `i` for instances separated by `;`. Any other input is passed on as protobuf, which a fuzzer
/// rarely gets right.
fn encode(part: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(part);
    let pairs = |text: &str| -> Attributes {
        let pairs = text.lines().filter_map(|line| line.split_once('='));
        pairs.map(|(key, it)| (key.into(), it.into())).collect()
    };
    sets::encode(&match text.split_once('\n') {
        Some(("f", rest)) => FeatureSet::of_flags(rest.lines().map(Into::into).collect()),
        Some(("a", rest)) => FeatureSet::of_attributes(pairs(rest)),
        Some(("i", rest)) => FeatureSet::of_instances(rest.split(';').map(pairs).collect()),
        _ => return part.into(),
    })
}

/// Uploads and admits the report in `input`, and computes its desired state under `rules`.
fn compute(input: &[u8], rules: &RuleSet) -> Option<Desired> {
    let pool = SetPool::default();
    let mut parts = parts(input);
    let raw = parts.next()?;
    let upload: Vec<_> = parts.map(encode).collect();
    let _held = accepted(pool.insert(&upload))?;
    for encoded in &upload {
        let set = sets::decode(encoded).unwrap();
        let instances = set.instances.iter().flatten();
        let decoded = set.flag_names().count()
            + set.attributes.as_ref().map_or(0, Packed::len)
            + instances.map(|it| 1 + it.len()).sum::<usize>();
        let counted = sets::count_elements(encoded).unwrap();
        assert!(decoded <= counted, "the limit on elements can be passed");
    }

    let mut named = upload.iter().map(|set| v1::SetRef {
        digest: sets::digest(set).into(),
        size: 0,
    });
    let reading = |set| v1::SetReading {
        state: Some(State::Found(set)),
    };
    let mut report = v1::Report {
        labels: named.next(),
        sets: (SETS.map(String::from).into_iter().zip(named.map(reading))).collect(),
        ..v1::Report::default()
    };
    report.merge(raw).ok()?;
    let report = match admit(report, None, |digest| pool.get(digest)) {
        Ok(report) => report,
        Err(ReportRejection::Missing(_)) => return None,
        Err(ReportRejection::Refused(reason)) => return accepted(Err(reason)),
    };
    report.warnings.iter().for_each(assert_printable);
    assert_printable(&report.worker_version);

    let contribution = Contribution {
        origins: report.origins.as_deref(),
        holds: &report.holds,
        ..Contribution::new(&report.features, report.labels.attributes.as_ref())
    };
    let desired = desired::compute(
        &[contribution],
        [rules],
        &Policy::default(),
        desired::NOTHING_PRESENT,
    );
    (desired.holds.iter()).for_each(|hold| assert_printable(&hold.reason));
    desired.dropped.iter().for_each(assert_printable);
    desired.errors.iter().for_each(assert_printable);
    for (key, value) in &desired.labels {
        assert_eq!(names::check_key(key).and(names::check_value(value)), Ok(()));
        let reserved = ["kubernetes.io/", "node-role.kubernetes.io/"];
        assert!(!reserved.iter().any(|it| key.starts_with(it)), "{key}");
    }
    Some(desired)
}

fn target(desired: Desired) -> Target {
    Target {
        desired,
        report_source: ReportSource::Worker,
        ..Target::default()
    }
}

fn foreign_node() -> Value {
    let items = json!({format!("{FOREIGN}/key"): "1"});
    json!({
        "metadata": {"resourceVersion": "1", "labels": items, "annotations": items},
        "spec": {"taints": [{"key": format!("{FOREIGN}/key"), "effect": "NoSchedule"}]},
        "status": {"capacity": items},
    })
}

fn view(node: &Value) -> NodeView {
    NodeObject::from(message_of(node)).view()
}

/// Applies the patches from `next`, and asserts that there are at most `limit` of them.
fn converge(node: &mut Value, limit: usize, next: impl Fn(&NodeView) -> Option<Patch>) {
    for _ in 0..limit {
        if let Some(patch) = next(&view(node)) {
            json_patch::merge(node, &patch.body);
        }
    }
    assert_eq!(next(&view(node)), None, "it would be written without end");
}

fn apply_target(node: &mut Value, target: &Target) {
    converge(node, 2, |view| {
        node::diff(view, target, &Tracking::new(None))
    });
}

fn prune(node: &mut Value) {
    converge(node, 3, |view| node::prune(view, &Tracking::new(None)));
}

/// Checks that `desired` can be written over a Node's earlier state and pruned again, and that the
/// foreign keys survive both.
fn write_to_a_node(desired: Desired) {
    let (mut node, desired) = (foreign_node(), target(desired));
    apply_target(&mut node, &target(SEED_DESIRED.clone()));
    apply_target(&mut node, &desired);
    let labels = view(&node).labels;
    assert!((desired.desired.labels.keys()).all(|key| labels.contains_key(key)));
    prune(&mut node);
    assert_eq!(view(&node), view(&foreign_node()));
}
