//! The config's switches, and custom rules.

use super::*;
use crate::{
    features::SOURCE_NAMES,
    files::config::{self, load},
    worker::config::mistakes::{self, source_sets},
};

/// A list of one rule, which gives `label` if `term` matches.
fn rule(label: &str, term: &str) -> String {
    format!("[{{name: r, labels: {{{label}}}, matchFeatures: [{term}]}}]")
}

fn after(earlier: &str) -> String {
    format!("{{feature: rule.matched, matchExpressions: [{earlier}]}}")
}

fn load_file(path: PathBuf) -> config::Loaded<WorkerConfig> {
    let required = true;
    load(&config::ConfigSource { path, required }).unwrap()
}

#[test]
fn the_example_config_is_the_default() {
    let loaded = load_file(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/worker.yaml"));
    assert_eq!(loaded.warnings, [""; 0]);
    assert_eq!(loaded.value, WorkerConfig::default());
}

#[test]
fn a_misspelt_or_misplaced_key_is_pointed_out_and_nfds_own_give_no_warning() {
    let machine = FakeMachine::bare();
    let text = "core:\n  sleepIntervall: 1s\n  klog: {v: 3}\n  ownerRefs: []\n  noOwnerRefs: true\n\
                sources:\n  configOpts: [HZ]\n";
    machine.write("worker.yaml", text);
    let warnings = load_file(machine.path("worker.yaml")).warnings;
    let [misspelt, misplaced] = warnings.as_slice() else {
        panic!("{warnings:?}")
    };
    assert!(misspelt.contains("core.sleepIntervall"), "{misspelt}");
    assert_eq!(misspelt.matches("sleepInterval").count(), 2, "{misspelt}");
    assert!(
        misplaced.contains("sources.kernel.configOpts"),
        "{misplaced}"
    );
}

#[test]
fn a_list_with_no_value_is_empty_as_in_nfd() {
    let text = "core: {featureSources: , labelSources: }
sources:
  cpu: {cpuid: {attributeBlacklist: }}
  fake: {flagFeatures: , instanceFeatures: }
  kernel: {configOpts: }
  pci: {deviceClassWhitelist: , deviceLabelFields: }
  usb: {deviceClassWhitelist: , deviceLabelFields: }";
    let empty = text.replace(": ,", ": [],").replace(": }", ": []}");
    let blank = config::parse::<WorkerConfig>("f", text.as_bytes());
    let blank = blank.unwrap().unwrap();
    assert_eq!(blank.value, config(&empty));
    assert_eq!(blank.warnings.len(), 10, "{:?}", blank.warnings);
}

#[test]
fn unquoted_scalars_in_rules_give_the_labels_that_nfd_gives() {
    let rules = "[
  {labels: {a: yes, b: 1.10, c: 0x10, d: 'yes', on: x}, vars: {v: 010, w: 'true'}},
  {labels: {var: hit}, matchFeatures: [{feature: rule.matched, matchExpressions: {v: '8', w: y}}]},
  {labels: {quoted: hit}, matchFeatures: [{feature: rule.matched, matchExpressions: {w: 'yes'}}]},
  {labels: {other: hit}, matchFeatures: [
    {feature: pci.device, matchExpressions: {class: {op: NotIn, value: 0302}}}]},
 ]";
    let core = "core: {labelWhiteList: '^[a-z]+$', labelSources: [custom]}";
    let expected = "a=true b=1.1 c=16 d=yes other=hit true=x var=hit";
    let machine = FakeMachine::server();
    let report = machine.scan(&format!("{core}\nsources:\n custom: {rules}"));
    assert_eq!(line(&report.labels), expected);
    machine.write("custom.d/r", rules);
    let report = machine.scan(core);
    assert_eq!(line(&report.labels), expected);
    assert!(warns(&report, "r:2: [0].labels.b: 1.10 is taken as 1.1"));
}

#[test]
fn an_unquoted_class_gives_the_labels_that_were_meant_and_keeps_those_of_nfd() {
    let machine = FakeMachine::bare();
    machine.plug("sys/bus/pci/devices/a", "0x010800", "0x8086");
    machine.plug("sys/bus/pci/devices/b", "0x120000", "0x1da3");
    let found = |class: &str| {
        let yaml = format!("sources: {{pci: {{deviceClassWhitelist: [{class}]}}}}");
        labels(&machine.scan(&yaml), "pci-")
    };
    let [meant, by_nfd] = ["pci-0108_8086.present=true", "pci-1200_1da3.present=true"];
    assert_eq!(found("01"), [meant, by_nfd]);
    assert_eq!(found("'01'"), [meant]);
}

