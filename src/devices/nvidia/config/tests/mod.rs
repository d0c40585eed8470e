mod named;

use std::{fs, path::Path};

use tempfile::{TempDir, tempdir};

use super::*;
use crate::{devices::nvidia::samples::config, files::config::LiveConfig};

/// Flags that name a file with `text`.
fn file(text: &str, variables: &[(&str, &str)]) -> (TempDir, ConfigFlags) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("config");
    fs::write(&path, text).unwrap();
    let flags = ConfigFlags {
        nvidia_config: Some(path),
        variables: variables.iter().copied().collect(),
        ..ConfigFlags::default()
    };
    (folder, flags)
}

/// The result does not name the file's folder, so that results can be compared.
fn loaded(text: &str, variables: &[(&str, &str)]) -> Result<LiveConfig<NvidiaConfig>, String> {
    let (folder, flags) = file(text, variables);
    let prefix = format!("{}/", folder.path().display());
    let live = load(&flags, None).map_err(|error| error.to_string().replace(&prefix, ""))?;
    Ok(LiveConfig {
        last_good: None,
        ..live
    })
}

const EVERY_KEY: &str = r#"{
  "version": "v1",
  "flags": {
    "migStrategy": "mixed", "failOnInitError": false, "mpsRoot": "/mps",
    "nvidiaDriverRoot": "/driver", "nvidiaDevRoot": "/nodes", "gdrcopyEnabled": true,
    "gdsEnabled": true, "mofedEnabled": false, "useNodeFeatureAPI": null,
    "deviceDiscoveryStrategy": "nvml",
    "plugin": {
      "passDeviceSpecs": true, "deviceListStrategy": ["cdi-annotations", "cdi-cri"],
      "deviceIDStrategy": "index", "cdiAnnotationPrefix": "nvidia.cdi.k8s.io/",
      "nvidiaCTKPath": "/hook", "containerDriverRoot": "/inside",
      "sharedDevicesAllocationPolicy": "packed"
    },
    "gfd": {
      "oneshot": false, "noTimestamp": true, "sleepInterval": "infinite", "outputFile": "/out",
      "machineTypeFile": "/model"
    }
  },
  "resources": {"gpus": null},
  "imex": {"channelIDs": [0], "required": true}
}"#;

const EVERY_VARIABLE: &[(&str, &str)] = &[
    ("MIG_STRATEGY", "mixed"),
    ("MPS_ROOT", "/mps"),
    ("NVIDIA_DRIVER_ROOT", "/driver"),
    ("NVIDIA_DEV_ROOT", "/nodes"),
    ("GDRCOPY_ENABLED", "1"),
    ("GDS_ENABLED", "True"),
    ("MOFED_ENABLED", "false"),
    ("DEVICE_DISCOVERY_STRATEGY", "nvml"),
    ("PASS_DEVICE_SPECS", "true"),
    ("DEVICE_LIST_STRATEGY", "cdi-annotations, cdi-cri"),
    ("DEVICE_ID_STRATEGY", "index"),
    ("CDI_ANNOTATION_PREFIX", "nvidia.cdi.k8s.io/"),
    ("NVIDIA_CDI_HOOK_PATH", "/hook"),
    ("NVIDIA_CTK_PATH", "/older"),
    ("CONTAINER_DRIVER_ROOT", "/inside"),
    ("SHARED_DEVICES_ALLOCATION_POLICY", "packed"),
    ("GFD_NO_TIMESTAMP", "t"),
    ("GFD_MACHINE_TYPE_FILE", "/model"),
    ("IMEX_CHANNEL_IDS", "0"),
    ("IMEX_REQUIRED", "true"),
];

#[test]
fn every_key_and_variable_of_nvidias_loads_without_a_warning() {
    let live = loaded(EVERY_KEY, &[]).unwrap();
    assert_eq!(live.warnings, [""; 0]);
    let it = &live.value;
    let roots = [it.driver_root(), it.dev_root(), it.mps_root()];
    assert_eq!(roots, ["/driver", "/nodes", "/mps"]);
    assert!(it.uses_cdi() && !it.passes_nodes() && it.imex.is_wanted());
    assert_eq!(loaded("version: v1", EVERY_VARIABLE), Ok(live));
}

#[test]
fn the_example_holds_the_defaults_and_its_comments_are_real_keys() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("config/nvidia.yaml");
    let text = fs::read_to_string(path).unwrap();
    let live = loaded(&text, &[]).unwrap();
    assert_eq!(
        (&*live.value, live.warnings),
        (&NvidiaConfig::default(), vec![])
    );

    let sharing = text[text.find("# sharing:").unwrap()..].replace("\n# ", "\n");
    let config = config(&sharing[2..]);
    let (_, replicated) = config.sharing.in_force().unwrap();
    let resource = replicated.resource_of(&replicated.resources[0]);
    assert_eq!(resource, "nvidia.com/gpu-quarter");
}

#[test]
fn flag_beats_variable_beats_file_and_an_empty_variable_is_unset() {
    let text = "flags: {migStrategy: single, nvidiaDriverRoot: /driver, labelsOnly: true}";
    let variables = [("GFD_MIG_STRATEGY", "mixed"), ("NVIDIA_DRIVER_ROOT", "")];
    let (_folder, mut flags) = file(text, &variables);
    let config = load(&flags, None).unwrap().value;
    assert_eq!(config.flags.mig_strategy, MigStrategy::Mixed);
    assert_eq!((config.dev_root(), config.serves()), ("/driver", false));

    flags.nvidia_labels_only = Some(false);
    flags.variables = [("CONFIG_FILE", "/no"), ("CONFIG_FILE_SRCDIR", "/no")]
        .into_iter()
        .collect();
    assert!(load(&flags, None).unwrap().value.serves());

    let path = flags.nvidia_config.take().unwrap();
    flags.variables = [("CONFIG_FILE", path.to_str().unwrap())]
        .into_iter()
        .collect();
    assert_eq!(load(&flags, None).unwrap().value.driver_root(), "/driver");
}

