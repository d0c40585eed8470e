//! A stand-in for `libnvidia-ml.so.1`. It knows nothing of GPUs: each call looks its answer up in
//! the file `fake-nvml.table` beside the library, which `table.rs` writes.
//!
//! A line of the table is `KEY=ANSWER`. A key is a function and its numeric arguments. An answer is
//! a return code and then, in hex, the bytes of each output; or `hang`, `hangforever` or `crash`.
#![expect(unsafe_code, reason = "this is a C library")]
#![expect(clippy::unwrap_used, reason = "a test's helpers fail by panicking")]
#![expect(clippy::disallowed_types, reason = "this is built with std alone")]

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process, ptr,
    sync::{Mutex, OnceLock},
    thread::sleep,
    time::Duration,
};

const UNINITIALIZED: u32 = 1;
const INVALID_ARGUMENT: u32 = 2;
const INSUFFICIENT_SIZE: u32 = 7;
const TIMEOUT: u32 = 10;
const POLL_MS: u32 = 50;

/// The GPUs' handles. As in NVML, the list is made once, by `nvmlInit`.
static GPUS: OnceLock<Vec<u8>> = OnceLock::new();
static SUBSCRIPTIONS: Mutex<Vec<Subscription>> = Mutex::new(Vec::new());

struct Subscription {
    set: usize,
    gpu: u64,
    types: u64,
    /// How many of the table's events this subscription has already passed.
    seen: usize,
}

type Out = *mut u8;
type Outputs = Vec<Vec<u8>>;

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> c_int;
}

fn beside_library(name: &str) -> PathBuf {
    let mut info = [ptr::null(); 4];
    // SAFETY: `Dl_info` is four pointers, of which the first is the library's path.
    let library = unsafe {
        dladdr((&raw const GPUS).cast(), &raw mut info);
        CStr::from_ptr(info[0])
    };
    Path::new(library.to_str().unwrap()).with_file_name(name)
}

fn table() -> String {
    fs::read_to_string(beside_library("fake-nvml.table")).unwrap_or_default()
}

fn bytes(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

fn word(bytes: &[u8], index: usize) -> u64 {
    u64::from_ne_bytes(bytes[index * 8..][..8].try_into().unwrap())
}

/// Finds the answer to a call. Lines whose key starts with `!` are injected failures, and take
/// precedence over the normal answer.
fn look_up(function: &str, handles: &[u64], numbers: &[u64]) -> Result<Outputs, u32> {
    if GPUS.get().is_none() && function != "Init" {
        return Err(UNINITIALIZED);
    }
    let gpus = handles.iter().map(|handle| (handle >> 8).to_string());
    let mut keys: Vec<_> = gpus
        .chain(["*".to_owned()])
        .flat_map(|gpu| [format!("! {function} {gpu}"), format!("! * {gpu}")])
        .collect();
    keys.push(format!("{function} {:?}", [handles, numbers].concat()));
    loop {
        let table = table();
        // Injected failures are rare, and a search for each would make every call slow.
        let keys = &keys[if table.contains('!') {
            0
        } else {
            keys.len() - 1
        }..];
        let line = |key: &String| table.split_once(&format!("\n{key}="))?.1.lines().next();
        let mut answer = keys
            .iter()
            .find_map(line)
            .ok_or(INVALID_ARGUMENT)?
            .split(' ');
        match answer.next().unwrap() {
            "hang" => sleep(Duration::from_millis(200)),
            "hangforever" => sleep(Duration::MAX),
            "crash" => process::exit(70),
            "0" => return Ok(answer.map(bytes).collect()),
            code => return Err(code.parse().unwrap()),
        }
    }
}

unsafe fn reply(answer: Result<Outputs, u32>, outs: &[Out]) -> u32 {
    for (bytes, &out) in answer.iter().flatten().zip(outs) {
        // SAFETY: the table's outputs have the sizes that nvml.h gives them.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), out, bytes.len()) };
    }
    answer.err().unwrap_or(0)
}

/// Defines NVML's simple queries. Each row is: symbol, key, (handles; numbers; outputs).
macro_rules! queries {
    ($($symbol:ident $key:literal ($($handle:ident)*; $($number:ident)*; $($out:ident)*))*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $symbol($($handle: u64,)* $($number: u32,)* $($out: Out,)*) -> u32 {
            unsafe { reply(look_up($key, &[$($handle),*], &[$($number.into()),*]), &[$($out),*]) }
        }
    )*};
}

