//! The targets that read text.

use std::{
    fs,
    path::{Path, PathBuf},
};

use data_encoding::BASE64URL_NOPAD;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{accepted, assert_printable, parts};
use crate::{
    api::{
        nfd::{NodeFeature, NodeFeatureGroup},
        sets,
    },
    devices::{faults::file::FaultFile, kernel_log::KernelLog, nvidia},
    features::{Attributes, SetState, names},
    files::{config, yaml},
    gocompat::{
        duration::GoDuration,
        pattern::Pattern,
        template::{Data, Template},
    },
    master::{
        config::{MasterConfig, NodeSelector, Overrides, Settings},
        server::auth::token::{JwkSet, Jwt, SignatureCheck},
    },
    rules::quantity::Quantity,
    worker::{
        config::WorkerConfig,
        discovery::{self, Host},
        topology,
    },
};

/// Returns the input as text, without the final newline that a seed file has.
fn text(input: &[u8]) -> String {
    String::from_utf8_lossy(input.strip_suffix(b"\n").unwrap_or(input)).into_owned()
}

pub fn duration(input: &[u8]) -> bool {
    let Some(duration) = accepted(text(input).parse::<GoDuration>()) else {
        return false;
    };
    if let Some(positive) = duration.positive() {
        let in_nanoseconds = format!("{}ns", positive.as_nanos());
        assert_eq!(in_nanoseconds.parse().ok(), Some(duration));
    }
    true
}

pub fn quantity(input: &[u8]) -> bool {
    let Some(quantity) = accepted(text(input).parse::<Quantity>()) else {
        return false;
    };
    let padded = format!("0{}", quantity.to_string().trim_start_matches(['+', '-']));
    assert_eq!(padded.parse(), Ok(quantity));
    true
}

/// Takes a pattern, followed by texts to search.
pub fn pattern(input: &[u8]) -> bool {
    let mut parts = parts(input).map(text);
    let pattern = accepted(parts.next().unwrap_or_default().parse::<Pattern>());
    pattern.is_some_and(|pattern| parts.any(|text| pattern.is_match(&text)))
}

pub fn selector(input: &[u8]) -> bool {
    let labels = Attributes::from([("zone".into(), "a".into())]).into();
    accepted(text(input).parse::<NodeSelector>()).is_some_and(|it| it.matches(&labels))
}

pub fn kubelet_config(input: &[u8]) -> bool {
    accepted(topology::policy::parse("file", input)).is_some()
}

pub fn template(input: &[u8]) -> bool {
    let Some(template) = accepted(Template::compile(&text(input))) else {
        return false;
    };
    let item = |pairs: [(&str, &str); 2]| pairs.map(|(k, v)| (k.into(), v.into())).into();
    let items: Vec<Attributes> = vec![
        item([("vendor", "10de"), ("class", "0302")]),
        item([("Name", "größe"), ("Value", "-12")]),
    ];
    let data = Data::from([("pci".into(), [("device".into(), items)].into())]);
    let render = || accepted(template.render(&data).text);
    let output = render();
    assert_eq!(output, render(), "a label would flap");
    output.is_some()
}

pub fn yaml(input: &[u8]) -> bool {
    let documents = accepted(yaml::parse("file", input)).unwrap_or_default();
    let mut any = false;
    for object in yaml::objects(documents) {
        accepted(object.decode::<serde_json::Value>());
        accepted(object.decode::<NodeFeatureGroup>());
        if let Some(decoded) = accepted(object.decode::<NodeFeature>()) {
            decoded.unknown_keys.iter().for_each(assert_printable);
            decoded.ambiguous_scalars.iter().for_each(assert_printable);
            any = true;
        }
    }
    any
}

fn config<T: DeserializeOwned + JsonSchema>(input: &[u8]) -> Option<T> {
    let loaded = accepted(config::parse::<T>("file", input))??;
    loaded.warnings.iter().for_each(assert_printable);
    Some(loaded.value)
}

pub fn master_config(input: &[u8]) -> bool {
    let settings = |file: MasterConfig| Settings::new(&file, &Overrides::default());
    config(input).map(settings).is_some()
}

pub fn worker_config(input: &[u8]) -> bool {
    config::<WorkerConfig>(input).is_some()
}

pub fn nvidia_config(input: &[u8]) -> bool {
    config::<nvidia::config::NvidiaConfig>(input).is_some()
}

