//! One probe of one GPU.

use nvml_wrapper_sys::bindings as sys;

use super::{
    error::{Error, INVALID_ARGUMENT, NO_PERMISSION, NOT_FOUND, Result, optional},
    ffi::NvmlDevice,
    health,
    protocol::{GpuField, GpuSample, Recovery},
};
use crate::devices::nvidia::inventory::{Gpu, Mig, MigAttributes, MigDevice, MigPlacement};

/// A GPU has at most 8 MIG devices and 18 profiles today.
const MAX_MIG_DEVICES: u32 = 64;
const MAX_PROFILES: u32 = 64;

/// Fails unless the GPU can be named, and all its MIG devices too.
pub fn gpu(device: NvmlDevice, index: u32) -> Result<GpuSample> {
    let mut sample = GpuSample::default();
    // NVML can answer most other queries from its own memory, even for a GPU that is lost.
    let memory = match optional(device.memory(), &[]) {
        Err(error) if error.code != NO_PERMISSION => return Err(error),
        memory => sample.tolerate(GpuField::Memory, memory)?,
    };
    let compute_capability = optional(device.compute_capability(), &[]);
    let fabric = sample.tolerate(GpuField::Clique, optional(device.fabric(), &[]))?;
    sample.gpu = Gpu {
        index,
        uuid: device.uuid()?,
        name: device.name()?,
        bus_id: optional(device.bus_id(), &[])?.unwrap_or_default(),
        minor: sample.tolerate(GpuField::Minor, optional(device.minor(), &[]))?,
        memory_bytes: memory.map(|memory| memory.total),
        compute_capability: sample.tolerate(GpuField::ComputeCapability, compute_capability)?,
        clique: fabric.and_then(|fabric| sample.clique(&fabric)),
        brand: device.brand().ok(),
        architecture: device.architecture().ok(),
        addressing_mode: device.addressing_mode().ok(),
        mig: mig(device)?,
        ..Gpu::default()
    };
    sample.readings = health::read(device, fabric.as_ref(), &mut sample.warnings)?;
    sample.recovery = sample.readings.recovery_action.map(Recovery::of_action);
    Ok(sample)
}

impl GpuSample {
    /// For a field that a GPU can be used without.
    fn tolerate<T>(&mut self, field: GpuField, result: Result<Option<T>>) -> Result<Option<T>> {
        match result {
            Err(error) if !error.is_gpu_failure() => {
                self.unread.push(field);
                self.warnings.push(error.to_string());
                Ok(None)
            }
            result => result,
        }
    }

    fn clique(&mut self, fabric: &sys::nvmlGpuFabricInfo_v3_t) -> Option<String> {
        let cluster = u128::from_be_bytes(fabric.clusterUuid);
        match u32::from(fabric.state) {
            sys::NVML_GPU_FABRIC_STATE_COMPLETED if fabric.status == 0 && cluster != 0 => {
                let mut uuid = format!("{cluster:032x}");
                for at in [20, 16, 12, 8] {
                    uuid.insert(at, '-');
                }
                Some(format!("{uuid}.{}", fabric.cliqueId))
            }
            // As after every boot, until the fabric manager is up.
            sys::NVML_GPU_FABRIC_STATE_NOT_STARTED | sys::NVML_GPU_FABRIC_STATE_IN_PROGRESS => {
                self.unread.push(GpuField::Clique);
                None
            }
            // A failed registration is a fault, and says nothing of where the GPU belongs.
            sys::NVML_GPU_FABRIC_STATE_COMPLETED if fabric.status != 0 => {
                self.unread.push(GpuField::Clique);
                None
            }
            _ => None,
        }
    }
}

fn mig(gpu: NvmlDevice) -> Result<Mig> {
    match optional(gpu.is_mig_enabled(), &[])? {
        None => return Ok(Mig::Unsupported),
        Some(false) => return Ok(Mig::Disabled),
        Some(true) => {}
    }
    let mut devices = Vec::new();
    for index in 0..gpu.mig_slots()?.min(MAX_MIG_DEVICES) {
        if let Some(device) = optional(gpu.mig_device(index), &[NOT_FOUND, INVALID_ARGUMENT])? {
            devices.push(mig_device(gpu, device, index)?);
        }
    }
    Ok(Mig::Enabled(devices))
}

fn mig_device(gpu: NvmlDevice, device: NvmlDevice, index: u32) -> Result<MigDevice> {
    let gpu_instance = device.gpu_instance()?;
    let attributes = device.attributes()?;
    let instance = gpu.gpu_instance_info(gpu_instance)?;
    Ok(MigDevice {
        index,
        uuid: device.uuid()?,
        gpu_instance,
        compute_instance: device.compute_instance()?,
        profile_constant: profile_constant(gpu, instance.profileId)?,
        placement: Some(MigPlacement {
            profile_id: instance.profileId,
            start: instance.placement.start,
            size: instance.placement.size,
        }),
        attributes: MigAttributes {
            memory_mib: attributes.memorySizeMB,
            multiprocessors: attributes.multiprocessorCount,
            gpu_slices: attributes.gpuInstanceSliceCount,
            compute_slices: attributes.computeInstanceSliceCount,
            copy_engines: attributes.sharedCopyEngineCount,
            decoders: attributes.sharedDecoderCount,
            encoders: attributes.sharedEncoderCount,
            jpeg_engines: attributes.sharedJpegCount,
            ofa_engines: attributes.sharedOfaCount,
        },
    })
}

/// An instance names its profile by an ID that differs from model to model.
fn profile_constant(gpu: NvmlDevice, id: u32) -> Result<u32> {
    for constant in 0..MAX_PROFILES {
        let profile = optional(gpu.profile(constant), &[INVALID_ARGUMENT])?;
        if profile.is_some_and(|profile| profile.id == id) {
            return Ok(constant);
        }
    }
    Err(Error {
        function: "nvmlDeviceGetGpuInstanceProfileInfo",
        code: NOT_FOUND,
    })
}
