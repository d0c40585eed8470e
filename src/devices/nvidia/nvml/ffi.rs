//! Every call into NVML.
//!
//! What makes it sound: the signatures are generated from nvml.h; NVML is thread-safe; the library
//! is never shut down or unloaded, so no handle outlives it; and each output is a C type for which
//! all zeroes is a value.
#![expect(unsafe_code, reason = "NVML is a C library")]

use std::{mem, ops::Deref, path::Path};

use nvml_wrapper_sys::bindings::{self as sys, NvmlLib};

use super::error::{Error, FUNCTION_NOT_FOUND, INVALID_ARGUMENT, Result, VERSION_MISMATCH};
use super::protocol::RowRemaps;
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

/// What the `version` field of a struct `T` must hold.
const fn struct_version<T>(version: u32) -> u32 {
    #[expect(
        clippy::cast_possible_truncation,
        reason = "a struct of NVML's is small"
    )]
    let size = size_of::<T>() as u32;
    version << 24 | size
}

/// The bindings' functions, and those that are too new for them.
#[expect(non_snake_case, reason = "a field has its function's name")]
struct Functions {
    bound: NvmlLib,
    /// Its output is a struct of one `unsigned int`.
    nvmlDeviceGetUnrepairableMemoryFlag_v1: std::result::Result<
        unsafe extern "C" fn(sys::nvmlDevice_t, *mut u32) -> sys::nvmlReturn_t,
        libloading::Error,
    >,
}

impl Functions {
    fn load(file: &Path) -> std::result::Result<Self, libloading::Error> {
        let library = unsafe { libloading::Library::new(file) }?;
        let unrepairable = unsafe { library.get(b"nvmlDeviceGetUnrepairableMemoryFlag_v1\0") };
        Ok(Self {
            nvmlDeviceGetUnrepairableMemoryFlag_v1: unrepairable.map(|symbol| *symbol),
            bound: unsafe { NvmlLib::from_library(library) }?,
        })
    }
}

impl Deref for Functions {
    type Target = NvmlLib;

    fn deref(&self) -> &NvmlLib {
        &self.bound
    }
}

#[derive(Clone, Copy)]
pub struct Nvml(&'static Functions);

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
        let library = Functions::load(library).map_err(|error| text::causes(&error))?;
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

    pub fn brand(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetBrand(self.1))
    }

    pub fn architecture(self) -> Result<u32> {
        get!(self.0, nvmlDeviceGetArchitecture(self.1))
    }

    pub fn addressing_mode(self) -> Result<u32> {
        let mut mode = sys::nvmlDeviceAddressingMode_v1_t {
            version: struct_version::<sys::nvmlDeviceAddressingMode_v1_t>(1),
            value: 0,
        };
        call!(self.0, nvmlDeviceGetAddressingMode(self.1, &raw mut mode)).map(|()| mode.value)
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

    /// Asks for the newest version of the struct that the driver knows. The fields that this version
    /// lacks are 0.
    pub fn fabric(self) -> Result<sys::nvmlGpuFabricInfo_v3_t> {
        let mut info: sys::nvmlGpuFabricInfo_v3_t = unsafe { mem::zeroed() };
        // Each version of the struct begins with the one before.
        for version in [
            struct_version::<sys::nvmlGpuFabricInfo_v3_t>(3),
            struct_version::<sys::nvmlGpuFabricInfo_v2_t>(2),
        ] {
            info.version = version;
            match call!(self.0, nvmlDeviceGetGpuFabricInfoV(self.1, &raw mut info)) {
                Err(Error {
                    code: VERSION_MISMATCH | INVALID_ARGUMENT | FUNCTION_NOT_FOUND,
                    ..
                }) => {}
                result => return result.map(|()| info),
            }
        }
        let first: sys::nvmlGpuFabricInfo_t = get!(self.0, nvmlDeviceGetGpuFabricInfo(self.1))?;
        Ok(sys::nvmlGpuFabricInfo_v3_t {
            clusterUuid: first.clusterUuid,
            status: first.status,
            cliqueId: first.cliqueId,
            state: first.state,
            ..unsafe { mem::zeroed() }
        })
    }

    /// The value of one of NVML's fields, if the GPU has it and it is an unsigned number.
    pub fn field(self, id: u32) -> Result<Option<u64>> {
        let mut field = sys::nvmlFieldValue_t {
            fieldId: id,
            ..unsafe { mem::zeroed() }
        };
        call!(self.0, nvmlDeviceGetFieldValues(self.1, 1, &raw mut field))?;
        Ok(match field.valueType {
            _ if field.nvmlReturn != 0 => None,
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT => {
                Some(unsafe { field.value.uiVal }.into())
            }
            sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG
            | sys::nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG => {
                Some(unsafe { field.value.ullVal })
            }
            _ => None,
        })
    }

    /// The uncorrected ECC errors since the last reset.
    pub fn uncorrected_errors(self) -> Result<u64> {
        let kind = sys::nvmlMemoryErrorType_enum_NVML_MEMORY_ERROR_TYPE_UNCORRECTED;
        let counter = sys::nvmlEccCounterType_enum_NVML_VOLATILE_ECC;
        get!(self.0, nvmlDeviceGetTotalEccErrors(self.1, kind, counter))
    }

    /// Not supported while there are MIG instances.
    pub fn row_remaps(self) -> Result<RowRemaps> {
        let (mut correctable, mut uncorrectable, mut pending) = (0, 0, 0);
        let failed: u32 = get!(
            self.0,
            nvmlDeviceGetRemappedRows(
                self.1,
                &raw mut correctable,
                &raw mut uncorrectable,
                &raw mut pending
            )
        )?;
        Ok(RowRemaps {
            uncorrectable: uncorrectable.into(),
            pending: pending != 0,
            failed: failed != 0,
        })
    }

    pub fn is_sram_threshold_exceeded(self) -> Result<bool> {
        let mut status = sys::nvmlEccSramErrorStatus_t {
            version: struct_version::<sys::nvmlEccSramErrorStatus_t>(1),
            ..unsafe { mem::zeroed() }
        };
        call!(
            self.0,
            nvmlDeviceGetSramEccErrorStatus(self.1, &raw mut status)
        )?;
        Ok(status.bThresholdExceeded != 0)
    }

    pub fn has_unrepairable_memory(self) -> Result<bool> {
        get!(self.0, nvmlDeviceGetUnrepairableMemoryFlag_v1(self.1)).map(|flag: u32| flag != 0)
    }

    /// Older drivers have only the second name, which newer ones deprecate.
    pub fn clock_events(self) -> Result<u64> {
        if self.0.0.nvmlDeviceGetCurrentClocksEventReasons.is_ok() {
            get!(self.0, nvmlDeviceGetCurrentClocksEventReasons(self.1))
        } else {
            get!(self.0, nvmlDeviceGetCurrentClocksThrottleReasons(self.1))
        }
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
