//! Every call into NVML.
//!
//! What makes it sound: the signatures are generated from nvml.h; NVML is thread-safe; the library
//! is never shut down or unloaded, so no handle outlives it; and each output is a C type for which
//! all zeroes is a value.
#![expect(unsafe_code, reason = "NVML is a C library")]

use std::{mem, path::Path};

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib};

use super::error::{Error, FUNCTION_NOT_FOUND, Result};
use crate::text;

/// The longest name, UUID or version, with its NUL.
const TEXT_BYTES: u32 = 96;

/// Goes through the field, since the bindings' methods panic on a function that the driver lacks.
macro_rules! call {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {{
        let code = match $nvml.0.$function {
            Ok(function) => unsafe { function($($argument),*) },
            Err(_) => FUNCTION_NOT_FOUND,
        };
        let function = stringify!($function);
        if code == 0 { Ok(()) } else { Err(Error { function, code }) }
    }};
}

/// Calls a function whose last argument is its output.
macro_rules! get {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {{
        let mut output = unsafe { mem::zeroed() };
        call!($nvml, $function($($argument,)* &raw mut output)).map(|()| output)
    }};
}

/// Calls a function whose last arguments are a buffer and its length.
macro_rules! get_text {
    ($nvml:expr, $function:ident($($argument:expr),*)) => {{
        let mut buffer = [0; TEXT_BYTES as usize];
        call!($nvml, $function($($argument,)* buffer.as_mut_ptr(), TEXT_BYTES))
            .map(|()| c_text(&buffer))
    }};
}

