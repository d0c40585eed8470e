mod grants;

use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::devices::health::Unhealthy;
use crate::devices::nvidia::{
    inventory::{Link, Mig, MigDevice},
    plan::mps_resources,
    samples::{a100, any_config, any_machine, config, machine, seeded, slice, with_mig},
};

const SINGLE: &str = "flags: {migStrategy: single}\n";
const MIXED: &str = "flags: {migStrategy: mixed}\n";

fn sharing(way: &str, entries: &str) -> String {
    format!("sharing: {{{way}: {{resources: [{entries}]}}}}\n")
}

fn offer_of(
    inventory: Inventory,
    sick: &[&str],
    config: NvidiaConfig,
    facts: &HostFacts,
) -> OfferedResources {
    let unhealthy = sick
        .iter()
        .map(|&it| (it.into(), Unhealthy::not_ready("Xid 79")))
        .collect();
    let (inventory, config) = (Arc::new(inventory), Arc::new(config));
    offer(&inventory, &unhealthy, &config, facts)
}

fn offered(gpus: impl IntoIterator<Item = Gpu>, text: &str) -> OfferedResources {
    offer_of(machine(gpus), &[], config(text), &HostFacts::default())
}

impl OfferedResources {
    /// Each resource and its IDs, with `!` before those that are unhealthy.
    fn summary(&self) -> String {
        let resources = self.resources.iter().map(|(name, resource)| {
            let mark = |it: &Device| format!("{}{}", if it.healthy { "" } else { "!" }, it.id);
            let ids: Vec<_> = resource.devices().iter().map(mark).collect();
            format!(
                "{}: {}",
                name.strip_prefix("nvidia.com/").unwrap(),
                ids.join(" ")
            )
        });
        resources.collect::<Vec<_>>().join("; ")
    }

    /// `warning` is a part of the only warning, or empty if there is to be none.
    #[track_caller]
    fn assert_is(&self, summary: &str, warning: &str) {
        assert_eq!(self.summary(), summary);
        let warnings = &self.warnings;
        assert_eq!(
            warnings.len(),
            usize::from(!warning.is_empty()),
            "{warnings:?}"
        );
        assert!(warnings.concat().contains(warning), "{warnings:?}");
    }
}

fn ids(words: &str) -> Vec<String> {
    words.split_whitespace().map(Into::into).collect()
}

#[test]
fn each_mig_strategy_names_its_devices() {
    let gpus = [a100(), with_mig(&[1, 3, 1])];
    offered(gpus.clone(), "").assert_is("gpu: GPU-0 GPU-1", "");
    offered(gpus, MIXED).assert_is(
        "gpu: GPU-0; mig-1g.5gb: MIG-1-0 MIG-1-2; mig-3g.20gb: MIG-1-1",
        "",
    );
    offered([with_mig(&[2]), with_mig(&[2])], SINGLE).assert_is("gpu: MIG-0-0 MIG-1-0", "");
    offered([a100()], SINGLE).assert_is("gpu: GPU-0", "");
    offered([a100()], "flags: {labelsOnly: true}").assert_is("", "");
}

#[test]
fn the_display_of_a_dgx_station_is_not_offered_and_keeps_its_index() {
    let display = Gpu {
        name: "DGX Display".into(),
        ..a100()
    };
    let offered = offered(
        [display, a100()],
        "flags: {plugin: {deviceIDStrategy: index}}",
    );
    offered.assert_is("gpu: GPU-1", "");
    let grant = offered.resources["nvidia.com/gpu"].allocate(&ids("GPU-1"));
    assert_eq!(grant.unwrap().variables["NVIDIA_VISIBLE_DEVICES"], "1");
}

#[test]
fn profiles_are_named_as_nvidia_names_them() {
    for (gpu_mib, memory_mib, slices, profile_constant, name) in [
        (Some(40960), 4864, (1, 1), 0, "1g.5gb"),
        (Some(40536), 40192, (7, 7), 4, "7g.40gb"),
        (Some(40960), 20096, (1, 3), 2, "1c.3g.20gb"),
        (Some(24576), 11968, (2, 2), 8, "2g.12gb.me"),
        (Some(81559), 9984, (1, 1), 7, "1g.10gb.me"),
        (Some(81559), 20096, (1, 1), 9, "1g.20gb"),
        (Some(95830), 11008, (1, 1), 0, "1g.12gb"),
        (Some(143_771), 16384, (1, 1), 0, "1g.18gb"),
        (Some(143_771), 71424, (3, 3), 2, "3g.71gb"),
        (Some(97887), 24192, (1, 1), 10, "1g.24gb.gfx"),
        (Some(97887), 72576, (3, 3), 17, "3g.72gb.gfx"),
        (Some(97887), 24192, (1, 1), 13, "1g.24gb-me"),
        (Some(97887), 48512, (2, 2), 16, "2g.48gb.me.all"),
        (None, 4864, (1, 1), 0, "1g.5gb"),
    ] {
        let mut device = MigDevice {
            profile_constant,
            ..slice(slices.1)
        };
        (
            device.attributes.memory_mib,
            device.attributes.compute_slices,
        ) = (memory_mib, slices.0);
        let gpu = Gpu {
            memory_bytes: gpu_mib.map(|mib: u64| mib << 20),
            mig: Mig::Enabled(vec![device]),
            ..a100()
        };
        assert_eq!(
            GpuUnit::parts(&gpu).next().unwrap().profile().unwrap(),
            name
        );
    }
}

