//! Resolves the FPGAs that one container asks for to real names, or says why it may not have them.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    iter,
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity as RawQuantity;

use super::{Container, ContainerResources, EnvVar, MAX_FPGAS, MAX_VARIABLES, variable_names};
use crate::{
    api::fpga::Mode,
    master::fpga::mappings::{Aliases, Bitstream, Mapping, MappingError},
    rules::quantity::{Quantity, QuantityError},
    text::shorten,
};

/// How much of a name or a value an error quotes. A valid resource name has at most 317 bytes.
const MAX_SHOWN_BYTES: usize = 320;

/// Why a container's request is denied.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error(
        "no such resource: {0:?}; no AcceleratorFunction or FpgaRegion in the pod's namespace gives that name"
    )]
    Unknown(String),
    #[error("no such resource: {0:?}; {1}")]
    InvalidMapping(String, MappingError),
    #[error("the request for {0:?} must equal its limit")]
    Unequal(String),
    #[error("the request for {0:?} has no limit")]
    NoLimit(String),
    #[error("the quantity of {0:?} must be a whole number, not {1:?}")]
    Fraction(String, String),
    #[error("with {0:?}, the pod passes the limit of {MAX_FPGAS} FPGAs")]
    TooMany(String),
    #[error("the pod has over {MAX_VARIABLES} variables that start with FPGA_REGION or FPGA_AFU")]
    TooManyVariables,
    #[error("{0:?} is in mode {1} and {2:?} in mode {3}, but a node has only one mode")]
    MixedModes(String, Mode, String, Mode),
}

/// The FPGAs that one container asks for.
#[derive(Default)]
pub struct FpgaRequest<'a> {
    /// The aliases that the container uses, which the patch removes.
    pub aliases: Vec<&'a str>,
    /// How many FPGAs it asks for, by real name.
    pub counts: BTreeMap<&'a str, usize>,
    /// One bitstream for each FPGA that the runtime's hook is to program.
    pub bitstreams: Vec<&'a Bitstream>,
}

/// One FPGA resource in a container's limits or requests.
struct RequestedResource<'a> {
    name: &'a str,
    count: usize,
    /// An alias has one mapping. A real name has all the mappings that resolve to it, so it may be
    /// in both mode `region` and mode `regiondevel`.
    mappings: Vec<&'a Mapping>,
}

impl RequestedResource<'_> {
    fn is_real(&self) -> bool {
        self.mappings.iter().any(|it| it.resource == self.name)
    }

    fn modes(&self) -> impl Iterator<Item = Mode> {
        self.mappings.iter().map(|it| it.mode)
    }

    fn supports(&self, mode: Mode) -> bool {
        self.modes().any(|it| it == mode)
    }
}

impl<'a> FpgaRequest<'a> {
    /// Resolves the container's FPGAs, and subtracts them from `remaining`, which is how many more
    /// the pod may have.
    pub(super) fn of(
        container: &'a Container,
        aliases: &'a Aliases,
        remaining: &mut usize,
    ) -> Result<Self, RequestError> {
        let mut requested = Vec::new();
        for name in container.resources.fpgas().collect::<BTreeSet<_>>() {
            let mappings = resolve(name, aliases)?;
            let count = count(&container.resources, name)?;
            let left = remaining.checked_sub(count.max(1));
            *remaining = left.ok_or_else(|| RequestError::TooMany(truncate(name)))?;
            requested.push(RequestedResource {
                name,
                count,
                mappings,
            });
        }
        check_modes(&requested)?;

        let mut fpga_request = Self::default();
        if requested
            .iter()
            .all(|resource| resource.supports(Mode::Region))
        {
            fpga_request.bitstreams = earlier_bitstreams(&container.env, &requested);
        }
        for resource in &requested {
            let Some(&mapping) = resource.mappings.first() else {
                continue;
            };
            *fpga_request.counts.entry(&mapping.resource).or_default() += resource.count;
            if !resource.is_real() {
                fpga_request.aliases.push(resource.name);
                let each = iter::repeat_n(mapping.bitstream.as_ref(), resource.count);
                fpga_request.bitstreams.extend(each.flatten());
            }
        }
        Ok(fpga_request)
    }
}

