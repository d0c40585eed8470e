//! The file's `sharing`: which devices several containers may hold at once.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error as _};

use super::OneOrMore;
use crate::{features::names, files::config::Ignored};

/// The most replicas of one device that a config may ask for. A node may get fewer.
pub const MAX_REPLICAS: u32 = 1_000_000;
/// The most entries in `resources`, and in an entry's `devices`.
const MAX_ENTRIES: usize = 1024;
const DOMAIN: &str = "nvidia.com/";
/// NVIDIA's limit on a resource's name, with its domain.
const MAX_NAME: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct Sharing {
    pub(super) time_slicing: Option<Replicated>,
    /// It has the same keys as `timeSlicing`.
    // The schema omits them, so that a misplaced key gets a hint to `timeSlicing`.
    #[schemars(with = "Ignored")]
    pub(super) mps: Option<Replicated>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharingStrategy {
    TimeSlicing,
    Mps,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replicated {
    #[serde(default)]
    pub rename_by_default: bool,
    #[serde(default)]
    fail_requests_greater_than_one: Option<bool>,
    #[serde(deserialize_with = "shares")]
    pub resources: Vec<SharedResource>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
pub struct SharedResource {
    /// With its domain.
    #[serde(deserialize_with = "name")]
    pub name: String,
    #[serde(default, deserialize_with = "rename")]
    pub rename: Option<String>,
    #[serde(default)]
    #[schemars(with = "Ignored")]
    pub devices: SharedDevices,
    #[serde(deserialize_with = "replicas")]
    pub replicas: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "OneOrMore")]
pub enum SharedDevices {
    #[default]
    All,
    /// The first so many, by index.
    Count(usize),
    /// Each is an index, as in `0` or `0:1`, or a UUID.
    List(Vec<String>),
}

impl Sharing {
    /// MPS overrides time-slicing.
    pub fn in_force(&self) -> Option<(SharingStrategy, &Replicated)> {
        let mps = self.mps.as_ref().map(|it| (SharingStrategy::Mps, it));
        mps.or((self.time_slicing.as_ref()).map(|it| (SharingStrategy::TimeSlicing, it)))
    }

    pub fn is_mps(&self) -> bool {
        self.mps.is_some()
    }

    /// Whether an entry has `rename` or `devices`, which NVIDIA's plugin ignores.
    pub fn has_extensions(&self) -> bool {
        let mut shares = self
            .in_force()
            .into_iter()
            .flat_map(|(_, it)| &it.resources);
        shares.any(|it| it.rename.is_some() || it.devices != SharedDevices::All)
    }

    /// Whether a container that holds a replica may hold nothing else of that resource.
    pub fn allows_only_one(&self) -> bool {
        (self.in_force())
            .is_some_and(|(_, it)| it.fail_requests_greater_than_one.unwrap_or(self.is_mps()))
    }
}

impl Replicated {
    /// The resource under which the replicas of `share` are offered.
    pub fn resource_of(&self, share: &SharedResource) -> String {
        match &share.rename {
            Some(rename) => rename.clone(),
            None if self.rename_by_default => format!("{}.shared", share.name),
            None => share.name.clone(),
        }
    }
}

impl TryFrom<OneOrMore> for SharedDevices {
    type Error = String;

    fn try_from(written: OneOrMore) -> Result<Self, String> {
        match written {
            OneOrMore::One(text) if text == "all" => Ok(Self::All),
            OneOrMore::One(text) => match text.parse() {
                Ok(count @ 1..) => Ok(Self::Count(count)),
                _ => Err(format!(
                    "expected all, a count above 0, or a list of indexes and UUIDs, found \"{text}\""
                )),
            },
            OneOrMore::More(list) => {
                check_length(list.len())?;
                match list.iter().find(|item| !names_a_device(item)) {
                    Some(item) => Err(format!(
                        "expected an index such as 0 or 0:1, or a UUID that starts with GPU- or \
                         MIG-, found \"{item}\""
                    )),
                    None => Ok(Self::List(list)),
                }
            }
        }
    }
}

fn names_a_device(text: &str) -> bool {
    text.starts_with("GPU-")
        || text.starts_with("MIG-")
        || text.splitn(2, ':').all(|part| part.parse::<u32>().is_ok())
}

fn check_length(length: usize) -> Result<(), String> {
    ((1..=MAX_ENTRIES).contains(&length).then_some(()))
        .ok_or_else(|| format!("expected 1 to {MAX_ENTRIES} entries, found {length}"))
}

fn shares<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SharedResource>, D::Error> {
    let shares = Vec::deserialize(deserializer)?;
    check_length(shares.len()).map_err(D::Error::custom)?;
    Ok(shares)
}

fn replicas<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    let written = i64::deserialize(deserializer)?;
    match u32::try_from(written) {
        Ok(replicas @ 2..=MAX_REPLICAS) => Ok(replicas),
        _ => Err(D::Error::custom(format!(
            "expected 2 to {MAX_REPLICAS}, found {written}"
        ))),
    }
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let written = String::deserialize(deserializer)?;
    let bare = written.strip_prefix(DOMAIN).unwrap_or(&written);
    let name = format!("{DOMAIN}{bare}");
    if name.len() > MAX_NAME || !names::is_dns_name(bare) {
        return Err(D::Error::custom(format!(
            "expected a name such as {DOMAIN}gpu, of at most {MAX_NAME} lower-case letters, \
             digits, '-' and '.', found \"{written}\""
        )));
    }
    Ok(name)
}

fn rename<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    name(deserializer).map(Some)
}