/// Takes the cluster's keys, followed by a token's header, claims and signature.
pub fn token(input: &[u8]) -> bool {
    Jwt::parse(&text(input));
    let mut parts = parts(input);
    let keys: JwkSet = serde_json::from_slice(parts.next().unwrap_or_default()).unwrap_or_default();
    let token: Vec<_> = parts.map(|part| BASE64URL_NOPAD.encode(part)).collect();
    let token = token.join(".");
    let Some(jwt) = Jwt::parse(&token) else {
        return false;
    };
    assert_ne!(keys.verify(&jwt), SignatureCheck::Good, "nobody signed it");
    keys.are_usable() && jwt.claims.is_for("nodemark") && jwt.claims.node().is_some()
}

/// A temporary directory, which is removed when it is dropped.
struct ScratchDir(PathBuf);

impl ScratchDir {
    fn new() -> Self {
        let name = format!("nodemark-fuzz-{}", std::process::id());
        let folder = std::env::temp_dir().join(name);
        fs::create_dir(&folder).unwrap();
        Self(folder)
    }

    fn write(&self, path: impl AsRef<Path>, content: &[u8]) {
        let path = self.0.join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Runs discovery with this directory as the host's root, and returns the number of labels.
    fn scan(&self, sources: &[&str]) -> usize {
        let host = Host {
            root: self.0.clone(),
            features_dir: self.0.join("features.d"),
            extra_custom_dir: None,
            node_name: "n".into(),
        };
        let mut config = WorkerConfig::default();
        config.core.feature_sources = sources.iter().map(|&name| name.into()).collect();
        let report = discovery::scan_with(&host, &config, Vec::new());
        report.warnings.iter().for_each(assert_printable);
        for (key, value) in &report.labels {
            assert_eq!(names::check_key(key).and(names::check_value(value)), Ok(()));
        }
        for (_, reading) in report.features.iter() {
            if let SetState::Found(set) = reading {
                assert_eq!(sets::decode(&sets::encode(set)).as_ref(), Ok(&**set));
            }
        }
        report.labels.len()
    }
}

impl Drop for ScratchDir {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// Takes a feature file, followed by a file of custom rules.
pub fn features_d(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    for (path, content) in ["features.d/file", "custom.d/file"]
        .iter()
        .zip(parts(input))
    {
        scratch.write(path, content);
    }
    scratch.scan(&["local", "custom"]) > 0
}

/// Takes the contents of the host files that are listed below, in order.
pub fn host_files(input: &[u8]) -> bool {
    let paths = [
        "usr/src/linux/.config",
        "proc/sys/kernel/osrelease",
        "etc/os-release",
        "proc/modules",
        "lib/modules/6.1.0/modules.builtin",
        "proc/swaps",
        "sys/bus/pci/devices/0/class",
        "sys/bus/pci/devices/0/vendor",
        "sys/bus/pci/devices/0/device",
        "sys/bus/pci/devices/0/subsystem_vendor",
        "sys/bus/pci/devices/0/subsystem_device",
        "proc/config.gz",
    ];
    let scratch = ScratchDir::new();
    for (path, content) in paths.iter().zip(parts(input)) {
        scratch.write(path, content);
    }
    scratch.scan(&["kernel", "memory", "pci", "system"]) > 0
}

/// Takes the contents of the sysfs files of one NUMA node.
pub fn numa(input: &[u8]) -> bool {
    let names = [
        "cpulist",
        "meminfo",
        "distance",
        "hugepages/hugepages-2048kB/nr_hugepages",
    ];
    let scratch = ScratchDir::new();
    for (name, content) in names.iter().zip(parts(input)) {
        scratch.write(format!("sys/devices/system/node/node0/{name}"), content);
    }
    accepted(topology::machine::read(&scratch.0)).is_some()
}

pub fn fault_file(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    let file = FaultFile::new(scratch.0.join("faults.json"));
    scratch.write(file.path(), input);
    let Ok(faults) = file.read() else {
        return false;
    };
    let written = serde_json::to_vec(&faults).unwrap();
    assert_eq!(serde_json::from_slice(&written).ok(), Some(faults));
    true
}

pub fn kernel_log(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    scratch.write("dev/kmsg", input);
    let records = KernelLog::new(&scratch.0, nvidia::log::is_from_driver).read(&mut None, None);
    let mut parser = nvidia::log::LogParser::default();
    records
        .unwrap()
        .iter()
        .filter_map(|it| parser.parse(&it.message))
        .count()
        > 0
}
