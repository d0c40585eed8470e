//! The answers that a [`Machine`] gives, in the form that `library.rs` reads. Structs are laid out
//! here from nvml.h, and not with the bindings that the product uses.

use std::{collections::BTreeMap, fmt::Write};

use data_encoding::HEXLOWER;

use super::{Failure, Gpu, Health, Machine, Mig};

const NOT_SUPPORTED: u32 = 3;
const NO_PERMISSION: u32 = 4;
const NOT_FOUND: u32 = 6;
/// A struct's `version` field has its size, and its version in the top byte.
const VERSION: u64 = 1 << 24;
const VERSION_MISMATCH: u32 = 25;
const RETIRED_DBE_FIELD: u64 = 30;
const PCIE_REPLAYS_FIELD: u64 = 94;
const REMAP_FAILURE_FIELD: u64 = 145;
const RECOVERY_ACTION_FIELD: u64 = 230;
pub const XID: u64 = 8;
pub const DOUBLE_BIT_ECC: u64 = 2;

/// A GPU's handle. The low byte is 0, and is set in the handles of its MIG devices and instances.
fn handle(slot: u8) -> u64 {
    (u64::from(slot) + 1) << 8
}

fn u32s(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|it| it.to_ne_bytes()).collect()
}

fn u64s(numbers: &[u64]) -> Vec<u8> {
    numbers.iter().flat_map(|it| it.to_ne_bytes()).collect()
}

fn text(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}

fn pci_info(bus_id: &str) -> Vec<u8> {
    let bus_id = bus_id.to_uppercase();
    let number = |at: std::ops::Range<usize>| u32::from_str_radix(&bus_id[at], 16).unwrap();
    [
        format!("{bus_id:\0<16}").into_bytes(),
        u32s(&[number(0..4), number(5..7), number(8..10), 0x20b0_10de, 0]),
        format!("0000{bus_id:\0<28}").into_bytes(),
    ]
    .concat()
}

/// The table's line for an event. `instance` holds the IDs of the GPU instance and the compute
/// instance.
pub fn event(gpu: &Gpu, kind: u64, data: u64, instance: [u32; 2]) -> String {
    let event = [u64s(&[handle(gpu.slot), kind, data]), u32s(&instance)].concat();
    format!("event={}\n", HEXLOWER.encode(&event))
}

pub fn render(machine: &Machine) -> String {
    let mut table = Table("\n".into());
    let gpus: Vec<_> = machine
        .gpus
        .iter()
        .filter(|gpu| gpu.driver == "nvidia")
        .collect();
    let handles: Vec<_> = gpus.iter().map(|gpu| handle(gpu.slot)).collect();
    table.failures(&machine.failures, "*");
    table.ok("Init", &[], u64s(&handles));
    for call in ["Count", "EventSetCreate", "EventSetWait"] {
        table.ok(call, &[], Vec::new());
    }
    table.ok("DriverVersion", &[], text(&machine.driver_version));
    table.ok("CudaDriverVersion", &[], u32s(&[machine.cuda_version]));
    for gpu in gpus {
        table.gpu(gpu, machine.privileged);
        table.links(gpu, machine);
        table.mig(gpu, machine.privileged);
    }
    table.0
}

struct Table(String);

impl Table {
    fn answer(&mut self, call: &str, arguments: &[u64], answer: Result<Vec<Vec<u8>>, u32>) {
        let mut fields = vec![answer.as_ref().err().unwrap_or(&0).to_string()];
        fields.extend(
            answer
                .into_iter()
                .flatten()
                .map(|bytes| HEXLOWER.encode(&bytes)),
        );
        writeln!(self.0, "{call} {arguments:?}={}", fields.join(" ")).unwrap();
    }

    fn ok(&mut self, call: &str, arguments: &[u64], output: Vec<u8>) {
        self.answer(call, arguments, Ok(vec![output]));
    }

    fn maybe(&mut self, call: &str, arguments: &[u64], output: Option<Vec<u8>>) {
        self.answer(
            call,
            arguments,
            output.map(|it| vec![it]).ok_or(NOT_SUPPORTED),
        );
    }

