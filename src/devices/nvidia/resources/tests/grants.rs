//! What Allocate answers.

use super::*;
use crate::devices::nvidia::{config::SharingStrategy, gke::GkeConfig};

/// A host with two control nodes and an IMEX channel, which knows the first two MIG devices of GPU 0.
fn host() -> HostFacts {
    let minors = [("gi1", 12), ("gi1/ci0", 13), ("gi2", 21), ("gi2/ci0", 22)];
    HostFacts {
        control_nodes: Some(CONTROL_NODES[..2].into()),
        has_imex_channel: Some(true),
        mig_minors: Some(
            minors
                .map(|(it, n)| (format!("gpu10/{it}/access"), n))
                .into(),
        ),
        ..HostFacts::default()
    }
}

fn on_host(gpus: impl IntoIterator<Item = Gpu>, text: &str) -> OfferedResources {
    offer_of(machine(gpus), &[], config(text), &host())
}

impl OfferedResources {
    fn grant(&self, words: &str) -> Result<Grant, String> {
        self.resources["nvidia.com/gpu"].allocate(&ids(words))
    }

    /// All of a grant but its annotations, a line for each item.
    fn lines(&self, words: &str) -> Vec<String> {
        let grant = self.grant(words).unwrap();
        let variables = (grant.variables.iter()).map(|(name, value)| format!("{name}={value}"));
        let mounts = grant.mounts.iter().map(|it| {
            let mode = if it.read_only { "ro" } else { "rw" };
            format!("mount {mode} {} {}", it.host_path, it.container_path)
        });
        let nodes = (grant.nodes.iter()).map(|it| {
            format!(
                "node {} {} {}",
                it.permissions, it.host_path, it.container_path
            )
        });
        let cdi = grant.cdi_devices.iter().cloned();
        variables.chain(mounts).chain(nodes).chain(cdi).collect()
    }
}

fn with_imex(plugin: &str) -> OfferedResources {
    let text = format!("imex: {{channelIDs: [0]}}\nflags: {{plugin: {{{plugin}}}}}");
    on_host([a100(), a100()], &text)
}

#[test]
fn envvar_lists_each_device_once_in_the_order_asked() {
    let text = sharing("timeSlicing", "{name: gpu, replicas: 2}");
    let lines = on_host([a100(), a100()], &text).lines("GPU-1::1 GPU-0::0 GPU-1::0");
    assert_eq!(lines, ["NVIDIA_VISIBLE_DEVICES=GPU-1,GPU-0"]);
    assert_eq!(
        with_imex("deviceIDStrategy: index").lines("GPU-1"),
        ["NVIDIA_IMEX_CHANNELS=0", "NVIDIA_VISIBLE_DEVICES=1"]
    );
}

#[test]
fn volume_mounts_take_the_list_out_of_the_variable() {
    let expected = [
        "NVIDIA_IMEX_CHANNELS=0",
        "NVIDIA_VISIBLE_DEVICES=/var/run/nvidia-container-devices",
        "mount rw /dev/null /var/run/nvidia-container-devices/GPU-1",
        "mount rw /dev/null /var/run/nvidia-container-devices/imex/0",
    ];
    let lines = |list| with_imex(&format!("deviceListStrategy: {list}")).lines("GPU-1");
    assert_eq!(lines("volume-mounts"), expected[1..]);
    assert_eq!(lines("[volume-mounts, envvar]"), expected);
}