#[test]
fn a_layout_that_stops_nvidias_plugin_is_a_warning() {
    offered([with_mig(&[1]), a100()], SINGLE).assert_is("", "on for GPU 0 and off for GPU 1");
    offered([with_mig(&[1]), with_mig(&[])], SINGLE).assert_is("", "GPU 1 has no MIG devices");
    offered([with_mig(&[1, 2])], SINGLE).assert_is("", "0:0 and 0:1 differ");
    offered([a100(), with_mig(&[])], MIXED).assert_is("gpu: GPU-0", "GPU 1 is not offered");

    let mut part = slice(3);
    part.attributes.compute_slices = 1;
    let gpu = Gpu {
        mig: Mig::Enabled(vec![part, slice(1)]),
        ..a100()
    };
    offered([gpu], MIXED).assert_is("mig-1g.5gb: MIG-0-1", "GPU 0:0 is not offered");
}

#[test]
fn rename_and_devices_choose_what_is_shared_and_under_which_name() {
    let sliced = |entries| offered(vec![a100(); 3], &sharing("timeSlicing", entries));
    sliced("{name: gpu, replicas: 2, devices: 1}, {name: mig-1g.5gb, replicas: 2}")
        .assert_is("gpu: GPU-1 GPU-2 GPU-0::0 GPU-0::1", "");
    sliced("{name: gpu, replicas: 2, devices: [2, GPU-0], rename: half}")
        .assert_is("gpu: GPU-1; half: GPU-0::0 GPU-0::1 GPU-2::0 GPU-2::1", "");
    sliced(
        "{name: gpu, replicas: 3, devices: [1], rename: a}, {name: gpu, replicas: 2, rename: b}",
    )
    .assert_is(
        "a: GPU-1::0 GPU-1::1 GPU-1::2; b: GPU-0::0 GPU-0::1 GPU-2::0 GPU-2::1",
        "",
    );
    sliced("{name: gpu, replicas: 2, devices: [0, 9], rename: half}")
        .assert_is("gpu: GPU-1 GPU-2; half: GPU-0::0 GPU-0::1", "no device 9");

    let text = "sharing: {timeSlicing: {renameByDefault: true, resources: [
        {name: mig-1g.5gb, replicas: 2, devices: ['0:1']}]}}";
    offered([with_mig(&[1, 1])], &format!("{MIXED}{text}")).assert_is(
        "mig-1g.5gb: MIG-0-0; mig-1g.5gb.shared: MIG-0-1::0 MIG-0-1::1",
        "",
    );
}

#[test]
fn a_node_has_a_limit_on_replicas() {
    let text = sharing("timeSlicing", "{name: gpu, replicas: 12288, devices: 5}");
    let [four, six] = [4, 6].map(|count| offered(vec![a100(); count], &text));
    assert_eq!(four.resources["nvidia.com/gpu"].devices().len(), 4 * 12288);
    assert_eq!(
        six.resources["nvidia.com/gpu"].devices().len(),
        5 * 12199 + 1
    );
    assert!(six.warnings[0].starts_with("no device has more than 12199 replicas"));
}

#[test]
fn mps_shares_whole_gpus_up_to_their_limit() {
    let mps = |name, replicas| sharing("mps", &format!("{{name: {name}, replicas: {replicas}}}"));
    let pascal = Gpu {
        compute_capability: Some((6, 1)),
        ..a100()
    };
    offered([pascal], &mps("gpu", 17)).assert_is("", "at most 16");
    offered([a100()], &mps("gpu", 49)).assert_is("", "at most 48");
    offered([with_mig(&[1])], &(mps("gpu", 2) + SINGLE)).assert_is("", "MIG on");

    let (inventory, config) = (
        machine([with_mig(&[1]), a100()]),
        config(&(mps("gpu", 48) + MIXED)),
    );
    let [resource] = &mps_resources(&inventory, &config)[..] else {
        panic!("not one resource");
    };
    assert_eq!(resource.name, "nvidia.com/gpu");
    assert_eq!(resource.gpus, [(&inventory.gpus[1], 48)]);
}

