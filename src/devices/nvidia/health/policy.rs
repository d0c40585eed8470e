//! Which events and checks count, by the variables of NVIDIA's plugin and of GKE's.

use std::{collections::BTreeSet, env};

use super::{
    check::Check,
    xid::{self, Remedy},
};
use crate::text::{escape, shorten};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealthPolicy {
    disabled: Xids,
    enabled: Xids,
    /// If there are any, only these and Xid 48 count.
    critical: Xids,
    warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Xids {
    all: bool,
    listed: BTreeSet<u64>,
    checks: BTreeSet<Check>,
}

impl Xids {
    fn has(&self, xid: u64) -> bool {
        self.all || self.listed.contains(&xid)
    }

    fn is_empty(&self) -> bool {
        !self.all && self.listed.is_empty()
    }
}

impl HealthPolicy {
    pub fn from_env() -> Self {
        Self::parse(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    /// An item that is not understood is skipped, with a warning.
    pub fn parse(variable: impl Fn(&str) -> Option<String>) -> Self {
        let mut warnings = Vec::new();
        let mut list = |name| {
            let mut xids = Xids::default();
            for item in variable(name).unwrap_or_default().split(',').map(str::trim) {
                match (item.parse(), item.to_lowercase().as_str()) {
                    (Ok(xid), _) => drop(xids.listed.insert(xid)),
                    (_, "all" | "xids") => xids.all = true,
                    (_, "") => {}
                    _ if let Some(check) = Check::named(item) => drop(xids.checks.insert(check)),
                    _ => warnings.push(format!(
                        "{name}: \"{}\" is ignored; expected Xids or names of checks between commas, or all",
                        escape(&shorten(item, 40))
                    )),
                }
            }
            xids
        };
        Self {
            disabled: list("DP_DISABLE_HEALTHCHECKS"),
            enabled: list("DP_ENABLE_HEALTHCHECKS"),
            critical: list("XID_CONFIG"),
            warnings,
        }
    }

    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether health checks are off, but for the Xids that are listed and a GPU that does not
    /// answer.
    pub(super) fn is_off(&self) -> bool {
        self.disabled.all && !self.enabled.all
    }

    /// Whether failing `check` is a fault.
    pub fn counts(&self, check: Check) -> bool {
        match check {
            Check::Unresponsive | Check::Missing => true,
            _ if self.enabled.checks.contains(&check) => true,
            _ if self.disabled.checks.contains(&check) => false,
            Check::UncorrectedEcc => self.remedy(None).is_some(),
            _ => !self.is_off(),
        }
    }

    /// For an Xid, or with `None` for a double-bit ECC error.
    pub(super) fn remedy(&self, xid: Option<u64>) -> Option<Remedy> {
        // A double-bit ECC error needs only the mildest remedy, since the driver follows it with an
        // Xid that says whether it was contained.
        let Some(xid) = xid else {
            return self.remedy(Some(48)).map(|_| Remedy::QuietMinute);
        };
        let usual = xid::look_up(xid).0;
        if self.enabled.has(xid) || (self.critical.has(xid) && !self.disabled.has(xid)) {
            return usual.or(Some(Remedy::Reset));
        }
        usual.filter(|_| !self.disabled.has(xid) && (self.critical.is_empty() || xid == 48))
    }
}
