//! Tests of holds, through the whole path from a report and rules to a patched Node.

use std::collections::BTreeSet;

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use crate::{
    features::{Attributes, FeatureSet, Features, Origin, Packed, SetState, names, origins},
    rules::{
        OutputHistory, RuleSet,
        desired::{self, Contribution},
        filter::{ItemKind, Policy},
        node::{self, Comparison, NodeView, ReportSource, Tracking, WriteConstraints},
        provenance::Provenance,
    },
};

/// What a worker reports: labels by source, and sets.
#[derive(Clone, Debug, Default)]
struct FakeReport {
    labels: Vec<(String, String, String)>,
    features: Features,
}

impl FakeReport {
    fn label(mut self, source: &str, key: &str, value: &str) -> Self {
        (self.labels).push((source.into(), key.into(), value.into()));
        self
    }

    fn set(mut self, name: &str, elements: &[(&str, &str)]) -> Self {
        let elements = elements.iter().map(|&(k, v)| (k.into(), v.into()));
        (self.features).insert(name, FeatureSet::of_attributes(elements.collect()));
        self
    }

    fn unknown(mut self, set: &str) -> Self {
        self.features.insert(set, SetState::Unknown("why".into()));
        self
    }
}

/// A Node, and what a master remembers of it.
#[derive(Clone)]
struct FakeCluster {
    node: Value,
    seen: Provenance,
    /// The name of the one NodeFeatureRule.
    object: &'static str,
    history: OutputHistory,
    policy: Policy,
}

impl Default for FakeCluster {
    fn default() -> Self {
        Self {
            node: json!({"metadata": {}}),
            seen: Provenance::default(),
            object: "object",
            history: OutputHistory::new(),
            policy: Policy::default(),
        }
    }
}

impl FakeCluster {
    fn view(&self) -> NodeView {
        node::tests::view(&self.node)
    }

    /// Brings the Node up to date, and returns its items as `key=value`, less the default namespace.
    fn update(&mut self, report: &FakeReport, rules: &str) -> BTreeSet<String> {
        let rules = RuleSet::compile(
            self.object,
            &serde_saphyr::from_str::<Vec<_>>(rules).unwrap(),
        );
        self.update_with(report, rules)
    }

    fn update_with(&mut self, report: &FakeReport, rules: RuleSet) -> BTreeSet<String> {
        let rules = rules.with_history(&self.history);
        self.history = rules.history();
        let origin = |(source, key, value): &(String, String, String)| Origin {
            source: source.clone(),
            key: key.clone(),
            value: Some(value.clone()),
            rejection: None,
        };
        let pair = |(_, key, value): &(_, String, String)| (key.clone(), value.clone());
        let labels: Attributes = report.labels.iter().map(pair).collect();
        let origins = origins::pack(
            &report.labels.iter().map(origin).collect::<Vec<_>>(),
            &labels,
        );
        let (labels, view) = (Packed::from(labels), self.view());
        let contribution = Contribution {
            origins: origins.as_ref(),
            ..Contribution::new(&report.features, Some(&labels))
        };
        let present = |kind, key: &str| view.value(kind, key);
        let desired = desired::compute(&[contribution], [&rules], &self.policy, &present);
        let limits = WriteConstraints {
            policy: &self.policy,
            overwrite: true,
            past_provenance: &self.seen,
        };
        let tracking = Tracking::new(None);
        let comparison = Comparison::new(&view, desired, ReportSource::Worker, &tracking, limits);
        self.seen = comparison.updated_provenance(&self.seen);
        node::tests::converge(&mut self.node, &comparison.target);

        let view = self.view();
        let items = ItemKind::ALL
            .into_iter()
            .flat_map(|kind| tracking.owned(&view, kind));
        let bare = |key: String| key.replace(&names::qualify(""), "");
        items
            .map(|(key, it)| format!("{}={it}", bare(key)))
            .collect()
    }

    #[track_caller]
    fn expect(&mut self, report: &FakeReport, rules: &str, items: &str) {
        let found = Vec::from_iter(self.update(report, rules));
        assert_eq!(found.join(" "), items, "{rules}");
    }

    /// Simulates a restart. A new master has no provenance, but reads the rules' history from its
    /// stored state.
    fn restarted(mut self) -> Self {
        self.seen = Provenance::default();
        self
    }
}

const TRUE: &str = "matchFeatures: [feature: v.card]";

fn card() -> FakeReport {
    FakeReport::default().set("v.card", &[("model", "hopper")])
}

