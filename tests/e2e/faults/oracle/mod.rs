//! What each machine has in each generation, that is after each change, and what its Node must carry for that. It is
//! written out here, and shares no code with the product.

mod evictions;

use std::{collections::BTreeMap, fmt::Write};

use fastrand::Rng;

pub use self::evictions::{Change, Mistake, daemon_sets, is_in_pool, pool};
use crate::support::Object;

/// A Node, flattened: `label KEY`, `annotation KEY`, `taint KEY:EFFECT`, `capacity KEY`,
/// `allocatable KEY`, `condition TYPE` and [`BOOT_ID`], each with its value.
pub type Items = BTreeMap<String, String>;

/// Says which generation of its machine a Node shows.
pub const GENERATION: &str = "label feature.node.kubernetes.io/generation";
/// Says which edit of the rules it shows.
pub const ROLLOUT: &str = "label example.com/rollout";
pub const BOOT_ID: &str = "boot ID";
/// Only these sources give the same on every computer that runs the tests.
pub const WORKER_CONFIG: &str = "\
core: {featureSources: &all [kernel, local, pci, system, usb], labelSources: *all}
sources: {pci: {deviceLabelFields: [vendor]}}
";
/// All else is at its default, the brake included.
pub const MASTER_CONFIG: &str = "enableTaints: true\n";
/// The first node for which [`has_unknown_source`] holds. It is in the pool.
pub const UNKNOWN_SOURCE_NODE: usize = 3;

const FEATURE: &str = "feature.node.kubernetes.io/";
const TRACKING: &str = "annotation nfd.node.kubernetes.io/";
const OPTIONS: [&str; 3] = ["option-a", "option-b", "option-c"];

pub fn name(node: usize) -> String {
    format!("n{node}")
}

pub fn number(name: &str) -> Option<usize> {
    name.strip_prefix('n')?.parse().ok()
}

/// Whether the node's USB bus can never be read. That must keep nothing else from being removed.
pub fn has_unknown_source(node: usize) -> bool {
    node % 5 == UNKNOWN_SOURCE_NODE
}

/// The boot ID of the machine that takes a node's name at generation `first`.
pub fn boot_id(node: usize, first: u32) -> String {
    format!("{}-from-{first}", name(node))
}

/// The inverse of [`boot_id`]. Lower generations are those of earlier machines of that name.
pub fn first_generation(boot_id: &str) -> u32 {
    let (_, first) = boot_id.split_once("-from-").unwrap();
    first.parse().unwrap()
}

const RULES: &str = r#"
- name: rollout
  labels: {example.com/rollout: "ROLLOUT"}
- name: gpu
  labels: {example.com/gpu: nvidia}
  matchFeatures: [{feature: pci.device, matchExpressions: {vendor: {op: In, value: [10de]}}}]
- name: options
  labelsTemplate: "{{ range .local.label }}example.com/has-{{ .Name }}=yes\n{{ end }}"
  matchFeatures: [{feature: local.label, matchName: {op: InRegexp, value: ["^option-"]}}]
- name: disks
  extendedResources: {example.com/disks: "@local.label.disks"}
  matchFeatures: [{feature: local.label, matchExpressions: {disks: {op: Exists}}}]
- name: faulty
  taints: [{key: example.com/faulty, value: disk, effect: NoSchedule}]
  annotations: {example.com/advice: replace}
  matchFeatures: [{feature: local.label, matchExpressions: {faulty: {op: Exists}}}]
- name: dongle
  labels: {example.com/dongle: "true"}
  matchFeatures: [{feature: usb.device, matchExpressions: {vendor: {op: In, value: ["1a6e"]}}}]
"#;

/// The main rules.
pub fn rules(rollout: u32) -> Object {
    Object::rules("faults", &RULES.replace("ROLLOUT", &rollout.to_string()))
}