    fn failures(&mut self, failures: &BTreeMap<&str, Failure>, gpu: &str) {
        for (call, failure) in failures {
            let answer = match failure {
                Failure::Fail(code) => code.to_string(),
                other => format!("{other:?}").to_lowercase(),
            };
            writeln!(self.0, "! {call} {gpu}={answer}").unwrap();
        }
    }

    fn gpu(&mut self, gpu: &Gpu, privileged: bool) {
        let this = [handle(gpu.slot)];
        self.failures(&gpu.failures, &(this[0] >> 8).to_string());
        self.ok("HandleByIndex", &this, u64s(&this));
        self.ok("UUID", &this, text(&gpu.uuid));
        self.ok("Name", &this, text(&gpu.name));
        self.ok("MinorNumber", &this, u32s(&[gpu.slot.into()]));
        self.ok("PciInfo", &this, pci_info(&gpu.bus_id));
        self.ok(
            "SupportedEventTypes",
            &this,
            u64s(&[XID | DOUBLE_BIT_ECC | 1]),
        );
        self.ok("RegisterEvents", &this, Vec::new());
        let (major, minor) = gpu.compute_capability;
        // `NVML_BRAND_NVIDIA`, and Pascal, Ampere or Blackwell.
        self.ok("Brand", &this, u32s(&[14]));
        let architecture = match major {
            6 => 4,
            8 => 7,
            _ => 10,
        };
        self.ok("Architecture", &this, u32s(&[architecture]));
        self.answer(
            "CudaComputeCapability",
            &this,
            Ok(vec![u32s(&[major]), u32s(&[minor])]),
        );
        if matches!(gpu.mig, Mig::Enabled(_)) && !privileged {
            self.answer("MemoryInfo", &this, Err(NO_PERMISSION));
        } else {
            let memory = gpu
                .memory_mib
                .map(|mib| u64s(&[mib << 20, mib << 19, mib << 19]));
            self.maybe("MemoryInfo", &this, memory);
        }
        self.health(gpu);
    }

    fn health(&mut self, gpu: &Gpu) {
        let (this, health) = (handle(gpu.slot), gpu.health.as_ref());
        // The one-byte state is "completed".
        let fabric = gpu.fabric.map(|(cluster, clique)| {
            let status = health.map_or(0, |it| it.fabric_status);
            [
                cluster.to_be_bytes().into(),
                u32s(&[status, clique]),
                vec![3, 0, 0, 0],
            ]
            .concat()
        });
        self.maybe("GpuFabricInfo", &[this], fabric.clone());
        // Like the drivers of 2024, this knows the struct's second version, and not its third.
        let mask = u32s(&[health.map_or(0, |it| it.fabric_health_mask)]);
        self.maybe(
            "GpuFabricInfoV",
            &[this, 2 * VERSION + 36],
            fabric.map(|it| [it, mask].concat()),
        );
        self.answer(
            "GpuFabricInfoV",
            &[this, 3 * VERSION + 40],
            Err(VERSION_MISMATCH),
        );

        let flag = |is_set: bool| u32s(&[is_set.into()]);
        self.maybe(
            "TotalEccErrors",
            &[this, 1, 0],
            health.map(|it| u64s(&[it.uncorrected_errors])),
        );
        let sram = |it: &Health| [vec![0; 92], flag(it.sram_threshold_exceeded)].concat();
        self.maybe(
            "SramEccErrorStatus",
            &[this, VERSION + 104],
            health.map(sram),
        );
        self.maybe(
            "UnrepairableMemoryFlag",
            &[this],
            health.map(|it| flag(it.unrepairable_memory)),
        );
        self.maybe(
            "CurrentClocksEventReasons",
            &[this],
            health.map(|it| u64s(&[it.clock_events])),
        );
        let remaps = health.filter(|_| gpu.mig_devices().is_empty());
        let remaps = remaps.map(|it| [false, false, false, it.remap_failed].map(flag).into());
        self.answer("RemappedRows", &[this], remaps.ok_or(NOT_SUPPORTED));
        for (id, value) in [
            (RETIRED_DBE_FIELD, health.map(|it| it.retired_pages)),
            (PCIE_REPLAYS_FIELD, health.map(|it| it.pcie_replays)),
            (REMAP_FAILURE_FIELD, health.map(|it| it.remap_failed.into())),
            (RECOVERY_ACTION_FIELD, gpu.recovery_action),
        ] {
            // The call succeeds even if the field is unknown: each field has a code of its own.
            let field = value.map_or([1, NOT_SUPPORTED, 0], |value| [1, 0, value]);
            self.ok("FieldValues", &[this, id], u32s(&field));
        }
    }