#[test]
fn a_rule_that_is_edited_into_an_error_keeps_what_it_gave_until_it_is_fixed() {
    let test =
        |it| format!("matchFeatures: [{{feature: v.card, matchExpressions: {{model: {it}}}}}]");
    let bad_regex = test("{op: InRegexp, value: ['*hopper']}");
    let valid = format!("{{name: r, labels: {{a: x}}, labelsTemplate: 't-{{{{ 1 }}}}=x', {TRUE}}}");
    for broken in [
        format!("{{name: r, labels: {{a: x}}, labelsTemplate: 't-{{{{ 1 }}}}=x', {bad_regex}}}"),
        format!("{{name: r, labels: {{b: x}}, {bad_regex}}}"),
        format!("{{name: renamed, labels: {{b: x}}, {}}}", test("{op: Inn}")),
        format!("{{name: r, labelsTemplate: '{{{{', {TRUE}}}"),
        format!("{{name: r, labelsTemplate: 'b={{{{ fail \"no\" }}}}', {TRUE}}}"),
        format!("{{name: r, labels: {{a: 'not valid'}}, {TRUE}}}"),
        format!("{{name: r, labels: {{'not valid': x}}, {TRUE}}}"),
        format!("{{name: r, labels: {{a: '@v.card'}}, {TRUE}}}"),
        format!("{{name: r, labels: {{kubernetes.io/a: x, t-1: x}}, {TRUE}}}"),
    ] {
        let mut running = FakeCluster::default();
        let other = |value| format!("{{name: other, labels: {{other: {value}}}}}");
        running.expect(
            &card(),
            &format!("[{valid}, {}]", other("x")),
            "a=x other=x t-1=x",
        );
        for mut cluster in [running.clone().restarted(), running] {
            let rules = format!("[{broken}, {}]", other("z"));
            cluster.expect(&card(), &rules, "a=x other=z t-1=x");
            cluster.expect(&card(), &format!("[{broken}]"), "a=x t-1=x");
            cluster.expect(&card(), "[]", "");
        }
    }
}

#[test]
fn a_key_in_a_reserved_namespace_holds_no_key_of_another_name() {
    let mut cluster = FakeCluster::default();
    cluster.expect(&card(), "[{name: r, labels: {a: x, b: x}}]", "a=x b=x");
    cluster.expect(&card(), "[{name: r, labels: {kubernetes.io/a: x}}]", "a=x");
}

#[test]
fn a_skipped_rule_keeps_what_it_printed_when_it_is_renamed_or_moved() {
    let rule = |name| format!("[{{name: {name}, labelsTemplate: 't-{{{{ 1 }}}}=x', {TRUE}}}]");
    let unknown = FakeReport::default().unknown("v.card");
    let mut renamed = FakeCluster::default();
    renamed.expect(&card(), &rule("r"), "t-1=x");
    let mut moved = FakeCluster {
        object: "other",
        history: OutputHistory::new(),
        ..renamed.clone()
    };
    for (cluster, name) in [(&mut renamed, "new"), (&mut moved, "r")] {
        cluster.expect(&unknown, &rule(name), "t-1=x");
        cluster.expect(&unknown, &rule(name), "t-1=x");
        cluster.expect(&unknown, "[]", "");
    }
}

#[test]
fn a_template_that_does_not_compile_holds_any_label_only_if_no_earlier_version_is_known() {
    let rules = |template| format!("[{{name: r, labelsTemplate: '{template}', {TRUE}}}]");
    let (valid, broken) = (rules("t-{{ 1 }}=x"), rules("t-{{ 1 =x"));
    let report = |value| card().label("cpu", "changes", value);
    let mut cluster = FakeCluster::default();
    let before = report("1").label("cpu", "goes", "x");
    cluster.expect(&before, &valid, "changes=1 goes=x t-1=x");

    let mut with_history = cluster.restarted();
    let mut without_history = with_history.clone();
    without_history.history.clear();
    with_history.expect(&report("2"), &broken, "changes=2 t-1=x");
    without_history.expect(&report("2"), &broken, "changes=1 goes=x t-1=x");
}

