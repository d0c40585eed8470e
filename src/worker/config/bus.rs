//! How PCI and USB devices become labels.

use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::{features::Packed, files::yaml::Spellings};

/// The constants in which the PCI and USB sources differ.
pub trait Bus {
    /// The source's name.
    const NAME: &str;
    /// The attributes that a label's name can hold, in the order in which it does.
    const FIELDS: &[&str];
    const DEFAULT_FIELDS: &[&str];
    const DEFAULT_CLASSES: &[&str];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pci;

impl Bus for Pci {
    const NAME: &str = "pci";
    const FIELDS: &[&str] = &[
        "class",
        "vendor",
        "device",
        "subsystem_vendor",
        "subsystem_device",
    ];
    const DEFAULT_FIELDS: &[&str] = &["class", "vendor"];
    // Display controllers, co-processors and accelerators.
    const DEFAULT_CLASSES: &[&str] = &["03", "0b40", "12"];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usb;

impl Bus for Usb {
    const NAME: &str = "usb";
    const FIELDS: &[&str] = &["class", "vendor", "device", "serial"];
    const DEFAULT_FIELDS: &[&str] = &["class", "vendor", "device"];
    // Video, and the three catch-all classes in which accelerators turn up.
    const DEFAULT_CLASSES: &[&str] = &["0e", "ef", "fe", "ff"];
}

/// `sources.pci` and `sources.usb`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default, bound = "B: Bus")]
#[schemars(rename = "DevicesConfig", bound = "B: Bus")]
pub struct BusConfig<B> {
    /// A device gets a label if its class starts with one of these.
    #[serde(deserialize_with = "either_spelling")]
    device_class_whitelist: Vec<String>,
    /// The attributes that make up a label's name.
    device_label_fields: Vec<String>,
    #[serde(skip)]
    bus: PhantomData<B>,
}

/// Keeps both readings of an unquoted class. A user who writes `01` means that class, but NFD reads
/// it as `1`, and the labels that this has given must stay.
fn either_spelling<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let classes = Vec::<Spellings>::deserialize(deserializer)?;
    Ok(classes.into_iter().flat_map(|class| class.0).collect())
}

impl<B: Bus> Default for BusConfig<B> {
    fn default() -> Self {
        let owned = |list: &[&str]| list.iter().map(|&item| item.to_owned()).collect();
        Self {
            device_class_whitelist: owned(B::DEFAULT_CLASSES),
            device_label_fields: owned(B::DEFAULT_FIELDS),
            bus: PhantomData,
        }
    }
}

impl<B: Bus> BusConfig<B> {
    /// The name that stands for `device` in labels, if it gets any.
    pub fn label_name(&self, device: &Packed) -> Option<String> {
        let value = |field: &str| device.get(field).unwrap_or_default();
        let mut classes = self.device_class_whitelist.iter();
        classes.find(|class| value("class").starts_with(&class.to_lowercase()))?;
        let mut fields = B::FIELDS.to_vec();
        fields.retain(|field| self.device_label_fields.iter().any(|name| name == field));
        if fields.is_empty() {
            fields = B::DEFAULT_FIELDS.to_vec();
        }
        Some(fields.into_iter().map(value).collect::<Vec<_>>().join("_"))
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let fields = self.device_label_fields.iter();
        let unknown = fields.filter(|field| !B::FIELDS.contains(&field.as_str()));
        let unknown = unknown.map(|field| {
            let (name, known) = (B::NAME, B::FIELDS.join(", "));
            format!(
                "sources.{name}.deviceLabelFields: \"{field}\" is ignored; the fields are {known}"
            )
        });
        let classes = self.device_class_whitelist.iter();
        let impossible = classes.filter(|class| !class.chars().all(|c| c.is_ascii_hexdigit()));
        unknown.chain(impossible.map(|class| {
            format!(
                "sources.{}.deviceClassWhitelist: \"{class}\" matches no device; a class is \
                 hexadecimal digits in quotes, such as \"03\"",
                B::NAME
            )
        }))
    }
}
