use super::*;
use crate::{
    devices::nvidia::{
        facts::HostFacts,
        inventory::{Gpu, Inventory},
        mps::spec::{DaemonSpec, daemon_specs},
        resources,
        samples::{a100, machine},
    },
    files::yaml,
};

const GPU: &str = "nvidia.com/gpu";

fn config(resources: &str) -> NvidiaConfig {
    let text = format!("sharing: {{mps: {{resources: {resources}}}}}");
    let documents = yaml::parse("config", text.as_bytes()).unwrap();
    documents[0].decode().unwrap().value
}

/// GPU 2 does not say how much memory it has.
fn inventory(indices: &[u32]) -> Inventory {
    let gpu = |&index: &u32| Gpu {
        index,
        uuid: format!("GPU-{index}"),
        memory_bytes: (index != 2).then_some(24 << 30),
        ..Gpu::default()
    };
    Inventory {
        gpus: indices.iter().map(gpu).collect(),
        ..Inventory::default()
    }
}

fn spec(indices: &[u32], resources: &str) -> DaemonSpec {
    let daemon_specs = daemon_specs(
        Path::new("/nowhere"),
        &inventory(indices),
        &config(resources),
        &[].into(),
    );
    daemon_specs[GPU].clone()
}

#[test]
fn limits_number_the_gpus_as_the_daemon_does() {
    let spec = spec(
        &[0, 1, 2, 3],
        "[{name: gpu, replicas: 3, devices: [1, 2, 3]}]",
    );
    assert!(spec.uuids().eq(["GPU-1", "GPU-2", "GPU-3"]));
    assert_eq!(
        spec.limits(),
        [
            "set_default_device_pinned_mem_limit 0 8192M",
            "set_default_device_pinned_mem_limit 2 8192M",
            "set_default_active_thread_percentage 33",
        ]
    );
}

#[test]
fn a_lost_gpu_is_no_change_of_settings_but_a_withdrawn_or_added_one_is() {
    let (all, first) = (
        "[{name: gpu, replicas: 2}]",
        "[{name: gpu, replicas: 2, devices: 1}]",
    );
    let running = spec(&[0, 1], all);
    let covers =
        |indices, resources| running.covers(&spec(indices, resources), &inventory(indices));
    assert!(covers(&[0], all));
    assert!(!covers(&[0, 1], first));
    assert!(!covers(&[0, 1, 3], all));
    assert!(!covers(&[0], "[{name: gpu, replicas: 4}]"));
}

#[test]
fn a_resource_is_ready_only_while_its_mark_is_held() {
    let (host, config) = (tempfile::tempdir().unwrap(), NvidiaConfig::default());
    let why_not_ready = |resource| why_not_ready(host.path(), &config, resource);
    assert!(why_not_ready(GPU).unwrap().contains(GPU));

    let folders = MpsFolders::new(host.path(), &config, GPU);
    let _claim = folders.claim().unwrap();
    assert!(matches!(folders.claim(), Err(DaemonError::Taken(_))));
    assert!(why_not_ready(GPU).is_some());
    let mark = folders.mark_serving().unwrap();
    assert_eq!(
        (
            why_not_ready(GPU),
            why_not_ready("nvidia.com/other").is_some()
        ),
        (None, true)
    );
    // A child of another test may hold a copy of the descriptor for a moment.
    mark.unlock().unwrap();
    assert!(why_not_ready(GPU).is_some());
}

#[test]
fn the_workers_routes_override_the_config_while_a_change_waits() {
    let mps = |replicas| config(&format!("[{{name: gpu, replicas: {replicas}}}]"));
    let (inventory, root) = (machine([a100()]), std::path::Path::new("/"));
    let in_force = resources::routes(&inventory, &mps(2), &HostFacts::default());
    let expected = daemon_specs(root, &inventory, &mps(2), &[].into());
    for edited in [mps(4), NvidiaConfig::default()] {
        assert_ne!(
            daemon_specs(root, &inventory, &edited, &[].into()),
            expected
        );
        assert_eq!(daemon_specs(root, &inventory, &edited, &in_force), expected);
    }
}
