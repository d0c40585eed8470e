//! The running kernel: its version, build options, modules and switches.

use std::collections::BTreeSet;

use super::{
    kconfig,
    read_result::{OptionalFileErrors, ReadResult},
    source::{FeatureSource, ReadContext, SetReader, attributes, is_number, release, true_if},
};
use crate::{
    features::{Attributes, FeatureSet, Features},
    files::dir::{ReadError, optional},
    worker::config::WorkerConfig,
};

pub const SOURCE: FeatureSource = FeatureSource {
    name: "kernel",
    sets: &[
        SetReader::new("kernel.version", |context| {
            Ok(FeatureSet::of_attributes(parse_version(&release(context)?)).into())
        }),
        SetReader::new("kernel.config", kconfig::read).valid_for(|context| {
            let file = &context.config.sources.kernel.kconfig_file;
            Some(format!("{} {file}", release(context).ok()?).trim().into())
        }),
        SetReader::new("kernel.loadedmodule", |context| {
            Ok(FeatureSet::of_flags(loaded_modules(context)?).into())
        })
        .valid_for(|context| release(context).ok()),
        SetReader::new("kernel.enabledmodule", enabled_modules)
            .valid_for(|context| release(context).ok()),
        SetReader::new("kernel.selinux", selinux),
        SetReader::in_sysfs("kernel.kvm", |context| {
            let enabled = context.root.has("sys/devices/virtual/misc/kvm")?;
            Ok(ReadResult::attributes([("enabled", enabled.to_string())]))
        }),
    ],
    labels,
};

fn parse_version(release: &str) -> Attributes {
    let full = release.replace(
        |c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.',
        "_",
    );
    let full = full.trim_matches(['-', '_', '.']);
    // Distributions append anything to the three numbers, even a fourth one.
    let mut parts = full.split(|c: char| !c.is_ascii_digit() && c != '.');
    let numbers: Vec<&str> = parts.next().unwrap_or_default().split('.').collect();
    let mut version = Attributes::from([("full".into(), full.into())]);
    if numbers.first().is_some_and(|major| is_number(major)) {
        for (index, name) in ["major", "minor", "revision"].into_iter().enumerate() {
            let number = numbers.get(index).copied().unwrap_or_default();
            version.insert(name.into(), number.into());
        }
    }
    version
}

fn loaded_modules(context: &ReadContext) -> Result<BTreeSet<String>, ReadError> {
    let text = context.root.text("proc/modules")?;
    let names = text
        .lines()
        .filter_map(|line| line.split_whitespace().next());
    Ok(names.map(String::from).collect())
}

fn enabled_modules(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let path = format!("lib/modules/{}/modules.builtin", release(context)?);
    let text = context.root.text(&path)?;
    let mut gaps = OptionalFileErrors::default();
    let mut modules = match loaded_modules(context) {
        // A kernel that cannot load modules has no such list.
        Err(error) if error.is_not_found() => {
            gaps.add(&error);
            BTreeSet::new()
        }
        loaded => loaded?,
    };
    let built_in = text
        .lines()
        .filter_map(|line| line.trim().strip_suffix(".ko")?.rsplit('/').next());
    modules.extend(built_in.map(String::from));
    Ok(gaps.into_result(FeatureSet::of_flags(modules)))
}

fn selinux(context: &ReadContext) -> Result<ReadResult, ReadError> {
    let enforce = optional(context.root.enter("sys/fs")?.text("selinux/enforce"))?;
    let enabled = enforce.is_some_and(|enforce| enforce.starts_with('1'));
    Ok(ReadResult::attributes([("enabled", enabled.to_string())]))
}

fn labels(features: &Features, config: &WorkerConfig) -> Attributes {
    let selinux = attributes(features, "kernel.selinux").has("enabled", "true");
    let mut labels = true_if([("selinux.enabled", selinux)]);
    for (name, value) in attributes(features, "kernel.version").iter() {
        labels.insert(format!("version.{name}"), value.into());
    }
    let options = attributes(features, "kernel.config");
    for name in &config.sources.kernel.config_opts {
        let value = match options.get(name) {
            Some("y" | "m") => "true",
            Some(value) => value,
            None => continue,
        };
        labels.insert(format!("config.{name}"), value.to_owned());
    }
    labels
}