#[test]
fn cdi_names_the_gpus_the_channel_and_the_extras_and_passes_no_nodes() {
    let offered = on_host(
        [a100()],
        "imex: {channelIDs: [0]}\n\
         flags: {gdsEnabled: true, mofedEnabled: true, gdrcopyEnabled: true, plugin: {
             deviceListStrategy: [cdi-annotations, cdi-cri], passDeviceSpecs: true}}",
    );
    let expected = [
        "NVIDIA_GDRCOPY=enabled",
        "NVIDIA_GDS=enabled",
        "NVIDIA_MOFED=enabled",
        "k8s.device-plugin.nvidia.com/gpu=GPU-0",
        "k8s.device-plugin.nvidia.com/imex-channel=0",
        "k8s.device-plugin.nvidia.com/gdrcopy=all",
        "k8s.device-plugin.nvidia.com/gds=all",
        "k8s.device-plugin.nvidia.com/mofed=all",
    ];
    assert_eq!(offered.lines("GPU-0"), expected);
    let annotation = || {
        offered
            .grant("GPU-0")
            .unwrap()
            .annotations
            .pop_first()
            .unwrap()
    };
    let (key, value) = annotation();
    assert_eq!(value, expected[3..].join(","));
    assert_eq!(
        key.strip_prefix("cdi.k8s.io/nvidia-device-plugin_")
            .map(str::len),
        Some(36)
    );
    assert_ne!(key, annotation().0);
}

#[test]
fn annotations_take_the_prefix_and_combine_with_the_variable() {
    let offered =
        with_imex("deviceListStrategy: [envvar, cdi-annotations], cdiAnnotationPrefix: a.io/");
    let grant = offered.grant("GPU-0").unwrap();
    assert!(
        grant
            .annotations
            .keys()
            .next()
            .unwrap()
            .starts_with("a.io/nvidia-device-plugin_")
    );
    assert_eq!(grant.variables["NVIDIA_VISIBLE_DEVICES"], "GPU-0");
    assert_eq!(grant.cdi_devices, [""; 0]);
}

#[test]
fn device_specs_go_by_minor_and_come_from_the_dev_root() {
    let offered = on_host(
        [with_mig(&[1, 1, 1])],
        "imex: {channelIDs: [0]}\n\
         flags: {migStrategy: single, nvidiaDriverRoot: /d/, plugin: {
             passDeviceSpecs: true, deviceIDStrategy: index}}",
    );
    offered.assert_is(
        "gpu: MIG-0-0 MIG-0-1 !MIG-0-2",
        "mig-minors has no gpu10/gi3/access",
    );
    let nodes = "nvidiactl nvidia-uvm nvidia10 nvidia-caps/nvidia-cap12 nvidia-caps/nvidia-cap13
        nvidia-caps/nvidia-cap21 nvidia-caps/nvidia-cap22 nvidia-caps-imex-channels/channel0";
    let nodes = ids(nodes)
        .into_iter()
        .map(|it| format!("node rw /d/dev/{it} /dev/{it}"));
    let mut expected = ids("NVIDIA_IMEX_CHANNELS=0 NVIDIA_VISIBLE_DEVICES=0:0,0:1");
    expected.extend(nodes);
    assert_eq!(offered.lines("MIG-0-0 MIG-0-1"), expected);
}

#[test]
fn a_missing_imex_channel_is_left_out_unless_it_is_required() {
    let without = offered([a100()], "imex: {channelIDs: [0]}");
    without.assert_is("gpu: GPU-0", "channel0");
    assert_eq!(without.lines("GPU-0"), ["NVIDIA_VISIBLE_DEVICES=GPU-0"]);
    offered([a100()], "imex: {channelIDs: [0], required: true}")
        .assert_is("gpu: !GPU-0", "channel0");
}

#[test]
fn only_mps_clients_get_the_daemons_pipes() {
    let text = sharing("mps", "{name: gpu, replicas: 2, devices: [0]}");
    let offered = on_host([a100(), a100()], &text);
    assert_eq!(
        offered.lines("GPU-0::1"),
        [
            "CUDA_MPS_PIPE_DIRECTORY=/mps/nvidia.com/gpu/pipe",
            "NVIDIA_VISIBLE_DEVICES=GPU-0",
            "mount rw /run/nvidia/mps/nvidia.com/gpu/pipe /mps/nvidia.com/gpu/pipe",
            "mount rw /run/nvidia/mps/shm /dev/shm",
        ]
    );
    assert_eq!(offered.lines("GPU-1"), ["NVIDIA_VISIBLE_DEVICES=GPU-1"]);
}