fn c_text(characters: &[std::ffi::c_char]) -> String {
    let bytes = characters
        .iter()
        .map(|character| character.to_ne_bytes()[0]);
    let bytes: Vec<_> = bytes.take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// As sysfs has it. NVML gives the domain eight digits, and uses upper case.
fn bus_id(info: &sys::nvmlPciInfo_t) -> String {
    let id = c_text(&info.busId).to_lowercase();
    match id.split_once(':') {
        Some((domain, rest)) => format!("{:0>4}:{rest}", domain.trim_start_matches('0')),
        None => id,
    }
}

#[derive(Clone, Copy)]
pub struct Nvml(&'static NvmlLib);

/// A GPU or a MIG device.
#[derive(Clone, Copy)]
pub struct NvmlDevice(Nvml, sys::nvmlDevice_t);

// SAFETY: a handle is a token that any thread may pass to NVML.
unsafe impl Send for NvmlDevice {}

pub struct EventSet(Nvml, sys::nvmlEventSet_t);

// SAFETY: as for a device.
unsafe impl Send for EventSet {}

impl Nvml {
    pub fn open(library: &Path) -> std::result::Result<Self, String> {
        let library = unsafe { NvmlLib::new(library) }.map_err(|error| text::causes(&error))?;
        let nvml = Self(Box::leak(Box::new(library)));
        call!(nvml, nvmlInit_v2()).map_err(|error| error.to_string())?;
        Ok(nvml)
    }

    pub fn driver_version(self) -> Result<String> {
        get_text!(self, nvmlSystemGetDriverVersion())
    }

    pub fn cuda_version(self) -> Result<u32> {
        get!(self, nvmlSystemGetCudaDriverVersion()).map(i32::cast_unsigned)
    }

    pub fn gpu_count(self) -> Result<u32> {
        get!(self, nvmlDeviceGetCount_v2())
    }

    pub fn gpu(self, index: u32) -> Result<NvmlDevice> {
        get!(self, nvmlDeviceGetHandleByIndex_v2(index)).map(|handle| NvmlDevice(self, handle))
    }
}

impl NvmlDevice {
    pub fn is(self, other: Self) -> bool {
        self.1 == other.1
    }

    pub fn uuid(self) -> Result<String> {
        get_text!(self.0, nvmlDeviceGetUUID(self.1))
    }

    pub fn name(self) -> Result<String> {
        get_text!(self.0, nvmlDeviceGetName(self.1))
    }

    pub fn minor(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetMinorNumber(self.1))
    }

    pub fn bus_id(self) -> Result<String> {
        get!(self.0, nvmlDeviceGetPciInfo_v3(self.1)).map(|info| bus_id(&info))
    }

    /// Needs privileges while MIG is on.
    pub fn memory(self) -> Result<sys::nvmlMemory_t> {
        get!(self.0, nvmlDeviceGetMemoryInfo(self.1))
    }

    pub fn compute_capability(self) -> Result<(u32, u32)> {
        let mut major = 0;
        let minor: i32 = get!(
            self.0,
            nvmlDeviceGetCudaComputeCapability(self.1, &raw mut major)
        )?;
        Ok((major.cast_unsigned(), minor.cast_unsigned()))
    }

    /// NVML has deprecated the first of these calls, and older drivers lack the second.
    pub fn fabric(self) -> Result<sys::nvmlGpuFabricInfo_t> {
        // The version, and the size of its struct.
        const V2: u32 = (2 << 24) + 36;
        const { assert!(size_of::<sys::nvmlGpuFabricInfo_v2_t>() == 36) };
        if self.0.0.nvmlDeviceGetGpuFabricInfo.is_ok() {
            return get!(self.0, nvmlDeviceGetGpuFabricInfo(self.1));
        }
        // Each version of the struct begins with the one before.
        let mut info = sys::nvmlGpuFabricInfoV_t {
            version: V2,
            ..unsafe { mem::zeroed() }
        };
        call!(self.0, nvmlDeviceGetGpuFabricInfoV(self.1, &raw mut info))?;
        Ok(sys::nvmlGpuFabricInfo_t {
            clusterUuid: info.clusterUuid,
            status: info.status,
            cliqueId: info.cliqueId,
            state: info.state,
        })
    }

    /// An `nvmlDeviceGpuRecoveryAction_t`, if the driver knows of those.
    pub fn recovery_action(self) -> Result<Option<u32>> {
        let mut field = sys::nvmlFieldValue_t {
            fieldId: sys::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION,
            ..unsafe { mem::zeroed() }
        };
        call!(self.0, nvmlDeviceGetFieldValues(self.1, 1, &raw mut field))?;
        Ok((field.nvmlReturn == 0).then_some(unsafe { field.value.uiVal }))
    }

    pub fn common_ancestor(self, other: Self) -> Result<sys::nvmlGpuTopologyLevel_t> {
        get!(self.0, nvmlDeviceGetTopologyCommonAncestor(self.1, other.1))
    }

    pub fn is_nvlink_active(self, link: u32) -> Result<bool> {
        get!(self.0, nvmlDeviceGetNvLinkState(self.1, link)).map(|state: u32| state == 1)
    }

    pub fn nvlink_peer(self, link: u32) -> Result<String> {
        get!(self.0, nvmlDeviceGetNvLinkRemotePciInfo_v2(self.1, link)).map(|info| bus_id(&info))
    }

    /// The mode in force, and not the one that waits for a reset.
    pub fn is_mig_enabled(self) -> Result<bool> {
        let mut current = 0;
        let _pending: u32 = get!(self.0, nvmlDeviceGetMigMode(self.1, &raw mut current))?;
        Ok(current == sys::NVML_DEVICE_MIG_ENABLE)
    }

    pub fn mig_slots(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetMaxMigDeviceCount(self.1))
    }

    pub fn mig_device(self, index: u32) -> Result<Self> {
        get!(self.0, nvmlDeviceGetMigDeviceHandleByIndex(self.1, index))
            .map(|handle| Self(self.0, handle))
    }

    pub fn attributes(self) -> Result<sys::nvmlDeviceAttributes_t> {
        get!(self.0, nvmlDeviceGetAttributes_v2(self.1))
    }

    pub fn gpu_instance(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetGpuInstanceId(self.1))
    }

    pub fn compute_instance(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetComputeInstanceId(self.1))
    }

    /// Needs privileges.
    pub fn gpu_instance_info(self, id: u32) -> Result<sys::nvmlGpuInstanceInfo_t> {
        let instance = get!(self.0, nvmlDeviceGetGpuInstanceById(self.1, id))?;
        get!(self.0, nvmlGpuInstanceGetInfo(instance))
    }

    pub fn profile(self, constant: u32) -> Result<sys::nvmlGpuInstanceProfileInfo_t> {
        get!(
            self.0,
            nvmlDeviceGetGpuInstanceProfileInfo(self.1, constant)
        )
    }

    /// Subscribes to those of `types` that the GPU has, if it has any.
    pub fn subscribe(self, types: u64) -> Result<Option<EventSet>> {
        let supported: u64 = get!(self.0, nvmlDeviceGetSupportedEventTypes(self.1))?;
        if types & supported == 0 {
            return Ok(None);
        }
        let set = EventSet(self.0, get!(self.0, nvmlEventSetCreate())?);
        call!(
            self.0,
            nvmlDeviceRegisterEvents(self.1, types & supported, set.1)
        )?;
        Ok(Some(set))
    }
}

impl EventSet {
    pub fn wait(&self, timeout_ms: u32) -> Result<(NvmlDevice, sys::nvmlEventData_t)> {
        let mut event = unsafe { mem::zeroed() };
        call!(
            self.0,
            nvmlEventSetWait_v2(self.1, &raw mut event, timeout_ms)
        )
        .map(|()| (NvmlDevice(self.0, event.device), event))
    }
}

impl Drop for EventSet {
    fn drop(&mut self) {
        let _ = call!(self.0, nvmlEventSetFree(self.1));
    }
}