#[test]
fn a_missing_object_holds_the_values_of_its_stored_keys_or_without_any_of_all() {
    let report = |value| (card().label("cpu", "changes", value)).label("cpu", "overridden", value);
    let mut cluster = FakeCluster::default();
    let rules = "[{name: r, labels: {overridden: x}}]";
    cluster.expect(&report("1"), rules, "changes=1 overridden=x");

    let with_history = cluster.restarted();
    let mut without_history = with_history.clone();
    without_history.history.clear();
    for (mut cluster, changes) in [(with_history, "changes=2"), (without_history, "changes=1")] {
        let items = cluster.update_with(&report("2"), RuleSet::missing("object", "why".into()));
        assert_eq!(Vec::from_iter(items), [changes, "overridden=x"]);
    }
}

#[test]
fn a_valid_rule_that_meets_data_it_cannot_use_gives_nothing() {
    let rules = "
- {name: number, labels: {a: x}, matchFeatures: [{feature: v.card, matchExpressions: {n: {op: Gt, value: ['1']}}}]}
- {name: absent, labels: {b: '@v.card.b'}}
- {name: invalid, labels: {c: '@v.card.c'}}";
    let mut cluster = FakeCluster::default();
    let card = |elements| FakeReport::default().set("v.card", elements);
    cluster.expect(
        &card(&[("n", "2"), ("b", "x"), ("c", "x")]),
        rules,
        "a=x b=x c=x",
    );
    cluster.expect(&card(&[("n", "two"), ("c", "not valid")]), rules, "");
}

#[test]
fn a_value_stays_only_if_the_unknown_input_would_have_won() {
    let skipped = "{name: skipped, labels: {a: from-skipped}, matchFeatures: [feature: v.card]}";
    let other = |value| format!("{{name: other, labels: {{a: {value}}}}}");
    let unknown = FakeReport::default().unknown("v.card");
    let mut cluster = FakeCluster::default();
    cluster.expect(
        &card(),
        &format!("[{}, {skipped}]", other("x")),
        "a=from-skipped",
    );
    cluster.expect(
        &unknown,
        &format!("[{}, {skipped}]", other("x")),
        "a=from-skipped",
    );
    cluster.expect(&unknown, &format!("[{skipped}, {}]", other("x")), "a=x");
}

#[test]
fn an_unknown_source_holds_its_prefix_but_neither_its_own_new_values_nor_a_rules_keys() {
    let kernel = |it| FakeReport::default().label("source kernel", "kernel-version.full", it);
    let rule = "[{name: r, labels: {kernel-mine: x}, taints: [{key: v.io/t, effect: NoSchedule}]}]";
    let before = kernel("1")
        .label("source kernel", "kernel-config.X", "y")
        .label("source usb", "usb-a", "y");
    let mut cluster = FakeCluster::default();
    assert_eq!(cluster.update(&before, rule).len(), 5);
    let unknown = kernel("2").unknown("kernel.config");
    cluster.expect(&unknown, "[]", "kernel-config.X=y kernel-version.full=2");
    cluster.expect(&kernel("2"), "[]", "kernel-version.full=2");
}

#[test]
fn an_unknown_features_d_holds_what_it_gave_and_what_nothing_accounts_for() {
    let usb = |value| FakeReport::default().label("source usb", "usb-a", value);
    let before = usb("1")
        .label("features.d/x", "usb-a", "file")
        .label("features.d/x", "both", "x");
    let rule = "[{name: r, labels: {both: x, rule: x}, annotations: {note: x}}]";
    let unknown = usb("1").unknown("local.label");
    let mut running = FakeCluster::default();
    running.expect(&before, rule, "both=x note=x rule=x usb-a=file");
    running
        .clone()
        .restarted()
        .expect(&unknown, "[]", "both=x rule=x usb-a=1");
    running.expect(&unknown, rule, "both=x note=x rule=x usb-a=file");
    running.expect(&unknown, "[]", "both=x usb-a=file");
    running.expect(&usb("1"), "[]", "usb-a=1");
}

#[test]
fn what_nfd_or_gfd_gave_is_no_evidence_against_our_own_sources() {
    let mut cluster = FakeCluster::default();
    let before = (FakeReport::default().label("NFD", "pci-10de.present", "true"))
        .label("features.d/gfd", "nvidia.com/gpu.count", "8")
        .label("features.d/site", "nvidia.com/rack", "7");
    cluster.update(&before, "[]");
    let ours = FakeReport::default()
        .unknown("pci.device")
        .unknown("nvidia.gpu");
    cluster.expect(&ours, "[]", "nvidia.com/gpu.count=8 pci-10de.present=true");
    cluster.expect(&FakeReport::default().unknown("nvidia.host"), "[]", "");
}

