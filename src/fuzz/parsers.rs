//! The targets that read text.

use std::sync::LazyLock;

use data_encoding::BASE64URL_NOPAD;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{accepted, assert_printable, parts, scratch::ScratchDir};
use crate::{
    api::{
        client::Proxy,
        dial::Address,
        nfd::{NodeFeature, NodeFeatureGroup},
        sets,
    },
    devices::nvidia,
    features::{Attributes, SetState, names},
    files::{config, yaml},
    gocompat::{
        duration::GoDuration,
        no_proxy,
        pattern::Pattern,
        template::{Data, Template},
    },
    master::{
        config::{MasterConfig, MaxRemovals, NodeSelector, Overrides, Settings},
        server::auth::token::{JwkSet, Jwt, SignatureCheck},
    },
    rules::{Conditions, quantity::Quantity},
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

/// Takes the conditions of `admin query`, one on each line.
pub fn conditions(input: &[u8]) -> bool {
    let written: Vec<_> = text(input).lines().map(String::from).collect();
    let device = Attributes::from([("rate".into(), "400".into()), ("fw".into(), "1.2".into())]);
    let conditions = accepted(Conditions::parse(&written));
    conditions.is_some_and(|it| it.accept_device(&device.into()) == Some(true))
}

/// Takes a proxy's URL, `NO_PROXY`, a master's address, and a value of `maxRemovals`.
pub fn settings(input: &[u8]) -> bool {
    let mut parts = parts(input).map(text);
    let [proxy, no_proxy, address, max] = [(); 4].map(|()| parts.next().unwrap_or_default());
    let are_valid = [
        accepted(Proxy::parse(&proxy)).is_some(),
        no_proxy::exempts(&no_proxy, "10.1.2.3", 443),
        no_proxy::exempts(&no_proxy, "api.example.com", 6443),
        accepted(address.parse::<Address>()).is_some(),
        accepted(max.parse::<MaxRemovals>()).is_some(),
    ];
    !are_valid.contains(&false)
}

pub fn chart_values(input: &[u8]) -> bool {
    static SCHEMA: LazyLock<serde_json::Value> = LazyLock::new(|| {
        let text = include_str!("../../deploy/helm/nodemark/values.schema.json");
        serde_json::from_str(text).unwrap()
    });
    let documents = accepted(yaml::parse("file", input)).unwrap_or_default();
    let mistakes = documents.iter().flat_map(|it| it.mistakes_under(&SCHEMA));
    mistakes.inspect(assert_printable).count() == 0 && !documents.is_empty()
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

/// Runs discovery with `scratch` as the host's root, and returns the number of labels.
fn scan(scratch: &ScratchDir, sources: &[&str]) -> usize {
    let host = Host {
        root: scratch.path().into(),
        features_dir: scratch.path().join("features.d"),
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

/// Takes a feature file, followed by a file of custom rules.
pub fn features_d(input: &[u8]) -> bool {
    let scratch = ScratchDir::new();
    for (path, content) in ["features.d/file", "custom.d/file"]
        .iter()
        .zip(parts(input))
    {
        scratch.write(path, content);
    }
    scan(&scratch, &["local", "custom"]) > 0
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
        "proc/meminfo",
        "proc/config.gz",
    ];
    let scratch = ScratchDir::new();
    for (path, content) in paths.iter().zip(parts(input)) {
        scratch.write(path, content);
    }
    scan(&scratch, &["kernel", "memory", "pci", "system"]) > 0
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
    accepted(topology::machine::read(scratch.path())).is_some()
}
