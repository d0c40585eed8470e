//! The queries about a GPU's health, of which it may lack any.

use nvml_wrapper_sys::bindings::{self as sys, field_id as field};

use super::{
    error::{INVALID_ARGUMENT, NO_PERMISSION, RESET_REQUIRED, Result, VERSION_MISMATCH, optional},
    ffi::NvmlDevice,
    links::MAX_NVLINKS,
    protocol::{FabricState, HealthReadings, NvLinkStates, RowRemaps},
};

const NVLINK_ERROR_FIELDS: [u32; 4] = [
    field::NVML_FI_DEV_NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL,
    field::NVML_FI_DEV_NVLINK_CRC_DATA_ERROR_COUNT_TOTAL,
    field::NVML_FI_DEV_NVLINK_REPLAY_ERROR_COUNT_TOTAL,
    field::NVML_FI_DEV_NVLINK_RECOVERY_ERROR_COUNT_TOTAL,
];

/// Fails only if NVML says that the GPU is out of order. Other failures are added to `warnings`.
pub fn read(
    device: NvmlDevice,
    fabric: Option<&sys::nvmlGpuFabricInfo_v3_t>,
    warnings: &mut Vec<String>,
) -> Result<HealthReadings> {
    let mut queries = Queries {
        device,
        warnings,
        awaits_repair: false,
    };
    let action = queries.field(field::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)?;
    queries.awaits_repair = action.is_some_and(|action| action != 0);
    Ok(HealthReadings {
        recovery_action: action.and_then(|action| action.try_into().ok()),
        uncorrected_errors: queries.supported(device.uncorrected_errors())?,
        row_remaps: queries.row_remaps()?,
        retired_pages: queries.sum(&[
            field::NVML_FI_DEV_RETIRED_SBE,
            field::NVML_FI_DEV_RETIRED_DBE,
        ])?,
        retirement_pending: queries.flag(field::NVML_FI_DEV_RETIRED_PENDING)?,
        sram_threshold_exceeded: queries.supported(device.is_sram_threshold_exceeded())?,
        unrepairable_memory: queries.supported(device.has_unrepairable_memory())?,
        fabric: fabric.map(|info| FabricState {
            state: info.state.into(),
            status: info.status,
            health_mask: info.healthMask,
            health_summary: info.healthSummary.into(),
        }),
        nvlinks: queries.nvlinks()?,
        nvlink_errors: queries.sum(&NVLINK_ERROR_FIELDS)?,
        pcie_replays: queries.field(field::NVML_FI_DEV_PCIE_REPLAY_COUNTER)?,
        clock_events: queries.supported(device.clock_events())?,
    })
}

struct Queries<'a> {
    device: NvmlDevice,
    warnings: &'a mut Vec<String>,
    /// The driver has named a recovery action, which says more than a query that asks for a reset.
    awaits_repair: bool,
}

impl Queries<'_> {
    fn supported<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match optional(result, &[INVALID_ARGUMENT, NO_PERMISSION, VERSION_MISMATCH]) {
            Err(error) if error.code == RESET_REQUIRED && self.awaits_repair => Ok(None),
            Err(error) if !error.is_gpu_failure() => {
                let warning = error.to_string();
                if !self.warnings.contains(&warning) {
                    self.warnings.push(warning);
                }
                Ok(None)
            }
            result => result,
        }
    }

    fn field(&mut self, id: u32) -> Result<Option<u64>> {
        Ok(self.supported(self.device.field(id))?.flatten())
    }

    fn flag(&mut self, id: u32) -> Result<Option<bool>> {
        Ok(self.field(id)?.map(|value| value != 0))
    }

    /// The sum of those of the fields that the GPU has.
    fn sum(&mut self, ids: &[u32]) -> Result<Option<u64>> {
        let values: Vec<_> = ids
            .iter()
            .map(|&id| self.field(id))
            .collect::<Result<_>>()?;
        Ok(values.into_iter().flatten().reduce(u64::saturating_add))
    }

    /// The fields stand in for the call, which MIG instances switch off.
    fn row_remaps(&mut self) -> Result<Option<RowRemaps>> {
        if let Some(remaps) = self.supported(self.device.row_remaps())? {
            return Ok(Some(remaps));
        }
        let Some(failed) = self.flag(field::NVML_FI_DEV_REMAPPED_FAILURE)? else {
            return Ok(None);
        };
        Ok(Some(RowRemaps {
            uncorrectable: self.field(field::NVML_FI_DEV_REMAPPED_UNC)?.unwrap_or(0),
            pending: self.flag(field::NVML_FI_DEV_REMAPPED_PENDING)? == Some(true),
            failed,
        }))
    }

    fn nvlinks(&mut self) -> Result<Option<NvLinkStates>> {
        let mut states = NvLinkStates::default();
        for link in 0..MAX_NVLINKS {
            match self.supported(self.device.is_nvlink_active(link))? {
                Some(true) => states.up |= 1 << link,
                Some(false) => states.down |= 1 << link,
                None => {}
            }
        }
        Ok((states != NvLinkStates::default()).then_some(states))
    }
}
