//! What each Xid means for a GPU's service. The actions follow NVIDIA's Xid catalogue.

/// What must happen before the device is healthy again. `gpu clear` is always enough, and a
/// reboot for all but the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remedy {
    /// A quiet minute, in which the driver does not ask for a reset.
    QuietMinute,
    /// A quiet minute, after which the driver says that it needs no reset.
    DriverAgrees,
    /// The driver has asked for a reset, and no longer does.
    Reset,
    /// Only a reboot.
    Reboot,
    /// Another GPU in its place.
    Replace,
}

pub const FELL_OFF_THE_BUS: u64 = 79;

pub fn is_about_nvlink(xid: u64) -> bool {
    matches!(xid, 74 | 144..=150)
}

/// The remedy and the meaning of an Xid. The remedy is `None` if the GPU stays fit for the next
/// pod.
pub fn look_up(xid: u64) -> (Option<Remedy>, &'static str) {
    use Remedy::{DriverAgrees, Reboot, Replace, Reset};
    match xid {
        8 | 11 | 13 | 25 | 31 | 32 | 43 | 45 | 69 | 80 | 137 | 141 => (None, "a program failed"),
        39..=41 | 60 | 68 | 70..=72 | 75..=77 | 82..=86 | 88 | 89 | 96..=105 | 126..=135 | 139 => {
            (None, "a copy or media job failed")
        }
        14 | 37 | 38 | 44 | 66 | 67 | 93 | 106..=108 | 152..=154 | 162..=165 => {
            (None, "a notice from the driver")
        }
        63 | 92 | 121 | 157 | 160 | 161 => (None, "the GPU works around worn hardware"),
        94 => (None, "contained memory error"),
        // The catalogue asks for a reset, but programs cause this too. The probe decides.
        109 => (None, "a context switch timed out"),
        171 | 172 => (None, "details of an Xid 48"),
        _ if is_about_nvlink(xid) => (Some(DriverAgrees), "NVLink error"),
        46 | 158 => (Some(Reset), "the GPU timed out"),
        48 => (Some(Reset), "double-bit memory error"),
        62 | 169 => (Some(Reset), "a microcontroller halted"),
        64 => (Some(Replace), "bad memory could not be retired"),
        95 | 140 => (Some(Reset), "uncontained memory error"),
        110 => (Some(Reset), "security fault"),
        119 | 120 => (Some(Reset), "GSP firmware failed"),
        136 | 155 => (Some(Reset), "an NVLink is down"),
        143 => (Some(Reset), "the GPU failed to start"),
        156 => (Some(Reset), "a compute unit awaits retirement"),
        54 => (Some(Reboot), "a power cable is missing"),
        78 => (Some(Reboot), "the vGPU failed to start"),
        FELL_OFF_THE_BUS => (Some(Reboot), "fell off the bus"),
        151 => (Some(Reboot), "key rotation failed"),
        _ => (Some(DriverAgrees), "GPU error"),
    }
}