#[test]
fn a_key_that_the_filters_refuse_goes_only_if_it_is_known_to_be_ours() {
    let rule = "[{name: r, labels: {v.io/a: x}, taints: [{key: v.io/t, effect: NoSchedule}]}]";
    let mut running = FakeCluster::default();
    running.expect(&card(), rule, "v.io/a=x v.io/t:NoSchedule=");
    running.policy.denied_label_namespaces.push("v.io".into());
    running.policy.disabled.push(ItemKind::Taint);
    running.clone().expect(&card(), "[]", "");
    running.clone().restarted().expect(&card(), rule, "");
    (running.restarted()).expect(&card(), "[]", "v.io/a=x v.io/t:NoSchedule=");

    // The node lists the label itself, and has its worker ask for it too.
    let key = "node-restriction.kubernetes.io/quarantine";
    let mut forged = FakeCluster::default();
    let list = json!({"nfd.node.kubernetes.io/feature-labels": key});
    forged.node["metadata"] = json!({"labels": {key: "x"}, "annotations": list});
    for _ in 0..2 {
        forged.expect(
            &card().label("features.d/x", key, "x"),
            "[]",
            &format!("{key}=x"),
        );
    }
}

#[test]
fn an_input_that_is_too_large_loses_only_what_it_would_add() {
    let note = |n| {
        format!(
            "{{name: r{n}, annotations: {{v.io/n{n}: {}}}}}",
            "x".repeat(900)
        )
    };
    let rules = |count| format!("[{}]", (0..count).map(note).collect::<Vec<_>>().join(", "));
    let report = (0..100).fold(card(), |it, n| {
        it.label("source cpu", &format!("cpu-{n}"), "x")
    });
    let mut cluster = FakeCluster::default();
    let before = cluster.update(&report, &rules(10));
    assert_eq!(before.len(), 110);
    assert_eq!(cluster.update(&report, &rules(270)), before);
    assert_eq!(cluster.update(&report, &rules(200)).len(), 300);

    let long = |n| format!("{}a/x{n}", "a.".repeat(126));
    let flood = (0..300).fold(report.clone(), |it, n| {
        it.label("features.d/big", &long(n), "x")
    });
    let flood = flood.label("features.d/small", "small", "x");
    assert_eq!(cluster.update(&flood, &rules(200)).len(), 301);
    assert_eq!(cluster.update(&flood, "[]").len(), 401);
}

