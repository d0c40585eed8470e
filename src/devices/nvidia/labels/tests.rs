use proptest::prelude::*;

use super::*;
use crate::api::v1::Repair;
use crate::devices::nvidia::{
    inventory::MigDevice,
    samples::{a100, any_config, any_machine, config, machine, seeded, slice, with_mig},
    vgpu::HostDriver,
};

const SINGLE: &str = "flags: {migStrategy: single}\n";
const MIXED: &str = "flags: {migStrategy: mixed}\n";

fn labels_of(gpus: impl IntoIterator<Item = Gpu>, text: &str) -> Attributes {
    labels(&machine(gpus), &config(text), &HostFacts::default())
}

/// From words such as `gpu.count=2`.
fn parse(words: &str) -> Attributes {
    let pairs = words
        .split_whitespace()
        .map(|it| it.split_once('=').unwrap());
    (pairs.map(|(name, value)| (format!("nvidia.com/{name}"), value.into()))).collect()
}

/// The value `-` stands for no label.
#[track_caller]
fn assert_has(labels: &Attributes, words: &str) {
    for (key, value) in parse(words) {
        assert_eq!(labels.get(&key).map_or("-", String::as_str), value, "{key}");
    }
}

fn named(name: &str, gpu: Gpu) -> Gpu {
    let name = name.into();
    Gpu { name, ..gpu }
}

#[test]
fn a_plain_machine_has_gfds_labels_and_no_others() {
    let facts = HostFacts {
        machine_type: Some("DGXA100 920-23687-2530-000".into()),
        vgpu: Some(Vgpu::Absent),
        ..HostFacts::default()
    };
    let expected = parse(
        "cuda.driver.major=550 cuda.driver.minor=54 cuda.driver.rev=15
         cuda.driver-version.major=550 cuda.driver-version.minor=54
         cuda.driver-version.revision=15 cuda.driver-version.full=550.54.15
         cuda.runtime.major=12 cuda.runtime.minor=4
         cuda.runtime-version.major=12 cuda.runtime-version.minor=4 cuda.runtime-version.full=12.4
         gpu.machine=DGXA100-920-23687-2530-000 gpu.product=NVIDIA-A100-SXM4-40GB gpu.count=2
         gpu.memory=40960 gpu.replicas=1 gpu.sharing-strategy=none gpu.family=ampere
         gpu.compute.major=8 gpu.compute.minor=0 gpu.mode=compute
         mig.capable=true mps.capable=false vgpu.present=false",
    );
    let two = machine([a100(), a100()]);
    assert_eq!(labels(&two, &config(""), &facts), expected);
    assert_eq!(
        labels(&two, &config("flags: {labelsOnly: true}"), &facts),
        expected
    );
    assert_eq!(labels(&machine([]), &config(""), &facts), parse(""));
}

#[test]
fn a_drivers_version_keeps_its_zeros_and_may_lack_a_revision() {
    let mut inventory = machine([a100()]);
    inventory.driver_version = "470.07".into();
    let driver = HostDriver {
        version: "460.16".into(),
        branch: "r460_00".into(),
    };
    let facts = HostFacts {
        vgpu: Some(Vgpu::Present(Some(driver))),
        ..HostFacts::default()
    };
    assert_has(
        &labels(&inventory, &config(""), &facts),
        "cuda.driver.minor=07 cuda.driver.rev= cuda.driver-version.revision= gpu.machine=unknown
         vgpu.present=true vgpu.host-driver-version=460.16 vgpu.host-driver-branch=r460_00",
    );
}

#[test]
fn text_is_cleaned_as_gfd_does_and_then_made_valid() {
    for (text, value) in [
        ("NVIDIA TITAN X (Pascal)", "NVIDIA-TITAN-X-Pascal"),
        (
            "Standard PC (i440FX + PIIX, 1996)",
            "Standard-PC-i440FX-PIIX-1996",
        ),
        ("  a [ / b\t_c ].d ", "a-b_c-.d"),
        ("To be filled by O.E.M.", "To-be-filled-by-O.E.M"),
        ("(é)", ""),
    ] {
        assert_eq!(label_value(text, ""), value);
    }
}

#[test]
fn a_long_model_is_shortened_and_its_profile_stays() {
    let mut device = slice(1);
    device.attributes.memory_mib = 24192;
    let gpu = Gpu {
        name: "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition".into(),
        memory_bytes: Some(97887 << 20),
        mig: Mig::Enabled(vec![device]),
        ..a100()
    };
    let model = "gpu.product=NVIDIA-RTX-PRO-6000-Blackwell-Max-Q-Workstation";
    assert_has(&labels_of([gpu.clone()], ""), &format!("{model}-Edition"));
    assert_has(
        &labels_of([gpu], SINGLE),
        &format!("{model}-Edi-MIG-1g.24gb"),
    );
}