/// Returns the mappings for `name`. A real name takes precedence over an alias with the same
/// spelling, or a second pass of the webhook would rewrite it again.
fn resolve<'a>(name: &str, aliases: &'a Aliases) -> Result<Vec<&'a Mapping>, RequestError> {
    let by_real_name = aliases.with_real_name(name);
    match aliases.get(name) {
        _ if !by_real_name.is_empty() => Ok(by_real_name),
        Some(Ok(mapping)) => Ok(vec![mapping]),
        Some(Err(error)) => Err(RequestError::InvalidMapping(truncate(name), error.clone())),
        None => Err(RequestError::Unknown(truncate(name))),
    }
}

/// Returns the quantity of `name`. A missing request defaults to the limit, as everywhere in
/// Kubernetes.
fn count(resources: &ContainerResources, name: &str) -> Result<usize, RequestError> {
    let whole = |RawQuantity(text): &RawQuantity| match text.parse::<Quantity>() {
        Err(QuantityError::TooLarge) => Err(RequestError::TooMany(truncate(name))),
        parsed => (parsed.ok().and_then(|it| it.whole()))
            .ok_or_else(|| RequestError::Fraction(truncate(name), truncate(text))),
    };
    let limit = resources.limits.get(name).map(whole).transpose()?;
    let request = resources.requests.get(name).map(whole).transpose()?;
    let limit = limit.ok_or_else(|| RequestError::NoLimit(truncate(name)))?;
    if request.is_some_and(|request| request != limit) {
        return Err(RequestError::Unequal(truncate(name)));
    }
    Ok(limit.try_into().unwrap_or(usize::MAX))
}

/// Checks that the resources have a mode in common, since a node runs in only one.
fn check_modes(requested: &[RequestedResource]) -> Result<(), RequestError> {
    // Compare against the resource with the fewest modes. Only a real name can have two, which are
    // `region` and `regiondevel`.
    let is_in_both = |resource: &&RequestedResource| {
        resource.supports(Mode::Region) && resource.supports(Mode::Regiondevel)
    };
    let Some(first) = requested.iter().min_by_key(is_in_both) else {
        return Ok(());
    };
    let conflicting =
        (requested.iter()).find(|other| !first.modes().any(|mode| other.supports(mode)));
    let describe =
        |resource: &RequestedResource| Some((truncate(resource.name), resource.modes().next()?));
    match describe(first).zip(conflicting.and_then(describe)) {
        Some(((name, mode), (other, other_mode))) => {
            Err(RequestError::MixedModes(name, mode, other, other_mode))
        }
        None => Ok(()),
    }
}

/// Returns the bitstreams to keep from `env`: those that an earlier pass of the webhook may have
/// set when it turned aliases into real names.
///
/// The webhook's variables cannot be told from a user's. So a pair is kept only if an alias in the
/// namespace maps to exactly that bitstream, and at most one pair is kept for each FPGA. A user who
/// writes the variables by hand thus gains nothing over using the alias.
fn earlier_bitstreams<'a>(
    env: &[EnvVar],
    requested: &[RequestedResource<'a>],
) -> Vec<&'a Bitstream> {
    let values: HashMap<_, _> = env.iter().filter_map(EnvVar::as_plain).collect();
    let real = requested.iter().filter(|resource| resource.is_real());
    let mut unclaimed: Vec<_> = real
        .map(|resource| (resource.count, &resource.mappings))
        .collect();
    let total: usize = unclaimed.iter().map(|&(count, _)| count).sum();
    let keep = |n| {
        let [interface, afu] = variable_names(n).map(|name| values.get(name.as_str()).copied());
        let (interface, afu) = interface.zip(afu)?;
        unclaimed.iter_mut().find_map(|(left, mappings)| {
            let mut given = mappings.iter().filter_map(|&it| it.bitstream.as_ref());
            let found = given.find(|it| it.interface_id == interface && it.afu_id == afu)?;
            *left = left.checked_sub(1)?;
            Some(found)
        })
    };
    (1..=total).filter_map(keep).collect()
}

fn truncate(text: &str) -> String {
    shorten(text, MAX_SHOWN_BYTES)
}