#[test]
fn several_replicas_are_refused_if_asked_and_under_mps_by_default() {
    for (way, setting, refuses) in [
        ("timeSlicing", "null", false),
        ("timeSlicing", "true", true),
        ("mps", "null", true),
        ("mps", "false", false),
    ] {
        let text = format!(
            "sharing: {{{way}: {{failRequestsGreaterThanOne: {setting}, \
             resources: [{{name: gpu, replicas: 2, devices: 1}}]}}}}"
        );
        let offered = on_host(vec![a100(); 3], &text);
        let refusal = "nvidia.com/gpu is shared on this node, so a container may ask for 1, not 2";
        let error = offered.grant("GPU-0::0 GPU-0::1").err();
        assert_eq!(error.as_deref(), refuses.then_some(refusal), "{text}");
        assert!(offered.grant("GPU-0::0").is_ok() && offered.grant("GPU-1 GPU-2").is_ok());
    }
}

fn on_gke(
    gpus: &[Gpu],
    is_partitioned: bool,
    sharing: Option<(SharingStrategy, u32)>,
) -> OfferedResources {
    let mut config = config("");
    config.gke = true;
    let gke = Some(GkeConfig {
        is_partitioned,
        sharing,
    });
    offer_of(
        machine(gpus.to_vec()),
        &[],
        config,
        &HostFacts { gke, ..host() },
    )
}

#[test]
fn gke_gives_nodes_and_the_driver_and_no_variable() {
    let offered = on_gke(&[a100(), a100()], false, None);
    offered.assert_is("gpu: nvidia10 nvidia11", "");
    assert_eq!(
        offered.lines("nvidia11"),
        [
            "mount ro /home/kubernetes/bin/nvidia /usr/local/nvidia",
            "mount ro /home/kubernetes/bin/nvidia/vulkan/icd.d /etc/vulkan/icd.d",
            "node mrw /dev/nvidiactl /dev/nvidiactl",
            "node mrw /dev/nvidia-uvm /dev/nvidia-uvm",
            "node mrw /dev/nvidia11 /dev/nvidia11",
        ]
    );
    let mut config = config("");
    config.gke = true;
    let mut early = host();
    early.control_nodes = Some(vec!["/dev/nvidiactl"]);
    offer_of(machine([a100()]), &[], config, &early).assert_is("gpu: !nvidia10", "/dev/nvidia-uvm");
}

#[test]
fn gke_partitions_and_shares_by_its_own_config() {
    let offered = on_gke(
        &[with_mig(&[1])],
        true,
        Some((SharingStrategy::TimeSlicing, 2)),
    );
    offered.assert_is("gpu: nvidia10/gi1/vgpu0 nvidia10/gi1/vgpu1", "");
    assert!(
        offered
            .lines("nvidia10/gi1/vgpu1")
            .last()
            .unwrap()
            .ends_with("nvidia-cap13")
    );
    assert!(
        offered
            .grant("nvidia10/gi1/vgpu0 nvidia10/gi1/vgpu1")
            .is_err()
    );
    on_gke(&[a100()], true, None).assert_is("", "MIG is off");

    let (mps, two) = (
        Some((SharingStrategy::Mps, 3)),
        "nvidia10/vgpu0 nvidia10/vgpu1",
    );
    let lines = on_gke(&[a100()], false, mps).lines(two);
    assert_eq!(lines[0], "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=66");
    assert_eq!(lines[1], "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=27306M");
    assert_eq!(lines[4], "mount rw /tmp/nvidia-mps /tmp/nvidia-mps");
    assert!(on_gke(&[a100(), a100()], false, mps).grant(two).is_err());
}