#[test]
fn a_stray_key_inside_an_expression_is_only_a_warning_as_nfd_lets_it_pass() {
    let machine = FakeMachine::server();
    let term = "{feature: pci.device, matchExpressions: {vendor: {op: Exists, note: any}}}";
    machine.write("custom.d/r", rule("kept: x", term));
    let report = machine.scan("");
    assert!(has(&report, "kept") && warns(&report, "vendor.note: unknown key"));
}

#[test]
fn the_interval_is_at_least_a_second_or_never() {
    let interval = |text| {
        config(&format!("core: {{sleepInterval: {text}}}"))
            .core
            .interval()
    };
    assert_eq!(interval("10ms"), Some(Duration::from_secs(1)));
    assert_eq!(interval("2m"), Some(Duration::from_mins(2)));
    assert_eq!([interval("0"), interval("-1s")], [None; 2]);
}

#[test]
fn source_lists_apply_in_order() {
    let machine = FakeMachine::server();
    for (core, has_set, has_label) in [
        ("featureSources: [-pci, all]", true, true),
        ("featureSources: [all, -pci]", false, false),
        ("labelSources: []", true, false),
        ("labelSources: [usb], sources: [pci]", true, true),
    ] {
        let report = machine.scan(&format!("core: {{{core}}}"));
        assert_eq!(
            report.features.get("pci.device").is_some(),
            has_set,
            "{core}"
        );
        assert_eq!(has(&report, GPU_LABEL), has_label, "{core}");
        assert_eq!(report.warnings, [""; 0]);
    }
    let report = machine.scan("core: {labelSources: [all, -gpu]}");
    assert!(warns(&report, "core.labelSources: \"-gpu\" is ignored"));
}

#[test]
fn the_allow_list_matches_the_name_after_the_slash() {
    let report = FakeMachine::server().scan("core: {labelWhiteList: '^(pci|rack)|kubernetes'}");
    assert_eq!(
        labels(&report, ""),
        [&format!("{GPU_LABEL}=true"), "rack=r1"]
    );
}

#[test]
fn unpublished_sets_still_give_labels() {
    let yaml = "core: {noPublishFeatures: [kernel.*, pci.device, pci]}";
    let report = FakeMachine::server().scan(yaml);
    assert_eq!(
        [
            set(&report, "kernel.loadedmodule"),
            set(&report, "pci.device")
        ],
        ["absent"; 2]
    );
    assert!(has(&report, "rdma.available") && has(&report, GPU_LABEL));
    assert_eq!(
        report.warnings,
        ["core.noPublishFeatures: \"pci\" names no set"]
    );
}

#[test]
fn rules_run_built_in_then_config_then_files_and_lose_to_features_d() {
    let machine = FakeMachine::server();
    machine.write("custom.d/a/x", rule("two: b", &after("one")));
    machine.write(
        "custom.d/a.yaml",
        rule("three: c, rack: rule", &after("two")),
    );
    machine.write("custom.d/a/too/deep", rule("deep: d", ""));
    machine.write("custom.d/.hidden", rule("hidden: h", ""));
    let first = format!("one: a, {FEATURE_NAMESPACE}/memory-numa: rule");
    let yaml = format!(
        "sources: {{custom: {}}}",
        rule(&first, &after("rdma.available"))
    );
    let report = machine.scan(&yaml);
    let found = ["three", "rack", "memory-numa", "deep", "hidden"].map(|name| label(&report, name));
    assert_eq!(found, [Some("c"), Some("r1"), Some("rule"), None, None]);
    assert_eq!(report.warnings, [""; 0]);
}

#[test]
fn rules_from_a_config_map_can_refer_to_later_files_as_in_nfd() {
    let machine = FakeMachine::bare();
    machine.write("custom.d/..1/a", rule("early: x", &after("late")));
    machine.write("custom.d/..1/b", rule("late: x", ""));
    machine.link("custom.d/..data", "..1");
    machine.link("custom.d/a", "..data/a");
    machine.link("custom.d/b", "..data/b");
    assert!(has(&machine.scan(""), "early"));
}