/// Each gives the label `NAME-on` and has the set `NAME.set`. `local` stands for `features.d`.
const SOURCES: [&str; 4] = ["cpu", "pci", "usb", "local"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum RuleEdit {
    Kept,
    Deleted,
    Broken,
}

#[derive(Clone, Debug)]
struct RandomRule {
    /// A source, or past those an earlier rule's label.
    reads: usize,
    is_negated: bool,
    is_templated: bool,
    /// Several rules may give the same label and taint.
    shared: usize,
    edit: RuleEdit,
}

#[derive(Clone, Debug)]
struct Scenario {
    /// For each source: whether it has its feature before, and after, and whether it is unknown.
    sources: [(bool, bool, bool); 4],
    rules: Vec<RandomRule>,
}

impl Scenario {
    fn report(&self, is_after: bool, with_unknown: bool) -> FakeReport {
        let mut report = FakeReport::default();
        for (name, (before, after, is_unknown)) in SOURCES.into_iter().zip(self.sources) {
            let has = if is_after && !is_unknown {
                after
            } else {
                before
            };
            let (set, source) = match name {
                "local" => ("local.set".to_owned(), "features.d/x".to_owned()),
                _ => (format!("{name}.set"), format!("source {name}")),
            };
            report = match has {
                _ if is_unknown && with_unknown => report.unknown(&set),
                true => {
                    (report.set(&set, &[("on", "x")])).label(&source, &format!("{name}-on"), "x")
                }
                false => report.set(&set, &[]),
            };
        }
        report
    }

    /// The earlier rule that the one at `index` reads, if it reads no source.
    fn dependency(&self, index: usize) -> Option<usize> {
        self.rules[index]
            .reads
            .checked_sub(SOURCES.len())?
            .checked_rem(index)
    }

    fn rules(&self, is_after: bool, with_unknown: bool) -> String {
        let write = |(index, rule): (usize, &RandomRule)| {
            let (feature, element) = match self.dependency(index) {
                Some(earlier) => ("rule.matched".into(), format!("own{earlier}")),
                None => (
                    format!("{}.set", SOURCES[rule.reads % SOURCES.len()]),
                    "on".into(),
                ),
            };
            let op = match rule.edit {
                RuleEdit::Deleted if is_after => return None,
                RuleEdit::Broken if with_unknown => "Misspelt",
                _ if rule.is_negated => "DoesNotExist",
                _ => "Exists",
            };
            let shared = rule.shared;
            Some(json!({
                "name": format!("r{index}"),
                "labels": {format!("own{index}"): "x", format!("shared{shared}"): format!("r{index}")},
                "labelsTemplate": if rule.is_templated { format!("t{index}-{{{{ 7 }}}}=x") } else { String::new() },
                "taints": [{"key": format!("v.io/t{shared}"), "effect": "NoSchedule"}],
                "matchFeatures": [{"feature": feature, "matchExpressions": {element: {"op": op}}}],
            }))
        };
        let first = json!({"name": "brings rule.matched into being"});
        let rules = self.rules.iter().enumerate().filter_map(write);
        [first]
            .into_iter()
            .chain(rules)
            .collect::<Value>()
            .to_string()
    }

    fn is_undecided(&self, index: usize) -> bool {
        let rule = &self.rules[index];
        let reads_unknown = match self.dependency(index) {
            Some(earlier) => self.is_undecided(earlier),
            None => self.sources[rule.reads % SOURCES.len()].2,
        };
        rule.edit != RuleEdit::Deleted && (rule.edit == RuleEdit::Broken || reads_unknown)
    }

    /// With no memory of who gave what, `features.d` could have given any label.
    fn could_unknown_give(&self, key: &str, remembers: bool) -> bool {
        let by_source = SOURCES
            .into_iter()
            .zip(self.sources)
            .any(|(name, (.., is_unknown))| {
                is_unknown
                    && (key.starts_with(name)
                        || (name == "local" && !remembers && !key.contains(':')))
            });
        let by_rule = |(index, rule): (usize, &RandomRule)| {
            let (shared, own) = (rule.shared, [format!("own{index}"), format!("t{index}-7")]);
            let keys = [
                format!("shared{shared}"),
                format!("v.io/t{shared}:NoSchedule"),
            ];
            self.is_undecided(index) && own.iter().chain(&keys).any(|it| it == key)
        };
        by_source || self.rules.iter().enumerate().any(by_rule)
    }
}

fn scenarios() -> impl Strategy<Value = Scenario> {
    let edit = prop::sample::select(
        &[
            RuleEdit::Kept,
            RuleEdit::Kept,
            RuleEdit::Deleted,
            RuleEdit::Broken,
        ][..],
    );
    let rule = (0..8_usize, any::<(bool, bool)>(), 0..3_usize, edit).prop_map(
        |(reads, (is_negated, is_templated), shared, edit)| RandomRule {
            reads,
            is_negated,
            is_templated,
            shared,
            edit,
        },
    );
    let source = || (any::<bool>(), any::<bool>(), prop::bool::weighted(0.3));
    (
        [source(), source(), source(), source()],
        prop::collection::vec(rule, 0..6),
    )
        .prop_map(|(sources, rules)| Scenario { sources, rules })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), failure_persistence: None, cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn unknown_inputs_hold_all_that_they_could_have_given_and_nothing_else(scenario in scenarios(), remembers: bool) {
        let mut cluster = FakeCluster::default();
        let before = cluster.update(&scenario.report(false, false), &scenario.rules(false, false));
        if !remembers {
            cluster = cluster.restarted();
        }
        let full = cluster.clone().update(&scenario.report(true, false), &scenario.rules(true, false));
        let (report, rules) = (scenario.report(true, true), scenario.rules(true, true));
        let partial = cluster.update(&report, &rules);
        prop_assert_eq!(&cluster.update(&report, &rules), &partial, "a second update changes nothing");

        let key = |item: &String| item.split('=').next().unwrap_or_default().to_owned();
        let has = |items: &BTreeSet<String>, item| items.iter().any(|it| key(it) == key(item));
        for item in &before {
            if full.contains(item) {
                prop_assert!(partial.contains(item), "{} was right, and is not in {:?}", item, partial);
            } else if has(&full, item) {
                prop_assert!(has(&partial, item), "{} went, and should only have changed", item);
            } else if !scenario.could_unknown_give(&key(item), remembers) {
                prop_assert!(!has(&partial, item), "{} stayed for no reason", item);
            }
        }
    }
}