#[test]
fn a_gpu_that_does_not_report_its_memory_has_no_such_label() {
    let gb10 = Gpu {
        memory_bytes: None,
        compute_capability: Some((12, 1)),
        mig: Mig::Unsupported,
        ..named("NVIDIA GB10", a100())
    };
    let words = "gpu.memory=- gpu.count=1 gpu.family=blackwell mig.capable=false";
    assert_has(&labels_of([gb10], ""), words);
}

#[test]
fn a_display_gpu_does_not_speak_for_the_node_wherever_it_sits() {
    for place in 0..5 {
        let mut gpus = vec![a100(); 4];
        let display = Gpu {
            pci_class: Some(VGA_CONTROLLER),
            memory_bytes: Some(2 << 30),
            compute_capability: Some((7, 5)),
            ..named("NVIDIA T400", a100())
        };
        gpus.insert(place, display);
        assert_has(
            &labels_of(gpus, ""),
            "gpu.product=NVIDIA-A100-SXM4-40GB gpu.count=4 gpu.memory=40960 gpu.family=ampere
             gpu.mode=unknown",
        );
    }
}

#[test]
fn the_display_of_a_dgx_station_is_not_counted() {
    let gpus = [with_mig(&[1]), named("NVIDIA DGX Display", Gpu::default())];
    assert_eq!(
        labels_of(gpus.clone(), SINGLE),
        labels_of([with_mig(&[1])], SINGLE)
    );
    assert_eq!(
        features(&machine(gpus), &[].into()),
        features(&machine([with_mig(&[1])]), &[].into())
    );
}

#[test]
fn families_change_at_the_right_capability() {
    let families = [(7, 2), (7, 5), (8, 7), (8, 9), (10, 3), (11, 0), (13, 0)].map(family);
    let expected = "volta turing ampere ada-lovelace blackwell undefined rubin";
    assert_eq!(families.join(" "), expected);
}

#[test]
fn a_clique_is_named_if_all_attached_gpus_agree() {
    let attached = |clique: &str| Gpu {
        clique: Some(clique.into()),
        ..a100()
    };
    let agreeing = [attached("ab.1"), a100(), attached("ab.1")];
    assert_has(&labels_of(agreeing, ""), "gpu.clique=ab.1");
    assert_has(
        &labels_of([attached("ab.1"), attached("ab.2")], ""),
        "gpu.clique=-",
    );
}

#[test]
fn sharing_shows_as_it_does_in_gfd() {
    let shared = |way: &str, keys: &str, entry: &str| {
        let text = format!("sharing: {{{way}: {{{keys} resources: [{{replicas: 4, {entry}}}]}}}}");
        labels_of([named("T4", a100())], &text)
    };
    let sliced = "gpu.count=1 gpu.replicas=4 gpu.sharing-strategy=time-slicing mps.capable=false";
    let marked = shared("timeSlicing", "", "name: gpu");
    assert_has(&marked, &format!("{sliced} gpu.product=T4-SHARED"));
    assert_has(
        &shared("timeSlicing", "", "name: gpu, rename: part"),
        &format!("{sliced} gpu.product=T4 part.count=1 part.replicas=4 part.product=T4"),
    );
    let some = |keys: &str| {
        let text = format!(
            "sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: 3, devices: [0], {keys}}}]}}}}"
        );
        labels_of(vec![named("T4", a100()); 2], &text)
    };
    assert_has(
        &some(""),
        "gpu.count=2 gpu.replicas=1 gpu.product=T4-SHARED gpu.sharing-strategy=time-slicing",
    );
    assert_has(
        &some("rename: part"),
        "gpu.count=2 gpu.replicas=1 gpu.product=T4 gpu.sharing-strategy=none part.count=1 part.replicas=3 part.sharing-strategy=time-slicing",
    );
    let renamed = shared("timeSlicing", "renameByDefault: true,", "name: gpu");
    assert_has(&renamed, &format!("{sliced} gpu.product=T4"));
    assert_has(
        &shared("mps", "", "name: gpu"),
        "gpu.product=T4-SHARED gpu.sharing-strategy=mps mps.capable=true",
    );
    assert_has(
        &shared("mps", "", "name: other"),
        "gpu.product=T4 gpu.replicas=1 gpu.sharing-strategy=none mps.capable=true",
    );
}

