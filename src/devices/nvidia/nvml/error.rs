//! NVML's return codes.

use std::fmt;

use super::protocol::ProbeFailure;

pub const INVALID_ARGUMENT: u32 = 2;
pub const NOT_SUPPORTED: u32 = 3;
pub const NO_PERMISSION: u32 = 4;
pub const NOT_FOUND: u32 = 6;
const DRIVER_NOT_LOADED: u32 = 9;
pub const TIMEOUT: u32 = 10;
pub const FUNCTION_NOT_FOUND: u32 = 13;
const GPU_IS_LOST: u32 = 15;
pub const RESET_REQUIRED: u32 = 16;
const ACCESS_DENIED: u32 = 17;
const LIBRARY_MISMATCH: u32 = 18;
pub const VERSION_MISMATCH: u32 = 25;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug)]
pub struct Error {
    pub function: &'static str,
    pub code: u32,
}

impl Error {
    /// Whether NVML says that the GPU is out of order, so that the failure is not transient.
    pub fn is_gpu_failure(self) -> bool {
        matches!(self.code, GPU_IS_LOST | RESET_REQUIRED)
    }
}

/// `None` if the GPU or the driver has no such thing, or the code is one of `also`.
pub fn optional<T>(result: Result<T>, also: &[u32]) -> Result<Option<T>> {
    match result {
        Err(Error {
            code: NOT_SUPPORTED | FUNCTION_NOT_FOUND,
            ..
        }) => Ok(None),
        Err(error) if also.contains(&error.code) => Ok(None),
        result => result.map(Some),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.code {
            NOT_SUPPORTED => "not supported",
            NO_PERMISSION => "not permitted; run the worker as a privileged container",
            8 => "the GPU lacks power",
            DRIVER_NOT_LOADED => "the driver is not loaded",
            TIMEOUT => "timed out",
            FUNCTION_NOT_FOUND => "the library lacks this function",
            GPU_IS_LOST => "the GPU is lost",
            RESET_REQUIRED => "the GPU needs a reset",
            ACCESS_DENIED => "the system denies access to the driver's device nodes",
            LIBRARY_MISMATCH => "the library and the loaded driver differ in version",
            _ => "failed",
        };
        write!(f, "{}: {meaning} (NVML error {})", self.function, self.code)
    }
}

impl From<Error> for ProbeFailure {
    fn from(error: Error) -> Self {
        Self {
            reason: error.to_string(),
            certain: error.is_gpu_failure(),
            is_driver_away: matches!(
                error.code,
                DRIVER_NOT_LOADED | ACCESS_DENIED | LIBRARY_MISMATCH
            ),
        }
    }
}
