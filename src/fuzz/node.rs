//! The targets that go all the way to a Node: upload, admit, desire, diff.

use std::sync::LazyLock;

use prost::Message;
use serde_json::{Value, json};

use super::{accepted, assert_showable, parts};
use crate::{
    api::{
        nfd::NodeFeatureRuleSpec,
        sets,
        v1::{self, set_reading::State},
    },
    features::{Attributes, FeatureSet, Packed, names},
    files::yaml,
    master::cache::{NodeObject, ReportRejection, SetPool, admit},
    rules::{
        RuleSet,
        desired::{self, Contribution, Desired},
        filter::Policy,
        node::{self, NodeView, Patch, ReportSource, Target, Tracking},
    },
};

/// Each target varies one of these, and takes the others as they are.
const REPORT: &[u8] = include_bytes!("../../fuzz/seeds/report");
const RULES: &[u8] = include_bytes!("../../fuzz/seeds/rules");
/// The names of a report's sets, after its labels.
const SETS: [&str; 4] = ["local.label", "kernel.version", "cpu.cpuid", "pci.device"];
/// What the Node's foreign items are under. It is too long for a fuzzer to hit upon.
const FOREIGN: &str = "3f9c1b7e5a2d48c6b0e4f8a1d7c3952e6b4a0f18d2c7e9b35a61c8f04d7e2b9.example";

static USUAL_RULES: LazyLock<RuleSet> = LazyLock::new(|| compile(RULES).unwrap());
static USUAL_DESIRE: LazyLock<Desired> = LazyLock::new(|| compute(REPORT, &USUAL_RULES).unwrap());

/// The `Report` as protobuf, and its sets.
pub fn report(input: &[u8]) -> bool {
    compute(input, &USUAL_RULES).map(write_to_a_node).is_some()
}

pub fn rules(input: &[u8]) -> bool {
    let desired = compile(input).and_then(|rules| compute(REPORT, &rules));
    desired.map(write_to_a_node).is_some()
}

/// A Node's four tracking annotations, as someone has edited them.
pub fn tracking(input: &[u8]) -> bool {
    let (mut node, target) = (foreign_node(), target(USUAL_DESIRE.clone()));
    settle(&mut node, &target);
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
    settle(&mut node, &target);
    let labels = view(&node).labels;
    let wanted = &target.desired.labels;
    assert!(wanted.iter().all(|(key, it)| labels.get(key) == Some(it)));
    prune(&mut pruned);
    let foreign = view(&foreign_node());
    let left = view(&pruned);
    assert!(foreign.labels.keys().all(|it| left.labels.contains_key(it)));
    assert!(foreign.taints.iter().all(|it| left.taints.contains(it)));
    left == foreign
}

fn compile(input: &[u8]) -> Option<RuleSet> {
    let documents = accepted(yaml::parse("file", input))?;
    let spec = accepted(documents.first()?.decode::<NodeFeatureRuleSpec>())?;
    let rules = RuleSet::compile("object", &spec.value.rules);
    rules.problems().for_each(|it| assert_showable(&it));
    Some(rules)
}

/// A set as text, by its first letter: flags, attributes, or instances with `;` between them.
/// Anything else is taken for protobuf, of which little that a fuzzer makes is valid.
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

fn compute(input: &[u8], rules: &RuleSet) -> Option<Desired> {
    let pool = SetPool::default();
    let mut parts = parts(input);
    let raw = parts.next()?;
    let upload: Vec<_> = parts.map(encode).collect();
    let _held = accepted(pool.insert(&upload))?;
    for encoded in &upload {
        let set = sets::decode(encoded).unwrap();
        let instances = set.instances.iter().flatten();
        let made = set.flags.iter().flatten().count()
            + set.attributes.as_ref().map_or(0, Packed::len)
            + instances.map(|it| 1 + it.len()).sum::<usize>();
        let counted = sets::count_elements(encoded).unwrap();
        assert!(made <= counted, "the limit on elements can be passed");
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
    report.warnings.iter().for_each(assert_showable);
    assert_showable(&report.worker_version);

    let said = Contribution {
        origins: report.origins.as_deref(),
        holds: &report.holds,
        ..Contribution::new(&report.features, report.labels.attributes.as_ref())
    };
    let desired = desired::compute(
        &[said],
        [rules],
        &Policy::default(),
        desired::NOTHING_PRESENT,
    );
    (desired.holds.iter()).for_each(|hold| assert_showable(&hold.reason));
    desired.dropped.iter().for_each(assert_showable);
    desired.errors.iter().for_each(assert_showable);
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
    let object: NodeObject = serde_json::from_value(node.clone()).unwrap();
    object.into_view()
}

/// Applies patches until there is none, which must be after at most `limit`.
fn converge(node: &mut Value, limit: usize, next: impl Fn(&NodeView) -> Option<Patch>) {
    for _ in 0..limit {
        if let Some(patch) = next(&view(node)) {
            json_patch::merge(node, &patch.body);
        }
    }
    assert_eq!(next(&view(node)), None, "it would be written without end");
}

fn settle(node: &mut Value, target: &Target) {
    converge(node, 2, |view| {
        node::diff(view, target, &Tracking::new(None))
    });
}

fn prune(node: &mut Value) {
    converge(node, 3, |view| node::prune(view, &Tracking::new(None)));
}

/// Whatever is written over what a Node had can be taken off again, and leaves what is foreign.
fn write_to_a_node(desired: Desired) {
    let (mut node, desired) = (foreign_node(), target(desired));
    settle(&mut node, &target(USUAL_DESIRE.clone()));
    settle(&mut node, &desired);
    let labels = view(&node).labels;
    assert!((desired.desired.labels.keys()).all(|key| labels.contains_key(key)));
    prune(&mut node);
    assert_eq!(view(&node), view(&foreign_node()));
}