#[test]
fn a_fault_reaches_every_replica_and_every_affected_instance() {
    let entries = "{name: gpu, replicas: 2}, {name: mig-1g.5gb, replicas: 2}";
    let config = config(&(sharing("timeSlicing", entries) + MIXED));
    let inventory = machine([a100(), a100(), with_mig(&[1, 2]), with_mig(&[1, 2])]);
    offer_of(
        inventory,
        &["GPU-0", "GPU-2", "MIG-3-0"],
        config,
        &HostFacts::default(),
    )
    .assert_is(
        "gpu: !GPU-0::0 !GPU-0::1 GPU-1::0 GPU-1::1; \
         mig-1g.5gb: !MIG-2-0::0 !MIG-2-0::1 !MIG-3-0::0 !MIG-3-0::1; \
         mig-2g.10gb: !MIG-2-1 MIG-3-1",
        "",
    );
}

#[test]
fn a_gpu_that_is_offered_whole_has_the_faults_of_its_instances() {
    let inventory = machine([with_mig(&[1, 2]), with_mig(&[1, 2])]);
    offer_of(inventory, &["MIG-1-0"], config(""), &HostFacts::default())
        .assert_is("gpu: GPU-0 !GPU-1", "");
}

#[test]
fn whole_gpus_are_preferred_by_their_links_and_replicas_by_their_use() {
    let mut inventory = machine(vec![a100(); 4]);
    for (one, other) in [(0, 3), (3, 0), (1, 2), (2, 1)] {
        let link = Link {
            nvlinks: 12,
            ancestor: None,
        };
        inventory.gpus[one]
            .links
            .insert(format!("GPU-{other}"), link);
    }
    let prefers = |text: &str, available, required, size| {
        let offered = offer_of(inventory.clone(), &[], config(text), &HostFacts::default());
        let gpu = &offered.resources["nvidia.com/gpu"];
        let mut chosen = gpu.prefer(&ids(available), &ids(required), size);
        chosen.sort();
        chosen.join(" ")
    };
    assert_eq!(
        prefers("", "GPU-3 GPU-2 GPU-1 GPU-0", "GPU-2", 2),
        "GPU-1 GPU-2"
    );
    assert_eq!(prefers("", "GPU-3 GPU-1 GPU-0", "", 2), "GPU-0 GPU-3");

    let sliced = sharing("timeSlicing", "{name: gpu, replicas: 2}");
    let packed = format!("{sliced}flags: {{plugin: {{sharedDevicesAllocationPolicy: packed}}}}");
    let available = "GPU-0::1 GPU-2::0 GPU-2::1";
    assert_eq!(prefers(&sliced, available, "", 1), "GPU-2::0");
    assert_eq!(prefers(&packed, available, "", 1), "GPU-0::1");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_device_is_offered_once_with_its_gpus_numa_node_and_health_and_grants_only_itself(
        inventory in any_machine(),
        config in any_config(),
        sick in 0..4_u32,
    ) {
        let offered = offer_of(inventory, &[&format!("GPU-{sick}")], config, &HostFacts::default());
        let (mut seen, mut homes) = (BTreeSet::new(), std::collections::BTreeMap::new());
        for (name, resource) in &offered.resources {
            prop_assert!(!resource.devices().is_empty());
            for device in resource.devices() {
                let uuid = device.id.split("::").next().unwrap();
                let gpu = uuid[4..5].parse().unwrap();
                prop_assert!(seen.insert(device.id.as_str()));
                prop_assert_eq!(*homes.entry(uuid).or_insert(name), name);
                prop_assert_eq!((device.numa_node, device.healthy), (Some(gpu), gpu != sick));
                let grant = resource.allocate(&ids(&device.id)).unwrap();
                prop_assert_eq!(&grant.variables["NVIDIA_VISIBLE_DEVICES"], uuid);
            }
        }
        for uuid in homes.keys() {
            let is_cut_too = uuid.starts_with("MIG") && homes.contains_key(&*format!("GPU-{}", &uuid[4..5]));
            let is_whole_and_shared = seen.contains(uuid) && seen.contains(&*format!("{uuid}::0"));
            prop_assert!(!is_cut_too && !is_whole_and_shared, "{}", uuid);
        }
    }
}

#[test]
fn a_cordon_takes_every_replica_and_mig_device_of_its_gpu_and_no_other() {
    let inventory = Arc::new(machine([a100(), a100(), with_mig(&[1, 1])]));
    let config = config(&format!(
        "{MIXED}{}",
        sharing("timeSlicing", "{name: gpu, replicas: 2}")
    ));
    let (config, facts) = (Arc::new(config), HostFacts::default());
    let uuid = |gpu: usize| inventory.gpus[gpu].uuid.clone();
    let cordons = [uuid(0), uuid(2), "GPU-elsewhere".into()].into();
    let unhealthy = [(
        inventory.gpus[2].mig_devices()[0].uuid.clone(),
        Unhealthy::not_ready("Xid"),
    )]
    .into();
    let offered = offer(&inventory, &unhealthy, &config, &facts);
    let states: Vec<_> = (crate::devices::cordons::apply(&offered.resources, &cordons).values())
        .map(|it| {
            (
                it.devices().iter().map(|it| it.healthy).collect(),
                it.cordoned(),
            )
        })
        .collect();
    assert_eq!(
        states,
        [(vec![false, false, true, true], 2), (vec![false, false], 1)]
    );
}