    fn links(&mut self, gpu: &Gpu, machine: &Machine) {
        let this = handle(gpu.slot);
        for other in &machine.gpus {
            let level = match () {
                () if gpu.slot / 2 == other.slot / 2 => 10,
                () if gpu.numa_node == other.numa_node => 40,
                () => 50,
            };
            self.ok(
                "TopologyCommonAncestor",
                &[this, handle(other.slot)],
                u32s(&[level]),
            );
        }
        for (link, &slot) in (0..).zip(&gpu.nvlinks) {
            let peer = machine.gpus.iter().find(|other| other.slot == slot);
            let is_down = gpu
                .health
                .as_ref()
                .is_some_and(|it| it.links_down >> link & 1 == 1);
            self.ok(
                "NvLinkState",
                &[this, link],
                u32s(&[(peer.is_some() && !is_down).into()]),
            );
            let info = peer.map(|peer| pci_info(&peer.bus_id));
            self.maybe("NvLinkRemotePciInfo", &[this, link], info);
        }
    }

    fn mig(&mut self, gpu: &Gpu, privileged: bool) {
        let this = handle(gpu.slot);
        let mode = match gpu.mig {
            Mig::Unsupported => Err(NOT_SUPPORTED),
            Mig::Disabled => Ok(0),
            Mig::Enabled(_) => Ok(1),
        };
        self.answer("MigMode", &[this], mode.map(|mode| vec![u32s(&[mode]); 2]));
        self.ok("MaxMigDeviceCount", &[this], u32s(&[7 * mode.unwrap_or(0)]));
        for index in 0..7_u8 {
            let by_index = [this, index.into()];
            let Some(profile) = gpu.mig_devices().get(usize::from(index)) else {
                self.answer("MigDeviceHandleByIndex", &by_index, Err(NOT_FOUND));
                continue;
            };
            let id = u32::from(index) + 1;
            let (device, instance) = ([this + u64::from(id)], [this + 0x80 + u64::from(id)]);
            self.ok("MigDeviceHandleByIndex", &by_index, u64s(&device));
            self.ok("UUID", &device, text(&gpu.mig_uuid(index.into())));
            self.ok("GpuInstanceId", &device, u32s(&[id]));
            self.ok("ComputeInstanceId", &device, u32s(&[0]));
            let (slices, media) = (profile.slices, profile.media_engines);
            let engines = u32s(&[14 * slices, slices, profile.decoders, 0, media, media]);
            let memory = u64s(&[profile.memory_mib]);
            self.ok(
                "Attributes",
                &device,
                [&engines[..], &u32s(&[slices; 2]), &memory].concat(),
            );
            let info = [u32s(&[profile.id, 0, slices, 7 / slices]), engines, memory].concat();
            self.ok(
                "GpuInstanceProfileInfo",
                &[this, profile.constant.into()],
                info,
            );
            let allowed = privileged
                .then(|| vec![u64s(&instance)])
                .ok_or(NO_PERMISSION);
            self.answer("GpuInstanceById", &[this, id.into()], allowed);
            let info = [u64s(&[this]), u32s(&[id, profile.id, index.into(), slices])].concat();
            self.ok("GpuInstanceInfo", &instance, info);
        }
    }
}