/// As [`rules`], with a bad regex in rule `gpu` and a bad template in rule `options`.
pub fn broken_rules(rollout: u32) -> Object {
    let rules = RULES
        .replace("op: In, value: [10de]", r#"op: InRegexp, value: ["*10de"]"#)
        .replace("{{ end }}", "");
    Object::rules("faults", &rules.replace("ROLLOUT", &rollout.to_string()))
}

/// The part of a machine that changes.
pub struct Machine {
    node: usize,
    generation: u32,
    options: Vec<&'static str>,
    disks: Option<u8>,
    faulty: bool,
}

impl Machine {
    pub fn at(seed: u64, node: usize, generation: u32) -> Self {
        let place = (node as u64) << 32 | u64::from(generation);
        let mut rng = Rng::with_seed(Rng::with_seed(seed).u64(..) ^ place);
        Self {
            node,
            generation,
            options: OPTIONS.into_iter().filter(|_| rng.bool()).collect(),
            disks: Some(rng.u8(..4)).filter(|&disks| disks > 0),
            faulty: rng.u8(..3) == 0,
        }
    }

    /// A machine with every optional feature.
    fn with_everything() -> Self {
        Self {
            node: 0,
            generation: 0,
            options: OPTIONS.into(),
            disks: Some(1),
            faulty: true,
        }
    }

    fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = vec![
            ("generation", self.generation.to_string()),
            ("serial", format!("sn-{}", self.node)),
        ];
        lines.extend(self.options.iter().map(|&option| (option, "on".into())));
        lines.extend(self.disks.map(|disks| ("disks", disks.to_string())));
        lines.extend(self.faulty.then(|| ("faulty", "true".into())));
        lines.extend(is_in_pool(self.node).then(|| ("pool", "a".into())));
        lines
    }

    pub fn feature_file(&self) -> String {
        let mut file = String::new();
        for (key, value) in self.lines() {
            writeln!(file, "{key}={value}").unwrap();
        }
        file
    }

    /// What nodemark must put on its Node, without the records of ownership.
    pub fn wanted(&self, rollout: u32) -> Items {
        let hardware = [
            ("kernel-version.full", "6.1.0-18-amd64"),
            ("kernel-version.major", "6"),
            ("kernel-version.minor", "1"),
            ("kernel-version.revision", "0"),
            ("pci-10de.present", "true"),
            ("system-os_release.ID", "debian"),
            ("system-os_release.VERSION_ID", "12"),
            ("system-os_release.VERSION_ID.major", "12"),
        ];
        let mut items = Items::new();
        let mut put = |key: &str, value: &str| items.insert(key.into(), value.into());
        for (key, value) in hardware {
            put(&format!("label {FEATURE}{key}"), value);
        }
        for (key, value) in self.lines() {
            put(&format!("label {FEATURE}{key}"), &value);
        }
        put(ROLLOUT, &rollout.to_string());
        put("label example.com/gpu", "nvidia");
        for option in &self.options {
            put(&format!("label example.com/has-{option}"), "yes");
        }
        if is_in_pool(self.node) {
            for (key, value) in evictions::POOL_ITEMS {
                put(key, value);
            }
        }
        if let Some(disks) = self.disks {
            put("capacity example.com/disks", &disks.to_string());
            put("allocatable example.com/disks", &disks.to_string());
        }
        if self.faulty {
            put("taint example.com/faulty:NoSchedule", "disk");
            put("annotation example.com/advice", "replace");
        }
        items
    }

    /// As [`Self::wanted`], with those records.
    pub fn settled(&self, rollout: u32) -> Items {
        let mut items = self.wanted(rollout);
        for (kind, record) in [
            ("label ", "feature-labels"),
            ("annotation ", "feature-annotations"),
            ("capacity ", "extended-resources"),
        ] {
            let keys = self.wanted(rollout).into_keys();
            let mut keys: Vec<_> = keys
                .filter_map(|key| Some(key.strip_prefix(kind)?.replace(FEATURE, "")))
                .collect();
            keys.sort();
            if !keys.is_empty() {
                items.insert(format!("{TRACKING}{record}"), keys.join(","));
            }
        }
        if self.faulty {
            let taint = "example.com/faulty=disk:NoSchedule";
            items.insert(format!("{TRACKING}taints"), taint.into());
        }
        items
    }
}

/// Whether nodemark may ever write `key`.
pub fn is_ours(key: &str) -> bool {
    is_a_feature(key) || key.starts_with(TRACKING) || key.starts_with("annotation nodemark.io/")
}

/// Whether a machine or a mistake may give `key`.
pub fn is_a_feature(key: &str) -> bool {
    static ALL: std::sync::LazyLock<Items> =
        std::sync::LazyLock::new(|| Machine::with_everything().wanted(0));
    let mut changes = Mistake::ALL.into_iter().flat_map(Mistake::changes);
    ALL.contains_key(key) || changes.any(|change| change.key == key)
}
