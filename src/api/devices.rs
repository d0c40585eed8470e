//! The words for the protocol's messages about devices, which rules, conditions and the CLI share.

use std::fmt;

use super::v1::{GpuOwner, Pod, Repair};

impl fmt::Display for Pod {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.namespace, self.name)
    }
}

impl GpuOwner {
    /// Its name in JSON and in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Plugin => "plugin",
            Self::Dra => "dra",
        }
    }
}

impl Repair {
    /// From the number in a message. A later release's kind of repair is still a fault.
    pub fn from_wire(number: i32) -> Self {
        Self::try_from(number).unwrap_or(Self::Inspect)
    }

    /// Its name in feature sets and in JSON.
    pub fn name(self) -> &'static str {
        self.words()[0]
    }

    /// The reason of a Node condition.
    pub fn reason(self) -> &'static str {
        self.words()[1]
    }

    /// What a message says after the fault.
    pub fn advice(self) -> &'static str {
        self.words()[2]
    }

    fn words(self) -> [&'static str; 3] {
        match self {
            Self::None => ["none", "NoFault", "needs no repair"],
            Self::Wait => ["wait", "MayRecover", "may recover by itself"],
            Self::Reset => ["reset", "ResetRequired", "needs a reset"],
            Self::Reboot => ["reboot", "RebootRequired", "needs a reboot"],
            Self::Inspect => ["inspect", "InspectionRequired", "needs an inspection"],
            Self::Replace => ["replace", "ReplacementRequired", "needs to be replaced"],
        }
    }
}