queries! {
    nvmlSystemGetCudaDriverVersion "CudaDriverVersion" (;; version)
    nvmlDeviceGetMinorNumber "MinorNumber" (device;; minor)
    nvmlDeviceGetBrand "Brand" (device;; brand)
    nvmlDeviceGetArchitecture "Architecture" (device;; architecture)
    nvmlDeviceGetPciInfo_v3 "PciInfo" (device;; info)
    nvmlDeviceGetMemoryInfo "MemoryInfo" (device;; info)
    nvmlDeviceGetCudaComputeCapability "CudaComputeCapability" (device;; major minor)
    nvmlDeviceGetGpuFabricInfo "GpuFabricInfo" (device;; info)
    nvmlDeviceGetTotalEccErrors "TotalEccErrors" (device; kind counter; count)
    nvmlDeviceGetRemappedRows "RemappedRows" (device;; correctable uncorrectable pending failed)
    nvmlDeviceGetUnrepairableMemoryFlag_v1 "UnrepairableMemoryFlag" (device;; flag)
    nvmlDeviceGetCurrentClocksEventReasons "CurrentClocksEventReasons" (device;; reasons)
    nvmlDeviceGetSupportedEventTypes "SupportedEventTypes" (device;; types)
    nvmlDeviceGetTopologyCommonAncestor "TopologyCommonAncestor" (device other;; level)
    nvmlDeviceGetNvLinkState "NvLinkState" (device; link; active)
    nvmlDeviceGetNvLinkRemotePciInfo_v2 "NvLinkRemotePciInfo" (device; link; info)
    nvmlDeviceGetMigMode "MigMode" (device;; current pending)
    nvmlDeviceGetMaxMigDeviceCount "MaxMigDeviceCount" (device;; count)
    nvmlDeviceGetMigDeviceHandleByIndex "MigDeviceHandleByIndex" (device; index; handle)
    nvmlDeviceGetAttributes_v2 "Attributes" (device;; attributes)
    nvmlDeviceGetGpuInstanceId "GpuInstanceId" (device;; id)
    nvmlDeviceGetComputeInstanceId "ComputeInstanceId" (device;; id)
    nvmlDeviceGetGpuInstanceById "GpuInstanceById" (device; id; instance)
    nvmlDeviceGetGpuInstanceProfileInfo "GpuInstanceProfileInfo" (device; profile; info)
    nvmlGpuInstanceGetInfo "GpuInstanceInfo" (instance;; info)
}

unsafe fn text(key: &str, handles: &[u64], out: Out, length: u32) -> u32 {
    match look_up(key, handles, &[]) {
        Ok(text) if text[0].len() > length as usize => INSUFFICIENT_SIZE,
        answer => unsafe { reply(answer, &[out]) },
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(out: Out, length: u32) -> u32 {
    unsafe { text("DriverVersion", &[], out, length) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(device: u64, out: Out, length: u32) -> u32 {
    unsafe { text("Name", &[device], out, length) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(device: u64, out: Out, length: u32) -> u32 {
    unsafe { text("UUID", &[device], out, length) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> u32 {
    let pids = beside_library("fake-nvml.pids");
    if let Ok(mut pids) = File::options().create(true).append(true).open(pids) {
        let _ = pids.write_all(format!("{}\n", process::id()).as_bytes());
    }
    let answer = look_up("Init", &[], &[]).map(|gpus| GPUS.set(gpus.concat()));
    answer.err().unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCount_v2(out: Out) -> u32 {
    let count = || u32::try_from(GPUS.wait().len() / 8).unwrap().to_ne_bytes();
    let answer = look_up("Count", &[], &[]).map(|_| vec![count().into()]);
    unsafe { reply(answer, &[out]) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: Out) -> u32 {
    match GPUS.get().map(|gpus| gpus.chunks(8).nth(index as usize)) {
        Some(Some(gpu)) => unsafe { reply(look_up("HandleByIndex", &[word(gpu, 0)], &[]), &[out]) },
        Some(None) => INVALID_ARGUMENT,
        None => UNINITIALIZED,
    }
}

/// Fills in a struct that begins with its version, which is part of the key.
unsafe fn versioned(key: &str, device: u64, info: *mut u32) -> u32 {
    unsafe {
        reply(
            look_up(key, &[device], &[info.read().into()]),
            &[info.add(1).cast()],
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetGpuFabricInfoV(device: u64, info: *mut u32) -> u32 {
    unsafe { versioned("GpuFabricInfoV", device, info) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetSramEccErrorStatus(device: u64, status: *mut u32) -> u32 {
    unsafe { versioned("SramEccErrorStatus", device, status) }
}

/// Fills in one `nvmlFieldValue_t`, from its `valueType` on.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetFieldValues(device: u64, _count: c_int, field: *mut u32) -> u32 {
    unsafe {
        let answer = look_up("FieldValues", &[device], &[field.read().into()]);
        reply(answer, &[field.add(6).cast()])
    }
}

/// The events in the table. Each is an `nvmlEventData_t`, which starts with the device and the
/// type.
fn events() -> Outputs {
    let table = table();
    let events = table.lines().filter_map(|line| line.strip_prefix("event="));
    events.map(bytes).collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlEventSetCreate(out: Out) -> u32 {
    let set = || Box::into_raw(Box::new(0_u8)).addr().to_ne_bytes();
    let answer = look_up("EventSetCreate", &[], &[]).map(|_| vec![set().into()]);
    unsafe { reply(answer, &[out]) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlEventSetFree(set: usize) -> u32 {
    SUBSCRIPTIONS.lock().unwrap().retain(|it| it.set != set);
    0
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceRegisterEvents(gpu: u64, types: u64, set: usize) -> u32 {
    if let Err(code) = look_up("RegisterEvents", &[gpu], &[]) {
        return code;
    }
    let seen = events().len();
    let subscription = Subscription {
        set,
        gpu,
        types,
        seen,
    };
    SUBSCRIPTIONS.lock().unwrap().push(subscription);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlEventSetWait_v2(set: usize, out: Out, timeout_ms: u32) -> u32 {
    if let Err(code) = look_up("EventSetWait", &[], &[]) {
        return code;
    }
    for _ in 0..timeout_ms.div_ceil(POLL_MS).max(1) {
        let events = events();
        for subscription in SUBSCRIPTIONS
            .lock()
            .unwrap()
            .iter_mut()
            .filter(|it| it.set == set)
        {
            while let Some(event) = events.get(subscription.seen) {
                subscription.seen += 1;
                if word(event, 0) == subscription.gpu && word(event, 1) & subscription.types != 0 {
                    return unsafe { reply(Ok(vec![event.clone()]), &[out]) };
                }
            }
        }
        sleep(Duration::from_millis(timeout_ms.min(POLL_MS).into()));
    }
    TIMEOUT
}