#[test]
fn a_rule_that_reads_an_unknown_set_is_skipped() {
    let machine = FakeMachine::server();
    let term = "{feature: kernel.loadedmodule, matchExpressions: {nvidia: {op: DoesNotExist}}}";
    machine.write("custom.d/r", rule("no-driver: x", term));
    assert!(has(&machine.scan(""), "no-driver"));
    machine.make_unreadable("proc/modules");
    assert!(!has(&machine.scan(""), "no-driver"));
}

#[test]
fn a_bad_rule_file_is_skipped_and_an_unreadable_one_stops_removals() {
    let machine = FakeMachine::server();
    machine.write("custom.d/good", rule("good: x, 'not valid': x", ""));
    machine.write(
        "custom.d/typo",
        "- name: r\n  labels: {typo: x}\n  matchFeature: []\n",
    );
    let report = machine.scan("");
    assert!(has(&report, "good") && !has(&report, "typo") && !has(&report, "not valid"));
    assert!(warns(&report, "custom.d/typo:3") && warns(&report, "not valid"));
    assert_eq!(report.features.unknown().count(), 0);
    machine.make_unreadable("custom.d/typo");
    let report = machine.scan("");
    assert!(has(&report, "good") && set(&report, "custom.rules") == "unknown");
}

#[tokio::test]
async fn a_rule_file_that_is_cut_off_inside_a_line_keeps_what_it_gave() {
    let machine = FakeMachine::server();
    machine.write("custom.d/r", "- labels:\n    mine: long\n");
    machine.run_once("").await;
    machine.write("custom.d/r", "- labels:\n    mine: lo");
    let report = machine.run_once("").await;
    assert!(label(&report, "mine") == Some("long") && warns(&report, "cut off"));
    machine.write("custom.d/r", "- labels:\n    mine: lo\n");
    assert_eq!(label(&*machine.run_once("").await, "mine"), Some("lo"));
}

#[test]
fn only_values_that_can_never_work_are_mistakes() {
    let mistakes = |yaml: &str| mistakes::in_config(&config(yaml));
    let custom = |label, set| {
        let rules = rule(label, &format!("{{feature: {set}}}"));
        mistakes(&format!("sources: {{custom: {rules}}}"))
    };
    for set in ["PCI.device", "rule.matched", "nvidia.gpu", "local.label"] {
        assert_eq!(custom("a: '@kernel.version.full'", set), [""; 0]);
    }
    assert_eq!(custom("a: b c", "pci.devices").len(), 2);
    let sound = "core: {labelSources: [all, -local, fake]}
sources: {pci: {deviceClassWhitelist: [0300, '0B40', '']}}";
    assert_eq!(mistakes(sound), [""; 0]);
    assert_eq!(mistakes(&sound.replace("0300", "0x03")).len(), 1);
}

#[tokio::test]
async fn a_rule_file_in_a_new_subfolder_is_followed_and_outlives_a_bad_edit() {
    let machine = FakeMachine::server();
    let mut worker = machine.start("core: {sleepInterval: 0}");
    worker.until(|_| true).await;
    for value in ["a", "b"] {
        machine.write("custom.d/team/r", rule(&format!("mine: {value}"), ""));
        worker
            .until(|report| label(report, "mine") == Some(value))
            .await;
    }
    machine.write("custom.d/team/r", "- name: [");
    let warned = |report: &Report| warns(report, "keeps what it last gave");
    worker
        .always_until(|report| has(report, "mine"), warned)
        .await;
    drop(worker);

    let mut worker = machine.start("core: {sleepInterval: 0}");
    assert_eq!(label(&*worker.until(|_| true).await, "mine"), Some("b"));
    machine.remove("custom.d/team");
    worker.until(|report| !has(report, "mine")).await;
}

#[test]
fn the_config_and_the_master_know_the_name_of_every_source_and_set() {
    use std::collections::BTreeSet;

    let sources = SOURCES.iter().map(|source| source.name);
    let sources = sources.chain([RuleFile::SOURCE, FeatureFile::SOURCE]);
    assert_eq!(sources.collect::<BTreeSet<_>>(), SOURCE_NAMES.into());
    let sets = SOURCES.iter().flat_map(|source| source.sets);
    let sets = sets
        .map(|set| set.name)
        .chain(["local.feature", "local.label"]);
    assert_eq!(sets.collect::<BTreeSet<_>>(), source_sets());
}