#[test]
fn single_describes_the_mig_devices_in_place_of_the_gpus() {
    let sharing = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}";
    assert_has(
        &labels_of(
            [with_mig(&[3, 3]), with_mig(&[3])],
            &format!("{SINGLE}{sharing}"),
        ),
        "mig.strategy=single gpu.product=NVIDIA-A100-SXM4-40GB-MIG-3g.20gb-SHARED gpu.count=3
         gpu.replicas=2 gpu.memory=20096 gpu.multiprocessors=42 gpu.slices.gi=3 gpu.slices.ci=3
         gpu.engines.copy=3 gpu.engines.decoder=2 gpu.engines.encoder=0 gpu.engines.jpeg=0
         gpu.engines.ofa=0 gpu.family=ampere",
    );
    let words = "mig.strategy=single gpu.product=NVIDIA-A100-SXM4-40GB gpu.slices.gi=-";
    assert_has(&labels_of([a100()], SINGLE), words);
    for invalid in [
        [with_mig(&[1]), a100()],
        [with_mig(&[1]), with_mig(&[])],
        [with_mig(&[1]), with_mig(&[2])],
    ] {
        assert_has(
            &labels_of(invalid, SINGLE),
            "gpu.product=NVIDIA-A100-SXM4-40GB-MIG-INVALID gpu.count=0 gpu.replicas=0 gpu.memory=0
             gpu.sharing-strategy= gpu.family=ampere",
        );
    }
}

#[test]
fn mixed_describes_each_profile_beside_the_gpus() {
    let media = MigDevice {
        profile_constant: 7,
        ..slice(1)
    };
    let gpu = Gpu {
        mig: Mig::Enabled(vec![slice(1), slice(1), media]),
        ..a100()
    };
    assert_has(
        &labels_of([gpu.clone()], MIXED),
        "mig.strategy=mixed gpu.count=1 gpu.replicas=0 gpu.sharing-strategy=none gpu.memory=40960
         mig-1g.5gb.count=2 mig-1g.5gb.replicas=1 mig-1g.5gb.memory=4864 mig-1g.5gb.me.count=1
         mig-1g.5gb.me.product=NVIDIA-A100-SXM4-40GB-MIG-1g.5gb.me",
    );
    assert_has(
        &labels_of([gpu.clone(), a100()], MIXED),
        "gpu.count=2 gpu.replicas=1",
    );
    assert_has(
        &labels_of([gpu], ""),
        "mig.strategy=- mig-1g.5gb.count=- gpu.replicas=0",
    );
}

#[test]
fn rules_see_each_gpu() {
    let bare = named("GRID (x)", Gpu::default());
    let fault = |repair| health::Unhealthy {
        repair,
        ..Default::default()
    };
    let unhealthy = [
        ("MIG-0-0", Repair::Reset),
        ("GPU-1", Repair::None),
        ("0000:07:00.0", Repair::Inspect),
    ];
    let unhealthy = unhealthy
        .map(|(id, repair)| (id.into(), fault(repair)))
        .into();
    let instances = features(&machine([with_mig(&[1]), bare]), &unhealthy).instances;
    let expected = serde_json::json!([
        {
            "product": "NVIDIA-A100-SXM4-40GB", "family": "ampere", "compute_major": "8",
            "compute_minor": "0", "memory": "40960", "mig": "enabled", "numa_node": "0",
            "health": "unhealthy", "repair": "reset",
        },
        {"product": "GRID-x", "mig": "unsupported", "numa_node": "1", "health": "healthy", "repair": "none"},
        {"health": "unhealthy", "repair": "inspect"},
    ]);
    assert_eq!(serde_json::to_value(instances).unwrap(), expected);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_label_is_valid_whatever_the_machine_says(
        mut inventory in any_machine(),
        config in any_config(),
        text in "[a-zA-Z0-9 ._()é\n-]{0,90}",
        memory_bytes: Option<u64>,
    ) {
        inventory.driver_version.clone_from(&text);
        for gpu in &mut inventory.gpus {
            (gpu.name, gpu.clique) = (text.clone(), Some(text.clone()));
            gpu.memory_bytes = memory_bytes;
        }
        let facts = HostFacts { machine_type: Some(text), ..HostFacts::default() };
        let labels = labels(&inventory, &config, &facts);
        prop_assert_eq!(labels.contains_key("nvidia.com/gpu.product"), !inventory.gpus.is_empty());
        for (key, value) in labels {
            prop_assert_eq!(names::check_key(&key).and(names::check_value(&value)), Ok(()), "{}={}", key, value);
        }
    }
}