#[test]
fn the_warning_for_a_misplaced_key_says_where_it_belongs() {
    let warnings = loaded("flags:\n  renameByDefault: true\nmigStrategy: mixed", &[]);
    let [rename, mig] = &warnings.unwrap().warnings[..] else {
        panic!("not two warnings");
    };
    let (rename, mig) = if rename.contains("rename") {
        (rename, mig)
    } else {
        (mig, rename)
    };
    assert!(
        rename.contains("config:2: flags.renameByDefault: unknown key"),
        "{rename}"
    );
    assert!(
        rename.ends_with("sharing.timeSlicing.renameByDefault"),
        "{rename}"
    );
    assert!(
        mig.ends_with("the nearest real one is flags.migStrategy"),
        "{mig}"
    );
}

#[test]
fn settings_without_effect_are_warned_of() {
    let share = "{resources: [{name: gpu, replicas: 2}]}";
    for (text, key) in [
        (
            "resources: {gpus: [{pattern: '*', name: a}]}",
            "resources is ignored",
        ),
        (
            &format!("sharing: {{mps: {share}, timeSlicing: {share}}}"),
            "timeSlicing is ignored",
        ),
        (
            "flags: {deviceDiscoveryStrategy: tegra}",
            "deviceDiscoveryStrategy is ignored",
        ),
    ] {
        let warnings = loaded(text, &[]).unwrap().warnings;
        assert!(
            matches!(&warnings[..], [it] if it.contains(key)),
            "{warnings:?}"
        );
    }
}

#[test]
fn a_bad_value_names_its_key() {
    let refuses = |text: &str, start: &str| {
        let error = loaded(text, &[]).unwrap_err();
        assert!(error.starts_with(&format!("config:1: {start}")), "{error}");
    };
    refuses("version: v2", "version: expected one of");
    refuses(
        "flags: {migStrategy: both}",
        "flags.migStrategy: expected one of none, single, mixed",
    );
    refuses(
        "imex: {channelIDs: [1]}",
        "imex.channelIDs[0]: expected one of 0",
    );
    for list in ["cdi", "[]", "[envvar, x]", "{a: b}"] {
        let text = format!("flags: {{plugin: {{deviceListStrategy: {list}}}}}");
        refuses(&text, "flags.plugin.deviceListStrategy: expected");
    }
    refuses("sharing: {mps: {}}", "sharing.mps: resources is required");
    refuses(
        "sharing: {mps: {resources: []}}",
        "sharing.mps.resources: expected 1 to",
    );
    for (entry, start) in [
        ("name: gpu", ": replicas is required"),
        ("replicas: 2", ": name is required"),
        (
            "name: gpu, replicas: 1",
            ".replicas: expected 2 to 1000000, found 1",
        ),
        ("name: gpu, replicas: -1", ".replicas: expected 2"),
        ("name: gpu, replicas: 1000001", ".replicas: expected 2"),
        ("name: amd.com/gpu, replicas: 2", ".name: expected a name"),
        (
            &format!("name: {}, replicas: 2", "a".repeat(53)),
            ".name: expected a name",
        ),
        (
            "name: gpu, replicas: 2, rename: ../x",
            ".rename: expected a name",
        ),
        (
            "name: gpu, replicas: 2, devices: 0",
            ".devices: expected all",
        ),
        (
            "name: gpu, replicas: 2, devices: some",
            ".devices: expected all",
        ),
        (
            "name: gpu, replicas: 2, devices: [-1]",
            ".devices: expected an index",
        ),
    ] {
        let text = format!("sharing: {{mps: {{resources: [{{{entry}}}]}}}}");
        refuses(&text, &format!("sharing.mps.resources[0]{start}"));
    }
}

#[test]
fn a_bad_variable_is_named_and_its_text_escaped() {
    let error = |name, value| loaded("version: v1", &[(name, value)]).unwrap_err();
    assert_eq!(
        error("GDS_ENABLED", "a\nb"),
        r#"the variable GDS_ENABLED: expected true or false, found "a\nb""#
    );
    assert_eq!(
        error("DEVICE_ID_STRATEGY", "minor"),
        r#"the variable DEVICE_ID_STRATEGY: expected one of uuid, index, found "minor""#
    );
}

#[test]
fn the_operators_defaults_beat_the_file_and_yield_to_any_variable() {
    let under_operator = |variables| {
        let (_folder, mut flags) = file("flags: {migStrategy: none}", variables);
        flags.gpu_operator = true;
        load(&flags, None).unwrap().value
    };
    let text =
        "flags: {migStrategy: single, mpsRoot: /run/nvidia/mps, plugin: {passDeviceSpecs: true,
        deviceListStrategy: [cdi-annotations, cdi-cri],
        nvidiaCTKPath: /usr/local/nvidia/toolkit/nvidia-cdi-hook}}";
    assert_eq!(*under_operator(&[]), config(text));

    let own = under_operator(&[("GFD_MIG_STRATEGY", "mixed"), ("NVIDIA_CTK_PATH", "/older")]);
    assert_eq!(own.flags.mig_strategy, MigStrategy::Mixed);
    assert_eq!(own.flags.plugin.nvidia_ctk_path, "/older");
}
